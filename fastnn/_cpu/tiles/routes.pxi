# The maximum's gradient: where a tile's winners lie, and how the gradients get there.

cdef extern from "route_rows.hpp" namespace "fastnn" nogil:
    cdef struct Line:
        const int64_t* boundaries
        int64_t start, end, length, overlap, inner, cells
        int holders
        int64_t[2] offsets, rows
    cdef struct Activation:
        int64_t channels, inner
        float slope
        ElementType type
        const float* bias
    void rectify(float* dx, const float* x, int64_t offset, int64_t count, Activation activation, double* sums)
    void gather_line[T](T* to, const uint8_t* places, const T* grads, Line line)
    void gather_pairs(float* to, const uint8_t* places, const float* grads, Line line, int64_t planes)
    void gather_planes(float* to, const uint8_t* places, const float* grads, Line down, Line along, int planes)
    void locate_winners[P, T](int32_t* to, const P* places, const T* table, Pass, int64_t start, int64_t size, void*)
    void scatter[T](T* totals, int size, const T* grads, const int32_t* offsets, const int32_t* numbers, int64_t count)

# Any integer that is converted to the second stays within its cell, or beyond it.
ctypedef fused place:
    uint8_t
    double

# The positions that a tile owns, the cells that hold any of those, and all the positions that those hold.
cdef struct Routes:
    Box owned, cells, held
    double* sums  # for each channel, if they go back through an epilogue's activation
    float* collected  # the tile's gradients, if they have yet to go through LRN
    const Box* around  # what offsets count in: all of dx, or else that tile


cdef void max_gradient(Pooling job, const Box* tile, double* sums, float* to, Scratch scratch) noexcept nogil:
    """It goes to dx, unless there is a buffer for the tile."""
    cdef Routes routes
    routes.sums, routes.collected, routes.around = sums, to, &routes.owned if to else &job.grid.positions
    copy_box(&routes.owned, tile)
    if job.has_tiles_of_cells:
        positions_of(&job.grid, &routes.owned, tile, True)
    cells_of(&job.grid, &routes.cells, &routes.owned)
    positions_of(&job.grid, &routes.held, &routes.cells, False)
    if job.place_type == UINT8:
        route_by(job, &routes, <uint8_t*>NULL, scratch)
    else:
        route_by(job, &routes, <double*>NULL, scratch)


cdef void route_by(Pooling job, const Routes* routes, place* like, Scratch scratch) noexcept nogil:
    cdef place[::1] places = take(&scratch, like, volume(&routes.cells))
    if job.kind == MAXIMUM_GRAD:
        job.pool(&routes.cells, &places[0], scratch)
    else:
        places = fetch_box(job.winners, &job.grid.cells, &routes.cells, places, job.place_type, VECTOR_BYTES)

    if job.grad_type == FLOAT32:
        route(job, routes, places, <float*>NULL, scratch)
    elif job.grad_type == FLOAT64:
        route(job, routes, places, <double*>NULL, scratch)
    else:
        route(job, routes, places, <uint64_t*>NULL, scratch)


cdef void route(Pooling job, const Routes* r, place[::1] places, summed* like, Scratch scratch) noexcept nogil:
    cdef summed[::1] grads = take(&scratch, like, places.shape[0]), totals
    if r.sums and job.grad.type != job.x.type:
        read_box(job.grad, &job.grid.cells, &r.cells, &grads[0], job.x.type, FLOAT32)
    else:
        grads = fetch_box(job.grad, &job.grid.cells, &r.cells, grads, job.grad_type, VECTOR_BYTES)
    cdef bint has_whole_rows = r.owned.extent[job.along] == job.grid.positions.extent[job.along]
    cdef bint are_pairs = job.has_pairs and not job.grid.overlap and has_whole_rows
    if place is uint8_t and summed is float:
        if are_pairs or has_crowded_planes(job, r):
            totals = target_of(job, r, &r.owned, take(&scratch, like, volume(&r.owned)))
            down, planes = line_along(job, r, job.down), volume_between(&r.owned, 0, job.down)
            if are_pairs:
                gather_pairs(&totals[0], &places[0], &grads[0], down, planes)
            else:
                gather_planes(&totals[0], &places[0], &grads[0], down, line_along(job, r, job.along), planes)
            write_runs(job, r, &r.owned, totals, scratch)
            return
    if place is uint8_t and summed is not uint64_t:
        if has_many_channels(job, r) and job.is_in_index_order and job.axes < 3:
            gather_tile(job, r, places, grads, scratch)
            return
    scatter_tile(job, r, places, grads, scratch)


cdef inline bint is_crowded(Pooling job, const Routes* r) noexcept nogil:
    """Whether cells lie so close that a few vectors of positions are quicker than single cells."""
    return job.has_small_cells and volume(&r.owned) <= 5 * volume(&r.cells)


cdef inline bint has_crowded_planes(Pooling job, const Routes* r) noexcept nogil:
    """Four lanes are too few to gain. A row needs a vector of cells, and one of positions to store."""
    cdef int64_t lanes = VECTOR_BYTES // sizeof(float)
    cdef int64_t in_row = min(stride_of(&r.cells, job.down), stride_of(&r.owned, job.down))
    return (
        lanes > 4 and job.axes == 2 and job.down + 1 == job.along and job.is_in_index_order and is_crowded(job, r)
        and stride_of(&r.cells, job.along) <= lanes <= in_row)


