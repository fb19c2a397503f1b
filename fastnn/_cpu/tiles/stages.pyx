"""A plan in stages. Each thread takes whole tiles through all the kernels, so what those hand on stays in its cache."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.runtime.threads cimport Job, affordable_threads, available_threads, set_team
from fastnn._cpu.tiles.operand cimport Memory, Operand, memory_of

import numpy as np

cnp.import_array()

cdef extern from "thread_state.h" nogil:
    bint claim(uint8_t* taken)
    void release(uint8_t* taken)

cdef enum:
    MOST_ARRAYS = 5  # of a plan
    MOST_OPERANDS = 4  # of a stage
    THREADS_FOR_ONE_TILE = 9  # about the most that its kernels can use, if at a lower pace
    FORMS = 8  # of tiles, that a thread keeps jobs for


@cython.final
cdef class Stage:
    """A job, which one thread has to itself, and where its operands lie."""

    cdef Job job
    cdef Stage next
    cdef tuple operands
    cdef int count
    cdef int64_t scratch_bytes  # the most that this or a later one takes
    cdef void* own[MOST_OPERANDS]  # the same operands, for use without the GIL
    cdef int arrays[MOST_OPERANDS]  # each one's number, or -1 if it is a buffer
    cdef Memory buffers[MOST_OPERANDS]  # whose data is an offset into scratch

    def __cinit__(self, job_for, stage, Stage next, int64_t buffer_bytes):
        self.job, self.operands = job_for(stage.plan)
        self.next, self.count = next, len(self.operands)
        self.scratch_bytes = max(self.job.scratch_bytes, next.scratch_bytes if next is not None else 0)
        cdef int i, axis
        for i, source in enumerate(stage.arrays):
            self.own[i], self.arrays[i] = <void*>self.operands[i], source if isinstance(source, int) else -1
            if self.arrays[i] < 0:
                step = source.dtype.itemsize
                self.buffers[i].rank, self.buffers[i].itemsize = len(source.shape), step
                self.buffers[i].is_aligned = True
                self.buffers[i].data += <int64_t>(source.number * buffer_bytes)
                for axis in reversed(range(len(source.shape))):
                    self.buffers[i].lengths[axis], self.buffers[i].steps[axis] = len(source.kept[axis]), step
                    self.buffers[i].data += <int64_t>(source.kept[axis].start * step)
                    step *= source.shape[axis]

    cdef bint run(self, Memory* tiles, uint8_t* scratch) noexcept nogil:
        cdef int i
        for i in range(self.count):
            if self.arrays[i] < 0:
                (<Operand>self.own[i]).view_memory(&self.buffers[i], scratch + <size_t>self.buffers[i].data)
            else:
                (<Operand>self.own[i]).view_memory(&tiles[self.arrays[i]], tiles[self.arrays[i]].data)
        return self.job.compute_on(NULL) and (self.next is None or self.next.run(tiles, scratch))


@cython.final
cdef class Tiles(Job):
    cdef object plan, job_for, error
    cdef dict stages  # by place in `first_stages`
    cdef int arrays, rank
    cdef int64_t tiles, stage_bytes
    cdef bint is_shared_out  # or else the tiles go one by one, and their kernels have the threads
    cdef Memory memory[MOST_ARRAYS]
    cdef const int64_t[::1] counts
    cdef const int64_t[:, ::1] forms
    cdef const int64_t[:, :, :, ::1] spans
    cdef uint8_t[::1] taken  # for each row of the next two
    cdef int64_t[:, ::1] held_forms
    cdef size_t[:, ::1] first_stages

    def __cinit__(self, plan, job_for):
        self.plan, self.job_for, self.spans, self.forms = plan, job_for, plan.spans, plan.forms
        self.counts, self.tiles = np.array(plan.counts, np.int64), np.prod(plan.counts)
        self.arrays, self.rank = self.spans.shape[0], len(plan.counts)
        self.scratch_bytes = plan.buffers * plan.buffer_bytes
        self.make_room(1)
        self.make_stages(0, 0)
        if self.error is not None:
            raise self.error
        self.stage_bytes = (<Stage>self.stages[0, 0]).scratch_bytes

    cdef make_room(self, int threads):
        self.stages, self.taken = {}, np.zeros(threads, np.uint8)
        self.held_forms = np.full((threads, FORMS), -1, np.int64)
        self.first_stages = np.zeros((threads, FORMS), np.uintp)

    def compute_with(self, tuple arrays):
        cdef int64_t size = arrays[0].nbytes, wanted = available_threads() if self.tiles > 1 else 1
        cdef int64_t threads = min(wanted, self.tiles, affordable_threads(self.scratch_bytes + self.stage_bytes, size))
        cdef int i
        self.is_shared_out = threads > 1 and 2 * threads >= min(wanted, THREADS_FOR_ONE_TILE)
        for i in range(self.arrays):
            memory_of(&self.memory[i], arrays[i])
        if threads > self.taken.shape[0]:
            self.make_room(threads)
        with nogil:
            self.run_on(threads if self.is_shared_out else 1, self.tiles, 8 * size, self.scratch_bytes)
        if self.error is not None:
            raise self.error

    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        cdef Memory tiles[MOST_ARRAYS]
        cdef int64_t number, form, row = 0
        while not claim(&self.taken[row]):
            row = (row + 1) % self.taken.shape[0]
        cdef int team = set_team(1) if self.is_shared_out else 0
        for number in range(first, last):
            form = self.find_tile(tiles, number)
            if self.held_forms[row, form % FORMS] != form:
                with gil:
                    self.make_stages(row, form)
            if self.error is not None:
                break
            if not (<Stage><void*>self.first_stages[row, form % FORMS]).run(tiles, scratch):
                with gil:
                    self.error = MemoryError("cannot allocate a kernel's scratch")
        if self.is_shared_out:
            set_team(team)
        release(&self.taken[row])

    cdef int64_t find_tile(self, Memory* tiles, int64_t number) noexcept nogil:
        """Returns its form."""
        cdef int64_t part, form = 0
        cdef int axis, i
        for i in range(self.arrays):
            tiles[i] = self.memory[i]
        for axis in reversed(range(self.rank)):
            part, number = number % self.counts[axis], number // self.counts[axis]
            form += self.forms[axis, part]
            for i in range(self.arrays):
                tiles[i].data += self.spans[i, axis, part, 0] * tiles[i].steps[axis]
                tiles[i].lengths[axis] = self.spans[i, axis, part, 1] - self.spans[i, axis, part, 0]
        return form

    cdef void make_stages(self, int64_t row, int64_t form) noexcept:
        cdef Stage first = None
        try:
            for stage in reversed(self.plan.stages(form)):
                first = Stage(self.job_for, stage, first, self.plan.buffer_bytes)
            self.stages[row, form % FORMS] = first
            self.held_forms[row, form % FORMS], self.first_stages[row, form % FORMS] = form, <size_t><void*>first
        except BaseException as error:
            self.error = error


@cython.final
cdef class StagedKernel:
    cdef object plan, job_for
    cdef Tiles idle  # as in Kernel

    def __init__(self, plan, job_for):
        self.plan, self.job_for = plan, job_for

    def run(self, *arrays):
        cdef Tiles job = self.idle
        self.idle = None
        if job is None:
            job = Tiles(self.plan, self.job_for)
        job.compute_with(arrays)
        self.idle = job
