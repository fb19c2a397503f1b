"""Every reduction, over any pattern of kept and reduced axes, without a copy of the input.

The innermost axes form a block (slabs, rows, width) whose rows are reduced; `width` is 1 if the
contiguous axis is. The outputs are cut into tiles whose accumulators stay in the first-level cache,
and each tile folds one block for each index of the outer reduced axes. If there are too few tiles
to share out, each tile's rows are cut into slices too, and the slices are merged in order.
"""

cimport cython
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from fastnn._cpu.boxes cimport even_extent
from fastnn._cpu.operand cimport ElementType, Operand, size_of
from fastnn._cpu.team cimport Job, ceil_div, padded_bytes, round_up


cdef extern from "reduce_rows.hpp" namespace "fastnn" nogil:
    cdef enum Operator:
        pass
    cdef struct Block:
        const void* data
        const void* end
        int64_t count, step, rows, pitch, width
    cdef struct States:
        void* data
        int64_t pitch
    cdef struct Reducer:
        int lanes, lane_bytes, fields
        ElementType result
        void (*fold)(States, const Block&, bint fresh) noexcept nogil
        void (*merge)(States, States others, int64_t first, int64_t count, bint fresh) noexcept nogil
        void (*finish)(void* results, States, int64_t count, double divisor) noexcept nogil
        bint (*settled)(States, int64_t count) noexcept nogil
    Reducer find_reducer(Operator op, ElementType source, ElementType result)

cdef enum:
    TILE_BYTES = 1 << 14  # of accumulators
    TASK_BYTES = 1 << 17  # of input, at least
    STREAM_BYTES = 1 << 18  # of adjacent input, for the CPU to prefetch it well
    STINT = 1 << 16  # elements between two looks at whether a search is over
    ENOUGH_TASKS = 64
    MOST_IDLE_JOBS = 64
    MAX_AXES = 32  # of either sort, since they alternate
    ROWS_PER_SLICE = 256  # at least, so that merging slices is a small part of the work
    NARROW_VECTORS = 16  # rows shorter than this many vectors are folded several abreast
    LONG_RUN_VECTORS = 64  # and so are runs this long, where there are too few to fill a vector of outputs

# Axes outside the block, innermost first.
cdef struct Axes:
    int rank
    int64_t size
    int64_t length[MAX_AXES]
    int64_t stride[MAX_AXES]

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


cdef dict idle_jobs = {}  # by their plans: making one takes a tenth of a tiny call's instructions


def reduce(plan, Operand x, Operand out):
    cdef Reduction job = idle_jobs.pop(plan, None)
    if job is None:
        job = Reduction(plan, x, out)
        if len(idle_jobs) >= MOST_IDLE_JOBS:
            idle_jobs.clear()
    job.x, job.out = x, out
    job.compute()
    if job.slices == 1:
        job.x = job.out = None
        idle_jobs[plan] = job


