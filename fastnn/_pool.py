"""Fractional max and average pooling, and their gradients."""

from numpy.typing import DTypeLike

from fastnn._core.backend import Array
from fastnn._dispatch import dispatch, dispatch_given
from fastnn._ops.pool import AvgPool, MaxPool, cache_of
from fastnn._regions import Regions, cells_of

MaxPoolGrad, WinnersGrad = MaxPool.taking("x", "grad", "winners"), MaxPool.taking("winners", "grad")
AvgPoolGrad = AvgPool.taking("grad")


def fractional_max_pool(x: Array, regions: Regions, *, return_winners: bool = False, out: Array | None = None) -> Array:
    """The maximum of each cell of x, an array of floats or integers. A NaN is its cell's maximum.

    With `return_winners`, the result is a pair. The second has each maximum's place in its own cell, counted in the
    index order of x, in the smallest unsigned dtype that serves the largest cell.
    `out`, if given, receives the result, and has exactly its shape and dtype.

    >>> fastnn.fractional_max_pool([3, 1, 4, 1, 5], fastnn.Regions([[0, 2, 5]], axis=0), return_winners=True)
    (array([3, 5]), array([0, 2], dtype=uint8))
    """
    return dispatch(MaxPool, (x,), (cells_of(regions), return_winners), out, cache_of(regions))


def fractional_max_pool_grad(
    grad: Array, x: Array | None, regions: Regions, *, winners: Array | None = None, out: Array | None = None
) -> Array:
    """The gradient of `fractional_max_pool` with respect to x, in the dtype of `grad`.

    Each cell's gradient goes to its first maximum, or first NaN, in the index order of x. Given the `winners`, it goes
    to those, x is not read and may be None, and a winner beyond its cell gets nothing.

    >>> fastnn.fractional_max_pool_grad([10, 20], [3, 3, 4, 1, 5], fastnn.Regions([[0, 2, 5]], axis=0))
    array([10,  0,  0,  0, 20])
    """
    if x is None and winners is None:
        raise TypeError("x is None, but must be an array unless winners is given")
    operation, inputs = (WinnersGrad, (winners, grad)) if x is None else (MaxPoolGrad, (x, grad, winners))
    return dispatch_given(operation, inputs, (cells_of(regions), False), out, cache_of(regions))


def fractional_avg_pool(
    x: Array, regions: Regions, *, dtype: DTypeLike | None = None, out: Array | None = None
) -> Array:
    """The mean of each cell of x. The result has the dtype of x (float64 for integers and bool), or `dtype`.

    >>> fastnn.fractional_avg_pool([3, 1, 4, 1, 4], fastnn.Regions([[0, 2, 5]], axis=0))
    array([2., 3.])
    """
    return dispatch(AvgPool, (x,), (cells_of(regions), dtype), out, cache_of(regions))


def fractional_avg_pool_grad(grad: Array, regions: Regions, *, out: Array | None = None) -> Array:
    """The gradient of `fractional_avg_pool` with respect to x: each cell's own, spread evenly over the cell.

    >>> fastnn.fractional_avg_pool_grad([2, 6], fastnn.Regions([[0, 2, 5]], axis=0))
    array([1., 1., 2., 2., 2.])
    """
    return dispatch(AvgPoolGrad, (grad,), (cells_of(regions), None), out, cache_of(regions))
