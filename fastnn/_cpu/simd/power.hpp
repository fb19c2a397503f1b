// norm ** -beta on vectors, for a norm and a result well inside the normal range.
#pragma once

#include "simd.hpp"

namespace fastnn {

// The coefficient of e**n in (1 - e) ** -exponent.
INLINE constexpr double binomial(double exponent, int n) {
    return (n > 0 ? exponent : 1) * (n > 1 ? (exponent + 1) / 2 : 1) * (n > 2 ? (exponent + 2) / 3 : 1);
}

// norm ** (-QUARTERS / 4), for two or three quarters. A Newton step on the CPU's estimate leaves an error of 2e-7.
template <int QUARTERS> INLINE Vec<float> inverse_quarter_power(Vec<float> norm) {
    if (QUARTERS == 3) norm *= square_root(norm);
    const Vec<float> root = estimate_inverse_root(norm);
    return root * mul_add(norm * root, root * -0.5f, splat(1.5f));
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

// 2 ** (-beta * log2(norm)). With norm = m * 2**k, the large part of the exponent, beta * k, is formed
// exactly: rounding it would cost a large norm its last digits.
template <class T> struct AnyPower {
    static constexpr double LN2 = 0.693147180559945309417;
    static constexpr int LOG_TERMS = same<T, float> ? 3 : 10, EXP_TERMS = same<T, float> ? 6 : 13;
    static constexpr int EXPONENT_BIAS = std::numeric_limits<T>::max_exponent - 1;
    // Adding this rounds a small number to an integer, and leaves that integer in the low bits.
    static constexpr T ROUNDER = T(1.5) * (u64(1) << MANTISSA_BITS<T>);
    T whole, head, tail;  // -beta, and its two parts

    // Estrin's scheme, from term FIRST on: the length of the chain sets the loop's time, not the number of steps.
    template <int TERMS, int FIRST = 0, class Coefficient> static INLINE Vec<T> polynomial(Vec<T> x, Coefficient c) {
        if constexpr (TERMS == 1) {
            return splat<T>(c(FIRST));
        } else {
            constexpr int LOW = TERMS > 8 ? 8 : TERMS > 4 ? 4 : TERMS > 3 ? 2 : 1;
            Vec<T> power = x;
            for (int n = 1; n < LOW; n *= 2) power *= power;
            return mul_add(polynomial<TERMS - LOW, FIRST + LOW>(x, c), power, polynomial<LOW, FIRST>(x, c));
        }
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
        const Vec<T> k = (Vec<T>)((shifted >> MANTISSA_BITS<T>) | (Bits<T>)splat(ROUNDER)) - (ROUNDER + EXPONENT_BIAS);
        const auto m = (Vec<T>)((shifted & ((UInt<T>(1) << MANTISSA_BITS<T>)-1)) + low);

        const Vec<T> s = (m - 1) / (m + 1);  // log(m) = 2 atanh(s)
        const Vec<T> series = polynomial<LOG_TERMS>(s * s, [](int n) INLINED { return log2_term(n); });
        const Vec<T> small = mul_add(s * whole, series, k * tail);

        // In float32, beta is at most 2, and the first term tells the whole part of the exponent well enough.
        const Vec<T> rough = same<T, float> ? splat<T>(log2_term(0)) : series;
        const Vec<T> rounded = mul_add(s, rough * whole, k * whole) + ROUNDER;
        const Vec<T> rest = mul_add(k, splat(head), ROUNDER - rounded) + small;
        const Vec<T> power = polynomial<EXP_TERMS>(rest, [](int i) INLINED { return exp2_term(i); });
        return (Vec<T>)((Bits<T>)power + ((Bits<T>)rounded << MANTISSA_BITS<T>));
    }
};

}  // namespace fastnn
