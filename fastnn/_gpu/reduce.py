"""Launching cuda/reduce.cu."""

import bisect
import itertools
import math
import operator
from typing import NamedTuple

from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import Element, Kind, ordering_type
from fastnn._core.plans import VARIANCES, Operator, ReducePlan
from fastnn._gpu.arguments import Axis, Operand, merged, storage_of
from fastnn._gpu.driver import THREADS, Driver, ceil_div, power_of_two
from fastnn._gpu.variants import WORK_TYPES, variant
from fastnn._gpu.words import axes, divisor, formats, reals

_MOST_AXES, _GROUP = 20, 4  # as in the kernel
_LONGEST_SHORT_ROW = 128
# These decide the order of additions, so none may depend on the GPU.
_ENOUGH_THREADS = 1 << 18  # to fill the largest GPU
_FEWEST_ITEMS, _MOST_ITEMS = 16, 128  # of a member, in a slice; more would add up too much rounding error
_SCRATCH_BYTES = 8 << 20  # for slices that only serve to fill the GPU
_PAIRS = (Operator.MINMAX, *VARIANCES)  # whose builds have room for two results
_COUNTED = (Operator.MEAN, Operator.MIN, Operator.MAX, *_PAIRS)  # if values are left out


class Reducer(NamedTuple):
    name: str  # in reducers.cuh or statistics.cuh
    state_bytes: int  # at most
    lanes: int = 4  # for which a thread has the registers


def reducer_for(operator: Operator, source: Element, result: Element) -> Reducer:
    ordered, is_float64 = WORK_TYPES[ordering_type(source)], source == Element.FLOAT64
    product = Reducer("Float64Product" if is_float64 else "RealProduct", 16)
    reducers = {
        Operator.SUM: Reducer("WrappingSum", 8) if result.kind == Kind.INTEGER else Reducer("Sum", 16),
        Operator.MEAN: Reducer("Float64Mean", 32) if is_float64 else Reducer("Sum", 16),
        Operator.PROD: Reducer("WrappingProduct", 8) if result.kind == Kind.INTEGER else product,
        Operator.NORM: Reducer("Float64Norm", 48) if is_float64 else Reducer("Norm", 16),
        Operator.MIN: Reducer(f"Minimum<{ordered}>", 8),
        Operator.MAX: Reducer(f"Maximum<{ordered}>", 8),
        Operator.MINMAX: Reducer(f"MinMax<{ordered}>", 16),
        Operator.ARGMIN: Reducer(f"ArgMin<{ordered}>", 16, 2),
        Operator.ARGMAX: Reducer(f"ArgMax<{ordered}>", 16, 2),
        Operator.ALL: Reducer("SearchAll", 4),
        Operator.ANY: Reducer("SearchAny", 4),
    }
    spread = Reducer("Spread<Powers>", 32, 1) if source.fits_float32 else Reducer("Spread<Deviations>", 80, 1)
    if source.kind == Kind.COMPLEX:
        reducers |= dict.fromkeys([Operator.SUM, Operator.MEAN], Reducer("ComplexSum", 64))
        reducers |= {Operator.PROD: Reducer("ComplexProduct", 32), Operator.NORM: Reducer("ComplexNorm", 96)}
        spread = Reducer("Spread<ComplexDeviations>", 160)
    return (reducers | dict.fromkeys(VARIANCES, spread))[operator]


def in_parts(plan: ReducePlan) -> ReducePlan:
    """The parts of complex numbers go their own ways, unless they are left out or give a variance together."""
    return plan if plan.skipna or plan.has_mask or plan.operator in VARIANCES else plan.in_parts()


