"""Launching the reduce engine: cuda/reduce.cu or cuda/short_runs.cu, and cuda/join_states.cu."""

import bisect
import itertools
import math
import operator
from typing import Any

from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import Element
from fastnn._core.plans import ReducePlan
from fastnn._gpu.arguments import NARROW_LIMIT, Axis, Operand, axes, merged
from fastnn._gpu.declarations import Fields, Variant, constant
from fastnn._gpu.driver import THREADS, Driver, blocks_for, ceil_div, power_of_two
from fastnn._gpu.slots import MOST_TURNS, Slots, is_tiny, share
from fastnn._gpu.variants import ELEMENT_TYPES, PACK_BYTES, Storage, variant

Operands = tuple[Operand, ...]

_MOST_AXES = constant("loads.cuh", "MOST_AXES")
_LONGEST_SHORT_RUN, _TILE_BYTES = 128, 16 << 10
_WORD_FOR_EACH_WARP = THREADS // 32 * 8  # bytes of shared memory


def prepare(driver: Driver, plan: ReducePlan, *operands: Operand) -> Kernel:
    if plan.joins_states:
        return _join(driver, plan, operands, plan.count)
    is_short = plan.ends_reduced and len(plan.axes) <= 2 and plan.items <= _LONGEST_SHORT_RUN
    takes_tiles = is_short and not (plan.has_mask or plan.has_weights or is_tiny(plan))
    fold, slices = (_short_runs(driver, plan, operands), 1) if takes_tiles else _fold(driver, plan, operands)
    if slices == 1:
        return fold
    join, parts_bytes = _join(driver, plan, operands, slices), slices * plan.words * plan.outputs * 8

    def run(*arrays: Array) -> None:
        parts = driver.scratch(parts_bytes)
        fold(*arrays[: -plan.results], *[parts] * plan.results)
        join(parts, *arrays[-plan.results :])

    return run


def _takes(plan: ReducePlan) -> list[int]:
    """x, a mask, weights and two results. Another array stands for one that a call lacks."""
    return [0, int(plan.has_mask), -plan.results - 1, -plan.results, -1]


