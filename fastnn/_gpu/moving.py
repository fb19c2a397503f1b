"""Moving statistics: the tiles of moving.cu, or else a long window's steps through scratch."""

import math
from typing import Any, NamedTuple

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element, Kind
from fastnn._core.plans import MovingPlan
from fastnn._core.windows import Axes
from fastnn._gpu import long_window
from fastnn._gpu.arguments import Operand, divisor, storage_of, strides_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import SHARED_BYTES, THREADS, Driver, ceil_div
from fastnn._gpu.variants import WORK_TYPES, Storage, variant

_RUN = constant("moving.cu", "RUN")
_DIRECT_RUNS = 5  # up to which a window is joined term by term
_FULL_TILE, _SMALL_TILE, _ENOUGH_TILES = 40 * THREADS, 6 * THREADS, 1024


def prepare(driver: Driver, plan: MovingPlan, x: Operand, out: Operand) -> Kernel:
    formula, has_gaps = (
        f"{plan.formula}<{WORK_TYPES[plan.value_type]}>",
        plan.skipna or plan.formula == "MovingVariance",
    )
    formats, options = {"x": x.format, "out": out.format}, {"options": plan.options._asdict(), "skipna": plan.skipna}
    rank, state_bytes = 3 if len(plan.axes) <= 3 else 7, _state_bytes(plan, has_gaps, False)
    axes = [*[(1, 0, 0)] * (rank - len(plan.axes)), *plan.axes]
    windowed = [axis for axis, (_, before, after) in enumerate(axes) if before or after] or [rank - 1]
    tiles = _Tiles(axes, windowed, plan.value_type.size, state_bytes)
    if tile := tiles.largest():
        storage = storage_of(x, out)
        storage = Storage(is_narrow=storage.is_narrow) if storage.is_strided else storage  # views share one build
        macros = {"GAPS": has_gaps, "BOX": len(windowed) > 1, "RANK": rank, "STATE_BYTES": state_bytes}
        build = variant("moving.cu", storage, FORMULA=formula, **macros)
        fields, blocks = formats | options | tiles.fields(tile), math.prod(map(ceil_div, tiles.lengths, tile))
        return driver.bind(build, "moving", blocks, fields, tiles.starts(tile)[-1])

    state_bytes = _state_bytes(plan, True, plan.value_type == Element.FLOAT64)
    build = variant(
        "long_window.cu", Storage(), FORMULA=formula, WIDE="LongMoving", GRADIENT=0, GAPS=1, STATE_BYTES=state_bytes
    )
    steps = long_window.prepare(driver, build, formats | {"grad": None, "wide": options}, plan.axes, 1, x, state_bytes)
    return lambda x, out: steps(x, x, out)


def _state_bytes(plan: MovingPlan, has_gaps: bool, is_wider: bool) -> int:
    """Of a Total. The kernels check it."""
    if plan.formula == "MovingVariance":
        return 8 * (4 + (plan.value_type == Element.FLOAT64) + is_wider)
    if plan.formula == "MovingSum":
        return 8 * (1 + has_gaps + is_wider)
    return plan.value_type.size * (2 if has_gaps and plan.value_type.kind == Kind.FLOATING else 1)


