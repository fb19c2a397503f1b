"""The map engine: a formula of each element, by itself or on an array's way into or out of another engine.

Some inputs have one value for each channel. A long run of elements in one channel gets a loop of its own; for shorter
ones, the values are written out for each element.

An array is cut into streams of whole periods, which meet the same channels. A task is a tile of 8 KiB of each, and
fetches their values once. Four streams that need no copying are read side by side. 10 rows of 3,000 channels
are five streams of two rows.
"""

cimport cython
from cython.parallel cimport prange
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes
from fastnn._cpu.tiles.operand cimport FLOAT64, ElementType, Operand
from fastnn._cpu.tiles.views cimport Bytes, item_of, take_table


cdef extern from "map_rows.hpp" namespace "fastnn" nogil:
    cdef struct Runs:
        int64_t count, first, length
    const int STREAMS
    ctypedef void (*MapRow)(void*, const void*, const void*, const void* const*, Runs, int64_t, double) noexcept nogil
    MapRow find_map_row(const char* formula, ElementType type)
    void repeat_values(void* to, const void* values, Runs runs, int itemsize)

cdef enum:
    TILE_BYTES = 1 << 13
    TILE_WORDS = TILE_BYTES // 8 + 8  # of a buffer on the stack, with a line of slack
    LONG_RUN_BYTES = 1 << 9
    MOST_PER_CHANNEL = 2
    STREAMS_OF_MANY_CHANNELS = 32  # whose values may come from memory, or need gathering

# Their values for a tile.
cdef struct Channels:
    Runs runs
    const void* rows[MOST_PER_CHANNEL]
    double buffers[MOST_PER_CHANNEL][TILE_WORDS]


def map(plan, *operands):
    *arrays, out = operands
    count = len(arrays) - plan.per_channel
    return Map(Formula(plan, *arrays[count:]), out, *arrays[:count])


def with_activation(kernel, plan, x, *others):
    """The kernel's job, to which x comes activated. The bias, if there is one, is the last input."""
    inputs, results = list(others[:-plan.results]), others[-plan.results:]
    biases = [inputs.pop()] if plan.activation.per_channel else []
    source = Mapped(x, Formula(plan.activation, *biases))
    job = Activated(kernel(plan, source, *inputs, *results), source, None)
    if plan.late_activation is None:
        return job
    result = Mapped(results[0], Formula(plan.late_activation, *biases))
    return Activated(kernel(plan, x, *inputs, result), result, job)


cdef inline Runs runs_of(int64_t offset, int64_t count, int64_t length) noexcept nogil:
    return Runs(count, length - offset % length, length)


cdef inline int64_t count_runs(Runs runs) noexcept nogil:
    return 1 + ceil_div(runs.count - runs.first, runs.length)


