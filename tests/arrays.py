"""Awkward arrays, and comparisons that hold every element to its own bound."""

import math
import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import fastnn

bfloat16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("f4"), np.dtype("f8"), np.dtype("f2"), bfloat16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
COMPLEX = [np.dtype("c8"), np.dtype("c16")]
BOOL = [np.dtype(bool)]
HIGHEST_RANK = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
LAYOUTS = ["c", "permuted", "fortran", "sliced", "reversed", "broadcast", "misaligned", "swapped"]


def random(shape, dtype="f4", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def laid_out(values, layout, seed=0):
    """An array in that layout. It has the given values, except that "broadcast" repeats some of them."""
    rng, shape = np.random.default_rng(seed), values.shape
    if layout == "broadcast":
        return np.broadcast_to(values[(*(slice(1 if rng.random() < 0.5 else None) for _ in shape), ...)], shape)
    if layout == "swapped" and values.dtype != bfloat16:
        return values.astype(values.dtype.newbyteorder())
    order = {"fortran": np.arange(values.ndim)[::-1], "c": np.arange(values.ndim)}.get(layout)
    order = rng.permutation(values.ndim) if order is None else order
    steps = [rng.choice({"sliced": [1, 2, -2], "reversed": [1, -1]}.get(layout, [1])) for _ in shape]
    padded = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    memory = np.zeros(math.prod(padded) * values.itemsize + 1, np.uint8)
    memory = (memory[1:] if layout == "misaligned" else memory[:-1]).view(values.dtype).reshape(padded)
    array = memory[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    array[...] = values
    return array


@st.composite
def shapes(draw, min_rank=1, max_rank=5, size=6000):
    """Lengths round the vector widths, short ones and long ones, in any position."""
    lengths = []
    for _ in range(draw(st.integers(min_rank, max_rank))):
        room = max(size // max(math.prod(lengths), 1), 1)
        lengths.append(min(draw(st.integers(1, 4) | st.integers(1, 70) | st.integers(1, size)), room))
    return tuple(draw(st.permutations(lengths)))


@st.composite
def arrays(draw, shape, dtypes, transform=lambda values: values):
    values = transform(random(shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 99))))
    array = laid_out(np.asarray(values), draw(st.sampled_from(LAYOUTS)), draw(st.integers(0, 99)))
    array.flags.writeable = False
    return array


@st.composite
def axes(draw, rank, least=1, most=None):
    chosen = draw(st.permutations(range(rank)))[: draw(st.integers(least, min(most or rank, rank)))]
    return tuple(axis - rank * draw(st.booleans()) for axis in chosen)


@st.composite
def regions(draw, shape):
    axis, rng = draw(axes(len(shape), most=3)), np.random.default_rng(draw(st.integers(0, 99)))
    density = draw(st.sampled_from([0.7, 0.4, 1.0, 0.1, 0.0]))
    boundaries = [[0, *(1 + np.flatnonzero(rng.random(shape[a] - 1) < density)), shape[a]] for a in axis]
    return fastnn.Regions(boundaries, axis=axis, overlapping=draw(st.booleans()))


def native(dtype):
    return dtype if dtype.isnative else dtype.newbyteorder()


def floating(dtype):
    return np.dtype("f8") if dtype.kind in "biu" else native(dtype)


WIDEST = np.dtype(os.environ.get("FASTNN_TEST_ORACLE", "longdouble"))


def exact(values):
    """In the platform's widest type, which leaves a float64 result something to be compared with."""
    values = np.asarray(values)
    values = values.astype("f4") if values.dtype == bfloat16 else values
    return values.astype(np.promote_types(WIDEST, "c8") if values.dtype.kind == "c" else WIDEST)


def skip_unless_exact_is_wider(dtype):
    """On Windows and Apple silicon `long double` is float64: the oracle overflows and drifts where fastnn does not."""
    if np.dtype(dtype) in ("f8", "c16") and WIDEST.itemsize == 8:
        pytest.skip("the oracle needs a type that is wider than float64")


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_within(actual, expected, bound):
    """Results outside the normal range may be off by the smallest normal number, or overflow."""
    assert np.shape(actual) == np.shape(expected)
    limits, actual, expected = ml_dtypes.finfo(actual.dtype), exact(actual), np.asarray(expected)
    slack = np.where(abs(expected) < float(limits.tiny), float(limits.tiny), 0)
    good = abs(actual - expected) <= bound + slack
    good |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    good |= np.isinf(actual) & (abs(expected) + bound > float(limits.max))
    assert good.all(), (
        f"{(~good).sum()} wrong, first at {np.argwhere(~good)[0]}: {actual[~good][0]}, not {expected[~good][0]}"
    )


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype == bfloat16:
        actual, expected = actual.astype("f4"), expected.astype("f4")
    np.testing.assert_array_equal(actual, expected)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def finite_difference(function, x, grad, step=1e-6):
    """The gradient of ``sum(grad * function(x))``."""
    steps = np.eye(x.size).reshape(x.size, *x.shape) * step
    return np.reshape([(grad * (function(x + h) - function(x - h))).sum() / (2 * step) for h in steps], x.shape)
