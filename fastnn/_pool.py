"""Fractional max and average pooling, and their gradients."""

from numpy.typing import DTypeLike

from fastnn import _dtypes
from fastnn._arguments import Shape, flag
from fastnn._backend import Array, Call
from fastnn._dispatch import adopt, adopt_pair
from fastnn._dtypes import REALS, REALS_AND_BOOL, DType, Element, Kind, element_of, working_float
from fastnn._layout import Order, merge_axes
from fastnn._plans import PoolPlan
from fastnn._regions import Regions, by_axis, checked, resized


def fractional_max_pool(x: Array, regions: Regions, *, out: Array | None = None) -> Array:
    """The maximum of each cell of x, an array of floats or integers. A NaN is its cell's maximum.

    `out`, if given, receives the result, and has exactly its shape and dtype.

    Examples
    --------
    >>> fastnn.fractional_max_pool([3, 1, 4, 1, 5], fastnn.Regions([[0, 2, 5]], axis=0))
    array([3, 5])
    """
    backend, x = adopt("x", x)
    source = element_of("x", x.dtype, REALS)
    return backend.execute(_call("max_pool", regions, x.shape, (source,), _dtypes.native(x.dtype)), (x,), out)


def fractional_max_pool_grad(grad: Array, x: Array, regions: Regions, *, out: Array | None = None) -> Array:
    """The gradient of `fractional_max_pool` with respect to x, in the dtype of `grad`.

    Each cell's share goes to its first maximum, or first NaN, in the index order of x.

    Examples
    --------
    >>> fastnn.fractional_max_pool_grad([10, 20], [3, 3, 4, 1, 5], fastnn.Regions([[0, 2, 5]], axis=0))
    array([10,  0,  0,  0, 20])
    """
    backend, x, grad = adopt_pair("x", x, "grad", grad)
    sources = (element_of("x", x.dtype, REALS), element_of("grad", grad.dtype, REALS))
    call = _call("max_pool_grad", regions, x.shape, sources, _dtypes.native(grad.dtype))
    if grad.shape != call.pooled_shape:
        raise ValueError(f"grad has shape {grad.shape}, but must have the pooled shape of x: {call.pooled_shape}")
    return backend.execute(call, (x, grad), out)


def fractional_avg_pool(
    x: Array, regions: Regions, *, dtype: DTypeLike | None = None, out: Array | None = None
) -> Array:
    """The mean of each cell of x. The result has the dtype of x (float64 for integers and bool), or `dtype`.

    Examples
    --------
    >>> fastnn.fractional_avg_pool([3, 1, 4, 1, 4], fastnn.Regions([[0, 2, 5]], axis=0))
    array([2., 3.])
    """
    backend, x = adopt("x", x)
    source = element_of("x", x.dtype, REALS_AND_BOOL)
    result = _dtypes.result_dtype(_dtypes.requested(dtype), _dtypes.floating(x.dtype), Kind.FLOATING, Kind.FLOATING)
    return backend.execute(_call("avg_pool", regions, x.shape, (source,), result), (x,), out)


def fractional_avg_pool_grad(grad: Array, regions: Regions, *, out: Array | None = None) -> Array:
    """The gradient of `fractional_avg_pool` with respect to x: each cell's share, spread evenly over the cell.

    Examples
    --------
    >>> fastnn.fractional_avg_pool_grad([2, 6], fastnn.Regions([[0, 2, 5]], axis=0))
    array([1., 1., 2., 2., 2.])
    """
    backend, grad = adopt("grad", grad)
    source = element_of("grad", grad.dtype, REALS_AND_BOOL)
    result = _dtypes.native(_dtypes.floating(grad.dtype))
    return backend.execute(_call("avg_pool_grad", regions, grad.shape, (source,), result), (grad,), out)


def _call(kernel: str, regions: Regions, shape: Shape, sources: tuple[Element, ...], dtype: DType) -> "PoolCall":
    calls, key = checked(regions)._calls, (kernel, shape, sources, dtype)
    call: PoolCall | None = calls.get(key)
    if call is None:
        if len(calls) >= 32:
            calls.clear()
        call = calls[key] = PoolCall(kernel, regions, shape, sources, dtype)
    return call


class PoolCall(Call):
    """`shape` is that of the first input."""

    def __init__(self, kernel: str, regions: Regions, shape: Shape, sources: tuple[Element, ...], dtype: DType) -> None:
        self.boundaries = by_axis(regions, len(shape))
        if kernel == "avg_pool_grad":
            self.full_shape, self.pooled_shape = resized("grad", shape, self.boundaries, pooling=False), shape
        else:
            self.full_shape, self.pooled_shape = shape, resized("x", shape, self.boundaries, pooling=True)
        super().__init__(shape, self.full_shape if kernel.endswith("_grad") else self.pooled_shape, dtype)
        self.kernel, self.uploads = kernel, regions._uploads
        self.overlapping = flag("overlapping", regions._overlapping)
        self.types = (*sources, element_of("the result", dtype))

    def plan(self, order: Order) -> PoolPlan:
        roles = ((self.full_shape[axis], axis if axis in self.boundaries else None) for axis in order)
        merged = merge_axes(roles, lambda axis: axis is None)
        if all(axis is None for _, axis in merged):  # every pooled axis has length 1, but kernels need one
            merged.insert(0, (1, min(self.boundaries)))
        places = {axis: place for place, (_, axis) in enumerate(merged) if axis is not None}

        source, result = self.types[0], self.types[-1]
        work = share_work = working_float(source, result)
        if self.kernel.startswith("max"):
            work = _dtypes.ordering_type(source)
            share_work = Element.UINT64 if result.kind == Kind.INTEGER else working_float(result)
        return PoolPlan(
            kernel=self.kernel,
            types=self.types,
            axes=tuple((length, None if axis is None else self.boundaries[axis]) for length, axis in merged),
            index_order=tuple(places[axis] for axis in sorted(places)),
            overlapping=self.overlapping,
            work=work,
            share_work=share_work,
            uploads=self.uploads,
        )
