"""The way from a call to a kernel. All that does not depend on the arrays' addresses and values is done once.

It is compiled, since a small call spends most of its time here.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from functools import partial
from itertools import combinations

import numpy as np

from fastnn._core.dtypes import native
from fastnn._core.layout import Layout, overlaps_itself, share_memory
from fastnn._core.meaning import is_masked, refuse_own_arithmetic
from fastnn._regions import Cells

cnp.import_array()

cdef uint64_t MIXER = 0x9E3779B97F4A7C15
cdef object CELLS = Cells

cdef enum:
    KEY_WORDS = 1024  # enough for any checked call
    MOST_LAUNCHES = 16

cdef enum Tag:
    INTEGER, REAL, TUPLE, CONSTANT, DTYPE, TEXT

cdef struct Key:
    int used
    uint64_t hash
    int64_t words[KEY_WORDS]


@cython.final
cdef class Prepared:
    """A call for inputs of known layouts. The first one's axis order is that of the work, and of a new result.

    `operation` is a subclass of Call, such as Reduce. Its instance makes a plan, and the back end a kernel of that.
    """

    cdef object backend, call, device, kernel, new_result, check_values, keeps_alive
    cdef bytes key
    cdef tuple order, result_order
    cdef list results
    cdef dict launches  # on a device, by the layouts of each `out` that has been checked and written
    cdef bint is_transposed, is_scalar, is_tuple, broadcasts

    def __init__(self, backend, operation, options, inputs):
        layouts = [Layout(*backend.describe(array)) for array in inputs]
        self.device = one_device([layout.device for layout in layouts])
        self.backend, self.call = backend, operation(*layouts, *options)
        self.order, self.results = self.call.work_order(layouts[0].order()), self.call.results()
        self.result_order, self.is_tuple = self.call.result_order(self.order), len(self.results) > 1
        self.is_transposed = any(list(order) != sorted(order) for order in (self.order, self.result_order))
        self.is_transposed &= not self.call.arranges
        self.is_scalar = not all([result.shape for result in self.results])
        self.broadcasts = self.call.broadcasts and any([layout.shape != layouts[0].shape for layout in layouts])
        self.check_values = self.call.check_values
        self.launches = None if None in [layout.device for layout in layouts] else {}
        rank = len(self.result_order)
        allocators = [
            backend.allocator(shape, dtype, self.result_order if len(shape) == rank else tuple(range(len(shape))))
            for shape, dtype in self.results
        ]
        self.new_result = partial(call_each, allocators) if self.is_tuple else allocators[0]
        self.kernel = partial(fill, self.call.fill, len(self.results)) if 0 in layouts[0].shape else None

    cdef run(self, tuple inputs, out):
        if self.check_values is not None:
            self.check_values(inputs[len(inputs) - 1])
        if self.launches and self.backend.is_ready(self.device) and (result := self.repeat(inputs, out)) is not None:
            return result
        if out is not None and self.is_tuple:
            out = self.checked_tuple(out)
        elif out is not None:
            self.check_out(out, self.results[0])
        if self.device is not None:
            return self.backend.on_device(self.device, self.compute, inputs, out, self.new_result)
        result = self.compute(inputs, out)
        if self.is_scalar and out is None:
            return tuple([one if one.ndim else one[()] for one in result]) if self.is_tuple else result[()]
        return result

    cdef repeat(self, tuple inputs, out):
        """The result, if only the arrays' addresses are new. Then nothing is checked, transposed or bound again."""
        if (launch := self.launches.get(self.layouts_of(out))) is None:
            return None
        if out is None:
            out = self.new_result()
        elif not self.can_write(inputs, out) or (self.is_tuple and any(self.may_overlap(out))):
            return None
        launch(*(inputs + (out if self.is_tuple else (out,))))
        return out

    cdef tuple layouts_of(self, out):
        cdef tuple arrays = () if out is None else out if self.is_tuple and type(out) is tuple and out else (out,)
        return tuple([self.backend.describe(one) if type(one) is self.backend.array_type else None for one in arrays])

    cpdef compute(self, tuple inputs, out):
        layouts = None if self.launches is None else self.layouts_of(out)
        if out is None:
            out = self.new_result()
        elif not self.can_write(inputs, out):
            result = self.compute(inputs, None)
            for to, values in zip(out, result) if self.is_tuple else [(out, result)]:
                self.backend.copy(to, values)
            return out
        if self.kernel is None:  # only now, since planning for a result that cannot exist could take all memory
            self.kernel = self.call.prepare(self.backend, self.order)
        if self.broadcasts:
            shape = inputs[0].shape
            inputs = (inputs[0], *[np.broadcast_to(one, shape) for one in inputs[1:]])  # which CuPy takes over
        target = out
        if self.is_transposed:
            inputs = transposed(inputs, self.order)
            target = transposed(out, self.result_order) if self.is_tuple else out.transpose(self.result_order)
        if self.is_tuple:
            self.kernel(*inputs, *target)
        elif len(inputs) == 1:
            self.kernel(inputs[0], target)
        elif len(inputs) == 2:
            self.kernel(inputs[0], inputs[1], target)
        else:
            self.kernel(*(inputs + (target,)))
        if not (layouts is None or None in layouts or layouts in self.launches or len(self.launches) >= MOST_LAUNCHES):
            arrays = inputs + (target if self.is_tuple else (target,))
            self.launches[layouts] = self.backend.by_address(self.kernel, arrays)
        return out

    cdef bint can_write(self, tuple inputs, out) except -1:
        """Whether a kernel can write to `out` without changing what it has yet to read."""
        if type(out) is tuple:
            return all([self.can_write(inputs, one) for one in out])
        first, backend = inputs[0], self.backend
        if backend.may_overlap(first, out) and not (
            self.call.elementwise
            and (first.strides, first.itemsize) == (out.strides, out.itemsize)
            and backend.address(first) == backend.address(out)
        ):
            return False
        for number in range(1, len(inputs)):
            if backend.may_overlap(inputs[number], out):
                return False
        return True

    cdef tuple checked_tuple(self, out):
        if not isinstance(out, (tuple, list)):
            raise TypeError(f"out is a {type(out).__name__}, but must be a pair of arrays, like the result")
        if len(out) != len(self.results):
            raise ValueError(f"out has length {len(out)}, but must be a pair of arrays, like the result")
        for array, result in zip(out, self.results):
            self.check_out(array, result)
        backend = self.backend
        for pair in self.may_overlap(out):
            if share_memory(*[(backend.address(array), Layout(*backend.describe(array))) for array in pair]):
                raise ValueError("out holds two arrays that overlap, but each result must have memory of its own")
        return tuple(out)

    cdef list may_overlap(self, arrays):
        return [pair for pair in combinations(arrays, 2) if self.backend.may_overlap(*pair)]

    cdef check_out(self, out, result):
        if not isinstance(out, self.backend.array_type):
            raise TypeError(f"out is a {type(out).__name__}, but must be a {self.backend.name} array like the result")
        if type(out) is not self.backend.array_type:
            refuse_own_arithmetic("out", out)
            if is_masked(out):
                raise TypeError("out is a masked array, but the result has no mask; pass a plain array")
        shape, strides, dtype, _, *device = self.backend.describe(out)
        if device:
            one_device([self.device, *device])
        if dtype != result.dtype and (device or native(dtype) != result.dtype):
            raise TypeError(f"out has dtype {dtype}, but must have the result's: {result.dtype}")
        if shape != result.shape:
            raise ValueError(f"out has shape {shape}, but must have the result's: {result.shape}")
        if not out.flags.c_contiguous and overlaps_itself(shape, strides, dtype.itemsize):
            raise ValueError(f"out has strides {strides} for shape {shape}, but must not overlap itself")
        if isinstance(out, cnp.ndarray) and not out.flags.writeable:
            raise ValueError("out is read-only, but must be writable")


