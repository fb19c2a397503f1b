"""Launching cuda/small_pool.cu, and the plans that it serves."""

import math

import numpy as np

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element
from fastnn._core.plans import PoolPlan
from fastnn._gpu.arguments import Operand, activation_fields, storage_of
from fastnn._gpu.declarations import Fields, constant
from fastnn._gpu.driver import THREADS, Driver, ceil_div
from fastnn._gpu.tables import Tables
from fastnn._gpu.variants import NARROW_FLOATS, PACK_BYTES, own_build, variant

ENOUGH_THREADS = 1 << 17  # to fill a large GPU; a smaller array gets shorter strips
_WIDEST, _WIDEST_MEAN = 16, 8  # of cells: a place must fit a byte, and plain sums in float32 must keep their digits
_MOST_STRIP_CELLS = constant("strips.cuh", "MOST_STRIP_CELLS")
_MOST_STAGED = 2304  # packs, which leaves room for six blocks on a multiprocessor
_DEEPEST = 16  # threads in a gradient's layer, so that a block has many columns beside its halo


def serves(plan: PoolPlan) -> bool:
    """By the plan alone, since the general kernels round an average otherwise."""
    first, *others = plan.index_order
    types = list(plan.types)
    if plan.winners is not None and types.pop(plan.winners) != Element.UINT8:
        return False
    widest = max(int(np.diff(one).max()) for _, one in plan.axes if one is not None) + plan.overlapping
    is_small = widest <= (_WIDEST_MEAN if plan.kernel == "avg_pool" else _WIDEST)
    return is_small and others in ([], [first + 1]) and own_build(*types) in NARROW_FLOATS


def prepare(driver: Driver, plan: PoolPlan, tables: Tables, *operands: Operand) -> Kernel:
    is_gradient, out = plan.kernel.endswith("grad"), len(operands) - plan.results
    winners = plan.winners or 0  # any array stands for one that a kernel does not have
    storage = storage_of(*(one._replace(type=plan.types[out]) for one in operands))
    lengths = [length for length, _ in plan.axes]
    planes, inner = math.prod(lengths[: plan.index_order[0]]), math.prod(lengths[plan.index_order[-1] + 1 :])
    strips, staged = _strips(tables, planes, inner, storage.pack, is_gradient)
    fields = {
        **{"x": operands[0].format, "grad": operands[out - 1].format, "out": operands[out].format},
        **{"winners": operands[winners].format, "strips": strips},
        "activation": activation_fields(plan.activation, operands[out - 1]),
    }
    macros = {"GRADIENT": is_gradient, "AVERAGE": plan.kernel.startswith("avg"), "OVERLAP": plan.overlapping}
    macros |= {"ACTIVATES": plan.activation is not None, "WINNERS": plan.winners is not None}
    build = variant("small_pool.cu", storage, ADJACENT=inner % storage.pack == 0, STAGED=staged > 0, **macros)
    blocks = ceil_div(strips["threads"], strips["block_threads"])
    launch = driver.bind(build, "small_pool", blocks, fields, staged * PACK_BYTES)
    return lambda *arrays: launch(arrays[0], arrays[out - 1], arrays[out], arrays[winners], tables())


def _strips(tables: Tables, planes: int, inner: int, lanes: int, is_gradient: bool) -> tuple[Fields, int]:
    """The struct of that name, and the packs that a block stages."""
    rows, columns = tables.axes[1:]
    # So many threads stand along the planes, and along `inner`.
    sheets, depth = (ceil_div(planes, lanes), inner) if inner % lanes else (planes, inner // lanes)
    layers, halo = (ceil_div(depth, _DEEPEST), rows["overlap"]) if is_gradient else (1, 0)
    depth = ceil_div(depth, layers)
    width = layers * columns["cells"] * depth  # of a strip, in threads
    most_cells = max(min(sheets * rows["cells"] * width // ENOUGH_THREADS, _MOST_STRIP_CELLS - halo), 1)
    cells, staged = ceil_div(rows["cells"], ceil_div(rows["cells"], most_cells)), 0
    block_threads = (THREADS // depth - halo) * depth if is_gradient else THREADS
    if inner % lanes and not is_gradient and (staging := _staging(tables, inner, cells)):
        cells, block_threads, staged = staging
    count = ceil_div(rows["cells"], cells)
    steps = np.diff(np.minimum(np.arange(lanes) * sheets, planes - sheets))  # the last lanes step back to fit

    def shape(height: int, length: int) -> Fields:
        size = height * length * inner
        return {"columns": length, "row_size": length * inner, "plane_size": size, "lane_steps": steps * size}

    strips = {
        **{"rows": rows, "columns": columns, "inner": inner, "threads": sheets * count * width, "cells": cells},
        **{"full": shape(rows["length"], columns["length"]), "pooled": shape(rows["cells"], columns["cells"])},
        **{"depth": depth, "layers": layers, "count": count, "block_threads": block_threads},
    }
    return strips, staged


def _staging(tables: Tables, inner: int, most_cells: int) -> tuple[int, int, int] | None:
    """The cells of a strip, the threads of a block's whole strips, and the packs in their rows, if those fit."""
    rows, columns = tables.axes[1:]
    width = columns["cells"] * inner
    if rows["overlap"] and width > THREADS:  # so few rows would fit that most were read twice
        return None
    full = max(THREADS // width, 1)
    choices = [(cells, full) for cells in range(most_cells, 1, -1)] + [(1, full >> k) for k in range(full.bit_length())]
    for cells, strips in choices:
        heights = np.diff(tables.boundaries[1][:-1:cells], append=rows["length"])
        ends = np.resize(heights, len(heights) + strips).cumsum()  # a block goes on into the next plane
        packs = (int((ends[strips:] - ends[:-strips]).max()) + rows["overlap"]) * columns["length"] * inner
        if packs <= _MOST_STAGED:
            return cells, strips * width, packs
    return None
