// norm ** -beta on vectors, for a norm and a result well inside the normal range.
#pragma once

#include <cmath>

#include "simd.hpp"

namespace fastnn {

struct Reciprocal {
    template <class V> INLINE V operator()(V norm) const { return 1 / norm; }
};

// In float32, a Newton step on the CPU's estimate, which leaves an error of 2e-7 and the divider free.
struct InverseRoot {
    INLINE Vec<double> operator()(Vec<double> norm) const { return 1 / square_root(norm); }
    INLINE Vec<float> operator()(Vec<float> norm) const {
        const Vec<float> root = estimate_inverse_root(norm);
        const auto half_root = (Vec<float>)((Bits<float>)root - (1 << MANTISSA_BITS<float>));  // spares a multiplier
        return half_root * mul_add(-(norm * root), root, splat(3.f));
    }
};

struct InverseThreeQuarters {
    template <class V> INLINE V operator()(V norm) const { return InverseRoot{}(norm * square_root(norm)); }
};

// 2 ** (-beta * log2(norm)). With norm = m * 2**k, the large part of the exponent, beta * k, is formed
// exactly: rounding it would cost a large norm its last digits.
template <class T> struct AnyPower {
    static constexpr double LN2 = 0.693147180559945309417;
    static constexpr int LOG_TERMS = same<T, float> ? 3 : 10, EXP_TERMS = same<T, float> ? 6 : 13;
    T whole, head, tail;  // -beta = head + tail, and head has 12 bits

    explicit AnyPower(double beta) : whole(-beta) {
        const double rounded = reinterpret<double>(reinterpret<uint64_t>(-beta) >> 41 << 41);
        head = rounded, tail = -beta - rounded;
    }

    // Evaluates the even and the odd terms side by side, for a chain half as long.
    template <int TERMS, class Coefficient> static INLINE Vec<T> polynomial(Vec<T> x, Coefficient coefficient) {
        Vec<T> sums[2];
#pragma GCC unroll 16
        for (int n = TERMS - 1; n >= 0; n--) {
            const Vec<T> c = splat<T>(coefficient(n));
            sums[n % 2] = n >= TERMS - 2 ? c : mul_add(sums[n % 2], x * x, c);
        }
        return mul_add(sums[1], x, sums[0]);
    }

    // Taylor's series, or in float32 the interpolant at Chebyshev's nodes, which needs a term less.
    static constexpr double log2_term(int n) {
        constexpr double fitted[] = {2.88539042, 0.961588947, 0.595759607};
        return same<T, float> ? fitted[n] : 2 / LN2 / (2 * n + 1);
    }
    static constexpr double exp2_term(int n) {
        constexpr double fitted[] = {1.00000008, 0.693147188, 0.240221075, 0.0555035711, 0.00967603192, 0.00133908634};
        if (same<T, float>) return fitted[n];
        double term = 1;
        for (int i = 1; i <= n; i++) term *= LN2 / i;
        return term;
    }

    INLINE Vec<T> operator()(Vec<T> norm) const {
        const auto low = (Bits<T>)splat<T>(M_SQRT1_2);  // m lies between this and twice this
        const Bits<T> shifted = (Bits<T>)norm + ((Bits<T>)splat<T>(1) - low);
        const Vec<T> k = exponent_of<T>(shifted);
        const auto m = (Vec<T>)((shifted & ((UInt<T>(1) << MANTISSA_BITS<T>) - 1)) + low);

        const Vec<T> s = (m - 1) / (m + 1);  // log(m) = 2 atanh(s)
        const Vec<T> series = polynomial<LOG_TERMS>(s * s, [](int n) INLINED { return log2_term(n); });
        const Vec<T> large = k * head, small = mul_add(s * whole, series, k * tail);

        const Vec<T> n = (large + small + ROUNDER<T>) - ROUNDER<T>;
        return polynomial<EXP_TERMS>(large - n + small, [](int i) INLINED { return exp2_term(i); }) *
               power_of_two<T>(n);
    }
};

// The last resort takes any norm, 0 and inf included.
template <> struct AnyPower<long double> {
    long double beta;
    explicit AnyPower(double beta) : beta(beta) {}
    long double operator()(long double norm) const { return std::pow(norm, -beta); }
};

// Calls body with the quickest of the above that computes norm ** -beta.
template <class T, class Body> INLINE auto with_power(double beta, Body body) {
    if constexpr (lanes<T> > 1) {
        if (beta == 0.75) return body(InverseThreeQuarters{});
        if (beta == 0.5) return body(InverseRoot{});
        if (beta == 1) return body(Reciprocal{});
    }
    return body(AnyPower<T>(beta));
}

}  // namespace fastnn
