"""PyTorch's LRN and fractional max pooling, on fastnn's kernels. `accelerate(model)` swaps them into a model."""

import math
import warnings
from importlib.util import find_spec
from typing import Any, TypeVar

from fastnn._arguments import for_each_axis, integer, is_sequence, real, shown, truth
from fastnn.compat._extras import needing_extra

with needing_extra("torch"):
    import torch
    from torch import Tensor, nn

from fastnn.compat import _torch_ops

__all__ = [
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "LocalResponseNorm",
    "accelerate",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "local_response_norm",
]
_DEVICES = ("cpu", "cuda") if find_spec("cupy") and not torch.version.hip else ("cpu",)
_HALVES = (torch.float16, torch.bfloat16)
_DTYPES = (torch.float32, torch.float64, torch.float16, *[torch.bfloat16] * bool(find_spec("ml_dtypes")))
_Model = TypeVar("_Model", bound=nn.Module)


def _is_ours(x: Any) -> bool:
    """False wherever PyTorch records, transforms or redirects the call, or we have no kernel."""
    if torch.overrides.has_torch_function_unary(x) and type(x) not in (Tensor, nn.Parameter):
        return False
    if not isinstance(x, Tensor):
        raise TypeError(f"input is a {type(x).__name__}, but must be a tensor")
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
        return False
    if torch.autograd.forward_ad._current_level >= 0 or x.is_nested or x.layout != torch.strided:
        return False
    if not x.is_floating_point():
        raise TypeError(f"input has dtype {x.dtype}, but must be floating")
    return x.device.type in _DEVICES and x.dtype in _DTYPES


