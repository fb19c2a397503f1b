"""Launching cuda/small_pool.cu, and the plans that it serves."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn._core.backend import Kernel
from fastnn._core.plans import PoolPlan
from fastnn._gpu.arguments import Operand, storage_of
from fastnn._gpu.driver import THREADS, Driver, ceil_div
from fastnn._gpu.tables import Tables
from fastnn._gpu.variants import NARROW_FLOATS, own_build, variant
from fastnn._gpu.words import Words, activation_words, divisor, formats, ints

TAPS = (2, 3, 4)  # along each axis, that there are builds for
_LANES, _SLOT_BYTES, _WINNERS_BYTES = 4, 16, 8  # as in the kernel
_SHARED_BYTES = 48 << 10  # that every GPU grants a block
_RUN_BYTES = 64  # adjacent ones that a tile reads at least
_DEEPEST = 16  # slots, which leaves room for the cells


class Cut(NamedTuple):
    """An axis in tiles. The last three are the largest extents of any."""

    tile_cells: int
    tiles: int
    box: int
    cells: int
    owned: int


class Axis:
    def __init__(self, boundaries: NDArray[np.int64], overlap: int, has_halo: bool) -> None:
        self.boundaries, self.overlap, self.halo = boundaries, overlap, overlap * has_halo
        self.count, self.length = len(boundaries) - 1, int(boundaries[-1])

    def rough_tiles(self, box: int) -> float:
        """Below 1 if a box holds the axis several times."""
        if box >= self.length:
            return 1 / (box // self.length)
        return math.ceil(self.length / (box - self.overlap - self.halo * self.length / self.count - 1))

    def cut(self, most_positions: int, most_cells: int) -> Cut:
        """Into few and even tiles. Two cells must fit."""
        boundaries, count = self.boundaries, self.count
        step = max(min(most_positions * count // self.length, most_cells - self.halo, count), 1)
        while True:
            step = ceil_div(count, ceil_div(count, step))
            own = np.arange(0, count, step)
            first, end = np.maximum(own - self.halo, 0), np.minimum(own + step, count)
            box = int((np.minimum(boundaries[end] + self.overlap, self.length) - boundaries[first]).max())
            if box <= most_positions:
                owned = int((boundaries[end] - boundaries[own]).max())
                return Cut(step, len(own), box, int((end - first).max()), owned)
            step = max(step * most_positions // box, 1)


def serves(plan: PoolPlan) -> bool:
    """By the plan alone, since the general kernels round an average otherwise."""
    first, *others = plan.index_order
    return others in ([], [first + 1]) and own_build(*plan.types) in NARROW_FLOATS and _widest(plan) <= TAPS[-1]


def prepare(driver: Driver, plan: PoolPlan, *operands: Operand) -> Kernel:
    is_gradient, is_average = plan.kernel.endswith("grad"), plan.kernel.startswith("avg")
    lengths, storage, tables = [length for length, _ in plan.axes], storage_of(*operands), Tables(driver, plan)
    planes, inner = math.prod(lengths[: plan.index_order[0]]), math.prod(lengths[plan.index_order[-1] + 1 :])
    is_adjacent = inner % _LANES == 0
    all_sheets, full_depth = (planes, inner // _LANES) if is_adjacent else (ceil_div(planes, _LANES), inner)
    axes = [Axis(one, plan.overlapping, is_gradient) for one in [np.array([0, 1]), *tables.pooled][-2:]]

    run = _RUN_BYTES // plan.types[0].size // (_LANES if is_adjacent else 1)  # in slots
    layers = ceil_div(full_depth, min(max(run, THREADS // (axes[0].length * axes[1].length)), _DEEPEST))
    depth, passes = ceil_div(full_depth, layers), 6 if is_gradient else 4  # PASSES in the kernel
    box_bytes = 0 if is_gradient and is_average else passes * THREADS * _SLOT_BYTES
    cell_bytes = is_gradient * (_SLOT_BYTES + _WINNERS_BYTES * (not is_average))
    most_cells = (_SHARED_BYTES - box_bytes) // max(cell_bytes, 1) // depth
    rows, columns = _tiles(axes[0], axes[1], THREADS // depth, passes, most_cells)
    step = ceil_div(rows.box, passes)
    sheets = min(THREADS // depth // (step * columns.box), most_cells // (rows.cells * columns.cells), all_sheets)

    def grid(height: int, width: int, step: int = 0) -> Words:
        step = step or THREADS // (sheets * width * depth)
        return [*ints([width * depth, height * width * depth]), *divisor(step), *divisor(width)]

    words = [*formats(operands[0], *operands[-2:]), planes, inner, sheets, *divisor(depth), *divisor(layers)]
    for axis, cut, starts in zip(axes, (rows, columns), tables.starts[1:], strict=True):
        words += ints([axis.length, axis.count, cut.tile_cells, plan.overlapping, *starts]) + divisor(cut.tiles)
    words += grid(passes * step, columns.box, step) + grid(rows.cells, columns.cells) + grid(0, columns.owned)
    words += activation_words(plan.activation, operands[-2])

    taps = next(taps for taps in TAPS if taps >= _widest(plan) or not box_bytes)
    macros = {"GRADIENT": is_gradient, "AVERAGE": is_average, "ACTIVATES": plan.activation is not None}
    build = variant("small_pool.cu", storage, ADJACENT=is_adjacent, TAPS=taps, **macros)
    blocks = ceil_div(all_sheets, sheets) * rows.tiles * columns.tiles * layers
    shared_bytes = box_bytes + cell_bytes * sheets * rows.cells * columns.cells * depth
    launch = driver.bind(build, "small_pool", blocks, words, shared_bytes)
    return lambda *arrays: launch(arrays[0], *arrays[-2:], tables())  # a single input stands for both


def _widest(plan: PoolPlan) -> int:
    return max((int(np.diff(one).max()) for _, one in plan.axes if one is not None), default=1) + plan.overlapping


def _tiles(down: Axis, across: Axis, seats: int, passes: int, most_cells: int) -> tuple[Cut, Cut]:
    """Of about the shape that needs the fewest. Each of `seats` threads holds a position in every pass."""

    def rough_tiles(width: int) -> float:
        return down.rough_tiles(passes * (seats // width)) * max(across.rough_tiles(width), 1)

    least_height, least_width = (min(2 * TAPS[-1], axis.length) for axis in (down, across))  # which hold two cells
    widths = [min(seats // parts, across.length) for parts in (1, 2, 3, 4, 6, 8)]
    fitting = [width for width in widths if width >= least_width and passes * (seats // width) >= least_height]
    columns = across.cut(min(fitting, key=rough_tiles), most_cells // 2)
    return down.cut(passes * (seats // columns.box), most_cells // columns.cells), columns
