# The epilogue's activation and LRN, which a tile of x goes through before it is pooled, and its gradient after that.

from fastnn._core.dtypes import Element
from fastnn._math.lrn import constants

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
        int64_t planes, pixels
        Runs x
        float* scratch
        int64_t scratch_floats()
        void normalise(Runs y)
        void differentiate(Runs dx, Runs grad)

cdef enum:
    FEWEST_PLANES = 16  # that are worth their halo


@cython.final
cdef class Normalising:
    """The channels are the last axis, which a tile has whole; or they are planes along the first, with a halo."""

    cdef Operand x, bias
    cdef Block block
    cdef bint is_planar
    cdef int halo  # of planes, on both sides together

    def __cinit__(self, plan, steps, Operand x, Operand bias):
        self.x, self.bias, self.is_planar = x, bias, steps.inner > 1
        self.block.activation = Activation(steps.channels, steps.inner, steps.parameter, x.type, NULL, NULL)
        (_, self.block.before, self.block.after), = plan.axes
        self.block.lrn = constants(plan, Element.FLOAT32)._asdict()
        self.halo = self.block.before + self.block.after if self.is_planar else 0

    cdef int64_t grow_tile(self, Box* tile, const Grid* grid, int down) noexcept:
        """Grows its pixels, up to twice the usual size if five whole rows of cells need it. Returns what it touches."""
        cdef int axis = 0 if self.is_planar else tile.rank - 1
        cdef int64_t channels = FEWEST_PLANES if self.is_planar else self.block.activation.channels
        cdef Grid one = grid[0]
        one.positions.extent[axis] = one.cells.extent[axis] = 1
        cdef int64_t rows = (5 * grid.widest[down] - 4 * grid.overlap) * stride_of(&one.positions, down)
        cdef int64_t most = min(max(rows, TILE // channels), 2 * TILE // (channels + self.halo))
        cdef int64_t pixels = grow_tile(tile, &one, most, True, True)
        tile.extent[axis] = even_extent(grid.cells.extent[0], TILE // pixels) if self.is_planar else channels
        return pixels * (tile.extent[axis] + 2 * self.halo)

    cdef void widen(self, Box* box, const Box* whole, int before, int after) noexcept nogil:
        cdef int64_t end = min(box.start[0] + box.extent[0] + after, whole.extent[0])
        if self.is_planar:
            box.start[0] = max(box.start[0] - before, 0)
            box.extent[0] = end - box.start[0]

    cdef Runs packed(self, float[::1] buffer, const Box* box) noexcept nogil:
        if self.is_planar:
            return Runs(&buffer[0], stride_of(box, 0), box.start[0])
        return Runs(&buffer[0], self.block.activation.channels, 0)

    cdef Runs find(self, Operand array, const Box* whole, const Box* box, float[::1] buffer) noexcept nogil:
        """Where a box lies, if it can be used there; or else the buffer."""
        cdef Runs runs = self.packed(buffer, box)
        cdef int64_t planes = box.extent[0] if self.is_planar else 1, length = volume(box) // planes
        cdef Rows rows = array.rows(locate(box, 0, whole), length, stride_of(whole, 0), planes, FLOAT32, 0)
        if rows.count == planes and run_length(box, whole) >= length >= VECTOR_BYTES // 4:
            return Runs(<float*>rows.first, rows.pitch // 4 if self.is_planar else runs.step, runs.number)
        return runs

    cdef void begin(self, Block* block, const Box* whole, const Box* box, Scratch scratch) noexcept nogil:
        cdef Box with_halo = box[0]
        self.widen(&with_halo, whole, self.halo, self.halo)
        block[0] = self.block
        block.planes = box.extent[0] if self.is_planar else block.activation.channels
        block.pixels = volume(box) // block.planes
        block.scratch = &take(&scratch, <float*>NULL, block.scratch_floats())[0]
        cdef float[::1] bias = take(&scratch, <float*>NULL, block.activation.channels)
        cdef float[::1] x = take(&scratch, <float*>NULL, volume(&with_halo))
        self.bias.read_via(self.x.type, 0, bias.shape[0], &bias[0], FLOAT32)
        block.activation.bias, block.x = &bias[0], self.find(self.x, whole, &with_halo, x)
        if block.x.first == &x[0]:
            read_runs(self.x, whole, &with_halo, x, FLOAT32, FLOAT32)

    cdef void normalise(self, float[::1] to, const Box* whole, const Box* box, Scratch scratch) noexcept nogil:
        cdef Block block
        self.begin(&block, whole, box, scratch)
        block.normalise(self.packed(to, box))


cdef void block_gradient(Pooling job, const Box* tile, Activation* step, Scratch scratch) noexcept nogil:
    """Routes the gradients of a tile and its halo to scratch, and takes them back through LRN and the activation."""
    cdef const Box* whole = &job.grid.positions
    cdef Box with_halo = tile[0], owned
    job.lrn.widen(&with_halo, whole, job.lrn.block.after, job.lrn.block.before)
    positions_of(&job.grid, &owned, &with_halo, True)
    cdef float[::1] routed = take(&scratch, <float*>NULL, volume(&owned))
    max_gradient(job, &with_halo, step, &routed[0], scratch)
    cdef Runs grad = job.lrn.packed(routed, &owned)

    positions_of(&job.grid, &owned, tile, True)
    cdef float[::1] buffer = take(&scratch, <float*>NULL, volume(&owned))
    cdef Runs dx = job.lrn.find(job.out, whole, &owned, buffer)
    cdef Block block
    job.lrn.begin(&block, whole, &owned, scratch)
    block.activation.sums = step.sums
    block.differentiate(dx, grad)
    if dx.first == &buffer[0]:
        write_box(job.out, whole, &owned, dx.first, FLOAT32)
