"""How the slices engine sees the axes of a normalisation: in three groups, which are (slabs, lines, length)."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array
from fastnn._core.layout import Order, padded
from fastnn._core.plans import Slices

_VECTOR, _SHORT, _LONG, _SLAB = 8, 32, 256, 1024  # elements


class Groups(NamedTuple):
    slices: Slices
    slabs: Order
    lines: Order
    length: Order


class SliceAxes:
    """`varying` are the axes of scale, or else of the bias. With `has_sums`, their gradients are asked for."""

    def __init__(self, shape: Shape, order: Order, varying: Collection[int], has_sums: bool) -> None:
        self.shape, self.varying, self.has_sums = shape, set(varying), has_sums
        self.long = [axis for axis in order if shape[axis] > 1]

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def varies(self, axes: Iterable[int]) -> bool:
        return not self.varying.isdisjoint(axes)

    def run(self, reduced: Order, end: int) -> Order:
        """The reduced axes just before this place in memory, as far as scale has all of them or none."""
        axes = self.long[:end]
        alike = [axis for axis in reduced if self.varies([axis]) == self.varies(axes[-1:])]
        return tuple(itertools.takewhile(alike.__contains__, reversed(axes)))[::-1]

    def piece(self, reduced: Order) -> Order:
        """Those of the reduced axes that are best walked along, once the statistics are known."""
        for end in range(len(self.long), 0, -1):
            if self.size(self.run(reduced, end)) >= _LONG and not 1 < self.size(self.long[end:]) < _VECTOR:
                return self.run(reduced, end)
        return reduced

    def groups(self, reduced: Order, holds_slabs: bool) -> Groups:
        """A table's sums go along lines or down columns, so only one of those may vary."""
        own = tuple(axis for axis in self.long if axis in reduced)
        kept = tuple(axis for axis in self.long if axis not in reduced)
        inner = tuple(self.long[self.long.index(own[-1]) + 1 :]) if own else ()
        count, width, sums_vary = self.size(own), self.size(inner), self.has_sums and self.varies(own)
        if width >= _VECTOR or (inner and count < _SHORT):
            is_wide = count * width >= _SLAB and width >= (_LONG if sums_vary else _VECTOR)
            columns = inner if is_wide else kept
            if not (sums_vary and self.varies(columns)):
                return Groups(Slices.COLUMNS, kept[: -len(columns)], own, columns)
        run = self.run(reduced, len(self.long))
        is_long = self.size(run) >= _LONG and not self.varies(run) if self.has_sums else self.size(run) >= _SHORT
        if holds_slabs and is_long and run != own:
            return Groups(Slices.SLABS, kept, own[: -len(run)], run)
        slabs = tuple(axis for axis in kept if sums_vary and axis in self.varying)
        return Groups(Slices.LINES, slabs, tuple(axis for axis in kept if axis not in slabs), own)

    def sums_down(self, groups: Groups) -> bool:
        """Whether a table has sums of columns. Those of a slice go along it."""
        if not self.has_sums:
            return groups.slices == Slices.COLUMNS
        is_taller = self.size(groups.lines) > self.size(groups.length)
        return self.varies(groups.length) or (is_taller and not self.varies(groups.lines))

    def can_hold(self, reduced: Order, groups: Groups, most: int) -> bool:
        """Slices that would be gathered in short runs, as a group's with the channels last, are not worth holding."""
        if groups.slices == Slices.COLUMNS:
            return self.size(reduced) <= most // 16
        is_scattered = self.size(itertools.takewhile(reduced.__contains__, reversed(self.long))) < _SHORT
        return self.size(reduced) <= most and not (is_scattered and self.piece(reduced) != reduced)

    def view(self, shape: Shape, groups: Groups, spread: Collection[int]) -> tuple[Shape, Callable[[Array], Array]]:
        """Of an array that broadcasts to x, after any axes of its own: its length in each group, and what arranges it.

        It is broadcast along the axes of `spread`, and along the whole of a group in which it is not constant.
        """
        rank, front = len(self.shape), max(len(shape) - len(self.shape), 0)
        own = padded(shape, rank)
        filled = [[a for a in axes if any(own[b] > 1 or b in spread for b in axes)] for axes in groups[1:]]
        axes = list(itertools.chain(*filled))
        lengths, target = tuple(map(self.size, filled)), (*shape[:front], *(self.shape[axis] for axis in axes))
        if axes == sorted(axes) and all(own[axis] > 1 for axis in axes):
            return lengths, same
        index = (*[slice(None)] * front, *(slice(None) if axis in axes else 0 for axis in range(rank)), ...)
        order = (*range(front), *(front + sorted(axes).index(axis) for axis in axes))

        def arranged(array: Array) -> Array:
            array = array[(None,) * (rank - len(shape)) + (...,)][index].transpose(order)
            return array if array.shape == target else np.broadcast_to(array, target)

        return lengths, arranged


def same(array: Array) -> Array:
    return array
