import contextlib
import itertools

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same_bits, assert_within, exact, random
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn import _reference as reference
from fastnn._devices import BACKENDS
from fastnn._gpu import boxes, long_window
from fastnn._ops import execution

PLAIN = {"size": 3, "axis": -1, "alpha": 1, "beta": 1, "bias": 1, "norm_by_size": False}
SOURCES = ar.FLOATS * 3 + ar.INTEGERS + ar.BOOL


def tolerance(dtype):
    return {4: 2e-6, 8: 1e-14}.get(dtype.itemsize) or ar.eps(dtype)


def check_forward(nn, x, dtype=None, **options):
    y = nn.lrn(x, dtype=dtype, **options)
    assert y.dtype == (dtype or ar.floating(x.dtype))
    expected = reference.lrn(exact(x), **options)
    assert_within(y, expected, tolerance(y.dtype) * abs(expected))


def check_gradient(nn, grad, x, dtype=None, **options):
    dx = nn.lrn_grad(grad, x, dtype=dtype, **options)
    assert dx.dtype == (dtype or ar.floating(x.dtype))
    grad, x = exact(grad.astype(dx.dtype)), exact(x)
    # With every sign made positive, the gradient is one term minus the others.
    own = abs(grad) * reference._Lrn(**options).norm_and_power(x)[1]
    magnitudes = 2 * own - reference.lrn_grad(abs(grad), abs(x), **options)
    assert_within(dx, reference.lrn_grad(grad, x, **options), 2 * tolerance(dx.dtype) * magnitudes)


