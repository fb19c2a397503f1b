"""Our kernels, JAX's own operations and the core functions agree under every transformation."""

from functools import partial

import numpy as np
import pytest
from arrays import random
from sampling import only_in_full

import fastnn
from fastnn import _reference
from fastnn._core.arguments import as_tuple

jax = pytest.importorskip("jax")
from jax import export  # noqa: E402
from jax import numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

from fastnn.compat import jax as ours  # noqa: E402

X = random((2, 5, 7, 6))
REGIONS = fastnn.Regions([[0, 2, 3, 6], [0, 3, 7]], axis=(-1, 2), overlapping=True)
OPERATIONS = {
    "lrn": ("lrn", {"size": 4, "axis": 1, "alpha": 2.0, "beta": 0.6, "origin": -1}),
    "box": ("lrn", {"size": (3, 9), "axis": (3, -2), "bias": 0.0}),
    "max": ("fractional_max_pool", {"regions": REGIONS}),
    "block": ("epilogue", {"axis": 1, "negative_slope": 0.5, "lrn": {"size": 3, "alpha": 1.0}, "regions": REGIONS}),
    "leaky": ("epilogue", {"axis": 1, "negative_slope": 0.25, "regions": REGIONS}),
    "relu": ("epilogue", {"axis": 1, "regions": REGIONS}),
    "avg": ("fractional_avg_pool", {"regions": REGIONS}),
}


def exported(function):
    """Which traces JAX's own operations, as for another device."""
    return lambda *arrays: export.deserialize(export.export(jax.jit(function))(*arrays).serialize()).call(*arrays)


MODES = {"eager": lambda function: function, "jit": jax.jit, "export": exported}
for_each_operation = pytest.mark.parametrize("operation", OPERATIONS)


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def bound(module, operation):
    name, options = OPERATIONS[operation]
    return partial(getattr(module, name), **options)


def core_gradient(operation, grad, x):
    name, options = OPERATIONS[operation]
    return as_tuple(getattr(fastnn, f"{name}_grad")(grad, *[x] * (operation != "avg"), **options))[0]


def with_gradient(function):
    def both(x):
        y, backward = jax.vjp(function, x)
        return y, backward(jnp.ones_like(y))[0]

    return both


@pytest.mark.sampled(together=2)
@for_each_operation
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_values_and_gradients(operation, mode, dtype):
    x = X.round().astype(jnp.dtype(dtype))  # with ties and zeros
    x[0, 0, 0, 1] = np.nan if operation == "max" else 0
    y, dx = MODES[mode](with_gradient(bound(ours, operation)))(jnp.asarray(x))
    expected = bound(fastnn, operation)(x)
    for result, core in [(y, expected), (dx, core_gradient(operation, np.ones_like(expected), x))]:
        assert isinstance(result, jax.Array)
        assert result.dtype == dtype
        tolerance = 16 * float(jnp.finfo(dtype).eps) * np.nanmax(np.abs(core.astype("f4"))) * (mode == "export")
        np.testing.assert_allclose(np.asarray(result).astype("f4"), core.astype("f4"), 0, tolerance)


@pytest.mark.parametrize("operation", ["lrn", "max", "leaky", "avg", *only_in_full("box", "block")])
def test_derivatives_of_both_modes_and_the_second_order(operation, float64):
    check_grads(bound(ours, operation), [jnp.asarray(X, "f8")], 2, eps=1e-6)


