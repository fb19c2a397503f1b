"""LRN with PyTorch's arguments."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastnn._core.arguments import integer, real, shown
from fastnn.compat._errors import also
from fastnn.compat.torch import _cuda
from fastnn.compat.torch._bridge import check_floating, is_autocast
from fastnn.compat.torch._lrn_compiled import lrn_compiled
from fastnn.compat.torch._lrn_operators import lrn
from fastnn.compat.torch._routing import is_redirected

_LARGEST = sys.float_info.max


def local_response_norm(x: Any, size: Any, alpha: Any, beta: Any, k: Any) -> Tensor:
    if is_redirected(x, serves_cuda=True):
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
    if x.is_cuda and not _cuda.lrn_wins(x, size):
        return functional.local_response_norm(x, size, *numbers)
    if is_autocast(x) and (x.is_cuda or x.dim() > 3):  # where one of PyTorch's own steps is in float32
        x = x.float()
    if 0 in x.stride():  # which leaves the order of the result's axes open
        x = x.contiguous()
    return lrn_compiled(x, size, *numbers) if torch.compiler.is_compiling() else lrn(x, size, numbers)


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
