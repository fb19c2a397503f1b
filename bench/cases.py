"""What is timed: layers of well-known networks, and shapes that other libraries find awkward."""

import math
from typing import Any, NamedTuple

import numpy as np

import fastnn


class Case(NamedTuple):
    operation: str
    label: str
    shape: tuple[int, ...]
    options: dict[str, Any]
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.operation.removeprefix('fractional_')} {self.label}"

    def random(self, shape: tuple[int, ...] | None = None) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(shape or self.shape, np.float32).astype(self.dtype)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Of the fastnn function."""
        x = self.random()
        if "pool" in self.operation:
            regions = fastnn.fractional_regions(self.shape, rng=0, **self.options)
            grads = [self.random(regions.output_shape(self.shape))] * self.operation.endswith("grad")
            return [*grads, *[x] * (self.operation != "fractional_avg_pool_grad"), regions], {}
        if self.operation == "bias_add":
            return [x, self.random((self.shape[self.options["axis"]],))], self.options
        return [self.random(), x] if self.operation == "lrn_grad" else [x], self.options

    def reduced_axes(self) -> tuple[int, ...]:
        axes, axis = range(len(self.shape)), self.options["axis"]
        if self.operation == "bias_add_grad":
            return tuple(other for other in axes if other != axes[axis])
        return tuple(axes) if axis is None else axis

    def grown_to(self, size: int) -> "Case":
        """With a first axis long enough for x to have `size` bytes."""
        times = math.ceil(size / math.prod(self.shape) / np.dtype(self.dtype).itemsize)
        return self._replace(shape=(self.shape[0] * times, *self.shape[1:]))


NCHW_POOL = {"ratio": math.sqrt(2), "axis": (2, 3), "overlapping": True}
NHWC_POOL = NCHW_POOL | {"axis": (1, 2)}

CASES = [
    Case("lrn", "AlexNet NCHW", (16, 96, 55, 55), {"axis": 1}),
    Case("lrn", "AlexNet NHWC", (16, 55, 55, 96), {"axis": -1}),
    Case("lrn", "GoogLeNet, batch 1", (1, 192, 56, 56), {"axis": 1}),
    Case("lrn", "GoogLeNet, batch 1, alpha 1", (1, 192, 56, 56), {"axis": 1, "alpha": 1.0}),
    Case("lrn", "beta 0.6", (16, 256, 27, 27), {"axis": 1, "beta": 0.6}),
    Case("lrn", "beta 0.6, alpha 1", (16, 256, 27, 27), {"axis": 1, "beta": 0.6, "alpha": 1.0}),
    Case("lrn", "size 11 NHWC", (16, 28, 28, 256), {"axis": -1, "size": 11, "beta": 0.5}),
    Case("lrn", "5 x 5 box", (16, 32, 64, 64), {"axis": (2, 3)}),
    Case("lrn", "float16 NHWC", (16, 55, 55, 96), {"axis": -1}, "float16"),
    Case("lrn", "tiny", (1, 16, 4, 4), {"axis": 1}),
    Case("lrn_grad", "AlexNet NCHW", (16, 96, 55, 55), {"axis": 1}),
    Case("lrn_grad", "AlexNet NHWC", (16, 55, 55, 96), {"axis": -1}),
    Case("bias_add", "ResNet NCHW", (16, 128, 56, 56), {"axis": 1}),
    Case("bias_add", "ResNet NHWC", (16, 56, 56, 128), {"axis": -1}),
    Case("bias_add", "RGB frames", (4, 480, 640, 3), {"axis": -1}),
    Case("bias_add_grad", "ResNet NCHW", (16, 128, 56, 56), {"axis": 1}),
    Case("bias_add_grad", "ResNet NHWC", (16, 56, 56, 128), {"axis": -1}),
    Case("bias_add_grad", "RGB frames", (4, 480, 640, 3), {"axis": -1}),
    Case("bias_add_grad", "float16", (4096, 2048), {"axis": -1}, "float16"),
    Case("fractional_max_pool", "NCHW", (16, 96, 60, 60), NCHW_POOL),
    Case("fractional_max_pool", "NHWC", (16, 60, 60, 96), NHWC_POOL),
    Case("fractional_max_pool", "RGB frames", (4, 480, 640, 3), NHWC_POOL),
    Case("fractional_max_pool_grad", "NCHW", (16, 96, 60, 60), NCHW_POOL),
    Case("fractional_max_pool_grad", "NHWC", (16, 60, 60, 96), NHWC_POOL),
    Case("fractional_avg_pool", "NHWC", (16, 60, 60, 96), NHWC_POOL),
    Case("fractional_avg_pool_grad", "NHWC", (16, 60, 60, 96), NHWC_POOL),
    Case("reduce_sum", "one long vector", (20_000_000,), {"axis": None}),
    Case("reduce_sum", "rows", (4000, 5000), {"axis": (1,)}),
    Case("reduce_sum", "columns", (4000, 5000), {"axis": (0,)}),
    Case("reduce_sum", "short rows", (4_000_000, 3), {"axis": (1,)}),
    Case("reduce_sum", "narrow columns", (4_000_000, 3), {"axis": (0,)}),
    Case("reduce_sum", "five rows", (5, 2_000_000), {"axis": (0,)}),
    Case("reduce_sum", "alternating", (40, 50, 60, 70), {"axis": (1, 3)}),
    Case("reduce_sum", "tiny", (10, 12), {"axis": (0,)}),
    Case("reduce_mean", "7 x 7 planes", (48, 2048, 7, 7), {"axis": (2, 3)}),
    Case("reduce_max", "rows", (4000, 5000), {"axis": (1,)}),
    Case("reduce_max", "columns", (4000, 5000), {"axis": (0,)}),
]
