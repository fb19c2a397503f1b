"""xarray's rolling windows as moving statistics."""

from typing import Any

import xarray

import fastnn
from fastnn._core.backend import Array
from fastnn._core.dtypes import floating
from fastnn.compat.xarray._operands import Labelled, attrs_of, has_numbers, if_served, numbers, require, with_nan


def roll(name: str, rolling: Any, keep_attrs: bool | None = None, **options: Any) -> Labelled:
    require(options.keys() <= {"ddof"})
    obj = rolling.obj
    if isinstance(obj, xarray.DataArray):
        values = _moved(name, rolling, options)
        return xarray.DataArray(values, obj.coords, obj.dims, obj.name, attrs_of(obj, keep_attrs))
    variables = {}
    for key in obj.data_vars:
        variable, own = obj.variables[key], rolling.rollings.get(key)
        values = variable.copy().data if own is None else _moved_by_either(name, own, options)
        encoding = variable.encoding if own is None else None
        variables[key] = xarray.Variable(variable.dims, values, attrs_of(variable, keep_attrs), encoding)
    return xarray.Dataset(variables, obj.coords, attrs_of(obj, keep_attrs))


def _moved_by_either(name: str, rolling: Any, options: dict[str, Any]) -> Array:
    with if_served:
        return _moved(name, rolling, options)
    return getattr(rolling, name)(**options).data


def _moved(name: str, rolling: Any, options: dict[str, Any]) -> Array:
    variable = rolling.obj.variable
    require(has_numbers(variable, "biuf"))
    return getattr(fastnn, f"moving_{name}")(
        numbers(variable.data),
        tuple(rolling.window),
        axis=variable.get_axis_num(rolling.dim),
        origin=tuple(0 if is_centred else "trailing" for is_centred in rolling.center),
        min_count=rolling.min_periods,
        dtype=floating(variable.dtype) if name in ("sum", "mean") else with_nan(variable.dtype),
        skipna=True,
        **options,
    )
