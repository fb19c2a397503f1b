// Products. Each lane multiplies a different subset of the values, and could overflow where their product does not.
// So the exponent is kept apart from the mantissa, which is real or complex.
#pragma once

#include "accumulator.hpp"

namespace fastnn {

struct WrappingProduct {
    using Lane = u64;
    using Input = u64;
    Vec<u64> product;

    static INLINE WrappingProduct identity() { return {splat<u64>(1)}; }
    static INLINE WrappingProduct of(Vec<u64> value) { return {value}; }
    INLINE WrappingProduct join(WrappingProduct other) const { return {product * other.product}; }
    INLINE Vec<u64> result() const { return product; }
};

INLINE Doubles times(Doubles a, Doubles b) { return a * b; }
INLINE Complex<Doubles> times(Complex<Doubles> a, Doubles b) { return {a.real * b, a.imag * b}; }
INLINE Complex<Doubles> times(Complex<Doubles> a, Complex<Doubles> b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

// The power of two that stands in the exponent's bits; of a complex number, its larger part's.
INLINE Doubles leading_power(Doubles value) { return from_bits<double>(bits_of(value) & u64(0x7ff) << 52); }
INLINE Doubles leading_power(Complex<Doubles> value) {
    return bound<true>(leading_power(value.real), leading_power(value.imag));
}

// Five factors of type float cannot leave the range of float64, so it is enough to settle now and then. Two of a
// wider type S can, so each of those is settled first.
template <class S> struct Factors {
    using Lane = double;
    using Input = Either<is_complex<S>, S, double>;
    using Number = Either<is_complex<S>, Complex<Doubles>, Doubles>;
    Number mantissa;
    Vec<u64> exponent;

    static INLINE Factors identity() {
        if constexpr (is_complex<S>) return {{splat(1.0), Doubles{}}, Vec<u64>{}};
        else return {splat(1.0), Vec<u64>{}};
    }
    static INLINE Factors of(Number value) {
        const Factors factor{value, Vec<u64>{}};
        return same<S, float> ? factor : settled(factor);
    }
    INLINE Factors join(Factors other) const { return {times(mantissa, other.mantissa), exponent + other.exponent}; }
};

// The mantissa ends up from 1/2 to 1; or from 2**-52 to 8, if it was subnormal or nearly the largest.
template <class S> INLINE Factors<S> settled(Factors<S> state) {
    const Vec<u64> power = bits_of(bound<false>(leading_power(state.mantissa), splat(0x1p1021)));
    const Doubles half_inverse = from_bits<double>((u64(2 * 1023 - 1) << 52) - power);
    return {times(state.mantissa, half_inverse), state.exponent + (power >> 52) - 1022};
}

// For any number of factors: its mantissa stays near that of the latest.
template <class S> struct Product : JoinsAs<Factors<S>, Product<S>> {
    template <class Narrower> static INLINE Product from(Factors<Narrower> chain) {
        return {{{chain.mantissa, chain.exponent}}};
    }
    INLINE Product join(Product other) const { return {{settled(Factors<S>(*this)).join(other)}}; }

    // In two steps, since the exponent may be beyond that of any float64.
    INLINE auto result() const {
        const Vec<i64> exponent =
            bound<true>(bound<false>((Vec<i64>)this->exponent, splat<i64>(2040)), splat<i64>(-2040));
        const Vec<u64> biased_twice = (Vec<u64>)(exponent + 2 * 1023), half = biased_twice >> 1;
        return times(times(this->mantissa, from_bits<double>(half << 52)),
                     from_bits<double>((biased_twice - half) << 52));
    }
};

}  // namespace fastnn
