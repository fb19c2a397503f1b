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
    static INLINE auto result(const State& state, ResultOptions) { return state.result(); }
};

template <class A, class B> struct Results {
    A first;
    B second;
};
template <class A, class B> Results(A, B) -> Results<A, B>;
template <class T> constexpr bool is_pair = false;
template <class A, class B> constexpr bool is_pair<Results<A, B>> = true;

template <int NUMBER, class Values> INLINE auto one_result(Values values) {
    if constexpr (!is_pair<Values>) return values;
    else if constexpr (NUMBER == 0) return values.first;
    else return values.second;
}

// The S whose State has lanes of 64 bits. States are handed on with such fields, and joined as its.
template <class S> using Widest = Either<sizeof(S) >= 8, S, Either<is_floating<S>, double, i64>>;

// A chain or a total that an engine has folded without the count that `Declared` has.
template <class Declared, class A> INLINE auto with_count(A state, double count) {
    using T = typename A::Lane;
    if constexpr (same<Uncounted<Declared>, Declared> || !same<Uncounted<A>, A>) return state;
    else return Counted<A>{state, splat<T>(count)};
}

template <class S, class A> using ForParts = Either<is_complex<S>, Parts<A>, A>;
template <class S, class C, class T, class W = T>
using Partwise = Accumulators<ForParts<S, C>, ForParts<S, T>, ForParts<S, W>>;

// Values that fit a float are far from the ends of float64, and cheaper accumulators serve them.
template <class S, class Narrow, class Wide> using BySize = Either<same<S, float>, Narrow, Wide>;
using Exact = Compensated<double>;

template <class S> using SumOf = Partwise<S, Sum<double>, Exact>;
template <class S> struct WeightedSumOf : SumOf<S> {
    static constexpr bool HAS_WEIGHTS = true;
};
template <class S> using WrappingSumOf = Accumulators<Sum<u64>>;

using ExactSquares = SumOfSquares<double, Exact>;

template <class S>
struct NormOf : Partwise<S, BySize<S, SumOfSquares<double>, InUnits<SumOfSquares<double>>>,
                         BySize<S, ExactSquares, InUnits<ExactSquares>>, InUnits<ExactSquares>> {
    static INLINE Doubles result(ForParts<S, InUnits<ExactSquares>> state, ResultOptions options) {
        if constexpr (is_complex<S>) return NormOf<double>::result(state.first.join(state.second), options);
        else return square_root(state.scaled.result()) * state.unit;
    }
};

template <class S> using ProductOf = Accumulators<Factors<S>, Product<Widest<S>>>;
template <class S> using WrappingProductOf = Accumulators<WrappingProduct>;

// With no value left, a floating extreme is NaN, and an integer one the end of its dtype.
template <class S, class A> using CountedIfFloating = Either<is_floating<S>, Counted<A>, A>;

template <class S, class A> struct ExtremesOf : Accumulators<CountedIfFloating<S, A>> {
    static INLINE auto result(CountedIfFloating<S, A> state, ResultOptions options) {
        const auto or_nothing = [&](auto extreme) INLINED {
            constexpr bool LARGEST = same<decltype(extreme), Extreme<S, true>>;
            if constexpr (is_floating<S>) return state.count > 0 ? extreme.value : not_a_number<S>();
            else return bound<LARGEST>(extreme.value, splat<S>(LARGEST ? options.lowest : options.highest));
        };
        if constexpr (FIELDS<A> == 1) return or_nothing(uncounted(state));
        else return Results{or_nothing(uncounted(state).first), or_nothing(uncounted(state).second)};
    }
};
template <class S> using MinOf = ExtremesOf<S, Extreme<S, false>>;
template <class S> using MaxOf = ExtremesOf<S, Extreme<S, true>>;
template <class S> using MinMaxOf = ExtremesOf<S, Both<Extreme<S, false>, Extreme<S, true>>>;

// `Index` is the device's narrowest type for a place within a chain.
template <class S, bool LARGEST>
using PlaceOf = Accumulators<FirstExtreme<S, LARGEST, Either<sizeof(S) == 8, i64, Index>>, FirstHighest<i64>>;
template <class S> using ArgMinOf = PlaceOf<S, false>;
template <class S> using ArgMaxOf = PlaceOf<S, true>;

// `any` is the largest of the values' bits, and `all` the smallest. The result is true unless that is 0.
template <class S, bool ANY> struct SearchOf : Accumulators<ExtremeBits<S, ANY>> {
    static constexpr bool STOPS_EARLY = true;
    static INLINE auto is_decided(ExtremeBits<S, ANY> total) { return ANY ? total.value != 0 : total.value == 0; }
};
template <class S> using AllOf = SearchOf<S, false>;
template <class S> using AnyOf = SearchOf<S, true>;

