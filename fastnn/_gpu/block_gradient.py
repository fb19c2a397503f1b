"""An epilogue's gradient: a search unless the winners are given, cuda/block_gradient.cu, and the sum for dbias."""

import math
from typing import NamedTuple

import numpy as np

from fastnn._core.backend import Array, Kernel
from fastnn._core.dtypes import Element, element_of
from fastnn._core.limits import scratch_limit
from fastnn._core.plans import BlockPlan
from fastnn._gpu.arguments import Operand, strides_of
from fastnn._gpu.block import ENOUGH_BLOCKS, Block
from fastnn._gpu.declarations import Fields
from fastnn._gpu.driver import THREADS, Driver, ceil_div, power_of_two
from fastnn._gpu.variants import PACK_BYTES
from fastnn._ops.pool import winners_dtype

_MOST_STEPS, _FEWEST_PLANES, _MOST_PLANES = 32, 32, 128  # of a thread's walk: short ones balance the load


def prepare(driver: Driver, plan: BlockPlan, *operands: Operand) -> Kernel:
    block = Gradient(driver, plan, operands)
    searches, table_bytes = block.searches, 8 * block.channels * block.table_pitch
    gathers = [block.gather(part, 1) for part in range(block.parts)] if searches else [block.gather(0, block.parts)]
    launches = [(block.search(part) if searches else None, gather) for part, gather in enumerate(gathers)]
    totals = {"out": operands[-1].format, "pitch": block.table_pitch}
    add_up = driver.bind(block.variant, "add_up", block.channels, totals, 16 * THREADS) if plan.results == 2 else None
    bias, given, dx = map(block.number_of, ("bias", "winners", "result"))

    def compute(*arrays: Array) -> None:
        x = arrays[0]
        table = driver.scratch(table_bytes) if add_up else x
        winners = driver.scratch(block.part_images * block.image_winners) if searches else arrays[given]
        regions = block.tables() if block.tables else x
        for search, gather in launches:
            if search:
                search(x, arrays[bias], winners, winners, regions)
            gather(x, arrays[bias], arrays[1], winners, arrays[dx], table, regions)
        if add_up:
            add_up(table, arrays[-1])

    return compute


class Walk(NamedTuple):
    """Through one part."""

    blocks: int
    columns: int  # of the table of sums
    shared_bytes: int
    fields: Fields
    sweep: int = 0  # along the outermost axis, if a thread keeps its place in the images


