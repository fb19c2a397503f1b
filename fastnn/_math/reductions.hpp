// Each reduction: its accumulators and its result, for values that are held as S. That is int, i64 or u64 if it keeps
// integers as they are, and else float, double or Complex<double>. fastnn/_ops/reductions.py names them.
//   Chain    takes the terms, up to some thousands
//   Total    takes chains, any number of them
//   State    what the result is made from, and what Dask's chunks hand on; every S of one kind has the same fields
#pragma once

#include "exponential.hpp"
#include "products.hpp"
#include "weights.hpp"

namespace fastnn {

struct ResultOptions {
    double ddof;
    u64 lowest, highest;  // of the result's dtype, if that is an integer one
};

template <class C, class T = C, class S = T> struct Accumulators {
    using Chain = C;
    using Total = T;
    using State = S;
    static constexpr bool HAS_SHORT_CHAINS = false;  // of 64 terms at most
    static constexpr bool STOPS_EARLY = false;       // once `is_decided(total)`
    static constexpr bool HAS_WEIGHTS = false;
};

template <class A, class B> struct Results {
    A first;
    B second;
};
template <class T> constexpr bool is_pair = false;
template <class A, class B> constexpr bool is_pair<Results<A, B>> = true;

template <int NUMBER, class Values> INLINE auto one_result(Values values) {
    if constexpr (!is_pair<Values>) return values;
    else if constexpr (NUMBER == 0) return values.first;
    else return values.second;
}

INLINE auto is_nan(Complex<Doubles> values) { return is_nan(values.real) | is_nan(values.imag); }

// The S whose State has lanes of 64 bits. States are handed on with such fields, and joined as its.
template <class S> using Widest = Either<sizeof(S) >= 8, S, Either<is_floating<S>, double, i64>>;

// A chain or a total that an engine has folded without the count that `Declared` has.
template <class Declared, class A> INLINE auto with_count(A state, double count) {
    using T = typename A::Lane;
    if constexpr (same<Uncounted<Declared>, Declared> || !same<Uncounted<A>, A>) return state;
    else return Counted<A>{state, splat<T>(count)};
}

// Complex numbers have an accumulator for each part.
template <class S, class A> using ForParts = Either<is_complex<S>, Parts<A>, A>;
template <class S, class C, class T, class W = T>
using Partwise = Accumulators<ForParts<S, C>, ForParts<S, T>, ForParts<S, W>>;

template <class A, class Result> INLINE Doubles for_parts(const A& state, Result result) { return result(state); }
template <class A, class Result> INLINE Complex<Doubles> for_parts(const Parts<A>& state, Result result) {
    return {result(state.real), result(state.imag)};
}

// Values that fit a float are far from the ends of float64, and cheaper accumulators serve them.
template <class S, class Narrow, class Wide> using BySize = Either<same<S, float>, Narrow, Wide>;
using Exact = Compensated<double>;

template <class S> struct SumOf : Partwise<S, Sum<double>, Exact> {
    static INLINE auto result(ForParts<S, Exact> state, ResultOptions) {
        return for_parts(state, [](Exact sum) INLINED { return sum.result(); });
    }
};

template <class S> struct WrappingSumOf : Accumulators<Sum<u64>> {
    static INLINE auto result(Sum<u64> state, ResultOptions) { return state.sum; }
};

template <class S> using MeanChain = Counted<BySize<S, Sum<double>, WideSum<Sum<double>>>>;
using MeanState = Counted<WideSum<Exact>>;

template <class S> struct MeanOf : Partwise<S, MeanChain<S>, BySize<S, Counted<Exact>, MeanState>, MeanState> {
    static INLINE auto result(ForParts<S, MeanState> state, ResultOptions) {
        return for_parts(state, [](MeanState sum) INLINED { return sum.values.over(sum.count); });
    }
};

template <class S>
struct NormOf : Partwise<S, BySize<S, SumOfSquares<double>, WideSquares<Sum<double>>>,
                         BySize<S, Exact, WideSquares<Exact>>, WideSquares<Exact>> {
    static INLINE Doubles result(ForParts<S, WideSquares<Exact>> state, ResultOptions) {
        if constexpr (is_complex<S>) return state.real.join(state.imag).result().root();
        else return state.result().root();
    }
};

template <class S> struct ProductOf : Accumulators<Factors<S>, Product<Widest<S>>> {
    static INLINE auto result(Product<Widest<S>> state, ResultOptions) { return state.result(); }
};

template <class S> struct WrappingProductOf : Accumulators<WrappingProduct> {
    static INLINE auto result(WrappingProduct state, ResultOptions) { return state.product; }
};

// With no value left, a floating extreme is NaN, and an integer one the end of its dtype.
template <class S, class A> using CountedIfFloating = Either<is_floating<S>, Counted<A>, A>;

template <class S, bool LARGEST> INLINE Vec<S> or_nothing(Extreme<S, LARGEST> extreme, Vec<S> count) {
    return count > 0 ? extreme.value : not_a_number<S>();
}
template <class S, bool LARGEST> INLINE Vec<S> or_nothing(Extreme<S, LARGEST> extreme, ResultOptions options) {
    return bound<LARGEST>(extreme.value, splat<S>(LARGEST ? options.lowest : options.highest));
}

template <class S, bool LARGEST> struct ExtremeOf : Accumulators<CountedIfFloating<S, Extreme<S, LARGEST>>> {
    static INLINE Vec<S> result(typename ExtremeOf::State state, ResultOptions options) {
        if constexpr (is_floating<S>) return or_nothing(state.values, state.count);
        else return or_nothing(state, options);
    }
};
template <class S> using MinOf = ExtremeOf<S, false>;
template <class S> using MaxOf = ExtremeOf<S, true>;

template <class S> struct MinMaxOf : Accumulators<CountedIfFloating<S, Both<Extreme<S, false>, Extreme<S, true>>>> {
    static INLINE Results<Vec<S>, Vec<S>> result(typename MinMaxOf::State state, ResultOptions options) {
        if constexpr (is_floating<S>)
            return {or_nothing(state.values.first, state.count), or_nothing(state.values.second, state.count)};
        else return {or_nothing(state.first, options), or_nothing(state.second, options)};
    }
};

// `Index` is the device's narrowest type for a place within a chain.
template <class S, bool LARGEST>
struct PlaceOf : Accumulators<FirstExtreme<S, LARGEST, Either<sizeof(S) == 8, i64, Index>>, FirstHighest<i64>> {
    static INLINE Vec<i64> result(FirstHighest<i64> state, ResultOptions) {
        return select(exceeds(splat(state.NOWHERE), state.place), state.place, splat<i64>(-1));
    }
};
template <class S> using ArgMinOf = PlaceOf<S, false>;
template <class S> using ArgMaxOf = PlaceOf<S, true>;

// `any` is the largest of the values' bits, and `all` the smallest. The result is true unless that is 0.
template <class S, bool ANY> struct SearchOf : Accumulators<ExtremeBits<S, ANY>> {
    static constexpr bool STOPS_EARLY = true;
    static INLINE auto is_decided(ExtremeBits<S, ANY> total) { return ANY ? total.value != 0 : total.value == 0; }
    static INLINE auto result(ExtremeBits<S, ANY> state, ResultOptions) { return state.value; }
};
template <class S> using AllOf = SearchOf<S, false>;
template <class S> using AnyOf = SearchOf<S, true>;

using ScaledDeviations = InUnits<Deviations>;

//            Chain        Total       State
// float:     Powers       PowerSums   Deviations
// the rest:  Differences  Deviations  Deviations
template <class S> using VarianceChain = BySize<S, Counted<Powers>, InUnits<Differences>>;
template <class S> using VarianceTotal = BySize<S, Counted<PowerSums>, ScaledDeviations>;

template <class S> struct VarianceOf : Partwise<S, VarianceChain<S>, VarianceTotal<S>, ScaledDeviations> {
    static constexpr bool HAS_SHORT_CHAINS = !same<S, float>;
    static INLINE Doubles result(const ForParts<S, ScaledDeviations>& state, ResultOptions options) {
        return variance_of(state, options.ddof).itself();
    }
};

template <class S> struct StdOf : VarianceOf<S> {
    static INLINE Doubles result(const ForParts<S, ScaledDeviations>& state, ResultOptions options) {
        return variance_of(state, options.ddof).root();
    }
};

// The deviations' own mean is good enough for a variance, but not where values cancel or are infinite.
struct Moments : JoinsAs<Both<MeanState, ScaledDeviations>, Moments> {
    template <class Chain> static INLINE Moments from(Chain chain) { return {{Both::from(chain)}}; }
    template <class A> static INLINE Moments from(Counted<A> powers) {
        const auto sum = WideSum<Exact>::from(widened<PowerSums>(powers.values).first);
        return {{{{sum, powers.count}, ScaledDeviations::from(powers)}}};
    }
};

template <class S>
struct MomentsOf : Partwise<S, BySize<S, Counted<Powers>, Both<MeanChain<double>, InUnits<Differences>>>,
                            BySize<S, Counted<PowerSums>, Moments>, Moments> {
    static constexpr bool HAS_SHORT_CHAINS = !same<S, float>;
    static INLINE auto result(const ForParts<S, Moments>& state, ResultOptions options) {
        const auto mean =
            for_parts(state, [](Moments part) INLINED { return part.first.values.over(part.first.count); });
        return Results<decltype(mean), Doubles>{mean, variance_of(state, options.ddof).itself()};
    }
};

template <class S> struct WeightedSumOf : SumOf<S> {
    static constexpr bool HAS_WEIGHTS = true;
};

// The weighted sum of the values, beside an accumulator that has the sum of the weights.
template <class S, class Chain, class Total, class State = Total>
struct Weighted : Partwise<S, InWeightUnits<Both<Uncounted<MeanChain<S>>, Chain>>,
                           InWeightUnits<Both<BySize<S, Exact, WideSum<Exact>>, Total>>,
                           InWeightUnits<Both<WideSum<Exact>, State>>> {
    static constexpr bool HAS_WEIGHTS = true;
};

INLINE Doubles weighted_mean(const WideSum<Exact>& values, Exact weights) {
    return weights.result() != 0 ? values.over(weights.result()) : not_a_number<double>();
}

template <class S> struct WeightedMeanOf : Weighted<S, SumOfWeights, Exact> {
    static INLINE auto result(const typename WeightedMeanOf::State& state, ResultOptions) {
        return for_parts(state, [](auto part) INLINED { return weighted_mean(part.scaled.first, part.scaled.second); });
    }
};

// Its accumulators have the mean too, so that three formulas share the row loops.
template <class S, class Part> using SpreadIn = BySize<S, Spread<Part>, InUnits<Spread<Part>>>;
template <class S>
struct WeightedVarianceOf : Weighted<S, SpreadIn<S, Sum<double>>, SpreadIn<S, Exact>, SpreadIn<double, Exact>> {
    static constexpr bool HAS_SHORT_CHAINS = true;
    static INLINE Doubles result(const typename WeightedVarianceOf::State& state, ResultOptions options) {
        return variance_of(state, options.ddof).itself();
    }
};

template <class S> struct WeightedStdOf : WeightedVarianceOf<S> {
    static INLINE Doubles result(const typename WeightedStdOf::State& state, ResultOptions options) {
        return variance_of(state, options.ddof).root();
    }
};

template <class S> struct WeightedMomentsOf : WeightedVarianceOf<S> {
    static INLINE auto result(const typename WeightedMomentsOf::State& state, ResultOptions options) {
        const auto mean = for_parts(state, [](auto part) INLINED {
            return weighted_mean(part.scaled.first, part.scaled.second.scaled.weights);
        });
        return Results<decltype(mean), Doubles>{mean, variance_of(state, options.ddof).itself()};
    }
};

template <class S> using LogSumExp = Exponentials<Compensated<S>>;

template <class S> struct LogSumExpOf : Accumulators<Exponentials<Sum<S>>, LogSumExp<S>> {
    static constexpr bool HAS_SHORT_CHAINS = true;
    static INLINE Vec<S> result(LogSumExp<S> state, ResultOptions) {
        return state.top + log_one_plus<S>(state.others.result());
    }
};

template <class S, class T> struct Count : JoinsAs<Sum<T>, Count<S, T>> {
    using Input = S;
    template <class Values> static INLINE Count of(Values) { return {{{splat<T>(1)}}}; }
    template <class Narrower> static INLINE Count from(Narrower chain) { return {{{cast<T>(chain.sum)}}}; }
};

template <class S> struct CountOf : Accumulators<Count<S, Int<S>>, Count<Widest<S>, i64>> {
    static INLINE Vec<i64> result(typename CountOf::State state, ResultOptions) { return state.sum; }
};

// The CPU's row loops are built ahead of time, for each reduction and each S that it can meet.
#define FOR_EACH_REDUCTION(X)                               \
    X(SumOf, float, double, Complex<double>)                \
    X(MeanOf, float, double, Complex<double>)               \
    X(NormOf, float, double, Complex<double>)               \
    X(ProductOf, float, double, Complex<double>)            \
    X(WrappingSumOf, int, i64, u64)                         \
    X(WrappingProductOf, int, i64, u64)                     \
    X(MinOf, int, i64, u64, float, double)                  \
    X(MaxOf, int, i64, u64, float, double)                  \
    X(MinMaxOf, int, i64, u64, float, double)               \
    X(ArgMinOf, int, i64, u64, float, double)               \
    X(ArgMaxOf, int, i64, u64, float, double)               \
    X(AllOf, int, i64, u64, float, double, Complex<double>) \
    X(AnyOf, int, i64, u64, float, double, Complex<double>) \
    X(CountOf, float, double, Complex<double>)              \
    X(LogSumExpOf, float, double)                           \
    X(VarianceOf, float, double, Complex<double>)           \
    X(StdOf, float, double, Complex<double>)                \
    X(MomentsOf, float, double, Complex<double>)            \
    X(WeightedSumOf, float, double, Complex<double>)        \
    X(WeightedMeanOf, float, double, Complex<double>)       \
    X(WeightedVarianceOf, float, double, Complex<double>)   \
    X(WeightedStdOf, float, double, Complex<double>)        \
    X(WeightedMomentsOf, float, double, Complex<double>)

}  // namespace fastnn
