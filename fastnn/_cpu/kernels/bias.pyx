"""Adding a bias along one axis, as a flat stream cut into chunks."""

cimport cython
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from fastnn._cpu.tiles.operand cimport ElementType, Operand, Strides, size_of
from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes

include "../tiles/per_channel.pxi"


cdef extern from "bias_rows.hpp" namespace "fastnn" nogil:
    const int STREAMS
    void add_runs(
        void* to, const void* x, const void* biases, int64_t first, int64_t repeats, int64_t count,
        int64_t apart, ElementType type
    )
    void add_rows(void* to, const void* x, const void* biases, int64_t count, int64_t apart, ElementType type)
    void scale_row(void* row, const void* scales, int64_t first, int64_t repeats, int64_t count, ElementType type)
    void add_view(
        void* packed, void* origin, const Strides&, int64_t offset, const void* biases, int64_t count, bint packing,
        ElementType type
    )

cdef enum:
    CHUNK_BYTES = 1 << 13
    STREAM_BYTES = 1 << 18  # at least
    SHORT_ROW_BYTES = 64


def bias_add(plan, Operand x, Operand bias, *others):
    return BiasAdd(plan, x, bias, others[0] if len(others) == 2 else None, others[len(others) - 1])


@cython.final
cdef class BiasAdd(Job):
    cdef Operand x, bias, scale, out
    cdef ElementType type
    cdef int64_t repeats  # how many adjacent elements share a bias
    cdef int64_t chunk, period, buffer_bytes
    cdef int64_t apart  # the length of each of the streams with which the array starts, if it has any
    cdef bint long_runs, reads_rows, writes_rows

    def __cinit__(self, plan, Operand x, Operand bias, Operand scale, Operand out):
        self.x, self.bias, self.scale, self.out = x, bias, scale, out
        self.type, self.repeats = plan.work, plan.inner
        self.chunk = CHUNK_BYTES // size_of(self.type)
        # Chunks of whole periods all add the same row, which is then written out only once.
        cdef int64_t period = plan.biases * self.repeats
        while period % 16 and 2 * period <= self.chunk:
            period *= 2
        if period <= self.chunk:
            self.chunk -= self.chunk % period
        self.chunk, self.period = min(self.chunk, plan.size, max(period, plan.size // 8 // period * period)), period
        self.buffer_bytes = padded_bytes((self.chunk + 1) * size_of(self.type))

    cdef bint compute(self) noexcept nogil:
        cdef int64_t size = self.x.size
        self.reads_rows, self.writes_rows = self.is_cut(self.x), self.is_cut(self.out) and self.scale is None
        self.long_runs = self.repeats * size_of(self.type) >= LONG_RUN_BYTES
        self.long_runs &= not (self.reads_rows or self.writes_rows)
        # Streams of whole periods add the same rows too, and are added side by side.
        self.apart = size // STREAMS // self.period * self.period
        if not (self.x.place(0, size, self.type, 0) and self.out.place(0, size, self.type, 0)):
            self.apart = 0
        if self.apart * self.x.itemsize < STREAM_BYTES or self.scale is not None:
            self.apart = 0
        cdef int64_t tasks = ceil_div(self.apart, self.chunk) + ceil_div(size - STREAMS * self.apart, self.chunk)
        cdef int buffers = 3 if self.scale is None else 5
        return self.run(tasks, 2 * size * size_of(self.type), buffers * self.buffer_bytes, size * self.x.itemsize)

    cdef inline bint is_cut(self, Operand array) noexcept nogil:
        """Whether it is a view whose rows are worth using where they lie."""
        cdef int64_t row_bytes = array.strides.length[0] * array.itemsize
        return array.has_rows and not array.dense and array.type == self.type and SHORT_ROW_BYTES <= row_bytes

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef PerChannel per_channel = PerChannel(
            self.type, self.out.type, self.repeats, self.long_runs, self.buffer_bytes)
        cdef const void* biases = NULL
        cdef const void* scales = NULL
        cdef const void* x
        cdef void* result
        cdef int64_t number, offset, count, phase, head, prepared_phase = -1
        cdef int64_t interleaved = ceil_div(self.apart, self.chunk), apart
        for number in range(first, last):
            apart = self.apart if number < interleaved else 0
            offset = number * self.chunk if apart else STREAMS * self.apart + (number - interleaved) * self.chunk
            count = min(self.chunk, (apart or self.x.size) - offset)
            phase = offset % (self.bias.size * self.repeats)
            head = self.repeats - phase % self.repeats
            if phase != prepared_phase:
                biases = for_elements(self.bias, &per_channel, phase, count, scratch + self.buffer_bytes)
                if self.scale is not None:
                    scales = for_elements(self.scale, &per_channel, phase, count, scratch + 3 * self.buffer_bytes)
                prepared_phase = phase

            result = self.out.target(offset, count, scratch, self.type)
            x = <const void*>NULL if self.reads_rows else self.x.fetch(offset, count, result, self.type)
            if self.reads_rows:
                add_view(result, self.x.origin, self.x.strides, offset, biases, count, True, self.type)
            elif self.writes_rows:
                add_view(<void*>x, self.out.origin, self.out.strides, offset, biases, count, False, self.type)
                continue
            elif self.long_runs:
                add_runs(result, x, biases, head, self.repeats, count, apart, self.type)
            else:
                add_rows(result, x, biases, count, apart, self.type)
            if scales:
                scale_row(result, scales, head, self.repeats if self.long_runs else 1, count, self.type)
            self.out.write(offset, count, result, self.type)
