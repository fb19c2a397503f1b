"""Joins lrn_operator.hpp to the CPU's kernels. ONNX Runtime loads this module's own file as its library of operators.

Python plans a job when a node first meets a shape. From then on it runs without Python and without the GIL.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint8_t
from libcpp cimport bool as cpp_bool

from fastnn._cpu.runtime.threads cimport HostPool, Job
from fastnn._cpu.tiles.operand cimport Memory, Operand

import atexit
import time
import types

import numpy as np

from fastnn._devices import BACKENDS
from fastnn._ops.lrn import Lrn


cdef extern from "lrn_operator.hpp" nogil:
    cdef struct Work:
        int64_t size
        float alpha, beta, bias
        int type
        int64_t samples, channels, positions
    void* (*prepare_job)(const Work&) noexcept nogil
    void (*release_job)(void* job) noexcept nogil
    cpp_bool (*run_job)(void* job, void* x, void* y, const HostPool*) noexcept nogil
    cpp_bool is_wanted, has_refused
    cpp_bool close_gate()


@cython.final
cdef class Prepared:
    cdef Job job
    cdef Operand x, y
    cdef Memory packed  # as both are

    cdef bint run(self, void* x, void* y, const HostPool* pool) noexcept nogil:
        self.x.view_memory(&self.packed, <uint8_t*>x)
        self.y.view_memory(&self.packed, <uint8_t*>y)
        return self.job.compute_on(pool)


cdef dtype_of(int onnx_type):
    """The schema allows these four."""
    if onnx_type == 16:
        from ml_dtypes import bfloat16

        return np.dtype(bfloat16)
    return np.dtype({1: "f4", 10: "f2", 11: "f8"}[onnx_type])


cdef void* prepare(const Work& work) noexcept with gil:
    cdef Prepared prepared = Prepared()
    x = types.SimpleNamespace(shape=(work.samples, work.channels, work.positions), dtype=dtype_of(work.type))
    plan = Lrn(x, (work.size, 1, work.size % 2 - 1), (work.alpha, work.beta, work.bias, True), None).plan((0, 1, 2))
    prepared.job, (prepared.x, prepared.y) = BACKENDS[np.ndarray].job_for(plan)
    prepared.packed.rank, prepared.packed.lengths[0] = 1, work.samples * work.channels * work.positions
    prepared.packed.itemsize = prepared.packed.steps[0] = x.dtype.itemsize
    prepared.packed.is_aligned = True
    Py_INCREF(prepared)
    return <void*>prepared


cdef void release(void* job) noexcept with gil:
    Py_DECREF(<object>job)


cdef cpp_bool run(void* job, void* x, void* y, const HostPool* pool) noexcept nogil:
    return (<Prepared>job).run(x, y, pool)


prepare_job, release_job, run_job = prepare, release, run


@atexit.register
def _wait_for_planning():
    for _ in range(2000):  # not for ever: a forked child may count a thread that it does not have
        if close_gate():
            return
        time.sleep(0.001)


def set_wanted(bint wanted):
    """For the sessions that this thread makes. Returns whether a node has been refused since the last call."""
    global is_wanted, has_refused
    before, is_wanted, has_refused = has_refused, wanted, False
    return before
