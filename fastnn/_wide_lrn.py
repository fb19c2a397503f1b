"""LRN with a window that no kernel has the scratch for: tile by tile, computing values again, not keeping them."""

from collections.abc import Sequence

import numpy as np

from fastnn import _wide_windows
from fastnn._arguments import Shape
from fastnn._backend import Array, Backend
from fastnn._dtypes import DType
from fastnn._plans import LrnPlan
from fastnn._reduce import reduce_sum
from fastnn._wide_windows import Box, Field, WindowSums, index

_TILES_BYTES = 10 << 20
_TABLES_BYTES = 3 << 20  # plus 4% of the input
_MOST_COST = 500  # evaluations for each result; a window over many axes would never end


class WideLrn:
    """`reach` is the window's, before and after an index, on each of the arrays' axes. `work` is what to compute in."""

    def __init__(
        self, backend: Backend, plan: LrnPlan, reach: Sequence[tuple[int, int]], work: DType, arrays: Sequence[Array]
    ) -> None:
        self.backend, self.plan, self.reach, self.work = backend, plan, reach, work
        self.x, *self.grads, self.out = arrays
        passes = max(sum(map(any, reach)), 1) * (1 + len(self.grads))
        room = _TILES_BYTES // work.itemsize // (12 + 3 * passes)  # each pass under way holds up to three tiles
        self.tile = _wide_windows.tile_for(self.x.shape, tuple(map(sum, reach)), room)
        self.table_room = (_TABLES_BYTES + self.x.nbytes // 25) // work.itemsize // passes
        self.cost = 1.0
        self.squares = self.window_sums(lambda box: self.read(self.x, box) ** 2, reach)
        if self.grads:
            self.shared = self.window_sums(self.shared_term, [(after, before) for before, after in reach])

    @property
    def is_feasible(self) -> bool:
        return self.cost <= _MOST_COST

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for box in _wide_windows.tiles(self.x.shape, self.tile):
                result = self.gradient(box) if self.grads else self.norm_and_power(box)[1] * self.read(self.x, box)
                reduce_sum(result.astype(np.float64), (), dtype=self.out.dtype, out=self.out[index(box)])

    def gradient(self, box: Box) -> Array:
        others = self.shared(box) * self.read(self.x, box) * self.plan.scale * self.plan.beta * 2
        return self.norm_and_power(box)[1] * self.read_grad(box) - others

    def shared_term(self, box: Box) -> Array:
        norm, power = self.norm_and_power(box)
        return power * self.read_grad(box) * (self.read(self.x, box) / norm)

    def norm_and_power(self, box: Box) -> tuple[Array, Array]:
        norm = self.squares(box) * self.plan.scale + self.plan.bias
        is_black = norm == 0
        norm += is_black
        return norm, norm**-self.plan.beta * ~is_black

    def window_sums(self, field: Field, reach: Sequence[tuple[int, int]]) -> Field:
        for axis, sides in enumerate(reach):
            if any(sides):
                field = sums = WindowSums(field, self.zeros, self.x.shape, self.tile, axis, sides, self.table_room)
                self.cost *= sums.cost()
        return field

    # A sum over no axis converts with fastnn's own kernels, which round once, keep subnormals and know bfloat16.
    def read(self, array: Array, box: Box) -> Array:
        return reduce_sum(array[index(box)], (), dtype=np.float64).astype(self.work, copy=False)

    def read_grad(self, box: Box) -> Array:
        return self.read(reduce_sum(self.grads[0][index(box)], (), dtype=self.out.dtype), ())

    def zeros(self, shape: Shape) -> Array:
        array = self.backend.empty(shape, self.work)
        array[...] = 0
        return array
