"""LRN on the CPU under `torch.compile`, where alpha, beta and k may change from call to call.

An operator's plain numbers are constants of the graph, so each new value would compile it again. Those that the
compiler has made symbolic travel in a tensor. The others must not, since hooks could round it once it is saved.
"""

from typing import Any

import torch
from torch import Tensor

from fastnn.compat.torch._bridge import like_input, operator
from fastnn.compat.torch._lrn_operators import lrn, lrn_grad


@operator(fake=like_input)
def varying_lrn(x: Tensor, size: int, numbers: Tensor) -> Tensor:
    return lrn(x, size, numbers.tolist())


@operator(fake=like_input)
def varying_lrn_grad(x: Tensor, grad: Tensor, size: int, numbers: Tensor) -> Tensor:
    return lrn_grad(x, grad, size, numbers.tolist())


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.size, numbers = inputs
    ctx.save_for_backward(x, numbers)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, numbers = ctx.saved_tensors
    return varying_lrn_grad(x, grad, ctx.size, numbers), None, None


def _choose_operator(x: Tensor, size: int, *numbers: float | torch.SymFloat) -> Tensor:
    if all(isinstance(number, int | float) for number in numbers):
        return lrn(x, size, list(numbers))
    one = x.new_ones((), dtype=torch.float64)
    return varying_lrn(x, size, torch.stack([one * number for number in numbers]))


torch.library.register_autograd(varying_lrn, _backward, setup_context=_save_inputs)

# A composite operator, because only inside one can Python tell a symbolic number from a float.
torch.library.define(
    "fastnn::lrn_compiled",
    "(Tensor x, SymInt size, Scalar alpha, Scalar beta, Scalar k) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl("fastnn::lrn_compiled", "CompositeImplicitAutograd", _choose_operator)
lrn_compiled = torch.ops.fastnn.lrn_compiled.default
