cdef _reduce(x, where, tuple options, out)
