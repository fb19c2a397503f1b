# What lrn_rows.hpp offers, to both of LRN's tilings.

from libc.stdint cimport int64_t

from fastnn._cpu.tiles.operand cimport ElementType


cdef extern from "lrn_rows.hpp" namespace "fastnn" nogil:
    enum: MOST_TAPS, GROUP
    cdef struct Plane:
        void* data
        int64_t pitch, ahead
    cdef struct Across:
        Plane values
        int64_t slabs, rows, length, first, kept
        int taps
        const void* zeros
    cdef struct Planes:
        int64_t rows, length
        Plane x, grad, out, sums, own, shared
        Across across
    cdef struct Along:
        int64_t count, length, stride
        int before, after
    cdef struct Slide:
        int64_t slabs, width, lead, kept, taps
        const void* pieces[3]
        int64_t rows[3]
    cdef cppclass Norm:
        Norm()
        Norm(double scale, double bias, double beta, ElementType precision, bint is_gradient)
        bint marking
    ctypedef void (*Step "fastnn::Steps::Step")(Planes, const Norm&) noexcept nogil
    cdef struct Steps:
        ElementType stored
        int lanes
        Step normalise, split, join
        void (*square)(void* squares, Plane x, int64_t rows, int64_t length) noexcept nogil
        void (*sum_squares_across)(void* sums, Across) noexcept nogil
        void (*sum_across)(void* sums, Across) noexcept nogil
        void (*sum_along)(void* sums, void* values, Along) noexcept nogil
        void (*slide)(void* result, const Slide&, void* scratch) noexcept nogil
    Steps find_steps(ElementType precision, ElementType held)
    int64_t margin_of(const Along&)
    bint has_left_range(const Norm&)
    int64_t strip_bytes(int64_t rows, int64_t width_bytes)
