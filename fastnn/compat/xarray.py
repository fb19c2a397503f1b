"""Importing this module gives xarray's ``DataArray`` and ``Dataset`` the accessor ``.fastnn``."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import xarray
from xarray import DataArray, Dataset, Variable

import fastnn
from fastnn._core.backend import Array
from fastnn._core.dtypes import DType, floating
from fastnn._core.meaning import is_chunked
from fastnn._devices import BACKENDS

__all__ = ["Accessor", "Rolling", "Weighted"]
Labelled = Any  # a DataArray or a Dataset

# A refusal comes before any work. xarray's own method then serves the call, or raises its own error.
_if_served = suppress(TypeError, ValueError)


def _require(is_served: Any) -> None:
    if not is_served:
        raise TypeError("this call is left to xarray")


def _has_numbers(array: Any, kinds: str = "biufc") -> bool:
    """It reads no data, which may still be in a file."""
    return isinstance(array.dtype, np.dtype) and array.dtype.kind in kinds and min(array.shape, default=0) > 0


def _numbers(data: Array) -> Array:
    """The core takes other libraries' arrays too, but would not give a result of their type."""
    is_cupy = isinstance(data, getattr(sys.modules.get("cupy"), "ndarray", ()))
    _require((type(data) in BACKENDS or is_cupy or is_chunked(data)) and _has_numbers(data))
    return data


def _skips(skipna: bool | None) -> bool:
    return skipna is None or bool(skipna)


def _attrs_of(obj: Any, keep_attrs: bool | None) -> Any:
    is_kept = xarray.get_options()["keep_attrs"] if keep_attrs is None else keep_attrs  # "default" keeps them
    return obj.attrs if is_kept else {}


def _with_nan(dtype: DType) -> DType:
    """The dtype that xarray gives real values among which there may be a NaN."""
    return np.promote_types(dtype, {"b": np.float64, "f": np.float16}.get(dtype.kind, np.float32))


def _dims_of(obj: Labelled, dim: Any) -> list[Hashable]:
    dims = list(obj.dims if dim is None else [dim] if isinstance(dim, str) else dim)
    _require(dims and set(dims) <= set(obj.dims))
    return dims


def _as_dataset(obj: Labelled, function: Callable[[Dataset], Dataset]) -> Labelled:
    _require(type(obj) in (DataArray, Dataset))  # only xarray knows how to make a result of a subclass
    if isinstance(obj, Dataset):
        return function(obj)
    key = object()  # the array's own name may be None, or that of a coordinate
    result = function(obj.to_dataset(name=key))[key]
    result.name = obj.name
    return result


def _reduce(name: str, obj: Labelled, dim: Any = None, **options: Any) -> Labelled:
    _require(options.keys() <= {"axis", "keep_attrs", "keepdims", "skipna", "min_count", "ddof"})
    if isinstance(obj, Dataset):
        options["numeric_only"] = name not in ("min", "max", "count")
    else:
        _require(_has_numbers(obj.variable))
    return obj.reduce(_reduced, dim, name=name, **options)


def _reduced(data: Array, name: str, axis: Any = None, **options: Any) -> Array:
    if axis == () and name not in ("var", "std", "count") and _has_numbers(data):
        return data  # a variable without the dimension keeps even its gaps
    with _if_served:
        if name in ("sum", "prod"):
            return _total(name, _numbers(data), axis, **options)
        skipping = {} if name == "count" else {"skipna": _skips(options.get("skipna"))}
        return getattr(fastnn, f"reduce_{name}")(_numbers(data), axis, **options | skipping)
    bare = xarray.NamedArray([f"axis_{number}" for number in range(data.ndim)], data)  # a Variable converts dates
    return getattr(bare, name)(axis=axis, **options).data


def _total(name: str, x: Array, axis: Any, skipna: bool | None = None, min_count: int | None = None) -> Array:
    total, has_gaps = getattr(fastnn, f"reduce_{name}")(x, axis, skipna=_skips(skipna)), x.dtype.kind in "fc"
    if min_count is None or not (has_gaps if skipna is None else skipna):
        return total
    gap = (x.dtype.type if has_gaps else np.float64)(np.nan)
    return np.where(fastnn.reduce_count(x, axis) < min_count, gap, total)


