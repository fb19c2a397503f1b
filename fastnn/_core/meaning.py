"""An array that means more than its numbers is never read as if it did not. Kinds are told by protocol."""

import array
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from fastnn._core import tables
from fastnn._core.limits import MOST_AXES

_ONLY_NUMBERS = (int, float, complex, np.generic, str, bytes, bytearray, range, memoryview, array.array)


def plain(name: str, value: Any, *, is_second: bool = False, may_be_masked: bool = False) -> Any:
    """An operand, or what it holds, once that can be read as an array without losing anything. Else a TypeError."""
    if getattr(value, "requires_grad", False) is True:
        raise TypeError(f"{name} requires a gradient, which would be lost; use fastnn.compat.torch, or {name}.detach()")
    kind: Any = type(value)
    if _is_bare_tensor(kind) or (kind in (list, tuple) and _holds_only_numbers(value)):
        return value
    refuse_own_arithmetic(name, value)
    if is_second and _has_labels(value):
        raise TypeError(_about_labels(name, value))
    held = _held_by(name, value, is_second, may_be_masked)
    if is_masked(held) and not may_be_masked:
        raise TypeError(_about_mask(name, value, held))
    if held is value:
        return value
    return plain(f"{name}.data" if _has_labels(value) else name, held, may_be_masked=may_be_masked)


def is_masked(value: Any) -> bool:
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def is_chunked(value: Any) -> bool:
    if "dask.array" not in sys.modules:
        return False
    return isinstance(value, (sys.modules["dask.array"].Array, sys.modules["dask.array.core"].Array))


def refuse_own_arithmetic(name: str, value: Any, way_out: str = "pass {}") -> None:
    """Of a type that takes NumPy's functions over, such as one with units."""
    if is_masked(value):
        refuse_own_arithmetic(f"{name}.data", value.data, way_out.format(f"np.ma.array({{}}, mask={name}.mask)"))
    elif numbers := _numbers_of(value):
        kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
        advice = way_out.format(numbers.format(name))
        if "unit" in numbers:
            advice += ", with one unit for all that are added"
        raise TypeError(f"{name} is a {kind}, whose values would be misread as plain numbers; {advice}")


@contextmanager
def converting(name: str, value: Any) -> Iterator[None]:
    """Whatever another library raises then becomes one of fastnn's errors."""
    try:
        yield
    except (RuntimeError, BufferError, TypeError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} that cannot be viewed as an array: {error}") from error
    except ValueError as error:
        raise ValueError(f"{name} cannot be made an array: {error}") from error


@lru_cache(256)
def _is_bare_tensor(kind: Any) -> bool:
    """Known by its type, since the other questions would double the time of a small call."""
    further = ("__array_function__", "__arrow_c_array__", "__dask_graph__", "dims", "isna", "todense")
    return hasattr(kind, "__dlpack__") and not any(hasattr(kind, protocol) for protocol in further)


def _numbers_of(value: Any) -> str | None:
    """How to get them, unless they are all there is to the value."""
    kind, cupy = type(value), sys.modules.get("cupy")
    if hasattr(kind, "todense"):
        return "{0}.toarray()" if hasattr(kind, "toarray") else "{0}.todense()"
    if getattr(kind, "__array_function__", np.ndarray.__array_function__) is np.ndarray.__array_function__:
        return None
    if is_chunked(value) or isinstance(value, getattr(cupy, "ndarray", ())):
        return None
    if hasattr(value, "m_as"):
        return "{0}.m_as(unit)"
    if hasattr(value, "to_value"):
        return "{0}.to_value(unit)"
    if hasattr(value, "unmasked"):
        return "np.ma.array({0}.unmasked, mask={0}.mask)"
    return "np.asarray({0}) if the numbers are all that it means"


