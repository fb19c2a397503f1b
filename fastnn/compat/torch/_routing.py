"""When PyTorch's own code must serve a call."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import disable_saved_tensors_hooks

from fastnn import _gpu
from fastnn.compat.torch._bridge import HALVES, needs_gradient

_DTYPES = (torch.float32, torch.float64, *(HALVES if find_spec("ml_dtypes") else [torch.float16]))

# In bytes. Below these, the host sets the pace of a training step on an H100, and gains nothing or loses.
_FEWEST_ON_CUDA = {"lrn": 16 << 20, "lrn and pool": 64 << 20, "pool": 256 << 20}
_CUPY_HAS_BFLOAT16 = np.lib.NumpyVersion(np.__version__) >= "2.1.2"
_DTYPES_ON_CUDA = (torch.float32, *(HALVES if _CUPY_HAS_BFLOAT16 else [torch.float16]))


def is_redirected(x: Any, steps: str | None = None) -> bool:
    """True wherever PyTorch records, transforms or redirects the call, or we have no kernel.

    On CUDA we serve only some `steps`, on large inputs. The host often sets the pace there, so that is asked early.
    """
    if not isinstance(x, Tensor):
        return bool(torch.overrides.has_torch_function_unary(x))
    if torch.jit.is_tracing():
        return True
    # Inductor fuses these steps with their neighbours, and has not been timed so on CUDA.
    if x.is_cuda and (not steps or torch.compiler.is_compiling() or x.numel() * x.itemsize < _FEWEST_ON_CUDA[steps]):
        return True
    if torch.compiler.is_exporting() or is_special(x) or _is_transformed(x):
        return True
    return not (x.is_cpu or x.is_cuda) or (x.is_floating_point() and x.dtype not in _DTYPES)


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
    return is_special(grad) or _is_transformed(x)


def wins_on_cuda(x: Tensor, size: int, alpha: float, beta: float, k: float) -> bool:
    """As far as timings show. Without LRN, `size` is 0."""
    if size and not (size <= 11 and 1e-3 <= beta <= 2 and 1e-9 <= min(alpha, k) <= max(alpha, k) <= 1e9):
        return False  # other constants may take a general kernel
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    return is_dense and x.dtype in _DTYPES_ON_CUDA and not torch.version.hip and _gpu.is_usable(x.device.index)


def is_special(x: Tensor) -> bool:
    if x.is_nested or x.layout != torch.strided:
        return True
    if type(x) in (Tensor, nn.Parameter):
        return False
    wraps_others = hasattr(x, "__tensor_flatten__")
    return wraps_others or torch.overrides.has_torch_function_unary(x)


def _is_transformed(x: Tensor) -> bool:
    """Inside `torch.func`, or in forward mode: there the primal is a view, whichever tensor has the tangent."""
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(x).primal is not x
