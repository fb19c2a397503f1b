"""`weights` on sums, means and variances."""

import math
from fractions import Fraction

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, assert_within, exact, random
from devices import Emulated
from hypothesis import given
from hypothesis import strategies as st
from test_statistics import VARIANCES, hard_lines, stats, with_gaps  # noqa: F401, a fixture
from test_views import VIEWS, in_the_same_order, peak_bytes

import fastnn
from fastnn import _reference as reference
from fastnn._core.arguments import as_tuple

NAN, INF = np.nan, np.inf
WEIGHTED = ["reduce_sum", "reduce_mean", *VARIANCES]


def check(result, name, x, weights, **options):
    """Against the reference, within the table of docs/accuracy.md."""
    values, results = exact(x.astype("f8") if x.dtype.kind in "iu" else x), as_tuple(result)
    expected, magnitudes = (
        as_tuple(getattr(reference, name)(v, weights=exact(weights), **options)) for v in (values, abs(values))
    )
    for number, ours in enumerate(results):
        eps, size = ar.eps(ours.dtype), abs(expected[number])
        if name in VARIANCES and number == len(results) - 1:
            bound = max(2 * eps, 1e-12) * size
        else:
            assert ours.dtype == ar.floating(x.dtype)
            bound = eps * size + 32 * ar.eps("f8") * magnitudes[number]
        assert_within(ours, expected[number], np.where(np.isfinite(bound), bound, 0))


@pytest.mark.parametrize("name", WEIGHTED)
@given(st.data(), ar.shapes(0, 5, size=20000))
def test_matches_the_reference_whatever_is_left_out(nn, name, data, shape):
    is_emulated, reals = isinstance(nn.device, Emulated), ar.FLOATS + ar.INTEGERS + ar.BOOL
    x, options = data.draw(with_gaps(name, shape, ["f4", "f8", "c8"] if is_emulated else reals + ar.COMPLEX))
    own = [n if data.draw(st.booleans()) else 1 for n in shape][data.draw(st.sampled_from([0, 0, 1])) :]

    def with_zeros(values):
        return np.maximum(values.astype("f8") + 0.5 * (values.dtype.kind in "fV"), 0).clip(0, 99).astype(values.dtype)

    weights = data.draw(ar.arrays(tuple(own), ["f4"] if is_emulated else reals, with_zeros))
    check(getattr(nn, name)(x, weights=weights, **options), name, x, weights, **options)


def test_one_weighted_value_has_no_spread(nn):
    x, weights = random((3000, 1), "c16"), np.float32([99])
    assert not nn.reduce_std(x, 1, weights=weights).any()
    assert not reference.reduce_std(exact(x), 1, weights=exact(weights)).any()


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["reduce_mean", "reduce_moments"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "axis", "own"),
    [
        ((200_001,), 0, (200_001,)),
        ((70_003, 3), 0, (70_003, 1)),
        ((70_003, 3), 1, (3,)),
        ((500, 700), 0, (500, 1)),
        ((9, 90, 180), (1, 2), (90, 1)),
        ((9, 90, 180), (1, 2), (90, 180)),
        ((400, 11, 7, 7), (0, 2, 3), (400, 1, 1, 1)),
    ],
)
def test_many_tiles_and_slices(nn, name, dtype, shape, axis, own):
    ar.skip_unless_exact_is_wider(dtype)
    x, weights = random(shape, dtype) + 3, abs(random(own, "f8", 1))
    check(getattr(nn, name)(x, axis, weights=weights), name, x, weights, axis=axis)


def test_is_numpys_average_and_covariance(nn):
    x, weights = random((6, 40), "f8"), 1 + random(40, "u1") % 5
    np.testing.assert_allclose(nn.reduce_mean(x, 1, weights=weights), np.average(x, 1, weights), rtol=1e-13)
    np.testing.assert_allclose(nn.reduce_sum(x, 1, weights=weights), x @ weights, rtol=1e-13)
    for expected in np.cov(x, fweights=weights).diagonal(), np.repeat(x, weights, 1).var(1, ddof=1):
        np.testing.assert_allclose(nn.reduce_var(x, 1, weights=weights, ddof=1), expected, rtol=1e-13)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [3, 77, 5001])
