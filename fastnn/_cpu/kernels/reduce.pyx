"""Every reduction, over any pattern of kept and reduced axes, without a copy of the input.

The innermost axes form a block (slabs, rows, width) whose rows are reduced; `width` is 1 if the contiguous axis is,
and the rows are then a run. The outputs are cut into tiles whose totals stay in cache, and each tile folds one block
for each index of the outer reduced axes. If there are too few tiles to share out, each tile's rows are cut into slices
too, and the slices are merged in order.

All that follows from the shape. The strides only decide whether a row is used where it lies, or from a buffer.

If squares leave the range of float64 and a result is in doubt, all is done again, in the same order, with wider totals.
"""

cimport cython
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from cython.parallel cimport prange
from libc.stdint cimport INT32_MAX, INT64_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes, round_up
from fastnn._cpu.tiles.boxes cimport even_extent
from fastnn._cpu.tiles.operand cimport (
    BOOL, COMPLEX64, COMPLEX128, MAX_RANK, ElementType, Operand, Rows, Strides, size_of,
)

include "../tiles/reducer.pxi"
include "../tiles/selected.pxi"

cdef enum:
    TILE_BYTES = 1 << 14  # of totals, or four times that for one long row
    TASK_BYTES = 1 << 17  # of input, at least
    STREAM_BYTES = 1 << 18  # of adjacent input, for the CPU to prefetch it well
    BATCH_BYTES = 1 << 13  # of small slabs or short runs that are folded together
    AHEAD = 1 << 11  # bytes between a prefetch and its use
    CHECK_INTERVAL = 1 << 16  # elements between two looks at whether a search is over
    ENOUGH_TASKS = 64
    ROWS_PER_SLICE = 256  # at least, so that merging slices is a small part of the work
    SMALLEST_BLOCK = 48  # elements
    SHORT_ROW_BYTES = 512  # rows shorter than this are interleaved, and folded as fewer long ones
    SHORT_SELECTED_BYTES = 2048  # the same, for rows that pass through a buffer
    LONG_RUN = 1 << 14  # and so are runs of this many elements
    LONE_RUN_VECTORS = 128  # or of this many vectors, if there are too few to fill a vector of outputs

# Axes outside the block, innermost first.
cdef struct Axes:
    int rank
    int64_t size
    int64_t length[MAX_RANK]
    int64_t stride[MAX_RANK]

cdef struct Tile:
    int64_t source, output  # the offsets of its first element and its first result
    int64_t slabs, width


cdef inline int64_t offset_along(const Axes* axes, int64_t index) noexcept nogil:
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(axes.rank - 1):
        offset += index % axes.length[axis] * axes.stride[axis]
        index //= axes.length[axis]
    return offset + index * axes.stride[axes.rank - 1] if axes.rank else 0


cdef inline Places among(Places places, int64_t first, int64_t step) noexcept nogil:
    return Places(places.first + first * places.step, step * places.step)


cdef int64_t count_of(axes):
    cdef int64_t count = 1, length
    for _, length, _ in axes:
        count *= length
    return count


def reduce(plan, Operand x, *others):
    return Reduction(plan, x, others[0] if plan.has_mask else None, *others[plan.has_mask:])


