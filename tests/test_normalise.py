"""Layer and RMS normalisation, softmax and their gradients: on slices that are held, and on longer ones in passes."""

import contextlib

import arrays as ar
import numpy as np
import pytest
from arrays import assert_same, assert_same_bits, assert_within, exact, random
from devices import Emulated
from hypothesis import given
from hypothesis import strategies as st
from test_views import peak_bytes

import fastnn
from fastnn import _reference as reference
from fastnn._core.arguments import as_tuple
from fastnn._devices import BACKENDS
from fastnn._ops.execution import CACHE

NAN, INF = np.nan, np.inf
NORMS, SOFTMAXES = ["layer_norm", "rms_norm"], ["softmax", "log_softmax"]
NAMES = [name + suffix for suffix in ("", "_grad") for name in NORMS + SOFTMAXES]
# The shape, the axes, and the shape of scale and bias.
KINDS = {
    "layer": ((37, 768), -1, (768,)),
    "odd rows": ((3, 7, 101), -1, (3, 1, 101)),
    "ten classes": ((301, 10), -1, (10,)),
    "pairs": ((50, 2), -1, ()),
    "group": ((2, 3, 4, 16, 17), (2, 3, 4), (3, 4, 1, 1)),
    "group, channels last": ((2, 300, 4, 3), (1, 3), (4, 3)),
    "instance": ((3, 5, 9, 8), (2, 3), (5, 1, 1)),
    "batch": ((3, 5, 16, 17), (0, 2, 3), (5, 1, 1)),
    "batch, channels last": ((9, 70, 20), (0, 1), (20,)),
    "channels": ((2, 21, 300), 1, (21, 1)),
    "colours": ((260, 5, 3), (0, 1), (3,)),
    "few columns": ((40, 5, 3), 1, (40, 5, 3)),
    "long": ((2, 9001), 1, (9001,)),
}


@contextlib.contextmanager
def holding(most):
    """With 0, every slice counts as too long to hold."""
    with pytest.MonkeyPatch.context() as patch:
        for backend in BACKENDS.values():
            patch.setattr(backend, "held", min(most, backend.held))
        CACHE.clear()
        yield
    CACHE.clear()


@pytest.fixture(params=[2**30, 0], ids=["held", "in passes"])
def route(request):
    with holding(request.param):
        yield


def arguments(name, x, axis, scale, bias):
    affine = {"layer": [scale, bias], "rms_n": [scale]}.get(name[:5], [])
    if name.endswith("softmax_grad"):
        x = getattr(reference, name[:-5])(exact(x), axis=axis).astype(ar.floating(x.dtype))
    return [random(x.shape, ar.native(x.dtype), 3)] * name.endswith("_grad") + [x, *affine]


def case(name, kind, dtype="f4"):
    shape, axis, affine = KINDS[kind]
    return arguments(name, random(shape, dtype), axis, random(affine, dtype, 1), random(affine, dtype, 2)), axis


def relative_to_range(x, axis, dtype, where=True):
    """The promised 8 + d eps; a half type's one ulp."""
    values = np.where(where & np.isfinite(x), x, NAN)
    d = np.nan_to_num(np.fmax.reduce(values, axis, keepdims=True) - np.fmin.reduce(values, axis, keepdims=True))
    return (8 + d) * ar.eps(dtype) if dtype.itemsize > 2 else ar.eps(dtype) + (8 + d) * ar.eps("f4")


