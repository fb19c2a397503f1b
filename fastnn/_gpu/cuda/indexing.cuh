// Turning a flat index into coordinates and offsets. _gpu/arguments.py gives the structs' fields.
#pragma once

#include "types.hpp"

using namespace fastnn;

// A file says how many blocks must fit a multiprocessor: 6 leave a thread 40 registers, 4 leave 64, and 1 sets no
// limit. The code for older GPUs would spill within those.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, __CUDA_ARCH__ >= 900 ? RESIDENT_BLOCKS : 1)
#define BY_VALUE const __grid_constant__  // so that taking its address copies nothing

constexpr int THREADS = 256;

using Index = INDEX;  // int where that holds every offset

template <class T> INLINE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE constexpr T greater(T a, T b) { return a < b ? b : a; }
template <class T> INLINE constexpr T clamped(T value, T low, T high) { return greater(lesser(value, high), low); }

template <class T, int N> struct Pack {
    T item[N];
    INLINE T& operator[](int i) { return item[i]; }
    INLINE const T& operator[](int i) const { return item[i]; }
};

INLINE Index thread_number() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

// A GPU has no integer divider, so this multiplies by 2**(63 + shift) / value, or 2**(31 + shift) / value, rounded up.
struct Divisor {
    i64 value;
    u64 magic;
    unsigned shift, short_magic;

    INLINE i64 quotient(i64 n) const { return __umul64hi(u64(n) << 1, magic) >> shift; }
    INLINE int quotient(int n) const { return __umulhi(unsigned(n) << 1, short_magic) >> shift; }

    // Takes the innermost coordinate off a flat index.
    template <class I> INLINE I peel(I& n) const {
        const I rest = quotient(n), coordinate = n - rest * I(value);
        n = rest;
        return coordinate;
    }
};

struct StridedAxis {
    Divisor length;
    i64 stride;
};

// Up to MOST axes, innermost first. If MOST is 1 or 2 there are exactly so many, which needs no loop.
template <int MOST> struct Axes {
    i64 rank;
    StridedAxis axis[MOST];

    // Of the elements numbered first, first + step, ...
    template <int N> INLINE Pack<Index, N> offsets(Index first, Index step) const {
        Pack<Index, N> rest, total{};
        unrolled(N, [&](int i) { rest[i] = first + i * step; });
        const int outermost = (MOST <= 2 ? MOST : int(rank)) - 1;
#pragma unroll 1
        for (int a = 0; a < outermost; a++)
            unrolled(N, [&](int i) { total[i] += axis[a].length.peel(rest[i]) * Index(axis[a].stride); });
        unrolled(N, [&](int i) { total[i] += rest[i] * Index(axis[outermost].stride); });
        return total;
    }
    INLINE Index offset(Index number) const { return offsets<1>(number, 0)[0]; }
};

template <int KEPT, int REDUCED> struct SplitAxes {
    Axes<KEPT> kept;
    Axes<REDUCED> reduced;

    INLINE Index offset(Index output, Index item) const { return kept.offset(output) + reduced.offset(item); }
};
