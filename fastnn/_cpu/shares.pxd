# Adding the shares of max pooling's gradient up at the positions that the maxima came from.

from libc.stdint cimport int64_t, uint64_t

from fastnn._cpu.boxes cimport Box, stride_of, volume, volume_between
from fastnn._cpu.cells cimport RANK, Grid
from fastnn._cpu.operand cimport FLOAT32, FLOAT64, ElementType


cdef extern from "pool_rows.hpp" namespace "fastnn" nogil:
    void add_shares[T](
        T* totals, int64_t start, int64_t size, const void* origins, bint wide, const T* shares, int64_t first,
        int64_t count, int64_t step
    )


cdef inline void add_all_shares(
    const Grid* grid, ElementType type, void* totals, int64_t start, int64_t count, const void* origins, bint wide,
    const void* shares, const Box* cells,
) noexcept nogil:
    """Shares that meet add up in the index order of their cells, so that every layout rounds alike."""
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
        if type == FLOAT32:
            add_shares(<float*>totals, start, count, origins, wide, <const float*>shares, first, length, step)
        elif type == FLOAT64:
            add_shares(<double*>totals, start, count, origins, wide, <const double*>shares, first, length, step)
        else:
            add_shares(<uint64_t*>totals, start, count, origins, wide, <const uint64_t*>shares, first, length, step)
