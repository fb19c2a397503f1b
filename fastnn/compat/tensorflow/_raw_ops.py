"""The operations of `tf.raw_ops`, with TensorFlow's names and keywords."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import fastnn
from fastnn._core.arguments import as_tuple, axes_of, flag, integer, integers, real, shown
from fastnn._core.backend import Array
from fastnn._core.dtypes import Kind, element_of
from fastnn.compat import _same_dtype
from fastnn.compat._errors import also
from fastnn.compat.tensorflow import _own, _pooling
from fastnn.compat.tensorflow._bridge import Name, Operation, Shortcut, apply, is_below, result_like
from fastnn.compat.tensorflow._operands import array, check_rank, converted, on_host, tensor, tensorflow_for

_SMALL = 1 << 16  # elements, which TensorFlow reduces in the time that it takes to reach a kernel of ours
_SMALL_LRN = 1 << 12

Norm = tuple[int, float, float, float]  # the radius, bias, alpha and beta


def _norm(depth_radius: int, bias: float, alpha: float, beta: float) -> Norm:
    if integer("depth_radius", depth_radius) < 0:
        raise ValueError(f"depth_radius={shown(depth_radius)} must not be negative")
    return int(depth_radius), real("bias", bias), real("alpha", alpha), real("beta", beta)


def _is_taken(norm: Norm) -> bool:
    """By our kernels. TensorFlow's take any numbers."""
    _, bias, alpha, beta = norm
    return math.isfinite(bias + alpha + beta) and min(bias, alpha) >= 0 and max(bias, alpha) > 0


def _lrn_options(tf: Any, name: str, x: Array, norm: Norm) -> dict[str, Any]:
    check_rank(name, x, 4, 4)
    element_of(name, x.dtype, (Kind.FLOATING,))
    options = dict(zip(("bias", "alpha", "beta"), norm[1:], strict=True))
    return options | {"size": 2 * norm[0] + 1, "axis": -1, "norm_by_size": False, "out": result_like(tf, x, x.shape)}


def _in_float64(tf: Any, x: Array, norm: Norm, own: Callable[..., Array]) -> Shortcut | None:
    """Where no square overflows and no window of zeros gives NaN."""

    def compute(*tensors: Array) -> Array:
        return tf.cast(own(*(tf.cast(one, tf.float64) for one in tensors)), x.dtype)

    suits = x.dtype.is_floating and x.dtype != tf.float64 and norm[0] <= 5 and norm[1] > 0
    return Shortcut(_SMALL_LRN, compute, in_graphs_only=True) if suits else None


def LRN(
    *, input: Array, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5, name: Name = None
) -> Array:
    """As `tf.raw_ops.LRN`: across the last of four axes."""
    norm, (tf, (x,)) = _norm(depth_radius, bias, alpha, beta), converted({"input": input}, "float32")

    def kernel(x: Array) -> Array:
        return fastnn.lrn(x, **_lrn_options(tf, "input", x, norm))

    def gradient(grad: Array, x: Array, y: Array) -> list[Array]:
        return [_lrn_grad(tf, [x, grad, y], norm)]

    if tf is None:
        return kernel(x)
    shortcut = _in_float64(tf, x, norm, lambda x: _own.lrn(tf, x, *norm))
    operation = Operation(kernel if _is_taken(norm) else None, lambda x: _own.lrn(tf, x, *norm), gradient, shortcut)
    return apply(tf, operation, [x], name)


def LRNGrad(
    *,
    input_grads: Array,
    input_image: Array,
    output_image: Array,
    depth_radius: int = 5,
    bias: float = 1,
    alpha: float = 1,
    beta: float = 0.5,
    name: Name = None,
) -> Array:
    """As `tf.raw_ops.LRNGrad`. fastnn's kernel checks the shape of `output_image`, and recomputes its values."""
    norm = _norm(depth_radius, bias, alpha, beta)
    named = {"input_image": input_image, "input_grads": input_grads, "output_image": output_image}
    return _lrn_grad(*converted(named, "float32"), norm, name)


