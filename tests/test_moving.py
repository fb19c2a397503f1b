"""Moving statistics, against the reduction of each window, exact arithmetic and the libraries that have them."""

import math
from fractions import Fraction

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, assert_within, exact, random
from hypothesis import given
from hypothesis import strategies as st
from operations import MOVING

import fastnn
from fastnn import _reference as reference
from fastnn._core.windows import tilings
from fastnn._ops.execution import CACHE

NAN, INF = np.nan, np.inf
every_statistic = pytest.mark.parametrize("name", MOVING)
TRAILING = {"axis": 0, "origin": "trailing"}


def assert_accurate(name, result, expected, magnitudes):
    """By the accuracy table. `magnitudes` gives the same statistic of the values' magnitudes."""
    expected = np.asarray(expected, ar.WIDEST)
    ulp = ar.eps(result.dtype) * 2 ** np.floor(np.log2(abs(expected)))
    if name in ("moving_min", "moving_max"):
        bound = ulp / 2
    elif name in ("moving_var", "moving_std"):
        bound = 1e-12 * expected if result.dtype == "f8" else 2 * ulp
    else:
        bound = ulp + 1e-12 * magnitudes()
    assert_within(result, expected, np.nan_to_num(bound, posinf=0))


def check(nn, name, x, size, dtype=None, **options):
    result, twin = getattr(nn, name)(x, size, dtype=dtype, **options), getattr(reference, name)
    default = getattr(fastnn, name.replace("moving", "reduce"))(np.ones(1, x.dtype)).dtype
    assert result.dtype == (dtype or default)
    if result.dtype.kind in "biu":
        return assert_same(result, twin(x.astype(default), size, **options).astype(result.dtype))
    values = exact(x.astype("f8") if x.dtype.kind in "iu" else x)
    assert_accurate(name, result, twin(values, size, **options), lambda: twin(abs(values), size, **options))


def with_gaps(values, share, seed=0):
    return np.where(np.random.default_rng(seed).random(values.shape) < share, np.array(NAN, values.dtype), values)


