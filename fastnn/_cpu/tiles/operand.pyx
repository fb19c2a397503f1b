"""An array as kernels see it: elements numbered in C order, read and written in runs of any type.

A kernel computes in one type on runs that fit the cache. Whatever else the array's dtype, strides or byte order
need happens here, run by run. So no array is ever copied whole, and a view gets the bits that its copy would.
"""

cimport cython
cimport numpy as cnp

cnp.import_array()

cdef enum:
    STAGE = 512  # elements that pass through the stack at a time
    STAGE_WORDS = 2 * STAGE


cdef int memory_of(Memory* to, value) except -1:
    cdef cnp.ndarray array = <cnp.ndarray?>value
    to.data = <uint8_t*>cnp.PyArray_DATA(array)
    to.rank, to.itemsize = cnp.PyArray_NDIM(array), cnp.PyArray_ITEMSIZE(array)
    to.is_aligned, to.is_swapped = cnp.PyArray_ISALIGNED(array), cnp.PyArray_ISBYTESWAPPED(array)
    for axis in range(to.rank):
        to.lengths[axis], to.steps[axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)
    return 0


@cython.no_gc
cdef class Operand:
    def __init__(self, ElementType type):
        """`type` is that of the elements, or of the parts of complex ones."""
        self.type, self.itemsize = type, size_of(type)

    cdef int view(self, value) except -1:
        """Takes an array that is not empty, and that the caller keeps alive."""
        cdef Memory memory
        memory_of(&memory, value)
        self.view_memory(&memory, memory.data)
        return 0

    cdef void view_memory(self, const Memory* memory, uint8_t* data) noexcept nogil:
        cdef int axis
        self.origin, self.end, self.size = data, data + memory.itemsize, 1 + (memory.itemsize > self.itemsize)
        self.strides.clear(self.itemsize)
        self.strides.add_outer(self.size, self.itemsize)
        for axis in reversed(range(memory.rank)):
            self.strides.add_outer(memory.lengths[axis], memory.steps[axis])
            self.end += (memory.lengths[axis] - 1) * max(memory.steps[axis], 0)
            self.size *= memory.lengths[axis]
        cdef int parts = 2 if self.type in (COMPLEX64, COMPLEX128) else 1
        self.strides.swapped = self.itemsize // parts if memory.is_swapped else 0
        self.has_rows = memory.is_aligned and not memory.is_swapped and self.strides.step[0] == self.itemsize
        self.dense = self.has_rows and self.strides.rank == 1

    cdef void copy(self, int64_t offset, int64_t count, void* packed, bint packing) noexcept nogil:
        """Out of the array or into it, in its own type."""
        self.copy_strided(packed, self.origin, self.strides, offset, count, self.itemsize, packing)

    cdef void* address(self, int64_t offset) noexcept nogil:
        """Of an element. One that is only to be prefetched need not exist."""
        return <void*>(<size_t>self.origin + self.strides.position_of(offset))

    cdef Rows rows(
        self, int64_t offset, int64_t length, int64_t pitch, int64_t count, ElementType type, int64_t beyond
    ) noexcept nogil:
        """The first of `count` rows of `type`, as many as lie evenly apart and have `beyond` readable bytes after."""
        cdef Rows rows = Rows(NULL, pitch * self.itemsize, 0)
        if not self.has_rows or type != self.type:
            return rows
        cdef int64_t inner = self.strides.length[0], room, apart
        if not self.dense:
            room = inner - offset % inner - length
            if room < 0:
                return rows
            if count > 1 and pitch % inner:
                count = min(count, room // pitch + 1)
            elif count > 1:
                apart, room = pitch // inner, self.strides.length[1] - 1 - offset // inner % self.strides.length[1]
                rows.pitch, count = apart * self.strides.step[1], min(count, room // apart + 1)
        rows.first = <uint8_t*>self.address(offset)
        room = self.end - rows.first - length * self.itemsize - beyond
        if room >= 0:
            rows.count = count if (count - 1) * rows.pitch <= room else room // rows.pitch + 1
        return rows

    cdef void* direct(self, int64_t offset, int64_t count, ElementType type, int64_t beyond) noexcept nogil:
        """The same for one run, or null."""
        cdef Rows rows = self.rows(offset, count, count, 1, type, beyond)
        return rows.first if rows.count else NULL

    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil:
        cdef const void* values = self.direct(offset, count, self.type, 0)
        if values:
            self.convert(to, type, values, self.type, count)
        elif type == self.type:
            self.copy(offset, count, to, True)
        else:
            self.read_via(self.type, offset, count, to, type)

    cdef void read_via(self, ElementType via, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil:
        """As `read`, for values that are first rounded to `via`."""
        cdef int64_t room[STAGE_WORDS + 8]
        cdef void* stage = <void*>((<size_t>room + 63) // 64 * 64)  # so that no vector crosses a cache line
        cdef int64_t done = 0, n
        if via == type:
            self.read(offset, count, to, type)
            return
        while done < count:
            n = min(<int64_t>STAGE, count - done)
            self.convert(<uint8_t*>to + done * size_of(type), type, self.fetch(offset + done, n, stage, via), via, n)
            done += n

    cdef Rows read_rows(
        self, int64_t offset, int64_t length, int64_t pitch, int64_t count, void* to, ElementType type
    ) noexcept nogil:
        """Packs rows that are `pitch` elements apart."""
        cdef Rows rows = Rows(<uint8_t*>to, length * size_of(type), count)
        cdef int64_t row
        if length == pitch:
            count, length = 1, count * length
        for row in range(count):
            self.read(offset + row * pitch, length, rows.first + row * rows.pitch, type)
        return rows

    cdef void write(self, int64_t offset, int64_t count, const void* values, ElementType type) noexcept nogil:
        cdef void* to = self.direct(offset, count, self.type, 0)
        cdef int64_t stage[STAGE_WORDS]
        cdef int64_t done = 0, n
        if to:
            if to != values:
                self.convert(to, self.type, values, type, count)
        elif type == self.type and not self.strides.swapped:
            self.copy(offset, count, <void*>values, False)
        else:
            while done < count:
                n = min(<int64_t>STAGE, count - done)
                self.convert(stage, self.type, <const uint8_t*>values + done * size_of(type), type, n)
                self.copy(offset + done, n, stage, False)
                done += n

    cdef const void* fetch(self, int64_t offset, int64_t count, void* buffer, ElementType type) noexcept nogil:
        """A run as `type`: in place if possible, else in `buffer`."""
        cdef const void* values = self.direct(offset, count, type, 0)
        if values:
            return values
        self.read(offset, count, buffer, type)
        return buffer

    cdef void* target(self, int64_t offset, int64_t count, void* buffer, ElementType type) noexcept nogil:
        """Where to compute a run of `type` that then goes to `write`."""
        cdef void* to = self.direct(offset, count, type, 0)
        return to if to else buffer
