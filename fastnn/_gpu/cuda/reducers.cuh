// What each reduction does with values. An operator is a state, with
//   Input               the type that elements are converted to
//   identity(), of(v)   the state of no values, and of one
//   a.add(b)            joins two states, in chains of a few dozen at most
//   a.merge(b)          the same, for chains of any length
//   a.result(ending)
#pragma once

#include "elements.cuh"

enum Form : i64 { VAR, STD, MOMENTS, PARTIAL_MOMENTS };  // as VARIANCES in _core/plans.py

// What results need to know of a call.
struct Ending {
    double count;  // of terms, for a mean or a variance; else 1
    double ddof;
    double of_nothing[2];  // the minimum and the maximum
    Form form;
    i64 is_second;  // of a pair
};

template <bool PRODUCT> struct Wrapping {
    using Input = u64;
    u64 value;
    static INLINE Wrapping identity() { return {PRODUCT}; }
    static INLINE Wrapping of(u64 v) { return {v}; }
    INLINE void add(Wrapping other) { value = PRODUCT ? value * other.value : value + other.value; }
    INLINE void merge(Wrapping other) { add(other); }
    INLINE u64 result(Ending) const { return value; }
};

template <class T, bool LARGEST> struct Extreme {
    using Input = T;
    T value;
    static INLINE Extreme identity() {
        if constexpr (same<T, u64>) return {LARGEST ? 0 : ~u64(0)};
        else if constexpr (same<T, i64>) return {i64((u64(1) << 63) - !LARGEST)};
        else return {T(__uint_as_float(LARGEST ? 0xff800000 : 0x7f800000))};
    }
    static INLINE Extreme of(T v) { return {v}; }
    INLINE void add(Extreme other) {
        if ((LARGEST ? other.value > value : other.value < value) || other.value != other.value) value = other.value;
    }
    INLINE void merge(Extreme other) { add(other); }
    INLINE T result(Ending ending) const {
        if constexpr (same<T, i64> || same<T, u64>) return value;
        else return ending.count ? value : T(ending.of_nothing[LARGEST]);
    }
};

// `any` looks for an element that is not zero, and `all` for one that is.
template <bool ANY> struct Search {
    using Input = Bool;
    int found;
    static INLINE Search identity() { return {0}; }
    static INLINE Search of(Bool v) { return {(v.byte != 0) == ANY}; }
    INLINE void add(Search other) { found |= other.found; }
    INLINE void merge(Search other) { add(other); }
    INLINE int result(Ending) const { return (found != 0) == ANY; }
};

// A float64 sum, and the rounding errors of its merges (Knuth's two-sum).
struct Compensated {
    double sum, error;
    INLINE void add(Compensated other) { sum += other.sum, error += other.error; }
    INLINE void merge(Compensated other) {
        const double next = sum + other.sum, from_other = next - sum;
        error += other.error + ((sum - (next - from_other)) + (other.sum - from_other));
        sum = next;
    }
    INLINE double total() const { return error - error == 0 ? sum + error : sum; }
};

// Sums of values or of their squares. With three CLASSES, which float64 input needs, tiny and huge
// values are scaled and summed apart, so that nothing over- or underflows on the way (Blue's method).
template <bool SQUARES, int CLASSES> struct Sums {
    using Input = double;
    static constexpr double UP = SQUARES ? 0x1p600 : 0x1p128, EDGE = SQUARES ? 0x1p400 : 0x1p900;
    Compensated parts[CLASSES];  // the ordinary values, the huge and the tiny

    static INLINE Sums identity() { return {}; }
    static INLINE Sums of(double v) {
        const int size = CLASSES > 1 && fabs(v) > EDGE ? 1 : CLASSES > 2 && fabs(v) < 1 / EDGE ? 2 : 0;
        if (size) v *= size == 1 ? 1 / UP : UP;
        Sums sums;
        // The error starts as -0.0 because the compiler knows that adding it changes nothing.
        for_each_item<CLASSES>([&](int i) { sums.parts[i] = {i != size ? 0 : SQUARES ? v * v : v, -0.0}; });
        return sums;
    }
    INLINE void add(const Sums& other) {
        for_each_item<CLASSES>([&](int i) { parts[i].add(other.parts[i]); });
    }
    INLINE void merge(const Sums& other) {
        for_each_item<CLASSES>([&](int i) { parts[i].merge(other.parts[i]); });
    }
    INLINE double result(Ending ending) const {
        const double count = ending.count, middle = parts[0].total(),
                     huge = CLASSES > 1 ? parts[1 % CLASSES].total() : 0;
        const double tiny = CLASSES > 2 ? parts[2 % CLASSES].total() : 0;
        if (!SQUARES && CLASSES == 1 && count == 1) return middle;
        if (!SQUARES) return CLASSES > 1 ? middle / count + huge / count * UP : middle / count;
        if (huge != 0) return sqrt(huge + middle / UP / UP) * UP;
        return middle != 0 ? sqrt(middle + tiny / UP / UP) : sqrt(tiny) / UP;
    }
};

