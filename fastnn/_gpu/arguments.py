"""The arrays that a launch is prepared for, and the fields of the structs that all kernels share."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastnn._core.arguments import Shape
from fastnn._core.dtypes import Element
from fastnn._core.plans import MapPlan
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.variants import PACK_BYTES, Storage, own_build

MOST_STRIDES = constant("elements.cuh", "MOST_STRIDES")
NARROW_LIMIT = 1 << 30  # elements; below it, the sum of any two offsets fits 32 bits

Axis = tuple[int, int]  # a length and a stride


def axes(innermost_first: Sequence[Axis]) -> Fields:
    return {"rank": len(innermost_first), "axis": innermost_first}


def strides_of(shape: Sequence[int]) -> list[int]:
    """Of a dense array, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def merged(outermost_first: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that number the same elements: at least one, and the innermost first."""
    result: list[Axis] = []
    for length, stride in reversed(list(outermost_first)):
        if result and stride == result[-1][0] * result[-1][1]:
            result[-1] = (result[-1][0] * length, result[-1][1])
        elif length > 1:
            result.append((length, stride))
    return result or [(1, 1)]


class Operand(NamedTuple):
    """All that a prepared launch may assume of an array."""

    type: Element  # of its elements, or of the parts of complex ones
    axes: list[Axis]  # in elements of that type, from the outermost
    misalignment: int  # bytes from the start of a pack to its own

    @classmethod
    def of(cls, type: Element, shape: Shape, strides: Shape, itemsize: int, address: int) -> "Operand":
        steps = [(length, stride // type.size) for length, stride in zip(shape, strides, strict=True)]
        return cls(type, [*steps, (itemsize // type.size, 1)], address % PACK_BYTES)

    @property
    def size(self) -> int:
        return math.prod(length for length, _ in self.axes)

    @property
    def is_packed(self) -> bool:
        return merged(self.axes) == [(self.size, 1)] and not self.misalignment

    @property
    def is_narrow(self) -> bool:
        return max(self.size, sum((length - 1) * abs(stride) for length, stride in self.axes)) < NARROW_LIMIT

    @property
    def format(self) -> Fields:
        return {"type": self.type, "strides": axes(merged(self.axes))}


def per_channel_fields(plan: MapPlan, values: Operand) -> Fields:
    return {"format": values.format, "rounding": plan.rounding, "inner": plan.inner, "channels": plan.channels}


def activation_fields(activation: MapPlan | None, bias: Operand) -> Fields | None:
    if activation is None:
        return None
    return {
        "bias": per_channel_fields(activation, bias),
        "has_bias": activation.per_channel,
        "wide_slope": activation.parameter,
        "narrow_slope": activation.parameter if activation.work == Element.FLOAT32 else 0,
    }


def storage_of(*operands: Operand) -> Storage:
    """The quickest build that serves these arrays."""
    element = own_build(*(operand.type for operand in operands))
    is_strided = element is None or not all(operand.is_packed for operand in operands)
    return Storage(element, is_strided, all(operand.is_narrow for operand in operands))


def tiled_storage_of(*operands: Operand) -> Storage:
    """A kernel that copies tiles to shared memory has one build for the views of all types."""
    storage = storage_of(*operands)
    return Storage(is_narrow=storage.is_narrow) if storage.is_strided else storage


def general_storage_of(*operands: Operand) -> Storage:
    """A general kernel has fewer builds: views share the one for any type, and offsets have 64 bits."""
    storage = storage_of(*operands)
    return Storage() if storage.is_strided else Storage(storage.element, is_strided=False)
