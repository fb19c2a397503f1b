"""Fractional max pooling as operators that are differentiable to any order."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastnn._core.arguments import for_each_axis, integer, is_sequence, real, shown, truth
from fastnn._devices import BACKENDS
from fastnn._ops import plane_pool
from fastnn.compat._errors import also
from fastnn.compat.torch._bridge import check_floating, is_autocast, operator, run, widened
from fastnn.compat.torch._routing import is_backward_redirected, is_redirected, is_saved_by_hooks

_SMALL = 1 << 17  # elements, which PyTorch pools in the time that it takes to reach our kernels
_PER_PLANE = 40  # and to place one plane's windows
# Along a longer axis, rounding may put PyTorch's windows outside a plane.
_LONGEST = {torch.bfloat16: 1 << 7, torch.float16: 1 << 10, torch.float32: 1 << 23, torch.float64: 1 << 31}


def pool(axes: int, x: Any, kernel_size: Any, size: Any, ratio: Any, return_indices: Any, samples: Any) -> Any:
    own = functional.fractional_max_pool2d if axes == 2 else functional.fractional_max_pool3d
    if is_redirected(x):
        return own(x, kernel_size, size, ratio, return_indices, _random_samples=samples)
    if _suits_pytorch(x, axes, kernel_size, samples):
        try:
            results = own(x, kernel_size, size, ratio, return_indices, _random_samples=samples)
            if x.is_contiguous() or x.dim() == axes + 1:
                return results
            like_x = partial(Tensor.contiguous, memory_format=_format_of(x))
            return like_x(results) if isinstance(results, Tensor) else tuple(map(like_x, results))
        except Exception:  # the checks below take more, and say better what is wrong
            pass
    if is_saved_by_hooks(x):
        return own(x, kernel_size, size, ratio, return_indices, _random_samples=samples)
    try:
        window, counts = _checked(axes, x, kernel_size, size, ratio)
        return_indices, batch = truth("return_indices", return_indices), x if x.dim() == axes + 2 else x[None]
        samples = _samples(samples, batch, axes)
    except (TypeError, ValueError) as refusal:
        raise also(refusal, RuntimeError) from None
    if 0 in counts:
        return own(x, window, counts, None, return_indices, _random_samples=samples)
    if is_autocast(x):
        batch, samples = batch.float(), samples.float()
    y, indices = plane_max.directly(batch, samples, window, counts)
    if x.dim() == axes + 1:
        y, indices = y[0], indices[0]
    return (y, indices) if return_indices else y


def _suits_pytorch(x: Any, axes: int, window: Any, samples: Any) -> bool:
    """Small, and safe: its kernel reads beyond a plane for other windows, samples or dtypes."""
    if not (isinstance(x, Tensor) and x.dim() > axes and max(x.shape[-axes:]) <= _LONGEST.get(x.dtype, 0)):
        return False
    if max(x.numel() - _PER_PLANE * math.prod(x.shape[:-axes]), 0) >= _SMALL:
        return False
    for one in window if type(window) in (tuple, list) else (window,):
        if type(one) is not int or not 0 < one < _SMALL:
            return False
    if samples is None:
        return True
    is_readable = type(samples) is Tensor and samples.is_cpu and not torch.compiler.is_compiling()
    return is_readable and samples.dtype == x.dtype and not samples.floor().any()


def _each(name: str, value: Any, axes: int, check: Any) -> list[Any]:
    values = for_each_axis(name, tuple(value[:4]) if is_sequence(value) else value, axes)
    return [one if isinstance(one, torch.SymInt) else check(name, one) for one in values]


def _checked(axes: int, x: Any, kernel_size: Any, size: Any, ratio: Any) -> tuple[list[int], list[int]]:
    """The window, and the number of windows along each axis."""
    check_floating(x)
    if x.dim() not in (axes + 1, axes + 2) or 0 in x.shape[1:]:
        raise ValueError(f"input has shape {tuple(x.shape)}, but must be [batch,] channels and {axes} non-empty axes")
    if size is None and ratio is None:
        raise ValueError("one of output_size and output_ratio must be given")
    lengths, window = x.shape[-axes:], _each("kernel_size", kernel_size, axes, integer)
    if math.prod(lengths) >= 2**31:
        raise ValueError(f"input has planes of shape {tuple(lengths)}, but they must have under 2**31 elements")
    if size is None:  # The product with a tensor is rounded to its dtype.
        is_tensor = isinstance(ratio, Tensor) and ratio.shape == (axes,)
        ratios = ratio if is_tensor else _each("output_ratio", ratio, axes, real)
        size = [int(n * r) if 0 <= r <= 1 else -1 for n, r in zip(lengths, ratios, strict=True)]
    counts = _each("output_size", size, axes, integer)
    if not all(k >= 1 and 0 <= m <= n - k + 1 and k <= n for n, k, m in zip(lengths, window, counts, strict=True)):
        raise ValueError(
            f"kernel_size={shown(window)} must be positive, and with an output of {shown(counts)} fit {tuple(lengths)}"
        )
    return window, counts


def _samples(given: Any, batch: Tensor, axes: int) -> Tensor:
    shape = (*batch.shape[:2], axes)
    if given is None:
        return torch.rand(shape, dtype=batch.dtype, device=batch.device)
    if not isinstance(given, Tensor) or given.device != batch.device:
        raise TypeError(f"_random_samples must be a tensor on the input's device, {batch.device}")
    if given.dtype != batch.dtype and not torch.is_autocast_enabled(batch.device.type):
        raise TypeError(f"_random_samples has dtype {given.dtype}, but must have the input's: {batch.dtype}")
    if given.dim() != 3 or given.shape[0] < shape[0] or given.shape[1:] != shape[1:]:
        raise ValueError(f"_random_samples has shape {tuple(given.shape)}, but must have {shape}, or a longer batch")
    return given.detach()[: shape[0]]


def _window_starts(u: Tensor, room: int, count: int) -> Tensor:
    """Along one axis, as (count, batch, channels). Only inside an operator does no compiler fuse a rounding away."""
    step = u.new_full((), room) / u.new_full((), max(count - 1, 1))
    numbers = torch.arange(count, device=u.device).to(u.dtype).view(-1, 1, 1)
    starts = (numbers + u).mul_(step).int().sub_((u * step).int())
    starts[-1] = room
    return starts


def _format_of(x: Tensor) -> torch.memory_format:
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return last if not x.is_contiguous() and x.is_contiguous(memory_format=last) else torch.contiguous_format


def _with_planes(like: Tensor, plane: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty((*like.shape[:2], *plane), dtype=dtype, device=like.device, memory_format=_format_of(like))


def _pooled_pair(x: Tensor, samples: Tensor, window: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
    return _with_planes(x, counts, x.dtype), _with_planes(x, counts, torch.int64)


@operator(fake=_pooled_pair)
def plane_max(x: Tensor, samples: Tensor, window: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
    y, indices = _pooled_pair(x, samples, window, counts)
    by_axis = samples.permute(2, 0, 1).contiguous().unbind()[:: -1 if len(window) == 2 else 1]  # (W, H), but (T, H, W)
    rooms = [length - size for length, size in zip(x.shape[2:], window, strict=True)]
    starts = torch.cat(list(map(_window_starts, by_axis, rooms, counts))).permute(1, 2, 0)
    x = x.contiguous(memory_format=_format_of(x))
    run(partial(plane_pool.plane_max, BACKENDS[np.ndarray], window), x, starts, indices, y)
    return y, indices


@operator(fake=lambda grad, indices, lengths: _with_planes(indices, lengths, grad.dtype))
def plane_max_grad(grad: Tensor, indices: Tensor, lengths: list[int]) -> Tensor:
    dx = _with_planes(indices, lengths, grad.dtype)
    grad, indices = (tensor.contiguous(memory_format=_format_of(indices)) for tensor in (grad, indices))
    run(partial(plane_pool.plane_max_grad, BACKENDS[np.ndarray]), grad, indices, dx)
    return dx


def _grad_by_pytorch(x: Tensor, grad: Tensor, indices: Tensor, window: list[int]) -> Tensor:
    """Which it can transform and differentiate."""
    aten = torch.ops.aten
    backward = aten.fractional_max_pool2d_backward if len(window) == 2 else aten.fractional_max_pool3d_backward
    return backward(widened(grad), widened(x), window, indices.shape[2:], indices.contiguous()).to(x.dtype)


def _save_windows(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, ctx.window, _ = inputs
    ctx.save_for_backward(x, output[1])
    ctx.set_materialize_grads(False)  # or PyTorch would make a zero gradient for the indices


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, indices = ctx.saved_tensors
    if grad is None:
        dx = None
    elif torch.is_grad_enabled() or is_backward_redirected(x, grad):
        dx = _grad_by_pytorch(x, grad, indices, ctx.window)
    else:
        dx = plane_max_grad(grad, indices, x.shape[2:])
    return dx, None, None, None


plane_max.differentiate(_save_windows, _backward)
