"""PyTorch's LRN and max pooling, on fastnn's kernels. `accelerate(model)` swaps them into a model."""

import warnings
from collections import defaultdict
from itertools import pairwise, product
from typing import Any, TypeVar

from fastnn._core.arguments import flag
from fastnn.compat._errors import needing_extra

with needing_extra("torch"):
    import torch
    from torch import Tensor, nn

from fastnn.compat.torch import _fusion, _lrn, _pooling

__all__ = [
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "LocalResponseNorm",
    "accelerate",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "local_response_norm",
]
_Model = TypeVar("_Model", bound=nn.Module)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """As `torch.nn.functional.local_response_norm`.

    Examples
    --------
    >>> import torch
    >>> from fastnn.compat.torch import local_response_norm
    >>> local_response_norm(torch.tensor([[[3.0], [4.0]]]), 3, alpha=3, beta=0.5, k=0).flatten()
    tensor([0.6000, 0.8000])
    """
    if not torch.jit.is_scripting():
        return _lrn.local_response_norm(input, size, alpha, beta, k)
    return nn.functional.local_response_norm(input, size, alpha, beta, k)


def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """As `torch.nn.functional.fractional_max_pool2d`, with the same values and indices for the same samples.

    Examples
    --------
    >>> import torch
    >>> from fastnn.compat.torch import fractional_max_pool2d
    >>> fractional_max_pool2d(torch.rand(1, 16, 9, 9), 2, output_size=6).shape
    torch.Size([1, 16, 6, 6])
    """
    return _pooling.pool(2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """As `torch.nn.functional.fractional_max_pool3d`, with the same values and indices for the same samples.

    Examples
    --------
    >>> import torch
    >>> from fastnn.compat.torch import fractional_max_pool3d
    >>> fractional_max_pool3d(torch.rand(1, 4, 9, 9, 9), 2, output_size=6).shape
    torch.Size([1, 4, 6, 6, 6])
    """
    return _pooling.pool(3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


# TorchScript looks such functions up here, and so compiles PyTorch's in their place.
_scripted = torch._jit_internal.boolean_dispatched
_scripted[fractional_max_pool2d] = _scripted[nn.functional.fractional_max_pool2d]
_scripted[fractional_max_pool3d] = _scripted[nn.functional.fractional_max_pool3d]


def _in_pytorchs_strides(layer: Any, x: Any) -> Any:
    """PyTorch's pooling is always contiguous, and a model that was written for it may `view` the result."""
    return x.contiguous() if layer._is_swapped and isinstance(x, Tensor) and x.is_cpu else x


class LocalResponseNorm(nn.LocalResponseNorm):
    """As `torch.nn.LocalResponseNorm`.

    Examples
    --------
    >>> import torch
    >>> from fastnn.compat.torch import LocalResponseNorm
    >>> LocalResponseNorm(3, alpha=3, beta=0.5, k=0)(torch.tensor([[[3.0], [4.0]]])).flatten()
    tensor([0.6000, 0.8000])
    """

    def forward(self, input: Tensor) -> Tensor:
        """Normalises across axis 1."""
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)


# TorchScript needs these two without a return type, which depends on `return_indices`.
# mypy: allow-incomplete-defs, allow-untyped-defs
class FractionalMaxPool2d(nn.FractionalMaxPool2d):
    """As `torch.nn.FractionalMaxPool2d`.

    Examples
    --------
    >>> import torch
    >>> from fastnn.compat.torch import FractionalMaxPool2d
    >>> FractionalMaxPool2d(2, output_ratio=0.7)(torch.rand(1, 16, 9, 9)).shape
    torch.Size([1, 16, 6, 6])
    """

    _is_swapped = False

    def forward(self, input: Tensor):  # noqa: ANN201
        """The maxima, and with `return_indices` also their indices."""
        if not torch.jit.is_scripting():
            input = _in_pytorchs_strides(self, input)
        return fractional_max_pool2d(
            input, self.kernel_size, self.output_size, self.output_ratio, self.return_indices, self._random_samples
        )


class FractionalMaxPool3d(nn.FractionalMaxPool3d):
    """As `torch.nn.FractionalMaxPool3d`.

    Examples
    --------
    >>> import torch
    >>> from fastnn.compat.torch import FractionalMaxPool3d
    >>> FractionalMaxPool3d(2, output_ratio=0.7)(torch.rand(1, 4, 9, 9, 9)).shape
    torch.Size([1, 4, 6, 6, 6])
    """

    _is_swapped = False

    def forward(self, input: Tensor):  # noqa: ANN201
        """The maxima, and with `return_indices` also their indices."""
        if not torch.jit.is_scripting():
            input = _in_pytorchs_strides(self, input)
        return fractional_max_pool3d(
            input, self.kernel_size, self.output_size, self.output_ratio, self.return_indices, self._random_samples
        )


# Saved models name the next two, so they stay here.
class _MaxPool2d(nn.MaxPool2d):
    def forward(self, input: Tensor):  # noqa: ANN202
        if not torch.jit.is_scripting():
            pooled = _fusion.fused(input, None, None, self)
            return super().forward(input) if pooled is None else pooled
        return nn.functional.max_pool2d(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class _Sequential(nn.Sequential):
    def forward(self, input):  # noqa: ANN001, ANN202
        if not torch.jit.is_scripting():
            return _fusion.run_in_turn(list(self), input, LocalResponseNorm, _MaxPool2d)
        for layer in self:
            input = layer(input)
        return input


_OURS = (LocalResponseNorm, FractionalMaxPool2d, FractionalMaxPool3d, _MaxPool2d)
_SWAPS = {ours.__base__: ours for ours in _OURS}
_PAIRS = [*product(_fusion.ACTIVATIONS, (LocalResponseNorm, _MaxPool2d)), (LocalResponseNorm, _MaxPool2d)]  # that fuse


def _why_left_alone(layer: nn.Module, fuse: bool) -> str | None:
    """Of a layer of a kind that we have."""
    if type(layer) not in _SWAPS:
        return f"{type(layer).__name__} is a subclass, whose forward may differ"
    if type(layer) is nn.MaxPool2d and ((obstacle := _fusion.obstacle(layer)) or not fuse):
        return f"a MaxPool2d {obstacle or 'needs fuse=True'}"
    return None


def _warning(model: nn.Module, fuse: bool) -> str | None:
    has_ours, names = any(isinstance(layer, _OURS) for layer in model.modules()), defaultdict(list)
    for name, layer in model.named_modules():
        is_wanted = fuse or not has_ours or not isinstance(layer, nn.MaxPool2d)
        if is_wanted and isinstance(layer, tuple(_SWAPS)) and not isinstance(layer, _OURS):
            names[_why_left_alone(layer, fuse)].append(name or "the model")
    reasons = "; ".join(f"{reason} ({', '.join(where)})" for reason, where in names.items())
    if has_ours:
        return reasons and f"accelerate left some layers to PyTorch: {reasons}"
    kinds = f"LocalResponseNorm{', MaxPool2d' if fuse else ''} or FractionalMaxPool"
    found = f"no layer that it can swap: {reasons}" if reasons else f"no {kinds} layer to swap"
    return (
        f"accelerate found {found}. "
        "A call of F.local_response_norm must be changed to fastnn.compat.torch.local_response_norm"
    )


def accelerate(model: _Model, *, fuse: bool = False) -> _Model:
    """Turns the model's LRN and fractional pooling layers into fastnn's, in place, and returns it.

    With `fuse`, it also swaps each `MaxPool2d` that regions can express, and a `Sequential` runs neighbouring
    `ReLU` or `LeakyReLU`, `LocalResponseNorm` and `MaxPool2d` layers as one `fastnn.epilogue`.

    Only the layers' classes change, so hooks, sharing, training mode and the `state_dict` stay.
    Subclasses are left alone, and so is a `forward` that calls `torch.nn.functional` itself.
    A warning names each layer of those kinds that is left alone, and says why.
    A swapped layer still runs PyTorch's own code wherever ours would be slower, or could give another result.

    Examples
    --------
    >>> from torch import nn, ones
    >>> from fastnn.compat.torch import accelerate
    >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2))
    >>> accelerate(model, fuse=True)(ones(1, 3, 11, 11)).shape
    torch.Size([1, 16, 4, 4])
    >>> type(model[2])
    <class 'fastnn.compat.torch.LocalResponseNorm'>
    """
    fuse = flag("fuse", fuse)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    for layer in model.modules():
        if type(layer) in _SWAPS and not _why_left_alone(layer, fuse):
            layer.__class__, layer._is_swapped = _SWAPS[type(layer)], True
    for layers in model.modules():
        if fuse and type(layers) is nn.Sequential and any(pair in _PAIRS for pair in pairwise(map(type, layers))):
            layers.__class__ = _Sequential
    if warning := _warning(model, fuse):
        warnings.warn(warning, stacklevel=2)
    return model
