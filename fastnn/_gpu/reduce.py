"""Launching the reduce engine, cuda/reduce.cu."""

import bisect
import itertools
import math
import operator
from typing import Any

from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import Kind
from fastnn._core.plans import ReducePlan
from fastnn._gpu.arguments import NARROW_LIMIT, Axis, Operand, axes, divisor, merged, storage_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import THREADS, Driver, ceil_div, power_of_two
from fastnn._gpu.variants import WORK_TYPES, Storage, variant

_GROUP = constant("reduce.cu", "GROUP")
_LONGEST_SHORT_ROW = 128
# These decide the order of additions, so none may depend on the GPU.
_ENOUGH_THREADS = 1 << 18  # to fill the largest GPU
_FEWEST_ITEMS, _MOST_ITEMS = 16, 128  # of a member, in a slice; more would add up too much rounding error
_SCRATCH_BYTES = 8 << 20  # for slices that only serve to fill the GPU


class _Launches:
    """The kernels of one build, and the parameters that they share."""

    def __init__(self, driver: Driver, plan: ReducePlan, operands: tuple[Operand, ...]) -> None:
        self.driver, self.plan, self.x, self.outs = driver, plan, operands[0], operands[-plan.results :]
        self.outputs = math.prod(length for length, step in plan.axes if not step)
        last_place = sum((length - 1) * step for length, step in plan.axes)
        is_narrow = last_place < NARROW_LIMIT and all(operand.is_narrow for operand in operands)
        self.storage = Storage() if plan.joins_states else Storage(storage_of(self.x).element, is_narrow=is_narrow)
        self.widest = 1 if self.storage.element is None else min(self.storage.pack, plan.gpu_lanes)
        self.build = variant(
            "reduce.cu",
            self.storage,
            REDUCTION=plan.formula,
            HELD=WORK_TYPES[plan.held],
            WORDS=plan.words,
            RESULTS=plan.results,
            PLACES=plan.finds_place,
            GAPS=plan.skipna or plan.has_mask,
            WIDE=self.widest,
        )

    def bind(
        self, name: str, blocks: int, team: int, jobs: int, slices: int, source: Fields | None, shared: int = 0
    ) -> Kernel:
        """A block has `jobs` teams at a time. By default its shared memory holds a state for each thread."""
        plan = self.plan
        fields = {
            "out": [out.format for out in self.outs],
            "options": plan.options._asdict(),
            "hands_on": plan.hands_on or (slices > 1 and name != "join_slices"),
            "slices": slices,
            "outputs": divisor(self.outputs),
            "team": divisor(team),
            "block_jobs": divisor(jobs),
            "source": source,
        }
        return self.driver.bind(self.build, name, blocks, fields, shared or THREADS * 8 * plan.words * (team > 1))

    def join(self, slices: int) -> Kernel:
        team = min(THREADS // min(self.outputs, 8), ceil_div(slices, _GROUP))
        return self.bind("join_slices", ceil_div(self.outputs, THREADS // team), team, THREADS // team, slices, None)


def reduce(driver: Driver, plan: ReducePlan, *operands: Operand) -> Kernel:
    """The kernels take x, a mask and two results. Another array stands for one that a call lacks."""
    launches, x, mask = _Launches(driver, plan, operands), operands[0], operands[plan.has_mask]
    first_result, outputs = -plan.results, launches.outputs
    if plan.joins_states:
        join = launches.join(plan.count)
        return lambda *arrays: join(arrays[0], arrays[first_result], arrays[-1])

    items = x.size // outputs
    is_short = plan.ends_reduced and len(plan.axes) <= 2 and items <= _LONGEST_SHORT_ROW and not plan.has_mask
    kept, reduced = (merged([]), merged(x.axes)) if is_short else _kept_and_reduced(plan, x)
    places = merged((length, step) for length, step in plan.axes if step) if plan.finds_place else None
    lanes = 1 if plan.has_mask else _lanes(plan, x, kept, reduced, places, launches.widest)
    team = power_of_two(ceil_div(items, 2 * _FEWEST_ITEMS)) if is_short else _team(plan, items)
    slice_items = items if is_short else _slice_items(plan, outputs, items, team)
    slices, prefix = ceil_div(items, slice_items), "wide_" if lanes > 1 else ""
    mask_kept, mask_reduced = map(axes, _kept_and_reduced(plan, mask)) if plan.has_mask else (None, None)
    source: dict[str, Any] = {"type": x.type, "skipna": plan.skipna, "has_mask": plan.has_mask}
    source |= {"jobs": outputs * slices, "items": items, "slice_items": slice_items}
    source |= {"kept": axes(kept), "reduced": axes(reduced), "mask_kept": mask_kept, "mask_reduced": mask_reduced}
    source |= {"places": places and axes(places), "first_place": plan.first_place}

    if is_short:
        tile = THREADS * _GROUP * max(lanes, 2)
        rows = tile // items // 4 * 4
        held_bytes = x.type.size if launches.storage.element else 16 if x.type.kind == Kind.COMPLEX else 8
        shared_bytes = tile * 33 // 32 * held_bytes
        fold = launches.bind(prefix + "short_rows", ceil_div(outputs, rows), team, rows, 1, source, shared_bytes)
    else:
        name, jobs = "rows" if plan.ends_reduced else "columns", THREADS // team * lanes
        fold = launches.bind(prefix + name, ceil_div(outputs * slices, jobs), team, jobs, slices, source)
    if slices == 1:
        return lambda *arrays: fold(arrays[0], arrays[plan.has_mask], arrays[first_result], arrays[-1])
    join = launches.join(slices)

    def run(*arrays: Array) -> None:
        states = driver.scratch(slices * plan.words * outputs * 8)
        fold(arrays[0], arrays[plan.has_mask], states, states)
        join(states, arrays[first_result], arrays[-1])

    return run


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
    """A warp reads adjacent elements, and the rest of the block shares their jobs if there are enough items."""
    if plan.ends_reduced:
        return min(max(power_of_two(ceil_div(items, _MOST_ITEMS // 2)), min(power_of_two(items), 32)), THREADS)
    return min(THREADS // min(plan.axes[-1][0], 32), ceil_div(items, _FEWEST_ITEMS))


def _slice_items(plan: ReducePlan, outputs: int, items: int, team: int) -> int:
    affordable = min(items // (team * _FEWEST_ITEMS), _SCRATCH_BYTES // (outputs * plan.words * 8))
    members = _ENOUGH_THREADS * plan.gpu_lanes
    slices = max(min(members // (outputs * team), affordable), ceil_div(items, team * _MOST_ITEMS))
    return ceil_div(items, slices * team * _GROUP) * team * _GROUP
