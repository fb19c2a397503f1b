"""A launch that lacks only its arrays. It is compiled, since a small call takes the host longer than the GPU."""

cimport cython

cdef enum:
    MOST_ARRAYS = 8


@cython.final
cdef class Launch:
    """`start` gets the address of the table of parameters that cuLaunchKernel reads: the arrays, and then the struct.

    `takes` numbers the kernel's arrays among those of a call. Without it, they are all of them.
    """

    cdef object start
    cdef bytes struct
    cdef tuple takes

    def __init__(self, start, bytes struct, takes):
        self.start, self.struct, self.takes = start, struct, tuple(takes)

    def __call__(self, *arrays):
        cdef size_t addresses[MOST_ARRAYS]
        cdef const void* table[MOST_ARRAYS + 1]
        cdef Py_ssize_t number, count = len(self.takes) or len(arrays)
        if count > MOST_ARRAYS:
            raise ValueError(f"a kernel takes at most {MOST_ARRAYS} arrays, not {count}")
        for number in range(count):
            with cython.wraparound(True), cython.boundscheck(True):
                addresses[number] = arrays[self.takes[number] if self.takes else number].data.ptr
            table[number] = &addresses[number]
        table[count] = <const char*>self.struct
        self.start(<size_t>table)
