"""The order of an array's axes in memory, and the merging of neighbours that an operation treats alike."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from fastnn._arguments import Shape

Order = tuple[int, ...]
Role = TypeVar("Role")


@lru_cache(maxsize=256)
def memory_order(strides: tuple[int, ...]) -> Order:
    """The axes from the outermost to the innermost. A broadcast axis has no stride to go by, and stays in its place."""
    by_stride = iter(sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda a: -abs(strides[a])))
    return tuple(next(by_stride) if stride else axis for axis, stride in enumerate(strides))


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def merge_axes(axes: Iterable[tuple[int, Role]], mergeable: Callable[[Role], bool]) -> list[tuple[int, Role]]:
    """From (length, role) in memory order, drops axes of length 1 and joins neighbours with one mergeable role."""
    merged: list[tuple[int, Role]] = []
    for length, role in axes:
        if length == 1:
            continue
        if merged and mergeable(role) and mergeable(merged[-1][1]) and role == merged[-1][1]:
            length *= merged.pop()[0]
        merged.append((length, role))
    return merged


def byte_bounds(address: int, shape: Shape, strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where an array's lowest element starts, and where its highest ends."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return address + sum(min(r, 0) for r in reaches), address + sum(max(r, 0) for r in reaches) + itemsize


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
    # and there one can be moved to index 0. The stand-in array is never read.
    layout: Any = np.lib.stride_tricks.as_strided(
        np.empty(1, f"V{itemsize}"), [length for _, length in axes], [stride for stride, _ in axes]
    )
    try:
        for _ in axes:
            if np.shares_memory(layout[:1], layout[1:], max_work=10**6):  # type: ignore[arg-type]
                return True
            layout = layout[0, ...]
    except np.exceptions.TooHardError:
        return True
    return False
