"""Moving statistics: the tiles of moving.cu, or else a long window's steps through scratch."""

import math
from functools import partial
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
_DIRECT_TAPS = 42  # up to which a middle is joined term by term
_NARROW = 8  # columns, below which a single pass is staged
_FULL_TILE, _ENOUGH_TILES = 4 * _RUN * THREADS, 1024


class _Sizes(NamedTuple):
    value: int
    state: int
    is_staged: bool


def prepare(driver: Driver, plan: MovingPlan, x: Operand, out: Operand) -> Kernel:
    formula = f"{plan.formula}<{WORK_TYPES[plan.value_type]}>"
    fields: dict[str, Any] = {"x": x.format, "out": out.format, "options": plan.options._asdict()}
    windowed = _windowed(plan.axes)
    is_narrow = len(windowed) == 1 and math.prod(length for length, _, _ in plan.axes[windowed[0] + 1 :]) < _NARROW
    state_bytes = _state_bytes(plan, plan.skipna)
    for is_staged in (True, False) if is_narrow else (False,):
        if tile := _largest_tile(plan.axes, sizes := _Sizes(plan.value_type.size, state_bytes, is_staged)):
            storage = storage_of(x, out)
            storage = Storage(is_narrow=storage.is_narrow) if storage.is_strided else storage
            macros = {"GAPS": plan.skipna, "STAGED": is_staged, "BOX": len(windowed) > 1, "STATE_BYTES": state_bytes}
            resident = 1 if storage.is_strided else 6 if state_bytes <= 8 else 4 if state_bytes <= 16 else 2
            build = variant("moving.cu", storage, FORMULA=formula, RESIDENT=resident, **macros)
            layout, shared_bytes = _layout(plan.axes, tile, sizes)
            tiles = math.prod(ceil_div(length, extent) for (length, _, _), extent in zip(plan.axes, tile, strict=True))
            return driver.bind(build, "moving", tiles, fields | layout, shared_bytes)

    state_bytes, wide = _state_bytes(plan, True), {"options": fields.pop("options"), "skipna": plan.skipna}
    macros = {"WIDE": "LongMoving", "GRADIENT": 0, "GAPS": True, "STATE_BYTES": state_bytes}
    build = variant("long_window.cu", Storage(), FORMULA=formula, **macros)
    run = long_window.prepare(driver, build, fields | {"grad": None, "wide": wide}, plan.axes, 1, x, state_bytes)
    return lambda x, out: run(x, x, out)


def _state_bytes(plan: MovingPlan, counts: bool) -> int:
    """Of Total in moving.cuh, which checks it."""
    is_wide = plan.value_type == Element.FLOAT64
    if plan.formula == "MovingVariance":
        return 48 if is_wide else 32
    if plan.formula == "MovingSum":
        return 8 * (1 + is_wide + counts)
    return plan.value_type.size * (2 if counts and plan.value_type.kind == Kind.FLOATING else 1)


def _windowed(axes: Axes) -> list[int]:
    return [axis for axis, (_, before, after) in enumerate(axes) if before or after] or [len(axes) - 1]


def _box(axes: Axes, tile: list[int], done: int) -> list[int]:
    """The tile, with the halos of the axes from `done` on."""
    return [*tile[:done], *(min(n + sum(axes[a][1:]), axes[a][0]) for a, n in enumerate(tile) if a >= done)]


