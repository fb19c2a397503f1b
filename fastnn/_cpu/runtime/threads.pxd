from libc.stdint cimport int64_t, uint8_t

ctypedef void (*Task)(void* argument, size_t number) noexcept nogil

cdef extern from "host_pool.h" nogil:
    cdef struct HostPool:
        void* context
        void (*run)(void* context, Task task, size_t tasks, void* argument) noexcept nogil

cdef extern from "thread_state.h" nogil:
    ctypedef struct FloatMode:
        pass

# What is left of a thread's scratch. See `take` in tiles/views.pxd.
cdef struct Scratch:
    uint8_t* next
    uint8_t* end

# The threads of one call. Members have tasks; any further threads only come along.
cdef struct Team:
    int members, threads
    void* job
    int64_t tasks, scratch_bytes
    uint8_t* scratch
    uint8_t* taken  # for each shard of the tasks
    int64_t* alone  # for each member, how long all the tasks would take at its pace
    FloatMode mode

cdef int64_t affordable_threads(int64_t scratch_bytes, int64_t input_bytes) noexcept nogil
cpdef int available_threads() noexcept nogil
cpdef int set_team(int threads) noexcept nogil


cdef class Job:
    cdef int64_t scratch_bytes  # for each thread, if the job can be a stage of another
    cdef bint compute(self) noexcept nogil
    cdef bint compute_on(self, const HostPool* pool) noexcept nogil
    cdef void work(self, int64_t first, int64_t last, Scratch scratch) noexcept nogil
    cdef void spread(self, Team* team) noexcept nogil
    cdef void take_tasks(self, Team* team, int member) noexcept nogil
    cdef bint run(self, int64_t tasks, int64_t cost, int64_t scratch_bytes, int64_t input_bytes) noexcept nogil
    cdef bint run_on(self, int64_t most_threads, int64_t tasks, int64_t cost, int64_t scratch_bytes) noexcept nogil


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int64_t round_up(int64_t a, int64_t multiple) noexcept nogil:
    return ceil_div(a, multiple) * multiple


cdef inline int64_t padded_bytes(int64_t size) noexcept nogil:
    """The room for a buffer in scratch: whole cache lines, and one more for vectors that overshoot."""
    return round_up(size, 64) + 64
