"""The operations in TensorFlow's own, for any dtype that fastnn takes. `tf` is the module."""

import math
from collections.abc import Callable, Sequence
from typing import Any

Tensor = Any


def widened(tf: Any, x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32) if x.dtype in (tf.float16, tf.bfloat16) else x


def gradient_of(tf: Any, function: Callable[..., Tensor], grad: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        result = function(*tensors)
    return list(tape.gradient(result, tensors, grad))


def _reach(x: Tensor, radius: int) -> int:
    channels = x.shape.with_rank(4)[3]
    return radius if channels is None else min(radius, max(channels - 1, 0))


def _norm_and_sums(tf: Any, x: Tensor, radius: int, bias: float, alpha: float) -> tuple[Tensor, Callable[..., Tensor]]:
    reach = _reach(x, radius)

    def sums(values: Tensor) -> Tensor:
        padded = tf.pad(values, [[0, 0]] * 3 + [[reach, reach]])
        return tf.add_n([padded[..., tap : tap - 2 * reach or None] for tap in range(2 * reach + 1)])

    return bias + alpha * sums(x * x), sums


def lrn(tf: Any, x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    if x.dtype == tf.float64:
        return x * _norm_and_sums(tf, x, radius, bias, alpha)[0] ** -beta
    y = tf.raw_ops.LRN(input=widened(tf, x), depth_radius=_reach(x, radius), bias=bias, alpha=alpha, beta=beta)
    return tf.cast(y, x.dtype)


def lrn_grad(
    tf: Any, x: Tensor, grad: Tensor, y: Tensor, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    if x.dtype != tf.float32:
        return differentiable_lrn_grad(tf, x, grad, radius, bias, alpha, beta)
    images = {"input_image": x, "input_grads": tf.cast(grad, x.dtype), "output_image": tf.cast(y, x.dtype)}
    return tf.raw_ops.LRNGrad(**images, depth_radius=_reach(x, radius), bias=bias, alpha=alpha, beta=beta)


def differentiable_lrn_grad(
    tf: Any, x: Tensor, grad: Tensor, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    values = widened(tf, x)
    norm, sums = _norm_and_sums(tf, values, radius, bias, alpha)
    own = tf.cast(grad, values.dtype) * norm**-beta
    return tf.cast(own - 2 * alpha * beta * values * sums(own * values / norm), x.dtype)


def poolable(tf: Any, x: Tensor) -> Tensor:
    return tf.cast(x, tf.int64) if x.dtype.is_integer and x.dtype != tf.int32 else widened(tf, x)


def _cells(tf: Any, x: Tensor, rows: Tensor, columns: Tensor, overlapping: bool) -> tuple[Tensor, Tensor]:
    """The values as (batch, rows, columns, taps, channels), and which taps are real: a small cell repeats its last."""
    is_real = []
    for axis, boundaries in [(2, columns), (1, rows)]:
        last = tf.minimum(boundaries[1:] - int(not overlapping), boundaries[-1] - 1)[:, None]
        taps = boundaries[:-1, None] + tf.range(tf.reduce_max(last[:, 0] - boundaries[:-1]) + 1)
        x = tf.gather(x, tf.minimum(taps, last), axis=axis)
        is_real.append(taps <= last)
    x = tf.transpose(x, [0, 1, 3, 2, 4, 5])
    batch, height, width, down, across, channels = tf.unstack(tf.shape(x), 6)
    mask = is_real[1][:, None, :, None] & is_real[0][None, :, None, :]
    shape = [batch, height, width, down * across, channels]
    return tf.reshape(x, shape), tf.reshape(mask, [height, width, down * across, 1])


def at_maxima(tf: Any, values: Tensor, x: Tensor, rows: Tensor, columns: Tensor, overlapping: bool) -> Tensor:
    """The values where each cell of x has its first maximum or NaN."""
    cells, taps = (_cells(tf, one, rows, columns, overlapping)[0] for one in (poolable(tf, x), values))
    is_best = (cells == tf.reduce_max(cells, 3, keepdims=True)) | (cells != cells)
    is_first = is_best & (tf.cumsum(tf.cast(is_best, tf.int32), 3) == 1)
    return tf.reduce_sum(tf.where(is_first, taps, tf.zeros((), values.dtype)), 3)


def cell_means(tf: Any, values: Tensor, rows: Tensor, columns: Tensor, overlapping: bool) -> Tensor:
    cells, is_real = _cells(tf, widened(tf, values), rows, columns, overlapping)
    totals = tf.reduce_sum(tf.where(is_real, cells, tf.zeros((), cells.dtype)), 3)
    return tf.cast(totals / tf.reduce_sum(tf.cast(is_real, cells.dtype), 2), values.dtype)


def reduce(tf: Any, operator: str, x: Tensor, axis: Any, keepdims: bool, in_float64: bool = False) -> Tensor:
    if operator in ("min", "max", "all", "any"):
        operator = {"min": "all", "max": "any"}.get(operator, operator) if x.dtype == tf.bool else operator
        return getattr(tf.math, f"reduce_{operator}")(x, axis, keepdims)
    values = tf.cast(x, tf.complex128 if x.dtype.is_complex else tf.float64) if in_float64 else widened(tf, x)
    result = getattr(tf.math, f"reduce_{operator}")(values, axis, keepdims)
    return result if result.dtype == x.dtype else tf.cast(result, x.dtype)


def reduce_grad(tf: Any, operator: str, grad: Tensor, x: Tensor, y: Tensor, axis: tuple[int, ...] | None) -> Tensor:
    """For a known rank, and axes that are not negative."""
    if operator == "prod":
        return gradient_of(tf, lambda x: reduce(tf, operator, x, axis, y.shape.rank == x.shape.rank), grad, [x])[0]
    is_known = x.shape.is_fully_defined()
    shape = x.shape.as_list() if is_known else tf.unstack(tf.shape(x, tf.int64))
    kept = [1 if axis is None or one in axis else length for one, length in enumerate(shape)]
    grad = tf.reshape(grad, kept)
    if operator == "sum":
        return tf.broadcast_to(grad, shape)
    wide = widened(tf, grad)
    if operator == "mean":
        count = math.prod(length for one, length in enumerate(shape) if axis is None or one in axis)
        return tf.broadcast_to(tf.cast(wide / tf.cast(count, wide.dtype), x.dtype), shape)
    if operator == "euclidean_norm":  # which a half type may be too narrow for
        norm = tf.reshape(y, kept) if wide is grad else tf.math.reduce_euclidean_norm(widened(tf, x), axis, True)
        return tf.cast(widened(tf, x) / norm * wide, x.dtype)
    chosen = tf.cast(tf.equal(tf.reshape(y, kept), x), wide.dtype)
    return tf.cast(chosen / tf.reduce_sum(chosen, axis, True) * wide, x.dtype)
