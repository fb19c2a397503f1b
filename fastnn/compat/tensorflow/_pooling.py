"""The raw operations of fractional pooling."""

import secrets
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import fastnn
from fastnn._core.arguments import flag, integer, is_sequence, real, shown
from fastnn._core.backend import Array
from fastnn._dispatch import as_array, beside
from fastnn._ops.pool import cell_widths
from fastnn.compat import _same_dtype
from fastnn.compat.tensorflow import _operands
from fastnn.compat.tensorflow._bridge import Function, Name, Operation, apply
from fastnn.compat.tensorflow._operands import Tensor, cast, check_rank, converted, on_host, tf, widened
from fastnn.compat.tensorflow._regions import cell_count, draw, draw_seeded

# Below so many elements, TensorFlow is done before our kernels have made up for their later start.
_SMALL = 1 << 20
_SMALL_GRAD = 1 << 17  # of the pooled array


class Pooled(NamedTuple):
    output: Array
    row_pooling_sequence: Array
    col_pooling_sequence: Array


@cache
def _kept_seeds() -> tuple[int, int]:
    return secrets.randbits(63), secrets.randbits(63)


def pool(
    is_max: bool,
    *,
    value: Array,
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    deterministic: bool = False,
    seed: int = 0,
    seed2: int = 0,
    name: Name = None,
) -> Pooled:
    """As the pooling of this name in `tf.raw_ops`: the pooled NHWC array, and the rows' and columns' boundaries."""
    ratios = [real("pooling_ratio", one) for one in pooling_ratio[:5]] if is_sequence(pooling_ratio) else []
    if len(ratios) != 4 or ratios[0] != 1 or ratios[3] != 1:
        raise ValueError(f"pooling_ratio={shown(pooling_ratio)} must be four numbers, the first and last of them 1")
    seeds = integer("seed", seed), integer("seed2", seed2)
    pseudo_random, overlapping = flag("pseudo_random", pseudo_random), flag("overlapping", overlapping)
    if not flag("deterministic", deterministic) and any(seeds):
        raise ValueError(f"seed={shown(seed)} and seed2={shown(seed2)} must be 0 unless deterministic is True")
    seeds = _kept_seeds() if deterministic and not any(seeds) else seeds
    (x,) = converted({"value": value})
    small, small_grad = (_SMALL, _SMALL_GRAD) if x.dtype.name in ("float32", "float64") else (0, 0)

    def kernel(new_out: Function, x: Array) -> tuple[Array, ...]:
        check_rank("value", x, 4, 4)
        drawn = draw_seeded if any(seeds) else draw
        regions = drawn(x.shape[1:3], tuple(ratios[1:3]), pseudo_random, overlapping, seeds)
        function = fastnn.fractional_max_pool if is_max else _average
        y = function(x, regions, out=new_out(regions.output_shape(x.shape), x.dtype))
        return y, *(beside(x, one.copy()) for one in regions.boundaries)

    def own(x: Tensor) -> tuple[Tensor, ...]:
        batch, *lengths, channels = x.shape if x.shape.rank == 4 else x.shape.with_rank(4)  # which is slow
        counts = [n and cell_count(n, ratio) for n, ratio in zip(lengths, ratios[1:3], strict=True)]
        first, second = ((one + 2**63) % 2**64 - 2**63 for one in seeds)
        options = {"pseudo_random": pseudo_random, "overlapping": overlapping, "deterministic": any(seeds)}
        operation = tf.raw_ops.FractionalMaxPool if is_max else tf.raw_ops.FractionalAvgPool
        if not (any(seeds) or tf.executing_eagerly()):
            # A shape that only a run can tell, or one draw would be folded into a constant.
            x = tf.reshape(x, tf.shape(x) * tf.cast(tf.timestamp() > 0, tf.int32))
        y, *boundaries = operation(value=_poolable(x), pooling_ratio=ratios, **options, seed=first, seed2=second)
        y = cast(y, x.dtype)
        if not tf.executing_eagerly():
            y.set_shape([batch, *counts, channels])
            # TensorFlow infers one boundary too few.
            boundaries = [tf.compat.v1.placeholder_with_default(one, [None]) for one in boundaries]
        return y, *boundaries

    def gradient(grad: Tensor, x: Tensor, y: Tensor, rows: Tensor, columns: Tensor) -> list[Tensor]:
        if is_max:
            return [apply(_max_grad(overlapping, small_grad), [grad, x, y, rows, columns])]
        dx = apply(_avg_grad(overlapping, small_grad), [grad, tf.shape(x, tf.int64), rows, columns])
        dx.set_shape(x.shape)
        return [dx]

    return Pooled(*apply(Operation(kernel, own, gradient, small, moderate=0), [x], name))