class _Tiles(NamedTuple):
    """Buffer 0 holds a tile's values, and buffer n what pass n - 1 gives."""

    axes: Axes
    windowed: list[int]
    value_bytes: int
    state_bytes: int

    @property
    def lengths(self) -> list[int]:
        return [length for length, _, _ in self.axes]

    def largest(self) -> list[int] | None:
        """A tile grows along whichever axis leaves the least work for each result, for as long as it fits."""
        lengths, units = self.lengths, [_RUN if axis in self.windowed else 1 for axis in range(len(self.axes))]

        def grown(axis: int) -> list[int]:
            """By about an eighth, to an extent that cuts the axis evenly."""
            if axis == len(tile) - 1 and axis not in self.windowed:  # whose rows then start sectors
                return _with(tile, axis, min(2 * tile[axis], lengths[axis]))
            count = max(lengths[axis] // (tile[axis] * 9 // 8 + units[axis]), 1)
            return _with(tile, axis, ceil_div(lengths[axis], count * units[axis]) * units[axis])

        def cost(tile: list[int]) -> float:
            cut = max((axis for axis, length in enumerate(lengths) if tile[axis] < length), default=0)
            work = sum(math.prod(self.box(tile, number)) for number in range(len(self.windowed) + 1)) / math.prod(tile)
            return work * (1 + 32 / (self.value_bytes * math.prod(tile[cut:])))  # short rows waste sectors

        if self.starts(tile := units)[-1] > SHARED_BYTES:
            return None
        wanted = min(max(math.prod(lengths) // _ENOUGH_TILES, _SMALL_TILE), _FULL_TILE)
        while math.prod(tile) < wanted or math.prod(self.box(tile, 0)) > 2 * math.prod(tile):
            larger = [grown(axis) for axis in reversed(range(len(tile))) if tile[axis] < lengths[axis]]
            if not (larger := [one for one in larger if self.starts(one)[-1] <= SHARED_BYTES]):
                break
            tile = min(
                larger, key=lambda one: (cost(one) / cost(tile)) ** (1 / math.log(math.prod(one) / math.prod(tile)))
            )
        return tile

    def box(self, tile: list[int], number: int) -> list[int]:
        return [n + sum(self.axes[a][1:]) * (a in self.windowed[number:]) for a, n in enumerate(tile)]

    def copy_tasks(self, box: list[int]) -> tuple[int, list[int]]:
        """The main axis, and the box of tasks. Neighbours in a warp are neighbours in memory."""
        axis, inner = next(
            (axis, inner) for axis, inner in enumerate(strides_of(box)) if inner <= THREADS and box[axis] > 1
        )
        sharers = max(THREADS // (math.prod(box) // box[axis]), 32 // inner, 1)
        return axis, _with(box, axis, min(sharers, box[axis]))

    def steps(self, tile: list[int], number: int) -> tuple[list[int], int]:
        """And the size. The totals read one term further than any window."""
        number *= len(self.windowed) > 1  # a single pass works in place
        box, axis = self.box(tile, number), self.windowed[min(number, len(self.windowed) - 1)]
        pitch, lines = box[axis] + 1 | 1, _with(box, axis, 1)
        return _with([pitch * step for step in strides_of(lines)], axis, 1), pitch * math.prod(lines)

    def period(self, axis: int) -> int:
        runs = (1 + sum(self.axes[axis][1:])) // _RUN
        return runs - 1 if runs > _DIRECT_RUNS else 0

    def folds(self, tile: list[int], number: int) -> list[int]:
        axis = self.windowed[number]
        return _with(self.box(tile, number), axis, tile[axis] // _RUN + self.period(axis))

    def starts(self, tile: list[int]) -> list[int]:
        """Of the even and the odd buffers, and the totals' two; and where those end."""
        held = [self.value_bytes, *[self.state_bytes] * (len(self.windowed) - 1), self.value_bytes]
        sizes = [ceil_div(self.steps(tile, number)[1] * size, 16) * 16 for number, size in enumerate(held)]
        totals = max(math.prod(self.folds(tile, n)) * bool(self.period(axis)) for n, axis in enumerate(self.windowed))
        odd, end = (max(sizes[::2]), max(sizes[::2]) + max(sizes[1::2])) if len(sizes) > 2 else (0, sizes[0])
        return [0, odd, *(end + n * totals * self.state_bytes for n in range(3))]

    def fields(self, tile: list[int]) -> Fields:
        starts, counts, last = self.starts(tile), list(map(ceil_div, self.lengths, tile)), len(self.windowed) - 1
        names = "length", "before", "after", "stride", "tile", "tiles"
        columns = *zip(*self.axes, strict=True), strides_of(self.lengths), tile, map(divisor, counts)
        axes = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

        def copy(number: int) -> Fields:
            box, steps = self.box(tile, number), self.steps(tile, number)[0]
            axis, tasks = self.copy_tasks(box)
            along = {
                "stride": tasks[axis] * axes[axis]["stride"],
                "axis": axis,
                "extent": box[axis],
                "sharers": tasks[axis],
                "step": tasks[axis] * steps[axis],
            }
            return along | {"start": starts[number % 2], "tasks": _tasks(tasks), "slots": {"of": steps}}

        passes: list[Any] = [None] * 3
        for number, axis in enumerate(self.windowed):
            source, target, folds = (
                self.steps(tile, number)[0],
                self.steps(tile, number + 1)[0],
                self.folds(tile, number),
            )
            period, totals = self.period(axis), strides_of(folds)
            extents = {
                "folds": folds[axis],
                "scans": 2 * ceil_div(folds[axis], period or 1),
                "windows": tile[axis] // _RUN,
            }
            steps = {"run": _with([0] * len(tile), axis, 1), "terms": _with(source, axis, _RUN)}
            steps |= {"results": _with(target, axis, _RUN * target[axis]), "totals": totals}
            one = {
                "axis": axes[axis],
                "taps": 1 + sum(self.axes[axis][1:]),
                "source": starts[number % 2],
                "target": starts[1 - number % 2],
                "period": period,
            }
            one |= {"target_step": target[axis], "totals_step": totals[axis], "runs": folds[axis]}
            one |= {name: _tasks(_with(folds, axis, extent)) for name, extent in extents.items()}
            passes[2 if 0 < number == last else number] = one | {name: {"of": of} for name, of in steps.items()}
        buffers = {"last": last, "suffixes": starts[2], "prefixes": starts[3]}
        return buffers | {"axes": axes, "copy_in": copy(0), "copy_out": copy(last + 1), "passes": passes}


def _tasks(box: list[int]) -> Fields:
    return {"count": math.prod(box), "extents": list(map(divisor, box))}


def _with(values: list[int], axis: int, value: int) -> list[int]:
    return [*values[:axis], value, *values[axis + 1 :]]
