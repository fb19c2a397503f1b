# Typed memoryviews of an engine's buffers and of the arrays' rows. They have no owner, so making, slicing and dropping
# one counts no reference and needs no GIL. Each of those copies 200 bytes, so it is for a tile and not for a short row.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from fastnn._cpu.runtime.threads cimport Scratch, padded_bytes
from fastnn._cpu.tiles.operand cimport ElementType, Operand


cdef extern from "Python.h" nogil:
    void* item_of "PyTuple_GET_ITEM"(tuple items, Py_ssize_t number)

ctypedef uint8_t[:, :, ::1] Bytes  # rows of elements whose type an engine does not know, by (row, element, byte)

ctypedef fused item:
    uint8_t
    int32_t
    int64_t
    uint64_t
    float
    double


cdef inline item[::1] run_at(item* first, int64_t length) noexcept nogil:
    cdef item[::1] run = None
    run._data = <char*>first
    run.shape[0], run.strides[0] = length, sizeof(item)
    return run


cdef inline item[:, ::1] rows_at(item* first, int64_t rows, int64_t length, int64_t pitch_bytes) noexcept nogil:
    cdef item[:, ::1] tile = None
    tile._data = <char*>first
    tile.shape[0], tile.strides[0] = rows, pitch_bytes
    tile.shape[1], tile.strides[1] = length, sizeof(item)
    tile.suboffsets[0] = tile.suboffsets[1] = -1  # else a slice of both axes would start in column 0
    return tile


cdef inline item[:, ::1] as_rows(item[::1] run, int64_t rows, int64_t length) noexcept nogil:
    """The start of a run, as packed rows. A build that checks bounds checks that they fit."""
    return rows_at(&run[rows * length - 1] - (rows * length - 1), rows, length, length * sizeof(item))


cdef inline item[::1] take(Scratch* scratch, item* like, int64_t length) noexcept nogil:
    """The next buffer of a thread's scratch, of the type of `like`. It takes the `padded_bytes` of its size."""
    cdef item* first = <item*>scratch.next
    length = min(length, (scratch.end - scratch.next) // <int64_t>sizeof(item))
    scratch.next += padded_bytes(length * sizeof(item))
    return run_at(first, length)


cdef inline Bytes table_at(void* first, int64_t rows, int64_t length, int64_t itemsize) noexcept nogil:
    cdef Bytes table = None
    table._data = <char*>first
    table.shape[0], table.shape[1], table.shape[2] = rows, length, itemsize
    table.strides[0], table.strides[1], table.strides[2] = length * itemsize, itemsize, 1
    return table


cdef inline Bytes take_table(Scratch* scratch, int64_t rows, int64_t length, int64_t itemsize) noexcept nogil:
    cdef uint8_t* first = scratch.next
    scratch.next += padded_bytes(rows * length * itemsize)
    return table_at(first, rows if scratch.next <= scratch.end else 0, length, itemsize)


cdef inline item[::1] fetch(Operand array, int64_t offset, item[::1] buffer, ElementType type) noexcept nogil:
    """As many elements as the buffer holds: where they lie if that is possible, and else in the buffer."""
    return run_at(<item*>array.fetch(offset, buffer.shape[0], &buffer[0], type), buffer.shape[0])


cdef inline item[::1] target(Operand array, int64_t offset, item[::1] buffer, ElementType type) noexcept nogil:
    """Where to compute as many elements as the buffer holds, which then go to `write`."""
    return run_at(<item*>array.target(offset, buffer.shape[0], &buffer[0], type), buffer.shape[0])


cdef inline void write(Operand array, int64_t offset, item[::1] values, ElementType type) noexcept nogil:
    array.write(offset, values.shape[0], &values[0], type)
