"""Variances, places, pairs of results, and values that are left out."""

import math
import sys
from fractions import Fraction
from functools import partial

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, assert_within, exact, random
from devices import Emulated
from hypothesis import given
from hypothesis import strategies as st
from operations import PAIRS, REDUCTIONS, dtypes_of, suited_to
from test_views import VIEWS, in_the_same_order, peak_bytes

import fastnn
from fastnn import _reference as reference
from fastnn._core.arguments import as_tuple

NAN, INF = np.nan, np.inf
VARIANCES = ["reduce_var", "reduce_std", "reduce_moments"]
# The emulator compiles for each, and these take every kind of state.
FEW_DTYPES = [np.dtype(name) for name in ("f4", "f8", "i2", "c8")]


def check(result, name, x, **options):
    """Against the reference, within the table of docs/accuracy.md."""
    is_exact = name[7:] in ("min", "max", "minmax", "argmin", "argmax", "all", "any")
    results = as_tuple(result)
    if is_exact or results[0].dtype.kind in "iu":
        plain = x.astype("f4" if x.dtype == ar.bfloat16 else ar.native(x.dtype))
        for ours, expected in zip(results, as_tuple(getattr(reference, name)(plain, **options)), strict=True):
            assert_same(ours, expected.astype(x.dtype) if expected.dtype != ours.dtype == ar.bfloat16 else expected)
        return
    values = exact(x.astype("f8") if x.dtype.kind in "iu" and name in VARIANCES else x)
    expected, magnitudes = (as_tuple(getattr(reference, name)(v, **options)) for v in (values, abs(values)))
    for number, ours in enumerate(results):
        eps, size = ar.eps(ours.dtype), abs(expected[number])
        if name in VARIANCES and number == len(results) - 1:
            assert ours.dtype.kind != "c"
            bound = max(2 * eps, 1e-12) * size
        elif name == "reduce_logsumexp":  # whose top may cancel the logarithm
            bound = max(eps, 8 * min(eps, ar.eps("f4"))) * (size + np.log(max(x.size // max(ours.size, 1), 1)))
        else:
            chain = max(x.size // max(ours.size, 1) / 8, 1) if name == "reduce_prod" else 1
            bound = eps * size + 32 * ar.eps("f8") * chain * magnitudes[number]
        assert_within(ours, expected[number], np.where(np.isfinite(bound), bound, 0))


@st.composite
def with_gaps(draw, name, shape, dtypes):
    """An array with ties, and perhaps NaNs and infs, and the options that leave some of it out."""
    rng, options = np.random.default_rng(draw(st.integers(0, 99))), {}
    share, special = draw(st.sampled_from([0.01, 0.3, 0.95, 0])), draw(st.sampled_from([NAN, NAN, INF, -INF]))

    def transform(values):
        values = suited_to(name)(values)
        if "arg" in name and values.dtype != bool:
            values = values.astype("f8").clip(-1, 1).round().astype("i8").astype(values.dtype)
        if values.dtype.kind in "biu" or (values.dtype.kind == "c" and not np.isnan(special)):
            return values
        value = complex(0, NAN) if values.dtype.kind == "c" and share == 0.3 else special
        return np.where(rng.random(shape) < share, np.array(value, values.dtype), values).astype(values.dtype)

    x = draw(ar.arrays(shape, dtypes, transform))
    if name[7:] not in ("all", "any", "count"):
        options["skipna"] = draw(st.booleans())
    if draw(st.booleans()):
        own = [n if draw(st.booleans()) else 1 for n in shape][draw(st.sampled_from([0, 0, 1])) :]
        mask = np.asarray(rng.random(own) < draw(st.sampled_from([0.5, 0.99, 0.02])))
        options["where"] = ar.laid_out(mask, draw(st.sampled_from(ar.LAYOUTS)))
    if name in VARIANCES:
        options["ddof"] = draw(st.sampled_from([0, 1, 2.5]))
    return x, options | {"axis": draw(st.none() | ar.axes(len(shape), 0)), "keepdims": draw(st.booleans())}


@pytest.mark.parametrize("name", REDUCTIONS)
@given(st.data(), ar.shapes(0, 6, size=20000))
def test_matches_the_reference_whatever_is_left_out(nn, name, data, shape):
    dtypes = [one for one in dtypes_of(name) if one in FEW_DTYPES or not isinstance(nn.device, Emulated)]
    x, options = data.draw(with_gaps(name, shape, dtypes))
    check(getattr(nn, name)(x, **options), name, x, **options)


@pytest.mark.parametrize("name", ["reduce_moments", "reduce_var", "reduce_euclidean_norm"])
@pytest.mark.parametrize("dtype", ["c8", "c16", "f8"])
def test_short_rows_whose_totals_take_several_tiles(cpu, name, dtype):
    for width in 93, 187, 373, 511:
        x = random((64, width), dtype)
        check(getattr(fastnn, name)(x, 0), name, x, axis=0)


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_mean"])
@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("skipna", [False, True])
def test_small_terms_are_not_added_one_by_one_to_a_large_one(nn, name, dtype, skipna):
    for large in np.s_[:4], np.s_[-4:]:
        x = np.full((8, 512), 0.999 * 2.0**-53, dtype)
        x[:, large] = 1
        check(getattr(nn, name)(x, 1, skipna=skipna), name, x, axis=1)


def test_counts(nn):
    x = np.array([[1, NAN, INF], [NAN, NAN, NAN], [0, -0.0, 2]], "f4")
    assert_same(nn.reduce_count(x, 1), np.int64([2, 0, 3]))
    assert_same(nn.reduce_count(x, 0, where=np.array([[False], [True], [True]])), np.int64([1, 1, 1]))
    assert nn.reduce_count(np.array([complex(1, NAN), complex(NAN, 1), 1j], "c8")) == 1
    assert_same(nn.reduce_count(np.ones((0, 2), "f4"), 0), np.int64([0, 0]))


def test_a_count_is_exact_beyond_the_integers_of_float32(cpu):
    assert fastnn.reduce_count(np.broadcast_to(np.float32(1), 2**25 + 1)) == 2**25 + 1


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("name", ["reduce_moments", "reduce_minmax", "reduce_argmax", "reduce_count"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i8"])
@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [
        ((200_001,), 0, "C"),
        ((70_003, 3), 0, "C"),
        ((70_003, 3), 1, "C"),
        ((500, 700), 0, "C"),
        ((500, 700), (0, 1), "F"),
        ((400, 11, 7, 7), (0, 2, 3), "C"),
        ((3, 1000, 2, 8, 5), (0, 1, 3), "F"),
        ((2,) * 15, tuple(range(0, 15, 2)), "C"),
    ],
)
def test_many_tiles_and_slices(nn, name, dtype, shape, axis, order):
    x = np.asarray(random(shape, "u1") % 251, dtype, order)
    check(getattr(nn, name)(x, axis), name, x, axis=axis)
    where = random(shape, bool, 1)
    check(getattr(nn, name)(x, axis, where=where), name, x, axis=axis, where=where)


def test_the_reference_is_numpys():
    x, where = random((5, 6, 7), "f8"), random((6, 7), bool)
    holes = np.where(where, x, NAN)
    for name in ("sum", "mean", "prod", "min", "max", "var", "std", "argmin", "argmax"):
        ours = partial(getattr(reference, f"reduce_{name}"), axis=2)
        np.testing.assert_allclose(ours(x), getattr(np, name)(x, 2))
        for result in ours(holes, skipna=True), ours(x, where=where):
            np.testing.assert_allclose(result, getattr(np, f"nan{name}")(holes, 2))


def rational_moments(line):
    """Of floats, which are whole multiples of a power of two."""
    ratios = [value.as_integer_ratio() for value in line]
    unit = max(below for _, below in ratios)
    whole, n = [above * (unit // below) for above, below in ratios], len(line)
    return Fraction(sum(whole), n * unit), Fraction(n * sum(v * v for v in whole) - sum(whole) ** 2, (n * unit) ** 2)


def hard_lines(dtype, n):
    rng, eps, large = np.random.default_rng(0), ar.eps(dtype), 2.0 ** (7 if dtype == "f2" else 40)
    yield large * (1.9 + eps * rng.integers(0, 3, n))  # only the last digit differs
    yield large * (1.9 + eps * (np.arange(n) == n // 2))  # and only once
    yield large * np.where(np.arange(n) == 0, 1, 1e-3 + 1e-5 * rng.random(n))  # an outlier comes first
    yield large * (1 + eps * np.arange(n) / 64)  # a drift
    yield rng.standard_normal(n) * large ** rng.uniform(-1, 1, n)
    yield large * (1 + 30 * math.sqrt(eps) * rng.standard_normal(n))


def assert_is_rational(moments, lines):
    for line, mean, variance in zip(lines.astype("f8").tolist(), *moments, strict=True):
        right_mean, right_variance = rational_moments(line)
        eps, size = Fraction(ar.eps(lines.dtype)), Fraction(max(map(abs, line)))
        assert abs(Fraction(float(mean)) - right_mean) <= eps * abs(right_mean) + size / 2**47
        if right_variance > 1e-4 or lines.dtype != "f2":  # else it is subnormal
            assert abs(Fraction(float(variance)) - right_variance) <= max(eps, Fraction(1, 10**12)) * right_variance


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("n", [3, 77, 5001, 150_001])
def test_moments_match_rational_arithmetic(nn, dtype, n):
    lines = np.array(list(hard_lines(dtype, n))).astype(dtype)
    holed = np.insert(lines, [0, n // 3], NAN, 1)
    assert_is_rational(nn.reduce_moments(lines, 1), lines)
    assert_is_rational(nn.reduce_moments(np.ascontiguousarray(holed.T), 0, skipna=True), lines)


@pytest.fixture(params=["whole", "chunked"])
def stats(request, nn):
    """The functions, on whole arrays or through Dask."""
    if request.param == "whole":
        return lambda name, x, *axis, **options: getattr(nn, f"reduce_{name}")(np.asarray(x), *axis, **options)
    da = pytest.importorskip("dask.array")

    def chunked(name, x, *axis, **options):
        x = np.asarray(x)
        x = da.from_array(nn.device.put(x), [max(n // 5, 2) for n in x.shape], asarray=False)
        results = da.compute(getattr(fastnn, f"reduce_{name}")(x, *axis, **options), scheduler="sync")[0]
        return tuple(map(nn.device.get, results)) if isinstance(results, tuple) else nn.device.get(results)

    return chunked


def test_variances_that_other_libraries_get_wrong(stats):
    assert stats("var", np.float32(2**23 + np.array([0, 1, 3]))) == np.float32(14 / 9)
    assert stats("var", [0.1] * 3) == stats("var", [1e308] * 7) == stats("var", np.full(999, 0.1, "f4")) == 0
    np.testing.assert_array_equal([stats("var", [1.0, 4], ddof=ddof) for ddof in (1.5, 2, 3)], [9, NAN, NAN])
    assert_same(stats("std", np.float16([0, 600] * 500)), np.array(300, "f2"))
    assert_same(stats("var", np.complex64([1 + 2j, 3 - 2j, -1 + 3j])), np.array(22 / 3, "f4"))
    gappy = np.tile(np.float32([299, 301, NAN]), 2**20)
    assert (stats("mean", gappy, skipna=True), stats("std", gappy, skipna=True)) == (300, 1)
    assert stats("std", np.float32([3e38, -3e38])) == np.float32(3e38)
    assert stats("std", np.float32([3e-30, -3e-30])) == np.float32(3e-30)
    assert stats("moments", [1.5e308, -1.5e308] * 3) == (0, INF)
    np.testing.assert_array_equal(stats("moments", [1, INF, 2, 3]), [INF, NAN])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.filterwarnings("error")
def test_nothing_left_and_infs(stats, dtype):
    x = np.array([[NAN, NAN], [NAN, INF], [-INF, INF]], dtype)
    expected = {"sum": [0, INF, NAN], "prod": [1, INF, -INF], "euclidean_norm": [0, INF, INF], "mean": [NAN, INF, NAN]}
    expected |= {"min": [NAN, INF, -INF], "std": [NAN] * 3, "argmin": [-1, 1, 0], "argmax": [-1, 1, 1]}
    for name, values in expected.items():
        np.testing.assert_array_equal(stats(name, x, 1, skipna=True), values, name)


@pytest.mark.parametrize("dtype", ["i2", "i8", "u8", "?"])
def test_nothing_left_of_whole_numbers(stats, dtype):
    low, high = (False, True) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x, where = np.array([[low] * 3, [high] * 3, [1] * 3], dtype), np.array([[0, 1, 1], [0, 0, 1], [0, 0, 0]], bool)
    assert [one.tolist() for one in stats("minmax", x, 1, where=where)] == [[low, high, high], [low, high, low]]
    assert stats("argmin", x, 1, where=where).tolist() == stats("argmax", x, 1, where=where).tolist() == [1, 2, -1]
    assert (stats("all", x, 1, where=where)[2], stats("any", x, 1, where=where)[2]) == (True, False)


def test_masked_values_do_not_leak_in(stats):
    x, where = [[2, NAN, 6], [INF, 1, 5]], [[True, False, True], [False, True, True]]
    assert [stats(name, x, 1, where=where).tolist() for name in ("sum", "var", "max")] == [[8, 6], [4, 4], [6, 5]]
    assert (stats("max", x, where=False).tolist(), stats("sum", [1.0, 2], where=True)) == (
        pytest.approx(NAN, nan_ok=True),
        3,
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_nan_of_any_bits_is_a_value_unless_it_is_skipped(stats, dtype):
    x = np.array([[0, 0, 0], [0, -1, 0], [0, np.iinfo(f"i{dtype[1]}").max, 0]], f"i{dtype[1]}").view(dtype)
    for where in {}, {"where": np.ones(3, bool)}:
        for name in ("mean", "max", "var"):
            np.testing.assert_array_equal(stats(name, x, 1, **where), [0, NAN, NAN])
            np.testing.assert_array_equal(stats(name, x, 1, skipna=True, **where), [0, 0, 0])
        assert stats("argmin", x, 1, **where).tolist() == [0, 1, 1]


def test_places_follow_the_index_order(stats):
    specials = np.float32([INF, 2, NAN, -INF, NAN])
    assert stats("argmax", specials) == stats("argmin", specials) == 2
    assert stats("argmax", np.array([[0, 0, 7, 0], [7, 0, 0, 0]], "f4", order="F")) == 2
    assert stats("argmax", np.float32([[[1, 9], [4, 4]], [[9, 0], [4, 8]]]), (2, 0)).tolist() == [1, 3]
    assert stats("argmax", np.float32([-0.0, 0.0, -1])) == stats("argmin", np.float32([0.0, -0.0, 1])) == 0


@pytest.mark.skipif(sys.maxsize < 2**32, reason="too little address space")
def test_a_place_beyond_32_bits():
    x = np.zeros(2**31 + 9, "i1")  # whose pages are never written
    x[2**31 + 5] = 1
    assert fastnn.reduce_argmax(x) == 2147483653


@pytest.mark.parametrize(
    ("source", "dtype", "mean", "variance"),
    [("u1", None, "f8", "f8"), ("u1", "f4", "f4", "f4"), ("f2", "f4", "f4", "f4"), ("c8", None, "c8", "f4")],
)
def test_result_dtypes(nn, source, dtype, mean, variance):
    x = random((9, 5), source)
    assert [one.dtype for one in nn.reduce_moments(x, 0, dtype=dtype)] == [mean, variance]
    assert nn.reduce_std(x, 0, dtype=dtype).dtype == variance


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("layout", ["fortran", "sliced", "misaligned"])
def test_out_is_a_pair_of_any_layout(device, name, layout):
    call = partial(getattr(fastnn, name), device.put(random((7, 30, 9))), 1)
    expected = [device.get(one) for one in call()]
    out = tuple(
        device.put(ar.laid_out(np.ones_like(one), kind)) for one, kind in zip(expected, ("c", layout), strict=True)
    )
    for returned, given_, right in zip(call(out=out), out, expected, strict=True):
        assert returned is given_
        assert_same_bits(device.get(returned), right)


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_may_interleave_and_overlap_the_input(device, name):
    x = device.put(random((40, 600)))
    expected = np.stack([device.get(one) for one in getattr(fastnn, name)(x, 1)], 1)
    getattr(fastnn, name)(x, 1, out=(x[-1, :80:2], x[-1, 1:80:2]))
    assert_same_bits(device.get(x)[-1, :80].reshape(40, 2), expected)


@pytest.mark.parametrize("name", PAIRS)
def test_a_bad_pair_is_refused_and_untouched(device, name):
    x, good = device.put(random((3, 4))), device.put(np.ones(4, "f4"))
    for out, error in [
        (good, TypeError),
        ((good,), ValueError),
        ((good, None), TypeError),
        ((good, good[::-1]), ValueError),
        ((good, device.put(np.ones(4, "f8"))), TypeError),
        ((good, device.put(np.ones(3, "f4"))), ValueError),
    ]:
        with pytest.raises(error, match=r"^out "):
            getattr(fastnn, name)(x, 0, out=out)
    assert (device.get(good) == 1).all()


def test_pairs_of_scalars_and_of_nothing(cpu):
    assert [type(one) for one in fastnn.reduce_minmax(np.int8([3, 1]))] == [np.int8] * 2
    np.testing.assert_array_equal(fastnn.reduce_moments(np.ones((0, 2)), 0), [[NAN] * 2] * 2)
    assert [one.shape for one in fastnn.reduce_minmax(np.ones((0, 2)), 1)] == [(0,)] * 2
    with pytest.raises(ValueError, match="empty"):
        fastnn.reduce_minmax(np.ones((0, 2)), 0)


def test_out_may_be_the_mask(device):
    x, where = random((300, 300), bool), random((300, 300), bool, 1)
    mask = device.put(where.copy())
    assert_same(device.get(fastnn.reduce_all(device.put(x), (), where=mask, out=mask[::-1])), x | ~where)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("name", ["reduce_mean", "reduce_argmin", *PAIRS])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("axis", [0, 3, (0, 2, 3)])
def test_same_bits_on_any_threads_and_for_any_view(cpu, name, dtype, axis):
    for kind, view in VIEWS.items():
        x, where = view(random((40, 9, 30, 50), dtype)), view(random((40, 9, 30, 50), bool, 1))
        for mask in None, where:
            fastnn.set_num_threads(1)
            expected = getattr(fastnn, name)(in_the_same_order(x), axis, where=mask if mask is None else mask.copy())
            fastnn.set_num_threads(len(kind) % 6 + 2)
            assert_same_bits(np.array(getattr(fastnn, name)(x, axis, where=mask)), np.array(expected))


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_argmax", *PAIRS])
def test_a_mask_is_not_expanded(name):
    fastnn.set_num_threads(1)
    x, where = np.ones((64, 512, 512), "f2"), random((64, 1, 512), bool)
    assert peak_bytes(lambda: getattr(fastnn, name)(x, (0, 1), where=where, skipna=True)) < x.size / 10


@pytest.mark.parametrize("length", [3, 17, 23, 24, 70])
def test_a_row_of_huge_values_changes_no_other_variance(cpu, length):
    x = np.random.default_rng(0).standard_normal((301, length))
    wild = x.copy()
    wild[::5] *= 2.0**500
    expected = fastnn.reduce_std(x, 1)
    expected[::5] *= 2.0**500
    np.testing.assert_array_equal(fastnn.reduce_std(wild, 1), expected)


@pytest.mark.parametrize("dtype", ["f4", "f2", "i4", "i2"])
@pytest.mark.parametrize("name", ["argmin", "argmax"])
def test_the_first_place_in_short_rows_with_ties_and_unlike_nans(cpu, name, dtype):
    if dtype[0] == "i":
        choices = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, -1], dtype)
    else:
        choices = np.array([-INF, INF, 0.0, -0.0, -1, 1, NAN, -NAN, 0], dtype)
        choices.view(f"i{choices.itemsize}")[-1] = -1  # a NaN with every bit set
    rng = np.random.default_rng(0)
    for length in range(2, 35):
        x = np.concatenate([rng.choice(rng.choice(choices, 3), (5, length)) for _ in range(41)])
        assert_same(getattr(fastnn, f"reduce_{name}")(x, 1), getattr(x, name)(1))
        assert_same(getattr(fastnn, f"reduce_{name}")(x[::2, 1:], 1), getattr(x[::2, 1:], name)(1))
        blocks = x.reshape(5, 41, length)
        expected = getattr(blocks.transpose(1, 0, 2).reshape(41, -1), name)(1)
        assert_same(getattr(fastnn, f"reduce_{name}")(blocks, (0, 2)), expected)
