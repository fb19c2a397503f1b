"""The one place that decides how many threads an engine's `prange` gets, and which tasks each takes.

An engine cuts its work into tasks by the shape alone, and threads only take tasks.
So the number of threads never changes a result.
"""

from cython.parallel cimport parallel
from libc.stdint cimport INT64_MAX, uintptr_t
from libc.string cimport memset

import os
import threading


cdef extern from "thread_state.h" nogil:
    cdef struct ThreadState:
        const HostPool* host
        int team, workers
        bint pool_is_lost, pool_outlives_fork
        int64_t held_scratch, credit, pause_end, pause_cost
    ThreadState* this_thread()
    FloatMode get_float_mode()
    void set_float_mode(FloatMode mode)
    bint claim(uint8_t* taken)

cdef extern from "scratch.hpp" nogil:
    void* take_kept_block(size_t bytes)
    void* take_block(size_t bytes)
    void give_back(void* block)

cdef extern from "system.h" nogil:
    const HostPool* system_pool()
    bint can_start(int wanted, size_t stack_bytes)
    int cpu_supports(const char* feature)
    int64_t nanoseconds()
    void on_fork(void (*before)() noexcept nogil, void (*in_child)() noexcept nogil)

cdef extern from "openmp.h" nogil:
    const char* openmp_library()
    bint dismiss_workers()
    bint runtime_is_shared()
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_thread_limit()

# A cost is roughly the bytes that a call moves, or their worth in arithmetic.
cdef enum:
    COST_PER_THREAD = 1 << 18
    SHARDS_PER_THREAD = 8  # enough to even out a core that is busy with something else
    SCRATCH_BUDGET = 12 << 20  # plus 5% of the input
    SMALL_SCRATCH = 12 << 10  # goes on the stack
    NO_LIMIT = 1 << 20
    MOST_CREDIT = 5_000_000  # ns
    PAUSE_PER_LOSS = 32
    LONGEST_PAUSE = 250_000_000  # ns

cdef int user_cap = NO_LIMIT
cdef int cpu_quota = NO_LIMIT
cdef int all_cpus = os.cpu_count() or 1
cdef size_t stack_bytes = 0
cdef bint count_is_requested = bool(os.environ.get("OMP_NUM_THREADS"))
cdef bint may_pause = os.environ.get("OMP_DYNAMIC", "").strip().lower() != "false"


def cpu_has(feature):
    if cpu_supports(feature.encode()) < 0:
        raise KeyError(f"system.h cannot ask for {feature}")
    return cpu_supports(feature.encode()) > 0


def configure(quota, stack, is_forked):
    """`is_forked`: the runtime came through a fork that fastnn did not see."""
    global cpu_quota, stack_bytes
    cpu_quota, stack_bytes = min(quota or NO_LIMIT, NO_LIMIT), stack
    this_thread().pool_is_lost = is_forked and threading.get_native_id() == os.getpid()


def openmp_runtime():
    """The path of the OpenMP library in use, or None in a build without one."""
    return None if openmp_library() == NULL else os.fsdecode(<bytes>openmp_library())


def has_system_pool():
    return system_pool() != NULL


def release_scratch():
    """Frees what is kept, so that a measurement sees all that the next call needs."""
    take_kept_block(INT64_MAX)


def set_cap(threads):
    global user_cap
    user_cap = min(threads or NO_LIMIT, NO_LIMIT)


cpdef int set_team(int threads) noexcept nogil:
    """For a thread that a scheduler or a framework has given so many, or 0. Returns the setting that it replaces."""
    cdef int before = this_thread().team
    this_thread().team = threads
    return before


cpdef int available_threads() noexcept nogil:
    # Asked anew each time, and never set: other libraries may share the runtime.
    cdef int threads = min(omp_get_max_threads(), omp_get_thread_limit(), user_cap, this_thread().team or NO_LIMIT)
    return threads if count_is_requested else min(threads, omp_get_num_procs(), cpu_quota)


