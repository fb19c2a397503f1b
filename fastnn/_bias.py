"""Adding a bias along one axis, and its gradient."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from fastnn import _dtypes
from fastnn._arguments import Integers, Shape, axes_of, integers
from fastnn._backend import Array, Call
from fastnn._dispatch import adopt, adopt_pair
from fastnn._dtypes import NUMBERS, DType, Element, Kind, element_of
from fastnn._layout import Order
from fastnn._plans import BiasPlan, Operator
from fastnn._reduce import ReduceCall


def bias_add(
    x: Array, bias: Array, *, axis: Integers, dtype: DTypeLike | None = None, out: Array | None = None
) -> Array:
    """Adds ``bias[i]`` to every element of x whose index along `axis` is i.

    Parameters
    ----------
    x : array of floats, integers (which wrap) or complex numbers
    bias : 1-D array, exactly as long as the axis
        It is converted to the result's dtype. An integer that does not fit is an error.
    axis : int
    dtype : dtype, optional
        Of the result; by default that of x.
    out : array, optional
        Receives the result, and has exactly its shape and dtype. ``out=x`` works in place.

    Examples
    --------
    >>> fastnn.bias_add([[1, 2], [3, 4]], [10, 20], axis=0)
    array([[11, 12],
           [23, 24]])
    """
    backend, x, bias = adopt_pair("x", x, "bias", bias)
    call = _checked_add(x.shape, x.dtype, bias.shape, bias.dtype, integers("axis", axis), _dtypes.requested(dtype))
    if call.bias_may_not_fit and not adopt("bias", bias)[0].is_lazy:
        limits, lowest, highest = np.iinfo(call.dtype), int(bias.min()), int(bias.max())
        if lowest < limits.min or highest > limits.max:
            raise ValueError(f"bias runs from {lowest} to {highest}, but must fit the result's dtype, {call.dtype}")
    return backend.execute(call, (x, bias), out)


def bias_add_grad(grad: Array, *, axis: Integers, dtype: DTypeLike | None = None, out: Array | None = None) -> Array:
    """The gradient of `bias_add` with respect to the bias: the sum of `grad` over every axis but `axis`.

    Floats are accumulated wide and rounded once. `dtype` and `out` are as in `bias_add`.

    Examples
    --------
    >>> fastnn.bias_add_grad([[1, 2], [3, 4]], axis=0)
    array([3, 7])
    """
    backend, grad = adopt("grad", grad)
    call = _checked_grad(grad.shape, grad.dtype, integers("axis", axis), _dtypes.requested(dtype))
    return backend.execute(call, (grad,), out)


def _one_axis(axis: int | tuple[int, ...], rank: int) -> int:
    axes = axes_of(axis, rank)
    if len(axes) != 1:
        raise ValueError(f"axis={axis} must name exactly one axis")
    return axes[0]


class BiasCall(Call):
    elementwise = True

    def __init__(
        self,
        shape: Shape,
        x_dtype: DType,
        bias_shape: Shape,
        bias_dtype: DType,
        axis: int | tuple[int, ...],
        dtype: DType | None,
    ) -> None:
        source = element_of("x", x_dtype, NUMBERS)
        super().__init__(shape, shape, _dtypes.result_dtype(dtype, x_dtype, source.kind))
        self.axis = _one_axis(axis, len(shape))
        if bias_shape != (shape[self.axis],):
            raise ValueError(
                f"bias has shape {bias_shape}, but must be 1-D and as long as the axis: {shape[self.axis]}"
            )
        result = element_of("the result", self.dtype)
        # An empty list has no dtype worth the name.
        self.types = (source, _dtypes.converted("bias", bias_dtype, self.dtype) if bias_shape[0] else result, result)
        self.bias_may_not_fit = (
            result.kind == Kind.INTEGER and bias_shape[0] > 0 and not np.can_cast(bias_dtype, self.dtype)
        )

    def plan(self, order: Order) -> BiasPlan:
        source, _, result = self.types
        work = result if result.kind == Kind.INTEGER else _dtypes.working_float(source, result)
        if result.kind == Kind.COMPLEX:
            work = Element.COMPLEX64 if work == Element.FLOAT32 else Element.COMPLEX128
        inner = math.prod(self.shape[axis] for axis in order[order.index(self.axis) + 1 :])
        return BiasPlan("bias_add", self.types, inner, work)


class BiasGradCall(ReduceCall):
    tuned = True


_checked_add = lru_cache(maxsize=256)(BiasCall)


@lru_cache(maxsize=256)
def _checked_grad(shape: Shape, grad_dtype: DType, axis: int | tuple[int, ...], dtype: DType | None) -> ReduceCall:
    source = element_of("grad", grad_dtype, NUMBERS)
    result = _dtypes.result_dtype(dtype, grad_dtype, source.kind)
    kept = _one_axis(axis, len(shape))
    return BiasGradCall(Operator.SUM, shape, source, set(range(len(shape))) - {kept}, False, result)
