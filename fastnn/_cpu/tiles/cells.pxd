# The geometry of pooling: which cells hold which positions, and the shape of a tile.

from libc.stdint cimport int32_t, int64_t

from fastnn._cpu.tiles.boxes cimport Box, copy_box, even_extent, volume

cdef extern from "<algorithm>" namespace "std" nogil:
    const int64_t* upper_bound(const int64_t* first, const int64_t* end, int64_t value)

cdef enum:
    RANK = 7  # three pooled axes, with carried ones round them
    RUN = 128  # adjacent elements that are worth a visit to memory
    HALO_CELLS = 4  # cells along an axis that are worth a halo of one more

cdef struct Grid:
    Box positions, cells  # the large array, and the pooled one
    const int64_t* boundaries[RANK]  # null for a carried axis
    int64_t widest[RANK]  # the most positions in a cell
    int overlap
    int index_order[RANK]  # all axes, with the pooled ones in the order that they have in the caller's array


cdef inline int64_t cell_end(const Grid* grid, int axis, int64_t cell) noexcept nogil:
    return min(grid.boundaries[axis][cell + 1] + grid.overlap, grid.positions.extent[axis])


cdef inline int64_t cell_width(const Grid* grid, int axis, int64_t cell) noexcept nogil:
    return cell_end(grid, axis, cell) - grid.boundaries[axis][cell] if grid.boundaries[axis] else 1


cdef inline int64_t cell_at(const Grid* grid, int axis, int64_t position) noexcept nogil:
    """The last cell that holds a position."""
    cdef const int64_t* ends = grid.boundaries[axis] + 1
    return upper_bound(ends, ends + grid.cells.extent[axis] - 1, position) - ends


cdef inline int64_t most_cells(const Grid* grid, int axis, int64_t extent, bint is_of_cells) noexcept:
    """That hold any of a tile's positions, along one axis."""
    if is_of_cells or not grid.boundaries[axis]:
        return min(extent + grid.overlap, grid.cells.extent[axis])
    starts = range(0, grid.positions.extent[axis], extent)
    return max([cell_at(grid, axis, one + extent - 1) + 1 - cell_at(grid, axis, one - grid.overlap) for one in starts])


cdef inline void positions_of(const Grid* grid, Box* to, const Box* cells, bint only_owned) noexcept nogil:
    """The positions that cells hold. They own all but those that the next cells hold too."""
    cdef int axis
    cdef int64_t last, end
    copy_box(to, cells)
    for axis in range(cells.rank):
        if grid.boundaries[axis]:
            last = cells.start[axis] + cells.extent[axis] - 1
            to.start[axis] = grid.boundaries[axis][cells.start[axis]]
            end = grid.boundaries[axis][last + 1] if only_owned else cell_end(grid, axis, last)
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
    const Grid* grid, int32_t[::1] first, int32_t[::1] count, int axis, const Box* cells, const Box* positions
) noexcept nogil:
    """For each of the cells, the first of the positions that it holds, and how many."""
    cdef const int64_t* boundaries = grid.boundaries[axis] + cells.start[axis]
    cdef int32_t start = positions.start[axis], length = positions.extent[axis], overlap = grid.overlap, low
    cdef int64_t cell
    for cell in range(cells.extent[axis]):
        low = max(<int32_t>boundaries[cell] - start, 0)
        first[cell], count[cell] = low, min(<int32_t>boundaries[cell + 1] + overlap - start, length) - low


cdef inline void list_cells(
    const Grid* grid, int32_t[::1] first, int32_t[::1] count, int axis, const Box* positions, const Box* cells
) noexcept nogil:
    """For each of the positions, the first of the cells that hold it, and how many."""
    cdef const int64_t* boundaries = grid.boundaries[axis] + cells.start[axis]
    cdef int64_t i, position, cell = 0
    for i in range(positions.extent[axis]):
        position = positions.start[axis] + i
        cell += boundaries[cell + 1] <= position
        count[i] = 1 + grid.overlap if position > 0 and boundaries[cell] == position else 1
        first[i] = cell + 1 - count[i]


cdef inline int64_t grow_tile(Box* tile, const Grid* grid, int64_t most, bint is_of_cells, bint is_gradient) noexcept:
    """Grows a tile up to `most` positions: first to what each axis needs, and then from the innermost axis outwards.

    Say that (8, 100, 100, 64) is pooled on axes 1 and 2, in cells of 2. A tile needs (1, 1, 1, 64) cells, which touch
    256 positions. It grows to (1, 1, 50, 64), with 12,800; and to (1, 5, 50, 64), since 6 would touch over 65,536.
    Returns the most positions that it touches: along each axis, its extent times a step, plus a halo.
    """
    cdef Box whole = grid.cells if is_of_cells else grid.positions, needed = whole, touched = whole
    cdef int64_t[RANK] step, halo
    cdef int64_t room, extent
    cdef int axis, turn
    for axis in range(whole.rank):
        halo[axis] = grid.overlap if grid.boundaries[axis] else 0
        step[axis] = max(grid.widest[axis] - halo[axis], 1) if is_of_cells else 1
        needed.extent[axis] = RUN if axis == whole.rank - 1 and not grid.boundaries[axis] else 1
        if is_gradient and halo[axis]:  # the cell before a tile holds its first position too
            halo[axis] += step[axis]
            needed.extent[axis] = HALO_CELLS
        touched.extent[axis] = min(step[axis] + halo[axis], grid.positions.extent[axis])

    for turn in range(2):
        for axis in reversed(range(whole.rank)):
            room = most * touched.extent[axis] // volume(&touched)
            extent = needed.extent[axis] if turn == 0 else whole.extent[axis]
            if room < grid.positions.extent[axis]:
                extent = min(extent, (room - halo[axis]) // step[axis])
            tile.extent[axis] = even_extent(whole.extent[axis], max(extent, tile.extent[axis]))
            touched.extent[axis] = min(tile.extent[axis] * step[axis] + halo[axis], grid.positions.extent[axis])
    return volume(&touched)
