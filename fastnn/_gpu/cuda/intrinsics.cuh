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
APPROXIMATE(quick_sqrt, "sqrt")
APPROXIMATE(quick_reciprocal, "rcp")
APPROXIMATE(quick_log2, "lg2")
APPROXIMATE(quick_exp2, "ex2")

// The same in float64, to about 2**-20.
__device__ inline double quick_reciprocal(double value) {
    asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(value));
    return value;
}
__device__ inline double quick_rsqrt(double value) {
    asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(value));
    return value;
}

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

template <class T> __device__ inline T* computed_here(T* in_global_memory) {
    void* address = in_global_memory;
    asm volatile("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return (T*)address;
}

__device__ inline char* dynamic_shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}
#endif

__device__ inline unsigned short float_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const unsigned bits = __float_as_uint(value);
    return (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
#endif
}
