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

__device__ inline char* dynamic_shared_memory() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}
#endif
