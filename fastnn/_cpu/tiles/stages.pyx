"""A plan in stages. Each thread takes whole tiles through all the kernels, so what those hand on stays in its cache."""

cimport cython
cimport numpy as cnp
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.runtime.threads cimport Job, Scratch, Team, affordable_threads, available_threads, set_team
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
    CHAINS_PER_THREAD = 8  # of stages, that are kept ready at a time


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
        return self.job.compute() and (self.next is None or self.next.run(tiles, scratch))


@cython.final
cdef class Tiles(Job):
    """Tiles of one form have the same stages. Those are made before any thread starts, and take room. So if there are
    many forms, the tiles go in rounds, each with a few forms.
    """

    cdef object plan, job_for
    cdef int arrays, rank
    cdef int64_t tiles, stage_bytes, threads
    cdef bint has_failed  # any thread may set it
    cdef Memory memory[MOST_ARRAYS]
    cdef const int64_t[::1] counts
    cdef const int64_t[:, ::1] forms
    cdef const int64_t[:, :, :, ::1] spans
    cdef list rounds  # each has its tiles' numbers by form
    cdef dict ready_round, chains  # the second has, by form, a first stage for each thread that could need one
    cdef const int64_t[:, ::1] tasks  # a tile's number, and the start and stop of its form's part of the next two
    cdef const size_t[::1] first_stages
    cdef uint8_t[::1] taken

    def __cinit__(self, plan, job_for):
        self.plan, self.job_for, self.spans, self.forms = plan, job_for, plan.spans, plan.forms
        self.counts, self.tiles = np.array(plan.counts, np.int64), np.prod(plan.counts)
        self.arrays, self.rank = self.spans.shape[0], len(plan.counts)
        self.scratch_bytes = plan.buffers * plan.buffer_bytes
        cdef Stage first = self.new_chain(0)
        self.chains, self.stage_bytes = {0: [first]}, first.scratch_bytes

    def compute_with(self, tuple arrays):
        cdef int64_t size = arrays[0].nbytes, wanted = available_threads() if self.tiles > 1 else 1
        cdef int64_t threads = min(wanted, self.tiles, affordable_threads(self.scratch_bytes + self.stage_bytes, size))
        if threads < 1 or 2 * threads < min(wanted, THREADS_FOR_ONE_TILE):
            threads = 1  # so the tiles go one by one, and their kernels have the threads
        cdef int i
        for i in range(self.arrays):
            memory_of(&self.memory[i], arrays[i])
        if threads != self.threads:
            self.cut_into_rounds(threads)
        cdef int64_t tasks
        cdef bint has_run
        for tiles_by_form in self.rounds:
            if tiles_by_form is not self.ready_round:
                self.make_ready(tiles_by_form)
            tasks = self.tasks.shape[0]
            with nogil:
                has_run = self.run_on(threads, tasks, 8 * size // self.tiles * tasks, self.scratch_bytes)
            if self.has_failed or not has_run:
                raise MemoryError("cannot allocate a kernel's scratch")

    cdef cut_into_rounds(self, int64_t threads):
        cdef Memory unused[MOST_ARRAYS]
        cdef int64_t number, chains = 0
        tiles_by_form = {}
        for number in range(self.tiles):
            tiles_by_form.setdefault(self.find_tile(unused, number), []).append(number)
        self.threads, self.rounds = threads, []
        for form, numbers in tiles_by_form.items():
            chains += min(len(numbers), threads)
            if not self.rounds or chains > CHAINS_PER_THREAD * threads:
                self.rounds.append(latest := {})
                chains = min(len(numbers), threads)
            latest[form] = numbers

    cdef make_ready(self, dict tiles_by_form):
        self.chains = {form: self.chains.get(form, []) for form in tiles_by_form}
        tasks, addresses = [], []
        for form, numbers in tiles_by_form.items():
            own = self.chains[form]
            while len(own) < min(len(numbers), self.threads):
                own.append(self.new_chain(form))
            tasks += [(number, len(addresses), len(addresses) + len(own)) for number in numbers]
            addresses += [<size_t><void*>first for first in own]
        self.tasks, self.first_stages = np.array(sorted(tasks), np.int64), np.array(addresses, np.uintp)
        self.taken, self.ready_round = np.zeros(len(addresses), np.uint8), tiles_by_form

    cdef Stage new_chain(self, int64_t form):
        cdef Stage first = None
        for stage in reversed(self.plan.stages(form)):
            first = Stage(self.job_for, stage, first, self.plan.buffer_bytes)
        return first

    cdef void spread(self, Team* team) noexcept nogil:
        cdef int member
        for member in prange(team.members, num_threads=team.threads, schedule="static", chunksize=1):
            self.take_tasks(team, member)

    cdef void work(self, int64_t first, int64_t last, Scratch memory) noexcept nogil:
        cdef uint8_t* scratch = memory.next
        cdef Memory tiles[MOST_ARRAYS]
        cdef int64_t task, chain
        cdef int team = set_team(1) if self.threads > 1 else 0
        for task in range(first, last):
            self.find_tile(tiles, self.tasks[task, 0])
            chain = self.tasks[task, 1]
            while not claim(&self.taken[chain]):
                chain = chain + 1 if chain + 1 < self.tasks[task, 2] else self.tasks[task, 1]
            if not (<Stage><void*>self.first_stages[chain]).run(tiles, scratch):
                self.has_failed = True
            release(&self.taken[chain])
        if self.threads > 1:
            set_team(team)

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
