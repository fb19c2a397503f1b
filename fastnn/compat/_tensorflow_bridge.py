"""Runs functions of arrays on TensorFlow's tensors, if the caller has imported TensorFlow and passes one."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnn._backend import Array
from fastnn._dispatch import adopt

Shapes = Callable[..., Sequence[Any]]


def tensorflow_for(*values: Any) -> Any:
    """The module, if any value is one of its tensors or variables; else None."""
    tf = sys.modules.get("tensorflow")
    return tf if tf is not None and any(map(tf.is_tensor, values)) else None


def array(name: str, value: Any, like: Any = None) -> Array:
    """Python's numbers take TensorFlow's default dtypes, or that of the array they go with."""
    if tensorflow_for(value):
        return value
    converted = adopt(name, value)[1]
    if not isinstance(value, list | tuple | int | float) or isinstance(value, np.generic):
        return converted
    if like is not None:
        return value
    if converted.dtype.kind == "f":
        return converted.astype(np.float32)
    fits = converted.dtype.kind == "i" and (converted == converted.astype(np.int32)).all()
    return converted.astype(np.int32) if fits else converted


def apply(
    function: Callable[..., Any],
    operands: Sequence[Any],
    shapes: Shapes,
    gradient: Callable[..., Sequence[Any]] | None = None,
) -> Any:
    """`function` gives one array with the dtype of the first operand, or a tuple of that and int64 arrays.

    For tensors, `shapes(*tensors)` gives what is known of the results' shapes before they are computed, and
    `gradient(grad, *tensors, *results)` the gradient for each operand. Without it, asking for one is an error.
    """
    tf = tensorflow_for(*operands)
    if tf is None:
        return function(*operands)
    dtype = tf.convert_to_tensor(operands[0]).dtype
    tensors = [
        tf.convert_to_tensor(one, dtype_hint=dtype if isinstance(one, list | tuple) else None) for one in operands
    ]

    @tf.custom_gradient
    def differentiable(*tensors: Any) -> Any:
        if tf.executing_eagerly():
            results = tf.nest.flatten(function(*map(np.asarray, tensors)))
            results = [tf.convert_to_tensor(result) for result in results]
        else:
            known = shapes(*tensors)
            results = tf.nest.flatten(tf.numpy_function(function, tensors, [dtype] + [tf.int64] * (len(known) - 1)))
            for result, shape in zip(results, known, strict=True):
                result.set_shape(shape)

        def backward(grad: Any, *_: Any) -> Sequence[Any]:
            if gradient is None:
                raise TypeError("fastnn's TensorFlow gradients cannot be differentiated again")
            return gradient(tf.convert_to_tensor(grad), *tensors, *results)

        return results, backward

    results = differentiable(*tensors)
    return results[0] if len(results) == 1 else tuple(results)
