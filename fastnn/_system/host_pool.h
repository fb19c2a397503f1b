/* Another library's threads, which a call may use in place of OpenMP's. */
#pragma once

#include <stddef.h>

struct HostPool {
    void* context;
    /* Calls task(argument, i) for each i below `tasks`, and returns when all have ended. */
    void (*run)(void* context, void (*task)(void*, size_t), size_t tasks, void* argument);
};
