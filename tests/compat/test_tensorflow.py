import doctest
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
from arrays import assert_same, random
from hypothesis import given
from hypothesis import strategies as st

from fastnn.compat import tensorflow as ours

tf = pytest.importorskip("tensorflow")
THEIRS = types.SimpleNamespace(
    **{name: getattr(tf.nn, name, None) or getattr(tf.math, name, tf.raw_ops) for name in ours.__all__}
)
REDUCTIONS = ["sum", "mean", "prod", "min", "max", "euclidean_norm"]


def assert_agree(actual, expected):
    for result, reference in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        result, reference = np.asarray(result), np.asarray(reference)
        assert (result.dtype, result.shape) == (reference.dtype, reference.shape)
        if result.dtype.kind in "biu":
            np.testing.assert_array_equal(result, reference)
        else:
            np.testing.assert_allclose(result, reference, rtol=2e-5, atol=2e-5)


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x, unconnected_gradients="zero")


def small(shape, dtype, seed=0):
    return (random(shape, "c16" if np.dtype(dtype).kind == "c" else "f8", seed) * 3).astype(dtype)


def check_raw(device, name, **arguments):
    on_device = {key: device.put(a) if isinstance(a, np.ndarray) else a for key, a in arguments.items()}
    result = tf.nest.map_structure(device.get, getattr(ours.raw_ops, name)(**on_device))
    assert_agree(result, getattr(tf.raw_ops, name)(**arguments))
    return result


@pytest.mark.parametrize(
    "options", [{}, {"depth_radius": 2, "bias": 2, "alpha": 0.3, "beta": 0.75}, {"depth_radius": 0}]
)
def test_lrn(device, options):
    x = random((2, 3, 4, 17))
    y = check_raw(device, "LRN", input=x, **options)
    check_raw(device, "LRNGrad", input_grads=x[::-1], input_image=x, output_image=y, **options)


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", ["f4", "i4", "c8"])
def test_bias(device, data_format, dtype):
    x, bias = small((2, 5, 3, 5), dtype), small(5, dtype)
    check_raw(device, "BiasAdd", value=x, bias=bias, data_format=data_format)
    check_raw(device, "BiasAddV1", value=x, bias=bias)
    check_raw(device, "BiasAddGrad", out_backprop=x, data_format=data_format)


@given(
    st.tuples(st.integers(3, 40), st.integers(3, 40)),
    st.tuples(st.floats(1, 3), st.sampled_from([1.0, 1.1, 1.2, 1.44, 2.0])),
    st.tuples(st.integers(-(2**63), 2**63 - 1), st.integers(1, 2**62)),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(["f4", "f8", "i4", "i8"]),
)
def test_pooling_and_its_seeded_regions(device, lengths, ratios, seeds, flags, dtype):
    x = small((2, *lengths, 2), dtype)
    options = {"value": x, "pooling_ratio": [1, *ratios, 1], "pseudo_random": flags[0], "overlapping": flags[1]}
    options |= {"deterministic": True, "seed": seeds[0], "seed2": seeds[1]}
    check_raw(device, "FractionalAvgPool", **options)
    y, rows, columns = check_raw(device, "FractionalMaxPool", **options)
    options = {"out_backprop": small(y.shape, dtype, 1), "overlapping": flags[1]}
    options |= {"row_pooling_sequence": rows, "col_pooling_sequence": columns}
    check_raw(device, "FractionalMaxPoolGrad", orig_input=x, orig_output=y, **options)
    check_raw(device, "FractionalAvgPoolGrad", orig_input_tensor_shape=np.array(x.shape), **options)


@pytest.mark.parametrize(("global_seed", "seed"), [(None, 7), (5, -3), (0, 2**31 - 1), (2**40, 2**35)])
def test_global_seeds(global_seed, seed):
    x = random((1, 30, 31, 1))
    tf.random.set_seed(global_seed)
    try:
        expected = tf.nn.fractional_max_pool(x, 1.44, seed=seed)
        assert_agree(ours.fractional_max_pool(tf.constant(x), 1.44, seed=seed), expected)
        ours.set_seed(global_seed)
        assert_agree(ours.fractional_max_pool(x, [1.44], seed=seed), expected)
    finally:
        tf.random.set_seed(None), ours.set_seed(None)


@pytest.mark.parametrize("pseudo_random", [False, True])
def test_regions_from_any_words_are_sound_and_seeded_ones_are_not_shared(pseudo_random):
    x = random((1, 99, 9, 1))
    y, rows, _ = ours.fractional_max_pool(x, [1.44, 1], pseudo_random)
    assert (len(rows), set(np.diff(rows))) == (69, {1, 2})
    assert_same(y, np.maximum.reduceat(x, rows[:-1], 1))
    ours.fractional_max_pool(x, 1.44, pseudo_random, seed=3)[1][:] = 0
    assert_agree(*(nn.fractional_max_pool(x, 1.44, pseudo_random, seed=3) for nn in (ours, THEIRS)))


