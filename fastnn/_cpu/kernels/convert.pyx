"""Operands that copy and convert with this instruction set."""

from libc.stdint cimport int64_t

from fastnn._cpu.tiles.operand cimport ElementType, Operand, Strides


cdef extern from "convert.hpp" namespace "fastnn" nogil:
    const int VECTOR_BYTES
    void convert(void* to, ElementType to_type, const void* values, ElementType type, int64_t count)

cdef extern from "strided.hpp" namespace "fastnn" nogil:
    void copy_strided(void* packed, void* origin, const Strides&, int64_t offset, int64_t count, int size, bint packing)

vector_bytes = VECTOR_BYTES


def operand(ElementType type):
    cdef Operand made = Operand(type)
    made.convert, made.copy_strided = convert, copy_strided
    return made
