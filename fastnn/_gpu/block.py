"""An epilogue in one pass: the plans that its kernels serve, what those share, and the launch of cuda/block.cu."""

import math
from typing import NamedTuple

import numpy as np

from fastnn._core.backend import Kernel
from fastnn._core.dtypes import Element
from fastnn._core.plans import BlockPlan
from fastnn._gpu.arguments import NARROW_LIMIT, Operand, axes, merged
from fastnn._gpu.declarations import Fields, Variant
from fastnn._gpu.driver import THREADS, Driver, ceil_div
from fastnn._gpu.lrn import Formula, formulas
from fastnn._gpu.tables import Tables
from fastnn._gpu.variants import PACK_BYTES, WORK_TYPES, Storage, type_name, variant
from fastnn._ops.pool import cell_widths

ENOUGH_BLOCKS = 2048  # to fill the largest GPU a few times; it decides the order of additions
_REACHES = (2, 4, 6)  # to either side, that there are builds for
_RUN_BYTES = 32  # of a thread, in the working precision
_LOWEST_BIAS = 2**-40  # of LRN, and so of its norms
_NO_FORMULAS: tuple[Formula | None, Formula | None] = None, None
_MOST_CHANNELS = 1 << 17  # or even one sum for each is too much scratch


def serves(plan: BlockPlan) -> bool:
    """By the plan alone, and alike for the gradient, which must choose the same maxima."""
    others = tuple(axis for axis, length in enumerate(plan.shape) if length > 1 and axis != plan.axis)
    if plan.steps.channels > _MOST_CHANNELS or plan.pooled not in ((), others[-1:], others[-2:]):
        return False
    if plan.pool:
        widths = [int(cell_widths(one, plan.pool.overlapping).max()) for _, one in plan.pool.axes if one is not None]
        if widths[-1] > THREADS or math.prod(widths) >= NARROW_LIMIT:
            return False
    if plan.lrn is None:
        return True
    quick, _ = formulas(plan.lrn)
    if quick is None or quick.precision != plan.steps.work or max(plan.lrn.axes[0][1:]) > _REACHES[-1]:
        return False
    return bool(plan.lrn.bias >= max(quick.fields["lrn"]["lowest"], _LOWEST_BIAS))


def prepare(driver: Driver, plan: BlockPlan, *operands: Operand) -> Kernel:
    block = Block(driver, plan, operands)
    launch, tables = block.pooling(range(block.images), has_maxima=True), block.tables
    bias, out = block.number_of("bias"), block.number_of("result")
    assert tables
    return lambda *arrays: launch(arrays[0], arrays[bias], arrays[out], arrays[-1], tables())


class Tile(NamedTuple):
    cost: float
    cells: int
    columns: int
    lines: int
    blocks: int  # in a band


