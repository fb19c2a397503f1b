"""One record for each reduction: what NumPy's function of its name does, and its formula in _math/reductions.hpp."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnn._core import dtypes
from fastnn._core.dtypes import ANY_KIND, REALS_AND_BOOL, DType, Kind, Kinds


class Reduction(NamedTuple):
    formula: str
    words: int  # the fields of its state for real values, at most; both compilers check it
    dtype: Callable[[DType], DType]  # of the result by default, for an input's
    of_nothing: float | None  # the result for an empty axis; None is an error
    kinds: Kinds = ANY_KIND
    second_dtype: Callable[[DType], DType] | None = None  # for the first result's, if there are two
    keeps_integers: bool = False  # or else they are held as floats
    for_integers: str | None = None  # the reduction that gives an integer result in its place
    for_bools: str | None = None
    takes_scalar_axis: bool = True  # 0 or -1, on an array of no axes
    finds_place: bool = False
    is_as_wide_as_result: bool = False  # so floats are not enough for a float64 result
    gpu_load_bytes: int = 16  # of elements that a thread has the registers to keep a chain for each

    def result_dtype(self, source: DType, asked: DType | None, highest: Kind = Kind.COMPLEX) -> DType:
        default = self.dtype(source)
        lowest = dtypes.element_of("x", source if self.for_integers else default).kind
        return dtypes.result_dtype(asked, default, lowest, highest)


def _widened(dtype: DType) -> DType:
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtypes.floating(dtype)


def _always(dtype: type) -> Callable[[DType], DType]:
    return lambda _: np.dtype(dtype)


_EXTREME = Reduction("", 2, dtypes.native, None, REALS_AND_BOOL, keeps_integers=True)
_PLACE = _EXTREME._replace(dtype=_always(np.int64), finds_place=True, gpu_load_bytes=8)
_VARIANCE = Reduction("VarianceOf", 6, _real, math.nan, takes_scalar_axis=False, gpu_load_bytes=8)
_LOG_SUM = Reduction("LogSumExpOf", 3, dtypes.floating, -math.inf, REALS_AND_BOOL)

REDUCTIONS = {
    "sum": Reduction("SumOf", 2, _widened, 0, for_integers="wrapping_sum", for_bools="any"),
    "wrapping_sum": Reduction("WrappingSumOf", 1, _widened, 0, keeps_integers=True),
    "prod": Reduction("ProductOf", 2, _widened, 1, for_integers="wrapping_prod", for_bools="all", gpu_load_bytes=8),
    "wrapping_prod": Reduction("WrappingProductOf", 1, _widened, 1, keeps_integers=True, gpu_load_bytes=8),
    "mean": Reduction("MeanOf", 5, dtypes.floating, math.nan, takes_scalar_axis=False),
    "euclidean_norm": Reduction("NormOf", 3, _real, 0, takes_scalar_axis=False),
    "all": Reduction("AllOf", 1, _always(bool), 1, keeps_integers=True),
    "any": Reduction("AnyOf", 1, _always(bool), 0, keeps_integers=True),
    "min": _EXTREME._replace(formula="MinOf", for_bools="all"),
    "max": _EXTREME._replace(formula="MaxOf", for_bools="any"),
    "minmax": _EXTREME._replace(formula="MinMaxOf", words=3, second_dtype=dtypes.native),
    "argmin": _PLACE._replace(formula="ArgMinOf"),
    "argmax": _PLACE._replace(formula="ArgMaxOf"),
    "count": Reduction("CountOf", 1, _always(np.int64), 0),
    "logsumexp": _LOG_SUM._replace(takes_scalar_axis=False, is_as_wide_as_result=True, gpu_load_bytes=4),
    "var": _VARIANCE,
    "std": _VARIANCE._replace(formula="StdOf"),
    "moments": _VARIANCE._replace(formula="MomentsOf", words=11, dtype=dtypes.floating, second_dtype=_real),
}


def _weighted(plain: Reduction, words: int, **more: Any) -> Reduction:
    return plain._replace(formula=f"Weighted{plain.formula}", words=words, for_integers=None, for_bools=None, **more)


REDUCTIONS["weighted_sum"] = _weighted(REDUCTIONS["sum"], 2, dtype=dtypes.floating)
REDUCTIONS["weighted_mean"] = _weighted(REDUCTIONS["mean"], 7)
for _name in "var", "std", "moments":
    REDUCTIONS[f"weighted_{_name}"] = _weighted(REDUCTIONS[_name], 14, gpu_load_bytes=1)
