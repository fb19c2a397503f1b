# The geometry of fractional pooling: which cells hold which positions.

from libc.stdint cimport int32_t, int64_t

from fastnn._cpu.tiles.boxes cimport Box, copy_box, stride_of
from fastnn._cpu.runtime.threads cimport ceil_div

cdef enum:
    RANK = 7  # three pooled axes, with carried ones round them

cdef struct Grid:
    Box positions, cells  # the large array, and the pooled one
    const int64_t* boundaries[RANK]  # null for a carried axis
    int64_t widest[RANK]
    int overlap
    int axes  # that are pooled
    int by_index[3]  # those, in the index order of the caller's array


cdef inline int64_t cell_end(const Grid* grid, int axis, int64_t cell) noexcept nogil:
    return min(grid.boundaries[axis][cell + 1] + grid.overlap, grid.positions.extent[axis])


cdef inline int64_t cell_at(const Grid* grid, int axis, int64_t position) noexcept nogil:
    """The last cell that holds a position."""
    cdef int64_t low = 0, high = grid.cells.extent[axis], middle
    while high - low > 1:
        middle = (low + high) // 2
        if grid.boundaries[axis][middle] <= position:
            low = middle
        else:
            high = middle
    return low


cdef inline void positions_of(const Grid* grid, Box* to, const Box* cells, bint owned) noexcept nogil:
    """The positions that cells hold; or those they own, without the ones that the next cells share."""
    cdef int axis
    cdef int64_t last, end
    copy_box(to, cells)
    for axis in range(cells.rank):
        if grid.boundaries[axis]:
            last = cells.start[axis] + cells.extent[axis] - 1
            to.start[axis] = grid.boundaries[axis][cells.start[axis]]
            end = grid.boundaries[axis][last + 1] if owned else cell_end(grid, axis, last)
            to.extent[axis] = end - to.start[axis]


cdef inline void cells_of(const Grid* grid, Box* to, const Box* positions) noexcept nogil:
    """The cells that hold any of the positions."""
    cdef int axis
    copy_box(to, positions)
    for axis in range(positions.rank):
        if grid.boundaries[axis]:
            to.start[axis] = cell_at(grid, axis, positions.start[axis] - grid.overlap)
            to.extent[axis] = cell_at(grid, axis, positions.start[axis] + positions.extent[axis] - 1) + 1
            to.extent[axis] -= to.start[axis]


cdef inline void list_positions(
    const Grid* grid, int32_t* first, int32_t* last, int axis, const Box* cells, const Box* positions,
) noexcept nogil:
    """For each of the cells, the first and last of the positions that it holds."""
    cdef int64_t i, start = positions.start[axis]
    for i in range(cells.extent[axis]):
        first[i] = max(grid.boundaries[axis][cells.start[axis] + i] - start, 0)
        last[i] = min(cell_end(grid, axis, cells.start[axis] + i) - start, positions.extent[axis]) - 1


cdef inline void list_cells(
    const Grid* grid, int32_t* first, int32_t* last, int axis, const Box* positions, const Box* cells,
) noexcept nogil:
    """For each of the positions, the first and last of the cells that hold it."""
    cdef const int64_t* boundaries = grid.boundaries[axis] + cells.start[axis]
    cdef int64_t i, position, cell = 0
    for i in range(positions.extent[axis]):
        position = positions.start[axis] + i
        cell += boundaries[cell + 1] <= position
        first[i] = last[i] = cell
        if position and boundaries[cell] == position:
            first[i] -= grid.overlap


cdef inline int64_t in_index_order(const Grid* grid, int64_t number, const Box* box, const Box* shape) noexcept nogil:
    """The place in memory order of the tile that is `number` in index order. Only pooled axes are cut."""
    cdef Box tiles
    cdef int axis, step
    cdef int64_t place = 0
    tiles.rank = box.rank
    for axis in range(box.rank):
        tiles.extent[axis] = ceil_div(box.extent[axis], shape.extent[axis])
    for step in reversed(range(grid.axes)):
        axis = grid.by_index[step]
        place += number % tiles.extent[axis] * stride_of(&tiles, axis)
        number //= tiles.extent[axis]
    return place
