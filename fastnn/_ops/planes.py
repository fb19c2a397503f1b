"""Max pooling with windows that are placed anew in every plane, for the PyTorch drop-in.

The arrays are (batch, channels, depth, height, width), with or without the depth, of one floating dtype, and all
dense in the same order: that one, or channels last. `starts` is int32, and lists each plane's starts along each axis.
`indices` is int64, and flat within a plane.
"""

import math
from collections.abc import Sequence

from fastnn._core.backend import Array, Backend
from fastnn._core.dtypes import Element, Kind, element_of
from fastnn._core.layout import Layout
from fastnn._core.plans import PlanesPlan


def plane_max(backend: Backend, x: Array, starts: Array, window: Sequence[int], indices: Array, out: Array) -> None:
    """Fills `out` and `indices` with each window's first maximum, or its last NaN."""
    _launch(backend, "plane_max", x, starts, window, indices, out, x, out)


def plane_max_grad(
    backend: Backend, grad: Array, starts: Array, window: Sequence[int], indices: Array, out: Array
) -> None:
    _launch(backend, "plane_max_grad", grad, starts, window, indices, out, out, grad)


def _launch(
    backend: Backend,
    kernel: str,
    source: Array,
    starts: Array,
    window: Sequence[int],
    indices: Array,
    out: Array,
    full: Array,
    pooled: Array,
) -> None:
    if not out.size:
        return
    element = element_of("x", source.dtype, (Kind.FLOATING,))
    arrays, lanes = [source, indices, out], 1
    if not all(array.flags.c_contiguous for array in arrays):
        arrays, lanes = [array.transpose(0, *range(2, out.ndim), 1) for array in arrays], out.shape[1]
    # The operators that call this are registered with PyTorch, where anyone can reach them.
    if not (
        all(a.flags.c_contiguous and Layout(*backend.describe(a)).is_dense() for a in (*arrays, starts))
        and (out.dtype, starts.dtype, indices.dtype) == (source.dtype, "int32", "int64")
        and full.ndim == pooled.ndim == len(window) + 2 in (4, 5)
        and (indices.shape, starts.shape) == (pooled.shape, (*full.shape[:2], sum(pooled.shape[2:])))
        and pooled.shape[:2] == full.shape[:2]
        and pooled.size
        and math.prod(full.shape[2:]) < 2**31
        and all(1 <= size <= length for size, length in zip(window, full.shape[2:], strict=True))
    ):
        raise ValueError(f"a window of {list(window)} and starts of shape {starts.shape} do not fit the arrays")

    lengths, counts, sizes = ((1, *values)[-3:] for values in (full.shape[2:], pooled.shape[2:], window))
    types = (element, Element.INT32, Element.INT64, element)

    def compute(inputs: tuple[Array, ...], target: Array) -> None:
        with_depth = starts
        if len(window) == 2:
            with_depth = backend.empty((*starts.shape[:2], starts.shape[2] + 1), starts.dtype)
            with_depth[..., 0], with_depth[..., 1:] = 0, starts
        backend.prepare(PlanesPlan(kernel, types, lengths, counts, sizes, lanes))(
            inputs[0], with_depth, inputs[1], target
        )

    backend.on_device(Layout(*backend.describe(out)).device or 0, compute, tuple(arrays[:2]), arrays[2], lambda: out)
