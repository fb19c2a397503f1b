"""What a call must have meant, if it accepted its arguments: `verify` functions for hostile.check."""

import math
from fractions import Fraction

import numpy as np
from arrays import exact
from hostile import assert_close, integers, values
from hypothesis import assume

from fastnn import Regions
from fastnn import _reference as reference
from fastnn._core.arguments import as_tuple, for_each_axis, real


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
    own = grad * reference._Lrn(size=size, **options).norm_and_power(x)[1]
    assert_close(result, expected, abs(own) + abs(expected - own), exponent)


def wide(array, dtype):
    return values(array).astype(dtype) if dtype.kind in "biu" else exact(values(array))


def bias_add(result, x, bias, axis, dtype=None, scale=None):
    dtype, axis = converted(result, dtype), integers(axis)
    scale = real("scale", scale) if type(scale) is int else scale  # which may be beyond any float
    bias, scale = (one if one is None else wide(values(one).astype(dtype), dtype) for one in (bias, scale))
    assert_close(result, reference.bias_add(wide(x, dtype), bias, axis=axis, scale=scale))


def bias_add_grad(result, grad, axis, dtype=None):
    dtype, axis = converted(result, dtype), integers(axis)
    assert_close(result, reference.bias_add_grad(wide(grad, dtype), axis=axis))


def untampered(regions):
    return Regions(Regions.boundaries.fget(regions), axis=Regions.axis.fget(regions), overlapping=regions.overlapping)


def epilogue(result, x, bias, axis, negative_slope, lrn, regions, grad=None):
    (axis,), dtype = as_tuple(integers(axis)), values(x).dtype
    bias, grad = (one if one is None else exact(values(one).astype(dtype)) for one in (bias, grad))
    steps = {
        "axis": axis,
        "negative_slope": min(float(negative_slope), float(np.finfo(np.promote_types(dtype, "f4")).max)),
    }
    steps |= {"lrn": lrn, "regions": regions and untampered(regions)}
    if grad is None:
        # A huge slope overflows in the working precision, as it would in the separate calls.
        activated = reference.epilogue(exact(values(x)), bias, axis=axis, negative_slope=steps["negative_slope"])
        activated = exact(activated.astype(np.promote_types(dtype, "f4")))
        return assert_close(result, reference.epilogue(activated, **steps | {"negative_slope": 1}))
    expected = reference.epilogue_grad(grad, exact(values(x)), bias, **steps)
    for ours, right in zip(result, expected, strict=True):
        assert_close(ours, right, np.full_like(right, abs(right).max(initial=0)))


def pooling(name):
    def verify(result, regions, dtype=None, **arrays):
        dtype = converted(result, dtype)
        regions = untampered(regions)
        arrays = {key: wide(array, dtype) if key == "grad" else exact(values(array)) for key, array in arrays.items()}
        assert_close(result, getattr(reference, name)(regions=regions, **arrays))

    return verify


def reduction(name):
    def verify(result, x, axis, keepdims=False, dtype=None, skipna=False, where=None, weights=None, **more):
        dtype, axis = converted(result, dtype), None if axis is None else integers(axis)
        is_real = name[7:] in (
            "mean",
            "euclidean_norm",
            "var",
            "std",
            "argmin",
            "argmax",
            "count",
            "logsumexp",
            "median",
            "quantile",
        )
        x = exact(values(x)) if is_real or weights is not None else wide(x, dtype)
        options = {
            "keepdims": bool(keepdims),
            "skipna": bool(skipna),
            "where": True if where is None else values(where),
        }
        options |= {} if weights is None else {"weights": exact(values(weights))}
        readers = {"ddof": lambda ddof: real("ddof", ddof), "q": lambda q: np.array(q, "f8"), "method": str}
        options |= {key: readers[key](value) for key, value in more.items()}
        assert_close(result, getattr(reference, name)(x, axis=axis, **options))

    return verify


def normalisation(name):
    def verify(result, axis, dtype=None, where=None, **given):
        results = as_tuple(result)
        dtype, options = converted(results[0], dtype), {"axis": integers(axis)}
        options |= {} if where is None else {"where": values(where)}
        options |= {key: read(given.pop(key)) for key, read in [("eps", float), ("skipna", bool)] if key in given}
        arrays = [
            None
            if given[key] is None
            else exact(values(given[key]) if key in "xy" else values(given[key]).astype(dtype))
            for key in ("grad", "x", "y", "scale", "bias")
            if key in given
        ]
        if name.endswith("norm_grad") and arrays[2] is not None:  # the limit that docs/accuracy.md states
            terms = abs(arrays[0] * arrays[2]).sum(options["axis"])
            assume(not (terms > np.finfo("f8" if dtype == "f8" else "f4").max).any())
        expected = as_tuple(getattr(reference, name)(*arrays, **options))
        for number, (ours, right) in enumerate(zip(results, expected, strict=True)):
            assert (ours is None) == (right is None)
            if right is not None:  # terms may cancel, and those of dscale and dbias are about as large as grad
                terms = abs(arrays[0]).sum() / max(right.size, 1) if number else 1
                assert_close(ours, right, np.full_like(right, np.abs(right[np.isfinite(right)]).max(initial=terms)))

    return verify


def moving(name):
    def verify(result, x, size, axis, origin, min_count, dtype, skipna, **ddof):
        dtype = converted(result, dtype)
        x = exact(values(x)) if dtype.kind not in "biu" else values(x)
        options = {"axis": integers(axis), "origin": integers(origin)}
        options |= {"min_count": min(integers(min_count), 2**62), "skipna": bool(skipna)}
        options |= {key: real(key, ddof[key]) for key in ddof}
        expected = getattr(reference, name)(x, integers(size), **options) if x.size else x
        assert_close(result, expected.astype(dtype) if dtype.kind in "biu" else expected)

    return verify
