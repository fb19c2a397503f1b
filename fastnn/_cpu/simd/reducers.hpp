// What each reduction does with values. Terms are combined in short chains, and the chains are added to totals.
// The two may have different accumulators: a chain's is cheap, and a total's holds for any length. An accumulator has
//   Lane, State          the type of its lanes, and a few vectors that stand for the values seen so far
//   identity()           the state of no values
//   combine(a, b)        joins two states
//   settle(s)            follows after every four terms of a lane
//   moved(s, n)          the state of the same values, had they come n places later
#pragma once

#include "elements.hpp"

namespace fastnn {

template <class T, int N> struct Fields {
    static constexpr int COUNT = N;
    Vec<T> field[N];
    INLINE Vec<T>& operator[](int i) { return field[i]; }
    INLINE const Vec<T>& operator[](int i) const { return field[i]; }
    template <class Field> static INLINE Fields of(Field make) {
        Fields fields;
        unrolled(N, [&](int i) INLINED { fields[i] = make(i); });
        return fields;
    }
};

template <class T, int N = 1> struct Accumulator {
    using Lane = T;
    using State = Fields<T, N>;
    static constexpr int LONGEST = 128;  // chain along a run, in vectors, which are combined in fours
    static constexpr int UNSETTLED = 4;  // terms that a state may take in before it has to settle
    static INLINE State identity() { return {}; }
    static INLINE State settle(State state) { return state; }
    template <class Places> static INLINE State moved(State state, Places) { return state; }
};

template <class T, int N = 1> struct Add : Accumulator<T, N> {
    using State = Fields<T, N>;
    static constexpr int LONGEST = sizeof(T) == 2 ? 256 / lanes<T> : 128;  // 16 bits hold 256 bytes
    static INLINE State combine(State a, State b) {
        if constexpr (std::is_integral_v<T>) return State::of([&](int i) INLINED { return a[i] + b[i]; });
        else return State::of([&](int i) INLINED { return add_elsewhere(a[i], b[i]); });
    }
};

// Field i is a sum, and field N + i its rounding errors.
template <int N> struct CompensatedAdd : Accumulator<double, 2 * N> {
    using State = Fields<double, 2 * N>;
    // Dekker's two-sum. It misses some of the error only if b is the larger, and then less than b's own last digit.
    static INLINE State combine(State a, State b) {
        State sum = State::of([&](int i) INLINED { return a[i] + b[i]; });
        for (int i = 0; i < N; i++) sum[N + i] += b[i] - (sum[i] - a[i]);
        return sum;
    }
    static INLINE Vec<double> total(const State& state, int i) {
        return is_finite(state[N + i]) ? state[i] + state[N + i] : state[i];
    }
};

struct WrappingMultiply : Accumulator<uint64_t> {
    static INLINE State identity() { return {splat<uint64_t>(1)}; }
    static INLINE State combine(State a, State b) { return {a[0] * b[0]}; }
};

template <class T, bool LARGEST> struct Extreme : Accumulator<T> {
    using State = Fields<T, 1>;
    using Limits = std::numeric_limits<T>;
    static constexpr int LONGEST = 1 << 20;
    static INLINE State identity() {
        if constexpr (Limits::has_infinity) return {splat<T>(LARGEST ? -Limits::infinity() : Limits::infinity())};
        else return {splat<T>(LARGEST ? Limits::min() : Limits::max())};
    }
    static INLINE State combine(State a, State b) { return {extreme<LARGEST>(b[0], a[0])}; }
};

// Each lane multiplies a different subset of the values, and could overflow where their product does not. So the state
// is a real or complex mantissa and, in its last field, an int64 exponent. A few factors between 2**-149 and 2**128
// cannot leave the range of float64, so it is enough to take the exponent out when the state settles.
template <int PARTS> struct Multiply : Accumulator<double, PARTS + 1> {
    using State = Fields<double, PARTS + 1>;
    using Ints = Bits<double>;
    static INLINE State identity() { return {splat(1.0)}; }
    static INLINE State combine(State a, State b) {
        State product{a[0] * b[0]};
        if constexpr (PARTS == 2) product = {a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]};
        product[PARTS] = (Vec<double>)((Ints)a[PARTS] + (Ints)b[PARTS]);
        return product;
    }
    // The larger part ends up between 2**-52 and 8, and from 1/2 to 1 unless it was subnormal or nearly the largest.
    static INLINE State settle(State state) {
        const auto unit_of = [](Vec<double> v) INLINED { return (Vec<double>)((Ints)v & uint64_t(0x7ff) << 52); };
        const Vec<double> larger = bound<true>(unit_of(state[0]), unit_of(state[PARTS - 1]));
        const auto unit = (Ints)bound<false>(PARTS == 2 ? larger : unit_of(state[0]), splat(0x1p1021));
        for (int i = 0; i < PARTS; i++) state[i] *= (Vec<double>)((uint64_t(2 * 1023 - 1) << 52) - unit);
        state[PARTS] = (Vec<double>)((Ints)state[PARTS] + (unit >> 52) - 1022);
        return state;
    }
};