def check(name, results, inputs, axis, dtype=None, **options):
    """Against the bounds of docs/accuracy.md."""
    first = int(name.endswith("_grad"))
    dtype = np.dtype(dtype or ar.floating(inputs[first].dtype))
    inputs = [one if one is None else exact(one if n == first else one.astype(dtype)) for n, one in enumerate(inputs)]
    x, function = inputs[first], getattr(reference, name)
    expected = as_tuple(function(*inputs, axis=axis, **options))
    scale, bias = (
        abs(one) if one is not None else n == 0 for n, one in enumerate([*inputs[first + 1 :], None, None][:2])
    )
    eps = 1e-13 if dtype == "f8" else 4 * ar.eps("f4")
    if name in SOFTMAXES:
        bounds = [abs(expected[0]) * relative_to_range(x, axis, dtype, options.get("where", True))]
    elif name in NORMS:
        bounds = [eps * ((abs(function(x, axis=axis, **options)) + 1) * scale + bias)]
    elif "softmax" in name:
        grad, share = abs(inputs[0]), x if name == "softmax_grad" else np.exp(x)
        spread = 1 + (name != "softmax_grad") * np.minimum(abs(x), 1000)
        total = (grad * (share if name == "softmax_grad" else 1)).sum(axis, keepdims=True)
        bounds = [2 * eps * (grad * (share if name == "softmax_grad" else 1) + share * total * spread)]
    else:
        z, gain = reference._standardised(x, axis, options.get("eps", 1e-5), name == "layer_norm_grad")
        h, z = abs(inputs[0]) * scale, abs(z) + 1
        bounds = [2 * eps * gain * (h + z * (h * z).mean(axis, keepdims=True))]
        for terms, like in zip(
            [eps * abs(inputs[0]) * z, 32 * ar.eps("f8") * abs(inputs[0])], inputs[2:], strict=False
        ):
            bounds.append(reference.layer_norm_grad(terms, x, None, like, axis=axis)[2])
    for number, (result, right) in enumerate(zip(as_tuple(results), expected, strict=True)):
        if right is None:
            assert result is None
            continue
        assert result.dtype == dtype
        rounding = ar.eps(dtype) / 2 * abs(right) * (number > 0 or dtype.itemsize == 2)
        assert_within(np.asarray(result), right, np.nan_to_num(bounds[number] + rounding, posinf=0))


@st.composite
def calls(draw, name):
    shape = draw(ar.shapes(0, 5, size=20000))
    axis = draw(ar.axes(len(shape), 0)) if shape else ()
    dtypes = ar.FLOATS * 3 + (ar.INTEGERS + ar.BOOL) * ("softmax_" not in name)

    def broadcasting(dtypes):
        own = tuple(n if draw(st.booleans()) else 1 for n in shape)[draw(st.integers(0, len(shape))) :]
        return draw(st.none() | ar.arrays(own, dtypes))

    x, options = draw(ar.arrays(shape, dtypes)), {"axis": axis}
    scale = broadcasting(ar.FLOATS + ar.BOOL)
    bias = (
        draw(ar.arrays(scale.shape, ar.FLOATS))
        if scale is not None and draw(st.booleans())
        else broadcasting(ar.FLOATS)
    )
    inputs = arguments(name, x, axis, scale, bias)
    if name.endswith("_grad"):
        inputs[0] = draw(ar.arrays(shape, ar.FLOATS))
    else:
        options["dtype"] = draw(st.sampled_from([None, None, *ar.FLOATS]))
    if name in SOFTMAXES and (where := broadcasting(ar.BOOL)) is not None:
        options["where"] = where
    if "norm" in name:
        options["eps"] = draw(st.sampled_from([1e-5, 0, 2.5]))
    return inputs, options


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_matches_the_reference_on_any_axes_types_and_layouts(cpu, route, name, data):
    inputs, options = data.draw(calls(name))
    check(name, getattr(fastnn, name)(*inputs, **options), inputs, **options)


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ar.FLOATS, ids=str)
def test_each_kind_of_normalisation(nn, route, name, kind, dtype):
    inputs, axis = case(name, kind, dtype)
    check(name, getattr(nn, name)(*inputs, axis=axis), inputs, axis)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_sums(nn, kind):
    inputs, axis = case("layer_norm_grad", kind)
    check("layer_norm_grad", nn.layer_norm_grad(*inputs, axis=axis), inputs, axis)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["layer_norm_grad", "softmax"])