@st.composite
def windows(draw, shape, terms=300_000):
    """With so few terms in all that the twin is quick."""
    axis, sizes, origins = draw(ar.axes(len(shape), most=3)), [], []
    for one in axis:
        most = max(min(terms // math.prod([*shape, *sizes]), 2 * shape[one] + 2), 1)
        sizes.append(min(draw(st.integers(1, 9) | st.integers(1, most)), most))
        origins.append(draw(st.integers(-(sizes[-1] // 2), (sizes[-1] - 1) // 2) | st.just("trailing")))
    return {"size": tuple(sizes), "axis": axis, "origin": draw(st.sampled_from([0, "trailing", tuple(origins)]))}


@every_statistic
@given(st.data(), ar.shapes(size=2500), st.sampled_from([0, 0.01, 0.5, 0.97]))
def test_floats(nn, name, data, shape, share):
    x = data.draw(ar.arrays(shape, ar.FLOATS + ar.FLOATS[:2], lambda values: with_gaps(values, share)))
    options = data.draw(windows(shape)) | {"skipna": data.draw(st.booleans())}
    options["min_count"] = data.draw(st.sampled_from([1, 0]) | st.integers(0, math.prod(options["size"])))
    if name in ("moving_var", "moving_std"):
        options["ddof"] = data.draw(st.sampled_from([0, 1, 2.5]))
    check(nn, name, x, dtype=data.draw(st.sampled_from([None] * 5 + ["f8", "f4"])), **options)


@every_statistic
@pytest.mark.parametrize("dtype", ar.INTEGERS + ar.BOOL, ids=str)
@pytest.mark.sampled
def test_integers(nn, name, dtype):
    x = random((60, 37), dtype)
    for size, axis in (5, 0), (40, 1), ((3, 20), (0, 1)):
        check(nn, name, x, size, axis=axis, skipna=True)
    check(nn, name, x, 7, "f4", axis=1, min_count=6)


def test_a_sum_takes_the_dtype_that_its_reduction_does(nn):
    assert_same(nn.moving_sum(np.int8([100, 100, 100]), 2, dtype="i1", **TRAILING), np.int8([100, -56, -56]))
    assert_same(nn.moving_sum(np.array([True, True, False, False]), 2, dtype=bool, **TRAILING), np.arange(4) < 3)


@every_statistic
@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [
        ((40_000,), 0, 37),
        ((2600,), 0, 400),
        ((700, 20), 0, 131),
        ((2500, 3), 0, 45),
        ((19, 900), 1, 66),
        ((150, 170), (0, 1), (3, 17)),
        ((60, 50), (0, 1), (45, 5)),
        ((20, 2, 21, 22), (0, 2, 3), (5, 3, 4)),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_many_tiles_runs_and_segments(nn, name, shape, axis, size, dtype, skipna):
    x = with_gaps(random(shape, dtype) + 1000, 0.2 if skipna else 1e-4)
    check(nn, name, x, size, axis=axis, skipna=skipna, min_count=np.prod(size) * 3 // 4)


@every_statistic
@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("table_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    ("shape", "axis", "size"), [((1500,), 0, 700), ((300, 11), 0, 200), ((40, 45), (0, 1), (31, 33))], ids=str
)
@pytest.mark.sampled(together=2)
def test_windows_that_scratch_has_no_room_for(cpu, monkeypatch, name, shape, axis, size, table_bytes, skipna):
    def lean_tilings(*arguments):
        return (one for one in tilings(*arguments) if math.prod(one.tile) <= 200)

    monkeypatch.setattr(cpu.modules["window"], "tilings", lean_tilings)
    monkeypatch.setattr(cpu.modules["window"], "TABLE_BYTES", table_bytes)
    CACHE.clear()
    x = with_gaps(random(shape, "f8") + 1000, 0.2 * skipna)
    x.flat[7] = 1e200 if ar.WIDEST.itemsize > 8 else 1e150  # whose square the oracle must hold
    check(fastnn, name, x, size, axis=axis, skipna=skipna, min_count=np.prod(size) // 2)
    CACHE.clear()


def exactly(name, window):
    values = [Fraction(value) for value in window.tolist() if value == value]
    mean = sum(values) / len(values)
    variance = sum((value - mean) ** 2 for value in values) / len(values)
    by_name = {"sum": sum(values), "mean": mean, "min": min(values), "max": max(values), "var": variance}
    return math.sqrt(variance) if name == "moving_std" else float(by_name[name.removeprefix("moving_")])


@every_statistic
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("length", "size"), [(3000, 33), (6000, 1000), (9000, 3500), (30_000, 12_001)])
@pytest.mark.parametrize("kind", ["far from zero", "spikes", "tenths", "mostly gaps"])
@pytest.mark.sampled(together=2)
def test_against_exact_arithmetic(nn, name, kind, length, size, dtype):
    x = random(length, "f8")
    if kind == "far from zero":
        x = 3 * x + 1 / ar.eps(dtype)
    elif kind == "mostly gaps":
        x = np.where(np.arange(length) % 31 == 0, 1e6 + x, NAN)
    else:
        x = np.where((np.arange(length) % size < 1) & (kind == "spikes"), 1e6, 0.1)
    x, places = x.astype(dtype), [0, 1, size - 1, size, size + 1, 2 * size - 1, 2 * size, 2 * size + 17, length - 1]
    result = getattr(nn, name)(x, size, skipna=kind == "mostly gaps", **TRAILING)[places]
    expected = [exactly(name, x[max(place + 1 - size, 0) : place + 1]) for place in places]
    assert_accurate(name, result, expected, lambda: np.abs(expected))


def test_a_window_longer_than_a_tile(nn):
    x, size = random(900_000, "u1"), 600_000
    sums = np.cumsum(x, dtype="u8")
    assert_same(nn.moving_sum(x, size, **TRAILING), sums - np.r_[np.zeros(size, "u8"), sums[:-size]])


def test_a_window_of_any_size(nn):
    x = random((50, 3), "f8")
    np.testing.assert_allclose(nn.moving_mean(x, 10**30, **TRAILING), x.cumsum(0) / np.arange(1, 51)[:, None])
    assert_same(nn.moving_max(x, 10**400, axis=(0, 1)), np.full_like(x, x.max()))
    assert np.isnan(nn.moving_sum(x, 10**400, axis=0, min_count=10**400)).all()


@pytest.mark.parametrize(
    ("name", "values", "size", "options", "full_windows"),
    [
        ("moving_var", [3e9, 1, 2, 4, 4, 4], 3, {"ddof": 1}, [3e18 - 3e9, 7 / 3, 4 / 3, 0]),
        ("moving_mean", [0.7, 0.1, 0, 0, 0], 2, {}, [0.4, 0.05, 0, 0]),
        ("moving_max", [5, NAN, 1, 2, 3], 2, {}, [NAN, NAN, 2, 3]),
        ("moving_min", [3, 2, 1, NAN, 5], 2, {}, [2, 1, NAN, NAN]),
        ("moving_sum", [INF, -INF, 1, 2], 2, {}, [NAN, -INF, 3]),
        ("moving_sum", [1.7e308, 1.7e308, -INF, 1.7e308, 1.7e308], 3, {}, [-INF, -INF, -INF]),
        ("moving_std", [INF, INF, 1, 3, NAN], 2, {"skipna": True}, [NAN, NAN, 1, 0]),
        ("moving_sum", [NAN, NAN, 1], 2, {"skipna": True, "min_count": 0}, [0, 1]),
        ("moving_sum", [NAN, NAN, 1], 2, {"skipna": True}, [NAN, 1]),
        ("moving_max", [NAN, NAN, -INF], 2, {"skipna": True, "min_count": 0}, [NAN, -INF]),
        ("moving_var", [1, 2, 4], 2, {"ddof": INF}, [NAN, NAN]),
        ("moving_mean", [1.5e308, 1.7e308, 1e-300, 3e-300], 2, {}, [1.6e308, 0.85e308, 2e-300]),
        ("moving_var", [7e153, -7e153, 1e200, 1e200], 2, {}, [4.9e307, INF, 0]),
        ("moving_std", [1e300, -1e300, 1e-170, -1e-170, 5, 5], 2, {}, [1e300, 5e299, 1e-170, 2.5, 0]),
    ],
)
def test_known_windows(nn, name, values, size, options, full_windows):
    result = getattr(nn, name)(np.array(values, "f8"), size, **TRAILING, **options)
    np.testing.assert_allclose(result[size - 1 :], full_windows, rtol=1e-14)


@pytest.mark.parametrize("name", ["moving_mean", "moving_var", "moving_std"])
@pytest.mark.parametrize(("size", "axis"), [(5, 0), (70, 1), (3, (0, 1))])
@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.sampled
def test_values_at_the_ends_of_the_range(nn, name, size, axis, skipna):
    ar.skip_unless_exact_is_wider("f8")
    scales = np.repeat([1e-305, 1e-160, 1e-140, 1e-70, 0, 1, 1e25, 1e150, 1e160, 4e307], 90)
    x = with_gaps(random((12, 900), "f8") * scales, 0.1 * skipna)
    for dtype in "f8", "f4":
        check(nn, name, x, size, dtype, axis=axis, skipna=skipna)


@pytest.mark.parametrize("dtype", ar.FLOATS, ids=str)
@pytest.mark.parametrize(("size", "axis"), [(3, 1), (300, 1), ((4, 9), (0, 1))])
@pytest.mark.sampled
def test_a_constant_window_has_no_variance(nn, dtype, size, axis):
    x = np.repeat(random((1, 3), dtype) * 77, 700, 1).repeat(9, 0).astype(dtype)
    for gappy in x, with_gaps(x, 0.3):
        lows, highs = (extreme(gappy, size, axis=axis, skipna=True) for extreme in (nn.moving_min, nn.moving_max))
        variances = nn.moving_var(gappy, size, axis=axis, skipna=gappy is not x)
        assert (lows == highs).mean() > 0.5
        assert_same(variances == 0, lows == highs)


@every_statistic
@pytest.mark.parametrize("wild", [NAN, INF, 1e30, 1.7e308, 1e-320])
@pytest.mark.parametrize(("size", "axis"), [(7, 0), (150, 1), (5, (0, 1))])
@pytest.mark.sampled(together=2)
def test_a_value_changes_no_bits_outside_its_windows(nn, name, wild, size, axis):
    x, function = random((30, 700), "f8"), getattr(nn, name)
    spoilt, is_wild = x.copy(), np.zeros(x.shape, bool)
    spoilt[11, 333], is_wild[11, 333] = wild, True
    outside = ~fastnn.moving_max(is_wild, size, axis=axis)
    assert_same_bits(function(spoilt, size, axis=axis)[outside], function(x, size, axis=axis)[outside])


@every_statistic
@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [((900_000,), 0, 1000), ((900_000,), 0, 400_000), ((50_000, 20), 0, 250), ((900, 1000), (0, 1), 31)],
)
@pytest.mark.sampled
def test_the_same_bits_on_any_threads_and_strides(cpu, name, shape, axis, size):
    x, function = with_gaps(random(shape, "f8"), 0.1), getattr(fastnn, name)
    expected = function(x, size, axis=axis, skipna=True)
    fastnn.set_num_threads(1)
    for view in x, np.repeat(x, 2, -1)[..., ::2], np.pad(x, 3)[(slice(3, -3),) * x.ndim], x.astype(">f8"):
        assert_same_bits(function(view, size, axis=axis, skipna=True), expected)


def test_empty_and_single_elements(nn):
    for name in MOVING:
        assert getattr(nn, name)(np.ones((0, 4), "f4"), 3, axis=0).shape == (0, 4)
    assert_same(nn.moving_mean(np.float32([[5]]), 3, axis=(0, 1)), np.float32([[5]]))
    assert_same(nn.moving_var(np.float32([5, NAN]), 1, axis=0, skipna=True), np.float32([0, NAN]))


@every_statistic
@pytest.mark.parametrize(("size", "center", "min_count"), [(31, False, 31), (31, False, 1), (8, True, 3), (9, True, 0)])
@pytest.mark.sampled
def test_pandas_agrees(nn, name, size, center, min_count):
    pandas, x = pytest.importorskip("pandas"), with_gaps(random((400, 5), "f8"), 0.05)
    expected = getattr(pandas.DataFrame(x).rolling(size, min_count, center), name.removeprefix("moving_"))()
    options = {"origin": 0 if center else "trailing"} | ({"ddof": 1} if name in ("moving_var", "moving_std") else {})
    result = getattr(nn, name)(x, size, axis=0, min_count=min_count, skipna=True, **options)
    np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-12)


@every_statistic
@pytest.mark.parametrize("min_count", [1, 20])
def test_bottleneck_agrees(nn, name, min_count):
    bottleneck, x = pytest.importorskip("bottleneck"), with_gaps(random((5, 400), "f8"), 0.05)
    expected = getattr(bottleneck, name.replace("moving", "move"))(x, 20, min_count)
    result = getattr(nn, name)(x, 20, axis=-1, origin="trailing", min_count=min_count, skipna=True)
    np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("size", "origin"), [(15, 0), ((4, 7), 0), ((4, 7), (-2, 3))])
def test_scipy_agrees(nn, size, origin):
    ndimage, x = pytest.importorskip("scipy.ndimage"), random((50, 3, 60), "f8")
    theirs, ours = {"origin": origin, "axes": (0, 2)}, {"origin": origin, "axis": (0, 2)}
    assert_same(nn.moving_max(x, size, **ours), ndimage.maximum_filter(x, size, mode="nearest", **theirs))
    assert_same(nn.moving_min(x, size, **ours), ndimage.minimum_filter(x, size, mode="nearest", **theirs))
    sums, counts = (ndimage.uniform_filter(one, size, mode="constant", **theirs) for one in (x, np.ones_like(x)))
    np.testing.assert_allclose(nn.moving_mean(x, size, **ours), sums / counts, atol=1e-13)
