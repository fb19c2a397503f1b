// norm ** -beta in float32, for a norm from 2**-40 to 2**40 or NaN, and a beta from -2 to 2.
#pragma once

#include "indexing.cuh"
#include "intrinsics.cuh"

struct ThreeQuarters {
    float unused[2];
    INLINE float operator()(float norm) const {
        const float root = quick_rsqrt(norm);
        return root * (root * quick_rsqrt(root));
    }
};

// With norm = m * 2**k, the large part of the exponent, beta * k, is formed exactly: rounding it would cost a large
// norm its last digits.
struct AnyPower {
    float head, tail;  // -beta is their sum, and head has 12 bits
    INLINE float operator()(float norm) const {
        const unsigned unit = __float_as_uint(norm) & 0x7f800000;
        const float k = float(int(unit - 0x3f800000)) * 0x1p-23f, m = norm * __uint_as_float(0x7f000000 - unit);
        return quick_exp2(k * head) * quick_exp2(fmaf(quick_log2(m), head + tail, k * tail));
    }
};