@pytest.mark.parametrize("kind", ["layer", "ten classes", "group", "channels"])
def test_a_view_gives_the_bits_of_its_copy(nn, route, name, kind):
    inputs, axis = case(name, kind)
    views = [
        np.repeat(one, 2, -1)[..., ::2] if n % 2 else np.pad(one, 1)[(slice(1, -1),) * one.ndim]
        for n, one in enumerate(inputs)
    ]
    for ours, right in zip(*(as_tuple(getattr(nn, name)(*one, axis=axis)) for one in (views, inputs)), strict=True):
        assert_same_bits(ours, right)


def test_a_large_mean_does_not_cancel(nn, route):
    result = nn.layer_norm(np.float32(2**20) + np.float32([0, 1, 5]), axis=0)
    np.testing.assert_allclose(result, [-0.925819, -0.462910, 1.388729], atol=1e-6)


def test_squares_do_not_overflow(nn, route):
    assert_same(nn.rms_norm(np.float16([300, -400]), axis=0), np.float16([0.848528, -1.131371]))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_top_entry_does_not_round_to_zero(nn, route, dtype):
    np.testing.assert_allclose(nn.log_softmax(np.array([25, 0], dtype), axis=0), [-1.38879e-11, -25], rtol=4e-6)


def extremes(dtype, n):
    """One slice in each row."""
    limits, noise = np.finfo(dtype), random(n, "f8")
    rows = [
        noise * size for size in (limits.max / 8, limits.max**0.6, limits.tiny**0.6, limits.smallest_subnormal * 99)
    ]
    rows += [size * (1 + limits.eps * (np.arange(n) == 3)) for size in (1.0, float(limits.max) / 2, float(limits.tiny))]
    rows += [np.full(n, size) for size in (0, 0.1, limits.max)] + [
        np.sign(noise) * limits.max,
        noise + 0.3 / limits.eps,
    ]
    return np.array(rows, dtype)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("n", "axis"), [(1003, 1), (70, 0)])
def test_any_size_and_any_mean(nn, route, name, dtype, n, axis):
    ar.skip_unless_exact_is_wider(dtype)
    x = extremes(dtype, n) if axis else extremes(dtype, n).T.copy()
    for eps in 0, 1e-5, 1e-300, 1e300:
        check(name, getattr(nn, name)(x, axis=axis, eps=eps), [x], axis, eps=eps)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "axis"), [((9, 32), 1), ((9, 100), 1), ((9, 1023), 1), ((3, 8192), 1), ((512, 40), 0)]
)
def test_values_on_both_sides_of_a_power_of_two(nn, shape, axis):
    """Their squares have the most bits."""
    x = np.float32(2**20 + random(shape, "f8") / 10 + 0.05)
    check("layer_norm", nn.layer_norm(x, axis=axis), [x], axis)


@pytest.mark.parametrize("name", NORMS)
def test_sums_that_round_one_way_keep_the_bound(cpu, name):
    """Two values in each row, and means on both sides of the one up to which the CPU sums in float32."""
    rng = np.random.default_rng(0)
    x = np.float32((np.arange(512) % 2 * 2 - 1 + rng.uniform(0.3, 0.8, (4000, 1))) * rng.uniform(1, 2, (4000, 1)))
    x[::2, 0] *= 8
    check(name, getattr(fastnn, name)(x, axis=1), [x], 1)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_gradient_takes_any_size_too(nn, route, dtype):
    ar.skip_unless_exact_is_wider(dtype)
    inputs = [random((12, 101), dtype, 1), extremes(dtype, 101), random(101, dtype, 2), None]
    check("layer_norm_grad", nn.layer_norm_grad(*inputs, axis=1), inputs, 1)


