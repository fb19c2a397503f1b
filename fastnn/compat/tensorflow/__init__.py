"""The functions of `tf.nn` and `tf.math`, and `raw_ops`, for NumPy arrays, CuPy arrays and TensorFlow's tensors.

This module never imports TensorFlow. On tensors, its functions differentiate to any order, and run inside
`tf.function`, under XLA and in an export.

Attributes
----------
raw_ops : namespace
    The operations of `tf.raw_ops` behind these functions, and their gradients. They take keywords only.

Examples
--------
>>> import tensorflow as tf
>>> from fastnn.compat import tensorflow as nn
>>> x = tf.Variable([3.0, 4.0])
>>> with tf.GradientTape() as tape:
...     norm = nn.reduce_euclidean_norm(x)
>>> tape.gradient(norm, x).numpy().round(3)
array([0.6, 0.8], dtype=float32)
>>> nn.raw_ops.BiasAddGrad(out_backprop=[[1, 2], [3, 4]])
array([4, 6], dtype=int32)
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from fastnn._core.arguments import integer, is_sequence, shown, truth
from fastnn._core.backend import Array
from fastnn.compat.tensorflow import _bias, _lrn, _pooling, _reductions
from fastnn.compat.tensorflow._operands import holds_tensor, tf

__all__ = [
    "bias_add",
    "fractional_avg_pool",
    "fractional_max_pool",
    "local_response_normalization",
    "lrn",
    "raw_ops",
    "reduce_all",
    "reduce_any",
    "reduce_euclidean_norm",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "set_seed",
]
_MODULUS, _DEFAULT_SEED = 2**31 - 1, 87654321
_global_seed: int | None = None


def set_seed(seed: int | None) -> None:
    """As `tf.random.set_seed`, for the regions that a seeded pooling draws.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.set_seed(7)
    >>> first, second = (nn.fractional_max_pool(np.ones((1, 50, 50, 1)), 1.44, seed=1) for _ in range(2))
    >>> np.array_equal(first.row_pooling_sequence, second.row_pooling_sequence)
    True
    >>> nn.set_seed(None)
    """
    global _global_seed
    _global_seed = None if seed is None else integer("seed", seed)


def local_response_normalization(
    input: Array, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5, name: str | None = None
) -> Array:
    """As `tf.nn.local_response_normalization`: across the last of four axes.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.local_response_normalization([[[[3.0, 4.0]]]], depth_radius=1, bias=0).round(3)
    array([[[[0.6, 0.8]]]], dtype=float32)
    """
    return _lrn.LRN(input=input, depth_radius=depth_radius, bias=bias, alpha=alpha, beta=beta, name=name)


lrn = local_response_normalization


def bias_add(value: Array, bias: Array, data_format: str | None = None, name: str | None = None) -> Array:
    """As `tf.nn.bias_add`: along axis 1 for a format "NC...", or the last axis for None or "N...C".

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.bias_add([[1.0, 2.0]], [10, 20])
    array([[11., 22.]], dtype=float32)
    """
    text = "NHWC" if data_format is None else data_format
    if not isinstance(text, str) or not (text.startswith("NC") or (text.startswith("N") and text.endswith("C"))):
        raise ValueError(f"data_format={shown(data_format)} must have the form 'N...C' or 'NC...'")
    return _bias.BiasAdd(value=value, bias=bias, data_format="NCHW" if text.startswith("NC") else "NHWC", name=name)


def fractional_max_pool(
    value: Array,
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> tuple[Array, Array, Array]:
    """As `tf.nn.fractional_max_pool`: the pooled NHWC array, and the boundaries of its rows and columns.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> y, rows, columns = nn.fractional_max_pool(np.arange(16.0).reshape(1, 4, 4, 1), 2)
    >>> y.ravel(), rows
    (array([ 5.,  7., 13., 15.]), array([0, 2, 4]))
    """
    config = sys.modules.get("tensorflow.python.framework.config")
    if config and config.is_op_determinism_enabled() and integer("seed", seed) == 0:
        raise ValueError("seed=0 draws new regions in every call, but must not while op determinism is enabled")
    return _pool(True, value, pooling_ratio, pseudo_random, overlapping, seed, name)


def fractional_avg_pool(
    value: Array,
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> tuple[Array, Array, Array]:
    """As `tf.nn.fractional_avg_pool`: the pooled NHWC array, and the boundaries of its rows and columns.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> y, rows, columns = nn.fractional_avg_pool(np.arange(16.0).reshape(1, 4, 4, 1), 2)
    >>> y.ravel(), rows
    (array([ 2.5,  4.5, 10.5, 12.5]), array([0, 2, 4]))
    """
    return _pool(False, value, pooling_ratio, pseudo_random, overlapping, seed, name)


def _pool(
    is_max: bool, value: Array, ratio: Any, pseudo_random: bool, overlapping: bool, seed: int, name: str | None
) -> _pooling.Pooled:
    ratios = list(ratio[:5]) if is_sequence(ratio) else [ratio]
    if len(ratios) in (1, 2):
        ratios = [1, ratios[0], ratios[-1], 1]
    seed, seed2 = _seeds(integer("seed", seed), value)
    pool = partial(_pooling.pool, is_max, pooling_ratio=ratios, pseudo_random=pseudo_random, overlapping=overlapping)
    return pool(value=value, deterministic=bool(seed or seed2), seed=seed, seed2=seed2, name=name)


def _seeds(seed: int, value: Any) -> tuple[int, int]:
    if seed == 0:
        return 0, 0
    if _global_seed is None and holds_tensor(value):  # which follows tf.random.set_seed
        return tuple(tf.compat.v1.random.get_seed(seed))
    seeds = (_DEFAULT_SEED if _global_seed is None else _global_seed) % _MODULUS, seed % _MODULUS
    return seeds if any(seeds) else (0, _MODULUS)


def _reduction(operator: str, example: str, result: str, remark: str = "") -> Callable[..., Array]:
    def reduce(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
        keepdims = truth("keepdims", keepdims)
        return _reductions.reduce(operator, input=input_tensor, axis=axis, keep_dims=keepdims, name=name)

    reduce.__name__ = reduce.__qualname__ = f"reduce_{operator}"
    reduce.__doc__ = f"""As `tf.math.reduce_{operator}`{remark}.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_{operator}({example}, axis=1).tolist()
    {result}
    """
    return reduce


reduce_sum = _reduction("sum", "[[1, 2], [3, 4]]", "[3, 7]")
reduce_mean = _reduction("mean", "[[1, 2], [3, 4]]", "[1, 3]", ", which rounds a mean of integers towards zero")
reduce_prod = _reduction("prod", "[[1, 2], [3, 4]]", "[2, 12]")
reduce_min = _reduction("min", "[[1, 2], [3, 4]]", "[1, 3]")
reduce_max = _reduction("max", "[[1, 2], [3, 4]]", "[2, 4]")
reduce_all = _reduction("all", "[[True, False], [True, True]]", "[False, True]")
reduce_any = _reduction("any", "[[True, False], [False, False]]", "[True, False]")
reduce_euclidean_norm = _reduction("euclidean_norm", "[[3.0, 4.0]]", "[5.0]")

raw_ops = SimpleNamespace(
    LRN=_lrn.LRN,
    LRNGrad=_lrn.LRNGrad,
    BiasAdd=_bias.BiasAdd,
    BiasAddV1=_bias.BiasAddV1,
    BiasAddGrad=_bias.BiasAddGrad,
    FractionalMaxPool=partial(_pooling.pool, True),
    FractionalMaxPoolGrad=_pooling.FractionalMaxPoolGrad,
    FractionalAvgPool=partial(_pooling.pool, False),
    FractionalAvgPoolGrad=_pooling.FractionalAvgPoolGrad,
    **{name: partial(_reductions.reduce, name.lower()) for name in ("Sum", "Mean", "Prod", "Min", "Max", "All", "Any")},
    EuclideanNorm=partial(_reductions.reduce, "euclidean_norm"),
)

# What `tf.autograph.experimental.do_not_convert` sets. AutoGraph would take seconds to rewrite all that these call.
for _function in [*map(globals().get, __all__), *vars(raw_ops).values()]:
    if callable(_function):
        getattr(_function, "func", _function).autograph_info__ = None
