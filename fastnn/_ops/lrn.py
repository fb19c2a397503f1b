"""Local response normalisation and its gradient."""

import math
from typing import Any

from fastnn._core import dtypes
from fastnn._core.arguments import flag, integers, real
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType, Kind
from fastnn._core.layout import Order
from fastnn._core.plans import LrnPlan
from fastnn._math.lrn import precisions
from fastnn._ops.call import Options
from fastnn._ops.window import Window, WindowCall


class Lrn(WindowCall):
    """With a second input, `grad`, it is the gradient."""

    @staticmethod
    def parse(size: Any, axis: Any, alpha: Any, beta: Any, bias: Any, by_size: Any, origin: Any, dtype: Any) -> Options:
        window = integers("size", size), integers("axis", axis), integers("origin", origin)
        norm = real("alpha", alpha), real("beta", beta), real("bias", bias), flag("norm_by_size", by_size)
        return window, norm, dtypes.requested(dtype)

    def check(self, x: Array, window: Window, norm: tuple[float, float, float, bool], dtype: DType | None) -> None:
        self.dtype = dtypes.result_dtype(dtype, dtypes.floating(x.dtype), Kind.FLOATING, Kind.FLOATING)
        self.set_window(x.shape, window)
        self.check_shapes(x.shape, "that of x", "grad")
        if self.is_gradient:  # which reaches through two windows
            self.halos = {axis: (sum(reach), sum(reach)) for axis, reach in enumerate(self.reach)}
        alpha, beta, bias, norm_by_size = norm
        for name, value in (("alpha", alpha), ("beta", beta), ("bias", bias)):
            if not math.isfinite(value):
                raise ValueError(f"{name}={value} must be finite")
        if alpha < 0 or bias < 0 or alpha == bias == 0:
            raise ValueError(f"alpha={alpha} and bias={bias} must not be negative, nor both zero")
        self.scale, self.beta, self.bias = alpha, beta, bias
        if norm_by_size:  # exactly, since the count may be too large for a float
            numerator, denominator = alpha.as_integer_ratio()
            self.scale = numerator / (denominator * math.prod(self.sizes))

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
        )
