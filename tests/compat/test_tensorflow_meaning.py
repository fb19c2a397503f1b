"""TensorFlow's drop-in never reads an array that means more than its numbers as if it did not."""

import numpy as np
import pytest

from fastnn.compat import tensorflow as ours

tf = pytest.importorskip("tensorflow")
X, EDGES = np.float32([2, 900, 6, 8]).reshape(1, 2, 2, 1), np.int64([0, 1, 2])
SEQUENCES = {"row_pooling_sequence": EDGES, "col_pooling_sequence": EDGES}
OPERANDS = {
    "LRN": {"input": X},
    "LRNGrad": {"input_grads": X, "input_image": X, "output_image": X},
    "BiasAdd": {"value": X, "bias": np.float32([900])},
    "BiasAddGrad": {"out_backprop": X},
    "FractionalMaxPool": {"value": X},
    "FractionalAvgPool": {"value": X},
    "FractionalMaxPoolGrad": {"orig_input": X, "orig_output": X, "out_backprop": X} | SEQUENCES,
    "FractionalAvgPoolGrad": {"orig_input_tensor_shape": np.int64(X.shape), "out_backprop": X} | SEQUENCES,
}


def masked(values):
    return np.ma.array(values, mask=values == 900)


def in_metres(values):
    return pytest.importorskip("pint").Quantity(values, "m")


with_more_meaning = pytest.mark.parametrize(("wrap", "advice"), [(masked, "filled"), (in_metres, "m_as")])


@with_more_meaning
@pytest.mark.parametrize("others", [np.asarray, tf.constant], ids=["arrays", "tensors"])
@pytest.mark.parametrize("name", OPERANDS)
def test_each_operand_is_refused(name, others, wrap, advice):
    options = {"pooling_ratio": [1] * 4} if name.endswith("Pool") else {}
    for keyword, value in OPERANDS[name].items():
        operands = {key: others(one) for key, one in OPERANDS[name].items()} | {keyword: wrap(value)}
        with pytest.raises(TypeError, match=rf"{keyword}\.{advice}|{keyword} = {keyword}\.astype"):
            getattr(ours.raw_ops, name)(**operands, **options)


@with_more_meaning
@pytest.mark.parametrize("mode", [lambda f: f, tf.function(autograph=False)], ids=["eager", "graph"])
def test_what_would_become_a_tensor_is_refused(mode, wrap, advice):
    for call in (
        lambda x: ours.reduce_mean([x, wrap(X)]),
        lambda x: ours.reduce_mean([[x], (wrap(X),)]),
        lambda x: ours.reduce_mean(wrap(X), tf.constant(1)),
        lambda x: ours.bias_add(x, [wrap(np.float32(900))]),
    ):
        with pytest.raises(TypeError, match=advice):
            mode(call)(tf.constant(X))


@pytest.mark.parametrize("dtype", ["f4", "i4"])
@pytest.mark.parametrize(
    ("name", "expected"), [("sum", 14), ("mean", 7), ("prod", 48), ("min", 6), ("max", 8), ("euclidean_norm", 10)]
)
def test_a_reduction_honours_a_mask_and_refuses_a_unit(name, expected, dtype):
    x, reduce = np.array([[6, 900, 8], [900] * 3], dtype), getattr(ours, f"reduce_{name}")
    for given in (masked(x), list(masked(x))):
        y = reduce(given, 1)
        assert (y.tolist(), y.dtype) == ([expected, None], dtype)
    with pytest.raises(TypeError, match="m_as"):
        reduce(in_metres(x))


def test_a_search_honours_a_mask():
    assert ours.reduce_all(np.ma.array([True, False], mask=[0, 1]))
    assert not ours.reduce_any(np.ma.array([True, False], mask=[1, 0]))


@pytest.mark.parametrize("kind", [np.asarray, tf.constant], ids=["array", "tensor"])
def test_labels_are_refused_on_a_second_operand(kind):
    bias = pytest.importorskip("xarray").DataArray(np.float32([1]), dims="channel")
    with pytest.raises(TypeError, match="labels"):
        ours.bias_add(kind(X), bias)


def test_a_shape_may_be_tensorflows():
    dx = ours.raw_ops.FractionalAvgPoolGrad(
        orig_input_tensor_shape=tf.TensorShape(X.shape), out_backprop=tf.constant(X), **SEQUENCES
    )
    np.testing.assert_array_equal(dx, X)
