from libc.stdint cimport int64_t, uint8_t


cdef extern from "types.hpp" namespace "fastnn" nogil:
    cdef enum ElementType:
        BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64
        FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, EXTENDED
    int size_of(ElementType type)

cdef extern from "strides.hpp" namespace "fastnn" nogil:
    enum: MAX_RANK
    cdef cppclass Strides:
        int rank, swapped
        int64_t length[MAX_RANK]
        int64_t step[MAX_RANK]
        void clear(int64_t itemsize)
        void add_outer(int64_t length, int64_t step)
        int64_t position_of(int64_t number)

# An array's axes as they are, outermost first.
cdef struct Memory:
    uint8_t* data
    int rank
    int64_t itemsize
    bint is_aligned, is_swapped
    int64_t lengths[MAX_RANK]
    int64_t steps[MAX_RANK]

cdef int memory_of(Memory* to, array) except -1

# Rows of adjacent elements that can be used where they lie.
cdef struct Rows:
    uint8_t* first
    int64_t pitch  # in bytes
    int64_t count


cdef class Operand:
    cdef uint8_t* origin  # of the first element
    cdef uint8_t* end  # of the highest
    cdef ElementType type
    cdef int64_t size, itemsize
    cdef bint has_rows  # its innermost axis is contiguous, aligned and in native byte order
    cdef bint dense  # and it has no other
    cdef Strides strides
    # An instruction set's `convert` module supplies these two.
    cdef void (*convert)(void* to, ElementType, const void* values, ElementType, int64_t count) noexcept nogil
    cdef void (*copy_strided)(void*, void*, const Strides&, int64_t, int64_t, int size, bint packing) noexcept nogil

    cdef int view(self, array) except -1
    cdef void view_memory(self, const Memory* memory, uint8_t* data) noexcept nogil
    cdef void copy(self, int64_t offset, int64_t count, void* packed, bint packing) noexcept nogil
    cdef void* address(self, int64_t offset) noexcept nogil
    cdef Rows rows(
        self, int64_t offset, int64_t length, int64_t pitch, int64_t count, ElementType type, int64_t beyond
    ) noexcept nogil
    cdef void* direct(self, int64_t offset, int64_t count, ElementType type, int64_t beyond) noexcept nogil
    cdef void read(self, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil
    cdef Rows read_rows(
        self, int64_t offset, int64_t length, int64_t pitch, int64_t count, void* to, ElementType type
    ) noexcept nogil
    cdef void read_via(self, ElementType via, int64_t offset, int64_t count, void* to, ElementType type) noexcept nogil
    cdef void write(self, int64_t offset, int64_t count, const void* values, ElementType type) noexcept nogil
    cdef const void* fetch(self, int64_t offset, int64_t count, void* buffer, ElementType type) noexcept nogil
    cdef void* target(self, int64_t offset, int64_t count, void* buffer, ElementType type) noexcept nogil
