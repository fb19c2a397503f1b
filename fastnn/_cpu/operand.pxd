from libc.stdint cimport int64_t, uint8_t


cdef extern from "element_type.hpp" namespace "fastnn" nogil:
    cdef enum ElementType:
        BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64
        FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, EXTENDED
    int size_of(ElementType type)

cdef enum:
    MAX_RANK = 65  # NumPy's limit, and one for the parts of a complex number


cdef class Strides:
    cdef int rank
    cdef int64_t origin
    cdef int64_t length[MAX_RANK]
    cdef int64_t step[MAX_RANK]


cdef class Operand:
    cdef const uint8_t[::1] memory
    cdef ElementType type
    cdef int64_t size, itemsize
    cdef bint dense
    cdef Strides strides  # None if it is dense

    cdef int view(self, array, ElementType type) except -1
    cdef void convert(
        self, void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    ) noexcept nogil
    cdef void* address(self, int64_t offset) noexcept nogil
    cdef const void* hint(self, int64_t offset) noexcept nogil
    cdef bint holds(self, ElementType type) noexcept nogil
    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil
    cdef void write(self, int64_t offset, int64_t count, const void* values, ElementType type) noexcept nogil
    cdef const void* fetch(self, int64_t offset, int64_t count, void* buffer, ElementType type) noexcept nogil
    cdef const void* fetch_via(
        self, ElementType via, int64_t offset, int64_t count, void* buffer, ElementType type
    ) noexcept nogil
    cdef void* target(self, int64_t offset, void* buffer, ElementType type) noexcept nogil
    cdef void copy_strided(self, int64_t offset, int64_t count, uint8_t* packed, bint inwards) noexcept nogil