def _lrn_grad(tf: Any, operands: list[Array], norm: Norm, name: Name = None) -> Array:
    def kernel(x: Array, grad: Array, y: Array) -> Array:
        options = _lrn_options(tf, "input_image", x, norm)
        if y.shape != x.shape:
            raise ValueError(f"output_image has shape {y.shape}, but must have that of input_image: {x.shape}")
        return fastnn.lrn_grad(grad, x, **options)

    def own(*tensors: Array) -> Array:
        return _own.lrn_grad(tf, *tensors, *norm)  # type: ignore[call-arg]

    def in_float64(x: Array, grad: Array) -> Array:
        return tf.cast(_own.differentiable_lrn_grad(tf, tf.cast(x, tf.float64), grad, *norm), x.dtype)

    def gradient(v: Array, x: Array, grad: Array, *_: Array) -> list[Array]:
        return [*_own.gradient_of(tf, in_float64, v, [x, grad]), None]

    if tf is None:
        return kernel(*operands)
    shortcut = _in_float64(tf, operands[0], norm, own)
    return apply(tf, Operation(kernel if _is_taken(norm) else None, own, gradient, shortcut), operands, name)


def _channel_axis(data_format: str) -> int:
    if not isinstance(data_format, str) or data_format not in ("NHWC", "NCHW"):
        raise ValueError(f"data_format={shown(data_format)} must be 'NHWC' or 'NCHW'")
    return 1 if data_format == "NCHW" else -1


def _is_half(tf: Any, x: Array) -> bool:
    return x.dtype in (tf.float16, tf.bfloat16)


def BiasAdd(*, value: Array, bias: Array, data_format: str = "NHWC", name: Name = None) -> Array:
    """As `tf.raw_ops.BiasAdd`: along the last axis, or axis 1 for "NCHW"."""
    axis = _channel_axis(data_format)
    if not tensorflow_for(value, bias):
        (x,) = converted({"value": value})[1]
        check_rank("value", x, 2)
        return fastnn.bias_add(x, bias, axis=axis)
    tf, (x, bias) = converted({"value": value, "bias": bias})
    if bias.dtype != x.dtype:
        raise also(
            TypeError(f"bias has dtype {bias.dtype.name}, but must have that of value: {x.dtype.name}"), ValueError
        )

    def own(x: Array, bias: Array) -> Array:
        return tf.raw_ops.BiasAdd(value=x, bias=bias, data_format=data_format)

    def gradient(grad: Array, *_: Array) -> list[Array]:
        return [grad, BiasAddGrad(out_backprop=grad, data_format=data_format)]

    # TensorFlow adds as well as we do. Our gradient is better, but in a graph it would keep the addition from fusing.
    pays = _is_half(tf, x) or (tf.executing_eagerly() and not is_below(x, _SMALL))
    return apply(tf, Operation(None, own, gradient if pays else None), [x, bias], name)


def BiasAddV1(*, value: Array, bias: Array, name: Name = None) -> Array:
    """As `tf.raw_ops.BiasAddV1`: along the last axis."""
    return BiasAdd(value=value, bias=bias, name=name)


def BiasAddGrad(*, out_backprop: Array, data_format: str = "NHWC", name: Name = None) -> Array:
    """As `tf.raw_ops.BiasAddGrad`: the sum over every axis but the channels'."""
    axis, (tf, (grad,)) = _channel_axis(data_format), converted({"out_backprop": out_backprop})

    def kernel(grad: Array) -> Array:
        check_rank("out_backprop", grad, 2)
        return fastnn.bias_add_grad(grad, axis=axis)

    def own(grad: Array, dtype: Any = None) -> Array:
        values = tf.cast(grad, dtype) if dtype else _own.widened(tf, grad)
        return tf.cast(tf.raw_ops.BiasAddGrad(out_backprop=values, data_format=data_format), grad.dtype)

    def gradient(v: Array, grad: Array, _: Array) -> list[Array]:
        return [BiasAdd(value=tf.zeros_like(grad), bias=v, data_format=data_format)]

    if tf is None:
        return kernel(grad)
    shortcut = Shortcut(_SMALL, partial(own, dtype=tf.float64 if grad.dtype.is_floating else None), in_graphs_only=True)
    return apply(tf, Operation(kernel, own, gradient, shortcut), [grad], name)


