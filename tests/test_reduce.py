import math

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, assert_within, exact, random
from hypothesis import given
from hypothesis import strategies as st
from operations import dtypes_of, suited_to

import fastnn
from fastnn import _reference as reference

EVERY = dtypes_of("reduce_sum")
NAMES = [f"reduce_{name}" for name in ("sum", "mean", "prod", "euclidean_norm", "min", "max", "all", "any")]
FLOAT64 = 32 * ar.eps("f8")


def numpy_result(name, x, **options):
    """NumPy's answer, with its dtype: bfloat16 stays bfloat16."""
    if name == "reduce_euclidean_norm":
        return getattr(reference, name)(x.astype(ar.floating(x.dtype)), **options)
    result = getattr(np, name[7:])(x.astype("f4" if x.dtype == ar.bfloat16 else ar.native(x.dtype)), **options)
    return result.astype(ar.bfloat16) if x.dtype == ar.bfloat16 and result.dtype != bool else result


def check(nn, name, x, dtype=None, **options):
    result = getattr(nn, name)(x, **options, **({} if dtype is None else {"dtype": dtype}))
    if name[7:] in ("min", "max", "all", "any") or result.dtype.kind in "iu":
        expected = numpy_result(name, x, **options)
        assert_same(result, expected if dtype is None else expected.astype(dtype))
        return
    assert result.dtype == (dtype or numpy_result(name, x.ravel()[:1]).dtype)
    expected, magnitudes = (getattr(reference, name)(v, **options) for v in (exact(x), abs(exact(x))))
    chain = x.size // max(result.size, 1) / 8 if name == "reduce_prod" else 1  # a product's roundings all add up
    assert_within(result, expected, ar.eps(result.dtype) * abs(expected) + FLOAT64 * max(chain, 1) * magnitudes)


@pytest.mark.parametrize("name", NAMES)
@given(st.data(), ar.shapes(0, 7, size=40000), st.booleans())
def test_matches_numpy(nn, name, data, shape, keepdims):
    x = data.draw(ar.arrays(shape, dtypes_of(name), suited_to(name)))
    check(nn, name, x, axis=data.draw(st.none() | ar.axes(len(shape), 0)), keepdims=keepdims)


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_mean", "reduce_prod", "reduce_euclidean_norm"])
@pytest.mark.parametrize("source", EVERY, ids=str)
def test_dtype_names_the_result_only(nn, name, source):
    x = suited_to(name)(random((5, 3, 37), source))
    results = ar.COMPLEX + ar.FLOATS * (source.kind != "c" or name == "reduce_euclidean_norm")
    for dtype in results + ar.INTEGERS * (source.kind in "biu" and name in ("reduce_sum", "reduce_prod")):
        check(nn, name, x, dtype, axis=0)


def test_bools_summed_and_multiplied_as_bools(nn):
    x = np.array([[True] * 256, [False] * 255 + [True], [False] * 256])
    assert nn.reduce_sum(x, 1, dtype=bool).tolist() == [True, True, False]
    assert nn.reduce_prod(x, 1, dtype=bool).tolist() == [True, False, False]
    assert nn.reduce_sum(np.array([0, 2, 255], "u1").view(bool)) == 2


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300_001,), 0),
        ((100_003, 3), 0),
        ((100_003, 3), 1),
        ((5, 70_001), 0),
        ((5, 70_001), 1),
        ((1100, 1300), 0),
        ((600, 11, 7, 7), (0, 2, 3)),
        ((3, 3000, 2, 40, 5), (1, 3)),
        ((2,) * 17, tuple(range(0, 17, 2))),
    ],
)
def test_many_tiles_and_slices(nn, name, dtype, shape, axis):
    if name == "reduce_euclidean_norm":
        ar.skip_unless_exact_is_wider(dtype)
    check(nn, name, suited_to(name)(random(shape, dtype)), axis=axis)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@given(st.data(), st.integers(1, 60000), st.integers(1, 5), st.sampled_from([0, 1]), st.sampled_from([0, 1, 12]))
