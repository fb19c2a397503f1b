"""Operands that convert between element types with this instruction set."""

from libc.stdint cimport int64_t

from fastnn._cpu.operand cimport ElementType, Operand


cdef extern from "convert.hpp" nogil:
    void convert_row "fastnn::convert"(
        void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    )


cdef class ConvertingOperand(Operand):
    cdef void convert(
        self, void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    ) noexcept nogil:
        convert_row(to, to_type, values, type, count)
