"""Adding a bias along one axis, and its gradient."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Shape, axes_of, integers
from fastnn._core.backend import Array
from fastnn._core.dtypes import NUMBERS, DType, Element, Kind, element_of
from fastnn._core.layout import Order, compact
from fastnn._core.plans import MapPlan
from fastnn._ops.call import Options
from fastnn._ops.local import LocalCall
from fastnn._ops.reduce import Reduce


def _parse(axis: Any, dtype: Any) -> Options:
    return integers("axis", axis), dtypes.requested(dtype)


def one_axis(axis: int | tuple[int, ...], rank: int) -> int:
    axes = axes_of(axis, rank)
    if len(axes) != 1:
        raise ValueError(f"axis={axis} must name exactly one axis")
    return axes[0]


def run_length(shape: Shape, axis: int, order: Order) -> int:
    """How many adjacent elements have one index along the axis."""
    return math.prod(shape[inner] for inner in order[order.index(axis) + 1 :])


def _check_range(dtype: DType, bias: Array) -> None:
    bias = compact(bias)
    limits, lowest, highest = np.iinfo(dtype), int(bias.min()), int(bias.max())
    if lowest < limits.min or highest > limits.max:
        raise ValueError(f"bias runs from {lowest} to {highest}, but must fit the result's dtype, {dtype}")


def per_channel(name: str, values: Array, length: int, result: DType) -> Element:
    """Checks an operand with one value for each index of an axis."""
    if values.shape != (length,):
        raise ValueError(f"{name} has shape {values.shape}, but must be 1-D and as long as the axis: {length}")
    # An empty list has no dtype worth the name.
    return dtypes.converted(name, values.dtype, result) if length else element_of("the result", result)


class BiasAdd(LocalCall):
    names: ClassVar[tuple[str, ...]] = ("x", "bias")
    parse = staticmethod(_parse)
    formula, elementwise = "Bias", True

    def __init__(self, x: Array, bias: Array, axis: int | tuple[int, ...], dtype: DType | None) -> None:
        self.shape = x.shape
        source = element_of("x", x.dtype, NUMBERS)
        self.dtype = dtypes.result_dtype(dtype, x.dtype, source.kind)
        self.axis = one_axis(axis, len(x.shape))
        length, result = x.shape[self.axis], element_of("the result", self.dtype)
        self.types: tuple[Element, ...] = (source, per_channel("bias", bias, length, self.dtype), result)
        if result.kind == Kind.INTEGER and length and not np.can_cast(bias.dtype, self.dtype):
            self.check_values = partial(_check_range, self.dtype)

    def plan(self, order: Order) -> MapPlan:
        source, *_, result = self.types
        work = result if result.kind == Kind.INTEGER else dtypes.working_float(source, result)
        if result.kind == Kind.COMPLEX:
            work = Element.COMPLEX64 if work == Element.FLOAT32 else Element.COMPLEX128
        channels, inner = self.shape[self.axis], run_length(self.shape, self.axis, order)
        return MapPlan("map", self.types, self.formula, work, result, len(self.names) - 1, channels, inner)


class BiasAddScaled(BiasAdd):
    names, formula = ("x", "bias", "scale"), "BiasScale"

    def __init__(self, x: Array, bias: Array, scale: Array, *options: Any) -> None:
        super().__init__(x, bias, *options)
        if self.types[-1].kind != Kind.FLOATING:
            raise TypeError(f"scale needs a floating result, but that has dtype {self.dtype}; name another with dtype=")
        self.types = (*self.types[:2], per_channel("scale", scale, x.shape[self.axis], self.dtype), self.types[-1])


class BiasAddGrad(Reduce):
    names = ("grad",)
    honours_masks = False
    parse = staticmethod(_parse)  # type: ignore[assignment]

    def __init__(self, grad: Array, axis: int | tuple[int, ...], dtype: DType | None) -> None:
        result = dtypes.result_dtype(dtype, grad.dtype, element_of("grad", grad.dtype, NUMBERS).kind)
        others = set(range(len(grad.shape))) - {one_axis(axis, len(grad.shape))}
        super().__init__(grad, "sum", tuple(others), False, result)
