"""Tiles for a moving window, on any device.

The window is joined in one pass for each of its axes; a gradient adds a second round of passes, with the window
mirrored. A short pass needs its box and the halo. In a long pass, all the windows of a box hold the same middle, which
is joined once, piece by piece. So it needs no more at a time than the box itself, however long the window is. If there
is room, a table has the totals of that middle's whole blocks, and then the time does not follow the window either.

For example, on 4000 x 4000 elements a window of 21 x 21 gets tiles of 160 x 160, eight times its halo. If one of
1001 x 1001 must do with boxes of 150,000, its tiles shrink to 1000 x 1000, and then by halves to 63 x 1000: the first
pass is long, and the second short, with a box of 63 x 2000.
"""

import math
from collections.abc import Iterator, Sequence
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

    for times in (8, 4, 2, 1):
        tile = [min(times * halo, length) or 1 for halo, length in zip(halos, lengths, strict=True)]
        tile[-1] = max(tile[-1], min(row, lengths[-1]))
        for axis in reversed(range(len(axes))):
            extent = max(tile[axis], least * tile[axis] // math.prod(tile))
            pieces = 1 if extent + halos[axis] >= lengths[axis] else -(-lengths[axis] // extent)
            tile[axis] = -(-lengths[axis] // pieces)
        yield _tiling(tile, lengths, passes, least_block)

    # Each long axis multiplies the time, so as few as possible are cut; but first only as far as blocks stay useful.
    for shortest in (max(4 * rounds * least_block, 32), 1):
        for axis in range(len(axes)):
            while tile[axis] > shortest:
                tile[axis] = (tile[axis] + 1) // 2
                yield _tiling(tile, lengths, passes, least_block)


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
