"""The raw operations of fractional pooling."""

import secrets
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import fastnn
from fastnn._core.arguments import flag, integer, is_sequence, real, shown
from fastnn._core.backend import Array
from fastnn._dispatch import as_array, beside
from fastnn.compat import _same_dtype
from fastnn.compat.tensorflow import _own
from fastnn.compat.tensorflow._bridge import Name, Operation, Shortcut, apply, result_like
from fastnn.compat.tensorflow._operands import check_rank, converted, on_host, tensor, tensorflow_for
from fastnn.compat.tensorflow._regions import cell_count, draw

_SMALL = 1 << 18  # elements, which TensorFlow pools in the time that it takes to draw regions


class Pooled(NamedTuple):
    output: Array
    row_pooling_sequence: Array
    col_pooling_sequence: Array


def _random_seeds() -> tuple[int, int]:
    return secrets.randbits(63), secrets.randbits(63)


_kept_seeds = cache(_random_seeds)


def _beside(x: Array, values: Any) -> Array:
    """Host values as an array on the device of x."""
    return beside(x, np.asarray(values))


def _cell_sizes(x: Array, regions: fastnn.Regions) -> Array:
    rows, columns = (np.minimum(b[1:] + regions.overlapping, b[-1]) - b[:-1] for b in regions.boundaries)
    return _beside(x, np.outer(rows, columns)[..., None])


def _average(x: Array, regions: fastnn.Regions, out: Array) -> Array:
    if x.dtype.kind not in "iu":
        return fastnn.fractional_avg_pool(x, regions, out=out)
    sizes = _cell_sizes(x, regions)
    return _same_dtype.truncated_mean(
        x, lambda part: (fastnn.fractional_avg_pool(part, regions) * sizes).round().astype(np.int64), sizes
    )


def _average_grad(grad: Array, regions: fastnn.Regions, out: Array) -> Array:
    if grad.dtype.kind not in "iu":
        return fastnn.fractional_avg_pool_grad(grad, regions, out=out)
    # Truncation shows the last bit of a sum, so the float64 terms are added in TensorFlow's order.
    means, holders = grad / _cell_sizes(grad, regions), []
    for boundaries in regions.boundaries:
        positions = np.arange(boundaries[-1])
        cell = np.searchsorted(boundaries, positions, side="right") - 1
        shared = regions.overlapping & (boundaries[cell] == positions) & (positions > 0)
        holders.append([(cell - shared, shared), (cell, np.ones_like(shared))])
    terms = (
        means[:, _beside(grad, rows)][:, :, _beside(grad, columns)]
        * _beside(grad, np.outer(in_row, in_column)[..., None])
        for rows, in_row in holders[0]
        for columns, in_column in holders[1]
    )
    total: Array = sum(terms)
    return total.astype(grad.dtype)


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

    seeds = seeds if any(seeds) or not deterministic else _kept_seeds()
    tf, (x,) = converted({"value": value})

    def kernel(x: Array) -> tuple[Array, ...]:
        check_rank("value", x, 4, 4)
        boundaries = draw(x.shape[1:3], ratios[1:3], pseudo_random, seeds if any(seeds) else _random_seeds())
        regions = fastnn.Regions(boundaries, axis=(1, 2), overlapping=overlapping)
        out = result_like(tf, x, regions.output_shape(x.shape))
        y = fastnn.fractional_max_pool(x, regions, out=out) if is_max else _average(x, regions, out)
        return y, *(_beside(x, one) for one in boundaries)

    if tf is None:
        return Pooled(*kernel(x))

    def own(x: Array) -> tuple[Array, ...]:
        batch, *lengths, channels = x.shape.with_rank(4)
        counts = [n and cell_count(n, ratio) for n, ratio in zip(lengths, ratios[1:3], strict=True)]
        first, second = ((one + 2**63) % 2**64 - 2**63 for one in seeds)
        options = {"pseudo_random": pseudo_random, "overlapping": overlapping, "deterministic": any(seeds)}
        operation = tf.raw_ops.FractionalMaxPool if is_max else tf.raw_ops.FractionalAvgPool
        if not (any(seeds) or tf.executing_eagerly()):
            # A shape that only a run can tell, or one draw would be folded into a constant.
            x = tf.reshape(x, tf.shape(x) * tf.cast(tf.timestamp() > 0, tf.int32))
        y, *boundaries = operation(
            value=_own.poolable(tf, x), pooling_ratio=ratios, **options, seed=first, seed2=second
        )
        y = y if y.dtype == x.dtype else tf.cast(y, x.dtype)
        if not tf.executing_eagerly():
            y.set_shape([batch, *counts, channels])
            # TensorFlow infers one boundary too few.
            boundaries = [tf.compat.v1.placeholder_with_default(one, [None]) for one in boundaries]
        return y, *boundaries

    def gradient(grad: Array, x: Array, y: Array, rows: Array, columns: Array) -> list[Array]:
        if is_max:
            return [_max_grad(tf, [grad, x, y, rows, columns], overlapping, is_trusted=True)]
        dx = _avg_grad(tf, [grad, tf.shape(x, tf.int64), rows, columns], overlapping, is_trusted=True)
        dx.set_shape(x.shape)
        return [dx]

    return Pooled(*apply(tf, Operation(kernel, own, gradient, _shortcut(tf, x, own, 0)), [x], name))


