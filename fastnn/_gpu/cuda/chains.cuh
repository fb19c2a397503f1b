// The chain that a thread folds elements into. It is the formula's own, unless a cheaper one leads to that.
// HALF_RESULT says that float16 elements give a float16 result, for which a sum in float32 has digits to spare.
#pragma once

#include "results.cuh"

// An extreme of values that come in the order of their places, so that a later one never wins a tie.
template <class S, bool LARGEST> struct Leader {
    using Input = S;
    S value;
    Index place;

    static INLINE Leader identity() { return {Extreme<S, LARGEST>::identity().value, GAPS ? -1 : 0}; }
};

// Integers of 16 bits at most are added as integers. Their squares, and those of half types, need no settling.
constexpr bool IS_SHORT = sizeof(ELEMENT) <= 2, IS_BYTE = sizeof(ELEMENT) == 1;
using Term = Either<is_floating<ELEMENT>, double, int>;
using Square = Either<IS_BYTE, int, Widest<Term>>;
using Tally = Count<int, int>;

// The type that stands in for a chain.
template <class A> A quicker(A);
Sum<Either<IS_SHORT, int, u64>> quicker(Sum<u64>);
Sum<Either<HALF_RESULT, float, Either<IS_SHORT, Term, double>>> quicker(Sum<double>);
Either<sizeof(ELEMENT) == 4, Sum<double>, WideSum<Sum<double>>> quicker(WideSum<Sum<double>>);
SumOfSquares<Either<IS_SHORT, Square, double>> quicker(SumOfSquares<double>);
Either<IS_SHORT, Both<Sum<Term>, SumOfSquares<Square>>, Powers> quicker(Powers);
template <class S, bool LARGEST, class T>
Either<SCATTERED_PLACES, FirstExtreme<S, LARGEST, T>, Leader<S, LARGEST>> quicker(FirstExtreme<S, LARGEST, T>);

// Beside float32 values, weights of an ordinary size need no unit. Any other makes their sum inf.
using WeightedSums = Both<Sum<double>, SumOfWeights>;
using WeightedChain = Either<same<Plain, InWeightUnits<WeightedSums>>, WeightedSums, Plain>;
template <class A, class W> INLINE double weight_for(W given) {
    const double weight = convert<double>(given), size = magnitude(weight);
    const bool is_wild = same<W, double> && (size > 0x1p400 || (size < 0x1p-400 && size > 0));
    return same<A, WeightedSums> && is_wild ? infinity<double>() : weight;
}

using Quick = Either<Formula::HAS_WEIGHTS, WeightedChain, decltype(quicker(Plain{}))>;
using Chain = Either<GAPS && !same<Formula::Chain, Plain>, Both<Quick, Tally>, Quick>;
template <class A, class B> constexpr bool fastnn::ignores_zeros<Both<A, B>> = ignores_zeros<A> && ignores_zeros<B>;
template <class A> INLINE Both<A, Tally> settled(Both<A, Tally> chain) { return {settled(chain.first), chain.second}; }

// With one more value, if it is kept. Only a costly chain is worth a branch.
template <class A, class V> INLINE A plus(A chain, V value, Index place, bool is_kept) {
    if (sizeof(A) > 32 && !is_kept) return chain;
    const auto term = convert<typename A::Input>(ignores_zeros<A> && !is_kept ? V{} : value);
    if constexpr (same<A, SumOfSquares<double>>) return {{{mul_add(term, term, chain.sum)}}};
    const A longer = chain.join(moved(A::of(term), place));
    return ignores_zeros<A> || is_kept ? longer : chain;
}
template <class A, class B, class V> INLINE Both<A, B> plus(Both<A, B> chain, V value, Index place, bool is_kept) {
    return {plus(chain.first, value, place, is_kept), plus(chain.second, value, place, is_kept)};
}
template <class S, bool LARGEST, class V>
INLINE auto plus(Leader<S, LARGEST> chain, V value, Index place, bool is_kept) {
    const S term = convert<S>(value);
    const bool is_ahead = !(LARGEST ? term <= chain.value : term >= chain.value) & !is_nan(chain.value);
    const bool wins = is_kept & (is_ahead | (GAPS && chain.place < 0));
    return decltype(chain){wins ? term : chain.value, wins ? place : chain.place};
}
// Chains are short enough for the GPU's own exponential.
template <class V> INLINE auto plus(Exponentials<Sum<float>> chain, V value, Index, bool is_kept) {
    const float term = is_kept ? convert<float>(value) : -infinity<float>(), others = chain.others.sum;
    const float ratio = exp2f(term == chain.top ? 0 : fabs(term - chain.top) * float(-1 / LN2));
    return decltype(chain){extreme<true>(term, chain.top),
                           {term > chain.top ? fma(others, ratio, ratio) : others + ratio}};
}

template <class A, class V, class W = int>
INLINE A with_value(A chain, V value, Index place, bool is_kept, W weight = 1) {
    const auto term = convert<Chain::Input>(value);
    is_kept &= !(SKIPNA && is_nan(term));
    if constexpr (!Formula::HAS_WEIGHTS) return plus(chain, value, place, is_kept);
    else return is_kept && convert<double>(weight) != 0 ? chain.join(A::of(term, weight_for<A>(weight))) : chain;
}

// The formula's own chain of the same values.
template <class A, class Own = Plain> INLINE auto declared(A chain) -> Either<same<A, Running>, A, Own> {
    if constexpr (same<A, Own> || same<A, Running>) return chain;
    else if constexpr (finds_place<Own>)
        return GAPS && chain.place < 0 ? Own::identity() : moved(Own::of(chain.value), chain.place);
    else if constexpr (same<Own, Powers>) return {double(chain.first.sum), double(chain.second.sum), -0.0};
    else if constexpr (same<Own, SumOfSquares<double>>) return {{{double(chain.sum)}}};
    else return Own::of(chain.sum);
}
template <class A> INLINE Counted<Plain> declared(Both<A, Tally> chain) {
    return {declared(chain.first), Plain::Lane(chain.second.sum)};
}
// The same, unless the quick chain has failed: `fold_again` then takes its items into the formula's own.
template <class A, class Again> INLINE Running declared_or(A chain, Again fold_again) {
    if constexpr (!same<A, WeightedSums>) return declared(chain);
    else if (chain.second.sum == infinity<double>()) return fold_again(Running::identity());
    else if (chain.first.sum == 0 && chain.second.sum == 0) return Running::identity();  // whose unit is the lowest
    else return {chain, 1};
}
