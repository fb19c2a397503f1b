"""The drop-ins' errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@cache
def _both(first: type, second: type) -> type[Exception]:
    def rebuilt(error: Exception) -> tuple[object, ...]:
        return _blank, (first, second, error.args), vars(error)

    return type(first.__name__, (first, second), {"__module__": first.__module__, "__reduce__": rebuilt})


def _blank(first: type, second: type, arguments: tuple[object, ...]) -> Exception:
    kind = _both(first, second)
    return kind.__new__(kind, *arguments)


def also(error: Exception, other: type[Exception]) -> Exception:
    """The same error, of a class that is `other` as well: so a program written for the peer catches it too."""
    if isinstance(error, other):
        return error
    twin = _blank(type(error), other, error.args)
    vars(twin).update(vars(error))
    return twin.with_traceback(error.__traceback__)


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"install the extra fastnn-kernels[{extra}], as in `pip install '.[{extra}]'`"
        raise ModuleNotFoundError(f"this needs {error.name}: {advice}", name=error.name) from error
