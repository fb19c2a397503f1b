"""The type of an array picks the back end."""

import sys
from typing import Any

import numpy as np

from fastnn._backend import Array, Backend, Executor
from fastnn._cpu import CPU

_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # plain and pinned memory; device and managed memory

# By the exact type of an array. A library's entry is made when its first array arrives.
BACKENDS: dict[type, Backend] = {np.ndarray: CPU}


def adopt(name: str, value: Any) -> tuple[Executor, Array]:
    """The back end for an argument, and the argument as one of its arrays: a view, where that is possible."""
    backend: Executor | None = BACKENDS.get(type(value))
    if backend is not None:
        return backend, value
    if "dask.array" in sys.modules and isinstance(value, sys.modules["dask.array"].Array):
        from fastnn import _dask

        return _dask.adopt(name, value)
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if getattr(value, "requires_grad", False) is True:
        raise TypeError(f"{name} requires a gradient, which would be lost; use fastnn.compat.torch, or {name}.detach()")
    if hasattr(value, "is_cuda") and str(value.dtype) == "torch.bfloat16":  # which PyTorch will not hand over
        backend, bits = adopt(name, value.view(sys.modules["torch"].int16))
        return backend, bits.view(_bfloat16(name))
    if not isinstance(value, np.ndarray) and _is_on_cuda(name, value):
        return _cuda_array(name, value)
    return CPU, _host_array(name, value)


def adopt_pair(name: str, value: Any, other_name: str, other: Any) -> tuple[Executor, Array, Array]:
    """A Python list follows the other operand, and any array a Dask one. The back end takes it over."""
    (backend, array), (other_backend, other_array) = adopt(name, value), adopt(other_name, other)
    if backend is other_backend or backend.is_lazy or isinstance(other, list | tuple):
        return backend, array, other_array
    if other_backend.is_lazy or isinstance(value, list | tuple):
        return other_backend, array, other_array
    raise TypeError(
        f"{name} is for the {backend.name} back end and {other_name} for {other_backend.name}'s, "
        "but they must be on one device"
    )


def _bfloat16(name: str) -> Any:
    try:
        from ml_dtypes import bfloat16
    except ImportError as error:
        raise TypeError(f"{name} is bfloat16, which needs ml_dtypes: install the extra `bfloat16`") from error
    return bfloat16


def _is_on_cuda(name: str, value: Any) -> bool:
    if not hasattr(value, "__dlpack_device__"):
        return hasattr(value, "__cuda_array_interface__")
    try:
        device = value.__dlpack_device__()[0]
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} that does not say where it is: {error}") from error
    if device not in _DLPACK_HOST + _DLPACK_CUDA:
        raise TypeError(f"{name} is on a device of DLPack type {int(device)}, but must be on the host or a CUDA GPU")
    return device in _DLPACK_CUDA


def _cuda_array(name: str, value: Any) -> tuple[Executor, Array]:
    from fastnn import _gpu

    try:
        backend = _gpu.cupy_backend()
    except ImportError as error:
        raise TypeError(f"{name} is a CUDA array, but {_gpu.describe()}") from error
    BACKENDS[backend.array_type] = backend
    return backend, value if isinstance(value, backend.array_type) else backend.driver.view(value)


def _host_array(name: str, value: Any) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (RuntimeError, BufferError, TypeError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} that cannot be viewed as an array: {error}") from error
    except ValueError as error:
        raise ValueError(f"{name} cannot be made an array: {error}") from error
