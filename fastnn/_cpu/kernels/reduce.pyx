"""The reduce engine: any accumulator, over any pattern of kept and reduced axes, without a copy of the input.

A task folds one slice of a tile's rows into the tile's totals. If there are several slices, their totals are then
joined in order. The same joining serves the states that Dask's chunks hand on.
"""

cimport cython
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes, round_up
from fastnn._cpu.tiles.operand cimport FLOAT64, UINT64, ElementType, Operand, Rows, Strides, size_of
from fastnn._cpu.tiles.views cimport Bytes, item_of, table_at, take_table


cdef extern from "reducers.hpp" namespace "fastnn" nogil:
    enum: AHEAD, BAND, INPUTS
    cdef struct Table:
        void* data
        int64_t pitch
    cdef struct Places:
        int64_t first, step
        bint are_first
    cdef struct Bands:
        const void* rows[INPUTS][BAND]
        int64_t pitches[INPUTS]
        int band
        int64_t count, length, ahead
        Places places
        bint skips_nan, has_mask
        int64_t in_slab, first_band, places_between
        void* paused
    cdef struct ResultOptions:
        double ddof
        uint64_t lowest, highest
    cdef struct Request:
        const char* formula
        ElementType element, value_type, result
        int64_t count
        bint has_gaps, returns_states, joins_states
        ResultOptions options
    cdef struct Finisher:
        ElementType type
        int fields
        void (*finish)(Table results, Table totals, int64_t outputs, const Request&) noexcept nogil
    cdef struct Reducer:
        ElementType element
        int lanes, lane_bytes, fields, state_fields
        void (*fold_columns)(Table, const Bands&) noexcept nogil
        void (*fold_runs)(Table, const Bands&) noexcept nogil
        void (*join)(Table, Table others, int64_t count, int64_t later, bint is_first) noexcept nogil
        bint (*is_decided)(Table, int64_t outputs) noexcept nogil
        Finisher results[2]
    Reducer find_reducer(const Request&)

include "../tiles/reduce_tiles.pxi"

cdef enum:
    BATCH_BYTES = 1 << 13  # of small slabs or short runs that are folded together
    SHORT_PITCH = 1 << 11  # bytes from row to row, up to which a band's rows are taken from far apart
    CHECK_INTERVAL = 1 << 16  # elements between two looks at whether a search is over

# A row is used where it lies if it has the row loops' type, and else from a buffer: that never changes the result.
cdef struct Input:
    void* operand
    ElementType type
    int64_t itemsize
    uint8_t* buffer
    Rows streams[BAND]  # for each slot in a band: its row, and how many lie evenly from there on

# What a thread works with.
cdef struct Fold:
    Bands bands
    Input inputs[INPUTS]
    Scratch spare

# The same rows of each of some slabs.
cdef struct Block:
    int64_t offset, slabs, rows
    Places places


cdef inline Table table_from(Bytes totals, int64_t output) noexcept nogil:
    """Of totals by (field, output, byte)."""
    return Table(&totals[0, output, 0], totals.shape[1])


cdef inline Places among(Places places, int64_t first, int64_t step) noexcept nogil:
    return Places(places.first + first * places.step, step * places.step, places.are_first and first == 0)


cdef inline Rows find(Input* own, int64_t offset, int64_t size, int64_t pitch, int64_t count, int more) noexcept nogil:
    """Rows where they lie, if so many more elements can be read after each."""
    return (<Operand>own.operand).rows(offset, size, pitch, count, own.type, more * own.itemsize)


