"""PyTorch's fractional max pooling, whose windows have one size but are placed anew in every plane.

An array is (samples, depth, height, width, lanes), and each sample and lane is one plane.
"""

cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t
from libc.string cimport memset

from fastnn._cpu.operand cimport BFLOAT16, FLOAT32, FLOAT64, ElementType, Operand
from fastnn._cpu.team cimport Job, padded_bytes


cdef extern from "plane_rows.hpp" namespace "fastnn" nogil:
    cdef struct Window:
        int64_t depth, height, width, layer, row, lanes
    void find_window_maxima[B](
        B* values, int64_t* indices, const B* x, const int64_t* corners, const int64_t* planes, int64_t count,
        Window window, B infinity)

ctypedef fused bits:
    int16_t
    int32_t
    int64_t

ctypedef fused real:
    float
    double

cdef enum:
    RUN = 1 << 10  # shares that are converted at a time
    SLACK = 8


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
        cdef int64_t row = self.counts[2] * self.lanes
        return self.run(self.out.size // row, 16 * taps * self.out.size, 16 * (row + SLACK), 0)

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
                pool_row[int64_t](self, task, 0x7ff0000000000000, <int64_t*>scratch)
            elif self.out.type == FLOAT32:
                pool_row[int32_t](self, task, 0x7f800000, <int64_t*>scratch)
            else:
                pool_row[int16_t](self, task, 0x7f80 if self.out.type == BFLOAT16 else 0x7c00, <int64_t*>scratch)


cdef void pool_row(Planes job, int64_t row, bits infinity, int64_t* corners) noexcept nogil:
    cdef int64_t lanes = job.lanes, columns = job.counts[2], count = columns * lanes
    cdef int64_t sample = row // (job.counts[0] * job.counts[1])
    cdef int64_t layer = row // job.counts[1] % job.counts[0], line = row % job.counts[1]
    cdef int64_t per_plane = job.counts[0] + job.counts[1] + columns, farthest = job.lengths[2] - job.window[2]
    cdef const int32_t* starts = <const int32_t*>job.starts.address(sample * lanes * per_plane)
    cdef int64_t* planes = corners + count + SLACK
    cdef int64_t lane, column, row_start
    for lane in range(lanes):
        row_start = (job.start(starts, 0, layer) * job.lengths[1] + job.start(starts, 1, line)) * job.lengths[2]
        starts += per_plane
        for column in range(columns):
            corners[column * lanes + lane] = row_start + max(min(<int64_t>starts[column - columns], farthest), 0)
            planes[column * lanes + lane] = lane
    memset(corners + count, 0, SLACK * sizeof(int64_t))
    memset(planes + count, 0, SLACK * sizeof(int64_t))
    find_window_maxima(
        <bits*>job.out.address(row * count), <int64_t*>job.indices.address(row * count),
        <const bits*>job.source.address(sample * job.positions * lanes), corners, planes, count,
        Window(job.window[0], job.window[1], job.window[2], job.lengths[1] * job.lengths[2], job.lengths[2], lanes),
        infinity)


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
