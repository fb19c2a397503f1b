"""An activation, LRN and ordinary max pooling as one operator. It saves the winners, and its input only for LRN.

`pool` is empty, or has two strides, two paddings, whether a window is one longer than its stride, and the ceil mode.
`size` is LRN's, or 0. `numbers` holds the slope, alpha, beta and k.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastnn
from fastnn._core.backend import Array
from fastnn._epilogue import input_grad
from fastnn._ops.pool import winners_dtype
from fastnn.compat.torch import _lrn
from fastnn.compat.torch._bridge import like_input, operator, run, widened
from fastnn.compat.torch._routing import is_backward_redirected

aten = torch.ops.aten


def pooled_lengths(shape: Sequence[int], pool: list[int]) -> list[int]:
    """PyTorch's rule. In ceil mode, a window must still start inside the plane."""
    overlapping, ceil_mode = pool[4:]
    axes = zip(shape[-2:], pool[:2], pool[2:4], strict=True)
    return [
        min(n + 2 * padding - overlapping + (step - 1) * ceil_mode, n + padding + step - 1) // step
        for n, step, padding in axes
    ]


@lru_cache(64)
def _windows(height: int, width: int, *pool: int) -> tuple[Any, Any, torch.dtype]:
    """Their regions, the index of the part that they cover or None for all, and the dtype of their winners."""
    if not pool:
        return None, None, torch.uint8
    lengths, overlapping, boundaries = (height, width), bool(pool[4]), []
    for n, count, step, padding in zip(lengths, pooled_lengths(lengths, [*pool]), pool[:2], pool[2:4], strict=True):
        end = count * step - padding
        boundaries.append([0, *range(step - padding, end, step), min(end + overlapping, n)])
    regions = fastnn.Regions(boundaries, axis=(-2, -1), overlapping=overlapping)
    dtype = winners_dtype(regions.boundaries, overlapping)
    ends = tuple(one[-1] for one in boundaries)
    return regions, None if ends == lengths else (..., *map(slice, ends)), getattr(torch, dtype.name)


def covers(shape: Sequence[int], pool: list[int]) -> bool:
    return _windows(*shape[-2:], *pool)[1] is None


def _steps(size: int, numbers: list[float]) -> dict[str, Any]:
    slope, alpha, beta, k = numbers
    lrn = {"size": size, "alpha": alpha, "beta": beta, "bias": k} if size else None
    return {"axis": -3, "negative_slope": slope, "lrn": lrn}


def _is_channels_last(x: Tensor) -> bool:
    """PyTorch's pooling keeps channels last wherever the axes nest in that order, with or without gaps."""
    inside_out = pairwise((1, 3, 2, 0))
    return x.dim() == 4 and all(x.stride(outer) >= x.stride(inner) * x.size(inner) for inner, outer in inside_out)


def _new(like: Tensor, plane: Sequence[int], is_last: bool, *_: Any) -> Tensor:
    layout = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty((*like.shape[:-2], *plane), dtype=like.dtype, device=like.device, memory_format=layout)


def _results_for(x: Tensor, pool: list[int], _: int, __: list[float], finds_winners: bool) -> tuple[Tensor, ...]:
    """With PyTorch's strides."""
    y = _new(x, pooled_lengths(x.shape, pool), _is_channels_last(x)) if pool else torch.empty_like(x)
    if not (pool and finds_winners):
        return y, x.new_empty(0, dtype=torch.uint8), x.new_empty(0)
    return y, torch.empty_like(y, dtype=_windows(*map(int, x.shape[-2:]), *pool)[2]), x.new_empty(0)