class Gradient(Block):
    """If the winners of all images would be too much scratch, the images go in parts. Those decide the order in which
    dbias adds up. So they are the same where the winners are given, but then share one launch."""

    def __init__(self, driver: Driver, plan: BlockPlan, operands: tuple[Operand, ...]) -> None:
        super().__init__(driver, plan, operands)
        self.run = 4 if plan.lrn else max(PACK_BYTES // plan.types[0].size, 4)
        self.searches, found = plan.pool is not None and "winners" not in plan.names, self.winners_in_scratch()
        if self.searches:
            self.operands["winners"] = found
        input_bytes = math.prod(plan.shape) * plan.types[0].size
        table_bytes, self.image_winners = (2 << 20) + input_bytes // 60, found.size * found.type.size // self.images
        fitting = (scratch_limit(input_bytes) - table_bytes) // self.image_winners if plan.pool else self.images
        self.parts = ceil_div(self.images, max(fitting, 1))
        self.part_images = ceil_div(self.images, self.parts)
        self.part_pixels = self.part_images * self.image_pixels
        self.walk = self.from_pixel_to_pixel(table_bytes // self.parts) if self.is_adjacent else self.along_planes()
        self.table_pitch = self.parts * self.walk.columns
        holders = 0 if plan.pool is None else 2 if self.overlapping else 1
        macros = {"HOLDERS": holders, "STAGES": self.can_stage(), "SUMS": plan.results == 2}
        self.variant = self.build("block_gradient.cu", self.run, KEEPS_PLACE=self.walk.sweep > 0, **macros)

    def search(self, part: int) -> Kernel:
        return self.pooling(range(self.images)[part * self.part_images :][: self.part_images], has_maxima=False)

    def gather(self, first_part: int, parts: int) -> Kernel:
        walk = self.walk
        routes = {
            "grad": self.layout("grad", walk.sweep),
            "winners": self.layout("winners", walk.sweep, first_part * self.part_images),
            "dx": self.layout("result", walk.sweep),
            **{"height": int(self.rows[-1]), "width": int(self.columns[-1]), **self.pooled_axes},
        }
        fields = {
            **{"steps": self.steps(walk.sweep), "routes": routes, "planes": None, "adjacent": None, **walk.fields},
            **{"pixels": self.pixels, "part_pixels": self.part_pixels, "first_part": first_part},
            **{"part_blocks": walk.blocks, "part_columns": walk.columns, "table_pitch": self.table_pitch},
        }
        return self.driver.bind(self.variant, "block_gradient", parts * walk.blocks, fields, walk.shared_bytes)

    def winners_in_scratch(self) -> Operand:
        """Shaped like the gradient, with one image after another."""
        plan, shape = self.plan, [length for length, _ in self.operands["grad"].axes[:-1]]
        order = sorted(range(len(shape)), key=lambda axis: axis == plan.axis or axis in plan.pooled)
        strides = dict(zip(order, strides_of([shape[axis] for axis in order]), strict=True))
        element = element_of("winners", winners_dtype([self.rows, self.columns], self.overlapping))
        return Operand(element, [(length, strides[axis]) for axis, length in enumerate(shape)], 0)

    def can_stage(self) -> bool:
        """Whether a block of planes has a thread for each cell in the rows that hold its pixels."""
        height, cells, winners = int(self.rows[-1]), len(self.columns) - 1, self.operands.get("winners")
        if self.is_adjacent or winners is None or winners.type != Element.UINT8 or cells < 2:
            return False
        spanned = ceil_div(THREADS - 1, int(self.columns[-1]))
        image, row = np.divmod(np.arange(height + spanned), height)
        earlier = image * (len(self.rows) - 1)
        first = earlier + self.rows.searchsorted(np.maximum(row - self.overlapping, 0), "right")
        last = earlier + self.rows.searchsorted(row, "right")
        return bool((last[spanned:] - first[:height] + 1).max() * cells <= THREADS)

    def along_planes(self) -> Walk:
        tiles, size = ceil_div(self.part_pixels, THREADS), self.plan.steps.work.size
        wanted = min(max(self.channels * tiles // ENOUGH_BLOCKS, _FEWEST_PLANES), _MOST_PLANES)
        channels = self.run * ceil_div(self.channels, self.run * ceil_div(self.channels, wanted))  # evenly
        shared_bytes = (size + 64 + 2 * (self.run * size + 16)) * THREADS  # a PlaneMemory
        fields = {"planes": {"channels": channels, "tiles": tiles}}
        return Walk(tiles * ceil_div(self.channels, channels), tiles, shared_bytes, fields)

    def from_pixel_to_pixel(self, table_bytes: int) -> Walk:
        """224 images of 55 x 55 x 96 have 25 runs in a pixel. A sweep of 7 images takes 2,206 blocks, and 32 steps."""
        pixels, lag = self.part_pixels, 2 * self.reach // self.run
        runs, owners = ceil_div(self.channels, self.run) + lag, THREADS // 32 * (32 - 2 * lag)
        all_blocks = ceil_div(pixels * runs, owners)
        fewest_steps = ceil_div(8 * self.channels * min(all_blocks, pixels), table_bytes)
        sweep = ceil_div(pixels, max(min(all_blocks // ENOUGH_BLOCKS, _MOST_STEPS), fewest_steps))
        lengths = (length for axis, length in enumerate(self.plan.shape) if length > 1 and axis != self.plan.axis)
        sample = self.pixels // next(lengths, 1)  # a step along the outermost axis
        keeps_place = sample % self.image_pixels == 0 and (sample <= sweep or pixels // sample >= max(fewest_steps, 4))
        samples = max(sweep // sample, 1) if keeps_place else 0
        sweep = samples * sample or sweep
        blocks, half_team = ceil_div(sweep * runs, owners), runs * (power_of_two(ceil_div(owners, runs)) // 2)
        fields = {"runs": runs, "sweep": sweep, "steps": ceil_div(pixels, sweep), "half_team": half_team}
        return Walk(blocks, min(blocks, sweep), 8 * self.run * THREADS, {"adjacent": fields}, samples)