def test_a_divisor_of_zero_gives_zero(nn, route):
    x, scale, bias = np.float32([[3, 3], [0, 0]]), np.float32([2, 4]), np.float32([5, 6])
    assert nn.layer_norm(x, scale, bias, axis=1, eps=0).tolist() == [[5, 6], [5, 6]]
    assert nn.rms_norm(x, axis=1, eps=0).tolist() == [[1, 1], [0, 0]]
    assert not nn.layer_norm_grad(x + scale, x, axis=1, eps=0)[0].any()
    assert not nn.layer_norm_grad(x, x, axis=1, eps=1e-80)[0].any()


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_spoils_its_slice_unless_it_is_skipped(nn, route, dtype, axis):
    x = np.where(random((70, 70), seed=1) > 2, NAN, 1e6 + random((70, 70), dtype)).astype(dtype)
    x[3], x[:, 3], x[5, 5] = NAN, NAN, INF
    for values in x, x[4:, 4:]:
        check("layer_norm", nn.layer_norm(values, axis=axis, skipna=True), [values], axis, skipna=True)
        for name in NORMS:
            check(name, getattr(nn, name)(values, axis=axis), [values], axis)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [3, 200])
def test_softmax_of_values_that_are_not_finite(nn, route, dtype, n):
    x = np.full((6, n), -INF, dtype)
    x[1, 1], x[2, 1], x[3, :2], x[4, :2], x[5, :2] = NAN, INF, 7, [np.finfo(dtype).max, np.finfo(dtype).min], [0, NAN]
    where = np.arange(n) != np.array([[n]] * 5 + [[1]])
    expected = np.zeros_like(x)
    expected[1:3], expected[3, :2], expected[4:, 0] = NAN, 0.5, 1
    assert_same(nn.softmax(x, axis=1, where=where), expected)
    np.testing.assert_allclose(nn.log_softmax(x, axis=1, where=where), np.log(expected), rtol=1e-6)
    totals = [-INF, NAN, INF, 7 + np.log(2), x[4, 0], 0]
    np.testing.assert_allclose(nn.reduce_logsumexp(x, 1, where=where), totals, rtol=1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("n", "axis"), [(40, 1), (3000, 1), (50_257, 1), (3000, 0)])
def test_softmax_keeps_its_bound_on_hard_rows(nn, route, dtype, n, axis):
    """Values that rise slowly rescale a running sum at every step."""
    ar.skip_unless_exact_is_wider(dtype)
    rising, noise = np.linspace(0, 1, n), random(n, "f8")
    rows = [rising * 1e-3, rising, -rising, rising * 80, 0 * rising, noise + 1e6, noise * 20, 30.0 * (rising == 1)]
    x = np.array([*rows, 0.1 * (rising == 0)], dtype)
    x = x if axis else x.T.copy()
    for name in SOFTMAXES:
        check(name, getattr(nn, name)(x, axis=axis), [x], axis)
    expected = reference.reduce_logsumexp(exact(x), axis, keepdims=True)
    assert_within(
        nn.reduce_logsumexp(x, axis, keepdims=True), expected, abs(expected) * relative_to_range(x, axis, x.dtype)
    )


@pytest.mark.parametrize(("dtype", "gap"), [("f4", 100), ("f8", 740)])
def test_a_subnormal_share_is_kept(nn, dtype, gap):
    x, share = np.array([0, -gap], dtype), np.exp(exact(-gap)).astype(dtype)
    assert nn.softmax(x, axis=0)[1] == -nn.log_softmax(x, axis=0)[0] == nn.reduce_logsumexp(x) == share > 0


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_logsumexp_of_short_rows_of_each_length(cpu, dtype):
    ar.skip_unless_exact_is_wider(dtype)
    for n in range(1, 35):
        x = 5 + random((2, 21, n), dtype, n)
        x[:, 0], x[0, 1, -1], x[0, 2, 0], x[0, 3, :2], x[0, 4, 1:] = -INF, NAN, INF, 9, -INF
        for axis in 2, (0, 2):
            expected = reference.reduce_logsumexp(exact(x), axis)
            bound = np.nan_to_num(8 * ar.eps(dtype) * abs(expected), posinf=0)
            assert_within(fastnn.reduce_logsumexp(x, axis), expected, bound)