def test_sums_match_fsum(nn, dtype, data, length, width, axis, decades):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    signs = rng.choice([1, data.draw(st.sampled_from([1, -1]))], (width, length))
    lines = (0.1 * signs * 10 ** rng.uniform(-decades, decades, (width, length))).astype(dtype)
    expected = exact([math.fsum(line) for line in lines.tolist()])
    bound = FLOAT64 * abs(exact(lines)).sum(1) + (ar.eps(dtype) * abs(expected) if dtype == "f4" else 0)
    x = np.ascontiguousarray(lines if axis else lines.T)
    assert_within(nn.reduce_sum(x, axis), expected, bound)
    assert_within(nn.reduce_mean(x, axis), expected / length, bound / length)


@pytest.mark.parametrize("shape", [(4_000_000, 1), (2_000_000, 2), (100_000, 40)])
def test_long_float64_sums_do_not_drift(nn, shape):
    expected = exact(np.full(shape[1], 0.1)) * shape[0]
    assert_within(nn.reduce_sum(np.full(shape, 0.1), 0), expected, FLOAT64 * expected)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize(("name", "dtype"), [("sum", "f2"), ("sum", "f4"), ("mean", "f8"), ("euclidean_norm", "f8")])
@pytest.mark.parametrize("width", [67, 1100])
def test_columns_of_every_height(cpu, name, dtype, width):
    for height in [*range(1, 200, 3), 64, 128]:
        check(fastnn, f"reduce_{name}", abs(random((2, height, width), dtype)), axis=1)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("name", ["sum", "prod", "max"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1"])
def test_short_runs_of_every_length(cpu, name, dtype):
    name = f"reduce_{name}"
    x = suited_to(name)(random((37, 260), dtype))
    for length in [*range(1, 67), 127, 128, 255, 256]:
        check(fastnn, name, x[:, :length].copy(), axis=1)
        assert_same(getattr(fastnn, name)(x[:, :length], 1), getattr(fastnn, name)(x[:, :length].copy(), 1))


@pytest.mark.parametrize(("value", "dtype"), [(255, "u1"), (-128, "i1"), (65535, "u2"), (-32768, "i2")])
def test_runs_of_the_largest_small_integers_do_not_overflow(cpu, value, dtype):
    for length in range(1, 1100, 3):
        assert fastnn.reduce_sum(np.full((5, length), value, dtype), 1).tolist() == [value * length] * 5


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["sum", "prod", "euclidean_norm", "max"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
@pytest.mark.parametrize("shape", [(70, 1800), (131, 4097), (19, 16383), (40, 9, 3000)], ids=str)
def test_batches_of_runs_that_take_several_chains(cpu, name, dtype, shape):
    name, axis = f"reduce_{name}", (0, 2) if len(shape) == 3 else 1
    x = suited_to(name)(random(shape, dtype))
    check(fastnn, name, x, axis=axis)
    with_gaps = np.concatenate([x, x], -1)[..., : shape[-1]]
    assert_same_bits(getattr(fastnn, name)(with_gaps, axis), getattr(fastnn, name)(x, axis))


def test_a_sum_does_not_stall_down_a_column(nn):
    assert nn.reduce_sum(np.float32([[2**24] * 2] + [[1, 1]] * 1000), 0).tolist() == [16778216] * 2


@pytest.mark.parametrize(("value", "count", "dtype"), [(2, 70000, "f2"), (200, 1000, "u1"), (2.0**1023, 99, "f8")])
def test_a_mean_does_not_overflow(nn, value, count, dtype):
    assert nn.reduce_mean(np.full(count, value, dtype)) == value


@pytest.mark.parametrize("name", ["reduce_min", "reduce_max", "reduce_sum", "reduce_euclidean_norm", "reduce_prod"])
@pytest.mark.parametrize("dtype", ar.FLOATS, ids=str)
@pytest.mark.parametrize("length", [3, 8, 77, 300])
def test_nan_propagates_from_every_position(nn, name, dtype, length):
    x = np.where(np.eye(length + 1, length), np.nan, 1).astype(dtype)  # the last row has none
    for array, axis in [(x, 1), (np.ascontiguousarray(x.T), 0)]:
        assert np.isnan(getattr(nn, name)(array, axis)).tolist() == [True] * length + [False]


@pytest.mark.parametrize("name", ["reduce_sum", "reduce_mean", "reduce_prod", "reduce_euclidean_norm"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_infinity_stays_infinite(nn, name, dtype):
    x = np.ones((3000, 2), dtype)
    x[5] = np.inf
    assert getattr(nn, name)(x, 0).tolist() == [np.inf] * 2
    assert getattr(nn, name)(x) == np.inf


@pytest.mark.parametrize(("dtype", "decades"), [("f2", 3), (ar.bfloat16, 36), ("f4", 36), ("f8", 306), ("c16", 306)])
def test_no_square_overflows_or_underflows(nn, dtype, decades):
    ar.skip_unless_exact_is_wider(dtype)
    rng = np.random.default_rng(0)
    scales = 10 ** np.linspace(-decades, decades, 2000)[:, None]
    check(nn, "reduce_euclidean_norm", (rng.uniform(0.1, 9, (2000, 9)) * scales).astype(dtype), axis=1)


def test_known_norms(nn):
    assert nn.reduce_euclidean_norm(np.array([3e200, 4e200])) == pytest.approx(5e200, rel=1e-15)
    assert nn.reduce_euclidean_norm(np.array([3, 4]) * 5e-324) == 5 * 5e-324


def test_products(nn):
    assert nn.reduce_prod(np.arange(1, 9).reshape(2, 2, 2), (0, 2)).tolist() == [60, 672]
    assert nn.reduce_prod(np.tile(np.float32([2.0**100, 2.0**-100]), 5000)) == 1


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shape", "axis"), [((0, 3), 1), ((0, 3), 0), ((0, 0), 1), ((2, 0), None), ((2, 0), ())])
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_empty_input_follows_numpy(nn, name, shape, axis):
    x = np.ones(shape, "f4")
    try:
        expected = numpy_result(name, x, axis=axis)
    except ValueError:
        with pytest.raises(ValueError, match="empty"):
            getattr(nn, name)(x, axis)
    else:
        assert_same(getattr(nn, name)(x, axis), expected)


def test_no_axes_reduces_nothing(nn):
    x = random((3, 5))
    assert_same(nn.reduce_sum(x, ()), x)
    assert_same(nn.reduce_euclidean_norm(x, []), abs(x))


def test_scalars(cpu):
    assert type(fastnn.reduce_sum(np.ones(3, "f4"))) is np.float32
    assert type(fastnn.reduce_any(2.5, keepdims=True)) is np.bool_
    assert fastnn.reduce_sum(7, axis=0) == 7
    out = np.zeros((), "i8")
    assert fastnn.reduce_max([1, 5], out=out) is out
    assert out == 5


def test_numpys_highest_rank(cpu):
    rank = ar.HIGHEST_RANK
    x = random((2, 1, 1, 1) * (rank // 4), "c8")
    check(fastnn, "reduce_sum", x, axis=tuple(range(0, rank, 8)))


@pytest.mark.parametrize("name", ["reduce_any", "reduce_all"])
@pytest.mark.parametrize("position", [5, -1])
def test_a_search_finds_one_element_among_many(cpu, name, position):
    x = np.full(1 << 24, name == "reduce_all")
    x[position] = name == "reduce_any"
    assert getattr(fastnn, name)(x) == (name == "reduce_any")


@pytest.mark.parametrize("width", [3, 37, 128, 700])
@pytest.mark.parametrize("rows", [7, 9, 63, 64, 65, 73, 130, 1031])
def test_columns_whose_rows_lie_unevenly_apart(cpu, rows, width):
    """Some bands are folded together where they lie, and others one by one."""
    whole = random((5, rows + 3, width + 2), "f8")
    for view in whole[:, :rows, :width], whole[::-1, 1:-2, 2:], whole.astype("f4")[:, :rows, :width]:
        x = view.copy()
        total = fastnn.reduce_sum(x, (0, 1))
        bound = (ar.eps(x.dtype) * abs(total) + 32 * ar.eps("f8") * abs(x).sum((0, 1))).astype("f8")
        assert_within(total, exact(x).sum((0, 1)), bound)
        assert_same_bits(fastnn.reduce_sum(view, (0, 1)), total)
        assert_same(fastnn.reduce_argmax(view, (0, 1)), x.reshape(-1, width).argmax(0))