@st.composite
def options(draw, rank):
    axis = draw(ar.axes(rank))
    size = tuple(draw(st.integers(1, 7) | st.integers(1, 20) | st.integers(1, 150)) for _ in axis)
    return {
        "axis": axis,
        "size": size,
        "origin": tuple(draw(st.just(0) | st.integers(-(n // 2), (n - 1) // 2)) for n in size),
        "alpha": draw(st.sampled_from([1.0, 1e-4, 30.0])),
        "beta": draw(st.sampled_from([0.75, 0.5, 1.0]) | st.floats(0.01, 1)),
        "bias": draw(st.sampled_from([1.0, 2.5, 0.0, 1e-6])),
        "norm_by_size": draw(st.booleans()),
        "dtype": draw(st.none() | st.sampled_from(ar.FLOATS)),
    }


@given(st.data(), ar.shapes())
def test_matches_the_reference(nn, data, shape):
    check_forward(nn, data.draw(ar.arrays(shape, SOURCES)), **data.draw(options(len(shape))))


@given(st.data(), ar.shapes())
def test_gradient_matches_the_reference(nn, data, shape):
    grad, x = data.draw(ar.arrays(shape, [*ar.FLOATS, np.dtype("i1")])), data.draw(ar.arrays(shape, SOURCES))
    check_gradient(nn, grad, x, **data.draw(options(len(shape))))


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [
        ((2, 90, 1100), 1, 5),
        ((12, 9001), 0, 4),
        ((700, 97), 1, 9),
        ((70001,), 0, 6),
        ((2, 150, 310), (1, 2), 5),
        ((2, 301, 110), (1, 2), 5),
        ((30, 45, 55), (0, 1, 2), 3),
        ((60, 27, 27), (0, 1, 2), (40, 5, 5)),
        ((50, 60, 40), (0, 1), (3, 4)),
        ((40, 3, 50, 20), (0, 2, 3), 3),
        ((300, 300), (0, 1), (41, 70)),
        ((130, 700), 0, 40),
        ((9000,), 0, 1200),
        ((2,) * 13, tuple(range(13)), 3),
    ],
)
def test_many_tiles(nn, shape, axis, size, dtype):
    x, grad = random(shape, dtype), random(shape, dtype, 1)
    check_forward(nn, x, size=size, axis=axis, alpha=2.0)
    check_gradient(nn, grad, x, size=size, axis=axis, alpha=2.0)


@pytest.mark.parametrize("beta", [0.5, 0.75, 1.0, 0.6, 0.999, 0.1])
@pytest.mark.parametrize("bias", [0.0, 1.0])
@pytest.mark.parametrize(("dtype", "decades"), [("f4", 37), ("f4", 5), (ar.bfloat16, 37), ("f8", 150), ("f8", 40)])
def test_is_accurate_over_the_whole_range(nn, dtype, decades, bias, beta):
    if decades > 100:
        ar.skip_unless_exact_is_wider(dtype)
    rng = np.random.default_rng(0)
    x = (rng.uniform(1, 2, (600, 7)) * 10 ** rng.uniform(-decades, decades, (600, 1))).astype(dtype)
    grad = (random(x.shape, "f8") * 10 ** rng.uniform(-30, 20, x.shape) * (rng.random(x.shape) < 0.7)).astype(dtype)
    settings = PLAIN | {"beta": beta, "bias": bias}
    check_forward(nn, x, **settings)
    check_gradient(nn, grad, x, **settings)


@pytest.mark.parametrize("beta", [0.05, 0.3, 0.5, 0.6, 0.75, 0.9, 0.9999])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_any_power_is_accurate_for_every_mantissa_and_exponent(cpu, dtype, beta):
    x = (2 ** np.linspace(-19, 19, 100_003)).astype(dtype)
    check_forward(fastnn, x, **PLAIN | {"beta": beta, "bias": 0, "size": 1})


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("beta", [0.75, 0.6, 0.999, 0.01])
@pytest.mark.parametrize("bias", [1.0, 2.0, 3e-7, 1e7, 1e-30])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_is_accurate_where_the_sum_adds_little_to_the_bias(nn, dtype, bias, beta):
    x = np.sqrt(bias * 2 ** np.linspace(-14, 0, 4000)).astype(dtype)
    x = np.concatenate([x, np.random.default_rng(0).permutation(x)])
    check_forward(nn, x, **PLAIN | {"beta": beta, "bias": bias, "size": 1})
    check_gradient(nn, x, x, **PLAIN | {"beta": beta, "bias": bias})


@pytest.mark.parametrize("size", range(1, 18))
def test_rows_of_every_length(cpu, size):
    for length in [*range(1, 72), 96, 100, 128, 255]:
        x = random((9, length), seed=length)
        check_forward(fastnn, x, size=size, axis=1, alpha=1.0)
        check_gradient(fastnn, x[::-1], x, size=size, axis=1, alpha=1.0)


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
@pytest.mark.parametrize(
    ("shape", "size", "origin"),
    [((9, 43), n, origin) for n in (3, 4, 7, 10, 15) for origin in (0, -1, 1)]
    + [((2, 40_001), 9, 0), ((2, 40_001), 6, 2), ((2, 13, 1024), 5, 0), ((2, 13, 1000), 5, 0), ((1, 13, 5121), 5, 0)],
)
def test_each_way_to_join_is_right_and_gives_a_view_the_bits_of_its_copy(cpu, shape, size, origin, dtype):
    view = random((*shape[:-1], 2 * shape[-1]), dtype)[..., ::2]
    x, settings = view.copy(), {"size": size, "axis": 1, "origin": origin, "alpha": 1.0}
    check_forward(fastnn, x, **settings)
    check_gradient(fastnn, x[::-1], x, **settings)
    assert_same_bits(fastnn.lrn(view, **settings), fastnn.lrn(x, **settings))
    assert_same_bits(fastnn.lrn_grad(view, view, **settings), fastnn.lrn_grad(x, x, **settings))


@pytest.mark.parametrize("alpha", [1.0, 1e-4])
@pytest.mark.parametrize("size", [3, 5])
def test_planes_of_every_shape(cpu, size, alpha):
    for height, width in itertools.product(range(11, 17), [*range(3, 35), 255]):
        x = random((3, height, width), seed=width)
        check_forward(fastnn, x, size=size, axis=(1, 2), alpha=alpha)
        check_gradient(fastnn, x[::-1], x, size=size, axis=(1, 2), alpha=alpha)


@contextlib.contextmanager
def without_room(scratch_bytes, tables_share=1 / 4):
    """Makes small arrays take the way of windows that are too large for scratch, or for a GPU's shared memory."""
    with pytest.MonkeyPatch.context() as patch:
        execution.CACHE.clear()
        patch.setattr(boxes, "_ROOMS", {})
        patch.setattr(long_window, "scratch_limit", lambda _: scratch_bytes)
        patch.setattr(long_window, "_TABLES_SHARE", tables_share)
        patch.setattr(BACKENDS[np.ndarray].modules["window"], "SCRATCH_BYTES", scratch_bytes // 3)
        patch.setattr(BACKENDS[np.ndarray].modules["window"], "TABLE_BYTES", int(scratch_bytes * tables_share))
        yield
    execution.CACHE.clear()


@given(st.data(), ar.shapes(max_rank=3, size=400), st.sampled_from([0, 0.02, 0.5]))
def test_windows_too_large_for_scratch(nn, data, shape, tables_share):
    x, settings = data.draw(ar.arrays(shape, SOURCES)), data.draw(options(len(shape)))
    with without_room(20_000, tables_share):
        check_forward(nn, x, **settings)
        check_gradient(nn, random(shape), x, **settings)


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e-30), ("f4", 1e30), ("f8", 1e150)])
def test_a_window_too_large_for_scratch_keeps_the_range_and_confines_a_nan(nn, dtype, scale):
    x = (random(900, "f8") * scale).astype(dtype)
    x[:300], x[-1] = 0, np.nan
    with without_room(10_000):
        check_forward(nn, x, **PLAIN | {"size": 201, "bias": 0})
        check_gradient(nn, random(900, dtype), x, **PLAIN | {"size": 201, "bias": 0, "beta": 0.5})


@pytest.mark.parametrize("alpha", [0.0, 1e-18, 1e-60, 1e60, 1e-250, 1e250])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_extreme_alpha(nn, alpha, dtype):
    if alpha > 1e100:
        ar.skip_unless_exact_is_wider(dtype)
    x = random((5, 40), dtype)
    check_forward(nn, x, **PLAIN | {"alpha": alpha, "beta": 0.3})
    check_gradient(nn, x[::-1], x, **PLAIN | {"alpha": alpha, "beta": 0.3})


def test_without_alpha_a_square_that_overflows_does_no_harm(nn):
    check_forward(nn, np.array([1e30, 2, 3], "f4"), **PLAIN | {"alpha": 0, "bias": 4, "beta": 0.5})


@pytest.mark.parametrize("beta", [0.0, -0.5, -3.0, 1.7, 12.0, 400.0, 4e9])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_any_finite_beta(nn, beta, dtype):
    x = random((5, 40), dtype)
    expected = reference.lrn(exact(x), **PLAIN | {"beta": beta})
    bound = tolerance(x.dtype) * max(abs(beta), 1)  # a power multiplies its base's error by beta
    assert_within(nn.lrn(x, **PLAIN | {"beta": beta}), expected, bound * abs(expected))


@pytest.mark.parametrize("settings", [{"axis": 1, "size": 4}, {"axis": (0, 2), "size": (2, 3), "origin": (-1, 1)}])
def test_gradient_matches_finite_differences(nn, settings):
    x, grad, settings = random((3, 5, 4), "f8"), random((3, 5, 4), "f8", 1), settings | {"alpha": 2, "beta": 0.6}
    expected = ar.finite_difference(lambda x: nn.lrn(x, **settings), x, grad)
    np.testing.assert_allclose(nn.lrn_grad(grad, x, **settings), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("x", "settings", "expected"),
    [
        pytest.param([8192, 1, 1, 0, 0, 0], {"beta": 0.5}, [1, 2**-13, 3**-0.5, 0, 0, 0], id="after a large value"),
        pytest.param([3e30, 0, 0, 2, 0], {"beta": 0.5}, [1, 0, 0, 0.8**0.5, 0], id="squares overflow"),
        pytest.param([3e-30, 4e-30], {"beta": 0.5, "bias": 0}, [0.6, 0.8], id="squares underflow"),
        pytest.param([1, 2, 3, 4], {"size": 2}, [1 / 2, 1 / 3, 3 / 14, 2 / 13], id="even window"),
        pytest.param([1, 2, 3, 4], {"size": 2, "origin": -1}, [1 / 6, 1 / 7, 3 / 26, 4 / 17], id="even, leaning"),
        pytest.param([1, 2, 2], {"size": 9, "bias": 7, "beta": 0.5}, [0.25, 0.5, 0.5], id="long window"),
        pytest.param([1, 2, 2], {"size": 10**400, "bias": 7, "beta": 0.5}, [0.25, 0.5, 0.5], id="endless window"),
        pytest.param([1, 2, 3], {"norm_by_size": True}, [3 / 8, 6 / 17, 9 / 16], id="alpha divided"),
        pytest.param(np.ones((3, 3)), {"axis": (0, 1)}, 1 / np.array([[5, 7, 5], [7, 10, 7], [5, 7, 5]]), id="box"),
        pytest.param([0, 0, 0, 3, 4], {"bias": 0, "beta": 0.5}, [0, 0, 0, 0.6, 0.8], id="black frame"),
    ],
)
def test_known_values(nn, x, settings, expected):
    np.testing.assert_allclose(nn.lrn(np.array(x, "f4"), **PLAIN | settings), expected, rtol=2e-6)


def test_half_precision_does_not_overflow(nn):
    assert_same_bits(nn.lrn(np.array([300, 400, 0], "f2"), **PLAIN | {"beta": 0.5}), np.array([0.6, 0.8, 0], "f2"))


def test_gradient_at_an_edge(nn):
    dx = nn.lrn_grad(np.array([1, 0], "f4"), np.array([1, 2], "f4"), **PLAIN)
    np.testing.assert_allclose(dx, [1 / 9, -1 / 9], rtol=4e-6)


@pytest.mark.parametrize("dtype", ar.FLOATS)
def test_windows_of_zeros_add_nothing_to_the_gradient(nn, dtype):
    check_gradient(nn, np.ones(7, dtype), np.array([0, 0, 0, 0, 3, 4, 0], dtype), **PLAIN | {"bias": 0, "beta": 0.5})


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, 1e30, 1e3])
@pytest.mark.parametrize(
    ("axis", "size"), [(0, 3), (1, 5), (1, 7), (1, 11), (1, 35), ((0, 1), 3), ((0, 1), 5), ((0, 1), (5, 19))]
)
@pytest.mark.parametrize(("dtype", "alpha"), [("f4", 1.0), ("f4", 1e-4), ("f8", 1e-2)])
def test_a_wild_value_touches_only_its_windows(nn, value, axis, size, dtype, alpha):
    clean, settings = random((20, 150), dtype), {"size": size, "axis": axis, "alpha": alpha}
    x, spot = clean.copy(), np.zeros(clean.shape)
    x[9, 70], spot[9, 70] = value, 1
    held = reference._Lrn(size=size, axis=axis).window_sums(spot)
    check_forward(nn, x, **settings)
    assert_same_bits(nn.lrn(x, **settings)[held == 0], nn.lrn(clean, **settings)[held == 0])
    far = reference._Lrn(size=size, axis=axis).window_sums(held) == 0
    assert_same_bits(nn.lrn_grad(clean, x, **settings)[far], nn.lrn_grad(clean, clean, **settings)[far])


@pytest.mark.parametrize(("axis", "size"), [(2, 5), (2, 7), (2, 9), (2, 11), ((1, 2), 3), ((1, 2), 5)])
@pytest.mark.parametrize("spot", [(1, 0, 0), (1, 15, 63), (1, 7, 0), (1, 7, 63), (1, 7, 31)])
def test_a_nan_at_an_edge_stays_in_its_row_and_plane(nn, axis, size, spot):
    x = random((3, 16, 64))
    x[spot] = np.nan
    held = reference._Lrn(size=size, axis=axis).window_sums(np.isnan(x).astype(float))
    np.testing.assert_array_equal(np.isnan(nn.lrn(x, size, axis=axis)), held > 0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_window_as_long_as_a_long_axis(nn, dtype):
    n = 600_000
    x = np.full(n, 0.1, dtype)
    expected = exact(x) / (1 + n * exact(x) ** 2)
    assert_within(nn.lrn(x, **PLAIN | {"size": 2 * n}), expected, tolerance(x.dtype) * expected)