def test_unseeded_regions_are_new_unless_deterministic():
    def draws(pool):
        return {np.asarray(pool()[1]).tobytes() for _ in range(3)}

    x = random((1, 99, 9, 1))
    assert len(draws(lambda: ours.fractional_avg_pool(x, 1.44))) == 3
    assert len(draws(tf.function(lambda: ours.fractional_avg_pool(tf.constant(x), 1.44)))) == 3
    assert (
        len(draws(lambda: ours.raw_ops.FractionalMaxPool(value=x, pooling_ratio=[1, 1.4, 1, 1], deterministic=True)))
        == 1
    )


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["f4", "i4", "i8", "c8"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 4, 2), [0, -1]), ((3, 2), None), ((3, 4), []), ((0, 3), 0), ((), None)]
)
def test_reductions(name, dtype, shape, axis):
    x, name = np.asarray(small(shape, dtype)), f"reduce_{name}"
    if dtype == "c8" and name[7:] in ("min", "max"):
        with pytest.raises(TypeError, match="complex64"):
            getattr(ours, name)(x, axis)
        return
    for keepdims in (False, True):
        assert_agree(getattr(ours, name)(x, axis, keepdims), getattr(tf.math, name)(x, axis, keepdims))


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name.startswith("reduce_")])
def test_a_reduction_has_its_own_name_and_example(name):
    function = getattr(ours, name)
    assert pickle.loads(pickle.dumps(function)) is function
    test = doctest.DocTestParser().get_doctest(function.__doc__, {}, name, None, 0)
    assert tuple(doctest.DocTestRunner().run(test)) == (0, 2)


def test_searches_and_lists():
    for name, values in [
        ("reduce_all", [[True, False]]),
        ("reduce_any", [[True, False]]),
        ("reduce_sum", [[1.5]]),
        ("reduce_mean", [[-1], [-2]]),
        ("reduce_max", [[2**40]]),
    ]:
        assert_agree(getattr(ours, name)(values, 0), getattr(tf, name)(values, 0))
    assert_agree(ours.bias_add([[[1.0, 2]]], [3], "NCW"), tf.nn.bias_add([[[1.0, 2]]], [3], "NCW"))


@pytest.mark.parametrize(("dtype", "value"), [("i1", -128), ("i8", -(2**63) + 1), ("u8", 2**64 - 1), ("f2", 60000)])
def test_means_are_right_where_tensorflow_overflows(dtype, value):
    x = np.full((1, 6, 6, 1), value, dtype)
    assert_same(ours.reduce_mean(x), x[0, 0, 0, 0, ...])
    assert_same(ours.fractional_avg_pool(x, 2)[0], x[:, :3, :3])


@pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function, tf.function(input_signature=[tf.TensorSpec([None, 9, None, 4])])]
)
def test_tensors_differentiate_eagerly_and_in_graphs(wrap):
    bias = tf.Variable(random(4))

    def step(nn, math, wrap):
        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = nn.local_response_normalization(nn.bias_add(x, bias), 1)
                y = nn.fractional_avg_pool(
                    nn.fractional_max_pool(y, 1.3, overlapping=True, seed=1)[0], [1, 1.5, 1.5, 1], seed=2
                )[0]
                assert (y.shape[1], y.shape[3]) == (4, 4)
                loss = math.reduce_mean(math.reduce_max(y * y, tf.constant([1])))
            return loss, tape.gradient(loss, [x, bias])

        return wrap(run)(tf.constant(random((2, 9, 11, 4))))

    result = step(ours, ours, wrap)
    assert tf.is_tensor(result[0])
    assert_agree(result, step(tf.nn, tf.math, lambda f: f))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: ours.lrn(x[0]), ValueError),
        (lambda x: ours.lrn(x, -1), ValueError),
        (lambda x: ours.lrn(x.astype("i4")), TypeError),
        (lambda x: ours.raw_ops.LRNGrad(input_grads=x, input_image=x, output_image=x[1:]), ValueError),
        (lambda x: ours.bias_add(x, np.ones(4, complex)), TypeError),
        (lambda x: ours.bias_add(x, x[0, 0, 0], "HWCN"), ValueError),
        (lambda x: ours.fractional_max_pool(x, [2, 1, 1, 1]), ValueError),
        (lambda x: ours.fractional_max_pool(x, 5), ValueError),
        (lambda x: ours.raw_ops.FractionalMaxPool(value=x, pooling_ratio=[1] * 4, seed=1), ValueError),
        (lambda x: ours.reduce_all(x), TypeError),
    ],
)
def test_errors(call, error):
    with pytest.raises(error):
        call(random((2, 4, 4, 4)))


def test_works_without_tensorflow():
    code = "import sys; sys.modules['tensorflow'] = None\n"
    code += "from fastnn.compat import tensorflow as t; print(t.reduce_sum([1, 2]))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_the_norm_of_the_largest_integer_is_itself(dtype):
    x = np.array([[np.iinfo(dtype).max, 0], [3, 4]], dtype)
    assert ours.reduce_euclidean_norm(x, 1).tolist() == [x[0, 0], 5]
