"""LRN as operators that are differentiable to any order. `numbers` holds alpha, beta and k."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastnn
from fastnn.compat.torch._bridge import like_input, operator, run, widened
from fastnn.compat.torch._routing import is_backward_redirected


@operator(fake=like_input)
def lrn(x: Tensor, size: int, numbers: list[float]) -> Tensor:
    y, (alpha, beta, k) = torch.empty_like(x), numbers
    run(lambda x, y: fastnn.lrn(x, size, axis=1, alpha=alpha, beta=beta, bias=k, out=y), x, y)
    return y


@operator(fake=like_input)
def lrn_grad(x: Tensor, grad: Tensor, size: int, numbers: list[float]) -> Tensor:
    dx, (alpha, beta, k) = torch.empty_like(x), numbers
    run(lambda x, grad, dx: fastnn.lrn_grad(grad, x, size, axis=1, alpha=alpha, beta=beta, bias=k, out=dx), x, grad, dx)
    return dx


def gradient(x: Tensor, grad: Tensor, size: int, numbers: list[float]) -> Tensor:
    if is_backward_redirected(x, grad):
        return _Derivatives(widened(x), size, *numbers).first(widened(grad)).to(x.dtype)
    return lrn_grad(x, grad, size, numbers)


class _Derivatives:
    """In PyTorch's own operations, which gives every transform and every higher order."""

    def __init__(self, x: Tensor, size: int, alpha: float, beta: float, k: float) -> None:
        self.x, self.scale, self.beta = x, alpha / size, beta
        self.reach = [min(side, max(x.shape[1] - 1, 0)) for side in (size // 2, (size - 1) // 2)]
        norm = k + self.scale * self.sums(x * x)
        self.norm = torch.where(norm == 0, 1, norm)
        self.power = torch.where(norm == 0, 0, self.norm**-beta)
        self.slope = 2 * self.scale * beta * self.power / self.norm

    def sums(self, values: Tensor, *, mirrored: bool = False) -> Tensor:
        """Over each channel's window or, if mirrored, over the windows that hold it."""
        padded = functional.pad(values, [0, 0] * (values.dim() - 2) + (self.reach[::-1] if mirrored else self.reach))
        return padded.unfold(1, sum(self.reach) + 1, 1).sum(-1)

    def first(self, grad: Tensor) -> Tensor:
        return grad * self.power - self.x * self.sums(grad * self.x * self.slope, mirrored=True)

    def second(self, grad: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `first(grad)` along `v`, in `x` and in `grad`."""
        x, slope = self.x, self.slope
        along = self.sums(v * x)
        curve = grad * slope * (2 * self.scale * (self.beta + 1) * x * along / self.norm - v)
        dx = x * self.sums(curve, mirrored=True) - grad * slope * along - v * self.sums(grad * x * slope, mirrored=True)
        return dx, v * self.power - x * slope * along


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.size, ctx.numbers = inputs
    ctx.save_for_backward(*tensors)


def _lrn_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x,) = ctx.saved_tensors
    return gradient(x, grad, ctx.size, ctx.numbers), None, None


def _lrn_grad_backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
    x, grad = map(widened, ctx.saved_tensors)
    return *_Derivatives(x, ctx.size, *ctx.numbers).second(grad, widened(v)), None, None


torch.library.register_autograd(lrn, _lrn_backward, setup_context=_save_inputs)
torch.library.register_autograd(lrn_grad, _lrn_grad_backward, setup_context=_save_inputs)
