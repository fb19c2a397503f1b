"""Runs functions of arrays on PyTorch's tensors, as `torch.library` operators."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from fastnn._core.arguments import as_tuple
from fastnn._core.backend import Array
from fastnn._cpu.runtime import threads
from fastnn._devices import adopt
from fastnn._gpu import guests

HALVES = (torch.float16, torch.bfloat16)


def check_floating(x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"input is a {type(x).__name__}, but must be a tensor")
    if not x.is_floating_point():
        raise TypeError(f"input has dtype {x.dtype}, but must be floating")


def is_autocast(x: Tensor) -> bool:
    return x.dtype in HALVES and torch.is_autocast_enabled(x.device.type)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def like_input(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def is_observed(x: Tensor) -> bool:
    """Whether a compiler, a mode or a subclass may want to see each operator."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return type(x) not in (Tensor, nn.Parameter) or torch.overrides.has_torch_function_unary(x)


def viewed(tensor: Tensor) -> Array:
    """Through an alias, because PyTorch never again resizes a tensor that NumPy has seen."""
    alias = from_dlpack(to_dlpack(tensor.resolve_neg()))
    return alias.numpy() if alias.dtype != torch.bfloat16 else adopt("input", alias)[1]


def run(kernel: Callable[..., Any], *tensors: Tensor) -> None:
    """Calls it with the tensors as arrays, on PyTorch's threads or its current stream."""
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors[1:]):
        raise TypeError(f"the tensors are on {[str(tensor.device) for tensor in tensors]}, but must be on one device")
    if tensors[0].is_cuda:
        guests.run_for_pytorch(kernel, list(map(Tensor.resolve_neg, tensors)))
        return
    team_before = threads.set_team(torch.get_num_threads())
    try:
        kernel(*map(viewed, tensors))
    finally:
        threads.set_team(team_before)


class Operator:
    """As `torch.library.custom_op`, whose first call would spend over a second on importing the compiler."""

    def __init__(self, fake: Callable[..., Any], function: Callable[..., Any]) -> None:
        name, hidden = f"fastnn::{function.__name__}", cache(lambda: torch.compiler.disable(function))
        self.function: Any = lambda *given: (hidden() if "torch._dynamo" in sys.modules else function)(*given)
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(name, "default", self.function)
        torch.library.register_fake(name, fake)
        self.registered = getattr(torch.ops.fastnn, function.__name__).default

    def __call__(self, *inputs: Any) -> Any:
        return self.registered(*inputs)

    def directly(self, x: Tensor, *others: Any) -> Any:
        """Past the dispatcher if nobody can tell, since that takes longer than a small kernel."""
        if is_observed(x):
            return self.registered(x, *others)
        return (self.recorded if needs_gradient(x) else self.function)(x, *others)

    def for_gradient(self, grad: Tensor) -> Callable[..., Any]:
        """`directly`, unless the gradient has a graph, or no memory of its own: a batch of them, or implicit zeros."""
        try:
            is_plain = not (is_observed(grad) or needs_gradient(grad)) and grad.data_ptr()
        except RuntimeError:
            is_plain = False
        return self.directly if is_plain else self.registered

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        def forward(ctx: Any, *inputs: Any) -> Any:
            save(ctx, inputs, output := self.function(*inputs))
            return output

        torch.library.register_autograd(self.registered, backward, setup_context=save)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.recorded = type(self.registered.name(), (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Operator]:
    return partial(Operator, fake)


def backward_of(operator: Operator) -> Callable[[Callable[..., Any]], Any]:
    """For a function of the result's gradient and of the operator's arguments, which start with its tensors."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(one for one in inputs if isinstance(one, Tensor)))
        ctx.options, ctx.arity = [one for one in inputs if not isinstance(one, Tensor)], len(inputs)

    def register(function: Callable[..., Any]) -> Any:
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            gradients = as_tuple(function(grad, *ctx.saved_tensors, *ctx.options))
            return *gradients, *[None] * (ctx.arity - len(gradients))

        operator.differentiate(save, backward)
        return function

    return register