def FractionalMaxPoolGrad(
    *,
    orig_input: Array,
    orig_output: Array,
    out_backprop: Array,
    row_pooling_sequence: Array,
    col_pooling_sequence: Array,
    overlapping: bool = False,
    name: Name = None,
) -> Array:
    """As `tf.raw_ops.FractionalMaxPoolGrad`: the gradient with respect to `orig_input`."""
    values = {"out_backprop": out_backprop, "orig_input": orig_input, "orig_output": orig_output}
    operands = _converted(values, row_pooling_sequence=row_pooling_sequence, col_pooling_sequence=col_pooling_sequence)
    return apply(_max_grad(flag("overlapping", overlapping)), operands, name)


def FractionalAvgPoolGrad(
    *,
    orig_input_tensor_shape: Any,
    out_backprop: Array,
    row_pooling_sequence: Array,
    col_pooling_sequence: Array,
    overlapping: bool = False,
    name: Name = None,
) -> Array:
    """As `tf.raw_ops.FractionalAvgPoolGrad`: each cell's gradient, spread evenly over the cell."""
    sequences = {"row_pooling_sequence": row_pooling_sequence, "col_pooling_sequence": col_pooling_sequence}
    operands = _converted({"out_backprop": out_backprop}, orig_input_tensor_shape=orig_input_tensor_shape, **sequences)
    return apply(_avg_grad(flag("overlapping", overlapping)), operands, name)


def _converted(values: dict[str, Any], **integers: Any) -> list[Array]:
    if not any(map(_operands.holds_tensor, (values | integers).values())):
        return converted(values) + [as_array(*item) for item in integers.items()]
    return converted(values, as_tensors=True) + [_operands.tensor(*item, hint=tf.int64) for item in integers.items()]


