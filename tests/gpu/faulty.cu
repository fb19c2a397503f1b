// Kernels with one mistake each, which the emulator must catch.
#include "indexing.cuh"

constexpr int RESIDENT_BLOCKS = 1;

KERNEL reverse(const float* x, float* y, i64 wait) {
    __shared__ float staged[64];
    staged[threadIdx.x] = x[threadIdx.x];
    if (wait) __syncthreads();
    y[threadIdx.x] = staged[63 - threadIdx.x];
}

KERNEL shift(const float* x, float* y, i64 read, i64 write) { y[threadIdx.x + write] = x[threadIdx.x + read]; }

KERNEL wide_copy(const float* x, float* y) {
    struct alignas(16) Wide { float item[4]; };
    if (threadIdx.x == 0) *(Wide*)y = *(const Wide*)x;
}

KERNEL divergent(const float*, float*) {
    if (threadIdx.x < 32) __syncthreads();
}

template <int WORDS> struct Words {
    i64 word[WORDS];
};

// Each instance has a table of its own.
template <class T> INLINE void reverse_numbers(float* y) {
    __shared__ T table[THREADS];
    table[threadIdx.x] = threadIdx.x;
    __syncthreads();
    y[threadIdx.x] = table[THREADS - 1 - threadIdx.x];
}

KERNEL two_tables(float* y, BY_VALUE Words<1> p) { p.word[0] ? reverse_numbers<int>(y) : reverse_numbers<float>(y); }

KERNEL long_parameters(float* y, BY_VALUE Words<512> p) { *y = p.word[511]; }

// The launch code does not see a field with a default.
struct WithDefault {
    i64 word[1];
    i64 unread = 0;
};

KERNEL unread_field(float* y, BY_VALUE WithDefault p) { *y = p.word[0]; }

extern "C" __global__ void __launch_bounds__(128) small_blocks(float* y, BY_VALUE Words<1> p) { *y = p.word[0]; }
