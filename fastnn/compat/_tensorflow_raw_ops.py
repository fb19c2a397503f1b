"""The operations of `tf.raw_ops`, with TensorFlow's names and keywords. `name` is only a label."""

import secrets
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import fastnn
from fastnn._arguments import flag, integer, integers, is_sequence, real, shown
from fastnn._backend import Array
from fastnn._dispatch import adopt
from fastnn._dtypes import Kind, element_of
from fastnn.compat import _same_dtype
from fastnn.compat._tensorflow_bridge import apply, array, tensorflow_for
from fastnn.compat._tensorflow_regions import cell_count, draw

Name = str | None


class Pooled(NamedTuple):
    output: Array
    row_pooling_sequence: Array
    col_pooling_sequence: Array


def _check_rank(name: str, x: Array, least: int, most: int = 64) -> None:
    if not least <= x.ndim <= most:
        raise ValueError(f"{name} has shape {x.shape}, but must have rank {least}{'' if least == most else ' or more'}")


def _lrn_options(depth_radius: int, bias: float, alpha: float, beta: float) -> dict[str, Any]:
    if integer("depth_radius", depth_radius) < 0:
        raise ValueError(f"depth_radius={shown(depth_radius)} must not be negative")
    return {
        "size": 2 * int(depth_radius) + 1,
        "axis": -1,
        "alpha": alpha,
        "beta": beta,
        "bias": bias,
        "norm_by_size": False,
    }


def _check_image(name: str, x: Array) -> None:
    _check_rank(name, x, 4, 4)
    element_of(name, x.dtype, (Kind.FLOATING,))


def LRN(
    *, input: Array, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5, name: Name = None
) -> Array:
    options = _lrn_options(depth_radius, bias, alpha, beta)

    def forward(x: Array) -> Array:
        _check_image("input", x)
        return fastnn.lrn(x, **options)

    def gradient(grad: Array, x: Array, y: Array) -> list[Array]:
        return [
            LRNGrad(
                input_grads=grad,
                input_image=x,
                output_image=y,
                depth_radius=depth_radius,
                bias=bias,
                alpha=alpha,
                beta=beta,
            )
        ]

    return apply(forward, [array("input", input)], lambda x: [x.shape], gradient)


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
    options = _lrn_options(depth_radius, bias, alpha, beta)

    def backward(x: Array, grad: Array, y: Array) -> Array:
        _check_image("input_image", x)
        if y.shape != x.shape:
            raise ValueError(f"output_image has shape {y.shape}, but must have that of input_image: {x.shape}")
        return fastnn.lrn_grad(grad, x, **options)

    operands = [
        array("input_image", input_image),
        array("input_grads", input_grads),
        array("output_image", output_image),
    ]
    return apply(backward, operands, lambda x, *_: [x.shape])


def _channel_axis(data_format: str) -> int:
    if not isinstance(data_format, str) or data_format not in ("NHWC", "NCHW"):
        raise ValueError(f"data_format={shown(data_format)} must be 'NHWC' or 'NCHW'")
    return 1 if data_format == "NCHW" else -1


def BiasAdd(*, value: Array, bias: Array, data_format: str = "NHWC", name: Name = None) -> Array:
    axis, value = _channel_axis(data_format), array("value", value)

    def forward(x: Array, bias: Array) -> Array:
        _check_rank("value", x, 2)
        if getattr(bias, "dtype", x.dtype) != x.dtype:
            raise TypeError(f"bias has dtype {bias.dtype}, but must have that of value: {x.dtype}")
        return fastnn.bias_add(x, bias, axis=axis)

    def gradient(grad: Array, *_: Array) -> list[Array]:
        return [grad, BiasAddGrad(out_backprop=grad, data_format=data_format)]

    return apply(forward, [value, array("bias", bias, like=value)], lambda x, _: [x.shape], gradient)


def BiasAddV1(*, value: Array, bias: Array, name: Name = None) -> Array:
    return BiasAdd(value=value, bias=bias)


