"""Sums over windows that are too large for scratch, in array operations.

A field is an array that is never stored: it gives the values of any box that is no larger than a tile.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array

T = TypeVar("T")
Box = tuple[range, ...]
Field = Callable[[Box], Array]
_ROW = 16  # adjacent elements that are worth fetching


def pieces(span: range, most: int) -> Iterator[range]:
    return (span[start : start + most] for start in range(0, len(span), most))


def tiles(shape: Shape, tile: Shape) -> Iterator[Box]:
    return itertools.product(*map(pieces, map(range, shape), tile))


def index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def tile_for(shape: Shape, halos: Shape, room: int) -> Shape:
    """Grows along the axis where the halo's share is largest, as long as it has at most `room` elements."""
    tile = [*[1] * (len(shape) - 1), min(shape[-1], _ROW)]
    while growing := [axis for axis, length in enumerate(shape) if tile[axis] < length]:
        axis = max(growing, key=lambda axis: (max(halos[axis] / tile[axis], 1 / 8), axis))
        extent = min(tile[axis] * 5 // 4 + 1, shape[axis], room * tile[axis] // math.prod(tile))
        if extent <= tile[axis]:
            break
        tile[axis] = extent
    return tuple(tile)


class WindowSums:
    """The field of a source's sums over a window along one axis.

    What all the windows of a box have in common is summed once, mostly from a table of the sums of whole blocks.
    """

    def __init__(
        self,
        source: Field,
        zeros: Callable[[Shape], Array],
        shape: Shape,
        tile: Shape,
        axis: int,
        reach: tuple[int, int],
        table_room: int,
    ) -> None:
        self.source, self.zeros, self.shape, self.tile, self.axis = source, zeros, shape, tile, axis
        (self.before, self.after), self.length, self.step = reach, shape[axis], tile[axis]
        rows = table_room * self.length // math.prod(shape)
        self.block = self.step * math.ceil(self.length / rows / self.step) if rows else None

    def __call__(self, box: Box) -> Array:
        """The common part becomes one row between those at its ends, which shortens the window to the box's extent."""
        span = box[self.axis]
        head, common, tail = self.split(span)
        line = self.zeros(self.with_axis(tuple(map(len, box)), len(head) + bool(common) + len(tail)))
        for part, place in ((head, 0), (tail, len(head) + bool(common))):
            for piece in pieces(self.clipped(part), self.step):
                start = place + piece.start - part.start
                line[self.rows(start, start + len(piece))] = self.source(self.with_axis(box, piece))
        if common:
            blocks, *ends = self.by_blocks(common)
            total = line[self.rows(len(head), len(head) + 1)]
            if blocks:
                total += self.table[index(self.with_axis(box, blocks))].sum(self.axis, keepdims=True)
            for piece in itertools.chain(*(pieces(end, self.step) for end in ends)):
                total += self.source(self.with_axis(box, piece)).sum(self.axis, keepdims=True)
        return self.slide(line, len(span))

    def cost(self) -> float:
        """About how many of the source's values are computed for each sum."""

        def computed(span: range) -> float:
            head, common, tail = self.split(span)
            blocks, *ends = self.by_blocks(common)
            return bool(blocks) + sum(len(self.clipped(part)) for part in (head, tail, *ends)) / len(span)

        starts = range(0, self.length, self.step * math.ceil(self.length / self.step / 64))
        return statistics.fmean(computed(self.clipped(range(start, start + self.step))) for start in starts)

    def split(self, span: range) -> tuple[range, range, range]:
        """The rows that a span's windows hold: before those that they all hold, those, and after."""
        first, end = span.start - self.before, span.stop + self.after
        common = range(first + len(span) - 1, end - len(span) + 1) or range(end, end)
        return range(first, common.start), common, range(common.stop, end)

    def by_blocks(self, span: range) -> tuple[range, ...]:
        """The numbers of the whole blocks in a span, and then the rest of it."""
        span, block = self.clipped(span), self.block
        if block and span:
            blocks = range(-(-span.start // block), (span.stop + (block - 1) * (span.stop == self.length)) // block)
            if blocks:
                return blocks, range(span.start, blocks.start * block), range(blocks.stop * block, span.stop)
        return range(0), span

    @cached_property
    def table(self) -> Array:
        assert self.block
        table = self.zeros(self.with_axis(self.shape, -(-self.length // self.block)))
        for box in tiles(self.shape, self.tile):
            row = box[self.axis].start // self.block
            table[index(self.with_axis(box, range(row, row + 1)))] += self.source(box).sum(self.axis, keepdims=True)
        return table

    def slide(self, line: Array, count: int) -> Array:
        """The `count` windows that just fit the line, from sums of 1, 2, 4... rows. Nothing is ever subtracted."""
        size = line.shape[self.axis] - count + 1
        sums, done, width = 0, 0, 1
        while True:
            if size & width:
                sums, done = sums + line[self.rows(done, done + count)], done + width
            if done == size:
                return sums
            line, width = line[self.rows(0, -width)] + line[self.rows(width, None)], 2 * width

    def clipped(self, span: range) -> range:
        return range(max(span.start, 0), min(span.stop, self.length))

    def rows(self, start: int, stop: int | None) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(start, stop))

    def with_axis(self, values: tuple[T, ...], value: T) -> tuple[T, ...]:
        return (*values[: self.axis], value, *values[self.axis + 1 :])