@operator(fake=_results_for)
def epilogue(
    x: Tensor, pool: list[int], size: int, numbers: list[float], finds_winners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the winners, and an empty tensor. Saved in place of x, that links a gradient's own graph to x."""
    regions, covered, _ = _windows(*x.shape[-2:], *pool)
    y, winners, link = _results_for(x, pool, size, numbers, finds_winners)

    def kernel(x: Array, y: Array, *winners: Array) -> None:
        results = {"return_winners": True, "out": (y, *winners)} if winners else {"out": y}
        fastnn.epilogue(x[covered] if covered else x, **_steps(size, numbers), regions=regions, **results)

    run(kernel, x, *(y, winners) if winners.numel() else (y,))
    return y, winners, link


def _covered_part(dx: Array, covered: Any) -> Array:
    """The rest has no gradient."""
    if not covered:
        return dx
    part = dx[covered]
    dx[..., part.shape[-2] :, :] = dx[..., part.shape[-1] :] = 0
    return part


@operator(fake=like_input)
def epilogue_grad(x: Tensor, grad: Tensor, winners: Tensor, pool: list[int], size: int, numbers: list[float]) -> Tensor:
    regions, covered, _ = _windows(*x.shape[-2:], *pool)

    def kernel(x: Array, grad: Array, winners: Array, dx: Array) -> None:
        steps: Any = _steps(size, numbers) | {"regions": regions, "winners": winners if pool else None}
        input_grad(grad, x[covered] if covered else x, **steps, out=_covered_part(dx, covered))

    run(kernel, x, grad, winners, dx := torch.empty_like(x))
    return dx


@operator(fake=_new)
def max_pool_grad(grad: Tensor, plane: list[int], is_last: bool, winners: Tensor, pool: list[int]) -> Tensor:
    regions, covered, _ = _windows(*plane, *pool)

    def kernel(grad: Array, winners: Array, dx: Array) -> None:
        fastnn.fractional_max_pool_grad(grad, None, regions, winners=winners, out=_covered_part(dx, covered))

    run(kernel, grad, winners, dx := _new(grad, plane, is_last))
    return dx


# The next two are PyTorch's own backward passes, which it can transform and differentiate.
def _unpooled(grad: Tensor, x: Tensor, winners: Tensor, pool: list[int]) -> Tensor:
    regions, _, _ = _windows(*x.shape[-2:], *pool)
    rows, columns = (torch.tensor(one, device=x.device) for one in regions.boundaries)
    places, widths = winners.long(), (columns[1:] + pool[4]).minimum(columns[-1]) - columns[:-1]
    indices = (rows[:-1, None] + places // widths) * x.shape[-1] + columns[:-1] + places % widths
    window = [step + pool[4] for step in pool[:2]]
    return aten.max_pool2d_with_indices_backward(grad, x, window, pool[:2], pool[2:4], [1, 1], pool[5], indices)


def _rectified(grad: Tensor, signs: Tensor, slope: float) -> Tensor:
    if slope == 1:
        return grad
    return aten.leaky_relu_backward(grad, signs, slope, False) if slope else aten.threshold_backward(grad, signs, 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (x, *ctx.options, _), (y, winners, link) = inputs, output
    _, size, (slope, *_) = ctx.options
    if size:
        ctx.save_for_backward(x, winners)
        return
    # A maximum has its winner's sign. The result itself cannot be saved, since PyTorch lets it change in place.
    ctx.save_for_backward(link, winners, *[] if slope == 1 else [y.detach().relu().bool()])
    ctx.plane, ctx.is_last = x.shape[-2:], _is_channels_last(x)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    (x, winners, *is_positive), (pool, size, (slope, *numbers)) = ctx.saved_tensors, ctx.options
    is_plain = not (torch.is_grad_enabled() or is_backward_redirected(x, grad))
    if is_positive:
        grad = _rectified(grad, is_positive[0].view(torch.uint8).to(grad.dtype), slope)
    if is_plain and size:
        dx = epilogue_grad.for_gradient(grad)(x, grad, winners, *ctx.options)
    elif is_plain:
        dx = max_pool_grad.for_gradient(grad)(grad, ctx.plane, ctx.is_last, winners, pool)
    elif size:
        wide = widened(x)
        activated = functional.leaky_relu(wide, slope) if slope else functional.relu(wide)
        dx = _unpooled(widened(grad), wide, winners, pool) if pool else widened(grad)
        dx = _rectified(_lrn.gradient(dx, activated, size, numbers), wide, slope)
    else:
        dx = _unpooled(widened(grad), widened(x).sum().expand(*grad.shape[:-2], *ctx.plane), winners, pool)
    return dx.to(x.dtype), None, None, None, None


epilogue.differentiate(_save, _backward)