def fill(value, count, *arrays):
    for array in arrays[-count:]:
        array[...] = value


def call_each(list functions):
    return tuple([function() for function in functions])


cdef tuple transposed(tuple arrays, tuple order):
    return tuple([array.transpose(order) if array.ndim == len(order) else array for array in arrays])


cdef one_device(devices):
    named = sorted({device for device in devices if device is not None})
    if len(named) > 1:
        raise TypeError(f"the arrays are on CUDA devices {named}, but must all be on one")
    return named[0] if named else None


@cython.final
cdef class Cache:
    """The calls that were prepared last, by their keys' hashes. If two have the same, the later replaces the other."""

    def __init__(self, Py_ssize_t capacity=256):
        self.calls, self.capacity = {}, capacity

    def clear(self):
        self.calls.clear()

    cpdef run(self, backend, operation, tuple inputs, tuple arguments, out, bint are_parsed=False):
        return (<Prepared>self.find(backend, operation, inputs, arguments, are_parsed)).run(inputs, out)

    def compute(self, backend, operation, dict inputs, tuple options, out):
        """For a kernel that is made of other calls. It is on its device and stream already, and checks no `out`."""
        arrays = tuple(inputs.values())
        return (<Prepared>self.find(backend, operation.taking(*inputs), arrays, options, True)).compute(arrays, out)

    cdef find(self, backend, operation, tuple inputs, tuple arguments, bint are_parsed):
        """Plain arguments that were seen before are not even parsed."""
        cdef Key key
        cdef bint has_key = make_key(&key, backend, operation, inputs, arguments, are_parsed)
        if not has_key and not are_parsed:
            return self.find(backend, operation, inputs, operation.parse(*arguments), True)
        cdef Prepared prepared = self.calls.get(key.hash >> 34) if has_key else None
        if prepared is None or not is_same(prepared.key, &key):
            prepared = Prepared(backend, operation, arguments if are_parsed else operation.parse(*arguments), inputs)
            if has_key:
                prepared.key, prepared.keeps_alive = (<char*>key.words)[: 8 * key.used], arguments
                self.calls[key.hash >> 34] = prepared
            if len(self.calls) > self.capacity:
                del self.calls[next(iter(self.calls))]
        return prepared


