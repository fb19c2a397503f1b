from libc.stdint cimport int64_t, uint8_t


cdef class Job:
    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil
    cdef int run(self, int64_t tasks, int64_t cost, int64_t scratch_bytes, int64_t input_bytes) except -1


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int64_t round_up(int64_t a, int64_t multiple) noexcept nogil:
    return ceil_div(a, multiple) * multiple


cdef inline int64_t padded_bytes(int64_t size) noexcept nogil:
    """The room for a buffer in scratch: whole cache lines, and one more for vectors that overshoot."""
    return round_up(size, 64) + 64
