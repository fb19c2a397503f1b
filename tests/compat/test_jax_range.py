"""JAX's own operations keep the kernels' bounds over the whole range of a dtype."""

from functools import partial

import numpy as np
import pytest

import fastnn
from fastnn import _reference

jax = pytest.importorskip("jax")
from test_jax import exported, float64  # noqa: E402, F401

from fastnn.compat import jax as ours  # noqa: E402

NORMS = {
    "default": {"size": 5},
    "no bias": {"size": 3, "alpha": 1.0, "beta": 1.0, "bias": 0.0},
    "even": {"size": 4, "alpha": 1e-30, "beta": 0.1, "bias": 0.0, "origin": -1},
    "constants out of range": {"size": 1, "alpha": 1e40, "beta": 0.5, "bias": 1e-50},
    "long": {"size": 77, "alpha": 3.0, "beta": 0.9, "bias": 2.0},
}


def of_every_size(dtype, seed):
    """Rows of like sizes and rows of mixed ones, with zeros."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    spreads = rng.choice([1, 10, limits.maxexp], (200, 1)) * rng.uniform(-1, 1, (200, 80))
    exponents = np.clip(
        rng.uniform(limits.minexp, limits.maxexp, (200, 1)) + spreads, limits.minexp, limits.maxexp - 0.1
    )
    return (rng.choice([-1, 0, 1, 1], exponents.shape) * 2**exponents).astype(dtype)


def value_and_gradient(function):
    def both(x, grad):
        y, backward = jax.vjp(function, x)
        return y, *backward(grad)

    return lambda *arrays: map(np.asarray, exported(both)(*arrays))


def assert_within(result, exact, magnitude, bound):
    limits = np.finfo(result.dtype)
    in_range = magnitude < limits.max
    assert in_range.mean() > 0.3
    assert not np.isnan(result).any()
    assert (np.abs(result - exact) <= bound * magnitude + limits.tiny)[in_range].all()


def check_bounds(dtype, exact_dtype, norm, bound):
    x, grad = of_every_size(dtype, 0), of_every_size(dtype, 1)
    y, dx = value_and_gradient(partial(ours.lrn, axis=1, **norm))(x, grad)
    x, grad = x.astype(exact_dtype), grad.astype(exact_dtype)
    exact, gradient = _reference.lrn(x, axis=1, **norm), partial(_reference.lrn_grad, axis=1, **norm)
    assert_within(y, exact, np.abs(exact), bound)
    own_term = np.abs(grad) * _reference._Lrn(axis=1, **norm).norm_and_power(x)[1]
    assert_within(dx, gradient(grad, x), 2 * own_term - gradient(np.abs(grad), np.abs(x)), 2 * bound)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_lrn_in_float32(norm):
    check_bounds(np.float32, np.float64, norm, 2e-6)


@pytest.mark.sampled
@pytest.mark.skipif(np.finfo(np.longdouble).maxexp <= 1024, reason="the oracle needs a wider range than float64's")
@pytest.mark.parametrize("norm", ["default", "no bias"])
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 2e-6), (np.float64, 1e-14)])
@pytest.mark.usefixtures("float64")
def test_lrn_in_the_64_bit_mode(norm, dtype, bound):
    check_bounds(dtype, np.longdouble, NORMS[norm], bound)


@pytest.mark.parametrize("function", [partial(ours.lrn, axis=0), partial(ours.epilogue, axis=0, lrn={})])
def test_lrn_of_a_large_value(function):
    assert exported(function)(np.float32([1e20])).item() == pytest.approx(1e20 * (2e-5 * 1e40) ** -0.75, rel=2e-6)


@pytest.mark.parametrize(("size", "beta"), [(3e38, 0.1), (1e20, 0.25), (1e-30, 0.25), (1e-15, 0.75)])
def test_tangents_and_second_derivatives(size, beta):
    """Of `x ** (1 - 2 * beta)`. The second is along x itself, to stay in range."""
    norm, x, power = partial(ours.lrn, size=1, axis=0, alpha=1, beta=beta, bias=0), np.float32([size]), 1 - 2 * beta
    first = power * size ** (power - 1)
    assert jax.jvp(norm, (x,), (np.float32([1]),))[1].item() == pytest.approx(first, rel=1e-5, abs=0)
    second = jax.jvp(jax.grad(lambda x: norm(x).sum()), (x,), (x,))[1]
    assert second.item() == pytest.approx((power - 1) * first, rel=1e-5, abs=0)


@pytest.mark.parametrize("norm", [{}, {"bias": 0.0}, {"alpha": 0.0}, {"beta": 0.0}, {"beta": -1.0}], ids=str)
def test_a_value_affects_only_its_windows(norm):
    x = np.tile(np.float32([1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 1]), (3, 1))
    x[:, 3] = np.inf, -np.inf, np.nan
    y, dx = value_and_gradient(partial(ours.lrn, size=3, axis=1, **norm))(x, np.ones_like(x))
    wide = x.astype("f8")
    np.testing.assert_allclose(y, _reference.lrn(wide, 3, axis=1, **norm), rtol=2e-6)
    np.testing.assert_allclose(dx, _reference.lrn_grad(np.ones_like(wide), wide, 3, axis=1, **norm), rtol=1e-5)


def test_an_average_does_not_overflow():
    x, regions = np.float32([3e38, 3e38, 2e-38, 2e-38, np.inf, 1]), fastnn.Regions([[0, 2, 4, 6]], axis=0)
    np.testing.assert_array_equal(exported(partial(ours.fractional_avg_pool, regions=regions))(x), x[::2])


def test_a_wide_gradient_is_not_rounded_to_a_narrow_input_first():
    _, backward = jax.vjp(partial(ours.lrn, size=1, axis=0, alpha=0, beta=1, bias=1000, dtype="f4"), np.float16([1]))
    assert backward(np.float32([1e6]))[0].item() == 1000


def test_the_shares_of_a_half_precision_gradient_are_rounded_once():
    x, regions = np.zeros((3, 3), "f2"), fastnn.Regions([[0, 1, 3]] * 2, axis=(0, 1), overlapping=True)
    x[1, 1] = 1
    _, dx = value_and_gradient(partial(ours.fractional_max_pool, regions=regions))(x, np.float16([[2048, 1], [1, 0]]))
    assert dx[1, 1] == 2050
