"""The one place that decides on threads and starts them.

A kernel cuts its work into tasks by the shape alone, and threads only take tasks.
So the number of threads never changes a result.
"""

from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cython.parallel cimport prange
from libc.stdint cimport uintptr_t
from libc.stdlib cimport getenv
from libc.string cimport memset

import os


cdef extern from "platform.h" nogil:
    ctypedef struct FloatMode:
        pass
    FloatMode get_float_mode()
    void set_float_mode(FloatMode mode)
    bint claim(uint8_t* taken)
    int* works_alone()
    bint can_start(int wanted)
    bint cpu_runs_avx2()

cdef extern from "openmp.h" nogil:
    int workers
    bint load_runtime(const char* path)
    bint use_host_runtime(bint wanted)
    const char* openmp_library()
    bint dismiss_workers()
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_thread_limit()

# A cost is roughly the bytes that a call moves, or their worth in arithmetic.
cdef enum:
    COST_TO_RELEASE_GIL = 1 << 13
    COST_PER_THREAD = 1 << 18
    SHARDS_PER_THREAD = 8  # enough to even out a core that is busy with something else
    SCRATCH_BUDGET = 12 << 20  # plus 5% of the input
    SMALL_SCRATCH = 8 << 10  # goes on the stack
    NO_LIMIT = 1 << 20

cdef int user_cap = NO_LIMIT
cdef int cpu_quota = NO_LIMIT
cdef bint count_is_requested = getenv("OMP_NUM_THREADS") != NULL and getenv("OMP_NUM_THREADS")[0] != 0
cdef bint workers_outlive_fork = False
cdef bint workers_are_lost = False


def runs_avx2():
    return cpu_runs_avx2()


def load_own_runtime(path):
    """Comes before any other call. Does nothing in a build that is linked to its runtime."""
    if not load_runtime(os.fsencode(path)):
        raise ImportError(f"cannot load {path}, fastnn's OpenMP runtime; install fastnn again")


def borrow_threads(bint wanted):
    """Has the calling thread use the workers of the process's global runtime, which is PyTorch's, if there is one.

    Returns the setting that it replaces.
    """
    return use_host_runtime(wanted)


def openmp_runtime():
    """The path of the OpenMP library in use, or None in a serial build."""
    return None if openmp_library() == NULL else os.fsdecode(<bytes>openmp_library())


def set_cap(threads):
    global user_cap
    user_cap = min(threads or NO_LIMIT, NO_LIMIT)


def set_quota(threads):
    global cpu_quota
    cpu_quota = min(threads or NO_LIMIT, NO_LIMIT)


def work_alone(bint alone):
    """For the calling thread only. Returns the setting that it replaces."""
    cdef bint before = works_alone()[0]
    works_alone()[0] = alone
    return before


cpdef int available_threads() noexcept:
    # Asked anew each time, and never set: other libraries may share the runtime.
    cdef int threads = min(omp_get_max_threads(), omp_get_thread_limit(), user_cap)
    if workers_are_lost or works_alone()[0]:
        return 1
    return threads if count_is_requested else min(threads, omp_get_num_procs(), cpu_quota)


def before_fork():
    # In the child, libgomp would wait for ever for workers that were not copied.
    global workers, workers_outlive_fork
    workers, workers_outlive_fork = 0, not dismiss_workers()


def after_fork_in_child():
    global workers_are_lost
    workers_are_lost |= workers_outlive_fork


cdef class Job:
    """One call of a kernel. A subclass says in `work` how to do a range of its tasks."""

    cdef void work(self, int64_t first, int64_t last, uint8_t* scratch) noexcept nogil:
        pass

    cdef int run(self, int64_t tasks, int64_t cost, int64_t scratch_bytes, int64_t input_bytes) except -1:
        """Does all tasks, giving each thread `scratch_bytes` of its own."""
        cdef int64_t pitch = padded_bytes(scratch_bytes)
        cdef uint8_t small[SMALL_SCRATCH + 64]
        if cost < COST_TO_RELEASE_GIL and pitch <= SMALL_SCRATCH:
            self.work(0, tasks, on_a_line(small))
            return 0

        cdef int64_t threads = min(tasks, cost // COST_PER_THREAD, (SCRATCH_BUDGET + input_bytes // 20) // pitch)
        cdef int team = available_threads() if threads > 1 else 1
        threads = max(min(threads, team), 1)

        cdef void* memory = PyMem_RawMalloc(threads * (pitch + SHARDS_PER_THREAD) + 64)
        if memory == NULL:
            raise MemoryError(f"cannot allocate {threads * pitch} bytes of scratch")
        cdef uint8_t* scratch = on_a_line(memory)
        with nogil:
            if threads == 1:
                self.work(0, tasks, scratch)
            else:
                share_out(self, tasks, threads, muster(team), scratch, pitch)
        PyMem_RawFree(memory)
        return 0


cdef inline uint8_t* on_a_line(void* memory) noexcept:
    return <uint8_t*>((<uintptr_t>memory + 63) // 64 * 64)


cdef int muster(int team) noexcept nogil:
    """The team, or only the threads that it has already if the system is short of room for the others."""
    global workers
    if team - 1 <= workers or can_start(team - 1 - workers):
        workers = team - 1
    return workers + 1


cdef void share_out(Job job, int64_t tasks, int threads, int team, uint8_t* scratch, int64_t pitch) noexcept nogil:
    """The whole team comes, even if fewer threads have work: libgomp would end the others, and start them again."""
    cdef uint8_t* taken = scratch + threads * pitch
    cdef FloatMode mode = get_float_mode()
    cdef int member
    memset(taken, 0, threads * SHARDS_PER_THREAD)
    for member in prange(threads, num_threads=team, schedule="static", chunksize=1):
        take_shards(job, tasks, member, threads, taken, scratch + member * pitch, mode)


cdef void take_shards(
    Job job, int64_t tasks, int member, int threads, uint8_t* taken, uint8_t* scratch, FloatMode mode
) noexcept nogil:
    """Its own first, whose data the last call left in this core's caches; then, backwards, what others have left."""
    # Flushing subnormals is a mode of each thread, and a worker must round as the caller would.
    cdef FloatMode own_mode = get_float_mode()
    set_float_mode(mode)
    cdef int64_t step, shard, shards = threads * SHARDS_PER_THREAD, own = member * SHARDS_PER_THREAD, first, last
    for step in range(shards):
        shard = own + step if step < SHARDS_PER_THREAD else (own + shards + SHARDS_PER_THREAD - 1 - step) % shards
        first, last = tasks * shard // shards, tasks * (shard + 1) // shards
        if first < last and claim(taken + shard):
            job.work(first, last, scratch)
    set_float_mode(own_mode)
