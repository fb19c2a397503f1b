"""The pool engine: an accumulator over cells, and the gradients' way back. A task is one tile.

Pooling is separable, so a tile takes one pass for each pooled axis, in cache. The average's gradient is the same with
cells and positions swapped. The maximum's gradient routes each cell's to its winner, which is given or found.

Scratch is a stack: what a function takes from its own copy is free again when it returns.
"""

cimport cython
from cython.parallel cimport prange
from libc.math cimport isfinite
from libc.stdint cimport int32_t, int64_t, uint64_t

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes
from fastnn._cpu.tiles.boxes cimport (
    Box, copy_box, count_tiles, even_extent, fetch_box, find_tile, list_in_order, locate, run_length, stride_of,
    target_box, volume, volume_between, write_box,
)
from fastnn._cpu.tiles.cells cimport (
    TILE, Grid, cell_start, cell_width, cells_of, grow_tile, list_cells, list_positions, positions_of,
)
from fastnn._cpu.tiles.operand cimport FLOAT32, FLOAT64, INT64, ElementType, Operand, size_of
from fastnn._cpu.tiles.views cimport as_rows, take


cdef extern from "pool_rows.hpp" namespace "fastnn" nogil:
    const int VECTOR_BYTES, LIST_SLACK, SHORT_INNER, FE_OVERFLOW "FE_OVERFLOW"
    cdef struct Pass:
        int64_t outer, length, inner, outputs, widest
        int32_t* first
        int32_t* last
        const void* upcoming
    void pool_maxima[T](T* to, const T* values, Pass p)
    void pool_sums[T](T* to, const T* values, Pass p)
    void pool_winners[T](T* to, int64_t to_pitch, const T* values, int64_t pitch, Pass p)
    bint has_left_range(int flags)

ctypedef fused real:
    float
    double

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
    VALUES = 0  # accumulators are [field, element]; only winners have more than the first field
    PLACES = 1
    LARGE_CELL = 1 << 13  # elements; a larger one is pooled in pieces
    LARGE_CELL_LANES = 16  # carried elements that it is pooled for at a time


