// Kernels with one mistake each, which the emulator must catch.
#include "indexing.cuh"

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
