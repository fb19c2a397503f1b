"""Each function gives what a definition in plain JAX gives, under JAX's own machinery."""

import itertools
from functools import partial

import numpy as np
import pytest
from arrays import random

import fastnn

jax = pytest.importorskip("jax")
from jax import export  # noqa: E402
from jax import numpy as jnp  # noqa: E402

from fastnn.compat import jax as ours  # noqa: E402

X, BIAS = random((4, 6, 8)), random((6,), seed=1)
BOUNDARIES = [0, 2, 3, 6, 8]
REGIONS = fastnn.Regions([BOUNDARIES], axis=2, overlapping=True)
NORM = {"size": 4, "alpha": 2.0}


def plain_lrn(x):
    return x * (1 + 0.5 * jnp.einsum("ij,njk->nik", np.tri(6, 6, 1, "f4") - np.tri(6, 6, -3, "f4"), x * x)) ** -0.75


def plain_pool(fold, x):
    return jnp.stack([fold(x[..., start : end + 1], -1) for start, end in itertools.pairwise(BOUNDARIES)], -1)


def plain_epilogue(x, bias):
    return plain_pool(jnp.max, plain_lrn(jax.nn.leaky_relu(x + bias[:, None], 0.5)))


def scaled_first(function):
    return lambda x, bias: function(x * bias[None, :, None])


# Ours and the plain one, both of x and a bias.
PAIRS = {
    "lrn": (scaled_first(partial(ours.lrn, axis=1, **NORM)), scaled_first(plain_lrn)),
    "max": (
        scaled_first(partial(ours.fractional_max_pool, regions=REGIONS)),
        scaled_first(partial(plain_pool, jnp.max)),
    ),
    "avg": (
        scaled_first(partial(ours.fractional_avg_pool, regions=REGIONS)),
        scaled_first(partial(plain_pool, jnp.mean)),
    ),
    "epilogue": (partial(ours.epilogue, axis=1, negative_slope=0.5, lrn=NORM, regions=REGIONS), plain_epilogue),
    "without lrn": (
        partial(ours.epilogue, axis=1, negative_slope=0.5, regions=REGIONS),
        lambda x, bias: plain_pool(jnp.max, jax.nn.leaky_relu(x + bias[:, None], 0.5)),
    ),
}
for_each_pair = pytest.mark.parametrize(("function", "plain"), PAIRS.values(), ids=PAIRS)
for_each_function = pytest.mark.parametrize("function", [pair[0] for pair in PAIRS.values()], ids=PAIRS)


def assert_agree(results, expected):
    for result, one in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(result), one, rtol=0, atol=1e-5 * np.abs(one).max(), strict=True)


def evaluated(function):
    """Optimising would take most of the time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(X, BIAS)


def gradients(function):
    return jax.grad(lambda *inputs: jnp.sin(function(*inputs)).sum(), (0, 1))


def tangent(function):
    return lambda *inputs: jax.jvp(function, inputs, jax.tree.map(jnp.cos, inputs))[1]


def second_gradients(function):
    return jax.grad(lambda *inputs: sum(jnp.sum(one**2) for one in gradients(function)(*inputs)), (0, 1))


def transposed_vjp(function):
    def transposed(*inputs):
        y, backward = jax.vjp(function, *inputs)
        return jax.linear_transpose(backward, y)(inputs)

    return transposed


def transposed_jvp(function):
    def transposed(*inputs):
        return jax.linear_transpose(lambda *tangents: jax.jvp(function, inputs, tangents)[1], *inputs)(
            function(*inputs)
        )

    return transposed


def in_a_checkpointed_scan(function):
    def scanned(x, bias):
        return jax.lax.scan(lambda bias, x: (2 * bias, jax.checkpoint(function)(x, bias)), bias, jnp.stack([x, -x]))[1]

    return gradients(scanned)


def in_a_custom_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *inputs: (function(*inputs), inputs), lambda inputs, grad: jax.vjp(function, *inputs)[1](grad))
    return gradients(custom)


TRANSFORMS = {
    "transposed vjp": transposed_vjp,
    "transposed jvp": transposed_jvp,
    "transposed Hessian": lambda function: transposed_jvp(gradients(function)),
    "transposed vjp of a gradient": lambda function: transposed_vjp(gradients(function)),
    "scan": in_a_checkpointed_scan,
    "custom_vjp": in_a_custom_vjp,
}


@pytest.mark.sampled
@for_each_pair
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(function, plain, transform):
    assert_agree(evaluated(transform(function)), evaluated(transform(plain)))


def test_third_derivatives_of_lrn():
    def third(function):
        return evaluated(tangent(second_gradients(function)))

    assert_agree(*map(third, PAIRS["lrn"]))


@pytest.mark.parametrize("mode", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_average_pooling_is_a_linear_map(mode):
    def transposes(pool):
        back = jax.linear_transpose(pool, X)
        of_a_gradient = jax.linear_transpose(jax.grad(lambda x: jnp.sum(pool(x) * pool(x))), X)
        return mode(lambda x: (back(pool(x)), jax.linear_transpose(back, pool(x))((x,)), of_a_gradient(x)))(X)

    assert_agree(
        transposes(partial(ours.fractional_avg_pool, regions=REGIONS)), transposes(partial(plain_pool, jnp.mean))
    )


def test_what_is_not_linear_has_no_transpose():
    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(partial(ours.lrn, axis=1), X)(X)


@pytest.mark.sampled(together=0)
@for_each_pair
def test_an_export_with_symbolic_lengths(function, plain):
    batch, channels = export.symbolic_shape("batch, channels")
    types = jax.ShapeDtypeStruct((batch, channels, 8), "f4"), jax.ShapeDtypeStruct((channels,), "f4")
    loaded = export.deserialize(export.export(jax.jit(function))(*types).serialize(vjp_order=1)).call
    assert_agree(loaded(X, BIAS), jax.jit(plain)(X, BIAS))
    assert_agree(gradients(loaded)(X[:1], BIAS), jax.jit(gradients(plain))(X[:1], BIAS))
    assert_agree(loaded(X[:, :1], BIAS[:1]), function(X[:, :1], BIAS[:1]))


def test_a_symbolic_length_fits_neither_regions_nor_a_fixed_bias():
    x = jax.ShapeDtypeStruct(export.symbolic_shape("4, channels, length"), "f4")
    with pytest.raises(ValueError, match="length length"):
        export.export(jax.jit(partial(ours.fractional_max_pool, regions=REGIONS)))(x)
    with pytest.raises(ValueError, match=r"lengths of x along axis: \(channels,\)"):
        export.export(jax.jit(partial(ours.epilogue, bias=BIAS, axis=1)))(x)


@for_each_function
def test_another_device_under_strict_promotion(function):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        traced = jax.jit(tangent(gradients(function))).trace(X[:1].astype("f2"), BIAS.astype("f2"))
        assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@for_each_function
def test_one_cpu_device_runs_the_kernels(function):
    assert "callback" in jax.jit(function).lower(X, BIAS).as_text()
    assert jax.jit(gradients(function)).lower(X, BIAS).as_text().count("callback") == 2
