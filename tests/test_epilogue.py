"""The epilogue is its steps, one after another, however it is cut into tiles."""

import contextlib
import tracemalloc
from functools import partial

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, assert_within, exact, random
from hypothesis import given
from hypothesis import strategies as st
from test_memory import traced
from test_views import VIEWS, in_the_same_order

import fastnn
from fastnn import _reference as reference
from fastnn._core.backend import Backend
from fastnn._ops.execution import CACHE

NAN, INF = np.nan, np.inf


@contextlib.contextmanager
def tiles_of(size):
    with pytest.MonkeyPatch.context() as patch:
        for backend in Backend.__subclasses__():
            patch.setattr(backend, "tile_bytes", size)
        patch.setattr("fastnn._ops.stages._SHORTEST_RUN", 4)
        CACHE.clear()
        yield
    CACHE.clear()


@st.composite
def blocks(draw, shape, dtypes=ar.FLOATS):
    """x, with ties and perhaps special values; a bias or None; the other steps; and a gradient."""
    rng, axis = np.random.default_rng(draw(st.integers(0, 99))), draw(ar.axes(len(shape), most=1))[0]
    steps = {"axis": axis, "negative_slope": draw(st.sampled_from([0, 0.25, 1, 0.1, 3]))}
    if draw(st.booleans()):
        size = draw(st.sampled_from([1, 2, 3, 5, 9, 20]))
        steps["lrn"] = {"size": size, "origin": draw(st.sampled_from([0, -(size // 2)])), "alpha": 1.0}
        steps["lrn"] |= draw(st.sampled_from([{}, {"beta": 0.6, "bias": 2, "norm_by_size": False}]))
    others = [one for one in range(len(shape)) if one != axis % len(shape)]
    if others and draw(st.sampled_from([True, True, False])):
        drawn = draw(ar.regions([shape[one] for one in others]))
        steps["regions"] = fastnn.Regions(
            drawn.boundaries, axis=[others[one] for one in drawn.axis], overlapping=drawn.overlapping
        )
    special = draw(st.sampled_from([None, None, NAN, INF, -INF]))

    def transform(values):
        values = values.astype("f8") if "lrn" in steps else values.astype("f8").round()
        return np.where(rng.random(shape) < 0.02 * (special is not None), special or 0, values)

    dtype = draw(st.sampled_from(dtypes))
    x = draw(ar.arrays(shape, [dtype], lambda values: transform(values).astype(dtype)))
    bias = draw(st.none() | ar.arrays((shape[axis],), [dtype, dtype, np.dtype("f4"), np.dtype("i1")]))
    pooled = steps["regions"].output_shape(shape) if "regions" in steps else shape
    return x, bias, steps, draw(ar.arrays(pooled, [dtype, dtype, np.dtype("f4")]))


def separately(x, bias, grad, axis, negative_slope, lrn=None, regions=None):
    """The result and dx, in the working precision."""
    dtype, work = ar.native(x.dtype), "f8" if x.itemsize == 8 else "f4"
    sums = (
        x.astype(work)
        if bias is None
        else reference.bias_add(x.astype(work), bias.astype(dtype).astype(work), axis=axis)
    )
    y = activated = reference.epilogue(sums, axis=axis, negative_slope=negative_slope)
    grad = grad.astype(dtype).astype(work)
    if lrn:
        y = fastnn.lrn(y, axis=axis, **lrn)
    if regions:
        y, grad = fastnn.fractional_max_pool(y, regions), fastnn.fractional_max_pool_grad(grad, y, regions)
    if lrn:
        grad = fastnn.lrn_grad(grad, activated, axis=axis, **lrn)
    return y, reference.epilogue_grad(grad, sums, axis=axis, negative_slope=negative_slope)[0]


def check(results, x, bias, steps, grad):
    y, (dx, dbias), dtype = *results, ar.native(x.dtype)
    expected_y, expected_dx = separately(x, bias, grad, **steps)
    assert y.dtype == dx.dtype == dbias.dtype == dtype
    if "lrn" not in steps:
        assert_same(y, expected_y.astype(dtype))
        assert_same(dx, expected_dx.astype(dtype))
    else:
        relative = max(1e-14 if dtype == "f8" else 2e-6, ar.eps(dtype))
        assert_within(y, exact(expected_y), relative * abs(np.nan_to_num(exact(expected_y))))
        size = np.abs(np.nan_to_num(exact(expected_dx), posinf=0, neginf=0)).max() + abs(exact(grad)).max()
        assert_within(dx, exact(expected_dx), 2 * relative * size)
    total, magnitude = (reference.bias_add_grad(one, axis=steps["axis"]) for one in (exact(dx), abs(exact(dx))))
    assert_within(dbias, total, np.nan_to_num(ar.eps(dtype) * abs(total) + 32 * ar.eps("f8") * magnitude, posinf=0))


def has_close_maxima(x, bias, steps, grad):
    """Where LRN gives all but equal values, which of them wins is a matter of rounding."""
    if not ("lrn" in steps and "regions" in steps):
        return False
    y = separately(x, bias, x, steps["axis"], steps["negative_slope"], steps["lrn"])[0].astype("f8")
    ones, noise = np.ones(grad.shape), 1 + 1e-6 * random(y.shape, "f8")
    return any(
        (
            (
                fastnn.fractional_max_pool_grad(ones, y * factor, steps["regions"])
                != fastnn.fractional_max_pool_grad(ones, y, steps["regions"])
            ).any()
        )
        for factor in (noise, 1 / noise)
    )


@given(st.data(), ar.shapes(1, 5, 3000), st.sampled_from([1 << 20, 4000, 1000]))
def test_matches_the_separate_calls(nn, data, shape, tile_bytes):
    x, bias, steps, grad = block = data.draw(blocks(shape))
    if has_close_maxima(*block):
        del steps["lrn"]
    with tiles_of(tile_bytes):
        check((nn.epilogue(x, bias, **steps), nn.epilogue_grad(grad, x, bias, **steps)), *block)


@pytest.mark.parametrize("lrn", [{"size": 1, "alpha": 1.0}, {"size": 15}])
def test_a_wider_bias_is_rounded_to_the_result_between_steps_too(nn, lrn):
    x, bias = random((1, 16, 8), "f2"), random(16, "f4", 1)
    steps = {"axis": 1, "negative_slope": 0.25, "lrn": lrn}
    ar.assert_same_bits(nn.epilogue(x, bias, **steps), nn.epilogue(x, bias.astype("f2"), **steps))
    given, rounded = (nn.epilogue_grad(x, x, one, **steps)[0] for one in (bias, bias.astype("f2")))
    ar.assert_same_bits(given, rounded)


@given(st.data(), ar.shapes(1, 4, 150))
def test_any_chunks(data, shape):
    test_dask = pytest.importorskip("test_dask")
    x, bias, steps, grad = block = data.draw(blocks(shape))
    if has_close_maxima(*block):
        del steps["lrn"]
    lazy_x = data.draw(test_dask.chunked(x))
    others = [
        one if one is None or data.draw(st.booleans()) else data.draw(test_dask.chunked(one)) for one in (bias, grad)
    ]
    y, pair = fastnn.epilogue(lazy_x, others[0], **steps), fastnn.epilogue_grad(others[1], lazy_x, others[0], **steps)
    check((test_dask.computed(y), tuple(map(test_dask.computed, pair))), *block)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize(("dtype", "order"), [("f4", "nchw"), ("f4", "nhwc"), ("f2", "nhwc"), ("f8", "whcn")])
@pytest.mark.parametrize(("slope", "lrn"), [(0, None), (0.25, None), (0, {"alpha": 1.0})])
@pytest.mark.parametrize(("stride", "overlapping"), [(2, False), (2, True), (17, False)])
@pytest.mark.parametrize(("has_bias", "tile_bytes"), [(False, 1 << 20), (True, 1 << 20), (True, 20_000)])
def test_winners(nn, dtype, order, slope, lrn, stride, overlapping, has_bias, tile_bytes):
    """They are those of the activated values, among which dead units tie."""
    in_memory = ["nchw".index(letter) for letter in order]
    x = random((2, 12, 19, 21), dtype).transpose(in_memory).copy().transpose(np.argsort(in_memory))
    bias, work = random(12, dtype, 1) if has_bias else None, "f8" if dtype == "f8" else "f4"
    regions = fastnn.regular_regions(x.shape, stride, axis=(2, 3), overlapping=overlapping)
    steps, grad = {"axis": 1, "negative_slope": slope, "lrn": lrn}, random(regions.output_shape(x.shape), dtype, 2)
    expected = reference.fractional_max_pool(nn.epilogue(x.astype(work), bias, **steps), regions, return_winners=True)
    steps["regions"] = regions
    with tiles_of(tile_bytes):
        y, winners = nn.epilogue(x, bias, **steps, return_winners=True)
        assert_same(y, nn.epilogue(x, bias, **steps))
        assert_same(winners, expected[1])
        saved, searched = (nn.epilogue_grad(grad, x, bias, **steps, winners=one) for one in (winners, None))
        others = np.random.default_rng(0).integers(0, 11, grad.shape).astype(winners.dtype)
        dx = nn.epilogue_grad(grad, x, bias, **steps, winners=others)[0]
    for one, other in zip(saved, searched, strict=True):
        assert_same_bits(one, other)
    wide = [one if one is None else one.astype(work) for one in (grad, x, bias)]
    np.testing.assert_allclose(dx, reference.epilogue_grad(*wide, **steps, winners=others)[0], rtol=2e-3, atol=1e-5)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("dtype", ["f4", "f2", ar.bfloat16], ids=str)
@pytest.mark.parametrize(("slope", "has_bias"), [(0, True), (0.1, True), (0.1, False)])
@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "pooled", "ratio"),
    [
        ((3, 40, 45, 37), 3, (1, 2), 1.7),
        ((2, 11, 13, 1100), 3, (1, 2), 2),
        ((9, 70, 7, 7), 1, (2, 3), 1.7),
        ((2, 3, 301, 290), 1, (2, 3), 2),
        ((5, 400, 41), 0, 1, 1.5),
        ((2, 200, 190, 17), 3, (1, 2), 95),
    ],
)
def test_the_gradient_without_lrn_in_many_tiles(cpu, shape, axis, pooled, ratio, overlapping, slope, has_bias, dtype):
    x, bias = random(shape, dtype), random(shape[axis], "f4", 1) if has_bias else None
    regions = fastnn.fractional_regions(shape, ratio, axis=pooled, overlapping=overlapping, rng=0)
    steps, grad = (
        {"axis": axis, "negative_slope": slope, "regions": regions},
        random(regions.output_shape(shape), dtype),
    )
    y, winners = fastnn.epilogue(x, bias, **steps, return_winners=True)
    saved = fastnn.epilogue_grad(grad, x, bias, **steps, winners=winners)
    check((y, saved), x, bias, steps, grad)
    fastnn.set_num_threads(1)
    for searched, expected in zip(fastnn.epilogue_grad(grad, x, bias, **steps), saved, strict=True):
        assert_same_bits(searched, expected)


def with_wild_values(x, wild=True):
    chance = np.random.default_rng(0).random(x.shape) if wild else np.ones(x.shape)
    x[chance < 3e-3], x[chance < 2e-3], x[chance < 1e-3] = min(float(ar.ml_dtypes.finfo(x.dtype).max), 1e25), INF, NAN
    return x


def check_block(nn, x, bias, steps, grad):
    """With LRN and pooling. The winners' values must be the maxima, which leaves near ties free."""
    axis, slope, regions = steps["axis"], steps["negative_slope"], steps["regions"]
    y, winners = nn.epilogue(x, bias, **steps, return_winners=True)
    dx, dbias = nn.epilogue_grad(grad, x, bias, **steps, winners=winners)

    activated = separately(x, bias, x, axis, slope)[0].astype("f8")
    normalised = reference.lrn(activated, axis=axis, **steps["lrn"])
    expected, eps = reference.fractional_max_pool(normalised, regions), max(2e-6, ar.eps(x.dtype))
    assert_within(y, expected, eps * abs(np.nan_to_num(expected)))
    route = partial(fastnn.fractional_max_pool_grad, x=None, regions=regions, winners=winners)
    routed, wins, won = map(route, (grad.astype(x.dtype).astype("f8"), np.ones(y.shape), expected))
    np.testing.assert_allclose(won[wins > 0], (wins * normalised)[wins > 0], rtol=4e-6)
    expected = reference.lrn_grad(routed, activated, axis=axis, **steps["lrn"])
    expected = reference.epilogue_grad(expected, activated, axis=axis, negative_slope=slope)[0]
    assert_within(dx, expected, 2 * eps * np.abs(routed).max())
    assert_within(dbias, total := reference.bias_add_grad(exact(dx), axis=axis), eps * abs(np.nan_to_num(total)) + 1e-9)

    fastnn.set_num_threads(1)
    assert_same(nn.epilogue(x, bias, **steps), y)
    for searched, saved in zip(nn.epilogue_grad(grad, x, bias, **steps), (dx, dbias), strict=True):
        assert_same_bits(searched, saved)


BLOCKS = [
    ((3, 40, 45, 37), 3, (1, 2), 1.7),
    ((1, 30, 200, 100), 3, (1, 2), 2),  # rows that are cut
    ((2, 9, 11, 1100), 3, (1, 2), 2),
    ((300, 19, 7, 7), 1, (2, 3), 1.7),  # tiles that begin and end within images
    ((50, 5, 3, 2), 1, (2, 3), 1.5),  # planes shorter than any vector of 8
    ((2, 37, 55, 61), 1, (2, 3), 2),
    ((1, 20, 301, 290), 1, (2, 3), 2),
    ((2, 18, 9, 20, 21), 1, (2, 3, 4), 2),
    ((21, 400, 41), 0, 1, 1.5),
]


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize(("shape", "axis", "pooled", "ratio"), BLOCKS)
@pytest.mark.parametrize(("dtype", "grad_dtype"), [("f4", "f4"), ("f2", "f8")])
@pytest.mark.parametrize(("slope", "overlapping", "wild"), [(0, True, False), (0.1, False, False), (0.1, True, True)])
@pytest.mark.parametrize("lrn", [{}, {"size": 4, "origin": 1, "beta": 0.6}, {"size": 16, "origin": -8, "beta": 0.5}])
def test_the_block_in_many_tiles(cpu, shape, axis, pooled, ratio, dtype, grad_dtype, slope, overlapping, wild, lrn):
    x, bias = with_wild_values(random(shape, dtype), wild), random(shape[axis], "f4", 1)
    regions = fastnn.fractional_regions(shape, ratio, axis=pooled, overlapping=overlapping, rng=0)
    steps = {"axis": axis, "negative_slope": slope, "lrn": lrn | {"alpha": 1.0}, "regions": regions}
    check_block(fastnn, x, bias, steps, random(regions.output_shape(shape), grad_dtype))


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("beta", [0.75, 0.6])
@pytest.mark.parametrize(("large", "large_grad"), [(1e9, 1), (1e19, 1), (3e38, 1), (1, 1e35)])
def test_a_large_value_is_right_and_changes_no_other_pixel(nn, axis, beta, large, large_grad):
    x, regions = abs(random((2, 20, 20, 20))), fastnn.regular_regions((2, 20, 20, 20), 2, axis=2)
    if axis == 1:
        regions = fastnn.regular_regions(x.shape, 2, axis=(2, 3))
    steps, grad = {"axis": axis, "lrn": {"alpha": 1.0, "beta": beta}, "regions": regions}, random(x.shape)
    grad = fastnn.fractional_max_pool(grad, regions)
    before = nn.epilogue(x, **steps), nn.epilogue_grad(grad, x, **steps)[0]
    x[0, 7, 7, 7], grad[0] = large, grad[0] * large_grad
    y, dx = nn.epilogue(x, **steps), nn.epilogue_grad(grad, x, **steps)[0]
    np.testing.assert_allclose(y, reference.epilogue(x.astype("f8"), **steps), rtol=2e-6, atol=1e-38)
    expected = reference.epilogue_grad(grad.astype("f8"), x.astype("f8"), **steps)[0]
    np.testing.assert_allclose(dx, expected, rtol=0, atol=1e-5 * large_grad)
    near = (0, slice(None), 7, 7) if axis == 1 else (0, 7, 7)
    np.testing.assert_allclose(dx[near], expected[near], rtol=1e-2, atol=1e-38)
    assert_same_bits(y[0, :, :2], before[0][0, :, :2])
    assert_same_bits(dx[1], before[1][1])


def test_wide_winners_from_a_tile_of_small_cells(cpu):
    x, regions = random((3, 150_000)), fastnn.Regions([[*range(0, 80_000, 4), 150_000]], axis=1)
    steps = {"axis": 0, "lrn": {"size": 1}, "regions": regions, "return_winners": True}
    expected = reference.fractional_max_pool(fastnn.epilogue(x, axis=0, lrn={"size": 1}), regions, return_winners=True)
    with tiles_of(1 << 20):
        assert_same(fastnn.epilogue(x, **steps)[1], expected[1])


@pytest.mark.parametrize("lrn", [None, {"size": 3, "alpha": 1.0}])
def test_winners_in_chunks(lrn):
    test_dask = pytest.importorskip("test_dask")
    x, bias, regions = random((5, 300)), random(5, "f4", 1), fastnn.Regions([[0, 2, 5, 300]], axis=1, overlapping=True)
    steps, lazy_x = {"axis": 0, "lrn": lrn, "regions": regions}, test_dask.da.from_array(x, (2, (4, 296)))
    y, winners = fastnn.epilogue(lazy_x, bias, **steps, return_winners=True)
    assert_same(test_dask.computed(winners), fastnn.epilogue(x, bias, **steps, return_winners=True)[1])
    lazy, expected = fastnn.epilogue_grad(y, lazy_x, bias, **steps, winners=winners), test_dask.computed(y)
    for result, right in zip(lazy, fastnn.epilogue_grad(expected, x, bias, **steps), strict=True):
        np.testing.assert_allclose(test_dask.computed(result), right, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((90_001, 2, 2), 1), ((7, 5, 3, 2, 2), 2)])
def test_the_bias_gradient_of_many_tiny_samples(nn, shape, axis):
    x, grad = np.random.default_rng(0).integers(-9, 9, (2, *shape)).astype("f4")
    _, dbias = nn.epilogue_grad(grad, x, np.full(shape[axis], 0.5, "f4"), axis=axis)
    assert_same(dbias, np.where(x >= 0, grad, 0).sum(tuple(set(range(len(shape))) - {axis})))


def test_the_gradient_is_the_derivative(nn):
    x, bias = random((2, 6, 7, 5), "f8"), random(6, "f8", 1)
    steps = {"axis": 1, "negative_slope": 0.2, "lrn": {"alpha": 1.0}}
    steps["regions"] = fastnn.regular_regions(x.shape, 2, axis=(2, 3), overlapping=True)
    grad = random(steps["regions"].output_shape(x.shape), "f8", 2)
    dx, dbias = nn.epilogue_grad(grad, x, bias, **steps)
    np.testing.assert_allclose(
        dx, ar.finite_difference(lambda x: reference.epilogue(x, bias, **steps), x, grad), atol=1e-7
    )
    np.testing.assert_allclose(
        dbias, ar.finite_difference(lambda b: reference.epilogue(x, b, **steps), bias, grad), atol=1e-7
    )


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("tile_bytes", [1 << 20, 20_000])
def test_the_gradient_goes_where_the_forward_pass_chose(nn, dtype, order, tile_bytes):
    """LRN with no bias and beta 0.5 ignores the scale, so all that tells a cell's positions apart is rounding."""
    x = (abs(random((2, 12, 1, 1), "f8")) * (1 + abs(random((2, 1, 21, 41), "f8", 1)))).astype(dtype)
    x = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))
    steps = {"axis": 1, "lrn": {"size": 5, "alpha": 1.0, "beta": 0.5, "bias": 0}}
    regions = fastnn.regular_regions(x.shape, 2, axis=(2, 3), overlapping=True)
    grad = np.ones(regions.output_shape(x.shape), dtype)
    wide = x.astype("f8" if dtype == "f8" else "f4")
    with tiles_of(tile_bytes):
        _, winners = nn.epilogue(x, **steps, regions=regions, return_winners=True)
        dx, _ = nn.epilogue_grad(grad, x, **steps, regions=regions)
    routed = nn.fractional_max_pool_grad(grad.astype(wide.dtype), None, regions, winners=winners)
    np.testing.assert_allclose(dx, nn.epilogue_grad(routed, wide, **steps)[0], rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", ar.FLOATS, ids=str)
def test_the_edges_of_relu(nn, dtype):
    x, grad = np.array([NAN, -INF, -2, -0.0, 0, 3], dtype), np.array([1, INF, NAN, 1, 1, 1], dtype)
    y = nn.epilogue(x, axis=0)
    assert np.isnan(y[0])
    assert_same_bits(y[1:], np.array([0, 0, 0, 0, 3], dtype))
    for result in nn.epilogue_grad(grad, x, axis=0):
        assert_same(result, np.array([1, 0, 0, 0, 0, 1], dtype))
    assert nn.epilogue_grad(np.ones_like(x), x, axis=0, negative_slope=0.5)[0].tolist() == [1, 0.5, 0.5, 0.5, 0.5, 1]


def test_an_infinite_bias_meets_every_value(nn):
    x, regions = np.float32([[1, -INF, 1, 2], [1, INF, 1, 2]]), fastnn.regular_regions((2, 4), 2, axis=1)
    np.testing.assert_array_equal(
        nn.epilogue(x, np.float32([INF, -INF]), axis=0, regions=regions), [[NAN, INF], [NAN, 0]]
    )


def test_values_that_take_lrn_out_of_its_range(nn):
    x = abs(random((3, 40, 30, 20))) * np.where(random((3, 40, 30, 20), seed=1) > 3, np.float32(1e30), 1)
    steps = {"axis": 1, "negative_slope": 0, "lrn": {"alpha": 1.0}}
    steps["regions"] = fastnn.regular_regions(x.shape, 2, axis=(2, 3))
    bias, grad = random(40), random(steps["regions"].output_shape(x.shape))
    with tiles_of(50_000):
        check((nn.epilogue(x, bias, **steps), nn.epilogue_grad(grad, x, bias, **steps)), x, bias, steps, grad)


@pytest.mark.parametrize(
    ("n", "stride", "overlapping", "boundaries"),
    [
        (6, 2, True, [0, 2, 4, 6]),
        (7, 2, True, [0, 2, 4, 7]),
        (7, 2, False, [0, 2, 4, 6, 7]),
        (1, 2, True, [0, 1]),
        (5, 10**30, False, [0, 5]),
    ],
)
def test_regular_regions(n, stride, overlapping, boundaries):
    expected = fastnn.Regions([boundaries], axis=-1, overlapping=overlapping)
    assert fastnn.regular_regions((3, n), stride, axis=-1, overlapping=overlapping) == expected


def test_padding_moves_the_boundaries_down():
    regions = fastnn.regular_regions((8, 7, 1), (2, 3, 2), axis=(0, 1, 2), overlapping=True, padding=(1, 2, 1))
    assert [one.tolist() for one in regions.boundaries] == [[0, 1, 3, 5, 8], [0, 1, 4, 7], [0, 1]]
    for padding, error in [(2, ValueError), (-1, ValueError), (0.5, TypeError), ((1, 1), ValueError)]:
        with pytest.raises(error, match="padding"):
            fastnn.regular_regions((4, 6), 2, axis=1, padding=padding)


def test_the_last_window(nn):
    x, regions = -np.arange(1, 7, dtype="f4")[None], fastnn.regular_regions((1, 6), 2, axis=1, overlapping=True)
    assert nn.epilogue(x, axis=0, negative_slope=1, regions=regions).tolist() == [[-1, -3, -5]]


X, REGIONS = np.ones((4, 6), "f4"), fastnn.regular_regions((4, 6), 2, axis=1)


@pytest.mark.parametrize(
    ("keywords", "error", "named"),
    [
        ({"x": X.astype("i4")}, TypeError, "x has dtype int32"),
        ({"axis": (0, 1)}, ValueError, "exactly one"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"axis": -1, "regions": REGIONS}, ValueError, "axis=-1 must not be"),
        ({"bias": X[0]}, ValueError, "bias has shape"),
        ({"bias": X[:, 0] * 1j}, TypeError, "bias has dtype"),
        ({"negative_slope": -0.1}, ValueError, "negative_slope=-0.1"),
        ({"negative_slope": NAN}, ValueError, "negative_slope=nan"),
        ({"negative_slope": None}, TypeError, "negative_slope"),
        ({"lrn": 5}, TypeError, "lrn must be a mapping"),
        ({"lrn": {"k": 2}}, TypeError, "no other keys"),
        ({"lrn": {"axis": 0}}, TypeError, "no other keys"),
        ({"lrn": {"size": 0}}, ValueError, "size=0"),
        ({"regions": [0, 2, 6]}, TypeError, "regions is a list"),
        ({"x": X[:, 1:], "regions": REGIONS}, ValueError, "x has length 5"),
    ],
)
def test_errors_name_the_argument(nn, keywords, error, named):
    for function in nn.epilogue, partial(nn.epilogue_grad, X):
        with pytest.raises(error, match=named):
            function(**{"x": X, "axis": 0} | keywords)


