"""Fractional pooling and its gradients, tile by tile.

Pooling is separable: a tile takes one pass for each pooled axis, in cache. The average's gradient is the
same with the roles of cells and positions swapped. The maximum's gradient finds where each maximum came
from, and routes the gradients to the part of the result that the tile owns.

A cell too large for the cache is a tile by itself. It is pooled in pieces, and then the pieces' results are.
"""

cimport cython
from cython.parallel cimport prange
from libc.math cimport exp2
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from fastnn._cpu.tiles.boxes cimport (
    Box, copy_box, count_tiles, even_extent, fetch_box, find_tile, locate, run_length, stride_of, volume,
    volume_between, write_box,
)
from fastnn._cpu.tiles.cell_tiles cimport (
    AVERAGE, AVERAGE_GRAD, MAXIMUM, MAXIMUM_GRAD, Kind, choose_tiles, line_of, tiled,
)
from fastnn._cpu.tiles.cells cimport Grid, cell_end, cells_of, in_index_order, list_cells, list_positions, positions_of
from fastnn._cpu.tiles.operand cimport FLOAT32, FLOAT64, INT64, ElementType, Operand, size_of
from fastnn._cpu.tiles.routes cimport Routes, gather_gradients, scatter_gradients
from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, padded_bytes


cdef extern from "pool_rows.hpp" namespace "fastnn" nogil:
    const int VECTOR_BYTES
    cdef struct Prefetcher:
        uintptr_t next, end
    cdef struct Pass:
        int64_t outer, length, inner, outputs
        const int32_t* first
        const int32_t* last
        Prefetcher* prefetcher
        void* spare
        int64_t spare_bytes
    void pool_maximum[T](T* to, const T* values, const Pass& p)
    void pool_first_maximum[T](T* to, const T* values, void* indices_to, const void* indices, const Pass& p)
    void pool_total[T](T* to, const T* values, const Pass& p, bint compensated)
    void multiply_row[T](T* to, const T* values, T factor, int64_t count)
    void divide_rows[T](T* to, const T* values, const T* row_factors, int64_t rows, const T* factors, int64_t count)
    bint has_overflowed()
    void keep_finite[T](T* second, const T* first, int64_t count)

ctypedef fused real:
    float
    double

ctypedef fused ordered:
    float
    double
    int64_t
    uint64_t

cdef enum:
    LARGE_CELL = 1 << 13  # elements
    PLAIN_TERMS = 5  # the most that are added along an axis without compensation

# A thread's scratch. Passes take turns between the two of a pair.
cdef enum:
    INPUT, VALUES, OTHER_VALUES, INDICES, OTHER_INDICES, EXTRA, PIECE_VALUES, PIECE_INDICES
    FIRST, LAST, TRANSPOSED, PREFETCHER
    COUNTED  # where the line starts whose counts are in OTHER_INDICES, and its extents
    RESULT  # no buffer, but where the last pass writes, if not null
    BUFFERS

cdef struct Pooled:
    const void* values
    void* indices  # for the maximum's gradient: where in the input box each value stands


def max_pool(plan, Operand x, Operand out):
    return Pooling(MAXIMUM, plan, x, None, out)


def max_pool_grad(plan, Operand x, Operand grad, Operand out):
    return Pooling(MAXIMUM_GRAD, plan, x, grad, out)


def avg_pool(plan, Operand x, Operand out):
    return Pooling(AVERAGE, plan, x, None, out)


def avg_pool_grad(plan, Operand grad, Operand out):
    return Pooling(AVERAGE_GRAD, plan, None, grad, out)


