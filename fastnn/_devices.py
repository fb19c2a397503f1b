"""The type of an array picks the back end."""

import sys
from typing import Any

import numpy as np

from fastnn._core.backend import Array, Backend
from fastnn._core.meaning import converting, is_chunked, is_masked
from fastnn._cpu import CpuBackend
from fastnn._ops.call import Inputs, Operation, Options
from fastnn._ops.execution import CACHE, Cache

_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # plain and pinned memory; device and managed memory

# By the exact type of an array. A library's entry is made when its first array arrives.
BACKENDS: dict[type, Backend] = {np.ndarray: CpuBackend()}


def run(operation: Operation, inputs: Inputs, options: Options, out: Any = None, cache: Cache = CACHE) -> Any:
    """A call on plain operands in memory, whose arguments are parsed."""
    backend, arrays = BACKENDS[np.ndarray], tuple(inputs.values())
    if any(type(one) is not np.ndarray for one in arrays):
        backend, arrays = adopt_all(tuple(inputs), arrays)
    return cache.run(backend, operation.taking(*inputs), arrays, options, out, True)


def adopt(name: str, value: Any) -> tuple[Backend, Array]:
    """The back end for a plain operand, and the operand as one of its arrays: a view, where that is possible."""
    if type(value) in BACKENDS:
        return BACKENDS[type(value)], value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.resolve_conj().resolve_neg()  # a view may only note that its values are to be negated
        if value.is_cuda and not torch.version.hip:
            return _cuda_array(name, value)
        if value.dtype == torch.bfloat16 and value.layout == torch.strided:  # which PyTorch will not hand over
            backend, bits = adopt(name, value.view(torch.int16))
            return backend, bits.view(_bfloat16(name))
        if value.is_cpu:
            return BACKENDS[np.ndarray], _host_array(name, value)
    if not isinstance(value, np.ndarray) and _is_on_cuda(name, value):
        return _cuda_array(name, value)
    return BACKENDS[np.ndarray], _host_array(name, value)


def adopt_all(names: tuple[str, ...], values: tuple[Any, ...]) -> tuple[Backend, tuple[Array, ...]]:
    """Python's lists and numbers follow the other operands, whose back end takes them over."""
    backends, arrays = zip(*map(adopt, names, values), strict=True)
    fixed = [number for number, value in enumerate(values) if not isinstance(value, list | tuple | int | float)] or [0]
    for number in fixed:
        if backends[number].array_type is not backends[fixed[0]].array_type:
            raise TypeError(
                f"{names[fixed[0]]} is for the {backends[fixed[0]].name} back end and {names[number]} for "
                f"{backends[number].name}'s, but they must be on one device"
            )
    if any(backend.is_guest for backend in backends):
        from fastnn._gpu import guests

        return guests.together(backends), arrays
    return backends[fixed[0]], arrays


def adopt_tensors(values: tuple[Any, ...]) -> tuple[Backend, tuple[Array, ...]] | None:
    """As `adopt_all`, in a third of its time, if all are PyTorch's CUDA tensors of floats with nothing to ask about."""
    if (torch := sys.modules.get("torch")) is None or torch.version.hip:
        return None
    for x in values:
        if not (type(x) is torch.Tensor and x.is_cuda and x.is_floating_point()) or x.requires_grad or x.is_neg():
            return None
    try:  # The long way imports the module, makes the entry, and puts any error into words.
        backend, arrays = sys.modules["fastnn._gpu.guests"].borrow_tensors(values)
    except Exception:
        return None
    return (backend, arrays) if backend.driver.captured_type in BACKENDS else None


def viewed(name: str, value: Any) -> Array:
    """A plain operand as an array, for work outside a back end's call. A masked or a Dask array stays as it is."""
    if is_chunked(value) or is_masked(value):
        return value
    backend, array = adopt(name, value)
    return backend.detached(array)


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
        if hasattr(value, "devices") and all(one.platform == "cpu" for one in value.devices()):
            return False  # in shards, which DLPack cannot describe
        raise TypeError(f"{name} is a {type(value).__name__} that does not say where it is: {error}") from error
    if device not in _DLPACK_HOST + _DLPACK_CUDA:
        raise TypeError(f"{name} is on a device of DLPack type {int(device)}, but must be on the host or a CUDA GPU")
    return device in _DLPACK_CUDA


def _cuda_array(name: str, value: Any) -> tuple[Backend, Array]:
    from fastnn import _gpu
    from fastnn._gpu import guests

    try:
        backend = _gpu.cupy_backend()
    except Exception as error:  # a broken installation may raise anything
        raise TypeError(f"{name} is a CUDA array, but {_gpu.describe()}") from error
    BACKENDS[backend.array_type] = backend
    BACKENDS[backend.driver.captured_type] = guests.for_captured(backend.driver)
    if isinstance(value, backend.array_type):
        return backend, value
    with converting(name, value):
        return guests.adopt(backend.driver, value)


def _host_array(name: str, value: Any) -> Array:
    with converting(name, value):
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
