"""Parameters as lists of 64-bit words, for the kernels that do not fill their structs by name yet."""

from collections.abc import Iterable, Sequence

import numpy as np

from fastnn._core.dtypes import Element
from fastnn._core.plans import MapPlan
from fastnn._gpu.arguments import MOST_STRIDES, Axis, Operand, merged

Words = list[int]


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


def formats(*operands: Operand) -> Words:
    return [word for operand in operands for word in [int(operand.type), *axes(merged(operand.axes), MOST_STRIDES)]]


def per_channel(values: Operand, rounding: Element, inner: int) -> Words:
    """PerChannel in channels.cuh."""
    return [*formats(values), int(rounding), *divisor(inner), *divisor(values.size)]


def activation_words(activation: MapPlan | None, bias: Operand) -> Words:
    """Activation in channels.cuh, or NoActivation."""
    if activation is None:
        return [0]
    slope = activation.parameter
    slopes = reals([slope]) + reals([slope * (activation.work == Element.FLOAT32), 0], np.float32)
    return [*per_channel(bias, activation.rounding, activation.inner), activation.per_channel, *slopes]