def _is_autocast(x: Tensor) -> bool:
    return x.dtype in _HALVES and torch.is_autocast_enabled(x.device.type)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """As `torch.nn.functional.local_response_norm`."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips a branch only for this condition alone)
        if _is_ours(input):
            return _lrn(input, size, alpha, beta, k)
    return nn.functional.local_response_norm(input, size, alpha, beta, k)


def _lrn(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    if x.dim() < 3:
        raise ValueError(f"input has shape {tuple(x.shape)}, but must have rank 3 or more")
    if not 1 <= integer("size", size) < 2**63:
        raise ValueError(f"size={shown(size)} must be from 1 to 2**63 - 1")
    if _is_autocast(x) and (x.is_cuda or x.dim() > 3):  # where one of PyTorch's own steps is in float32
        x = x.float()
    y: Tensor = _torch_ops.lrn(x, size, real("alpha", alpha), real("beta", beta), real("k", k))
    return y


def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """As `torch.nn.functional.fractional_max_pool2d`, with the same values and indices for the same samples."""
    return _pool(2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """As `torch.nn.functional.fractional_max_pool3d`, with the same values and indices for the same samples."""
    return _pool(3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


# TorchScript looks such functions up here, and so compiles PyTorch's in their place.
_scripted = torch._jit_internal.boolean_dispatched
_scripted[fractional_max_pool2d] = _scripted[nn.functional.fractional_max_pool2d]
_scripted[fractional_max_pool3d] = _scripted[nn.functional.fractional_max_pool3d]


def _each(name: str, value: Any, axes: int, check: Any) -> list[Any]:
    values = for_each_axis(name, tuple(value[:4]) if is_sequence(value) else value, axes)
    return [one if isinstance(one, torch.SymInt) else check(name, one) for one in values]


def _pool(axes: int, x: Tensor, kernel_size: Any, size: Any, ratio: Any, return_indices: bool, samples: Any) -> Any:
    if not _is_ours(x):
        own = nn.functional.fractional_max_pool2d if axes == 2 else nn.functional.fractional_max_pool3d
        return own(x, kernel_size, size, ratio, return_indices, _random_samples=samples)
    if x.dim() not in (axes + 1, axes + 2) or 0 in x.shape[-axes - 1 :]:
        raise ValueError(f"input has shape {tuple(x.shape)}, but must be [batch,] channels and {axes} non-empty axes")
    if size is None and ratio is None:
        raise ValueError("one of output_size and output_ratio must be given")
    lengths, window = x.shape[-axes:], _each("kernel_size", kernel_size, axes, integer)
    if math.prod(lengths) >= 2**31:
        raise ValueError(f"input has planes of shape {tuple(lengths)}, but they must have under 2**31 elements")
    return_indices = truth("return_indices", return_indices)
    if size is None:
        ratios = _each("output_ratio", ratio, axes, real)
        size = [int(n * r) if 0 < r <= 1 else 0 for n, r in zip(lengths, ratios, strict=True)]
    counts = _each("output_size", size, axes, integer)
    if not all(k >= 1 and 1 <= m <= n - k + 1 for n, k, m in zip(lengths, window, counts, strict=True)):
        raise ValueError(
            f"kernel_size={shown(window)} and an output of {shown(counts)} must be positive and fit {tuple(lengths)}"
        )

    batch = x if x.dim() == axes + 2 else x[None]
    samples = _samples(samples, batch, axes)
    if _is_autocast(x) and not x.is_cuda:
        batch, samples = batch.float(), samples.float()
    samples = samples.float() if x.is_cuda and x.dtype in _HALVES else samples
    samples = samples.flip(2) if axes == 2 else samples  # (W, H), but (T, H, W)
    starts = [_torch_ops.window_starts(samples[..., a : a + 1], lengths[a] - window[a], counts[a]) for a in range(axes)]
    y, indices = _torch_ops.plane_max(batch, torch.cat(starts, 2), window, counts)
    if x.dim() == axes + 1:
        y, indices = y[0], indices[0]
    return (y, indices) if return_indices else y


def _samples(given: Any, batch: Tensor, axes: int) -> Tensor:
    shape = (*batch.shape[:2], axes)
    if given is None:
        return torch.rand(shape, dtype=batch.dtype, device=batch.device)
    if not isinstance(given, Tensor) or given.device != batch.device:
        raise TypeError(f"_random_samples must be a tensor on the input's device, {batch.device}")
    if given.dtype != batch.dtype and not torch.is_autocast_enabled(batch.device.type):
        raise TypeError(f"_random_samples has dtype {given.dtype}, but must have the input's: {batch.dtype}")
    if given.dim() != 3 or given.shape[0] < shape[0] or given.shape[1:] != shape[1:]:
        raise ValueError(f"_random_samples has shape {tuple(given.shape)}, but must have {shape}, or a longer batch")
    return given.detach()[: shape[0]]


class LocalResponseNorm(nn.LocalResponseNorm):
    """As `torch.nn.LocalResponseNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)


# TorchScript needs these two without a return type, which depends on `return_indices`.
# mypy: allow-incomplete-defs, allow-untyped-defs
class FractionalMaxPool2d(nn.FractionalMaxPool2d):
    """As `torch.nn.FractionalMaxPool2d`."""

    def forward(self, input: Tensor):  # noqa: ANN201
        return fractional_max_pool2d(
            input,
            self.kernel_size,
            self.output_size,
            self.output_ratio,
            self.return_indices,
            _random_samples=self._random_samples,
        )


class FractionalMaxPool3d(nn.FractionalMaxPool3d):
    """As `torch.nn.FractionalMaxPool3d`."""

    def forward(self, input: Tensor):  # noqa: ANN201
        return fractional_max_pool3d(
            input,
            self.kernel_size,
            self.output_size,
            self.output_ratio,
            self.return_indices,
            _random_samples=self._random_samples,
        )


def accelerate(model: _Model) -> _Model:
    """Turns the model's LRN and fractional pooling layers into fastnn's, in place, and returns it.

    Only the layers' classes change, so hooks, sharing, training mode and the `state_dict` stay.
    Subclasses are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    ours = {layer.__base__: layer for layer in (LocalResponseNorm, FractionalMaxPool2d, FractionalMaxPool3d)}
    layers = [layer for layer in model.modules() if type(layer) in ours]
    for layer in layers:
        layer.__class__ = ours[type(layer)]
    if not layers:
        warnings.warn("accelerate found no LocalResponseNorm or FractionalMaxPool layer to swap", stacklevel=2)
    return model