@cython.final
cdef class Pooling(Job):
    cdef Kind kind
    cdef Operand x, grad, out
    cdef Operand full, source  # x; or else the result that has its shape, and the gradient
    cdef ElementType type, grad_type  # that values, and gradients, are computed in
    cdef Grid grid
    cdef Box shape  # the extents of a tile
    cdef int by_pass[3]
    cdef bint large_cells
    cdef int64_t capacity  # the elements of a buffer
    cdef int64_t tiles, transposed_bytes
    cdef int64_t buffer_start[BUFFERS]

    def __cinit__(self, Kind kind, plan, Operand x, Operand grad, Operand out):
        self.kind, self.x, self.grad, self.out, self.grid.overlap = kind, x, grad, out, plan.overlapping
        self.full, self.source = (out, grad) if x is None else (x, x)
        cdef const int64_t[::1] boundaries
        cdef int axis = 0, i
        cdef int64_t cell, cell_volume = 1
        for self.grid.positions.extent[axis], bounds in plan.axes:
            self.grid.cells.extent[axis], self.grid.widest[axis] = self.grid.positions.extent[axis], 1
            if bounds is not None:
                boundaries = bounds  # the plan keeps it alive
                self.grid.boundaries[axis], self.grid.cells.extent[axis] = &boundaries[0], boundaries.shape[0] - 1
                for cell in range(self.grid.cells.extent[axis]):
                    self.grid.widest[axis] = max(
                        self.grid.widest[axis], cell_end(&self.grid, axis, cell) - boundaries[cell]
                    )
                cell_volume *= self.grid.widest[axis]
                self.by_pass[self.grid.axes] = axis
                self.grid.axes += 1
            axis += 1
        self.grid.positions.rank = self.grid.cells.rank = axis
        for i in range(self.grid.axes):
            self.grid.by_index[i] = plan.index_order[i]
        self.large_cells = kind != AVERAGE_GRAD and cell_volume > LARGE_CELL

        # The passes that are cheapest for each element go where the elements are many. But the first
        # maximum in index order is the first of the rows' first maxima, so there the last index leads.
        if kind == AVERAGE_GRAD:
            self.by_pass[0], self.by_pass[self.grid.axes - 1] = self.by_pass[self.grid.axes - 1], self.by_pass[0]
        elif kind == MAXIMUM_GRAD:
            for i in range(self.grid.axes):
                self.by_pass[i] = self.grid.by_index[self.grid.axes - 1 - i]

        self.type = plan.work
        self.grad_type = plan.grad_work
        # Indices are as wide as the values, and a large cell's need 64 bits. So does the count of its elements.
        if cell_volume > LARGE_CELL and self.type == FLOAT32 and kind != MAXIMUM:
            self.type = FLOAT64
        self.lay_out_scratch()

    cdef void lay_out_scratch(self) noexcept:
        self.capacity = choose_tiles(&self.shape, &self.grid, self.kind, self.large_cells)
        cdef int64_t longest = 1, pieces = 1, total = 0, size
        cdef int axis, buffer
        for axis in range(self.shape.rank):
            if self.grid.boundaries[axis]:
                longest = max(longest, (self.shape.extent[axis] + 1) * self.grid.widest[axis])
                pieces *= self.grid.widest[axis]
        # A piece is at least a quarter of a buffer, or else a whole cell.
        cdef int64_t lanes = volume(&self.shape), line = line_of(&self.grid, &self.shape)
        pieces = (4 * pieces * lanes // self.capacity + 1) * lanes if self.large_cells else 0
        for buffer in range(BUFFERS):
            self.buffer_start[buffer] = total
            size = (self.capacity + 1) * max(size_of(self.type), size_of(self.grad_type))
            if buffer == FIRST or buffer == LAST:
                size = 4 * min(longest, self.capacity + 1)
            elif buffer == PIECE_VALUES or buffer == PIECE_INDICES:
                size = 8 * pieces
            elif buffer == TRANSPOSED:
                size = min(2 * size, 4 * VECTOR_BYTES * longest * line) + 512 * VECTOR_BYTES
                size *= (1 + (self.kind == MAXIMUM_GRAD)) * (line * size_of(self.type) < VECTOR_BYTES)
                self.transposed_bytes = size
            elif buffer in (PREFETCHER, COUNTED, RESULT):
                size = 3 * sizeof(int64_t)
            elif buffer in (INDICES, OTHER_INDICES, EXTRA) and self.kind == MAXIMUM:
                size = 0
            total += padded_bytes(size)
        self.scratch_bytes, self.tiles = total, count_tiles(tiled(&self.grid, self.kind), &self.shape)

    cdef bint compute(self) noexcept nogil:
        return self.run(self.tiles, 8 * self.full.size, self.scratch_bytes, self.source.size * self.source.itemsize)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef Box tile
        cdef void* buffers[BUFFERS]
        cdef int64_t number
        for number in range(BUFFERS):
            buffers[number] = scratch + self.buffer_start[number]
        buffers[RESULT] = NULL
        (<int64_t*>buffers[COUNTED])[0] = -1
        for number in range(first, last):
            find_tile(&tile, tiled(&self.grid, self.kind), &self.shape, number)
            self.look_ahead(<Prefetcher*>buffers[PREFETCHER], &tile)
            if self.kind == MAXIMUM:
                buffers[RESULT] = self.place_for(&tile, &self.grid.cells, NULL)
                write_box(self.out, &self.grid.cells, &tile, self.pool_cells(&tile, 1, buffers).values, self.type)
            elif self.kind == MAXIMUM_GRAD:
                self.max_gradient(&tile, buffers)
            elif self.kind == AVERAGE and self.type == FLOAT32:
                average[float](self, &tile, <float**>buffers)
            elif self.kind == AVERAGE:
                average[double](self, &tile, <double**>buffers)
            elif self.type == FLOAT32:
                average_gradient[float](self, &tile, <float**>buffers)
            else:
                average_gradient[double](self, &tile, <double**>buffers)

    cdef void look_ahead(self, Prefetcher* prefetcher, const Box* tile) noexcept nogil:
        """The part of the large array that is wanted next: the next tile's input, or else this one's result."""
        cdef Box box
        if self.x is None:
            copy_box(&box, tile)
        else:
            positions_of(&self.grid, &box, tile, True)
        cdef int64_t size = volume(&box), start = locate(&box, 0, &self.grid.positions) + (self.x is not None) * size
        prefetcher.next = prefetcher.end = <uintptr_t>self.full.address(start)
        if run_length(&box, &self.grid.positions) == size:
            prefetcher.end = <uintptr_t>self.full.address(start + size)

    cdef void* place_for(self, const Box* tile, const Box* whole, void* otherwise) noexcept nogil:
        """A tile's own place in the result, if it can be computed there."""
        if self.large_cells or run_length(tile, whole) < volume(tile):
            return otherwise
        return self.out.target(locate(tile, 0, whole), volume(tile), otherwise, self.type)

    cdef Pooled fold(self, Pooled source, const Pass* p, int64_t terms, void* to, void** buffers) noexcept nogil:
        """One pass, in which an output has at most `terms` terms. It writes to scratch unless given `to`."""
        cdef bint other = source.values == buffers[VALUES]
        if to == NULL or p.outputs * p.inner * size_of(self.type) < VECTOR_BYTES:  # such a short row is overshot
            to = buffers[VALUES + other]
        cdef void* indices = buffers[INDICES + other] if self.kind == MAXIMUM_GRAD else NULL
        if self.kind in (AVERAGE, AVERAGE_GRAD) and self.type == FLOAT32:
            pool_total(<float*>to, <const float*>source.values, p[0], terms > PLAIN_TERMS)
        elif self.kind in (AVERAGE, AVERAGE_GRAD):
            pool_total(<double*>to, <const double*>source.values, p[0], terms > PLAIN_TERMS)
        elif self.type == FLOAT32:
            find_maxima[float](<float*>to, indices, source, p)
        elif self.type == FLOAT64:
            find_maxima[double](<double*>to, indices, source, p)
        elif self.type == INT64:
            find_maxima[int64_t](<int64_t*>to, indices, source, p)
        else:
            find_maxima[uint64_t](<uint64_t*>to, indices, source, p)
        return Pooled(to, indices)

    cdef Pooled fold_axes(
        self, const void* values, const Box* source, const Box* target, void** buffers
    ) noexcept nogil:
        """Turns the packed values of a box of positions into those of a box of cells, or the other way round."""
        cdef int32_t* first = <int32_t*>buffers[FIRST]
        cdef int32_t* last = <int32_t*>buffers[LAST]
        cdef Pooled pooled = Pooled(values, NULL)
        cdef Box current
        copy_box(&current, source)
        cdef Pass p = Pass(
            0, 0, 0, 0, first, last, <Prefetcher*>buffers[PREFETCHER], buffers[TRANSPOSED], self.transposed_bytes)
        cdef int axis, step
        cdef int64_t terms
        for step in range(self.grid.axes):
            axis = self.by_pass[step]
            p.outer, p.inner = volume_between(&current, 0, axis), stride_of(&current, axis)
            p.length, p.outputs = source.extent[axis], target.extent[axis]
            if self.kind == AVERAGE_GRAD:
                list_cells(&self.grid, first, last, axis, target, source)
            else:
                list_positions(&self.grid, first, last, axis, target, source)
            terms = 2 if self.kind == AVERAGE_GRAD else self.grid.widest[axis]
            pooled = self.fold(pooled, &p, terms, buffers[RESULT] if step == self.grid.axes - 1 else NULL, buffers)
            current.extent[axis] = p.outputs
        return pooled

    cdef Pooled pool_piece(self, const Box* piece, const Box* cells, double scale, void** buffers) noexcept nogil:
        cdef const void* values = fetch_box(self.x, &self.grid.positions, piece, buffers[INPUT], self.type)
        if scale != 1:
            if self.type == FLOAT32:
                multiply_row(<float*>buffers[INPUT], <const float*>values, <float>scale, volume(piece))
            else:
                multiply_row(<double*>buffers[INPUT], <const double*>values, scale, volume(piece))
            values = buffers[INPUT]
        return self.fold_axes(values, piece, cells, buffers)

    cdef Pooled pool_cells(self, const Box* cells, double scale, void** buffers) noexcept nogil:
        """The maxima or the sums of a tile's cells, with x multiplied by `scale`."""
        cdef Box source, shape, piece
        positions_of(&self.grid, &source, cells, False)
        if not self.large_cells:
            return self.pool_piece(&source, cells, scale, buffers)

        # Pieces are intervals in index order, and are taken in that order, so the first maximum stays first.
        cdef int64_t lanes = volume(cells), room = self.capacity // lanes, size = size_of(self.type), number, lane
        cdef int step, axis
        copy_box(&shape, &source)
        for step in reversed(range(self.grid.axes)):
            axis = self.grid.by_index[step]
            shape.extent[axis] = even_extent(source.extent[axis], room)
            room = room // shape.extent[axis] if shape.extent[axis] == source.extent[axis] else 1
        cdef int64_t pieces = count_tiles(&source, &shape)
        cdef int64_t* indices = <int64_t*>buffers[PIECE_INDICES]
        cdef Pooled pooled
        for number in range(pieces):
            find_tile(&piece, &source, &shape, in_index_order(&self.grid, number, &source, &shape))
            pooled = self.pool_piece(&piece, cells, scale, buffers)
            memcpy(<uint8_t*>buffers[PIECE_VALUES] + number * lanes * size, pooled.values, lanes * size)
            if pooled.indices:
                for lane in range(lanes):
                    indices[number * lanes + lane] = locate(&piece, (<int64_t*>pooled.indices)[lane], &source)
        cdef int32_t first = 0, last = pieces - 1
        cdef Pass p = Pass(1, pieces, lanes, 1, &first, &last, <Prefetcher*>buffers[PREFETCHER], NULL, 0)
        return self.fold(Pooled(buffers[PIECE_VALUES], indices), &p, pieces, NULL, buffers)

    cdef const void* find_argmax(self, const Box* cells, const Box* source, void** buffers) noexcept nogil:
        """Where in `source` the first maximum of each cell stands."""
        if not self.large_cells:
            return self.pool_cells(cells, 1, buffers).indices
        cdef int64_t* indices = <int64_t*>buffers[EXTRA]
        cdef const int64_t* found
        cdef Box cell, held
        cdef int64_t number, lane
        for number in range(count_tiles(cells, &self.shape)):
            find_tile(&cell, cells, &self.shape, number)
            positions_of(&self.grid, &held, &cell, False)
            found = <const int64_t*>self.pool_cells(&cell, 1, buffers).indices
            for lane in range(volume(&cell)):
                indices[number * volume(&cell) + lane] = locate(&held, found[lane], source)
        return indices

    cdef void max_gradient(self, const Box* tile, void** buffers) noexcept nogil:
        """The maximum's gradient at the positions that a tile of cells owns."""
        cdef Routes r
        positions_of(&self.grid, &r.owned, tile, True)
        cells_of(&self.grid, &r.cells, &r.owned)
        positions_of(&self.grid, &r.source, &r.cells, False)
        r.indices, r.index_size = self.find_argmax(&r.cells, &r.source, buffers), size_of(self.type)
        r.type = self.grad_type
        r.grads = fetch_box(self.grad, &self.grid.cells, &r.cells, buffers[VALUES], r.type)
        cdef int64_t line_bytes = line_of(&self.grid, tile) * r.index_size
        if line_bytes < 2 * VECTOR_BYTES or r.index_size != size_of(r.type) or self.large_cells:
            scatter_gradients(&self.grid, &r, self.out, buffers[INPUT], self.capacity)
        else:
            gather_gradients(
                &self.grid, &r, self.out, <uint8_t*>buffers[INPUT], <int32_t*>buffers[FIRST], <int32_t*>buffers[LAST])


cdef void find_maxima(ordered* to, void* indices, Pooled source, const Pass* p) noexcept nogil:
    if indices:
        pool_first_maximum(to, <const ordered*>source.values, indices, source.indices, p[0])
    else:
        pool_maximum(to, <const ordered*>source.values, p[0])


cdef void count_elements(const Grid* grid, real* counts, const Box* cells, int first_axis, int end) noexcept nogil:
    """Writes the cells' numbers of elements over some axes: an outer product, built from the innermost outwards."""
    cdef int64_t done = 1, i, cell
    cdef int axis
    cdef real width = 1
    counts[0] = 1
    for axis in reversed(range(first_axis, end)):
        for i in reversed(range(cells.extent[axis])):
            cell = cells.start[axis] + i
            width = cell_end(grid, axis, cell) - grid.boundaries[axis][cell] if grid.boundaries[axis] else 1
            if done == 1:
                counts[i] = counts[0] * width
            elif i or width != 1:
                multiply_row(counts + i * done, <const real*>counts, width, done)
        done *= cells.extent[axis]


cdef void divide_by_counts(Pooling job, real* to, const void* values, const Box* cells, real** buffers) noexcept nogil:
    """Most tiles have the same lines, whose counts are then kept."""
    cdef int axis = cells.rank - 1 - (job.grid.boundaries[cells.rank - 1] == NULL)  # the innermost pooled one
    cdef int64_t line = volume_between(cells, axis, cells.rank)
    cdef int64_t* counted = <int64_t*>buffers[COUNTED]
    if counted[0] != cells.start[axis] or counted[1] != cells.extent[axis] or counted[2] != line:
        count_elements(&job.grid, buffers[OTHER_INDICES], cells, axis, cells.rank)
        counted[0], counted[1], counted[2] = cells.start[axis], cells.extent[axis], line
    count_elements(&job.grid, buffers[INDICES], cells, 0, axis)
    divide_rows(
        to, <const real*>values, <const real*>buffers[INDICES], volume(cells) // line,
        <const real*>buffers[OTHER_INDICES], line)


cdef void average(Pooling job, const Box* tile, real** buffers) noexcept nogil:
    cdef real* means = <real*>job.place_for(tile, &job.grid.cells, buffers[EXTRA])
    cdef real* rescued = buffers[INPUT]
    has_overflowed()
    divide_by_counts(job, means, job.pool_cells(tile, 1, <void**>buffers).values, tile, buffers)
    if has_overflowed():  # as a sum can where its mean does not
        divide_by_counts(job, rescued, job.pool_cells(tile, exp2(-64), <void**>buffers).values, tile, buffers)
        multiply_row(rescued, <const real*>rescued, <real>exp2(64), volume(tile))
        keep_finite(rescued, <const real*>means, volume(tile))
        means = rescued
    write_box(job.out, &job.grid.cells, tile, means, job.type)


cdef void average_gradient(Pooling job, const Box* tile, real** buffers) noexcept nogil:
    cdef Box cells
    cells_of(&job.grid, &cells, tile)
    divide_by_counts(
        job, buffers[EXTRA], fetch_box(job.grad, &job.grid.cells, &cells, buffers[INPUT], job.type), &cells, buffers)
    buffers[RESULT] = <real*>job.place_for(tile, &job.grid.positions, NULL)
    cdef Pooled spread = job.fold_axes(buffers[EXTRA], &cells, tile, <void**>buffers)
    write_box(job.out, &job.grid.positions, tile, spread.values, job.type)
