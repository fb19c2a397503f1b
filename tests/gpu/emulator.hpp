// Enough of CUDA to run the kernels on the host, more strictly than a GPU would.
//
// A block's threads are fibers. Each runs until it meets a barrier or a shuffle, so one that reads what
// another has yet to write finds poison. emulator.py runs each launch in both orders and compares.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("emulated_shared")))

extern char __start_emulated_shared[] __attribute__((weak)), __stop_emulated_shared[] __attribute__((weak));
inline struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int STACK_BYTES = 1 << 16, SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 227 << 10, GUARD = 52 << 10;
enum State { RUNNING, AT_BARRIER, AT_SHUFFLE, DONE };

struct Fiber {
    jmp_buf context;
    State state;
    int line, value, source, result;  // of the barrier or shuffle that it waits at
    bool started;
};

inline Fiber fibers[1024];
inline jmp_buf scheduler;
inline void (*body)();
inline const char* fault;
alignas(16) inline char shared[MOST_SHARED_BYTES + GUARD];

inline int wait(State state, int line = 0, int value = 0, int source = 0) {
    Fiber& self = fibers[threadIdx.x];
    self.state = state, self.line = line, self.value = value, self.source = source;
    if (!_setjmp(self.context)) _longjmp(scheduler, 1);
    return self.result;
}

inline void fiber_main() {
    for (;; wait(DONE)) body();
}

__attribute__((noinline)) inline void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (std::exchange(fibers[thread].started, true)) _longjmp(fibers[thread].context, 1);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};  // not cleared, so few of its pages are touched
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

// Whether `count` fibers from `first` on all wait at the same place.
inline bool agree(const Fiber* first, unsigned count) {
    for (unsigned i = 1; i < count; i++)
        if (first[i].state != first->state || first[i].line != first->line) return false;
    return true;
}

// Runs a warp up to the block's next barrier.
inline void run_warp(unsigned first, bool backwards) {
    Fiber* warp = fibers + first;
    for (;;) {
        for (unsigned lane = 0; lane < 32; lane++) resume(first + (backwards ? 31 - lane : lane));
        if (!fault && !agree(warp, 32)) fault = "the lanes of a warp wait at different barriers or shuffles";
        if (fault || warp->state != AT_SHUFFLE) return;
        for (unsigned lane = 0; lane < 32; lane++) warp[lane].result = warp[warp[lane].source % 32].value;
    }
}

inline void run_block(bool backwards) {
    const unsigned threads = blockDim.x;
    for (;;) {
        for (unsigned first = 0; first < threads && !fault; first += 32)
            run_warp(backwards ? threads - 32 - first : first, backwards);
        if (!fault && !agree(fibers, threads)) fault = "the warps of a block wait at different barriers";
        if (fault || fibers->state == DONE) return;
        int any = 0;
        for (unsigned thread = 0; thread < threads; thread++) any |= fibers[thread].value;
        for (unsigned thread = 0; thread < threads; thread++) fibers[thread].result = any;
    }
}

inline const char* run_grid(unsigned blocks, unsigned threads, int shared_bytes, bool backwards, int poison) {
    gridDim.x = blocks, blockDim.x = threads, fault = nullptr;
    const long static_bytes = __stop_emulated_shared - __start_emulated_shared;
    if (shared_bytes + static_bytes > (static_bytes ? SHARED_BYTES : MOST_SHARED_BYTES))
        return "too much shared memory";
    std::memset(shared, poison, shared_bytes + GUARD);
    for (unsigned block = 0; block < blocks && !fault; block++) {
        blockIdx.x = backwards ? blocks - 1 - block : block;
        std::memset(shared, poison, shared_bytes);
        if (static_bytes) std::memset(__start_emulated_shared, poison, static_bytes);
        run_block(backwards);
    }
    for (int i = shared_bytes; i < shared_bytes + GUARD; i++)
        if (shared[i] != char(poison)) fault = "a write past the end of shared memory";
    if (fault)
        for (Fiber& fiber : fibers) fiber.started = false;
    return fault;
}

