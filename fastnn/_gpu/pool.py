"""Launching cuda/pool.cu, for the plans that the kernel for small cells does not serve."""

import itertools
import math
from collections.abc import Iterator, Sequence

from fastnn._core.backend import Array, Kernel
from fastnn._core.plans import Operator, PoolPlan
from fastnn._gpu import small_pool
from fastnn._gpu.arguments import Operand, general_storage_of
from fastnn._gpu.driver import Driver, blocks_for, ceil_div, team_for
from fastnn._gpu.reduce import reducer_for
from fastnn._gpu.tables import Tables
from fastnn._gpu.variants import WORK_TYPES, variant
from fastnn._gpu.words import Words, activation_words, divisor, formats, table

ARGMAX_CELLS = 3 << 19  # whose argmax is stored at a time: 12 MiB, which a large GPU's second-level cache holds
_ELEMENTS_PER_LANE = 32  # of a cell, before a team shares it

Box = Sequence[range]


def prepare(driver: Driver, plan: PoolPlan, *operands: Operand) -> Kernel:
    if small_pool.serves(plan):
        return small_pool.prepare(driver, plan, *operands)
    tables, grad_work = Tables(driver, plan), WORK_TYPES[plan.grad_work]

    def bind(name: str, arrays: Sequence[Operand], box: Box, stored: Box, team: int = 1, **macros: str) -> Kernel:
        storage = general_storage_of(*arrays)
        geometry, packs = _geometry(plan, tables, box, stored, storage.pack)
        words = [*formats(arrays[0], arrays[-1]), team, *geometry, *activation_words(plan.activation, operands[-2])]
        build = variant("pool.cu", storage, ACTIVATES=plan.activation is not None, **macros)
        return driver.bind(build, name, blocks_for(packs * team), words)

    if plan.kernel == "avg_pool_grad":
        positions = [range(length) for length, _ in plan.axes]
        launch = bind("average_gradient", operands, positions, positions, GRAD=grad_work)
    elif plan.kernel != "max_pool_grad":
        operator = {"max_pool": Operator.MAX, "avg_pool": Operator.MEAN}[plan.kernel]
        cells = list(map(range, _cell_counts(plan)))
        fold = bind(
            "pool", operands, cells, cells, _team(plan), FOLD=reducer_for(operator, plan.types[0], plan.types[-1]).name
        )
        return lambda *arrays: fold(arrays[0], *arrays[-2:], tables())  # without a bias, x stands for it
    else:
        parts = [
            (
                bind("find_argmax", operands[:1], cells, cells, _team(plan), WORK=WORK_TYPES[plan.work]),
                bind("max_gradient", operands[1:], positions, cells, GRAD=grad_work),
            )
            for cells, positions in _parts(plan)
        ]
        argmax_bytes = 8 * min(operands[1].size, ARGMAX_CELLS)

        def launch(x: Array, grad: Array, out: Array, regions: Array) -> None:
            argmax = driver.scratch(argmax_bytes)
            for find, gather in parts:
                find(x, argmax, regions)
                gather(grad, out, regions, argmax)

    return lambda *arrays: launch(*arrays, tables())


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
        if math.prod(spans) > ARGMAX_CELLS:
            extents[axis] = max(ARGMAX_CELLS * spans[axis] // math.prod(spans) - halos[axis], 1)
    for starts in itertools.product(*map(range, [0] * len(counts), counts, extents)):
        cells, positions = [], []
        for (_, boundaries), start, extent, count, halo in zip(plan.axes, starts, extents, counts, halos, strict=True):
            end = min(start + extent, count)
            cells.append(range(max(start - halo, 0), end))
            positions.append(range(start, end) if boundaries is None else range(boundaries[start], boundaries[end]))
        yield cells, positions


def _strides(extents: Sequence[int]) -> list[int]:
    return [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]


def _geometry(plan: PoolPlan, tables: Tables, box: Box, stored: Box, pack: int) -> tuple[Words, int]:
    """Geometry in pool.cu, and the box's number of packs."""
    lengths = [length for length, _ in plan.axes]
    full, cell, stored_stride = (
        _strides(lengths),
        _strides(_cell_counts(plan)),
        _strides([len(span) for span in stored]),
    )
    lanes = pack if plan.axes[-1][1] is None else 1
    extents = [*(len(span) for span in box[:-1]), ceil_div(len(box[-1]), lanes)]
    missing = 3 - len(plan.index_order)
    slots = {place: missing + slot for slot, place in enumerate(plan.index_order)}
    axes = (
        [box[a].start, *divisor(extents[a]), slots.get(a, -1), full[a], cell[a], stored[a].start, stored_stride[a]]
        for a in reversed(range(len(box)))
    )
    pooled = [[1, 0, 0, 0]] * missing + [[lengths[a], full[a], cell[a], stored_stride[a]] for a in plan.index_order]
    words = [len(box), int(plan.overlapping), math.prod(extents), lanes, len(box[-1]), *table(axes, 7, 9)]
    words += table(([*axis, *starts] for axis, starts in zip(pooled, tables.starts, strict=True)), 3, 6)
    return words, math.prod(extents)
