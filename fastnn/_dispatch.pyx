"""Chunked or not: a call on Dask arrays becomes a graph, and any other runs on its arrays' device."""

from fastnn._ops.execution cimport Cache

from fastnn._core.meaning import is_chunked, is_masked, plain
from fastnn._core.pairs import refuse_mismatch
from fastnn._devices import BACKENDS, adopt, adopt_all, adopt_tensors, viewed
from fastnn._masked import reduce_masked
from fastnn._ops.execution import CACHE

cdef dict backends = BACKENDS
cdef dict variants = {}  # by an operation, and a bit for each input that is left out


cpdef dispatch(operation, tuple values, tuple arguments, out, Cache cache=CACHE):
    backend = backends.get(type(values[0]))
    for value in values:
        if type(value) is not type(values[0]):
            backend = None
    if backend is None and (adopted := adopt_tensors(values)):
        backend, values = adopted
    elif backend is None:
        names, values = operation.names, checked_operands(operation, values)
        if any(map(is_chunked, values)):
            from fastnn._dask import build

            inputs = dict(zip(names, map(viewed, names, values)))
            return build(operation.alone or operation, inputs, operation.parse(*arguments), out)
        first, (backend, values) = values[0], adopt_all(names, values)
        if is_masked(first):
            inputs = dict(zip(names, values), x=first)
            return reduce_masked(operation.alone or operation, inputs, operation.parse(*arguments), out)
    return cache.run(backend, operation, values, arguments, out)


def dispatch_given(operation, tuple values, tuple arguments, out, Cache cache=CACHE):
    """For an operation whose inputs may be None or left off, all but the first and grad."""
    cdef tuple names = operation.names
    cdef int number, absent = (1 << len(names)) - (1 << len(values))
    for number in range(1, len(values)):
        if values[number] is None and names[number] != "grad":
            absent |= 1 << number
    if not absent:
        return dispatch(operation, values, arguments, out, cache)
    if (variant := variants.get((operation, absent))) is None:
        given = [names[number] for number in range(len(values)) if not absent >> number & 1]
        variant = variants[operation, absent] = operation.alone.taking(*given)
    values = tuple([values[number] for number in range(len(values)) if not absent >> number & 1])
    return dispatch(variant, values, arguments, out, cache)


def as_array(name, value, is_second=False, may_be_masked=False):
    """A NumPy, CuPy or Dask array."""
    return viewed(name, checked(name, value, is_second, may_be_masked))


def beside(array, values):
    """NumPy values, where they can be combined with the array."""
    return values if is_chunked(array) else adopt("x", array)[0].beside(array, values)


cdef tuple checked_operands(operation, tuple values):
    names, first = operation.names, values[0]
    operands = [checked(names[0], first, False, operation.honours_masks)]
    for name, value in zip(names[1:], values[1:]):
        operands.append(checked(name, value, True, False))
        if type(first) not in backends and type(value) not in backends:
            refuse_mismatch(names[0], first, name, value, operation.broadcasts or operation.arranges)
    return tuple(operands)


cdef checked(name, value, bint is_second, bint may_be_masked):
    if type(value) in backends or is_chunked(value):
        return value
    return plain(name, value, is_second=is_second, may_be_masked=may_be_masked)