class Block:
    """Its arrays are images, whose pixels stand in rows and columns. Without pooling, an image is one pixel."""

    def __init__(self, driver: Driver, plan: BlockPlan, operands: tuple[Operand, ...]) -> None:
        self.driver, self.plan, self.operands = driver, plan, dict(zip(plan.names, operands, strict=False))
        self.tables = Tables(driver, plan.pool) if plan.pool else None
        self.rows, self.columns = self.tables.boundaries[1:] if self.tables else [np.arange(2)] * 2
        self.overlapping = plan.pool is not None and plan.pool.overlapping
        self.channels, self.is_adjacent = plan.steps.channels, plan.steps.inner == 1
        self.pixels, self.image_pixels = math.prod(plan.shape) // self.channels, int(self.rows[-1] * self.columns[-1])
        self.images = self.pixels // self.image_pixels
        self.before, self.after = plan.lrn.axes[0][1:] if plan.lrn else (0, 0)
        self.reach = next(one for one in _REACHES if one >= max(self.before, self.after)) if plan.lrn else 0
        self.quick, self.wide = formulas(plan.lrn) if plan.lrn else _NO_FORMULAS
        self.slope = float(np.array(plan.steps.parameter, plan.steps.work.name.lower()))  # which may round to 0
        self.pooled_axes = dict(
            zip(("rows", "columns"), self.tables.axes[1:] if self.tables else [None] * 2, strict=True)
        )

    def number_of(self, name: str) -> int:
        """x stands for an array that a call lacks."""
        return self.plan.names.index(name) if name in self.plan.names else 0

    def layout(self, name: str, sweep: int = 0, first_image: int = 0) -> Fields:
        """`sweep` counts along the outermost axis. An array in scratch holds the images from `first_image` on."""
        array = self.operands.get(name, self.operands["x"])
        strides = [stride if length > 1 else 0 for length, stride in array.axes]
        pixels = [one for axis, one in enumerate(array.axes) if axis != self.plan.axis]
        *_, row, column = 0, 0, *(strides[axis] for axis in self.plan.pooled)
        return {
            "type": array.type,
            "pixels": axes(merged(pixels)),
            "origin": -first_image * (array.size // self.images),
            **{"channel": strides[self.plan.axis], "row": row, "column": column},
            "sweep": sweep * next((stride for length, stride in pixels if length > 1), 0),
        }

    def is_whole(self, name: str, run: int) -> bool:
        """WHOLE in block.cuh, as far as this array goes."""
        array, own = self.operands[name], 0 if name == "bias" else self.plan.axis
        if name != "bias" and not self.is_adjacent:
            return name in ("x", "result") or not self.overlapping or self.layout(name)["column"] == 1
        others = [stride for axis, (length, stride) in enumerate(array.axes) if length > 1 and axis != own]
        width = min(run, PACK_BYTES // array.type.size)
        return array.axes[own][1] == 1 and math.gcd(array.misalignment // array.type.size, *others) % width == 0

    def steps(self, sweep: int = 0) -> Fields:
        bias, x = self.operands.get("bias"), self.layout("x", sweep)
        return {
            "x": x,
            "bias": bias and {**x, "type": bias.type, "channel": bias.axes[0][1]},
            **{"channels": self.channels, "biases": self.channels if bias else 0},
            **{"slope": self.slope, "before": self.before, "after": self.after},
            **{"quick": self.quick and self.quick.fields, "wide": self.wide and self.wide.fields},
        }

    def build(self, file: str, run: int, **macros: str | int) -> Variant:
        plan, operands = self.plan, self.operands
        bias, winners = operands.get("bias", operands["x"]), operands.get("winners")
        unused = "Float64Lrn" if plan.steps.work == Element.FLOAT64 else "Float32Lrn"
        macros |= {
            **{"ADJACENT": self.is_adjacent, "RUN": run, "RELU": self.slope == 0},
            "WHOLE": self.channels % run == 0 and all(self.is_whole(name, run) for name in operands),
            **{"REACH": self.reach, "CENTRED": self.before == self.after == self.reach},
            **{"QUICK": self.quick.name if self.quick else unused, "WIDE": self.wide.name if self.wide else unused},
            **{"WORK": WORK_TYPES[plan.steps.work], "BIAS": type_name(bias.type)},
            "GRAD": type_name(operands.get("grad", operands["x"]).type),
            "WINNERS": "Any" if winners and winners.type != Element.UINT8 else "u8",
        }
        return variant(file, Storage(plan.types[0], False, all(one.is_narrow for one in operands.values())), **macros)

    def pooling(self, images: range, has_maxima: bool) -> Kernel:
        run, height, width = _RUN_BYTES // self.plan.steps.work.size, len(self.rows) - 1, len(self.columns) - 1
        runs = ceil_div(self.channels, run)
        even_cells = {ceil_div(width, ceil_div(width, cells)) for cells in range(1, min(width, THREADS) + 1)}
        tile = min(self.tile(cells, len(images) * runs, run) for cells in even_cells)
        band = ceil_div(height, max(ENOUGH_BLOCKS // tile.blocks, 1))
        fields = {
            **{"steps": self.steps(), "out": self.layout("result"), **self.pooled_axes},
            "winners": self.layout("winners", first_image=images.start),
            **{"first_line": images.start * runs, "end_line": images.stop * runs, "runs": runs},
            **{"tile_cells": tile.cells, "tile_columns": tile.columns, "tile_lines": tile.lines},
            **{"tiles": ceil_div(width, tile.cells), "band": band, "bands": ceil_div(height, band)},
        }
        searches = "winners" in self.operands
        build = self.build("block.cu", run, OVERLAPS=self.overlapping, MAXIMA=has_maxima, SEARCHES=searches)
        return self.driver.bind(build, "block", tile.blocks * ceil_div(height, band), fields)

    def tile(self, cells: int, lines: int, run: int) -> Tile:
        """Few busy warps are best, in few blocks, with long stretches of adjacent bytes. AlexNet's planes take all 55
        columns of 4 lines; with the channels last, 9 cells cover 19 columns, and a block has 13 lines."""
        starts = np.append(self.columns[:-1:cells], self.columns[-1])
        columns = int(cell_widths(starts, self.overlapping).max())
        if columns > THREADS:
            return Tile(math.inf, cells, columns, 0, 0)
        own = min(THREADS // columns, lines)
        blocks, warps = (len(starts) - 1) * ceil_div(lines, own), ceil_div(own * columns, 32)
        adjacent = (own * run if self.is_adjacent else columns) * self.plan.types[0].size
        return Tile(blocks * (warps + 2) * (1 + 32 / adjacent), cells, columns, own, blocks)
