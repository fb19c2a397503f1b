"""Adding a bias along one axis, as a flat stream cut into chunks."""

cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memmove

from fastnn._cpu.operand cimport ElementType, Operand, size_of
from fastnn._cpu.team cimport Job, ceil_div, padded_bytes


cdef extern from "bias_rows.hpp" namespace "fastnn" nogil:
    const int STREAMS
    void repeat_biases(void* to, const void* biases, int64_t first, int64_t repeats, int64_t count, ElementType type)
    void add_runs(
        void* to, const void* x, const void* biases, int64_t first, int64_t repeats, int64_t count, int64_t apart,
        ElementType type
    )
    void add_rows(void* to, const void* x, const void* biases, int64_t count, int64_t apart, ElementType type)

cdef enum:
    CHUNK_BYTES = 1 << 13
    STREAM_BYTES = 1 << 18  # at least
    LONG_RUN_BYTES = 1 << 9  # a run of one bias that is this long gets a loop of its own


def bias_add(plan, Operand x, Operand bias, Operand out):
    BiasAdd(plan, x, bias, out).compute()


@cython.final
cdef class BiasAdd(Job):
    cdef Operand x, bias, out
    cdef ElementType type
    cdef int64_t repeats  # how many adjacent elements share a bias
    cdef int64_t chunk, buffer_bytes
    cdef int64_t apart  # the length of each of the streams with which the array starts, if it has any
    cdef bint long_runs

    def __cinit__(self, plan, Operand x, Operand bias, Operand out):
        self.x, self.bias, self.out = x, bias, out
        self.type, self.repeats = plan.work, plan.inner
        self.long_runs = self.repeats * size_of(self.type) >= LONG_RUN_BYTES
        self.chunk = CHUNK_BYTES // size_of(self.type)
        # Chunks of whole periods all add the same row, which is then written out only once.
        cdef int64_t period = bias.size * self.repeats
        while period % 16 and 2 * period <= self.chunk:
            period *= 2
        if period <= self.chunk:
            self.chunk -= self.chunk % period
        self.chunk = min(self.chunk, x.size)
        # So do streams of whole periods, which are then added side by side.
        self.apart = x.size // STREAMS // period * period
        if not (x.holds(self.type) and out.holds(self.type) and self.apart * x.itemsize >= STREAM_BYTES):
            self.apart = 0
        self.buffer_bytes = padded_bytes((self.chunk + 1) * size_of(self.type))

    cdef int compute(self) except -1:
        cdef int64_t size = self.x.size
        cdef int64_t tasks = ceil_div(self.apart, self.chunk) + ceil_div(size - STREAMS * self.apart, self.chunk)
        return self.run(tasks, 2 * size * size_of(self.type), 3 * self.buffer_bytes, size * self.x.itemsize)

    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        cdef uint8_t* bias_buffer = scratch + self.buffer_bytes
        cdef uint8_t* row_buffer = scratch + 2 * self.buffer_bytes
        cdef const void* biases = NULL
        cdef const void* x
        cdef void* result
        cdef int64_t number, offset, count, phase, head, prepared_phase = -1
        cdef int64_t abreast = ceil_div(self.apart, self.chunk), apart
        for number in range(first, last):
            apart = self.apart if number < abreast else 0
            offset = number * self.chunk if apart else STREAMS * self.apart + (number - abreast) * self.chunk
            count = min(self.chunk, (apart or self.x.size) - offset)
            phase = offset % (self.bias.size * self.repeats)
            head = self.repeats - phase % self.repeats
            if phase != prepared_phase:
                biases = self.fetch_biases(
                    phase // self.repeats, 1 + ceil_div(max(count - head, 0), self.repeats), bias_buffer
                )
                if self.repeats > 1 and not self.long_runs:
                    repeat_biases(row_buffer, biases, head, self.repeats, count, self.type)
                    biases = row_buffer
                prepared_phase = phase

            x = self.x.fetch(offset, count, scratch, self.type)
            result = self.out.target(offset, scratch, self.type)
            if self.long_runs:
                add_runs(result, x, biases, head, self.repeats, count, apart, self.type)
            else:
                add_rows(result, x, biases, count, apart, self.type)
            self.out.write(offset, count, result, self.type)

    cdef const void* fetch_biases(self, int64_t first, int64_t count, uint8_t* buffer) noexcept nogil:
        """`count` biases from `first` on, starting again after the last."""
        if first + count <= self.bias.size:
            return self.bias.fetch_via(self.out.type, first, count, buffer, self.type)
        cdef int64_t done = 0, n, itemsize = size_of(self.type)
        cdef const void* piece
        while done < count:
            if done < self.bias.size:
                n = min(self.bias.size - first, self.bias.size - done, count - done)
                piece = self.bias.fetch_via(self.out.type, first, n, buffer + done * itemsize, self.type)
            else:
                n, piece = min(done, count - done), buffer
            memmove(buffer + done * itemsize, piece, n * itemsize)
            first = 0
            done += n
        return buffer