def test_logsumexp_is_as_accurate_as_its_dtype(nn):
    x = random((5, 300))
    expected = reference.reduce_logsumexp(exact(x), 1)
    assert_within(nn.reduce_logsumexp(x, 1, dtype="f8"), expected, 8 * ar.eps("f8") * expected)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_those_of_pytorchs_autograd(nn, route, kind):
    torch = pytest.importorskip("torch")
    (grad, *inputs), axis = case("layer_norm_grad", kind, "f8")
    x, scale, bias = (torch.tensor(one, requires_grad=True) for one in inputs)
    log_softmax = x - x.logsumexp(axis, keepdim=True)
    forward = {
        "layer_norm": (x - x.mean(axis, True)) / (x.var(axis, correction=0, keepdim=True) + 1e-5).sqrt() * scale + bias,
        "rms_norm": x / ((x * x).mean(axis, True) + 1e-5).sqrt() * scale,
        "softmax": log_softmax.exp(),
        "log_softmax": log_softmax,
    }
    for (name, y), count in zip(forward.items(), (3, 2, 1, 1), strict=True):
        theirs = torch.autograd.grad(y, (x, scale, bias)[:count], torch.tensor(grad), retain_graph=True)
        given = inputs[:count] if name in NORMS else [y.detach().numpy()]
        for ours, right in zip(as_tuple(getattr(nn, f"{name}_grad")(grad, *given, axis=axis)), theirs, strict=True):
            np.testing.assert_allclose(ours, right.numpy(), rtol=1e-10, atol=1e-11, strict=True)


