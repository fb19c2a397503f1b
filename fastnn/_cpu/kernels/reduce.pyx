"""The reduce engine: any accumulator, over any pattern of kept and reduced axes, without a copy of the input.

A task folds one slice of a tile's rows into the tile's totals. If there are several slices, their totals are then
joined in order. The same joining serves the states that Dask's chunks hand on.
"""

cimport cython
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from cpython.ref cimport PyObject
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes, round_up
from fastnn._cpu.tiles.operand cimport FLOAT64, UINT64, ElementType, Operand, Rows, Strides, size_of
from fastnn._cpu.tiles.reducers cimport (
    BAND, INPUTS, MASK, WEIGHTS, X, Bands, Finisher, Places, Reducer, Request, Table, find_reducer)
from fastnn._cpu.tiles.views cimport table_at, take_table

import math

include "../tiles/reduce_tiles.pxi"
include "../tiles/reader.pxi"

cdef enum:
    BATCH_BYTES = 1 << 13  # of small slabs or short runs that are folded together
    AHEAD = 1 << 11  # bytes between a prefetch and its use
    CHECK_INTERVAL = 1 << 16  # elements between two looks at whether a search is over

# What a thread hands to the row loops, and where it buffers their rows.
cdef struct Fold:
    Bands bands
    Buffered inputs[INPUTS]


cdef inline Table table_from(uint8_t[:, :, ::1] totals, int64_t output) noexcept nogil:
    """The engine does not know a lane's type, so it holds totals by (field, output, byte)."""
    return Table(&totals[0, output, 0], totals.shape[1])


cdef inline Places among(Places places, int64_t first, int64_t step) noexcept nogil:
    return Places(places.first + first * places.step, step * places.step)


def reduce(plan, *operands):
    return ReduceJob(plan, operands)


