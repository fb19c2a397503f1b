"""Operands that copy and convert with this instruction set."""

cimport cython
from libc.stdint cimport int64_t

from fastnn._cpu.tiles.operand cimport ElementType, Operand, Strides


cdef extern from "convert.hpp" nogil:
    const int VECTOR_BYTES "fastnn::VECTOR_BYTES"
    void convert_row "fastnn::convert"(
        void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    )

cdef extern from "strided.hpp" namespace "fastnn" nogil:
    void copy_strided(void* packed, void* origin, const Strides&, int64_t offset, int64_t count, int size, bint packing)


@cython.no_gc
@cython.final
cdef class ConvertingOperand(Operand):
    cdef void convert(
        self, void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    ) noexcept nogil:
        convert_row(to, to_type, values, type, count)

    cdef void copy(self, int64_t offset, int64_t count, void* packed, bint packing) noexcept nogil:
        copy_strided(packed, self.origin, self.strides, offset, count, self.itemsize, packing)


operand = ConvertingOperand
vector_bytes = VECTOR_BYTES