def test_moments_match_rational_arithmetic(nn, dtype, n):
    rng, lines = np.random.default_rng(0), np.array(list(hard_lines(dtype, n))).astype(dtype)
    first = np.arange(n) == 0
    for weights in rng.random(n), 2.0 ** rng.uniform(-40, 40, n), np.where(first, 1e-20, 1), np.where(first, 1e20, 1):
        w = list(map(Fraction, weights.tolist()))
        along = nn.reduce_moments(lines, 1, weights=weights)
        across = nn.reduce_moments(np.ascontiguousarray(lines.T), 0, weights=weights[:, None])
        for number, line in enumerate(lines.tolist()):
            total, first_power, second = (
                sum(a * Fraction(b) ** k for a, b in zip(w, line, strict=True)) for k in range(3)
            )
            mean, variance = first_power / total, (second - first_power**2 / total) / total
            for means, variances in along, across:
                assert abs(float(means[number]) - mean) <= ar.eps(dtype) * abs(mean) + max(map(abs, line)) / 2**47
                assert abs(float(variances[number]) - variance) <= max(2 * ar.eps(dtype), 1e-12) * variance


@pytest.mark.filterwarnings("error")
def test_what_is_left_out_takes_its_weight_with_it(stats):  # noqa: F811
    assert stats("mean", [NAN, 4, 10], weights=[5, 1, 2], skipna=True) == 8
    assert stats("moments", [NAN, 4, 10], weights=[INF, 1, 2], skipna=True) == (8, 8)
    assert stats("moments", [1.0, 4, 10], weights=[NAN, 1, 2], where=[False, True, True]) == (8, 8)
    assert stats("moments", [INF, 4, NAN, 10], weights=[0, 1, -0.0, 2]) == (8, 8)
    assert np.isnan(stats("moments", [1.0, 4, 10], weights=[NAN, 1, 2], skipna=True)).all()
    assert np.isnan(stats("moments", [NAN, 4, 10], weights=[5, 1, 2])).all()
    assert stats("sum", [1.0, 2], weights=0) == 0
    assert np.isnan(stats("moments", [1.0, 2], weights=0)).all()


def test_the_sum_of_the_weights_stands_for_the_count(stats):  # noqa: F811
    variances = [stats("var", [4.0, 10], weights=[1, 2], ddof=ddof) for ddof in (0, 1, 2.5, 3)]
    np.testing.assert_array_equal(variances, [8, 12, 48, NAN])
    assert stats("var", np.full(999, 0.1, "f4"), weights=np.linspace(0.1, 7, 999)) == 0


def test_weights_may_be_negative(stats):  # noqa: F811
    assert stats("sum", [1.0, 4, 9], weights=[1, -2, 1]) == 2
    assert np.isnan(stats("mean", [1.0, 4, 9], weights=[1, -2, 1]))
    assert stats("moments", [7.0, 7, 4, 10], weights=[3, -3, 1, 2]) == (8, 8)


