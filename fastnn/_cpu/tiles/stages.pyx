"""A plan in stages. Each thread takes whole tiles through all the kernels, so what those hand on stays in its cache."""

cimport cython
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.runtime.threads cimport (
    Job, Scratch, Team, affordable_threads, available_threads, padded_bytes, set_team,
)
from fastnn._cpu.tiles.operand cimport Memory, Operand, memory_of

import numpy as np

cdef extern from "Python.h" nogil:
    Py_ssize_t length_of "PyTuple_GET_SIZE"(tuple items)
    void* item_of "PyTuple_GET_ITEM"(tuple items, Py_ssize_t number)

cdef enum:
    MOST_ARRAYS = 6  # of a plan
    THREADS_FOR_ONE_TILE = 9  # about the most that its kernels can use, if at a lower pace
    CHAINS_PER_THREAD = 8  # that exist at a time, for they take room
    CHAIN_BYTES = 80 << 10  # about the most that the jobs of one take


@cython.final
cdef class Argument:
    """Where a job's operand lies: in one of the call's arrays, or in scratch."""

    cdef Operand operand
    cdef int array  # its number, or -1
    cdef Memory buffer
    cdef int64_t offset  # of that, in scratch

    def __cinit__(self, Operand operand, source, int64_t buffer_bytes):
        self.operand, self.array = operand, source if isinstance(source, int) else -1
        if self.array >= 0:
            return
        self.offset, step = source.number * buffer_bytes, source.dtype.itemsize
        self.buffer.rank, self.buffer.itemsize, self.buffer.is_aligned = len(source.shape), step, True
        for axis in reversed(range(self.buffer.rank)):
            self.buffer.lengths[axis], self.buffer.steps[axis] = len(source.box[axis]), step
            self.offset += source.box[axis].start * step
            step *= source.shape[axis]

    cdef void locate(self, const Memory* boxes, uint8_t* scratch) noexcept nogil:
        if self.array < 0:
            self.operand.view_memory(&self.buffer, scratch + self.offset)
        else:
            self.operand.view_memory(&boxes[self.array], boxes[self.array].data)


@cython.final
cdef class Chain:
    """One thread's task: some tiles of a group, and a job of its own for each of their stages."""

    cdef tuple jobs, arguments
    cdef const int64_t[:, :, ::1] boxes

    def __cinit__(self, stages, boxes, job_for, buffer_bytes):
        self.jobs, self.arguments, self.boxes = (), (), boxes
        for plan, sources in stages:
            job, operands = job_for(plan)
            self.jobs += (job,)
            self.arguments += tuple([Argument(*pair, buffer_bytes) for pair in zip(operands, sources)])

    cdef bint compute(self, const Memory* arrays, int count, uint8_t* scratch) noexcept nogil:
        cdef Memory boxes[MOST_ARRAYS]
        cdef Py_ssize_t tile, i, axis, span
        for tile in range(self.boxes.shape[0]):
            span = 0
            for i in range(count):
                boxes[i] = arrays[i]
                for axis in range(arrays[i].rank):
                    boxes[i].data += self.boxes[tile, span, 0] * arrays[i].steps[axis]
                    boxes[i].lengths[axis] = self.boxes[tile, span, 1] - self.boxes[tile, span, 0]
                    span += 1
            for i in range(length_of(self.arguments)):
                (<Argument>item_of(self.arguments, i)).locate(boxes, scratch)
            for i in range(length_of(self.jobs)):
                if not (<Job>item_of(self.jobs, i)).compute():
                    return False
        return True


@cython.final
cdef class Chains(Job):
    cdef tuple chains
    cdef int threads, count
    cdef Memory arrays[MOST_ARRAYS]
    cdef bint has_failed  # any thread may set it

    def __cinit__(self, chains, int threads, int64_t scratch_bytes):
        self.chains, self.threads, self.scratch_bytes = tuple(chains), threads, scratch_bytes

    cdef compute_with(self, tuple arrays):
        cdef int64_t cost = 8 * arrays[0].nbytes
        self.count = len(arrays)
        for i in range(self.count):
            memory_of(&self.arrays[i], arrays[i])
        with nogil:
            has_run = self.run_on(self.threads, length_of(self.chains), cost, self.scratch_bytes)
        if self.has_failed or not has_run:
            raise MemoryError("cannot allocate a kernel's scratch")

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        cdef int team = set_team(1) if self.threads > 1 else 0
        cdef int64_t task
        for task in range(first, last):
            if not (<Chain>item_of(self.chains, task)).compute(self.arrays, self.count, scratch.next):
                self.has_failed = True
        if self.threads > 1:
            set_team(team)


@cython.final
cdef class StagedKernel:
    """Each group of tiles is dealt out to the threads. If the groups are many, they go in batches."""

    cdef object plan, job_for
    cdef int64_t tiles
    cdef Chains idle  # the only batch, as in Kernel
    cdef int available  # the threads that it was made for

    def __init__(self, plan, job_for):
        self.plan, self.job_for, self.tiles = plan, job_for, sum([len(group.boxes) for group in plan.groups])

    def run(self, *arrays):
        cdef Chains batch = self.idle
        cdef int available = available_threads() if self.tiles > 1 else 1
        self.idle = None
        if batch is not None and available == self.available:
            batch.compute_with(arrays)
            self.idle, self.available = batch, available
            return
        buffers, buffer_bytes = self.plan.scratch()
        buffer_bytes = padded_bytes(buffer_bytes)
        threads = self.threads_for(available, buffers * buffer_bytes, arrays[0].nbytes) if available > 1 else 1
        groups = [(stages, np.array_split(boxes, threads)) for stages, boxes in self.plan.groups]
        for first in range(0, len(groups), CHAINS_PER_THREAD):
            # A thread starts with adjacent tasks, so those are one part of each group.
            some = groups[first : first + CHAINS_PER_THREAD]
            tasks = [(stages, parts[thread]) for thread in range(threads) for stages, parts in some]
            chains = [Chain(stages, part, self.job_for, buffer_bytes) for stages, part in tasks if len(part)]
            batch = Chains(chains, threads, buffers * buffer_bytes)
            batch.compute_with(arrays)
        if len(groups) <= CHAINS_PER_THREAD:
            self.idle, self.available = batch, available

    cdef int threads_for(self, int available, int64_t scratch_bytes, int64_t input_bytes) except -1:
        """With 1, the tiles go one by one, and their kernels have the threads."""
        scratch_bytes += max([(<Job>self.job_for(plan)[0]).scratch_bytes for plan, _ in self.plan.groups[0].stages])
        scratch_bytes += min(len(self.plan.groups), CHAINS_PER_THREAD) * CHAIN_BYTES
        threads = min(available, self.tiles, affordable_threads(scratch_bytes, input_bytes))
        return threads if 2 * threads >= min(available, THREADS_FOR_ONE_TILE) else 1