template <class S> using MeanChain = Counted<BySize<S, Sum<double>, WideSum<Sum<double>>>>;
using MeanState = Counted<WideSum<Exact>>;
using ScaledDeviations = InUnits<Deviations>;

// The deviations' own mean is good enough for a variance, but not where values cancel or are infinite.
struct Moments : JoinsAs<Both<MeanState, ScaledDeviations>, Moments> {
    using JoinsAs::from;
    template <class A> static INLINE Moments from(Counted<A> powers) {
        const auto sum = WideSum<Exact>::from(widened<PowerSums>(powers.values).first);
        return {{{{sum, powers.count}, ScaledDeviations::from(powers)}}};
    }
};

INLINE Doubles mean_of(const MeanState& state) { return state.values.over(state.count); }
INLINE Doubles mean_of(const Moments& state) { return mean_of(state.first); }
template <class A> INLINE Complex<Doubles> mean_of(const Parts<A>& state) {
    return {mean_of(state.first), mean_of(state.second)};
}

enum Statistic { MEAN, VARIANCE, DEVIATION, MOMENTS };

template <Statistic WANTED, class Of> struct Giving : Of {
    static INLINE auto result(const typename Of::State& state, ResultOptions options) {
        if constexpr (WANTED == MEAN) return mean_of(state);
        else if constexpr (WANTED == VARIANCE) return variance_of(state, options.ddof).itself();
        else if constexpr (WANTED == DEVIATION) return variance_of(state, options.ddof).root();
        else return Results{mean_of(state), variance_of(state, options.ddof).itself()};
    }
};

template <class S>
using MeanOf = Giving<MEAN, Partwise<S, MeanChain<S>, BySize<S, Counted<Exact>, MeanState>, MeanState>>;

// Floats reach the state of a variance through their powers, and the rest through a shorter chain.
template <class S, class Chain = InUnits<Differences>, class State = ScaledDeviations>
struct Dispersion : Partwise<S, BySize<S, Counted<Powers>, Chain>, BySize<S, Counted<PowerSums>, State>, State> {
    static constexpr bool HAS_SHORT_CHAINS = !same<S, float>;
};
template <class S> using VarianceOf = Giving<VARIANCE, Dispersion<S>>;
template <class S> using StdOf = Giving<DEVIATION, Dispersion<S>>;
template <class S>
using MomentsOf = Giving<MOMENTS, Dispersion<S, Both<MeanChain<double>, InUnits<Differences>>, Moments>>;

// The weighted sum of the values, beside an accumulator that has the sum of the weights.
template <class S, class Chain, class Total, class State = Total>
struct Weighted : Partwise<S, InWeightUnits<Both<Uncounted<MeanChain<S>>, Chain>>,
                           InWeightUnits<Both<BySize<S, Exact, WideSum<Exact>>, Total>>,
                           InWeightUnits<Both<WideSum<Exact>, State>>> {
    static constexpr bool HAS_WEIGHTS = true, HAS_SHORT_CHAINS = !same<Chain, SumOfWeights>;
};
template <class S> using WeightedMeanOf = Giving<MEAN, Weighted<S, SumOfWeights, Exact>>;

// These have the mean too, so that three formulas share the row loops.
template <class S, class Part> using SpreadIn = BySize<S, Spread<Part>, InUnits<Spread<Part>>>;
template <class S> using Spreads = Weighted<S, SpreadIn<S, Sum<double>>, SpreadIn<S, Exact>, SpreadIn<double, Exact>>;
template <class S> using WeightedVarianceOf = Giving<VARIANCE, Spreads<S>>;
template <class S> using WeightedStdOf = Giving<DEVIATION, Spreads<S>>;
template <class S> using WeightedMomentsOf = Giving<MOMENTS, Spreads<S>>;

template <class S> using LogSumExp = Exponentials<Compensated<S>>;
template <class S> struct LogSumExpOf : Accumulators<Exponentials<Sum<S>>, LogSumExp<S>> {
    static constexpr bool HAS_SHORT_CHAINS = true;
};

template <class S, class T> struct Count : JoinsAs<Sum<T>, Count<S, T>> {
    using Input = S;
    template <class Values> static INLINE Count of(Values) { return {{{splat<T>(1)}}}; }
    template <class Narrower> static INLINE Count from(Narrower chain) { return {{{cast<T>(chain.sum)}}}; }
};
template <class S> using CountOf = Accumulators<Count<S, Int<S>>, Count<Widest<S>, i64>>;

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
