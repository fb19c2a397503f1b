"""Medians and quantiles: short slices are sorted, and long ones searched."""

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, assert_within, random
from devices import Emulated
from hypothesis import given
from hypothesis import strategies as st
from test_statistics import stats, with_gaps  # noqa: F401, a fixture
from test_views import VIEWS, peak_bytes

import fastnn
from fastnn import _reference as reference

NAN, INF = np.nan, np.inf
METHODS = ["linear", "lower", "higher", "nearest", "midpoint"]
FRACTIONS = st.sampled_from([0.5, 0, 1, 0.25, 1 / 3]) | st.floats(0, 1)


def check(result, x, q, method="linear", **options):
    """Ranked values are exact. Between two, float64 may err by their own size, and the result is rounded once."""
    values = x.astype("f8")
    expected, low, high = (
        reference.reduce_quantile(values, q, method=one, **options) for one in (method, "lower", "higher")
    )
    assert result.dtype == ar.floating(x.dtype)
    if method not in ("linear", "midpoint"):
        return assert_same(result.astype("f8"), expected)
    bound = ar.eps(result.dtype) / 2 * abs(expected) + 2 * ar.eps("f8") * np.maximum(abs(low), abs(high))
    assert_within(result, expected, np.where(np.isfinite(bound) & (low != high), bound, 0))


@given(st.data(), ar.shapes(0, 5, size=30000), FRACTIONS | st.lists(FRACTIONS, min_size=1, max_size=7))
def test_matches_the_reference_whatever_is_left_out(nn, data, shape, q):
    dtypes = ["f4", "f8", "u2"] if isinstance(nn.device, Emulated) else ar.FLOATS + ar.INTEGERS + ar.BOOL
    x, options = data.draw(with_gaps("reduce_quantile", shape, dtypes))
    options["method"] = data.draw(st.sampled_from(METHODS))
    check(nn.reduce_quantile(x, q, **options), x, q, **options)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["f8", "i4"])
@pytest.mark.parametrize(("shape", "axis"), [((6, 37), 0), ((37, 11), 1), ((3, 101, 2), (0, 1)), ((20_001, 2), 0)])
def test_every_method_is_numpys(nn, method, dtype, shape, axis):
    x, q = (1000 * random(shape, "f8")).astype(dtype), [0.9, 0, 0.1, 0.25, 1 / 3, 0.5, 0.75, 0.1, 0.995, 1]
    for function, values, skipna in (np.quantile, x, False), (np.nanquantile, np.where(x > 900, NAN, x), True):
        ours = nn.reduce_quantile(values, q, axis, method=method, skipna=skipna, keepdims=True)
        theirs = function(values, q, axis, method=method, keepdims=True)
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12 * (method in ("linear", "midpoint")))
    assert_same(nn.reduce_median(x, axis), np.median(x, axis))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8", "u2", "i2", "i4"])
def test_the_network_sorts_any_number_of_rows(nn, dtype):
    for rows in *range(1, 70), 127, 128, 129, 160, 255, 257, 513, 1000, 1025:
        x = random((rows, 19), dtype, rows)
        ranked = nn.reduce_quantile(x, np.linspace(0, 1, rows).tolist(), 0, method="nearest")
        assert_same(ranked, np.sort(x, 0).astype(ranked.dtype))