@cython.final
@cython.no_gc
cdef class Reduction(Job):
    cdef Operand x, mask, out, second
    cdef Operand source  # x, or what a mask and `skipna` leave of it
    cdef Reducer reducer, other  # the second is the wide one, except while that is at work
    cdef Selection selection
    cdef Ending ending
    cdef Axes kept, reduced
    cdef Axes places  # the reduced axes again, with their steps in the index of an extreme
    cdef int64_t place_step  # from row to row
    cdef int64_t slabs, rows, width  # of the block
    cdef int64_t tile_slabs, tile_width, tiles_down, tiles_across, tiles, slices
    cdef int64_t itemsize  # of the reducer's source
    cdef int64_t interleaved  # rows that are folded side by side, as one long row
    cdef int64_t pitch, states_bytes  # of a tile's totals
    cdef int64_t spare_bytes, buffer_bytes  # for a long row's totals or the results; for input
    cdef int moved  # the number of axes in `order`, unless they are taken as they come
    cdef int64_t order[MAX_RANK][2]  # each one's stride and length, innermost first
    cdef uint8_t* partials  # the totals of every slice, then a byte for each tile: is it decided?
    cdef bint merging
    cdef bint has_left_range, is_in_doubt  # any thread may set them

    def __cinit__(self, plan, Operand x, Operand mask, Operand out, Operand second=None):
        self.x, self.mask, self.out, self.second, self.source = x, mask, out, second, x
        cdef bint has_gaps = plan.skipna or plan.has_mask
        cdef int64_t flip = -(plan.operator == "argmin")
        self.reducer = find_reducer(plan.operator.encode(), x.type, out.type, has_gaps, plan.divisor)
        if self.reducer.finishers[0].finish == NULL:
            raise KeyError(f"no kernel has {plan.operator} for {plan.types}")
        self.itemsize = size_of(self.reducer.source)
        self.ending = Ending(plan.divisor, plan.ddof, plan.of_nothing, plan.operator == "std", plan.parts == 2)
        self.ending.adds_pairs &= plan.operator in ("var", "std", "moments")
        self.selection = Selection(largest_present(self.itemsize, plan.skipna, has_gaps), 0, flip)
        if plan.has_mask or (plan.skipna and (self.reducer.gaps != MARKS or plan.parts == 2)):
            self.source = selected(x, mask, &self.reducer, plan.skipna, plan.parts)
        self.find_block(plan, plan.parts == 1 or self.source is x)
        self.choose_tiles()
        if plan.has_mask and self.reducer.gaps == FLAGS:
            self.selection.flags = (<Selected>self.source).flags = self.buffer_bytes
            self.buffer_bytes *= 2
        self.lay_out_scratch()
        if self.reducer.doubts != NULL:
            self.other = wide_reducer(plan.operator.encode())

    cdef int find_block(self, plan, bint may_move) except -1:
        """The axes are kept and reduced in turn. While the block is tiny, its rows change places with its slabs."""
        cdef int64_t length, stride = 1
        groups = [[]] * plan.ends_reduced  # of the axes that make up the width, the rows, the slabs, and so on outwards
        for length, step in zip(plan.lengths[::-1], plan.places[::-1] or [0] * len(plan.lengths)):
            groups.append([(stride, length, step)])
            stride *= length
        while may_move and len(groups) > 3 and count_of(groups[0] + groups[1] + groups[2]) < SMALLEST_BLOCK:
            if groups[3][0][2] != groups[1][0][2] * count_of(groups[1]):  # the index would not rise evenly
                break
            groups[:4] = groups[0] + groups[2], groups[1] + groups[3]
            self.moved = len(plan.lengths)
        for place, axis in enumerate(sum(groups, [])):
            self.order[<int>place] = axis[:2]

        self.width, self.rows, self.slabs, *outer = map(count_of, groups + [[]] * (3 - len(groups)))
        self.kept.size = self.reduced.size = 1
        stride = self.width * self.rows * self.slabs
        cdef Axes* axes
        for place, length in enumerate(outer):
            axes = &self.kept if place % 2 else &self.reduced
            axes.length[axes.rank], axes.stride[axes.rank] = length, stride
            axes.rank += 1
            axes.size *= length
            stride *= length
        self.places = self.reduced
        for place, group in enumerate(groups[3::2]):
            self.places.stride[<int>place] = group[0][2]
        self.place_step = groups[1][0][2] if len(groups) > 1 else 0
        return 0

    cdef void choose_tiles(self) noexcept:
        cdef int64_t lanes = self.reducer.lanes, state_bytes = self.reducer.fields * self.reducer.lane_bytes
        cdef int64_t outputs = TILE_BYTES // state_bytes, slab_bytes = self.rows * self.width * self.itemsize
        cdef int64_t widest = 4 * outputs if self.rows >= 4 * BAND else outputs
        self.tile_width = min(round_up(even_extent(self.width, widest), 4 * lanes), self.width)
        cdef int64_t input_bytes = self.kept.size * self.reduced.size * self.slabs * slab_bytes
        cdef int64_t task_bytes = max(<int64_t>TASK_BYTES, input_bytes // (2 * ENOUGH_TASKS))
        self.tile_slabs = max(task_bytes // (slab_bytes * self.reduced.size), STREAM_BYTES // slab_bytes, 1)
        if self.width == 1:
            self.tile_slabs = round_up(self.tile_slabs, lanes if self.rows < LONG_RUN else 1)
        self.tile_slabs = max(min(self.tile_slabs, outputs // self.tile_width, self.slabs), 1)
        self.tiles_down = ceil_div(self.slabs, self.tile_slabs)
        self.tiles_across = ceil_div(self.width, self.tile_width)
        self.tiles = self.kept.size * self.tiles_down * self.tiles_across

        cdef int64_t all_rows = self.reduced.size * self.rows, tile_outputs = self.tile_slabs * self.tile_width
        self.slices = max(1, min(
            ENOUGH_TASKS // self.tiles,
            all_rows * (1 + 3 * (self.width > outputs)) // ROWS_PER_SLICE,
            all_rows * tile_outputs * self.itemsize // TASK_BYTES,
        ))

        cdef int64_t row = self.width, short_row = SHORT_ROW_BYTES if self.source is self.x else SHORT_SELECTED_BYTES
        if row > 1 or self.rows >= (LONE_RUN_VECTORS * lanes if self.slabs < 4 else LONG_RUN):
            while (row * self.itemsize < short_row or row % lanes) and row <= min(
                self.rows // (4 * BAND) * self.width, <int64_t>SHORT_ROW_BYTES
            ):
                row *= 2
        self.interleaved = row // self.width

        self.pitch = tile_outputs + lanes
        cdef int64_t runs = min(lanes, self.tile_slabs) * (self.rows if row == 1 else row) * (self.width == 1)
        cdef int64_t band = min(<int64_t>BAND, self.rows) * self.interleaved * self.tile_width
        self.buffer_bytes = padded_bytes(max(max(runs, band) * self.itemsize, min(BATCH_BYTES, input_bytes)))

    cdef void lay_out_scratch(self) noexcept nogil:
        cdef int64_t state_bytes = self.reducer.fields * self.reducer.lane_bytes
        cdef int64_t long_row = self.interleaved * self.width + self.reducer.lanes if self.interleaved > 1 else 0
        cdef int64_t result_bytes = self.pitch * size_of(self.reducer.finishers[0].result)
        self.states_bytes = padded_bytes(self.pitch * state_bytes)
        self.spare_bytes = padded_bytes(max(long_row * state_bytes, result_bytes))
        self.scratch_bytes = self.states_bytes + self.spare_bytes + self.buffer_bytes

    cdef bint compute(self) noexcept nogil:
        if self.moved:
            self.move_axes(self.x)
            if self.mask is not None:
                self.move_axes(self.mask)
        self.has_left_range = self.is_in_doubt = False
        cdef bint has_run = self.fold_all()
        if has_run and self.is_in_doubt:
            self.swap_reducers()
            has_run = self.fold_all()
            self.swap_reducers()
        return has_run

    cdef void swap_reducers(self) noexcept nogil:
        self.reducer, self.other = self.other, self.reducer
        self.lay_out_scratch()

    cdef bint fold_all(self) noexcept nogil:
        cdef int64_t input_bytes = self.x.size * self.x.itemsize, tasks = self.tiles * self.slices
        if self.slices == 1:
            return self.run(tasks, self.cost(), self.scratch_bytes, input_bytes)
        self.partials, self.merging = <uint8_t*>PyMem_RawCalloc(tasks * self.states_bytes + self.tiles, 1), False
        cdef bint has_run = self.partials != NULL and self.run(tasks, self.cost(), self.scratch_bytes, input_bytes)
        self.merging = True
        has_run = has_run and self.run(self.tiles, tasks * self.states_bytes, self.scratch_bytes, input_bytes)
        PyMem_RawFree(self.partials)
        return has_run

    cdef inline int64_t cost(self) noexcept nogil:
        return self.x.size * self.itemsize + self.out.size * 16

    cdef void move_axes(self, Operand array) noexcept nogil:
        cdef Strides strides
        cdef int axis
        strides.clear(array.itemsize)
        strides.swapped = array.strides.swapped
        for axis in range(self.moved):
            strides.add_outer_from(array.strides, self.order[axis][0], self.order[axis][1])
        array.restride(&strides)

    cdef inline volatile uint8_t* decided_flag(self, int64_t tile) noexcept nogil:
        return self.partials + self.tiles * self.slices * self.states_bytes + tile

    cdef inline States partial(self, int64_t tile, int64_t slice) noexcept nogil:
        return States(self.partials + (slice * self.tiles + tile) * self.states_bytes, self.pitch)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef States states = States(scratch, self.pitch)
        cdef uint8_t* spare = scratch + self.states_bytes
        cdef int64_t task, number, slice
        cdef Tile tile
        if self.reducer.doubts != NULL:
            has_left_range()  # which forgets what came before
        for task in range(first, last):
            number = task % self.tiles
            tile = self.find_tile(number)
            if self.merging:
                for slice in range(self.slices):
                    self.reducer.merge(states, self.partial(number, slice), 0, tile.slabs * tile.width, 0, slice == 0)
            else:
                self.fold_slice(states, &tile, number, task // self.tiles, spare)
                if self.slices > 1:
                    memcpy(self.partial(number, task // self.tiles).data, scratch, self.states_bytes)
                    self.watch_range()
                    continue
            self.finish(self.out, 0, states, &tile, spare)
            if self.second is not None:
                self.finish(self.second, 1, states, &tile, spare)
            if self.watch_range() and self.reducer.doubts(states, tile.slabs * tile.width, &self.ending):
                self.is_in_doubt = True

    cdef inline bint watch_range(self) noexcept nogil:
        """Whether any task has left it so far, if that can matter."""
        if self.reducer.doubts == NULL:
            return False
        if has_left_range():
            self.has_left_range = True
        return self.has_left_range

    cdef void finish(self, Operand out, int number, States states, const Tile* tile, uint8_t* spare) noexcept nogil:
        cdef Finisher* finisher = &self.reducer.finishers[number]
        cdef int64_t first = tile.output, count = tile.slabs * tile.width, i
        cdef bint in_pairs = self.ending.adds_pairs and (number == 1 or self.second is None)
        cdef void* results = spare if in_pairs else out.target(first, count, spare, finisher.result)
        finisher.finish(results, states, count, &self.ending)
        if in_pairs:  # both parts of a complex number have its variance
            first, count = first // 2, count // 2
            for i in range(count):
                (<double*>results)[i] = (<double*>results)[2 * i]
        out.write(first, count, results, finisher.result)

    cdef Tile find_tile(self, int64_t number) noexcept nogil:
        if number == 0:  # the divisions are much of a small call
            return Tile(0, 0, self.tile_slabs, self.tile_width)
        cdef int64_t across = self.tiles_across, down = self.tiles_down
        cdef int64_t column = number % across * self.tile_width, slab = number // across % down * self.tile_slabs
        cdef int64_t outer = number // across // down
        return Tile(
            offset_along(&self.kept, outer) + slab * self.rows * self.width + column,
            (outer * self.slabs + slab) * self.width + column,
            min(self.tile_slabs, self.slabs - slab),
            min(self.tile_width, self.width - column),
        )

    cdef void fold_slice(
        self, States states, const Tile* tile, int64_t number, int64_t slice, uint8_t* spare
    ) noexcept nogil:
        cdef int64_t row = 0, end = self.reduced.size * self.rows
        if self.slices > 1:
            row, end = end * slice // self.slices, end * (slice + 1) // self.slices
        cdef int64_t outputs = tile.slabs * tile.width, first = row
        cdef int64_t batch = end if self.reducer.decided == NULL else max(CHECK_INTERVAL // outputs, 32)
        cdef int64_t offset, rows
        cdef Places places = Places(0, self.place_step)
        cdef uint8_t* buffer = spare + self.spare_bytes
        while row < end:
            offset = tile.source + offset_along(&self.reduced, row // self.rows) + row % self.rows * self.width
            if self.place_step:
                places.first = offset_along(&self.places, row // self.rows) + row % self.rows * self.place_step
            rows = min(self.rows - row % self.rows, end - row, batch)
            if 1 < self.interleaved <= rows:
                self.fold_interleaved(states, offset, tile.slabs, rows, places, row == first, spare)
            elif self.width == 1 or (
                rows == self.rows and tile.width == self.width and rows * self.width * self.itemsize <= BATCH_BYTES
            ):
                self.fold_slabs(states, offset, tile, rows, places, row == first, buffer)
            else:
                self.fold_large_slabs(states, offset, tile, rows, places, row == first, buffer)
            row += rows
            if self.reducer.decided != NULL and self.is_decided(states, outputs, number):
                return

    cdef bint is_decided(self, States states, int64_t outputs, int64_t tile) noexcept nogil:
        """Whether this slice or another has decided all of a tile's results. Which one did makes no difference."""
        cdef bint decided = self.reducer.decided(states, outputs)
        if self.slices == 1:
            return decided
        if decided:
            self.decided_flag(tile)[0] = True
        return self.decided_flag(tile)[0]

    cdef inline States states_from(self, States states, int64_t output) noexcept nogil:
        return States(<uint8_t*>states.data + output * self.reducer.lane_bytes, states.pitch)

    cdef inline int64_t overshoot(self, int64_t length) noexcept nogil:
        """The bytes from the end of a row to the end of its last vector."""
        return (-length & (self.reducer.lanes - 1)) * self.itemsize

    cdef void fold_slabs(
        self, States states, int64_t offset, const Tile* tile, int64_t rows, Places places, bint fresh, uint8_t* buffer
    ) noexcept nogil:
        """Runs, or small slabs, many at a time."""
        cdef int64_t length = rows * self.width, step = self.rows * self.width, done = 0, slab, row, ahead
        cdef int64_t group = self.reducer.lanes if self.width == 1 else 1  # which must not be split
        cdef int64_t beyond = self.overshoot(self.width if self.width > 1 else min(rows, group))
        cdef int64_t batch = max(BATCH_BYTES // (length * self.itemsize) & -group, group), wanted
        cdef const void* band[BAND]
        cdef Rows slabs
        cdef Slabs walk
        while done < tile.slabs:
            wanted = tile.slabs - done if self.width == 1 or rows <= BAND else min(batch, tile.slabs - done)
            slabs = self.source.rows(offset, length, step, wanted, self.reducer.source, beyond)
            if slabs.count < wanted:
                slabs.count &= -group
            ahead = ceil_div(AHEAD, group * length * self.itemsize) * group * slabs.pitch
            if not slabs.count:
                slabs, ahead = Rows(buffer, length * self.itemsize, min(batch, wanted)), 0
                if length == step:
                    self.source.read(offset, slabs.count * length, buffer, self.reducer.source)
                else:
                    for slab in range(slabs.count):
                        self.source.read(offset + slab * step, length, buffer + slab * slabs.pitch, self.reducer.source)
            if self.width == 1:
                self.reducer.fold_runs(
                    states, slabs.first, Slabs(slabs.count, slabs.pitch, rows, ahead, places, &self.selection), fresh)
            for row in range(rows if self.width > 1 else 0):
                band[row % BAND] = slabs.first + row * self.width * self.itemsize
                if row % BAND == BAND - 1 or row == rows - 1:
                    walk = Slabs(
                        slabs.count, slabs.pitch, self.width, ahead, among(places, row & -BAND, 1), &self.selection)
                    self.reducer.fold_rows(states, band, row % BAND + 1, walk, fresh and row < BAND)
            states = self.states_from(states, slabs.count * self.width)
            offset += slabs.count * step
            done += slabs.count

    cdef void fold_large_slabs(
        self, States states, int64_t offset, const Tile* tile, int64_t rows, Places places, bint fresh, uint8_t* buffer
    ) noexcept nogil:
        cdef int64_t slab
        for slab in range(tile.slabs):
            self.fold_rows(
                self.states_from(states, slab * self.width), offset + slab * self.rows * self.width, rows, self.width,
                tile.width, places, fresh, buffer)

    cdef void fold_rows(
        self, States states, int64_t offset, int64_t rows, int64_t pitch, int64_t width, Places places, bint fresh,
        uint8_t* buffer
    ) noexcept nogil:
        """A band takes short rows from far apart, and the next band those that follow them.

        Memory delivers several such streams faster than it does one. Long rows are streams already.
        """
        cdef bint spread = pitch * self.itemsize <= AHEAD
        cdef int64_t bands = ceil_div(rows, BAND), beyond = self.overshoot(width), number, row, ahead
        bands |= spread and bands > BAND  # an odd number keeps the streams out of one set of the cache
        ahead = AHEAD // 4 if not spread or bands * pitch * self.itemsize > AHEAD else BAND * AHEAD
        cdef int64_t step = pitch if spread else BAND * pitch, apart = bands if spread else 1
        cdef Rows streams[BAND]  # the rows that each place in a band will have, as far as they lie evenly
        cdef const void* band[BAND]
        cdef int count
        for count in range(BAND):
            streams[count].count = 0
        for number in range(bands):
            count, row = 0, number if spread else number * BAND
            while count < BAND and row < rows:
                if streams[count].count == 0:
                    streams[count] = self.source.rows(
                        offset + row * pitch, width, step, bands - number, self.reducer.source, beyond)
                if streams[count].count:
                    band[count] = streams[count].first
                    streams[count].first = <uint8_t*>(<size_t>streams[count].first + streams[count].pitch)
                    streams[count].count -= 1
                else:
                    band[count] = buffer + count * width * self.itemsize
                    self.source.read(offset + row * pitch, width, <void*>band[count], self.reducer.source)
                row += apart
                count += 1
            self.reducer.fold_rows(
                states, band, count,
                Slabs(1, 0, width, ahead, among(places, row - count * apart, apart), &self.selection),
                fresh and number == 0)

    cdef void fold_interleaved(
        self, States states, int64_t offset, int64_t slabs, int64_t rows, Places places, bint fresh, uint8_t* spare
    ) noexcept nogil:
        """Folds short rows as fewer long ones, which fill their vectors; then folds the one that is left in halves."""
        cdef int64_t width = self.interleaved * self.width, whole = rows // self.interleaved, slab, half
        cdef int64_t rest = rows % self.interleaved * self.width
        cdef States long_row = States(spare, width + self.reducer.lanes)
        cdef uint8_t* buffer = spare + self.spare_bytes
        for slab in range(slabs):
            self.fold_rows(long_row, offset, whole, width, width, among(places, 0, self.interleaved), True, buffer)
            if rest:
                self.fold_rows(
                    long_row, offset + whole * width, 1, width, rest, among(places, whole * self.interleaved, 1), False,
                    buffer)
            half = width
            while half > self.width:
                half //= 2
                self.reducer.merge(long_row, long_row, half, half, half // self.width * places.step, False)
            self.reducer.merge(self.states_from(states, slab * self.width), long_row, 0, self.width, 0, fresh)
            offset += self.rows * self.width
