"""Slow, obvious NumPy twins of the operations: their specification, and the oracle of the tests.

They compute in the dtype that they are given, and check nothing.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnn._arguments import as_tuple, for_each_axis
from fastnn._regions import Regions

Values = NDArray[Any]
Ints = int | tuple[int, ...]


def window_sums(values: Values, size: Ints, axis: Ints, origin: Ints, mirrored: bool = False) -> Values:
    axes = as_tuple(axis)
    for one, length, shift in zip(
        axes, for_each_axis("size", size, len(axes)), for_each_axis("origin", origin, len(axes)), strict=True
    ):
        before, after = length // 2 + shift, (length - 1) // 2 - shift
        if mirrored:
            before, after = after, before
        rows = np.moveaxis(values, one, 0)
        sums, n = np.zeros_like(rows), len(rows)
        for step in range(-min(before, n - 1), min(after, n - 1) + 1):
            sums[max(-step, 0) : n - max(step, 0)] += rows[max(step, 0) : n + min(step, 0)]
        values = np.moveaxis(sums, 0, one)
    return values


def _norm_and_power(
    x: Values, size: Ints, axis: Ints, alpha: float, beta: float, bias: float, norm_by_size: bool, origin: Ints
) -> tuple[float, Values, Values]:
    scale = alpha / math.prod(for_each_axis("size", size, len(as_tuple(axis)))) if norm_by_size else alpha
    norm = bias + scale * window_sums(x * x, size, axis, origin)
    black = norm == 0
    norm[black] = 1
    return scale, norm, np.where(black, 0, norm**-beta)


def lrn(
    x: Values,
    size: Ints = 5,
    *,
    axis: Ints,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    norm_by_size: bool = True,
    origin: Ints = 0,
) -> Values:
    return x * _norm_and_power(x, size, axis, alpha, beta, bias, norm_by_size, origin)[2]


def lrn_grad(
    grad: Values,
    x: Values,
    size: Ints = 5,
    *,
    axis: Ints,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    norm_by_size: bool = True,
    origin: Ints = 0,
) -> Values:
    scale, norm, power = _norm_and_power(x, size, axis, alpha, beta, bias, norm_by_size, origin)
    shared = window_sums(grad * x * power / norm, size, axis, origin, mirrored=True)
    return grad * power - 2 * scale * beta * x * shared  # type: ignore[no-any-return]


def bias_add(x: Values, bias: Values, *, axis: int) -> Values:
    return np.moveaxis(np.moveaxis(x, axis, -1) + bias, -1, axis)


def bias_add_grad(grad: Values, *, axis: int) -> Values:
    others = tuple(other for other in range(grad.ndim) if other != axis % grad.ndim)
    return np.asarray(grad.sum(others, dtype=grad.dtype))


def _pooled_last(values: Values, regions: Regions) -> Values:
    """A view with the pooled axes at the end, in their own order."""
    return np.moveaxis(values, sorted(axis % values.ndim for axis in regions.axis), range(-len(regions.axis), 0))


def _cells(regions: Regions, rank: int) -> Iterator[tuple[Any, Any]]:
    """For each cell, its index in a pooled array and in a full one, both with their pooled axes last."""
    by_axis = sorted(zip((axis % rank for axis in regions.axis), regions.boundaries, strict=True), key=lambda p: p[0])
    spans = [
        [(i, slice(start, end + regions.overlapping)) for i, (start, end) in enumerate(itertools.pairwise(boundaries))]
        for _, boundaries in by_axis
    ]
    for cell in itertools.product(*spans):
        yield (..., *(i for i, _ in cell)), (..., *(span for _, span in cell))


def _flat(cell: Values, regions: Regions) -> Values:
    carried = cell.ndim - len(regions.axis)
    return cell.reshape(*cell.shape[:carried], math.prod(cell.shape[carried:]))


def _pool(x: Values, regions: Regions, fold: Any) -> Values:
    y = np.empty(regions.output_shape(x.shape), x.dtype)
    full, pooled = _pooled_last(x, regions), _pooled_last(y, regions)
    for index, span in _cells(regions, x.ndim):
        pooled[index] = fold(_flat(full[span], regions), axis=-1)
    return y


def fractional_max_pool(x: Values, regions: Regions) -> Values:
    return _pool(x, regions, np.max)


def fractional_avg_pool(x: Values, regions: Regions) -> Values:
    return _pool(x, regions, np.mean)


def fractional_max_pool_grad(grad: Values, x: Values, regions: Regions) -> Values:
    dx = np.zeros(x.shape, grad.dtype)
    full, totals, shares = (_pooled_last(values, regions) for values in (x, dx, grad))
    for index, span in _cells(regions, x.ndim):
        cell = _flat(full[span], regions)
        wins = np.arange(cell.shape[-1]) == cell.argmax(axis=-1, keepdims=True)
        totals[span] += np.where(wins, shares[index][..., None], 0).reshape(full[span].shape)
    return dx


def fractional_avg_pool_grad(grad: Values, regions: Regions) -> Values:
    shape = list(grad.shape)
    for axis, boundaries in zip(regions.axis, regions.boundaries, strict=True):
        shape[axis] = boundaries[-1]
    dx = np.zeros(shape, grad.dtype)
    totals, shares, pooled = _pooled_last(dx, regions), _pooled_last(grad, regions), len(regions.axis)
    for index, span in _cells(regions, grad.ndim):
        totals[span] += shares[index][(..., *[None] * pooled)] / math.prod(totals[span].shape[-pooled:])
    return dx


def reduce_euclidean_norm(x: Values, axis: Ints | None = None, *, keepdims: bool = False) -> Any:
    return np.sqrt(np.sum(np.abs(x) ** 2, axis, keepdims=keepdims))


reduce_sum, reduce_mean, reduce_prod = np.sum, np.mean, np.prod
reduce_min, reduce_max, reduce_all, reduce_any = np.min, np.max, np.all, np.any
