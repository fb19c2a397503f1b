import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_within, exact, random
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn import Regions, fractional_regions
from fastnn import _reference as reference

ORDERED = ar.FLOATS * 2 + ar.INTEGERS


def with_ties(values):
    """Few distinct values, and for floats a few NaNs and infinities."""
    if values.dtype.kind in "iu":
        return values | 7 if values.itemsize == 1 else values >> (8 * values.itemsize - 2) << (8 * values.itemsize - 2)
    wide = values.astype("f8")
    return np.select([wide > 2.3, wide < -1.5], [np.nan, -np.inf], np.round(wide)).astype(values.dtype)


def check_average(result, oracle, values, regions):
    precision = ar.eps(result.dtype) * (1 if result.itemsize == 2 else 8)
    assert_within(result, oracle(exact(values), regions), precision * oracle(abs(exact(values)), regions))


def check_max_gradient(nn, grad, x, regions):
    # Halves add up in float32, and every type in the index order of the cells.
    wide = grad.astype("f4" if grad.dtype.name in ("float16", "bfloat16") else ar.native(grad.dtype))
    expected = reference.fractional_max_pool_grad(wide, x.astype("f4") if x.dtype == ar.bfloat16 else x, regions)
    assert_same(nn.fractional_max_pool_grad(grad, x, regions), expected.astype(ar.native(grad.dtype)))
    y, winners = nn.fractional_max_pool(x, regions, return_winners=True)
    values = x.astype("f4" if x.dtype == ar.bfloat16 else ar.native(x.dtype))
    maxima, places = reference.fractional_max_pool(values, regions, return_winners=True)
    assert_same(y, maxima.astype(ar.native(x.dtype)))
    assert_same(winners, places)
    assert_same(
        nn.fractional_max_pool_grad(grad, None, regions, winners=winners), expected.astype(ar.native(grad.dtype))
    )


@given(st.data(), ar.shapes(size=3000), st.sampled_from([with_ties, np.asarray]))
def test_max_and_its_gradient_match_the_reference(nn, data, shape, transform):
    x, regions = data.draw(ar.arrays(shape, ORDERED, transform)), data.draw(ar.regions(shape))
    y = nn.fractional_max_pool(x, regions)
    assert_same(y, reference.fractional_max_pool(x.astype(ar.native(x.dtype)), regions))
    check_max_gradient(nn, data.draw(ar.arrays(y.shape, ORDERED)), x, regions)


@given(st.data(), ar.shapes(size=3000), st.none() | st.sampled_from(ar.FLOATS))
def test_average_and_its_gradient_match_the_reference(nn, data, shape, dtype):
    x, regions = data.draw(ar.arrays(shape, ORDERED + ar.BOOL)), data.draw(ar.regions(shape))
    y = nn.fractional_avg_pool(x, regions, dtype=dtype)
    assert y.dtype == (dtype or ar.floating(x.dtype))
    check_average(y, reference.fractional_avg_pool, x, regions)
    grad = data.draw(ar.arrays(y.shape, ORDERED + ar.BOOL))
    dx = nn.fractional_avg_pool_grad(grad, regions)
    assert dx.dtype == ar.floating(grad.dtype)
    check_average(dx, reference.fractional_avg_pool_grad, grad, regions)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize(("dtype", "layout"), [("f4", "c"), ("f4", "fortran"), ("f2", "permuted"), ("f8", "c")])
@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [
        ((2, 45, 50, 40), (1, 2), (31, 35)),
        ((30, 60, 61), (1, 2), (42, 35)),
        ((90, 400, 3), (0, 1), (20, 130)),
        ((25, 3, 30, 35, 2), (0, 2, 3), (11, 13, 14)),
        ((70001,), 0, 3000),
        ((5, 40000), 0, 3),
        pytest.param((2500, 7, 7), (1, 2), (4, 5), id="short rows"),
        pytest.param((300, 5, 19), (1, 2), (3, 3), id="small planes of wide cells"),
        pytest.param((70, 5, 7, 6, 2), (1, 2, 3), (4, 5, 4), id="small volumes"),
        pytest.param((5, 4, 20_003), (0, 1), (3, 3), id="channels in many tiles"),
        pytest.param((100001, 3), 0, 3, id="long cells"),
        pytest.param((2, 300, 410), (1, 2), 2, id="large cells"),
        pytest.param((100, 190, 70), (0, 1), (1, 2), id="large cells, many channels"),
        pytest.param((3, 50000), (0, 1), (2, 2), id="flat large cells"),
    ],
)
def test_many_tiles(nn, shape, axis, size, dtype, layout, overlapping):
    regions = fractional_regions(shape, output_size=size, axis=axis, overlapping=overlapping, rng=0)
    x = ar.laid_out(np.minimum(random(shape, dtype).round(1), 2), layout)
    grad = ar.laid_out(random(regions.output_shape(shape), dtype, 1), layout)
    assert_same(nn.fractional_max_pool(x, regions), reference.fractional_max_pool(x, regions))
    check_max_gradient(nn, grad, x, regions)
    check_average(nn.fractional_avg_pool(x, regions), reference.fractional_avg_pool, x, regions)
    check_average(nn.fractional_avg_pool_grad(grad, regions), reference.fractional_avg_pool_grad, grad, regions)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(2, 3, 70_001, 1), (1, 67, 33_001, 1), (50, 51, 52, 19)], ids=str)
