"""Chunked or not: a call on Dask arrays becomes a graph, and any other runs on its arrays' device."""

from fastnn._ops.execution cimport Cache

import sys

from fastnn._devices import BACKENDS, adopt, adopt_all
from fastnn._ops.execution import CACHE

cdef dict backends = BACKENDS


def dispatch(operation, tuple values, tuple arguments, out, Cache cache=CACHE):
    backend = backends.get(type(values[0]))
    for value in values:
        if type(value) is not type(values[0]):
            backend = None
    if backend is None:
        if any(map(is_chunked, values)):
            from fastnn._dask import build

            inputs = tuple(map(as_array, operation.names, values))
            return build(operation, inputs, operation.parse(*arguments), out)
        backend, values = adopt_all(operation.names, values)
    return cache.run(backend, operation, values, arguments, out)


def is_chunked(value):
    if type(value) in BACKENDS or "dask.array" not in sys.modules:
        return False
    return isinstance(value, (sys.modules["dask.array"].Array, sys.modules["dask.array.core"].Array))


def as_array(name, value):
    """A NumPy, CuPy or Dask array."""
    return value if is_chunked(value) else adopt(name, value)[1]


def beside(array, values):
    """NumPy values, where they can be combined with the array."""
    return values if is_chunked(array) else adopt("x", array)[0].beside(array, values)
