// norm ** -beta on vectors, for a norm and a result well inside the normal range.
#pragma once

#include "exponential.hpp"

namespace fastnn {

// The coefficient of e**n in (1 - e) ** -exponent.
INLINE constexpr double binomial(double exponent, int n) {
    return (n > 0 ? exponent : 1) * (n > 1 ? (exponent + 1) / 2 : 1) * (n > 2 ? (exponent + 2) / 3 : 1);
}

// norm ** (-QUARTERS / 4), for two or three quarters, from the CPU's estimates: its square roots are no quicker on
// wider vectors. One Newton step mends one estimate or both, to 6e-7 for the worst that x86 allows.
template <int QUARTERS> INLINE Vec<float> inverse_quarter_power(Vec<float> norm) {
    const Vec<float> inverse_root = estimate_inverse_root(norm), root = norm * inverse_root, half = inverse_root * 0.5f;
    if (QUARTERS == 2) return half * mul_add(-root, inverse_root, splat(3.f));
    // With d = 1 - root * inverse_root and e = 1 - root * fourth**2, the power is
    // inverse_root * fourth * (1 + d/4 + e/2).
    const Vec<float> fourth = estimate_inverse_root(root);
    return half * fourth * mul_add(-root, mul_add(fourth, fourth, half), splat(3.5f));
}

// Roots of float64 are slow. A guess at the inverse fourth root from the bits is within 3.2%, and for the error e of
// its fourth power, two binomial series in e refine it.
template <int QUARTERS> INLINE Vec<double> inverse_quarter_power(Vec<double> norm) {
    const auto refined = [&](Vec<double> root, auto quarters, auto terms) INLINED {
        const Vec<double> square = root * root, e = mul_add(-(norm * square), square, splat(1.0));
        const Vec<double> power = quarters == 1 ? root : quarters == 2 ? square : square * root;
        Vec<double> series = splat(binomial(quarters / 4.0, terms));
        unrolled(terms - 1,
                 [&](int n) INLINED { series = mul_add(series, e, splat(binomial(quarters / 4.0, terms - 1 - n))); });
        return mul_add(power * e, series, power);
    };
    const auto guess = (Vec<double>)(0x4FEB0C0B7FA99600 - ((Bits<double>)norm >> 2));
    return refined(refined(guess, Constant<1>{}, Constant<3>{}), Constant<QUARTERS>{}, Constant<3>{});
}

// With norm = m * 2**k, this is m ** -beta * 2 ** (-beta * k). The product beta * k is formed exactly: rounding it
// would cost a large norm its last digits.
template <class T> struct AnyPower {
    T whole, head, tail;  // -beta, and its two parts
    // For |beta| <= 2, m ** -beta is this cubic over its mirror image, to 2e-7 (Pade's approximant).
    T cubic[4] = {(3 - whole) * (2 - whole) * (1 - whole), 3 * (3 - whole) * (2 - whole) * (3 + whole),
                  3 * (3 + whole) * (2 + whole) * (3 - whole), (3 + whole) * (2 + whole) * (1 + whole)};

    // 2 ** (rounded - ROUNDER + rest), where rest is at most a half.
    static INLINE Vec<T> exp2(Vec<T> rounded, Vec<T> rest) {
        const Vec<T> power = mul_add(rest, exp2_slope<T>(rest), splat<T>(1));
        return (Vec<T>)((Bits<T>)power + ((Bits<T>)rounded << MANTISSA_BITS<T>));
    }

    INLINE Vec<T> operator()(Vec<T> norm) const {
        const auto low = (Bits<T>)splat<T>(M_SQRT1_2);  // m lies between this and twice this
        const Bits<T> shifted = (Bits<T>)norm - low;
        const auto m = (Vec<T>)((shifted & ((UInt<T>(1) << MANTISSA_BITS<T>)-1)) + low);
        if constexpr (same<T, float>) {
            const Vec<T> k = cast<T>((Mask<T>)shifted >> MANTISSA_BITS<T>);
            const Vec<T> rounded = mul_add(k, splat(whole), splat(ROUNDER<T>));
            const Vec<T> rest = mul_add(k, splat(tail), mul_add(k, splat(head), ROUNDER<T> - rounded));
            const Vec<T> above = polynomial<T, 4>(m, [&](int n) INLINED { return cubic[n]; });
            const Vec<T> below = polynomial<T, 4>(m, [&](int n) INLINED { return cubic[3 - n]; });
            return above / below * exp2(rounded, rest);
        } else {  // beta may be large, so m goes into the exponent too, by log(m) = 2 atanh(s)
            const Bits<T> biased = (shifted + (Bits<T>)splat<T>(1)) >> MANTISSA_BITS<T>;
            const Vec<T> k = (Vec<T>)(biased | (Bits<T>)splat(ROUNDER<T>)) - (ROUNDER<T> + EXPONENT_BIAS<T>);
            const Vec<T> s = (m - 1) / (m + 1);
            const Vec<T> series = polynomial<T, 10>(s * s, [](int n) INLINED { return 2 / LN2 / (2 * n + 1); });
            const Vec<T> small = mul_add(s * whole, series, k * tail);
            const Vec<T> rounded = mul_add(s * whole, series, k * whole) + ROUNDER<T>;
            return exp2(rounded, mul_add(k, splat(head), ROUNDER<T> - rounded) + small);
        }
    }
};

}  // namespace fastnn
