"""The error for a framework that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = (
            f"this needs {error.name}: install the extra fastnn-kernels[{extra}], as in `pip install '.[{extra}]'`"
        )
        raise ModuleNotFoundError(message, name=error.name) from error
