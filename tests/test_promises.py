"""The released interface stays as it is, and what a release has stored still opens."""

import importlib
import inspect
import operator
import pickle
from pathlib import Path

import pytest

import fastnn

HERE = Path(__file__).parent
LRN = "size=5, *, axis, alpha=0.0001, beta=0.75, bias=1.0, norm_by_size=True, origin=0, dtype=None, out=None"
EPILOGUE = "bias=None, *, axis, negative_slope=0.0, lrn=None, regions=None"
RELEASED = {
    "lrn": f"x, {LRN}",
    "lrn_grad": f"grad, x, {LRN}",
    "bias_add": "x, bias, *, axis, scale=None, dtype=None, out=None",
    "bias_add_grad": "grad, *, axis, dtype=None, out=None",
    "fractional_regions": (
        "shape, ratio=None, *, axis, output_size=None, overlapping=False, pseudo_random=False, rng=None"
    ),
    "Regions": "boundaries, *, axis, overlapping=False",
    "fractional_max_pool": "x, regions, *, return_winners=False, out=None",
    "fractional_max_pool_grad": "grad, x, regions, *, winners=None, out=None",
    "fractional_avg_pool": "x, regions, *, dtype=None, out=None",
    "fractional_avg_pool_grad": "grad, regions, *, out=None",
    "regular_regions": "shape, stride, *, axis, overlapping=False, padding=0",
    "epilogue": f"x, {EPILOGUE}, return_winners=False, out=None",
    "epilogue_grad": f"grad, x, {EPILOGUE}, winners=None, out=None",
    "layer_norm": "x, scale=None, bias=None, *, axis, eps=1e-05, dtype=None, skipna=False, out=None",
    "rms_norm": "x, scale=None, *, axis, eps=1e-05, dtype=None, out=None",
    "layer_norm_grad": "grad, x, scale=None, bias=None, *, axis, eps=1e-05, out=None",
    "rms_norm_grad": "grad, x, scale=None, *, axis, eps=1e-05, out=None",
    "softmax": "x, *, axis, dtype=None, where=None, out=None",
    "log_softmax": "x, *, axis, dtype=None, where=None, out=None",
    "softmax_grad": "grad, y, *, axis, out=None",
    "log_softmax_grad": "grad, y, *, axis, out=None",
    "set_num_threads": "n",
    "get_num_threads": "",
    "show_config": "",
}
for names, own in {
    "sum mean prod euclidean_norm median logsumexp": "keepdims=False, dtype=None, skipna=False",
    "var std moments": "ddof=0, keepdims=False, dtype=None, skipna=False",
    "min max minmax argmin argmax": "keepdims=False, skipna=False",
    "all any count": "keepdims=False",
}.items():
    RELEASED |= {f"reduce_{name}": f"x, axis=None, *, {own}, where=None, out=None" for name in names.split()}
for name in "sum", "mean", "var", "std", "moments":
    RELEASED[f"reduce_{name}"] = RELEASED[f"reduce_{name}"].replace("out=", "weights=None, out=")
RELEASED["reduce_quantile"] = RELEASED["reduce_median"].replace("axis=None, *", "q, axis=None, *, method='linear'")
for names, own in {"sum mean min max": "", "var std": "ddof=0, "}.items():
    signature = f"x, size, *, axis, origin=0, min_count=1, {own}dtype=None, skipna=False, out=None"
    RELEASED |= {f"moving_{name}": signature for name in names.split()}

TF_LRN, TF_POOL = "depth_radius=5, bias=1, alpha=1, beta=0.5, name=None", "value, pooling_ratio, pseudo_random=False"
TF_SEQUENCES = "out_backprop, row_pooling_sequence, col_pooling_sequence, overlapping=False, name=None"
TENSORFLOW = {
    "lrn": f"input, {TF_LRN}",
    "local_response_normalization": f"input, {TF_LRN}",
    "bias_add": "value, bias, data_format=None, name=None",
    "set_seed": "seed",
    "raw_ops.LRN": f"*, input, {TF_LRN}",
    "raw_ops.LRNGrad": f"*, input_grads, input_image, output_image, {TF_LRN}",
    "raw_ops.BiasAdd": "*, value, bias, data_format='NHWC', name=None",
    "raw_ops.BiasAddV1": "*, value, bias, name=None",
    "raw_ops.BiasAddGrad": "*, out_backprop, data_format='NHWC', name=None",
    "raw_ops.FractionalMaxPoolGrad": f"*, orig_input, orig_output, {TF_SEQUENCES}",
    "raw_ops.FractionalAvgPoolGrad": f"*, orig_input_tensor_shape, {TF_SEQUENCES}",
}
for name in ("max", "avg"):
    TENSORFLOW[f"fractional_{name}_pool"] = f"{TF_POOL}, overlapping=False, seed=0, name=None"
    TENSORFLOW[f"raw_ops.Fractional{name.title()}Pool"] = (
        f"*, {TF_POOL}, overlapping=False, deterministic=False, seed=0, seed2=0, name=None"
    )