def reduce(driver: Driver, plan: ReducePlan, *operands: Operand) -> Kernel:
    x, mask, outs = operands[0], operands[plan.has_mask], operands[-plan.results :]
    has_gaps, reducer = plan.skipna or plan.has_mask, reducer_for(plan.operator, x.type, outs[0].type)
    if has_gaps and plan.operator in _COUNTED:
        reducer = Reducer(f"Counted<{reducer.name}>", reducer.state_bytes + 8, reducer.lanes)
    storage = storage_of(x)._replace(is_strided=True, is_narrow=all(operand.is_narrow for operand in operands))
    wide = 1 if storage.element is None else min(storage.pack, reducer.lanes)
    build = variant("reduce.cu", storage, REDUCER=reducer.name, WIDE=wide, GAPS=has_gaps)

    kept, reduced = _kept_and_reduced(plan, x)
    places = merged((length, step) for length, step in zip(plan.lengths, plan.places, strict=False) if step)
    outputs, items = outs[0].size, x.size // outs[0].size
    is_short = plan.ends_reduced and len(plan.lengths) <= 2 and items <= _LONGEST_SHORT_ROW and not plan.has_mask
    if is_short:
        kept, reduced = merged([]), merged(x.axes)

    along, across = (reduced, kept) if plan.ends_reduced else (kept, reduced)
    multiples = [along[0][0], x.misalignment // x.type.size, *(step for n, step in along[1:] + across if n > 1)]
    multiples += [places[0][0]] * (plan.ends_reduced and len(places) > 1)
    lanes = wide if along[0][1] == 1 and math.gcd(*multiples) % wide == 0 and not plan.has_mask else 1

    form = VARIANCES.index(plan.operator) if plan.operator in VARIANCES else 0
    head = [int(x.type), plan.results, plan.skipna, plan.has_mask, *formats(outs[0])]
    head += [
        *formats(outs[-1]) * (plan.operator in _PAIRS),
        *reals([plan.divisor, plan.ddof, *plan.of_nothing]),
        form,
        0,
    ]
    tail = axes(kept, _MOST_AXES) + axes(reduced, _MOST_AXES)
    for group in _kept_and_reduced(plan, mask):
        tail += axes(group, _MOST_AXES) if has_gaps else axes([], 1)
    tail += axes(places, _MOST_AXES if plan.operator in (Operator.ARGMIN, Operator.ARGMAX) else 1)

    def bind(name: str, blocks: int, team: int, seats: int, shared_bytes: int) -> Kernel:
        words = [*head, outputs * slices, items, slice_items, slices]
        words += divisor(outputs) + divisor(team) + divisor(seats) + tail
        return driver.bind(build, "wide_" * (lanes > 1 and name != "merge_slices") + name, blocks, words, shared_bytes)

    # The kernels take x, the mask, two results and the partial states.
    spread_out = operator.itemgetter(0, plan.has_mask, -plan.results, -1)
    if is_short:
        slice_items, slices = items, 1
        tile = THREADS * _GROUP * max(lanes, 2)
        seats, held_bytes = (
            tile // items // 4 * 4,
            x.type.size if storage.element else 16 if x.type.kind == Kind.COMPLEX else 8,
        )
        team = power_of_two(ceil_div(items, 2 * _FEWEST_ITEMS))
        launch = bind("short_rows", ceil_div(outputs, seats), team, seats, tile * 33 // 32 * held_bytes)
        return lambda *arrays: launch(*spread_out(arrays), arrays[-1])

    team = _team(plan, items)
    slice_items = _slice_items(outputs, items, team, reducer)
    slices, seats = ceil_div(items, slice_items), THREADS // team * lanes
    name, join_bytes = "rows" if plan.ends_reduced else "columns", THREADS * reducer.state_bytes
    fold = bind(name, ceil_div(outputs * slices, seats), team, seats, join_bytes)
    if slices == 1:
        return lambda *arrays: fold(*spread_out(arrays), arrays[-1])

    team = min(THREADS // min(outputs, 8), ceil_div(slices, _GROUP))
    merge = bind("merge_slices", ceil_div(outputs, THREADS // team), team, THREADS // team, join_bytes)

    def run(*arrays: Array) -> None:
        partials = driver.scratch(outputs * slices * reducer.state_bytes)
        fold(*(four := spread_out(arrays)), partials)
        merge(partials, *four[2:])

    return run


def _kept_and_reduced(plan: ReducePlan, x: Operand) -> tuple[list[Axis], list[Axis]]:
    """The array's own axes, some of which the plan has merged whatever their strides."""
    ends = list(itertools.accumulate(plan.lengths, operator.mul))
    groups: tuple[list[Axis], list[Axis]] = ([], [])
    size = 1
    for length, stride in x.axes:
        size *= length
        from_last = len(ends) - 1 - bisect.bisect_left(ends, size)
        groups[plan.ends_reduced ^ from_last % 2].append((length, stride))
    return merged(groups[0]), merged(groups[1])


def _team(plan: ReducePlan, items: int) -> int:
    """A warp reads adjacent elements, and the rest of the block shares their jobs if there are enough items."""
    if plan.ends_reduced:
        return min(max(power_of_two(ceil_div(items, _MOST_ITEMS // 2)), min(power_of_two(items), 32)), THREADS)
    return min(THREADS // min(plan.lengths[-1], 32), ceil_div(items, _FEWEST_ITEMS))


def _slice_items(outputs: int, items: int, team: int, reducer: Reducer) -> int:
    affordable = min(items // (team * _FEWEST_ITEMS), _SCRATCH_BYTES // (outputs * reducer.state_bytes))
    members = _ENOUGH_THREADS * reducer.lanes
    slices = max(min(members // (outputs * team), affordable), ceil_div(items, team * _MOST_ITEMS))
    return ceil_div(items, slices * team * _GROUP) * team * _GROUP
