"""How a reduction is shared among blocks and threads. cuda/reduce.cu explains the words.

This decides the order of the additions, so it depends on the shape and the type alone, never on strides or the GPU.
"""

import math
from typing import NamedTuple

from fastnn._core.plans import ReducePlan
from fastnn._gpu.declarations import constant
from fastnn._gpu.driver import THREADS, ceil_div, power_of_two

# The items of a member, in short groups and in long ones. More would add up too much rounding error.
MOST_TURNS, _MOST_LONG_TURNS = 128, 512
_MOST_WORDS = constant("reduce.cu", "MOST_WORDS")
_FEW_ELEMENTS = 1 << 15
_SMALL_BYTES = 1 << 20  # up to which a second launch costs more time than it saves
_ENOUGH_BLOCKS = 512  # to keep a large GPU's memory busy
_SLICE_BYTES = 4 << 10  # of one output, beside which it costs little to hand on a total
_SCRATCH_BYTES = 8 << 20  # besides 5% of the input
_SECTOR, _LINE = 32, 128  # the bytes that memory moves at least, and at best


class Slots(NamedTuple):
    tasks: int
    rows: int
    columns: int
    run: int

    @property
    def team(self) -> int:
        return self.rows * self.run


def is_tiny(plan: ReducePlan) -> bool:
    """So the launch takes longer than the work, and one general build spares the wait for several."""
    return plan.items * plan.outputs <= _FEW_ELEMENTS


def share(plan: ReducePlan) -> tuple[Slots, int, int]:
    """A block's slots, those of a thread, and the items of a slice."""
    items, size = plan.items, plan.types[0].size
    is_small = items * plan.outputs * size <= _SMALL_BYTES
    lanes = 1 if is_tiny(plan) else max(plan.gpu_load_bytes // size, 1)
    if plan.has_gaps:  # counts need registers too
        lanes = min(lanes, 4 if size > 1 or plan.has_weights else 8)
    if _has_long_runs(plan) and not (is_small and size >= 4):  # no wide load would serve more
        lanes = math.gcd(lanes, plan.axes[-1].length)
    # A block reads 32 kB, or 64 if joins are costly. In a large array it may read more, if that spares joins.
    usual_turns = min((128 if plan.gpu_load_bytes == 16 else 256) // (lanes * size), 64)
    ample_turns = min(items * plan.outputs // (_ENOUGH_BLOCKS * _threads(plan) * lanes), MOST_TURNS)

    # Narrow tiles and longer blocks are worth it if they spare the slices.
    turns = max(min(3 * usual_turns // 2, 64), 0 if _has_long_runs(plan) else ample_turns)
    slots = _slots(plan, ceil_div(items, turns), lanes, _SECTOR if is_small else _LINE)
    most_turns = max(min(4 * usual_turns, 64), ample_turns)
    if is_small:  # but one block would take too long with a large state for each element
        most_turns = _MOST_LONG_TURNS if lanes > 1 or plan.words < 6 or is_tiny(plan) else MOST_TURNS
    if items <= slots.team * most_turns:
        return slots, lanes, items

    slots = _slots(plan, items, lanes, max(64 * size, _LINE))
    affordable = (_SCRATCH_BYTES + items * plan.outputs * size // 20) // (plan.outputs * plan.words * 8)
    worthwhile_turns = min(_SLICE_BYTES // (size * slots.team), ample_turns)
    turns = max(2 * usual_turns, worthwhile_turns, ceil_div(items, slots.team * max(affordable, 1)))
    slices = ceil_div(items, slots.team * turns)
    return slots, lanes, ceil_div(items, slices * slots.team * 4) * slots.team * 4


def _threads(plan: ReducePlan) -> int:
    """Those that have slots."""
    return THREADS if plan.words <= _MOST_WORDS else THREADS // 2


def _has_long_runs(plan: ReducePlan) -> bool:
    """Or runs that are whole tasks."""
    return plan.ends_reduced and (plan.axes[-1].length > _threads(plan) or len(plan.axes) <= 2)


def _slots(plan: ReducePlan, team: int, lanes: int, tile_bytes: int) -> Slots:
    """For teams of about this size, as far as a block then reads `tile_bytes` of adjacent columns."""
    count, size = _threads(plan) * lanes, plan.types[0].size
    lengths = [axis.length for axis in reversed(plan.axes)]
    run, kept, *_ = [*lengths, 1] if plan.ends_reduced else [1, *lengths]
    if _has_long_runs(plan):
        in_a_row = max(min(_SECTOR // size, run), min(32 * lanes, run // 16))  # a sector, and if it can be a warp
        run = min(power_of_two(max(team, in_a_row)), count)
        return Slots(count // run, 1, 1, run)

    # Short runs, or none. A member stays at one position of them, so a wide load may serve several tasks.
    rows, fewest = power_of_two(ceil_div(team, run)), ceil_div(tile_bytes, run * size)
    unit = lanes // math.gcd(lanes, run)  # the columns that make whole loads
    columns = max(count // (rows * run * unit), ceil_div(fewest, unit)) * unit
    if kept >= max(columns + 1, 2 * fewest) or kept * run > count:
        return Slots(columns, min(rows, count // (columns * run)), columns, run)

    # A few columns, so a wide load may serve several rows.
    rows, unit = min(rows, count // (kept * run)), lanes // math.gcd(lanes, kept * run)
    rows = rows // unit * unit or rows
    return Slots(count // (rows * kept * run) * kept, rows, kept, run)