@cython.final
cdef class Formula:
    """A row loop, with its parameter and its values for each channel.

    The loop takes a value for each run, and a run that is not long counts as runs of one element. So each channel's
    value repeats, and after the last channel's the period starts again.
    """

    cdef MapRow row
    cdef double parameter
    cdef ElementType type, rounding  # the second is the type that the values go through
    cdef tuple per_channel
    cdef int count
    cdef int64_t itemsize, tile, run, repeats, period  # the last two count runs
    cdef int64_t pattern_bytes  # 0 unless the period is short
    cdef uint8_t[::1] patterns  # for each operand: the first period, and a tile more

    def __cinit__(self, plan, *per_channel):
        self.type, self.rounding, self.parameter = plan.work, plan.rounding, plan.parameter
        self.per_channel, self.count = per_channel, len(per_channel)
        self.itemsize, self.tile = plan.work.size, TILE_BYTES // plan.work.size
        self.row = find_map_row(plan.formula.encode(), self.type)
        if not self.row:
            raise KeyError(plan.formula)
        self.run = plan.inner if plan.inner * self.itemsize >= LONG_RUN_BYTES else 1
        self.repeats, self.period = plan.inner // self.run, plan.channels * plan.inner // self.run
        if self.count and self.period <= self.tile:
            self.pattern_bytes = padded_bytes((self.period + self.tile) * self.itemsize)
            self.patterns = bytearray(self.count * self.pattern_bytes)

    cdef void begin(self, int64_t size) noexcept nogil:
        """Once the values are known, for an array of this size."""
        cdef int64_t end = (self.period + count_runs(Runs(min(size, self.tile), 1, self.run))) * self.itemsize, done, i
        for i in range(self.count if self.pattern_bytes else 0):
            pattern, done = &self.patterns[i * self.pattern_bytes], self.period * self.itemsize
            self.read(i, 0, self.period, pattern)
            while done < end:
                memcpy(pattern + done, pattern, min(done, end - done))
                done *= 2

    cdef void read(self, int i, int64_t phase, int64_t count, void* to) noexcept nogil:
        """Within one period."""
        cdef double values[TILE_WORDS]
        cdef Runs runs = runs_of(phase, count, self.repeats)
        (<Operand>item_of(self.per_channel, i)).read_via(
            self.rounding, phase // self.repeats, count_runs(runs), to if self.repeats == 1 else values, self.type)
        if self.repeats > 1:
            repeat_values(to, values, runs, self.itemsize)

    cdef void fetch(self, Channels* channels, int64_t offset, int64_t size) noexcept nogil:
        """For at most a tile."""
        channels.runs = runs_of(offset, size, self.run)
        cdef int64_t count = count_runs(channels.runs), phase = offset // self.run % self.period, i
        cdef int64_t head = min(count, self.period - phase)
        for i in range(self.count):
            channels.rows[i] = buffer = <uint8_t*>channels.buffers[i]
            if self.pattern_bytes:
                channels.rows[i] = &self.patterns[i * self.pattern_bytes + phase * self.itemsize]
            elif head == count and self.repeats == 1 and self.rounding == self.type:
                channels.rows[i] = (<Operand>item_of(self.per_channel, i)).fetch(phase, count, buffer, self.type)
            else:
                self.read(i, phase, head, buffer)
                if head < count:
                    self.read(i, 0, count - head, buffer + head * self.itemsize)

    cdef void apply(self, Channels* channels, void* to, const void* x, const void* other, int64_t apart) noexcept nogil:
        self.row(to, x, other, channels.rows, channels.runs, apart, self.parameter)

    cdef bint has_infinite_bias(self) noexcept nogil:
        cdef double values[TILE_WORDS]
        cdef int64_t channels = self.period // self.repeats if self.count else 0, i
        for i in range(channels):
            if i % TILE_WORDS == 0:
                (<Operand>item_of(self.per_channel, 0)).read_via(
                    self.rounding, i, min(<int64_t>TILE_WORDS, channels - i), values, FLOAT64)
            if values[i % TILE_WORDS] == INFINITY:
                return True
        return False


@cython.final
cdef class Map(Job):
    cdef Formula formula
    cdef Operand x, other, out
    cdef int64_t apart  # the length of each stream but the last
    cdef bint is_side_by_side

    def __cinit__(self, Formula formula, Operand out, Operand x, Operand other=None):
        self.formula, self.x, self.other, self.out = formula, x, other, out
        self.scratch_bytes = padded_bytes(TILE_BYTES if other is None else 2 * TILE_BYTES)

    cdef bint compute(self) noexcept nogil:
        cdef int64_t size = self.x.size, tile = self.formula.tile, period = self.formula.period * self.formula.run
        cdef bint have_its_type = self.x.type == self.out.type == self.formula.type
        self.is_side_by_side = self.other is None and self.x.dense and self.out.dense and have_its_type
        cdef int64_t streams = STREAMS if self.is_side_by_side else 1
        if self.formula.period > STREAMS_OF_MANY_CHANNELS * tile:
            streams = STREAMS_OF_MANY_CHANNELS
        self.apart = max(size // streams // period, 1) * period
        if self.apart < tile:
            self.apart = size
        self.formula.begin(size)
        cdef int64_t cost = 2 * size * self.formula.itemsize
        return self.run(ceil_div(self.apart, tile), cost, self.scratch_bytes, size * self.x.itemsize)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef ElementType type = self.formula.type
        cdef int64_t tile = self.formula.tile, size = self.x.size, number, offset, count, apart
        cdef Bytes buffers = take_table(&scratch, 1 if self.other is None else 2, tile, self.formula.itemsize)
        cdef const void* other = NULL
        cdef Channels channels
        for number in range(first, last):
            offset, count = number * tile, min(tile, self.apart - number * tile)
            self.formula.fetch(&channels, offset, count)
            while offset < size:
                channels.runs.count = count = min(count, size - offset)
                apart = self.apart if self.is_side_by_side else 0
                if offset + (STREAMS - 1) * apart + count > size:
                    apart = 0
                result = self.out.target(offset, count, &buffers[0, 0, 0], type)
                if self.other is not None:
                    other = self.other.fetch(offset, count, &buffers[1, 0, 0], type)
                self.formula.apply(&channels, result, self.x.fetch(offset, count, result, type), other, apart)
                self.out.write(offset, count, result, type)
                offset += STREAMS * apart if apart else self.apart


@cython.final
@cython.no_gc
cdef class Mapped(Operand):
    """An array whose values go through a formula as they are read or written. No row can be used where it lies."""

    cdef Operand array
    cdef Formula formula

    def __init__(self, Operand array, Formula formula):
        super().__init__(formula.type)
        self.array, self.formula, self.convert = array, formula, array.convert

    cdef void* address(self, int64_t offset) noexcept nogil:
        return self.array.address(offset)

    cdef void copy(self, int64_t offset, int64_t count, void* packed, bint packing) noexcept nogil:
        cdef double buffer[TILE_WORDS]
        cdef Channels channels
        cdef int64_t n
        while count:
            n = min(self.formula.tile, count)
            self.formula.fetch(&channels, offset, n)
            if packing:
                self.formula.apply(&channels, packed, self.array.fetch(offset, n, packed, self.type), NULL, 0)
            else:
                result = self.array.target(offset, n, buffer, self.type)
                self.formula.apply(&channels, result, packed, NULL, 0)
                self.array.write(offset, n, result, self.type)
            offset, count, packed = offset + n, count - n, <uint8_t*>packed + n * self.itemsize


@cython.final
cdef class Activated(Job):
    """Another engine's job, one of whose operands is activated.

    The activation keeps the order of values, so only maxima need it. But a bias of inf makes -inf a NaN, and then
    `in_order` serves instead.
    """

    cdef Job job, in_order
    cdef Mapped operand

    def __cinit__(self, Job job, Mapped operand, Job in_order):
        self.job, self.operand, self.in_order, self.scratch_bytes = job, operand, in_order, job.scratch_bytes

    cdef bint compute(self) noexcept nogil:
        if self.in_order is not None and self.operand.formula.has_infinite_bias():
            return self.in_order.compute()
        self.operand.size = self.operand.array.size
        self.operand.formula.begin(self.operand.size)
        return self.job.compute()
