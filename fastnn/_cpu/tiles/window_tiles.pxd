# The window engine's tiles. A thread's scratch is a memoryview. A box in it is seen along one of its axes,
# as [field, line, position, column]: the axes before that one make the lines, and those after it the columns.

from libc.stdint cimport int64_t

from fastnn._cpu.runtime.threads cimport Scratch
from fastnn._cpu.tiles.boxes cimport Box, locate, run_length, stride_of, volume, volume_between
from fastnn._cpu.tiles.operand cimport ElementType, Operand, Rows


cdef extern from "window_rows.hpp" namespace "fastnn" nogil:
    enum: NARROW
    cdef struct Extended:
        double mantissa
    cdef struct View:
        void* data
        int64_t start, lines, positions, columns, field_step, line_step, position_step

ctypedef fused real:
    float
    double
    Extended

# A buffer's part of the scratch: so many fields of this length, one after the other.
cdef struct Span:
    int64_t start, length, fields


cdef inline real[::1] typed(Scratch memory, real* like) noexcept nogil:
    cdef real[::1] view = None
    view._data = <char*>memory.next
    view.shape[0], view.strides[0], view.suboffsets[0] = (memory.end - memory.next) // sizeof(real), sizeof(real), -1
    return view


cdef inline real* holding(real[::1] scratch, Span buffer, const Box* box) noexcept nogil:
    """The start of a buffer. A build that checks bounds checks that the box fits."""
    cdef int64_t last = (buffer.fields - 1) * buffer.length + volume(box) - 1
    return &scratch[buffer.start:buffer.start + buffer.fields * buffer.length][last] - last


cdef inline bint is_slice(const Box* box, const Box* around, int axis) noexcept nogil:
    """Whether a box lies in another, with adjacent lines and adjacent columns."""
    cdef int64_t start
    cdef int other, first
    for other in range(box.rank):
        start, first = box.start[other] - around.start[other], axis + 1 if other > axis else 0
        if start < 0 or start + box.extent[other] > around.extent[other]:
            return False
        if other != axis and box.extent[other] < around.extent[other] and volume_between(box, first, other) > 1:
            return False
    return True


cdef inline View view_of(void* data, int64_t start, const Box* box, const Box* around, int axis) noexcept nogil:
    return View(
        data, start, volume_between(box, 0, axis), box.extent[axis], stride_of(box, axis),
        0, stride_of(around, axis - 1), stride_of(around, axis))


cdef inline View slice_of(real[::1] scratch, Span buffer, const Box* box, const Box* around, int axis) noexcept nogil:
    cdef View tile = view_of(holding(scratch, buffer, around), locate(box, 0, around), box, around, axis)
    tile.field_step = buffer.length
    return tile


cdef inline View packed(real[::1] scratch, Span buffer, const Box* box, int axis) noexcept nogil:
    return slice_of(scratch, buffer, box, box, axis)


cdef inline View between(View tile, int64_t start, int64_t stop) noexcept nogil:
    tile.start, tile.positions = tile.start + start * tile.position_step, stop - start
    return tile


cdef inline void copy_part(
    const Box* part, real[::1] to, Span to_buffer, const Box* to_box, real[::1] source, Span buffer, const Box* box
) noexcept nogil:
    cdef int64_t length = min(run_length(part, to_box), run_length(part, box)), run, field, to_start, start, i
    for run in range(volume(part) // length):
        for field in range(buffer.fields):
            to_start = to_buffer.start + field * to_buffer.length + locate(part, run * length, to_box)
            start = buffer.start + field * buffer.length + locate(part, run * length, box)
            for i in range(length):
                to[to_start + i] = source[start + i]


cdef inline View in_place(Operand array, const Box* whole, const Box* box, int axis, ElementType type) noexcept nogil:
    """A box where it lies in an array. It has no data if it cannot be used there."""
    cdef View tile = view_of(NULL, 0, box, whole, axis)
    cdef int64_t offset = locate(box, 0, whole), length = tile.positions * tile.columns
    cdef Rows found
    if not is_slice(box, whole, axis):
        return tile
    if array.dense and array.type == type:
        tile.data = array.address(offset)
    elif tile.columns == tile.position_step and length >= NARROW:
        found = array.rows(offset, length, tile.line_step, tile.lines, type, 0)
        tile.data = found.first if found.count == tile.lines else NULL
        tile.line_step = found.pitch // array.itemsize
    elif tile.lines == 1 and tile.columns >= NARROW:
        found = array.rows(offset, tile.columns, tile.position_step, tile.positions, type, 0)
        tile.data = found.first if found.count == tile.positions else NULL
        tile.position_step = found.pitch // array.itemsize
    return tile
