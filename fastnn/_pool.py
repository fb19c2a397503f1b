"""Fractional max and average pooling, and their gradients."""

from numpy.typing import DTypeLike

from fastnn._core.backend import Array
from fastnn._dispatch import dispatch
from fastnn._ops.pool import AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad, cache_of
from fastnn._regions import Regions, cells_of


def fractional_max_pool(x: Array, regions: Regions, *, out: Array | None = None) -> Array:
    """The maximum of each cell of x, an array of floats or integers. A NaN is its cell's maximum.

    `out`, if given, receives the result, and has exactly its shape and dtype.

    Examples
    --------
    >>> fastnn.fractional_max_pool([3, 1, 4, 1, 5], fastnn.Regions([[0, 2, 5]], axis=0))
    array([3, 5])
    """
    return dispatch(MaxPool, (x,), (cells_of(regions), None), out, cache_of(regions))


def fractional_max_pool_grad(grad: Array, x: Array, regions: Regions, *, out: Array | None = None) -> Array:
    """The gradient of `fractional_max_pool` with respect to x, in the dtype of `grad`.

    Each cell's gradient goes to its first maximum, or first NaN, in the index order of x.

    Examples
    --------
    >>> fastnn.fractional_max_pool_grad([10, 20], [3, 3, 4, 1, 5], fastnn.Regions([[0, 2, 5]], axis=0))
    array([10,  0,  0,  0, 20])
    """
    return dispatch(MaxPoolGrad, (x, grad), (cells_of(regions), None), out, cache_of(regions))


def fractional_avg_pool(
    x: Array, regions: Regions, *, dtype: DTypeLike | None = None, out: Array | None = None
) -> Array:
    """The mean of each cell of x. The result has the dtype of x (float64 for integers and bool), or `dtype`.

    Examples
    --------
    >>> fastnn.fractional_avg_pool([3, 1, 4, 1, 4], fastnn.Regions([[0, 2, 5]], axis=0))
    array([2., 3.])
    """
    return dispatch(AvgPool, (x,), (cells_of(regions), dtype), out, cache_of(regions))


def fractional_avg_pool_grad(grad: Array, regions: Regions, *, out: Array | None = None) -> Array:
    """The gradient of `fractional_avg_pool` with respect to x: each cell's own, spread evenly over the cell.

    Examples
    --------
    >>> fastnn.fractional_avg_pool_grad([2, 6], fastnn.Regions([[0, 2, 5]], axis=0))
    array([1., 1., 2., 2., 2.])
    """
    return dispatch(AvgPoolGrad, (grad,), (cells_of(regions), None), out, cache_of(regions))
