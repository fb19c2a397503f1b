"""A call's operands: tensors if the caller has imported TensorFlow and passes one, and else arrays."""

import sys
from typing import Any

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.limits import MOST_AXES
from fastnn._core.meaning import plain
from fastnn._dispatch import as_array

Tensor = Any
_NEVER_TENSORS = frozenset({np.ndarray, bool, int, float, complex, type(None)})


class _TensorFlow:
    """The module, which whoever passes a tensor has imported."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(sys.modules.get("tensorflow"), name))


tf: Any = _TensorFlow()


def holds_tensor(value: Any, depth: int = MOST_AXES) -> bool:
    """Or a variable, also in a nested list. The usual cases come first, since `tf.is_tensor` is slow."""
    if type(value) in _NEVER_TENSORS or isinstance(value, np.generic) or sys.modules.get("tensorflow") is None:
        return False
    if isinstance(value, tf.Tensor):
        return True
    if not isinstance(value, list | tuple):
        return tf.is_tensor(value) or isinstance(value, tf.experimental.ExtensionType | tf.distribute.DistributedValues)
    if depth == 0 or _NEVER_TENSORS.issuperset(map(type, value)):
        return False
    return any(holds_tensor(item, depth - 1) for item in value if item is not value)


def converted(named: dict[str, Any], hint: str | None = None, as_tensors: bool = False) -> list[Array]:
    """Tensors if any value holds one. Python's numbers take its dtype, or else the hint, or else TensorFlow's own."""
    first = next(iter(named))
    tensors = {name: tensor(name, value, name != first) for name, value in named.items() if holds_tensor(value)}
    if not tensors:
        arrays = [array(name, value, hint, name != first) for name, value in named.items()]
        return list(map(tf.convert_to_tensor, arrays)) if as_tensors else arrays
    dtype = next(iter(tensors.values())).dtype
    return [tensors[name] if name in tensors else tensor(name, named[name], name != first, dtype) for name in named]


def tensor(name: str, value: Any, is_second: bool = False, dtype: Any = None, hint: Any = None) -> Tensor:
    if dtype is None and isinstance(value, tf.Tensor) and tf.executing_eagerly():
        return value  # converting takes its time even to do nothing
    return tf.convert_to_tensor(_plain_beside_tensors(name, value, is_second), dtype, hint)


def _plain_beside_tensors(name: str, value: Any, is_second: bool) -> Any:
    """TensorFlow would drop a mask or a unit."""
    if not holds_tensor(value):
        return plain(name, value, is_second=is_second)
    if isinstance(value, list | tuple):
        return [_plain_beside_tensors(f"{name}[{number}]", item, is_second) for number, item in enumerate(value)]
    return value


def array(name: str, value: Any, hint: str | None, is_second: bool = False, may_be_masked: bool = False) -> Array:
    values = as_array(name, value, is_second, may_be_masked)
    if not isinstance(value, list | tuple | int | float) or isinstance(value, np.generic):
        return values
    if hint and (not values.size or (hint != "bool" and values.dtype.kind in "iuf")):
        return values.astype(hint)
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    is_too_large = values.dtype.kind != "i" or (values != values.astype(np.int32)).any()
    return values if is_too_large else values.astype(np.int32)


def check_rank(name: str, x: Array, least: int, most: int = MOST_AXES) -> None:
    if not least <= x.ndim <= most:
        raise ValueError(f"{name} has shape {x.shape}, but must have rank {least}{'' if least == most else ' or more'}")


def on_host(values: Any) -> Any:
    return values.tolist() if hasattr(type(values), "tolist") else values


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else tf.cast(x, dtype)  # which takes its time even to do nothing


def widened(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32) if x.dtype in (tf.float16, tf.bfloat16) else x