def _shortcut(tf: Any, x: Array, own: Any, moderate: int) -> Shortcut | None:
    return Shortcut(_SMALL, own, moderate=moderate) if x.dtype in (tf.float32, tf.float64) else None


def _regions(rows: Array, columns: Array, overlapping: bool) -> fastnn.Regions:
    return fastnn.Regions([on_host(rows), on_host(columns)], axis=(1, 2), overlapping=overlapping)


def _operands(values: dict[str, Any], integers: dict[str, Any]) -> tuple[Any, list[Array], list[Array]]:
    tf = tensorflow_for(*values.values(), *integers.values())
    if tf is None:
        return None, converted(values)[1], [as_array(*item) for item in integers.items()]
    return tf, converted(values, tf=tf)[1], [tensor(*item, dtype_hint=tf.int64) for item in integers.items()]


def _in_own_dtypes(tf: Any, grad: Array, rows: Array, columns: Array, overlapping: bool) -> dict[str, Any]:
    sequences = {"row_pooling_sequence": tf.cast(rows, tf.int64), "col_pooling_sequence": tf.cast(columns, tf.int64)}
    return sequences | {"out_backprop": _own.poolable(tf, grad), "overlapping": overlapping}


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
    sequences = {"row_pooling_sequence": row_pooling_sequence, "col_pooling_sequence": col_pooling_sequence}
    tf, arrays, boundaries = _operands(values, sequences)
    return _max_grad(tf, arrays + boundaries, flag("overlapping", overlapping), name=name)


def _max_grad(tf: Any, operands: list[Array], overlapping: bool, is_trusted: bool = False, name: Name = None) -> Array:
    """TensorFlow's own kernel may end the process on operands that no pooling has given."""

    def kernel(grad: Array, x: Array, y: Array, rows: Array, columns: Array) -> Array:
        check_rank("orig_input", x, 4, 4)
        if y.shape != grad.shape:
            raise ValueError(f"orig_output has shape {y.shape}, but must have that of out_backprop: {grad.shape}")
        regions = _regions(rows, columns, overlapping)
        return fastnn.fractional_max_pool_grad(grad, x, regions, out=result_like(tf, grad, x.shape))

    def own(grad: Array, x: Array, y: Array, rows: Array, columns: Array) -> Array:
        options = _in_own_dtypes(tf, grad, rows, columns, overlapping)
        x, y = (tf.cast(one, options["out_backprop"].dtype) for one in (x, y))
        return tf.cast(tf.raw_ops.FractionalMaxPoolGrad(orig_input=x, orig_output=y, **options), grad.dtype)

    def gradient(v: Array, grad: Array, x: Array, y: Array, rows: Array, columns: Array, _: Array) -> list[Array]:
        return [_own.at_maxima(tf, v, x, rows, columns, overlapping), None, None, None, None]

    if tf is None:
        return kernel(*operands)
    shortcut = _shortcut(tf, operands[0], own, 1) if is_trusted else None
    return apply(tf, Operation(kernel, own, gradient, shortcut), operands, name)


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
    integers = {"orig_input_tensor_shape": orig_input_tensor_shape}
    integers |= {"row_pooling_sequence": row_pooling_sequence, "col_pooling_sequence": col_pooling_sequence}
    tf, arrays, others = _operands({"out_backprop": out_backprop}, integers)
    return _avg_grad(tf, arrays + others, flag("overlapping", overlapping), name=name)


def _avg_grad(tf: Any, operands: list[Array], overlapping: bool, is_trusted: bool = False, name: Name = None) -> Array:
    def kernel(grad: Array, shape: Any, rows: Array, columns: Array) -> Array:
        check_rank("out_backprop", grad, 4, 4)
        regions = _regions(rows, columns, overlapping)
        if regions.output_shape(on_host(shape)) != grad.shape:
            raise ValueError(f"out_backprop has shape {grad.shape}, which pooling does not give {on_host(shape)}")
        return _average_grad(grad, regions, result_like(tf, grad, tuple(on_host(shape))))

    def own(grad: Array, shape: Array, rows: Array, columns: Array) -> Array:
        options = _in_own_dtypes(tf, grad, rows, columns, overlapping)
        dx = tf.raw_ops.FractionalAvgPoolGrad(orig_input_tensor_shape=tf.cast(shape, tf.int64), **options)
        return tf.cast(dx, grad.dtype)

    def gradient(v: Array, grad: Array, shape: Array, rows: Array, columns: Array, _: Array) -> list[Array]:
        return [_own.cell_means(tf, v, rows, columns, overlapping), None, None, None]

    if tf is None:
        return kernel(*operands)
    shortcut = _shortcut(tf, operands[0], own, 0) if is_trusted else None
    return apply(tf, Operation(kernel, own, gradient, shortcut), operands, name)
