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
    INLINE Sum times(Vec<T> ratio) const { return {sum * ratio}; }
    INLINE Vec<T> result() const { return sum; }
};
template <class T> constexpr bool ignores_zeros<Sum<T>> = true;

template <class T, class A = Sum<T>> struct SumOfSquares : JoinsAs<A, SumOfSquares<T, A>> {
    static INLINE SumOfSquares of(Vec<T> value) { return {{A::of(value * value)}}; }
    INLINE SumOfSquares times(Vec<T> ratio) const { return {{A::times(ratio).times(ratio)}}; }  // of the values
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
    INLINE Compensated times(Vec<T> ratio) const { return {sum * ratio, error * ratio}; }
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

}  // namespace fastnn
