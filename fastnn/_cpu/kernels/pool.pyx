"""The pool engine: an accumulator over cells, and the gradients' way back. A task is one tile.

Pooling is separable, so a tile takes one pass for each pooled axis, in cache. Small cells of many channels or in small
planes take one for all, and so do winners. The average's gradient is the same with cells and positions swapped.

Scratch is a stack: what a function takes from its own copy is free again when it returns.
"""

cimport cython
from cython.parallel cimport prange
from libc.math cimport isfinite
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes
from fastnn._cpu.tiles.boxes cimport (
    Box, copy_box, count_tiles, even_extent, fetch_box, find_tile, list_in_order, locate, read_box, run_length,
    stride_of, target_box, volume, volume_between, write_box,
)
from fastnn._cpu.tiles.cells cimport (
    Grid, cell_width, cells_of, grow_tile, list_cells, list_positions, most_cells, positions_of,
)
from fastnn._cpu.tiles.operand cimport FLOAT32, FLOAT64, INT64, UINT8, ElementType, Operand, Rows, size_of
from fastnn._cpu.tiles.views cimport as_rows, fetch, rows_at, run_at, take, target, write

from array import array
from math import prod

from fastnn._core.dtypes import Element
from fastnn._math.lrn import constants


cdef extern from "pool_rows.hpp" namespace "fastnn" nogil:
    const int VECTOR_BYTES, IS_AVX512, SHORT_INNER, FE_OVERFLOW "FE_OVERFLOW"
    cdef struct Pass:
        int64_t count, run, step, inner, pitch, axes, widest, pairs, overlap, pace
        int64_t strides[3]
        const int32_t* table
        const char* upcoming
    void pool_pass[T](T* to, T* places, const T* values, Pass p, bint sums)
    void repeat_row[T](T* row, int64_t length, const int32_t* parts, int64_t repeats, T factor)
    bint has_left_range(int flags)

ctypedef fused real:
    float
    double

ctypedef fused listed:
    real
    int32_t

ctypedef fused summed:
    real
    uint64_t

ctypedef fused ordered:
    summed
    int64_t

cdef enum Kind:
    MAXIMUM, WINNERS, AVERAGE, AVERAGE_GRAD, MAXIMUM_GRAD, WINNERS_GRAD

KINDS = ["max_pool", "max_pool_winners", "avg_pool", "avg_pool_grad", "max_pool_grad", "winners_grad"]

cdef enum:
    TILE = 1 << 16  # positions that a tile may touch
    IN_CACHE = 1 << 19  # positions, up to which a prefetch only costs time
    LISTED_CELLS = 128  # that a table has at least, where the tile has as many
    SMALL_CELL = 16  # elements, which a plain sum may have
    SMALL_PLANE = 512  # elements, whose rows are too short for a pass of their own
    LARGE_CELL = 1 << 13  # elements; a larger one is pooled in pieces
    LARGE_CELL_LANES = 16  # carried elements that it is pooled for at a time
    MOST_PIECES = 32  # of one cut; they may be cut again


include "../tiles/routes.pxi"
include "../tiles/block.pxi"


