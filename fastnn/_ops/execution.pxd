cdef class Cache:
    cdef dict calls
    cdef Py_ssize_t capacity

    cpdef run(self, backend, operation, tuple inputs, tuple arguments, out, bint are_parsed=*)
    cdef find(self, backend, operation, tuple inputs, tuple arguments, bint are_parsed)