template <int PARTS> struct MultiplyMantissas : Multiply<PARTS> {
    static constexpr int UNSETTLED = 16;
};

// For totals, which never settle. The mantissa stays near that of the latest chain.
template <int PARTS> struct MultiplyTotals : Multiply<PARTS> {
    using State = Fields<double, PARTS + 1>;
    static INLINE State combine(State a, State b) { return Multiply<PARTS>::combine(Multiply<PARTS>::settle(a), b); }
};

// What terms need to know of a call.
struct Selection {
    int64_t largest;  // a float whose bits, less the sign, are above this stands for a missing value
    int64_t flags;    // for 64-bit integers, the bytes from each to a flag that says if it counts; 0 if all do
    int64_t flip;     // all ones, to find the place of the smallest
};

// The index of a chain's first term, and the step to each next.
struct Places {
    int64_t first, step;
};

// Terms have a Source, the type of the array's elements; a Chain and a Total; lift(p), the state of one vector;
// and total(chain), which makes a total of a chain's fields once they are in the total's lanes.

template <class S, class C, class T = C> struct Values {
    using Source = S;
    using Chain = C;
    using Total = T;
    static INLINE typename C::State of(Vec<typename C::Lane> v) { return {v}; }
    static INLINE typename C::State lift(const S* from, Selection) { return {load_as<typename C::Lane>(from)}; }
    template <class F> static INLINE typename T::State total(F chain, Places) {
        return T::State::of([&](int f) INLINED { return f < F::COUNT ? chain[f] : Vec<typename T::Lane>{}; });
    }
};

template <class S, int N = 1> using Sums = Values<S, Add<double, N>, CompensatedAdd<N>>;

// The sum of float64 values can overflow where their mean does not, so huge ones are scaled and summed apart.
struct MeanParts : Sums<double, 2> {
    static INLINE Chain::State lift(const double* from, Selection) { return of(load(from)); }
    static INLINE Chain::State of(Vec<double> v) {
        const Vec<double> huge = magnitude(v) > 0x1p900 ? v : Vec<double>{};
        return {magnitude(v) > 0x1p900 ? Vec<double>{} : v, huge * 0x1p-128};
    }
};

struct Squares : Sums<float> {
    static INLINE Chain::State lift(const float* from, Selection) {
        return {load_as<double>(from) * load_as<double>(from)};
    }
};

// Only float64 has squares that float64 cannot hold. Tiny and huge values are scaled and summed apart (Blue's method).
struct ScaledSquares : Sums<double, 3> {
    static constexpr double UP = 0x1p600, DOWN = 0x1p-600;
    static INLINE Chain::State lift(const double* from, Selection) {
        const Vec<double> v = load(from), zero{};
        const auto tiny = magnitude(v) < 0x1p-400, huge = magnitude(v) > 0x1p400;
        const Vec<double> low = (tiny ? v : zero) * UP, middle = (tiny | huge) ? zero : v;
        const Vec<double> high = (huge ? v : zero) * DOWN;
        return {low * low, middle * middle, high * high};
    }
};

using Factors = Values<float, Multiply<1>, MultiplyTotals<1>>;

// Even two float64 factors can leave the range, so each gives up its exponent first.
struct WideFactors : Values<double, MultiplyMantissas<1>, MultiplyTotals<1>> {
    static INLINE Chain::State lift(const double* from, Selection) { return Chain::settle({load(from)}); }
};

