"""Tiles for a moving window, on any device.

The window is joined in one pass for each of its axes; a gradient adds a second round of passes, with the window
mirrored. A short pass needs its box and the halo. In a long pass, all the windows of a box hold the same middle, which
is joined once, piece by piece. So it needs no more at a time than the box itself, however long the window is. If there
is room, a table has the totals of that middle's whole blocks, and then the time does not follow the window either.

For example, on 4000 x 4000 elements a window of 21 x 21 gets tiles of 160 x 160, eight times its halo. If that is too
much, as for 1001 x 1001, the whole array is halved again and again, each time along the axis where that costs least.
With boxes of 150,000 it ends at 32 x 4000: the first pass is long, and the second short.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

Axes = Sequence[tuple[int, int, int]]  # each one's length, and the window's reach before and after an index


class Pass(NamedTuple):
    axis: int
    before: int
    after: int
    box: tuple[int, ...]  # the largest that it computes
    is_long: bool
    block: int  # the elements along the axis that an entry of its table stands for, or 0 if it has no table


class Tiling(NamedTuple):
    tile: tuple[int, ...]
    box: tuple[int, ...]  # the largest that a pass reads: a tile with the halos of all the short ones
    passes: tuple[Pass, ...]


def tilings(axes: Axes, rounds: int, row: int, least: int, table_room: int, swapped: int = 0) -> Iterator[Tiling]:
    """From the quickest to the leanest, for a device to take the first that fits.

    The first few have `row` adjacent elements and `least` in all. `table_room` is in elements, for all tables together.
    The passes go from the first axis to the last, but the last two change places if their halos are at most `swapped`.
    """
    passes = [(axis, before, after) for axis, (_, before, after) in enumerate(axes) if before or after]
    if all(before + after <= swapped for _, before, after in passes[-2:]):
        passes[-2:] = reversed(passes[-2:])
    passes = passes or [(len(axes) - 1, 0, 0)]
    passes += [(axis, after, before) for axis, before, after in passes] * (rounds - 1)
    lengths = [length for length, _, _ in axes]
    halos = [rounds * (before + after) for _, before, after in axes]
    least_block = math.prod(lengths) // max(table_room, 1) + 1  # for one table

    for times in (8, 4):
        tile = [min(times * halo, length) or 1 for halo, length in zip(halos, lengths, strict=True)]
        tile[-1] = max(tile[-1], min(row, lengths[-1]))
        for axis in reversed(range(len(axes))):
            extent = max(tile[axis], least * tile[axis] // math.prod(tile))
            pieces = 1 if extent + halos[axis] >= lengths[axis] else -(-lengths[axis] // extent)
            tile[axis] = -(-lengths[axis] // pieces)
        yield _tiling(tile, lengths, passes, least_block)

    tile = lengths
    while halved := [[*tile[:axis], (n + 1) // 2, *tile[axis + 1 :]] for axis, n in enumerate(tile) if n > 1]:
        tiling = min((_tiling(one, lengths, passes, least_block) for one in halved), key=partial(_cost, lengths))
        tile = list(tiling.tile)
        yield tiling


def _cost(lengths: list[int], tiling: Tiling) -> float:
    """Roughly the joins for each result. Every position that a pass reads costs the passes before it again."""
    cost = 1.0
    for axis, before, after, box, is_long, block in tiling.passes:
        reads = min(box[axis] + before + after, lengths[axis]) / box[axis]
        if block:  # the head, the tail and the table's own filling; the blocks that are cut, and its entries
            reads = 3 + (block + (before + after) / block) / box[axis]
        cost = reads * (cost + 1) + (6 if is_long else 3)
    cut = max(axis for axis, length in enumerate(lengths) if tiling.tile[axis] < length)
    return cost * (1 + 8 / math.prod(tiling.tile[cut:]))  # short runs waste memory's time


def _tiling(tile: list[int], lengths: list[int], passes: Axes, least_block: int) -> Tiling:
    box, planned = list(tile), []
    for axis, before, after in reversed(passes):
        grown = min(box[axis] + before + after, lengths[axis])
        is_long = grown > box[axis] and (before + after > 2 * box[axis] or box[axis] == 1)
        planned.append(Pass(axis, before, after, tuple(box), is_long, 0))
        if not is_long:
            box[axis] = grown

    long_passes = [number for number, one in enumerate(planned) if one.is_long]
    for number in long_passes:
        axis, before, after = planned[number][:3]
        block = max(tile[axis] // 4, least_block * len(long_passes), 2)
        if 3 * block <= min(before + after, lengths[axis]):
            planned[number] = planned[number]._replace(block=block)
    return Tiling(tuple(tile), tuple(box), tuple(reversed(planned)))