def test_other_errors(nn):
    with pytest.raises(ValueError, match="grad has shape"):
        nn.epilogue_grad(X, X, axis=0, regions=REGIONS)
    for stride, error in [(0, ValueError), (1.5, TypeError), ((2, 2), ValueError)]:
        with pytest.raises(error, match="stride"):
            fastnn.regular_regions((4, 6), stride, axis=1)


def test_empty_arrays(nn):
    regions = fastnn.regular_regions((0, 3, 6), 2, axis=2)
    y = nn.epilogue(np.ones((0, 3, 6)), np.ones(3), axis=1, lrn={}, regions=regions)
    dx, dbias = nn.epilogue_grad(y, np.ones((0, 3, 6)), axis=1, lrn={}, regions=regions)
    assert (y.shape, dx.shape, dbias.tolist()) == ((0, 3, 3), (0, 3, 6), [0, 0, 0])


def block_for(x, lrn=True, stride=2, axis=1):
    """Both calls on it, as functions of `out`."""
    pooled = (2, 3) if axis == 1 else (1, 2)
    steps = {"axis": axis, "lrn": {"alpha": 1.0} if lrn else None}
    steps["regions"] = stride and fastnn.regular_regions(x.shape, stride, axis=pooled, overlapping=True)
    bias = np.linspace(-1, 1, x.shape[axis], dtype="f4").tolist()
    forward = partial(fastnn.epilogue, x, bias, **steps)
    return forward, partial(fastnn.epilogue_grad, forward(), x, bias, **steps)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("lrn", "stride"), [(None, 2), (None, 6), ({"size": 3}, None), ({"size": 13}, None)], ids=str)
