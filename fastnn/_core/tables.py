"""Tables and columns, such as pandas' and Arrow's, whose dtypes are mixed or have a value for "missing"."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_EXACT = 2**53  # float64 holds every integer up to this


def is_table(value: Any) -> bool:
    return all(hasattr(type(value), method) for method in ("isna", "to_numpy", "__array__"))


def is_arrow(value: Any) -> bool:
    return hasattr(type(value), "__arrow_c_array__") or hasattr(type(value), "__arrow_c_stream__")


def extension_columns(table: Any) -> list[Any]:
    """Those that are not NumPy arrays."""
    if all(isinstance(dtype, np.dtype) for dtype in _dtypes(table)):  # at once, since there may be thousands
        return []
    return [getattr(column, "array", column) for column in _columns(table) if not isinstance(column.dtype, np.dtype)]


def as_numbers(name: str, table: Any, extensions: list[Any]) -> NDArray[Any]:
    """In one dtype, with NaN for what is missing. Columns that are not numbers are left for the dtype's check."""
    dtypes = {dtype for dtype in _dtypes(table) if isinstance(dtype, np.dtype)}
    if len(dtypes) <= 1 and not extensions:
        return np.asarray(table)
    dtypes |= {_own_dtype(column) or _without_gaps(column).dtype for column in extensions}
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        return np.asarray(table, object)
    common, gaps = np.result_type(*dtypes), {}
    if any(column.isna().any() for column in extensions):
        common, gaps = common if common.kind in "fc" else np.dtype(np.float64), {"na_value": np.nan}
    numbers = np.asarray(table.to_numpy(common, **gaps))
    has_long_integers = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)
    if has_long_integers and common.kind in "fc" and (abs(numbers) >= _EXACT).any():
        for column in _columns(table):
            _refuse_rounding(name, _without_gaps(column), "dropna")
    return numbers


def check_arrow(name: str, table: Any, array: NDArray[Any]) -> None:
    """Against the array that it has made of itself."""
    columns = [table] if array.ndim == 1 else getattr(table, "iter_columns", lambda: getattr(table, "columns", []))()
    for column, values in zip(columns, np.atleast_2d(array.T), strict=False):
        drop = "drop_null" if hasattr(column, "drop_null") else "drop_nulls"
        nulls = getattr(column, "null_count", 0)
        if values.dtype.kind in "biuf" and (nulls() if callable(nulls) else nulls) and not np.isnan(values).any():
            raise TypeError(f"{name} has nulls that it would hand over as values; pass {name}.{drop}()")
        if values.dtype.kind == "f" and (abs(values) >= _EXACT).any() and hasattr(column, drop):
            _refuse_rounding(name, np.asarray(getattr(column, drop)()), drop)


def _dtypes(table: Any) -> set[Any]:
    return set(table.dtypes.unique()) if table.ndim == 2 else {table.dtype}


def _columns(table: Any) -> list[Any]:
    return [column for _, column in table.items()] if table.ndim == 2 else [table]


def _own_dtype(column: Any) -> Any:
    return getattr(column.dtype, "numpy_dtype", None)


def _without_gaps(column: Any) -> NDArray[Any]:
    return np.asarray(column.dropna(), _own_dtype(column))


def _refuse_rounding(name: str, values: NDArray[Any], drop: str) -> None:
    if values.dtype.kind not in "iu":
        return
    large = values[(values > _EXACT) | (values < -_EXACT)]
    if any(float(value) != value for value in large.tolist()):
        raise TypeError(
            f"{name} has integers beyond 2**53 beside missing values or other columns, and float64 would round them; "
            f"convert them to floats if that is fine, or take one column as {name} and pass {name}.{drop}()"
        )
