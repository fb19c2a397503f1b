"""Programs that work with TensorFlow work with the drop-in."""

import gc

import numpy as np
import pytest
from arrays import random
from interpreters import output

import fastnn
from fastnn.compat import tensorflow as ours

tf = pytest.importorskip("tensorflow")
from test_tensorflow import THEIRS, assert_agree, gradient  # noqa: E402

X, BIAS = tf.constant(random((2, 6, 7, 4))), tf.constant(random(4))
MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}
in_every_mode = pytest.mark.parametrize("mode", MODES)
eager_and_in_graphs = pytest.mark.parametrize("mode", ["eager", "graph"])


def network(nn, x):
    y = nn.lrn(nn.bias_add(x, BIAS), 1, beta=0.75)
    return nn.reduce_mean(y * y) + nn.reduce_sum(nn.reduce_max(y, [1, -2])) + nn.reduce_euclidean_norm(y)


PROGRAMS = {
    "tensors in a list": lambda nn: gradient(lambda w: w * w + nn.reduce_mean([2 * w, 4 * w]), tf.constant(1.0)),
    "nested lists": lambda nn: gradient(lambda w: nn.bias_add([[w, 1], (2, w * w)], [w, 3]), tf.constant(2.0)),
    "all of nothing": lambda nn: [nn.reduce_all([]), nn.reduce_any([[]], 1)],
    "a float64 bias": lambda nn: [nn.bias_add(X, np.ones(4)), nn.bias_add(X.numpy(), np.ones(4))],
    "integers for LRN": lambda nn: nn.lrn([[[[1, 2, 3]]]]),
    "a negative alpha": lambda nn: gradient(lambda x: nn.lrn(x, 1, 50, -1), X),
    "a bfloat16 scalar": lambda nn: tf.cast(nn.reduce_mean(tf.constant(3, tf.bfloat16)), tf.float32),
    "a variable": lambda nn: nn.reduce_prod(tf.Variable(X[0, 0]), tf.constant(1), True),
    "a ragged tensor": lambda nn: nn.reduce_mean(tf.ragged.constant([[1.0, 2], [4]]), 1),
    "slices": lambda nn: nn.reduce_sum(tf.IndexedSlices(X, tf.constant([0, 2]), tf.constant([3, 6, 7, 4]))),
    "an axis in a tensor": lambda nn: nn.reduce_sum(X.numpy(), [tf.constant(1), 2]),
    "an axis that a graph computes": lambda nn: tf.function(lambda x, a: gradient(lambda x: nn.reduce_mean(x, a), x))(
        X, tf.constant([1, 3])
    ),
    "an unknown rank": lambda nn: tf.function(lambda x: gradient(nn.reduce_mean, x), [tf.TensorSpec(None)])(X),
    "a static size": lambda nn: tf.function(lambda x: tf.get_static_value(nn.reduce_prod([2, tf.constant(3)])) or 0)(X),
    "a jacobian": lambda nn: tf.vectorized_map(lambda x: gradient(lambda x: network(nn, x), x), X[:, None]),
    "a data set": lambda nn: list(tf.data.Dataset.from_tensors(X).map(lambda x: network(nn, x))),
    "a name": lambda nn: int(
        tf.function(lambda x: nn.lrn(x, name="norm"))
        .get_concrete_function(X)
        .graph.get_tensor_by_name("norm:0")
        .shape[1]
    ),
    "a tape round a graph": lambda nn: gradient(tf.function(lambda x: network(nn, x)), X),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name):
    assert_agree(PROGRAMS[name](ours), PROGRAMS[name](THEIRS))


@in_every_mode
@pytest.mark.parametrize("shape", [(2, 6, 7, 4), (4, 70, 70, 4)])
def test_a_training_step(mode, shape):
    def step(nn):
        return lambda x: (network(nn, x), gradient(lambda x: network(nn, x), x))

    x = tf.constant(random(shape))
    assert_agree(MODES[mode](step(ours))(x), step(THEIRS)(x))


@eager_and_in_graphs
@pytest.mark.parametrize("name", ["sum", "mean", "prod", "min", "max", "euclidean_norm"])
@pytest.mark.parametrize(
    ("shape", "axis", "keepdims"), [((3, 4), None, False), ((3, 4), -1, True), ((40, 50, 40), [0, 2], False)]
)
def test_the_gradient_of_a_reduction(mode, name, shape, axis, keepdims):
    def step(nn):
        return lambda x: gradient(lambda x: tf.sin(getattr(nn, f"reduce_{name}")(x, axis, keepdims)), x)

    x = tf.constant(1 + random(shape, "f8").round(1) / 100)
    assert_agree(MODES[mode](step(ours))(x), step(THEIRS)(x))