@cython.final
cdef class Pooling(Job):
    cdef Kind kind
    cdef Operand input, grad, out, winners  # the input is x, or else the winners or the gradient of the cells
    cdef ElementType type, grad_type, place_type  # that values, gradients and their winners are computed in
    cdef int axes, down, along  # how many are pooled, and the first and last of those in memory
    cdef int pooled[3]  # from the last to the first: in memory, or for winners in index order
    cdef Grid grid
    cdef Box whole, shape  # what is cut into tiles, and their extents
    cdef int64_t capacity, input_itemsize  # the first is the most positions in a buffer
    cdef bint finds_winners, has_tiles_of_cells, has_small_cells, has_large_cells, has_pairs, is_in_index_order
    cdef Operand x, bias, sums  # of an epilogue's steps
    cdef float[::1] biases
    cdef Block block
    cdef bint has_lrn
    cdef int halo  # of its planes, on both sides together

    def __cinit__(self, plan, *operands):
        self.kind, self.type, self.grad_type = KINDS.index(plan.kernel), plan.work, plan.grad_work
        self.input, self.out, self.input_itemsize = operands[0], operands[-plan.results], plan.types[0].size
        self.grad, self.winners = operands[1], operands[plan.winners or 0]
        if steps := plan.steps:
            self.x, self.bias = operands[:2]
            if self.kind >= MAXIMUM_GRAD:
                self.x, self.bias, self.sums = operands[2], operands[3], operands[len(operands) - 1]
            if not steps.per_channel:
                self.bias = None
            self.biases = array("f", [-0.0]) * (steps.channels + VECTOR_BYTES)
            self.block.activation = Activation(
                steps.channels, steps.inner, steps.parameter, self.x.type, &self.biases[0])
        if plan.lrn:
            (_, self.block.before, self.block.after), = plan.lrn.axes
            self.has_lrn, self.block.lrn = True, constants(plan.lrn, Element.FLOAT32)._asdict()
            self.halo = self.block.before + self.block.after if self.block.is_planar() else 0
        in_memory = tuple(sorted(plan.index_order))
        self.axes, self.down, self.along = len(in_memory), min(in_memory), max(in_memory)
        self.is_in_index_order = in_memory == plan.index_order
        self.finds_winners = self.kind not in (MAXIMUM, AVERAGE, AVERAGE_GRAD)
        for number, axis in enumerate(reversed(plan.index_order if self.finds_winners else in_memory)):
            self.pooled[number] = axis
        self.read_grid(plan)
        self.choose_tiles()
        self.size_scratch()
        is_of_planes = plan.index_order == (len(plan.axes) - 2, len(plan.axes) - 1) and self.has_small_cells
        if is_of_planes and self.type == FLOAT32 and self.kind not in (AVERAGE, AVERAGE_GRAD):
            length, bounds = plan.axes[self.along]
            starts = range(0, length - plan.overlapping, 2)
            self.has_pairs = len(bounds) - 1 == len(starts) >= 6 and (bounds[: len(starts)] == starts).all()

    cdef read_grid(self, plan):
        cdef Grid* grid = &self.grid
        cdef const int64_t[::1] boundaries
        cdef int64_t cell
        cdef int axis
        grid.overlap, in_index_order = plan.overlapping, iter(plan.index_order)
        grid.positions.rank = grid.cells.rank = len(plan.axes)
        for axis, (length, bounds) in enumerate(plan.axes):
            grid.positions.extent[axis] = grid.cells.extent[axis] = length
            grid.widest[axis], grid.index_order[axis] = 1, axis
            if bounds is not None:
                boundaries = bounds  # the plan keeps it alive
                grid.boundaries[axis], grid.cells.extent[axis] = &boundaries[0], boundaries.shape[0] - 1
                grid.index_order[axis] = next(in_index_order)
                for cell in range(grid.cells.extent[axis]):
                    grid.widest[axis] = max(grid.widest[axis], cell_width(grid, axis, cell))

    cdef void choose_tiles(self) noexcept:
        cdef int64_t cell_volume = 1, room = TILE
        cdef int axis, last = self.grid.cells.rank - 1
        for axis in range(last + 1):
            cell_volume *= self.grid.widest[axis]
        self.has_small_cells = cell_volume <= SMALL_CELL
        # With few winners, the gradient is mostly zeros, which are best written in order. But dbias has to add up as it
        # does after a search.
        cdef bint is_sparse = self.kind == WINNERS_GRAD and cell_volume > 2 * SMALL_CELL and self.sums is None
        self.has_tiles_of_cells = not (is_sparse or self.kind == AVERAGE_GRAD)
        self.shape = self.whole = self.grid.cells if self.has_tiles_of_cells else self.grid.positions
        for axis in range(last + 1):
            self.shape.extent[axis] = 1
        if cell_volume > LARGE_CELL and self.type == FLOAT32 and self.kind != MAXIMUM:
            self.type = FLOAT64  # which holds any count and any place
        has_bytes = self.kind != WINNERS_GRAD or self.winners.type == UINT8
        self.place_type = UINT8 if has_bytes and cell_volume <= 256 else FLOAT64

        self.has_large_cells = cell_volume > LARGE_CELL and self.has_tiles_of_cells
        if self.has_large_cells:
            if not self.grid.boundaries[last]:
                self.shape.extent[last] = even_extent(self.whole.extent[last], LARGE_CELL_LANES)
            self.capacity = TILE
        elif self.has_lrn:
            self.capacity = grow_block(self)
        else:
            has_halo = self.kind >= AVERAGE_GRAD and not is_sparse
            if has_halo and self.finds_winners and self.grid.overlap and cell_volume > 256:
                room *= 4  # or the halo of cells would leave no room for a vector of channels
            self.capacity = grow_tile(&self.shape, &self.grid, room, self.has_tiles_of_cells, has_halo)

    cdef void size_scratch(self) noexcept:
        cdef int64_t itemsize = max(size_of(self.type), size_of(self.grad_type)), cells = 1, longest = SMALL_PLANE
        cdef int axis
        if self.kind >= MAXIMUM_GRAD:
            itemsize = max(itemsize, size_of(self.place_type))
        for axis in range(self.whole.rank):
            extent = self.shape.extent[axis] + (self.halo if axis == 0 else 0)
            cells *= most_cells(&self.grid, axis, extent, self.has_tiles_of_cells)
        for axis in self.pooled[: 0 if self.finds_winners else self.axes]:
            longest = max(longest, (self.shape.extent[axis] + 1) * self.grid.widest[axis] * SHORT_INNER)
        cdef int64_t for_tile = padded_bytes(self.capacity * itemsize)
        cdef int64_t for_cells = padded_bytes(min(cells, self.capacity) * itemsize + VECTOR_BYTES)
        cdef int64_t for_line = padded_bytes(4 * (min(longest, self.capacity) + 2 * LISTED_CELLS))
        if self.finds_winners:  # totals, x and the pieces' results; places, gradients, offsets, their order and a table
            self.scratch_bytes = (3 if self.has_large_cells else 2) * for_tile + 9 * for_cells
        else:  # the input, counts and each pass's results
            self.scratch_bytes = (2 + self.axes) * for_tile
        # A pass's table, and what it overshoots; a row of sums.
        self.scratch_bytes += 6 * for_line + padded_bytes((self.block.activation.channels + 16) * sizeof(double))
        if self.has_lrn:  # its rings, and the routed gradients
            self.scratch_bytes += padded_bytes(self.block.scratch_floats() * sizeof(float))
            self.scratch_bytes += for_tile if self.kind >= MAXIMUM_GRAD else 0

    cdef bint compute(self) noexcept nogil:
        cdef int64_t cost = (24 if self.has_lrn else 8) * volume(&self.grid.positions)
        cdef int64_t tasks = count_tiles(&self.whole, &self.shape), input_bytes = self.input.size * self.input_itemsize
        if self.bias is not None:
            self.bias.read_via(self.x.type, 0, self.bias.size, &self.biases[0], FLOAT32)
        if self.sums is not None:
            tasks, input_bytes = self.sums.size // self.block.activation.channels, self.x.size * self.x.itemsize
        return self.run(tasks, cost, self.scratch_bytes, input_bytes)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        if self.sums is None:
            self.compute_tiles(first, last, NULL, scratch)
            return
        # A task is then a row of the sums, and its share of the tiles.
        cdef int64_t channels = self.block.activation.channels, rows = self.sums.size // channels, row
        cdef int64_t tiles = count_tiles(&self.whole, &self.shape)
        cdef double[::1] sums = take(&scratch, <double*>NULL, channels + VECTOR_BYTES // sizeof(float))
        for row in range(first, last):
            memset(&sums[0], 0, sums.shape[0] * sizeof(double))
            self.compute_tiles(tiles * row // rows, tiles * (row + 1) // rows, &sums[0], scratch)
            self.sums.write(row * channels, channels, &sums[0], FLOAT64)

    cdef void compute_tiles(self, int64_t first, int64_t last, double* sums, Scratch scratch) noexcept nogil:
        cdef Box tile
        for number in range(first, last):
            find_tile(&tile, &self.whole, &self.shape, number)
            if self.kind < MAXIMUM_GRAD:
                self.pool(&tile, NULL, scratch)
            elif self.has_lrn:
                block_gradient(self, &tile, sums, scratch)
            else:
                max_gradient(self, &tile, sums, NULL, scratch)

    cdef void pool(self, const Box* tile, void* places, Scratch scratch) noexcept nogil:
        """Writes a tile of the results; or for the maximum's gradient, only the winners to `places`."""
        if self.type == FLOAT32:
            pool_tile(self, tile, places, <float*>NULL, scratch)
        elif self.type == FLOAT64:
            pool_tile(self, tile, places, <double*>NULL, scratch)
        elif self.type == INT64:
            pool_tile(self, tile, places, <int64_t*>NULL, scratch)
        else:
            pool_tile(self, tile, places, <uint64_t*>NULL, scratch)


max_pool = max_pool_winners = max_pool_grad = winners_grad = avg_pool = avg_pool_grad = Pooling


cdef inline bint has_long_inner(Pooling job, const Box* box) noexcept nogil:
    """Whether each small cell stands for four vectors of floats or more, which share the cost of its geometry."""
    return job.has_small_cells and stride_of(box, job.along) >= VECTOR_BYTES


cdef inline int axes_per_pass(Pooling job, const Box* positions) noexcept nogil:
    cdef bint has_small_planes = job.has_small_cells and stride_of(positions, job.down - 1) <= SMALL_PLANE
    return job.axes if job.finds_winners or job.has_pairs or has_small_planes or has_long_inner(job, positions) else 1


cdef void pool_tile(Pooling job, const Box* tile, void* found, ordered* like, Scratch scratch) noexcept nogil:
    cdef ordered[::1] result = take(&scratch, like, volume(tile)), places = result
    if job.finds_winners:
        places = take(&scratch, like, volume(tile))
    if found:
        pool_cells(job, result, places, tile, <ordered>1, scratch)
        job.out.convert(found, job.place_type, &places[0], job.type, volume(tile))
        return
    result = target_box(job.out, &job.whole, tile, result, job.type)
    if job.kind in (MAXIMUM, WINNERS):
        pool_cells(job, result, places, tile, <ordered>1, scratch)
    elif ordered is float or ordered is double:
        if job.kind == AVERAGE:
            average(job, result, tile, scratch)
        else:
            average_gradient(job, result, tile, scratch)
    write_box(job.out, &job.whole, tile, &result[0], job.type)
    if job.kind == WINNERS:
        write_box(job.winners, &job.whole, tile, &places[0], job.type)


cdef listed* list_table(
    Pooling job, Pass* p, const int* axes, const Box* to, const Box* source, listed* like, Scratch* scratch
) noexcept nogil:
    """Of the cells that fold `p.axes` axes of a box into another. An `inner` up to `p.inner` is written out.

    From the innermost axis outwards, each repeats what is listed so far, and adds its own part to each row.
    """
    cdef int low = to.rank, high = 0, axis, row
    for row in range(p.axes):
        low, high, p.strides[row] = min(low, axes[row]), max(high, axes[row] + 1), stride_of(source, axes[row])
    if stride_of(to, high - 1) <= p.inner:
        high = to.rank
    p.inner, p.run = stride_of(to, high - 1), volume_between(to, low, high)
    cdef int64_t repeats = min(volume_between(to, 0, low), ceil_div(LISTED_CELLS, p.run * p.inner))
    p.count, p.step = volume_between(to, 0, high), repeats * stride_of(source, low - 1)
    p.pitch, p.run = repeats * p.run + VECTOR_BYTES // sizeof(listed), 1
    cdef listed[:, ::1] table = as_rows(take(scratch, like, (1 + p.axes) * p.pitch), 1 + p.axes, p.pitch)

    cdef Scratch rest
    cdef int32_t[:, ::1] spans
    cdef int64_t extent, cell, i
    cdef listed factor
    for row in range(1 + p.axes):
        table[row, 0] = 0
    for axis in reversed(range(low - 1, high)):
        extent, rest = to.extent[axis] if axis >= low else repeats, scratch[0]
        spans = as_rows(take(&rest, <int32_t*>NULL, 2 * extent), 2, extent)  # where each starts, and how wide it is
        if axis < low or not job.grid.boundaries[axis] or (axis > low and p.axes == 1):
            for cell in range(extent):  # it is not folded
                spans[0, cell], spans[1, cell] = cell, 1
        elif job.kind == AVERAGE_GRAD:
            list_cells(&job.grid, spans[0], spans[1], axis, to, source)
        else:
            list_positions(&job.grid, spans[0], spans[1], axis, to, source)
        for row in range(1 + p.axes):
            factor = stride_of(source, axis) if row == 0 else axis == axes[row - 1]
            repeat_row(&table[row, 0], p.run, &spans[min(row, 1), 0], extent, factor)
        p.run *= extent
    for row in range(1 + p.axes):
        for i in range(p.run, p.pitch):
            table[row, i] = min(row, 1)
    return &table[0, 0]


cdef void fold(Pooling job, ordered[::1] to, ordered[::1] places, ordered[::1] source, Pass p) noexcept nogil:
    cdef ordered* found = &places[0] if job.finds_winners else NULL
    pool_pass(&to[0], found, &source[0], p, job.kind in (AVERAGE, AVERAGE_GRAD))


cdef void fold_axes(
    Pooling job, ordered[::1] to, ordered[::1] places, const Box* to_box, ordered[::1] values, const Box* box,
    Scratch scratch,
) noexcept nogil:
    """Turns the values of a box of positions into the results of a box of cells, or the other way round.

    Meanwhile the passes ask for memory half a tile ahead, unless there is one that streams by itself.
    """
    cdef bint is_spread = job.kind == AVERAGE_GRAD
    cdef const Box* positions = to_box if is_spread else box
    cdef int64_t size = volume(positions), ahead = locate(positions, 0, &job.grid.positions) + size // 2, share = 0
    cdef Pass p
    p.axes, p.pairs, p.overlap = axes_per_pass(job, positions), 0, job.grid.overlap
    p.upcoming = <char*>(job.out.address(ahead) if is_spread else job.input.address(ahead))
    cdef bint is_from_memory = not job.has_lrn and volume(&job.grid.positions) > IN_CACHE
    if is_from_memory and size == run_length(positions, &job.grid.positions):
        share = size * (job.out.itemsize if is_spread else job.input_itemsize) * p.axes // job.axes

    cdef bint streams_by_itself = has_long_inner(job, box) and not IS_AVX512  # whose CPUs have to ask further ahead
    cdef Box before, after
    cdef ordered[::1] results
    cdef Scratch rest
    cdef int step = 0, first, axis
    copy_box(&after, box)
    if job.has_pairs:
        after.start[job.down], after.extent[job.down] = to_box.start[job.down], to_box.extent[job.down]
        p.axes, p.inner, p.pairs = 1, 0, to_box.extent[job.along]
        p.pace = share * (VECTOR_BYTES // sizeof(float)) // volume(to_box)
        p.table = list_table(job, &p, &job.down, &after, box, <int32_t*>NULL, &scratch)
        fold(job, to, places, values, p)
        return
    while step < job.axes:
        copy_box(&before, &after)
        # The outer axes are cheapest for each element, and so go where the elements are many.
        first = step if is_spread else job.axes - p.axes - step
        for axis in job.pooled[first : first + p.axes]:
            after.start[axis], after.extent[axis] = to_box.start[axis], to_box.extent[axis]
        results = to if step + p.axes == job.axes else take(&scratch, &to[0], volume(&after))
        p.inner, rest = SHORT_INNER, scratch
        p.table = list_table(job, &p, &job.pooled[first], &after, &before, <int32_t*>NULL, &rest)
        axis = job.pooled[first]
        p.widest = min(1 + job.grid.overlap if is_spread else job.grid.widest[axis], box.extent[axis])
        p.pace = 0 if streams_by_itself else share * (VECTOR_BYTES // sizeof(ordered)) // volume(&after)
        fold(job, results, places, values, p)
        values, p.upcoming, step = results, p.upcoming + share, step + p.axes


cdef void pool_box(
    Pooling job, ordered[::1] to, ordered[::1] places, const Box* cells, const Box* box, ordered scale, Scratch scratch
) noexcept nogil:
    """Pools what the cells hold of a box of x, times `scale`."""
    if job.has_large_cells and volume(box) > TILE:
        pool_in_pieces(job, to, places, cells, box, scale, scratch)
        return
    cdef ordered[::1] buffer = take(&scratch, &scale, volume(box))
    cdef int64_t i, beyond = 0
    cdef int folded = axes_per_pass(job, box), axis
    if stride_of(box, job.down if folded == 1 else job.along) < VECTOR_BYTES // <int64_t>sizeof(float):
        for axis in job.pooled[job.axes - folded : job.axes]:
            beyond += job.grid.widest[axis] * stride_of(box, axis) * sizeof(ordered) + VECTOR_BYTES
    cdef ordered[::1] values = buffer
    if not job.has_lrn:
        values = fetch_box(job.input, &job.grid.positions, box, buffer, job.type, beyond)
    elif ordered is float:
        block_for(job, box, scratch).normalise(packed_runs(job, buffer, box))
    if scale != 1:
        for i in range(values.shape[0]):
            buffer[i] = values[i] * scale
        values = buffer
    fold_axes(job, to, places, cells, values, box, scratch)


cdef void pool_cells(
    Pooling job, ordered[::1] to, ordered[::1] places, const Box* cells, ordered scale, Scratch scratch
) noexcept nogil:
    """The same for all the positions that the cells hold. Large ones go one by one."""
    cdef const Box* shape = <const Box*>&job.shape if job.has_large_cells else cells
    cdef Box some, source
    cdef int64_t number, at
    for number in range(count_tiles(cells, shape)):
        find_tile(&some, cells, shape, number)
        positions_of(&job.grid, &source, &some, False)
        at = number * volume(&some)
        pool_box(job, to[at:], places[at:], &some, &source, scale, scratch)


cdef void pool_in_pieces(
    Pooling job, ordered[::1] to, ordered[::1] places, const Box* cell, const Box* box, ordered scale, Scratch scratch
) noexcept nogil:
    """Pools each piece of a large cell, and then their results. A cut of the first axis keeps them in index order."""
    cdef Box shape = box[0], piece
    cdef int axis = 0
    for pooled in job.pooled[: job.axes]:
        axis = pooled if box.extent[pooled] > 1 else axis
    cdef int64_t length = box.extent[axis], lanes = volume(cell), number, i
    shape.extent[axis] = even_extent(length, max(length * TILE // volume(box), ceil_div(length, MOST_PIECES)))
    cdef int32_t pieces = count_tiles(box, &shape)
    cdef ordered[::1] results = take(&scratch, &scale, pieces * lanes), found = take(&scratch, &scale, pieces * lanes)
    for number in range(pieces):
        find_tile(&piece, box, &shape, number)
        pool_box(job, results[number * lanes :], found[number * lanes :], cell, &piece, scale, scratch)

    cdef int32_t[2] table = [0, pieces]
    fold(job, to, places, results, Pass(1, 1, 0, lanes, 1, 1, pieces, 0, 0, 0, [lanes, 0, 0], &table[0], NULL))
    for i in range(lanes if job.finds_winners else 0):
        number = <int64_t>places[i]
        places[i] = found[number * lanes + i] + number * (volume(&shape) // lanes)


cdef void divide_by_counts(Pooling job, real[::1] to, real[::1] sums, const Box* cells, Scratch scratch) noexcept nogil:
    """A cell's count is the product of its widths. Those of the inner axes are listed once, for all rows."""
    cdef real[::1] counts = take(&scratch, &to[0], volume(cells))
    cdef int64_t length = 1, cell, row, i
    cdef int axis = cells.rank, outer
    cdef real factor
    counts[0] = 1
    while axis > 0 and length < 256:
        axis -= 1
        for cell in reversed(range(cells.extent[axis])):
            factor = cell_width(&job.grid, axis, cells.start[axis] + cell)
            for i in range(length):
                counts[cell * length + i] = counts[i] * factor
        length *= cells.extent[axis]
    for row in range(volume_between(cells, 0, axis)):
        factor = 1
        for outer in range(axis):
            cell = row // volume_between(cells, outer + 1, axis) % cells.extent[outer]
            factor *= cell_width(&job.grid, outer, cells.start[outer] + cell)
        for i in range(length):
            to[row * length + i] = sums[row * length + i] / (counts[i] * factor)


cdef void average(Pooling job, real[::1] means, const Box* cells, Scratch scratch) noexcept nogil:
    cdef int64_t count = means.shape[0], i
    has_left_range(FE_OVERFLOW)
    pool_cells(job, means, means, cells, <real>1, scratch)
    divide_by_counts(job, means, means, cells, scratch)
    if not has_left_range(FE_OVERFLOW):  # as a sum can where its mean does not
        return
    cdef real scale = 2.0 ** -64
    cdef real[::1] scaled = take(&scratch, &scale, count)
    pool_cells(job, scaled, scaled, cells, scale, scratch)
    divide_by_counts(job, scaled, scaled, cells, scratch)
    for i in range(count):
        if not isfinite(means[i]):
            means[i] = scaled[i] / scale


cdef void average_gradient(Pooling job, real[::1] to, const Box* positions, Scratch scratch) noexcept nogil:
    cdef Box cells
    cells_of(&job.grid, &cells, positions)
    cdef real[::1] shares = take(&scratch, &to[0], volume(&cells))
    divide_by_counts(job, shares, fetch_box(job.input, &job.grid.cells, &cells, shares, job.type, 0), &cells, scratch)
    fold_axes(job, to, to, positions, shares, &cells, scratch)


include "../tiles/plane_pool.pxi"
