"""Local response normalisation and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

from fastnn._core import dtypes
from fastnn._core.arguments import axes_of, flag, for_each_axis, integers, real, shown
from fastnn._core.backend import Array
from fastnn._core.dtypes import REALS_AND_BOOL, DType, Element, Kind, element_of
from fastnn._core.layout import Order, merge_axes
from fastnn._core.plans import LrnPlan
from fastnn._math.lrn import precisions
from fastnn._ops.call import Options
from fastnn._ops.local import LocalCall, Segment, with_halo

Ints = int | tuple[int, ...]


class Lrn(LocalCall):
    joins_in_turn = False

    @staticmethod
    def parse(size: Any, axis: Any, alpha: Any, beta: Any, bias: Any, by_size: Any, origin: Any, dtype: Any) -> Options:
        window = integers("size", size), integers("axis", axis), integers("origin", origin)
        norm = real("alpha", alpha), real("beta", beta), real("bias", bias), flag("norm_by_size", by_size)
        return window, norm, dtypes.requested(dtype)

    def __init__(
        self, x: Array, window: tuple[Ints, Ints, Ints], norm: tuple[float, float, float, bool], dtype: DType | None
    ) -> None:
        (size, axis, origin), (alpha, beta, bias, norm_by_size) = window, norm
        self.shape = shape = x.shape
        source = element_of("x", x.dtype, REALS_AND_BOOL)
        self.dtype = dtypes.result_dtype(dtype, dtypes.floating(x.dtype), Kind.FLOATING, Kind.FLOATING)
        self.types: tuple[Element, ...] = (source, element_of("the result", self.dtype))

        axes = axes_of(axis, len(shape))
        if not axes:
            raise ValueError("axis=() must name at least one axis")
        sizes = for_each_axis("size", size, len(axes))
        self.reach = [(0, 0)] * len(shape)  # of the window, before and after an index
        for one, length, shift in zip(axes, sizes, for_each_axis("origin", origin, len(axes)), strict=True):
            self.reach[one] = _reach(length, shift, shape[one])

        for name, value in (("alpha", alpha), ("beta", beta), ("bias", bias)):
            if not math.isfinite(value):
                raise ValueError(f"{name}={value} must be finite")
        if alpha < 0 or bias < 0 or alpha == bias == 0:
            raise ValueError(f"alpha={alpha} and bias={bias} must not be negative, nor both zero")
        self.scale, self.beta, self.bias = alpha, beta, bias
        if norm_by_size:  # exactly, since the count may be too large for a float
            numerator, denominator = alpha.as_integer_ratio()
            self.scale = numerator / (denominator * math.prod(sizes))

    def segments(self, axis: int, chunks: Sequence[int]) -> list[Segment]:
        before, after = self.reach[axis]
        if self.is_gradient:  # which reaches through two windows
            before = after = before + after
        return with_halo(chunks, before, after)

    def plan(self, order: Order) -> LrnPlan:
        merged = merge_axes(((self.shape[axis], self.reach[axis]) for axis in order), carried=(0, 0))
        narrowest = dtypes.working_float(self.types[0], self.types[-1])
        window = math.prod(before + after + 1 for before, after in self.reach)
        return LrnPlan(
            kernel="lrn_grad" if self.is_gradient else "lrn",
            types=self.types,
            axes=tuple((length, *reach) for length, reach in merged) or ((1, 0, 0),),
            scale=self.scale,
            bias=self.bias,
            beta=self.beta,
            precisions=precisions(narrowest, window, self.scale, self.bias, self.beta),
            joins_in_turn=self.joins_in_turn,
        )


class PooledLrn(Lrn):
    """An epilogue's gradient computes it again in other tiles, and must find the same maxima."""

    joins_in_turn = True


class LrnGrad(Lrn):
    names = ("x", "grad")

    def __init__(self, x: Array, grad: Array, *options: Any) -> None:
        super().__init__(x, *options)
        self.types = (self.types[0], dtypes.converted("grad", grad.dtype, self.dtype, REALS_AND_BOOL), self.types[1])
        if grad.shape != x.shape:
            raise ValueError(f"grad has shape {grad.shape}, but must have that of x: {x.shape}")


def _reach(size: int, origin: int, length: int) -> tuple[int, int]:
    if size < 1:
        raise ValueError(f"size={shown(size)} must be at least 1")
    before, after = size // 2 + origin, (size - 1) // 2 - origin
    if before < 0 or after < 0:
        raise ValueError(f"origin={shown(origin)} must leave each element inside its own window of size {shown(size)}")
    farthest = max(length - 1, 0)
    return min(before, farthest), min(after, farthest)
