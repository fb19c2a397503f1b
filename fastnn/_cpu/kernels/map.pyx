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
from libc.stdint cimport int64_t, uint8_t, uint16_t
from libc.string cimport memcpy

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes
from fastnn._cpu.tiles.operand cimport FLOAT64, ElementType, Operand, size_of
from fastnn._cpu.tiles.views cimport Complex128, item, take, target
from fastnn._cpu.tiles.views cimport fetch as fetch_tile, write as write_tile


cdef extern from "map_rows.hpp" namespace "fastnn" nogil:
    cdef struct Runs:
        int64_t count, first, length
    const int STREAMS
    ctypedef void (*MapRow)(void*, const void* const* inputs, Runs, int64_t apart, double parameter) noexcept nogil
    MapRow find_map_row(const char* formula, ElementType type)
    void repeat_values(void* to, const void* values, Runs runs, int itemsize)

cdef enum:
    TILE_BYTES = 1 << 13
    TILE_WORDS = TILE_BYTES // 8 + 8  # of a buffer on the stack, with a line of slack
    LONG_RUN_BYTES = 1 << 9
    MOST_ARRAYS = 2  # among a formula's inputs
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
    return Map(Formula(plan, arrays[count:]), out, *arrays[:count])


def with_activation(kernel, plan, Operand x, *others):
    """The kernel's job, to which x comes activated. The bias, if there is one, is the last input."""
    inputs, results = list(others[:-plan.results]), others[-plan.results:]
    biases = [inputs.pop()] if plan.activation.per_channel else []
    source = Mapped(plan.activation.work).of(x, Formula(plan.activation, biases))
    job = Activated(kernel(plan, source, *inputs, *results), source, None)
    if plan.late_activation is None:
        return job
    result = Mapped(plan.activation.work).of(results[0], Formula(plan.late_activation, biases))
    return Activated(kernel(plan, x, *inputs, result), result, job)


cdef inline Runs runs_of(int64_t offset, int64_t count, int64_t length) noexcept nogil:
    return Runs(count, length - offset % length, length)


cdef inline int64_t count_runs(Runs runs) noexcept nogil:
    return 1 + ceil_div(runs.count - runs.first, runs.length)


