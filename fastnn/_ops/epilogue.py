"""What follows a convolution: a bias, a leaky ReLU, LRN and max pooling; and their gradient."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Shape, flag, integers, real
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import REALS_AND_BOOL, DType, Kind, element_of
from fastnn._core.layout import Order, stand_in
from fastnn._core.plans import BlockGradientPlan, BlockPlan, Buffer, MapPlan, Plan, Stage
from fastnn._ops import stages
from fastnn._ops.bias import one_axis, per_channel, run_length
from fastnn._ops.call import Options, Result
from fastnn._ops.local import LocalCall, Segment, Tile, by_cells, with_halo
from fastnn._ops.lrn import Lrn, LrnGrad, PooledLrn
from fastnn._ops.pool import MaxPool, MaxPoolGrad, MaxPoolWinners, WinnersGrad
from fastnn._regions import Cells

LRN_KEYS = ("size", "alpha", "beta", "bias", "norm_by_size", "origin")


class Epilogue(LocalCall):
    @staticmethod
    def parse(axis: Any, slope: Any, lrn: tuple[Any, ...] | None, cells: Cells | None, is_pair: Any) -> Options:
        """The second of a pair is the winners, or in the gradient dbias."""
        axis, slope = integers("axis", axis), real("negative_slope", slope)
        if not 0 <= slope < math.inf:
            raise ValueError(f"negative_slope={slope} must be finite and not negative")
        if lrn is not None:
            size, alpha, beta, bias, norm_by_size, origin = lrn
            lrn = Lrn.parse(size, axis, alpha, beta, bias, norm_by_size, origin, None)
        return axis, slope, lrn, cells, flag("return_winners", is_pair)

    def __init__(self, x: Array, *inputs_and_options: Any) -> None:
        *others, axis, slope, lrn, cells, is_pair = inputs_and_options
        self.options = axis, slope, lrn, cells, is_pair
        self.input_dtypes = [one.dtype for one in (x, *others)]
        source, self.dtype = element_of("x", x.dtype, (Kind.FLOATING,)), dtypes.native(x.dtype)
        self.work: DType = np.dtype(np.float32 if source.fits_float32 else np.float64)
        self.axis, self.slope = one_axis(axis, len(x.shape)), min(slope, float(np.finfo(self.work).max))

        self.wide, channels = stand_in(x.shape, self.work), x.shape[self.axis]
        self.lrn = (PooledLrn if cells else Lrn)(self.wide, *lrn) if lrn else None
        returns_winners = is_pair and not self.is_gradient
        self.pool = (MaxPoolWinners if returns_winners else MaxPool)(self.wide, cells, None) if cells else None
        if not cells and (returns_winners or "winners" in self.names):
            raise ValueError(f"{'return_winners=True' if returns_winners else 'winners'} needs regions, which is None")
        # The forward pass takes the gradient's halo too, so that both round alike and choose the same maxima.
        self.halo = sum(self.lrn.reach[self.axis]) if self.lrn else 0
        self.shape = self.pooled_shape = self.pool.shape if self.pool else x.shape
        if self.pool and self.axis in self.pool.boundaries:
            raise ValueError(f"axis={axis} must not be one of those that the regions pool: {cells.axis}")
        biases = [per_channel("bias", others[-1], (channels,), self.dtype)] if "bias" in self.names else []
        self.types = (source, *biases, source)
        if self.pool and returns_winners:
            self.second, self.types = self.pool.second, (*self.types, self.pool.types[-1])
        self.elementwise = not (lrn or cells or self.is_gradient)
        if self.is_gradient:
            grad = dtypes.converted("grad", others[0].dtype, self.dtype, REALS_AND_BOOL)
            winners = [element_of("winners", others[1].dtype, (Kind.INTEGER,))] if "winners" in self.names else []
            self.types = (source, grad, *winners, *biases, source)
            for name, array in zip(("grad", "winners"), others[: 1 + len(winners)], strict=False):
                if array.shape != self.shape:
                    raise ValueError(f"{name} has shape {array.shape}, but must have the epilogue's: {self.shape}")
            self.shape = x.shape
            self.second = Result((channels,), self.dtype, 0) if is_pair else None

    def segments(self, axis: int, chunks: Sequence[int]) -> list[Segment]:
        if self.pool and axis in self.pool.boundaries:
            return by_cells(chunks, self.pool.boundaries[axis], self.pool.overlapping, self.is_gradient)
        halo = self.halo if axis == self.axis else 0
        return with_halo(chunks, halo, halo)

    @classmethod
    def tile_options(cls, options: Options, tile: Tile) -> Options:
        return super().tile_options((*options[:-1], False) if "grad" in cls.names else options, tile)

    def activation(self, shape: Shape, order: Order) -> MapPlan:
        work, inner = element_of("x", self.work), run_length(shape, self.axis, order)
        formula, biases = ("BiasRelu", 1) if "bias" in self.names else ("Relu", 0)
        return MapPlan("map", self.types, formula, work, self.types[0], biases, shape[self.axis], inner, self.slope)

    def plan(self, order: Order) -> Plan:
        """The activation, and in the same kernel the step that follows it."""
        activation, following = self.activation(self.wide.shape, order), self.lrn or self.pool
        if following is None:
            return activation
        plan = replace(following.plan(order), types=self.types)
        widens = self.lrn and self.pool and self.dtype != self.work  # as the gradient does, before its LRN
        if self.slope == 1 and "bias" not in self.names and not widens:
            return plan
        # Winners cannot be found first: the activation makes ties.
        late = None if self.lrn or self.second else self.activation(self.pooled_shape, order)
        return replace(plan, activation=activation, late_activation=late)

    def block_plan(self, order: Order) -> BlockPlan:
        shape, steps = self.wide.shape, self.activation(self.wide.shape, order)
        names, types = (*self.names, "result"), self.types
        if self.second:
            names, types = (names, (*types, types[0])) if self.is_gradient else ((*names, "winners"), types)
        lrn, kernel = None, "lrn_grad" if self.is_gradient else "lrn"
        if self.lrn:
            lrn = replace(self.lrn.plan(order), kernel=kernel, axes=((steps.channels, *self.lrn.reach[self.axis]),))
        pooled = sorted(self.pool.boundaries) if self.pool else []
        return (BlockGradientPlan if self.is_gradient else BlockPlan)(
            kernel="block",
            types=types,
            names=names,
            shape=tuple(shape[axis] for axis in order),
            dtype=self.dtype,
            axis=order.index(self.axis),
            pooled=tuple(order.index(axis) for axis in pooled if shape[axis] > 1),
            steps=steps,
            lrn=lrn,
            pool=self.pool.plan(order) if self.pool else None,
        )

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        if not (self.is_gradient or (self.lrn and self.pool)):
            return super().prepare(backend, order)
        if kernel := backend.fuse(self.block_plan(order)):
            return kernel
        halos = [0] * len(order)
        halos[self.axis] = 2 * self.halo
        if self.pool:
            for axis, boundaries in self.pool.boundaries.items():
                halos[axis] = int(np.diff(boundaries).max()) * (2 if self.pool.overlapping else 1)
        chunks = stages.chunks_for(self.wide.shape, halos, self.axis, order, backend.tile_bytes // self.work.itemsize)
        return stages.prepare(backend, self, order, chunks, partial(self.stages_of, order))

    def stages_of(self, order: Order, tile: Tile) -> list[Stage]:
        shapes = [tuple(map(len, box)) for box in self.reads(tile, range(len(tile)))]
        call = type(self)(*map(stand_in, shapes, self.input_dtypes), *self.tile_options(self.options, tile))
        return call.stages(order, [one.kept for one in tile])

    def stages(self, order: Order, kept: list[range]) -> list[Stage]:
        """Of a call on one tile. LRN's halo is not pooled."""
        (_, _, _, cells, _), box = self.options, list(map(range, self.wide.shape))
        box[self.axis] = kept[self.axis]
        normalised, out = Buffer(0, self.work, self.wide.shape), len(self.names)
        pool = (MaxPoolWinners if self.second else MaxPool)(stand_in(tuple(map(len, box)), self.work), cells, None)
        return [
            Stage(self.plan(order), (*range(out), normalised)),
            Stage(pool.plan(order), (normalised._replace(box=box), *range(out, len(self.types)))),
        ]


