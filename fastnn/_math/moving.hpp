// Each moving statistic, for values that are held as S. fastnn/_ops/moving.py names them.
//   Chain     takes a few dozen terms, perhaps after one total
//   Total     takes chains
//   result    of a window, from either
//   Wider     perhaps: the formula for results that finite values have taken out of this one's range
#pragma once

#include "reductions.hpp"

namespace fastnn {

struct MovingOptions {
    double min_count, ddof;
    bool skipna, is_mean, is_root;

    template <class T> INLINE Vec<T> if_enough(Vec<T> count, Vec<T> result) const {
        return count < T(min_count) ? not_a_number<T>() : result;
    }
};

template <class S, class C, class T = C, class W = void> struct Moving {
    using Input = S;
    using Chain = C;
    using Total = T;
    using Wider = Either<same<S, double>, W, void>;
    static constexpr bool COUNTS = true;  // or else no value is left out
    static constexpr double LEAST = 0;    // below which a result may have suffered from underflow
};

// Of an accumulator that holds its result.
template <class A> struct MovingAsIs : Moving<typename A::Input, A> {
    static constexpr bool COUNTS = false;
    static INLINE auto result(A state, const MovingOptions&) { return state.result(); }
};
template <class S> using MovingWrappingSum = MovingAsIs<Sum<S>>;
template <class S> using MovingMin = MovingAsIs<Extreme<S, false>>;
template <class S> using MovingMax = MovingAsIs<Extreme<S, true>>;

template <class S, bool LARGEST> struct MovingCountedExtreme : Moving<S, Counted<Extreme<S, LARGEST>>> {
    static INLINE Vec<S> result(Counted<Extreme<S, LARGEST>> state, const MovingOptions& options) {
        return options.if_enough<S>(state.count, or_nothing(state.values, state.count));
    }
};
template <class S> using MovingCountedMin = MovingCountedExtreme<S, false>;
template <class S> using MovingCountedMax = MovingCountedExtreme<S, true>;

struct WideMovingSum : Moving<double, MeanChain<double>> {
    static INLINE Doubles result(Chain state, const MovingOptions& options) {
        return options.if_enough<double>(state.count, state.values.over(options.is_mean ? state.count : splat(1.0)));
    }
};

template <class S> struct MovingSum : Moving<S, Counted<Sum<double>>, Counted<Sum<double>>, WideMovingSum> {
    static INLINE Doubles result(Counted<Sum<double>> state, const MovingOptions& options) {
        const Doubles sum = state.values.sum;
        return options.if_enough<double>(state.count, options.is_mean ? sum / state.count : sum);
    }
};

struct WideMovingVariance : Moving<double, InUnits<Differences>, ScaledDeviations> {
    template <class A> static INLINE Doubles result(const InUnits<A>& state, const MovingOptions& options) {
        const Variance variance = variance_of(state, options.ddof);
        return options.if_enough<double>(state.scaled.count, options.is_root ? variance.root() : variance.itself());
    }
};

// As much as the count can cancel in Differences. Only float32 has the digits to spare for that.
template <class S>
struct MovingVariance : Moving<S, Differences, BySize<S, Differences, Deviations>, WideMovingVariance> {
    static constexpr double LEAST = same<S, double> ? TINY_SIZE : 0;
    template <class A> static INLINE Doubles result(const A& state, const MovingOptions& options) {
        const Doubles variance = state.variance(options.ddof);
        return options.if_enough<double>(state.count, options.is_root ? square_root(variance) : variance);
    }
};

// The CPU's row loops are built ahead of time, for each of these and each S that it can meet.
#define FOR_EACH_MOVING(X)                     \
    X(MovingSum, float, double)                \
    X(MovingVariance, float, double)           \
    X(MovingWrappingSum, u64)                  \
    X(MovingMin, int, i64, u64, float, double) \
    X(MovingMax, int, i64, u64, float, double) \
    X(MovingCountedMin, float, double)         \
    X(MovingCountedMax, float, double)

}  // namespace fastnn
