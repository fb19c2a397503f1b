"""The one struct that each kernel takes by value. CuPy checks no argument's type, so it is made of 64-bit words."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._core.arguments import Shape
from fastnn._core.dtypes import Element
from fastnn._core.plans import Activation
from fastnn._gpu.variants import PACK_BYTES, Storage, own_build

MOST_STRIDES = 8  # of a Format in elements.cuh
NARROW_LIMIT = 1 << 30  # elements; below it, the sum of any two offsets fits 32 bits

Struct = NDArray[np.void]
Words = list[int]
Axis = tuple[int, int]  # a length and a stride


def struct(words: Sequence[int]) -> Struct:
    return np.array([word % 2**64 for word in words], np.uint64).view([("words", np.uint64, (len(words),))])


def reals(values: Sequence[float], dtype: type = np.float64) -> Words:
    """Two float32 values share a word."""
    words: Words = np.array(values, dtype).view(np.uint64).tolist()
    return words


def ints(values: Sequence[int]) -> Words:
    """Of 32 bits, two to a word."""
    return reals(values, np.int32)


def divisor(value: int) -> Words:
    """Divisor in indexing.cuh."""
    shift = (value - 1).bit_length()
    return [value, -(-(1 << 63 + shift) // value), shift | -(-(1 << 31 + shift) // value) << 32]


def table(rows: Iterable[Sequence[int]], count: int, width: int) -> Words:
    """An array of `count` structs, of which the first are given."""
    words = [word for row in rows for word in row]
    if len(words) > count * width:
        raise ValueError(f"the GPU's kernels take at most {count} axes that cannot be merged")
    return words + [0] * (count * width - len(words))


def axes(innermost_first: Sequence[Axis], most: int) -> Words:
    """Axes<most> in indexing.cuh."""
    return [len(innermost_first), *table(([*divisor(n), stride] for n, stride in innermost_first), most, 4)]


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
    def format(self) -> Words:
        """Format in elements.cuh."""
        return [int(self.type), *axes(merged(self.axes), MOST_STRIDES)]


def formats(*operands: Operand) -> Words:
    return [word for operand in operands for word in operand.format]


def per_channel(values: Operand, rounding: Element, inner: int) -> Words:
    """PerChannel in channels.cuh."""
    return [*values.format, int(rounding), *divisor(inner), *divisor(values.size)]


def activation_words(activation: Activation | None, bias: Operand) -> Words:
    """Activation in channels.cuh, or NoActivation."""
    if activation is None:
        return [0]
    slopes = reals([activation.slope]) + reals([activation.slope * (activation.work == Element.FLOAT32), 0], np.float32)
    return [*per_channel(bias, activation.rounding, activation.inner), activation.has_bias, *slopes]


def storage_of(*operands: Operand) -> Storage:
    """The quickest build that serves these arrays."""
    element = own_build(*(operand.type for operand in operands))
    is_strided = element is None or not all(operand.is_packed for operand in operands)
    return Storage(element, is_strided, all(operand.is_narrow for operand in operands))


def general_storage_of(*operands: Operand) -> Storage:
    """A general kernel has fewer builds: views share the one for any type, and offsets have 64 bits."""
    storage = storage_of(*operands)
    return Storage() if storage.is_strided else Storage(storage.element, is_strided=False)
