// Turning a flat index into coordinates and offsets. The structs are built in _gpu/arguments.py.
#pragma once

#define INLINE __device__ __forceinline__
// Asking for only one block on a multiprocessor keeps the assembler from spilling registers to fit more.
#define KERNEL extern "C" __global__ void __launch_bounds__(256, 1)
#define BY_VALUE const __grid_constant__  // so that taking its address copies nothing

using i64 = long long;
using u64 = unsigned long long;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a < b ? b : a; }

INLINE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE i64 thread_count() { return i64(gridDim.x) * blockDim.x; }

// A GPU has no integer divider, so this multiplies by ceil(2**(63 + shift) / value).
struct Divisor {
    i64 value;
    u64 magic;
    i64 shift;

    INLINE i64 quotient(i64 n) const { return __umul64hi(u64(n) << 1, magic) >> shift; }
    INLINE int quotient(int n) const {
        return __umulhi(unsigned(n) << 1, unsigned((magic + 0xffffffffu) >> 32)) >> shift;
    }

    // Takes the innermost coordinate off a flat index.
    template <class Index> INLINE Index peel(Index& n) const {
        const Index rest = quotient(n), coordinate = n - rest * Index(value);
        n = rest;
        return coordinate;
    }
};

// Up to N axes, innermost first.
template <int N> struct Axes {
    i64 rank;
    struct {
        Divisor length;
        i64 stride;
    } axis[N];

    INLINE i64 offset(i64 index) const {
        i64 total = 0;
#pragma unroll 1
        for (int a = 0; a < rank; a++) total += axis[a].length.peel(index) * axis[a].stride;
        return total;
    }
};
