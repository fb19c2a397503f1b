"""How an array lies in memory, and the merging of neighbouring axes that an operation treats alike."""

import math
from collections.abc import Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.dtypes import DType

Order = tuple[int, ...]
Role = TypeVar("Role")


class Layout(NamedTuple):
    """All that a prepared call may assume of an array."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: DType
    alignment: int  # all that the back end's kernels know of its address
    device: int | None = None  # None is the host

    def order(self) -> Order:
        """The axes from the outermost to the innermost. A broadcast axis has no stride to go by, and stays in place."""
        axes, strides = range(len(self.shape)), self.strides
        steps = [abs(stride) for stride, length in zip(self.strides, self.shape, strict=True) if stride and length > 1]
        if 0 in self.shape or steps == sorted(steps, reverse=True):
            return tuple(axes)
        by_stride = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: -abs(strides[axis])))
        return tuple(next(by_stride) if strides[axis] else axis for axis in axes)


def stand_in(shape: Shape, dtype: DType) -> Layout:
    """All of an array that a Call reads."""
    return Layout(shape, (), dtype, True)


def compact(array: Any) -> Any:
    """A view with length 1 along each axis that is broadcast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def padded(shape: Shape, rank: int) -> Shape:
    """Its last axes, after as many of length 1 as broadcasting to this rank would add."""
    return ((1,) * rank + shape)[len(shape) :]


def run_length(shape: Shape, axis: int, order: Order) -> int:
    """How many adjacent elements have one index along the axis."""
    return math.prod(shape[inner] for inner in order[order.index(axis) + 1 :])


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def merge_axes(axes: Iterable[tuple[int, Role]], carried: Role) -> list[tuple[int, Role]]:
    """From (length, role) in memory order, drops axes of length 1 and joins neighbours whose role is `carried`."""
    merged: list[tuple[int, Role]] = []
    for length, role in axes:
        if length == 1:
            continue
        if merged and role == merged[-1][1] == carried:
            length *= merged.pop()[0]
        merged.append((length, role))
    return merged


def byte_bounds(address: int, shape: Shape, strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where an array's lowest element starts, and where its highest ends."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return address + sum(min(r, 0) for r in reaches), address + sum(max(r, 0) for r in reaches) + itemsize


@lru_cache(64)  # asked of each `out` that is not in C order
def overlaps_itself(shape: Shape, strides: tuple[int, ...], itemsize: int) -> bool:
    if 0 in shape:
        return False
    axes = sorted((abs(stride), length) for stride, length in zip(strides, shape, strict=True) if length > 1)
    reach = itemsize
    for stride, length in axes:
        if stride < reach:
            break
        reach += stride * (length - 1)
    else:
        return False

    # Interleaved axes may still miss each other. Two elements that meet differ first on some axis,
    # and there one can be moved to index 0.
    steps, lengths = zip(*axes, strict=True)
    array = _unread_array(itemsize, lengths, steps, itemsize)  # at any address but 0
    return any(_meet(rest[:1], rest[1:]) for rest in (array[(0,) * axis] for axis in range(len(axes))))


def share_memory(*pair: tuple[int, Layout]) -> bool:
    """Whether two arrays, each an address and a layout, have a byte in common."""
    return _meet(*(_unread_array(address, one.shape, one.strides, one.dtype.itemsize) for address, one in pair))


def _unread_array(address: int, shape: Shape, strides: tuple[int, ...], itemsize: int) -> Any:
    fields = {"shape": shape, "strides": strides, "typestr": f"|V{itemsize}", "data": (address, True), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=fields))


def _meet(a: Any, b: Any) -> bool:
    try:
        return np.shares_memory(a, b, max_work=10**6)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
