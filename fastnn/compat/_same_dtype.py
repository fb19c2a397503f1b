"""Reductions as TensorFlow and ONNX have them: the result keeps the input's dtype, and nothing is too empty."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastnn
from fastnn._core.arguments import axes_of, flag, integers
from fastnn._core.backend import Array
from fastnn._core.dtypes import NUMBERS, REALS_AND_BOOL, Kind, element_of
from fastnn._core.meaning import is_masked
from fastnn._dispatch import as_array, beside

_KINDS = {"min": REALS_AND_BOOL, "max": REALS_AND_BOOL, "all": (Kind.BOOL,), "any": (Kind.BOOL,)}


def reduce(name: str, x: Any, axis: Any, keepdims: Any) -> Array:
    x = as_array("the input", x, may_be_masked=True)
    kind = element_of("the input", x.dtype, _KINDS.get(name, NUMBERS)).kind
    axes = tuple(range(x.ndim)) if axis is None else axes_of(integers("axis", axis), x.ndim)
    keepdims, count = flag("keepdims", keepdims), math.prod(x.shape[one] for one in axes)
    shape = tuple(1 if one in axes else n for one, n in enumerate(x.shape) if keepdims or one not in axes)

    def run(name: str, values: Array, **options: Any) -> Array:
        return getattr(fastnn, f"reduce_{name}")(values, axes, keepdims=True, **options)[...]

    if count == 0 and name in ("min", "max", "mean"):
        return beside(x, np.full(shape, _of_nothing(name, kind, x.dtype), x.dtype))
    if kind == Kind.INTEGER and name == "mean":
        total, has_gaps = partial(run, "sum", dtype=np.int64), is_masked(getattr(x, "_meta", x))
        result = truncated_mean(x, total, np.maximum(total(x == x), 1) if has_gaps else count)
    elif kind == Kind.INTEGER and name == "euclidean_norm":
        norm, most = run(name, x), np.iinfo(x.dtype).max
        too_large = (norm >= float(most)) & (x.itemsize == 8)  # as floats, the largest 64-bit values are out of range
        result = ((norm * ~too_large).astype(x.dtype) + too_large.astype(x.dtype) * x.dtype.type(most))[...]
    else:
        result = run(name, x) if name in _KINDS else run(name, x, dtype=x.dtype)
    return result.reshape(shape)


def _of_nothing(name: str, kind: Kind, dtype: Any) -> float:
    if name == "mean":
        return math.nan if kind == Kind.FLOATING else 0
    if kind == Kind.INTEGER:
        return np.iinfo(dtype).max if name == "min" else np.iinfo(dtype).min
    return name == "min" if kind == Kind.BOOL else math.inf if name == "min" else -math.inf


def truncated_mean(x: Array, total: Callable[[Array], Array], count: Any) -> Array:
    """Exactly, towards zero, given a way to sum into int64. 64-bit values are summed in halves, which cannot wrap."""
    with np.errstate(over="ignore"):
        high, low = (
            (total(x >> x.dtype.type(32)), total(x & x.dtype.type(2**32 - 1))) if x.itemsize == 8 else (0, total(x))
        )
        carried = (high % count << 32) + low
        floor = (high // count << 32) + carried // count
        return (floor + ((floor < 0) & (carried % count != 0) & (x.dtype.kind == "i"))).astype(x.dtype)[...]