def _fold(driver: Driver, plan: ReducePlan, operands: Operands) -> tuple[Kernel, int]:
    """The launch, and its number of slices."""
    inputs = operands[: -plan.results]
    slots, most_lanes, slice_items = share(plan)
    slices, tiles = ceil_div(plan.items, slice_items), ceil_div(plan.outputs, slots.tasks)
    joiners = min(max(THREADS // power_of_two(slots.tasks), 1), power_of_two(slots.team))

    is_scattered = plan.finds_place and len(_places(plan)) > 1
    widths = [_lanes(plan, one, slots, most_lanes) for one in inputs]
    repeats = [1, *(_repeats(plan, one, slots, most_lanes) for one in inputs[1:])]
    lanes = 1 if is_scattered else min(map(max, widths, repeats))
    widths = [min(width, lanes) for width in widths]
    split = [_kept_and_reduced(plan, one) for one in inputs]
    layouts = [{"kept": axes(kept), "reduced": axes(reduced)} for kept, reduced in split]
    fields = {
        "destination": _destination(plan, operands, slices, joiners),
        "items": plan.items,
        "slice_items": slice_items,
        "tiles": tiles,
        "slots": slots._asdict() | {"team": slots.team},
        "x": layouts[0],
        "mask": layouts[1] if plan.has_mask else None,
        "weights": layouts[-1] if plan.has_weights else None,
        "places": axes(_places(plan)) if is_scattered else None,
    }
    macros = _reading(plan, lanes, max(len(reduced) for _, reduced in split), is_scattered)
    macros |= {
        "MASK_WIDTH": widths[plan.has_mask],
        "WEIGHTED": plan.has_weights,
        "WEIGHT_WIDTH": widths[-1],
        "WEIGHT": ELEMENT_TYPES[inputs[-1].type if plan.has_weights else Element.BOOL],
    }
    macros |= {"MOST_LANES": most_lanes, "LONG_GROUPS": slice_items > slots.team * MOST_TURNS}
    build = _build("reduce.cu", plan, operands, **macros)
    return driver.bind(build, "reduce", tiles * slices, fields, _WORD_FOR_EACH_WARP * plan.words, _takes(plan)), slices


def _short_runs(driver: Driver, plan: ReducePlan, operands: Operands) -> Kernel:
    x, width, size = operands[0], plan.items, plan.types[0].size
    pack, own_axes = PACK_BYTES // size, merged(x.axes)
    (length, stride), *others = own_axes
    lanes = _aligned_lanes(x, math.gcd(pack, length), others) if stride == 1 else 1
    runs, joiners = _TILE_BYTES // (width * PACK_BYTES) * pack, power_of_two(ceil_div(width, min(128 // size, 56)))
    # Odd pieces, and an odd number of packs for each run, meet different banks.
    piece, gap = ceil_div(width, joiners) | 1, 0 if width % (2 * pack) else pack
    fields = {"block_runs": runs, "piece": piece, "gap": gap, "width": width, "axes": axes(own_axes)}
    fields["destination"] = _destination(plan, operands, 1, joiners)
    build = _build("short_runs.cu", plan, operands, **_reading(plan, lanes, len(own_axes)))
    blocks, shared_bytes = ceil_div(plan.outputs, runs), runs * (width + gap) * size
    return driver.bind(build, "short_runs", blocks, fields, shared_bytes, _takes(plan))


def _join(driver: Driver, plan: ReducePlan, operands: Operands, slices: int) -> Kernel:
    joiners = min(power_of_two(ceil_div(slices, 8)), THREADS)
    fields = {"destination": _destination(plan, operands, 1, joiners), "slices": slices}
    build = _build("join_states.cu", plan, operands, OF_SLICES=not plan.joins_states)
    blocks = blocks_for(plan.outputs * joiners)
    return driver.bind(build, "join_states", blocks, fields, _WORD_FOR_EACH_WARP * plan.words, (0, -plan.results, -1))


def _destination(plan: ReducePlan, operands: Operands, slices: int, joiners: int) -> Fields:
    (_, step), *others = _places(plan)
    return {
        "out": [out.format for out in operands[-plan.results :]],
        "options": plan.options,
        "is_sliced": slices > 1,
        "returns_states": plan.returns_states,
        "outputs": plan.outputs,
        "count": plan.count,
        "first_place": plan.first_place,
        "place_step": 1 if others else step,
        "joiners": joiners,
    }


def _reading(plan: ReducePlan, lanes: int, rank: int, is_scattered: bool = False) -> dict[str, Any]:
    """The macros of loads.cuh and chains.cuh."""
    is_half = plan.formula in ("SumOf", "MeanOf") and plan.types[0] == plan.types[-1] == Element.FLOAT16
    most = 16 if plan.has_mask and plan.has_weights else _MOST_AXES  # a kernel's parameters have 4 KB
    loads = {"LANES": lanes, "RANK": rank if rank <= 2 and not is_tiny(plan) else most, "KEPT_RANK": most}
    loads["MASKED"] = plan.has_mask
    return loads | {"SKIPNA": plan.skipna, "SCATTERED_PLACES": is_scattered, "HALF_RESULT": is_half}


def _build(file: str, plan: ReducePlan, operands: Operands, **macros: Any) -> Variant:
    last_place = sum((length - 1) * step for length, step in plan.axes) * plan.finds_place
    is_narrow = last_place < NARROW_LIMIT and all(operand.is_narrow for operand in operands)
    storage = Storage(None if "OF_SLICES" in macros else plan.types[0], is_narrow=is_narrow)
    value = plan.value_type
    if plan.joins_states:
        value = {Element.FLOAT32: Element.FLOAT64, Element.INT32: Element.INT64}.get(value, value)
    sizes = {"WORDS": plan.words, "RESULTS": plan.results, "GAPS": plan.has_gaps}
    return variant(file, storage, REDUCTION=plan.formula, VALUE=ELEMENT_TYPES[value], **sizes, **macros)


def _places(plan: ReducePlan) -> list[Axis]:
    return merged((length, step) for length, step in plan.axes if step)


def _kept_and_reduced(plan: ReducePlan, x: Operand) -> tuple[list[Axis], list[Axis]]:
    """The array's own axes, some of which the plan has merged whatever their strides."""
    ends = list(itertools.accumulate((length for length, _ in plan.axes), operator.mul))
    kept: list[Axis] = []
    reduced: list[Axis] = []
    size = 1
    for length, stride in x.axes:
        size *= length
        _, step = plan.axes[bisect.bisect_left(ends, size)]
        (reduced if step else kept).append((length, stride))
    return merged(kept), merged(reduced)


def _lanes(plan: ReducePlan, x: Operand, slots: Slots, most: int) -> int:
    """The adjacent slots that one load serves. Their items must be adjacent and aligned, and begin and end together."""
    kept, reduced = _kept_and_reduced(plan, x)
    levels = [(slots.run, reduced)] * plan.ends_reduced + [(slots.columns, kept), (slots.rows, reduced)]
    lanes = inner = 1
    for count, own_axes in levels:
        if not own_axes or own_axes[0][1] != inner:
            break
        length, _ = own_axes.pop(0)
        lanes = max(lanes, _aligned_lanes(x, math.gcd(most, inner * count, inner * length), kept + reduced))
        if count != length:
            break
        inner *= length
    return lanes


def _repeats(plan: ReducePlan, x: Operand, slots: Slots, most: int) -> int:
    """The adjacent slots that one element serves, since it is broadcast along them."""
    kept, reduced = _kept_and_reduced(plan, x)
    count, (length, stride) = (slots.run, reduced[0]) if plan.ends_reduced else (slots.columns, kept[0])
    return 1 if stride else math.gcd(most, count, length)


def _aligned_lanes(x: Operand, most: int, outer_axes: list[Axis]) -> int:
    return math.gcd(most, x.misalignment // x.type.size, *(stride for length, stride in outer_axes if length > 1))
