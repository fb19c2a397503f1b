"""Local response normalisation and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

from fastnn._core import dtypes
from fastnn._core.arguments import flag, integers, real
from fastnn._core.backend import Array
from fastnn._core.dtypes import REALS_AND_BOOL, DType, Element, Kind, element_of
from fastnn._core.layout import Order
from fastnn._core.plans import LrnPlan
from fastnn._math.lrn import precisions
from fastnn._ops.call import Options
from fastnn._ops.local import Segment, with_halo
from fastnn._ops.window import Ints, WindowCall


class Lrn(WindowCall):
    joins_in_turn = False

    @staticmethod
    def parse(size: Any, axis: Any, alpha: Any, beta: Any, bias: Any, by_size: Any, origin: Any, dtype: Any) -> Options:
        window = integers("size", size), integers("axis", axis), integers("origin", origin)
        norm = real("alpha", alpha), real("beta", beta), real("bias", bias), flag("norm_by_size", by_size)
        return window, norm, dtypes.requested(dtype)

    def __init__(
        self, x: Array, window: tuple[Ints, Ints, Ints], norm: tuple[float, float, float, bool], dtype: DType | None
    ) -> None:
        self.shape, (alpha, beta, bias, norm_by_size) = x.shape, norm
        source = element_of("x", x.dtype, REALS_AND_BOOL)
        self.dtype = dtypes.result_dtype(dtype, dtypes.floating(x.dtype), Kind.FLOATING, Kind.FLOATING)
        self.types: tuple[Element, ...] = (source, element_of("the result", self.dtype))

        self.set_window(*window)
        for name, value in (("alpha", alpha), ("beta", beta), ("bias", bias)):
            if not math.isfinite(value):
                raise ValueError(f"{name}={value} must be finite")
        if alpha < 0 or bias < 0 or alpha == bias == 0:
            raise ValueError(f"alpha={alpha} and bias={bias} must not be negative, nor both zero")
        self.scale, self.beta, self.bias = alpha, beta, bias
        if norm_by_size:  # exactly, since the count may be too large for a float
            numerator, denominator = alpha.as_integer_ratio()
            self.scale = numerator / (denominator * math.prod(self.sizes))

    def segments(self, axis: int, chunks: Sequence[int]) -> list[Segment]:
        before, after = self.reach[axis]
        if self.is_gradient:  # which reaches through two windows
            before = after = before + after
        return with_halo(chunks, before, after)

    def plan(self, order: Order) -> LrnPlan:
        narrowest = dtypes.working_float(self.types[0], self.types[-1])
        return LrnPlan(
            kernel="lrn_grad" if self.is_gradient else "lrn",
            types=self.types,
            axes=self.merged_axes(order),
            scale=self.scale,
            bias=self.bias,
            beta=self.beta,
            precisions=precisions(narrowest, self.terms, self.scale, self.bias, self.beta),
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
