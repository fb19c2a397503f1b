# Boxes: the rectangular parts of an array that windowed kernels work on, one at a time.
# A box's elements are "packed" when they lie in a buffer of their own, in C order.

from libc.stdint cimport int32_t, int64_t, uint8_t

from fastnn._cpu.tiles.operand cimport MAX_RANK, ElementType, Operand, size_of
from fastnn._cpu.runtime.threads cimport ceil_div
from fastnn._cpu.tiles.views cimport item, run_at, target

cdef struct Box:
    int rank
    int64_t start[MAX_RANK]
    int64_t extent[MAX_RANK]


cdef inline void copy_box(Box* to, const Box* box) noexcept nogil:
    cdef int axis
    to.rank = box.rank
    for axis in range(box.rank):
        to.start[axis], to.extent[axis] = box.start[axis], box.extent[axis]


cdef inline int64_t volume_between(const Box* box, int first, int last) noexcept nogil:
    cdef int64_t product = 1
    cdef int axis
    for axis in range(first, last):
        product *= box.extent[axis]
    return product


cdef inline int64_t volume(const Box* box) noexcept nogil:
    return volume_between(box, 0, box.rank)


cdef inline int64_t stride_of(const Box* box, int axis) noexcept nogil:
    return volume_between(box, axis + 1, box.rank)


cdef inline int64_t even_extent(int64_t length, int64_t most) noexcept nogil:
    """The extent that cuts `length` into the fewest pieces of at most `most`, as alike as they can be."""
    return ceil_div(length, ceil_div(length, max(most, 1)))


cdef inline int64_t count_tiles(const Box* box, const Box* shape) noexcept nogil:
    cdef int64_t product = 1
    cdef int axis
    for axis in range(box.rank):
        product *= ceil_div(box.extent[axis], shape.extent[axis])
    return product


cdef inline void find_tile(Box* tile, const Box* box, const Box* shape, int64_t number) noexcept nogil:
    """Tile `number`, in C order, of those with the extents of `shape` that cover `box`."""
    cdef int64_t across, start
    cdef int axis
    tile.rank = box.rank
    for axis in reversed(range(box.rank)):
        across = ceil_div(box.extent[axis], shape.extent[axis])
        start = number % across * shape.extent[axis]
        number //= across
        tile.start[axis], tile.extent[axis] = box.start[axis] + start, min(shape.extent[axis], box.extent[axis] - start)


cdef inline int64_t locate(const Box* box, int64_t packed, const Box* around) noexcept nogil:
    """Where element `packed` of a box stands in one around it."""
    cdef int64_t offset = 0, stride = 1
    cdef int axis
    for axis in reversed(range(box.rank)):
        offset += (box.start[axis] - around.start[axis]) * stride
        if packed:
            offset += packed % box.extent[axis] * stride
            packed //= box.extent[axis]
        stride *= around.extent[axis]
    return offset


cdef inline int64_t run_length(const Box* box, const Box* around) noexcept nogil:
    """How many elements of a box at a time are adjacent in one around it."""
    cdef int axis = box.rank - 1
    while axis > 0 and box.extent[axis] == around.extent[axis]:
        axis -= 1
    return volume_between(box, axis, box.rank)


cdef inline int32_t[::1] list_in_order(int32_t[::1] numbers, const Box* box, const int* order) noexcept nogil:
    """The packed numbers of a box's elements, as they come along the axes in `order`."""
    cdef int64_t done = 1, i
    cdef int step, stride
    numbers[0] = 0
    for step in reversed(range(box.rank)):
        stride = stride_of(box, order[step])
        for i in range(done, done * box.extent[order[step]]):
            numbers[i] = numbers[i - done] + stride
        done *= box.extent[order[step]]
    return numbers


cdef inline void read_box(
    Operand array, const Box* whole, const Box* box, void* packed, ElementType via, ElementType type
) noexcept nogil:
    """Its values are first rounded to `via`."""
    cdef int64_t length = run_length(box, whole), pitch = length * size_of(type), run
    for run in range(volume(box) // length):
        array.read_via(via, locate(box, run * length, whole), length, <uint8_t*>packed + run * pitch, type)


cdef inline item[::1] fetch_box(
    Operand array, const Box* whole, const Box* box, item[::1] buffer, ElementType type, int64_t bytes_beyond
) noexcept nogil:
    """A packed box: where it lies, if it is packed there and so many more bytes can be read; or else in the buffer."""
    cdef int64_t size = volume(box)
    cdef item* first = <item*>array.direct(locate(box, 0, whole), size, type, bytes_beyond)
    if first and run_length(box, whole) == size:
        return run_at(first, size)
    read_box(array, whole, box, &buffer[size - 1] - (size - 1), type, type)
    return buffer


cdef inline item[::1] target_box(
    Operand array, const Box* whole, const Box* box, item[::1] buffer, ElementType type
) noexcept nogil:
    """Where to compute a packed box, of the buffer's size, that then goes to `write_box`."""
    return buffer if run_length(box, whole) < volume(box) else target(array, locate(box, 0, whole), buffer, type)


cdef inline void write_box(
    Operand array, const Box* whole, const Box* box, const void* packed, ElementType type
) noexcept nogil:
    cdef int64_t length = run_length(box, whole), pitch = length * size_of(type), run
    for run in range(volume(box) // length):
        array.write(locate(box, run * length, whole), length, <const uint8_t*>packed + run * pitch, type)
