# The window engine's tiles. A thread's scratch is a memoryview. A box in it is seen along one of its axes,
# as [field, line, position, column]: the axes before that one make the lines, and those after it the columns.

from libc.stdint cimport int64_t

from fastnn._cpu.runtime.threads cimport Scratch
from fastnn._cpu.tiles.boxes cimport Box, locate, run_length, stride_of, volume, volume_between
from fastnn._cpu.tiles.operand cimport ElementType, Operand, Rows, size_of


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


cdef inline real[:, :, :, ::1] shaped(
    real[::1] scratch, Span buffer, int64_t lines, int64_t positions, int64_t columns
) noexcept nogil:
    """A build that checks bounds checks that it fits the buffer."""
    cdef int64_t last = (buffer.fields - 1) * buffer.length + lines * positions * columns - 1, size = sizeof(real)
    cdef real[:, :, :, ::1] tile = None
    tile._data = <char*>(&scratch[buffer.start:buffer.start + buffer.fields * buffer.length][last] - last)
    tile.shape[0], tile.shape[1], tile.shape[2], tile.shape[3] = buffer.fields, lines, positions, columns
    tile.strides[0], tile.strides[1] = buffer.length * size, positions * columns * size
    tile.strides[2], tile.strides[3] = columns * size, size
    tile.suboffsets[0] = tile.suboffsets[1] = tile.suboffsets[2] = tile.suboffsets[3] = -1
    return tile


cdef inline real[:, :, :, ::1] flat(real[::1] scratch, Span buffer) noexcept nogil:
    return shaped(scratch, buffer, 1, 1, buffer.length)


cdef inline real[:, :, :, ::1] packed(real[::1] scratch, Span buffer, const Box* box, int axis) noexcept nogil:
    return shaped(scratch, buffer, volume_between(box, 0, axis), box.extent[axis], stride_of(box, axis))


cdef inline View as_view(real[:, :, :, ::1] tile) noexcept nogil:
    """As the row loops take it."""
    cdef int64_t size = sizeof(real)
    return View(
        &tile[0, 0, 0, 0], 0, tile.shape[1], tile.shape[2], tile.shape[3],
        tile.strides[0] // size, tile.strides[1] // size, tile.strides[2] // size)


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


cdef inline real[:, :, :, ::1] slice_of(
    real[::1] scratch, Span buffer, const Box* around, const Box* box, int axis
) noexcept nogil:
    cdef int64_t offset = locate(box, 0, around), position = box.start[axis] - around.start[axis]
    cdef int64_t line = offset // volume_between(around, axis, box.rank), column = offset % stride_of(around, axis)
    cdef int64_t lines = volume_between(box, 0, axis), positions = box.extent[axis], columns = stride_of(box, axis)
    cdef real[:, :, :, ::1] whole = packed(scratch, buffer, around, axis)
    return whole[:, line:line + lines, position:position + positions, column:column + columns]


cdef inline void copy_part(
    real[:, :, :, ::1] to, const Box* to_box, real[:, :, :, ::1] source, const Box* source_box, const Box* part
) noexcept nogil:
    cdef int64_t length = min(run_length(part, to_box), run_length(part, source_box)), run, field, i, to_start, start
    for run in range(volume(part) // length):
        to_start, start = locate(part, run * length, to_box), locate(part, run * length, source_box)
        for field in range(to.shape[0]):
            for i in range(length):
                to[field, 0, 0, to_start + i] = source[field, 0, 0, start + i]


cdef inline View in_place(Operand array, const Box* whole, const Box* box, int axis, ElementType type) noexcept nogil:
    """A box where it lies in an array. It has no data if it cannot be used there."""
    cdef View tile = View(
        NULL, 0, volume_between(box, 0, axis), box.extent[axis], stride_of(box, axis),
        0, volume_between(whole, axis, box.rank), stride_of(whole, axis))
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


cdef inline void read_runs(
    Operand array, const Box* whole, const Box* box, real[::1] to, ElementType via, ElementType type
) noexcept nogil:
    """The type may be narrower than the buffer's."""
    cdef int64_t length = run_length(box, whole), run
    cdef char* first = <char*>(&to[volume(box) - 1] - (volume(box) - 1))
    for run in range(volume(box) // length):
        array.read_via(via, locate(box, run * length, whole), length, first + run * length * size_of(type), type)
