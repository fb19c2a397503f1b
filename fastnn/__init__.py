"""Fast, accurate normalisation, softmax, bias, fractional pooling, reductions, quantiles and moving windows."""

from fastnn import _cpu  # noqa: F401  (first, since it says what to do if nothing is built)
from fastnn._bias import bias_add, bias_add_grad
from fastnn._epilogue import epilogue, epilogue_grad
from fastnn._lrn import lrn, lrn_grad
from fastnn._moving import moving_max, moving_mean, moving_min, moving_std, moving_sum, moving_var
from fastnn._normalise import (
    layer_norm,
    layer_norm_grad,
    log_softmax,
    log_softmax_grad,
    rms_norm,
    rms_norm_grad,
    softmax,
    softmax_grad,
)
from fastnn._pool import (
    fractional_avg_pool,
    fractional_avg_pool_grad,
    fractional_max_pool,
    fractional_max_pool_grad,
)
from fastnn._reduce import (
    reduce_all,
    reduce_any,
    reduce_argmax,
    reduce_argmin,
    reduce_count,
    reduce_euclidean_norm,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_median,
    reduce_min,
    reduce_minmax,
    reduce_moments,
    reduce_prod,
    reduce_quantile,
    reduce_std,
    reduce_sum,
    reduce_var,
)
from fastnn._regions import Regions, fractional_regions, regular_regions
from fastnn._runtime import get_num_threads, set_num_threads, show_config
from fastnn._version import VERSION as _VERSION

__version__ = _VERSION
__all__ = [
    "Regions",
    "bias_add",
    "bias_add_grad",
    "epilogue",
    "epilogue_grad",
    "fractional_avg_pool",
    "fractional_avg_pool_grad",
    "fractional_max_pool",
    "fractional_max_pool_grad",
    "fractional_regions",
    "get_num_threads",
    "layer_norm",
    "layer_norm_grad",
    "log_softmax",
    "log_softmax_grad",
    "lrn",
    "lrn_grad",
    "moving_max",
    "moving_mean",
    "moving_min",
    "moving_std",
    "moving_sum",
    "moving_var",
    "reduce_all",
    "reduce_any",
    "reduce_argmax",
    "reduce_argmin",
    "reduce_count",
    "reduce_euclidean_norm",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_median",
    "reduce_min",
    "reduce_minmax",
    "reduce_moments",
    "reduce_prod",
    "reduce_quantile",
    "reduce_std",
    "reduce_sum",
    "reduce_var",
    "regular_regions",
    "rms_norm",
    "rms_norm_grad",
    "set_num_threads",
    "show_config",
    "softmax",
    "softmax_grad",
]
