"""Reductions over any axes."""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastnn import _dtypes
from fastnn._arguments import Integers, Shape, axes_of, flag, integers
from fastnn._backend import Array, Call, Executor
from fastnn._dispatch import BACKENDS, adopt
from fastnn._dtypes import ANY_KIND, REALS_AND_BOOL, DType, Element, Kind, element_of
from fastnn._layout import Order, merge_axes
from fastnn._plans import Operator, ReducePlan

# As globals, since looking a member up on its class takes a tenth of a tiny call's time.
SUM, MEAN, PROD, NORM, MIN, MAX, ALL, ANY = Operator
_OF_NOTHING = {MEAN: math.nan, PROD: 1, ALL: 1}


def reduce_sum(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The sum over some axes, as `numpy.sum`. Floats are accumulated wide on every axis, and rounded once.

    Parameters
    ----------
    x : array of bool, integers, floats or complex numbers
    axis : int, or a tuple or list of them, optional
        By default all axes; ``()`` reduces none.
    keepdims : bool
        Whether the reduced axes stay, with length 1.
    dtype : dtype, optional
        Of the result; by default NumPy's. It never narrows the arithmetic.
    out : array, optional
        Receives the result, and has exactly its shape and dtype.

    Examples
    --------
    >>> fastnn.reduce_sum([[1, 2], [3, 4]], axis=0)
    array([4, 6])
    """
    return _reduce(SUM, x, axis, keepdims, dtype, out)


def reduce_mean(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The mean over some axes, as `numpy.mean`; NaN for no values. The arguments are those of `reduce_sum`.

    Examples
    --------
    >>> fastnn.reduce_mean([[1, 2], [3, 4]], axis=1)
    array([1.5, 3.5])
    """
    return _reduce(MEAN, x, axis, keepdims, dtype, out)


def reduce_prod(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The product over some axes, as `numpy.prod`. The arguments are those of `reduce_sum`.

    Examples
    --------
    >>> fastnn.reduce_prod([[1, 2], [3, 4]], axis=1)
    array([ 2, 12])
    """
    return _reduce(PROD, x, axis, keepdims, dtype, out)


def reduce_euclidean_norm(
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The root of the sum of squared magnitudes, as `numpy.linalg.vector_norm`, but no square over- or underflows.

    The arguments are those of `reduce_sum`.

    Examples
    --------
    >>> fastnn.reduce_euclidean_norm([[3e200, 4e200]], axis=1)
    array([5.e+200])
    """
    return _reduce(NORM, x, axis, keepdims, dtype, out)


def reduce_min(x: Array, axis: Integers | None = None, *, keepdims: bool = False, out: Array | None = None) -> Array:
    """The minimum over some axes, as `numpy.min`: NaN if any value is. The arguments are those of `reduce_sum`.

    Examples
    --------
    >>> fastnn.reduce_min([[1, 5], [3, 4]], axis=0)
    array([1, 4])
    """
    return _reduce(MIN, x, axis, keepdims, None, out)


def reduce_max(x: Array, axis: Integers | None = None, *, keepdims: bool = False, out: Array | None = None) -> Array:
    """The maximum over some axes, as `numpy.max`: NaN if any value is. The arguments are those of `reduce_sum`.

    Examples
    --------
    >>> fastnn.reduce_max([[1, 5], [3, 4]], axis=0)
    array([3, 5])
    """
    return _reduce(MAX, x, axis, keepdims, None, out)


def reduce_all(x: Array, axis: Integers | None = None, *, keepdims: bool = False, out: Array | None = None) -> Array:
    """Whether no value is zero, as `numpy.all`; it stops early. The arguments are those of `reduce_sum`.

    Examples
    --------
    >>> fastnn.reduce_all([[1, 0], [3, 4]], axis=1)
    array([False,  True])
    """
    return _reduce(ALL, x, axis, keepdims, None, out)


def reduce_any(x: Array, axis: Integers | None = None, *, keepdims: bool = False, out: Array | None = None) -> Array:
    """Whether any value is not zero, as `numpy.any`; it stops early. The arguments are those of `reduce_sum`.

    Examples
    --------
    >>> fastnn.reduce_any([[1, 0], [0, 0]], axis=1)
    array([ True, False])
    """
    return _reduce(ANY, x, axis, keepdims, None, out)


def _reduce(operator: Operator, x: Any, axis: Any, keepdims: Any, dtype: Any, out: Array | None) -> Array:
    backend: Executor | None = BACKENDS.get(type(x))  # a tiny call notices each step
    if backend is None:
        backend, x = adopt("x", x)
    call = _checked(
        operator,
        x.shape,
        x.dtype,
        None if axis is None else integers("axis", axis),
        keepdims is not False and flag("keepdims", keepdims),
        None if dtype is None else _dtypes.requested(dtype),
    )
    result = backend.execute(call, (x,), out)
    return result if call.shape or out is not None else result[()]


@lru_cache(maxsize=256)
def _checked(
    operator: Operator,
    shape: Shape,
    x_dtype: DType,
    axis: int | tuple[int, ...] | None,
    keepdims: bool,
    dtype: DType | None,
) -> "ReduceCall":
    source = element_of("x", x_dtype, REALS_AND_BOOL if operator in (MIN, MAX) else ANY_KIND)
    default = _default_dtype(operator, x_dtype)
    lowest = source.kind if operator in (SUM, PROD) else element_of("the result", default).kind
    result = _dtypes.result_dtype(dtype, default, lowest)
    if not shape and axis in (0, -1):  # which NumPy lets pass
        axis = ()
    axes = range(len(shape)) if axis is None else axes_of(axis, len(shape))
    if operator in (MIN, MAX) and any(shape[one] == 0 for one in axes):
        raise ValueError(f"axis={axis} of x with shape {shape} is empty, but {operator.name.lower()} needs a value")
    return ReduceCall(operator, shape, source, axes, keepdims, result)


def _default_dtype(operator: Operator, dtype: DType) -> DType:
    if operator in (ALL, ANY):
        return np.dtype(bool)
    if operator in (SUM, PROD) and dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    if operator == NORM and dtype.kind == "c":
        return np.finfo(dtype).dtype
    return _dtypes.floating(dtype) if operator in (MEAN, NORM) else dtype


class ReduceCall(Call):
    tuned = False

    def __init__(
        self, operator: Operator, shape: Shape, source: Element, axes: Collection[int], keepdims: bool, dtype: DType
    ) -> None:
        self.result_axes = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
        super().__init__(shape, tuple(1 if axis in axes else shape[axis] for axis in self.result_axes), dtype)
        self.operator, self.source, self.axes = operator, source, axes
        self.count = math.prod(shape[axis] for axis in axes)
        self.fill = _OF_NOTHING.get(operator, 0)

    def result_order(self, order: Order) -> Order:
        return tuple(self.result_axes.index(axis) for axis in order if axis in self.result_axes)

    def plan(self, order: Order) -> ReducePlan:
        axes = [(self.input_shape[axis], axis in self.axes) for axis in order]
        source, result = self.source, element_of("the result", self.dtype)
        operator = self.operator
        if result == Element.BOOL:  # a sum or a product of bools, asked for as bool
            operator = {SUM: ANY, PROD: ALL}.get(operator, operator)
        if source.kind == Kind.COMPLEX and operator in (SUM, MEAN):
            source, result = source.part, result.part
            axes.append((2, False))
        elif source.kind == Kind.COMPLEX and operator == NORM:
            source = source.part
            axes.append((2, True))
        merged = merge_axes(axes, lambda reduced: True) or [(1, False)]
        return ReducePlan(
            kernel="reduce",
            types=(source, result),
            operator=operator,
            lengths=tuple(length for length, _ in merged),
            ends_reduced=merged[-1][1],
            divisor=self.count if operator == MEAN else 1,
            tuned=self.tuned,
        )
