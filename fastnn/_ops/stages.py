"""An epilogue that no one kernel covers: how it is cut into tiles, and the kernels that each goes through.

The tiles follow from the shape alone, and so does the order in which their sums add up to the bias's gradient.
"""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import DType, element_of, working_float
from fastnn._core.layout import Order, inverse, stand_in
from fastnn._core.plans import Activation, Buffer, Operator, Plan, Stage, StagedPlan
from fastnn._ops.cuts import Cut, cells_within
from fastnn._ops.reduce import Reduce

if TYPE_CHECKING:
    from fastnn._ops.epilogue import Epilogue

_SHORTEST_RUN = 256  # adjacent elements
_ELEMENTS_PER_SUM = 256  # so that the tiles' sums are a small part of the input
_FLOAT64 = np.dtype(np.float64)

Form = tuple[int, int, range, bytes | None]  # of a Cut: all that kernels depend on


def prepare(backend: Backend, call: "Epilogue", order: Order) -> Kernel:
    chunks = _chunks(call, order, backend.tile_bytes // call.work.itemsize)
    cuts, channel = [call.cut(axis, chunks[axis]) for axis in order], order.index(call.axis)
    table_shape = tuple(
        call.full_shape[axis] if axis == call.axis else len(own) for axis, own in zip(order, cuts, strict=True)
    )
    has_table = call.is_gradient and math.prod(table_shape) > table_shape[channel]
    tiles = backend.prepare(_plan(call, order, cuts, _FLOAT64 if has_table else call.dtype))
    spread = tuple(slice(None) if place == channel else None for place in range(len(order)))
    others = tuple(place for place in range(len(order)) if place != channel)
    total = Reduce(stand_in(table_shape, _FLOAT64), Operator.SUM, others, False, call.dtype)
    add_up = backend.prepare(total.plan(tuple(range(len(order))))) if has_table else None

    def run(*arrays: Array) -> None:
        arrays = tuple([array if array.ndim > 1 else array[spread] for array in arrays])
        if add_up is None:
            return tiles(*arrays)
        tiles(*arrays[:-1], table := backend.empty(table_shape, _FLOAT64))
        return add_up(table, arrays[-1])

    return run


def _chunks(call: "Epilogue", order: Order, room: int) -> dict[int, list[int]]:
    """For each axis. Those that need no halo are cut first, and the one with LRN's last."""
    shape, overlap = call.full_shape, call.overlapping
    halos = dict.fromkeys(order, 0) | {call.axis: 2 * call.halo}
    halos |= {axis: int(np.diff(one).max()) * (1 + overlap) for axis, one in call.boundaries.items()}
    extents = dict(enumerate(shape))
    per_channel = min(math.prod(shape) // shape[call.axis], _ELEMENTS_PER_SUM)
    extents[call.axis] = min(shape[call.axis], max(room // per_channel - halos[call.axis], 4 * halos[call.axis], 1))
    # Long runs and small halos are worth more than the cache, but not more than the bound on scratch.
    for most, shortest_run, halos_long in (room, _SHORTEST_RUN, 4), (2 * room, 1, 1):
        for axis in sorted(order, key=lambda axis: (halos[axis] > 0, axis == call.axis)):
            others = math.prod(min(extents[one] + halos[one], shape[one]) for one in order if one != axis)
            inner = math.prod(shape[one] for one in order[order.index(axis) + 1 :])
            if others * min(extents[axis] + halos[axis], shape[axis]) > most:
                least = max(-(-shortest_run // inner), halos_long * halos[axis])
                extents[axis] = min(max(most // others - halos[axis], least), extents[axis])
    counts = {axis: -(-shape[axis] // extent) for axis, extent in extents.items()}
    return {axis: np.diff(np.arange(n + 1) * shape[axis] // n).tolist() for axis, n in counts.items()}


def _plan(call: "Epilogue", order: Order, cuts: list[list[Cut]], sums: DType) -> StagedPlan:
    names = [*call.names, "out", *["sums"] * call.is_gradient]
    spans = np.zeros((len(names), len(order), max(map(len, cuts)), 2), np.int64)
    numbers, forms, stride = np.zeros(spans.shape[1:3], np.int64), [], 1
    for place, own_cuts in enumerate(cuts):
        known: dict[Form, int] = {}
        for part, (positions, cells, kept, boundaries) in enumerate(own_cuts):
            own = (positions if call.is_gradient else cells)[kept.start : kept.stop]
            bias, row = (positions, own) if order[place] == call.axis else (range(1), range(part, part + 1))
            by_name = {"x": positions, "grad": cells, "bias": bias, "out": own, "sums": row}
            spans[:, place, part] = [(by_name[name].start, by_name[name].stop) for name in names]
            numbers[place, part] = stride * known.setdefault((len(positions), len(cells), kept, boundaries), len(known))
        forms.append(list(known))
        stride *= len(known)
    capacity = math.prod(max(form[0] for form in known) for known in forms)
    stages = lru_cache(64)(partial(_stages, call, order, forms, sums))
    # The first tile has every buffer, since it is cropped if any is.
    buffers = 1 + max(
        (one.number for stage in stages(0) for one in stage.arrays if isinstance(one, Buffer)), default=-1
    )
    buffer_bytes = capacity * call.work.itemsize // -64 * -64
    return StagedPlan("stages", (), tuple(map(len, cuts)), spans, numbers, stages, buffers, buffer_bytes)


def _stages(call: "Epilogue", order: Order, forms: list[list[Form]], sums: DType, number: int) -> list[Stage]:
    chosen = []
    for known in forms:
        number, own = divmod(number, len(known))
        chosen.append(known[own])
    full, pooled, kept, boundaries = zip(*(chosen[place] for place in inverse(order)), strict=True)
    shapes = {"grad": pooled, "bias": (full[call.axis],)}
    others = [stand_in(shapes[name], one.dtype) for name, one in call.others.items()]
    cells = cells_within(boundaries, call.overlapping)
    tile = type(call)(stand_in(full, call.dtype), *others, call.axis, call.slope, call.lrn_options, cells)
    kept = tuple(kept[axis] for axis in order)
    return _backward(tile, order, kept, sums) if call.is_gradient else _forward(tile, order, kept)


def _buffer(number: int, dtype: DType, shape: Shape, order: Order) -> Buffer:
    shape = tuple(shape[axis] for axis in order)
    return Buffer(number, dtype, shape, tuple(map(range, shape)))


def _conversion(source: DType, result: DType) -> Plan:
    types = element_of("x", source), element_of("the result", result)
    return Plan("activate", types, activation=Activation(working_float(*types), 1, False, types[1], 1, 1, 1))


def _forward(tile: "Epilogue", order: Order, kept: tuple[range, ...]) -> list[Stage]:
    assert tile.pool
    out, normalised, pool = len(tile.names), _buffer(0, tile.work, tile.full_shape, order), tile.pool.plan(order)
    stages = [Stage(tile.plan(order, tile.work), (*range(out), normalised))]
    pooled = _buffer(1, tile.work, tile.pooled_shape, order)
    if pooled.kept == kept:
        return [*stages, Stage(replace(pool, types=(pool.types[0], tile.source)), (normalised, out))]
    crop = Stage(_conversion(tile.work, tile.dtype), (pooled._replace(kept=kept), out))
    return [*stages, Stage(pool, (normalised, pooled)), crop]


def _backward(tile: "Epilogue", order: Order, kept: tuple[range, ...], sums: DType) -> list[Stage]:
    """It computes the forward steps again, and then goes back through them."""
    activated, spare, other_spare = (_buffer(number, tile.work, tile.full_shape, order) for number in range(3))
    activation, dx, stages = tile.activation(order), len(tile.names), []
    x: int | Buffer = 0
    grad: int | Buffer = 1
    biases = [2] * len(tile.biases)

    def add(plan: Plan, kernel: str, *arrays: int | Buffer) -> None:
        given = [tile.source, tile.source, *tile.biases, tile.source]
        types = (element_of("x", one.dtype) if isinstance(one, Buffer) else given[one] for one in arrays)
        stages.append(Stage(replace(plan, kernel=kernel, types=tuple(types)), arrays))

    if element_of("grad", tile.others["grad"].dtype) != tile.source:
        converted = _buffer(3, tile.dtype, tile.pooled_shape, order)
        stages.append(Stage(_conversion(tile.others["grad"].dtype, tile.dtype), (grad, grad := converted)))
    if tile.lrn or tile.pool:
        add(Plan("", (), activation=activation), "activate", x, *biases, activated)
        x, biases = activated._replace(kept=kept), []  # which has kept the signs of the sums
    if tile.lrn and tile.pool:
        add(tile.lrn.plan(order), "lrn", activated, spare)
        add(tile.pool.plan(order), "max_pool_grad", spare, grad, grad := other_spare)
    elif tile.pool:
        add(tile.pool.plan(order), "max_pool_grad", activated, grad, grad := spare)
    if tile.lrn:
        add(tile.lrn.plan(order), "lrn_grad", activated, grad, grad := spare)
    grad = grad._replace(kept=kept) if isinstance(grad, Buffer) else grad
    add(Plan("", (), activation=activation._replace(has_bias=bool(biases))), "activate_grad", x, grad, *biases, dx)
    own = stand_in(tuple(len(kept[place]) for place in inverse(order)), tile.dtype)
    total = Reduce(own, Operator.SUM, tuple(set(order) - {tile.axis}), False, sums)
    return [*stages, Stage(total.plan(order), (dx, dx + 1))]
