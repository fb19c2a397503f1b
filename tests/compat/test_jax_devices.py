"""On several devices. JAX fixes their number when it starts, so the checks run in an interpreter of their own."""

from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import pytest
from interpreters import python

import fastnn

jax = pytest.importorskip("jax")
from jax import numpy as jnp  # noqa: E402
from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from test_jax_machinery import (  # noqa: E402
    BIAS,
    PAIRS,
    X,
    assert_agree,
    for_each_pair,
    gradients,
    second_gradients,
    tangent,
    transposed_vjp,
)

from fastnn.compat import jax as ours  # noqa: E402

for_each_axis_type = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
EPILOGUE, PLAIN_EPILOGUE = PAIRS["epilogue"]
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh  # its name in JAX 0.7.0


def test_every_check_on_four_devices():
    arguments = [__file__, "-q", "-p", "no:cacheprovider", "-o", "python_functions=check_*"]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = python(f"import pytest; raise SystemExit(pytest.main({arguments}))", **settings)
    assert done.returncode == 0, done.stdout + done.stderr


def mesh_of(kind=AxisType.Auto, shape=(2, 2)):
    return jax.make_mesh(shape, ("rows", "columns"), axis_types=(kind, kind))


def placed(mesh, x_spec, bias_spec=()):
    return jax.device_put((X, BIAS), (NamedSharding(mesh, P(*x_spec)), NamedSharding(mesh, P(*bias_spec))))


def with_gradients(function):
    return lambda *inputs: (function(*inputs), gradients(function)(*inputs))


def with_derivatives(function):
    transforms = (with_gradients, tangent, second_gradients, transposed_vjp)
    return lambda *inputs: [transform(function)(*inputs) for transform in transforms]


@cache
def on_one_device(plain):
    return jax.jit(with_gradients(plain))(X, BIAS)


def check_the_gradient_of_a_replicated_bias():
    rows = jax.shard_map(partial(ours.epilogue, axis=1), mesh=mesh_of(), in_specs=(P("rows"), P()), out_specs=P("rows"))
    assert jax.grad(lambda bias: rows(jnp.ones((4, 3)), bias).sum())(jnp.zeros(3)).tolist() == [4, 4, 4]


@pytest.mark.sampled
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("specs", [(P("rows"), P()), (P(), P("columns")), (P("rows"), P("columns"))], ids=str)
def check_shard_map_with_either_operand_replicated(specs, check_vma):
    bias = np.concatenate([BIAS, -BIAS]) if specs[1] else BIAS

    def results(function):
        options = {"in_specs": specs, "out_specs": P(("rows", "columns")), "check_vma": check_vma}
        return jax.jit(with_derivatives(jax.shard_map(function, mesh=mesh_of(), **options)))(X, bias)

    assert_agree(results(EPILOGUE), results(PLAIN_EPILOGUE))


@pytest.mark.sampled(together=0)
@for_each_pair
def check_transforms_inside_shard_map(function, plain):
    def mapped(function):
        def on_each_device(x, bias):
            for_two_biases = jax.vmap(gradients(function), (None, 0), 1)(x, jnp.stack([bias, -bias]))
            return for_two_biases, tangent(gradients(function))(x, bias)

        specs = P("rows"), P()
        return jax.jit(jax.shard_map(on_each_device, mesh=mesh_of(), in_specs=specs, out_specs=(specs, specs)))

    assert_agree(mapped(function)(X, BIAS), mapped(plain)(X, BIAS))
    assert "callback" in mapped(function).lower(X, BIAS).as_text()


@for_each_axis_type
def check_shard_map_over_some_axes(kind):
    """With explicit axes, JAX itself gathers at the edges of such a map."""
    mesh, (function, plain) = mesh_of(kind), PAIRS["lrn"]
    options = {"mesh": mesh, "in_specs": (P("rows"), P()), "out_specs": P("rows"), "axis_names": {"rows"}}
    inputs = placed(mesh, ["rows", None, "columns"])

    def compiled(function):
        return jax.jit(with_gradients(jax.shard_map(function, **options))).lower(*inputs).compile()

    with set_mesh(mesh):
        own, peer = compiled(function), compiled(plain)
        results = own(*inputs)
    assert own.as_text().count(" all-gather(") <= peer.as_text().count(" all-gather(")
    assert_agree(results, on_one_device(plain))


@pytest.mark.sampled(together=0)
@for_each_pair
def check_pmap(function, plain):
    def results(function):
        outside = gradients(jax.pmap(function, in_axes=(0, None)))
        inside = jax.pmap(gradients(function), in_axes=(0, None))
        return outside(X[:, None], BIAS), inside(X[:, None], BIAS)

    assert_agree(results(function), results(plain))


@pytest.mark.sampled
@for_each_pair
@for_each_axis_type
def check_a_batch_stays_sharded(function, plain, kind):
    x, bias = placed(mesh_of(kind), [("rows", "columns")])
    with set_mesh(x.sharding.mesh) if kind == AxisType.Explicit else nullcontext():
        compiled = jax.jit(with_gradients(function)).lower(x, bias).compile()
        jitted, eager = compiled(x, bias), with_gradients(function)(x, bias)
    assert "all-gather" not in compiled.as_text()
    for y, (dx, dbias) in (jitted, eager):
        assert y.sharding.is_equivalent_to(x.sharding, 3)
        assert dx.sharding.is_equivalent_to(x.sharding, 3)
        assert_agree((y, dx, dbias), on_one_device(plain))


@pytest.mark.sampled
@for_each_pair
@for_each_axis_type
def check_sharded_windows_and_cells(function, plain, kind):
    inputs = placed(mesh_of(kind), [None, "rows", "columns"], ["rows"])
    with set_mesh(mesh_of(kind)):
        results = jax.jit(with_gradients(function))(*inputs)
    assert_agree(results, on_one_device(plain))


@for_each_axis_type
def check_cells_that_the_devices_cannot_share_evenly(kind):
    x, _ = placed(mesh_of(kind), [None, None, "rows"])
    pool = partial(ours.fractional_max_pool, regions=fastnn.Regions([[0, 3, 5, 8]], axis=2))
    for y in (pool(x), jax.jit(pool)(x)):
        np.testing.assert_array_equal(y, np.maximum.reduceat(X, [0, 3, 5], 2))


@for_each_axis_type
def check_vmap_over_a_sharded_axis(kind):
    def for_each_sample(function):
        return jax.jit(jax.vmap(lambda x, bias: with_gradients(function)(x[None], bias), (0, None)))

    x, bias = placed(mesh_of(kind), ["rows"])
    with set_mesh(mesh_of(kind)):
        results = for_each_sample(EPILOGUE)(x, bias)
    assert results[0].sharding.is_equivalent_to(x.sharding, 4)
    assert_agree(results, for_each_sample(PLAIN_EPILOGUE)(X, BIAS))


@for_each_axis_type
def check_a_mesh_of_one_device_runs_the_kernels(kind):
    x, bias = placed(mesh_of(kind, (1, 1)), ["rows"])
    assert "callback" in jax.jit(EPILOGUE).lower(x, bias).as_text()
    with set_mesh(x.sharding.mesh):
        results = with_gradients(EPILOGUE)(x, bias)
    assert_agree(results, on_one_device(PLAIN_EPILOGUE))


def check_a_result_follows_the_committed_operand():
    device = jax.devices()[1]
    assert EPILOGUE(X, jax.device_put(BIAS, device)).devices() == {device}
    assert EPILOGUE(X, placed(mesh_of(), [])[1]).devices() == set(jax.devices())
