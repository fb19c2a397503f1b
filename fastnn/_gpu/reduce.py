"""Launching cuda/reduce.cu."""

import itertools
import math
import operator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastnn._dtypes import Element, Kind, ordering_type
from fastnn._gpu.arguments import Operand, Struct, axes, common_element, divisor, struct
from fastnn._gpu.driver import THREADS, Driver, blocks_for, ceil_div, team_for
from fastnn._gpu.tuning import Tuner
from fastnn._gpu.variants import WORK_TYPES, pack_of, variant
from fastnn._plans import Operator, ReducePlan

_MOST_AXES = 20  # as in the kernel
_ENOUGH_WARPS = 16384  # for the largest GPU; a constant, because it decides the order of additions
_ITEMS_PER_LANE = 16  # at least, in a slice
_SCRATCH_BYTES = 8 << 20

# Threads in a block, and warps' worth of work that each warp takes in turn. The first is the default.
LAUNCH_PLANS = [(THREADS, 1), (128, 1), (64, 1), (THREADS, 2), (128, 4)]
TUNER = Tuner()


class Reducer(NamedTuple):
    name: str  # in reducers.cuh
    state_bytes: int


class Split(NamedTuple):
    geometry: Struct
    warps: int
    outputs: int
    slices: int


def reducer_for(operator: Operator, source: Element, result: Element) -> Reducer:
    if operator in (Operator.ALL, Operator.ANY):
        return Reducer("SearchAll" if operator == Operator.ALL else "SearchAny", 4)
    if operator in (Operator.MIN, Operator.MAX):
        return Reducer(
            f"{'Minimum' if operator == Operator.MIN else 'Maximum'}<{WORK_TYPES[ordering_type(source)]}>", 8
        )
    if result.kind == Kind.INTEGER:
        return Reducer("WrappingSum" if operator == Operator.SUM else "WrappingProduct", 8)
    if operator == Operator.PROD:
        return Reducer("ComplexProduct", 32) if source.kind == Kind.COMPLEX else Reducer("RealProduct", 16)
    if source == Element.FLOAT64 and operator != Operator.SUM:
        return Reducer("Float64Norm", 48) if operator == Operator.NORM else Reducer("Float64Mean", 32)
    return Reducer("Norm" if operator == Operator.NORM else "Sum", 16)


def reduce(driver: Driver, plan: ReducePlan, x: Operand, out: Operand) -> None:
    element, reducer = common_element(x), reducer_for(plan.operator, x.type, out.type)
    build = variant("reduce.cu", element, REDUCER=reducer.name)
    geometry, warps, outputs, slices = _split(plan, pack_of(element), reducer.state_bytes)
    partials, count = driver.scratch(outputs * slices * reducer.state_bytes * (slices > 1)), np.float64(plan.divisor)

    def fold(launch_plan: tuple[int, int]) -> None:
        threads, turns = launch_plan
        name = "reduce_runs" if plan.ends_reduced else "reduce_columns"
        arguments = (*x.arguments, *out.arguments, geometry, count, partials)
        driver.launch(build, name, blocks_for(32 * ceil_div(warps, turns), threads), threads, arguments)

    key = (plan.lengths, plan.ends_reduced, plan.types, driver.device_of(x.array))
    fold(TUNER.best(driver, key, LAUNCH_PLANS, fold) if plan.tuned else LAUNCH_PLANS[0])
    if slices > 1:
        team = team_for(slices)
        arguments = (partials, *out.arguments, np.int64(outputs), np.int64(slices), np.int64(team), count)
        driver.launch(build, "merge_slices", blocks_for(outputs * team), THREADS, arguments)


@lru_cache(maxsize=256)
def _split(plan: ReducePlan, pack: int, state_bytes: int) -> Split:
    """Teams and slices, such that there are enough warps whether the outputs or their terms are few."""
    width, *outer = reversed(plan.lengths)
    strided = list(zip(outer, itertools.accumulate([width, *outer], operator.mul), strict=False))
    kept, reduced = (strided[::2], strided[1::2]) if plan.ends_reduced else (strided[1::2], strided[::2])
    units, items = (math.prod(length for length, _ in group) for group in (kept, reduced))
    row_packs = ceil_div(width, pack)
    if plan.ends_reduced:
        outputs, items = units, items * row_packs
        team = team_for(items)
    else:
        outputs, units = units * width, units * row_packs
        team = min(32 // team_for(row_packs), team_for(items))

    unit_warps = ceil_div(units * team, 32)
    most = min(
        _ENOUGH_WARPS // unit_warps, items // (team * _ITEMS_PER_LANE), _SCRATCH_BYTES // (outputs * state_bytes)
    )
    stint = ceil_div(items, max(most, 1) * team) * team
    slices = ceil_div(items, stint)
    counts = [unit_warps * slices, team, units, outputs, slices, width, items, stint]
    words = [*counts, *divisor(row_packs), *divisor(unit_warps), *axes(kept, _MOST_AXES), *axes(reduced, _MOST_AXES)]
    return Split(struct(words), unit_warps * slices, outputs, slices)
