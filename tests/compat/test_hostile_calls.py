"""Every drop-in, given anything at all, gives the right answer or a documented error."""

from unittest import mock

import arrays as ar
import numpy as np
import oracles
import pytest
from hostile import assert_close, check, integers, sample, seeds, values
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn.compat import tensorflow as tf
from fastnn.compat.opencv import LRNLayer

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore::PendingDeprecationWarning")
REDUCTIONS = {name: name[7:].title().replace("_", "") for name in tf.__all__ if name.startswith("reduce_")}
TF_LRN = {"depth_radius": 1, "bias": 1.0, "alpha": 0.5, "beta": 0.75}
SEQUENCES = {"row_pooling_sequence": [0, 2, 5], "col_pooling_sequence": [0, 1, 4], "overlapping": True}


def floats(seed, shape=(2, 5, 4, 3)):
    return sample(seed, shape, ar.FLOATS[:3])


def tf_lrn(result, depth_radius, input=None, input_image=None, input_grads=None, output_image=None, **options):
    x = input if input_grads is None else input_image
    oracles.lrn(result, x, 2 * integers(depth_radius) + 1, -1, norm_by_size=False, grad=input_grads, **options)


def channel_axis(data_format):
    return 1 if data_format and data_format.startswith("NC") else -1


def tf_bias_add(result, value, bias, data_format=None):
    oracles.bias_add(result, value, bias, channel_axis(data_format))


def tf_bias_add_grad(result, out_backprop, data_format):
    oracles.bias_add_grad(result, out_backprop, channel_axis(data_format))


def tf_pooling(name):
    def verify(result, value, overlapping, **_):
        regions = fastnn.Regions(result[1:], axis=(1, 2), overlapping=overlapping)
        oracles.pooling(name)(result[0], regions, x=value)

    return verify


def tf_pooling_grad(result, out_backprop, row_pooling_sequence, col_pooling_sequence, overlapping, **others):
    regions = fastnn.Regions([row_pooling_sequence, col_pooling_sequence], axis=(1, 2), overlapping=overlapping)
    if "orig_input" in others:
        oracles.pooling("fractional_max_pool_grad")(result, regions, grad=out_backprop, x=others["orig_input"])
    else:
        assert result.shape == integers(others["orig_input_tensor_shape"])
        oracles.pooling("fractional_avg_pool_grad")(result, regions, grad=out_backprop)


def same_dtype_reduction(name):
    def verify(result, axis, keepdims=False, keep_dims=False, **array):
        (x,) = map(values, array.values())
        if x.size:
            oracles.reduction(name)(result, x, axis, keepdims or keep_dims)
        else:  # where NumPy has no answer
            assert (
                result.shape
                == np.sum(x, None if axis is None else integers(axis), keepdims=bool(keepdims or keep_dims)).shape
            )

    return verify


def tensorflow_calls(seed):
    x, grad, raw = floats(seed), floats(seed, (2, 2, 2, 3)), tf.raw_ops
    biased = {"value": x, "bias": [1, 2, 3]}
    pooled = {"value": x, "pooling_ratio": [1, 1.5, 2, 1], "pseudo_random": seed % 2, "overlapping": True, "seed": seed}
    yield tf.lrn, {"input": x} | TF_LRN, tf_lrn
    yield raw.LRN, {"input": x} | TF_LRN, tf_lrn
    yield raw.LRNGrad, {"input_grads": x, "input_image": x, "output_image": x} | TF_LRN, tf_lrn
    yield tf.bias_add, biased | {"data_format": None}, tf_bias_add
    yield raw.BiasAdd, biased | {"data_format": "NHWC"}, tf_bias_add
    yield raw.BiasAddV1, biased, tf_bias_add
    yield raw.BiasAddGrad, {"out_backprop": x, "data_format": "NHWC"}, tf_bias_add_grad
    for name, operation in [
        ("fractional_max_pool", raw.FractionalMaxPool),
        ("fractional_avg_pool", raw.FractionalAvgPool),
    ]:
        yield getattr(tf, name), pooled, tf_pooling(name)
        yield operation, pooled | {"deterministic": True, "seed2": 1}, tf_pooling(name)
    shares = {"out_backprop": grad} | SEQUENCES
    yield raw.FractionalMaxPoolGrad, shares | {"orig_input": x, "orig_output": grad}, tf_pooling_grad
    yield raw.FractionalAvgPoolGrad, shares | {"orig_input_tensor_shape": x.shape}, tf_pooling_grad
    for name, raw_name in REDUCTIONS.items():
        array = x > 1 if raw_name in ("All", "Any") else x
        yield getattr(tf, name), {"input_tensor": array, "axis": 1, "keepdims": False}, same_dtype_reduction(name)
        yield getattr(raw, raw_name), {"input": array, "axis": 1, "keep_dims": False}, same_dtype_reduction(name)