def _held_by(name: str, value: Any, is_second: bool, may_be_masked: bool) -> Any:
    """What a wrapper, a table or a list holds; any other value itself."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        return value
    if _is_list(value):
        return _items(name, value, is_second, may_be_masked)
    is_lazy = hasattr(kind, "__dask_graph__") and value.__dask_graph__() is not None
    if is_lazy and not is_chunked(value):
        _warn_of_computing(name, value)
    if _has_labels(value):
        return value.data
    if is_lazy:
        return value.compute()
    if tables.is_table(value):
        extensions = tables.extension_columns(value)
        for column in extensions:
            refuse_own_arithmetic("column", column, f"in {name}, replace each such column by {{}}")
        return tables.as_numbers(name, value, extensions)
    if (hasattr(kind, "__dlpack__") and not tables.is_arrow(value)) or hasattr(value, "__cuda_array_interface__"):
        return value  # which may be on another device
    if hasattr(value, "__array__"):
        with converting(name, value):
            numbers = np.asanyarray(value)
        if tables.is_arrow(value):
            tables.check_arrow(name, value, numbers)
        return numbers
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not (isinstance(value, _ONLY_NUMBERS) or hasattr(value, "__array__"))


def _are_numbers(kinds: set[type]) -> bool:
    return all(kind is np.ndarray or issubclass(kind, _ONLY_NUMBERS) for kind in kinds)


def _holds_only_numbers(values: Sequence[Any]) -> bool:
    """A quick look at the usual nested list, a level at a time. Its first items say how many levels there are."""
    first, depth, size = values, 0, 1
    while type(first) in (list, tuple) and first and depth <= MOST_AXES:
        first, depth, size = first[0], depth + 1, size * len(first)
    if depth > MOST_AXES:
        return False
    np.empty(size, np.uint8)  # a list that repeats its rows may stand for more values than memory could hold
    for level in range(depth):
        items: Iterable[Any] = values
        for _ in range(level):
            items = itertools.chain.from_iterable(items)
        if not (kinds := set(map(type, items))) <= {list, tuple}:
            return _are_numbers(kinds)
    return False


def _items(name: str, values: Sequence[Any], is_second: bool, may_be_masked: bool, depth: int = 1) -> Any:
    """NumPy would drop the masks and the units of a list's items."""
    if _are_numbers(set(map(type, values))):
        return values
    if depth > MOST_AXES:
        raise ValueError(f"{name.partition('[')[0]} is nested deeper than an array can have axes")
    items = [
        _items(f"{name}[{number}]", item, is_second, may_be_masked, depth + 1)
        if type(item) is list or _is_list(item)
        else plain(f"{name}[{number}]", item, is_second=is_second, may_be_masked=may_be_masked)
        for number, item in enumerate(values)
    ]
    if any(map(is_masked, items)):
        with converting(name, values):
            gap: Any = np.ma.array(False, mask=True)  # `numpy.ma.masked` is a float, and would round the integers
            return np.ma.stack([gap if item is np.ma.masked else item for item in items])
    return values if all(item is given for item, given in zip(items, values, strict=True)) else items


def _has_labels(value: Any) -> bool:
    return hasattr(type(value), "dims") and hasattr(type(value), "data")


def _about_labels(name: str, value: Any) -> str:
    arrange = 'reindex_like(a).transpose(*a.dims, missing_dims="ignore")'
    if name == "where":
        arrange = "reindex_like(a, fill_value=False).broadcast_like(a)"
    return (
        f"{name} is a {type(value).__name__} on {value.dims}, whose labels would be ignored. With the DataArray `a` "
        "that is worked on, use the accessor of fastnn.compat.xarray, as in a.fastnn.weighted(w).mean(); "
        f"or let xarray line it up: pass {name}.{arrange}.data"
    )


def gap_of(name: str) -> str:
    """What stands for a masked value in this operand, as code."""
    return "False" if name.startswith("where") else "0" if name.startswith("weights") else "np.nan"


def _about_mask(name: str, value: Any, masked: Any) -> str:
    gap, steps = gap_of(name), f"np.asanyarray({name})" if masked is not value else name
    if gap == "np.nan" and masked.dtype.kind in "biu":
        steps += ".astype(float)"
    preparation = "" if steps == name else f", after {name} = {steps}"
    return f"{name} is masked, but only a reduction's x may be; pass {name}.filled({gap}){preparation}"


def _warn_of_computing(name: str, value: Any) -> None:
    own_frames = itertools.takewhile(
        lambda entry: entry[0].f_globals.get("__name__", "").startswith("fastnn."),
        traceback.walk_stack(sys._getframe()),
    )
    warnings.warn(
        f"{name} is a {type(value).__name__} that holds a Dask array, which is now computed in full. To stay lazy, "
        f"use the accessor of fastnn.compat.xarray, pass {name}.data, "
        f'or write {name}.reduce(fastnn.reduce_std, "time", skipna=True)',
        stacklevel=len(list(own_frames)) + 1,
    )
