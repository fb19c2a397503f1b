// Quicker ways of the CPU's own to reach the totals of _math.
#pragma once

#include "reductions.hpp"

namespace fastnn {

template <class Input, class E> INLINE auto load_values(const E* from) {
    if constexpr (!is_complex<E>) return load_as<Input>(from);
    else
        return Complex<Doubles>{build<double>([&](int i) INLINED { return from[i].real; }),
                                build<double>([&](int i) INLINED { return from[i].imag; })};
}

// a.join(b), to the bit. On AMD's CPUs conversions keep the adders busy, so plain sums go to the multiply-add units.
template <class A> INLINE A join_terms(const A& a, const A& b) {
    if constexpr (same<A, Sum<float>> || same<A, Sum<double>>) return {add_elsewhere(a.sum, b.sum)};
    else return a.join(b);
}
INLINE Powers join_terms(const Powers& a, const Powers& b) {
    return {add_elsewhere(a.sum, b.sum), a.squares + b.squares, a.upper + b.upper};
}
template <class A> INLINE Counted<A> join_terms(const Counted<A>& a, const Counted<A>& b) {
    return {join_terms(a.values, b.values), a.count + b.count};
}

// The sums of bytes and of their squares, in integers, and then in doubles: both are exact.
template <class T> struct BytePowers : JoinsAs<Both<Sum<T>, Sum<T>>, BytePowers<T>> {
    static constexpr int64_t MOST_TERMS = int64_t(1) << 37;
    static INLINE BytePowers of(Vec<T> value) {
        const auto halves = (Vec<uint16_t>)value;
        return {{{{value}, {(Vec<T>)(halves * halves)}}}};
    }
};
template <> INLINE PowerSums widened(BytePowers<double> powers) { return {{PowerSums::Both::from(powers)}}; }

// A chain without units, which is right for values of an ordinary size. It gives the bits that units would.
template <class A> struct Unscaled {
    using Lane = double;
    using Input = double;
    A plain;
    Doubles size;  // of the largest value

    static INLINE Unscaled identity() { return {A::identity(), Doubles{}}; }
    template <class... Weight> static INLINE Unscaled of(Doubles value, Weight... weight) {
        return {A::of(value, weight...), magnitude(value)};
    }
    INLINE Unscaled join(Unscaled other) const { return {plain.join(other.plain), bound<true>(size, other.size)}; }
    template <class Total> INLINE operator InUnits<Total>() const {
        return {Total::from(plain), size == 0 ? splat(TINY_UNIT) : splat(1.0)};
    }
};
template <> INLINE ScaledDeviations widened(Unscaled<Differences> chain) { return chain; }
template <> INLINE InUnits<Spread<Exact>> widened(Unscaled<Spread<Sum<double>>> chain) { return chain; }
template <> INLINE Exact widened(Unscaled<SumOfWeights> chain) { return Exact::from(chain.plain); }

// The type of the chain that stands in for another, as long as it is not doubtful.
template <class A> A quicker(A);
template <class A> Unscaled<A> quicker(InUnits<A>);
template <class A, class B> Both<A, Unscaled<B>> quicker(Both<A, InUnits<B>>);
template <class A> PlainWeights<Both<Sum<double>, A>> quicker(InWeightUnits<Both<Sum<double>, A>>);
template <class A> Unscaled<A> sized(A);
template <class A> Unscaled<A> sized(InUnits<A>);
template <class A>
PlainWeights<Both<Sum<double>, decltype(sized(A{}))>> quicker(InWeightUnits<Both<WideSum<Sum<double>>, A>>);
template <class A> Parts<decltype(quicker(A{}))> quicker(Parts<A>);

template <class A> INLINE bool is_doubtful(const A&) { return false; }
template <class A> INLINE bool is_doubtful(const Unscaled<A>& chain) {
    const auto is_unusual = (chain.size > HUGE_SIZE) | ((chain.size < TINY_SIZE) & (chain.size != 0));
    return any(is_unusual & is_finite(chain.size));
}
template <class A, class B> INLINE bool is_doubtful(const Both<A, B>& chain) { return is_doubtful(chain.second); }
template <class A> INLINE bool is_doubtful(const PlainWeights<A>& chain) {
    const Doubles weight = chain.heaviest;
    return any((weight > 0x1p130) | ((weight < 0x1p-150) & (weight != 0))) || is_doubtful(chain.plain);
}
template <class A> INLINE bool is_doubtful(const Parts<A>& chain) {
    return is_doubtful(chain.real) || is_doubtful(chain.imag);
}

}  // namespace fastnn
