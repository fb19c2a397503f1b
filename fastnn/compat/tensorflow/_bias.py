"""The raw operations of the bias."""

import fastnn
from fastnn._core.arguments import shown
from fastnn._core.backend import Array
from fastnn.compat._errors import also
from fastnn.compat.tensorflow._bridge import SMALL_SUM, Function, Name, Operation, apply, is_below
from fastnn.compat.tensorflow._operands import Tensor, array, cast, check_rank, converted, holds_tensor, tf, widened

_SMALL = 1 << 21  # elements, below which our gradient saves less time than recording it takes


def _channel_axis(data_format: str) -> int:
    if not isinstance(data_format, str) or data_format not in ("NHWC", "NCHW"):
        raise ValueError(f"data_format={shown(data_format)} must be 'NHWC' or 'NCHW'")
    return 1 if data_format == "NCHW" else -1


def BiasAdd(*, value: Array, bias: Array, data_format: str = "NHWC", name: Name = None) -> Array:
    """As `tf.raw_ops.BiasAdd`: along the last axis, or axis 1 for "NCHW"."""
    axis = _channel_axis(data_format)
    if not (holds_tensor(value) or holds_tensor(bias)):
        check_rank("value", x := array("value", value, None), 2)
        return fastnn.bias_add(x, bias, axis=axis)
    x, bias = converted({"value": value, "bias": bias})
    if bias.dtype != x.dtype:
        message = f"bias has dtype {bias.dtype.name}, but must have that of value: {x.dtype.name}"
        raise also(TypeError(message), ValueError)

    def own(x: Tensor, bias: Tensor) -> Tensor:
        return tf.raw_ops.BiasAdd(value=x, bias=bias, data_format=data_format)

    def gradient(grad: Tensor, *_: Tensor) -> list[Tensor]:
        return [grad, BiasAddGrad(out_backprop=grad, data_format=data_format)]

    # TensorFlow adds as well as we do. Our gradient is better, but in a graph it would keep the addition from fusing.
    pays = x.dtype in (tf.float16, tf.bfloat16) or (tf.executing_eagerly() and not is_below(x, _SMALL))
    return apply(Operation(None, own, gradient if pays else None), [x, bias], name)


def BiasAddV1(*, value: Array, bias: Array, name: Name = None) -> Array:
    """As `tf.raw_ops.BiasAddV1`: along the last axis."""
    return BiasAdd(value=value, bias=bias, name=name)


def BiasAddGrad(*, out_backprop: Array, data_format: str = "NHWC", name: Name = None) -> Array:
    """As `tf.raw_ops.BiasAddGrad`: the sum over every axis but the channels'."""
    axis = _channel_axis(data_format)

    def kernel(_: Function, grad: Array) -> Array:
        check_rank("out_backprop", grad, 2)
        return fastnn.bias_add_grad(grad, axis=axis)

    def own(grad: Tensor) -> Tensor:
        return cast(tf.raw_ops.BiasAddGrad(out_backprop=widened(grad), data_format=data_format), grad.dtype)

    def gradient(v: Tensor, grad: Tensor, _: Tensor) -> list[Tensor]:
        return [BiasAdd(value=tf.zeros_like(grad), bias=v, data_format=data_format)]

    return apply(Operation(kernel, own, gradient, SMALL_SUM), converted({"out_backprop": out_backprop}), name)
