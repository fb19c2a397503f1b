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
        require(has_numbers(obj.variable, "biuf"))
        # A result of the input's shape keeps its dimensions, as that of `cumsum` does.
        return obj.reduce(lambda data: _moved(name, rolling, data, options), keep_attrs=keep_attrs)
    variables = {}
    for key in obj.data_vars:
        variable = obj.variables[key]
        result = _of_variable(name, rolling.rollings[key], options) if key in rolling.rollings else variable.copy()
        result.attrs, variables[key] = attrs_of(variable, keep_attrs), result
    return xarray.Dataset(variables, obj.coords, attrs_of(obj, keep_attrs))


def _of_variable(name: str, rolling: Any, options: dict[str, Any]) -> Any:
    with if_served:
        return roll(name, rolling, **options).variable
    return getattr(rolling, name)(**options).variable


def _moved(name: str, rolling: Any, data: Array, options: dict[str, Any]) -> Array:
    return getattr(fastnn, f"moving_{name}")(
        numbers(data),
        tuple(rolling.window),
        axis=rolling.obj.get_axis_num(rolling.dim),
        origin=tuple(0 if is_centred else "trailing" for is_centred in rolling.center),
        min_count=rolling.min_periods,
        dtype=floating(data.dtype) if name in ("sum", "mean") else with_nan(data.dtype),
        skipna=True,
        **options,
    )
