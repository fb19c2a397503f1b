"""Slow, obvious NumPy twins of the operations: their specification, and the oracle of the tests.

They compute in the dtype that they are given, and check nothing.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastnn._core.arguments import as_tuple, for_each_axis
from fastnn._regions import Regions

Values = NDArray[Any]
Ints = int | tuple[int, ...]


@dataclass(kw_only=True)
class _Lrn:
    axis: Ints
    size: Ints
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0
    norm_by_size: bool = True
    origin: Ints = 0

    def __post_init__(self) -> None:
        self.axes = as_tuple(self.axis)
        self.sizes = for_each_axis("size", self.size, len(self.axes))
        self.origins = for_each_axis("origin", self.origin, len(self.axes))
        self.scale = self.alpha / math.prod(self.sizes) if self.norm_by_size else self.alpha

    def window_sums(self, values: Values, mirrored: bool = False) -> Values:
        for axis, size, origin in zip(self.axes, self.sizes, self.origins, strict=True):
            before, after = size // 2 + origin, (size - 1) // 2 - origin
            if mirrored:
                before, after = after, before
            rows = np.moveaxis(values, axis, 0)
            sums, n = np.zeros_like(rows), len(rows)
            for step in range(-min(before, n - 1), min(after, n - 1) + 1):
                sums[max(-step, 0) : n - max(step, 0)] += rows[max(step, 0) : n + min(step, 0)]
            values = np.moveaxis(sums, 0, axis)
        return values

    def norm_and_power(self, x: Values) -> tuple[Values, Values]:
        norm = self.bias + self.scale * self.window_sums(x * x)
        is_zero = norm == 0
        norm[is_zero] = 1
        return norm, np.where(is_zero, 0, norm**-self.beta)


def lrn(x: Values, size: Ints = 5, **keywords: Any) -> Values:
    return x * _Lrn(size=size, **keywords).norm_and_power(x)[1]


def lrn_grad(grad: Values, x: Values, size: Ints = 5, **keywords: Any) -> Values:
    lrn = _Lrn(size=size, **keywords)
    norm, power = lrn.norm_and_power(x)
    shared = lrn.window_sums(grad * x * power / norm, mirrored=True)
    return grad * power - 2 * lrn.scale * lrn.beta * x * shared  # type: ignore[no-any-return]


def bias_add(x: Values, bias: Values, *, axis: Ints, scale: Values | None = None) -> Values:
    axes, last = as_tuple(axis), range(-np.size(axis), 0)
    sums = np.moveaxis(x, axes, last) + bias
    return np.moveaxis(sums if scale is None else sums * scale, last, axes)


def bias_add_grad(grad: Values, *, axis: Ints) -> Values:
    moved = np.moveaxis(grad, as_tuple(axis), range(-np.size(axis), 0))
    return np.asarray(moved.sum(tuple(range(grad.ndim - np.size(axis))), dtype=grad.dtype))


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


def _pool(x: Values, regions: Regions, fold: Any, dtype: Any = None) -> Values:
    y = np.empty(regions.output_shape(x.shape), x.dtype if dtype is None else dtype)
    full, pooled = _pooled_last(x, regions), _pooled_last(y, regions)
    for index, span in _cells(regions, x.ndim):
        pooled[index] = fold(_flat(full[span], regions), axis=-1)
    return y


def fractional_max_pool(x: Values, regions: Regions, *, return_winners: bool = False) -> Any:
    if not return_winners:
        return _pool(x, regions, np.max)
    sizes = _pool(x, regions, lambda cell, axis: cell.shape[axis], int)
    return _pool(x, regions, np.max), _pool(x, regions, np.argmax, np.min_scalar_type(sizes.max(initial=1) - 1))


def fractional_avg_pool(x: Values, regions: Regions) -> Values:
    return _pool(x, regions, np.mean)


def _unpooled_zeros(grad: Values, regions: Regions) -> Values:
    shape = list(grad.shape)
    for axis, boundaries in zip(regions.axis, regions.boundaries, strict=True):
        shape[axis] = boundaries[-1]
    return np.zeros(shape, grad.dtype)


def fractional_max_pool_grad(grad: Values, x: Any, regions: Regions, *, winners: Values | None = None) -> Values:
    dx, winners = _unpooled_zeros(grad, regions), _pool(x, regions, np.argmax, int) if winners is None else winners
    places, totals, grads = (_pooled_last(values, regions) for values in (winners, dx, grad))
    for index, span in _cells(regions, grad.ndim):
        wins = np.arange(_flat(totals[span], regions).shape[-1]) == places[index][..., None]
        totals[span] += np.where(wins, grads[index][..., None], 0).reshape(totals[span].shape)
    return dx


def fractional_avg_pool_grad(grad: Values, regions: Regions) -> Values:
    dx = _unpooled_zeros(grad, regions)
    totals, grads, pooled = _pooled_last(dx, regions), _pooled_last(grad, regions), len(regions.axis)
    for index, span in _cells(regions, grad.ndim):
        totals[span] += grads[index][(..., *[None] * pooled)] / math.prod(totals[span].shape[-pooled:])
    return dx


def _sums_and_activations(x: Values, bias: Values | None, axis: int, slope: float) -> tuple[Values, Values]:
    sums = x if bias is None else bias_add(x, bias, axis=axis)
    return sums, np.where(sums <= 0, sums * slope if slope else 0, sums)


def epilogue(
    x: Values,
    bias: Values | None = None,
    *,
    axis: int,
    negative_slope: float = 0.0,
    lrn: dict[str, Any] | None = None,
    regions: Regions | None = None,
    return_winners: bool = False,
) -> Any:
    y = _sums_and_activations(x, bias, axis, negative_slope)[1]
    y = y if lrn is None else _lrn(y, axis=axis, **lrn)
    return y if regions is None else fractional_max_pool(y, regions, return_winners=return_winners)


def epilogue_grad(
    grad: Values,
    x: Values,
    bias: Values | None = None,
    *,
    axis: int,
    negative_slope: float = 0.0,
    lrn: dict[str, Any] | None = None,
    regions: Regions | None = None,
    winners: Values | None = None,
) -> tuple[Values, Values]:
    sums, activations = _sums_and_activations(x, bias, axis, negative_slope)
    if regions is not None:
        normalised = epilogue(activations, axis=axis, negative_slope=1, lrn=lrn)
        grad = fractional_max_pool_grad(grad, normalised, regions, winners=winners)
    if lrn is not None:
        grad = lrn_grad(grad, activations, axis=axis, **lrn)
    dx = np.where(sums <= 0, grad * negative_slope if negative_slope else 0, grad)
    return dx, bias_add_grad(dx, axis=axis)


_lrn = lrn  # which the epilogue's keyword hides


def _reduction(fold: Callable[..., Any]) -> Callable[..., Any]:
    """From a function of a table of slices, and of one that says which of their values count."""

    def reduce(
        x: Values,
        axis: Ints | None = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
        where: Any = True,
        **more: Any,
    ) -> Any:
        axes = range(x.ndim) if axis is None or not x.ndim else sorted(one % x.ndim for one in as_tuple(axis))
        shape = [1 if one in axes else n for one, n in enumerate(x.shape) if keepdims or one not in axes]
        slices = math.prod(shape), math.prod(x.shape[one] for one in axes)

        def table(array: Any) -> Values:
            return np.moveaxis(np.broadcast_to(array, x.shape), axes, range(-len(axes), 0)).reshape(slices)

        if "weights" in more:
            where, more["weights"] = where & np.not_equal(more["weights"], 0), table(more["weights"])
        where = where & (x == x) if skipna else where
        results = fold(table(x), True if where is True else table(where), **more)
        return tuple(one.reshape(shape) for one in results) if isinstance(results, tuple) else results.reshape(shape)

    return reduce


def _sum(rows: Values, counts: Any, weights: Values | None = None) -> Any:
    return (rows if weights is None else rows * weights).sum(1, where=counts)


def _count(rows: Values, counts: Any, weights: Values | None = None) -> Any:
    if weights is not None:
        return weights.sum(1, where=counts)
    return rows.shape[1] if counts is True else counts.sum(1)


def _mean(rows: Values, counts: Any, weights: Values | None = None) -> Any:
    rows, count = rows if rows.dtype.kind in "fc" else rows.astype(np.float64), _count(rows, counts, weights)
    return (_sum(rows, counts, weights) / np.where(count, count, np.nan)).astype(rows.dtype)


def _variance(rows: Values, counts: Any, weights: Values | None = None, ddof: float = 0) -> Any:
    rows = rows - _mean(rows, counts, weights)[:, None]  # twice, since the mean is rounded
    squares, left = np.abs(rows - _mean(rows, counts, weights)[:, None]) ** 2, _count(rows, counts, weights) - ddof
    highest = np.max(rows, 1, where=counts, initial=-np.inf, keepdims=True)
    squares[np.all(rows == highest, 1, where=counts)] = 0  # the weighted mean of equal values is rounded too
    return np.where(left > 0, _sum(squares, counts, weights) / left, np.nan).astype(squares.dtype)


def _moments(rows: Values, counts: Any, weights: Values | None = None, ddof: float = 0) -> Any:
    return _mean(rows, counts, weights), _variance(rows, counts, weights, ddof)


def _quantile(rows: Values, counts: Any, q: float, method: str) -> Any:
    rows = rows if rows.dtype.kind == "f" else rows.astype(np.float64)
    ranked, count = np.sort(np.where(counts, rows, np.nan), 1), np.broadcast_to(_count(rows, counts), len(rows))
    place = (count - 1) * q
    place = {"lower": np.floor(place), "higher": np.ceil(place), "nearest": np.rint(place)}.get(method, place)
    low, high = (ranked[np.arange(len(rows)), rank(place).astype(int)] for rank in (np.floor, np.ceil))
    share = 0.5 if method == "midpoint" else place % 1
    between = np.where(low == high, low, low * (1 - share) + high * share)
    return np.where(np.any(rows != rows, 1, where=counts), np.nan, between).astype(rows.dtype)


def _extreme(largest: bool, rows: Values, counts: Any) -> Any:
    fold, limits = np.max if largest else np.min, (-np.inf, np.inf) if rows.dtype.kind == "f" else (False, True)
    if counts is True:
        return fold(rows, 1)
    if rows.dtype.kind in "iu":
        limits = np.iinfo(rows.dtype).min, np.iinfo(rows.dtype).max
    extremes = fold(rows, 1, where=counts, initial=limits[not largest])
    return np.where(counts.any(1), extremes, np.nan) if rows.dtype.kind == "f" else extremes


def _place(largest: bool, rows: Values, counts: Any) -> Any:
    wins = counts & ((rows == _extreme(largest, rows, counts)[:, None]) | (rows != rows))
    return np.where(wins.any(1), wins.argmax(1), -1)


def _top_and_log(x: Values, axis: Ints, where: Any) -> tuple[Values, Values, Values]:
    """x under the mask; its largest value; and the logarithm of the sum of exponentials, less that."""
    x = np.where(where, x if x.dtype.kind == "f" else x.astype(np.float64), -np.inf)
    top = x.max(axis, keepdims=True, initial=-np.inf)
    lower = np.where(x == top, 0, np.exp(x - top)).sum(axis, keepdims=True)
    return x, top, np.log1p(lower + np.maximum((x == top).sum(axis, x.dtype, keepdims=True) - 1, 0))


def log_softmax(x: Values, *, axis: Ints, where: Any = True) -> Any:
    x, top, log = _top_and_log(x, axis, where)
    return np.where(top == np.inf, np.nan, np.where(top == -np.inf, top, x - top - log))


def softmax(x: Values, *, axis: Ints, where: Any = True) -> Any:
    return np.exp(log_softmax(x, axis=axis, where=where))


def softmax_grad(grad: Values, y: Values, *, axis: Ints) -> Any:
    return y * (grad - (grad * y).sum(axis, keepdims=True))


def log_softmax_grad(grad: Values, y: Values, *, axis: Ints) -> Any:
    return grad - np.exp(y) * grad.sum(axis, keepdims=True)


def _standardised(x: Values, axis: Ints, eps: float, is_centred: bool, skipna: bool = False) -> tuple[Any, Any]:
    """z, and the factor that gave it."""
    mean = partial(reduce_mean, axis=axis, keepdims=True, where=(x == x) if skipna else True)
    for _ in range(2 * is_centred):  # twice, since the mean is rounded
        x = x - mean(x)
    divisor = np.sqrt(mean(x * x) + eps)
    gain = 1 / np.where(divisor == 0, np.inf, divisor)
    return x * gain, gain


def layer_norm(
    x: Values, scale: Any = None, bias: Any = None, *, axis: Ints, eps: float = 1e-5, skipna: bool = False
) -> Any:
    return _standardised(x, axis, eps, True, skipna)[0] * (1 if scale is None else scale) + (
        0 if bias is None else bias
    )


def rms_norm(x: Values, scale: Any = None, *, axis: Ints, eps: float = 1e-5) -> Any:
    return _standardised(x, axis, eps, False)[0] * (1 if scale is None else scale)


def _norm_grad(is_centred: bool, grad: Values, x: Values, *affine: Any, axis: Ints, eps: float = 1e-5) -> Any:
    def summed(terms: Values, like: Values) -> Any:
        lengths = (1,) * (x.ndim - like.ndim) + like.shape
        return terms.sum(tuple(one for one, n in enumerate(lengths) if n == 1)).reshape(like.shape)

    (z, gain), (scale, bias, *_) = _standardised(x, axis, eps, is_centred), (*affine, None, None)
    h, mean = grad if scale is None else grad * scale, partial(reduce_mean, axis=axis, keepdims=True)
    sums = [None if one is None else summed(terms, one) for terms, one in [(grad * z, scale), (grad, bias)]]
    return gain * (h - z * mean(h * z) - (mean(h) if is_centred else 0)), *sums[: 1 + is_centred]


layer_norm_grad, rms_norm_grad = partial(_norm_grad, True), partial(_norm_grad, False)


def reduce_quantile(x: Values, q: Any, axis: Ints | None = None, *, method: str = "linear", **more: Any) -> Any:
    results = [_reduction(_quantile)(x, axis, q=one, method=method, **more) for one in np.append(q, 0)]
    return np.stack(results)[:-1] if np.ndim(q) else results[0]  # the last gives no quantiles their shape


def reduce_median(x: Values, axis: Ints | None = None, **more: Any) -> Any:
    return reduce_quantile(x, 0.5, axis, **more)


reduce_prod, reduce_all, reduce_any = (
    _reduction(lambda rows, counts, fold=fold: fold(rows, 1, where=counts)) for fold in (np.prod, np.all, np.any)
)
reduce_sum, reduce_mean, reduce_var = _reduction(_sum), _reduction(_mean), _reduction(_variance)
reduce_std = _reduction(lambda *tables, **more: np.sqrt(_variance(*tables, **more)))
reduce_moments = _reduction(_moments)
reduce_euclidean_norm = _reduction(lambda rows, counts: np.sqrt(np.sum(np.abs(rows) ** 2, 1, where=counts)))
reduce_min, reduce_max = _reduction(partial(_extreme, False)), _reduction(partial(_extreme, True))
reduce_minmax = _reduction(lambda *tables: (_extreme(False, *tables), _extreme(True, *tables)))
reduce_argmin, reduce_argmax = _reduction(partial(_place, False)), _reduction(partial(_place, True))
reduce_logsumexp = _reduction(lambda rows, counts: np.add(*_top_and_log(rows, 1, counts)[1:]))
reduce_count = _reduction(lambda rows, counts: np.sum((rows == rows) & counts, 1, np.int64))


def _moving(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def moving(
        x: Values, size: Ints, *, axis: Ints, origin: Any = 0, min_count: int = 1, skipna: bool = False, **more: Any
    ) -> Any:
        axes, padding = [one % x.ndim for one in as_tuple(axis)], [(0, 0)] * x.ndim
        for one, taps, shift in zip(axes, *(for_each_axis("", v, len(axes)) for v in (size, origin)), strict=True):
            before = taps - 1 if shift == "trailing" else taps // 2 + shift
            padding[one] = min(before, x.shape[one] - 1), min(taps - 1 - before, x.shape[one] - 1)
        box, own = [sum(pair) + 1 for pair in padding], tuple(range(-x.ndim, 0))
        values, held = (sliding_window_view(np.pad(one, padding), box) for one in (x, (x == x) | (not skipna)))
        results = reduce(values, own, where=held, **more)
        return np.where(held.sum(own) < min_count, np.nan, results) if results.dtype.kind == "f" else results

    return moving


moving_sum, moving_mean, moving_min, moving_max, moving_var, moving_std = map(
    _moving, (reduce_sum, reduce_mean, reduce_min, reduce_max, reduce_var, reduce_std)
)