def test_agrees_with_pytorchs_layers_and_scipy():
    torch, special = pytest.importorskip("torch"), pytest.importorskip("scipy.special")
    x, scale, bias = random((4, 6, 5, 7), "f8"), random(6, "f8", 1), random(6, "f8", 2)
    layers, tensors = torch.nn.functional, [torch.tensor(one) for one in (x, scale, bias)]
    by_channel, grouped = (
        [one[:, None, None] for one in (scale, bias)],
        [one.reshape(2, 3, 1, 1) for one in (scale, bias)],
    )
    pairs = [
        (fastnn.layer_norm(x, axis=(2, 3)), layers.layer_norm(tensors[0], (5, 7))),
        (fastnn.rms_norm(x, axis=-1), layers.rms_norm(tensors[0], (7,), eps=1e-5)),
        (
            fastnn.layer_norm(x, *by_channel, axis=(0, 2, 3)),
            layers.batch_norm(tensors[0], None, None, *tensors[1:], True),
        ),
        (
            fastnn.layer_norm(x.reshape(4, 2, 3, 5, 7), *grouped, axis=(2, 3, 4)),
            layers.group_norm(tensors[0], 2, *tensors[1:]),
        ),
        (fastnn.softmax(x, axis=(1, 3)), special.softmax(x, (1, 3))),
        (fastnn.log_softmax(x, axis=1), special.log_softmax(x, 1)),
        (fastnn.reduce_logsumexp(x, (0, 2)), special.logsumexp(x, (0, 2))),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.reshape(theirs.shape), np.asarray(theirs), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(
    ("shape", "axis", "affine"), [((3000, 768), 1, (768,)), ((9, 40, 3001), 1, (40, 1)), ((3, 400_000), 1, ())]
)
def test_gradients_have_the_same_bits_on_any_threads(cpu, shape, axis, affine):
    inputs, results = arguments("layer_norm_grad", random(shape, "f8"), axis, random(affine), random(affine)), set()
    for threads in 1, 2, 7:
        fastnn.set_num_threads(threads)
        results.add(b"".join(one.tobytes() for one in fastnn.layer_norm_grad(*inputs, axis=axis)))
    assert len(results) == 1


def test_many_rows_add_up_without_drift(cpu):
    grad = np.full((200_000, 50), 0.1)
    dbias = fastnn.layer_norm_grad(grad, grad, None, grad[0], axis=1)[2]
    assert_within(dbias, exact(grad[0]) * len(grad), 32 * ar.eps("f8") * 20_000)


def test_out_has_none_where_the_result_has(device):
    grad, x, scale = (device.put(random(shape, seed=n)) for n, shape in enumerate([(5, 8), (5, 8), (8,)]))
    expected = [device.get(one) for one in fastnn.layer_norm_grad(grad, x, scale, scale, axis=1)]
    out = tuple(device.put(np.zeros_like(one)) for one in expected)
    for results in out, (out[0], out[1], None), (out[0], None, out[2]), (out[0], None, None):
        returned = fastnn.layer_norm_grad(
            grad, x, *(one if one is None else scale for one in results[1:]), axis=1, out=results
        )
        assert all(one is other for one, other in zip(returned, results, strict=True))
    fastnn.layer_norm_grad(grad, x, scale, scale, axis=1, out=(grad, scale, out[2]))
    for ours, right in zip((grad, scale, out[2]), expected, strict=True):
        assert_same(device.get(ours), right)


def test_bad_arguments_are_named():
    x, scale = random((4, 6)), random(6)
    out = np.zeros_like(x), np.zeros_like(scale), np.zeros_like(scale)
    for error, message, call in [
        (ValueError, r"scale has shape \(4,\)", lambda: fastnn.layer_norm(x, x[:, 0], axis=1)),
        (ValueError, r"bias has shape \(1, 4, 6\)", lambda: fastnn.layer_norm(x, None, x[None], axis=1)),
        (TypeError, "scale has dtype complex64", lambda: fastnn.rms_norm(x, scale + 1j, axis=1)),
        (ValueError, "eps=-1", lambda: fastnn.rms_norm(x, axis=1, eps=-1)),
        (ValueError, "eps=nan", lambda: fastnn.layer_norm(x, axis=1, eps=NAN)),
        (TypeError, "where has dtype float32", lambda: fastnn.softmax(x, axis=1, where=scale)),
        (TypeError, "dtype=int32", lambda: fastnn.softmax(x, axis=1, dtype="i4")),
        (TypeError, "y has dtype complex64", lambda: fastnn.softmax_grad(x, x + 1j, axis=1)),
        (ValueError, "grad has shape", lambda: fastnn.log_softmax_grad(scale, x, axis=1)),
        (TypeError, r"\(dx, dscale\)", lambda: fastnn.rms_norm_grad(x, x, scale, axis=1, out=out[0])),
        (ValueError, r"\(dx, dscale, None\)", lambda: fastnn.layer_norm_grad(x, x, scale, axis=1, out=out)),
        (ValueError, "overlap", lambda: fastnn.layer_norm_grad(x, x, scale, scale, axis=1, out=(*out[:2], out[0][0]))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not any(one.any() for one in out)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_input_gives_gradients_of_zero(nn, shape):
    x, scale = random(shape), random(shape[1:])
    assert [one.tolist() for one in nn.layer_norm_grad(x, x, scale, np.float32([1]), axis=1)] == [
        x.tolist(),
        [0] * shape[1],
        [0],
    ]


@pytest.mark.parametrize("name", ["layer_norm_grad", "softmax"])
def test_numpys_highest_rank(cpu, route, name):
    inputs, index = arguments(name, random((9, 50)), 1, random(50), random(50)), (..., *[None] * (ar.HIGHEST_RANK - 2))
    results = getattr(fastnn, name)(*(one[index] for one in inputs), axis=1)
    for ours, right in zip(as_tuple(results), as_tuple(getattr(fastnn, name)(*inputs, axis=1)), strict=True):
        assert_same(ours.reshape(right.shape), right)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "axis", "affine"),
    [
        ((10_000, 768), 1, (768,)),
        ((128, 65_536), 1, (65_536,)),
        ((8_000_000,), 0, ()),
        ((2, 3_000_000), 1, (3_000_000,)),
        ((2_000_000, 3), 1, (2_000_000, 3)),
        ((2_000_000, 3), 1, (2_000_000, 1)),
        ((30, 2000, 100), (0, 2), (2000, 1)),
        ((100, 9000, 8), 1, (9000, 1)),
    ],
)
def test_scratch_keeps_its_bound_whatever_scale_is(cpu, shape, axis, affine):
    inputs = arguments("layer_norm_grad", random(shape), axis, random(affine, seed=1), random(affine, seed=2))
    out, x = tuple(np.empty_like(one) for one in inputs[1:]), inputs[1]
    assert peak_bytes(lambda: fastnn.layer_norm_grad(*inputs, axis=axis, out=out)) < 2**24 + x.nbytes // 20
    for ours, right in zip(
        out, reference.layer_norm_grad(*(one.astype("f8") for one in inputs), axis=axis), strict=True
    ):
        np.testing.assert_allclose(ours, right, rtol=1e-3, atol=1e-5 * abs(right).max())
    assert peak_bytes(lambda: fastnn.layer_norm(*inputs[1:], axis=axis, out=x)) < 2**24 + x.nbytes // 20


@pytest.fixture(scope="module")
def da():
    return pytest.importorskip("dask.array")


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_dask_takes_any_chunks(da, name, data):
    inputs, options = data.draw(calls(name))

    def lazy(array):
        sizes = [
            data.draw(st.sampled_from([(n,), (n // 2, n - n // 2), (n - 1, 0, 1)][: 3 if n > 1 and axis < 3 else 1]))
            for axis, n in enumerate(array.shape)
        ]
        return da.from_array(array, tuple(sizes))

    first = int(name.endswith("_grad"))
    chunked = [
        lazy(one) if n == first or (one is not None and data.draw(st.booleans())) else one
        for n, one in enumerate(inputs)
    ]
    results = as_tuple(getattr(fastnn, name)(*chunked, **options))
    computed = da.compute(*results, scheduler="synchronous")
    assert all(
        one is None or (one.shape, one.dtype) == (other.shape, other.dtype)
        for one, other in zip(results, computed, strict=True)
    )
    check(name, computed, inputs, **options)


def test_dask_at_numpys_highest_rank(da):
    ones = (1,) * (ar.HIGHEST_RANK - 2)
    x, scale = random((*ones, 4, 6)), random(6)
    results = fastnn.layer_norm_grad(x, da.from_array(x, (*ones, 2, 3)), scale, axis=-1)[:2]
    for ours, right in zip(da.compute(*results), fastnn.layer_norm_grad(x, x, scale, axis=-1), strict=False):
        assert ours.shape == right.shape
        np.testing.assert_allclose(ours.ravel(), right.ravel(), atol=1e-5)


def test_dask_never_gathers_a_slice(da):
    x = da.zeros((40, 10**8), chunks=(1, 10**7), dtype="f4")
    assert fastnn.layer_norm(x, axis=(0, 1)).chunks == fastnn.softmax(x, axis=1).chunks == x.chunks


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["layer_norm_grad", "log_softmax"])
def test_dask_chunks_may_be_on_a_device(da, device, name):
    inputs = arguments(name, 1e5 + random((8, 64)), 1, random(64), random(64))
    chunked = [da.from_array(device.put(one), 32, asarray=False) for one in inputs]
    results = as_tuple(getattr(fastnn, name)(*chunked, axis=1))
    check(
        name,
        tuple(map(np.asarray, da.compute(*results)))
        if isinstance(device, Emulated)
        else tuple(map(device.get, da.compute(*results))),
        inputs,
        1,
    )