def test_no_product_leaves_the_range(stats):  # noqa: F811
    assert stats("mean", np.float16([60000, 60000]), weights=np.float16([60000, 3])) == 60000
    assert stats("sum", np.uint8([200, 200]), weights=np.uint8([250, 150])) == 80000
    assert stats("mean", np.float32([3e38, 3e38]), weights=np.float32([3e38, 1e-38])) == np.float32(3e38)
    assert stats("mean", [1.5e308] * 3, weights=[2**40, 2, 2]) == pytest.approx(1.5e308, rel=1e-15)
    for size in 2.0**1000, 2.0**-1000:
        assert stats("std", [-size, size, size], weights=[8, 4, 4]) == pytest.approx(size, rel=1e-15, abs=0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_size_of_the_weights_changes_no_digit(nn, dtype, axis):
    x, weights = random((70, 301), dtype), (random((70, 301), "u1", 1) % 100).astype("f8")
    expected = np.array(nn.reduce_moments(x, axis, weights=weights, ddof=2))
    for size in 2.0**-1074, 2.0**-500, 2.0**-100, 2.0**100, 2.0**1017:
        assert_same_bits(np.array(nn.reduce_moments(x, axis, weights=weights * size, ddof=2 * size)), expected)
        assert_same_bits(nn.reduce_mean(x, axis, weights=weights * size), nn.reduce_mean(x, axis, weights=weights))


def test_weights_and_values_of_any_sizes_together(stats):  # noqa: F811
    likelihoods = np.exp(-np.linspace(744, 650, 300))
    values = np.linspace(1e-30, 2e-30, 300)
    expected = fastnn.reduce_moments(values, weights=likelihoods * 2.0**900)
    assert stats("moments", values, weights=likelihoods) == pytest.approx(expected, rel=1e-12, abs=0)
    assert stats("mean", [1e-300, 3e-300], weights=[1e-40, 1e-40]) == pytest.approx(2e-300, rel=1e-15, abs=0)
    assert stats("mean", [1.5e308] * 3, weights=[1e308] * 3) == pytest.approx(1.5e308, rel=1e-15)
    assert stats("mean", [INF, 1, 1], weights=[1e-300, 1e300, 1]) == INF
    assert stats("sum", [2.0**1000, 2.0**-1000], weights=[2.0**-1000, 2.0**1000]) == 2


def test_results_are_floating(nn):
    assert_same(nn.reduce_sum(np.int8([1, 2]), weights=np.int8([3, 4])), np.array(11.0))
    assert_same(nn.reduce_sum(np.int8([1, 2]), weights=np.array([0.5, 4]), dtype="f4"), np.array(8.5, "f4"))
    assert_same(nn.reduce_mean(np.complex64([1j, 4]), weights=np.array([3, 1])), np.array(1 + 0.75j, "c8"))
    assert_same(nn.reduce_sum(np.ones((0, 2), "i4"), 0, weights=np.ones(2)), np.zeros(2))
    with pytest.raises(TypeError, match="dtype=int64"):
        nn.reduce_sum(np.int8([1, 2]), weights=np.int8([3, 4]), dtype="i8")


@pytest.mark.parametrize("name", WEIGHTED)
def test_bad_weights(nn, name):
    x = np.ones((3, 4))
    for weights, error, message in [
        (np.ones(3), ValueError, r"weights has shape \(3,\), but must broadcast to that of x: \(3, 4\)"),
        (np.ones((2, 3, 4)), ValueError, "weights has shape"),
        (np.ones(4, "c8"), TypeError, "weights.*complex64"),
        (["a"], TypeError, "weights"),
    ]:
        with pytest.raises(error, match=message):
            getattr(nn, name)(x, 0, weights=weights)


def test_masked_values_and_masked_weights():
    x = np.ma.masked_greater([[99.0, 4, 10], [99, 1, 99]], 50)
    mean = fastnn.reduce_mean(x, 1, weights=[[5, 1, 2], [1, 0, 1]])
    assert (mean[0], mean.mask.tolist()) == (8, [False, True])
    with pytest.raises(TypeError, match=r"weights is masked.*weights.filled\(0\)"):
        fastnn.reduce_mean(x.data, weights=x)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("axis", [0, 3, (0, 2, 3)])
def test_same_bits_on_any_threads_and_for_any_view(cpu, dtype, axis):
    for kind, view in VIEWS.items():
        x = view(random((40, 9, 30, 50), dtype))
        for own in x.shape, x.shape[-1:], (x.shape[-2], 1), (len(x), 1, 1, 1):
            weights = abs(random(own, "f4", 1))
            fastnn.set_num_threads(1)
            expanded = np.broadcast_to(weights, x.shape).astype("f8")
            expected = fastnn.reduce_moments(in_the_same_order(x), axis, weights=expanded)
            fastnn.set_num_threads(len(kind) % 6 + 2)
            assert_same_bits(np.array(fastnn.reduce_moments(x, axis, weights=weights)), np.array(expected))


@pytest.mark.parametrize("name", ["reduce_mean", "reduce_var"])
def test_weights_are_not_expanded(name):
    fastnn.set_num_threads(1)
    x, weights = np.ones((64, 512, 512), "f2"), np.cos(np.linspace(-math.pi / 2, math.pi / 2, 512))[:, None]
    assert peak_bytes(lambda: getattr(fastnn, name)(x, (1, 2), weights=weights, skipna=True)) < x.size / 10
