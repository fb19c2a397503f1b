"""Local response normalisation and its gradient.

Short windows on one axis, or on two neighbours, are computed in strips; all others in boxes. Either starts in the
narrowest precision that the dtypes allow. If finite values take that out of its range, boxes repair the results that
it has marked, in the next wider one.
"""

cimport cython
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, ceil_div, padded_bytes, round_up
from fastnn._cpu.tiles.boxes cimport (
    Box, Run, copy_box, count_tiles, even_extent, find_tile, locate, next_run, run_length, stride_of, volume,
    volume_between,
)
from fastnn._cpu.tiles.lrn_steps cimport (
    GROUP, MOST_TAPS, Across, Along, Norm, Plane, Planes, Slide, Step, Steps, find_steps, has_left_range, margin_of,
    strip_bytes,
)
from fastnn._cpu.tiles.operand cimport EXTENDED, FLOAT16, FLOAT64, MAX_RANK, ElementType, Operand, Rows, size_of


def lrn(plan, Operand x, Operand out):
    return Lrn(plan, x, None, out)


def lrn_grad(plan, Operand x, Operand grad, Operand out):
    return Lrn(plan, x, grad, out)


cdef class Attempt(Job):
    """The work in one precision."""

    cdef Operand x, grad, out
    cdef Norm norm
    cdef Steps steps
    cdef int64_t work_size, stored_size  # of an element in a buffer, and in an array as the steps see it
    cdef bint has_marked  # any thread may set it
    cdef Attempt wider  # which repairs what this one has marked

    cdef int begin(self, plan, Lrn call, ElementType precision, ElementType held) except -1:
        self.x, self.grad, self.out = call.x, call.grad, call.out
        self.norm = Norm(plan.scale, plan.bias, plan.beta, precision, self.grad is not None)
        self.steps = find_steps(precision, held)
        self.work_size, self.stored_size = size_of(precision), size_of(self.steps.stored)
        return 0

    cdef bint compute_and_repair(self) noexcept nogil:
        self.has_marked = False
        return self.compute() and (not self.has_marked or self.wider.compute_and_repair())


include "../tiles/lrn_strips.pxi"
include "../tiles/lrn_boxes.pxi"


@cython.final
cdef class Lrn(Job):
    cdef Operand x, grad, out
    cdef Attempt first

    def __cinit__(self, plan, Operand x, Operand grad, Operand out):
        self.x, self.grad, self.out = x, grad, out
        layout = strip_layout(plan.axes) if plan.precisions[0] != EXTENDED else None
        cdef Strips strips = Strips(plan, self, layout) if layout else None
        cdef bint fits = strips is not None and strips.scratch_bytes <= ARENA_BYTES
        self.first = strips if fits else Boxes(plan, self, plan.precisions[0], False)
        self.scratch_bytes = self.first.scratch_bytes
        cdef Attempt attempt = self.first
        for precision in plan.precisions[1:]:
            attempt.wider = Boxes(plan, self, precision, True)
            attempt = attempt.wider

    cdef bint compute(self) noexcept nogil:
        return self.first.compute_and_repair()
