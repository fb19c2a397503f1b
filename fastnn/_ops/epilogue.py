"""What follows a convolution: a bias, a leaky ReLU, LRN and max pooling; and their gradient."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Ints, Shape, axes_of, flag, integers, real
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import DType, Kind, Kinds
from fastnn._core.layout import Order, run_length, stand_in
from fastnn._core.plans import BlockGradientPlan, BlockPlan, Buffer, LrnPlan, MapPlan, Plan, Stage
from fastnn._ops import stages
from fastnn._ops.call import Options, Result
from fastnn._ops.local import LocalCall, Tile, with_cells_of
from fastnn._ops.lrn import Lrn
from fastnn._ops.pool import MaxPool
from fastnn._regions import Cells


class Epilogue(LocalCall):
    """Its inputs are x, and any of grad, winners and bias, in this order. With grad, the second of a pair is dbias."""

    @staticmethod
    def parse(axis: Any, slope: Any, lrn: Any, cells: Cells | None, is_pair: Any) -> Options:
        axis, slope = integers("axis", axis), real("negative_slope", slope)
        if not 0 <= slope < math.inf:
            raise ValueError(f"negative_slope={slope} must be finite and not negative")
        if lrn is not None:
            size, alpha, beta, bias, norm_by_size, origin = lrn
            lrn = Lrn.parse(size, axis, alpha, beta, bias, norm_by_size, origin, None)
        return axis, slope, lrn, cells, flag("return_winners", is_pair)

    def kinds(self, name: str) -> Kinds:
        return (Kind.FLOATING,) if name == "x" else super().kinds(name)

    def check(self, x: Array, axis: Ints, slope: float, lrn: Any, cells: Any, is_pair: bool) -> None:
        self.axes, returns_winners = axes_of(axis, len(x.shape)), is_pair and not self.is_gradient
        if len(self.axes) != 1:
            raise ValueError(f"axis={axis} must name exactly one axis")
        if not cells and (returns_winners or "winners" in self.names):
            raise ValueError(f"{'return_winners=True' if returns_winners else 'winners'} needs regions, which is None")
        self.work: DType = np.dtype(np.float32 if self.source.fits_float32 else np.float64)
        self.axis, self.slope = self.axes[0], min(slope, float(np.finfo(self.work).max))
        self.wide, self.cells = stand_in(x.shape, self.work), cells
        self.lrn = Lrn(self.wide, *lrn) if lrn else None
        self.pool = MaxPool(self.wide, cells, returns_winners) if cells else None
        if self.lrn:  # The forward pass takes the gradient's halo too, so that both round alike.
            self.halos = {self.axis: (halo := sum(self.lrn.reach[self.axis]), halo)}
        if self.pool:
            self.boundaries, self.overlapping = self.pool.boundaries, self.pool.overlapping
            self.second = self.pool.second
        if self.axis in self.boundaries:
            raise ValueError(f"axis={axis} must not be one of those that the regions pool: {cells.axis}")
        self.pooled_shape = self.pool.shape if self.pool else x.shape
        self.shape, self.dtype = x.shape if self.is_gradient else self.pooled_shape, dtypes.native(x.dtype)
        self.check_shapes((x.shape[self.axis],), "the lengths of x along axis", "bias")
        self.check_shapes(self.pooled_shape, "the epilogue's", "grad", "winners")
        if self.is_gradient and is_pair:
            self.second = Result((x.shape[self.axis],), self.dtype)
        self.elementwise = not (lrn or cells or self.is_gradient)
        self.chunk_options = axis, slope, lrn, cells, returns_winners

    def activation(self, shape: Shape, order: Order) -> MapPlan:
        work, inner = dtypes.working_float(self.source), run_length(shape, self.axis, order)
        formula, biases = ("BiasRelu", 1) if "bias" in self.names else ("Relu", 0)
        return MapPlan("map", self.types, formula, work, self.source, biases, shape[self.axis], inner, self.slope)

    def lrn_plan(self, order: Order) -> LrnPlan | None:
        """Before pooling, the gradient computes it again in other tiles, and must find the same maxima."""
        return replace(self.lrn.plan(order), joins_in_turn=bool(self.pool)) if self.lrn else None

    def plan(self, order: Order) -> Plan:
        """The activation, and in the same kernel the step that follows it."""
        activation = self.activation(self.wide.shape, order)
        if not (following := self.lrn_plan(order) or (self.pool and self.pool.plan(order))):
            return activation
        widens = self.lrn and self.pool and self.dtype != self.work  # as the gradient does, before its LRN
        if self.slope == 1 and "bias" not in self.names and not widens:
            return replace(following, types=self.types)
        # Winners cannot be found first: the activation makes ties.
        late = None if self.lrn or self.second else self.activation(self.pooled_shape, order)
        return replace(following, types=self.types, activation=activation, late_activation=late)

    def block_plan(self, order: Order) -> BlockPlan:
        shape, steps, lrn = self.wide.shape, self.activation(self.wide.shape, order), self.lrn_plan(order)
        if self.lrn and lrn:
            kernel = "lrn_grad" if self.is_gradient else "lrn"
            lrn = replace(lrn, kernel=kernel, axes=((steps.channels, *self.lrn.reach[self.axis]),))
        return (BlockGradientPlan if self.is_gradient else BlockPlan)(
            kernel="block",
            types=self.types,
            names=(*self.names, "result", *(["winners"] if self.second and not self.is_gradient else [])),
            shape=tuple(shape[axis] for axis in order),
            dtype=self.dtype,
            axis=order.index(self.axis),
            pooled=tuple(order.index(axis) for axis in sorted(self.boundaries) if shape[axis] > 1),
            steps=steps,
            lrn=lrn,
            pool=self.pool.plan(order) if self.pool else None,
        )

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        if not (self.is_gradient or (self.lrn and self.pool)):
            return super().prepare(backend, order)
        if kernel := backend.fuse(self.block_plan(order)):
            return kernel
        halos = [sum(self.halos.get(axis, ())) for axis in range(len(order))]
        for axis, boundaries in self.boundaries.items():
            halos[axis] = int(np.diff(boundaries).max()) * (2 if self.overlapping else 1)
        chunks = stages.chunks_for(self.wide.shape, halos, self.axis, order, backend.tile_bytes // self.work.itemsize)
        return stages.prepare(backend, self, order, chunks, partial(self.stages_of, order))

    def stages_of(self, order: Order, tile: Tile) -> list[Stage]:
        pairs = zip(self.reads(tile, range(len(tile))), self.inputs.values(), strict=True)
        inputs = [stand_in(tuple(map(len, box)), one.dtype) for box, one in pairs]
        call, kept = type(self)(*inputs, *with_cells_of(tile, self.chunk_options)), [one.kept for one in tile]
        return call.gradient_stages(order, kept) if self.is_gradient else call.forward_stages(order, kept)

    def forward_stages(self, order: Order, kept: list[range]) -> list[Stage]:
        """Of a call on one tile. LRN's halo is not pooled."""
        box = [kept[axis] if axis == self.axis else range(length) for axis, length in enumerate(self.wide.shape)]
        normalised, out = Buffer(0, self.work, self.wide.shape), len(self.names)
        pool = MaxPool(stand_in(tuple(map(len, box)), self.work), self.cells, bool(self.second))
        return [
            Stage(self.plan(order), (*range(out), normalised)),
            Stage(pool.plan(order), (normalised._replace(box=box), *range(out, len(self.types)))),
        ]

    def gradient_stages(self, order: Order, kept: list[range]) -> list[Stage]:
        """They compute the forward steps again, and then go back through them."""
        wide, pooled, stages = self.wide, stand_in(self.pooled_shape, self.work), []
        activation, lrn = self.activation(wide.shape, order), self.lrn_plan(order)

        def add(plan: Plan, *inputs: int | Buffer, to: int) -> Any:
            result = Buffer(to, self.work, wide.shape)
            stages.append(Stage(plan, (*inputs, result)))
            return result

        x, grad, *bias, dx = list[Any](range(len(self.types)))
        if self.types[1] != self.source:
            conversion = MapPlan("map", (), "Copy", dtypes.working_float(*self.types[:2]), self.source)
            grad = Buffer(3, self.dtype, self.pooled_shape)
            stages.append(Stage(conversion, (1, grad)))
        winners = bias.pop(0) if "winners" in self.names else None
        if lrn or self.pool:
            x, bias = add(activation, x, *bias, to=0), []  # which keeps the signs of the sums
        if winners:
            pool_grad = MaxPool.taking("winners", "grad")(self.inputs["winners"], pooled, self.cells, False)
            grad = add(pool_grad.plan(order), winners, grad, to=1)
        elif self.pool:
            pool_grad = MaxPool.taking("x", "grad")(wide, pooled, self.cells, False)
            grad = add(pool_grad.plan(order), add(lrn, x, to=2) if lrn else x, grad, to=1)
        if lrn:
            grad = add(replace(lrn, kernel="lrn_grad", joins_in_turn=False), x, grad, to=2 if self.pool else 1)
        if lrn or self.pool:
            x, grad = x._replace(box=kept), grad._replace(box=kept)
        last = replace(activation, formula="BiasReluGrad" if bias else "ReluGrad", per_channel=len(bias))
        return [*stages, Stage(last, (x, grad, *bias, dx))]