def test_a_bias_of_another_type_or_stride_gives_the_same(nn, dtype, lrn, stride):
    x, bias = random((2, 14, 12, 12), dtype), random((28,), "f2")[::2]
    steps = {"axis": 1, "lrn": lrn, "regions": stride and fastnn.regular_regions(x.shape, stride, axis=(2, 3))}
    expected = nn.epilogue(x, bias.astype(dtype), **steps)
    for other in bias.copy(), bias.astype(dtype).repeat(2)[::2]:
        np.testing.assert_array_equal(nn.epilogue(x, other, **steps), expected)


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("steps", [{}, {"lrn": False}, {"stride": None, "axis": 3}])
def test_same_bits_on_any_threads_and_for_any_view(cpu, kind, steps):
    view = VIEWS[kind](random((4, 30, 130, 140)))
    fastnn.set_num_threads(1)
    y, pair = (call() for call in block_for(in_the_same_order(view), **steps))
    fastnn.set_num_threads(len(kind) % 6 + 2)
    forward, backward = block_for(view, **steps)
    for result, expected in zip((forward(), *backward()), (y, *pair), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("layout", ["fortran", "sliced", "misaligned"])
def test_out_of_any_layout(device, layout):
    with tiles_of(5000):
        forward, backward = block_for(device.put(random((3, 8, 15, 21))))
        expected = [device.get(one) for one in (forward(), *backward())]
        y, *pair = outs = [device.put(ar.laid_out(np.ones_like(one), layout)) for one in expected]
        forward(out=y), backward(out=pair)
    for out, right in zip(outs, expected, strict=True):
        assert_same_bits(device.get(out), right)


@pytest.mark.parametrize("threads", [1, 3])
def test_tiles_of_more_shapes_than_one_batch_holds(cpu, threads):
    x, bias = random((2, 5, 4000)), random(5)
    steps = {"axis": 1, "negative_slope": 0.25}
    steps["regions"] = fastnn.fractional_regions(x.shape, 1.44, axis=2, overlapping=True, rng=0)
    grad = random(steps["regions"].output_shape(x.shape))
    fastnn.set_num_threads(threads)
    with tiles_of(2000):
        for _ in range(2):
            check(
                (fastnn.epilogue(x, bias, **steps), fastnn.epilogue_grad(grad, x, bias, **steps)), x, bias, steps, grad
            )


def test_out_may_be_an_input(device):
    for steps in {"stride": None}, {"stride": None, "lrn": False}:
        forward, backward = block_for(x := device.put(random((3, 8, 15, 21))), **steps)
        y, (dx, dbias) = forward(), backward()
        assert_same_bits(device.get(backward(out=(backward.args[0], dbias))[0]), device.get(dx))
        assert_same_bits(device.get(forward(out=x)), device.get(y))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        ((64, 96, 55, 55), {}),
        ((1, 8, 1500, 1500), {}),
        ((1, 1500, 1500, 8), {"axis": 3}),
        ((1, 2, 3000, 3000), {"lrn": False, "stride": 100}),
        ((2, 2_000_000, 2, 2), {}),
        ((1, 256, 256, 256), {"axis": 3, "lrn": False, "stride": 256}),
        ((1000, 2, 2, 5000), {"axis": 3, "lrn": False, "stride": None}),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_scratch_is_bounded(shape, steps, dtype):
    x = np.ones(shape, dtype)
    for call in block_for(x, **steps):
        call = partial(call.func, *call.args[:-1], np.array(call.args[-1], "f4"), **call.keywords)
        out = call()
        with traced():
            call(out=out)
            assert tracemalloc.get_traced_memory()[1] <= (16 << 20) + x.nbytes / 20


def test_scratch_is_bounded_for_a_wide_window_small_cells_and_wide_winners():
    x = np.ones((48, 8, 2000), "f4")
    steps = {"axis": 0, "lrn": {"size": 15}, "regions": fastnn.regular_regions(x.shape, 1, axis=(1, 2))}
    winners, out = np.zeros(x.shape, "i8"), (np.empty_like(x), np.empty(48, "f4"))
    with traced():
        fastnn.epilogue_grad(x, x, **steps, winners=winners, out=out)
        assert tracemalloc.get_traced_memory()[1] <= (16 << 20) + x.nbytes / 20


def test_winners_do_not_change_the_order_in_which_dbias_adds_up():
    """Two huge gradients cancel, so the others show where they were rounded."""
    x = abs(random((161, 161, 16), "f4"))
    steps = {"axis": 2, "regions": fastnn.regular_regions(x.shape, 20, axis=(0, 1), overlapping=True)}
    y, winners = fastnn.epilogue(x, **steps, return_winners=True)
    grad = np.full_like(y, 0.3)
    grad[0, 0], grad[-1, -1] = 2.0**52, -(2.0**52)
    assert_same_bits(*(fastnn.epilogue_grad(grad, x, **steps, winners=one)[1] for one in (None, winners)))
