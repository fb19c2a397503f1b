// Which terms and reading serve each operator and element type. The compiler takes long over every set of folds, so
// types that an operator seldom meets have none, and are converted on their way to another type's.
#pragma once

#include <string_view>

#include "range_flags.hpp"
#include "reduce_rows.hpp"
#include "statistics.hpp"
#include "wide_variance.hpp"

namespace fastnn {

// How a reducer learns that a value is left out.
enum Gaps {
    NEUTRAL,  // the value is replaced by one that changes nothing
    MARKS,    // it is a NaN above Selection::largest
    FLAGS,    // see Selection::flags
};

struct Finisher {
    ElementType result;
    void (*finish)(void* results, States, int64_t count, const Ending*);
};

struct Reducer {
    ElementType source;
    int lanes, lane_bytes, fields;  // the first is of terms, and the others of totals
    void (*fold_rows)(States, const void* const* rows, int count, Slabs, bool fresh);
    void (*fold_runs)(States, const void* runs, Slabs, bool fresh);
    void (*merge)(States, States others, int64_t first, int64_t count, int64_t later, bool fresh);
    Finisher finishers[2];
    bool (*decided)(States, int64_t count);  // null unless further values can leave the results as they are
    bool (*doubts)(States, int64_t count, const Ending*);  // null unless some values need `wide_reducer`
    Gaps gaps;
    uint64_t neutral;  // its bits; of a complex number, those of the real part
};

template <class Terms, class Reading, class D> Finisher finisher(ElementType result) {
    static_assert(same<typename Terms::Total, typename Reading::Total>);
    return {result, finish<Reading, D>};
}

template <class Terms, class Reading = Itself<typename Terms::Total>, class D = typename Terms::Total::Lane>
Reducer reducer(ElementType source, ElementType result) {
    using F = Folds<Terms>;
    using Total = Totals<typename Terms::Total>;
    Reducer found{source,       F::L,        sizeof(typename Total::T), Total::State::COUNT, F::fold_rows,
                  F::fold_runs, Total::merge};
    found.finishers[0] = finisher<Terms, Reading, D>(result);
    return found;
}

template <class T> Reducer with_neutral(T value, Reducer found) {
    return found.neutral = reinterpret<UInt<T>>(value), found;
}

inline Reducer with_gaps(Gaps gaps, Reducer found) { return found.gaps = gaps, found; }

template <class Terms, class Reading> Reducer real_reducer(ElementType source, ElementType result) {
    return result == FLOAT32 ? reducer<Terms, Reading, float>(source, FLOAT32)
                             : reducer<Terms, Reading, double>(source, FLOAT64);
}

template <class S, bool ANY> Reducer search(ElementType source) {
    using T = UInt<S>;
    using Floating = std::conditional_t<is_half<S>, Half, S>;
    using Terms = std::conditional_t<is_whole<S>, Values<T, Extreme<T, ANY>>, Magnitudes<Floating, ANY>>;
    Reducer found = reducer<Terms, Itself<Extreme<T, ANY>>, Bool>(source, BOOL);
    found.decided = [](States states, int64_t count) {
        return std::all_of((const T*)states.data, (const T*)states.data + count, [](T lane) { return !lane != ANY; });
    };
    return with_neutral(uint8_t(!ANY), found);
}

template <class S> Reducer sum_or_mean(bool is_mean, ElementType source, ElementType result) {
    if constexpr (is_whole<S>) {
        using Narrow =
            std::conditional_t<sizeof(S) == 2, int32_t, std::conditional_t<same<S, int8_t>, int16_t, uint16_t>>;
        using Chain = Add<std::conditional_t<(sizeof(S) > 2), uint64_t, Narrow>>;
        using Exact = Values<std::conditional_t<sizeof(S) == 8, uint64_t, S>, Chain, Add<uint64_t>>;
        if (is_integer(result)) return reducer<Exact>(source, UINT64);
        if constexpr (sizeof(S) <= 2) return real_reducer<Exact, IntegerMean>(source, result);
        else if constexpr (same<S, int32_t>) return real_reducer<Sums<S>, Mean>(source, result);
        else return real_reducer<Sums<double>, Mean>(FLOAT64, result);
    } else {
        // For a float16 result, float32 has digits and range to spare, and a vector takes one conversion, not three.
        // Nor does a total in float64 need compensating then.
        if (same<S, Half> && result == FLOAT16)
            return reducer<Values<Half, Add<float>, Add<double>>, UncompensatedMean, double>(source, FLOAT64);
        if (same<S, double> && is_mean) return real_reducer<MeanParts, MeanOfParts>(source, result);
        return real_reducer<Sums<S>, Mean>(source, result);
    }
}

// Of the floats, the narrowest that holds every S.
template <class S> using Real = std::conditional_t<(sizeof(S) < 4 || same<S, float>), float, double>;
template <class T> constexpr ElementType REAL = same<T, float> ? FLOAT32 : FLOAT64;

template <class T> Reducer skipping_sum_or_mean(bool is_mean, ElementType result) {
    using Terms = Counted<Present<std::conditional_t<same<T, float>, Sums<float>, MeanParts>>>;
    using Reading = std::conditional_t<same<T, float>, Mean, MeanOfParts>;
    return with_gaps(MARKS, is_mean ? real_reducer<Terms, OverCount<Reading>>(REAL<T>, result)
                                    : real_reducer<Terms, OfFirst<Reading, Add<double>>>(REAL<T>, result));
}

template <class S, bool LARGEST> Reducer one_extreme(ElementType source, bool has_gaps) {
    if constexpr (is_whole<S>) {
        using Terms = Values<S, Extreme<S, LARGEST>>;
        return with_neutral(Terms::Chain::identity()[0][0], reducer<Terms>(source, source));
    } else {
        using T = Real<S>;
        using One = Extreme<T, LARGEST>;
        if (!has_gaps) return reducer<Values<S, One>>(source, REAL<T>);
        using Reading = OrNothing<Itself<One>, LARGEST>;
        return with_gaps(MARKS, reducer<Counted<Present<Values<T, One>>>, Reading>(REAL<T>, REAL<T>));
    }
}

template <class Terms, class Low, class High> Reducer two_extremes(ElementType source, ElementType result, Gaps gaps) {
    Reducer found = reducer<Terms, Low>(source, result);
    found.finishers[1] = finisher<Terms, High, typename Terms::Total::Lane>(result);
    return with_gaps(gaps, found);
}

template <class S> Reducer minmax(ElementType source, bool has_gaps) {
    constexpr bool IS_WIDE = is_whole<S> && sizeof(S) == 8;
    using T = std::conditional_t<IS_WIDE || !is_half<S>, S, float>;
    using Low = Extreme<T, false>;
    using High = Extreme<T, true>;
    using First = OfFirst<Itself<Low>, High>;
    using Second = OfSecond<Low, Itself<High>>;
    using Skipping = Both<Present<Values<S, Low>>, Present<Values<S, High>>>;
    if constexpr (IS_WIDE) {
        return two_extremes<Skipping, First, Second>(source, source, FLAGS);
    } else {
        if (!has_gaps)
            return two_extremes<Both<Values<S, Low>, Values<S, High>>, First, Second>(
                source, is_half<S> ? FLOAT32 : source, NEUTRAL);
        if constexpr (!same<S, Real<S>>) return minmax<Real<S>>(REAL<Real<S>>, true);
        else
            return two_extremes<Counted<Skipping>, OrNothing<First, false>, OrNothing<Second, true>>(source, source,
                                                                                                     MARKS);
    }
}

template <class S> Reducer place(ElementType source, bool has_gaps) {
    if constexpr (is_whole<S> && sizeof(S) == 8) return with_gaps(FLAGS, reducer<Ranks<S>, Place>(source, INT64));
    else if constexpr (same<S, Real<S>>) return with_gaps(MARKS, reducer<Ranks<S>, Place>(source, INT64));
    else if (has_gaps || is_half<S> || same<S, uint32_t>) return place<Real<S>>(REAL<Real<S>>, has_gaps);
    else if (same<S, uint8_t> || same<S, Bool>) return reducer<Ranks<uint8_t>, Place>(UINT8, INT64);
    else return reducer<Ranks<int32_t>, Place>(INT32, INT64);
}

template <class Terms> Reducer spread(std::string_view name, ElementType source, Gaps gaps) {
    Reducer found = reducer<Terms, Variance<Terms>>(source, FLOAT64);
    if (name == "moments" || name == "partial_moments") {
        const bool is_partial = name != "moments";
        found.finishers[1] =
            is_partial ? finisher<Terms, Scatter<Terms>, Complex<double>>(COMPLEX128) : found.finishers[0];
        found.finishers[0] = is_partial ? finisher<Terms, Centre<Terms>, Complex<double>>(COMPLEX128)
                                        : finisher<Terms, Average<Terms>, double>(FLOAT64);
    }
    return with_gaps(gaps, found);
}

template <class Terms> Reducer float64_spread(std::string_view name, bool is_wide) {
    if (is_wide) return spread<InEveryUnit<Terms>>(name, FLOAT64, MARKS);
    Reducer found = spread<Terms>(name, FLOAT64, MARKS);
    found.doubts = has_doubtful_variance<Terms>;
    return found;
}

inline Reducer float64_variance(std::string_view name, bool is_wide) {
    return name == "var" || name == "std" ? float64_spread<Deviations>(name, is_wide)
                                          : float64_spread<DeviationsAndMean>(name, is_wide);
}

template <class S> Reducer variance(std::string_view name, bool has_gaps, double count) {
    if (same<Real<S>, double>) return float64_variance(name, false);
    if (has_gaps) return spread<CountedPowers>(name, FLOAT32, MARKS);
    if (same<S, uint8_t> && count < BytePowers::MOST) return spread<BytePowers>(name, UINT8, NEUTRAL);
    return spread<Powers>(name, FLOAT32, NEUTRAL);
}

// By the operator's name in _core/plans.py; or none. Complex sums, means, norms and variances arrive as real ones.
template <class S>
Reducer reducer_of(std::string_view name, ElementType source, ElementType result, bool has_gaps, double count) {
    if (name == "any") return search<S, true>(source);
    if (name == "all") return search<S, false>(source);
    if constexpr (is_complex<S>) {
        if (name == "prod")
            return with_neutral(1.0, reducer<ComplexFactors, Product<2>, Complex<double>>(COMPLEX128, COMPLEX128));
    } else {
        if constexpr (same<S, Bool>) {
            if (name == "minmax") return minmax<uint8_t>(UINT8, has_gaps);
        } else {
            if (name == "min") return one_extreme<S, false>(source, has_gaps);
            if (name == "max") return one_extreme<S, true>(source, has_gaps);
            if (name == "minmax") return minmax<S>(source, has_gaps);
        }
        if (name == "argmin" || name == "argmax") return place<S>(source, has_gaps);
        if (name == "var" || name == "std" || name == "moments" || name == "partial_moments")
            return variance<S>(name, has_gaps, count);
        if (has_gaps && (name == "mean" || (name == "sum" && is_floating<S>)))
            return skipping_sum_or_mean<Real<S>>(name == "mean", result);
        if (name == "sum" || name == "mean") return sum_or_mean<S>(name == "mean", source, result);
        constexpr bool FITS_FLOAT32 = same<Real<S>, float>;
        if (name == "prod" && is_integer(result))
            return with_neutral(1, reducer<Values<uint64_t, WrappingMultiply>>(UINT64, UINT64));
        if (name == "prod" && FITS_FLOAT32)
            return with_neutral(1.f, real_reducer<Factors, Product<1>>(FLOAT32, result));
        if (name == "prod") return with_neutral(1.0, real_reducer<WideFactors, Product<1>>(FLOAT64, result));
        if (name == "euclidean_norm")
            return FITS_FLOAT32 ? real_reducer<Squares, Root>(FLOAT32, result)
                                : real_reducer<ScaledSquares, ScaledRoot>(FLOAT64, result);
    }
    return {};
}

inline Reducer find_reducer(const char* name, ElementType source, ElementType result, bool has_gaps, double count) {
    Reducer found{};
    with_type(source,
              [&](auto element) { found = reducer_of<decltype(element)>(name, source, result, has_gaps, count); });
    return found;
}

// For the whole range of values, in the place of one that has `doubts`. Only its totals are different.
inline Reducer wide_reducer(const char* name) { return float64_variance(name, true); }

}  // namespace fastnn