def _find(name: str, obj: Labelled, dim: Any, *, keep_attrs: bool | None = None, skipna: bool | None = None) -> Any:
    """`argmin` or `argmax`. A sequence of dimensions gives a dict, with the index along each."""

    def places(x: Array, axis: int | tuple[int, ...]) -> Array:
        _require(axis != ())
        if isinstance(axis, tuple):  # their order decides among equal values
            last = tuple(range(-len(axis), 0))
            x, axis = np.moveaxis(_numbers(x), axis, last), last
        found = getattr(fastnn, f"reduce_{name}")(_numbers(x), axis, skipna=_skips(skipna))
        return found.map_blocks(_all_found, dtype=found.dtype) if is_chunked(found) else _all_found(found)

    if isinstance(dim, str):
        return obj.reduce(places, dim, keep_attrs=keep_attrs)
    _require(isinstance(obj, DataArray) and (dim is ... or isinstance(dim, list | tuple)))
    dims = _dims_of(obj, None if dim is ... else dim)
    flat = obj.reduce(places, dims, keep_attrs=keep_attrs)
    indices = np.unravel_index(flat.data, tuple(obj.sizes[one] for one in dims))
    return {one: flat.copy(deep=False, data=index) for one, index in zip(dims, indices, strict=True)}


def _all_found(places: Array) -> Array:
    if (places < 0).any():
        raise ValueError("All-NaN slice encountered")
    return places


def _rank(_: str, obj: Labelled, q: Any, dim: Any = None, **options: Any) -> Labelled:
    """`quantile`. xarray's own sees to the coordinates, and to the variables that are left."""
    _require(options.keys() <= {"method", "keep_attrs", "skipna", "numeric_only"} and "quantile" not in obj.dims)
    dims, q = _dims_of(obj, None if dim is ... else dim), np.asarray(q, np.float64)
    method, skipna = options.get("method", "linear"), _skips(options.get("skipna"))
    kinds, dtype = ("iuf", np.float64) if method in ("linear", "midpoint") else ("f", None)  # others pick a value
    keep_attrs = options.get("keep_attrs") or None  # of a variable's, only the global option drops them

    def of_variable(x: Variable) -> Variable:
        axes = tuple(axis for axis, one in enumerate(x.dims) if one in dims)
        _require(axes and _has_numbers(x, kinds))
        values = fastnn.reduce_quantile(_numbers(x.data), q, axes, method=method, dtype=dtype, skipna=skipna)
        kept = ["quantile"] * q.ndim + [one for one in x.dims if one not in dims]
        return Variable(kept, values, _attrs_of(x, keep_attrs))

    def of_dataset(dataset: Dataset) -> Dataset:
        ranked = {}
        for key in dataset.data_vars:
            with _if_served:
                ranked[key] = of_variable(dataset.variables[key])
        others = dataset.drop_vars(ranked)
        others = others.quantile(q, [one for one in dims if one in others.dims], **options)
        variables = {**others.variables, **ranked}
        result = Dataset({key: variables[key] for key in dataset if key in variables}, others.coords, others.attrs)
        result.encoding = others.encoding
        return result

    _require(isinstance(obj, Dataset) or (_has_numbers(obj.variable, kinds) and "numeric_only" not in options))
    return _as_dataset(obj, of_dataset)


def _roll(name: str, rolling: Any, keep_attrs: bool | None = None, **options: Any) -> Labelled:
    def moved(data: Array) -> Array:
        return getattr(fastnn, f"moving_{name}")(
            _numbers(data),
            tuple(rolling.window),
            axis=obj.get_axis_num(rolling.dim),
            origin=tuple(0 if is_centred else "trailing" for is_centred in rolling.center),
            min_count=rolling.min_periods,
            dtype=floating(data.dtype) if name in ("sum", "mean") else _with_nan(data.dtype),
            skipna=True,
            **options,
        )

    _require(options.keys() <= {"ddof"})
    obj, variables = rolling.obj, {}
    if isinstance(obj, DataArray):
        _require(_has_numbers(obj.variable, "biuf"))
        return obj.reduce(moved, keep_attrs=keep_attrs)  # a result of the input's shape keeps its dimensions
    for key in obj.data_vars:
        variable, windows = obj.variables[key], rolling.rollings.get(key)
        variables[key] = variable.copy() if windows is None else getattr(Rolling(windows), name)(**options).variable
        variables[key].attrs = _attrs_of(variable, keep_attrs)
    return Dataset(variables, obj.coords, _attrs_of(obj, keep_attrs))


def _weigh(name: str, weighted: Any, dim: Any = None, *, skipna: Any = None, keep_attrs: Any = None) -> Labelled:
    def of_array(array: DataArray) -> DataArray:
        with _if_served:
            return _weighed(name, array, weights, _dims_of(array, dim), skipna)
        _require(isinstance(weighted.obj, Dataset))
        return getattr(array.weighted(weights), name)(dim, skipna=skipna, keep_attrs=keep_attrs)

    weights = weighted.weights
    _require(_dims_of(weighted.obj, dim) and _has_numbers(weights.variable, "biuf"))
    w = _numbers(weights.data)
    # In xarray, a NaN that is not skipped counts even with a weight of 0, and a variance can be negative.
    if not (_skips(skipna) and (name in ("sum", "mean") or w.dtype.kind in "bu")):
        _require(not is_chunked(w) and (w.min() >= 0 if _skips(skipna) else w.min() > 0))
    return _as_dataset(weighted.obj, lambda dataset: dataset.map(of_array, keep_attrs))


