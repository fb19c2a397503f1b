/* What the CPU and the OpenMP runtime offer, with or without OpenMP in the build. */
#pragma once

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

/* True for the first thread that asks. */
static inline int claim(unsigned char* taken) {
    return !__atomic_load_n(taken, __ATOMIC_RELAXED) && !__atomic_exchange_n(taken, 1, __ATOMIC_RELAXED);
}

#ifdef _OPENMP
#include <dlfcn.h>
#include <omp.h>

/* The file of the runtime that this module is bound to, which may be one that PyTorch loaded. */
static inline const char* openmp_library(void) {
    Dl_info info;
    return dladdr((void*)omp_get_max_threads, &info) ? info.dli_fname : "";
}

/* Ends the calling thread's idle workers; returns whether it could. The function is looked up
   because a runtime older than OpenMP 5 may have been loaded before ours. */
static inline int dismiss_workers(void) {
    typedef int (*Pause)(int);
    static const Pause pause =
        (Pause)dlsym(dlopen(openmp_library(), RTLD_LAZY | RTLD_NOLOAD), "omp_pause_resource_all");
    const int soft = 1;
    return pause && pause(soft) == 0;
}
#else
static inline const char* openmp_library(void) { return 0; }
static inline int dismiss_workers(void) { return 1; }
static inline int omp_get_max_threads(void) { return 1; }
static inline int omp_get_num_procs(void) { return 1; }
static inline int omp_get_thread_limit(void) { return 1; }
#endif
