"""The slices engine: work that visits a slice more than once.

x is (slabs, rows, width), and a slice is one column of a slab. A tile is some neighbouring slices. Short ones are held
in cache, one in each lane. Long ones pass through it in chunks, and few of those are each shared among several threads.
"""

cimport cython
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cython.parallel cimport prange
from libc.math cimport cbrt
from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, available_threads, ceil_div, padded_bytes, round_up
from fastnn._cpu.tiles.operand cimport FLOAT64, INT16, INT32, UINT16, ElementType, Operand, Rows, size_of
from fastnn._cpu.tiles.views cimport Bytes, table_at, take, take_table


cdef extern from "rank_rows.hpp" namespace "fastnn" nogil:
    enum: AHEAD, CHUNK, VECTOR_BYTES
    cdef enum Method:
        pass
    cdef struct Question:
        const double* q
        int q_count
        Method method
        int64_t length, capacity
    cdef struct Grid:
        uint8_t* data
        int64_t row_pitch, vector_pitch
    cdef struct Values:
        const uint8_t* x
        const uint8_t* mask
        int64_t x_pitch, mask_pitch, rows, length, ahead
        bint counts_nan
    cdef struct Ranker:
        bint (*encode)(Grid keys, const Values&) noexcept nogil
        void (*turn)(Grid to, Grid source, int64_t rows, int64_t length) noexcept nogil
        void (*sort)(void* keys, int rows, int padded_rows) noexcept nogil
        void (*pick)(double* results, Grid sorted, int padded_rows, int64_t slices, double q, Method) noexcept nogil
        int64_t (*search_bytes)(const Question&) noexcept nogil
        void (*begin)(void* search, const Question&, const void* sample, int size) noexcept nogil
        void (*add)(void* search, const void* keys, int count, bint has_gaps) noexcept nogil
        bint (*settle)(void* search, int parts, int64_t pitch) noexcept nogil
        double (*answer)(const void* search, int number) noexcept nogil
    Ranker find_ranker(ElementType)

cdef enum:
    TILE_BYTES = 1 << 13  # of the shortest slices
    ROW_BYTES = 128  # that a tile takes from each row of a wide slab
    LONGEST_SORTED = 32767  # rows, whose count must fit a key
    LARGEST_SAMPLE = 1 << 14
    PART_LENGTH = 1 << 18  # elements that a thread takes of a tile, at least
    STRETCH = 16  # chunks in a row that a part takes
    KEPT_BYTES = 4 << 20  # by all searches together, besides a 32nd of the input
    STEP_BYTES = 8 << 20  # of all threads' own scratch, beside searches that they share

cdef struct Tile:
    int64_t offset, first, slices  # of its first element; the number of its first slice, and how many it has


def quantile(plan, *operands):
    slabs, rows, width = plan.shape
    lanes = VECTOR_BYTES // plan.value_type.size
    filled = min(slabs if width == 1 else width, lanes)
    # A network's time for an element grows with the rows, and a search's falls.
    is_short = rows <= min(160 * filled * len(plan.q), LONGEST_SORTED)
    return (SortJob if is_short else SearchJob)(plan, operands)


