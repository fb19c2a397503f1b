"""The raw reductions."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastnn._core.arguments import as_tuple, axes_of, flag, integers
from fastnn._core.backend import Array
from fastnn.compat import _same_dtype
from fastnn.compat.tensorflow._bridge import SMALL_SUM, Function, Name, Operation, apply, gradient_of, is_below
from fastnn.compat.tensorflow._operands import Tensor, array, cast, holds_tensor, on_host, tensor, tf, widened

_SEARCHES = ("min", "max", "all", "any")


def reduce(operator: str, /, *, input: Array, axis: Any, keep_dims: bool = False, name: Name = None) -> Array:
    """As the reduction of this name in `tf.raw_ops`."""
    hint = "bool" if operator in ("all", "any") else None
    if not (holds_tensor(input) or holds_tensor(axis)):
        return _same_dtype.reduce(operator, array("input", input, hint, may_be_masked=True), on_host(axis), keep_dims)
    if isinstance(input, tf.RaggedTensor | tf.experimental.ExtensionType):
        return getattr(tf.math, f"reduce_{operator}")(input, axis, keep_dims, name)
    x = tensor("input", input if holds_tensor(input) else array("input", input, hint))
    return _reduce_tensor(operator, x, axis, flag("keep_dims", keep_dims), name)


def _reduce_tensor(operator: str, x: Tensor, axis: Any, keepdims: bool, name: Name) -> Tensor:
    def kernel(_: Function, x: Array, axis: Any) -> Array:
        return _same_dtype.reduce(operator, x, on_host(axis), keepdims)

    def own(x: Tensor, axis: Any) -> Tensor:
        same = {"min": "all", "max": "any"}.get(operator, operator) if x.dtype == tf.bool else operator
        values = x if operator in _SEARCHES else widened(x)
        return cast(getattr(tf.math, f"reduce_{same}")(values, axis, keepdims), x.dtype)

    def own_gradient(grad: Tensor, x: Tensor, axis: Any, _: Tensor) -> list[Tensor]:
        return [*gradient_of(partial(own, axis=axis), grad, x), None]

    is_inexact = x.dtype.is_floating or x.dtype.is_complex
    is_exact = operator in _SEARCHES or (not is_inexact and operator in ("sum", "prod"))
    if is_exact and (is_below(x, SMALL_SUM) or not tf.executing_eagerly()):
        return apply(Operation(None, partial(own, axis=axis), None), [x], name)  # which a graph can also fold

    if holds_tensor(axis):
        given = tensor("axis", axis)
        axis = given if (known := tf.get_static_value(given)) is None else known
    if holds_tensor(axis) or x.shape.rank is None:  # what is reduced shows only when the graph runs
        axis = tf.range(tf.rank(x)) if axis is None else tensor("axis", axis, hint=tf.int32)
        return apply(Operation(kernel, own, own_gradient), [x, axis], name)
    if axis is not None:
        axis = as_tuple(integers("axis", np.ravel(axis) if isinstance(axis, np.ndarray) else axis))

    def gradient(grad: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        if operator == "prod":
            return own_gradient(grad, x, axis, y)[:1]
        return [_spread(operator, grad, x, y, None if axis is None else axes_of(axis, x.shape.rank))]

    # Even in float64, a partial product or the square of a float64 may leave the range.
    overflows = operator == "prod" or (operator == "euclidean_norm" and x.dtype in (tf.float64, tf.complex128))
    small = SMALL_SUM if is_inexact and not overflows else 0
    return apply(Operation(partial(kernel, axis=axis), partial(own, axis=axis), gradient, small), [x], name)


def _spread(operator: str, grad: Tensor, x: Tensor, y: Tensor, axes: tuple[int, ...] | None) -> Tensor:
    """The gradient of the reduction `y`, without reducing again."""
    shape = x.shape.as_list() if x.shape.is_fully_defined() else tf.unstack(tf.shape(x, tf.int64))
    kept = [1 if axes is None or axis in axes else length for axis, length in enumerate(shape)]
    grad = tf.reshape(grad, kept)
    if operator == "sum":
        return tf.broadcast_to(grad, shape)
    wide = widened(grad)
    if operator == "mean":
        count = math.prod(length for axis, length in enumerate(shape) if axes is None or axis in axes)
        return tf.broadcast_to(cast(wide / tf.cast(count, wide.dtype), x.dtype), shape)
    if operator == "euclidean_norm":  # which a half type may be too narrow for
        norm = tf.reshape(y, kept) if wide is grad else tf.math.reduce_euclidean_norm(widened(x), axes, True)
        return cast(widened(x) / norm * wide, x.dtype)
    chosen = tf.cast(tf.equal(tf.reshape(y, kept), x), wide.dtype)
    return cast(chosen / tf.reduce_sum(chosen, axes, True) * wide, x.dtype)
