"""Operands that convert between element types with this instruction set."""

cimport cython
from libc.stdint cimport int64_t

from fastnn._cpu.operand cimport ElementType, Operand


cdef extern from "convert.hpp" nogil:
    void convert_row "fastnn::convert"(
        void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    )


@cython.no_gc
@cython.final
cdef class ConvertingOperand(Operand):
    cdef void convert(
        self, void* to, ElementType to_type, const void* values, ElementType type, int64_t count
    ) noexcept nogil:
        convert_row(to, to_type, values, type, count)


cdef Operand operand(array, ElementType type):
    cdef Operand made = ConvertingOperand.__new__(ConvertingOperand)
    made.view(array, type)
    return made


def call_kernel(kernel, plan, tuple inputs, out):
    cdef tuple types = plan.types
    kernel(plan, *[operand(inputs[i], types[i]) for i in range(len(inputs))], operand(out, types[len(inputs)]))


def call_if_dense(kernel, plan, x, out):
    """The same for one input, if that is dense and of native byte order. Returns whether it is."""
    cdef tuple types = plan.types
    cdef Operand source = operand(x, types[0])
    if not (source.dense and x.dtype.isnative):
        return False
    kernel(plan, source, operand(out, types[1]))
    return True
