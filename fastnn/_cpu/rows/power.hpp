// norm ** -beta on vectors, for a norm and a result well inside the normal range.
#pragma once

#include <cmath>

#include "simd.hpp"

namespace fastnn {

// In float32, a Newton step on the CPU's estimate, which leaves an error of 2e-7 and the divider free.
struct InverseRoot {
    INLINE Vec<double> operator()(Vec<double> norm) const { return 1 / square_root(norm); }
    INLINE Vec<float> operator()(Vec<float> norm) const {
        const Vec<float> root = estimate_inverse_root(norm);
        const auto half_root = (Vec<float>)((Bits<float>)root - (1 << MANTISSA_BITS<float>));  // spares a multiplier
        return half_root * mul_add(-(norm * root), root, splat(3.f));
    }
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
        const Vec<T> k = exponent_of<T>(shifted);
        const auto m = (Vec<T>)((shifted & ((UInt<T>(1) << MANTISSA_BITS<T>)-1)) + low);

        const Vec<T> s = (m - 1) / (m + 1);  // log(m) = 2 atanh(s)
        const Vec<T> series = polynomial<LOG_TERMS>(s * s, [](int n) INLINED { return log2_term(n); });
        const Vec<T> small = mul_add(s * whole, series, k * tail);

        // In float32, beta is at most 2, and the first term tells the whole part of the exponent well enough.
        const Vec<T> rough = same<T, float> ? splat<T>(log2_term(0)) : series;
        const Vec<T> rounded = mul_add(s, rough * whole, k * whole) + ROUNDER<T>;
        const Vec<T> rest = mul_add(k, splat(head), ROUNDER<T> - rounded) + small;
        const Vec<T> power = polynomial<EXP_TERMS>(rest, [](int i) INLINED { return exp2_term(i); });
        return (Vec<T>)((Bits<T>)power + ((Bits<T>)rounded << MANTISSA_BITS<T>));
    }
};

// Where the sum adds little to the bias, as it mostly does with the usual alpha, a few terms of the binomial series
// in the sum give the power. With t = scale * sum / bias below 2**-6, each term is worth six more bits.
struct Series {
    static constexpr int MOST_TERMS = 9;
    double coefficients[MOST_TERMS];
    double end;  // of the sums that it serves: a power of two, or zero if a coefficient might leave float32's range

    Series() = default;
    Series(double scale, double bias, double beta) {
        const auto is_moderate = [](double value) { return value >= 0x1p-24 && value <= 0x1p24; };
        coefficients[0] = std::pow(bias, -beta);
        for (int n = 1; n < MOST_TERMS; n++)
            coefficients[n] = coefficients[n - 1] * (1 - n - beta) / n * (scale / bias);
        end = 0;
        if (is_moderate(bias) && is_moderate(scale / bias) && is_moderate(coefficients[0]) &&
            is_moderate(std::abs(beta)))
            end = std::ldexp(1, std::ilogb(bias / scale / std::max(std::abs(beta), 1.0)) - 6);
    }
};

template <class T> struct SeriesPower {
    static constexpr int TERMS = same<T, float> ? 4 : Series::MOST_TERMS;
    Vec<T> coefficients[TERMS], end;

    explicit INLINE SeriesPower(const Series& series) : end(splat<T>(series.end)) {
        unrolled(TERMS, [&](int n) INLINED { coefficients[n] = splat<T>(series.end ? series.coefficients[n] : 0); });
    }
    INLINE Vec<T> operator()(Vec<T> sum) const {
        Vec<T> power = coefficients[TERMS - 1];
        unrolled(TERMS - 1, [&](int n) INLINED { power = mul_add(power, sum, coefficients[TERMS - 2 - n]); });
        return power;
    }
};

}  // namespace fastnn
