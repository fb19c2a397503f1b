/* The OpenMP runtime that `prange` is bound to, which another library may have loaded; or what stands in for one. */
#pragma once

#include "system.h"

#ifdef _OPENMP
#include <omp.h>

static inline const char* openmp_library(void) { return library_holding((void*)omp_get_max_threads); }

/* Looked up, not linked: the runtime that came first may be older than OpenMP 5. */
static const auto pause_runtime = (int (*)(int))library_symbol(openmp_library(), "omp_pause_resource_all");

/* Ends the calling thread's idle workers, and returns whether it could. */
static inline int dismiss_workers(void) { return pause_runtime && pause_runtime(1 /* omp_pause_soft */) == 0; }

/* Whether another library has made this runtime the whole process's, as PyTorch does. */
static inline int runtime_is_shared(void) {
    return process_symbol("omp_get_max_threads") == (void*)omp_get_max_threads;
}
#else
static inline const char* openmp_library(void) { return 0; }
static inline int dismiss_workers(void) { return 1; }
static inline int runtime_is_shared(void) { return 0; }
static inline int omp_get_num_procs(void) { return system_threads(); }
static inline int omp_get_thread_limit(void) { return system_pool() ? INT32_MAX : 1; }
static inline int omp_get_max_threads(void) {
    static const int requested = getenv("OMP_NUM_THREADS") ? atoi(getenv("OMP_NUM_THREADS")) : 0;
    return requested > 0 ? requested : system_threads();
}
#endif
