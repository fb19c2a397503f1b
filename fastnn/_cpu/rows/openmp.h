/* The OpenMP runtimes that start fastnn's threads, if the build has any. */
#pragma once

/* The workers that the calling thread has in the runtime that it uses, as far as fastnn knows. */
static thread_local int workers;

#ifdef _OPENMP
#include <dlfcn.h>
#include <omp.h>

#include <utility>

static inline const char* file_of(void* function) {
    Dl_info info;
    return dladdr(function, &info) ? info.dli_fname : "";
}

/* Ends the calling thread's idle workers in one runtime; returns whether it could. One older than OpenMP 5 cannot. */
static inline int dismiss_workers_of(void* library) {
    const auto pause = (int (*)(int))dlsym(library, "omp_pause_resource_all");
    const int soft = 1;
    return pause && pause(soft) == 0;
}
#endif

#ifdef OWN_LIBGOMP
/* The dynamic linker would bind `prange` to whichever runtime was loaded first. But fastnn's own, whose workers soon
   sleep, is the better neighbour, and between PyTorch's layers only PyTorch's is quick, whose workers are spinning
   already. So the module is linked to none, and defines the few functions that it calls, to pass them on. */
struct Runtime {
    void* library;
    void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
    void (*barrier)();
    int (*thread_num)(), (*num_threads)(), (*max_threads)(), (*num_procs)(), (*thread_limit)();

    template <class Function> bool find(Function& function, const char* name) {
        return (function = (Function)dlsym(library, name));
    }
    bool open(const char* path) {
        return (library = dlopen(path, RTLD_NOW)) && find(barrier, "GOMP_barrier") &&
               find(thread_num, "omp_get_thread_num") && find(num_threads, "omp_get_num_threads") &&
               find(max_threads, "omp_get_max_threads") && find(num_procs, "omp_get_num_procs") &&
               find(thread_limit, "omp_get_thread_limit") && find(parallel, "GOMP_parallel");
    }
};

static Runtime own_runtime, host_runtime; /* the host's is the one that the process has made global */
static thread_local const Runtime* runtime = &own_runtime;
static thread_local int other_workers;

/* These three are called with the GIL. */
static inline int load_runtime(const char* path) { return own_runtime.open(path); }
static inline int has_host(void) { return host_runtime.parallel || host_runtime.open(nullptr); }
static inline int dismiss_workers(void) {
    if (has_host() && !dismiss_workers_of(host_runtime.library)) host_runtime = own_runtime;
    other_workers = 0;
    return dismiss_workers_of(own_runtime.library);
}

static inline int use_host_runtime(int wanted) {
    const int before = runtime == &host_runtime;
    runtime = wanted && has_host() ? &host_runtime : &own_runtime;
    if (before != (runtime == &host_runtime)) std::swap(workers, other_workers);
    return before;
}

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
    struct Region {
        const Runtime* runtime;
        void (*body)(void*), *data;
    } region{runtime, body, data};
    const auto enter = [](void* entered) {
        runtime = ((Region*)entered)->runtime;
        ((Region*)entered)->body(((Region*)entered)->data);
    };
    runtime->parallel(enter, &region, threads, flags);
}
void GOMP_barrier() { runtime->barrier(); }
int omp_get_thread_num() noexcept { return runtime->thread_num(); }
int omp_get_num_threads() noexcept { return runtime->num_threads(); }
int omp_get_max_threads() noexcept { return runtime->max_threads(); }
int omp_get_num_procs() noexcept { return runtime->num_procs(); }
int omp_get_thread_limit() noexcept { return runtime->thread_limit(); }
}

static inline const char* openmp_library(void) { return file_of((void*)runtime->max_threads); }

#else
static inline int load_runtime(const char*) { return 1; }
static inline int use_host_runtime(int) { return 0; }

#ifdef _OPENMP
static inline const char* openmp_library(void) { return file_of((void*)omp_get_max_threads); }
static inline int dismiss_workers(void) {
    return dismiss_workers_of(dlopen(openmp_library(), RTLD_LAZY | RTLD_NOLOAD));
}
#else
static inline const char* openmp_library(void) { return 0; }
static inline int dismiss_workers(void) { return 1; }
static inline int omp_get_max_threads(void) { return 1; }
static inline int omp_get_num_procs(void) { return 1; }
static inline int omp_get_thread_limit(void) { return 1; }
#endif
#endif