@cython.no_gc
cdef class SlicesJob(Job):
    cdef Operand x, mask, out
    cdef Ranker ranker
    cdef Question question
    cdef double[::1] q
    cdef int64_t[::1] places
    cdef ElementType type
    cdef int64_t itemsize, lanes, slabs, rows, width, chunk
    cdef int64_t across, tile_slices, tiles_across, tiles  # the first counts the slices that tiles can share
    cdef bint counts_nan

    def __init__(self, plan, operands, ElementType type):
        self.x, self.mask, self.out = operands[0], operands[1] if plan.has_mask else None, operands[len(operands) - 1]
        self.slabs, self.rows, self.width = plan.shape
        self.q, self.places, self.counts_nan = plan.q, plan.places, not plan.skipna
        self.question = Question(&self.q[0], len(plan.q), <Method><int>plan.method, self.rows, 0)
        self.type, self.ranker, self.itemsize = type, find_ranker(type), size_of(type)
        self.lanes, self.across = VECTOR_BYTES // self.itemsize, self.slabs if self.width == 1 else self.width

    cdef void cut(self, int64_t most_slices, int64_t chunk) noexcept:
        """Into tiles, of which `load` takes so many rows at a time."""
        self.tile_slices, self.chunk = min(most_slices, self.across), chunk
        self.tiles_across = ceil_div(self.across, self.tile_slices)
        self.tiles = self.slabs * self.width // self.across * self.tiles_across
        self.scratch_bytes = 3 * padded_bytes(
            round_up(self.tile_slices, self.lanes) * round_up(chunk, self.lanes) * self.itemsize)

    cdef Tile tile(self, int64_t number) noexcept nogil:
        cdef int64_t slab = number // self.tiles_across, column = number % self.tiles_across * self.tile_slices
        cdef int64_t offset = column * self.rows if self.width == 1 else slab * self.rows * self.width + column
        return Tile(offset, slab * self.across + column, min(self.tile_slices, self.across - column))

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef bint load(
        self, Grid to, bint in_lanes, Tile* tile, int64_t top, int64_t rows, int64_t step, Scratch spare
    ) noexcept nogil:
        """Every `step`th of a tile's rows from `top` on, as keys: with a slice in each lane, or else in each row.

        Returns whether there may be a gap or a NaN among them.
        """
        cdef bint is_across = self.width > 1 or step > 1
        cdef int64_t offset = tile.offset + top * self.width, pitch = step * self.width if is_across else self.rows
        cdef Values values = Values(NULL, NULL, 0, 0, rows, tile.slices, 0, self.counts_nan)
        if not is_across:
            values.rows, values.length = tile.slices, rows
        cdef Rows found = rows_of(self.x, self.type, offset, pitch, &values, &spare)
        values.x, values.x_pitch = found.first, found.pitch
        if not is_across:
            values.ahead = AHEAD
        elif rows == self.rows:
            values.ahead = tile.slices * self.itemsize
        else:
            values.ahead = max(16, AHEAD // (pitch * self.itemsize)) * found.pitch
        if self.mask is not None:
            found = rows_of(self.mask, self.mask.type, offset, pitch, &values, &spare)
            values.mask, values.mask_pitch = found.first, found.pitch
        if is_across == in_lanes:
            return self.ranker.encode(to, values)
        cdef Bytes keys = take_table(
            &spare, round_up(values.rows, self.lanes), ceil_div(values.length, self.lanes), VECTOR_BYTES)
        cdef bint has_gaps = self.ranker.encode(as_rows(keys), values)
        self.ranker.turn(to, as_rows(keys), values.rows, values.length)
        return has_gaps

    cdef void sort(self, Bytes keys, Tile* tile, int64_t top, int64_t rows, int64_t step, Scratch spare) noexcept nogil:
        """Loads so many rows as keys by (vector, row, byte), and sorts each lane."""
        cdef int64_t done = 0
        while done < rows:
            lanes = Grid(&keys[0, done, 0], VECTOR_BYTES, keys.strides[0])
            self.load(lanes, True, tile, top + done * step, min(self.chunk, rows - done), step, spare)
            done += self.chunk
        for vector in range(ceil_div(tile.slices, self.lanes)):
            self.ranker.sort(&keys[vector, 0, 0], rows, keys.shape[1] - 1)

    cdef inline void put(self, int number, Tile* tile, double[::1] results) noexcept nogil:
        self.out.write(self.places[number] * self.slabs * self.width + tile.first, tile.slices, &results[0], FLOAT64)


cdef Rows rows_of(
    Operand array, ElementType type, int64_t offset, int64_t pitch, const Values* shape, Scratch* spare
) noexcept nogil:
    """Where they lie if that is possible for all, and else in scratch."""
    cdef Rows found = array.rows(offset, shape.length, pitch, shape.rows, type, VECTOR_BYTES)
    if found.count == shape.rows:
        return found
    cdef Bytes buffer = take_table(spare, shape.rows, shape.length, size_of(type))
    return array.read_rows(offset, shape.length, pitch, shape.rows, &buffer[0, 0, 0], type)


cdef inline Grid as_rows(Bytes keys) noexcept nogil:
    """Of keys by (row, vector, byte)."""
    return Grid(&keys[0, 0, 0], keys.strides[0], VECTOR_BYTES)


cdef int64_t padded_rows(int64_t rows):
    """Those that the network takes. The slices' counts follow in one more."""
    return 1 << int(max(rows, 16) - 1).bit_length()


@cython.final
@cython.no_gc
cdef class SortJob(SlicesJob):
    cdef int64_t vectors, sorted_rows

    def __init__(self, plan, operands):
        super().__init__(plan, operands, plan.value_type)
        cdef int64_t row_bytes = ROW_BYTES if self.width > 1 and self.rows <= 4 * CHUNK else VECTOR_BYTES
        self.cut(max(row_bytes, TILE_BYTES // self.rows // 64 * 64) // self.itemsize, min(self.rows, CHUNK))
        self.vectors, self.sorted_rows = ceil_div(self.tile_slices, self.lanes), padded_rows(self.rows) + 1
        self.scratch_bytes += padded_bytes(self.vectors * self.sorted_rows * VECTOR_BYTES)
        self.scratch_bytes += padded_bytes(self.vectors * self.lanes * sizeof(double))

    cdef bint compute(self) noexcept nogil:
        cdef int64_t cost = 4 * self.x.size * self.itemsize + 32 * self.out.size
        return self.run(self.tiles, cost, self.scratch_bytes, self.x.size * self.x.itemsize)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef Bytes keys = take_table(&scratch, self.vectors, self.sorted_rows, VECTOR_BYTES)
        cdef double[::1] results = take(&scratch, <double*>NULL, self.vectors * self.lanes)
        cdef Grid grid = Grid(&keys[0, 0, 0], VECTOR_BYTES, keys.strides[0])
        for task in range(first, last):
            tile = self.tile(task)
            self.sort(keys, &tile, 0, self.rows, 1, scratch)
            for number in range(self.question.q_count):
                self.ranker.pick(
                    &results[0], grid, self.sorted_rows - 1, tile.slices, self.q[number], self.question.method)
                self.put(number, &tile, results)


cdef enum Step:
    WHOLE, BEGIN, SCAN, SETTLE


@cython.final
@cython.no_gc
cdef class SearchJob(SlicesJob):
    """A task does a whole tile. With too few tiles, each slice has several parts, and each step is a run of its own."""

    cdef int64_t sample, sample_bytes, parts, search_bytes
    cdef Bytes shared  # the searches by (tile and slice, part, byte)
    cdef Step step
    cdef bint needs_pass  # any thread may set it

    def __init__(self, plan, operands):
        super().__init__(plan, operands, INT32 if plan.value_type in (INT16, UINT16) else plan.value_type)
        cdef int64_t slices = self.width if self.width * self.itemsize <= 2 * ROW_BYTES else ROW_BYTES // self.itemsize
        self.cut(slices, <int64_t>CHUNK if slices <= 4 else CHUNK // 4)
        cdef int64_t row_bytes = round_up(slices * self.itemsize, VECTOR_BYTES)
        self.scratch_bytes += padded_bytes((self.chunk + self.lanes) * row_bytes)

        # The work on a sample then balances that on the keys which it leaves in doubt. One slice idles most lanes.
        balanced = int(cbrt(self.rows * min(len(plan.q), 4)) ** 2) // (4 if slices == 1 else 2)
        self.sample = min(padded_rows(balanced), LARGEST_SAMPLE)
        self.sample_bytes = padded_bytes((self.sample + 1) * row_bytes)

    cdef int64_t share_room(self) noexcept nogil:
        """Chooses the parts, and what a search may keep. Returns how many searches there are at once."""
        cdef int64_t threads = available_threads(), room = KEPT_BYTES + self.x.size * self.x.itemsize // 32
        self.question.capacity = 0
        self.parts = max(1, min(
            ceil_div(4 * threads, self.tiles) if threads > 1 else 1,
            room // (4 * self.tiles * self.tile_slices * self.ranker.search_bytes(self.question)),
            self.rows // max(STRETCH * self.chunk, PART_LENGTH // self.tile_slices)))
        cdef int64_t searches = self.tiles * self.parts if self.parts > 1 else min(self.tiles, threads)
        searches *= self.tile_slices
        cdef int64_t useful = max(self.rows // (2 * self.parts), min(self.rows, 1 << 15))
        self.question.capacity = min(useful, room // (searches * (self.itemsize + 1)))  # with a byte for the buckets
        self.search_bytes = round_up(self.ranker.search_bytes(self.question), 64)
        return searches

    cdef bint compute(self) noexcept nogil:
        cdef int64_t searches = self.share_room()
        if self.parts == 1:
            self.step = WHOLE
            return self.run(
                self.tiles, 2 * self.x.size * self.itemsize,
                self.scratch_bytes + self.sample_bytes + padded_bytes(self.tile_slices * self.search_bytes),
                self.x.size * self.x.itemsize)

        cdef void* memory = PyMem_RawMalloc(searches * self.search_bytes)
        if memory == NULL:
            return False
        self.shared = table_at(memory, searches // self.parts, self.parts, self.search_bytes)
        cdef bint has_run = self.run_step(BEGIN, self.tiles)
        self.needs_pass = True
        while has_run and self.needs_pass:
            self.needs_pass = False
            has_run = self.run_step(SCAN, self.tiles * self.parts) and self.run_step(SETTLE, self.tiles)
        PyMem_RawFree(memory)
        return has_run

    cdef bint run_step(self, Step step, int64_t tasks) noexcept nogil:
        cdef int64_t own_bytes = self.scratch_bytes + (self.sample_bytes if step == BEGIN else 0)
        self.step = step
        return self.run_on(STEP_BYTES // own_bytes, tasks, 2 * self.x.size * self.itemsize, own_bytes)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef int64_t task, number
        cdef Bytes searches = None
        if self.step == WHOLE:
            searches = take_table(&scratch, self.tile_slices, 1, self.search_bytes)
        for task in range(first, last):
            number = task % self.tiles
            tile = self.tile(number)
            if self.step != WHOLE:
                searches = table_at(
                    &self.shared[number * self.tile_slices, 0, 0], self.tile_slices, self.parts, self.search_bytes)
            if self.step in (WHOLE, BEGIN):
                self.begin(searches, &tile, scratch)
            if self.step in (WHOLE, SCAN):
                self.scan(searches, &tile, task // self.tiles, scratch)
            if self.step == SETTLE and not self.settle(searches, &tile, scratch):
                self.needs_pass = True
            while self.step == WHOLE and not self.settle(searches, &tile, scratch):
                self.scan(searches, &tile, 0, scratch)

    cdef void begin(self, Bytes searches, Tile* tile, Scratch spare) noexcept nogil:
        """The sample's step is odd, which few periods in the data divide."""
        cdef Bytes keys = take_table(&spare, ceil_div(tile.slices, self.lanes), self.sample + 1, VECTOR_BYTES)
        cdef int64_t step = max(self.rows // self.sample - 1 | 1, 3), size = min(self.sample, self.rows // step), i
        self.sort(keys, tile, (self.rows - 1 - (size - 1) * step) // 2, size, step, spare)
        for i in range(tile.slices):
            lane = &keys[i // self.lanes, 0, i % self.lanes * self.itemsize]
            for part in range(self.parts):
                self.ranker.begin(&searches[i, part, 0], self.question, lane, size)

    cdef void scan(self, Bytes searches, Tile* tile, int64_t part, Scratch spare) noexcept nogil:
        """Parts take stretches by turns, so each keeps its share of sorted data too."""
        cdef int64_t vectors = self.chunk // self.lanes + 1
        cdef Bytes keys = take_table(&spare, round_up(tile.slices, self.lanes), vectors, VECTOR_BYTES)
        cdef int64_t stretch = STRETCH * self.chunk, top = part * stretch, rows
        while top < self.rows:
            rows = min(self.chunk, self.rows - top)
            has_gaps = self.load(as_rows(keys), False, tile, top, rows, 1, spare)
            for i in range(tile.slices):
                self.ranker.add(&searches[i, part, 0], &keys[i, 0, 0], rows, has_gaps)
            top += rows
            if top % stretch == 0:
                top += (self.parts - 1) * stretch

    cdef bint settle(self, Bytes searches, Tile* tile, Scratch spare) noexcept nogil:
        """Writes the results, once all are known."""
        cdef double[::1] results = take(&spare, <double*>NULL, tile.slices)
        cdef bint are_done = True
        for i in range(tile.slices):
            are_done &= self.ranker.settle(&searches[i, 0, 0], self.parts, self.search_bytes)
        for number in range(self.question.q_count if are_done else 0):
            for i in range(tile.slices):
                results[i] = self.ranker.answer(&searches[i, 0, 0], number)
            self.put(number, tile, results)
        return are_done