class BiasedEpilogue(Epilogue):
    names = ("x", "bias")


class EpilogueGrad(Epilogue):
    names: ClassVar[tuple[str, ...]] = ("x", "grad")

    def stages(self, order: Order, kept: list[range]) -> list[Stage]:
        """It computes the forward steps again, and then goes back through them."""
        (_, _, lrn, cells, _), wide, stages = self.options, self.wide, []
        activation = self.activation(wide.shape, order)

        def add(plan: Plan, *inputs: int | Buffer, to: int) -> Any:
            result = Buffer(to, self.work, wide.shape)
            stages.append(Stage(plan, (*inputs, result)))
            return result

        x, grad, *bias, dx = list[Any](range(len(self.types)))
        winners = bias.pop(0) if "winners" in self.names else None
        if self.types[1] != self.types[0]:
            conversion = MapPlan("map", (), "Copy", dtypes.working_float(*self.types[:2]), self.types[0])
            grad = Buffer(3, self.dtype, self.pooled_shape)
            stages.append(Stage(conversion, (1, grad)))
        if lrn or cells:
            x, bias = add(activation, x, *bias, to=0), []  # which keeps the signs of the sums
        pooled = stand_in(self.pooled_shape, self.work)
        if winners:
            pool_grad = WinnersGrad(stand_in(self.pooled_shape, self.input_dtypes[winners]), pooled, cells, None)
            grad = add(pool_grad.plan(order), winners, grad, to=1)
        elif cells:
            normalised = add(self.lrn.plan(order), x, to=2) if self.lrn else x
            grad = add(MaxPoolGrad(wide, pooled, cells, None).plan(order), normalised, grad, to=1)
        if lrn:
            grad = add(LrnGrad(wide, wide, *lrn).plan(order), x, grad, to=2 if cells else 1)
        if lrn or cells:
            x, grad = x._replace(box=kept), grad._replace(box=kept)
        last = replace(activation, formula="BiasReluGrad" if bias else "ReluGrad", per_channel=len(bias))
        return [*stages, Stage(last, (x, grad, *bias, dx))]


class BiasedEpilogueGrad(EpilogueGrad):
    names = ("x", "grad", "bias")


class EpilogueWinnersGrad(EpilogueGrad):
    names = ("x", "grad", "winners")


class BiasedEpilogueWinnersGrad(EpilogueGrad):
    names = ("x", "grad", "winners", "bias")