@cython.final
cdef class Pooling(Job):
    cdef Kind kind
    cdef Operand input, grad, out, winners  # the input is x, or else the winners or the gradient of the cells
    cdef ElementType type, grad_type, place_type  # that values, gradients and their winners are computed in
    cdef int fields, passes
    cdef int axis_of_pass[3]
    cdef Grid grid
    cdef Box whole, shape  # what is cut into tiles, and their extents
    cdef int64_t capacity, list_length  # the most elements in a buffer, and in a list of first or last terms
    cdef bint has_large_cells, is_in_index_order

    def __cinit__(self, plan, *operands):
        self.kind, self.type, self.grad_type = KINDS.index(plan.kernel), plan.work, plan.grad_work
        *inputs, self.out = operands[: len(operands) + 1 - plan.results]
        self.input, self.grad, self.winners = inputs[0], inputs[len(inputs) - 1], operands[plan.winners or 0]
        pooled, self.fields = sorted(plan.index_order), 1
        self.is_in_index_order = tuple(pooled) == plan.index_order
        # The passes that are cheapest for each element go where the elements are many. But the first maximum in index
        # order is the first of the rows' first maxima, so there the last index leads.
        if self.kind == AVERAGE_GRAD:
            pooled = pooled[::-1]
        elif self.kind not in (MAXIMUM, AVERAGE):
            pooled, self.fields = plan.index_order[::-1], 3
        for axis in pooled:
            self.axis_of_pass[self.passes] = axis
            self.passes += 1
        self.read_grid(plan)
        self.choose_tiles()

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
        self.shape = self.whole = self.grid.positions if self.kind == AVERAGE_GRAD else self.grid.cells
        cdef int64_t cell_volume = 1, lanes = 1, longest = 1
        cdef int axis, last = self.whole.rank - 1
        for axis in range(self.whole.rank):
            cell_volume *= self.grid.widest[axis]
            self.shape.extent[axis] = 1
        if cell_volume > LARGE_CELL and self.type == FLOAT32 and self.kind != MAXIMUM:
            self.type = FLOAT64  # which holds any count and any place
        self.place_type = FLOAT32 if cell_volume <= LARGE_CELL and self.grad_type == FLOAT32 else FLOAT64

        self.has_large_cells = cell_volume > LARGE_CELL and self.kind != AVERAGE_GRAD
        if self.has_large_cells:
            if not self.grid.boundaries[last]:
                self.shape.extent[last] = lanes = even_extent(self.whole.extent[last], LARGE_CELL_LANES)
            # A piece is at least a quarter of a tile, or else a whole cell. The pieces' results must fit too.
            self.capacity = max(<int64_t>TILE, (4 * cell_volume * lanes // TILE + 1) * lanes)
        else:
            self.capacity = grow_tile(&self.shape, &self.grid, self.kind != AVERAGE_GRAD, self.kind >= AVERAGE_GRAD)

        for axis in self.axis_of_pass[:self.passes]:
            longest = max(longest, (self.shape.extent[axis] + 1) * self.grid.widest[axis])
        self.list_length = min(longest * SHORT_INNER, self.capacity) + LIST_SLACK
        # The input, each pass's output, the pieces' results, and one more for counts or totals.
        cdef int64_t buffers = 2 + self.fields * (self.passes + 1 if self.has_large_cells else self.passes)
        cdef int64_t itemsize = max(size_of(self.type), size_of(self.grad_type))
        buffers = max(buffers, 9)
        self.scratch_bytes = buffers * padded_bytes(padded_bytes(self.capacity * itemsize))
        self.scratch_bytes += 2 * padded_bytes(self.list_length * sizeof(int32_t))

    cdef bint compute(self) noexcept nogil:
        cdef int64_t cost = 8 * volume(&self.grid.positions), input_bytes = self.input.size * self.input.itemsize
        return self.run(count_tiles(&self.whole, &self.shape), cost, self.scratch_bytes, input_bytes)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef int64_t number
        cdef Box tile
        for number in range(first, last):
            find_tile(&tile, &self.whole, &self.shape, number)
            if self.kind < MAXIMUM_GRAD:
                self.pool(&tile, NULL, scratch)
            elif self.place_type == FLOAT32:
                max_gradient(self, &tile, <float*>NULL, scratch)
            else:
                max_gradient(self, &tile, <double*>NULL, scratch)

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


cdef void pool_tile(Pooling job, const Box* tile, void* places, ordered* like, Scratch scratch) noexcept nogil:
    cdef ordered[:, ::1] states = take_states(job, &scratch, like, volume(tile))
    if job.fields == 1:
        states = as_rows(target_box(job.out, &job.whole, tile, states[VALUES], job.type), 1, volume(tile))
    if job.kind not in (AVERAGE, AVERAGE_GRAD):
        pool_cells(job, states, tile, <ordered>1, scratch)
    elif ordered is float or ordered is double:
        if job.kind == AVERAGE:
            average(job, states[VALUES], tile, scratch)
        else:
            average_gradient(job, states[VALUES], tile, scratch)
    if places:
        job.out.convert(places, job.place_type, &states[PLACES, 0], job.type, volume(tile))
        return
    write_box(job.out, &job.whole, tile, &states[VALUES, 0], job.type)
    if job.kind == WINNERS:
        write_box(job.winners, &job.whole, tile, &states[PLACES, 0], job.type)


cdef inline ordered[:, ::1] take_states(Pooling job, Scratch* scratch, ordered* like, int64_t count) noexcept nogil:
    """Room for so many accumulators, with slack after each field."""
    cdef int64_t pitch = padded_bytes(count * sizeof(ordered)) // sizeof(ordered)
    return as_rows(take(scratch, like, job.fields * pitch), job.fields, pitch)[:, :count]


cdef void fold(Pooling job, ordered[:, ::1] to, ordered[:, ::1] source, Pass p) noexcept nogil:
    cdef int64_t pitch = &source[PLACES, 0] - &source[VALUES, 0] if source.shape[0] > PLACES else 0
    if job.kind == MAXIMUM:
        pool_maxima(&to[VALUES, 0], &source[VALUES, 0], p)
    elif job.fields > 1:
        pool_winners(&to[VALUES, 0], &to[PLACES, 0] - &to[VALUES, 0], &source[VALUES, 0], pitch, p)
    elif ordered is float or ordered is double:
        pool_sums(&to[VALUES, 0], &source[VALUES, 0], p)


cdef void fold_axes(
    Pooling job, ordered[:, ::1] to, const Box* to_box, ordered[::1] values, const Box* box, Scratch scratch
) noexcept nogil:
    """Turns the values of a box of positions into the accumulators of a box of cells, or the other way round."""
    cdef ordered[:, ::1] before = as_rows(values, 1, values.shape[0]), after
    cdef int32_t[::1] first = take(&scratch, <int32_t*>NULL, job.list_length)
    cdef int32_t[::1] last = take(&scratch, <int32_t*>NULL, job.list_length)
    cdef Pass p = Pass(0, 0, 0, 0, 0, &first[0], &last[0], NULL)
    cdef Box current
    copy_box(&current, box)
    cdef int step, axis
    for step in range(job.passes):
        axis = job.axis_of_pass[step]
        p.outer, p.inner = volume_between(&current, 0, axis), stride_of(&current, axis)
        p.length, p.outputs = box.extent[axis], to_box.extent[axis]
        if job.kind == AVERAGE_GRAD:
            list_cells(&job.grid, first, last, axis, to_box, box)
            p.widest = 1 + job.grid.overlap
            p.upcoming = &to[VALUES, 0] if step == 0 and job.passes > 1 else NULL
        else:
            list_positions(&job.grid, first, last, axis, to_box, box)
            p.widest = job.grid.widest[axis]
            p.upcoming = &values[0] + values.shape[0] if p.inner <= SHORT_INNER else NULL  # a slow pass: the next tile
        current.extent[axis] = p.outputs
        after = to if step == job.passes - 1 else take_states(job, &scratch, &values[0], volume(&current))
        fold(job, after, before, p)
        before = after


cdef void pool_box(
    Pooling job, ordered[:, ::1] to, const Box* cells, const Box* box, ordered scale, Scratch scratch
) noexcept nogil:
    """Pools what the cells hold of a box of x, times `scale`."""
    cdef ordered[::1] buffer = take(&scratch, &scale, volume(box))
    cdef bint overshoots = stride_of(box, job.axis_of_pass[0]) * sizeof(ordered) < VECTOR_BYTES
    cdef int64_t i, beyond = 2 * VECTOR_BYTES if overshoots else 0
    cdef ordered[::1] values = fetch_box(job.input, &job.grid.positions, box, buffer, job.type, beyond)
    if scale != 1:
        for i in range(values.shape[0]):
            buffer[i] = values[i] * scale
        values = buffer
    fold_axes(job, to, cells, values, box, scratch)


cdef void pool_cells(Pooling job, ordered[:, ::1] to, const Box* cells, ordered scale, Scratch scratch) noexcept nogil:
    """The same for all the positions that the cells hold."""
    cdef Box source, cell
    cdef int64_t number
    positions_of(&job.grid, &source, cells, False)
    if not job.has_large_cells:
        pool_box(job, to, cells, &source, scale, scratch)
        return
    for number in range(count_tiles(cells, &job.shape)):
        find_tile(&cell, cells, &job.shape, number)
        pool_in_pieces(job, to[:, number * volume(&cell):], &cell, scale, scratch)


cdef void pool_in_pieces(
    Pooling job, ordered[:, ::1] to, const Box* cell, ordered scale, Scratch scratch
) noexcept nogil:
    """Pools each piece of a large cell, and then their results. They are intervals in index order, as winners need."""
    cdef Box held, shape, counts, piece
    cdef int64_t room = TILE, lanes = volume(cell), number
    cdef int step, axis
    positions_of(&job.grid, &held, cell, False)
    counts.rank = held.rank
    for step in reversed(range(held.rank)):
        axis = job.grid.index_order[step]
        shape.extent[axis] = even_extent(held.extent[axis], room)
        counts.extent[axis] = ceil_div(held.extent[axis], shape.extent[axis])
        room //= held.extent[axis]

    cdef int32_t pieces = volume(&counts), first = 0, last = pieces - 1
    cdef int32_t[::1] numbers = list_in_order(take(&scratch, &first, pieces), &counts, job.grid.index_order)
    cdef ordered[:, ::1] results = take_states(job, &scratch, &scale, pieces * lanes)
    for number in range(pieces):
        find_tile(&piece, &held, &shape, numbers[number])
        pool_box(job, results[:, number * lanes:], cell, &piece, scale, scratch)
    fold(job, to, results, Pass(1, pieces, lanes, 1, pieces, &first, &last, NULL))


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
    pool_cells(job, as_rows(means, 1, count), cells, <real>1, scratch)
    divide_by_counts(job, means, means, cells, scratch)
    if not has_left_range(FE_OVERFLOW):  # as a sum can where its mean does not
        return
    cdef real scale = 2.0 ** -64
    cdef real[::1] scaled = take(&scratch, &scale, count)
    pool_cells(job, as_rows(scaled, 1, count), cells, scale, scratch)
    divide_by_counts(job, scaled, scaled, cells, scratch)
    for i in range(count):
        if not isfinite(means[i]):
            means[i] = scaled[i] / scale


cdef void average_gradient(Pooling job, real[::1] to, const Box* positions, Scratch scratch) noexcept nogil:
    cdef Box cells
    cells_of(&job.grid, &cells, positions)
    cdef real[::1] shares = take(&scratch, &to[0], volume(&cells))
    divide_by_counts(job, shares, fetch_box(job.input, &job.grid.cells, &cells, shares, job.type, 0), &cells, scratch)
    fold_axes(job, as_rows(to, 1, to.shape[0]), positions, shares, &cells, scratch)


include "../tiles/routes.pxi"
include "../tiles/plane_pool.pxi"