def test_a_cell_whose_pieces_are_cut_again(cpu, shape, order):
    x = np.array(random(shape), order=order)
    regions, flat = fractional_regions(shape, output_size=1, axis=(0, 1, 2)), x.reshape(-1, shape[3])
    y, winners = fastnn.fractional_max_pool(x, regions, return_winners=True)
    assert (y.ravel().tolist(), winners.ravel().tolist()) == (flat.max(0).tolist(), flat.argmax(0).tolist())
    check_average(fastnn.fractional_avg_pool(x, regions), reference.fractional_avg_pool, x, regions)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_gradients_match_finite_differences(nn, kind):
    regions = Regions([[0, 1, 3, 6], [0, 2, 5]], axis=(0, 2), overlapping=True)
    x, grad = random((6, 2, 5), "f8"), random((3, 2, 2), "f8", 1)
    expected = ar.finite_difference(lambda x: getattr(nn, f"fractional_{kind}_pool")(x, regions), x, grad)
    dx = nn.fractional_max_pool_grad(grad, x, regions) if kind == "max" else nn.fractional_avg_pool_grad(grad, regions)
    np.testing.assert_allclose(dx, expected, atol=1e-8)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_winner_counts_through_its_own_cell_in_index_order(nn, order):
    x = np.array([[0, 1, 0, 0, 0], [1, 0, 0, 2, 2], [0, 0, 0, 0, 3]], "f4", order=order)
    regions = Regions([[0, 2, 5], [0, 2, 3]], axis=(1, 0))
    y, winners = nn.fractional_max_pool(x, regions, return_winners=True)
    assert (y.tolist(), winners.tolist()) == ([[1, 2], [0, 3]], [[1, 4], [0, 2]])


@pytest.mark.parametrize(
    ("boundaries", "overlapping", "dtype"),
    [([0, 256], True, "u1"), ([0, 256, 257], False, "u1"), ([0, 256, 257], True, "u2"), ([0, 1, 65538], False, "u4")],
)
def test_winners_have_the_smallest_dtype(nn, boundaries, overlapping, dtype):
    x, regions = np.arange(boundaries[-1], dtype="f4"), Regions([boundaries], axis=0, overlapping=overlapping)
    y, winners = nn.fractional_max_pool(x, regions, return_winners=True)
    assert_same(winners, (y - boundaries[:-1]).astype(dtype))
    empty = nn.fractional_max_pool(np.empty((len(x), 0), "f4"), regions, return_winners=True)[1]
    assert (empty.shape, empty.dtype) == ((len(y), 0), dtype)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "i8"])
