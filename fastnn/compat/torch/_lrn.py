"""LRN as operators that are differentiable to any order."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastnn
from fastnn._core.arguments import integer, real, shown
from fastnn.compat._errors import also
from fastnn.compat.torch._bridge import check_floating, is_autocast, is_redirected, operator, run

_LARGEST = sys.float_info.max


def local_response_norm(x: Any, size: Any, alpha: Any, beta: Any, k: Any) -> Tensor:
    if is_redirected(x):
        return functional.local_response_norm(x, size, alpha, beta, k)
    try:
        size, *numbers = checked(x, size, alpha, beta, k)
    except (TypeError, ValueError) as refusal:
        if isinstance(size, int) and size >= 2**63:  # PyTorch would square the whole input before it failed too
            raise also(refusal, RuntimeError) from None
        try:
            return functional.local_response_norm(x, size, alpha, beta, k)
        except Exception as error:
            raise also(refusal, type(error)) from None
    if is_autocast(x) and (x.is_cuda or x.dim() > 3):  # where one of PyTorch's own steps is in float32
        x = x.float()
    if 0 in x.stride():  # which leaves the order of the result's axes open
        x = x.contiguous()
    return lrn(x, size, in_a_tensor(*numbers))


def in_a_tensor(*numbers: float) -> Tensor:
    """An operator's plain numbers would be constants of a compiled graph, so each new value would compile it again."""
    if not torch.compiler.is_compiling():
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return torch.stack([torch.ones((), dtype=torch.float64, device="cpu") * number for number in numbers])


def checked(x: Any, size: Any, *numbers: Any) -> tuple[int, float, float, float]:
    check_floating(x)
    if x.dim() < 3:
        raise ValueError(f"input has shape {tuple(x.shape)}, but must have rank 3 or more")
    if not 1 <= (size := integer("size", size)) < 2**63:
        raise ValueError(f"size={shown(size)} must be from 1 to 2**63 - 1")
    if any(isinstance(one, Tensor) for one in numbers):  # which may want a gradient, or broadcast
        raise TypeError("alpha, beta and k must be numbers, or tensors that broadcast to the input")
    alpha, beta, k = real("alpha", numbers[0]), real("beta", numbers[1]), real("k", numbers[2])
    if not (0 <= alpha <= _LARGEST and 0 <= k <= _LARGEST and abs(beta) <= _LARGEST and alpha + k > 0):
        raise ValueError(f"alpha={alpha}, beta={beta} and k={k} must be finite; alpha and k not negative or both zero")
    return size, alpha, beta, k


@operator(fake=lambda x, *_: torch.empty_like(x))
def lrn(x: Tensor, size: int, numbers: Tensor) -> Tensor:
    y, (alpha, beta, k) = torch.empty_like(x), numbers.tolist()
    run(lambda x, y: fastnn.lrn(x, size, axis=1, alpha=alpha, beta=beta, bias=k, out=y), x, y)
    return y


@operator(fake=lambda x, *_: torch.empty_like(x))
def lrn_grad(x: Tensor, grad: Tensor, size: int, numbers: Tensor) -> Tensor:
    dx, (alpha, beta, k) = torch.empty_like(x), numbers.tolist()
    run(lambda x, grad, dx: fastnn.lrn_grad(grad, x, size, axis=1, alpha=alpha, beta=beta, bias=k, out=dx), x, grad, dx)
    return dx


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-2], inputs[-1])
    ctx.size = inputs[-2]


def _lrn_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, numbers = ctx.saved_tensors
    return lrn_grad(x, grad, ctx.size, numbers), None, None


def _lrn_grad_backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
    """In PyTorch's own operations, which gives every higher order."""
    work = torch.promote_types(v.dtype, torch.float32)
    (x, grad, (alpha, beta, k), v), size = (t.to(work) for t in (*ctx.saved_tensors, v)), ctx.size
    a, reach = alpha / size, [min(side, max(x.shape[1] - 1, 0)) for side in (size // 2, (size - 1) // 2)]

    def windows(values: Tensor, mirrored: bool = False) -> Tensor:
        padded = functional.pad(values, [0, 0] * (x.dim() - 2) + (reach[::-1] if mirrored else reach))
        return padded.unfold(1, sum(reach) + 1, 1).sum(-1)

    norm = k + a * windows(x * x)
    is_zero, norm = norm == 0, torch.where(norm == 0, 1, norm)
    power = torch.where(is_zero, 0, norm**-beta)
    slope, along = 2 * a * beta * power / norm, windows(v * x)
    curve = grad * slope * (2 * a * (beta + 1) * x * along / norm - v)
    dx = x * windows(curve, True) - grad * slope * along - v * windows(grad * x * slope, True)
    return dx, v * power - x * slope * along, None, None


torch.library.register_autograd(lrn, _lrn_backward, setup_context=_save_inputs)
torch.library.register_autograd(lrn_grad, _lrn_grad_backward, setup_context=_save_inputs)
