"""PyTorch's fractional max pooling, whose windows have one size but are placed anew in every plane.

An array is (samples, depth, height, width, lanes), and each sample and lane is one plane.
"""

cimport cython
from cython.parallel cimport prange
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

from fastnn._cpu.tiles.operand cimport FLOAT32, FLOAT64, ElementType, Operand
from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, padded_bytes


cdef extern from "plane_rows.hpp" namespace "fastnn" nogil:
    const int MOST_LANES
    cdef struct Window:
        int64_t depth, height, width, layer, row, lanes
    cdef struct PlaneRows:
        void (*gather)(
            void* values, int64_t* indices, const void* x, const int32_t* corners, int64_t count, Window w
        ) noexcept nogil
        void (*pick)(
            void* values, int64_t* indices, const void* x, int64_t corner, const int32_t* columns, int64_t count,
            int64_t places, Window w, void* scratch
        ) noexcept nogil
    PlaneRows plane_rows(ElementType type)

ctypedef fused real:
    float
    double

cdef enum:
    RUN = 1 << 10  # gradients that are converted at a time


def plane_max(plan, Operand x, Operand starts, Operand indices, Operand out):
    return Planes(False, plan, x, starts, indices, out)


def plane_max_grad(plan, Operand grad, Operand starts, Operand indices, Operand out):
    return Planes(True, plan, grad, starts, indices, out)


@cython.final
cdef class Planes(Job):
    cdef Operand source, starts, indices, out
    cdef int64_t lengths[3]
    cdef int64_t counts[3]
    cdef int64_t window[3]
    cdef int64_t lanes, positions, outputs  # the last two in a plane
    cdef int64_t places  # where a window can start in a row
    cdef PlaneRows rows
    cdef Window shape
    cdef bint is_gradient, picking

    def __cinit__(self, bint is_gradient, plan, Operand source, Operand starts, Operand indices, Operand out):
        self.is_gradient = is_gradient
        self.source, self.starts, self.indices, self.out = source, starts, indices, out
        self.lengths, self.counts, self.window, self.lanes = plan.lengths, plan.counts, plan.window, plan.lanes
        self.positions = self.lengths[0] * self.lengths[1] * self.lengths[2]
        self.outputs = self.counts[0] * self.counts[1] * self.counts[2]

    cdef bint compute(self) noexcept nogil:
        return self.gradient() if self.is_gradient else self.pool()

    cdef bint pool(self) noexcept nogil:
        """A task is one row of output."""
        cdef int64_t taps = self.window[0] * self.window[1] * self.window[2]
        cdef int64_t row = self.counts[2] * self.lanes
        self.rows, self.places = plane_rows(self.out.type), self.lengths[2] - self.window[2] + 1
        cdef int64_t layer = self.lengths[1] * self.lengths[2]
        self.shape = Window(self.window[0], self.window[1], self.window[2], layer, self.lengths[2], self.lanes)
        self.picking = self.lanes == 1 and MOST_LANES <= self.places <= 4 * row
        cdef int64_t scratch = padded_bytes(4 * (row + MOST_LANES)) + 16 * self.places * self.picking
        return self.run(self.out.size // row, 16 * taps * self.out.size, scratch, 0)

    cdef bint gradient(self) noexcept nogil:
        """A task is one sample."""
        cdef int64_t sample = self.positions * self.lanes
        cdef int64_t totals = 0 if self.out.itemsize > 2 else sample * sizeof(float)
        return self.run(self.out.size // sample, 8 * self.out.size, padded_bytes(RUN * 8) + totals, 20 * self.out.size)

    cdef inline int64_t start(self, const int32_t* plane, int axis, int64_t i) noexcept nogil:
        """Bounded, since rounding in bfloat16 can put a window outside its plane."""
        i += (axis > 0) * self.counts[0] + (axis > 1) * self.counts[1]
        return max(min(<int64_t>plane[i], self.lengths[axis] - self.window[axis]), 0)

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef int64_t task
        if self.picking:
            self.pick_rows(first, last, scratch)
            return
        for task in range(first, last):
            if not self.is_gradient:
                self.gather_row(task, <int32_t*>scratch)
            elif self.out.type == FLOAT64:
                scatter_sample[double](self, task, <double*>scratch)
            else:
                scatter_sample[float](self, task, <float*>scratch)

    cdef inline const int32_t* starts_of(self, int64_t plane) noexcept nogil:
        return <const int32_t*>self.starts.address(plane * (self.counts[0] + self.counts[1] + self.counts[2]))

    cdef inline int64_t row_corner(self, const int32_t* starts, int64_t layer, int64_t line) noexcept nogil:
        return self.start(starts, 0, layer) * self.shape.layer + self.start(starts, 1, line) * self.shape.row

    cdef void pick_rows(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        cdef int64_t count = self.counts[2], per_plane = self.counts[0] * self.counts[1], row, plane, line, i
        cdef int32_t* columns = <int32_t*>scratch
        cdef const int32_t* starts = NULL
        for row in range(first, last):
            plane, line = row // per_plane, row % per_plane
            if row == first or line == 0:
                starts = self.starts_of(plane)
                for i in range(count):
                    columns[i] = self.start(starts, 2, i)
            self.rows.pick(
                self.out.address(row * count), <int64_t*>self.indices.address(row * count),
                self.source.address(plane * self.positions),
                self.row_corner(starts, line // self.counts[1], line % self.counts[1]), columns, count, self.places,
                self.shape, scratch + padded_bytes(4 * (count + MOST_LANES)))

    cdef void gather_row(self, int64_t row, int32_t* corners) noexcept nogil:
        cdef int64_t lanes = self.lanes, columns = self.counts[2], count = columns * lanes, lane, column, corner
        cdef int64_t sample = row // (self.counts[0] * self.counts[1]), farthest = self.places - 1
        cdef int64_t layer = row // self.counts[1] % self.counts[0], line = row % self.counts[1]
        cdef const int32_t* starts
        for lane in range(lanes):
            starts = self.starts_of(sample * lanes + lane)
            corner = self.row_corner(starts, layer, line)
            starts += self.counts[0] + self.counts[1]
            for column in range(columns):
                corners[column * lanes + lane] = corner + max(min(<int64_t>starts[column], farthest), 0)
        memset(corners + count, 0, MOST_LANES * sizeof(int32_t))
        self.rows.gather(
            self.out.address(row * count), <int64_t*>self.indices.address(row * count),
            self.source.address(sample * self.positions * lanes), corners, count, self.shape)


cdef void scatter_sample(Planes job, int64_t sample, real* scratch) noexcept nogil:
    cdef int64_t lanes = job.lanes, size = job.positions * lanes, outputs = job.outputs * lanes, done = 0, count, i
    cdef int64_t lane = 0, index, positions = job.positions
    cdef ElementType precision = FLOAT64 if real is double else FLOAT32
    cdef real* totals = <real*>job.out.target(
        sample * size, size, <uint8_t*>scratch + padded_bytes(RUN * 8), precision)
    cdef const int64_t* indices = <const int64_t*>job.indices.address(sample * outputs)
    cdef const real* grad
    memset(totals, 0, size * sizeof(real))
    while done < outputs:
        count = min(<int64_t>RUN, outputs - done)
        grad = <const real*>job.source.fetch(sample * outputs + done, count, scratch, precision)
        for i in range(count):
            index = indices[done + i]
            if 0 <= index < positions:
                totals[index * lanes + lane] += grad[i]
            lane = lane + 1 if lane + 1 < lanes else 0
        done += count
    job.out.write(sample * size, size, totals, precision)