@cython.final
@cython.no_gc
cdef class Reduction(Job):
    cdef Operand x, out
    cdef Reducer reducer
    cdef double divisor
    cdef Axes kept, reduced
    cdef int64_t slabs, rows, width  # of the block
    cdef int64_t tile_slabs, tile_width, tiles, slices
    cdef int64_t abreast  # rows that are folded side by side, as one wider row
    cdef int64_t pitch, states_bytes  # of a tile's accumulators
    cdef uint8_t* partials  # the accumulators of every slice, then a byte for each tile: is it settled?
    cdef bint merging

    def __cinit__(self, plan, Operand x, Operand out):
        self.x, self.out, self.divisor = x, out, plan.divisor
        self.reducer = find_reducer(<Operator><int>plan.operator, x.type, out.type)
        self.find_block(plan.lengths, plan.ends_reduced)
        self.choose_tiles()

    def __dealloc__(self):
        PyMem_RawFree(self.partials)

    cdef int find_block(self, tuple lengths, bint is_reduced) except -1:
        """The axes are kept and reduced in turn."""
        self.slabs = self.rows = self.width = self.kept.size = self.reduced.size = 1
        cdef int64_t length, stride = 1
        cdef int place = is_reduced  # counted outwards from the block's width
        cdef Axes* axes
        cdef Py_ssize_t axis
        for axis in reversed(range(len(lengths))):
            length = lengths[axis]
            if place == 0:
                self.width = length
            elif place == 1:
                self.rows = length
            elif place == 2:
                self.slabs = length
            else:
                axes = &self.reduced if place % 2 else &self.kept
                axes.length[axes.rank], axes.stride[axes.rank] = length, stride
                axes.rank += 1
                axes.size *= length
            stride *= length
            place += 1
        return 0

    cdef void choose_tiles(self) noexcept:
        cdef int64_t lanes = self.reducer.lanes, state_bytes = self.reducer.fields * self.reducer.lane_bytes
        cdef int64_t outputs = TILE_BYTES // state_bytes, slab_bytes = self.rows * self.width * self.x.itemsize
        self.tile_width = min(round_up(even_extent(self.width, outputs), 4 * lanes), self.width)
        cdef int64_t task_bytes = max(<int64_t>TASK_BYTES, self.x.size * self.x.itemsize // (2 * ENOUGH_TASKS))
        self.tile_slabs = max(task_bytes // (slab_bytes * self.reduced.size), STREAM_BYTES // slab_bytes, 1)
        if self.width == 1:
            self.tile_slabs = round_up(self.tile_slabs, lanes)
        self.tile_slabs = max(min(self.tile_slabs, outputs // self.tile_width, self.slabs), 1)
        self.tiles = self.kept.size * ceil_div(self.slabs, self.tile_slabs) * ceil_div(self.width, self.tile_width)

        cdef int64_t all_rows = self.reduced.size * self.rows, tile_outputs = self.tile_slabs * self.tile_width
        self.slices = max(1, min(
            ENOUGH_TASKS // self.tiles,
            all_rows // ROWS_PER_SLICE,
            all_rows * tile_outputs * self.x.itemsize // TASK_BYTES,
        ))

        cdef int64_t widest = outputs // 2 // self.width
        self.abreast = 1
        if self.width < NARROW_VECTORS * lanes and (self.width > 1 or self.rows >= LONG_RUN_VECTORS * lanes):
            while self.abreast * self.width % (8 * lanes) and self.abreast <= min(self.rows // 16, widest):
                self.abreast *= 2
        self.pitch = tile_outputs + lanes
        self.states_bytes = padded_bytes(self.pitch * state_bytes)

    cdef int compute(self) except -1:
        cdef int64_t input_bytes = self.x.size * self.x.itemsize, tasks = self.tiles * self.slices
        cdef int64_t wide = self.abreast * self.width + self.reducer.lanes if self.abreast > 1 else 0
        cdef int64_t spare = max(  # for rows abreast, and later for results
            wide * self.reducer.fields * self.reducer.lane_bytes, self.pitch * size_of(self.reducer.result))
        cdef int64_t tile
        if self.slices > 1:
            self.partials = <uint8_t*>PyMem_RawMalloc(tasks * self.states_bytes + self.tiles)
            if self.partials == NULL:
                raise MemoryError(f"cannot allocate {tasks * self.states_bytes} bytes of scratch")
            for tile in range(self.tiles):
                self.settled_flag(tile)[0] = False
        self.run(tasks, input_bytes + self.out.size * 16, self.states_bytes + spare, input_bytes)
        if self.slices > 1:
            self.merging = True
            self.run(self.tiles, tasks * self.states_bytes, self.states_bytes + spare, input_bytes)
        return 0

    cdef inline volatile uint8_t* settled_flag(self, int64_t tile) noexcept nogil:
        return self.partials + self.tiles * self.slices * self.states_bytes + tile

    cdef inline States partial(self, int64_t tile, int64_t slice) noexcept nogil:
        return States(self.partials + (slice * self.tiles + tile) * self.states_bytes, self.pitch)

    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        cdef States states = States(scratch, self.pitch)
        cdef uint8_t* spare = scratch + self.states_bytes
        cdef int64_t task, number, slice
        cdef Tile tile
        cdef void* results
        for task in range(first, last):
            number = task % self.tiles
            tile = self.find_tile(number)
            if self.merging:
                for slice in range(self.slices):
                    self.reducer.merge(states, self.partial(number, slice), 0, tile.slabs * tile.width, slice == 0)
            else:
                self.fold_slice(states, &tile, number, task // self.tiles, spare)
                if self.slices > 1:
                    memcpy(self.partial(number, task // self.tiles).data, scratch, self.states_bytes)
                    continue
            results = self.out.target(tile.output, spare, self.reducer.result)
            self.reducer.finish(results, states, tile.slabs * tile.width, self.divisor)
            self.out.write(tile.output, tile.slabs * tile.width, results, self.reducer.result)

    cdef Tile find_tile(self, int64_t number) noexcept nogil:
        cdef int64_t across = ceil_div(self.width, self.tile_width), down = ceil_div(self.slabs, self.tile_slabs)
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
        cdef int64_t all_rows = self.reduced.size * self.rows
        cdef int64_t row = all_rows * slice // self.slices, end = all_rows * (slice + 1) // self.slices
        cdef int64_t outputs = tile.slabs * tile.width, first = row
        cdef int64_t stint = end if self.reducer.settled == NULL else max(STINT // outputs, 32)
        cdef Block block = Block(
            NULL, <uint8_t*>self.x.address(self.x.size - 1) + self.x.itemsize,
            tile.slabs, self.rows * self.width, 0, self.width, tile.width)
        while row < end:
            block.data = self.x.address(
                tile.source + offset_along(&self.reduced, row // self.rows) + row % self.rows * self.width
            )
            block.rows = min(self.rows - row % self.rows, end - row, stint)
            if 1 < self.abreast <= block.rows and (self.width > 1 or tile.slabs < min(self.reducer.lanes, 4)):
                self.fold_abreast(states, block, row == first, spare)
            else:
                self.reducer.fold(states, block, row == first)
            row += block.rows
            if self.reducer.settled != NULL and self.is_settled(states, outputs, number):
                return

    cdef bint is_settled(self, States states, int64_t outputs, int64_t tile) noexcept nogil:
        """Whether this slice or another has decided all of a tile's results. Which one did makes no difference."""
        cdef bint settled = self.reducer.settled(states, outputs)
        if self.slices == 1:
            return settled
        if settled:
            self.settled_flag(tile)[0] = True
        return self.settled_flag(tile)[0]

    cdef void fold_abreast(self, States states, Block block, bint fresh, uint8_t* spare) noexcept nogil:
        """Folds short rows as fewer long ones, which fill their vectors; then folds the one that is left in halves."""
        cdef int64_t width = self.abreast * self.width, slab, half
        cdef States wide = States(spare, width + self.reducer.lanes)
        cdef Block body = Block(NULL, block.end, 1, 0, block.rows // self.abreast, width, width)
        cdef Block rest = Block(NULL, block.end, 1, 0, 1, width, block.rows % self.abreast * self.width)
        for slab in range(block.count):
            body.data = <const uint8_t*>block.data + slab * block.step * self.x.itemsize
            rest.data = <const uint8_t*>body.data + body.rows * width * self.x.itemsize
            self.reducer.fold(wide, body, True)
            self.reducer.fold(wide, rest, False)
            half = width
            while half > self.width:
                half //= 2
                self.reducer.merge(wide, wide, half, half, False)
            self.reducer.merge(states, wide, 0, self.width, fresh)
            states.data = <uint8_t*>states.data + self.width * self.reducer.lane_bytes
