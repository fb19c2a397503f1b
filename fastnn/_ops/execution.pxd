from libc.stdint cimport int64_t, uint64_t

cdef enum:
    KEY_WORDS = 1024  # enough for any checked call
    MOST_CALLS = 256

cdef struct Key:
    int used
    uint64_t hash
    int64_t words[KEY_WORDS]


cdef class Cache:
    cdef list calls
    cdef uint64_t hashes[MOST_CALLS]
    cdef Py_ssize_t newest

    cdef find(self, const Key* key)
    cpdef run(self, backend, operation, tuple inputs, tuple arguments, out, bint are_parsed=*)
