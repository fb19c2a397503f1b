// The largest or smallest value, and where it stands.
#pragma once

#include "accumulator.hpp"

namespace fastnn {

template <class V> INLINE auto is_nan(V values) { return values != values; }
INLINE auto is_nan(Complex<Doubles> values) { return is_nan(values.real) | is_nan(values.imag); }

template <class T> INLINE Vec<T> highest() {
    if constexpr (is_floating<T>) return infinity<T>();
    else return splat<T>(T(-1) < T(0) ? UInt<T>(-1) >> 1 : UInt<T>(-1));
}
template <class T> INLINE Vec<T> lowest() {
    if constexpr (is_floating<T>) return -infinity<T>();
    else return ~highest<T>();
}

// NaN if any value is.
template <class T, bool LARGEST> struct Extreme {
    using Lane = T;
    using Input = T;
    Vec<T> value;

    static INLINE Extreme identity() { return {LARGEST ? lowest<T>() : highest<T>()}; }
    static INLINE Extreme of(Vec<T> value) { return {value}; }
    INLINE Extreme join(Extreme other) const { return {extreme<LARGEST>(other.value, value)}; }
    INLINE Vec<T> result() const { return value; }
};

// Of the values' bits, less the sign of a floating one: so only a zero gives 0.
template <class S, bool LARGEST> struct ExtremeBits : JoinsAs<Extreme<UInt<S>, LARGEST>, ExtremeBits<S, LARGEST>> {
    using Input = S;
    template <class V> static INLINE ExtremeBits of(V value) {
        if constexpr (is_complex<S>) return {{{(bits_of(value.real) | bits_of(value.imag)) << 1}}};
        else if constexpr (is_floating<S>) return {{{bits_of(value) << 1}}};
        else return {{{bits_of(value)}}};
    }
};

// An integer that rises with the value, or falls unless LARGEST. NaN ranks highest, and both zeros alike.
template <class S, bool LARGEST> INLINE Vec<Int<S>> rank_of(Vec<S> value) {
    using Ranks = Vec<Int<S>>;
    if constexpr (is_floating<S>) {
        const Ranks bits = (Ranks)bits_of(LARGEST ? value + S(0) : S(0) - value);  // which leaves no -0.0
        const Ranks if_negative = (bits >> (8 * sizeof(S) - 1)) & highest<Int<S>>();
        return select(value != value, highest<Int<S>>(), bits ^ if_negative);
    } else {
        const Ranks rank = (Ranks)(value ^ lowest<S>()) ^ lowest<Int<S>>();
        return LARGEST ? rank : ~rank;
    }
}

// The highest rank, and the first place that has it. Values may be joined in any order.
template <class T> struct FirstHighest {
    using Lane = T;
    static constexpr T NOWHERE = T(1) << (8 * sizeof(T) - 2);  // or anywhere beyond
    Vec<T> rank, place;

    static INLINE FirstHighest identity() { return {lowest<T>(), splat(NOWHERE)}; }
    // From a chain that counted `step` places as one, from `first` on, and had a NOWHERE of its own.
    static INLINE FirstHighest renumbered(Vec<T> rank, Vec<T> place, T nowhere, T first, T step) {
        const Vec<UInt<T>> steps = step == 1 ? bits_of(place) : bits_of(place) * UInt<T>(step);
        return {rank, select(exceeds(splat(nowhere), place), (Vec<T>)(steps + UInt<T>(first)), splat(NOWHERE))};
    }
    INLINE FirstHighest join(FirstHighest other) const {
        const auto wins =
            exceeds(other.rank, rank) | (opposite(exceeds(rank, other.rank)) & exceeds(place, other.place));
        // No instruction gives the larger of two 64-bit integers.
        const Vec<T> higher = sizeof(T) == 4 ? extreme<true>(rank, other.rank) : select(wins, other.rank, rank);
        return {higher, select(wins, other.place, place)};
    }
    INLINE Vec<T> result() const { return select(exceeds(splat(NOWHERE), place), place, splat<T>(-1)); }
};

// The same of values, whose own place is 0 until they are moved.
template <class S, bool LARGEST, class T = Int<S>>
struct FirstExtreme : JoinsAs<FirstHighest<T>, FirstExtreme<S, LARGEST, T>> {
    using Input = S;
    static INLINE FirstExtreme of(Vec<S> value) { return {{{cast<T>(rank_of<S, LARGEST>(value)), Vec<T>{}}}}; }
};
template <class S, bool LARGEST, class T> constexpr bool finds_place<FirstExtreme<S, LARGEST, T>> = true;

}  // namespace fastnn
