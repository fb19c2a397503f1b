"""The pool engine: an accumulator over cells, and the gather back. Here are the launches of cuda/pool.cu."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import Element
from fastnn._core.plans import PoolPlan
from fastnn._gpu import small_pool
from fastnn._gpu.arguments import Operand, activation_fields, general_storage_of, strides_of
from fastnn._gpu.driver import Driver, blocks_for, ceil_div, power_of_two
from fastnn._gpu.tables import Tables
from fastnn._gpu.variants import WORK_TYPES, variant

MOST_WINNERS = 3 << 19  # that are stored at a time: 12 MiB, which a large GPU's second-level cache holds
_ELEMENTS_PER_MEMBER = 32  # of a cell, before a team shares it

Box = Sequence[range]


def prepare(driver: Driver, plan: PoolPlan, *operands: Operand) -> Kernel:
    tables = Tables(driver, plan)
    if small_pool.serves(plan):
        return small_pool.prepare(driver, plan, tables, *operands)
    lengths = [length for length, _ in plan.axes]
    counts = [length if boundaries is None else len(boundaries) - 1 for length, boundaries in plan.axes]
    team = min(power_of_two(ceil_div(math.prod(lengths) // math.prod(counts), _ELEMENTS_PER_MEMBER)), 32)
    inputs, out = operands[: -plan.results], operands[-plan.results]
    given = None if plan.winners is None else operands[plan.winners]
    winners = given or Operand(Element.INT64, [], 0)  # in scratch
    winners_type = "i64" if not given else "u8" if given.type == Element.UINT8 and given.is_packed else "Any"

    def bind(name: str, source: Operand, out: Operand, box: Box, cells: Box, **macros: str | int) -> Kernel:
        biases = inputs[1:] if plan.activation else ()
        storage, members = general_storage_of(source, *biases, out), team if name == "pool" else 1
        fields = _geometry(plan, counts, box, cells, storage.pack)
        fields |= {"source": source.format, "out": out.format, "team": members, "pooled": tables.axes}
        fields |= {"winners": winners.format, "activation": activation_fields(plan.activation, inputs[-1])}
        build = variant("pool.cu", storage, ACTIVATES=plan.activation is not None, WINNERS=winners_type, **macros)
        return driver.bind(build, name, blocks_for(fields["packs"] * members), fields)

    def search(cells: Box) -> Kernel:
        return bind("pool", source, source, cells, cells, ACCUMULATOR=f"FirstLargest<{work}>")

    def gather(cells: Box, positions: Box) -> Kernel:
        return bind("pool_gradient", inputs[-1], out, positions, cells, WORK=grad_work, AVERAGE=len(inputs) == 1)

    source, work, grad_work = inputs[0], WORK_TYPES[plan.work], WORK_TYPES[plan.grad_work]
    cells, positions = list(map(range, counts)), list(map(range, lengths))
    if plan.kernel == "max_pool_grad":
        launches = [(search(cells), gather(cells, positions)) for cells, positions in _parts(plan, counts)]

        def search_and_gather(x: Array, grad: Array, dx: Array) -> None:
            winners, regions = driver.scratch(8 * min(inputs[1].size, MOST_WINNERS)), tables()
            for find, route in launches:
                find(x, x, winners, regions)
                route(grad, winners, dx, regions)

        return search_and_gather

    if plan.kernel.endswith("grad"):
        launch = gather(cells, positions)
        return lambda *arrays: launch(arrays[-2], arrays[0], arrays[-1], tables())  # a single input stands for both

    total = "WideSum<Exact>" if source.type == Element.FLOAT64 else "Exact"
    accumulator = total if plan.kernel == "avg_pool" else f"Largest<{work}>"
    for_each_result = [bind("pool", source, out, cells, cells, ACCUMULATOR=accumulator)]
    if given:
        for_each_result.append(search(cells))

    def run(*arrays: Array) -> None:
        for launch, result in zip(for_each_result, arrays[len(inputs) :], strict=True):
            launch(arrays[0], arrays[len(inputs) - 1], result, tables())

    return run


def _parts(plan: PoolPlan, counts: list[int]) -> Iterator[tuple[Box, Box]]:
    """Boxes of positions that cover the array, each with the box of the cells that hold them."""
    extents, halos = counts.copy(), [int(plan.overlapping and boundaries is not None) for _, boundaries in plan.axes]
    # Axes that need no halo are cut first, but the contiguous one last.
    for axis in sorted(range(len(counts)), key=lambda axis: (axis == len(counts) - 1, halos[axis])):
        spans = [min(extent + halo, count) for extent, halo, count in zip(extents, halos, counts, strict=True)]
        if math.prod(spans) > MOST_WINNERS:
            extents[axis] = max(MOST_WINNERS * spans[axis] // math.prod(spans) - halos[axis], 1)
    for starts in itertools.product(*map(range, [0] * len(counts), counts, extents)):
        cells, positions = [], []
        for (_, boundaries), start, extent, count, halo in zip(plan.axes, starts, extents, counts, halos, strict=True):
            end = min(start + extent, count)
            cells.append(range(max(start - halo, 0), end))
            positions.append(range(start, end) if boundaries is None else range(boundaries[start], boundaries[end]))
        yield cells, positions


def _geometry(plan: PoolPlan, counts: list[int], box: Box, winners: Box, pack: int) -> dict[str, Any]:
    lanes, missing = pack if plan.axes[-1][1] is None else 1, 3 - len(plan.index_order)
    extents = [*map(len, box[:-1]), ceil_div(len(box[-1]), lanes)]
    shapes = [length for length, _ in plan.axes], counts, list(map(len, winners))
    strides = [{"position": a, "cell": b, "winner": c} for a, b, c in zip(*map(strides_of, shapes), strict=True)]
    pooled = {axis: missing + place for place, axis in enumerate(plan.index_order)}
    first_winner = sum(span.start * one["winner"] for span, one in zip(winners, strides, strict=True))
    return {
        "packs": math.prod(extents),
        "row": len(box[-1]),
        "rank": len(box),
        "lanes": lanes,
        "box": [
            {"start": box[a].start, "extent": extents[a], "pooled": pooled.get(a, -1), "strides": strides[a]}
            for a in reversed(range(len(box)))
        ],
        "origin": {"position": 0, "cell": 0, "winner": -first_winner},
        "pooled_strides": [None] * missing + [strides[axis] for axis in plan.index_order],
    }
