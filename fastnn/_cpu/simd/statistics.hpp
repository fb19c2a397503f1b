// Accumulators, terms and readings (see reducers.hpp) for pairs of results, missing values, places and variances.
#pragma once

#include "reducers.hpp"

namespace fastnn {

template <int FIRST, int N, class T, int M> INLINE Fields<T, N> some_of(const Fields<T, M>& all) {
    return Fields<T, N>::of([&](int f) INLINED { return all[FIRST + f]; });
}

// Two accumulators side by side.
template <class A, class B> struct Pair : Accumulator<typename A::Lane, A::State::COUNT + B::State::COUNT> {
    static constexpr int N = A::State::COUNT, M = B::State::COUNT, LONGEST = std::min(A::LONGEST, B::LONGEST);
    using State = Fields<typename A::Lane, N + M>;
    static INLINE auto first(State state) { return some_of<0, N>(state); }
    static INLINE auto second(State state) { return some_of<N, M>(state); }
    static INLINE State of(typename A::State a, typename B::State b) {
        return State::of([&](int f) INLINED { return f < N ? a[f % N] : b[(f + M * N - N) % M]; });
    }
    static INLINE State identity() { return of(A::identity(), B::identity()); }
    static INLINE State settle(State state) { return of(A::settle(first(state)), B::settle(second(state))); }
    static INLINE State combine(State a, State b) {
        return of(A::combine(first(a), first(b)), B::combine(second(a), second(b)));
    }
};

template <class A, class B> struct Both {
    using Source = typename A::Source;
    using Chain = Pair<typename A::Chain, typename B::Chain>;
    using Total = Pair<typename A::Total, typename B::Total>;
    static INLINE auto lift(const Source* from, Selection s) { return Chain::of(A::lift(from, s), B::lift(from, s)); }
    static INLINE auto total(typename Chain::State chain, Places places) {
        return Total::of(A::total(Chain::first(chain), places), B::total(Chain::second(chain), places));
    }
};

template <class Reading, class Other> struct OfFirst : Itself<Pair<typename Reading::Total, Other>> {
    using Total = Pair<typename Reading::Total, Other>;
    static INLINE auto read(typename Total::State s, const Ending& e) { return Reading::read(Total::first(s), e); }
};

template <class Other, class Reading> struct OfSecond : Itself<Pair<Other, typename Reading::Total>> {
    using Total = Pair<Other, typename Reading::Total>;
    static INLINE auto read(typename Total::State s, const Ending& e) { return Reading::read(Total::second(s), e); }
};

// Missing values.

template <class T> INLINE Mask<T> size_bits(Vec<T> v) { return (Mask<T>)v & std::numeric_limits<Int<T>>::max(); }

template <class M, class V> INLINE V without(M mask, V v) { return (V)((M)v & ~mask); }

// Of the values at `from`, as lanes of type T.
template <class T, class S> INLINE Mask<T> is_missing(const S* from, Selection s) {
    if constexpr (is_whole<S>) {
        return s.flags ? (Mask<T>)load((const T*)((const char*)from + s.flags)) : Mask<T>{};
    } else {
        // A float's mark keeps its place at the top of a double's mantissa.
        constexpr bool IS_WIDENED = sizeof(S) < sizeof(T);
        const Int<T> largest = IS_WIDENED ? s.largest << 29 | int64_t(7) << 60 : s.largest;
        return exceeds(size_bits<T>(load_as<T>(from)), splat(largest));
    }
}

// Terms that put a neutral value for each missing one.
template <class Terms> struct Present : Terms {
    using T = typename Terms::Chain::Lane;
    static INLINE auto lift(const typename Terms::Source* from, Selection s) {
        return Terms::of(select(is_missing<T>(from, s), Terms::Chain::identity()[0], load_as<T>(from)));
    }
};

template <class S, class T> struct Count : Values<S, Add<T>> {
    static INLINE Fields<T, 1> lift(const S* from, Selection s) {
        return {without(is_missing<T>(from, s), splat<T>(1))};
    }
};

template <class Terms> using Counted = Both<Terms, Count<typename Terms::Source, typename Terms::Chain::Lane>>;

template <class Reading> struct OverCount : OfFirst<Reading, Add<double>> {
    using Total = Pair<typename Reading::Total, Add<double>>;
    static INLINE auto read(typename Total::State s, const Ending&) {
        return Reading::over(Total::first(s), Total::second(s)[0]);
    }
};

template <class Reading, bool LARGEST, class T = typename Reading::Total::Lane> struct OrNothing {
    using Total = Pair<typename Reading::Total, Add<T>>;
    static INLINE auto read(typename Total::State s, const Ending& e) {
        return Total::second(s)[0] > 0 ? Reading::read(Total::first(s), e) : splat<T>(e.of_nothing[LARGEST]);
    }
};

// Places of extremes. The state is the highest rank, and the first place that has it.

template <class T> struct FirstHighest : Accumulator<T, 2> {
    using State = Fields<T, 2>;
    static constexpr int LONGEST = 1 << 20;
    static constexpr T LOWEST = std::numeric_limits<T>::min(), NOWHERE = T(1) << (8 * sizeof(T) - 2);  // or beyond
    static INLINE State identity() { return {splat(LOWEST), splat(NOWHERE)}; }
    static INLINE State combine(State a, State b) {
        const Mask<T> wins = exceeds(b[0], a[0]) | (~exceeds(a[0], b[0]) & exceeds(a[1], b[1]));
        return {sizeof(T) == 4 ? bound<true>(a[0], b[0]) : select(wins, b[0], a[0]), select(wins, b[1], a[1])};
    }
    static INLINE State moved(State state, Vec<T> places) { return {state[0], state[1] + places}; }
    static INLINE State moved(State state, int64_t places) { return moved(state, splat<T>(places)); }
};

// A value's rank is an integer that rises with it, or falls for `argmin`. NaN ranks highest, and a missing one lowest.
template <class S, class T = std::conditional_t<sizeof(S) == 8, int64_t, int32_t>>
struct Ranks : Values<S, FirstHighest<T>, FirstHighest<int64_t>> {
    using Chain = FirstHighest<T>;
    static INLINE Fields<T, 2> lift(const S* from, Selection s) {
        if constexpr (is_whole<S>) {
            const Vec<T> rank = load_as<T>(from) ^ T(s.flip ^ (same<S, uint64_t> ? Chain::LOWEST : 0));
            if constexpr (sizeof(S) < 8) return {rank};
            const Mask<T> missing = is_missing<T>(from, s);
            return {select(missing, splat(Chain::LOWEST), rank), missing & Chain::NOWHERE};
        } else {
            const Vec<T> size = size_bits<S>(load(from)), sign = exceeds(Vec<T>{}, (Vec<T>)load(from)) ^ T(s.flip);
            const Mask<T> is_nan = exceeds(size, (Vec<T>)splat(std::numeric_limits<S>::infinity()));
            return {select(is_nan, is_missing<S>(from, s) ^ ~Chain::LOWEST, (size ^ sign) - sign)};
        }
    }
    static INLINE Fields<int64_t, 2> total(Fields<int64_t, 2> chain, Places places) {
        const auto is_empty = is_whole<S> ? ~exceeds(splat<int64_t>(Chain::NOWHERE), chain[1])
                                          : ~exceeds(chain[0], splat<int64_t>(Chain::LOWEST));
        const auto steps = places.step == 1 ? (Bits<double>)chain[1] : (Bits<double>)chain[1] * places.step;
        return {chain[0],
                select(is_empty, splat(FirstHighest<int64_t>::NOWHERE), (Vec<int64_t>)(steps + places.first))};
    }
};

struct Place : Itself<FirstHighest<int64_t>> {
    static INLINE auto read(Total::State state, const Ending&) { return state[1] | (state[1] >= Total::NOWHERE); }
};

// Variances. Their terms also have moments(total, ending).

struct Moments {
    Vec<double> count, mean, squares;  // the last is the sum of squared deviations
    Vec<double> rest;                  // what the mean lacks by rounding
    Vec<double> unit = splat(1.0);     // of the deviations in `squares`
};

INLINE Vec<double> upper_half(Vec<double> v) { return (Vec<double>)((Bits<double>)v & ~uint64_t(0) << 26); }

// Values of at most 24 bits need no mean to start from. In float64 their squares are exact, and so are sums of a few
// that are alike in size; and where sizes differ, the variance is too large for a rounding to matter.
// The fields are the sum, the squares, and the upper half that has been taken out of those to keep both short.
struct AddPowers : Accumulator<double, 3> {
    static INLINE State combine(State a, State b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }
    static INLINE State settle(State s) {
        const Vec<double> upper = upper_half(s[2] + s[1]);
        return {s[0], s[1] - (upper - s[2]), upper};
    }
};

struct Powers : Values<float, AddPowers, CompensatedAdd<2>> {
    static INLINE Chain::State of(Vec<double> v) { return {v, v * v, splat(-0.0)}; }  // which is never added
    static INLINE Chain::State lift(const float* from, Selection) { return of(load_as<double>(from)); }
    static INLINE Total::State total(Chain::State chain, Places) {
        chain = Chain::settle(chain);
        return {chain[0], chain[2], Vec<double>{}, chain[1]};
    }
    // Shifts both sums to the float32 that is nearest the mean, by products that are exact.
    static INLINE Moments moments(Total::State s, Vec<double> count) {
        const Vec<double> mean = Total::total(s, 0) / count, centre = cast<double>(cast<float>(mean));
        const auto less = [&](Vec<double> from, Vec<double> times) INLINED {
            return from - centre * upper_half(times) - centre * (times - upper_half(times));
        };
        const Vec<double> sum = less(s[0], count) + s[2], rest = sum / count;
        const Vec<double> squares = less(s[1], s[0]) + s[3] - centre * (sum + s[2]) - sum * rest;
        return {count, mean, bound<true>(Vec<double>{}, squares), centre - mean + rest};
    }
    static INLINE Moments moments(Total::State s, const Ending& e) { return moments(s, splat(e.count)); }
};

struct CountedPowers : Counted<Present<Powers>> {
    static INLINE Moments moments(Total::State s, const Ending&) {
        return Powers::moments(Total::first(s), Total::second(s)[0]);
    }
};

struct BytePowers : Values<uint8_t, Add<int32_t, 2>, Add<double, 2>> {
    static constexpr double MOST = 0x1p37;  // terms, whose totals are exact
    static INLINE Chain::State lift(const uint8_t* from, Selection) {
        const auto v = (Vec<uint16_t>)load_as<int32_t>(from);
        return {(Vec<int32_t>)v, (Vec<int32_t>)(v * v)};
    }
    static INLINE Moments moments(Total::State s, const Ending& e) { return Powers::moments({s[0], s[1]}, e); }
};

// float64 has no digits to spare, so a short chain sums the differences from its first value. The fields are the count,
// that value, and the sums of the differences and of their squares.
struct AddDifferences : Accumulator<double, 4> {
    static constexpr int LONGEST = 16;  // since as much as the count can cancel
    static INLINE State combine(State a, State b) {
        const Vec<double> origin = a[0] == 0 ? b[1] : a[1], shift = b[1] - origin, sum = b[2] + b[0] * shift;
        return {a[0] + b[0], origin, a[2] + sum, a[3] + (b[3] + shift * (b[2] + sum))};
    }
};

// Chan's formula, on the count, the mean and its rest, and the sum of squared deviations and its rounding errors.
struct MergeMoments : Accumulator<double, 5> {
    static INLINE State combine(State a, State b) {
        const Vec<double> zero{}, count = a[0] + b[0], mean = a[0] == 0 ? b[1] : a[1], rest = a[0] == 0 ? b[2] : a[2];
        const Vec<double> gap = b[0] == 0 ? zero : (b[1] - mean) + (b[2] - rest);
        const Vec<double> step = gap * (b[0] / bound<true>(count, zero + 1)), moved = mean + (rest + step);
        const auto squares = CompensatedAdd<1>::combine({a[3], a[4]}, {b[3] + step * gap * a[0], b[4]});
        return {count, moved, (rest + step) - (moved - mean), squares[0], squares[1]};
    }
};

// An inf or a NaN makes the count NaN, which tells it from an overflow.
struct Deviations : Values<double, AddDifferences, MergeMoments> {
    static INLINE Chain::State lift(const double* from, Selection s) {
        return of(load(from), is_missing<double>(from, s));
    }
    static INLINE Chain::State of(Vec<double> values, Mask<double> missing) {
        const Vec<double> v = without(missing, values);
        return {without(missing, v - v + 1), v, splat(-0.0), splat(-0.0)};
    }
    static INLINE Total::State total(Chain::State s, Places) {
        const Vec<double> rest = s[2] / bound<true>(s[0], splat(1.0)), mean = s[1] + rest;
        return {s[0], mean, rest - (mean - s[1]), bound<true>(Vec<double>{}, s[3] - s[2] * rest)};
    }
    static INLINE Moments moments(Total::State s, const Ending&) {
        const Vec<double> squares = s[3] + s[4], overflowed = splat(std::numeric_limits<double>::infinity());
        return {s[0], s[1], nan_where(s[0] != s[0], is_finite(squares) ? squares : overflowed), s[2]};
    }
};

// That mean is good enough for a variance, but not where values cancel, overflow or are infinite.
struct DeviationsAndMean : Both<Counted<Present<MeanParts>>, Deviations> {
    static INLINE Moments moments(Total::State s, const Ending& e) {
        const Moments rough = Deviations::moments(Total::second(s), e);
        const Vec<double> mean = OverCount<MeanOfParts>::read(Total::first(s), e);
        return {OverCount<MeanOfParts>::Total::second(Total::first(s))[0], mean, rough.squares,
                rough.mean - mean + rough.rest};
    }
};

template <class Terms> struct Variance : Itself<typename Terms::Total> {
    static INLINE auto read(typename Terms::Total::State state, const Ending& e) {
        const Moments m = Terms::moments(state, e);
        Vec<double> variance = nan_where(m.count <= e.ddof, m.squares / (m.count - e.ddof));
        Vec<double> unit = m.unit;
        if (e.adds_pairs) {
            const auto other = [](Vec<double> v) INLINED { return permute(v, lane_numbers<int64_t>() ^ 1); };
            unit = other(unit) > unit ? other(unit) : unit;
            variance = variance * (m.unit / unit) * (m.unit / unit);
            variance += other(variance);
        }
        return e.takes_root ? square_root(variance) * unit : variance * unit * unit;
    }
};

template <class Terms> struct Average : Itself<typename Terms::Total> {
    static INLINE auto read(typename Terms::Total::State state, const Ending& e) {
        return Terms::moments(state, e).mean;
    }
};

template <class Terms> struct Centre : Itself<typename Terms::Total> {
    static INLINE Fields<double, 2> read(typename Terms::Total::State state, const Ending& e) {
        const Moments m = Terms::moments(state, e);
        return {m.mean, m.rest};
    }
};

template <class Terms> struct Scatter : Itself<typename Terms::Total> {
    static INLINE Fields<double, 2> read(typename Terms::Total::State state, const Ending& e) {
        const Moments m = Terms::moments(state, e);
        return {m.squares, m.count * m.unit};
    }
};

}  // namespace fastnn
