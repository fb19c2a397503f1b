// Each moving statistic, for values that are held as S. fastnn/_ops/moving.py names them.
//   Chain                  takes a few dozen terms, perhaps after one total
//   Total                  takes chains
//   divisor(count)         of a window with so many values. Where none is left out, an engine knows that count.
//   result(state, tally)   of a window, from its chain or its total
//   Wider                  perhaps: the formula for results that finite values have taken out of this one's range
#pragma once

#include "reductions.hpp"

namespace fastnn {

struct MovingOptions {
    double min_count, ddof;  // the first is the fewest values that give a number
    bool is_mean, is_root;
};

template <class S, class C, class T = C, class W = void> struct Moving {
    using Input = S;
    using Chain = C;
    using Total = T;
    using Wider = Either<same<S, double>, W, void>;
    static constexpr double LEAST = 0;  // below which a result may have suffered from underflow
    template <class V> static INLINE V divisor(V, const MovingOptions&) { return V{}; }
};

// All that a result needs of its window's count. Windows with the same count can share one.
template <class F> struct Tally {
    using T = typename F::Total::Lane;
    static constexpr bool INVERTS = same<typename F::Input, float>;  // whose results have the digits to spare
    Vec<T> count, divisor;
    decltype(count < count) is_too_few;

    INLINE Tally(Vec<T> count, const MovingOptions& options)
        : count(count), divisor(F::divisor(count, options)), is_too_few(count < T(options.min_count)) {
        if constexpr (INVERTS && same<T, double>) divisor = rough_inverse(divisor);
    }
    INLINE Doubles divided(Doubles value) const { return INVERTS ? value * divisor : quotient(value, divisor); }

    template <class A> INLINE Vec<T> result(const A& state, const MovingOptions& options) const {
        if constexpr (!same<Uncounted<A>, A>) return result(state.values, options);
        else if constexpr (is_floating<T>) return nan_where(is_too_few, F::result(state, *this, options));
        else return state.result();
    }
};

template <class S, class A> struct MovingAsIs : Moving<S, CountedIfFloating<S, A>> {
    template <class Tally> static INLINE Vec<S> result(A state, Tally, const MovingOptions&) { return state.result(); }
};
template <class S> using MovingWrappingSum = MovingAsIs<S, Sum<S>>;
template <class S> using MovingMin = MovingAsIs<S, Extreme<S, false>>;
template <class S> using MovingMax = MovingAsIs<S, Extreme<S, true>>;

template <class S, class A, class Wider> struct MovingSumIn : Moving<S, Counted<A>, Counted<A>, Wider> {
    static INLINE Doubles divisor(Doubles count, const MovingOptions& options) {
        return options.is_mean ? count : splat(1.0);
    }
    template <class Tally> static INLINE Doubles result(A state, const Tally& tally, const MovingOptions&) {
        if constexpr (same<A, Sum<double>>) return tally.divided(state.sum);
        else return state.over(tally.divisor);
    }
};
template <class S> using MovingSum = MovingSumIn<S, Sum<double>, MovingSumIn<double, WideSum<Sum<double>>, void>>;

template <class S, class Chain, class Total, class Wider> struct MovingVarianceIn : Moving<S, Chain, Total, Wider> {
    static constexpr double LEAST = same<S, double> && same<Chain, Differences> ? 0x1p-450 : 0;
    static INLINE Doubles divisor(Doubles count, const MovingOptions& options) {
        return count * (count - options.ddof);
    }
    template <class A, class Tally>
    static INLINE Doubles result(const A& state, const Tally& tally, const MovingOptions& options) {
        const Differences chain = widened<Differences>(state);
        const Doubles spread = mul_add(-chain.sum, chain.sum, tally.count * chain.squares);
        const Doubles variance = tally.divided(bound<true>(Doubles{}, spread));
        return !options.is_root ? variance : same<S, float> ? rough_root(variance) : square_root(variance);
    }
    template <class A, class Tally>
    static INLINE Doubles result(const InUnits<A>& state, const Tally& tally, const MovingOptions& options) {
        const Doubles in_units = result(state.scaled, tally, options) * state.unit;
        return options.is_root ? in_units : in_units * state.unit;
    }
};
// As much as the count can cancel in Differences. Only float32 has the digits to spare for that.
using WideMovingVariance = MovingVarianceIn<double, InUnits<Differences>, ScaledDeviations, void>;
template <class S>
using MovingVariance = MovingVarianceIn<S, Differences, BySize<S, Differences, Deviations>, WideMovingVariance>;

template <class A> INLINE auto count_of(const A& state) { return state.count; }
template <class A> INLINE Doubles count_of(const InUnits<A>& state) { return state.scaled.count; }

// The state with one more value, if that is kept.
template <class A, class V, class M> INLINE A added(const A& state, V value, M is_kept) {
    return state.join(only_where(is_kept, A::of(value)));
}
template <class M> INLINE Counted<Sum<double>> added(Counted<Sum<double>> state, Doubles value, M is_kept) {
    return {{state.values.sum + zero_unless(is_kept, value)}, state.count + zero_unless(is_kept, splat(1.0))};
}
template <class M> INLINE Differences added(Differences state, Doubles value, M is_kept) {
    const Doubles pivot = state.count == 0 ? zero_unless(is_kept, value) : state.pivot;
    const Doubles difference = zero_unless(is_kept, value - pivot), one = zero_unless(is_kept, splat(1.0));
    return {state.count + one, pivot, state.sum + difference, mul_add(difference, difference, state.squares)};
}

// The CPU's row loops are built ahead of time, for each of these and each S that it can meet.
#define FOR_EACH_MOVING(X)                     \
    X(MovingSum, float, double)                \
    X(MovingVariance, float, double)           \
    X(MovingWrappingSum, u64)                  \
    X(MovingMin, int, i64, u64, float, double) \
    X(MovingMax, int, i64, u64, float, double)

}  // namespace fastnn
