"""The type of an array picks the back end."""

import sys
from typing import Any

import numpy as np

from fastnn._backend import Array, Backend
from fastnn._cpu import CPU

_DLPACK_HOST = (1, 3)  # plain and pinned memory


def adopt(name: str, value: Any) -> tuple[Backend, Array]:
    """The back end for an argument, and the argument as one of its arrays: a view, where that is possible."""
    if type(value) is np.ndarray:
        return CPU, value
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if getattr(value, "requires_grad", False) is True:
        raise TypeError(f"{name} requires a gradient, which would be lost; use fastnn.compat.torch, or {name}.detach()")
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__"):
        device = value.__dlpack_device__()[0]
        if device not in _DLPACK_HOST:
            raise TypeError(f"{name} is on a device of DLPack type {int(device)}, but must be in host memory")
    return CPU, _host_array(name, value)


def adopt_pair(name: str, value: Any, other_name: str, other: Any) -> tuple[Backend, Array, Array]:
    backend, array = adopt(name, value)
    return backend, array, adopt(other_name, other)[1]


def _host_array(name: str, value: Any) -> Array:
    try:
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # which PyTorch will not hand to NumPy
            import ml_dtypes

            return np.asarray(value.view(sys.modules["torch"].int16)).view(ml_dtypes.bfloat16)
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (ImportError, RuntimeError, BufferError, TypeError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} that cannot be viewed as an array: {error}") from error
    except ValueError as error:
        raise ValueError(f"{name} cannot be made an array: {error}") from error
