# The biases or scales of a run of elements. `repeats` adjacent elements share one, and they start again after the last.

cdef extern from "bias_rows.hpp" namespace "fastnn" nogil:
    void repeat_biases(void* to, const void* biases, int64_t first, int64_t repeats, int64_t count, ElementType type)

cdef enum:
    LONG_RUN_BYTES = 1 << 9  # a run of one bias that is this long gets a loop of its own

cdef struct PerChannel:
    ElementType type, via  # they are rounded to the second on their way to the first
    int64_t repeats
    bint long_runs  # so there is one for each of those, and else one for each element
    int64_t buffer_bytes


cdef const void* for_elements(
    Operand values, const PerChannel* p, int64_t phase, int64_t count, uint8_t* buffers
) noexcept nogil:
    """Of `count` elements from `phase` on, which is within the first period. It has two buffers."""
    cdef int64_t head = p.repeats - phase % p.repeats
    cdef const void* few = fetch_cyclic(
        values, p, phase // p.repeats, 1 + ceil_div(max(count - head, 0), p.repeats), buffers)
    if p.repeats == 1 or p.long_runs:
        return few
    repeat_biases(buffers + p.buffer_bytes, few, head, p.repeats, count, p.type)
    return buffers + p.buffer_bytes


cdef const void* fetch_cyclic(
    Operand values, const PerChannel* p, int64_t first, int64_t count, uint8_t* buffer
) noexcept nogil:
    if first + count <= values.size and p.via == p.type:
        return values.fetch(first, count, buffer, p.type)
    cdef int64_t done = 0, n, itemsize = size_of(p.type)
    while done < count:
        if done < values.size:
            n = min(values.size - first, values.size - done, count - done)
            values.read_via(p.via, first, n, buffer + done * itemsize, p.type)
        else:
            n = min(done, count - done)
            memcpy(buffer + done * itemsize, buffer, n * itemsize)
        first = 0
        done += n
    return buffer
