"""Each library's way to compute a case: a function of no arguments, or None if it has none.

Every contender but the copy makes a new result, as its ordinary call does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import normalisers
import numpy as np
from cases import Case

import fastnn

Timed = Callable[[], Any] | None


def fastnn_call(case: Case) -> partial[Any]:
    arguments, keywords = case.arguments()
    return partial(getattr(fastnn, case.operation), *arguments, **keywords)


def separate_calls(case: Case) -> Timed:
    """The epilogue's steps, by fastnn's own functions."""
    if case.operation != "epilogue":
        return None
    (x, bias), options = case.arguments()

    def steps() -> np.ndarray:
        y = fastnn.bias_add(x, bias, axis=options["axis"])
        np.maximum(y, 0, out=y)
        y = y if options["lrn"] is None else fastnn.lrn(y, axis=options["axis"])
        return fastnn.fractional_max_pool(y, options["regions"])

    return steps


def bytes_moved(call: partial[Any]) -> int:
    result = call()
    arrays = [*call.args, *call.keywords.values(), *(result if isinstance(result, tuple) else [result])]
    return sum(getattr(array, "nbytes", 0) for array in arrays)


def copy_call(case: Case) -> Timed:
    """Moves as many bytes as the operation reads and writes, on one thread, into memory that is already mapped."""
    source = np.ones(bytes_moved(fastnn_call(case)) // 2, np.uint8)
    return partial(np.copyto, source.copy(), source)


def reduction(case: Case) -> str | None:
    """The NumPy name of the reduction that the case is, if it is one."""
    if case.operation.startswith("reduce_"):
        return case.operation.removeprefix("reduce_")
    return "sum" if case.operation == "bias_add_grad" else None


def is_plain(case: Case) -> bool:
    """Whether it is an operation that the inference runtimes have."""
    is_statistic = reduction(case) not in (None, "sum", "mean", "prod", "max")
    return not (is_statistic or case.options.keys() & {"skipna", "where", "weights", "scale"})


def broadcast_bias(case: Case) -> np.ndarray:
    shape = [1] * len(case.shape)
    shape[case.options["axis"]] = -1
    return case.arguments()[0][-1].reshape(shape)


def lrn_options(case: Case) -> tuple[int, float, float]:
    return case.options.get("size", 5), 1e-4, case.options.get("beta", 0.75)


def numpy_call(case: Case, library: Any = np) -> Timed:
    if case.normalises():
        return normalisers.numpy_call(case, library)
    (x, *_), options = case.arguments()
    if case.operation == "bias_add":
        add = partial(library.add, x, broadcast_bias(case))
        return (lambda: add() * options["scale"]) if "scale" in options else add
    if not (name := reduction(case)) or ("where" in options and library is not np):
        return None
    axes = case.reduced_axes()[0] if name.startswith("arg") else case.reduced_axes()
    if "weights" in options:
        return partial(weighted, name, x, options["weights"], axes, "skipna" in options, library)
    names = {"moments": ["mean", "var"], "minmax": ["min", "max"]}.get(name, [name])
    functions = [getattr(library, "nan" * ("skipna" in options) + one, None) for one in names]
    mask = {key: options[key] for key in options.keys() & {"where"}}
    q = [library.asarray(options["q"])] if "q" in options else []
    return (lambda: [function(x, *q, axes, **mask) for function in functions]) if all(functions) else None


def weighted(name: str, x: Any, weights: Any, axes: tuple[int, ...], skipna: bool, library: Any) -> Any:
    weights = weights * (x == x) if skipna else library.broadcast_to(weights, x.shape)
    total = weights.sum(axes, keepdims=True)
    mean = (library.nansum if skipna else library.sum)(x * weights, axes, keepdims=True) / total
    return mean if name == "mean" else ((x - mean) ** 2 * weights).sum(axes, keepdims=True) / total


def bottleneck_call(case: Case) -> Timed:
    import bottleneck

    name, axes = reduction(case), case.options["axis"]
    if case.operation.startswith("moving"):
        move = getattr(bottleneck, case.operation.replace("moving", "move"))
        return partial(move, case.random(), case.options["size"], 1, axes) if isinstance(axes, int) else None
    is_quicker = name in ("var", "std", "argmin", "argmax", "median") or "skipna" in case.options
    if not is_quicker or case.options.keys() & {"weights", "q"}:
        return None
    x = case.random()
    x = x.reshape(len(x), -1) if axes == (1, 2) else x  # it takes one axis
    return partial(getattr(bottleneck, f"nan{name}"), x, axes[0])


def scipy_call(case: Case) -> Timed:
    """Its filters fill the edges, and cannot leave NaNs out."""
    from scipy import ndimage, special

    if function := getattr(special, case.operation.removeprefix("reduce_"), None):
        return partial(function, case.random(), case.options["axis"])
    name = {"moving_mean": "uniform", "moving_min": "minimum", "moving_max": "maximum"}.get(case.operation)
    if name is None or "skipna" in case.options:
        return None
    return partial(getattr(ndimage, f"{name}_filter"), case.random(), case.options["size"], axes=case.options["axis"])


def torch_reduction(case: Case, name: str, x: Any) -> Timed:
    import torch

    if case.options.keys() & {"where", "weights"} or (name == "std" and "skipna" in case.options):
        return None
    if name == "quantile":
        quantile = torch.nanquantile if "skipna" in case.options else torch.quantile
        return partial(quantile, x, x.new_tensor(case.options["q"]), 0) if x.numel() <= 2**24 else None
    if name == "median":  # the lower of two, which is less work
        return partial(torch.median, x, *case.reduced_axes()) if x.is_floating_point() else None
    if name == "minmax":
        return partial(torch.aminmax, x)
    axes = case.reduced_axes()[0] if name in ("prod", "argmin", "argmax") else case.reduced_axes()
    name = "nan" * ("skipna" in case.options) + {"max": "amax", "moments": "var_mean"}.get(name, name)
    if name == "var_mean":
        return lambda: torch.var_mean(x.float(), axes)
    return partial(getattr(torch, name), x, axes, **{"dtype": torch.float64} if case.dtype == "uint8" else {})


def torch_call(case: Case) -> Timed:
    import torch

    if case.normalises():
        return normalisers.torch_call(case)
    x, axis = torch.from_dlpack(case.random()), case.options["axis"]
    if name := reduction(case):
        return torch_reduction(case, name, x)
    if case.operation == "bias_add":
        add, scale = partial(torch.add, x, torch.from_dlpack(broadcast_bias(case))), case.arguments()[1].get("scale")
        return add if scale is None else lambda: add().mul_(torch.from_dlpack(scale))
    if "epilogue" in case.operation:
        x, bias = x.movedim(axis, 1), torch.from_dlpack(case.arguments()[0][-1])[:, None, None]

        def forward() -> Any:
            y = torch.relu(x + bias)
            y = y if case.options["lrn"] is None else torch.nn.functional.local_response_norm(y, 5)
            return torch.nn.functional.max_pool2d(y, 2 + case.options["overlapping"], 2)

    elif "max_pool" in case.operation:  # its windows are 2 x 2, which is less work than overlapping cells
        x = x if axis == (2, 3) else x.movedim(-1, 1)
        forward = partial(torch.nn.functional.fractional_max_pool2d, x, 2, output_ratio=[1 / case.options["ratio"]] * 2)
    elif "lrn" in case.operation and isinstance(axis, int) and (case.dtype == "float32" or x.is_cuda):
        x = x.movedim(axis, 1)
        forward = partial(torch.nn.functional.local_response_norm, x, *lrn_options(case))
    else:
        return None
    if not case.operation.endswith("_grad"):
        return forward
    x.requires_grad_()
    y = forward()
    return partial(torch.autograd.grad, y, x, torch.ones_like(y), retain_graph=True)


def tensorflow_call(case: Case) -> Timed:
    import tensorflow as tf

    if case.view or case.dtype == "uint8" or not is_plain(case):  # it has no views, and its mean wraps
        return None
    x, axis, ops = tf.constant(case.random()), case.options["axis"], tf.raw_ops
    if name := reduction(case):
        return partial(getattr(ops, name.title()), input=x, axis=tf.constant(case.reduced_axes()))
    if case.operation == "bias_add":
        bias = tf.constant(broadcast_bias(case).ravel())
        return partial(ops.BiasAdd, value=x, bias=bias, data_format="NCHW" if axis == 1 else "NHWC")
    if case.operation in ("softmax", "log_softmax"):
        return partial(getattr(tf.nn, case.operation), x, axis)
    if "lrn" in case.operation and axis == -1:
        size, alpha, beta = lrn_options(case)
        options = {"depth_radius": size // 2, "alpha": alpha / size, "beta": beta}
        forward = partial(ops.LRN, input=x, **options)
        backward = partial(ops.LRNGrad, input_grads=x, input_image=x, output_image=forward(), **options)
    elif "pool" in case.operation and axis == (1, 2):
        pool = ops.FractionalMaxPool if "max" in case.operation else ops.FractionalAvgPool
        forward = partial(pool, value=x, pooling_ratio=[1, *[case.options["ratio"]] * 2, 1], overlapping=True)
        y, rows, columns = forward()
        options = {
            "out_backprop": y,
            "row_pooling_sequence": rows,
            "col_pooling_sequence": columns,
            "overlapping": True,
        }
        backward = partial(ops.FractionalAvgPoolGrad, orig_input_tensor_shape=tf.shape(x, tf.int64), **options)
        if "max" in case.operation:
            backward = partial(ops.FractionalMaxPoolGrad, orig_input=x, orig_output=y, **options)
    else:
        return None
    return backward if case.operation.endswith("_grad") else forward


def onnxruntime_call(case: Case) -> Timed:
    import onnxruntime
    from onnx import helper, numpy_helper

    if case.dtype != "float32" or case.view or not is_plain(case):
        return None
    if name := reduction(case):
        node, constant = helper.make_node(f"Reduce{name.title()}", "xc", "y"), np.array(case.reduced_axes())
    elif case.operation == "bias_add":
        node, constant = helper.make_node("Add", "xc", "y"), broadcast_bias(case)
    elif case.operation in ("softmax", "log_softmax"):
        kind = case.operation.title().replace("_", "")
        node, constant = helper.make_node(kind, "x", "y", axis=case.options["axis"]), None
    elif case.operation == "lrn" and case.options["axis"] == 1:
        size, alpha, beta = lrn_options(case)
        node, constant = helper.make_node("LRN", "x", "y", size=size, alpha=alpha, beta=beta), None
    else:
        return None
    x, y = (helper.make_tensor_value_info(name, 1, shape) for name, shape in [("x", case.shape), ("y", None)])
    graph = helper.make_graph(
        [node], "bench", [x], [y], [] if constant is None else [numpy_helper.from_array(constant, "c")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return partial(onnxruntime.InferenceSession(model.SerializeToString()).run, None, {"x": case.random()})


def opencv_call(case: Case) -> Timed:
    import cv2

    if case.operation.startswith("moving") and case.options["axis"] == (0, 1):
        box = (case.options["size"],) * 2
        function = {"moving_mean": cv2.blur, "moving_min": cv2.erode, "moving_max": cv2.dilate}[case.operation]
        return partial(function, case.random(), box if function is cv2.blur else np.ones(box, np.uint8))
    region = {1: "ACROSS_CHANNELS", (2, 3): "WITHIN_CHANNEL"}.get(case.options["axis"])
    if case.operation != "lrn" or region is None:
        return None
    size, alpha, beta = lrn_options(case)
    net, x = cv2.dnn.Net(), case.random()
    net.addLayerToPrev(
        "lrn", "LRN", cv2.CV_32F, {"norm_region": region, "local_size": size, "alpha": alpha, "beta": beta}
    )
    return lambda: (net.setInput(x), net.forward())


def openvino_call(case: Case) -> Timed:
    import openvino
    from openvino import opset13

    if case.operation not in ("lrn", "epilogue") or case.options["axis"] == -1:
        return None
    size, alpha, beta = lrn_options(case)
    y = x = opset13.parameter(case.shape, np.float32)
    if case.operation == "epilogue":
        y = opset13.relu(opset13.add(x, broadcast_bias(case)))
    if case.options.get("lrn", {}) is not None:
        y = opset13.lrn(y, np.ravel(case.options["axis"]), alpha, beta, 1.0, size)
    if case.operation == "epilogue":
        y = opset13.max_pool(y, [2, 2], [1, 1], [0, 0], [0, 0], [2 + case.options["overlapping"]] * 2)
    model = openvino.Model([y.output(0)], [x])
    request = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    return partial(request.infer, [case.random()], share_inputs=True, share_outputs=True)


# By the name in the report: the module that must be installed, and the call.
CONTENDERS: dict[str, tuple[str, Callable[[Case], Timed]]] = {
    "fastnn": ("fastnn", fastnn_call),
    "copy": ("numpy", copy_call),
    "unfused": ("fastnn", separate_calls),
    "NumPy": ("numpy", numpy_call),
    "bottleneck": ("bottleneck", bottleneck_call),
    "SciPy": ("scipy", scipy_call),
    "PyTorch": ("torch", torch_call),
    "TensorFlow": ("tensorflow", tensorflow_call),
    "ONNX Runtime": ("onnxruntime", onnxruntime_call),
    "OpenCV": ("cv2", opencv_call),
    "OpenVINO": ("openvino", openvino_call),
}