def periodic(n, rng):
    """A sample at any regular step, of those that are tried, finds only the outliers."""
    values = rng.standard_normal(n)
    for size in (2**bits for bits in range(4, 15) if 2**bits <= n // 16):
        step = n // size - 1 | 1
        values[(n - 1 - (size - 1) * step) // 2 :: step] = 1e30
    return values


HARD = {
    "normal": lambda n, rng: rng.standard_normal(n),
    "sorted": lambda n, rng: np.arange(n) - 5.0,
    "falling": lambda n, rng: -np.arange(n) / 7,
    "constant": lambda n, rng: np.full(n, 0.1),
    "two values": lambda n, rng: np.arange(n) % 2 * 3.0,
    "mostly zero": lambda n, rng: rng.exponential(size=n) * (rng.random(n) < 0.3),
    "neighbours": lambda n, rng: 1 + rng.integers(0, 40, n) * 2.0 ** rng.choice([-23, -52], n),
    "every size": lambda n, rng: rng.standard_normal(n) * 2.0 ** rng.integers(-149, 125, n),
    "infs and zeros": lambda n, rng: rng.choice([-INF, -0.0, 0.0, INF], n),
    "mostly NaN": lambda n, rng: np.where(rng.random(n) < 0.999, NAN, rng.standard_normal(n)),
    "all NaN": lambda n, rng: np.full(n, NAN),
    "one NaN": lambda n, rng: np.where(np.arange(n) == n - 2, NAN, rng.standard_normal(n)),
    "defeats a sample": periodic,
    "sample of NaN": lambda n, rng: np.where((values := periodic(n, rng)) > 1e29, NAN, values),
}
QUESTIONS = {
    "median": 0.5,
    "ends": [1, 0, 0.001],
    "close": [0.3, 0.3, 0.300001, 0.3000011],
    "many": [n / 20 for n in range(21)],
}


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("q", QUESTIONS.values(), ids=QUESTIONS)
@pytest.mark.parametrize("shape", [(9_000, 3), (70_002, 1), (1_100_000, 1)], ids=str)
def test_long_slices_of_any_data(nn, kind, dtype, q, shape):
    rng = np.random.default_rng(0)
    rows = min(shape[0], 70_002) if isinstance(nn.device, Emulated) else shape[0]
    x = np.stack([HARD[kind](rows, rng) for _ in range(shape[1])], 1).astype(dtype)
    before = x.copy()
    for skipna in {True, not np.isnan(x).any()}:
        check(nn.reduce_quantile(x, q, 0, skipna=skipna), x, q, axis=0, skipna=skipna)
    assert_same_bits(x, before)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ar.FLOATS + ar.INTEGERS + ar.BOOL, ids=str)
@pytest.mark.parametrize(("shape", "axis"), [((2, 9_001, 5), 1), ((3, 9_001), 1), ((50, 3, 181), (0, 2))], ids=str)
def test_long_slices_of_any_type(nn, dtype, shape, axis):
    x, q = random(shape, dtype), [0, 0.5, 0.77, 1]
    for options in {}, {"where": random(shape, bool, 1)}:
        check(nn.reduce_quantile(x, q, axis, **options), x, q, axis=axis, **options)


@pytest.mark.parametrize("rows", [300, 9_000])
def test_more_quantiles_than_a_kernel_takes(nn, rows):
    x, q = random((2, rows)), np.random.default_rng(0).random(140).tolist()
    assert_same(nn.reduce_quantile(x, q, 1, method="lower"), np.quantile(x, q, 1, method="lower"))


def test_quantiles_that_other_libraries_get_wrong(stats):  # noqa: F811
    def quantile(x, q, **options):
        return stats("quantile", x, q, **options).tolist()

    assert quantile([2, 7, INF], [0.25, 0.5, 0.75]) == [4.5, 7, INF]
    assert quantile([-INF, -INF, 1], [0.25, 0.75], method="midpoint") == [-INF, -INF]
    assert quantile(np.int8([-100, 100]), [0.25, 0.5]) == [-50, 0]
    assert quantile([-(2.0**1023), 2.0**1023], [0.25, 0.5]) == [-(2.0**1022), 0]
    assert quantile([5e-324, 5e-324], [0.3, 0.5]) == [5e-324] * 2
    assert quantile([False, True], 0.25) == 0.25
    assert stats("median", [1.6e308, 1.7e308]) == pytest.approx(1.65e308, rel=1e-15)
    assert stats("median", np.float16([60000, 64000])) == np.float16(62000)
    assert stats("median", np.uint64([2**64 - 1] * 2)) == 2.0**64
    assert np.isnan(stats("median", [-INF, INF]))


@pytest.mark.filterwarnings("error")
def test_a_nan_or_nothing_left_gives_nan(stats):  # noqa: F811
    x, where = np.float32([[1, NAN, 3], [NAN] * 3, [4, 5, 9]]), np.array([[1, 0, 1], [1, 1, 1], [0, 0, 0]], bool)
    np.testing.assert_array_equal(stats("median", x, 1), [NAN, NAN, 5])
    np.testing.assert_array_equal(stats("median", x, 1, skipna=True), [2, NAN, 5])
    np.testing.assert_array_equal(stats("median", x, 1, where=where), [2, NAN, NAN])
    assert_same(stats("quantile", np.ones((0, 2), "f4"), [0, 1], 0), np.full((2, 2), NAN, "f4"))
    assert stats("quantile", x, [], 0).shape == (0, 3)


def test_each_quantile_keeps_the_axis_order(device):
    result = fastnn.reduce_quantile(device.put(random((4, 5, 6)).T), [0.2, 0.7], 1)
    assert result.transpose(0, 2, 1).flags.c_contiguous


def test_dtype_rounds_once(nn):
    x = np.array([[1 + 2**-11, 1 + 2**-11 + 2**-40], [2049, 2050]])
    assert_same(nn.reduce_median(x, 1, dtype="f2"), np.float16([1 + 2**-10, 2050]))
    assert_same(nn.reduce_median(np.uint16([65535, 65534]), dtype="f4"), np.array(65534.5, "f4"))


@pytest.mark.parametrize("layout", ["fortran", "sliced", "misaligned"])
def test_out_has_the_quantiles_first(device, layout):
    x, q = random((7, 30, 9)), [0.9, 0.2]
    out = device.put(ar.laid_out(np.ones((2, 7, 9), "f4"), layout))
    assert fastnn.reduce_quantile(device.put(x), q, 1, out=out) is out
    check(device.get(out), x, q, axis=1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": 50}, ValueError, "q=50.0 must be from 0 to 1"),
        ({"q": [0.5, -0.1]}, ValueError, "q=-0.1"),
        ({"q": NAN}, ValueError, "q"),
        ({"q": [[0.5]]}, TypeError, "q, or each entry"),
        ({"q": "0.5"}, TypeError, "q"),
        ({"q": np.ma.masked_greater([0.5, 0.6], 0.55)}, TypeError, "q"),
        ({"method": "hazen"}, ValueError, "linear, lower, higher, nearest, midpoint"),
        ({"dtype": "i8"}, TypeError, "dtype=int64"),
        ({"x": np.ones(3, "c8")}, TypeError, "complex64"),
    ],
)
def test_bad_arguments(nn, arguments, error, message):
    with pytest.raises(error, match=message):
        nn.reduce_quantile(**{"x": np.ones(3), "q": 0.5} | arguments)


