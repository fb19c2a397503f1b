# An operand as the reduce engine's row loops take it. A row is used where it lies if it has their type, and else from a
# buffer: that changes the time and never the result.

cdef struct Buffered:
    uint8_t* buffer
    Rows streams[BAND]  # for each slot in a band: its latest row, and how many more lie evenly after that


@cython.final
@cython.no_gc
cdef class Reader:
    cdef Operand array
    cdef ElementType type
    cdef int64_t itemsize, lanes

    def __cinit__(self, Operand array, ElementType type, int64_t lanes):
        self.array, self.type, self.itemsize, self.lanes = array, type, size_of(type), lanes

    cdef inline int64_t overshoot(self, int64_t length) noexcept nogil:
        """The bytes from the end of a row to the end of its last vector."""
        return (-length & (self.lanes - 1)) * self.itemsize

    cdef void reserve(self, Buffered* own, Scratch* scratch, int64_t elements) noexcept nogil:
        own.buffer = scratch.next
        scratch.next += padded_bytes(elements * self.itemsize)

    cdef Rows slabs(
        self, Buffered* own, int64_t offset, int64_t rows, int64_t width, int64_t pitch, int64_t wanted, int64_t batch
    ) noexcept nogil:
        """Some of the wanted slabs: at most a batch if they need the buffer. Runs come in whole vectors of them."""
        cdef int64_t length = rows * width
        cdef int64_t beyond = self.overshoot(width if width > 1 else min(rows, self.lanes))
        cdef Rows found = self.array.rows(offset, length, pitch, wanted, self.type, beyond)
        if found.count < wanted and width == 1:
            found.count -= found.count % self.lanes
        if found.count == 0:
            return self.array.read_rows(offset, length, pitch, min(batch, wanted), own.buffer, self.type)
        return found

    cdef inline void list_rows(self, const void** to, Rows slabs, int64_t top, int count, int64_t width) noexcept nogil:
        """So many of the first slab, from row `top` on."""
        cdef int row
        for row in range(count):
            to[row] = slabs.first + (top + row) * width * self.itemsize

    cdef inline const void* next_row(
        self, Buffered* own, int slot, int64_t offset, int64_t length, int64_t step, int64_t bands_left
    ) noexcept nogil:
        """The row at `offset`, for one slot of a band. The next band's will be `step` elements further on."""
        cdef Rows* stream = &own.streams[slot]
        if stream.count:
            stream.first, stream.count = stream.first + stream.pitch, stream.count - 1
            return stream.first
        cdef Rows found = self.array.rows(offset, length, step, bands_left, self.type, self.overshoot(length))
        if found.count:
            stream[0] = Rows(found.first, found.pitch, found.count - 1)
            return found.first
        cdef uint8_t* row = own.buffer + slot * length * self.itemsize
        self.array.read(offset, length, row, self.type)
        return row