@in_every_mode
def test_the_gradient_of_a_norm_does_not_overflow(mode):
    dx = MODES[mode](lambda x: gradient(ours.reduce_euclidean_norm, x))(tf.constant([300, 400], tf.float16))
    np.testing.assert_allclose(dx, [0.6, 0.8], rtol=1e-3)


@in_every_mode
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_hessian_of_a_bias(mode, dtype):
    def loss(bias):
        return ours.reduce_sum(ours.bias_add([[1, 2], [3, 4]], bias) ** 3)

    rows = MODES[mode](lambda bias: gradient(lambda bias: gradient(loss, bias), bias))(tf.ones(2, dtype))
    assert rows.numpy().tolist() == [36, 48]


@pytest.mark.sampled
@eager_and_in_graphs
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ours.lrn(x, 1, 2, 0.5, 0.75),
        lambda x: ours.fractional_max_pool(x, 1.4, overlapping=True, seed=1)[0],
        lambda x: ours.fractional_avg_pool(x, 1.4, overlapping=True, seed=1)[0],
        lambda x: ours.fractional_avg_pool(x, 2.3, seed=1)[0],
        lambda x: ours.raw_ops.BiasAddGrad(out_backprop=x),
    ],
)
def test_the_first_three_derivatives_match_finite_differences(mode, function):
    x, direction = (tf.constant(random((1, 6, 7, 3), "f8", seed)) for seed in (0, 1))

    def derivative(order):
        if order == 0:
            return lambda x: tf.reduce_sum(tf.sin(function(x)))
        return lambda x: tf.reduce_sum(gradient(derivative(order - 1), x) * direction)

    for order in range(3):
        expected = (derivative(order)(x + 1e-6 * direction) - derivative(order)(x - 1e-6 * direction)) / 2e-6
        np.testing.assert_allclose(MODES[mode](derivative(order + 1))(x), expected, rtol=1e-6)


def test_forward_mode():
    def tangent(nn):
        with tf.autodiff.ForwardAccumulator(X, X) as accumulator:
            y = nn.reduce_mean(nn.bias_add(X, BIAS) ** 2, 1)
        return accumulator.jvp(y)

    assert_agree(tangent(ours), tangent(THEIRS))


@eager_and_in_graphs
@pytest.mark.parametrize("shape", [(1, 4, 4, 9), (9, 64, 64, 9)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_get_our_kernels_values(mode, shape, dtype):
    x = tf.cast(np.where(np.arange(9) == 0, np.nan, np.full(shape, 1e20)), dtype)
    run = MODES[mode](lambda x: (ours.lrn(x, 1), ours.fractional_max_pool(x, 2)[0], ours.reduce_euclidean_norm(x, 0)))
    expected = (
        fastnn.lrn(x.numpy(), 3, axis=-1, alpha=3, beta=0.5),
        x[:, ::2, ::2],
        fastnn.reduce_euclidean_norm(x.numpy(), 0),
    )
    np.testing.assert_equal(*([np.asarray(one).astype("f4") for one in results] for results in (run(x), expected)))


@eager_and_in_graphs
@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1e200] * 2 + [1e-200] * 2, "f8"), ([1e200, 1e-200] * 2, "f8"), ([2.0**100] * 16 + [2.0**-100] * 16, "f4")],
)
def test_a_partial_product_may_leave_the_range(mode, values, dtype):
    np.testing.assert_allclose(MODES[mode](ours.reduce_prod)(tf.constant(np.array(values, dtype))), 1, rtol=1e-14)


@eager_and_in_graphs
def test_a_square_may_leave_the_range_in_a_second_derivative(mode):
    """With no bias, LRN is x / |x|, whose gradient's derivative in `grad` is (1 - y * sum(y)) / |x|."""

    def derivative(x):
        options = {"input_image": x, "output_image": x, "bias": 0}
        return gradient(lambda grad: ours.raw_ops.LRNGrad(input_grads=grad, **options), tf.ones_like(x))

    for scale in (1e20, 1e-25):
        result = MODES[mode](derivative)(tf.constant([[[[3 * scale, 4 * scale]]]]))
        np.testing.assert_allclose(np.ravel(result), np.array([0.16, -0.12]) / (5 * scale), rtol=1e-5)


