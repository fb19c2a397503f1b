"""An array as kernels see it: elements numbered in C order, read and written in runs of any type.

A kernel computes in one type on runs that fit the cache. Whatever else the array's dtype or strides
need happens here, run by run, so no converted copy of an array is ever made.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

cdef enum:
    STAGE = 256  # elements that pass through the stack at a time
    STAGE_WORDS = 2 * STAGE


@cython.final
@cython.freelist(8)
cdef class Span:
    """Exports the bytes from an array's lowest element to its highest. Memoryviews know no half floats."""

    cdef Py_buffer array
    cdef int64_t before, after  # bytes on either side of the first element's start

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <uint8_t*>self.array.buf - self.before, self.before + self.after, True, flags)

    def __dealloc__(self):
        PyBuffer_Release(&self.array)


@cython.final
cdef class Strides:
    """An array's axes, innermost first, and merged where their strides allow."""

    def __cinit__(self, Span span, int64_t itemsize):
        self.length[0], self.step[0], self.rank = span.array.itemsize // itemsize, itemsize, 1
        self.origin = span.before
        cdef int64_t length, step
        cdef int axis, last
        for axis in reversed(range(span.array.ndim)):
            length, step, last = span.array.shape[axis], span.array.strides[axis], self.rank - 1
            if step == self.length[last] * self.step[last]:
                self.length[last] *= length
            elif length > 1:
                self.rank += self.length[last] > 1
                self.length[self.rank - 1], self.step[self.rank - 1] = length, step


@cython.no_gc
cdef class Operand:
    cdef int view(self, array, ElementType type) except -1:
        """Takes an array that is not empty. `type` is that of its elements, or of the parts of complex ones."""
        cdef Span span = Span.__new__(Span)
        PyObject_GetBuffer(array, &span.array, PyBUF_STRIDES)
        span.after = span.array.itemsize
        cdef int axis
        for axis in range(span.array.ndim):
            span.before += (span.array.shape[axis] - 1) * max(-span.array.strides[axis], 0)
            span.after += (span.array.shape[axis] - 1) * max(span.array.strides[axis], 0)
        self.memory = span

        self.type, self.itemsize = type, size_of(type)
        self.size = span.array.len // self.itemsize
        cdef int64_t alignment = self.itemsize // 2 if type >= COMPLEX64 else self.itemsize
        self.dense = PyBuffer_IsContiguous(&span.array, b"C") and <uintptr_t>span.array.buf % alignment == 0
        if not self.dense:
            self.strides = Strides(span, self.itemsize)
        return 0

    cdef void convert(
        self, void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    ) noexcept nogil:
        """Each instruction set's subclass supplies this."""

    cdef void* address(self, int64_t offset) noexcept nogil:
        """Of an element of a dense array."""
        return <void*>&self.memory[offset * self.itemsize]

    cdef const void* hint(self, int64_t offset) noexcept nogil:
        """An address to prefetch for an element, which need not exist."""
        return <const void*>(<uintptr_t>&self.memory[0] + offset * self.itemsize * self.dense)

    cdef bint holds(self, ElementType type) noexcept nogil:
        """Whether a kernel that computes in `type` can use the array's own memory."""
        return self.dense and self.type == type

    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil:
        if self.dense:
            self.convert(to, type, self.address(offset), self.type, count)
            return
        cdef int64_t stage[STAGE_WORDS]
        cdef int64_t done = 0, n
        while done < count:
            n = min(<int64_t>STAGE, count - done)
            self.copy_strided(offset + done, n, <uint8_t*>stage, False)
            self.convert(<uint8_t*>to + done * size_of(type), type, stage, self.type, n)
            done += n

    cdef void write(self, int64_t offset, int64_t count, const void* values, ElementType type) noexcept nogil:
        if self.dense:
            if values != self.address(offset):
                self.convert(self.address(offset), self.type, values, type, count)
            return
        cdef int64_t stage[STAGE_WORDS]
        cdef int64_t done = 0, n
        while done < count:
            n = min(<int64_t>STAGE, count - done)
            self.convert(stage, self.type, <const uint8_t*>values + done * size_of(type), type, n)
            self.copy_strided(offset + done, n, <uint8_t*>stage, True)
            done += n

    cdef const void* fetch(self, int64_t offset, int64_t count, void* buffer, ElementType type) noexcept nogil:
        """A run as `type`: in place if possible, else in `buffer`."""
        if self.holds(type):
            return self.address(offset)
        self.read(offset, count, buffer, type)
        return buffer

    cdef const void* fetch_via(
        self, ElementType via, int64_t offset, int64_t count, void* buffer, ElementType type
    ) noexcept nogil:
        """The same, for values that are first rounded to `via`."""
        if via == self.type or via == type:
            return self.fetch(offset, count, buffer, type)
        cdef int64_t stage[STAGE_WORDS]
        cdef int64_t done = 0, n
        while done < count:
            n = min(<int64_t>STAGE, count - done)
            self.read(offset + done, n, stage, via)
            self.convert(<uint8_t*>buffer + done * size_of(type), type, stage, via, n)
            done += n
        return buffer

    cdef void* target(self, int64_t offset, void* buffer, ElementType type) noexcept nogil:
        """Where to compute a run of `type` that then goes to `write`."""
        return self.address(offset) if self.holds(type) else buffer

    cdef void copy_strided(self, int64_t offset, int64_t count, uint8_t* packed, bint inwards) noexcept nogil:
        cdef int64_t n, position, rest
        cdef uint8_t* element
        cdef int axis
        while count:
            position, rest = self.strides.origin, offset
            for axis in range(self.strides.rank):
                position += rest % self.strides.length[axis] * self.strides.step[axis]
                rest //= self.strides.length[axis]
            element = <uint8_t*>&self.memory[position]
            n = min(count, self.strides.length[0] - offset % self.strides.length[0])
            if inwards:
                copy_items(element, self.strides.step[0], packed, self.itemsize, n, self.itemsize)
            else:
                copy_items(packed, self.itemsize, element, self.strides.step[0], n, self.itemsize)
            packed += n * self.itemsize
            offset += n
            count -= n


cdef void copy_items(
    uint8_t* to, int64_t to_step, const uint8_t* items, int64_t step, int64_t count, int size
) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        # With a constant size, the copy is one instruction.
        if size == 4:
            memcpy(to + i * to_step, items + i * step, 4)
        elif size == 2:
            memcpy(to + i * to_step, items + i * step, 2)
        elif size == 8:
            memcpy(to + i * to_step, items + i * step, 8)
        else:
            memcpy(to + i * to_step, items + i * step, size)
