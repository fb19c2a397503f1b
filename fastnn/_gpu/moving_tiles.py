"""The tiles of moving.cu, and their buffers in shared memory.

Buffer 0 holds a tile's values, and buffer n + 1 what pass n gives. For 31 x 31 on large planes of float32, a tile of
21 x 84 has 114 columns of 51 values, then 21 rows of 114 sums, and last 21 rows of 84 results in place of the values.
"""

import math
from functools import partial
from typing import Any, NamedTuple

from fastnn._core.windows import Axes
from fastnn._gpu.arguments import strides_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import THREADS, ceil_div, power_of_two

_RUN = constant("moving.cu", "RUN")
_DIRECT_RUNS = 5  # up to which a window is joined term by term
# Kilobytes of shared memory, and the price of having fewer blocks on a multiprocessor. Scratch has a price too.
_ROOMS = {48: 1.0, 74: 1.25, 112: 1.6, 224: 2.6}
_SCRATCH_COST, _LAUNCHES_COST = 250, 1e8
_FULL_TILE, _SMALL_TILE, _ENOUGH_TILES = 40 * THREADS, 6 * THREADS, 1024


class Tile(NamedTuple):
    axes: Axes
    windowed: list[int]
    extents: list[int]  # whole runs along those
    value_bytes: int
    state_bytes: int

    @property
    def counts(self) -> list[int]:
        return [ceil_div(length, extent) for (length, _, _), extent in zip(self.axes, self.extents, strict=True)]

    def taps(self, axis: int) -> int:
        return 1 + sum(self.axes[axis][1:])

    def period(self, axis: int) -> int:
        runs = self.taps(axis) // _RUN
        return runs - 1 if runs > _DIRECT_RUNS else 0

    def box(self, buffer: int) -> list[int]:
        return [n + self.taps(axis) - 1 if axis in self.windowed[buffer:] else n for axis, n in enumerate(self.extents)]

    def runs(self, number: int) -> list[int]:
        """The box of a pass's totals."""
        axis = self.windowed[number]
        return _with(self.box(number), axis, self.extents[axis] // _RUN + self.period(axis))

    def layout(self, buffer: int) -> tuple[list[int], int]:
        """The steps, and the size. The last total of a line reads one term further than any window."""
        buffer = buffer if len(self.windowed) > 1 else 0  # a single pass works in place
        box, axis = self.box(buffer), self.windowed[min(buffer, len(self.windowed) - 1)]
        # Results along the last axis are written run after run, and read in order, so they need no gaps.
        is_packed = buffer == len(self.windowed) and axis == len(box) - 1
        pitch, lines = box[axis] if is_packed else (box[axis] + 1) | 1, _with(box, axis, 1)
        return _with([pitch * step for step in strides_of(lines)], axis, 1), pitch * math.prod(lines)

    @property
    def starts(self) -> list[int]:
        """The bytes at which the even buffers start, the odd ones, and the totals' two; and where those end."""
        held = [self.value_bytes, *[self.state_bytes] * (len(self.windowed) - 1), self.value_bytes]
        sizes = [ceil_div(self.layout(buffer)[1] * size, 16) * 16 for buffer, size in enumerate(held)]
        totals = max(math.prod(self.runs(n)) if self.period(axis) else 0 for n, axis in enumerate(self.windowed))
        odd = max(sizes[::2]) if len(self.windowed) > 1 else 0
        return [0, odd, *(odd + max(sizes[1::2]) + n * totals * self.state_bytes for n in range(3))]

    def cost(self) -> float:
        """Of each result. Short rows waste sectors."""
        cut = max((axis for axis, count in enumerate(self.counts) if count > 1), default=0)
        work = sum(math.prod(self.box(buffer)) for buffer in range(len(self.windowed) + 1)) / math.prod(self.extents)
        return work * (1 + 32 / (self.value_bytes * math.prod(self.extents[cut:])))

    def grown(self, axis: int) -> "Tile":
        """By about an eighth, to an extent that cuts the axis evenly; or to twice the columns, which start sectors."""
        length, extent, unit = self.axes[axis][0], self.extents[axis], _RUN if axis in self.windowed else 1
        if axis == len(self.axes) - 1 and unit == 1:
            extent = min(2 * extent, length)
        else:
            extent = ceil_div(length, max(length // (extent * 9 // 8 + unit), 1) * unit) * unit
        return self._replace(extents=_with(self.extents, axis, extent))

    def fields(self) -> dict[str, Any]:
        lengths, befores, afters = zip(*self.axes, strict=True)
        columns = {"length": lengths, "before": befores, "after": afters, "stride": strides_of(lengths)}
        columns |= {"tile": self.extents, "tiles": self.counts}
        axes = [{name: values[axis] for name, values in columns.items()} for axis in range(len(lengths))]
        passes = [self._pass(number, axes) for number in range(len(self.windowed))]
        fields = {"axes": axes, "suffixes": self.starts[2], "prefixes": self.starts[3], "has_three": len(passes) > 2}
        fields |= {"first": passes[0], "second": passes[len(passes) // 2], "last": passes[-1]}
        return fields | {"copy_in": self._copy(0, axes), "copy_out": self._copy(len(passes), axes)}

    def _copy(self, buffer: int, axes: list[Any]) -> Fields:
        """Neighbours in a warp are neighbours in memory."""
        box, steps = self.box(buffer), self.layout(buffer)[0]
        axis, inner = next((a, inner) for a, inner in enumerate(strides_of(box)) if inner <= THREADS and box[a] > 1)
        sharers = min(max(THREADS * box[axis] // math.prod(box), 32 // inner, 1), box[axis])
        fields: dict[str, Any] = {"axis": axis, "extent": box[axis], "sharers": sharers, "slots": {"of": steps}}
        fields |= {"stride": sharers * axes[axis]["stride"], "step": sharers * steps[axis]}
        return fields | {"start": self.starts[buffer % 2], "tasks": _tasks(box, axis, sharers)}

    def _pass(self, number: int, axes: list[Any]) -> Fields:
        axis, runs = self.windowed[number], self.runs(number)
        terms, results, totals = self.layout(number)[0], self.layout(number + 1)[0], strides_of(runs)
        period, tasks = self.period(axis), partial(_tasks, runs, axis)
        steps = {"terms": _with(terms, axis, _RUN), "results": _with(results, axis, _RUN * results[axis])}
        steps |= {"totals": totals, "run": _with([0] * len(axes), axis, 1)}
        fields = {"axis": axes[axis], "taps": self.taps(axis), "period": period, "runs": runs[axis]}
        fields |= {"source": self.starts[number % 2], "target": self.starts[1 - number % 2]}
        fields |= {"target_step": results[axis], "totals_step": totals[axis], "windows": tasks(runs[axis] - period)}
        scans = tasks(2 * ceil_div(runs[axis], period or 1))
        # A block would wait long for a few long scans, so a team shares each.
        team = power_of_two(min(THREADS // scans["count"], period // 4, 32) // 2 + 1)
        fields |= {"folds": tasks(runs[axis]), "scans": scans, "team": team, "piece": ceil_div(period, team)}
        return fields | {name: {"of": of} for name, of in steps.items()}


def cheapest(axes: Axes, value_bytes: int, state_bytes: int, shared_bytes: int) -> Tile | None:
    """None if the steps through scratch are quicker."""
    best, least = None, _SCRATCH_COST + _LAUNCHES_COST / math.prod(length for length, _, _ in axes)
    for room, price in _ROOMS.items():
        tile = _largest(axes, value_bytes, state_bytes, min(room << 10, shared_bytes))
        if tile and tile.cost() * price < least:
            best, least = tile, tile.cost() * price
    return best


def _largest(axes: Axes, value_bytes: int, state_bytes: int, room: int) -> Tile | None:
    """A tile grows along whichever axis saves the most work for its room, for as long as it fits."""
    windowed = [axis for axis, (_, before, after) in enumerate(axes) if before or after] or [len(axes) - 1]
    tile = Tile(axes, windowed, [_RUN if a in windowed else 1 for a in range(len(axes))], value_bytes, state_bytes)
    if tile.starts[-1] > room:
        return None

    def loss(larger: Tile) -> float:
        return math.log(larger.cost() / tile.cost(), math.prod(larger.extents) / math.prod(tile.extents))

    wanted = min(max(math.prod(length for length, _, _ in axes) // _ENOUGH_TILES, _SMALL_TILE), _FULL_TILE)
    while math.prod(tile.extents) < max(wanted, math.prod(tile.box(0)) / 2):
        larger = (tile.grown(axis) for axis in reversed(range(len(axes))) if tile.counts[axis] > 1)
        if not (fitting := [one for one in larger if one.starts[-1] <= room]):
            break
        tile = min(fitting, key=loss)
    return tile


def _tasks(box: list[int], axis: int, extent: int) -> Fields:
    box = _with(box, axis, extent)
    return {"count": math.prod(box), "extents": box}


def _with(values: list[int], axis: int, value: int) -> list[int]:
    return [*values[:axis], value, *values[axis + 1 :]]