template <class T> std::string type_name() {
    if constexpr (std::is_pointer_v<T>) return std::is_const_v<std::remove_pointer_t<T>> ? "input" : "output";
    else
        return (std::is_class_v<T>            ? "V"
                : std::is_floating_point_v<T> ? "f"
                : std::is_signed_v<T>         ? "i"
                                              : "u") +
               std::to_string(sizeof(T));
}

template <class... P> const char* signature(void (*)(P...)) {
    static std::string names;
    names = ((type_name<P>() + " ") + ...);
    return names.c_str();
}

inline void** arguments;
template <class... P, size_t... I> void call(void (*kernel)(P...), std::index_sequence<I...>) {
    kernel(*(P*)arguments[I]...);
}
template <class... P> void call(void (*kernel)(P...)) { call(kernel, std::index_sequence_for<P...>{}); }

template <class To, class From> To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

}  // namespace emulator

// -fsanitize=alignment calls this; a GPU would fault.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
    emulator::fault = "a misaligned access";
    emulator::wait(emulator::DONE);
}

#define EXPORT(kernel)                                                                                      \
    extern "C" __attribute__((visibility("default"))) const char* signature_of_##kernel() {                 \
        return emulator::signature(kernel);                                                                 \
    }                                                                                                       \
    extern "C" __attribute__((visibility("default"))) const char* run_##kernel(                             \
        void** arguments, unsigned blocks, unsigned threads, int shared_bytes, int backwards, int poison) { \
        emulator::arguments = arguments;                                                                    \
        emulator::body = [] { emulator::call(kernel); };                                                    \
        return emulator::run_grid(blocks, threads, shared_bytes, backwards, poison);                        \
    }

#define __syncthreads() emulator::wait(emulator::AT_BARRIER, __LINE__)
#define __syncthreads_or(value) emulator::wait(emulator::AT_BARRIER, __LINE__, bool(value))
#define __shfl_xor_sync(mask, value, distance) \
    emulator::wait(emulator::AT_SHUFFLE, __LINE__, value, threadIdx.x ^ distance)
#define __shfl_up_sync(mask, value, distance) \
    emulator::wait(emulator::AT_SHUFFLE, __LINE__, value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance))

using std::fabs, std::memcpy;
inline char* dynamic_shared_memory() { return emulator::shared; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= ((uint64_t(high) << 32 | low) >> (choices >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}
template <class T> T atomicAdd(T* to, T value) { return std::exchange(*to, *to + value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bits_as<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return emulator::bits_as<double>(bits); }
inline long long __double_as_longlong(double value) { return emulator::bits_as<long long>(value); }
inline float half_to_float(unsigned short bits) { return emulator::bits_as<_Float16>(bits); }
inline unsigned short float_to_half(float value) { return emulator::bits_as<unsigned short>(_Float16(value)); }
template <class T> T computed_here(T value) { return value; }
inline float larger_or_nan(float a, float b) { return a > b || a != a ? a : b; }

// A GPU's are approximate, so these err too: by up to 1.5 of the 2 ulp that CUDA allows, or 2**-22 in the logarithm.
inline float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 * value : value; }
inline float roughly(double exact, float value) {
    const unsigned error = std::isnormal(float(exact)) ? __float_as_uint(value) % 3 - 1 : 0;
    return flushed(__uint_as_float(__float_as_uint(exact) + error));
}
inline float quick_rsqrt(float value) { return roughly(1 / std::sqrt(double(flushed(value))), value); }
inline float quick_sqrt(float value) { return roughly(std::sqrt(double(flushed(value))), value); }
inline float quick_reciprocal(float value) { return roughly(1 / double(flushed(value)), value); }
inline double quick_reciprocal(double value) { return (1 + 0x1p-20) / value; }
inline double quick_rsqrt(double value) { return (1 - 0x1p-20) / std::sqrt(value); }
inline float quick_exp2(float value) { return roughly(std::exp2(double(value)), value); }
inline float quick_log2(float value) {
    return std::log2(double(flushed(value))) + 0x1p-22 * (int(__float_as_uint(value) % 3) - 1);
}
#define rsqrt(value) (1 / std::sqrt(value))