for name in ("sum", "mean", "prod", "min", "max", "all", "any", "euclidean_norm"):
    TENSORFLOW[f"reduce_{name}"] = "input_tensor, axis=None, keepdims=False, name=None"
    TENSORFLOW[f"raw_ops.{name.title().replace('_', '')}"] = "*, input, axis, keep_dims=False, name=None"

TORCH_LRN = "size, alpha=0.0001, beta=0.75, k=1.0"
TORCH_POOL = "kernel_size, output_size=None, output_ratio=None, return_indices=False, _random_samples=None"
TORCH = {
    "accelerate": "model, *, fuse=False",
    "local_response_norm": f"input, {TORCH_LRN}",
    "LocalResponseNorm": TORCH_LRN,
}
for axes in (2, 3):
    TORCH |= {f"fractional_max_pool{axes}d": f"input, {TORCH_POOL}", f"FractionalMaxPool{axes}d": TORCH_POOL}

OPENCV = {
    "LRNLayer": "*, norm_region='ACROSS_CHANNELS', local_size=5, alpha=0.0001, beta=0.75, bias=1.0, norm_by_size=True",
    "LRNLayer.forward": "self, inputs",
    "LRNLayer.flops": "self, shapes",
}
ONNX = {
    "InferenceSession": "model, sess_options=None, providers=None, provider_options=None, **kwargs",
    "InferenceSession.run": "self, output_names, input_feed, run_options=None",
    "InferenceSession.get_inputs": "self",
    "InferenceSession.get_outputs": "self",
}
JAX = {
    name: RELEASED[name].removesuffix(", out=None").removesuffix(", *")
    for name in ("lrn", "fractional_max_pool", "fractional_avg_pool", "epilogue")
}
XARRAY = {"Accessor.weighted": "self, weights"}
for owner, names in {
    "Accessor": "sum mean prod var std min max argmin argmax median quantile count rolling",
    "Rolling": "sum mean var std min max",
    "Weighted": "sum mean var std",
}.items():
    XARRAY |= {f"{owner}.{name}": "self, *args, **kwargs" for name in names.split()}  # which are xarray's
MODULES = {"fastnn": RELEASED | {"Regions.output_shape": "self, shape"}}
MODULES |= {"fastnn.compat.tensorflow": TENSORFLOW, "fastnn.compat.torch": TORCH}
MODULES |= {"fastnn.compat.opencv": OPENCV, "fastnn.compat.onnx": ONNX, "fastnn.compat.jax": JAX}
MODULES |= {"fastnn.compat.xarray": XARRAY}


@pytest.mark.parametrize("name", MODULES)
def test_the_released_signatures(name):
    def plain(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))[1:-1]

    if name.endswith(("torch", "onnx", "jax", "xarray")):
        pytest.importorskip(name.rpartition(".")[2])
    module, released = importlib.import_module(name), MODULES[name]
    assert {path: plain(operator.attrgetter(path)(module)) for path in released} == released
    assert {path.partition(".")[0] for path in released} == set(module.__all__) - {"OPS"}


def test_regions_pickled_by_the_first_release_open():
    stored = (HERE / "regions-0.1.0.pickle").read_bytes()
    assert pickle.loads(stored) == fastnn.Regions([[0, 2, 5], [0, 1, 3]], axis=(1, -1), overlapping=True)


def test_layers_saved_by_the_first_release_open():
    torch = pytest.importorskip("torch")
    norm, pool2d, pool3d = layers = torch.load(HERE / "layers-0.1.0.pt", weights_only=False)
    assert {type(layer).__module__ for layer in layers} == {"fastnn.compat.torch"}
    x = torch.rand(2, 6, 6, 6)
    torch.testing.assert_close(norm(x), torch.nn.functional.local_response_norm(x, 3, 0.5, 0.6, 2.0))
    assert (pool2d(x).shape, pool3d(x).shape) == ((2, 6, 3, 3), (2, 3, 3, 3))
