"""When PyTorch's own code must serve a call."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import disable_saved_tensors_hooks

_DTYPES = (torch.float32, torch.float64, torch.float16, *[torch.bfloat16] * bool(find_spec("ml_dtypes")))


def is_redirected(x: Any, *, serves_cuda: bool = False) -> bool:
    """True wherever PyTorch records, transforms or redirects the call, or we have no kernel."""
    if not isinstance(x, Tensor):
        return bool(torch.overrides.has_torch_function_unary(x))
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or _is_special(x) or _is_transformed(x):
        return True
    if not (x.is_cpu or (serves_cuda and x.is_cuda)) or (x.is_floating_point() and x.dtype not in _DTYPES):
        return True
    # Hooks may change what is saved, and a checkpoint's expect the same tensors from a second run, whatever has
    # happened in between. Only PyTorch's own code saves what they were written for.
    return needs_gradient(x) and not torch.compiler.is_compiling() and _has_saved_tensors_hooks()


def is_backward_redirected(x: Tensor, grad: Tensor) -> bool:
    """True if the gradient may carry more than its numbers, such as a tangent, which our operators would drop."""
    return _is_special(grad) or _is_transformed(x)


def needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def _is_special(x: Tensor) -> bool:
    if x.is_nested or x.layout != torch.strided:
        return True
    if type(x) in (Tensor, nn.Parameter):
        return False
    wraps_others = hasattr(x, "__tensor_flatten__")
    return wraps_others or torch.overrides.has_torch_function_unary(x)


def _is_transformed(x: Tensor) -> bool:
    """Inside `torch.func`, or in forward mode: there the primal is a view, whichever tensor has the tangent."""
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(x).primal is not x


def _has_saved_tensors_hooks() -> bool:
    """PyTorch has no public query, but refuses to disable hooks that are in use on this thread."""
    try:
        with disable_saved_tensors_hooks("they are in use"):
            return False
    except RuntimeError:
        return True