def _largest_tile(axes: Axes, sizes: _Sizes) -> list[int] | None:
    """It is doubled along whichever axis leaves the least to read for each result, for as long as it fits."""
    lengths, windowed = [length for length, _, _ in axes], _windowed(axes)
    units = [_RUN if axis in windowed else 1 for axis in range(len(axes))]

    def evened(wanted: list[int]) -> list[int]:
        cuts = zip(lengths, map(ceil_div, lengths, wanted), units, strict=True)
        return [min(ceil_div(length, count * unit) * unit, length) for length, count, unit in cuts]

    def cost(wanted: list[int]) -> float:
        tile = evened(wanted)
        cut = max((axis for axis, length in enumerate(lengths) if tile[axis] < length), default=0)
        reads = sum(math.prod(_box(axes, tile, axis)) for axis in windowed) / math.prod(tile)
        return (2 + reads) * (1 + 32 / (sizes.value * math.prod(tile[cut:])))  # short rows waste sectors

    def fits(wanted: list[int]) -> bool:
        return _layout(axes, evened(wanted), sizes)[1] <= SHARED_BYTES

    if not fits(wanted := units):
        return None
    most = max(min(math.prod(lengths) // _ENOUGH_TILES, _FULL_TILE), _RUN * THREADS)
    while math.prod(tile := evened(wanted)) < most * 3 // 4 or math.prod(_box(axes, tile, 0)) > 2 * math.prod(tile):
        doubled = [[*wanted[:a], 2 * n, *wanted[a + 1 :]] for a, n in enumerate(wanted) if n < lengths[a]]
        if not (doubled := sorted(reversed(doubled), key=cost)) or not (best := next(filter(fits, doubled), None)):
            break
        wanted = best
    return tile


def _layout(axes: Axes, tile: list[int], sizes: _Sizes) -> tuple[Fields, int]:
    """The kernel's fields, and the bytes of its buffers: two that the passes write by turns, and two for totals."""
    windowed, lengths = _windowed(axes), [length for length, _, _ in axes]
    boxes = [_box(axes, tile, 0), *(_box(axes, tile, axis + 1) for axis in windowed)]
    held = [sizes.value * sizes.is_staged, *[sizes.state] * (len(windowed) - 1), sizes.value * (sizes.is_staged or len(windowed) > 1)]
    needs = [ceil_div(math.prod(box) * size, 16) * 16 for box, size in zip(boxes, held, strict=True)]
    starts, totals_start, totals_bytes = [0, max(needs[::2])] * 2, max(needs[::2]) + max(needs[1::2]), 0

    def along(axis: int, turns: int, source: int, target: int, halos_from: int, period: int = 0) -> dict[str, Any]:
        lines = [*boxes[target][:axis], 1, *boxes[target][axis + 1 :]]
        totals, tasks = strides_of(lines), list(lines)
        tasks[axis] = min(max(THREADS // math.prod(lines), ceil_div(32, totals[axis])), turns)
        totals[axis] = math.prod(lines)
        steps = zip(tasks, strides_of(boxes[source]), strides_of(boxes[target]), totals, strict=True)
        of_axes = [{"tasks": divisor(count), "from": old, "to": new, "totals": step, "has_halo": a >= halos_from} for a, (count, old, new, step) in enumerate(steps)]
        return {"axis": axis, "tasks": math.prod(tasks), "from": starts[source], "to": starts[target], "period": period, "periods": turns, "axes": of_axes}

    def copy(number: int, halos_from: int) -> Fields:
        box = boxes[number]
        axis = next(axis for axis, inner in enumerate(strides_of(box)) if inner <= THREADS)
        return along(axis, box[axis], number, number, halos_from)

    passes = []
    for number, axis in enumerate(windowed):
        taps = 1 + sum(axes[axis][1:])
        period = taps // _RUN - 1 if taps > _DIRECT_TAPS else 0
        passes.append(along(axis, ceil_div(tile[axis], _RUN) + period, number, number + 1, axis + 1, period))
        if period:
            totals_bytes = max(totals_bytes, passes[-1]["periods"] * passes[-1]["axes"][axis]["totals"] * sizes.state)

    counts = list(map(ceil_div, lengths, tile))
    of_axes = zip(axes, strides_of(lengths), tile, strides_of(counts), counts, strict=True)
    fields = {"rank": len(axes), "passes": len(passes), "suffixes": totals_start, "prefixes": totals_start + totals_bytes}
    return fields | {
        "axes": [{"length": length, "stride": stride, "tile": extent, "before": before, "after": after, "inner_tiles": divisor(inner), "tiles": divisor(count)} for (length, before, after), stride, extent, inner, count in of_axes],
        "copy_in": copy(0, 0), "copy_out": copy(len(windowed), len(axes)), "pass": passes,
    }, totals_start + 2 * totals_bytes
