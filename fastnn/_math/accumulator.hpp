// The formulas in this folder are read by the C++ compiler, where a Vec is a vector of lanes, and by NVRTC, where it is
// one number. So they use only operators, `?:` and the few lane functions that both devices have.
//
// An accumulator is a struct of equally wide Vecs, its fields, that stands for the values seen so far. It has
//   Lane, Input       the type of a field's lanes, and the one that elements are converted to
//   identity()        the state of no values
//   of(value)         the state of one; some take its weight too
//   a.join(b)         the state of both
//   result()          perhaps: what it stands for
//   from(narrower)    perhaps: the same state as a cheaper accumulator holds, which is right for fewer or tamer values
#pragma once

#ifdef FASTNN_VECTOR_BYTES
#include "elements.hpp"
#else
#include "lanes.cuh"
#endif

namespace fastnn {

using Doubles = Vec<double>;

template <class T> INLINE Vec<T> infinity() {
    return from_bits<T>(splat<UInt<T>>(sizeof(T) == 4 ? 0x7f800000 : UInt<T>(u64(0x7ff) << 52)));
}
template <class T> INLINE Vec<T> not_a_number() { return from_bits<T>(splat<UInt<T>>(UInt<T>(-1) >> 1)); }

template <class A> constexpr int FIELDS = sizeof(A) / sizeof(Vec<typename A::Lane>);

// For an engine, which stores and shuffles fields without knowing them.
template <class A> INLINE Vec<typename A::Lane> field_of(const A& state, int number) {
    return load((const typename A::Lane*)&state + number * lanes<typename A::Lane>);
}
template <class A, class Field> INLINE A from_fields(Field field) {
    using T = typename A::Lane;
    A state;
    unrolled(FIELDS<A>, [&](int number) INLINED { store((T*)&state + number * lanes<T>, Vec<T>(field(number))); });
    return state;
}

template <class A, class M> INLINE A blend(M mask, const A& a, const A& b) {
    return from_fields<A>([&](int f) INLINED { return mask ? field_of(a, f) : field_of(b, f); });
}

// With the identity in the other lanes.
template <class A, class M> INLINE A only_where(M mask, A state) {
    const A none = A::identity();
    return from_fields<A>([&](int f) INLINED { return select(mask, field_of(state, f), field_of(none, f)); });
}

template <class To, class From> INLINE To widened(From state) {
    if constexpr (same<To, From>) return state;
    else return To::from(state);
}

// An accumulator overrides those of these that it needs. Settling tidies a state, as a product takes its exponent out,
// and an engine does so after every four terms.
template <class A> INLINE A settled(A state) { return state; }
template <class A> constexpr bool ignores_zeros = false;
template <class A> constexpr bool finds_place = false;

// The state of the same values, had they come so many places later.
template <class A, class Distance> INLINE A moved(A state, Distance distance) {
    if constexpr (finds_place<A>) state.place += distance;
    return state;
}

// The base of an accumulator that joins as A does, but takes other terms.
template <class A, class Self> struct JoinsAs : A {
    static INLINE Self identity() { return {{A::identity()}}; }
    INLINE Self join(const Self& other) const { return {{A::join(other)}}; }
    template <class Narrower> static INLINE Self from(Narrower chain) { return {{A::from(chain)}}; }
};

// Two accumulators of the same values.
template <class A, class B> struct Both {
    using Lane = typename A::Lane;
    using Input = typename A::Input;
    A first;
    B second;

    static INLINE Both identity() { return {A::identity(), B::identity()}; }
    template <class... Weight> static INLINE Both of(Vec<Input> value, Weight... weight) {
        return {A::of(value, weight...), B::of(value, weight...)};
    }
    INLINE Both join(const Both& other) const { return {first.join(other.first), second.join(other.second)}; }
    template <class C, class D> static INLINE Both from(Both<C, D> narrower) {
        return {widened<A>(narrower.first), widened<B>(narrower.second)};
    }
};

// With the number of values. Where none is left out, an engine folds A alone and knows the count.
template <class A> struct Counted {
    using Lane = typename A::Lane;
    using Input = typename A::Input;
    A values;
    Vec<Lane> count;

    static INLINE Counted identity() { return {A::identity(), Vec<Lane>{}}; }
    static INLINE Counted of(Vec<Input> value) { return {A::of(value), splat<Lane>(1)}; }
    INLINE Counted join(const Counted& other) const { return {values.join(other.values), count + other.count}; }
    template <class B> static INLINE Counted from(Counted<B> narrower) {
        return {widened<A>(narrower.values), cast<Lane>(narrower.count)};
    }
};
template <class A> INLINE Counted<A> settled(Counted<A> state) { return {settled(state.values), state.count}; }

template <class A> INLINE A uncounted(A state) { return state; }
template <class A> INLINE A uncounted(Counted<A> state) { return state.values; }
template <class A> using Uncounted = decltype(uncounted(A{}));
template <bool HAS_GAPS, class A> using Held = Either<HAS_GAPS, A, Uncounted<A>>;

// An accumulator for each part of complex numbers: the real one is the first.
template <class A> struct Parts : JoinsAs<Both<A, A>, Parts<A>> {
    using Input = Complex<double>;
    template <class... Weight> static INLINE Parts of(Complex<Doubles> value, Weight... weight) {
        return {{{A::of(value.real, weight...), A::of(value.imag, weight...)}}};
    }
    INLINE Complex<Doubles> result() const { return {this->first.result(), this->second.result()}; }
};
template <class A> INLINE Parts<A> settled(Parts<A> state) { return {{{settled(state.first), settled(state.second)}}}; }

}  // namespace fastnn