cdef inline bint has_many_channels(Pooling job, const Routes* r) noexcept nogil:
    """They fill a vector at least."""
    cdef int64_t fewest = max(9, VECTOR_BYTES // <int64_t>sizeof(float))
    return has_long_inner(job, &r.cells) or (is_crowded(job, r) and stride_of(&r.cells, job.along) >= fewest)


cdef summed[::1] target_of(Pooling job, const Routes* r, const Box* box, summed[::1] buffer) noexcept nogil:
    if r.collected:
        return run_at(<summed*>r.collected + locate(box, 0, r.around), buffer.shape[0])
    return target_box(job.out, r.around, box, buffer, job.grad_type)


cdef void write_run(Pooling job, const Routes* r, int64_t offset, summed[::1] dx, Scratch scratch) noexcept nogil:
    if summed is float:
        if r.collected:
            if r.collected + offset != &dx[0]:
                memcpy(r.collected + offset, &dx[0], dx.shape[0] * sizeof(float))
            return
        if r.sums:
            x = fetch(job.x, offset, take(&scratch, &dx[0], dx.shape[0]), FLOAT32)
            rectify(&dx[0], &x[0], offset, dx.shape[0], job.block.activation, r.sums)
    write(job.out, offset, dx, job.grad_type)


cdef void write_runs(Pooling job, const Routes* r, const Box* box, real[::1] dx, Scratch scratch) noexcept nogil:
    cdef int64_t length = run_length(box, &job.grid.positions), run
    for run in range(dx.shape[0] // length):
        write_run(job, r, locate(box, run * length, r.around), dx[run * length : (run + 1) * length], scratch)


cdef inline Line line_along(Pooling job, const Routes* r, int axis) noexcept nogil:
    cdef Line line
    line.boundaries, line.overlap = job.grid.boundaries[axis] + r.cells.start[axis], job.grid.overlap
    line.start, line.end = r.owned.start[axis], r.owned.start[axis] + r.owned.extent[axis]
    line.length, line.inner = job.grid.positions.extent[axis], stride_of(&r.owned, axis)
    line.cells = r.cells.extent[axis]
    return line


cdef void gather_tile(
    Pooling job, const Routes* r, uint8_t[::1] places, real[::1] grads, Scratch scratch
) noexcept nogil:
    """By vectors, a line of the last two axes at a time: each position asks the cells that hold it."""
    cdef int along = job.along, down = job.down, axis, holder
    cdef real[::1] buffer = take(&scratch, &grads[0], stride_of(&r.owned, along - 1)), totals
    cdef Line line = line_along(job, r, along)
    cdef Box shape = r.owned, box, holders
    cdef int64_t number
    for axis in range(along):
        shape.extent[axis] = 1
    for number in range(count_tiles(&r.owned, &shape)):
        find_tile(&box, &r.owned, &shape, number)
        cells_of(&job.grid, &holders, &box)
        line.holders = volume_between(&holders, 0, along)
        for holder in range(line.holders):
            line.offsets[holder] = locate(&holders, holder * stride_of(&holders, along - 1), &r.cells)
            line.rows[holder] = box.start[down] - job.grid.boundaries[down][holders.start[down] + holder]
        if down == along:
            line.rows[0] = 0
        totals = target_of(job, r, &box, buffer)
        gather_line(&totals[0], &places[0], &grads[0], line)
        write_runs(job, r, &box, totals, scratch)


cdef void scatter_tile(
    Pooling job, const Routes* r, place[::1] places, summed[::1] grads, Scratch scratch
) noexcept nogil:
    """One cell at a time, into totals for the held positions from `start` on. Large cells need several rounds."""
    cdef int64_t cells = places.shape[0]
    cdef Pass layout
    layout.axes, layout.inner = job.axes, cells
    if place is uint8_t:
        table = list_table(job, &layout, job.pooled, &r.cells, &r.held, <float*>NULL, &scratch)
    else:
        table = list_table(job, &layout, job.pooled, &r.cells, &r.held, <double*>NULL, &scratch)
    cdef int32_t[::1] offsets = take(&scratch, <int32_t*>NULL, cells)
    cdef int32_t* numbers = NULL
    if job.grid.overlap and not job.is_in_index_order:  # in which gradients that meet add up, in every layout
        numbers = &list_in_order(take(&scratch, numbers, cells), &r.cells, job.grid.index_order)[0]

    cdef int64_t owned = volume(&r.owned), size = min(volume(&r.held), job.capacity)
    cdef summed[::1] totals = take(&scratch, &grads[0], size)
    if run_length(&r.owned, &r.held) == owned <= size:
        size, totals = owned, target_of(job, r, &r.owned, totals[:owned])
    cdef int64_t length = run_length(&r.owned, &job.grid.positions), done = 0, start = -size, count, at
    while done < owned:
        count = min(length - done % length, size)
        at = locate(&r.owned, done, &r.held)
        if at + count > start + size:
            start = at
            locate_winners(&offsets[0], &places[0], table, layout, start, size, &grads[0])
            scatter(&totals[0], size, &grads[0], &offsets[0], numbers, cells)
        write_run(job, r, locate(&r.owned, done, r.around), totals[at - start : at - start + count], scratch)
        done += count
