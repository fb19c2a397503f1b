// The blocks that scratch lies in. A few are kept between calls: the system's allocator may hand a freed block back,
// and each of its pages then faults in the next call. No lock guards them, so a fork cannot leave one held.
#pragma once

#include <Python.h>

#include <atomic>

#ifdef __SANITIZE_ADDRESS__
constexpr size_t MOST_KEPT_BYTES = 0;  // a larger block would hide an overrun
#else
constexpr size_t MOST_KEPT_BYTES = 16 << 20;
#endif
constexpr size_t SLOTS = 32;
static std::atomic<size_t*> kept_blocks[SLOTS];  // each starts with its size
static std::atomic<size_t> kept_bytes, threads_seen;
static thread_local const size_t own_slot = threads_seen++;  // where a thread finds what its caches still hold

// One of so many bytes or more, or null. It frees the smaller ones that it meets.
inline void* take_kept_block(size_t bytes) {
    for (size_t i = own_slot; i < own_slot + SLOTS; i++)
        if (size_t* const block = kept_blocks[i % SLOTS].exchange(nullptr)) {
            kept_bytes -= *block;
            if (*block >= bytes) return block + 1;
            PyMem_RawFree(block);
        }
    return nullptr;
}

inline void* take_block(size_t bytes) {
    if (void* const kept = take_kept_block(bytes)) return kept;
    size_t* const block = (size_t*)PyMem_RawMalloc(sizeof(size_t) + bytes);
    if (!block) return nullptr;
    *block = bytes;
    return block + 1;
}

inline void give_back(void* memory) {
    size_t* const block = (size_t*)memory - 1;
    if ((kept_bytes += *block) <= MOST_KEPT_BYTES)
        for (size_t i = own_slot; i < own_slot + SLOTS; i++)
            if (size_t* empty = nullptr; kept_blocks[i % SLOTS].compare_exchange_strong(empty, block)) return;
    kept_bytes -= *block;
    PyMem_RawFree(block);
}
