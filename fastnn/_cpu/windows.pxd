# Sums over a sliding window along one axis of a packed block.

from libc.stdint cimport int64_t

from fastnn._cpu.team cimport ceil_div

ctypedef long double extended

ctypedef fused real:
    float
    double
    extended


cdef extern from "window_rows.hpp" namespace "fastnn" nogil:
    const int MOST_TAPS
    void sum_taps[T](T* to, const T* values, int64_t count, int64_t stride, int taps, bint square)
    void pad_slabs[T](T* to, int64_t pitch, int64_t lead, const T* values, int64_t count, int64_t slabs, bint square)
    void sum_slabs[T](
        T* to, int64_t count, const T* values, int64_t pitch, int64_t slabs, int64_t stride, int taps, bint add
    )

cdef enum:
    LONG_ROW = 32  # elements that make a call for each row worth its while
    PADDED_BATCH = 2048  # elements of short slabs that are padded together
    RADIX = 8

# A block is `slabs` of `rows` rows, `pitch` apart, of `width` elements. Each slab gives `kept` rows:
# row i sums its rows from first + i - before to first + i + after, as far as they exist.
cdef struct Slide:
    int64_t slabs, rows, pitch, width
    int64_t first, kept, before, after
    bint square  # the values before they are summed


cdef inline bint sums_in_place(int64_t width, int64_t taps) noexcept nogil:
    """Whether rows are read where they lie. If not, their pitch must be their width."""
    return width >= LONG_ROW and taps <= MOST_TAPS


cdef inline void slide(real* to, const real* values, const Slide* s, real* padded) noexcept nogil:
    """`padded` has room for PADDED_BATCH elements or one slab of kept + before + after rows, whichever is more."""
    if sums_in_place(s.width, s.before + s.after + 1):
        slide_across(to, values, s)
    else:
        slide_along(to, values, s, padded)


cdef inline void slide_across(real* to, const real* values, const Slide* s) noexcept nogil:
    """Long rows: one at an edge just has fewer taps, and all those between the edges are a single run."""
    cdef int64_t slab, row, top, bottom, alike, end = s.first + s.kept
    for slab in range(s.slabs):
        row = s.first
        while row < end:
            top, bottom = max(row - s.before, 0), min(row + s.after, s.rows - 1)
            alike = 1
            if s.pitch == s.width and bottom - top == s.before + s.after:
                alike = min(end, s.rows - s.after) - row
            sum_taps(to, values + (slab * s.rows + top) * s.pitch, alike * s.width, s.pitch, bottom - top + 1, s.square)
            to += alike * s.width
            row += alike


cdef inline void slide_along(real* to, const real* values, const Slide* s, real* padded) noexcept nogil:
    """Short rows or long windows: with zeros round each slab, every element has the same taps."""
    cdef int64_t pitch = (s.kept + s.before + s.after) * s.width, kept = s.kept * s.width
    cdef int64_t batch = max(PADDED_BATCH // pitch, 1), first, slabs, taps, stride, valid, odd, step
    cdef bint started
    for step in range(ceil_div(s.slabs, batch)):
        first = step * batch
        slabs = min(batch, s.slabs - first)
        pad_slabs(
            padded, pitch, (s.before - s.first) * s.width, values + first * s.rows * s.width, s.rows * s.width, slabs,
            s.square
        )

        # A long window is a short one over sums of RADIX taps, plus the taps left over.
        # So time and rounding error grow with the logarithm of its size.
        taps, stride, valid, started = s.before + s.after + 1, s.width, slabs * pitch, False
        while taps > MOST_TAPS:
            odd = taps % RADIX
            if odd:
                sum_slabs(to + first * kept, kept, padded + (taps - odd) * stride, pitch, slabs, stride, odd, started)
                started = True
            valid -= (RADIX - 1) * stride
            sum_taps(padded, padded, valid, stride, RADIX, False)
            taps //= RADIX
            stride *= RADIX
        sum_slabs(to + first * kept, kept, padded, pitch, slabs, stride, taps, started)
