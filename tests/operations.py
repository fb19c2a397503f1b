"""One call of every operation, for tests of the rules that they all keep."""

import hashlib
import re

import arrays as ar
import numpy as np
from arrays import random

import fastnn

REDUCTIONS = [name for name in fastnn.__all__ if name.startswith("reduce_") and name != "reduce_quantile"]
MOVING = [name for name in fastnn.__all__ if name.startswith("moving_")]
PAIRS = ["reduce_minmax", "reduce_moments"]  # test_statistics.py has the rules for these


def dtypes_of(reduction):
    return ar.FLOATS + ar.INTEGERS + ar.BOOL + ar.COMPLEX * (not re.search("min|max|median|logsumexp", reduction))


def suited_to(name):
    """Makes random values into ones whose result is not a foregone conclusion."""

    def transform(values):
        if name in ("reduce_all", "reduce_any"):
            rare = np.random.default_rng(0).random(values.shape) < 2 / max(values.shape, default=1)
            return np.where(
                rare == (name == "reduce_any"), values, -values * 0 if values.dtype != bool else False
            ).astype(values.dtype)
        if name == "reduce_prod" and values.dtype.kind != "b":
            return (
                values | values.dtype.type(1) if values.dtype.kind in "iu" else (1 + values / 64).astype(values.dtype)
            )
        return values

    return transform


def regions_for(shape):
    return fastnn.fractional_regions(shape, 1.4, axis=(1, -1), overlapping=True, rng=0)


def spreading_regions(shape):
    """Regions that pool some larger array to `shape`."""
    return fastnn.Regions([np.arange(shape[a] + 1) * 3 // 2 for a in (1, -1)], axis=(1, -1), overlapping=True)


# For an array of rank 4 or more: the arguments and the keywords.
OPERATIONS = {
    "lrn": lambda x: ([x], {"axis": 1, "alpha": 1.0}),
    "lrn_grad": lambda x: ([random(x.shape, x.dtype, 1), x], {"axis": (1, -1), "size": 3, "alpha": 1.0}),
    "bias_add": lambda x: ([x, random(x.shape[1], x.dtype, 1)], {"axis": 1}),
    "bias_add_grad": lambda x: ([x], {"axis": 1}),
    "fractional_max_pool": lambda x: ([x, regions_for(x.shape)], {}),
    "fractional_max_pool_grad": lambda x: (
        [random(regions_for(x.shape).output_shape(x.shape), x.dtype, 1), x, regions_for(x.shape)],
        {},
    ),
    "epilogue": lambda x: (
        [x, random(x.shape[2], x.dtype, 1)],
        {"axis": 2, "negative_slope": 0.25, "regions": regions_for(x.shape)},
    ),
    "fractional_avg_pool": lambda x: ([x, regions_for(x.shape)], {}),
    "fractional_avg_pool_grad": lambda x: ([x, spreading_regions(x.shape)], {}),
} | {name: lambda x: ([x], {"axis": 2}) for name in REDUCTIONS if name not in PAIRS}
OPERATIONS["reduce_var"] = lambda x: ([x], {"axis": 2, "skipna": True})
OPERATIONS["reduce_std"] = lambda x: ([x], {"axis": 2, "weights": np.arange(x.shape[-1]) % 3 + 0.5})
OPERATIONS["reduce_quantile"] = lambda x: ([x], {"q": 0.3, "axis": 2, "method": "midpoint"})
OPERATIONS |= {name: lambda x: ([x], {"size": 5, "axis": 1}) for name in ("moving_sum", "moving_min")}
OPERATIONS |= {name: lambda x: ([x], {"size": 3, "axis": (1, -1)}) for name in ("moving_mean", "moving_max")}
OPERATIONS |= {
    "layer_norm": lambda x: ([x, *(random(x.shape[-1], x.dtype, seed) for seed in (1, 2))], {"axis": (1, -1)}),
    "rms_norm": lambda x: ([x], {"axis": -1, "eps": 1}),
    "softmax": lambda x: ([x], {"axis": 2, "where": np.arange(x.shape[-1]) != 1}),
    "log_softmax": lambda x: ([x], {"axis": 1}),
    "softmax_grad": lambda x: ([random(x.shape, x.dtype, 1), x], {"axis": -1}),
    "log_softmax_grad": lambda x: ([random(x.shape, x.dtype, 1), x], {"axis": 0}),
}
OPERATIONS["moving_var"] = lambda x: ([x], {"size": 4, "axis": 2})
OPERATIONS["moving_std"] = lambda x: ([x], {"size": 19, "axis": -1, "skipna": True})


def taking(dtype):
    return [name for name in OPERATIONS if name != "epilogue" or np.dtype(dtype) in ar.FLOATS]


def bind(name, x, put=lambda array: array):
    """The operation on x, as a function of further keywords. Other operands are put on the device."""
    arguments, keywords = OPERATIONS[name](x)
    arguments = [put(a) if isinstance(a, np.ndarray) and a is not x else a for a in arguments]
    keywords = {key: put(a) if isinstance(a, np.ndarray) else a for key, a in keywords.items()}
    return lambda **more: getattr(fastnn, name)(*arguments, **keywords, **more)


def digest(shape=(6, 50, 41, 67)):
    """Of the bits of every operation's result, for comparing processes."""
    x = random(shape)
    return hashlib.sha256(b"".join(bind(name, x)().tobytes() for name in OPERATIONS)).hexdigest()
