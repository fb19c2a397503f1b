"""When PyTorch's own code must serve a call."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import disable_saved_tensors_hooks

from fastnn import _gpu
from fastnn.compat.torch._bridge import HALVES, is_autocast, needs_gradient

_DTYPES = (torch.float32, torch.float64, *(HALVES if find_spec("ml_dtypes") else [torch.float16]))

# On an H200, a layer of AlexNet's training step costs the host 0.9 ms more and the GPU 87 ps an element less.
# That is even at 10 million elements; this is three times that, and just under the smallest layer that won.
_FEWEST_ON_CUDA = 1 << 25


def is_redirected(x: Any, *, serves_cuda: bool = False) -> bool:
    """True wherever PyTorch records, transforms or redirects the call, or we have no kernel."""
    if not isinstance(x, Tensor):
        return bool(torch.overrides.has_torch_function_unary(x))
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or _is_special(x) or _is_transformed(x):
        return True
    return not (x.is_cpu or (serves_cuda and x.is_cuda)) or (x.is_floating_point() and x.dtype not in _DTYPES)


def is_saved_by_hooks(x: Any) -> bool:
    """Hooks may change what is saved, and a checkpoint's expect the same tensors from a second run, whatever has
    happened in between. Only PyTorch's own code saves what they were written for."""
    if not needs_gradient(x) or torch.compiler.is_compiling():
        return False
    try:  # PyTorch has no public query, but refuses to disable hooks that are in use on this thread
        with disable_saved_tensors_hooks("they are in use"):
            return False
    except RuntimeError:
        return True


def is_backward_redirected(x: Tensor, grad: Tensor) -> bool:
    """True if the gradient may carry more than its numbers, such as a tangent, which our operators would drop."""
    return _is_special(grad) or _is_transformed(x)


def lrn_wins_on_cuda(x: Tensor, size: int) -> bool:
    """As far as it has been measured to. Pooling and fusing have not, so they stay with PyTorch there."""
    if torch.compiler.is_compiling():  # Inductor fuses LRN with its neighbours, and no such step has been timed
        return False
    if x.numel() < _FEWEST_ON_CUDA or size > 11 or not (x.dtype in (torch.float32, torch.float16) or is_autocast(x)):
        return False
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    return is_dense and not torch.version.hip and _gpu.is_usable(x.device.index)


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