struct ComplexFactors : Values<Complex<double>, MultiplyMantissas<2>, MultiplyTotals<2>> {
    static INLINE Chain::State lift(const Source* from, Selection) {
        return Chain::settle({build<double>([&](int i) INLINED { return from[i].real; }),
                              build<double>([&](int i) INLINED { return from[i].imag; })});
    }
};

// The bits without the signs, since -0.0 is false. `any` is their maximum, and `all` their minimum.
template <class S, bool ANY> struct Magnitudes : Values<S, Extreme<UInt<S>, ANY>> {
    using T = UInt<S>;
    static INLINE Fields<T, 1> lift(const S* from, Selection) {
        const auto both = [&](int i) INLINED { return ((const T*)from)[2 * i] | ((const T*)from)[2 * i + 1]; };
        if constexpr (sizeof(S) == 16) return {build<T>(both) << 1};
        else return {load((const T*)from) & T(is_complex<S> ? 0x7fffffff7fffffff : T(-1) >> 1)};
    }
};

// What readings need to know of a call.
struct Ending {
    double count;  // of terms, for a mean or a variance; else 1
    double ddof;
    double of_nothing[2];         // the minimum and the maximum
    bool takes_root, adds_pairs;  // of variances; a pair is of the parts of complex numbers
};

// Readings turn a Total's state into a vector of results.

template <class T> struct Itself {
    using Total = T;
    static INLINE auto read(typename T::State state, const Ending&) { return state[0]; }
};

struct IntegerMean : Itself<Add<uint64_t>> {
    static INLINE auto read(Total::State state, const Ending& e) {
        return cast<double>((Vec<int64_t>)state[0]) / e.count;
    }
};

struct Mean : Itself<CompensatedAdd<1>> {
    template <class N> static INLINE Vec<double> over(Total::State state, N count) {
        return Total::total(state, 0) / count;
    }
    static INLINE auto read(Total::State state, const Ending& e) {
        return e.count == 1 ? Total::total(state, 0) : over(state, e.count);
    }
};

struct UncompensatedMean : Itself<Add<double>> {
    static INLINE auto read(Total::State state, const Ending& e) { return Mean::read({state[0]}, e); }
};

struct MeanOfParts : Itself<CompensatedAdd<2>> {
    template <class N> static INLINE Vec<double> over(Total::State state, N count) {
        return Total::total(state, 0) / count + Total::total(state, 1) / count * 0x1p128;
    }
    static INLINE auto read(Total::State state, const Ending& e) { return over(state, e.count); }
};

struct Root : Itself<CompensatedAdd<1>> {
    static INLINE auto read(Total::State state, const Ending&) { return square_root(Total::total(state, 0)); }
};

struct ScaledRoot : Itself<CompensatedAdd<3>> {
    static INLINE auto read(Total::State state, const Ending&) {
        constexpr double UP = ScaledSquares::UP, DOWN = ScaledSquares::DOWN;
        const Vec<double> low = Total::total(state, 0), middle = Total::total(state, 1), high = Total::total(state, 2);
        const Vec<double> larger = high != 0 ? high : middle != 0 ? middle : low;
        const Vec<double> smaller = high != 0 ? middle : middle != 0 ? low : Vec<double>{};
        const Vec<double> scale = high != 0 ? splat(UP) : middle != 0 ? splat(1.0) : splat(DOWN);
        return square_root(larger + smaller * DOWN * DOWN) * scale;
    }
};

template <int PARTS> struct Product : Itself<MultiplyTotals<PARTS>> {
    static INLINE auto read(Fields<double, PARTS + 1> state, const Ending&) {
        using Ints = Vec<int64_t>;
        const Ints exponent = extreme<true>(extreme<false>((Ints)state[PARTS], Ints{} + 2040), Ints{} - 2040);
        const auto half = (Ints)((Bits<double>)(exponent + 2040) >> 1) - 1020;
        const auto scaled = [&](int i) INLINED {
            return state[i] * (Vec<double>)((half + 1023) << 52) * (Vec<double>)((exponent - half + 1023) << 52);
        };
        if constexpr (PARTS == 1) return scaled(0);
        else return Fields<double, 2>::of(scaled);
    }
};

}  // namespace fastnn