@pytest.mark.parametrize(("dtype", "large"), [("float32", 1e20), ("bfloat16", 1e20), ("float16", 300)])
@pytest.mark.parametrize("name", ["lrn", "reduce_euclidean_norm"])
def test_xla_is_right_wherever_tensorflow_is_and_in_float16(name, dtype, large):
    x = tf.cast(np.reshape([3, 4, large, 4, 1 / large, 2 / large], (1, 1, 3, 2)), dtype)

    def result(nn, mode):
        return np.asarray(MODES[mode](lambda x: getattr(nn, name)(x, 3))(x)).astype("f8")

    exact, mine, theirs = result(ours, "eager"), result(ours, "xla"), result(THEIRS, "xla")
    is_due = np.isclose(theirs, exact, rtol=0.01, atol=0) | (dtype == "float16")
    assert is_due.any()
    np.testing.assert_allclose(mine[is_due], exact[is_due], rtol=2e-6)


def test_our_kernel_lives_as_long_as_any_graph_that_calls_it():
    x = tf.fill((1, 40, 40, 3), 1e20)

    @tf.function(autograph=False)
    def inner(x):
        return tf.cond(x[0, 0, 0, 0] > 0, lambda: ours.lrn(x), lambda: x)

    for _ in range(2):
        outer = tf.function(lambda x: inner(x), autograph=False).get_concrete_function(x)
        gc.collect()
        np.testing.assert_allclose(outer(x), 3**-0.5, rtol=2e-6)


def test_python_exits_while_daemon_threads_call():
    code = """
        import threading, tensorflow as tf
        from fastnn.compat import tensorflow as nn

        def loop(function):
            while True:
                function(x)
                calls.release()

        x, calls = tf.ones((4, 40, 40, 16)), threading.Semaphore(0)
        graph = tf.function(lambda x: nn.lrn(x) + nn.lrn(2 * x), autograph=False).get_concrete_function(x)
        for function in (nn.lrn, graph, graph):
            threading.Thread(target=loop, args=[function], daemon=True).start()
        print(all(calls.acquire(timeout=60) for _ in range(100)))
    """
    assert output(code) == "True"


@pytest.mark.parametrize(
    "call",
    [
        lambda nn, x: nn.lrn(x[0]),
        lambda nn, x: nn.bias_add(x, BIAS[1:]),
        lambda nn, x: nn.reduce_sum(x, 4),
        lambda nn, x: nn.fractional_max_pool(x[0], 2),
    ],
)
def test_a_wrong_shape_is_refused_as_tensorflow_does(call):
    for nn in (THEIRS, ours):
        with pytest.raises(ValueError):
            tf.function(lambda x: call(nn, x), autograph=False).get_concrete_function(X)  # noqa: B023
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            call(nn, X)
    assert isinstance(caught.value, ValueError)


def test_an_export_serves_without_fastnn(tmp_path):
    keras = pytest.importorskip("keras")

    def layers(x):
        y = ours.fractional_max_pool(ours.lrn(ours.bias_add(x, [1, 2, 3, 4])), 1.4, seed=1)[0]
        return ours.reduce_mean(y, [1, 2])

    model, function = (
        keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Lambda(layers, (4,))]),
        tf.function(layers),
    )
    expected = function(X)
    model.export(tmp_path / "keras")
    tf.saved_model.save(tf.Module(), tmp_path / "traced", function.get_concrete_function(X))
    np.save(tmp_path / "x", X)
    code = f"""
        import sys
        sys.modules["fastnn"] = None
        import numpy as np, tensorflow as tf
        for name in ("keras", "traced"):
            served = tf.saved_model.load("{tmp_path}/" + name).signatures["serving_default"]
            print(*tf.nest.flatten(served(tf.constant(np.load("{tmp_path}/x.npy"))))[0].numpy().ravel())
    """
    np.testing.assert_allclose(np.array(output(code).split(), float), np.tile(np.ravel(expected), 2), rtol=1e-5)


def test_op_determinism_needs_a_seed():
    tf.config.experimental.enable_op_determinism()
    try:
        for nn in (THEIRS, ours):
            with pytest.raises(ValueError, match="determinism"):
                nn.fractional_max_pool(X, 1.4)
        assert_agree(ours.fractional_max_pool(X, 1.4, seed=3), THEIRS.fractional_max_pool(X, 1.4, seed=3))
    finally:
        from tensorflow.python.framework.config import disable_op_determinism

        disable_op_determinism()