@cython.final
@cython.no_gc
cdef class Broadcast(Operand):
    """Each of some values so many times, and then all of that again. It is only ever fetched, up to a tile at once."""

    cdef Operand values
    cdef ElementType rounding  # the type that they go through
    cdef int64_t repeats, period
    cdef uint8_t[::1] pattern  # if the period is short: the first, and a tile more
    cdef bint has_pattern

    def of(self, Operand values, plan, int64_t repeats):
        self.values, self.rounding, self.repeats, self.period = values, plan.rounding, repeats, plan.channels * repeats
        self.has_pattern = self.period * self.itemsize <= TILE_BYTES
        if self.has_pattern:
            self.pattern = bytearray(padded_bytes(self.period * self.itemsize + TILE_BYTES))
        return self

    cdef void begin(self, int64_t longest) noexcept nogil:
        """Once the values are known. No fetch will be longer."""
        cdef int64_t done = self.period * self.itemsize, end = done + longest * self.itemsize
        if self.has_pattern:
            self.read(0, self.period, &self.pattern[0], self.type)
            while done < end:
                memcpy(&self.pattern[done], &self.pattern[0], min(done, end - done))
                done *= 2

    cdef const void* fetch(self, int64_t offset, int64_t count, void* buffer, ElementType type) noexcept nogil:
        cdef int64_t phase = offset % self.period, head = min(count, self.period - phase)
        if self.has_pattern:
            return &self.pattern[phase * self.itemsize]
        if head == count and self.repeats == 1 and self.rounding == type:
            return self.values.fetch(phase, count, buffer, type)
        self.read(phase, head, buffer, type)
        if head < count:
            self.read(0, count - head, <uint8_t*>buffer + head * self.itemsize, type)
        return buffer

    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil:
        """Within the first period."""
        cdef double values[TILE_WORDS]
        cdef Runs runs = runs_of(offset, count, self.repeats)
        if self.repeats == 1:
            self.values.read_via(self.rounding, offset, count, to, type)
        else:
            self.values.read_via(self.rounding, offset // self.repeats, count_runs(runs), values, type)
            repeat_values(to, values, runs, self.itemsize)


@cython.final
cdef class Formula:
    """A row loop, with its parameter and its values for each channel."""

    cdef MapRow row
    cdef double parameter
    cdef ElementType type
    cdef int64_t tile, run, period  # in elements; a run that is not long counts as 1
    cdef list per_channel
    cdef void* broadcasts[MOST_PER_CHANNEL]  # the same, for use without the GIL
    cdef int count

    def __cinit__(self, plan, per_channel):
        self.type, self.parameter, self.count = plan.work, plan.parameter, len(per_channel)
        self.row = find_map_row(plan.formula.encode(), self.type)
        if not self.row:
            raise KeyError(plan.formula)
        self.tile, self.period = TILE_BYTES // size_of(self.type), plan.channels * plan.inner
        self.run = plan.inner if plan.inner * size_of(self.type) >= LONG_RUN_BYTES else 1
        self.per_channel = [Broadcast(self.type).of(values, plan, plan.inner // self.run) for values in per_channel]
        for i, broadcast in enumerate(self.per_channel):
            self.broadcasts[i] = <void*>broadcast

    cdef void begin(self, int64_t size) noexcept nogil:
        cdef int i
        for i in range(self.count):
            (<Broadcast>self.broadcasts[i]).begin(count_runs(Runs(min(size, self.tile), 1, self.run)))

    cdef void fetch(self, Channels* channels, int64_t offset, int64_t count) noexcept nogil:
        """For at most a tile."""
        cdef int i
        channels.runs = runs_of(offset, count, self.run)
        for i in range(self.count):
            channels.rows[i] = (<Broadcast>self.broadcasts[i]).fetch(
                offset // self.run, count_runs(channels.runs), channels.buffers[i], self.type)

    cdef void apply(self, Channels* channels, void* to, const void* x, const void* other, int64_t apart) noexcept nogil:
        """To one array or two."""
        cdef const void* inputs[MOST_ARRAYS + MOST_PER_CHANNEL]
        cdef int i, arrays = 2 if other else 1
        inputs[0], inputs[1] = x, other
        for i in range(self.count):
            inputs[arrays + i] = channels.rows[i]
        self.row(to, inputs, channels.runs, apart, self.parameter)


@cython.final
cdef class Map(Job):
    cdef Formula formula
    cdef Operand x, other, out
    cdef int64_t apart  # the length of each stream but the last
    cdef bint is_side_by_side

    def __cinit__(self, Formula formula, Operand out, Operand x, Operand other=None):
        self.formula, self.x, self.other, self.out = formula, x, other, out
        self.scratch_bytes = (1 if other is None else 2) * padded_bytes(TILE_BYTES)

    cdef bint compute(self) noexcept nogil:
        cdef int64_t size = self.x.size, cost = 2 * size * size_of(self.formula.type)
        cdef int64_t tile = self.formula.tile, period = self.formula.period
        self.is_side_by_side = self.other is None and self.is_dense(self.x) and self.is_dense(self.out)
        cdef int64_t streams = STREAMS if self.is_side_by_side else 1
        if period // self.formula.run > STREAMS_OF_MANY_CHANNELS * tile:
            streams = STREAMS_OF_MANY_CHANNELS
        self.apart = max(size // streams // period, 1) * period
        if self.apart < tile:
            self.apart = size
        self.formula.begin(size)
        return self.run(ceil_div(self.apart, tile), cost, self.scratch_bytes, size * self.x.itemsize)

    cdef inline bint is_dense(self, Operand array) noexcept nogil:
        return array.dense and array.type == self.formula.type

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        """A tile's type says how wide its elements are, and only the row loop what they mean."""
        cdef int itemsize = size_of(self.formula.type)
        if itemsize == 1:
            map_tiles(self, first, last, scratch, <uint8_t*>NULL)
        elif itemsize == 2:
            map_tiles(self, first, last, scratch, <uint16_t*>NULL)
        elif itemsize == 4:
            map_tiles(self, first, last, scratch, <float*>NULL)
        elif itemsize == 8:
            map_tiles(self, first, last, scratch, <double*>NULL)
        else:
            map_tiles(self, first, last, scratch, <Complex128*>NULL)


cdef void map_tiles(Map job, int64_t first, int64_t last, Scratch scratch, item* like) noexcept nogil:
    cdef ElementType type = job.formula.type
    cdef int64_t tile = job.formula.tile, size = job.x.size, number, offset, count, apart
    cdef item[::1] results = take(&scratch, like, tile), others = take(&scratch, like, tile), result
    cdef item* other = NULL
    cdef Channels channels
    for number in range(first, last):
        offset = number * tile
        count = min(tile, job.apart - offset)
        job.formula.fetch(&channels, offset, count)
        while offset < size:
            channels.runs.count = count = min(count, size - offset)
            apart = job.apart if job.is_side_by_side and offset + (STREAMS - 1) * job.apart + count <= size else 0
            result = target(job.out, offset, results[:count], type)
            if job.other is not None:
                other = &fetch_tile(job.other, offset, others[:count], type)[0]
            job.formula.apply(&channels, &result[0], &fetch_tile(job.x, offset, result, type)[0], other, apart)
            write_tile(job.out, offset, result, type)
            offset += STREAMS * apart if apart else job.apart


@cython.final
@cython.no_gc
cdef class Mapped(Operand):
    """An array whose values go through a formula as they are read or written. No row can be used where it lies."""

    cdef Operand array
    cdef Formula formula

    def of(self, Operand array, Formula formula):
        self.array, self.formula = array, formula
        return self

    cdef void* address(self, int64_t offset) noexcept nogil:
        return self.array.address(offset)

    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil:
        cdef double buffer[TILE_WORDS]
        cdef Channels channels
        cdef void* result
        cdef int64_t n
        while count:
            n, result = min(self.formula.tile, count), to if type == self.type else <void*>buffer
            self.formula.fetch(&channels, offset, n)
            self.formula.apply(&channels, result, self.array.fetch(offset, n, result, self.type), NULL, 0)
            if type != self.type:
                self.array.convert(to, type, buffer, self.type, n)
            offset, count, to = offset + n, count - n, <uint8_t*>to + n * size_of(type)

    cdef void write(self, int64_t offset, int64_t count, const void* values, ElementType type) noexcept nogil:
        """They are of its own type."""
        cdef double buffer[TILE_WORDS]
        cdef Channels channels
        cdef void* result
        cdef int64_t n
        while count:
            n = min(self.formula.tile, count)
            result = self.array.target(offset, n, buffer, type)
            self.formula.fetch(&channels, offset, n)
            self.formula.apply(&channels, result, values, NULL, 0)
            self.array.write(offset, n, result, type)
            offset, count, values = offset + n, count - n, <const uint8_t*>values + n * self.itemsize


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
        if self.in_order is not None and self.operand.formula.count:
            if has_infinity(<Broadcast>self.operand.formula.broadcasts[0]):
                return self.in_order.compute()
        self.operand.size = self.operand.array.size
        self.operand.formula.begin(self.operand.size)
        return self.job.compute()


cdef bint has_infinity(Broadcast bias) noexcept nogil:
    cdef double values[TILE_WORDS]
    cdef int64_t number, first, count, i
    for number in range(ceil_div(bias.values.size, TILE_WORDS)):
        first = number * TILE_WORDS
        count = min(<int64_t>TILE_WORDS, bias.values.size - first)
        bias.values.read_via(bias.rounding, first, count, values, FLOAT64)
        for i in range(count):
            if values[i] == INFINITY:
                return True
    return False
