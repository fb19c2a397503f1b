# The maximum's gradient: where a tile's winners lie, and how the gradients get there.

cdef extern from "route_rows.hpp" namespace "fastnn" nogil:
    cdef struct Line:
        const int64_t* boundaries
        int64_t start, end, length, overlap, inner
        int holders
        int64_t[4] offsets, rows
    cdef struct CellTable:
        int64_t run, pitch, step, axes
        int64_t[3] strides
    void gather_line[T](T* to, const T* places, const T* grads, Line line)
    void locate_winners[T](
        int32_t* offsets, const T* places, int64_t count, const T* table, CellTable, int64_t start, int64_t size, void*)
    void scatter[T](T* totals, int size, const T* grads, const int32_t* offsets, const int32_t* numbers, int64_t count)

# The positions that a tile of cells owns, the cells that hold any of those, and all the positions that those hold.
cdef struct Routes:
    Box owned, cells, held


cdef void max_gradient(Pooling job, const Box* tile, real* like, Scratch scratch) noexcept nogil:
    cdef Routes routes
    positions_of(&job.grid, &routes.owned, tile, True)
    cells_of(&job.grid, &routes.cells, &routes.owned)
    positions_of(&job.grid, &routes.held, &routes.cells, False)
    cdef real[::1] places = take(&scratch, like, volume(&routes.cells))
    if job.kind == MAXIMUM_GRAD:
        job.pool(&routes.cells, &places[0], scratch)
    else:
        places = fetch_box(job.winners, &job.grid.cells, &routes.cells, places, job.place_type, 0)

    cdef int last = tile.rank - 1
    cdef bint fills_lanes = not job.grid.boundaries[last] and tile.extent[last] * sizeof(real) >= VECTOR_BYTES
    if fills_lanes and job.grad_type == job.place_type and job.is_in_index_order and not job.has_large_cells:
        gather_tile(job, &routes, places, scratch)
    elif job.grad_type == FLOAT32:
        scatter_tile(job, &routes, places, <float*>NULL, scratch)
    elif job.grad_type == FLOAT64:
        scatter_tile(job, &routes, places, <double*>NULL, scratch)
    else:
        scatter_tile(job, &routes, places, <uint64_t*>NULL, scratch)


cdef void gather_tile(Pooling job, const Routes* r, real[::1] places, Scratch scratch) noexcept nogil:
    """By vectors, a line of the last two axes at a time: each position asks the cells that hold it."""
    cdef real[::1] grads = take(&scratch, &places[0], volume(&r.cells)), totals
    grads = fetch_box(job.grad, &job.grid.cells, &r.cells, grads, job.grad_type, 0)
    cdef int along = r.owned.rank - 2, axis, holder
    cdef real[::1] buffer = take(&scratch, &places[0], stride_of(&r.owned, along - 1))
    cdef Line line
    line.boundaries, line.overlap = job.grid.boundaries[along] + r.cells.start[along], job.grid.overlap
    line.start, line.end = r.owned.start[along], r.owned.start[along] + r.owned.extent[along]
    line.length, line.inner = job.grid.positions.extent[along], r.owned.extent[along + 1]

    cdef Box shape = r.owned, box, holders
    cdef int64_t number, cell
    for axis in range(along):
        shape.extent[axis] = 1
    for number in range(count_tiles(&r.owned, &shape)):
        find_tile(&box, &r.owned, &shape, number)
        cells_of(&job.grid, &holders, &box)
        line.holders = volume_between(&holders, 0, along)
        for holder in range(line.holders):
            line.offsets[holder] = locate(&holders, holder * stride_of(&holders, along - 1), &r.cells)
            line.rows[holder] = 0
            for axis in range(along):
                cell = holders.start[axis] + holder // volume_between(&holders, axis + 1, along) % holders.extent[axis]
                line.rows[holder] *= cell_width(&job.grid, axis, cell)
                line.rows[holder] += box.start[axis] - cell_start(&job.grid, axis, cell)
        totals = target_box(job.out, &job.grid.positions, &box, buffer, job.grad_type)
        gather_line(&totals[0], &places[0], &grads[0], line)
        write_box(job.out, &job.grid.positions, &box, &totals[0], job.grad_type)


cdef CellTable list_cell_table(Pooling job, const Routes* r, real[:, ::1] table) noexcept nogil:
    """Of the first plane, or of a few small ones. Each axis repeats what is listed so far, and adds its own part."""
    cdef CellTable t
    cdef int64_t cell, i, extent = 1
    cdef int axis, row
    cdef real part
    for row in range(1 + job.passes):
        t.run, table[row, 0] = 1, 0
        for axis in reversed(range(r.cells.rank)):
            extent, t.step = r.cells.extent[axis], stride_of(&r.held, axis)
            if axis == 0 and not job.grid.boundaries[0]:
                extent = min(extent, ceil_div(256, t.run))
            for cell in reversed(range(extent)):
                part = 0
                if row == 0:
                    part = (cell_start(&job.grid, axis, r.cells.start[axis] + cell) - r.held.start[axis]) * t.step
                elif axis == job.axis_of_pass[row - 1]:
                    part = cell_width(&job.grid, axis, r.cells.start[axis] + cell)
                if t.run == 1:
                    table[row, cell] = table[row, 0] + part
                    continue
                for i in range(t.run):
                    table[row, cell * t.run + i] = table[row, i] + part
            t.run *= extent
    t.pitch, t.step, t.axes = table.shape[1], t.step * extent, job.passes
    for row in range(job.passes):
        t.strides[row] = stride_of(&r.held, job.axis_of_pass[row])
    return t


cdef void scatter_tile(Pooling job, const Routes* r, real[::1] places, summed* like, Scratch scratch) noexcept nogil:
    """One cell at a time, into totals for the held positions from `start` on. Large cells need several rounds."""
    cdef int64_t cells = places.shape[0], pitch = padded_bytes(cells * sizeof(real)) // sizeof(real)
    cdef real[:, ::1] table = as_rows(take(&scratch, &places[0], 4 * pitch), 1 + job.passes, pitch)
    cdef CellTable layout = list_cell_table(job, r, table)
    cdef int32_t[::1] offsets = take(&scratch, <int32_t*>NULL, cells)
    cdef summed[::1] grads = take(&scratch, like, cells)
    grads = fetch_box(job.grad, &job.grid.cells, &r.cells, grads, job.grad_type, 0)
    cdef int32_t* numbers = NULL
    if job.grid.overlap and not job.is_in_index_order:  # in which gradients that meet add up, in every layout
        numbers = &list_in_order(take(&scratch, numbers, cells), &r.cells, job.grid.index_order)[0]

    cdef int64_t owned = volume(&r.owned), size = min(volume(&r.held), job.capacity)
    cdef summed[::1] totals = take(&scratch, like, size)
    if run_length(&r.owned, &r.held) == owned <= size:
        size, totals = owned, target_box(job.out, &job.grid.positions, &r.owned, totals[:owned], job.grad_type)
    cdef int64_t length = run_length(&r.owned, &job.grid.positions), done = 0, start = -size, count, at
    while done < owned:
        count = min(length - done % length, size)
        at = locate(&r.owned, done, &r.held)
        if at + count > start + size:
            start = at
            locate_winners(&offsets[0], &places[0], cells, &table[0, 0], layout, start, size, &grads[0])
            scatter(&totals[0], size, &grads[0], &offsets[0], numbers, cells)
        job.out.write(locate(&r.owned, done, &job.grid.positions), count, &totals[at - start], job.grad_type)
        done += count
