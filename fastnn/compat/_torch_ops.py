"""fastnn's kernels as `torch.library` operators, differentiable to any order."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import fastnn
from fastnn import _planes
from fastnn._backend import Array
from fastnn._cpu.openmp import team
from fastnn._cpu.results import prefer_huge_pages
from fastnn._dispatch import adopt

_DEVICES = ("cpu", "cuda")


@contextlib.contextmanager
def _viewed(*tensors: Tensor) -> Iterator[list[Array]]:
    """The tensors as arrays, for work on PyTorch's threads or its current stream."""
    device = tensors[0].device
    stream: Any = contextlib.nullcontext()
    if any(tensor.device != device for tensor in tensors):
        raise TypeError(f"the tensors are on {[str(tensor.device) for tensor in tensors]}, but must be on one device")
    if device.type == "cuda":
        from fastnn._gpu.cupy_driver import on_stream

        stream = on_stream(device.index, torch.cuda.current_stream(device).cuda_stream)
    was_borrowing = team.borrow_threads(True)
    try:
        with stream:
            yield [adopt("input", tensor.detach())[1] for tensor in tensors]
    finally:
        team.borrow_threads(was_borrowing)


def _fresh(result: Tensor) -> Tensor:
    """Faulting in small pages takes as long as the kernels do."""
    if result.is_cpu:
        prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


@torch.library.custom_op("fastnn::lrn", mutates_args=(), device_types=_DEVICES)
def lrn(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    y = _fresh(torch.empty_like(x))
    with _viewed(x, y) as (source, out):
        fastnn.lrn(source, size, axis=1, alpha=alpha, beta=beta, bias=k, out=out)
    return y


@torch.library.custom_op("fastnn::lrn_grad", mutates_args=(), device_types=_DEVICES)
def lrn_grad(x: Tensor, grad: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    dx = _fresh(torch.empty_like(x))
    with _viewed(grad, x, dx) as (*sources, out):
        fastnn.lrn_grad(sources[0], sources[1], size, axis=1, alpha=alpha, beta=beta, bias=k, out=out)
    return dx


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-4])
    ctx.options = inputs[-4:]


def _lrn_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return lrn_grad(*ctx.saved_tensors, grad, *ctx.options), *[None] * 4


def _lrn_grad_backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
    """In PyTorch's own operations, which gives every higher order."""
    wide = torch.promote_types(v.dtype, torch.float32)
    (x, grad, v), (size, alpha, beta, k) = (t.to(wide) for t in (*ctx.saved_tensors, v)), ctx.options
    a, reach = alpha / size, [min(side, max(x.shape[1] - 1, 0)) for side in (size // 2, (size - 1) // 2)]

    def windows(values: Tensor, mirrored: bool = False) -> Tensor:
        padded = torch.nn.functional.pad(values, [0, 0] * (x.dim() - 2) + (reach[::-1] if mirrored else reach))
        return padded.unfold(1, sum(reach) + 1, 1).sum(-1)

    norm = k + a * windows(x * x)
    black, norm = norm == 0, torch.where(norm == 0, 1, norm)
    power = torch.where(black, 0, norm**-beta)
    slope, along = 2 * a * beta * power / norm, windows(v * x)
    curve = grad * slope * (2 * a * (beta + 1) * x * along / norm - v)
    dx = x * windows(curve, True) - grad * slope * along - v * windows(grad * x * slope, True)
    return dx, v * power - x * slope * along, *[None] * 4


lrn.register_fake(lambda x, *_: torch.empty_like(x))
lrn_grad.register_fake(lambda x, *_: torch.empty_like(x))
lrn.register_autograd(_lrn_backward, setup_context=_save_inputs)
lrn_grad.register_autograd(_lrn_grad_backward, setup_context=_save_inputs)


@torch.library.custom_op("fastnn::window_starts", mutates_args=())
def window_starts(u: Tensor, room: int, count: int) -> Tensor:
    """From samples of shape (batch, channels, 1). An operator, so that no compiler fuses a rounding away."""
    step = u.new_full((), room) / u.new_full((), max(count - 1, 1))
    starts = ((torch.arange(count, device=u.device).to(u.dtype) + u) * step).int() - (u * step).int()
    starts[..., -1] = room
    return starts.contiguous()


window_starts.register_fake(lambda u, room, count: u.new_empty((*u.shape[:2], count), dtype=torch.int32))


def _format_of(x: Tensor) -> torch.memory_format:
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return last if not x.is_contiguous() and x.is_contiguous(memory_format=last) else torch.contiguous_format


def _with_planes(like: Tensor, plane: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty((*like.shape[:2], *plane), dtype=dtype, device=like.device, memory_format=_format_of(like))


def _pooled_pair(x: Tensor, starts: Tensor, window: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
    return _with_planes(x, counts, x.dtype), _with_planes(x, counts, torch.int64)


@torch.library.custom_op("fastnn::plane_max", mutates_args=(), device_types=_DEVICES)
def plane_max(x: Tensor, starts: Tensor, window: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
    y, indices = map(_fresh, _pooled_pair(x, starts, window, counts))
    with _viewed(x.contiguous(memory_format=_format_of(x)), starts.contiguous(), indices, y) as arrays:
        _planes.plane_max(arrays[0], arrays[1], window, arrays[2], arrays[3])
    return y, indices


@torch.library.custom_op("fastnn::plane_max_grad", mutates_args=(), device_types=_DEVICES)
def plane_max_grad(grad: Tensor, starts: Tensor, indices: Tensor, window: list[int], lengths: list[int]) -> Tensor:
    dx = _fresh(_with_planes(indices, lengths, grad.dtype))
    grad, indices = (tensor.contiguous(memory_format=_format_of(indices)) for tensor in (grad, indices))
    with _viewed(grad, starts.contiguous(), indices, dx) as arrays:
        _planes.plane_max_grad(arrays[0], arrays[1], window, arrays[2], arrays[3])
    return dx


def _save_windows(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], output[1])
    ctx.set_materialize_grads(False)  # or PyTorch would make a zero gradient for the indices
    ctx.sizes = inputs[2], inputs[0].shape[2:]


def _plane_max_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return None if grad is None else plane_max_grad(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None


def _plane_max_grad_backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    return v.flatten(2).gather(2, indices.flatten(2)).reshape(indices.shape), *[None] * 4


plane_max.register_fake(_pooled_pair)
plane_max_grad.register_fake(lambda grad, starts, indices, window, lengths: _with_planes(indices, lengths, grad.dtype))
plane_max.register_autograd(_plane_max_backward, setup_context=_save_windows)
plane_max_grad.register_autograd(
    _plane_max_grad_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[2])
)
