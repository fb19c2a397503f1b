"""Launching cuda/small_pool.cu, and the plans that it serves."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element
from fastnn._core.plans import PoolPlan
from fastnn._gpu.arguments import Operand, activation_fields, divisor, storage_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import SHARED_BYTES, THREADS, Driver, ceil_div
from fastnn._gpu.tables import Tables
from fastnn._gpu.variants import NARROW_FLOATS, own_build, variant

_MOST_TAPS, _LANES = 4, constant("small_pool.cu", "LANES")
_SLOT_BYTES, _WINNERS_BYTES = 4 * _LANES, 2 * _LANES  # of a float and of a 16-bit winner in each lane
_RUN_BYTES = 64  # adjacent ones that a tile reads at least
_DEEPEST = 16  # slots, which leaves room for the cells


class Split(NamedTuple):
    """An axis in tiles. The last three are the largest extents of any."""

    tile_cells: int
    tiles: int
    box: int
    cells: int
    owned: int


def serves(plan: PoolPlan) -> bool:
    """By the plan alone, since the general kernels round an average otherwise."""
    first, *others = plan.index_order
    types = list(plan.types)
    if plan.winners is not None and types.pop(plan.winners) != Element.UINT8:
        return False
    return others in ([], [first + 1]) and own_build(*types) in NARROW_FLOATS and _widest(plan) <= _MOST_TAPS


def prepare(driver: Driver, plan: PoolPlan, tables: Tables, *operands: Operand) -> Kernel:
    is_gradient, is_average = plan.kernel.endswith("grad"), plan.kernel.startswith("avg")
    has_winners, out = plan.winners is not None, len(operands) - plan.results
    winners = plan.winners or 0  # any array stands for one that a kernel does not have
    element = plan.types[out]
    lengths, (down, across) = [length for length, _ in plan.axes], tables.boundaries[1:]
    planes, inner = math.prod(lengths[: plan.index_order[0]]), math.prod(lengths[plan.index_order[-1] + 1 :])
    is_adjacent = inner % _LANES == 0
    all_sheets, full_depth = (planes, inner // _LANES) if is_adjacent else (ceil_div(planes, _LANES), inner)
    run = _RUN_BYTES // element.size // (_LANES if is_adjacent else 1)  # in slots
    layers = ceil_div(full_depth, min(max(run, THREADS // int(down[-1] * across[-1])), _DEEPEST))
    depth, passes = ceil_div(full_depth, layers), 6 if is_gradient else 4
    box_bytes = 0 if is_gradient and is_average else passes * THREADS * _SLOT_BYTES
    cell_bytes = 0 if not is_gradient else _SLOT_BYTES if is_average else _SLOT_BYTES + _WINNERS_BYTES
    threads, most_cells = THREADS // depth, (SHARED_BYTES - box_bytes) // max(cell_bytes, 1) // depth

    def tiling(width: int) -> tuple[int, Split, Split, int]:
        """A thread holds one position in each pass: 256 threads, 4 passes and a width of 60 give a box of 16 rows."""
        columns = _split(across, plan.overlapping, is_gradient, width, most_cells // 2)
        height = passes * (threads // columns.box)
        rows = _split(down, plan.overlapping, is_gradient, height, most_cells // columns.cells)
        busy = ceil_div(rows.box, passes) * columns.box
        sheets = min(threads // busy, most_cells // (rows.cells * columns.cells), all_sheets)
        return ceil_div(all_sheets, sheets) * rows.tiles * columns.tiles * layers, rows, columns, sheets

    least_height, least_width = (min(2 * _MOST_TAPS, one[-1]) for one in (down, across))  # which hold two cells
    widths = [min(threads // parts, int(across[-1])) for parts in (1, 2, 3, 4, 6, 8)]
    widths = [width for width in widths if width >= least_width and passes * (threads // width) >= least_height]
    blocks, rows, columns, sheets = min(map(tiling, dict.fromkeys(widths)), key=lambda one: one[0])

    def grid(height: int, width: int, step: int = 0) -> Fields:
        steps = {"step": divisor(step or threads // (sheets * width)), "columns": divisor(width)}
        return {"pitch": width * depth, "sheet_size": height * width * depth, **steps}

    step = ceil_div(rows.box, passes)
    fields = {
        **{"x": operands[0].format, "grad": operands[out - 1].format, "out": operands[out].format},
        "winners": operands[winners].format,
        **{"planes": planes, "inner": inner, "sheets": sheets, "depth": divisor(depth), "layers": divisor(layers)},
        "rows": {"pooled": tables.axes[1], "tile_cells": rows.tile_cells, "tiles": divisor(rows.tiles)},
        "columns": {"pooled": tables.axes[2], "tile_cells": columns.tile_cells, "tiles": divisor(columns.tiles)},
        "box": grid(passes * step, columns.box, step),
        "cells": grid(rows.cells, columns.cells),
        "owned": grid(0, columns.owned),
        "activation": activation_fields(plan.activation, operands[out - 1]),
    }
    taps = max(_widest(plan), 2) if box_bytes else 2
    macros = {"GRADIENT": is_gradient, "AVERAGE": is_average, "ACTIVATES": plan.activation is not None}
    macros["WINNERS"] = has_winners
    storage = storage_of(*(one._replace(type=element) for one in operands))
    build = variant("small_pool.cu", storage, ADJACENT=is_adjacent, TAPS=taps, PASSES=passes, **macros)
    shared_bytes = cell_bytes * sheets * rows.cells * columns.cells * depth
    shared_bytes += 0 if is_gradient and has_winners else box_bytes  # which then only numbers the positions
    launch = driver.bind(build, "small_pool", blocks, fields, shared_bytes)
    return lambda *arrays: launch(arrays[0], arrays[out - 1], arrays[out], arrays[winners], tables())


def _widest(plan: PoolPlan) -> int:
    return max(int(np.diff(one).max()) for _, one in plan.axes if one is not None) + plan.overlapping


def _split(boundaries: NDArray[np.int64], overlap: int, has_halo: bool, most_positions: int, most_cells: int) -> Split:
    """Into few and even tiles. Two cells must fit."""
    count, length, halo = len(boundaries) - 1, int(boundaries[-1]), overlap if has_halo else 0
    step = max(min(most_positions * count // length, most_cells - halo, count), 1)
    while True:
        step = ceil_div(count, ceil_div(count, step))
        own = np.arange(0, count, step)
        first, end = np.maximum(own - halo, 0), np.minimum(own + step, count)
        box = int((np.minimum(boundaries[end] + overlap, length) - boundaries[first]).max())
        if box <= most_positions:
            return Split(step, len(own), box, int((end - first).max()), int((boundaries[end] - boundaries[own]).max()))
        step = max(step * most_positions // box, 1)
