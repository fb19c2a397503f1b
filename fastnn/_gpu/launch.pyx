"""A launch that lacks only its arrays. It is compiled, since a small call takes the host longer than the GPU."""

cimport cython

cdef enum:
    MOST_ARGUMENTS = 8


@cython.final
cdef class Launch:
    """A kernel takes arrays or 64-bit integers, and then a struct. `takes` picks those among a call's arguments;
    without it, they are all of them. `cuda` has CuPy's functions, which this module does not import.
    """

    cdef object launch_kernel, get_context, set_device, get_stream, device, function, blocks, threads, shared_bytes
    cdef bytes struct
    cdef tuple takes

    def __init__(self, cuda, device, function, blocks, threads, shared_bytes, bytes struct, takes):
        self.launch_kernel, self.get_context = cuda.driver.launchKernel, cuda.driver.ctxGetCurrent
        self.set_device, self.get_stream = cuda.runtime.setDevice, cuda.get_current_stream
        self.device, self.function, self.struct, self.takes = device, function, struct, tuple(takes)
        self.blocks, self.threads, self.shared_bytes = blocks, threads, shared_bytes

    @cython.boundscheck(True)
    @cython.wraparound(True)
    def __call__(self, *arguments):
        cdef long long words[MOST_ARGUMENTS]
        cdef const void* table[MOST_ARGUMENTS + 1]
        cdef Py_ssize_t number, count = len(self.takes) or len(arguments)
        if count > MOST_ARGUMENTS:
            raise ValueError(f"a kernel takes at most {MOST_ARGUMENTS} arguments, not {count}")
        for number in range(count):
            argument = arguments[<Py_ssize_t>self.takes[number] if self.takes else number]
            words[number] = argument if type(argument) is int else argument.data.ptr
            table[number] = &words[number]
        table[count] = <const char*>self.struct
        if not self.get_context():  # in a new thread
            self.set_device(self.device)
        stream = self.get_stream(self.device).ptr
        self.launch_kernel(
            self.function, self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, stream, <size_t>table, 0
        )
