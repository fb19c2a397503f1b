# Sums over a sliding window along one axis of a packed block.

from libc.stdint cimport int64_t

from fastnn._cpu.team cimport ceil_div

ctypedef long double extended

ctypedef fused real:
    float
    double
    extended


cdef extern from "long_window_rows.hpp" namespace "fastnn" nogil:
    const int MOST_TAPS
    const int64_t ENDLESS
    cdef struct Windows:
        const void* centre
        int64_t stride
        int before, after
        bint square
        int64_t period, place
        bint boxed
    bint suits_boxes(int64_t rows, int64_t width, int64_t reach)
    void store_sums[T](T* to, const Windows& w, int64_t count)
    void pad_slabs[T](T* to, int64_t pitch, int64_t lead, const T* values, int64_t count, int64_t slabs, bint square)
    void sum_slabs[T](
        T* to, int64_t count, const T* values, int64_t pitch, int64_t slabs, int64_t stride, int taps, bint add
    )

cdef enum:
    WIDE_ROW = 256  # elements that make a call for each row at an edge worth its while
    PADDED_BATCH = 2048  # elements of short slabs that are padded together
    RADIX = 8

# A block is `slabs` of `rows` rows, `pitch` apart, of `width` elements. Each slab gives `kept` rows of sums,
# numbered in C order: row i sums the rows from first + i - before to first + i + after, as far as they exist.
cdef struct Slide:
    const void* values
    int64_t slabs, rows, pitch, width
    int64_t first, kept, before, after
    bint square  # the values before they are summed
    bint boxed  # the window is a square: it also slides along the rows, which must be whole and narrow


cdef inline bint is_short(int64_t halo) noexcept nogil:
    return halo < MOST_TAPS


cdef inline int64_t margin_for(int64_t width) noexcept nogil:
    """Elements on either side of a block that must exist, unless its rows are wide or lie apart."""
    return MOST_TAPS * min(width, <int64_t>WIDE_ROW)


cdef inline int64_t take(Windows* w, const Slide* s, int64_t index, int64_t count, int size) noexcept nogil:
    """Describes those of `count` sums of a short window, from `index` on, that are alike, and counts them.

    `size` is an element's.
    """
    cdef int64_t kept = s.kept * s.width, slab = index // kept, place = index % kept + s.first * s.width
    cdef const char* values = <const char*>s.values + slab * s.rows * s.pitch * size
    if s.width < WIDE_ROW and s.pitch == s.width:
        w[0] = Windows(values + place * size, s.width, s.before, s.after, s.square, s.rows * s.width, place, s.boxed)
        if s.boxed:
            count -= count % s.width
        if s.kept == s.rows and place == 0 and count > kept:
            return count - count % kept
        return min(count, kept - index % kept)

    # A wide row at an edge just has fewer taps, and all those between the edges are a single run.
    cdef int64_t row = place // s.width, column = place % s.width, alike = 1
    values += (row * s.pitch + column) * size
    w[0] = Windows(
        values, s.pitch, min(s.before, row), min(s.after, s.rows - 1 - row), s.square, ENDLESS, ENDLESS // 2, False)
    if s.pitch == s.width and w.before + w.after == s.before + s.after:
        alike = min(s.first + s.kept, s.rows - s.after) - row
    return min(count, alike * s.width - column)


cdef inline void slide(real* to, Slide* s, real* padded) noexcept nogil:
    """Makes the sums, and leaves `s` a window of one element over them."""
    cdef Windows w
    cdef int64_t done = 0, total = s.slabs * s.kept * s.width, count
    if is_short(s.before + s.after):
        while done < total:
            count = take(&w, s, done, total - done, sizeof(real))
            store_sums(to + done, w, count)
            done += count
    else:
        slide_far(to, s, padded)
    s[0] = Slide(to, 1, 1, total, total, 0, 1, 0, 0, False, False)


cdef inline void slide_far(real* to, const Slide* s, real* padded) noexcept nogil:
    """With zeros round each slab, every element has the same taps.

    `padded` has room for PADDED_BATCH elements or one slab of kept + before + after rows, whichever is more.
    """
    cdef const real* values = <const real*>s.values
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
            sum_slabs(padded, valid, <const real*>padded, 0, 1, stride, RADIX, False)
            taps //= RADIX
            stride *= RADIX
        sum_slabs(to + first * kept, kept, padded, pitch, slabs, stride, taps, started)