def _reduction(operator: str) -> Callable[..., Array]:
    def reduce(*, input: Array, axis: Any, keep_dims: bool = False, name: Name = None) -> Array:
        """As the reduction of this name in `tf.raw_ops`."""
        tf = tensorflow_for(input, axis)
        if tf is not None and isinstance(input, tf.RaggedTensor | tf.experimental.ExtensionType):
            return getattr(tf.math, f"reduce_{operator}")(input, axis, keep_dims, name)
        hint = "bool" if operator in ("all", "any") else None
        if tf is None:
            return _same_dtype.reduce(
                operator, array("input", input, hint, may_be_masked=True), on_host(axis), keep_dims
            )
        (x,) = converted({"input": input}, hint, tf)[1]
        return _reduce_tensor(tf, operator, x, axis, flag("keep_dims", keep_dims), name)

    return reduce


def _reduce_tensor(tf: Any, operator: str, x: Array, axis: Any, keepdims: bool, name: Name) -> Array:
    def own(x: Array, in_float64: bool = False) -> Array:
        return _own.reduce(tf, operator, x, axis, keepdims, in_float64)

    def kernel(x: Array, axes: Any) -> Array:
        return _same_dtype.reduce(operator, x, on_host(axes), keepdims)

    is_inexact = x.dtype.is_floating or x.dtype.is_complex
    is_exact = operator in ("min", "max", "all", "any") or (not is_inexact and operator in ("sum", "prod"))
    if is_exact and (is_below(x, _SMALL) or not tf.executing_eagerly()):
        return apply(tf, Operation(None, own, None), [x], name)  # which a graph can also fold into a constant

    if tensorflow_for(axis):
        given = tensor("axis", axis)
        axis = given if (known := tf.get_static_value(given)) is None else np.ravel(known)
    if tf.is_tensor(axis) or x.shape.rank is None:  # what is reduced shows only when the graph runs
        axes = tf.range(tf.rank(x)) if axis is None else tensor("axis", axis, dtype_hint=tf.int32)

        def own_along(x: Array, axes: Array) -> Array:
            return _own.reduce(tf, operator, x, axes, keepdims)

        def slow_gradient(grad: Array, x: Array, axes: Array, _: Array) -> list[Array]:
            return [*_own.gradient_of(tf, lambda x: own_along(x, axes), grad, [x]), None]

        return apply(tf, Operation(kernel, own_along, slow_gradient), [x, axes], name)

    if axis is not None:
        axis = as_tuple(integers("axis", np.ravel(axis) if isinstance(axis, np.ndarray) else axis))

    def gradient(grad: Array, x: Array, y: Array) -> list[Array]:
        return [_own.reduce_grad(tf, operator, grad, x, y, None if axis is None else axes_of(axis, x.shape.rank))]

    # Even in float64, a partial product or the square of a float64 may leave the range.
    overflows = operator == "prod" or (operator == "euclidean_norm" and x.dtype in (tf.float64, tf.complex128))
    shortcut = Shortcut(_SMALL, partial(own, in_float64=True), True) if is_inexact and not overflows else None
    return apply(tf, Operation(partial(kernel, axes=axis), own, gradient, shortcut), [x], name)


_REDUCTIONS = {
    operator.title().replace("_", ""): _reduction(operator)
    for operator in ("sum", "mean", "prod", "min", "max", "all", "any", "euclidean_norm")
}
raw_ops = SimpleNamespace(
    LRN=LRN,
    LRNGrad=LRNGrad,
    BiasAdd=BiasAdd,
    BiasAddV1=BiasAddV1,
    BiasAddGrad=BiasAddGrad,
    FractionalMaxPool=partial(_pooling.pool, True),
    FractionalMaxPoolGrad=_pooling.FractionalMaxPoolGrad,
    FractionalAvgPool=partial(_pooling.pool, False),
    FractionalAvgPoolGrad=_pooling.FractionalAvgPoolGrad,
    **_REDUCTIONS,
)