@pytest.mark.parametrize("part", range(4))
@given(st.data(), seeds)
def test_tensorflow(part, data, seed):
    calls = list(tensorflow_calls(seed))[part::4]
    check(data, *calls[data.draw(st.integers(0, len(calls) - 1))])


@given(st.data())
def test_tensorflows_seed(data):
    def draw(seed):
        tf.set_seed(seed)
        return [tf.fractional_max_pool(np.ones((1, 30, 9, 1)), 1.5, seed=1)[1].tolist() for _ in range(2)]

    try:
        check(data, draw, {"seed": 1}, lambda rows, seed: np.testing.assert_equal(*rows))
    finally:
        tf.set_seed(None)


@given(st.data(), seeds, st.sampled_from(["ACROSS_CHANNELS", "WITHIN_CHANNEL"]))
def test_opencv(data, seed, region):
    def run(inputs, shapes, **options):
        layer = LRNLayer(**options)
        return layer.forward(inputs), layer.flops(shapes)

    def verify(result, inputs, shapes, norm_region, local_size, **options):
        assert (result[1] > 0) == any(min(shape) for shape in shapes)
        for y, x in zip(result[0], inputs, strict=True):
            oracles.lrn(y, x, local_size, 1 if norm_region == "ACROSS_CHANNELS" else (2, 3), **options)

    good = {"inputs": [floats(seed)], "shapes": [(2, 5, 4, 3)], "norm_region": region, "local_size": 3}
    check(data, run, good | {"alpha": 0.5, "beta": 0.75, "bias": 1.0, "norm_by_size": True}, verify)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def tensors(torch):
    x = torch.rand(2, 5, 4, 3, generator=torch.Generator().manual_seed(0))
    shaped = [x[0], x[0, 0], x[:0], x[:, :0], x[None], x.mT, x[0, 0, 0, 0], torch.rand(2, 5, 2), torch.rand(2, 5, 3)]
    samples = [torch.full((2, 5, axes), value) for axes in (2, 3) for value in (np.nan, np.inf, -1, 1, 1e30)]
    return [*shaped, *samples, x.int(), x.bool(), x.cfloat(), x.double(), torch._neg_view(-x), torch.tensor(2)]


@given(st.data(), seeds)
def test_pytorchs_lrn(torch, tensors, data, seed):
    from fastnn.compat.torch import _lrn, local_response_norm

    def verify(result, input, size, alpha, beta, k):
        try:
            _lrn.checked(input, size, alpha, beta, k)
        except (TypeError, ValueError):
            expected = torch.nn.functional.local_response_norm(input, size, alpha, beta, k)
            return np.testing.assert_equal(*(np.array(one.tolist()) for one in (result, expected)))
        oracles.lrn(result.numpy(), input.resolve_neg().numpy(), size, 1, alpha, beta, k)

    x = torch.from_numpy(ar.random((2, 5, 4, 3), seed=seed))
    check(data, local_response_norm, {"input": x, "size": 3, "alpha": 0.5, "beta": 0.75, "k": 1.0}, verify, tensors)


