"""The structs that kernels take by value. CuPy checks no argument's type, so every field is 64 bits wide."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._arguments import Shape
from fastnn._backend import Array
from fastnn._dtypes import Element
from fastnn._gpu.variants import own_build

MOST_STRIDES = 6
Struct = NDArray[np.void]


def struct(words: Sequence[Any], dtype: type = np.uint64) -> Struct:
    """CuPy passes a NumPy array of one element by value."""
    values: NDArray[Any] = np.array([word % 2**64 for word in words] if dtype is np.uint64 else words, dtype)
    return values.view([("words", dtype, (len(values),))])


def divisor(value: int) -> list[int]:
    """Divisor in indexing.cuh."""
    shift = (value - 1).bit_length()
    return [value, -(-(1 << 63 + shift) // value), shift]


def table(rows: Iterable[Sequence[int]], count: int, width: int) -> list[int]:
    """An array of `count` structs, of which the first are given."""
    words = [word for row in rows for word in row]
    if len(words) > count * width:
        raise ValueError(f"the GPU's kernels take at most {count} axes that cannot be merged")
    return words + [0] * (count * width - len(words))


def axes(lengths_and_strides: Sequence[tuple[int, int]], most: int) -> list[int]:
    """Axes<most> in indexing.cuh, from the innermost axis outwards."""
    return [len(lengths_and_strides), *table(([*divisor(n), stride] for n, stride in lengths_and_strides), most, 4)]


def merged_strides(shape: Shape, strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """The lengths and strides of the fewest axes that number the same elements, innermost first."""
    merged: list[tuple[int, int]] = []
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * length, merged[-1][1])
        elif length > 1:
            merged.append((length, stride))
    return merged


@lru_cache(maxsize=256)
def _format(type: Element, shape: Shape, strides: tuple[int, ...], itemsize: int) -> Struct:
    merged = merged_strides((*shape, itemsize // type.size), (*strides, type.size))
    steps = [(length, stride // type.size) for length, stride in merged]
    is_dense = len(steps) == 1 and steps[0][1] == 1
    return struct([int(type), *axes([] if is_dense else steps, MOST_STRIDES)])


class Operand(NamedTuple):
    array: Array
    type: Element  # of its elements, or of the parts of complex ones

    @property
    def size(self) -> int:
        return int(self.array.nbytes) // self.type.size

    @property
    def arguments(self) -> tuple[Array, Struct]:
        """INPUT or OUTPUT in elements.cuh."""
        return self.array, _format(self.type, self.array.shape, self.array.strides, self.array.itemsize)


def common_element(*operands: Operand) -> Element | None:
    """ELEMENT for a kernel on these arrays; None stands for Any."""
    dense = all(operand.array.flags.c_contiguous for operand in operands)
    return own_build(*(operand.type for operand in operands)) if dense else None
