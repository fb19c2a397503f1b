"""No digit is lost because a square or a partial product left the range. The oracle is exact arithmetic."""

import itertools
import math
import sys
from decimal import Context
from fractions import Fraction

import numpy as np
import pytest
from arrays import assert_same_bits, random
from hypothesis import given
from hypothesis import strategies as st
from test_statistics import rational_moments

import fastnn
from fastnn._core.arguments import as_tuple

LARGEST, SMALLEST = sys.float_info.max, sys.float_info.min
DIGITS = Context(40)


class OnDask:
    def __init__(self, parts):
        self.parts, self.da = parts, pytest.importorskip("dask.array")

    def __getattr__(self, name):
        function = getattr(fastnn, name)

        def call(x, *arguments, **keywords):
            lazy = self.da.from_array(x, [-(-length // self.parts) for length in x.shape])
            results = self.da.compute(*as_tuple(function(lazy, *arguments, **keywords)), scheduler="sync")
            return results if len(results) == 2 else results[0]

        return call


def assert_close(actual, exact, bound):
    if abs(exact) > LARGEST:
        assert abs(actual) >= LARGEST * (1 - bound)
        assert (actual > 0) == (exact > 0)
    else:
        slack = Fraction(SMALLEST) * Fraction(bound)  # for results that are subnormal
        assert abs(Fraction(float(actual)) - exact) <= abs(exact) * Fraction(bound) + slack, (actual, float(exact))


def root_of(value):
    return Fraction(DIGITS.sqrt(DIGITS.divide(value.numerator, value.denominator)))


def check_known_values(nn):
    for values, product in [([1e-161, 1e100] * 2, 1e-122), ([1e200, 1e-200] * 2, 1), ([5e-324, 2.0**537] * 2, 5e-324)]:
        for order in set(itertools.permutations(values)):
            assert nn.reduce_prod(np.array(order)) == pytest.approx(product, rel=1e-15, abs=0)
    assert nn.reduce_var(np.array([7e153, -7e153])) == pytest.approx(4.9e307, rel=1e-15)
    for size in 1e-170, 1e300, LARGEST, SMALLEST:
        assert nn.reduce_std(np.array([size, -size])) == pytest.approx(size, rel=1e-15, abs=0)
        assert nn.reduce_std(np.array([0, size, -size]), ddof=1) == pytest.approx(size, rel=1e-15, abs=0)
        assert nn.reduce_std(np.full(5, size)) == 0
        assert np.isnan(nn.reduce_std(np.array([size, -size, np.inf])))
    assert nn.reduce_std(np.array([1e150, -1e150]), ddof=2 - 2**-51) == pytest.approx(2**26 * 1e150, rel=1e-15)
    assert nn.reduce_std(np.array([5 + 3e-200j, 5 - 3e-200j])) == pytest.approx(3e-200, rel=1e-15, abs=0)
    assert nn.reduce_std(np.array([4e200 + 3e200j, -4e200 - 3e200j])) == pytest.approx(5e200, rel=1e-15)


def test_known_values(nn):
    check_known_values(nn)


@pytest.mark.parametrize("parts", [1, 2, 4])
def test_known_values_on_dask(parts):
    check_known_values(OnDask(parts))


@st.composite
def tables(draw):
    """Lines, a way to lay them out, and the random numbers to fill them with."""
    shape = draw(st.sampled_from([1, 3, 9])), draw(st.sampled_from([2, 4, 6, 16, 38, 300, 2100]))
    return shape, draw(st.sampled_from("CF")), np.random.default_rng(draw(st.integers(0, 999)))


def check_products(nn, table, dtype):
    (lines, length), order, rng = table
    limits, length = np.finfo(dtype), min(length, 300)
    exponents = rng.integers(1, limits.maxexp, (lines, length // 2))
    if rng.random() < 0.5:
        exponents[:] = limits.maxexp - 1
    exponents = np.concatenate([exponents, -exponents - rng.integers(0, 2) * (limits.nmant - 3)], 1)
    exponents = rng.permuted(exponents, axis=1) if rng.random() < 0.5 else np.sort(exponents)
    reals = np.ldexp(rng.uniform(0.6, 1.4, exponents.shape) * rng.choice([-1, 1], exponents.shape), exponents)
    reals = reals.astype(limits.dtype)
    turns = rng.integers(0, 4, reals.shape) * (np.dtype(dtype).kind == "c")
    x = np.asarray(reals * np.array([1, 1j, -1, -1j])[turns] if turns.any() else reals, dtype, order)
    results = nn.reduce_prod(x, 1, dtype=np.result_type(dtype, "f8"))
    for result, line, turn in zip(results, reals.tolist(), turns.sum(1) % 4, strict=True):
        part = result.imag if turn % 2 else result.real
        assert_close(-part if turn > 1 else part, math.prod(map(Fraction, line)), length * 2**-52)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f8", "c16", "f4"])
@given(tables())
def test_products_in_any_order(nn, dtype, table):
    check_products(nn, table, dtype)


@given(tables(), st.sampled_from(["f8", "c16"]), st.integers(1, 4))
def test_products_on_dask(table, dtype, parts):
    check_products(OnDask(parts), table, dtype)


def check_variances(nn, table, has_gaps):
    shape, order, rng = table
    sizes = rng.choice([-1050, -1010, -540, -505, -400, -300, 0, 400, 450, 505, 511, 700, 1021], (shape[0], 1))
    exponents = sizes - rng.choice([0, 3, 900], (shape[0], 1)) * (rng.random(shape) < 0.7)
    spread = rng.choice([1, 2**-48], (shape[0], 1))
    values = (rng.integers(-3, 4, shape) if rng.random() < 0.5 else rng.uniform(-3, 3, shape)) * spread + (spread < 1)
    x = np.asarray(np.ldexp(values, exponents), order=order)
    keep = (rng.random(shape) < 0.5) | (np.arange(shape[1]) == 1) | (not has_gaps)
    options = {"where": keep} if has_gaps else {}
    results = nn.reduce_std(x, 1, **options), nn.reduce_var(x, 1, **options), *nn.reduce_moments(x, 1, **options)
    for line, kept, std, variance, mean, second in zip(x, keep, *results, strict=True):
        right_mean, right = rational_moments(line[kept].tolist())
        assert_close(std, root_of(right), 1e-12)
        assert_close(variance, right, 1e-12)
        assert_close(second, right, 1e-12)
        assert abs(Fraction(float(mean)) - right_mean) <= max(abs(line).max(), SMALLEST) * 2**-47


@pytest.mark.parametrize("has_gaps", [False, True])
@given(tables())
def test_variances_of_any_size(nn, has_gaps, table):
    check_variances(nn, table, has_gaps)


@given(tables(), st.booleans(), st.integers(1, 4))
def test_variances_on_dask(table, has_gaps, parts):
    check_variances(OnDask(parts), table, has_gaps)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("name", ["reduce_std", "reduce_moments"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 200_001), 1), ((70_003, 3), 0), ((600, 700), 0), ((2,) * 15, tuple(range(1, 15, 2)))]
)
@pytest.mark.parametrize("exponent", [-600, 510])
def test_scaling_one_slice_scales_its_result_and_no_other(nn, name, shape, axis, exponent):
    x = random(shape, "f8")
    kept = [1 if one in as_tuple(axis) else length for one, length in enumerate(shape)]
    scale = np.ones(kept)
    scale.flat[-1] = 2.0**exponent
    plain, scaled = (as_tuple(getattr(nn, name)(one, axis, keepdims=True))[-1] for one in (x, x * scale))
    assert_same_bits(scaled, plain * scale if name == "reduce_std" else plain * scale * scale)