// Each thread multiplies a different subset of the values, and could overflow where their product does not.
// So the exponent is kept apart. With IS_WIDE, the values may need the whole range of float64.
template <class T, bool IS_WIDE> struct Product {
    using Input = T;
    T mantissa;
    i64 exponent[sizeof(T) / 8];  // the first; a second fills what would be padding, whose bytes are arbitrary
    static INLINE Product identity() { return {convert<T>(1.0), {}}; }
    static INLINE Product of(T v) { return {v, {}}; }
    // This one's exponent has been taken out. The other's only has to be if it is near an end of the range.
    INLINE void add(Product other) {
        T product = times(other.mantissa);
        if (IS_WIDE && unsigned(exponent_of(product) + 900) > 1800) {
            other.take_exponent_out(other.mantissa);
            product = times(other.mantissa);
        }
        exponent[0] += other.exponent[0];
        take_exponent_out(product);
    }
    INLINE T times(T b) const {
        const T a = mantissa;
        if constexpr (is_complex<T>) return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
        else return a * b;
    }
    INLINE void take_exponent_out(T value) {
        const int shift = lesser(exponent_of(value), 1022);
        mantissa = scaled(value, -shift), exponent[0] += shift;
    }
    static INLINE int exponent_of(T v) {
        double size;
        if constexpr (is_complex<T>) size = fabs(v.real) + fabs(v.imag);
        else size = v;
        return int(__double_as_longlong(size) >> 52 & 0x7ff) - 1022;
    }
    INLINE void merge(Product other) { add(other); }
    INLINE T result(Ending) const {
        const i64 bounded = greater<i64>(lesser<i64>(exponent[0], 2040), -2040);
        return scaled(scaled(mantissa, bounded / 2), bounded - bounded / 2);
    }
    static INLINE T scaled(T v, i64 exponent) {
        const double factor = __longlong_as_double((1023 + exponent) << 52);
        if constexpr (is_complex<T>) return {v.real * factor, v.imag * factor};
        else return v * factor;
    }
};

// The names that _gpu/reduce.py chooses from.
using WrappingSum = Wrapping<false>;
using WrappingProduct = Wrapping<true>;
using Sum = Sums<false, 1>;
using Float64Mean = Sums<false, 2>;
using Norm = Sums<true, 1>;
using Float64Norm = Sums<true, 3>;
using RealProduct = Product<double, false>;
using Float64Product = Product<double, true>;
using ComplexProduct = Product<Complex128, true>;
using SearchAll = Search<false>;
using SearchAny = Search<true>;
template <class T> using Minimum = Extreme<T, false>;
template <class T> using Maximum = Extreme<T, true>;

// The state of the lane whose number differs from this one's in the bits of `distance`.
template <class State> INLINE State exchange(State state, int distance) {
    Pack<int, sizeof(State) / 4> words;
    memcpy(&words, &state, sizeof state);
    for_each_item<sizeof(State) / 4>([&](int i) { words[i] = __shfl_xor_sync(0xffffffff, words[i], distance); });
    memcpy(&state, &words, sizeof state);
    return state;
}

// Joins the states of `team` lanes that are `spacing` apart, in the first of them. All 32 lanes must call this.
template <class State> INLINE void join_team(State& state, int team, int spacing) {
    for (int distance = team / 2; distance; distance /= 2) state.add(exchange(state, distance * spacing));
}

// The same for a team anywhere in the block, neighbours first. All of the block's threads must call this.
template <class State> INLINE void join_in_block(State& state, int member, int team, int spacing) {
    State* const own = (State*)dynamic_shared_memory() + threadIdx.x;
    if (team == 1) return;
    *own = state;
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2) {
        __syncthreads();
        if (!(member & (2 * distance - 1)) && member + distance < team)
            state.add(own[distance * spacing]), *own = state;
    }
    __syncthreads();
}
