// Two elements of a half type in one register. The accumulators that only compare and select work on both at once.
#pragma once

#include "extremes.hpp"

template <class E> constexpr bool has_pairs = same<E, Half> ? HAS_HALF_PAIRS : same<E, BFloat> && HAS_BFLOAT_PAIRS;

struct PairMask {
    unsigned bits;  // 16 ones for each element that it holds for
    INLINE PairMask operator|(PairMask other) const { return {bits | other.bits}; }
};

template <class E> struct Pair {
    unsigned bits;
    INLINE PairMask operator<=(Pair other) const { return {pairs_at_most<same<E, BFloat>>(bits, other.bits)}; }
    INLINE PairMask operator!=(Pair other) const { return {pairs_unequal<same<E, BFloat>>(bits, other.bits)}; }
};

INLINE unsigned select(PairMask mask, unsigned a, unsigned b) { return mask.bits & a | ~mask.bits & b; }
template <class E> INLINE Pair<E> select(PairMask mask, Pair<E> a, Pair<E> b) { return {select(mask, a.bits, b.bits)}; }

template <bool LARGER, class E> INLINE Pair<E> extreme(Pair<E> a, Pair<E> b) {
    static_assert(LARGER);
    return {pairs_larger_or_nan<same<E, BFloat>>(a.bits, b.bits)};
}
