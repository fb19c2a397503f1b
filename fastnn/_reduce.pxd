cdef object dispatch, Reduce, ReduceWhere  # so a call looks up no global

cdef _reduce(x, where, tuple options, out)
cdef _weighted(x, where, weights, tuple options, out)