cdef int64_t affordable_threads(int64_t scratch_bytes, int64_t input_bytes) noexcept nogil:
    return (SCRATCH_BUDGET + input_bytes // 20 - this_thread().held_scratch) // padded_bytes(scratch_bytes)


cdef void before_fork() noexcept nogil:
    # In the child, libgomp would wait for ever for workers that were not copied.
    cdef ThreadState* own = this_thread()
    own.workers, own.pool_outlives_fork = 0, own.pool_is_lost or not dismiss_workers()


cdef void after_fork_in_child() noexcept nogil:
    this_thread().pool_is_lost = this_thread().pool_outlives_fork


on_fork(before_fork, after_fork_in_child)


cdef class Job:
    """An engine's work on one plan. A call goes through these methods, of which an engine has the starred ones:

        *compute counts the tasks -> run picks the threads -> *spread is the prange -> take_tasks -> *work does some

    Once it is made, it never takes the GIL: at exit, Python ends a thread that asks for it, and OpenMP then aborts.
    """

    cdef bint compute(self) noexcept nogil:
        """Returns whether there was memory for it, as the other methods do."""
        return False

    cdef bint compute_on(self, const HostPool* pool) noexcept nogil:
        """On another library's threads."""
        this_thread().host = pool
        cdef bint has_run = self.compute()
        this_thread().host = NULL
        return has_run

    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil:
        pass

    cdef void spread(self, Team* team) noexcept nogil:
        """An engine's `prange`, in which each member calls `take_tasks`. Another library's pool takes its place."""

    cdef bint run(self, int64_t tasks, int64_t cost, int64_t scratch_bytes, int64_t input_bytes) noexcept nogil:
        """Does all tasks, giving each thread `scratch_bytes` of its own."""
        cdef uint8_t small[SMALL_SCRATCH + 64]
        if cost < COST_PER_THREAD and padded_bytes(scratch_bytes) <= SMALL_SCRATCH:
            self.work(0, tasks, Scratch(on_a_line(small), on_a_line(small) + scratch_bytes))
            return True
        return self.run_on(affordable_threads(scratch_bytes, input_bytes), tasks, cost, scratch_bytes)

    cdef bint run_on(self, int64_t most_threads, int64_t tasks, int64_t cost, int64_t scratch_bytes) noexcept nogil:
        cdef const HostPool* host = this_thread().host
        cdef int64_t worthwhile = min(tasks, cost // COST_PER_THREAD, most_threads)
        cdef Team team
        team.threads = 1
        if host:  # which does not say how many it has; those that it lacks find their shards taken
            team.threads = min(all_cpus, user_cap)
        elif worthwhile > 1 and not is_paused(cost):
            team.threads, host = available_threads(), system_pool()
        team.members = max(min(worthwhile, team.threads), 1)

        cdef int64_t pitch = padded_bytes(scratch_bytes)
        cdef void* memory = take_block(team.members * (pitch + SHARDS_PER_THREAD + sizeof(int64_t)) + 64)
        if memory == NULL:  # one thread needs less
            return team.members > 1 and self.run_on(1, tasks, cost, scratch_bytes)
        team.job, team.tasks, team.mode = <void*>self, tasks, get_float_mode()
        team.scratch, team.scratch_bytes = on_a_line(memory), scratch_bytes
        team.taken = team.scratch + team.members * pitch
        team.alone = <int64_t*>(team.taken + team.members * SHARDS_PER_THREAD)
        memset(team.taken, 0, team.members * SHARDS_PER_THREAD)
        if team.members == 1:
            this_thread().held_scratch += scratch_bytes
            self.work(0, tasks, scratch_of(&team, 0))
            this_thread().held_scratch -= scratch_bytes
        elif host:
            host.run(host.context, as_member, team.members, &team)
        else:
            note_saving(run_on_openmp(self, &team), cost)
        give_back(memory)
        return True

    cdef void take_tasks(self, Team* team, int member) noexcept nogil:
        """Its own shards first, whose data the last call left in this core's caches; then what others have left."""
        # Flushing subnormals is a mode of each thread, and a worker must round as the caller would.
        cdef FloatMode own_mode = get_float_mode()
        set_float_mode(team.mode)
        cdef int64_t shards = team.members * SHARDS_PER_THREAD, own = member * SHARDS_PER_THREAD
        cdef int64_t step, shard, first, last, done = 0, start = nanoseconds()
        for step in range(shards):
            shard = own + step
            if step >= SHARDS_PER_THREAD:  # backwards, to meet their owner as late as possible
                shard = (own + shards - 1 - (step - SHARDS_PER_THREAD)) % shards
            first, last = team.tasks * shard // shards, team.tasks * (shard + 1) // shards
            if first < last and claim(team.taken + shard):
                self.work(first, last, scratch_of(team, member))
                done += last - first
        team.alone[member] = <int64_t>((nanoseconds() - start) * (<double>team.tasks / done)) if done else INT64_MAX
        set_float_mode(own_mode)


cdef void as_member(void* team, size_t member) noexcept nogil:
    (<Job>(<Team*>team).job).take_tasks(<Team*>team, member)


cdef inline Scratch scratch_of(const Team* team, int member) noexcept nogil:
    cdef uint8_t* start = team.scratch + member * padded_bytes(team.scratch_bytes)
    return Scratch(start, start + team.scratch_bytes)


cdef inline uint8_t* on_a_line(void* memory) noexcept nogil:
    return <uint8_t*>((<uintptr_t>memory + 63) // 64 * 64)


cdef inline bint is_paused(int64_t cost) noexcept nogil:
    return cost <= this_thread().pause_cost and nanoseconds() < this_thread().pause_end


cdef void note_saving(int64_t saved, int64_t cost) noexcept nogil:
    """A call waits for every worker, also one that has lost its core to another program.

    Once threads have cost more time than they lately saved, calls up to this size do without them for a while.
    """
    cdef ThreadState* own = this_thread()
    own.credit = min(own.credit + saved, <int64_t>MOST_CREDIT)
    if own.credit < 0 and may_pause:
        own.pause_end = nanoseconds() + min(-own.credit * PAUSE_PER_LOSS, <int64_t>LONGEST_PAUSE)
        own.pause_cost, own.credit = 2 * cost, 0


cdef int64_t run_on_openmp(Job job, Team* team) noexcept nogil:
    """Returns the nanoseconds that the workers saved.

    libgomp ends the workers that a team leaves out, and starts them again for the next. So the whole team comes, even
    if fewer threads have work; and one that is smaller than PyTorch's stays out of the thread pool that they share.
    """
    cdef ThreadState* own = this_thread()
    cdef int wanted = own.team or team.threads
    cdef bint pooled = not (own.pool_is_lost or (wanted < omp_get_max_threads() and runtime_is_shared()))
    if wanted - 1 <= own.workers or can_start(wanted - 1 - own.workers, stack_bytes):  # else the runtime would exit
        own.workers = wanted - 1
    team.threads = own.workers + 1

    cdef int64_t start = nanoseconds(), alone = INT64_MAX
    if pooled:
        job.spread(team)
    else:
        with parallel(num_threads=1):  # a nested region has workers of its own, which end with it
            job.spread(team)
    cdef int member
    for member in range(team.members):
        alone = min(alone, team.alone[member])
    return alone - (nanoseconds() - start)
