"""What all reductions share: their axes, and the operands that broadcast to x."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from fastnn._core.arguments import Shape, axes_of
from fastnn._core.backend import Array
from fastnn._core.dtypes import REALS_AND_BOOL, Element, Kind, element_of
from fastnn._core.layout import Order
from fastnn._ops.call import Call, Operation, Options


class OverAxes(Call):
    honours_masks = True
    operand_types: tuple[Element, ...] = ()  # of the inputs after x
    source: Element
    name: str
    alone: Operation  # with no further inputs
    chunk_options: Options  # of the same call on a part of x, without `keepdims`

    def __init__(
        self, x: Array, axis: int | tuple[int, ...] | None, keepdims: bool, skipna: bool, front: Shape = ()
    ) -> None:
        """`front` has the lengths of any axes of the result that come before those of x."""
        self.input_shape, self.keepdims, self.front, rank = x.shape, keepdims, front, len(x.shape)
        self.axes = tuple(range(rank) if axis is None else sorted(axes_of(axis, rank)))
        self.count = self.size_of(self.axes)
        self.result_axes = [one for one in range(rank) if keepdims or one not in self.axes]
        self.shape = (*front, *(1 if one in self.axes else x.shape[one] for one in self.result_axes))
        self.skipna = skipna and self.source.kind >= Kind.FLOATING

    def size_of(self, axes: Sequence[int]) -> int:
        return math.prod(self.input_shape[axis] for axis in axes)

    def result_order(self, order: Order) -> Order:
        own = (len(self.front) + self.result_axes.index(axis) for axis in order if axis in self.result_axes)
        return (*range(len(self.front)), *own)


@cache
def taking(operation: Any, *operands: str) -> Any:
    """The same operation with further inputs: `where`, `weights`, or both in that order."""

    class WithOperands(operation):  # type: ignore[misc]
        names, broadcasts = ("x", *operands), True

        def __init__(self, x: Array, *rest: Any) -> None:
            super().__init__(x, *rest[len(operands) :])
            self.operand_types = tuple(
                broadcasting(name, one, x.shape) for name, one in zip(operands, rest, strict=False)
            )

    return WithOperands if operands else operation


def broadcasting(name: str, operand: Array, shape: Shape) -> Element:
    """Checks an operand that broadcasts to x."""
    element = element_of(name, operand.dtype, (Kind.BOOL,) if name == "where" else REALS_AND_BOOL)
    pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
    if len(operand.shape) > len(shape) or any(own not in (1, length) for own, length in pairs):
        raise ValueError(f"{name} has shape {operand.shape}, but must broadcast to that of x: {shape}")
    return element
