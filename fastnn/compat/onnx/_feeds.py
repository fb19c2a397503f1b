"""A session's inputs, as ONNX Runtime can read them."""

from typing import Any

import numpy as np

from fastnn._core.arguments import shown
from fastnn._core.dtypes import REALS_AND_BOOL, element_of, native
from fastnn._core.meaning import plain
from fastnn._dispatch import as_array

_FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


class Feeds:
    def __init__(self, inputs: list[Any]) -> None:
        self.floats = {one.name: _FLOATS[one.type] for one in inputs if one.type in _FLOATS}
        self.first = inputs[0].name if inputs else None

    def converted(self, input_feed: Any) -> dict[str, Any]:
        if not hasattr(input_feed, "keys"):
            raise TypeError(f"input_feed is a {type(input_feed).__name__}, but must map names to arrays")
        return {name: self.value(name, value) for name, value in dict(input_feed).items()}

    def value(self, name: str, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.isnative:
            return value
        if value is None or type(value).__module__.startswith("onnxruntime"):
            return value
        label, is_second = f"input_feed[{name!r}]", name != self.first
        if name in self.floats and not isinstance(value, np.ndarray):
            return _as_floats(label, value, self.floats[name], is_second)
        return _readable(label, value, is_second)


def _readable(name: str, value: Any, is_second: bool) -> Any:
    """A tensor, a sequence or a map. ONNX Runtime would ignore a mask, a unit and a byte order."""
    if isinstance(value, dict):
        return {key: _readable(f"{name}[{key!r}]", item, is_second) for key, item in value.items()}
    if isinstance(value, list) and not set(map(type, value)) <= {bool, int, float, str}:
        return [_readable(f"{name}[{number}]", item, is_second) for number, item in enumerate(value)]
    value = plain(name, value, is_second=is_second)
    return value.astype(native(value.dtype)) if isinstance(value, np.ndarray) and not value.dtype.isnative else value


def _as_floats(name: str, values: Any, dtype: Any, is_second: bool) -> Any:
    array = as_array(name, values, is_second)
    if array.dtype.kind not in "OSU":  # these may yet be numbers, such as fractions
        element_of(name, array.dtype, REALS_AND_BOOL)
    try:
        return array.astype(dtype, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} is {shown(values)}, but must hold numbers that fit {dtype.__name__}") from error
