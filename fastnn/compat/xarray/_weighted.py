"""xarray's weighted reductions."""

from typing import Any

import numpy as np
import xarray

import fastnn
from fastnn._core.backend import Array
from fastnn._core.dtypes import floating
from fastnn._core.meaning import is_chunked
from fastnn.compat.xarray._operands import (
    Labelled,
    dims_of,
    has_numbers,
    if_served,
    is_plain,
    numbers,
    require,
    skips,
    with_nan,
)


def weigh(name: str, weighted: Any, dim: Any = None, *, skipna: Any = None, keep_attrs: Any = None) -> Labelled:
    obj, weights = weighted.obj, weighted.weights
    require(is_plain(obj) and dims_of(obj, dim))
    require(has_numbers(weights.variable, "biuf") and _means_the_same(name, numbers(weights.data), skips(skipna)))

    def of_array(array: xarray.DataArray) -> Any:
        with if_served:
            return _weighed(name, array, weights, dims_of(array, dim), skipna)
        require(isinstance(obj, xarray.Dataset))
        return getattr(array.weighted(weights), name)(dim, skipna=skipna, keep_attrs=keep_attrs)

    if isinstance(obj, xarray.Dataset):
        return obj.map(of_array, keep_attrs)
    key = object()  # the array's own name may be None, or that of a coordinate
    result = obj.to_dataset(name=key).map(of_array, keep_attrs)[key]
    result.name = obj.name
    return result


def _means_the_same(name: str, weights: Array, skipna: bool) -> bool:
    """In xarray, a NaN that is not skipped counts even with a weight of 0, and a variance can be negative."""
    if skipna and (name in ("sum", "mean") or weights.dtype.kind in "bu"):
        return True
    return not is_chunked(weights) and bool(weights.min() >= 0 if skipna else weights.min() > 0)


def _weighed(name: str, array: xarray.DataArray, weights: xarray.DataArray, dims: list[Any], skipna: Any) -> Any:
    require(has_numbers(array.variable, "biuf") and set(weights.dims) <= set(array.dims))
    filled = floating(array.dtype) if skipna and name in ("sum", "mean") else array.dtype  # as by fillna(0.0)
    dtype = np.promote_types(filled, weights.dtype if name == "sum" else with_nan(weights.dtype))
    require(dtype.kind == "f")

    def kernel(x: Array, w: Array) -> Array:
        w = xarray.Variable(weights.dims, w).set_dims(array.dims).data
        reduce = getattr(fastnn, f"reduce_{name}")
        return reduce(numbers(x), array.get_axis_num(dims), dtype=dtype, skipna=skips(skipna), weights=w)

    kept = [one for one in array.dims if one not in dims]
    cores = {"input_core_dims": [array.dims, weights.dims], "output_core_dims": [kept]}  # so no data is transposed
    join = "exact" if xarray.get_options()["arithmetic_join"] == "exact" else "inner"
    result = xarray.apply_ufunc(kernel, array, weights, **cores, join=join, dask="allowed")
    return result.transpose(*kept)  # which is for the coordinates
