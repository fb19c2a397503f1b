"""Reductions with xarray's defaults. Its `reduce` labels all results but the quantiles."""

from typing import Any

import numpy as np
import xarray

import fastnn
from fastnn._core.backend import Array
from fastnn._core.meaning import is_chunked
from fastnn.compat.xarray._operands import (
    Labelled,
    attrs_of,
    dims_of,
    has_numbers,
    if_served,
    is_plain,
    numbers,
    require,
    skips,
)


def reduce(name: str, obj: Labelled, dim: Any = None, **options: Any) -> Labelled:
    require(options.keys() <= {"axis", "keep_attrs", "keepdims", "skipna", "min_count", "ddof"})
    if isinstance(obj, xarray.Dataset):
        options["numeric_only"] = name not in ("min", "max", "count")
    else:
        require(has_numbers(obj.variable))
    return obj.reduce(_reduced, dim, name=name, **options)


def _reduced(data: Array, name: str, axis: Any = None, **options: Any) -> Array:
    if axis == () and name not in ("var", "std", "count") and has_numbers(data):
        return data  # a variable without the dimension keeps even its gaps
    with if_served:
        if name in ("sum", "prod"):
            return _total(name, numbers(data), axis, **options)
        skipping = {} if name == "count" else {"skipna": skips(options.get("skipna"))}
        return getattr(fastnn, f"reduce_{name}")(numbers(data), axis, **options | skipping)
    bare = xarray.NamedArray([f"axis_{number}" for number in range(data.ndim)], data)  # a Variable converts dates
    return getattr(bare, name)(axis=axis, **options).data


def _total(name: str, x: Array, axis: Any, skipna: bool | None = None, min_count: int | None = None) -> Array:
    total, has_gaps = getattr(fastnn, f"reduce_{name}")(x, axis, skipna=skips(skipna)), x.dtype.kind in "fc"
    if min_count is None or not (has_gaps if skipna is None else skipna):
        return total
    gap = (x.dtype.type if has_gaps else np.float64)(np.nan)
    return np.where(fastnn.reduce_count(x, axis) < min_count, gap, total)


def find(name: str, obj: Labelled, dim: Any, *, keep_attrs: bool | None = None, skipna: bool | None = None) -> Any:
    """`argmin` or `argmax`. A sequence of dimensions gives a dict, with the index along each."""
    if isinstance(dim, str):
        return obj.reduce(_places, dim, keep_attrs=keep_attrs, name=name, skipna=skips(skipna))
    require(isinstance(obj, xarray.DataArray) and (dim is ... or isinstance(dim, list | tuple)))
    dims = dims_of(obj, None if dim is ... else dim)
    flat = obj.reduce(_places, dims, keep_attrs=keep_attrs, name=name, skipna=skips(skipna))
    indices = np.unravel_index(flat.data, tuple(obj.sizes[one] for one in dims))
    return {one: flat.copy(deep=False, data=index) for one, index in zip(dims, indices, strict=True)}


def _places(data: Array, axis: int | tuple[int, ...], name: str, skipna: bool) -> Array:
    require(axis != ())
    x = numbers(data)
    if isinstance(axis, tuple):  # their order decides among equal values
        last = tuple(range(-len(axis), 0))
        x, axis = np.moveaxis(x, axis, last), last
    places = getattr(fastnn, f"reduce_{name}")(x, axis, skipna=skipna)
    return places.map_blocks(_all_found, dtype=places.dtype) if is_chunked(places) else _all_found(places)


def _all_found(places: Array) -> Array:
    if (places < 0).any():
        raise ValueError("All-NaN slice encountered")
    return places


def rank(_: str, obj: Labelled, q: Any, dim: Any = None, **options: Any) -> Labelled:
    """`quantile`."""
    require(options.keys() <= {"method", "keep_attrs", "skipna", "numeric_only"})
    require(is_plain(obj) and "quantile" not in obj.dims)
    dims, q = dims_of(obj, None if dim is ... else dim), np.asarray(q, np.float64)

    def by_xarray(others: xarray.Dataset) -> xarray.Dataset:
        """It sees to the coordinates, and to the variables that are left."""
        return others.quantile(q, [one for one in dims if one in others.dims], **options)

    if isinstance(obj, xarray.DataArray):
        variable = _quantiles(obj.variable, q, dims, options)
        return xarray.DataArray(variable, by_xarray(obj.coords.to_dataset()).coords, variable.dims, obj.name)
    ranked = {}
    for key in obj.data_vars:
        with if_served:
            ranked[key] = _quantiles(obj.variables[key], q, dims, options)
    others = by_xarray(obj.drop_vars(ranked))
    variables = {**others.variables, **ranked}
    result = xarray.Dataset({key: variables[key] for key in obj if key in variables}, others.coords, others.attrs)
    result.encoding = others.encoding
    return result


def _quantiles(variable: xarray.Variable, q: Array, dims: list[Any], options: dict[str, Any]) -> xarray.Variable:
    axes = tuple(axis for axis, one in enumerate(variable.dims) if one in dims)
    method, skipna = options.get("method", "linear"), skips(options.get("skipna"))
    interpolates = method in ("linear", "midpoint")  # any other picks a value, and keeps its dtype
    require(axes and has_numbers(variable, "iuf" if interpolates else "f"))
    dtype = np.float64 if interpolates else None
    values = fastnn.reduce_quantile(numbers(variable.data), q, axes, method=method, dtype=dtype, skipna=skipna)
    kept = ["quantile"] * q.ndim + [one for one in variable.dims if one not in dims]
    keep_attrs = options.get("keep_attrs") or None  # in xarray's quantile, only the global option drops these
    return xarray.Variable(kept, values, attrs_of(variable, keep_attrs))
