"""Which layers can run as one epilogue. It is decided in each call, since layers and hooks come and go."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module

from fastnn.compat.torch import _lrn
from fastnn.compat.torch._bridge import is_autocast, is_redirected
from fastnn.compat.torch._epilogue import epilogue

ACTIVATIONS = (nn.ReLU, nn.LeakyReLU)
_FEWEST_ELEMENTS = 1 << 16  # below which PyTorch's pooling is done before our operator has started
_SMALLEST_PLANE = 16
_NEW_RESULTS = (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.GroupNorm, nn.Linear)


def windows_of(pool: Any) -> tuple[list[int], bool] | None:
    """The strides, and whether neighbours overlap; unless regions cannot express the layer."""
    given = [pool.kernel_size, pool.stride or pool.kernel_size, pool.padding, pool.dilation]
    pairs = [list(one) * (3 - len(one)) if isinstance(one, (tuple, list)) else [one, one] for one in given]
    if pool.return_indices or not all(len(pair) == 2 and type(pair[0]) is type(pair[1]) is int for pair in pairs):
        return None
    kernel, stride, padding, dilation = pairs
    overlap = kernel[0] - stride[0]
    is_plain = padding == [0, 0] and dilation == [1, 1] and min(stride) > 0
    return (stride, overlap == 1) if is_plain and overlap in (0, 1) and kernel[1] - stride[1] == overlap else None


def _is_quick_in_pytorch(x: Tensor) -> bool:
    """Its pooling, which is vectorised across the channels if those are last."""
    return bool(x.numel() < _FEWEST_ELEMENTS or x.shape[-2] * x.shape[-1] < _SMALLEST_PLANE or x.stride(-1) != 1)


def fused(x: Any, activation: Any, norm: Any, pool: Any) -> Tensor | None:
    """The result of those layers that are not None, or None if they should run by themselves."""
    if is_redirected(x) or not (isinstance(x, Tensor) and x.is_floating_point() and x.numel() > 0):
        return None
    if x.dim() not in (3, 4) or (_is_quick_in_pytorch(x) if norm is None else x.dim() == 3):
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
    windows = ([], False) if pool is None else windows_of(pool)
    if windows is None:
        return None
    stride, overlapping = windows
    if stride and (x.shape[-2] < stride[0] + overlapping or x.shape[-1] < stride[1] + overlapping):
        return None
    if norm is not None and is_autocast(x):  # as PyTorch's LRN does
        x = x.float()
    return epilogue(
        x, stride, overlapping, pool is not None and bool(pool.ceil_mode), size, _lrn.in_a_tensor(slope, *numbers)
    )


def _is_unwatched(layer: nn.Module) -> bool:
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return not has_hooks and "forward" not in layer.__dict__


def _needs_own_input(activation: Any, x: Any) -> bool:
    """In place, it must change what others hold. And a ReLU saves its result, so others may change its input."""
    return bool(activation.inplace or (isinstance(x, Tensor) and x.requires_grad and not x.is_leaf))


def run_in_turn(layers: list[nn.Module], x: Any, norm_type: type, pool_type: type) -> Any:
    start, is_watched = 0, module._has_any_global_hook()
    while start < len(layers):
        end, group = start, []
        for kinds in (ACTIVATIONS, (norm_type,), (pool_type,)):
            fits = end < len(layers) and type(layers[end]) in kinds and _is_unwatched(layers[end]) and not is_watched
            group.append(layers[end] if fits else None)
            end += 1 if fits else 0
        is_private = start > 0 and type(layers[start - 1]) in _NEW_RESULTS and _is_unwatched(layers[start - 1])
        is_needed_alone = group[0] is not None and not is_private and _needs_own_input(group[0], x)
        y = fused(x, *group) if end - start > 1 and not is_needed_alone else None
        x, start = (layers[start](x), start + 1) if y is None else (y, end)
    return x
