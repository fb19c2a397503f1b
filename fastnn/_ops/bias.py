"""Adding a bias along some axes, and its gradient."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastnn._core import dtypes
from fastnn._core.arguments import Ints, axes_of, integers, real
from fastnn._core.backend import Array, Backend, Kernel
from fastnn._core.dtypes import ANY_KIND, NUMBERS, DType, Element, Kind, Kinds, element_of
from fastnn._core.layout import Order, compact, run_length
from fastnn._core.plans import MapPlan
from fastnn._ops.call import Options
from fastnn._ops.local import LocalCall
from fastnn._ops.reduce import Reduce


def _check_range(dtype: DType, bias: Array) -> None:
    bias = compact(bias)
    limits, lowest, highest = np.iinfo(dtype), int(bias.min()), int(bias.max())
    if lowest < limits.min or highest > limits.max:
        raise ValueError(f"bias runs from {lowest} to {highest}, but must fit the result's dtype, {dtype}")


class BiasAdd(LocalCall):
    """The engine's channels are all of x's axes from the bias's outermost in memory to its innermost.

    So a bias on the axes (3, 1) of an x in C order is viewed as (1, 2, 3), and broadcast along 2.
    A scale is a third input, or else a number: the `factor`.
    """

    names = ("x", "bias")
    elementwise = True

    @staticmethod
    def parse(axis: Any, dtype: Any, factor: Any) -> Options:
        return integers("axis", axis), dtypes.requested(dtype), None if factor is None else real("scale", factor)

    def kinds(self, name: str) -> Kinds:
        return {"x": NUMBERS, "bias": ANY_KIND}.get(name, super().kinds(name))

    def check(self, x: Array, axis: Ints, dtype: DType | None, factor: float | None) -> None:
        self.shape, self.dtype = x.shape, dtypes.result_dtype(dtype, x.dtype, self.source.kind)
        self.axes, self.factor = axes_of(axis, len(x.shape)), factor
        with_axes = [name for name, one in self.inputs.items() if name == "bias" or (name == "scale" and one.shape)]
        self.check_shapes(tuple(x.shape[one] for one in self.axes), "the lengths of x along axis", *with_axes)
        bias, kind = self.inputs["bias"], element_of("the result", self.dtype).kind
        if ("scale" in self.names or factor is not None) and kind != Kind.FLOATING:
            raise TypeError(f"scale needs a floating result, but that has dtype {self.dtype}; name another with dtype=")
        if 0 in bias.shape:  # an empty list has no dtype worth the name
            return
        if element_of("bias", bias.dtype).kind > kind:
            raise TypeError(
                f"bias has dtype {bias.dtype}, but must not be of a higher kind than the result's {self.dtype} "
                "(bool < integer < floating < complex)"
            )
        if kind == Kind.INTEGER and not np.can_cast(bias.dtype, self.dtype):
            self.check_values = partial(_check_range, self.dtype)

    def channel_axes(self, order: Order) -> Order:
        places = sorted(map(order.index, self.axes))
        return order[places[0] : places[-1] + 1] if places else ()

    def plan(self, order: Order) -> MapPlan:
        source, *per_channel, result = self.types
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
        return MapPlan("map", self.types, formula, work, result, len(per_channel), channels, inner, factor)

    def prepare(self, backend: Backend, order: Order) -> Kernel:
        kernel, axes = super().prepare(backend, order), self.channel_axes(order)
        if all(len(self.inputs[name].shape) == 1 for name in self.names[1:]):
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


class BiasAddGrad(Reduce):
    names = ("grad",)
    honours_masks = False

    @staticmethod
    def parse(axis: Any, dtype: Any) -> Options:  # type: ignore[override]
        return integers("axis", axis), dtypes.requested(dtype)

    def kinds(self, name: str) -> Kinds:
        return NUMBERS

    def check(self, grad: Array, axis: Ints, dtype: DType | None) -> None:  # type: ignore[override]
        result, kept = dtypes.result_dtype(dtype, grad.dtype, self.source.kind), axes_of(axis, len(grad.shape))
        super().check(grad, "sum", tuple(set(range(len(grad.shape))) - set(kept)), False, result)
        self.result_axes, self.shape = list(kept), tuple(grad.shape[one] for one in kept)
