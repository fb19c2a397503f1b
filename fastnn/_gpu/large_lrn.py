"""LRN with a window that no kernel has the scratch for: tile by tile, computing values again, not keeping them."""

import math
from collections.abc import Sequence

import numpy as np

from fastnn._core.arguments import Shape
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import DType, Element, working_float
from fastnn._core.limits import scratch_limit
from fastnn._core.plans import LrnPlan
from fastnn._gpu import large_windows, lrn
from fastnn._gpu.large_windows import Box, Field, WindowSums, index
from fastnn._ops.execution import CACHE
from fastnn._ops.reduce import Reduce

_TILES_BYTES = 10 << 20
_TABLES_BYTES = 3 << 20  # plus 4% of the input
_MOST_COST = 500  # evaluations for each result; a window over many axes would never end


def within_scratch(backend: Backend, plan: LrnPlan, kernel: Kernel) -> Kernel:
    """The kernel, unless it needs too much scratch and every step stays far inside the range of float64."""
    input_bytes = math.prod(length for length, _, _ in plan.axes) * plan.types[0].size
    is_narrow = working_float(plan.types[0], plan.types[-1]) == Element.FLOAT32 and abs(plan.beta) <= 2
    is_moderate = all(value == 0 or 2.0**-80 <= value <= 2.0**80 for value in (plan.scale, plan.bias))
    if lrn.scratch_bytes(plan) <= scratch_limit(input_bytes) or not (is_narrow and is_moderate):
        return kernel

    def run(*arrays: Array) -> None:
        tiled = LargeWindowLrn(backend, plan, arrays[0].shape)
        (tiled.run if tiled.cost <= _MOST_COST else kernel)(*arrays)

    return run


class LargeWindowLrn:
    def __init__(self, backend: Backend, plan: LrnPlan, shape: Shape) -> None:
        work, reach = np.dtype(np.float64), plan.reach
        self.backend, self.plan, self.shape, self.work = backend, plan, shape, work
        is_gradient = plan.kernel == "lrn_grad"
        passes = max(sum(map(any, reach)), 1) * (1 + is_gradient)
        room = _TILES_BYTES // work.itemsize // (12 + 3 * passes)  # each pass under way holds up to three tiles
        self.tile = large_windows.tile_for(self.shape, tuple(map(sum, reach)), room)
        self.table_room = (_TABLES_BYTES + math.prod(shape) * plan.types[0].size // 25) // work.itemsize // passes
        self.cost = 1.0
        self.squares = self.window_sums(lambda box: self.read(self.x, box) ** 2, reach)
        if is_gradient:
            self.shared = self.window_sums(self.shared_term, [(after, before) for before, after in reach])

    def run(self, *arrays: Array) -> None:
        self.x, *self.grads, self.out = arrays
        with np.errstate(all="ignore"):
            for box in large_windows.tiles(self.shape, self.tile):
                result = self.gradient(box) if self.grads else self.norm_and_power(box)[1] * self.read(self.x, box)
                self.convert(result, self.out.dtype, self.out[index(box)])
        vars(self).clear()  # the fields refer to this object, so their tables would wait for the garbage collector

    def gradient(self, box: Box) -> Array:
        others = self.shared(box) * self.read(self.x, box) * self.plan.scale * self.plan.beta * 2
        return self.norm_and_power(box)[1] * self.read_grad(box) - others

    def shared_term(self, box: Box) -> Array:
        norm, power = self.norm_and_power(box)
        return power * self.read_grad(box) * (self.read(self.x, box) / norm)

    def norm_and_power(self, box: Box) -> tuple[Array, Array]:
        norm = self.squares(box) * self.plan.scale + self.plan.bias
        is_zero = norm == 0
        norm += is_zero
        return norm, norm**-self.plan.beta * ~is_zero

    def window_sums(self, field: Field, reach: Sequence[tuple[int, int]]) -> Field:
        for axis, sides in enumerate(reach):
            if any(sides):
                field = sums = WindowSums(field, self.zeros, self.shape, self.tile, axis, sides, self.table_room)
                self.cost *= sums.cost()
        return field

    def convert(self, array: Array, dtype: DType, out: Array | None = None) -> Array:
        """By a sum over no axis: fastnn's own kernels round once, keep subnormals and know bfloat16."""
        return CACHE.run(self.backend, Reduce, (array,), ("sum", (), False, dtype), out)

    def read(self, array: Array, box: Box) -> Array:
        return self.convert(array[index(box)], self.work)

    def read_grad(self, box: Box) -> Array:
        return self.read(self.convert(self.grads[0][index(box)], self.out.dtype), ())

    def zeros(self, shape: Shape) -> Array:
        array = self.backend.empty(shape, self.work)
        array[...] = 0
        return array
