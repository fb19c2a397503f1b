"""The functions of `tf.nn` and `tf.math`, and `raw_ops`, for NumPy arrays, CuPy arrays and TensorFlow's tensors.

This module never imports TensorFlow. On tensors, its functions differentiate to any order, and run inside
`tf.function`, under XLA and in an export.

Attributes
----------
raw_ops : namespace
    The operations of `tf.raw_ops` behind these functions, and their gradients. They take keywords only.

Examples
--------
>>> import tensorflow as tf
>>> from fastnn.compat import tensorflow as nn
>>> x = tf.Variable([3.0, 4.0])
>>> with tf.GradientTape() as tape:
...     norm = nn.reduce_euclidean_norm(x)
>>> tape.gradient(norm, x).numpy().round(3)
array([0.6, 0.8], dtype=float32)
>>> nn.raw_ops.BiasAddGrad(out_backprop=[[1, 2], [3, 4]])
array([4, 6], dtype=int32)
"""

import sys
from typing import Any

from fastnn._core.arguments import integer, is_sequence, shown, truth
from fastnn._core.backend import Array
from fastnn.compat.tensorflow._operands import tensorflow_for
from fastnn.compat.tensorflow._pooling import Pooled
from fastnn.compat.tensorflow._raw_ops import raw_ops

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
    """As `tf.random.set_seed`, for the regions that a seeded pooling draws.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.set_seed(7)
    >>> first, second = (nn.fractional_max_pool(np.ones((1, 50, 50, 1)), 1.44, seed=1) for _ in range(2))
    >>> np.array_equal(first.row_pooling_sequence, second.row_pooling_sequence)
    True
    >>> nn.set_seed(None)
    """
    global _global_seed
    _global_seed = None if seed is None else integer("seed", seed)


def local_response_normalization(
    input: Array, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5, name: str | None = None
) -> Array:
    """As `tf.nn.local_response_normalization`: across the last of four axes.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.local_response_normalization([[[[3.0, 4.0]]]], depth_radius=1, bias=0).round(3)
    array([[[[0.6, 0.8]]]], dtype=float32)
    """
    return raw_ops.LRN(input=input, depth_radius=depth_radius, bias=bias, alpha=alpha, beta=beta, name=name)


lrn = local_response_normalization


def bias_add(value: Array, bias: Array, data_format: str | None = None, name: str | None = None) -> Array:
    """As `tf.nn.bias_add`: along axis 1 for a format "NC...", or the last axis for None or "N...C".

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.bias_add([[1.0, 2.0]], [10, 20])
    array([[11., 22.]], dtype=float32)
    """
    text = "NHWC" if data_format is None else data_format
    if not isinstance(text, str) or not (text.startswith("NC") or (text.startswith("N") and text.endswith("C"))):
        raise ValueError(f"data_format={shown(data_format)} must have the form 'N...C' or 'NC...'")
    return raw_ops.BiasAdd(value=value, bias=bias, data_format="NCHW" if text.startswith("NC") else "NHWC", name=name)


def fractional_max_pool(
    value: Array,
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> tuple[Array, Array, Array]:
    """As `tf.nn.fractional_max_pool`: the pooled NHWC array, and the boundaries of its rows and columns.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> y, rows, columns = nn.fractional_max_pool(np.arange(16.0).reshape(1, 4, 4, 1), 2)
    >>> y.ravel(), rows
    (array([ 5.,  7., 13., 15.]), array([0, 2, 4]))
    """
    config = sys.modules.get("tensorflow.python.framework.config")
    if config and config.is_op_determinism_enabled() and integer("seed", seed) == 0:
        raise ValueError("seed=0 draws new regions in every call, but must not while op determinism is enabled")
    return _pool(raw_ops.FractionalMaxPool, value, pooling_ratio, pseudo_random, overlapping, seed, name)


def fractional_avg_pool(
    value: Array,
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> tuple[Array, Array, Array]:
    """As `tf.nn.fractional_avg_pool`: the pooled NHWC array, and the boundaries of its rows and columns.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> y, rows, columns = nn.fractional_avg_pool(np.arange(16.0).reshape(1, 4, 4, 1), 2)
    >>> y.ravel(), rows
    (array([ 2.5,  4.5, 10.5, 12.5]), array([0, 2, 4]))
    """
    return _pool(raw_ops.FractionalAvgPool, value, pooling_ratio, pseudo_random, overlapping, seed, name)


def _pool(
    operation: Any, value: Array, ratio: Any, pseudo_random: bool, overlapping: bool, seed: int, name: str | None
) -> Pooled:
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
        name=name,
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
    """As `tf.math.reduce_sum`.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_sum([[1, 2], [3, 4]], axis=1)
    array([3, 7], dtype=int32)
    """
    return raw_ops.Sum(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


def reduce_mean(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_mean`, which rounds a mean of integers towards zero.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_mean([[1, 2], [3, 4]], axis=1)
    array([1, 3], dtype=int32)
    """
    return raw_ops.Mean(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


def reduce_prod(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_prod`.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_prod([[1, 2], [3, 4]], axis=1)
    array([ 2, 12], dtype=int32)
    """
    return raw_ops.Prod(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


def reduce_min(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_min`.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_min([[1, 2], [3, 4]], axis=1)
    array([1, 3], dtype=int32)
    """
    return raw_ops.Min(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


def reduce_max(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_max`.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_max([[1, 2], [3, 4]], axis=1)
    array([2, 4], dtype=int32)
    """
    return raw_ops.Max(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


def reduce_all(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_all`.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_all([[True, False], [True, True]], axis=1)
    array([False,  True])
    """
    return raw_ops.All(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


def reduce_any(input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Array:
    """As `tf.math.reduce_any`.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_any([[True, False], [False, False]], axis=1)
    array([ True, False])
    """
    return raw_ops.Any(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


def reduce_euclidean_norm(
    input_tensor: Array, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Array:
    """As `tf.math.reduce_euclidean_norm`.

    Examples
    --------
    >>> from fastnn.compat import tensorflow as nn
    >>> nn.reduce_euclidean_norm([[3.0, 4.0]], axis=1)
    array([5.], dtype=float32)
    """
    return raw_ops.EuclideanNorm(input=input_tensor, axis=axis, keep_dims=truth("keepdims", keepdims), name=name)


# What `tf.autograph.experimental.do_not_convert` sets. AutoGraph would take seconds to rewrite all that these call.
for _function in [*map(globals().get, __all__), *vars(raw_ops).values()]:
    if callable(_function):
        getattr(_function, "func", _function).autograph_info__ = None
