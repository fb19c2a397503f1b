"""What a prepared call runs: a plan's kernel, and the making of its result."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject

from fastnn._cpu.runtime.threads cimport Job
from fastnn._cpu.tiles.operand cimport MAX_RANK, Operand

cnp.import_array()

cdef enum:
    WORTH_RELEASING_GIL = 1 << 13  # elements of an operand

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type subtype, cnp.dtype descr, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides, void*, int, void*)


@cython.final
cdef class Kernel:
    cdef object make_job
    cdef tuple idle  # a job and its operands; a call that finds none, as another thread has it, makes its own

    def __init__(self, make_job):
        self.make_job = make_job

    def run(self, a, b, c=None, d=None, e=None, f=None, g=None):
        """A method with these parameters is called without a tuple."""
        cdef tuple taken = self.idle, operands
        cdef PyObject* arrays[7]
        arrays[:] = [<PyObject*>a, <PyObject*>b, <PyObject*>c, <PyObject*>d, <PyObject*>e, <PyObject*>f, <PyObject*>g]
        self.idle = None
        if taken is None:
            taken = self.make_job()
        operands = taken[1]
        cdef Job job = <Job>taken[0]
        cdef bint is_large = False, has_run
        cdef Py_ssize_t i
        for i in range(len(operands)):
            (<Operand>operands[i]).view(<object>arrays[i])
            is_large |= (<Operand>operands[i]).size >= WORTH_RELEASING_GIL
        if is_large:
            with nogil:
                has_run = job.compute()
        else:
            has_run = job.compute()
        if not has_run:
            raise MemoryError("cannot allocate a kernel's scratch")
        self.idle = taken


@cython.final
cdef class Allocator:
    """`numpy.empty` for one shape and dtype, with the axes in an order."""

    cdef cnp.dtype dtype
    cdef int rank
    cdef cnp.npy_intp shape[MAX_RANK]
    cdef cnp.npy_intp strides[MAX_RANK]

    def __init__(self, shape, dtype, order):
        self.dtype, self.rank, stride = dtype, len(shape), dtype.itemsize
        for axis in reversed(order):
            self.shape[axis], self.strides[axis] = shape[axis], stride % 2**63  # NumPy refuses such a size
            stride *= max(shape[axis], 1)

    def new(self):
        Py_INCREF(self.dtype)  # for the array to keep
        return PyArray_NewFromDescr(cnp.ndarray, self.dtype, self.rank, self.shape, self.strides, NULL, 0, NULL)
