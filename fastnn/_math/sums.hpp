// Sums of values and of their squares.
#pragma once

#include "accumulator.hpp"

namespace fastnn {

// Exact for integers, which wrap. For floats its error grows with the number of terms.
template <class T> struct Sum {
    using Lane = T;
    using Input = T;
    Vec<T> sum;

    static INLINE Sum identity() { return {Vec<T>{}}; }
    static INLINE Sum of(Vec<T> value) { return {value}; }
    static INLINE Sum of(Vec<T> value, Vec<T> weight) { return {value * weight}; }
    INLINE Sum join(Sum other) const { return {sum + other.sum}; }
    INLINE Vec<T> result() const { return sum; }
};
template <class T> constexpr bool ignores_zeros<Sum<T>> = true;

template <class T> struct SumOfSquares : JoinsAs<Sum<T>, SumOfSquares<T>> {
    static INLINE SumOfSquares of(Vec<T> value) { return {{{value * value}}}; }
};
template <class T> constexpr bool ignores_zeros<SumOfSquares<T>> = true;

// A sum and its rounding errors, for any number of terms.
template <class T> struct Compensated {
    using Lane = T;
    using Input = T;
    Vec<T> sum, error;

    static INLINE Compensated identity() { return {Vec<T>{}, splat<T>(-0.0)}; }
    // The compiler knows that adding -0.0 changes nothing.
    static INLINE Compensated of(Vec<T> value) { return {value, splat<T>(-0.0)}; }
    static INLINE Compensated from(Sum<T> plain) { return of(plain.sum); }
    static INLINE Compensated from(Sum<u64> exact) { return of(cast<T>((Vec<i64>)exact.sum)); }

    // Dekker's two-sum. It misses some of the error only if the other is the larger, and then less than its last digit.
    INLINE Compensated join(Compensated other) const {
        const Vec<T> next = sum + other.sum;
        return {next, (error + other.error) + (other.sum - (next - sum))};
    }
    INLINE Vec<T> result() const { return is_finite(error) ? sum + error : sum; }
};

// A sum of float64 values can overflow where their mean does not, so huge ones are scaled and summed apart.
template <class A> struct WideSum {
    using Lane = double;
    using Input = double;
    A ordinary, huge;

    static INLINE WideSum identity() { return {A::identity(), A::identity()}; }
    template <class... Weight> static INLINE WideSum of(Doubles value, Weight... weight) {
        const Doubles term = (value * ... * weight);
        const auto is_huge = magnitude(term) > 0x1p900;
        return {A::of(is_huge ? Doubles{} : term), A::of((is_huge ? value : Doubles{}) * 0x1p-128, weight...)};
    }
    template <class B> static INLINE WideSum from(B plain) { return {widened<A>(plain), A::identity()}; }
    template <class B> static INLINE WideSum from(WideSum<B> narrower) {
        return {widened<A>(narrower.ordinary), widened<A>(narrower.huge)};
    }
    INLINE WideSum join(WideSum other) const { return {ordinary.join(other.ordinary), huge.join(other.huge)}; }

    INLINE Doubles over(Doubles count) const {
        const Doubles mean = ordinary.result() / count;
        if (!any(huge.sum != 0)) return mean;
        return huge.sum != 0 ? mean + huge.result() / count * 0x1p128 : mean;
    }
};
template <class A> constexpr bool ignores_zeros<WideSum<A>> = true;

// A variance or a sum of squares is `scaled * unit**2`, which may be out of range where its root is not.
struct Variance {
    Doubles scaled, unit;
    INLINE Doubles itself() const { return scaled * unit * unit; }
    INLINE Doubles root() const { return square_root(scaled) * unit; }
};

// Only float64 has squares that float64 cannot hold. Tiny and huge values are scaled and summed apart (Blue's method).
template <class A> struct WideSquares {
    using Lane = double;
    using Input = double;
    static constexpr double UP = 0x1p600, DOWN = 0x1p-600;
    A tiny, ordinary, huge;

    static INLINE WideSquares identity() { return {A::identity(), A::identity(), A::identity()}; }
    static INLINE WideSquares of(Doubles value) {
        const Doubles zero{};
        const auto is_tiny = magnitude(value) < 0x1p-400, is_huge = magnitude(value) > 0x1p400;
        const Doubles low = (is_tiny ? value : zero) * UP;
        const Doubles middle = (is_tiny | is_huge) ? zero : value;
        const Doubles high = (is_huge ? value : zero) * DOWN;
        return {A::of(low * low), A::of(middle * middle), A::of(high * high)};
    }
    template <class B> static INLINE WideSquares from(B plain) {
        return {A::identity(), widened<A>(plain), A::identity()};
    }
    template <class B> static INLINE WideSquares from(WideSquares<B> narrower) {
        return {widened<A>(narrower.tiny), widened<A>(narrower.ordinary), widened<A>(narrower.huge)};
    }
    INLINE WideSquares join(const WideSquares& other) const {
        return {tiny.join(other.tiny), ordinary.join(other.ordinary), huge.join(other.huge)};
    }

    // Only the largest class that has any values, and the one below it, can matter.
    INLINE Variance result() const {
        const Doubles low = tiny.result(), middle = ordinary.result(), high = huge.result();
        if (!any((low != 0) | (high != 0))) return {middle, splat(1.0)};
        const Doubles larger = high != 0 ? high : middle != 0 ? middle : low;
        const Doubles smaller = high != 0 ? middle : middle != 0 ? low : Doubles{};
        const Doubles scale = high != 0 ? splat(UP) : middle != 0 ? splat(1.0) : splat(DOWN);
        return {larger + smaller * DOWN * DOWN, scale};
    }
};
template <class A> constexpr bool ignores_zeros<WideSquares<A>> = true;

}  // namespace fastnn
