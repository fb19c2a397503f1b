"""An activation, LRN and ordinary max pooling as one operator, which saves nothing but its input."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastnn
from fastnn._core.backend import Array
from fastnn._epilogue import input_grad
from fastnn.compat.torch import _lrn
from fastnn.compat.torch._bridge import backward_of, like_input, operator, run, widened
from fastnn.compat.torch._routing import is_backward_redirected

# The operators' arguments: the pool's two strides, or none; whether its windows are one longer than those; whether the
# last may be incomplete; LRN's size, or 0; and the slope, alpha, beta and k.


@lru_cache(64)
def _regions(lengths: tuple[int, ...], stride: tuple[int, ...], overlapping: bool) -> fastnn.Regions:
    return fastnn.regular_regions(lengths, stride, axis=(-2, -1), overlapping=overlapping)


def _pooled_lengths(x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool) -> list[int]:
    lengths = zip(x.shape[-2:], stride, strict=True)
    return [(n - int(overlapping) + (step - 1) * int(ceil_mode)) // step for n, step in lengths]


def _steps(
    x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, size: int, numbers: list[float]
) -> tuple[Any, Any]:
    """The height and width that the windows cover, and the keywords for that part."""
    (slope, alpha, beta, k), lengths, regions = numbers, tuple(x.shape[-2:]), None
    if stride:
        counts = _pooled_lengths(x, stride, overlapping, ceil_mode)
        lengths = tuple(
            min(n, count * step + overlapping) for n, count, step in zip(lengths, counts, stride, strict=True)
        )
        regions = _regions(lengths, tuple(stride), overlapping)
    lrn = {"size": size, "alpha": alpha, "beta": beta, "bias": k} if size else None
    return lengths, {"axis": -3, "negative_slope": slope, "lrn": lrn, "regions": regions}


def _pooled_format(x: Tensor) -> torch.memory_format:
    """PyTorch's pooling keeps channels last wherever the axes nest in that order, with or without gaps."""
    inside_out = pairwise((1, 3, 2, 0))
    is_last = x.dim() == 4 and all(x.stride(outer) >= x.stride(inner) * x.size(inner) for inner, outer in inside_out)
    return torch.channels_last if is_last else torch.contiguous_format


def _result_for(x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, *_: Any) -> Tensor:
    """With PyTorch's strides."""
    if not stride:
        return torch.empty_like(x)
    shape = [*x.shape[:-2], *_pooled_lengths(x, stride, overlapping, ceil_mode)]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_pooled_format(x))


@operator(fake=_result_for)
def epilogue(
    x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, size: int, numbers: list[float]
) -> Tensor:
    (height, width), steps = _steps(x, stride, overlapping, ceil_mode, size, numbers)
    y = _result_for(x, stride, overlapping, ceil_mode)
    run(lambda x, y: fastnn.epilogue(x[..., :height, :width], **steps, out=y), x, y)
    return y


@operator(fake=like_input)
def epilogue_grad(
    x: Tensor, grad: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, size: int, numbers: list[float]
) -> Tensor:
    (height, width), steps = _steps(x, stride, overlapping, ceil_mode, size, numbers)

    def kernel(x: Array, grad: Array, dx: Array) -> None:
        input_grad(grad, x[..., :height, :width], **steps, out=dx[..., :height, :width])
        dx[..., height:, :] = dx[..., width:] = 0

    run(kernel, x, grad, dx := torch.empty_like(x))
    return dx


def _grad_by_steps(
    x: Tensor, grad: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, size: int, numbers: list[float]
) -> Tensor:
    """As the separate layers' backward passes, which PyTorch can transform and differentiate."""
    aten, (slope, *lrn_numbers) = torch.ops.aten, numbers
    activated = functional.leaky_relu(x, slope) if slope else functional.relu(x)
    if stride:
        normalised = _lrn.local_response_norm(activated, size, *lrn_numbers) if size else activated
        pool = [step + overlapping for step in stride], stride, [0, 0], [1, 1], ceil_mode
        _, indices = aten.max_pool2d_with_indices(normalised.detach(), *pool)
        grad = aten.max_pool2d_with_indices_backward(grad, normalised, *pool, indices)
    if size:
        grad = _lrn.gradient(grad, activated, size, lrn_numbers)
    return aten.leaky_relu_backward(grad, x, slope, False) if slope else aten.threshold_backward(grad, x, 0)


@backward_of(epilogue)
def _gradient(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if torch.is_grad_enabled() or is_backward_redirected(x, grad):
        return _grad_by_steps(widened(x), widened(grad), *options).to(x.dtype)
    return epilogue_grad(x, grad, *options)
