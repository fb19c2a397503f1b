// What needs PTX. With this, no kernel includes a CUDA header.
#pragma once

#ifdef __CUDACC__
__device__ inline float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Each is one instruction, good to about 2**-22. They flush subnormals, which no caller gives them.
#define APPROXIMATE(name, instruction)                                          \
    __device__ inline float name(float value) {                                 \
        float result;                                                           \
        asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value)); \
        return result;                                                          \
    }
APPROXIMATE(quick_rsqrt, "rsqrt")
APPROXIMATE(quick_reciprocal, "rcp")
APPROXIMATE(quick_log2, "lg2")
APPROXIMATE(quick_exp2, "ex2")

__device__ inline float larger_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}

// Keeps the compiler from putting a value off until its use, which would hold all its inputs in registers.
__device__ inline int computed_here(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

__device__ inline char* dynamic_shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}
#endif
