"""A call's operands: tensors if the caller has imported TensorFlow and passes one, and else arrays."""

import sys
from typing import Any

import numpy as np

from fastnn._core.backend import Array
from fastnn._core.limits import MOST_AXES
from fastnn._core.meaning import is_masked, plain
from fastnn._dispatch import as_array

_NEVER_TENSORS = frozenset({np.ndarray, bool, int, float, complex, type(None)})


def tensorflow_for(*values: Any) -> Any:
    """The module, if any value is or holds one of its tensors or variables; else None."""
    tf = sys.modules.get("tensorflow")
    for value in values if tf is not None else ():
        if _holds_tensor(tf, value):
            return tf
    return None


def _holds_tensor(tf: Any, value: Any, depth: int = MOST_AXES) -> bool:
    if type(value) in _NEVER_TENSORS or isinstance(value, np.generic):  # which `tf.is_tensor` is slow to say
        return False
    if not isinstance(value, list | tuple):
        return tf.is_tensor(value) or isinstance(value, tf.experimental.ExtensionType | tf.distribute.DistributedValues)
    if depth == 0 or _NEVER_TENSORS.issuperset(map(type, value)):
        return False
    return any(_holds_tensor(tf, item, depth - 1) for item in value if item is not value)


def converted(named: dict[str, Any], hint: str | None = None, tf: Any = None) -> tuple[Any, list[Array]]:
    """TensorFlow and tensors if it is given or any value holds one, or else None and arrays. Python's numbers take the
    dtype of a tensor among them, or else the hint's, or else TensorFlow's default."""
    first = next(iter(named))
    tensors = {name: tensor(name, value, name != first) for name, value in named.items() if tensorflow_for(value)}
    if not tensors:
        arrays = [array(name, value, hint, is_second=name != first) for name, value in named.items()]
        return tf, arrays if tf is None else list(map(tf.convert_to_tensor, arrays))
    dtype = next(iter(tensors.values())).dtype
    return sys.modules["tensorflow"], [
        tensors[name] if name in tensors else tensor(name, value, name != first, dtype=dtype)
        for name, value in named.items()
    ]


def tensor(name: str, value: Any, is_second: bool = False, **options: Any) -> Any:
    return sys.modules["tensorflow"].convert_to_tensor(_plain_beside_tensors(name, value, is_second), **options)


def _plain_beside_tensors(name: str, value: Any, is_second: bool) -> Any:
    """TensorFlow would drop a mask or a unit."""
    if not tensorflow_for(value):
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
    numbers = values.filled(0) if is_masked(values) else values
    fits = values.dtype.kind == "i" and (numbers == numbers.astype(np.int32)).all()
    return values.astype(np.int32) if fits else values


def check_rank(name: str, x: Array, least: int, most: int = 64) -> None:
    if not least <= x.ndim <= most:
        raise ValueError(f"{name} has shape {x.shape}, but must have rank {least}{'' if least == most else ' or more'}")


def on_host(values: Any) -> Any:
    return values.tolist() if hasattr(type(values), "tolist") else values
