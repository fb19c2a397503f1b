"""Fractional pooling and its gradients, tile by tile.

Pooling is separable: a tile takes one pass for each pooled axis, in cache. The average's gradient is the
same with the roles of cells and positions swapped. The maximum's gradient finds where each maximum came
from, and adds the shares up within the part of the result that the tile owns.

A cell too large for the cache is a tile by itself. It is pooled in pieces, and then the pieces' results are.
"""

cimport cython
from libc.math cimport exp2
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from fastnn._cpu.boxes cimport (
    Box, Run, copy_box, count_tiles, even_extent, fetch_box, find_tile, locate, next_run, run_length, stride_of,
    volume, volume_between, write_box,
)
from fastnn._cpu.operand cimport FLOAT32, FLOAT64, INT64, ElementType, Operand, size_of
from fastnn._cpu.team cimport Job, ceil_div, padded_bytes


cdef extern from "pool_rows.hpp" namespace "fastnn" nogil:
    const int VECTOR_BYTES
    cdef struct Backlog:
        uintptr_t next, end
    cdef struct Pass:
        int64_t outer, length, inner, outputs
        const int32_t* first
        const int32_t* last
        Backlog* backlog
    void pool_maximum[T](T* to, const T* values, const Pass& p)
    void pool_first_maximum[T](T* to, const T* values, void* origins_to, const void* origins, const Pass& p)
    void pool_total[T](T* to, const T* values, const Pass& p, bint compensated)
    void multiply_row[T](T* to, const T* values, T factor, int64_t count)
    bint divide_rows[T](T* to, const T* values, const T* row_factors, int64_t rows, const T* factors, int64_t count)
    void keep_finite[T](T* second, const T* first, int64_t count)
    void add_shares[T](
        T* totals, int64_t start, int64_t size, const void* origins, bint wide, const T* shares, int64_t first,
        int64_t count, int64_t step
    )

ctypedef fused real:
    float
    double

ctypedef fused ordered:
    float
    double
    int64_t
    uint64_t

cdef enum:
    RANK = 7  # three pooled axes, with carried ones round them
    TILE = 1 << 14  # elements of input
    LARGE_CELL = 1 << 13  # elements
    LARGE_CELL_LANES = 16  # carried elements that a large cell is pooled for at a time
    PLAIN_TERMS = 5  # the most that are added along an axis without compensation

cdef enum Kind:
    MAXIMUM, MAXIMUM_GRAD, AVERAGE, AVERAGE_GRAD

# A thread's scratch. Passes take turns between the two of a pair.
cdef enum:
    INPUT, VALUES, OTHER_VALUES, ORIGINS, OTHER_ORIGINS, EXTRA, PIECE_VALUES, PIECE_ORIGINS
    FIRST, LAST, BACKLOG
    COUNTED  # where the line starts whose counts are in OTHER_ORIGINS, and its extents
    RESULT  # no buffer, but where the last pass writes, if not null
    BUFFERS

cdef struct Pooled:
    const void* values
    void* origins  # for the maximum's gradient: where in the input box each value stands


def max_pool(plan, Operand x, Operand out):
    Pooling(MAXIMUM, plan, x, None, out).compute()


def max_pool_grad(plan, Operand x, Operand grad, Operand out):
    Pooling(MAXIMUM_GRAD, plan, x, grad, out).compute()


def avg_pool(plan, Operand x, Operand out):
    Pooling(AVERAGE, plan, x, None, out).compute()


def avg_pool_grad(plan, Operand grad, Operand out):
    Pooling(AVERAGE_GRAD, plan, None, grad, out).compute()


