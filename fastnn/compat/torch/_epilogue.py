"""An activation, LRN and ordinary max pooling as one operator, which saves nothing but its input."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional

import fastnn
from fastnn._core.backend import Array
from fastnn.compat.torch import _lrn
from fastnn.compat.torch._bridge import operator, run

# The operators' arguments: the pool's two strides, or none; whether its windows are one longer than those; whether the
# last may be incomplete; LRN's size, or 0; and the slope, alpha, beta and k.


@lru_cache(64)
def _regions(lengths: tuple[int, ...], stride: tuple[int, ...], overlapping: bool) -> fastnn.Regions:
    return fastnn.regular_regions(lengths, stride, axis=(-2, -1), overlapping=overlapping)


def _pooled_lengths(x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool) -> list[int]:
    lengths = zip(x.shape[-2:], stride, strict=True)
    return [(n - int(overlapping) + (step - 1) * int(ceil_mode)) // step for n, step in lengths]


def _steps(
    x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, size: int, numbers: Tensor
) -> tuple[Any, Any]:
    """The height and width that the windows cover, and the keywords for that part."""
    (slope, alpha, beta, k), lengths, regions = numbers.tolist(), tuple(x.shape[-2:]), None
    if stride:
        counts = _pooled_lengths(x, stride, overlapping, ceil_mode)
        lengths = tuple(
            min(n, count * step + overlapping) for n, count, step in zip(lengths, counts, stride, strict=True)
        )
        regions = _regions(lengths, tuple(stride), overlapping)
    lrn = {"size": size, "alpha": alpha, "beta": beta, "bias": k} if size else None
    return lengths, {"axis": -3, "negative_slope": slope, "lrn": lrn, "regions": regions}


def _result_for(x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, *_: Any) -> Tensor:
    """With PyTorch's strides."""
    if not stride:
        return torch.empty_like(x)
    shape = [*x.shape[:-2], *_pooled_lengths(x, stride, overlapping, ceil_mode)]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


@operator(fake=_result_for)
def epilogue(x: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, size: int, numbers: Tensor) -> Tensor:
    (height, width), steps = _steps(x, stride, overlapping, ceil_mode, size, numbers)
    y = _result_for(x, stride, overlapping, ceil_mode)
    run(lambda x, y: fastnn.epilogue(x[..., :height, :width], **steps, out=y), x, y)
    return y


@operator(fake=lambda x, *_: torch.empty_like(x))
def epilogue_grad(
    x: Tensor, grad: Tensor, stride: list[int], overlapping: bool, ceil_mode: bool, size: int, numbers: Tensor
) -> Tensor:
    (height, width), steps = _steps(x, stride, overlapping, ceil_mode, size, numbers)

    def kernel(x: Array, grad: Array, dx: Array, dbias: Array) -> None:
        fastnn.epilogue_grad(grad, x[..., :height, :width], **steps, out=(dx[..., :height, :width], dbias))
        dx[..., height:, :] = dx[..., width:] = 0

    run(kernel, x, grad, dx := torch.empty_like(x), x.new_empty(x.shape[-3]))
    return dx


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[-1])
    ctx.options = inputs[1:-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, numbers), (stride, overlapping, ceil_mode, size) = ctx.saved_tensors, ctx.options
    if not torch.is_grad_enabled():
        return epilogue_grad(x, grad, *ctx.options, numbers), *[None] * 5
    # The gradient is to be differentiated in its turn, which the separate steps allow.
    y = functional.leaky_relu(x, slope) if (slope := numbers[0].item()) else functional.relu(x)
    y = _lrn.lrn(y, size, numbers[1:]) if size else y
    y = functional.max_pool2d(y, [step + overlapping for step in stride], stride, ceil_mode=ceil_mode) if stride else y
    return *torch.autograd.grad(y, x, grad, create_graph=True), *[None] * 5


torch.library.register_autograd(epilogue, _backward, setup_context=_save_inputs)