@for_each_operation
@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_vmap(operation, mode):
    function, xs = with_gradient(bound(ours, operation)), np.stack([X, 2 * X, -X], 2)
    for batched, *separate in zip(MODES[mode](jax.vmap(function, 2))(xs), *map(function, [X, 2 * X, -X]), strict=True):
        np.testing.assert_allclose(batched, separate, rtol=1e-5, atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("operation", ["block", "leaky"])
def test_an_epilogue_has_a_gradient_for_each_bias(mode, axes, operation):
    steps, xs, biases = OPERATIONS[operation][1], random((3, *X.shape)), random((3, 5), seed=1)
    gradients = jax.vmap(jax.grad(lambda x, bias: ours.epilogue(x, bias, **steps).sum(), (0, 1)), axes)
    results = MODES[mode](gradients)(
        *(one if axis == 0 else one[0] for one, axis in zip((xs, biases), axes, strict=True))
    )
    for sample, (dx, dbias) in enumerate(zip(*results, strict=True)):
        x, bias = (one[sample if axis == 0 else 0] for one, axis in zip((xs, biases), axes, strict=True))
        expected = _reference.epilogue_grad(np.ones(REGIONS.output_shape(X.shape)), x.astype("f8"), bias, **steps)
        np.testing.assert_allclose(dx, expected[0], atol=1e-5)
        np.testing.assert_allclose(dbias, expected[1], atol=1e-4)


@pytest.mark.sampled(together=2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("operation", ["max", "relu", "block"])
def test_winners_are_the_cores(mode, operation):
    x, function = X.round(), partial(bound(ours, operation), return_winners=True)
    expected = bound(fastnn, operation)(x, return_winners=True)[1]

    def with_winners(x):
        y, backward, winners = jax.vjp(function, x, has_aux=True)
        return function(x)[1], winners, backward(jnp.ones_like(y))[0]

    *winners, dx = MODES[mode](with_winners)(x)
    for one in winners:
        np.testing.assert_array_equal(np.asarray(one), expected, strict=True)
    np.testing.assert_allclose(dx, core_gradient(operation, np.ones(expected.shape, "f4"), x), atol=1e-5)


@pytest.mark.parametrize(("operation", "others"), [("max", []), ("relu", ["y"]), ("block", ["x"])])
def test_what_is_saved(operation, others):
    y, backward = jax.vjp(bound(ours, operation), x := jnp.asarray(X))
    saved = [(one.shape, one.dtype.name) for one in jax.tree.leaves(backward)]
    assert sorted(saved) == sorted([(y.shape, "uint8"), *(({"x": x, "y": y}[one].shape, "float32") for one in others)])


def test_a_hessian_a_scan_and_a_checkpoint(float64):
    norm = partial(ours.lrn, size=1, axis=0, alpha=1, beta=1)
    assert jax.hessian(lambda x: norm(x).sum())(jnp.array([2.0])).item() == pytest.approx(0.032)
    twice = lambda x: jax.lax.scan(lambda x, _: (jax.checkpoint(norm)(x), None), x, length=2)[0].sum()  # noqa: E731
    assert jax.grad(twice)(jnp.array([2.0])).item() == pytest.approx(-0.12 * 0.84 / 1.16**2)


def test_only_the_cpu_calls_back():
    traced = jax.jit(with_gradient(bound(ours, "lrn"))).trace(X)
    assert [traced.lower(lowering_platforms=(one,)).as_text().count("callback") for one in ("cpu", "tpu")] == [2, 0]


@pytest.mark.parametrize("mode", MODES)
def test_integers_lists_and_other_dtypes(mode):
    frames = np.arange(X.size, dtype="u1").reshape(X.shape)
    y = MODES[mode](bound(ours, "avg"))(frames)
    assert y.dtype == "f4"
    np.testing.assert_allclose(y, _reference.fractional_avg_pool(frames.astype("f8"), REGIONS), rtol=1e-6)
    assert MODES[mode](bound(ours, "max"))(frames).dtype == "u1"
    for operation in ("lrn", "avg"):
        y, dx = MODES[mode](with_gradient(partial(bound(ours, operation), dtype="f4")))(X.astype("f2"))
        assert (y.dtype, dx.dtype) == ("f4", "f2")
    assert MODES[mode](jax.grad(lambda w: ours.lrn([w, 0.0], axis=0, alpha=0).sum()))(np.float32(1)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: ours.lrn(x, axis=4), np.exceptions.AxisError),
        (lambda x: ours.lrn(x, axis=1, alpha=x[0, 0, 0, 0]), TypeError),
        (lambda x: ours.lrn("x", axis=0), TypeError),
        (lambda x: ours.fractional_max_pool(x[:, :, 1:], REGIONS), ValueError),
        (lambda x: ours.fractional_avg_pool(x, None), TypeError),
        (lambda x: ours.epilogue(x, axis=1, return_winners=True), ValueError),
    ],
)
def test_errors_come_while_tracing(call, error):
    with pytest.raises(error):
        jax.eval_shape(call, X)


def with_meaning(kind):
    if kind == "masked":
        return np.ma.array([1.0, 2.0], mask=[False, True])
    return pytest.importorskip("pint").Quantity(np.array([1.0, 2.0]), "km")


@pytest.mark.parametrize(("kind", "advice"), [("masked", "filled"), ("Quantity", "m_as")])
@pytest.mark.parametrize(
    "call",
    [
        partial(ours.lrn, axis=0),
        partial(ours.fractional_max_pool, regions=fastnn.Regions([[0, 2]], axis=0)),
        partial(ours.fractional_avg_pool, regions=fastnn.Regions([[0, 2]], axis=0)),
        partial(ours.epilogue, axis=0),
        partial(ours.epilogue, np.ones(2), axis=0),
    ],
)
def test_masks_and_units_are_refused(call, kind, advice):
    value = with_meaning(kind)
    for holder in (lambda _: value, lambda x: [x, value], lambda x: ([x], [value]), lambda x: [x[0], value[1]]):
        with pytest.raises(TypeError, match=f"{kind}.*{advice}"):
            jax.eval_shape(lambda x, holder=holder: call(holder(x)), jnp.ones(2))


def test_only_a_bias_with_labels_is_refused():
    labelled = pytest.importorskip("xarray").DataArray([1.0, -2.0], dims="channel")
    assert ours.epilogue(labelled, axis=0).tolist() == [1, 0]
    with pytest.raises(TypeError, match="labels"):
        ours.epilogue(jnp.ones(2), labelled, axis=0)


def test_numbers_in_a_list_take_the_dtype_of_its_arrays():
    assert ours.lrn([[jnp.float16(1), 2.0], [3, 4.0]], axis=0).dtype == "f2"
