"""A call that no one kernel covers, cut into tiles that each go through several.

The tiles follow from the shape alone, and so does the order in which their sums add up.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import DType, Element, element_of
from fastnn._core.layout import Order, inverse, run_length, stand_in
from fastnn._core.plans import Buffer, Stage, StagedPlan, TileGroup
from fastnn._ops.bias import BiasAddGrad
from fastnn._ops.local import LocalCall, Tile

_SHORTEST_RUN = 256  # adjacent elements
_ELEMENTS_PER_SUM = 256  # so that the tiles' sums are a small part of the input
_FLOAT64 = np.dtype(np.float64)

StagesOf = Callable[[Tile], list[Stage]]  # with plans of any types, and buffers in index order


def chunks_for(shape: Shape, halos: Sequence[int], channels: int, order: Order, room: int) -> list[list[int]]:
    """For each axis, such that a tile with its halos has about `room` elements.

    Axes without a halo are cut first, and that of the channels last. With room for 327,680, AlexNet's 32 x 96 x 55 x 55
    is cut into its images, which fit. An image of 96 x 224 x 224 is cut into 10 bands of rows, which is as thin as
    a halo of 6 allows, and then into 3 groups of channels.
    """
    extents = list(shape)
    per_channel = min(math.prod(shape) // shape[channels], _ELEMENTS_PER_SUM)
    extents[channels] = min(shape[channels], max(room // per_channel - halos[channels], 4 * halos[channels], 1))
    # Long runs and small halos are worth more than the cache, but not more than the bound on scratch.
    for most, shortest_run, halos_long in (room, _SHORTEST_RUN, 4), (2 * room, 1, 1):
        for axis in sorted(order, key=lambda axis: (halos[axis] > 0, axis == channels)):
            read = [min(extent + halo, length) for extent, halo, length in zip(extents, halos, shape, strict=True)]
            if math.prod(read) > most:
                fitting = most * read[axis] // math.prod(read) - halos[axis]
                least = max(math.ceil(shortest_run / run_length(shape, axis, order)), halos_long * halos[axis])
                extents[axis] = min(max(fitting, least), extents[axis])
    counts = [math.ceil(length / extent) for length, extent in zip(shape, extents, strict=True)]
    return [np.diff(np.arange(n + 1) * length // n).tolist() for n, length in zip(counts, shape, strict=True)]


def prepare(backend: Backend, call: LocalCall, order: Order, chunks: list[list[int]], stages_of: StagesOf) -> Kernel:
    """Tiles write their sums for each channel to a table. Those that differ only in their channels share a row."""
    channels, has_sums = call.shape[call.axes[0]], call.second and call.is_gradient
    rows: dict[object, int] = {}
    alike: dict[object, tuple[Tile, list[object]]] = {}
    for in_memory in itertools.product(*(call.segments(axis, chunks[axis]) for axis in order)):
        tile = [in_memory[place] for place in inverse(order)]
        computed = [one.positions if call.is_gradient else one.cells for one in in_memory]
        result = [span[one.kept.start : one.kept.stop] for span, one in zip(computed, in_memory, strict=True)]
        spans = [*itertools.chain(*call.reads(tile, order)), *result]
        if has_sums:
            own_channels = result.pop(order.index(call.axes[0]))
            start = channels * rows.setdefault(tuple(result), len(rows))
            spans.append(range(start + own_channels.start, start + own_channels.stop))
        elif call.second:
            spans += result
        shape = tuple((len(one.positions), one.kept, one.boundaries) for one in tile)
        _, boxes = alike.setdefault(shape, (tile, []))
        boxes.append([(span.start, span.stop) for span in spans])

    sums = _FLOAT64 if len(rows) > 1 else call.dtype
    types = (*call.types[:-1], element_of("the result", sums)) if has_sums else call.types
    groups = []
    for first, boxes in alike.values():
        stages = stages_of(first)
        if has_sums:
            stages += _sums(tuple(len(one.kept) for one in first), call, order, len(types) - 2, sums)
        groups.append(TileGroup([_completed(stage, types, order) for stage in stages], np.array(boxes, np.int64)))
    tiles = backend.prepare(StagedPlan("stages", types, groups))
    if len(rows) <= 1:
        return tiles
    table_shape = len(rows), channels
    add_up = backend.prepare(BiasAddGrad(stand_in(table_shape, sums), 1, call.dtype).plan((0, 1)))

    def run(*arrays: Array) -> None:
        table = backend.empty(table_shape, sums)
        tiles(*arrays[:-1], table.reshape(-1))
        add_up(table, arrays[-1])

    return run


def _sums(shape: Shape, call: LocalCall, order: Order, dx: int, dtype: DType) -> list[Stage]:
    """Of a tile of array `dx`, into the next array. If a sample is tiny, the samples are first added to each other."""
    total = BiasAddGrad(stand_in(shape, call.dtype), call.axes, dtype)
    if total.work_order(order) == order:
        return [Stage(total.plan(order), (dx, dx + 1))]
    inner = order[order.index(call.axes[0]) :]
    sample = Buffer(0, _FLOAT64, tuple(length if axis in inner else 1 for axis, length in enumerate(shape)))
    first = BiasAddGrad(stand_in(shape, call.dtype), inner, _FLOAT64)
    total = BiasAddGrad(stand_in(sample.shape, _FLOAT64), call.axes, dtype)
    return [Stage(first.plan(order), (dx, sample)), Stage(total.plan(order), (sample, dx + 1))]


def _completed(stage: Stage, types: tuple[Element, ...], order: Order) -> Stage:
    """With the types of its arrays in its plan, and its buffers' axes in memory order."""
    arrays, own_types = list(stage.arrays), []
    for number, one in enumerate(arrays):
        own_types.append(element_of("x", one.dtype) if isinstance(one, Buffer) else types[one])
        if isinstance(one, Buffer):
            box = one.box or list(map(range, one.shape))
            arrays[number] = one._replace(shape=tuple(one.shape[i] for i in order), box=[box[i] for i in order])
    return Stage(replace(stage.plan, types=tuple(own_types)), tuple(arrays))
