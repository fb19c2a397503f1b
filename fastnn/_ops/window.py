"""What the operations on a moving box share."""

import math
from typing import Any

from fastnn._core.arguments import Ints, Shape, axes_of, for_each_axis, shown
from fastnn._core.layout import Order, merge_axes
from fastnn._ops.local import LocalCall

Window = tuple[Ints, Ints, int | str | tuple[int | str, ...]]  # size, axis and origin


class WindowCall(LocalCall):
    def set_window(self, shape: Shape, window: Window) -> None:
        self.shape, (size, axis, origin) = shape, window
        if not (axes := axes_of(axis, len(shape))):
            raise ValueError("axis=() must name at least one axis")
        self.sizes = for_each_axis("size", size, len(axes))
        origins: tuple[Any, ...] = for_each_axis("origin", origin, len(axes))
        self.reach = [(0, 0)] * len(shape)  # of the window, before and after an index
        for one, length, shift in zip(axes, self.sizes, origins, strict=True):
            self.reach[one] = _reach(length, shift, shape[one])
        self.halos = dict(enumerate(self.reach))
        self.terms = math.prod(before + after + 1 for before, after in self.reach)

    def merged_axes(self, order: Order) -> tuple[tuple[int, int, int], ...]:
        merged = merge_axes(((self.shape[axis], self.reach[axis]) for axis in order), carried=(0, 0))
        return tuple((length, *reach) for length, reach in merged) or ((1, 0, 0),)


def _reach(size: int, origin: int | str, length: int) -> tuple[int, int]:
    if size < 1:
        raise ValueError(f"size={shown(size)} must be at least 1")
    before = size // 2 + origin if isinstance(origin, int) else size - 1  # or it is trailing
    if not 0 <= before < size:
        raise ValueError(f"origin={shown(origin)} must leave each element inside its own window of size {shown(size)}")
    farthest = max(length - 1, 0)
    return min(before, farthest), min(size - 1 - before, farthest)
