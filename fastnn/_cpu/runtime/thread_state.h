/* The state of a thread, and flags that threads share. */
#pragma once

#include <stdint.h>

/* The calling thread's rounding and flush-to-zero modes. */
#if defined(__x86_64__)
#include <xmmintrin.h>
typedef unsigned FloatMode;
static inline FloatMode get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(FloatMode mode) { _mm_setcsr(mode); }
#else
#include <fenv.h>
typedef fenv_t FloatMode;
static inline FloatMode get_float_mode(void) {
    FloatMode mode;
    fegetenv(&mode);
    return mode;
}
static inline void set_float_mode(FloatMode mode) { fesetenv(&mode); }
#endif

struct ThreadState {
    const struct HostPool* host;           /* whose threads the current call uses, or null */
    int team;                              /* that its host has given it, or 0 */
    int workers;                           /* that it has started, as far as fastnn knows */
    int pool_is_lost, pool_outlives_fork;  /* the runtime counts on workers that a fork has left behind */
    int64_t held_scratch;                  /* of a job that runs others, which then have less */
    int64_t credit, pause_end, pause_cost; /* see note_saving in threads.pyx */
};
static inline ThreadState* this_thread(void) {
    static thread_local ThreadState state;
    return &state;
}

/* True for the first thread that asks. */
static inline int claim(unsigned char* taken) {
    return !__atomic_load_n(taken, __ATOMIC_RELAXED) && !__atomic_exchange_n(taken, 1, __ATOMIC_ACQUIRE);
}
