"""LRN as operators that are differentiable to any order. `numbers` holds alpha, beta and k."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fastnn
from fastnn._core.arguments import integer, real, shown
from fastnn.compat._errors import also
from fastnn.compat.torch._bridge import backward_of, check_floating, is_autocast, like_input, operator, run, widened
from fastnn.compat.torch._routing import is_backward_redirected, is_redirected, is_saved_by_hooks, wins_on_cuda

_LARGEST = sys.float_info.max


def local_response_norm(x: Any, size: Any, alpha: Any, beta: Any, k: Any) -> Tensor:
    if is_redirected(x, "lrn") or is_saved_by_hooks(x):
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
    if x.is_cuda and not wins_on_cuda(x, size, *numbers):
        return functional.local_response_norm(x, size, *numbers)
    if is_autocast(x) and (x.is_cuda or x.dim() > 3):  # where one of PyTorch's own steps is in float32
        x = x.float()
    if 0 in x.stride():  # which leaves the order of the result's axes open
        x = x.contiguous()
    return _lrn_compiled(x, size, *numbers) if torch.compiler.is_compiling() else lrn.directly(x, size, numbers)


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


@backward_of(lrn)
def gradient(grad: Tensor, x: Tensor, size: int, numbers: list[float]) -> Tensor:
    if is_backward_redirected(x, grad):
        return _Derivatives(widened(x), size, *numbers).first(widened(grad)).to(x.dtype)
    return lrn_grad.for_gradient(grad)(x, grad, size, numbers)


@backward_of(lrn_grad)
def _second_gradients(v: Tensor, x: Tensor, grad: Tensor, size: int, numbers: list[float]) -> tuple[Tensor, Tensor]:
    return _Derivatives(widened(x), size, *numbers).second(widened(grad), widened(v))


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


def _choose_operator(x: Tensor, size: int, *numbers: float | torch.SymFloat) -> Tensor:
    """An operator's plain numbers are constants of the graph, so each new value would compile it again. Those that the
    compiler has made symbolic travel in a tensor. The others must not, since hooks could round it once it is saved."""
    if all(isinstance(number, int | float) for number in numbers):
        return lrn(x, size, list(numbers))
    one = x.new_ones((), dtype=torch.float64)
    return varying_lrn(x, torch.stack([one * number for number in numbers]), size)


@operator(fake=like_input)
def varying_lrn(x: Tensor, numbers: Tensor, size: int) -> Tensor:
    return lrn(x, size, numbers.tolist())


@backward_of(varying_lrn)
@operator(fake=lambda grad, x, *_: torch.empty_like(x))
def varying_lrn_grad(grad: Tensor, x: Tensor, numbers: Tensor, size: int) -> Tensor:
    return lrn_grad(x, grad, size, numbers.tolist())


# A composite operator, because only inside one can Python tell a symbolic number from a float.
_SCHEMA = "(Tensor x, SymInt size, Scalar alpha, Scalar beta, Scalar k) -> Tensor"
torch.library.define("fastnn::lrn_compiled", _SCHEMA, tags=torch.Tag.pt2_compliant_tag)
torch.library.impl("fastnn::lrn_compiled", "CompositeImplicitAutograd", _choose_operator)
_lrn_compiled = torch.ops.fastnn.lrn_compiled.default