@cython.final
@cython.no_gc
cdef class ReduceJob(TiledReduction):
    cdef tuple operands
    cdef int inputs, results
    cdef ElementType types[INPUTS]  # that the row loops take
    cdef Request request
    cdef Reducer reducer
    cdef bint skips_nan, has_mask, joins_slices
    cdef int64_t first_place, words, outputs, itemsize
    cdef int64_t pitch, buffered  # the outputs that a tile has room for, and the elements that a buffer has
    cdef int64_t paused  # the plain sums that can wait for a next band
    cdef Bytes partials  # the totals of every task, one after another
    cdef Bytes decided  # for each tile, whether a slice has decided all its results

    def __cinit__(self, plan, *operands):
        self.operands, self.inputs, self.results = operands, len(operands) - plan.results, plan.results
        self.skips_nan, self.has_mask = plan.skipna, plan.has_mask
        self.first_place, self.words, self.outputs = plan.first_place, plan.words, plan.outputs
        formula = plan.formula.encode()
        self.request = Request(
            formula, plan.types[0], plan.value_type, plan.types[self.inputs], plan.count, plan.has_gaps,
            plan.returns_states, plan.joins_states, plan.options._asdict())
        self.reducer = find_reducer(self.request)
        if self.reducer.join == NULL:
            raise KeyError(f"no row loop has {plan.formula} for {plan.value_type.name}")
        if self.reducer.state_fields > self.words:
            raise ValueError(f"{plan.formula} has {self.reducer.state_fields} fields, more than its `words`")
        self.types = [self.reducer.element, plan.types[1] if plan.has_mask else FLOAT64, FLOAT64]
        self.itemsize = size_of(self.reducer.element)
        self.cut(plan, self.itemsize, self.reducer.lanes, self.reducer.fields * self.reducer.lane_bytes)
        self.lay_out_scratch()

    cdef void lay_out_scratch(self) noexcept:
        """The totals; input buffers; paused sums; and a spare table, for results, states or a long row's totals."""
        cdef int64_t lanes = self.reducer.lanes, total_bytes = self.reducer.fields * self.reducer.lane_bytes
        cdef int64_t long_row = self.interleaved * self.tile_width
        self.pitch = self.tile_slabs * self.tile_width + lanes
        self.paused = long_row + lanes if self.rows > BAND else 1
        self.buffered = max(min(<int64_t>BAND, self.rows) * long_row, min(self.batch_of(1), self.size))
        if self.piece > 1:
            self.buffered, long_row = max(self.buffered, lanes * self.piece), MOST_PIECES
        elif self.width == 1:  # and so a vector of runs
            self.buffered = max(self.buffered, min(lanes, self.tile_slabs) * self.rows)

        cdef int64_t spare_bytes = self.pitch * size_of(self.reducer.results[0].type)
        if self.request.returns_states or self.request.joins_states:
            spare_bytes = max(spare_bytes, self.pitch * 8 * self.words)
        if long_row > self.tile_width:
            spare_bytes = max(spare_bytes, (long_row + lanes) * total_bytes)
        self.scratch_bytes = padded_bytes(self.pitch * total_bytes) + padded_bytes(spare_bytes)
        self.scratch_bytes += padded_bytes(self.paused * sizeof(double))
        for i in range(self.inputs):
            self.scratch_bytes += padded_bytes(self.buffered * size_of(self.types[i]))

    cdef bint compute(self) noexcept nogil:
        cdef int64_t tasks = self.tiles * self.slices, size = (<Operand>item_of(self.operands, 0)).size
        cdef int64_t input_bytes = size * size_of(self.request.element), cost = size * self.itemsize + self.outputs * 16
        self.joins_slices = False
        if self.slices == 1:
            return self.run(tasks, cost, self.scratch_bytes, input_bytes)

        cdef int64_t partial_bytes = tasks * self.reducer.fields * self.pitch * self.reducer.lane_bytes
        cdef uint8_t* memory = <uint8_t*>PyMem_RawMalloc(partial_bytes + self.tiles)
        if memory == NULL:
            return False
        self.partials = table_at(memory, tasks * self.reducer.fields, self.pitch, self.reducer.lane_bytes)
        self.decided = table_at(memory + partial_bytes, self.tiles, 1, 1)
        memset(memory + partial_bytes, False, self.tiles)
        cdef bint has_run = self.run(tasks, cost, self.scratch_bytes, input_bytes)
        self.joins_slices = True
        has_run = has_run and self.run(self.tiles, partial_bytes, self.scratch_bytes, input_bytes)
        PyMem_RawFree(memory)
        return has_run

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef Bytes totals = take_table(&scratch, self.reducer.fields, self.pitch, self.reducer.lane_bytes)
        cdef Fold fold
        cdef int64_t task, count, slice, i
        for i in range(self.inputs):
            own = &fold.inputs[i]
            own.operand, own.type, own.itemsize = item_of(self.operands, i), self.types[i], size_of(self.types[i])
            own.buffer = &take_table(&scratch, 1, self.buffered, own.itemsize)[0, 0, 0]
        fold.bands.pitches[:] = [0, 0, 0]
        fold.bands.paused = &take_table(&scratch, 1, self.paused, sizeof(double))[0, 0, 0]
        fold.spare, fold.bands.skips_nan, fold.bands.has_mask = scratch, self.skips_nan, self.has_mask
        for task in range(first, last):
            tile = self.tile(task % self.tiles)
            count = tile.slabs * tile.width
            if self.request.joins_states:
                self.join_states(totals, &tile, scratch)
            elif self.joins_slices:
                for slice in range(self.slices):
                    self.reducer.join(
                        table_from(totals, 0), self.partial(slice * self.tiles + task), count, 0, slice == 0)
            else:
                self.fold_slice(totals, &fold, &tile, task)
            if self.slices > 1 and not self.joins_slices:
                self.reducer.join(self.partial(task), table_from(totals, 0), count, 0, True)
            else:
                for i in range(self.results):
                    self.finish(i, table_from(totals, 0), tile.output, count, scratch)

    cdef inline Table partial(self, int64_t task) noexcept nogil:
        return Table(&self.partials[task * self.reducer.fields, 0, 0], self.pitch)

    cdef void join_states(self, Bytes totals, const Tile* tile, Scratch spare) noexcept nogil:
        """x is (chunks, words, outputs)."""
        cdef Bytes states = take_table(&spare, self.reducer.fields, tile.width, 8)
        cdef int64_t chunk, step = self.words * self.outputs
        cdef void* x = item_of(self.operands, 0)
        for chunk in range((<Operand>x).size // step):
            (<Operand>x).read_rows(
                chunk * step + tile.output, tile.width, self.outputs, states.shape[0], &states[0, 0, 0], UINT64)
            self.reducer.join(table_from(totals, 0), table_from(states, 0), tile.width, 0, chunk == 0)

    cdef void finish(self, int number, Table totals, int64_t first, int64_t count, Scratch spare) noexcept nogil:
        """One of the results. States are (words, outputs)."""
        cdef const Finisher* finisher = &self.reducer.results[number]
        cdef void* out = item_of(self.operands, self.inputs + number)
        cdef void* results = spare.next
        cdef int64_t field
        if finisher.fields == 1 and count % self.reducer.lanes == 0:
            results = (<Operand>out).target(first, count, results, finisher.type)
        finisher.finish(Table(results, self.pitch), totals, count, self.request)
        for field in range(finisher.fields):
            (<Operand>out).write(first, count, <int64_t*>results + field * self.pitch, finisher.type)
            first += self.outputs

    cdef void fold_slice(self, Bytes totals, Fold* fold, const Tile* tile, int64_t task) noexcept nogil:
        """Block by block; a search looks up in between."""
        cdef int64_t start = 0, end = self.blocks * self.rows, slice = task // self.tiles
        if self.slices > 1:
            start = end // self.piece * slice // self.slices * self.piece
            end = end if slice == self.slices - 1 else end // self.piece * (slice + 1) // self.slices * self.piece
        cdef int64_t outputs = tile.slabs * tile.width, row = start, offset, rows, place, outer, within
        cdef int64_t most_rows = end if self.reducer.is_decided == NULL else max(CHECK_INTERVAL // outputs, 32)
        while row < end:
            outer, within = row // self.rows, row % self.rows
            rows = min(self.rows - within, end - row, most_rows)
            offset = tile.offset + self.reduced.position_of(outer) + within * self.width
            place = self.first_place + self.places.position_of(outer) + within * self.place_step
            self.fold_block(
                totals, fold, Block(offset, tile.slabs, rows, Places(place, self.place_step, row == start)), tile.width)
            row += rows
            if self.reducer.is_decided != NULL and self.is_decided(table_from(totals, 0), outputs, task % self.tiles):
                return

    cdef bint is_decided(self, Table totals, int64_t outputs, int64_t tile) noexcept nogil:
        """Whether this slice or another has decided all of a tile's results. Which one did makes no difference."""
        cdef bint is_decided = self.reducer.is_decided(totals, outputs)
        if is_decided and self.slices > 1:
            self.decided[tile, 0, 0] = True
        return is_decided or (self.slices > 1 and self.decided[tile, 0, 0])

    cdef inline void fold_block(self, Bytes totals, Fold* fold, Block block, int64_t width) noexcept nogil:
        cdef int64_t slab, slab_size = self.rows * self.width
        if self.piece > 1:
            self.fold_pieces(totals, fold, block)
        elif 1 < self.interleaved <= block.rows:
            self.fold_interleaved(totals, fold, block)
        elif self.width == 1 or (block.rows * width == slab_size and self.batch_of(slab_size) > 0):
            self.fold_small_slabs(totals, fold, block, slab_size)
        else:
            for slab in range(block.slabs):
                self.fold_bands(table_from(totals, slab * self.width), fold, &block, self.width, width)
                block.offset += slab_size

    cdef inline int64_t batch_of(self, int64_t slab) noexcept nogil:
        """How many slabs of this many elements the buffer holds."""
        return BATCH_BYTES // (slab * self.itemsize)

    cdef void fold_small_slabs(self, Bytes totals, Fold* fold, Block block, int64_t pitch) noexcept nogil:
        """Many at a time: at most a batch if they need a buffer. A run counts as a small slab, however long."""
        cdef int64_t width = self.width, size = block.rows * width, done = 0, band, top, slot, i
        cdef int64_t group = self.reducer.lanes if width == 1 else 1  # which must not be split
        cdef int64_t batch = max(self.batch_of(size) // group, 1) * group
        cdef int64_t band_rows = block.rows if width > 1 else 1, offset
        cdef int64_t overshoot = -(width if width > 1 else min(size, group)) & (self.reducer.lanes - 1)
        cdef Bands* given = &fold.bands
        cdef Rows found[INPUTS]
        given.in_slab = 0
        while done < block.slabs:
            offset, given.count, given.length = block.offset + done * pitch, block.slabs - done, size // band_rows
            if band_rows > BAND:  # the later bands should find their slabs in cache
                given.count = min(given.count, batch)
            for i in reversed(range(self.inputs)):
                found[i] = find(&fold.inputs[i], offset, size, pitch, given.count, overshoot)
                if found[i].count < given.count:
                    found[i].count -= found[i].count % group
                if found[i].count == 0:
                    found[i] = (<Operand>fold.inputs[i].operand).read_rows(
                        offset, size, pitch, min(batch, given.count), fold.inputs[i].buffer, self.types[i])
                given.count, given.pitches[i] = found[i].count, found[i].pitch
            given.ahead = ceil_div(AHEAD, group * size * self.itemsize) * group * found[0].pitch
            for band in range(ceil_div(band_rows, BAND)):
                top = band * BAND
                given.band, given.places = min(band_rows - top, <int64_t>BAND), among(block.places, top, 1)
                for i in range(self.inputs):
                    for slot in range(given.band):
                        given.rows[i][slot] = found[i].first + (top + slot) * width * fold.inputs[i].itemsize
                if width == 1:
                    self.reducer.fold_runs(table_from(totals, done), given[0])
                else:
                    self.reducer.fold_columns(table_from(totals, done * width), given[0])
            done += given.count

    cdef void fold_bands(self, Table totals, Fold* fold, Block* block, int64_t pitch, int64_t length) noexcept nogil:
        """One slab, band by band. Long rows are taken as they come. Short ones are taken from far apart, and the next
        band has those that follow them: memory delivers several such streams faster than it does one.
        """
        cdef int64_t bands = ceil_div(block.rows, BAND), apart = 1, advance = BAND, band = 0, done = 0, offset, slot, i
        cdef int64_t overshoot = -length & (self.reducer.lanes - 1)
        cdef Bands* given = &fold.bands
        given.length, given.ahead = length, AHEAD // 8
        if pitch * self.itemsize <= SHORT_PITCH:
            if bands > BAND:
                bands |= 1  # an odd number keeps the streams out of one set of the cache
            apart, advance = bands, 1
            given.ahead = BAND * SHORT_PITCH if bands * pitch * self.itemsize <= SHORT_PITCH else AHEAD // 4
        given.places, given.places_between = among(block.places, 0, apart), advance * block.places.step
        given.in_slab = bands
        while band < bands:  # as many at a time as are equally high, and lie evenly apart in all their streams
            given.first_band, given.band = band, min(ceil_div(block.rows - band * advance, apart), <int64_t>BAND)
            given.count = min(ceil_div(block.rows - (given.band - 1) * apart, advance), bands) - band
            for i in range(self.inputs):
                for slot in range(given.band):
                    own, row = &fold.inputs[i], &fold.inputs[i].streams[slot]
                    if band == 0 or row.count == done:
                        offset = block.offset + (band * advance + slot * apart) * pitch
                        row[0] = find(own, offset, length, advance * pitch, bands - band, overshoot)
                    else:
                        row[0] = Rows(row.first + done * row.pitch, row.pitch, row.count - done)
                    if row.count == 0:
                        row[0] = Rows(own.buffer + slot * length * own.itemsize, 0, 1)
                        (<Operand>own.operand).read(offset, length, row.first, own.type)
                    given.rows[i][slot], given.pitches[i] = row.first, own.streams[0].pitch
                    given.count = min(given.count, row.count if row.pitch == given.pitches[i] else 1)
            self.reducer.fold_columns(totals, given[0])
            band, done = band + given.count, given.count

    cdef void fold_interleaved(self, Bytes totals, Fold* fold, Block block) noexcept nogil:
        """Folds short rows as fewer long ones, which fill their vectors; then folds the one that is left in halves."""
        cdef int64_t together = self.interleaved, length = together * self.width, whole = block.rows // together
        cdef int64_t rest = block.rows % together * self.width, offset, slab
        cdef Bytes long_row = self.spare_totals(fold.spare, length)
        cdef Places places = block.places
        is_first, places.are_first = places.are_first, True
        for slab in range(block.slabs):
            offset = block.offset + slab * self.rows * self.width
            rows = Block(offset, 1, whole, among(places, 0, together))
            self.fold_bands(table_from(long_row, 0), fold, &rows, length, length)
            if rest:
                rows = Block(offset + whole * length, 1, 1, among(places, whole * together, 1))
                self.fold_bands(table_from(long_row, 0), fold, &rows, length, rest)
            self.join_rows(table_from(totals, slab * self.width), long_row, together, places.step, is_first)

    cdef void fold_pieces(self, Bytes totals, Fold* fold, Block runs) noexcept nogil:
        """Folds each long run as many shorter ones."""
        cdef Bytes pieces = self.spare_totals(fold.spare, MOST_PIECES)
        cdef int64_t run, done, piece, count
        for run in range(runs.slabs):
            done = 0
            while done < runs.rows:
                piece = min(self.piece, runs.rows - done)
                count = min((runs.rows - done) // piece, <int64_t>MOST_PIECES)
                places = among(runs.places, done, 1)
                is_first, places.are_first = places.are_first, True
                self.fold_small_slabs(pieces, fold, Block(runs.offset + done, count, piece, places), piece)
                self.join_rows(table_from(totals, run), pieces, count, piece * places.step, is_first)
                done += count * piece
            runs.offset += self.rows

    cdef inline Bytes spare_totals(self, Scratch spare, int64_t count) noexcept nogil:
        return take_table(&spare, self.reducer.fields, count + self.reducer.lanes, self.reducer.lane_bytes)

    cdef void join_rows(self, Table to, Bytes rows, int count, int64_t step, bint is_first) noexcept nogil:
        """Joins rows of totals in halves. The values of each come `step` places after those of the one before."""
        cdef int64_t width = self.width, half
        cdef Table low = table_from(rows, 0)
        while count > 1:
            half = ceil_div(count, 2)
            self.reducer.join(low, table_from(rows, half * width), (count - half) * width, half * step, False)
            count = half
        self.reducer.join(to, low, width, 0, is_first)


reduce = ReduceJob