def BiasAddGrad(*, out_backprop: Array, data_format: str = "NHWC", name: Name = None) -> Array:
    axis = _channel_axis(data_format)

    def backward(grad: Array) -> Array:
        _check_rank("out_backprop", grad, 2)
        return fastnn.bias_add_grad(grad, axis=axis)

    return apply(backward, [array("out_backprop", out_backprop)], lambda grad: [[grad.shape[axis]]])


def _random_seeds() -> tuple[int, int]:
    return secrets.randbits(64), secrets.randbits(64)


_kept_seeds = cache(_random_seeds)


def _beside(x: Array, values: Any) -> Array:
    """Host values as an array on the device of x."""
    return adopt("x", x)[0].beside(x, np.asarray(values))


def _on_host(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _cell_sizes(x: Array, regions: fastnn.Regions) -> Array:
    rows, columns = (np.minimum(b[1:] + regions.overlapping, b[-1]) - b[:-1] for b in regions.boundaries)
    return _beside(x, np.outer(rows, columns)[..., None])


def _average(x: Array, regions: fastnn.Regions) -> Array:
    if x.dtype.kind not in "iu":
        return fastnn.fractional_avg_pool(x, regions)
    sizes = _cell_sizes(x, regions)
    return _same_dtype.truncated_mean(
        x, lambda part: (fastnn.fractional_avg_pool(part, regions) * sizes).round().astype(np.int64), sizes
    )


def _average_grad(grad: Array, regions: fastnn.Regions) -> Array:
    if grad.dtype.kind not in "iu":
        return fastnn.fractional_avg_pool_grad(grad, regions)
    # Truncation shows the last bit of a sum, so the float64 shares are added in TensorFlow's order.
    shares, holders = grad / _cell_sizes(grad, regions), []
    for boundaries in regions.boundaries:
        positions = np.arange(boundaries[-1])
        cell = np.searchsorted(boundaries, positions, side="right") - 1
        shared = regions.overlapping & (boundaries[cell] == positions) & (positions > 0)
        holders.append([(cell - shared, shared), (cell, np.ones_like(shared))])
    terms = (
        shares[:, _beside(grad, rows)][:, :, _beside(grad, columns)]
        * _beside(grad, np.outer(in_row, in_column)[..., None])
        for rows, in_row in holders[0]
        for columns, in_column in holders[1]
    )
    total: Array = sum(terms)
    return total.astype(grad.dtype)


def _pool(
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
    ratios = [real("pooling_ratio", one) for one in pooling_ratio[:5]] if is_sequence(pooling_ratio) else []
    if len(ratios) != 4 or ratios[0] != 1 or ratios[3] != 1:
        raise ValueError(f"pooling_ratio={shown(pooling_ratio)} must be four numbers, the first and last of them 1")
    seeds = integer("seed", seed), integer("seed2", seed2)
    pseudo_random, overlapping = flag("pseudo_random", pseudo_random), flag("overlapping", overlapping)
    if not flag("deterministic", deterministic) and any(seeds):
        raise ValueError(f"seed={shown(seed)} and seed2={shown(seed2)} must be 0 unless deterministic is True")

    def forward(x: Array) -> tuple[Array, ...]:
        _check_rank("value", x, 4, 4)
        chosen = seeds if any(seeds) else _kept_seeds() if deterministic else _random_seeds()
        boundaries = draw(x.shape[1:3], ratios[1:3], pseudo_random, chosen)
        regions = fastnn.Regions(boundaries, axis=(1, 2), overlapping=overlapping)
        y = fastnn.fractional_max_pool(x, regions) if is_max else _average(x, regions)
        return y, *(_beside(x, one) for one in boundaries)

    def shapes(x: Array) -> list[list[int | None]]:
        batch, *lengths, channels = x.shape.with_rank(4)
        counts = [n and cell_count(n, ratio) for n, ratio in zip(lengths, ratios[1:3], strict=True)]
        return [[batch, *counts, channels], *([count and count + 1] for count in counts)]

    def gradient(grad: Array, x: Array, y: Array, rows: Array, columns: Array) -> list[Array]:
        options = {
            "out_backprop": grad,
            "row_pooling_sequence": rows,
            "col_pooling_sequence": columns,
            "overlapping": overlapping,
        }
        if is_max:
            return [FractionalMaxPoolGrad(orig_input=x, orig_output=y, **options)]
        tf = tensorflow_for(x)
        return [tf.ensure_shape(FractionalAvgPoolGrad(orig_input_tensor_shape=tf.shape(x), **options), x.shape)]

    return Pooled(*apply(forward, [array("value", value)], shapes, gradient))


def _regions(rows: Array, columns: Array, overlapping: bool) -> fastnn.Regions:
    return fastnn.Regions([_on_host(rows), _on_host(columns)], axis=(1, 2), overlapping=overlapping)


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
    def backward(grad: Array, x: Array, y: Array, rows: Array, columns: Array) -> Array:
        _check_rank("orig_input", x, 4, 4)
        if y.shape != grad.shape:
            raise ValueError(f"orig_output has shape {y.shape}, but must have that of out_backprop: {grad.shape}")
        return fastnn.fractional_max_pool_grad(grad, x, _regions(rows, columns, overlapping))

    named = {"out_backprop": out_backprop, "orig_input": orig_input, "orig_output": orig_output}
    named |= {"row_pooling_sequence": row_pooling_sequence, "col_pooling_sequence": col_pooling_sequence}
    return apply(backward, [array(*item) for item in named.items()], lambda _, x, *rest: [x.shape])


def FractionalAvgPoolGrad(
    *,
    orig_input_tensor_shape: Any,
    out_backprop: Array,
    row_pooling_sequence: Array,
    col_pooling_sequence: Array,
    overlapping: bool = False,
    name: Name = None,
) -> Array:
    def backward(grad: Array, shape: Any, rows: Array, columns: Array) -> Array:
        _check_rank("out_backprop", grad, 4, 4)
        regions = _regions(rows, columns, overlapping)
        if regions.output_shape(_on_host(shape)) != grad.shape:
            raise ValueError(f"out_backprop has shape {grad.shape}, which pooling does not give {_on_host(shape)}")
        return _average_grad(grad, regions)

    named = {"out_backprop": out_backprop, "orig_input_tensor_shape": orig_input_tensor_shape}
    named |= {"row_pooling_sequence": row_pooling_sequence, "col_pooling_sequence": col_pooling_sequence}
    return apply(backward, [array(*item) for item in named.items()], lambda grad, *_: [[None] * 4])


def _reduction(operator: str) -> Callable[..., Array]:
    def reduce(*, input: Array, axis: Any, keep_dims: bool = False, name: Name = None) -> Array:
        def forward(x: Array, axes: Any = axis) -> Array:
            return _same_dtype.reduce(operator, x, _on_host(axes), keep_dims)

        def tensorflows(x: Array, axes: Any = axis) -> Array:
            return getattr(tensorflow_for(x).math, f"reduce_{operator}")(x, axes, keep_dims)

        def gradient(grad: Array, x: Array, *rest: Array) -> list[Array | None]:
            with tensorflow_for(x).GradientTape() as tape:
                tape.watch(x)
                y = tensorflows(x, *rest[:-1])
            return [tape.gradient(y, x, grad), *[None] * len(rest[:-1])]

        if axis is not None and not tensorflow_for(axis):
            integers("axis", _on_host(axis))
        operands = [array("input", input), *[axis] * bool(tensorflow_for(axis))]
        # TensorFlow's own node only lends its shape. Nothing uses its value, so it never runs.
        return apply(forward, operands, lambda *tensors: [tensorflows(*tensors).shape], gradient)

    return reduce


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
    FractionalMaxPool=partial(_pool, True),
    FractionalMaxPoolGrad=FractionalMaxPoolGrad,
    FractionalAvgPool=partial(_pool, False),
    FractionalAvgPoolGrad=FractionalAvgPoolGrad,
    **_REDUCTIONS,
)
