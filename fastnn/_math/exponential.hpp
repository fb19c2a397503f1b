// The exponential, the logarithm, and the accumulator of a sum of exponentials.
#pragma once

#include "extremes.hpp"
#include "sums.hpp"

namespace fastnn {

constexpr double LN2 = 0.693147180559945309417;
template <class T> constexpr int EXPONENT_BIAS = sizeof(T) == 4 ? 127 : 1023;
// Adding this rounds a small number to an integer, and leaves that integer in the low bits.
template <class T> constexpr T ROUNDER = T(1.5) * (u64(1) << MANTISSA_BITS<T>);

// From term FIRST on. Float64's long ones go by Estrin's scheme, since the length of a chain would set their time.
template <class T, int TERMS, int FIRST = 0, class Coefficient> INLINE Vec<T> polynomial(Vec<T> x, Coefficient c) {
    if constexpr (TERMS == 1) {
        return splat<T>(c(FIRST));
    } else {
        constexpr int LOW = same<T, float> ? 1 : TERMS > 8 ? 8 : TERMS > 4 ? 4 : TERMS > 3 ? 2 : 1;
        Vec<T> power = x;
        for (int n = 1; n < LOW; n *= 2) power *= power;
        return mul_add(polynomial<T, TERMS - LOW, FIRST + LOW>(x, c), power, polynomial<T, LOW, FIRST>(x, c));
    }
}

// (2**x - 1) / x, for x up to a half: Taylor's series, or in float32 a minimax fit, which gives 2**x to 1e-7.
template <class T> INLINE Vec<T> exp2_slope(Vec<T> x) {
    return polynomial<T, same<T, float> ? 5 : 12>(x, [](int n) INLINED {
        constexpr double fitted[] = {0.693146978, 0.240222421, 0.0555073373, 0.00967151265, 0.00132647301};
        if (same<T, float>) return fitted[n];
        double term = 1;
        for (int i = 1; i <= n + 1; i++) term *= LN2 / i;
        return term;
    });
}

// exp(x) * 2**LIFT, as power * (1 + excess), for x up to HIGHEST. The lift keeps the digits of a subnormal result.
template <class T> struct Exponential {
    static constexpr int LIFT = same<T, float> ? 32 : 64;
    static constexpr T DROP = same<T, float> ? 0x1p-32 : 0x1p-64;
    static constexpr T LOWEST = -(EXPONENT_BIAS<T> + LIFT) * LN2, HIGHEST = (EXPONENT_BIAS<T> + 1 - LIFT) * LN2;
    Vec<T> power, excess;

    INLINE explicit Exponential(Vec<T> x) {
        const Vec<T> shift = splat<T>(ROUNDER<T> + (EXPONENT_BIAS<T> + LIFT)), log2_e = splat<T>(1 / LN2);
        x = bound<true>(splat<T>(LOWEST), x);  // whose power is 0
        const Vec<T> rounded = mul_add(x, log2_e, shift), rest = mul_add(x, log2_e, shift - rounded);
        power = from_bits<T>(bits_of(rounded) << MANTISSA_BITS<T>), excess = rest * exp2_slope<T>(rest);
    }
    INLINE Vec<T> lifted() const { return mul_add(power, excess, power); }
};

// With 1 + x = m * 2**k, and log(m) = 2 atanh(s / 2) for s = 2 (m - 1) / (m + 1). x is finite and not negative, or NaN.
template <class T> INLINE Vec<T> log_one_plus(Vec<T> x) {
    const auto exponent = bits_of((x + 1) * T(1.4142135623730951)) >> MANTISSA_BITS<T>;
    const Vec<T> power = from_bits<T>(exponent << MANTISSA_BITS<T>);
    const Vec<T> k = from_bits<T>(exponent | bits_of(splat<T>(ROUNDER<T>))) - (ROUNDER<T> + EXPONENT_BIAS<T>);
    const Vec<T> s = (x + (1 - power)) / ((x + (1 + power)) * T(0.5));
    const Vec<T> series =
        polynomial<T, same<T, float> ? 5 : 10>(s * s, [](int n) INLINED { return 1. / ((2 * n + 1) << 2 * n); });
    return mul_add(k, splat<T>(LN2), s * series);
}

// A sum times an exponential. The compensated one errs only by the change, so slowly rising values lose no digits.
template <class T> INLINE Sum<T> decayed(Sum<T> sum, Exponential<T> by) { return {sum.sum * by.DROP * by.lifted()}; }
template <class T> INLINE Compensated<T> decayed(Compensated<T> sum, Exponential<T> by) {
    const Compensated<T> exact{sum.sum * by.DROP * by.power, sum.error * by.DROP * by.power};
    return exact.join(Compensated<T>::of((exact.sum + exact.error) * by.excess));
}

// The sum is exp(top) * (1 + others). With the 1 apart, the logarithm keeps its digits where the top stands alone.
template <class A> struct Exponentials {
    using Lane = typename A::Lane;
    using Input = Lane;
    Vec<Lane> top;
    A others;

    static INLINE Exponentials identity() { return of(-infinity<Lane>()); }
    static INLINE Exponentials of(Vec<Lane> value) { return {value, A::identity()}; }
    template <class B> static INLINE Exponentials from(Exponentials<B> chain) {
        return {chain.top, A::from(chain.others)};
    }
    INLINE Exponentials join(const Exponentials& other) const {
        const auto leads = top >= other.top;
        const Exponential<Lane> gap(top == other.top ? Vec<Lane>{} : -magnitude(top - other.top));
        const A lower = blend(leads, other.others, others).join(A::of(splat<Lane>(1)));
        return {bound<true>(top, other.top), blend(leads, others, other.others).join(decayed(lower, gap))};
    }
    INLINE Vec<Lane> result() const { return top + log_one_plus<Lane>(others.result()); }  // its logarithm
};

}  // namespace fastnn