CACHE = Cache()


cdef bint make_key(Key* key, backend, operation, tuple inputs, tuple arguments, bint are_parsed) except -1:
    """If the call can have one. Unlike a tuple, it tells 1 from 1.0 and True, and needs no object for each number."""
    cdef int axis
    key.used = key.hash = 0
    put(key, <size_t><void*>backend, <size_t><void*>operation + are_parsed)
    for array in inputs:
        if type(array) is cnp.ndarray:
            put_dtype(key, (<cnp.ndarray>array).descr)
            put(key, -1, cnp.PyArray_NDIM(array))
            for axis in range(cnp.PyArray_NDIM(array)):
                put(key, cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis))
        elif not put_plain(key, backend.describe(array)):
            return False
    return put_plain(key, arguments)


cdef inline bint is_same(bytes words, const Key* key) noexcept:
    return len(words) == 8 * key.used and memcmp(<char*>words, key.words, 8 * key.used) == 0


cdef inline void put(Key* key, int64_t first, int64_t second) noexcept:
    key.words[key.used], key.words[key.used + 1] = first, second
    key.used += 2
    key.hash = (key.hash ^ key.hash >> 29 ^ <uint64_t>first ^ <uint64_t>second * MIXER) * MIXER


cdef inline void put_dtype(Key* key, cnp.dtype dtype) noexcept:
    put(key, DTYPE, dtype.type_num + (<int64_t>dtype.byteorder << 32))


cdef bint put_plain(Key* key, value) except -1:
    """Whether the value is of a type that cannot change, and could be added."""
    cdef int64_t word
    cdef int64_t text[2]
    cdef int overflow
    cdef double real
    if key.used > KEY_WORDS - 200:  # which leaves room for an array
        return False
    if type(value) is int:
        put(key, INTEGER, PyLong_AsLongLongAndOverflow(value, &overflow))
        return not overflow
    if type(value) is float:
        real = value
        memcpy(&word, &real, sizeof(word))
        put(key, REAL, word)
    elif type(value) is tuple:
        put(key, TUPLE, len(<tuple>value))
        for item in <tuple>value:
            if not put_plain(key, item):
                return False
    elif value is None or type(value) is bool or type(value) is CELLS:
        put(key, CONSTANT, <size_t><void*>value)
    elif type(value) is str and len(<str>value) <= 16 and PyUnicode_KIND(value) == 1:
        text[0] = text[1] = 0
        memcpy(text, PyUnicode_DATA(value), len(<str>value))
        put(key, TEXT, len(<str>value))
        put(key, text[0], text[1])
    elif isinstance(value, cnp.dtype):
        put_dtype(key, value)
    else:
        return False
    return True
