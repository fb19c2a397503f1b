# Taking the cells' gradients to the positions that their maxima came from: by vectors where a contiguous axis is
# carried along, or else one by one. Gradients that meet add up in the index order of their cells, so that every layout
# rounds alike.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memset

from fastnn._cpu.tiles.boxes cimport (
    Box, Run, copy_box, count_tiles, find_tile, locate, next_run, run_length, stride_of, volume, volume_between,
    write_box,
)
from fastnn._cpu.tiles.cells cimport RANK, Grid, cells_of, list_cells
from fastnn._cpu.tiles.operand cimport FLOAT32, FLOAT64, ElementType, Operand, size_of


cdef extern from "route_rows.hpp" namespace "fastnn" nogil:
    cdef struct Line:
        int64_t count, inner, index
        const int32_t* first
        const int32_t* last
        int64_t back[3]
        int own
    cdef struct Totals:
        void* data
        int64_t start, size
        bint is_whole
    void gather_line[T](T* to, const void* indices, const T* grads, Line)
    void scatter_add[T](
        Totals, const void* indices, bint is_int64, const T* grads, int64_t first, int64_t count, int64_t step)

cdef struct Routes:
    Box owned, cells, source  # the positions to write, the cells that hold any of them, and all their positions
    ElementType type  # of the gradients
    const void* grads  # these two are packed like the cells
    const void* indices  # into the source
    int64_t index_size


cdef inline void gather_gradients(
    const Grid* grid, const Routes* r, Operand out, uint8_t* buffer, int32_t* first, int32_t* last
) noexcept nogil:
    """Needs indices as wide as the gradients."""
    cdef int along = r.owned.rank - 2, step
    cdef int64_t size = r.index_size, number, cell, offset
    cdef Box shape, box, cells
    cdef Line line
    cdef uint8_t* to
    line.count, line.inner, line.first, line.last = r.owned.extent[along], r.owned.extent[along + 1], first, last
    line.back[1] = line.back[2] = 0
    list_cells(grid, first, last, along, &r.owned, &r.cells)
    copy_box(&shape, &r.owned)
    for step in range(along):
        shape.extent[step] = 1
    for number in range(count_tiles(&r.owned, &shape)):
        find_tile(&box, &r.owned, &shape, number)
        cells_of(grid, &cells, &box)
        line.index, cell = locate(&box, 0, &r.source), locate(&cells, 0, &r.cells)
        for step in range(grid.axes):
            line.back[step] = (cells.extent[grid.by_index[step]] - 1) * stride_of(&r.cells, grid.by_index[step])
            if grid.by_index[step] == along:
                line.own = step
            else:
                cell += line.back[step]
        offset, to = locate(&box, 0, &grid.positions), buffer
        if line.inner == grid.positions.extent[along + 1]:
            to = <uint8_t*>out.target(offset, volume(&box), buffer, r.type)
        if r.type == FLOAT32:
            gather_line(<float*>to, <const uint8_t*>r.indices + cell * size, <const float*>r.grads + cell, line)
        elif r.type == FLOAT64:
            gather_line(<double*>to, <const uint8_t*>r.indices + cell * size, <const double*>r.grads + cell, line)
        else:
            gather_line(<uint64_t*>to, <const uint8_t*>r.indices + cell * size, <const uint64_t*>r.grads + cell, line)
        write_box(out, &grid.positions, &box, to, r.type)


cdef inline void scatter_gradients(
    const Grid* grid, const Routes* r, Operand out, void* buffer, int64_t capacity
) noexcept nogil:
    """The totals cover as much of the source as fits, which is all of it unless the cells are large."""
    cdef Totals totals = Totals(buffer, 0, 0, volume(&r.source) <= capacity)
    cdef int64_t size = size_of(r.type), at
    cdef Run run = Run(0, 0, 0)
    if totals.is_whole and run_length(&r.owned, &grid.positions) == volume(&r.source):
        totals.data = out.target(locate(&r.owned, 0, &grid.positions), volume(&r.owned), buffer, r.type)
    while next_run(&run, &r.owned, &grid.positions, capacity):
        at = locate(&r.owned, run.packed, &r.source)
        if at + run.count > totals.start + totals.size:
            totals.start = 0 if totals.is_whole else at
            totals.size = min(capacity, volume(&r.source) - totals.start)
            memset(totals.data, 0, (totals.size + (not totals.is_whole)) * size)
            scatter_cells(grid, r, totals)
        out.write(run.offset, run.count, <uint8_t*>totals.data + (at - totals.start) * size, r.type)


cdef inline void scatter_cells(const Grid* grid, const Routes* r, Totals totals) noexcept nogil:
    cdef const Box* cells = &r.cells
    cdef Box walk  # the cells' axes in the order of visiting
    cdef int64_t steps[RANK]
    cdef int axis, visited, pooled = 0
    walk.rank, walk.extent[0], steps[0] = 1, 1, volume(cells)
    for axis in range(cells.rank):
        visited = axis
        if grid.boundaries[axis] and grid.overlap:
            visited = grid.by_index[pooled]
            pooled += 1
        if steps[walk.rank - 1] == volume_between(cells, visited, cells.rank):
            walk.extent[walk.rank - 1] *= cells.extent[visited]
        else:
            walk.extent[walk.rank] = cells.extent[visited]
            walk.rank += 1
        steps[walk.rank - 1] = stride_of(cells, visited)

    cdef int64_t row, rest, first, length = walk.extent[walk.rank - 1], step = steps[walk.rank - 1]
    for row in range(volume(&walk) // length):
        rest, first = row, 0
        for axis in reversed(range(walk.rank - 1)):
            first += rest % walk.extent[axis] * steps[axis]
            rest //= walk.extent[axis]
        if r.type == FLOAT32:
            scatter_add(totals, r.indices, r.index_size == 8, <const float*>r.grads, first, length, step)
        elif r.type == FLOAT64:
            scatter_add(totals, r.indices, r.index_size == 8, <const double*>r.grads, first, length, step)
        else:
            scatter_add(totals, r.indices, r.index_size == 8, <const uint64_t*>r.grads, first, length, step)
