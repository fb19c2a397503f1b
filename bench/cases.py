"""What is timed: layers of well-known networks, and shapes that other libraries find awkward."""

import math
from typing import Any, NamedTuple

import numpy as np

import fastnn


class Case(NamedTuple):
    operation: str
    label: str
    shape: tuple[int, ...]
    options: dict[str, Any]  # for `where`, `weights` and `scale`, the shape
    dtype: str = "float32"
    view: tuple[Any, ...] = ()  # the operation sees this part of an array of `shape`

    def __str__(self) -> str:
        return f"{self.operation.removeprefix('fractional_')} {self.label}"

    def random(self, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """LRN gets activations as large as a trained network's, and a product factors that keep it in range."""
        values = np.random.default_rng(0).standard_normal(shape or self.shape, np.float32)
        if self.operation.startswith("lrn") or self.dtype.startswith("uint"):
            values = np.clip(values * 100, 0, 255)
        elif self.operation == "reduce_prod":
            values = 1 + values / 1000
        if self.options.get("skipna"):
            values[values > 1.28] = np.nan  # a tenth
        return values.astype(self.dtype)[() if shape else self.view]

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Of the fastnn function."""
        x = self.random()
        if "pool" in self.operation:
            regions = fastnn.fractional_regions(self.shape, rng=0, **self.options)
            grads = [self.random(regions.output_shape(self.shape))] * self.operation.endswith("grad")
            if self.operation == "fractional_max_pool_grad":
                _, winners = fastnn.fractional_max_pool(x, regions, return_winners=True)
                return [*grads, None, regions], {"winners": winners}
            return [*(grads or [x]), regions], {}
        options = dict(self.options)
        if "epilogue" in self.operation:
            pooled, overlapping = (2, 3) if options["axis"] == 1 else (1, 2), options.pop("overlapping")
            options["regions"] = fastnn.regular_regions(self.shape, 2, axis=pooled, overlapping=overlapping)
            grads = [self.random(options["regions"].output_shape(self.shape))] * self.operation.endswith("grad")
            bias = self.random((self.shape[options["axis"]],))
            if grads:
                options["winners"] = fastnn.epilogue(x, bias, **options, return_winners=True)[1]
            return [*grads, x, bias], options
        if self.normalises():
            shapes = [options.pop("scale")] * (2 if "layer" in self.operation else 1) if "scale" in options else []
            return [*[self.random()] * self.operation.endswith("grad"), x, *map(self.random, shapes)], options
        if "where" in options:
            options["where"] = self.random(options["where"]) > 0
        if "weights" in options:
            options["weights"] = abs(self.random(options["weights"]))
            options["weights"][np.isnan(options["weights"])] = 1
        if "scale" in options:
            options["scale"] = self.random(options["scale"]).astype("f4") + 1
        if self.operation == "bias_add":
            return [x, self.random((self.shape[options["axis"]],)).astype(options.get("dtype", self.dtype))], options
        return [self.random(), x] if self.operation == "lrn_grad" else [x], options

    def normalises(self) -> bool:
        return self.operation.removesuffix("_grad") in ("layer_norm", "rms_norm", "softmax", "log_softmax")

    def reduced_axes(self) -> tuple[int, ...]:
        axes, axis = range(len(self.shape)), self.options["axis"]
        if self.operation == "bias_add_grad":
            return tuple(other for other in axes if other != axes[axis])
        return tuple(axes) if axis is None else axis

    def grown_to(self, size: int) -> "Case":
        """With an axis long enough for x to have `size` bytes. A stack keeps its depth, and its weights."""
        shape = list(self.shape)
        is_stack = self.options["axis"] == (0,) and (shape[0] <= 1000 or "weights" in self.options)
        shape[is_stack] *= math.ceil(size / math.prod(shape) / np.dtype(self.dtype).itemsize)
        return self._replace(shape=tuple(shape))


NCHW_POOL = {"ratio": math.sqrt(2), "axis": (2, 3), "overlapping": True}
NHWC_POOL = NCHW_POOL | {"axis": (1, 2)}
TRAILING = {"origin": "trailing"}
ALEXNET_BLOCK, VGG_BLOCK = {"lrn": {}, "overlapping": True}, {"lrn": None, "overlapping": False}  # of stride 2

CASES = [
    Case("lrn", "AlexNet NCHW", (16, 96, 55, 55), {"axis": 1}),
    Case("lrn", "AlexNet NHWC", (16, 55, 55, 96), {"axis": -1}),
    Case("lrn", "GoogLeNet, batch 1", (1, 192, 56, 56), {"axis": 1}),
    Case("lrn", "beta 0.6", (16, 256, 27, 27), {"axis": 1, "beta": 0.6}),
    Case("lrn", "20 channels NHWC", (64, 32, 32, 20), {"axis": -1}),
    Case("lrn", "size 11 NHWC", (16, 28, 28, 256), {"axis": -1, "size": 11, "beta": 0.5}),
    Case("lrn", "5 x 5 box", (16, 32, 64, 64), {"axis": (2, 3)}),
    Case("lrn", "float16 NHWC", (16, 55, 55, 96), {"axis": -1}, "float16"),
    Case("lrn", "tiny", (1, 16, 4, 4), {"axis": 1}),
    Case("lrn_grad", "AlexNet NCHW", (16, 96, 55, 55), {"axis": 1}),
    Case("lrn_grad", "AlexNet NHWC", (16, 55, 55, 96), {"axis": -1}),
    Case("bias_add", "ResNet NCHW", (16, 128, 56, 56), {"axis": 1}),
    Case("bias_add", "ResNet NHWC", (16, 56, 56, 128), {"axis": -1}),
    Case("bias_add", "RGB frames", (4, 480, 640, 3), {"axis": -1}),
    Case("bias_add", "uint8 frames, scaled", (4, 480, 640, 3), {"axis": -1, "scale": (3,), "dtype": "f4"}, "uint8"),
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
    Case("epilogue", "AlexNet NCHW", (16, 96, 55, 55), {"axis": 1} | ALEXNET_BLOCK),
    Case("epilogue", "AlexNet NHWC", (16, 55, 55, 96), {"axis": -1} | ALEXNET_BLOCK),
    Case("epilogue", "VGG NCHW", (8, 64, 112, 112), {"axis": 1} | VGG_BLOCK),
    Case("epilogue_grad", "AlexNet NCHW", (16, 96, 55, 55), {"axis": 1} | ALEXNET_BLOCK),
    Case("epilogue_grad", "VGG NHWC", (8, 112, 112, 64), {"axis": -1} | VGG_BLOCK),
    Case("layer_norm", "768", (8192, 768), {"axis": -1, "scale": (768,)}),
    Case("layer_norm", "groups NCHW", (16, 32, 4, 56, 56), {"axis": (2, 3, 4), "scale": (32, 4, 1, 1)}),
    Case("layer_norm", "batch NCHW", (32, 64, 56, 56), {"axis": (0, 2, 3), "scale": (64, 1, 1)}),
    Case("layer_norm", "batch NHWC", (32, 56, 56, 64), {"axis": (0, 1, 2), "scale": (64,)}),
    Case("layer_norm_grad", "768", (8192, 768), {"axis": -1, "scale": (768,)}),
    Case("rms_norm", "4096", (1536, 4096), {"axis": -1, "scale": (4096,)}),
    Case("rms_norm", "float16", (1536, 4096), {"axis": -1, "scale": (4096,)}, "float16"),
    Case("softmax", "attention", (24, 512, 512), {"axis": -1}),
    Case("softmax", "10 classes", (600_000, 10), {"axis": -1}),
    Case("softmax", "channels", (4, 21, 256, 256), {"axis": 1}),
    Case("softmax_grad", "attention", (24, 512, 512), {"axis": -1}),
    Case("log_softmax", "vocabulary", (128, 50_257), {"axis": -1}),
    Case("reduce_logsumexp", "10 classes", (1_000_000, 10), {"axis": (1,)}),
    Case("reduce_sum", "one long vector", (20_000_000,), {"axis": None}),
    Case("reduce_sum", "rows", (4000, 5000), {"axis": (1,)}),
    Case("reduce_sum", "columns", (4000, 5000), {"axis": (0,)}),
    Case("reduce_sum", "short rows", (4_000_000, 3), {"axis": (1,)}),
    Case("reduce_sum", "narrow columns", (4_000_000, 3), {"axis": (0,)}),
    Case("reduce_sum", "five rows", (5, 2_000_000), {"axis": (0,)}),
    Case("reduce_sum", "alternating", (40, 50, 60, 70), {"axis": (1, 3)}),
    Case("reduce_sum", "tiny", (10, 12), {"axis": (0,)}),
    Case("reduce_mean", "7 x 7 planes", (48, 2048, 7, 7), {"axis": (2, 3)}),
    Case("reduce_mean", "uint8 RGB frames", (16, 480, 640, 3), {"axis": (0, 1, 2)}, "uint8"),
    Case("reduce_prod", "columns", (4000, 5000), {"axis": (0,)}),
    Case("reduce_sum", "a crop", (64, 512, 512), {"axis": (1, 2)}, view=np.s_[:, 32:-32, 32:-32]),
    Case("reduce_max", "one colour", (16, 480, 640, 3), {"axis": (1, 2)}, view=np.s_[..., 1]),
    Case("reduce_max", "rows", (4000, 5000), {"axis": (1,)}),
    Case("reduce_max", "columns", (4000, 5000), {"axis": (0,)}),
    Case("reduce_var", "rows", (4000, 5000), {"axis": (1,)}),
    Case("reduce_std", "image stack", (64, 512, 512), {"axis": (0,)}),
    Case("reduce_std", "float64 columns", (4000, 2500), {"axis": (0,)}, "float64"),
    Case("reduce_moments", "NCHW", (32, 64, 56, 56), {"axis": (0, 2, 3)}),
    Case("reduce_moments", "uint8 RGB frames", (16, 480, 640, 3), {"axis": (0, 1, 2)}, "uint8"),
    Case("reduce_minmax", "one long vector", (20_000_000,), {"axis": None}),
    Case("reduce_argmax", "rows", (16000, 1000), {"axis": (1,)}),
    Case("reduce_argmin", "columns", (20, 500_000), {"axis": (0,)}),
    Case("reduce_mean", "skipping NaN", (365, 180, 256), {"axis": (0,), "skipna": True}),
    Case("reduce_std", "skipping NaN", (365, 180, 256), {"axis": (1, 2), "skipna": True}),
    Case("reduce_mean", "with a mask", (365, 180, 256), {"axis": (1, 2), "where": (180, 256)}),
    Case(
        "reduce_mean", "weighted, skipping NaN", (365, 180, 256), {"axis": (1, 2), "skipna": True, "weights": (180, 1)}
    ),
    Case("reduce_var", "weighted float64 columns", (4000, 2500), {"axis": (0,), "weights": (4000, 1)}, "float64"),
    Case("reduce_median", "25 frames", (25, 640, 640), {"axis": (0,)}),
    Case("reduce_median", "100 uint16 frames", (100, 320, 320), {"axis": (0,)}, "uint16"),
    Case("reduce_median", "rows", (8000, 1000), {"axis": (1,)}),
    Case("reduce_median", "float64 table", (300_000, 20), {"axis": (0,)}, "float64"),
    Case("reduce_quantile", "three, skipping NaN", (730, 60, 90), {"q": (0.1, 0.5, 0.9), "axis": (0,), "skipna": True}),
    Case("reduce_quantile", "99 of a long vector", (8_000_000,), {"q": tuple(np.arange(1, 100) / 100), "axis": None}),
    Case("moving_mean", "31 days, skipping NaN", (730, 90, 120), {"size": 31, "axis": 0, "skipna": True} | TRAILING),
    Case("moving_sum", "float64 rows", (500, 8000), {"size": 50, "axis": 1} | TRAILING, "float64"),
    Case("moving_std", "rows", (1000, 8000), {"size": 21, "axis": 1} | TRAILING),
    Case("moving_var", "float64 table", (200_000, 20), {"size": 250, "axis": 0, "skipna": True} | TRAILING, "float64"),
    Case("moving_max", "one float64 series", (4_000_000,), {"size": 1000, "axis": 0} | TRAILING, "float64"),
    Case("moving_mean", "31 x 31 box", (2000, 2000), {"size": 31, "axis": (0, 1)}),
    Case("moving_max", "15 x 15 box", (2000, 2000), {"size": 15, "axis": (0, 1)}),
    Case("moving_min", "uint8 5 x 5 box", (2000, 2000), {"size": 5, "axis": (0, 1)}, "uint8"),
]
