"""What follows a convolution: a bias, a leaky ReLU, LRN and max pooling; and their gradient."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Shape, integers, real, shown
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import REALS_AND_BOOL, DType, Kind, element_of
from fastnn._core.layout import Order, stand_in
from fastnn._core.plans import Activation, Plan
from fastnn._ops import cuts, stages
from fastnn._ops.bias import one_axis, per_channel
from fastnn._ops.call import Call, Options, Result
from fastnn._ops.lrn import Lrn
from fastnn._ops.pool import MaxPool
from fastnn._regions import Cells

_LRN_DEFAULTS = {"size": 5, "alpha": 1e-4, "beta": 0.75, "bias": 1.0, "norm_by_size": True, "origin": 0}


def lrn_arguments(lrn: Any) -> tuple[Any, ...] | None:
    """A mapping's values, in a tuple that a cache can have as a key."""
    if lrn is None:
        return None
    if type(lrn) is not dict and not isinstance(lrn, Mapping):
        raise TypeError(f"lrn must be a mapping of lrn's keywords or None, not {shown(lrn)}")
    arguments = {**_LRN_DEFAULTS, **lrn}
    if len(arguments) > len(_LRN_DEFAULTS):
        raise TypeError(f"lrn={shown(lrn)} must have no other keys than {', '.join(_LRN_DEFAULTS)}")
    return tuple(arguments.values())


class Epilogue(Call):
    is_gradient: ClassVar[bool] = False

    @staticmethod
    def parse(axis: Any, slope: Any, lrn: tuple[Any, ...] | None, cells: Cells | None) -> Options:
        axis, slope = integers("axis", axis), real("negative_slope", slope)
        if not 0 <= slope < math.inf:
            raise ValueError(f"negative_slope={slope} must be finite and not negative")
        if lrn is not None:
            size, alpha, beta, bias, norm_by_size, origin = lrn
            lrn = Lrn.parse(size, axis, alpha, beta, bias, norm_by_size, origin, None)
        return axis, slope, lrn, cells

    def __init__(self, x: Array, *inputs_and_options: Any) -> None:
        *inputs, axis, slope, lrn, cells = inputs_and_options
        self.others = {name: stand_in(one.shape, one.dtype) for name, one in zip(self.names[1:], inputs, strict=True)}
        self.source, self.dtype = element_of("x", x.dtype, (Kind.FLOATING,)), dtypes.native(x.dtype)
        self.work: DType = np.dtype(np.float32 if self.source.fits_float32 else np.float64)
        self.full_shape, self.axis = x.shape, one_axis(axis, len(x.shape))
        self.slope, self.lrn_options = min(slope, float(np.finfo(self.work).max)), lrn

        wide, channels = stand_in(x.shape, self.work), x.shape[self.axis]
        self.lrn, self.pool = Lrn(wide, *lrn) if lrn else None, MaxPool(wide, cells, None) if cells else None
        self.halo = sum(self.lrn.reach[self.axis]) if self.lrn else 0  # the gradient's, to either side
        self.boundaries = self.pool.boundaries if self.pool else {}
        self.pooled_shape: Shape = self.pool.shape if self.pool else x.shape
        self.overlapping = bool(self.pool and self.pool.overlapping)
        if self.axis in self.boundaries:
            raise ValueError(f"axis={axis} must not be one of those that the regions pool: {cells.axis}")
        self.biases = [per_channel("bias", self.others["bias"], channels, self.dtype)] if "bias" in self.names else []
        self.shape, self.elementwise = self.pooled_shape, not (lrn or cells or self.is_gradient)
        if self.is_gradient:
            grad = self.others["grad"]
            dtypes.converted("grad", grad.dtype, self.dtype, REALS_AND_BOOL)
            if grad.shape != self.shape:
                raise ValueError(f"grad has shape {grad.shape}, but must have that of the epilogue: {self.shape}")
            self.shape, self.second = x.shape, Result((channels,), self.dtype, 0)

    def cut(self, axis: int, chunks: Sequence[int]) -> list[cuts.Cut]:
        """The halo of LRN is the gradient's either way, so that both round alike and choose the same maxima."""
        if axis in self.boundaries:
            return cuts.by_cells(chunks, self.boundaries[axis], self.overlapping, self.is_gradient)
        halo = self.halo * (axis == self.axis)
        return cuts.with_halo(chunks, halo, halo)

    def activation(self, order: Order) -> Activation:
        inside, work = order[order.index(self.axis) + 1 :], element_of("x", self.work)
        inner = (math.prod(shape[axis] for axis in inside) for shape in (self.full_shape, self.pooled_shape))
        return Activation(work, self.slope, bool(self.biases), self.source, self.full_shape[self.axis], *inner)

    def plan(self, order: Order, result: DType | None = None) -> Plan:
        """The activation, and in the same kernel the step that follows it."""
        activation, following = self.activation(order), self.lrn or self.pool
        types = (self.source, *self.biases, element_of("the result", result or self.dtype))
        if following is None:
            return Plan("activate", types, activation=activation)
        is_idle = self.slope == 1 and types == (self.source, self.source)
        return replace(following.plan(order), types=types, activation=None if is_idle else activation)

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        if self.is_gradient or (self.lrn and self.pool):
            return stages.prepare(backend, self, order)
        return super().prepare(backend, order)


class BiasedEpilogue(Epilogue):
    names = ("x", "bias")


class EpilogueGrad(Epilogue):
    names: ClassVar[tuple[str, ...]] = ("x", "grad")
    is_gradient = True


class BiasedEpilogueGrad(EpilogueGrad):
    names = ("x", "grad", "bias")
