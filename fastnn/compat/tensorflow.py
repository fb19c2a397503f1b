"""The functions of `tf.nn` and `tf.math`, and `raw_ops`, for NumPy arrays, CuPy arrays and TensorFlow's tensors.

This module never imports TensorFlow. On tensors, its functions differentiate, and run inside `tf.function`.
"""

from typing import Any

from fastnn._arguments import integer, is_sequence, shown
from fastnn._backend import Array
from fastnn.compat._tensorflow_bridge import tensorflow_for
from fastnn.compat._tensorflow_raw_ops import Pooled, raw_ops

__all__ = [
    "bias_add",
    "fractional_avg_pool",
    "fractional_max_pool",
    "local_response_normalization",
    "lrn",
    "raw_ops",
    "reduce_all",
    "reduce_any",
    "reduce_euclidean_norm",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "set_seed",
]
_MODULUS, _DEFAULT_SEED = 2**31 - 1, 87654321
_global_seed: int | None = None


def set_seed(seed: int | None) -> None:
    """As `tf.random.set_seed`, for the regions that a seeded pooling draws."""
    global _global_seed
    _global_seed = None if seed is None else integer("seed", seed)


def local_response_normalization(
    input: Array, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5, name: str | None = None
) -> Array:
    """As `tf.nn.local_response_normalization`: across the last of four axes."""
    return raw_ops.LRN(input=input, depth_radius=depth_radius, bias=bias, alpha=alpha, beta=beta)


lrn = local_response_normalization


def bias_add(value: Array, bias: Array, data_format: str | None = None, name: str | None = None) -> Array:
    """As `tf.nn.bias_add`: along axis 1 for a format "NC...", or the last axis for None or "N...C"."""
    text = "NHWC" if data_format is None else data_format
    if not isinstance(text, str) or not (text.startswith("NC") or (text.startswith("N") and text.endswith("C"))):
        raise ValueError(f"data_format={shown(data_format)} must have the form 'N...C' or 'NC...'")
    return raw_ops.BiasAdd(value=value, bias=bias, data_format="NCHW" if text.startswith("NC") else "NHWC")


def fractional_max_pool(
    value: Array,
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> tuple[Array, Array, Array]:
    """As `tf.nn.fractional_max_pool`: the pooled NHWC array, and the boundaries of its rows and columns."""
    return _pool(raw_ops.FractionalMaxPool, value, pooling_ratio, pseudo_random, overlapping, seed)


def fractional_avg_pool(
    value: Array,
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> tuple[Array, Array, Array]:
    """As `tf.nn.fractional_avg_pool`: the pooled NHWC array, and the boundaries of its rows and columns."""
    return _pool(raw_ops.FractionalAvgPool, value, pooling_ratio, pseudo_random, overlapping, seed)


def _pool(operation: Any, value: Array, ratio: Any, pseudo_random: bool, overlapping: bool, seed: int) -> Pooled:
    ratios = list(ratio[:5]) if is_sequence(ratio) else [ratio]
    if len(ratios) in (1, 2):
        ratios = [1, ratios[0], ratios[-1], 1]
    seeds = _seeds(integer("seed", seed), tensorflow_for(value))
    pooled: Pooled = operation(
        value=value,
        pooling_ratio=ratios,
        pseudo_random=pseudo_random,
        overlapping=overlapping,
        deterministic=any(seeds),
        seed=seeds[0],
        seed2=seeds[1],
    )
    return pooled


def _seeds(seed: int, tf: Any) -> tuple[int, int]:
    if seed == 0:
        return 0, 0
    if tf is not None and _global_seed is None:  # a tensor follows tf.random.set_seed
        return tuple(tf.compat.v1.random.get_seed(seed))
    seeds = (_DEFAULT_SEED if _global_seed is None else _global_seed) % _MODULUS, seed % _MODULUS
    return seeds if any(seeds) else (0, _MODULUS)


def reduce_sum(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_sum`."""
    return raw_ops.Sum(input=input_tensor, axis=axis, keep_dims=keepdims or False)


def reduce_mean(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_mean`."""
    return raw_ops.Mean(input=input_tensor, axis=axis, keep_dims=keepdims or False)


def reduce_prod(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_prod`."""
    return raw_ops.Prod(input=input_tensor, axis=axis, keep_dims=keepdims or False)


def reduce_min(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_min`."""
    return raw_ops.Min(input=input_tensor, axis=axis, keep_dims=keepdims or False)


def reduce_max(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_max`."""
    return raw_ops.Max(input=input_tensor, axis=axis, keep_dims=keepdims or False)


def reduce_all(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_all`."""
    return raw_ops.All(input=input_tensor, axis=axis, keep_dims=keepdims or False)


def reduce_any(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_any`."""
    return raw_ops.Any(input=input_tensor, axis=axis, keep_dims=keepdims or False)


def reduce_euclidean_norm(
    input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Array:
    """As `tf.math.reduce_euclidean_norm`."""
    return raw_ops.EuclideanNorm(input=input_tensor, axis=axis, keep_dims=keepdims or False)
