"""Importing this module gives xarray's ``DataArray`` and ``Dataset`` the accessor ``.fastnn``."""

from collections.abc import Callable, Iterator
from typing import Any

import xarray

from fastnn.compat.xarray._operands import Labelled, if_served, require
from fastnn.compat.xarray._reductions import find, rank, reduce
from fastnn.compat.xarray._rolling import roll
from fastnn.compat.xarray._weighted import weigh

__all__ = ["Accessor", "Rolling", "Weighted"]


def _method(name: str, serve: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with if_served:
            require(not any(isinstance(one, Iterator) for one in (*args, *kwargs.values())))  # it can be read only once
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

    sum, mean, var, std, min, max = (_method(name, roll) for name in ("sum", "mean", "var", "std", "min", "max"))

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

    sum, mean, var, std = (_method(name, weigh) for name in ("sum", "mean", "var", "std"))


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

    sum, prod, mean, var, std = (_method(name, reduce) for name in ("sum", "prod", "mean", "var", "std"))
    min, max, median, count = (_method(name, reduce) for name in ("min", "max", "median", "count"))
    argmin, argmax = _method("argmin", find), _method("argmax", find)
    quantile = _method("quantile", rank)

    def rolling(self, *args: Any, **kwargs: Any) -> Rolling:
        """xarray's ``rolling``, with the same arguments."""
        return Rolling(self._own.rolling(*args, **kwargs))

    def weighted(self, weights: xarray.DataArray) -> Weighted:
        """xarray's ``weighted``."""
        return Weighted(self._own.weighted(weights))


# A registered accessor would be cached in its object: a cycle, which keeps a large temporary until a collection.
xarray.DataArray.fastnn = xarray.Dataset.fastnn = property(Accessor)