@cython.final
cdef class Pooling(Job):
    cdef Kind kind
    cdef Operand x, grad, out
    cdef Operand full  # x, or else the result that has its shape
    cdef ElementType type, share_type  # that values, and the shares of a gradient, are computed in
    cdef Box positions, cells, shape  # the large array, the pooled one, and the extents of a tile
    cdef const int64_t* boundaries[RANK]  # null for a carried axis
    cdef int64_t widest[RANK]
    cdef int overlap
    cdef int axes
    cdef int by_index[3]  # the pooled axes, in the index order of the caller's array
    cdef int by_pass[3]
    cdef bint large_cells
    cdef int64_t capacity  # the elements of a buffer
    cdef int64_t buffer_start[BUFFERS]

    def __cinit__(self, Kind kind, plan, Operand x, Operand grad, Operand out):
        self.kind, self.x, self.grad, self.out, self.overlap = kind, x, grad, out, plan.overlapping
        self.full = out if x is None else x
        cdef const int64_t[::1] boundaries
        cdef int axis = 0, i
        cdef int64_t cell, cell_volume = 1
        for self.positions.extent[axis], bounds in plan.axes:
            self.cells.extent[axis], self.widest[axis] = self.positions.extent[axis], 1
            if bounds is not None:
                boundaries = bounds  # the plan keeps it alive
                self.boundaries[axis], self.cells.extent[axis] = &boundaries[0], boundaries.shape[0] - 1
                for cell in range(self.cells.extent[axis]):
                    self.widest[axis] = max(self.widest[axis], self.cell_end(axis, cell) - boundaries[cell])
                cell_volume *= self.widest[axis]
                self.by_pass[self.axes] = axis
                self.axes += 1
            axis += 1
        self.positions.rank = self.cells.rank = self.shape.rank = axis
        for i in range(self.axes):
            self.by_index[i] = plan.index_order[i]
        self.large_cells = kind != AVERAGE_GRAD and cell_volume > LARGE_CELL

        # The passes that are cheapest for each element go where the elements are many. But the first
        # maximum in index order is the first of the rows' first maxima, so there the last index leads.
        if kind == AVERAGE_GRAD:
            self.by_pass[0], self.by_pass[self.axes - 1] = self.by_pass[self.axes - 1], self.by_pass[0]
        elif kind == MAXIMUM_GRAD:
            for i in range(self.axes):
                self.by_pass[i] = self.by_index[self.axes - 1 - i]

        self.type = plan.work
        self.share_type = plan.share_work
        # Origins are as wide as the values, and a large cell's need 64 bits. So does the count of its elements.
        if cell_volume > LARGE_CELL and self.type == FLOAT32 and kind != MAXIMUM:
            self.type = FLOAT64

    cdef inline int64_t cell_end(self, int axis, int64_t cell) noexcept nogil:
        return min(self.boundaries[axis][cell + 1] + self.overlap, self.positions.extent[axis])

    cdef int64_t cell_at(self, int axis, int64_t position) noexcept nogil:
        """The last cell that holds a position."""
        cdef int64_t low = 0, high = self.cells.extent[axis], middle
        while high - low > 1:
            middle = (low + high) // 2
            if self.boundaries[axis][middle] <= position:
                low = middle
            else:
                high = middle
        return low

    cdef inline const Box* tiled(self) noexcept nogil:
        return &self.positions if self.kind == AVERAGE_GRAD else &self.cells

    cdef int compute(self) except -1:
        self.choose_tiles()
        cdef int64_t longest = 1, pieces = 1, total = 0, size
        cdef int axis, buffer
        for axis in range(self.shape.rank):
            if self.boundaries[axis]:
                longest = max(longest, self.shape.extent[axis] + 1)
                pieces *= self.widest[axis]
        # A piece is at least a quarter of a buffer, or else a whole cell.
        cdef int64_t lanes = volume(&self.shape)
        pieces = (4 * pieces * lanes // self.capacity + 1) * lanes if self.large_cells else 0
        for buffer in range(BUFFERS):
            self.buffer_start[buffer] = total
            size = (self.capacity + 1) * max(size_of(self.type), size_of(self.share_type))
            if buffer == FIRST or buffer == LAST:
                size = 4 * longest
            elif buffer == PIECE_VALUES or buffer == PIECE_ORIGINS:
                size = 8 * pieces
            elif buffer >= BACKLOG:
                size = 3 * sizeof(int64_t)
            elif buffer >= ORIGINS and self.kind == MAXIMUM:
                size = 0
            total += padded_bytes(size)
        return self.run(
            count_tiles(self.tiled(), &self.shape), 8 * self.full.size, total, self.full.size * self.full.itemsize
        )

    cdef int64_t span(self, int axis, int64_t extent) noexcept:
        """At most how many positions a tile of `extent` touches."""
        if self.boundaries[axis] == NULL:
            return extent
        if self.kind == AVERAGE_GRAD:
            return min(extent + self.overlap, self.positions.extent[axis])
        if self.kind == MAXIMUM_GRAD:
            extent += self.overlap
        return min(extent * (self.widest[axis] - self.overlap) + self.overlap, self.positions.extent[axis])

    cdef int64_t touched(self) noexcept:
        cdef int64_t product = 1
        cdef int axis
        for axis in range(self.shape.rank):
            product *= self.span(axis, self.shape.extent[axis])
        return product

    cdef void choose_tiles(self) noexcept:
        """Grows a tile from the innermost axis outwards, so that its runs are long."""
        cdef const Box* tiled = self.tiled()
        cdef int axis, last = tiled.rank - 1
        for axis in range(tiled.rank):
            self.shape.extent[axis] = 1
        if self.large_cells:
            if self.boundaries[last] == NULL:
                self.shape.extent[last] = even_extent(tiled.extent[last], LARGE_CELL_LANES)
            self.capacity = 2 * TILE
            return

        # A tile keeps enough of a carried contiguous axis for its runs to be worth copying.
        cdef int64_t lanes = 1 if self.boundaries[last] else min(tiled.extent[last], 128)
        cdef int64_t room = max(<int64_t>TILE, min(self.touched() * lanes, 4 * TILE)), low, high

        # Neighbouring tiles of an overlapping gradient each compute the cells between them.
        if self.overlap and self.grad is not None:
            room = max(room, 3 * TILE)
            for axis in range(tiled.rank):
                if self.boundaries[axis]:
                    self.shape.extent[axis] = even_extent(tiled.extent[axis], 4)
                    if self.touched() * lanes > room:
                        self.shape.extent[axis] = 1
        for axis in reversed(range(tiled.rank)):
            low, high = self.shape.extent[axis], min(tiled.extent[axis], room) + 1
            while high - low > 1:
                self.shape.extent[axis] = (low + high) // 2
                if self.touched() <= room:
                    low = self.shape.extent[axis]
                else:
                    high = self.shape.extent[axis]
            self.shape.extent[axis] = even_extent(tiled.extent[axis], low)
        self.capacity = self.touched()

    cdef void positions_of(self, Box* to, const Box* cells, bint owned) noexcept nogil:
        """The positions that cells hold; or those they own, without the ones that the next cells share."""
        cdef int axis
        cdef int64_t last, end
        copy_box(to, cells)
        for axis in range(cells.rank):
            if self.boundaries[axis]:
                last = cells.start[axis] + cells.extent[axis] - 1
                to.start[axis] = self.boundaries[axis][cells.start[axis]]
                end = self.boundaries[axis][last + 1] if owned else self.cell_end(axis, last)
                to.extent[axis] = end - to.start[axis]

    cdef void cells_of(self, Box* to, const Box* positions) noexcept nogil:
        """The cells that hold any of the positions."""
        cdef int axis
        copy_box(to, positions)
        for axis in range(positions.rank):
            if self.boundaries[axis]:
                to.start[axis] = self.cell_at(axis, positions.start[axis] - self.overlap)
                to.extent[axis] = self.cell_at(axis, positions.start[axis] + positions.extent[axis] - 1) + 1
                to.extent[axis] -= to.start[axis]

    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        cdef Box tile
        cdef void* buffers[BUFFERS]
        cdef int64_t number
        for number in range(BUFFERS):
            buffers[number] = scratch + self.buffer_start[number]
        buffers[RESULT] = NULL
        (<int64_t*>buffers[COUNTED])[0] = -1
        for number in range(first, last):
            find_tile(&tile, self.tiled(), &self.shape, number)
            self.look_ahead(<Backlog*>buffers[BACKLOG], &tile)
            if self.kind == MAXIMUM:
                buffers[RESULT] = self.place_for(&tile, &self.cells, NULL)
                write_box(self.out, &self.cells, &tile, self.pool_cells(&tile, 1, buffers).values, self.type)
            elif self.kind == MAXIMUM_GRAD:
                self.route_shares(&tile, buffers)
            elif self.kind == AVERAGE and self.type == FLOAT32:
                average[float](self, &tile, <float**>buffers)
            elif self.kind == AVERAGE:
                average[double](self, &tile, <double**>buffers)
            elif self.type == FLOAT32:
                spread_average[float](self, &tile, <float**>buffers)
            else:
                spread_average[double](self, &tile, <double**>buffers)

    cdef void look_ahead(self, Backlog* backlog, const Box* tile) noexcept nogil:
        """The part of the large array that is wanted next: the next tile's input, or else this one's result."""
        cdef Box box
        if self.x is None:
            copy_box(&box, tile)
        else:
            self.positions_of(&box, tile, True)
        cdef int64_t size = volume(&box), start = locate(&box, 0, &self.positions) + (self.x is not None) * size
        backlog.next = backlog.end = <uintptr_t>self.full.hint(start)
        if run_length(&box, &self.positions) == size:
            backlog.end = <uintptr_t>self.full.hint(start + size)

    cdef void* place_for(self, const Box* tile, const Box* whole, void* otherwise) noexcept nogil:
        """A tile's own place in the result, if it can be computed there."""
        if self.large_cells or run_length(tile, whole) < volume(tile):
            return otherwise
        return self.out.target(locate(tile, 0, whole), otherwise, self.type)

    cdef Pooled fold(self, Pooled source, const Pass* p, int64_t terms, void* to, void** buffers) noexcept nogil:
        """One pass, in which an output has at most `terms` terms. It writes to scratch unless given `to`."""
        cdef bint other = source.values == buffers[VALUES]
        if to == NULL or p.outputs * p.inner * size_of(self.type) < VECTOR_BYTES:  # such a short row is overshot
            to = buffers[VALUES + other]
        cdef void* origins = buffers[ORIGINS + other] if self.kind == MAXIMUM_GRAD else NULL
        if self.kind >= AVERAGE and self.type == FLOAT32:
            pool_total(<float*>to, <const float*>source.values, p[0], terms > PLAIN_TERMS)
        elif self.kind >= AVERAGE:
            pool_total(<double*>to, <const double*>source.values, p[0], terms > PLAIN_TERMS)
        elif self.type == FLOAT32:
            find_maxima[float](<float*>to, origins, source, p)
        elif self.type == FLOAT64:
            find_maxima[double](<double*>to, origins, source, p)
        elif self.type == INT64:
            find_maxima[int64_t](<int64_t*>to, origins, source, p)
        else:
            find_maxima[uint64_t](<uint64_t*>to, origins, source, p)
        return Pooled(to, origins)

    cdef Pooled fold_axes(
        self, const void* values, const Box* source, const Box* target, void** buffers
    ) noexcept nogil:
        """Turns the packed values of a box of positions into those of a box of cells, or the other way round."""
        cdef int32_t* first = <int32_t*>buffers[FIRST]
        cdef int32_t* last = <int32_t*>buffers[LAST]
        cdef Pooled pooled = Pooled(values, NULL)
        cdef Box current
        copy_box(&current, source)
        cdef Pass p = Pass(0, 0, 0, 0, first, last, <Backlog*>buffers[BACKLOG])
        cdef int axis, step
        cdef int64_t terms
        for step in range(self.axes):
            axis = self.by_pass[step]
            p.outer, p.inner = volume_between(&current, 0, axis), stride_of(&current, axis)
            p.length, p.outputs = source.extent[axis], target.extent[axis]
            if self.kind == AVERAGE_GRAD:
                self.list_cells(first, last, axis, target, source)
            else:
                self.list_positions(first, last, axis, target, source)
            terms = 2 if self.kind == AVERAGE_GRAD else self.widest[axis]
            pooled = self.fold(pooled, &p, terms, buffers[RESULT] if step == self.axes - 1 else NULL, buffers)
            current.extent[axis] = p.outputs
        return pooled

    cdef void list_positions(
        self, int32_t* first, int32_t* last, int axis, const Box* cells, const Box* positions,
    ) noexcept nogil:
        """For each of the cells, the first and last of the positions that it holds."""
        cdef int64_t i, start = positions.start[axis]
        for i in range(cells.extent[axis]):
            first[i] = max(self.boundaries[axis][cells.start[axis] + i] - start, 0)
            last[i] = min(self.cell_end(axis, cells.start[axis] + i) - start, positions.extent[axis]) - 1

    cdef void list_cells(
        self, int32_t* first, int32_t* last, int axis, const Box* positions, const Box* cells,
    ) noexcept nogil:
        """For each of the positions, the first and last of the cells that hold it."""
        cdef const int64_t* boundaries = self.boundaries[axis] + cells.start[axis]
        cdef int64_t i, position, cell = 0
        for i in range(positions.extent[axis]):
            position = positions.start[axis] + i
            cell += boundaries[cell + 1] <= position
            first[i] = last[i] = cell
            if position and boundaries[cell] == position:
                first[i] -= self.overlap

    cdef Pooled pool_piece(self, const Box* piece, const Box* cells, double scale, void** buffers) noexcept nogil:
        cdef const void* values = fetch_box(self.x, &self.positions, piece, buffers[INPUT], self.type)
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
        self.positions_of(&source, cells, False)
        if not self.large_cells:
            return self.pool_piece(&source, cells, scale, buffers)

        # Pieces are intervals in index order, and are taken in that order, so the first maximum stays first.
        cdef int64_t lanes = volume(cells), room = self.capacity // lanes, size = size_of(self.type), number, lane
        cdef int step, axis
        copy_box(&shape, &source)
        for step in reversed(range(self.axes)):
            axis = self.by_index[step]
            shape.extent[axis] = even_extent(source.extent[axis], room)
            room = room // shape.extent[axis] if shape.extent[axis] == source.extent[axis] else 1
        cdef int64_t pieces = count_tiles(&source, &shape)
        cdef int64_t* origins = <int64_t*>buffers[PIECE_ORIGINS]
        cdef Pooled pooled
        for number in range(pieces):
            find_tile(&piece, &source, &shape, self.in_index_order(number, &source, &shape))
            pooled = self.pool_piece(&piece, cells, scale, buffers)
            memcpy(<uint8_t*>buffers[PIECE_VALUES] + number * lanes * size, pooled.values, lanes * size)
            if pooled.origins:
                for lane in range(lanes):
                    origins[number * lanes + lane] = locate(&piece, (<int64_t*>pooled.origins)[lane], &source)
        cdef int32_t first = 0, last = pieces - 1
        cdef Pass p = Pass(1, pieces, lanes, 1, &first, &last, <Backlog*>buffers[BACKLOG])
        return self.fold(Pooled(buffers[PIECE_VALUES], origins), &p, pieces, NULL, buffers)

    cdef int64_t in_index_order(self, int64_t number, const Box* box, const Box* shape) noexcept nogil:
        """The place in memory order of the tile that is `number` in index order. Only pooled axes are cut."""
        cdef Box grid
        cdef int axis, step
        cdef int64_t place = 0
        grid.rank = box.rank
        for axis in range(box.rank):
            grid.extent[axis] = ceil_div(box.extent[axis], shape.extent[axis])
        for step in reversed(range(self.axes)):
            axis = self.by_index[step]
            place += number % grid.extent[axis] * stride_of(&grid, axis)
            number //= grid.extent[axis]
        return place

    cdef const void* find_origins(self, const Box* cells, const Box* source, void** buffers) noexcept nogil:
        """Where in `source` the first maximum of each cell stands."""
        if not self.large_cells:
            return self.pool_cells(cells, 1, buffers).origins
        cdef int64_t* origins = <int64_t*>buffers[EXTRA]
        cdef const int64_t* found
        cdef Box cell, held
        cdef int64_t number, lane
        for number in range(count_tiles(cells, &self.shape)):
            find_tile(&cell, cells, &self.shape, number)
            self.positions_of(&held, &cell, False)
            found = <const int64_t*>self.pool_cells(&cell, 1, buffers).origins
            for lane in range(volume(&cell)):
                origins[number * volume(&cell) + lane] = locate(&held, found[lane], source)
        return origins

    cdef void route_shares(self, const Box* tile, void** buffers) noexcept nogil:
        """The maximum's gradient at the positions that a tile of cells owns."""
        cdef Box owned, cells, source
        self.positions_of(&owned, tile, True)
        self.cells_of(&cells, &owned)
        self.positions_of(&source, &cells, False)
        cdef const void* origins = self.find_origins(&cells, &source, buffers)
        cdef const void* shares = fetch_box(self.grad, &self.cells, &cells, buffers[VALUES], self.share_type)

        # The totals cover as much of `source` as fits, which is all of it unless the cells are large.
        cdef uint8_t* totals = <uint8_t*>buffers[INPUT]
        cdef int64_t size = size_of(self.share_type), start = 0, count = 0, at
        cdef Run run = Run(0, 0, 0)
        while next_run(&run, &owned, &self.positions, self.capacity):
            at = locate(&owned, run.packed, &source)
            if at + run.count > start + count:
                start, count = at, min(self.capacity, volume(&source) - at)
                memset(totals, 0, (count + 1) * size)
                self.add_all_shares(totals, start, count, origins, shares, &cells)
            self.out.write(run.offset, run.count, totals + (at - start) * size, self.share_type)

    cdef void add_all_shares(
        self, void* totals, int64_t start, int64_t count, const void* origins, const void* shares, const Box* cells
    ) noexcept nogil:
        """Shares that meet add up in the index order of their cells, so that every layout rounds alike."""
        cdef Box walk  # the cells' axes in the order of visiting
        cdef int64_t steps[RANK]
        cdef int axis, visited, pooled = 0
        walk.rank, walk.extent[0], steps[0] = 1, 1, volume(cells)
        for axis in range(cells.rank):
            visited = axis
            if self.boundaries[axis] and self.overlap:
                visited = self.by_index[pooled]
                pooled += 1
            if steps[walk.rank - 1] == volume_between(cells, visited, cells.rank):
                walk.extent[walk.rank - 1] *= cells.extent[visited]
            else:
                walk.extent[walk.rank] = cells.extent[visited]
                walk.rank += 1
            steps[walk.rank - 1] = stride_of(cells, visited)

        cdef int64_t row, rest, first, length = walk.extent[walk.rank - 1], step = steps[walk.rank - 1]
        cdef bint wide = size_of(self.type) == 8
        for row in range(volume(&walk) // length):
            rest, first = row, 0
            for axis in reversed(range(walk.rank - 1)):
                first += rest % walk.extent[axis] * steps[axis]
                rest //= walk.extent[axis]
            if self.share_type == FLOAT32:
                add_shares(<float*>totals, start, count, origins, wide, <const float*>shares, first, length, step)
            elif self.share_type == FLOAT64:
                add_shares(<double*>totals, start, count, origins, wide, <const double*>shares, first, length, step)
            else:
                add_shares(<uint64_t*>totals, start, count, origins, wide, <const uint64_t*>shares, first, length, step)


cdef void find_maxima(ordered* to, void* origins, Pooled source, const Pass* p) noexcept nogil:
    if origins:
        pool_first_maximum(to, <const ordered*>source.values, origins, source.origins, p[0])
    else:
        pool_maximum(to, <const ordered*>source.values, p[0])


cdef void count_elements(Pooling job, real* counts, const Box* cells, int first_axis, int end_axis) noexcept nogil:
    """Writes the cells' numbers of elements over some axes: an outer product, built from the innermost outwards."""
    cdef int64_t done = 1, i, cell
    cdef int axis
    cdef real width = 1
    counts[0] = 1
    for axis in reversed(range(first_axis, end_axis)):
        for i in reversed(range(cells.extent[axis])):
            cell = cells.start[axis] + i
            width = job.cell_end(axis, cell) - job.boundaries[axis][cell] if job.boundaries[axis] else 1
            if done == 1:
                counts[i] = counts[0] * width
            elif i or width != 1:
                multiply_row(counts + i * done, <const real*>counts, width, done)
        done *= cells.extent[axis]


cdef bint divide_by_counts(Pooling job, real* to, const void* values, const Box* cells, real** buffers) noexcept nogil:
    """Returns whether all quotients are finite. Most tiles have the same lines, whose counts are then kept."""
    cdef int axis = cells.rank - 1 - (job.boundaries[cells.rank - 1] == NULL)  # the innermost pooled one
    cdef int64_t line = volume_between(cells, axis, cells.rank)
    cdef int64_t* counted = <int64_t*>buffers[COUNTED]
    if counted[0] != cells.start[axis] or counted[1] != cells.extent[axis] or counted[2] != line:
        count_elements(job, buffers[OTHER_ORIGINS], cells, axis, cells.rank)
        counted[0], counted[1], counted[2] = cells.start[axis], cells.extent[axis], line
    count_elements(job, buffers[ORIGINS], cells, 0, axis)
    return divide_rows(
        to, <const real*>values, <const real*>buffers[ORIGINS], volume(cells) // line,
        <const real*>buffers[OTHER_ORIGINS], line)


cdef void average(Pooling job, const Box* tile, real** buffers) noexcept nogil:
    cdef real* means = <real*>job.place_for(tile, &job.cells, buffers[EXTRA])
    cdef real* rescued = buffers[INPUT]
    if not divide_by_counts(job, means, job.pool_cells(tile, 1, <void**>buffers).values, tile, buffers):
        # A sum may have overflowed where its mean does not.
        divide_by_counts(job, rescued, job.pool_cells(tile, exp2(-64), <void**>buffers).values, tile, buffers)
        multiply_row(rescued, <const real*>rescued, <real>exp2(64), volume(tile))
        keep_finite(rescued, <const real*>means, volume(tile))
        means = rescued
    write_box(job.out, &job.cells, tile, means, job.type)


cdef void spread_average(Pooling job, const Box* tile, real** buffers) noexcept nogil:
    cdef Box cells
    job.cells_of(&cells, tile)
    divide_by_counts(
        job, buffers[EXTRA], fetch_box(job.grad, &job.cells, &cells, buffers[INPUT], job.type), &cells, buffers)
    buffers[RESULT] = <real*>job.place_for(tile, &job.positions, NULL)
    cdef Pooled spread = job.fold_axes(buffers[EXTRA], &cells, tile, <void**>buffers)
    write_box(job.out, &job.positions, tile, spread.values, job.type)
