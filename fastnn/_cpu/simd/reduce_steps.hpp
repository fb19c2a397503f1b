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

// Differences as they are, which is right for values of an ordinary size. It gives the bits that units would.
struct PlainDifferences {
    using Lane = double;
    using Input = double;
    Differences differences;
    Doubles size;  // of the largest value

    static INLINE PlainDifferences identity() { return {Differences::identity(), Doubles{}}; }
    static INLINE PlainDifferences of(Doubles value) { return {Differences::of(value), magnitude(value)}; }
    INLINE PlainDifferences join(PlainDifferences other) const {
        return {differences.join(other.differences), bound<true>(size, other.size)};
    }
};
template <> INLINE ScaledDeviations widened(PlainDifferences chain) {
    return {Deviations::from(chain.differences), chain.size == 0 ? splat(TINY_UNIT) : splat(1.0)};
}

// The type of the chain that stands in for another, as long as it is not doubtful.
template <class A> A quicker(A);
PlainDifferences quicker(InUnits<Differences>);
template <class A> Both<A, PlainDifferences> quicker(Both<A, InUnits<Differences>>);
template <class A> Parts<decltype(quicker(A{}))> quicker(Parts<A>);

INLINE bool is_doubtful(const PlainDifferences& chain) {
    const auto is_unusual = (chain.size > HUGE_SIZE) | ((chain.size < TINY_SIZE) & (chain.size != 0));
    return any(is_unusual & (chain.differences.count > 0));
}
template <class A> INLINE bool is_doubtful(const Both<A, PlainDifferences>& chain) { return is_doubtful(chain.second); }
template <class A> INLINE bool is_doubtful(const Parts<A>& chain) {
    return is_doubtful(chain.real) || is_doubtful(chain.imag);
}

}  // namespace fastnn
