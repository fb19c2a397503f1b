"""Launching the reduce engine: cuda/reduce.cu, and cuda/join_states.cu."""

import bisect
import itertools
import math
import operator

from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import Element
from fastnn._core.plans import ReducePlan
from fastnn._gpu.arguments import NARROW_LIMIT, Axis, Operand, axes, divisor, merged, storage_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import THREADS, Driver, ceil_div, power_of_two
from fastnn._gpu.variants import WORK_TYPES, Storage, variant

_GROUP = constant("reduce.cu", "GROUP")
_LONGEST_SHORT_RUN = 128
# These decide the order of additions, so none may depend on the GPU.
_ENOUGH_THREADS = 1 << 18  # to fill the largest GPU
_FEWEST_ITEMS, _MOST_ITEMS = 16, 128  # of a member, in a slice; more would add up too much rounding error
_SCRATCH_BYTES = 8 << 20  # for slices that only serve to fill the GPU


def prepare(driver: Driver, plan: ReducePlan, *operands: Operand) -> Kernel:
    """The kernels take a mask and two results. Another array stands for one that a call lacks."""
    mask, first_result = 1 if plan.has_mask else 0, -plan.results
    outs = operands[first_result:]
    if plan.joins_states:
        join = _join(driver, plan, outs, plan.count)
        return lambda *arrays: join(arrays[0], arrays[first_result], arrays[-1])
    fold, slices = _fold(driver, plan, operands)
    if slices == 1:
        return lambda *arrays: fold(arrays[0], arrays[mask], arrays[first_result], arrays[-1])
    join, states_bytes = _join(driver, plan, outs, slices), slices * plan.words * plan.outputs * 8

    def run(*arrays: Array) -> None:
        states = driver.scratch(states_bytes)
        fold(arrays[0], arrays[mask], states, states)
        join(states, arrays[first_result], arrays[-1])

    return run


def _fold(driver: Driver, plan: ReducePlan, operands: tuple[Operand, ...]) -> tuple[Kernel, int]:
    """The launch, and its number of slices."""
    x, outputs = operands[0], plan.outputs
    last_place = sum((length - 1) * step for length, step in plan.axes)
    is_narrow = last_place < NARROW_LIMIT and all(operand.is_narrow for operand in operands)
    storage = Storage(storage_of(x).element, is_narrow=is_narrow)
    widest = 1 if storage.element is None else min(storage.pack, plan.gpu_lanes)
    options = {"MOST_LANES": widest, "GAPS": plan.skipna or plan.has_mask, "PLACES": plan.finds_place}
    build = variant("reduce.cu", storage, **_formula(plan, plan.value_type), **options)

    items = x.size // outputs
    is_short = plan.ends_reduced and len(plan.axes) <= 2 and items <= _LONGEST_SHORT_RUN and not plan.has_mask
    kept, reduced = (merged([]), merged(x.axes)) if is_short else _kept_and_reduced(plan, x)
    mask_kept, mask_reduced = map(axes, _kept_and_reduced(plan, operands[1])) if plan.has_mask else (None, None)
    places = merged((length, step) for length, step in plan.axes if step) if plan.finds_place else None
    lanes = 1 if plan.has_mask else _lanes(plan, x, kept, reduced, places, widest)
    if is_short:
        name, team, slice_items = "short_runs", power_of_two(ceil_div(items, 2 * _FEWEST_ITEMS)), items
        tile = THREADS * _GROUP * max(lanes, 2)
        element_bytes = x.type.size if storage.element else max(plan.value_type.size, 8)
        block_tasks, shared_bytes = tile // items // 4 * 4, tile * 33 // 32 * element_bytes
    else:
        name = "runs" if plan.ends_reduced else "columns"
        team = _team(plan, items)
        slice_items = _slice_items(plan, outputs, items, team)
        block_tasks, shared_bytes = THREADS // team * lanes, THREADS * 8 * plan.words
    slices = ceil_div(items, slice_items)
    fields = {
        "destination": _destination(plan, operands[-plan.results :], plan.returns_states or slices > 1),
        "type": x.type,
        "skipna": plan.skipna,
        "has_mask": plan.has_mask,
        "tasks": outputs * slices,
        "items": items,
        "slice_items": slice_items,
        "first_place": plan.first_place,
        "counts": [slice_items, items - (slices - 1) * slice_items],
        "team": divisor(team),
        "block_tasks": divisor(block_tasks),
        "kept": axes(kept),
        "reduced": axes(reduced),
        "mask_kept": mask_kept,
        "mask_reduced": mask_reduced,
        "places": places and axes(places),
    }
    name = f"wide_{name}" if lanes > 1 else name
    blocks = ceil_div(outputs * slices, block_tasks)
    return driver.bind(build, name, blocks, fields, shared_bytes), slices


def _join(driver: Driver, plan: ReducePlan, outs: tuple[Operand, ...], slices: int) -> Kernel:
    value_type = {Element.FLOAT32: Element.FLOAT64, Element.INT32: Element.INT64}.get(plan.value_type, plan.value_type)
    team = min(THREADS // min(plan.outputs, 8), ceil_div(slices, _GROUP))
    fields = {"destination": _destination(plan, outs, plan.returns_states), "slices": slices, "team": team}
    fields["block_outputs"] = divisor(THREADS // team)
    build = variant("join_states.cu", Storage(), **_formula(plan, value_type))
    blocks = ceil_div(plan.outputs, THREADS // team)
    return driver.bind(build, "join_states", blocks, fields, THREADS * 8 * plan.words)


def _formula(plan: ReducePlan, value_type: Element) -> dict[str, str | int]:
    return {"REDUCTION": plan.formula, "VALUE": WORK_TYPES[value_type], "WORDS": plan.words, "RESULTS": plan.results}


def _destination(plan: ReducePlan, outs: tuple[Operand, ...], returns_states: bool) -> Fields:
    formats, options = [out.format for out in outs], plan.options._asdict()
    return {"out": formats, "options": options, "returns_states": returns_states, "outputs": divisor(plan.outputs)}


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


def _lanes(
    plan: ReducePlan, x: Operand, kept: list[Axis], reduced: list[Axis], places: list[Axis] | None, widest: int
) -> int:
    """The adjacent elements that a thread takes in one load, which must be aligned and within a row."""
    (length, stride), *others = reduced + kept if plan.ends_reduced else kept + reduced
    multiples = [length, x.misalignment // x.type.size, *(step for n, step in others if n > 1)]
    if plan.ends_reduced and places and len(places) > 1:
        multiples.append(places[0][0])
    return widest if stride == 1 and math.gcd(*multiples) % widest == 0 else 1


def _team(plan: ReducePlan, items: int) -> int:
    """A warp reads adjacent elements, and the rest of the block shares their tasks if there are enough items."""
    if plan.ends_reduced:
        warp = min(power_of_two(items), 32)
        return min(max(power_of_two(ceil_div(items, _MOST_ITEMS // 2)), warp), THREADS)
    return min(THREADS // min(plan.axes[-1].length, 32), ceil_div(items, _FEWEST_ITEMS))


def _slice_items(plan: ReducePlan, outputs: int, items: int, team: int) -> int:
    affordable = min(items // (team * _FEWEST_ITEMS), _SCRATCH_BYTES // (outputs * plan.words * 8))
    members = _ENOUGH_THREADS * plan.gpu_lanes
    slices = max(min(members // (outputs * team), affordable), ceil_div(items, team * _MOST_ITEMS))
    return ceil_div(items, slices * team * _GROUP) * team * _GROUP