@cython.final
@cython.no_gc
cdef class ReduceJob(Job):
    cdef Reader x, mask, weights
    cdef PyObject* readers[INPUTS]  # the same, or null
    cdef Operand out, second
    cdef Request request
    cdef Reducer reducer
    cdef Tiling tiling
    cdef bint skips_nan, returns_states
    cdef int64_t first_place, words
    cdef int64_t pitch, buffered  # the outputs that a tile has room for, and the elements that a buffer has
    cdef uint8_t[:, :, ::1] partials  # the totals of every task, one after another
    cdef uint8_t[:, :, ::1] decided  # for each tile, whether a slice has decided all its results
    cdef bint joins_slices

    def __cinit__(self, plan, operands):
        x, *others = operands
        mask = others.pop(0) if plan.has_mask else None
        weights = others.pop(0) if plan.has_weights else None
        self.out, self.second = (*others, None)[:2]
        self.skips_nan, self.returns_states = plan.skipna, plan.returns_states
        self.first_place, self.words = plan.first_place, plan.words
        formula = plan.formula.encode()
        self.request = Request(
            formula, plan.types[0], plan.value_type, self.out.type, plan.count, plan.has_gaps, plan.joins_states,
            plan.options._asdict())
        self.reducer = find_reducer(self.request)
        if self.reducer.join == NULL:
            raise KeyError(f"no row loop has {plan.formula} for {plan.value_type.name}")
        if self.reducer.state_fields > self.words:
            raise ValueError(f"{plan.formula} has {self.reducer.state_fields} fields, more than its `words`")

        self.x = Reader(x, self.reducer.element, self.reducer.lanes)
        self.readers[X] = <PyObject*>self.x
        if mask is not None:
            self.mask = Reader(mask, plan.types[1], self.reducer.lanes)
            self.readers[MASK] = <PyObject*>self.mask
        if weights is not None:
            self.weights = Reader(weights, FLOAT64, self.reducer.lanes)
            self.readers[WEIGHTS] = <PyObject*>self.weights
        self.tiling = Tiling(plan, self.x.itemsize, self.reducer.lanes, self.reducer.fields * self.reducer.lane_bytes)
        self.lay_out_scratch(math.prod([length for length, _ in plan.axes]))

    cdef void lay_out_scratch(self, int64_t size) noexcept:
        """The totals; buffers for the inputs; and a spare table, for what is written or a long row's totals."""
        cdef Tiling tiling = self.tiling
        cdef int64_t lanes = self.reducer.lanes, total_bytes = self.reducer.fields * self.reducer.lane_bytes
        cdef int64_t long_row = tiling.interleaved * tiling.tile_width
        self.pitch = tiling.tile_slabs * tiling.tile_width + lanes
        self.buffered = max(min(<int64_t>BAND, tiling.rows) * long_row, min(self.batch_of(1), size))
        if tiling.piece > 1:
            self.buffered, long_row = max(self.buffered, lanes * tiling.piece), MOST_PIECES
        elif tiling.width == 1:  # and so a vector of runs
            self.buffered = max(self.buffered, min(lanes, tiling.tile_slabs) * tiling.rows)

        cdef int64_t spare_bytes = self.pitch * size_of(self.reducer.results[0].type)
        if self.returns_states or self.request.joins_states:
            spare_bytes = max(spare_bytes, self.pitch * 8 * self.words)
        if long_row > tiling.tile_width:
            spare_bytes = max(spare_bytes, (long_row + lanes) * total_bytes)
        self.scratch_bytes = padded_bytes(self.pitch * total_bytes) + padded_bytes(spare_bytes)
        cdef int i
        for i in range(INPUTS):
            if self.readers[i]:
                self.scratch_bytes += padded_bytes(self.buffered * (<Reader>self.readers[i]).itemsize)

    cdef bint compute(self) noexcept nogil:
        cdef int64_t tiles = self.tiling.tiles, tasks = tiles * self.tiling.slices
        cdef int64_t input_bytes = self.x.array.size * self.x.array.itemsize
        cdef int64_t cost = self.x.array.size * self.x.itemsize + self.out.size * 16
        self.joins_slices = False
        if tasks == tiles:
            return self.run(tasks, cost, self.scratch_bytes, input_bytes)

        cdef int64_t partial_bytes = tasks * self.reducer.fields * self.pitch * self.reducer.lane_bytes
        cdef uint8_t* memory = <uint8_t*>PyMem_RawCalloc(partial_bytes + tiles, 1)
        if memory == NULL:
            return False
        self.partials = table_at(memory, tasks * self.reducer.fields, self.pitch, self.reducer.lane_bytes)
        self.decided = table_at(memory + partial_bytes, tiles, 1, 1)
        cdef bint has_run = self.run(tasks, cost, self.scratch_bytes, input_bytes)
        self.joins_slices = True
        has_run = has_run and self.run(tiles, partial_bytes, self.scratch_bytes, input_bytes)
        PyMem_RawFree(memory)
        return has_run

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef uint8_t[:, :, ::1] totals = take_table(&scratch, self.reducer.fields, self.pitch, self.reducer.lane_bytes)
        cdef Fold fold
        cdef int i
        for i in range(INPUTS):
            fold.bands.pitches[i] = 0
            if self.readers[i]:
                (<Reader>self.readers[i]).reserve(&fold.inputs[i], &scratch, self.buffered)
        fold.bands.skips_nan, fold.bands.has_mask = self.skips_nan, self.mask is not None
        cdef int64_t task
        cdef Tile tile
        for task in range(first, last):
            tile = self.tiling.tile(task % self.tiling.tiles)
            if self.request.joins_states:
                self.join_states(totals, &tile, scratch)
            elif self.joins_slices:
                self.join_slices(totals, &tile, task)
            else:
                self.fold_slice(totals, &tile, task, &fold, scratch)
            if self.tiling.slices > 1 and not self.joins_slices:
                self.reducer.join(self.partial(task), table_from(totals, 0), tile.slabs * tile.width, 0, True)
            elif self.returns_states:
                self.store_states(totals, &tile, scratch)
            else:
                self.finish(self.out, &self.reducer.results[0], totals, &tile, scratch)
                if self.second is not None:
                    self.finish(self.second, &self.reducer.results[1], totals, &tile, scratch)

    cdef inline Table partial(self, int64_t task) noexcept nogil:
        return Table(&self.partials[task * self.reducer.fields, 0, 0], self.pitch)

    cdef void join_slices(self, uint8_t[:, :, ::1] totals, const Tile* tile, int64_t number) noexcept nogil:
        cdef int64_t slice
        for slice in range(self.tiling.slices):
            self.reducer.join(
                table_from(totals, 0), self.partial(slice * self.tiling.tiles + number), tile.slabs * tile.width, 0,
                slice == 0)

    cdef void join_states(self, uint8_t[:, :, ::1] totals, const Tile* tile, Scratch spare) noexcept nogil:
        """x is (chunks, words, outputs)."""
        cdef uint8_t[:, :, ::1] states = take_table(&spare, self.words, self.pitch, 8)
        cdef int64_t outputs = self.tiling.width, chunk, field
        for chunk in range(self.x.array.size // (self.words * outputs)):
            for field in range(self.reducer.fields):
                self.x.array.read(
                    (chunk * self.words + field) * outputs + tile.output, tile.width, &states[field, 0, 0], UINT64)
            self.reducer.join(table_from(totals, 0), table_from(states, 0), tile.width, 0, chunk == 0)

    cdef void store_states(self, uint8_t[:, :, ::1] totals, const Tile* tile, Scratch spare) noexcept nogil:
        """The result is (words, outputs)."""
        cdef uint8_t[:, :, ::1] states = take_table(&spare, self.words, self.pitch, 8)
        cdef int64_t count = tile.slabs * tile.width, outputs = self.out.size // self.words, field
        self.reducer.store_states(table_from(states, 0), table_from(totals, 0), count, self.request)
        for field in range(self.reducer.state_fields):
            self.out.write(field * outputs + tile.output, count, &states[field, 0, 0], UINT64)

    cdef void finish(
        self, Operand out, const Finisher* finisher, uint8_t[:, :, ::1] totals, const Tile* tile, Scratch spare
    ) noexcept nogil:
        cdef int64_t count = tile.slabs * tile.width
        cdef void* results = out.target(tile.output, count, spare.next, finisher.type)
        finisher.finish(results, table_from(totals, 0), count, self.request)
        out.write(tile.output, count, results, finisher.type)

    cdef void fold_slice(
        self, uint8_t[:, :, ::1] totals, const Tile* tile, int64_t task, Fold* fold, Scratch spare
    ) noexcept nogil:
        """Block by block; a search looks up in between."""
        cdef int64_t block_rows = self.tiling.rows, width = self.tiling.width, slices = self.tiling.slices
        cdef int64_t start = 0, end = self.tiling.blocks * block_rows, piece = self.tiling.piece, slice
        if slices > 1:
            slice = task // self.tiling.tiles
            start = end // piece * slice // slices * piece
            end = end if slice == slices - 1 else end // piece * (slice + 1) // slices * piece
        cdef int64_t outputs = tile.slabs * tile.width, row = start, offset, rows, slab, block, within
        cdef int64_t most_rows = end if self.reducer.is_decided == NULL else max(CHECK_INTERVAL // outputs, 32)
        cdef Places places = Places(0, self.tiling.place_step)
        cdef bint is_small_slab
        while row < end:
            block, within = row // block_rows, row % block_rows
            rows = min(block_rows - within, end - row, most_rows)
            offset = tile.offset + offset_along(&self.tiling.reduced, block) + within * width
            places.first = self.first_place + offset_along(&self.tiling.places, block) + within * places.step
            is_small_slab = rows == block_rows and tile.width == width and self.batch_of(rows * width) > 0
            if piece > 1:
                for slab in range(tile.slabs):
                    self.fold_pieces(
                        table_from(totals, slab), fold, offset + slab * block_rows, rows, places, row == start, spare)
            elif 1 < self.tiling.interleaved <= rows:
                self.fold_interleaved(totals, fold, offset, tile.slabs, rows, places, row == start, spare)
            elif width == 1 or is_small_slab:
                self.fold_small_slabs(totals, fold, offset, tile.slabs, rows, block_rows * width, places, row == start)
            else:
                for slab in range(tile.slabs):
                    self.fold_bands(
                        table_from(totals, slab * width), fold, offset + slab * block_rows * width, rows, width,
                        tile.width, places, row == start)
            row += rows
            if self.reducer.is_decided != NULL and self.is_decided(totals, outputs, task % self.tiling.tiles):
                return

    cdef bint is_decided(self, uint8_t[:, :, ::1] totals, int64_t outputs, int64_t tile) noexcept nogil:
        """Whether this slice or another has decided all of a tile's results. Which one did makes no difference."""
        cdef bint is_decided = self.reducer.is_decided(table_from(totals, 0), outputs)
        if self.tiling.slices == 1:
            return is_decided
        if is_decided:
            self.decided[tile, 0, 0] = True
        return self.decided[tile, 0, 0]

    cdef inline int64_t batch_of(self, int64_t slab) noexcept nogil:
        """How many slabs of this many elements the buffer holds."""
        return BATCH_BYTES // (slab * self.x.itemsize)

    cdef void fold_small_slabs(
        self, uint8_t[:, :, ::1] totals, Fold* fold, int64_t offset, int64_t count, int64_t rows, int64_t pitch,
        Places places, bint is_first
    ) noexcept nogil:
        """Many at a time. A run counts as a small slab, however long."""
        cdef int64_t width = self.tiling.width, done = 0, wanted, band, top
        cdef int64_t group = self.reducer.lanes if width == 1 else 1  # which must not be split
        cdef int64_t batch = max(self.batch_of(rows * width) // group, 1) * group
        cdef int64_t slabs_ahead = ceil_div(AHEAD, group * rows * width * self.x.itemsize) * group
        cdef int64_t band_rows = rows if width > 1 else 1
        cdef Bands* given = &fold.bands
        cdef Rows found[INPUTS]
        cdef int i
        while done < count:
            wanted = count - done
            if band_rows > BAND:  # the later bands should find their slabs in cache
                wanted = min(wanted, batch)
            for i in reversed(range(INPUTS)):
                if self.readers[i]:
                    found[i] = (<Reader>self.readers[i]).slabs(
                        &fold.inputs[i], offset + done * pitch, rows, width, pitch, wanted, batch)
                    wanted, given.pitches[i] = found[i].count, found[i].pitch
            given.count, given.length, given.ahead = wanted, rows if width == 1 else width, slabs_ahead * found[X].pitch
            for band in range(ceil_div(band_rows, BAND)):
                top = band * BAND
                given.band = min(band_rows - top, <int64_t>BAND)
                for i in range(INPUTS):
                    if self.readers[i]:
                        (<Reader>self.readers[i]).list_rows(given.rows[i], found[i], top, given.band, width)
                given.places, given.is_first = among(places, top, 1), is_first and top == 0
                if width == 1:
                    self.reducer.fold_runs(table_from(totals, done), given[0])
                else:
                    self.reducer.fold_columns(table_from(totals, done * width), given[0])
            done += given.count

    cdef void fold_bands(
        self, Table totals, Fold* fold, int64_t offset, int64_t rows, int64_t pitch, int64_t length, Places places,
        bint is_first
    ) noexcept nogil:
        """Band by band. Long rows are taken as they come. Short ones are taken from far apart, and the next band has
        those that follow them: memory delivers several such streams faster than it does one.
        """
        cdef int64_t bands = ceil_div(rows, BAND), apart = 1, advance = BAND, band, row, left
        cdef Bands* given = &fold.bands
        given.count, given.length, given.ahead = 1, length, AHEAD // 4
        if pitch * self.x.itemsize <= AHEAD:
            if bands > BAND:
                bands |= 1  # an odd number keeps the streams out of one set of the cache
            apart, advance = bands, 1
            if bands * pitch * self.x.itemsize <= AHEAD:
                given.ahead = BAND * AHEAD
        cdef int slot, i
        for i in range(INPUTS):
            for slot in range(BAND):
                fold.inputs[i].streams[slot].count = 0
        for band in range(bands):
            slot, row, left = 0, band * advance, bands - band
            given.places, given.is_first = among(places, row, apart), is_first and band == 0
            while slot < BAND and row < rows:
                for i in range(INPUTS):
                    if self.readers[i]:
                        given.rows[i][slot] = (<Reader>self.readers[i]).next_row(
                            &fold.inputs[i], slot, offset + row * pitch, length, advance * pitch, left)
                slot, row = slot + 1, row + apart
            given.band = slot
            self.reducer.fold_columns(totals, given[0])

    cdef void fold_interleaved(
        self, uint8_t[:, :, ::1] totals, Fold* fold, int64_t offset, int64_t count, int64_t rows, Places places,
        bint is_first, Scratch spare
    ) noexcept nogil:
        """Folds short rows as fewer long ones, which fill their vectors; then folds the one that is left in halves."""
        cdef int64_t width = self.tiling.width, together = self.tiling.interleaved, length = together * width
        cdef int64_t whole = rows // together, rest = rows % together * width, slab
        cdef uint8_t[:, :, ::1] long_totals = take_table(
            &spare, self.reducer.fields, length + self.reducer.lanes, self.reducer.lane_bytes)
        cdef Table long_row = table_from(long_totals, 0)
        for slab in range(count):
            self.fold_bands(long_row, fold, offset, whole, length, length, among(places, 0, together), True)
            if rest:
                self.fold_bands(
                    long_row, fold, offset + whole * length, 1, length, rest, among(places, whole * together, 1), False)
            self.join_rows(table_from(totals, slab * width), long_totals, together, places.step, is_first)
            offset += self.tiling.rows * width

    cdef void fold_pieces(
        self, Table total, Fold* fold, int64_t offset, int64_t length, Places places, bint is_first, Scratch spare
    ) noexcept nogil:
        """Folds one long run as many shorter ones."""
        cdef uint8_t[:, :, ::1] pieces = take_table(
            &spare, self.reducer.fields, MOST_PIECES + self.reducer.lanes, self.reducer.lane_bytes)
        cdef int64_t done = 0, piece, count
        while done < length:
            piece = min(self.tiling.piece, length - done)
            count = min((length - done) // piece, <int64_t>MOST_PIECES)
            self.fold_small_slabs(pieces, fold, offset + done, count, piece, piece, among(places, done, 1), True)
            self.join_rows(total, pieces, count, piece * places.step, is_first and done == 0)
            done += count * piece

    cdef void join_rows(self, Table to, uint8_t[:, :, ::1] rows, int count, int64_t step, bint is_first) noexcept nogil:
        """Joins rows of totals in halves. The values of each come `step` places after those of the one before."""
        cdef int64_t width = self.tiling.width, half
        cdef Table low = table_from(rows, 0)
        while count > 1:
            half = ceil_div(count, 2)
            self.reducer.join(low, table_from(rows, half * width), (count - half) * width, half * step, False)
            count = half
        self.reducer.join(to, low, width, 0, is_first)
