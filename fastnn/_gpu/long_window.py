"""Windows that shared memory has no room for: a launch for each step on each tile, within the bound on scratch.

A source is an array of states that is never stored: it computes any box of them on demand. Each pass makes a source of
the one before, and asks that for one piece at a time.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import lru_cache, partial

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Kernel
from fastnn._core.limits import scratch_limit
from fastnn._core.windows import Axes, Pass, Tiling, tilings
from fastnn._gpu.arguments import Operand, axes, merged, strides_of
from fastnn._gpu.declarations import Fields, Variant, constant
from fastnn._gpu.driver import Driver, blocks_for, ceil_div

DIRECT_TAPS, _RADIX = constant("window.cuh", "DIRECT_TAPS"), constant("window.cuh", "RADIX")
_TABLES_SHARE = 1 / 4  # of the scratch
_ROW = 32  # adjacent elements, which make a warp's access coalesced

Step = Enum("Step", ["STATES", "SHARED_TERMS", "RESULTS"])
Box = tuple[range, ...]
Source = Callable[[Box], Array]


def prepare(driver: Driver, build: Variant, fields: Fields, axes: Axes, rounds: int, x: Operand, size: int) -> Kernel:
    """`size` is the bytes of a state. No tiling fits if windows of two or three elements span a dozen axes."""
    room = scratch_limit(x.size * x.type.size) // size
    for_tables = int(room * _TABLES_SHARE)
    choices = list(tilings(axes, rounds, _ROW, room // 10, for_tables))
    tiling = next((one for one in choices if math.prod(one.box) * _buffers(one) <= room - for_tables), choices[0])
    return partial(LongWindow(driver, build, fields, tuple(length for length, _, _ in axes), tiling, size).run, rounds)


def _buffers(tiling: Tiling) -> int:
    """A piece, its subtotals, its totals and the other round's; and the totals of each long pass under way."""
    return 4 + sum(one.is_long for one in tiling.passes)


class LongWindow:
    def __init__(self, driver: Driver, build: Variant, fields: Fields, shape: Shape, tiling: Tiling, size: int) -> None:
        self.driver, self.build, self.fields, self.tiling, self.size = driver, build, fields, tiling, size
        self.whole, self.strides = tuple(map(range, shape)), strides_of(shape)
        self.step_launch, self.pass_launch = lru_cache(64)(self.bind_step), lru_cache(1024)(self.bind_pass)

    def run(self, rounds: int, *arrays: Array) -> None:
        def apply(step: Step, source: Source, box: Box, all_shared: Array | None = None) -> Array:
            states, corner = source(box), int(np.dot([span.start for span in box], self.strides))
            launch = self.step_launch(step, _extents(box))
            launch(*arrays, states, states if all_shared is None else all_shared, corner)
            return states

        source: Source = self.empty
        sources, count = [], len(self.tiling.passes) // rounds
        for number, step in enumerate([Step.STATES, Step.SHARED_TERMS][:rounds]):
            source = partial(apply, step, source)
            for one in self.tiling.passes[number * count : (number + 1) * count]:
                source = partial(self.windows, one, source, self.table(one, source))
            sources.append(source)
        for tile in _boxes(self.whole, self.tiling.tile):
            apply(Step.RESULTS, sources[0], tile, sources[1](tile) if rounds > 1 else None)

    def table(self, one: Pass, source: Source) -> Array | None:
        """The totals of the source's whole blocks along the pass's axis."""
        if not one.block:
            return None
        rows = _with(self.whole, one.axis, range(len(self.whole[one.axis]) // one.block))
        table = self.empty(rows)
        for box in _boxes(rows, (*self.tiling.box[: one.axis], 1, *self.tiling.box[one.axis + 1 :])):
            block = range(box[one.axis].start * one.block, box[one.axis].stop * one.block)
            table[_index(box)] = self.join(None, box, one.axis, source, block, block)
        return table

    def windows(self, one: Pass, source: Source, table: Array | None, box: Box) -> Array:
        """The blocks that all of the box's windows hold come from the table, and the rest from the source."""
        axis, before, after, block = one.axis, one.before, one.after, one.block
        first, last, length = box[axis][0], box[axis][-1], len(self.whole[axis])
        totals, spans = None, [range(max(first - before, 0), min(last + after + 1, length))]
        if block and (rows := range(ceil_div(max(last - before, 0), block), min(first + after + 1, length) // block)):
            totals = self.join(None, box, axis, partial(self.copy_of, table), rows, range(-length, length))
            spans = [range(spans[0].start, rows.start * block), range(rows.stop * block, spans[0].stop)]
        for span in spans:
            totals = self.join(totals, box, axis, source, span, range(first - before, first + after + 1))
        return totals

    def join(self, totals: Array | None, box: Box, axis: int, source: Source, span: range, window: range) -> Array:
        """Joins to a box's totals what a span of the source has of their windows. `window` is the first of those."""
        for piece in _pieces(span, self.tiling.box[axis]):
            states = subtotals = source(piece_box := _with(box, axis, piece))
            largest = 1
            while min(len(window), len(piece)) > DIRECT_TAPS * largest:
                subtotals = self.empty(piece_box) if largest == 1 else subtotals
                self.pass_launch("make_subtotals", _extents(piece_box), axis, len(piece), largest)(states, subtotals)
                largest *= _RADIX
            low, high = (min(max(at - piece.start, -len(box[axis])), len(piece)) for at in (window.start, window.stop))
            launch = self.pass_launch("join_piece", _extents(box), axis, len(piece), largest, low, high, totals is None)
            totals = self.empty(box) if totals is None else totals
            launch(states, subtotals, totals)
            del states, subtotals  # before the next piece takes scratch
        return totals

    def bind_step(self, step: Step, extents: Shape) -> Kernel:
        box = axes(merged(zip(extents, self.strides, strict=True)))
        fields = {**self.fields, "step": step, "volume": math.prod(extents), "box": box}
        return self.driver.bind(self.build, "apply", blocks_for(math.prod(extents)), fields)

    def bind_pass(
        self, name: str, extents: Shape, axis: int, piece: int, size: int, low: int = 0, high: int = 0, first: int = 0
    ) -> Kernel:
        fields = {"volume": math.prod(extents), "piece_positions": piece, "largest": size, "low": low, "high": high}
        lines = {"positions": extents[axis], "columns": strides_of(extents)[axis], "is_first": first}
        return self.driver.bind(self.build, name, blocks_for(math.prod(extents)), fields | lines)

    def empty(self, box: Box) -> Array:
        return self.driver.empty((*_extents(box), self.size // 4), np.dtype(np.uint32))

    def copy_of(self, table: Array, box: Box) -> Array:
        copy = self.empty(box)
        copy[...] = table[_index(box)]
        return copy


def _pieces(span: range, most: int) -> Iterator[range]:
    return (span[start : start + most] for start in range(0, len(span), most))


def _boxes(whole: Box, extents: Sequence[int]) -> Iterator[Box]:
    return itertools.product(*map(_pieces, whole, extents))


def _with(box: Box, axis: int, span: range) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def _extents(box: Box) -> Shape:
    return tuple(map(len, box))


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)
