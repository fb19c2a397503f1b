# The extents of fractional pooling's tiles.

from libc.stdint cimport int64_t

from fastnn._cpu.boxes cimport Box, even_extent
from fastnn._cpu.cells cimport Grid

cdef enum:
    TILE = 1 << 14  # elements of input
    LARGE_CELL_LANES = 16  # carried elements that a large cell is pooled for at a time

cdef enum Kind:
    MAXIMUM, MAXIMUM_GRAD, AVERAGE, AVERAGE_GRAD


cdef inline const Box* tiled(const Grid* grid, Kind kind) noexcept nogil:
    return &grid.positions if kind == AVERAGE_GRAD else &grid.cells


cdef inline int64_t touched(const Grid* grid, Kind kind, const Box* shape) noexcept:
    """At most how many positions a tile touches."""
    cdef int64_t product = 1, extent
    cdef int axis
    for axis in range(shape.rank):
        extent = shape.extent[axis]
        if grid.boundaries[axis]:
            if kind != AVERAGE_GRAD:
                extent = (extent + grid.overlap * (kind == MAXIMUM_GRAD)) * (grid.widest[axis] - grid.overlap)
            extent = min(extent + grid.overlap, grid.positions.extent[axis])
        product *= extent
    return product


cdef inline int64_t choose_tiles(Box* shape, const Grid* grid, Kind kind, bint large_cells) noexcept:
    """Grows a tile from the innermost axis outwards, so that its runs are long. Returns the size of its buffers."""
    cdef const Box* whole = tiled(grid, kind)
    cdef int axis, last = whole.rank - 1
    shape.rank = whole.rank
    for axis in range(whole.rank):
        shape.extent[axis] = 1
    if large_cells:
        if grid.boundaries[last] == NULL:
            shape.extent[last] = even_extent(whole.extent[last], LARGE_CELL_LANES)
        return 2 * TILE

    # A tile keeps enough of a carried contiguous axis for its runs to be worth copying.
    cdef int64_t lanes = 1 if grid.boundaries[last] else min(whole.extent[last], 128)
    cdef int64_t room = max(<int64_t>TILE, min(touched(grid, kind, shape) * lanes, 4 * TILE)), low, high

    # Neighbouring tiles of an overlapping gradient each compute the cells between them.
    if grid.overlap and kind in (MAXIMUM_GRAD, AVERAGE_GRAD):
        room = max(room, 3 * TILE)
        for axis in range(whole.rank):
            if grid.boundaries[axis]:
                shape.extent[axis] = even_extent(whole.extent[axis], 4)
                if touched(grid, kind, shape) * lanes > room:
                    shape.extent[axis] = 1
    for axis in reversed(range(whole.rank)):
        low, high = shape.extent[axis], min(whole.extent[axis], room) + 1
        while high - low > 1:
            shape.extent[axis] = (low + high) // 2
            if touched(grid, kind, shape) <= room:
                low = shape.extent[axis]
            else:
                high = shape.extent[axis]
        shape.extent[axis] = even_extent(whole.extent[axis], low)
    return touched(grid, kind, shape)
