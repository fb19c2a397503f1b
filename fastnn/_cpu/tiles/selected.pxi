# An array as a mask and `skipna` leave it. It is made run by run, in a buffer, and the mask is never expanded.

cdef extern from "select_rows.hpp" namespace "fastnn" nogil:
    cdef struct Replacements:
        uint64_t left_out, imaginary
        bint skips_nan
    void select_row(void* to, const void* values, const uint8_t* keep, int64_t count, ElementType type, Replacements)
    void flag_missing(int64_t* to, const uint8_t* keep, int64_t count)

cdef enum:
    SELECTED_RUN = 512  # elements at a time
    SELECTED_PARTS = 2 * SELECTED_RUN


cdef int64_t mark_of(int64_t itemsize) noexcept:
    """The highest NaN, which stands for a missing value."""
    return INT32_MAX if itemsize == 4 else INT64_MAX


cdef int64_t largest_present(int64_t itemsize, bint skipna, bint has_gaps) noexcept:
    if skipna:
        return 0x7F800000 if itemsize == 4 else <int64_t>0x7FF << 52  # inf
    return mark_of(itemsize) - has_gaps


cdef Selected selected(Operand x, Operand mask, const Reducer* reducer, bint skipna, int parts):
    cdef Selected source = Selected(reducer.source)
    cdef uint64_t gap = mark_of(source.itemsize) if reducer.gaps == MARKS else reducer.neutral
    source.x, source.mask, source.parts = x, mask, parts
    source.replacements = Replacements(gap, gap if parts == 2 else 0, skipna)
    return source


@cython.final
@cython.no_gc
cdef class Selected(Operand):
    """It has no rows that could be used where they lie, so `read` is all there is to it."""

    cdef Operand x, mask
    cdef Replacements replacements
    cdef int parts  # 2 if x holds those of complex numbers, which count or are left out together
    cdef int64_t flags  # as in Selection

    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil:
        cdef uint8_t keep_buffer[SELECTED_RUN]
        cdef double pairs[SELECTED_PARTS]
        cdef const uint8_t* keep = NULL
        cdef uint8_t* place = <uint8_t*>to
        cdef int64_t first, numbers, n, odd, shift = self.parts - 1
        while count:
            first, odd = offset >> shift, offset & shift
            numbers = min(<int64_t>SELECTED_RUN, (odd + count + shift) >> shift)
            n = min((numbers << shift) - odd, count)
            if self.mask is not None:
                keep = <const uint8_t*>self.mask.fetch(first, numbers, keep_buffer, BOOL)
            if shift:
                select_row(
                    pairs, self.x.fetch(2 * first, 2 * numbers, pairs, type), keep, numbers,
                    COMPLEX64 if self.itemsize == 4 else COMPLEX128, self.replacements)
                memcpy(place, <uint8_t*>pairs + odd * self.itemsize, n * self.itemsize)
            else:
                select_row(place, self.x.fetch(offset, n, place, type), keep, n, type, self.replacements)
            if self.flags:
                flag_missing(<int64_t*>(place + self.flags), keep, n)
            offset, count, place = offset + n, count - n, place + n * self.itemsize
