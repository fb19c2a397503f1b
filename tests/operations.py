"""One call of every operation, for tests of the rules that they all keep."""

import hashlib

import numpy as np
from arrays import random

import fastnn


def regions_for(shape):
    return fastnn.fractional_regions(shape, 1.4, axis=(1, -1), overlapping=True, rng=0)


def spreading_regions(shape):
    """Regions that pool some larger array to `shape`."""
    return fastnn.Regions([np.arange(shape[a] + 1) * 3 // 2 for a in (1, -1)], axis=(1, -1), overlapping=True)


# For an array of rank 3 or more: the arguments and the keywords.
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
    "fractional_avg_pool": lambda x: ([x, regions_for(x.shape)], {}),
    "fractional_avg_pool_grad": lambda x: ([x, spreading_regions(x.shape)], {}),
} | {name: lambda x: ([x], {"axis": 2}) for name in fastnn.__all__ if name.startswith("reduce_")}


def bind(name, x, put=lambda array: array):
    """The operation on x, as a function of further keywords. Other operands are put on the device."""
    arguments, keywords = OPERATIONS[name](x)
    arguments = [put(a) if isinstance(a, np.ndarray) and a is not x else a for a in arguments]
    return lambda **more: getattr(fastnn, name)(*arguments, **keywords, **more)


def digest(shape=(6, 50, 41, 67)):
    """Of the bits of every operation's result, for comparing processes."""
    x = random(shape)
    return hashlib.sha256(b"".join(bind(name, x)().tobytes() for name in OPERATIONS)).hexdigest()