@pytest.mark.parametrize("small", [0, 1 << 16])
@pytest.mark.parametrize("axes", [2, 3])
@given(st.data(), seeds)
def test_pytorchs_pooling(torch, tensors, small, axes, data, seed):
    from fastnn.compat import torch as ours

    def verify(result, input, kernel_size, return_indices, **_):
        """Whatever the samples, each value is its plane's at its index, and the maximum of a whole window."""
        y = result[0] if return_indices else result
        window = tuple(np.broadcast_to(integers(kernel_size), axes))
        planes = input.resolve_neg().numpy().reshape(-1, *input.shape[-axes:])
        windows = np.lib.stride_tricks.sliding_window_view(planes, window, tuple(range(1, axes + 1)))
        for found, maxima in zip(y.flatten(-axes).flatten(0, -2), windows.max(tuple(range(-axes, 0))), strict=True):
            assert np.isin(found, maxima).all() or np.isnan(maxima).all()
        if return_indices:
            assert_close(y.flatten(-axes), input.flatten(-axes).gather(-1, result[1].flatten(-axes)).numpy())

    x = torch.from_numpy(ar.random((2, 5, 4, 6, 5)[: axes + 2], seed=seed))
    good = {"input": x, "kernel_size": 2, "return_indices": True, "_random_samples": None}
    good |= {"output_size": 2, "output_ratio": None} if seed % 2 else {"output_size": None, "output_ratio": 0.6}
    with mock.patch.object(ours._pooling, "_SMALL", small):
        check(data, getattr(ours, f"fractional_max_pool{axes}d"), good, verify, tensors)


@pytest.mark.filterwarnings("ignore:accelerate found no")
@given(st.data())
def test_accelerate(torch, data):
    from fastnn.compat.torch import LocalResponseNorm, accelerate

    def verify(result, model):
        assert type(result) is LocalResponseNorm

    check(data, accelerate, {"model": torch.nn.LocalResponseNorm(3)}, verify)


@pytest.fixture(scope="module")
def onnx_model():
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    text = "g (float[N, 5, 4, 3] x) => (float[N, 5, 4, 3] y) { y = LRN<size = 3, alpha = 0.5>(x) }"
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')


@pytest.fixture(scope="module")
def session(onnx_model):
    from fastnn.compat.onnx import InferenceSession

    return InferenceSession(onnx_model)


@given(st.data(), seeds)
def test_running_an_onnx_session(session, data, seed):
    def run(x, input_feed, output_names):
        return session.run(output_names, {"x": x} if input_feed is session else input_feed)

    def verify(result, x, **_):
        oracles.lrn(result[0], x, 3, 1, 0.5, 0.75, 1.0)

    check(data, run, {"x": sample(seed, dtypes=["f4"]), "input_feed": session, "output_names": None}, verify)


@given(st.data())
def test_making_an_onnx_session(onnx_model, data):
    from fastnn.compat.onnx import InferenceSession

    def make(**keywords):
        try:
            return [value.name for value in InferenceSession(**keywords).get_inputs()]
        except Exception as error:
            if not isinstance(error, OSError) and not type(error).__module__.startswith(("onnx", "google.protobuf")):
                raise
            assert isinstance(keywords["model"], str | bytes)  # which ONNX's own loader refuses, as documented
            return ["x"]

    check(
        data,
        make,
        {"model": onnx_model, "sess_options": None},
        lambda names, **_: np.testing.assert_equal(names, ["x"]),
    )


@given(st.data(), seeds, st.integers(0, 6))
def test_onnx_operators(onnx_model, data, seed, number):
    from fastnn.compat.onnx import OPS

    def run(**keywords):
        return OPS[number]._run(None, **keywords)[0]

    def verify_lrn(result, x, size, **options):
        oracles.lrn(result, x, size, 1, origin=integers(size) % 2 - 1, **options)

    def verify_reduction(result, data, axes, keepdims, noop_with_empty_axes):
        axes = () if axes is None else integers(np.ravel(axes))
        name = "reduce_" + OPS[number].__name__[6:].lower().replace("l2", "euclidean_norm")
        same_dtype_reduction(name)(result, axes if axes or noop_with_empty_axes else None, keepdims, x=data)

    if OPS[number].__name__ == "LRN":
        check(data, run, {"x": floats(seed), "size": 4, "alpha": 0.5, "beta": 0.75, "bias": 1.0}, verify_lrn)
    else:
        check(
            data, run, {"data": floats(seed), "axes": [1], "keepdims": 1, "noop_with_empty_axes": 0}, verify_reduction
        )
