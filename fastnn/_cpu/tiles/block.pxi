# The epilogue's activation and LRN, which a tile of x goes through before it is pooled, and its gradient after that.
# The channels are the last axis, which a tile has whole; or they are planes along the first, with a halo.

cdef extern from "block_rows.hpp" namespace "fastnn" nogil:
    cdef struct LrnConstants "fastnn::Lrn<float>":
        float scale, bias, beta, head, tail, lowest, highest, weight
    cdef struct Runs:
        float* first
        int64_t step, number
    cdef cppclass Block:
        Activation activation
        LrnConstants lrn
        int before, after
        bint is_planar()
        int64_t planes, pixels
        Runs x
        float* scratch
        int64_t scratch_floats()
        void normalise(Runs y)
        void differentiate(Runs dx, Runs grad, double* sums)

cdef enum:
    FEWEST_PLANES = 16  # that are worth their halo


cdef int64_t grow_block(Pooling job) noexcept:
    """Grows a tile's pixels, up to twice the usual size if five rows of cells need it. Returns what it touches."""
    cdef Box* tile = &job.shape
    cdef Grid one = job.grid
    cdef bint is_planar = job.block.is_planar()
    cdef int axis = 0 if is_planar else tile.rank - 1
    cdef int64_t channels = FEWEST_PLANES if is_planar else one.cells.extent[axis]
    one.positions.extent[axis] = one.cells.extent[axis] = 1
    cdef int64_t rows = (5 * one.widest[job.down] - 4 * one.overlap) * stride_of(&one.positions, job.down)
    cdef int64_t most = min(max(rows, TILE // channels), 2 * TILE // (channels + job.halo))
    cdef int64_t pixels = grow_tile(tile, &one, most, True, True)
    tile.extent[axis] = even_extent(job.grid.cells.extent[0], TILE // pixels) if is_planar else channels
    return pixels * (tile.extent[axis] + 2 * job.halo)


cdef Box with_planes(Pooling job, const Box* box, int before, int after) noexcept nogil:
    cdef Box wider = box[0]
    if job.block.is_planar():
        wider.start[0] = max(box.start[0] - before, 0)
        wider.extent[0] = min(box.start[0] + box.extent[0] + after, job.grid.positions.extent[0]) - wider.start[0]
    return wider


cdef Runs packed_runs(Pooling job, float[::1] buffer, const Box* box) noexcept nogil:
    if job.block.is_planar():
        return Runs(&buffer[0], stride_of(box, 0), box.start[0])
    return Runs(&buffer[0], job.block.activation.channels, 0)


cdef Runs find_runs(Pooling job, Operand array, const Box* box, float[::1] buffer) noexcept nogil:
    """Where a box lies, if it can be used there; or else the buffer."""
    cdef const Box* whole = &job.grid.positions
    cdef Runs runs = packed_runs(job, buffer, box)
    cdef int64_t planes = box.extent[0] if job.block.is_planar() else 1, length = volume(box) // planes
    cdef Rows rows = array.rows(locate(box, 0, whole), length, stride_of(whole, 0), planes, FLOAT32, 0)
    if rows.count == planes and run_length(box, whole) >= length >= VECTOR_BYTES // 4:
        return Runs(<float*>rows.first, rows.pitch // 4 if job.block.is_planar() else runs.step, runs.number)
    return runs


cdef Block block_for(Pooling job, const Box* box, Scratch scratch) noexcept nogil:
    cdef Block block = job.block
    cdef Box with_halo = with_planes(job, box, job.halo, job.halo)
    block.planes = box.extent[0] if block.is_planar() else block.activation.channels
    block.pixels, block.scratch = volume(box) // block.planes, &take(&scratch, <float*>NULL, block.scratch_floats())[0]
    cdef float[::1] buffer = take(&scratch, <float*>NULL, volume(&with_halo))
    block.x = find_runs(job, job.x, &with_halo, buffer)
    if block.x.first == &buffer[0]:
        read_box(job.x, &job.grid.positions, &with_halo, block.x.first, FLOAT32, FLOAT32)
    return block


cdef void block_gradient(Pooling job, const Box* tile, double* sums, Scratch scratch) noexcept nogil:
    """Routes the gradients of a tile and its halo to scratch, and takes them back through LRN and the activation."""
    cdef Box with_halo = with_planes(job, tile, job.block.after, job.block.before), owned
    positions_of(&job.grid, &owned, &with_halo, True)
    cdef float[::1] routed = take(&scratch, <float*>NULL, volume(&owned))
    max_gradient(job, &with_halo, sums, &routed[0], scratch)
    cdef Runs grad = packed_runs(job, routed, &owned)

    positions_of(&job.grid, &owned, tile, True)
    cdef float[::1] buffer = take(&scratch, <float*>NULL, volume(&owned))
    cdef Runs dx = find_runs(job, job.out, &owned, buffer)
    block_for(job, &owned, scratch).differentiate(dx, grad, sums)
    if dx.first == &buffer[0]:
        write_box(job.out, &job.grid.positions, &owned, dx.first, FLOAT32)
