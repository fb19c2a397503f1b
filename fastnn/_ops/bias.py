"""Adding a bias along some axes, and its gradient."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Shape, axes_of, integers, real
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import NUMBERS, DType, Element, Kind, element_of
from fastnn._core.layout import Order, compact
from fastnn._core.plans import MapPlan
from fastnn._ops.call import Options
from fastnn._ops.local import LocalCall, Tile
from fastnn._ops.reduce import Reduce


def one_axis(axis: int | tuple[int, ...], rank: int) -> int:
    axes = axes_of(axis, rank)
    if len(axes) != 1:
        raise ValueError(f"axis={axis} must name exactly one axis")
    return axes[0]


def run_length(shape: Shape, axis: int, order: Order) -> int:
    """How many adjacent elements have one index along the axis."""
    return math.prod(shape[inner] for inner in order[order.index(axis) + 1 :])


def _check_range(dtype: DType, bias: Array) -> None:
    bias = compact(bias)
    limits, lowest, highest = np.iinfo(dtype), int(bias.min()), int(bias.max())
    if lowest < limits.min or highest > limits.max:
        raise ValueError(f"bias runs from {lowest} to {highest}, but must fit the result's dtype, {dtype}")


def per_channel(name: str, values: Array, lengths: Shape, result: DType) -> Element:
    """Checks an operand with one value for each index of some axes."""
    if values.shape != lengths:
        raise ValueError(f"{name} has shape {values.shape}, but must have the lengths of x along axis: {lengths}")
    # An empty list has no dtype worth the name.
    return dtypes.converted(name, values.dtype, result) if all(lengths) else element_of("the result", result)


class BiasAdd(LocalCall):
    """The engine's channels are all of x's axes from the bias's outermost in memory to its innermost.

    So a bias on the axes (3, 1) of an x in C order is viewed as (1, 2, 3), and broadcast along 2.
    """

    names: ClassVar[tuple[str, ...]] = ("x", "bias")
    elementwise = True

    @staticmethod
    def parse(axis: Any, dtype: Any, factor: Any = None) -> Options:
        return integers("axis", axis), dtypes.requested(dtype), None if factor is None else real("scale", factor)

    def __init__(self, x: Array, bias: Array, *scales_and_options: Any) -> None:
        *scales, axis, dtype, self.factor = scales_and_options
        source = element_of("x", x.dtype, NUMBERS)
        self.shape, self.dtype = x.shape, dtypes.result_dtype(dtype, x.dtype, source.kind)
        self.axes, result = axes_of(axis, len(x.shape)), element_of("the result", self.dtype)
        lengths = tuple(x.shape[one] for one in self.axes)
        types = [source, per_channel("bias", bias, lengths, self.dtype)]
        if (scales or self.factor is not None) and result.kind != Kind.FLOATING:
            raise TypeError(f"scale needs a floating result, but that has dtype {self.dtype}; name another with dtype=")
        types += [per_channel("scale", scale, lengths if scale.shape else (), self.dtype) for scale in scales]
        self.types, self.ranks = (*types, result), [len(one.shape) for one in (bias, *scales)]
        if result.kind == Kind.INTEGER and all(lengths) and not np.can_cast(bias.dtype, self.dtype):
            self.check_values = partial(_check_range, self.dtype)

    def reads(self, tile: Tile, order: Sequence[int]) -> list[list[range]]:
        own = [tile[axis].positions for axis in self.axes]
        return [[tile[axis].positions for axis in order], *(own[:rank] for rank in self.ranks)]

    def channel_axes(self, order: Order) -> Order:
        places = sorted(map(order.index, self.axes))
        return order[places[0] : places[-1] + 1] if places else ()

    def plan(self, order: Order) -> MapPlan:
        source, *_, result = self.types
        work = result if result.kind == Kind.INTEGER else dtypes.working_float(source, result)
        if result.kind == Kind.COMPLEX:
            work = Element.COMPLEX64 if work == Element.FLOAT32 else Element.COMPLEX128
        axes = self.channel_axes(order)
        channels = math.prod(self.shape[axis] for axis in axes)
        inner = run_length(self.shape, axes[-1], order) if axes else math.prod(self.shape)
        formula, factor = "BiasScale" if "scale" in self.names else "Bias", 0.0
        if self.factor is not None:
            with np.errstate(over="ignore"):
                formula, factor = "BiasFactor", float(self.dtype.type(self.factor))
        return MapPlan("map", self.types, formula, work, result, len(self.ranks), channels, inner, factor)

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        kernel, axes = super().prepare(backend, order), self.channel_axes(order)
        if set(self.ranks) == {1}:
            return kernel
        # An operand of x's rank arrives with its axes in this order too.
        given = [self.axes[one] for one in order] if len(self.axes) == len(order) else self.axes
        in_order = [given.index(axis) for axis in axes if axis in given]
        with_gaps = tuple(slice(None) if axis in given else None for axis in axes)
        shape = tuple(self.shape[axis] for axis in axes)

        def by_channel(values: Array) -> Array:
            values = values.transpose(in_order)[with_gaps] if values.ndim else values
            return values if values.shape == shape else np.broadcast_to(values, shape)

        return lambda x, *others: kernel(x, *map(by_channel, others[:-1]), others[-1])


class BiasAddScaled(BiasAdd):
    names = ("x", "bias", "scale")


class BiasAddGrad(Reduce):
    names = ("grad",)
    honours_masks = False

    @staticmethod
    def parse(axis: Any, dtype: Any) -> Options:  # type: ignore[override]
        return integers("axis", axis), dtypes.requested(dtype)

    def __init__(self, grad: Array, axis: int | tuple[int, ...], dtype: DType | None) -> None:
        result = dtypes.result_dtype(dtype, grad.dtype, element_of("grad", grad.dtype, NUMBERS).kind)
        kept = axes_of(axis, len(grad.shape))
        super().__init__(grad, "sum", tuple(set(range(len(grad.shape))) - set(kept)), False, result)
        self.result_axes, self.shape = list(kept), tuple(grad.shape[one] for one in kept)
