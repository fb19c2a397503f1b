"""Tables and columns, such as pandas' and Arrow's, whose dtypes are mixed or have a value for "missing"."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnn._core.dtypes import DType

_EXACT = 2**53  # float64 holds every integer up to this


def is_table(value: Any) -> bool:
    return all(hasattr(type(value), method) for method in ("isna", "to_numpy", "__array__"))


def is_arrow(value: Any) -> bool:
    return hasattr(type(value), "__arrow_c_array__") or hasattr(type(value), "__arrow_c_stream__")


def foreign_columns(table: Any) -> list[Any]:
    """Those that are not NumPy arrays."""
    if all(isinstance(dtype, np.dtype) for dtype in _dtypes(table)):
        return []
    return [column for column in _columns(table) if not isinstance(_own_dtype(column), np.dtype)]


def as_numbers(name: str, table: Any) -> NDArray[Any]:
    """In one dtype, with NaN for what is missing. Columns that are not numbers are left for the dtype's check."""
    dtypes = _dtypes(table)
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return np.asarray(table) if len(dtypes) <= 1 else _of_numpy_columns(name, table, dtypes)
    gaps_and_values = [_split(column) for column in _columns(table)]
    dtype = _common(values.dtype for _, values in gaps_and_values)
    if dtype.kind == "O":
        return np.asarray(table, object)
    if dtype.kind in "biu" and any(gaps.any() for gaps, _ in gaps_and_values):
        dtype = np.dtype(np.float64)
    columns = [_joined(name, gaps, values, dtype) for gaps, values in gaps_and_values]
    return np.stack(columns).T if table.ndim == 2 else columns[0]


def check_arrow(name: str, table: Any, array: NDArray[Any]) -> None:
    """Against the array that it has made of itself."""
    columns = [table] if array.ndim == 1 else getattr(table, "iter_columns", lambda: getattr(table, "columns", []))()
    for column, values in zip(columns, np.atleast_2d(array.T), strict=False):
        drop = "drop_null" if hasattr(column, "drop_null") else "drop_nulls"
        nulls = getattr(column, "null_count", 0)
        if values.dtype.kind in "biuf" and (nulls() if callable(nulls) else nulls) and not np.isnan(values).any():
            raise TypeError(f"{name} has nulls that it would hand over as values; pass {name}.{drop}()")
        if values.dtype.kind == "f" and (abs(values) >= _EXACT).any() and hasattr(column, drop):
            _refuse_rounding(name, np.asarray(getattr(column, drop)()), values.dtype, drop)


def _dtypes(table: Any) -> set[Any]:
    return set(table.dtypes.unique()) if table.ndim == 2 else {table.dtype}


def _common(dtypes: Iterable[DType]) -> DType:
    distinct = set(dtypes)
    return np.result_type(*distinct) if all(dtype.kind in "biufc" for dtype in distinct) else np.dtype(object)


def _of_numpy_columns(name: str, table: Any, dtypes: set[DType]) -> NDArray[Any]:
    """All at once, since there may be thousands."""
    numbers = np.asarray(table.to_numpy(_common(dtypes)))
    for own in dtypes & {np.dtype(np.int64), np.dtype(np.uint64)} if numbers.dtype.kind in "fc" else ():
        columns = np.flatnonzero(table.dtypes.to_numpy() == own)
        if (abs(numbers[:, columns]) >= _EXACT).any():
            _refuse_rounding(name, np.asarray(table.iloc[:, columns]), numbers.dtype)
    return numbers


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
    _refuse_rounding(name, values, dtype)
    if len(values) == len(gaps):
        return values.astype(dtype, copy=False)
    column = np.full(len(gaps), np.nan, dtype)
    column[~gaps] = values
    return column


def _refuse_rounding(name: str, values: NDArray[Any], dtype: DType, drop: str = "dropna") -> None:
    if values.dtype.kind not in "iu" or dtype.kind not in "fc":
        return
    large = values[(values > _EXACT) | (values < -_EXACT)]
    if any(float(value) != value for value in large.tolist()):
        raise TypeError(
            f"{name} has integers beyond 2**53 beside missing values or other columns, and float64 would round them; "
            f"convert them to floats if that is fine, or take one column as {name} and pass {name}.{drop}()"
        )
