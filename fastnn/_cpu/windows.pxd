# Sums over a sliding window along one axis of a packed block.

from libc.stdint cimport int64_t

from fastnn._cpu.team cimport ceil_div, round_up

ctypedef long double extended

ctypedef fused real:
    float
    double
    extended


cdef extern from "window_rows.hpp" namespace "fastnn" nogil:
    const int MOST_TAPS, GROUP, VECTOR_BYTES
    cdef struct Windows:
        const void* first
        int64_t stride, length, pitch
        int taps
        bint square
    void sum_taps[T](T* to, const T* values, int64_t count, int64_t stride, int taps, bint square)
    void pad_slabs[T](T* to, int64_t pitch, int64_t lead, const T* values, int64_t count, int64_t slabs, bint square)
    void sum_slabs[T](
        T* to, int64_t count, const T* values, int64_t pitch, int64_t slabs, int64_t stride, int taps, bint add
    )

cdef enum:
    LONG_ROW = 32  # elements that make a call for each row worth its while
    LAZY_ROW = 256  # and a visit from whatever uses the sums
    PADDED_BATCH = 2048  # elements of short slabs that are padded together
    RADIX = 8

# A block is `slabs` of `rows` rows, `pitch` apart, of `width` elements. Each slab gives `kept` rows:
# row i sums its rows from first + i - before to first + i + after, as far as they exist.
cdef struct Slide:
    int64_t slabs, rows, pitch, width
    int64_t first, kept, before, after
    bint square  # the values before they are summed

# The sums of a block, numbered in C order, which may have yet to be made.
cdef struct Pending:
    Slide s
    bint across  # so each row has its own taps, and `windows` only says where the values start
    Windows windows


cdef inline bint sums_in_place(int64_t width, int64_t taps) noexcept nogil:
    """Whether rows are read where they lie. If not, their pitch must be their width."""
    return width >= LONG_ROW and taps <= MOST_TAPS


cdef inline void slide(real* to, const real* values, const Slide* s, real* padded) noexcept nogil:
    """`padded` has room for PADDED_BATCH elements or one slab of kept + before + after rows, whichever is more."""
    if sums_in_place(s.width, s.before + s.after + 1):
        slide_across(to, values, s)
    else:
        slide_along(to, values, s, padded)


cdef inline void postpone(Pending* sums, real* to, const real* values, const Slide* s, real* padded) noexcept nogil:
    """Like `slide`, but where it is quicker, leaves the additions to whatever uses the sums.

    `padded` has room for twice the sums as well.
    """
    cdef int64_t kept = s.kept * s.width, taps = s.before + s.after + 1, pitch = kept + (taps - 1) * s.width
    cdef int64_t lanes = VECTOR_BYTES // sizeof(real), group = GROUP * lanes, lead = (s.before - s.first) * s.width
    cdef bint is_thrifty = kept >= group and 3 * round_up(kept, group) <= 4 * kept and pitch + 2 * lanes <= 2 * kept
    sums.s, sums.across = s[0], s.width >= LAZY_ROW and taps <= MOST_TAPS
    if sums.across:
        sums.windows.first = values
    elif s.width < LONG_ROW and taps <= MOST_TAPS and is_thrifty:
        pitch = round_up(pitch, lanes)
        padded += round_up(lead, lanes) - lead  # so that the values are stored aligned
        pad_slabs(padded, pitch, lead, values, s.rows * s.width, s.slabs, s.square)
        sums.windows = Windows(padded, s.width, kept, pitch, taps, False)
    else:
        slide(to, values, s, padded)
        sums.windows = Windows(to, 0, s.slabs * kept, 0, 1, False)


cdef inline int64_t take(Windows* w, const Pending* sums, int64_t index, int64_t count, int size) noexcept nogil:
    """Describes those of `count` sums from `index` on that are alike, and counts them. `size` is an element's."""
    cdef int64_t row, column
    if sums.across:
        row, column = index // sums.s.width, index % sums.s.width
        describe_rows(w, sums.windows.first, &sums.s, row // sums.s.kept, row % sums.s.kept, size)
        w.length -= column
        w.first = <const char*>w.first + column * size
    else:
        w[0] = sums.windows
        row, column = index // w.length, index % w.length
        w.first = <const char*>w.first + (row * w.pitch + column) * size
        if column == 0 and count >= w.length:
            return count - count % w.length
        w.length -= column
    w.length = min(w.length, count)
    return w.length


cdef inline void describe_rows(
    Windows* w, const void* values, const Slide* s, int64_t slab, int64_t kept_row, int size,
) noexcept nogil:
    """Long rows: one at an edge just has fewer taps, and all those between the edges are a single run."""
    cdef int64_t row = s.first + kept_row, alike = 1
    cdef int64_t top = max(row - s.before, 0), bottom = min(row + s.after, s.rows - 1)
    if s.pitch == s.width and bottom - top == s.before + s.after:
        alike = min(s.first + s.kept, s.rows - s.after) - row
    values = <const char*>values + (slab * s.rows + top) * s.pitch * size
    w[0] = Windows(values, s.pitch, alike * s.width, 0, bottom - top + 1, s.square)


cdef inline void slide_across(real* to, const real* values, const Slide* s) noexcept nogil:
    cdef Windows w
    cdef int64_t slab, row
    for slab in range(s.slabs):
        row = 0
        while row < s.kept:
            describe_rows(&w, values, s, slab, row, sizeof(real))
            sum_taps(to, <const real*>w.first, w.length, w.stride, w.taps, w.square)
            to += w.length
            row += w.length // s.width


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
