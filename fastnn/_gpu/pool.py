"""Launching cuda/pool.cu."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._backend import Array
from fastnn._dtypes import Element
from fastnn._gpu.arguments import Operand, Struct, common_element, divisor, struct, table
from fastnn._gpu.driver import THREADS, Driver, blocks_for, ceil_div, team_for
from fastnn._gpu.reduce import reducer_for
from fastnn._gpu.variants import WORK_TYPES, pack_of, variant
from fastnn._plans import Operator, PoolPlan

NOTED_CELLS = 3 << 19  # whose maxima are noted at a time: 12 MiB, which a large GPU's second-level cache holds
_ELEMENTS_PER_LANE = 32  # of a cell, before a team shares it
_UNIT_AXIS = [0, 1, 0]  # the tables of an axis of length 1

Box = Sequence[range]


class Tables(NamedTuple):
    """For each pooled axis, its boundaries and the last cell that holds each position."""

    array: Array
    starts: list[tuple[int, int]]  # of those two, in index order


def pool(driver: Driver, plan: PoolPlan, x: Operand, out: Operand) -> None:
    element, tables, team = common_element(x, out), _tables(driver, plan, x), _team(plan)
    fold = reducer_for(Operator.MAX if plan.kernel == "max_pool" else Operator.MEAN, x.type, out.type)
    cells = list(map(range, _cell_counts(plan)))
    geometry, packs = _geometry(plan, tables, cells, cells, element)
    arguments = (*x.arguments, *out.arguments, geometry, tables.array, np.int64(team))
    driver.launch(variant("pool.cu", element, FOLD=fold.name), "pool", blocks_for(packs * team), THREADS, arguments)


def avg_pool_grad(driver: Driver, plan: PoolPlan, grad: Operand, out: Operand) -> None:
    positions = [range(length) for length, _ in plan.axes]
    _gather(driver, plan, "spread_shares", grad, out, positions, positions)


def max_pool_grad(driver: Driver, plan: PoolPlan, x: Operand, grad: Operand, out: Operand) -> None:
    element, tables, team = common_element(x), _tables(driver, plan, x), _team(plan)
    build = variant("pool.cu", element, WORK=WORK_TYPES[plan.work])
    notes = driver.scratch(8 * min(grad.size, NOTED_CELLS))
    for cells, positions in _parts(plan):
        geometry, packs = _geometry(plan, tables, cells, cells, element)
        arguments = (*x.arguments, notes, geometry, tables.array, np.int64(team))
        driver.launch(build, "note_maxima", blocks_for(packs * team), THREADS, arguments)
        _gather(driver, plan, "route_shares", grad, out, positions, cells, notes)


def _gather(
    driver: Driver, plan: PoolPlan, name: str, grad: Operand, out: Operand, positions: Box, noted: Box, *notes: Array
) -> None:
    element, tables = common_element(grad, out), _tables(driver, plan, grad)
    geometry, packs = _geometry(plan, tables, positions, noted, element)
    build = variant("pool.cu", element, SHARE=WORK_TYPES[plan.share_work])
    arguments = (*grad.arguments, *out.arguments, geometry, tables.array, *notes)
    driver.launch(build, name, blocks_for(packs), THREADS, arguments)


def _cell_counts(plan: PoolPlan) -> list[int]:
    return [length if boundaries is None else len(boundaries) - 1 for length, boundaries in plan.axes]


def _team(plan: PoolPlan) -> int:
    cell = math.prod(length for length, _ in plan.axes) // math.prod(_cell_counts(plan))
    return team_for(ceil_div(cell, _ELEMENTS_PER_LANE))


def _parts(plan: PoolPlan) -> Iterator[tuple[Box, Box]]:
    """Boxes of positions that cover the array, each with the box of the cells that hold them."""
    counts = _cell_counts(plan)
    extents, halos = counts.copy(), [plan.overlapping and boundaries is not None for _, boundaries in plan.axes]
    # Carried axes are cut first, since that needs no halo; but the contiguous one last.
    for axis in sorted(range(len(counts)), key=lambda axis: (axis == len(counts) - 1, halos[axis])):
        spans = [min(extent + halo, count) for extent, halo, count in zip(extents, halos, counts, strict=True)]
        if math.prod(spans) > NOTED_CELLS:
            extents[axis] = max(NOTED_CELLS * spans[axis] // math.prod(spans) - halos[axis], 1)
    for starts in itertools.product(*map(range, [0] * len(counts), counts, extents)):
        cells, positions = [], []
        for (_, boundaries), start, extent, count, halo in zip(plan.axes, starts, extents, counts, halos, strict=True):
            end = min(start + extent, count)
            cells.append(range(max(start - halo, 0), end))
            positions.append(range(start, end) if boundaries is None else range(boundaries[start], boundaries[end]))
        yield cells, positions


def _tables(driver: Driver, plan: PoolPlan, resident: Operand) -> Tables:
    """Uploaded once for each device, and kept with the regions."""
    pooled = [boundaries for place in plan.index_order if (boundaries := plan.axes[place][1]) is not None]
    # Mixed negative and positive axes can change places with the rank, so the key says which is which.
    key = (driver, driver.device_of(resident.array), *(id(boundaries.base) for boundaries in pooled))
    starts, end = [(0, 2)] * (3 - len(pooled)), len(_UNIT_AXIS)
    for boundaries in pooled:
        starts.append((end, end + len(boundaries)))
        end += len(boundaries) + int(boundaries[-1])
    if key not in plan.uploads:
        parts: list[NDArray[np.int32]] = [np.array(_UNIT_AXIS, np.int32)]
        for boundaries in pooled:
            cells = np.arange(len(boundaries) - 1, dtype=np.int32)
            parts += [boundaries.astype(np.int32), cells.repeat(np.diff(boundaries))]
        plan.uploads[key] = driver.share(driver.upload(np.concatenate(parts)))
    return Tables(plan.uploads[key](), starts)


def _strides(extents: Sequence[int]) -> list[int]:
    return [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]


def _geometry(plan: PoolPlan, tables: Tables, box: Box, noted: Box, element: Element | None) -> tuple[Struct, int]:
    """Geometry in pool.cu, and the box's number of packs."""
    lengths = [length for length, _ in plan.axes]
    full, cell, note = _strides(lengths), _strides(_cell_counts(plan)), _strides([len(span) for span in noted])
    lanes = pack_of(element) if plan.axes[-1][1] is None else 1
    extents = [*(len(span) for span in box[:-1]), ceil_div(len(box[-1]), lanes)]
    missing = 3 - len(plan.index_order)
    slots = {place: missing + slot for slot, place in enumerate(plan.index_order)}
    axes = (
        [box[a].start, *divisor(extents[a]), slots.get(a, -1), full[a], cell[a], noted[a].start, note[a]]
        for a in reversed(range(len(box)))
    )
    pooled = [[1, 0, 0, 0]] * missing + [[lengths[a], full[a], cell[a], note[a]] for a in plan.index_order]
    words = [len(box), int(plan.overlapping), math.prod(extents), lanes, len(box[-1]), *table(axes, 7, 9)]
    words += table(([*axis, *starts] for axis, starts in zip(pooled, tables.starts, strict=True)), 3, 6)
    return struct(words), math.prod(extents)
