"""The tiles of window.cu. Every table with at most a column for each thread is tried, with all the rows that fit.

For a window of 15 x 15 on large planes, the cheapest has 83 columns and 70 rows, and so a tile of 69 x 56.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.windows import Axes
from fastnn._gpu.arguments import strides_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import SHARED_BYTES, THREADS, ceil_div
from fastnn._gpu.long_window import DIRECT_TAPS

_MOST_AXES, _BATCH = constant("window.cu", "MOST_AXES"), constant("window.cu", "BATCH")
_ROOMS = {36 << 10: 1.0, SHARED_BYTES: 1.15}  # bytes, and the price of having fewer blocks on a multiprocessor
_EXTENTS = [THREADS // sharers for sharers in (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 128, 256)]


class Box(NamedTuple):
    cost: float
    tiles: int
    main: int  # the axis of the rows
    tile: Shape
    columns: Shape  # the box's extents, with 1 for the main axis
    sharers: int
    wide_rows: int
    buffers: int
    bytes: int


def candidates(axes: Axes, rounds: int, run: int, quick_bytes: int, wide_bytes: int) -> Iterator[Box]:
    """The bytes are those of a state in each precision."""
    lengths, halos = [length for length, _, _ in axes], [before + after for _, before, after in axes]
    buffers = 1 + rounds + (1 if max(halos) >= DIRECT_TAPS else 0)  # the last is for subtotals
    weights = [*[2.5 + 2 * np.count_nonzero(halos)] * rounds, 1]  # of a batch of rows, with so many rounds to go
    for main, halo in enumerate(halos if len(axes) <= _MOST_AXES else ()):
        for columns in _tables(axes, rounds, main, THREADS):
            count, tile = math.prod(columns), [n - rounds * own for n, own in zip(columns, halos, strict=True)]
            sharers, steps = min(THREADS // count, lengths[main]), strides_of(columns)
            batch = sharers * _BATCH
            # Runs are whole, so the last ones read and write beyond the rows that are needed.
            overruns = [ceil_div((run + own) * steps[a], count) for a, own in enumerate(halos) if own and a != main]
            spare_rows = ceil_div((rounds - 1) * halo, run) * run + max([halo, *overruns])
            for room, price in _ROOMS.items():
                rows, wide_rows = (room // buffers // (count * size) for size in (quick_bytes, wide_bytes))
                most, wide_rows = (rows // batch * batch - spare_rows) // run * run, wide_rows - rounds * halo - 1
                if min(most, wide_rows) <= halo // 16:
                    continue
                tile[main] = ceil_div(lengths[main], ceil_div(lengths[main], most))
                tiles = math.prod(map(ceil_div, lengths, tile))
                work = 9 + sum(weight * ceil_div(tile[main] + n * halo, batch) for n, weight in enumerate(weights))
                adjacent = tile[-1] if main < len(axes) - 1 else 32 / count  # in a warp's access: a few waste sectors
                cost = tiles * work * (1 + 8 / adjacent) * price
                yield Box(cost, tiles, main, tuple(tile), columns, sharers, wide_rows, buffers, room)


def _tables(axes: Axes, rounds: int, main: int, room: int) -> Iterator[Shape]:
    """The extents of boxes that cut these axes evenly, with `room` columns at most."""
    if not axes:
        yield ()
        return
    length, halo = axes[-1][0], rounds * sum(axes[-1][1:])
    tiles = {ceil_div(length, ceil_div(length, most - halo)) for most in (*_EXTENTS, room) if halo < most <= room}
    for extent in [1] if main == len(axes) - 1 else [tile + halo for tile in tiles]:
        yield from ((*outer, extent) for outer in _tables(axes[:-1], rounds, main, room // extent))


def fields(axes: Axes, rounds: int, box: Box) -> Fields:
    lengths, befores, afters = zip(*axes, strict=True)
    strides, steps, counts = strides_of(lengths), strides_of(box.columns), list(map(ceil_div, lengths, box.tile))
    steps[box.main], (before, after) = math.prod(box.columns), np.dot([befores, afters], strides)
    of_axes = {"length": lengths, "stride": strides, "tile": box.tile, "before": befores, "after": afters}
    of_axes |= {"inner_tiles": strides_of(counts), "tiles": counts, "box": box.columns, "step": steps}
    order = [box.main, *(axis for axis in reversed(range(len(axes))) if axis != box.main)]
    return {
        "rank": len(axes),
        "sharers": box.sharers,
        "buffers": box.buffers,
        "buffer_bytes": box.bytes // box.buffers,
        "wide_rows": box.wide_rows,
        "last_shift": np.dot(afters, steps),
        "leads": [0, after, before + after] if rounds > 1 else [0, before],
        "axes": [{name: values[axis] for name, values in of_axes.items()} for axis in order],
    }
