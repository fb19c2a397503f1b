"""What the kernels take of an xarray object, and what xarray's arguments mean."""

import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import xarray

from fastnn._core.backend import Array
from fastnn._core.dtypes import DType
from fastnn._core.meaning import is_chunked
from fastnn._devices import BACKENDS

Labelled = Any  # a DataArray or a Dataset

# A refusal comes before any work. xarray's own method then serves the call, or raises its own error.
if_served = suppress(TypeError, ValueError)


def require(is_served: Any) -> None:
    if not is_served:
        raise TypeError("this call is left to xarray")


def has_numbers(array: Any, kinds: str = "biufc") -> bool:
    """It reads no data, which may still be in a file."""
    return isinstance(array.dtype, np.dtype) and array.dtype.kind in kinds and min(array.shape, default=0) > 0


def numbers(data: Array) -> Array:
    """The core takes other libraries' arrays too, but would not give a result of their type."""
    is_cupy = isinstance(data, getattr(sys.modules.get("cupy"), "ndarray", ()))
    require((type(data) in BACKENDS or is_cupy or is_chunked(data)) and has_numbers(data))
    return data


def skips(skipna: bool | None) -> bool:
    return skipna is None or bool(skipna)


def attrs_of(obj: Any, keep_attrs: bool | None) -> Any:
    is_kept = xarray.get_options()["keep_attrs"] if keep_attrs is None else keep_attrs  # "default" keeps them
    return obj.attrs if is_kept else {}


def with_nan(dtype: DType) -> DType:
    """The dtype that xarray gives real values among which there may be a NaN."""
    return np.promote_types(dtype, {"b": np.float64, "f": np.float16}.get(dtype.kind, np.float32))


def is_plain(obj: Labelled) -> bool:
    """Only xarray knows how to make a result of a subclass."""
    return type(obj) in (xarray.DataArray, xarray.Dataset)


def dims_of(obj: Labelled, dim: Any) -> list[Hashable]:
    dims = list(obj.dims if dim is None else [dim] if isinstance(dim, str) else dim)
    require(dims and set(dims) <= set(obj.dims))
    return dims
