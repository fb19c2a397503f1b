"""PyTorch's fractional max pooling, whose windows have one size but are placed anew in every plane.

An array is (samples, depth, height, width, lanes), and each sample and lane is one plane. Since no two planes
read the same offsets, the work is scalar; comparing the bits as integers keeps it free of branches and conversions.
"""

cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t
from libc.string cimport memset

from fastnn._cpu.operand cimport BFLOAT16, FLOAT32, FLOAT64, ElementType, Operand
from fastnn._cpu.team cimport Job, padded_bytes

ctypedef fused bits:
    int16_t
    int32_t
    int64_t

ctypedef fused real:
    float
    double

cdef enum:
    RUN = 1 << 10  # shares that are converted at a time


def plane_max(plan, Operand x, Operand starts, Operand indices, Operand out):
    Planes(plan, x, starts, indices, out).pool()


def plane_max_grad(plan, Operand grad, Operand starts, Operand indices, Operand out):
    Planes(plan, grad, starts, indices, out).route()


@cython.final
cdef class Planes(Job):
    cdef Operand source, starts, indices, out
    cdef int64_t lengths[3]
    cdef int64_t counts[3]
    cdef int64_t window[3]
    cdef int64_t lanes, positions, outputs  # the last two in a plane
    cdef bint routing

    def __cinit__(self, plan, Operand source, Operand starts, Operand indices, Operand out):
        self.source, self.starts, self.indices, self.out = source, starts, indices, out
        self.lengths, self.counts, self.window, self.lanes = plan.lengths, plan.counts, plan.window, plan.lanes
        self.positions = self.lengths[0] * self.lengths[1] * self.lengths[2]
        self.outputs = self.counts[0] * self.counts[1] * self.counts[2]

    cdef int pool(self) except -1:
        """A task is one row of output."""
        cdef int64_t taps = self.window[0] * self.window[1] * self.window[2]
        return self.run(self.out.size // (self.counts[2] * self.lanes), 16 * taps * self.out.size, 0, 0)

    cdef int route(self) except -1:
        """A task is one sample."""
        self.routing = True
        cdef int64_t sample = self.positions * self.lanes
        cdef int64_t totals = 0 if self.out.itemsize > 2 else sample * sizeof(float)
        return self.run(self.out.size // sample, 8 * self.out.size, padded_bytes(RUN * 8) + totals, 20 * self.out.size)

    cdef inline int64_t start(self, const int32_t* plane, int axis, int64_t i) noexcept nogil:
        """Bounded, since rounding in bfloat16 can put a window outside its plane."""
        i += (axis > 0) * self.counts[0] + (axis > 1) * self.counts[1]
        return max(min(<int64_t>plane[i], self.lengths[axis] - self.window[axis]), 0)

    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        cdef int64_t task
        for task in range(first, last):
            if self.routing and self.out.type == FLOAT64:
                route_sample[double](self, task, <double*>scratch)
            elif self.routing:
                route_sample[float](self, task, <float*>scratch)
            elif self.out.type == FLOAT64:
                pool_row[int64_t](self, task, 0x7ff0000000000000)
            elif self.out.type == FLOAT32:
                pool_row[int32_t](self, task, 0x7f800000)
            else:
                pool_row[int16_t](self, task, 0x7f80 if self.out.type == BFLOAT16 else 0x7c00)


cdef inline int64_t choose(bint condition, int64_t yes, int64_t no) noexcept nogil:
    """As arithmetic, since a branch on data would be mispredicted half the time."""
    return no ^ ((yes ^ no) & -<int64_t>condition)


cdef inline int64_t rank_of(bits value, bits infinity) noexcept nogil:
    """Orders floats by their bits: both zeros alike, and every NaN above infinity."""
    cdef int64_t sign = <int64_t>value >> 63, size = value & <int64_t>((1ULL << (8 * sizeof(bits) - 1)) - 1)
    return size if size > infinity else (size ^ sign) - sign


cdef inline int64_t find_maximum(
    const bits* plane, int64_t lanes, const int64_t* lengths, int64_t corner, int depth, int height, int width,
    bits infinity,
) noexcept nogil:
    """The index of a window's first maximum, or of its last NaN."""
    cdef int64_t index, rank, best_index = corner, best = -<int64_t>infinity
    cdef int t, h, w
    for t in range(depth):
        for h in range(height):
            for w in range(width):
                index = corner + (t * lengths[1] + h) * lengths[2] + w
                rank = rank_of(plane[index * lanes], infinity)
                best_index = choose(rank > best, index, best_index)
                best = min(choose(rank > best, rank, best), <int64_t>infinity)  # so that a later NaN wins
    return best_index


cdef void pool_row(Planes job, int64_t row, bits infinity) noexcept nogil:
    cdef int64_t lanes = job.lanes, sample = row // (job.counts[0] * job.counts[1]), lane, column, index, corner
    cdef int64_t per_plane = job.counts[0] + job.counts[1] + job.counts[2], at = row * job.counts[2] * lanes
    cdef const int32_t* starts = <const int32_t*>job.starts.address(sample * lanes * per_plane)
    cdef const bits* x = <const bits*>job.source.address(sample * job.positions * lanes)
    cdef bits* values = <bits*>job.out.address(at)
    cdef int64_t* indices = <int64_t*>job.indices.address(at)
    cdef int64_t lengths[3]
    lengths[1], lengths[2] = job.lengths[1], job.lengths[2]
    cdef int depth = job.window[0], height = job.window[1], width = job.window[2]
    cdef int64_t columns = job.counts[2], farthest = lengths[2] - width
    cdef int64_t layer = row // job.counts[1] % job.counts[0], line = row % job.counts[1], row_start
    for lane in range(lanes):
        row_start = (job.start(starts, 0, layer) * lengths[1] + job.start(starts, 1, line)) * lengths[2]
        starts += per_plane
        for column in range(columns):
            corner = row_start + max(min(<int64_t>starts[column - columns], farthest), 0)
            # The usual windows get loops of a known length.
            if depth == 1 and height == 2 and width == 2:
                index = find_maximum(x + lane, lanes, lengths, corner, 1, 2, 2, infinity)
            elif depth == 1 and height == 3 and width == 3:
                index = find_maximum(x + lane, lanes, lengths, corner, 1, 3, 3, infinity)
            else:
                index = find_maximum(x + lane, lanes, lengths, corner, depth, height, width, infinity)
            indices[column * lanes + lane], values[column * lanes + lane] = index, x[index * lanes + lane]


cdef void route_sample(Planes job, int64_t sample, real* scratch) noexcept nogil:
    cdef int64_t lanes = job.lanes, size = job.positions * lanes, shares = job.outputs * lanes, done = 0, count, i
    cdef int64_t lane = 0, positions = job.positions
    cdef ElementType precision = FLOAT64 if real is double else FLOAT32
    cdef real* totals = <real*>job.out.target(sample * size, <uint8_t*>scratch + padded_bytes(RUN * 8), precision)
    cdef const int64_t* indices = <const int64_t*>job.indices.address(sample * shares)
    cdef const real* grad
    memset(totals, 0, size * sizeof(real))
    while done < shares:
        count = min(<int64_t>RUN, shares - done)
        grad = <const real*>job.source.fetch(sample * shares + done, count, scratch, precision)
        for i in range(count):
            if 0 <= indices[done + i] < positions:
                totals[indices[done + i] * lanes + lane] += grad[i]
            lane = lane + 1 if lane + 1 < lanes else 0
        done += count
    job.out.write(sample * size, size, totals, precision)
