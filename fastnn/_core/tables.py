"""Tables and columns, such as pandas', whose dtypes are mixed or have a value for "missing"."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnn._core.dtypes import DType

_EXACT = 2**53  # float64 holds every integer up to this


def is_table(value: Any) -> bool:
    return all(hasattr(type(value), method) for method in ("isna", "to_numpy", "__array__"))


def foreign_columns(table: Any) -> list[Any]:
    """Those that are not NumPy arrays."""
    if _has_one_numpy_dtype(table):
        return []
    return [column for column in _columns(table) if not isinstance(_own_dtype(column), np.dtype)]


def as_numbers(name: str, table: Any) -> NDArray[Any]:
    """In one dtype, with NaN for what is missing. Columns that are not numbers are left for the dtype's check."""
    if _has_one_numpy_dtype(table):
        return np.asarray(table)
    gaps_and_values = [_split(column) for column in _columns(table)]
    dtypes = [values.dtype for _, values in gaps_and_values]
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        return np.asarray(table, object)
    dtype = np.result_type(*dtypes)
    if dtype.kind in "biu" and any(gaps.any() for gaps, _ in gaps_and_values):
        dtype = np.dtype(np.float64)
    columns = [_joined(name, gaps, values, dtype) for gaps, values in gaps_and_values]
    return np.stack(columns).T if table.ndim == 2 else columns[0]


def refuse_rounded(name: str, table: Any, array: NDArray[Any]) -> None:
    """For a table or column of Arrow's kind that has made its own array, with floats for integers so as to hold NaN."""
    if not (is_arrow(table) and array.dtype.kind == "f"):
        return
    for dtype, column in zip(_declared_dtypes(table), np.atleast_2d(array.T), strict=False):
        if "int64" in str(dtype).lower() and (abs(column) >= _EXACT).any():
            raise TypeError(_about_rounding(name, "drop_null" if hasattr(table, "drop_null") else "drop_nulls"))


def is_arrow(value: Any) -> bool:
    return hasattr(type(value), "__arrow_c_array__") or hasattr(type(value), "__arrow_c_stream__")


def _declared_dtypes(table: Any) -> Any:
    if hasattr(table, "schema"):
        return getattr(table, "dtypes", None) or getattr(table.schema, "types", [])
    return [getattr(table, "dtype", None) or getattr(table, "type", None)]


def _has_one_numpy_dtype(table: Any) -> bool:
    dtypes = set(table.dtypes) if table.ndim == 2 else {table.dtype}
    return len(dtypes) <= 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes)


def _columns(table: Any) -> list[Any]:
    columns = [column for _, column in table.items()] if table.ndim == 2 else [table]
    return [getattr(column, "array", column) for column in columns]


def _own_dtype(column: Any) -> Any:
    return getattr(column.dtype, "numpy_dtype", None)


def _split(column: Any) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """Where values are missing, and the others."""
    gaps = np.asarray(column.isna())
    return gaps, np.asarray(column[~gaps] if gaps.any() else column, _own_dtype(column))


def _joined(name: str, gaps: NDArray[np.bool_], values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if values.dtype.kind in "iu" and dtype.kind in "fc":
        large = values[(values > _EXACT) | (values < -_EXACT)]
        if any(float(value) != value for value in large.tolist()):
            raise TypeError(_about_rounding(name, "dropna"))
    if len(values) == len(gaps):
        return values.astype(dtype, copy=False)
    column = np.full(len(gaps), np.nan, dtype)
    column[~gaps] = values
    return column


def _about_rounding(name: str, drop: str) -> str:
    return (
        f"{name} has integers beyond 2**53 beside missing values or other columns, and float64 would round them; "
        f"convert them to floats if that is fine, or take one column as {name} and pass {name}.{drop}()"
    )
