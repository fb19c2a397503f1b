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

template <class V> INLINE auto is_number(V values) { return values == values; }
INLINE auto is_number(Complex<Doubles> values) { return ~is_nan(values); }

// a + b, to the bit, on the multiply-add units: on AMD's CPUs, conversions keep the adders busy.
template <class V> INLINE V add_elsewhere(V a, V b) {
#ifdef FASTNN_AVX
    if constexpr (same<V, Vec<float>>) asm("vfmadd231ps %2, %1, %0" : "+v"(a) : "v"(b), "v"(splat(1.f)));
    else asm("vfmadd231pd %2, %1, %0" : "+v"(a) : "v"(b), "v"(splat(1.0)));
    return a;
#else
    return a + b;
#endif
}

template <class A> INLINE A join_terms(const A& a, const A& b) {
    if constexpr (same<A, Sum<float>> || same<A, Sum<double>>) return {add_elsewhere(a.sum, b.sum)};
    else if constexpr (same<A, Powers>) return {add_elsewhere(a.sum, b.sum), a.squares + b.squares, a.upper + b.upper};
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
template <> INLINE Exact widened(Unscaled<SumOfWeights> chain) { return Exact::from(chain.plain); }

// The type of the chain that stands in for another, as long as it is not doubtful. It gives the same bits.
template <class A> A quicker(A);
template <class A> Unscaled<A> quicker(InUnits<A>);
template <class A, class B> Both<A, Unscaled<B>> quicker(Both<A, InUnits<B>>);
template <class A> Unscaled<Both<Sum<double>, A>, true> quicker(InWeightUnits<Both<Sum<double>, A>>);
template <class A> Unscaled<A> sized(A);
template <class A> Unscaled<A> sized(InUnits<A>);
template <class A>
Unscaled<Both<Sum<double>, decltype(sized(A{}))>, true> quicker(InWeightUnits<Both<WideSum<Sum<double>>, A>>);
template <class A> Parts<decltype(quicker(A{}))> quicker(Parts<A>);

template <class A> INLINE bool is_doubtful(const A&) { return false; }
template <class A> INLINE bool is_doubtful(const Unscaled<A>& chain) {
    const auto is_unusual = (chain.size > HUGE_SIZE) | ((chain.size < TINY_SIZE) & (chain.size != 0));
    return any(is_unusual & is_finite(chain.size));
}
template <class A, class B> INLINE bool is_doubtful(const Both<A, B>& chain) { return is_doubtful(chain.second); }
template <class A> INLINE bool is_doubtful(const Unscaled<A, true>& chain) {
    return any((chain.size > 0x1p130) | ((chain.size < 0x1p-150) & (chain.size != 0))) || is_doubtful(chain.plain);
}
template <class A> INLINE bool is_doubtful(const Parts<A>& chain) {
    return is_doubtful(chain.first) || is_doubtful(chain.second);
}

}  // namespace fastnn
