/* What the CPU offers, and the state of a thread. */
#pragma once

#include <pthread.h>
#include <stdlib.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

static inline int cpu_runs_avx2(void) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    /* The built-in also asks whether the operating system saves the wide registers. */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & bit_F16C);
#else
    return 0;
#endif
}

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

/* Whether the calling thread is to do its calls by itself. */
static inline int* works_alone(void) {
    static thread_local int alone;
    return &alone;
}

/* Whether the system lets so many more threads run at once. A runtime that is refused one ends the process. */
static inline int can_start(int wanted) {
    pthread_t* threads = (pthread_t*)malloc(wanted * sizeof(pthread_t));
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    const auto pass = [](void* gate) -> void* {
        pthread_mutex_lock((pthread_mutex_t*)gate), pthread_mutex_unlock((pthread_mutex_t*)gate);
        return nullptr;
    };
    int started = 0;
    pthread_mutex_lock(&gate);
    while (threads && started < wanted && pthread_create(threads + started, nullptr, pass, &gate) == 0) started++;
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++) pthread_join(threads[i], nullptr);
    free(threads);
    return started == wanted;
}

/* True for the first thread that asks. */
static inline int claim(unsigned char* taken) {
    return !__atomic_load_n(taken, __ATOMIC_RELAXED) && !__atomic_exchange_n(taken, 1, __ATOMIC_RELAXED);
}
