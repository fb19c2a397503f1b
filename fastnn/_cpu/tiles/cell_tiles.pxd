# The extents of fractional pooling's tiles.

from libc.stdint cimport int64_t

from fastnn._cpu.runtime.threads cimport ceil_div
from fastnn._cpu.tiles.boxes cimport Box, even_extent
from fastnn._cpu.tiles.cells cimport Grid

cdef enum:
    TILE = 1 << 15  # elements of input, or up to twice that
    LINES = 16  # that are transposed together, where the contiguous axis is pooled or short
    LARGE_CELL_LANES = 16  # carried elements that a large cell is pooled for at a time

cdef enum Kind:
    MAXIMUM, MAXIMUM_GRAD, AVERAGE, AVERAGE_GRAD


cdef inline const Box* tiled(const Grid* grid, Kind kind) noexcept nogil:
    return &grid.positions if kind == AVERAGE_GRAD else &grid.cells


cdef inline int64_t line_of(const Grid* grid, const Box* shape) noexcept nogil:
    """The elements of a tile that follow its innermost pooled axis."""
    return 1 if grid.boundaries[shape.rank - 1] else shape.extent[shape.rank - 1]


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


cdef inline void grow(Box* shape, int axis, int64_t most, const Grid* grid, Kind kind, int64_t room) noexcept:
    cdef int64_t low = shape.extent[axis], high = min(tiled(grid, kind).extent[axis], most) + 1
    while high - low > 1:
        shape.extent[axis] = (low + high) // 2
        if touched(grid, kind, shape) <= room:
            low = shape.extent[axis]
        else:
            high = shape.extent[axis]
    shape.extent[axis] = low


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
        return TILE

    # First what a tile needs to be worth the work: runs, lines to transpose, and more cells than it shares.
    cdef int64_t lines = 1, most = 2 * TILE
    if grid.boundaries[last] == NULL:
        grow(shape, last, 128, grid, kind, most)
    if line_of(grid, shape) < LINES // 2:
        for axis in reversed(range(last - (grid.boundaries[last] == NULL))):
            grow(shape, axis, ceil_div(LINES, lines), grid, kind, TILE // 8)
            lines *= shape.extent[axis]
    cdef bint shares_cells = grid.overlap and kind in (MAXIMUM_GRAD, AVERAGE_GRAD)
    for axis in reversed(range(whole.rank)):
        if shares_cells and grid.boundaries[axis]:
            grow(shape, axis, 3, grid, kind, most)

    # It is used in place if no axis inside the first pooled one is cut, which is worth more room.
    cdef int outermost = 0
    while grid.boundaries[outermost] == NULL:
        outermost += 1
    for axis in reversed(range(whole.rank)):
        grow(shape, axis, most, grid, kind, most if axis > outermost else TILE)
        if shares_cells and axis == outermost:
            grow(shape, axis, 8, grid, kind, most)
        shape.extent[axis] = even_extent(whole.extent[axis], shape.extent[axis])
    return touched(grid, kind, shape)