def _weighed(name: str, array: DataArray, weights: DataArray, dims: list[Any], skipna: Any) -> Any:
    _require(_has_numbers(array.variable, "biuf") and set(weights.dims) <= set(array.dims))
    filled = floating(array.dtype) if skipna and name in ("sum", "mean") else array.dtype  # as by fillna(0.0)
    dtype = np.promote_types(filled, weights.dtype if name == "sum" else _with_nan(weights.dtype))
    _require(dtype.kind == "f")

    def kernel(x: Array, w: Array) -> Array:
        w = Variable(weights.dims, w).set_dims(array.dims).data
        reduce = getattr(fastnn, f"reduce_{name}")
        return reduce(_numbers(x), array.get_axis_num(dims), dtype=dtype, skipna=_skips(skipna), weights=w)

    kept = [one for one in array.dims if one not in dims]
    cores = {"input_core_dims": [array.dims, weights.dims], "output_core_dims": [kept]}  # so no data is transposed
    join = "exact" if xarray.get_options()["arithmetic_join"] == "exact" else "inner"
    result = xarray.apply_ufunc(kernel, array, weights, **cores, join=join, dask="allowed")
    return result.transpose(*kept)  # which is for the coordinates


def _method(name: str, serve: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _if_served:
            _require(not any(isinstance(one, Iterator) for one in (*args, *kwargs.values())))  # it would be used up
            return serve(name, self._own, *args, **kwargs)
        return getattr(self._own, name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, f"xarray's ``{name}``, with the same arguments."
    return method


class _Wrapper:
    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_own"), name)  # which a copy lacks at first

    def __dir__(self) -> list[str]:
        return dir(self._own)

    def __repr__(self) -> str:
        return repr(self._own)


class Rolling(_Wrapper):
    """What `Accessor.rolling` gives. Any other method, such as ``median`` or ``construct``, is xarray's own.

    Examples
    --------
    >>> import xarray, fastnn.compat.xarray
    >>> xarray.DataArray([1e17, 1, 2, 3], dims="time").fastnn.rolling(time=2).sum().data[2:]
    array([3., 5.])
    """

    sum, mean, var, std, min, max = (_method(name, _roll) for name in ("sum", "mean", "var", "std", "min", "max"))

    def __iter__(self) -> Iterator[Any]:
        yield from self._own

    def __len__(self) -> int:
        return len(self._own)


class Weighted(_Wrapper):
    """What `Accessor.weighted` gives. Any other method, such as ``quantile``, is xarray's own.

    Examples
    --------
    >>> import xarray, fastnn.compat.xarray
    >>> depth, area = xarray.DataArray([np.nan, 4, 10], dims="cell"), xarray.DataArray([5, 1, 2], dims="cell")
    >>> float(depth.fastnn.weighted(area).mean("cell"))
    8.0
    """

    sum, mean, var, std = (_method(name, _weigh) for name in ("sum", "mean", "var", "std"))


class Accessor:
    """``obj.fastnn``. Each method gives the result of the object's own.

    Examples
    --------
    >>> import xarray, fastnn.compat.xarray
    >>> xarray.DataArray([[1, np.nan], [3, 8]], dims=("time", "place")).fastnn.mean("time").data
    array([2., 8.])
    """

    def __init__(self, own: Labelled) -> None:
        self._own = own

    sum, prod, mean, var, std = (_method(name, _reduce) for name in ("sum", "prod", "mean", "var", "std"))
    min, max, median, count = (_method(name, _reduce) for name in ("min", "max", "median", "count"))
    argmin, argmax = _method("argmin", _find), _method("argmax", _find)
    quantile = _method("quantile", _rank)

    def rolling(self, *args: Any, **kwargs: Any) -> Rolling:
        """xarray's ``rolling``, with the same arguments."""
        return Rolling(self._own.rolling(*args, **kwargs))

    def weighted(self, weights: DataArray) -> Weighted:
        """xarray's ``weighted``."""
        return Weighted(self._own.weighted(weights))


# A registered accessor would be cached in its object: a cycle, which keeps a large temporary until a collection.
DataArray.fastnn = Dataset.fastnn = property(Accessor)