def test_a_changed_q_is_read_again(cpu):
    x = np.arange(11.0)
    for q in [0.1, 0.2], np.array([0.1, 0.2]):
        assert fastnn.reduce_quantile(x, q).tolist() == [1, 2]
        q[1] = 1
        assert fastnn.reduce_quantile(x, q).tolist() == [1, 10]
    assert [fastnn.reduce_quantile(x, q).shape for q in (0.5, (0.5,))] == [(), (1,)]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8", "u2"])
@pytest.mark.parametrize("axis", [0, 3, (0, 2), (0, 2, 3), None])
def test_same_bits_on_any_threads_and_for_any_view(cpu, dtype, axis):
    for kind, view in VIEWS.items():
        x = view(random((80, 9, 30, 50), dtype))
        fastnn.set_num_threads(1)
        expected = fastnn.reduce_quantile(x.copy(), [0.5, 0.9], axis)
        fastnn.set_num_threads(len(kind) % 6 + 2)
        assert_same_bits(fastnn.reduce_quantile(x, [0.5, 0.9], axis), expected)


@pytest.mark.parametrize("threads", [1, 7])
def test_scratch_keeps_its_bound_on_one_slice_of_a_hundred_million(threads):
    fastnn.set_num_threads(threads)
    x, found = np.tile(np.arange(10**6, dtype="f4"), 100), []
    for q in 0.5, np.linspace(0, 1, 101):
        assert peak_bytes(lambda q=q: found.append(fastnn.reduce_quantile(x, q))) < 2**24 + x.nbytes / 20
    assert found[0] == found[-1][50] == 499_999.5