# Only a pooling's own gradient passes `small`: TensorFlow's kernels may end the process on other operands.
def _max_grad(overlapping: bool, small: int = 0) -> Operation:
    def kernel(new_out: Function, grad: Array, x: Array, y: Array, *boundaries: Array) -> Array:
        check_rank("orig_input", x, 4, 4)
        if y.shape != grad.shape:
            raise ValueError(f"orig_output has shape {y.shape}, but must have that of out_backprop: {grad.shape}")
        regions = fastnn.Regions(list(map(on_host, boundaries)), axis=(1, 2), overlapping=overlapping)
        return fastnn.fractional_max_pool_grad(grad, x, regions, out=new_out(x.shape, grad.dtype))

    def own(grad: Tensor, x: Tensor, y: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        options = _own_keywords(grad, rows, columns, overlapping)
        x, y = (cast(one, options["out_backprop"].dtype) for one in (x, y))
        return cast(tf.raw_ops.FractionalMaxPoolGrad(orig_input=x, orig_output=y, **options), grad.dtype)

    def gradient(v: Tensor, grad: Tensor, x: Tensor, y: Tensor, rows: Tensor, columns: Tensor, _: Tensor) -> Any:
        """`v`, where each cell of x has its first maximum or NaN."""
        cells, taps = (_cells(one, rows, columns, overlapping)[0] for one in (_poolable(x), v))
        is_best = (cells == tf.reduce_max(cells, 3, keepdims=True)) | (cells != cells)
        is_first = is_best & (tf.cumsum(tf.cast(is_best, tf.int32), 3) == 1)
        return [tf.reduce_sum(tf.where(is_first, taps, tf.zeros((), v.dtype)), 3), None, None, None, None]

    return Operation(kernel, own, gradient, small, moderate=1)


def _avg_grad(overlapping: bool, small: int = 0) -> Operation:
    def kernel(new_out: Function, grad: Array, shape: Any, *boundaries: Array) -> Array:
        check_rank("out_backprop", grad, 4, 4)
        regions = fastnn.Regions(list(map(on_host, boundaries)), axis=(1, 2), overlapping=overlapping)
        if regions.output_shape(shape := on_host(shape)) != grad.shape:
            raise ValueError(f"out_backprop has shape {grad.shape}, which pooling does not give {shape}")
        if grad.dtype.kind in "iu":
            return _integer_shares(grad, regions)
        return fastnn.fractional_avg_pool_grad(grad, regions, out=new_out(tuple(shape), grad.dtype))

    def own(grad: Tensor, shape: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        options = _own_keywords(grad, rows, columns, overlapping)
        dx = tf.raw_ops.FractionalAvgPoolGrad(orig_input_tensor_shape=cast(shape, tf.int64), **options)
        return cast(dx, grad.dtype)

    def gradient(v: Tensor, grad: Tensor, shape: Tensor, rows: Tensor, columns: Tensor, _: Tensor) -> Any:
        """The mean of `v` in each cell."""
        cells, is_real = _cells(widened(v), rows, columns, overlapping)
        totals = tf.reduce_sum(tf.where(is_real, cells, tf.zeros((), cells.dtype)), 3)
        return [cast(totals / tf.reduce_sum(tf.cast(is_real, cells.dtype), 2), v.dtype), None, None, None]

    return Operation(kernel, own, gradient, small, moderate=0)


def _poolable(x: Tensor) -> Tensor:
    return cast(x, tf.int64) if x.dtype.is_integer and x.dtype != tf.int32 else widened(x)


def _own_keywords(grad: Tensor, rows: Tensor, columns: Tensor, overlapping: bool) -> dict[str, Any]:
    sequences = {"row_pooling_sequence": cast(rows, tf.int64), "col_pooling_sequence": cast(columns, tf.int64)}
    return sequences | {"out_backprop": _poolable(grad), "overlapping": overlapping}


def _cells(x: Tensor, rows: Tensor, columns: Tensor, overlapping: bool) -> tuple[Tensor, Tensor]:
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


def _cell_sizes(x: Array, regions: fastnn.Regions) -> Array:
    rows, columns = (cell_widths(one, regions.overlapping) for one in regions.boundaries)
    return beside(x, np.outer(rows, columns)[..., None])


def _average(x: Array, regions: fastnn.Regions, *, out: Array) -> Array:
    if x.dtype.kind not in "iu":
        return fastnn.fractional_avg_pool(x, regions, out=out)
    sizes = _cell_sizes(x, regions)
    return _same_dtype.truncated_mean(
        x, lambda part: (fastnn.fractional_avg_pool(part, regions) * sizes).round().astype(np.int64), sizes
    )


def _integer_shares(grad: Array, regions: fastnn.Regions) -> Array:
    """Truncation shows the last bit of a sum, so the float64 shares are added in TensorFlow's order."""
    shares, holders = grad / _cell_sizes(grad, regions), []
    for boundaries in regions.boundaries:  # an element is in its own cell, and perhaps in the one before
        positions = np.arange(boundaries[-1])
        cell = np.searchsorted(boundaries, positions, side="right") - 1
        shared = regions.overlapping & (boundaries[cell] == positions) & (positions > 0)
        holders.append([(cell - shared, shared), (cell, np.ones_like(shared))])
    total: Array = 0
    for (rows, in_row), (columns, in_column) in product(*holders):
        is_held = beside(grad, np.outer(in_row, in_column)[..., None])
        total = total + shares[:, beside(grad, rows)][:, :, beside(grad, columns)] * is_held
    return total.astype(grad.dtype)
