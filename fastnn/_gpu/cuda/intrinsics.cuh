// What needs PTX. With this, no kernel includes a CUDA header.
#pragma once

#ifdef __CUDACC__
__device__ inline float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Two roundings in one instruction, where the GPU has it. `low` goes to the lower 16 bits.
__device__ inline unsigned floats_to_halves(float low, float high) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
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

// On two float16 or two bfloat16 values in each register. A comparison gives 16 ones for each that it holds for.
constexpr bool HAS_HALF_PAIRS = __CUDA_ARCH__ >= 800, HAS_BFLOAT_PAIRS = __CUDA_ARCH__ >= 900;
#define ON_PAIRS(name, instruction)                                                      \
    template <bool BFLOAT> __device__ inline unsigned name(unsigned a, unsigned b) {     \
        if constexpr (BFLOAT) asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
        else asm(instruction ".f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));                   \
        return a;                                                                        \
    }
ON_PAIRS(pairs_at_most, "set.le.u32")
ON_PAIRS(pairs_unequal, "set.neu.u32")
ON_PAIRS(pairs_larger_or_nan, "max.NaN")

// One byte of a word, as a B, in one instruction: the compiler would take two.
template <class B> __device__ inline int byte_of(unsigned word, int number) {
    int value;
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(value)
        : "r"(word), "r"(B(-1) < 0 ? 0x8880 + 0x1111 * number : 0x4440 + number));
    return value;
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

__device__ inline unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    const auto rounded = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}
