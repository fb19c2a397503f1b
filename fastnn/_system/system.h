/* What the CPU and the operating system offer. On Windows, MinGW-w64 supplies the POSIX threads and clock. */
#pragma once

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "host_pool.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* 1 or 0; -1 for a feature that is missing here. The built-in also asks whether the system saves the registers. */
static inline int cpu_supports(const char* feature) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    if (!strcmp(feature, "f16c")) return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#define ASK(name) \
    if (!strcmp(feature, name)) return !!__builtin_cpu_supports(name);
    ASK("avx2") ASK("fma") ASK("avx512f") ASK("avx512vl") ASK("avx512bw") ASK("avx512dq")
#undef ASK
    return -1;
#else
    return 0;
#endif
}

static inline int64_t nanoseconds(void) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * int64_t(1000000000) + now.tv_nsec;
}

/* Whether the system lets so many more threads run at once. A stack of 0 bytes is the default. */
static inline int can_start(int wanted, size_t stack_bytes) {
    pthread_attr_t stack;
    pthread_attr_init(&stack);
    if (stack_bytes) pthread_attr_setstacksize(&stack, stack_bytes);
    pthread_t* threads = (pthread_t*)malloc(wanted * sizeof(pthread_t));
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    const auto pass = [](void* gate) -> void* {
        pthread_mutex_lock((pthread_mutex_t*)gate), pthread_mutex_unlock((pthread_mutex_t*)gate);
        return nullptr;
    };
    int started = 0;
    pthread_mutex_lock(&gate);
    while (threads && started < wanted && pthread_create(threads + started, &stack, pass, &gate) == 0) started++;
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++) pthread_join(threads[i], nullptr);
    free(threads);
    pthread_attr_destroy(&stack);
    return started == wanted;
}

/* Each system defines on_fork; system_pool, its own threads or null; and system_threads, how many those run at once. */
#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static inline void on_fork(void (*)(), void (*)()) {}

/* Tasks that have not begun when the caller's own ends are dropped, since it has taken their shards. */
static inline void run_on_pool(void* pool, void (*task)(void*, size_t), size_t tasks, void* argument) {
    TP_CALLBACK_ENVIRON place;
    InitializeThreadpoolEnvironment(&place);
    SetThreadpoolCallbackPool(&place, PTP_POOL(pool));
    size_t begun = 0;
    auto next = [&] { task(argument, __atomic_add_fetch(&begun, 1, __ATOMIC_RELAXED)); };
    const auto callback = [](PTP_CALLBACK_INSTANCE, void* own, PTP_WORK) { (*(decltype(next)*)own)(); };
    const PTP_WORK work = CreateThreadpoolWork(callback, &next, &place);
    for (size_t i = 1; work && i < tasks; i++) SubmitThreadpoolWork(work);
    task(argument, 0);
    if (work) WaitForThreadpoolWorkCallbacks(work, TRUE), CloseThreadpoolWork(work);
}

/* The process's default pool may grow to 500 threads, and its limit is not ours to set. */
static inline PTP_POOL bounded_pool(void) {
    const PTP_POOL pool = CreateThreadpool(nullptr);
    if (pool) SetThreadpoolThreadMaximum(pool, GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
    return pool;
}

/* In place of MinGW-w64's libgomp, which keeps the workers of every thread that has ended. */
static inline const HostPool* system_pool(void) {
    static const HostPool pool = {bounded_pool(), run_on_pool};
    return &pool;
}
static inline int system_threads(void) {
    DWORD_PTR own = 0, all; /* 0 for a process in several groups of 64 CPUs */
    GetProcessAffinityMask(GetCurrentProcess(), &own, &all);
    return own ? __builtin_popcountll(own) : int(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}
#elif defined(__APPLE__)
#include <dispatch/dispatch.h>
#include <libproc.h>
#include <unistd.h>

static inline void on_fork(void (*)(), void (*)()) {}

static inline bool has_called_exec(void) {
    proc_bsdshortinfo info{};
    proc_pidinfo(getpid(), PROC_PIDT_SHORTBSDINFO, 0, &info, sizeof info);
    return info.pbsi_flags & PROC_FLAG_EXEC;
}

static inline void run_on_pool(void*, void (*task)(void*, size_t), size_t tasks, void* argument) {
    dispatch_apply_f(tasks, DISPATCH_APPLY_AUTO, argument, task);
}

/* Grand Central Dispatch, in place of a second libomp, which would abort beside PyTorch's. A forked child may not
   use it, whether fastnn was loaded before the fork or after. */
static inline const HostPool* system_pool(void) {
    static const pid_t owner = has_called_exec() ? getpid() : 0;
    static const HostPool pool = {nullptr, run_on_pool};
    return owner == getpid() ? &pool : nullptr;
}
static inline int system_threads(void) {
    static const int cpus = int(sysconf(_SC_NPROCESSORS_ONLN));
    return system_pool() ? cpus : 1;
}
#else
#include <dlfcn.h>

static inline void on_fork(void (*before)(), void (*in_child)()) { pthread_atfork(before, nullptr, in_child); }
static inline const HostPool* system_pool(void) { return nullptr; }
static inline int system_threads(void) { return 1; }

/* For finding the OpenMP runtime. */
static inline const char* library_holding(void* address) {
    Dl_info info;
    return dladdr(address, &info) ? info.dli_fname : "";
}
static inline void* library_symbol(const char* library, const char* name) {
    return dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), name);
}
static inline void* process_symbol(const char* name) {
    static void* const process = dlopen(nullptr, RTLD_LAZY);
    return dlsym(process, name);
}
#endif
