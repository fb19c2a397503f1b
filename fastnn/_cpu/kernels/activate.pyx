"""A bias and a leaky ReLU: by themselves, as their gradient, or on an array's way into or out of another kernel."""

cimport cython
from cython.parallel cimport prange
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div
from fastnn._cpu.tiles.operand cimport FLOAT32, FLOAT64, ElementType, Operand, size_of

include "../tiles/per_channel.pxi"


cdef extern from "activation_rows.hpp" namespace "fastnn" nogil:
    void activate_row[T](
        T* to, const T* x, const T* grad, const T* biases, int64_t first, int64_t repeats, int64_t count, T slope)

cdef enum:
    RUN_BYTES = 1 << 13
    BUFFER_WORDS = RUN_BYTES // 8 + 16  # with a line of slack, and room for one more element
    BUFFERS_WORDS = 2 * BUFFER_WORDS


def activate(plan, source, Operand out):
    return Activation(source, None, out)


def activate_grad(plan, source, Operand grad, Operand out):
    return Activation(source, grad, out)


def with_activation(kernel, plan, Operand x, *others):
    """The kernel's job, to which x comes activated. The bias, if there is one, is the last input."""
    *inputs, out = others
    activation = plan.activation
    bias = inputs.pop() if activation.has_bias else None
    source = Activated(activation.work).take(activation, x, bias, activation.inner)
    job = WithActivation(source, kernel(plan, source, *inputs, out))
    if plan.kernel != "max_pool":
        return job
    maxima = Activated(activation.work).take(activation, out, bias, activation.pooled_inner)
    return PoolingFirst(WithActivation(maxima, kernel(plan, x, maxima)), job)


@cython.final
@cython.no_gc
cdef class Activated(Operand):
    """Values are activated as they are read or written. It has no rows that could be used where they lie."""

    cdef Operand array, bias
    cdef PerChannel per_channel
    cdef double slope
    cdef int64_t run, period
    cdef const uint8_t* pattern  # each element's bias, for a run from anywhere in the first period; if that is short
    cdef uint8_t* pattern_buffers
    cdef bytearray memory

    def take(self, activation, Operand array, Operand bias, int64_t inner):
        self.array, self.bias, self.slope = array, bias, activation.slope
        self.run, self.period = RUN_BYTES // self.itemsize, activation.channels * inner
        cdef bint long_runs = inner * self.itemsize >= LONG_RUN_BYTES
        self.per_channel = PerChannel(self.type, activation.rounding, inner, long_runs, 8 * BUFFER_WORDS)
        if bias is not None and self.period <= self.run and not long_runs:
            self.memory = bytearray(16 * BUFFERS_WORDS)
            self.pattern_buffers = self.memory
        return self

    cdef bint has_infinite_bias(self) noexcept nogil:
        cdef double biases[BUFFER_WORDS]
        cdef int64_t first = 0, count, i
        while self.bias is not None and first < self.bias.size:
            count = min(<int64_t>BUFFER_WORDS, self.bias.size - first)
            self.bias.read_via(self.per_channel.via, first, count, biases, FLOAT64)
            for i in range(count):
                if biases[i] == INFINITY:
                    return True
            first += count
        return False

    cdef void begin(self) noexcept nogil:
        cdef PerChannel longer = self.per_channel
        longer.buffer_bytes *= 2
        self.size = self.array.size
        if self.pattern_buffers:
            self.pattern = <const uint8_t*>for_elements(
                self.bias, &longer, 0, min(self.period + self.run, self.size), self.pattern_buffers)

    cdef void* address(self, int64_t offset) noexcept nogil:
        return self.array.address(offset)

    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil:
        cdef double stage[BUFFER_WORDS]
        cdef uint8_t* place = <uint8_t*>to
        cdef void* result
        cdef int64_t n
        while count:
            n, result = min(self.run, count), <void*>place if type == self.type else <void*>stage
            self.activate(offset, n, result, self.array.fetch(offset, n, result, self.type), NULL)
            if type != self.type:
                self.array.convert(place, type, stage, self.type, n)
            offset, count, place = offset + n, count - n, place + n * size_of(type)

    cdef void write(self, int64_t offset, int64_t count, const void* values, ElementType type) noexcept nogil:
        """They are of its own type."""
        cdef double stage[BUFFER_WORDS]
        cdef void* result
        cdef int64_t n
        while count:
            n = min(self.run, count)
            result = self.array.target(offset, n, stage, type)
            self.activate(offset, n, result, values, NULL)
            self.array.write(offset, n, result, type)
            offset, count, values = offset + n, count - n, <const uint8_t*>values + n * self.itemsize

    cdef void activate(self, int64_t offset, int64_t count, void* to, const void* x, const void* grad) noexcept nogil:
        cdef double buffers[BUFFERS_WORDS]
        cdef const void* biases = NULL
        cdef int64_t phase = offset % self.period, repeats = 1
        if self.pattern:
            biases = self.pattern + phase * self.itemsize
        elif self.bias is not None:
            biases = for_elements(self.bias, &self.per_channel, phase, count, <uint8_t*>buffers)
            repeats = self.per_channel.repeats if self.per_channel.long_runs else 1
        cdef int64_t head = repeats - phase % repeats
        if self.type == FLOAT32:
            activate_row(
                <float*>to, <const float*>x, <const float*>grad, <const float*>biases, head, repeats, count,
                <float>self.slope)
        else:
            activate_row(
                <double*>to, <const double*>x, <const double*>grad, <const double*>biases, head, repeats, count,
                self.slope)


@cython.final
cdef class WithActivation(Job):
    cdef Activated source
    cdef Job job

    def __cinit__(self, Activated source, Job job):
        self.source, self.job, self.scratch_bytes = source, job, job.scratch_bytes

    cdef bint compute(self) noexcept nogil:
        self.source.begin()
        return self.job.compute()


@cython.final
cdef class PoolingFirst(Job):
    """The activation keeps the order of values, so only the maxima need it. But a bias of inf makes -inf a NaN."""

    cdef WithActivation pooling_first, in_order

    def __cinit__(self, WithActivation pooling_first, WithActivation in_order):
        self.pooling_first, self.in_order = pooling_first, in_order

    cdef bint compute(self) noexcept nogil:
        return self.in_order.compute() if self.in_order.source.has_infinite_bias() else self.pooling_first.compute()


@cython.final
cdef class Activation(Job):
    cdef Activated source
    cdef Operand grad, out

    def __cinit__(self, Activated source, Operand grad, Operand out):
        self.source, self.grad, self.out = source, grad, out

    cdef bint compute(self) noexcept nogil:
        cdef int64_t size = self.source.size * self.source.itemsize
        return self.run(ceil_div(size, RUN_BYTES), 2 * size, 0, size)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef double results[BUFFER_WORDS]
        cdef double grads[BUFFER_WORDS]
        cdef ElementType type = self.source.type
        cdef int64_t number, offset, count
        cdef void* result
        cdef const void* grad = NULL
        for number in range(first, last):
            offset = number * self.source.run
            count = min(self.source.run, self.source.size - offset)
            result = self.out.target(offset, count, results, type)
            if self.grad is not None:
                grad = self.grad.fetch(offset, count, grads, type)
            self.source.activate(offset, count, result, self.source.array.fetch(offset, count, result, type), grad)
            self.out.write(offset, count, result, type)
