"""What a call must have meant, if it accepted its arguments: `verify` functions for hostile.check."""

import math
from fractions import Fraction

import numpy as np
from arrays import exact
from hostile import assert_close, integers, values

from fastnn import Regions
from fastnn import _reference as reference
from fastnn._arguments import as_tuple, for_each_axis


def converted(result, dtype):
    assert dtype is None or np.asarray(result).dtype == np.dtype(dtype).newbyteorder("=")
    return np.asarray(result).dtype


def lrn(result, x, size, axis, alpha, beta, bias, norm_by_size=True, origin=0, dtype=None, grad=None):
    size, axis, x, dtype = integers(size), integers(axis), exact(values(x)), converted(result, dtype)
    count = math.prod(for_each_axis("size", size, len(as_tuple(axis)))) if norm_by_size else 1
    options = {
        "axis": axis,
        "origin": integers(origin),
        "beta": float(beta),
        "bias": float(bias),
        "norm_by_size": False,
    }
    options["alpha"] = np.longdouble(float(Fraction(float(alpha)) / count))
    exponent = max(abs(float(beta)), 1)
    if grad is None:
        return assert_close(result, reference.lrn(x, size, **options), exponent=exponent)
    grad = exact(values(grad).astype(dtype))
    expected = reference.lrn_grad(grad, x, size, **options)
    own = grad * reference._norm_and_power(x, size, **options)[2]
    assert_close(result, expected, abs(own) + abs(expected - own), exponent)


def wide(array, dtype):
    return values(array).astype(dtype) if dtype.kind in "biu" else exact(values(array))


def bias_add(result, x, bias, axis, dtype=None):
    dtype, (axis,) = converted(result, dtype), as_tuple(integers(axis))
    assert_close(result, reference.bias_add(wide(x, dtype), wide(values(bias).astype(dtype), dtype), axis=axis))


def bias_add_grad(result, grad, axis, dtype=None):
    dtype, (axis,) = converted(result, dtype), as_tuple(integers(axis))
    assert_close(result, reference.bias_add_grad(wide(grad, dtype), axis=axis))


def pooling(name):
    def verify(result, regions, dtype=None, **arrays):
        dtype = converted(result, dtype)
        regions = Regions(Regions.boundaries.fget(regions), axis=regions._axis, overlapping=regions.overlapping)
        arrays = {key: wide(array, dtype) if key == "grad" else exact(values(array)) for key, array in arrays.items()}
        assert_close(result, getattr(reference, name)(regions=regions, **arrays))

    return verify


def reduction(name):
    def verify(result, x, axis, keepdims=False, dtype=None):
        dtype, axis = converted(result, dtype), None if axis is None else integers(axis)
        is_real = name in ("reduce_mean", "reduce_euclidean_norm")
        x = exact(values(x)) if is_real else wide(x, dtype)
        axis = () if x.ndim == 0 and axis in (0, -1) else axis  # numpy.sum lets this pass, and numpy.mean does not
        assert_close(result, getattr(reference, name)(x, axis, keepdims=bool(keepdims)))

    return verify