@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "ratio"),
    [
        ((3, 9, 11), (1, 2), 1.6),
        ((9, 11, 20), (0, 1), 1.6),
        ((5, 2, 7, 6), (0, 2, 3), 1.6),
        ((2, 200, 190), (1, 2), 95),
    ],
)
def test_a_winner_beyond_its_cell_gets_no_gradient(nn, shape, axis, ratio, overlapping, dtype):
    regions = fractional_regions(shape, ratio, axis=axis, overlapping=overlapping, rng=0)
    grad, limits = random(regions.output_shape(shape)), np.iinfo(dtype)
    wild = np.array([limits.max, limits.min, -1 if limits.min else 0, 2 ** (limits.bits // 2) + 1, *range(12)], dtype)
    winners = np.random.default_rng(0).choice(wild, grad.shape)
    expected = reference.fractional_max_pool_grad(grad, None, regions, winners=winners)
    assert_same(nn.fractional_max_pool_grad(grad, None, regions, winners=winners), expected)
    assert_same(nn.fractional_max_pool_grad(grad, random(shape, "f8"), regions, winners=winners), expected)


@pytest.mark.parametrize("step", [1, 2])
def test_out_is_a_pair_with_winners(device, step):
    x = random((4, 9, 12))
    regions = fractional_regions(x.shape, 1.5, axis=(1, 2), rng=0)
    expected = reference.fractional_max_pool(x, regions, return_winners=True)
    out = tuple(device.put(np.zeros((*one.shape, step), one.dtype))[..., 0] for one in expected)
    results = fastnn.fractional_max_pool(device.put(x), regions, return_winners=True, out=out)
    for result, given_out, right in zip(results, out, expected, strict=True):
        assert result is given_out
        assert_same(device.get(result), right)
    dx = fastnn.fractional_max_pool_grad(out[0], None, regions, winners=out[1])
    assert_same(device.get(dx), reference.fractional_max_pool_grad(expected[0], x, regions))


def test_chosen_regions(nn):
    y = nn.fractional_max_pool(np.arange(25).reshape(5, 5), Regions([[0, 2, 5]] * 2, axis=(0, 1)))
    assert y.tolist() == [[6, 9], [21, 24]]


def test_three_axes(nn):
    y = nn.fractional_max_pool(np.arange(27).reshape(3, 3, 3), Regions([[0, 1, 3]] * 3, axis=(0, 1, 2)))
    assert y.ravel().tolist() == [0, 2, 6, 8, 18, 20, 24, 26]


@pytest.mark.parametrize("dtype", ar.FLOATS)
def test_max_keeps_nan_and_minus_infinity(nn, dtype):
    x, regions = np.array([1, np.nan, np.nan, 5, -np.inf, -np.inf], dtype), Regions([[0, 4, 6]], axis=0)
    assert_same(nn.fractional_max_pool(x, regions), np.array([np.nan, -np.inf], dtype))
    assert nn.fractional_max_pool_grad(np.array([2, 3]), x, regions).tolist() == [0, 2, 0, 0, 3, 0]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("length", [7, 5000, 1_000_000])
def test_a_long_average_keeps_its_digits(nn, dtype, length):
    x = np.full((length, 2), 0.1, dtype)
    assert_within(nn.fractional_avg_pool(x, Regions([[0, length]], axis=0)), exact(x[:1]), 0.8 * ar.eps(dtype))


@pytest.mark.parametrize("dtype", ar.FLOATS)
@pytest.mark.parametrize("width", [2, 9])
def test_an_average_survives_huge_and_infinite_values(nn, dtype, width):
    limits = ar.ml_dtypes.finfo(dtype)
    means = np.array([float(limits.max) / 1.5, float(limits.tiny), np.inf, np.nan, 1]).astype(dtype)
    y = nn.fractional_avg_pool(means.repeat(width), Regions([range(0, 5 * width + 1, width)], axis=0))
    assert_within(y, exact(means), 8 * ar.eps(dtype) * np.nan_to_num(exact(means), posinf=0))


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("shape", [(5, 7, 12), (5, 8, 13), (3, 9, 16), (3, 6, 17), (2, 301, 34), (1, 5, 40_001)])
@pytest.mark.parametrize("row_stride", [2, 3])
def test_planes_in_pairs_of_columns(cpu, shape, row_stride, overlapping):
    x = with_ties(random(shape))
    regions = fastnn.regular_regions(shape, (row_stride, 2), axis=(1, 2), overlapping=overlapping)
    expected = reference.fractional_max_pool(x, regions, return_winners=True)
    assert_same(fastnn.fractional_max_pool(x, regions), expected[0])
    for result, right in zip(fastnn.fractional_max_pool(x, regions, return_winners=True), expected, strict=True):
        assert_same(result, right)
    grad, others = random(expected[0].shape).round(), np.random.default_rng(0).integers(0, 14, expected[0].shape, "u1")
    for winners in None, expected[1], others:
        right = reference.fractional_max_pool_grad(grad, x, regions, winners=winners)
        assert_same(fastnn.fractional_max_pool_grad(grad, x, regions, winners=winners), right)


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("ratio", [1, 1.44, (2.9, 1.1), (1, 2)], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(3, 9, 33, 1), (2, 7, 259, 1), (1, 301, 515, 1), (1, 6, 40_001, 1), (2, 6, 9001, 3)]
    + [(2, 8, 67, channels) for channels in (2, 3, 5, 7, 8, 9, 19)]
    + [(5, 14, 14, 1), (3, 9, 8, 1), (3, 9, 7, 1), (3, 9, 3, 3), (2, 5, 2, 8)],
    ids=str,
)
def test_the_gradient_of_crowded_cells(cpu, shape, ratio, overlapping):
    regions = fractional_regions(shape, ratio, axis=(1, 2), overlapping=overlapping, rng=0)
    grad = random(regions.output_shape(shape))
    grad.flat[::7], grad.flat[::101] = -0.0, np.nan
    winners = np.random.default_rng(0).integers(0, 8, grad.shape, "u1")
    result = fastnn.fractional_max_pool_grad(grad, None, regions, winners=winners)
    expected = reference.fractional_max_pool_grad(grad, None, regions, winners=winners)
    assert_same(result, expected)
    assert not np.signbit(result[result == 0]).any()


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("axis", [1, 2, (1, 2)], ids=str)
def test_every_number_of_channels(cpu, dtype, overlapping, axis):
    for channels in range(1, 70):
        x = random((2, 5, 7, channels), dtype)
        regions = fractional_regions(x.shape, 1.44, axis=axis, overlapping=overlapping, rng=0)
        maxima = reference.fractional_max_pool(x, regions)
        assert_same(fastnn.fractional_max_pool(x, regions), maxima)
        gradient = fastnn.fractional_max_pool_grad(maxima, x, regions)
        assert_same(gradient, reference.fractional_max_pool_grad(maxima, x, regions))
