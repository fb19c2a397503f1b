"""Max pooling with windows that are placed anew in every plane, for the PyTorch drop-in on the CPU.

The arrays are (batch, channels, depth, height, width), with or without the depth, of one floating dtype, and all
dense in the same order: that one, or channels last. `starts` is int32, and lists each plane's starts along each axis.
`indices` is int64, and flat within a plane. Anyone can reach this through PyTorch's operators, so all that is checked.
"""

import math
from collections.abc import Sequence

import numpy as np

from fastnn._core.backend import Array, Backend
from fastnn._core.dtypes import Element, Kind, element_of, working_float
from fastnn._core.plans import PlanePoolPlan


def plane_max(backend: Backend, window: Sequence[int], x: Array, starts: Array, indices: Array, out: Array) -> None:
    """Fills `out` and `indices` with each window's first maximum, or its last NaN."""
    if not out.size:
        return
    fits = len(window) == x.ndim - 2 and all(1 <= size <= n for size, n in zip(window, x.shape[2:], strict=True))
    if not fits or (starts.shape, starts.dtype) != ((*x.shape[:2], sum(out.shape[2:])), "int32"):
        raise ValueError(f"a window of {list(window)} and starts of shape {starts.shape} do not fit the arrays")
    plan, (x, out, indices) = _plan("plane_max", x, out, indices, window)
    with_depth = np.zeros((*starts.shape[:2], sum(plan.counts)), np.int32)
    with_depth[..., -starts.shape[2] :] = starts
    backend.prepare(plan)(x, indices, with_depth, out)


def plane_max_grad(backend: Backend, grad: Array, indices: Array, out: Array) -> None:
    if out.size:
        plan, (out, grad, indices) = _plan("plane_max_grad", out, grad, indices, ())
        backend.prepare(plan)(grad, indices, out)


def _plan(
    kernel: str, full: Array, pooled: Array, indices: Array, window: Sequence[int]
) -> tuple[PlanePoolPlan, list[Array]]:
    """With the arrays' axes in memory order."""
    element, arrays, channels = element_of("x", full.dtype, (Kind.FLOATING,)), [full, pooled, indices], 1
    if not all(array.flags.c_contiguous for array in arrays):
        arrays, channels = [array.transpose(0, *range(2, array.ndim), 1) for array in arrays], full.shape[1]
    if not (
        all(isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned for array in arrays)
        and (pooled.dtype, indices.dtype, indices.shape) == (full.dtype, "int64", pooled.shape)
        and (pooled.ndim, pooled.shape[:2]) == (full.ndim, full.shape[:2])
        and full.ndim in (4, 5)
        and pooled.size
        and math.prod(full.shape[2:]) < 2**31
    ):
        raise ValueError(f"shapes {full.shape} and {pooled.shape} must be those of a dense pooling on the CPU")
    lengths, counts, sizes = ((1, *values)[-3:] for values in (full.shape[2:], pooled.shape[2:], window))
    types = (element, Element.INT64, Element.INT32, element) if window else (element, Element.INT64, element)
    return PlanePoolPlan(kernel, types, lengths, counts, sizes, channels, working_float(element)), arrays
