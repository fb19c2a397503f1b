"""Which layers can run as one epilogue. It is decided in each call, since layers and hooks come and go."""

import sys
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module

from fastnn.compat.torch import _lrn
from fastnn.compat.torch._bridge import is_autocast, is_observed, needs_gradient
from fastnn.compat.torch._epilogue import covers, epilogue, pooled_lengths
from fastnn.compat.torch._routing import is_redirected, is_saved_by_hooks, is_special, wins_on_cuda

ACTIVATIONS = (nn.ReLU, nn.LeakyReLU)
# The thousands of elements below which separate layers are done before our operators have made up for their later
# start: in inference and in training, and then both with channels last, across which PyTorch's pooling is vectorised.
_FEWEST_ON_CPU = {
    # activation, LRN, pool
    (True, True, False): ((1000, 8000), (1000, 8000)),
    (True, True, True): ((30, 60), (250, 2000)),
    (False, True, True): ((30, 60), (1000, 8000)),
    (True, False, True): ((60, 130), (1000, 6000)),
    (False, False, True): ((60, 130), (2000, 6000)),
}
_FEW_CHANNELS, _FEW_PIXELS = 32, 16
_NEW_RESULTS = (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.GroupNorm, nn.Linear)


def _pair(option: Any) -> list[Any]:
    values = list(option) if isinstance(option, (tuple, list)) else [option]
    return values * 2 if len(values) == 1 else values


def _geometry(pool: Any) -> tuple[list[Any], ...]:
    return _pair(pool.kernel_size), _pair(pool.stride or pool.kernel_size), _pair(pool.padding), _pair(pool.dilation)


def obstacle(pool: Any) -> str | None:
    """Why regions cannot express a `MaxPool2d`, if they cannot."""
    window, stride, padding, dilation = options = _geometry(pool)
    if not all(len(pair) == 2 and type(pair[0]) is type(pair[1]) is int for pair in options):
        return "has an option that is not one or two Python integers"
    if pool.return_indices:
        return "returns indices"
    if dilation != [1, 1]:
        return "has dilation"
    if min(stride) < 1 or window not in (stride, [step + 1 for step in stride]):
        return "has a window that is neither its stride nor one more on both axes"
    if not all(0 <= padding[axis] <= min(window[axis] // 2, stride[axis] - 1) for axis in (0, 1)):
        return "has padding that is not below its stride and at most half its window"
    return None


def _is_quicker_apart(x: Tensor, steps: tuple[bool, bool, bool]) -> bool:
    """It is asked first, since small layers would notice the time that the other questions take."""
    if torch.jit.is_tracing() or is_special(x) or x.dim() < 3:  # whose sizes may not be plain numbers
        return True
    size: int = x.numel()
    is_last, trains = bool(x.stride(-1) != 1), needs_gradient(x)
    fewest = 1000 * _FEWEST_ON_CPU[steps][is_last][trains]
    if size < fewest or not is_last:
        return size < fewest
    if steps[1]:
        return trains and x.shape[1] < _FEW_CHANNELS and size < 4 * fewest
    return bool(x.shape[-2] * x.shape[-1] < _FEW_PIXELS)


def fused(x: Any, activation: Any, norm: Any, pool: Any) -> Tensor | None:
    """The result of those layers that are not None, or None if they should run apart."""
    if not isinstance(x, Tensor) or torch.compiler.is_compiling():  # which fuses by itself
        return None
    if x.is_cpu and _is_quicker_apart(x, (activation is not None, norm is not None, pool is not None)):
        return None
    if is_redirected(x, "lrn and pool" if norm else "pool" if activation else None) or is_saved_by_hooks(x):
        return None
    if not (x.is_floating_point() and x.numel() and x.dim() in ((4,) if norm else (3, 4))):
        return None
    slope = 1.0 if activation is None else getattr(activation, "negative_slope", 0.0)
    if not (isinstance(slope, (int, float)) and 0 <= slope <= sys.float_info.max) or 0 in x.stride():
        return None
    try:
        size, *numbers = (
            (0, 0.0, 0.0, 0.0) if norm is None else _lrn.checked(x, norm.size, norm.alpha, norm.beta, norm.k)
        )
    except (TypeError, ValueError):
        return None
    pooling = []
    if pool is not None:
        if obstacle(pool):
            return None
        window, stride, padding, _ = _geometry(pool)
        pooling = [*stride, *padding, window[0] - stride[0], 1 if pool.ceil_mode else 0]
        if min(pooled_lengths(x.shape, pooling)) < 1:
            return None
    if x.is_cuda:  # The blocks that were timed end in windows at a stride of 2, which leave no part of a plane out.
        is_usual = x.dim() == 4 and pooling[:2] == [2, 2]
        if not (is_usual and wins_on_cuda(x, size, *numbers) and covers(x.shape, pooling)):
            return None
    if norm is not None and is_autocast(x):  # as PyTorch's LRN does
        x = x.float()
    finds_winners = needs_gradient(x) or is_observed(x)  # a recorded call may be differentiated later
    return epilogue.directly(x, pooling, size, [slope, *numbers], finds_winners)[0]


def _has_global_hooks() -> bool:
    forward = module._global_forward_hooks or module._global_forward_pre_hooks
    return bool(forward or module._global_backward_hooks or module._global_backward_pre_hooks)


def _is_unwatched(layer: nn.Module) -> bool:
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return not has_hooks and "forward" not in layer.__dict__


def _needs_own_input(activation: Any, norm: Any, x: Any) -> bool:
    """In place, it must change what others hold. And others may change a ReLU's input, which we save for LRN."""
    return bool(activation.inplace or (norm is not None and needs_gradient(x)))


def _group_at(layers: list[nn.Module], start: int, x: Any, norm_type: type, pool_type: type) -> list[Any]:
    """An activation, an LRN and a pool, or None for each that is missing or must run by itself."""
    end, group = start, []
    for kinds in (ACTIVATIONS, (norm_type,), (pool_type,)):
        fits = end < len(layers) and type(layers[end]) in kinds and _is_unwatched(layers[end])
        group.append(layers[end] if fits else None)
        end += 1 if fits else 0
    if end - start < 2 or _has_global_hooks():
        return []
    if group[0] is None or not _needs_own_input(group[0], group[1], x):
        return group
    is_private = start > 0 and type(layers[start - 1]) in _NEW_RESULTS and _is_unwatched(layers[start - 1])
    return group if is_private else []


def run_in_turn(layers: list[nn.Module], x: Any, norm_type: type, pool_type: type) -> Any:
    end = 0
    for start, (first, second) in enumerate(pairwise([*map(type, layers), None])):
        if start < end:
            continue
        is_pair = second in (norm_type, pool_type) and first in (*ACTIVATIONS, norm_type)
        group = _group_at(layers, start, x, norm_type, pool_type) if is_pair else []
        if group and (y := fused(x, *group)) is not None:
            x, end = y, start + len(group) - group.count(None)
        else:
            x = layers[start](x)
    return x
