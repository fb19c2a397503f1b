// What each reduction does with values. An operator R has
//   R::Source, R::Lane    the array's elements, and the type that is accumulated
//   R::State              a few vectors that stand for the values seen so far
//   R::ERRORS             how many of them, at the end, hold rounding errors, and are zero until a merge
//   identity(), lift(p)   the state of no values, and of one vector of them
//   combine(a, b)         joins two states, in chains of a few dozen at most
//   merge(a, b)           the same, for chains of any length
//   finish(to, s, count)  stores one vector of results, of type R::Result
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
#pragma GCC unroll 8
        for (int i = 0; i < N; i++) fields[i] = make(i);
        return fields;
    }
};

// An operator whose state is a single vector and whose order does not matter.
template <class Self, class S, class T> struct Exact {
    using Source = S;
    using Lane = T;
    using Result = T;
    using State = Fields<T, 1>;
    static constexpr int ERRORS = 0;
    static INLINE State lift(const S* from) { return {load_as<T>(from)}; }
    static INLINE State merge(State a, State b) { return Self::combine(a, b); }
    static INLINE void finish(T* to, State state, double) { store(to, state[0]); }
};

template <class S> struct WrappingSum : Exact<WrappingSum<S>, S, uint64_t> {
    using State = Fields<uint64_t, 1>;
    static INLINE State identity() { return {}; }
    static INLINE State combine(State a, State b) { return {a[0] + b[0]}; }
};

template <class S> struct WrappingProduct : Exact<WrappingProduct<S>, S, uint64_t> {
    using State = Fields<uint64_t, 1>;
    static INLINE State identity() { return {splat<uint64_t>(1)}; }
    static INLINE State combine(State a, State b) { return {a[0] * b[0]}; }
};

template <class S, bool LARGEST, class T = std::conditional_t<is_half<S>, float, S>>
struct Extreme : Exact<Extreme<S, LARGEST, T>, S, T> {
    using State = Fields<T, 1>;
    using Limits = std::numeric_limits<T>;
    static INLINE State identity() {
        if constexpr (Limits::has_infinity) return {splat<T>(LARGEST ? -Limits::infinity() : Limits::infinity())};
        else return {splat<T>(LARGEST ? Limits::min() : Limits::max())};
    }
    static INLINE State combine(State a, State b) { return {extreme<LARGEST>(b[0], a[0])}; }
};

// `any` looks for an element that is not zero, and `all` for one that is. A lane is non-zero once it has found one.
template <class S, bool ANY> struct Search : Exact<Search<S, ANY>, S, UInt<S>> {
    using T = UInt<S>;
    using Result = Bool;
    using State = Fields<T, 1>;
    static INLINE State identity() { return {}; }
    static INLINE State lift(const S* from) {
        Vec<T> bits;  // without the signs, since -0.0 is false
        if constexpr (sizeof(S) == 16)
            bits = build<T>([&](int i)
                                INLINED { return (reinterpret<T>(from[i].real) | reinterpret<T>(from[i].imag)) << 1; });
        else bits = load((const T*)from) & T(is_complex<S> ? 0x7fffffff7fffffff : is_floating<S> ? T(-1) >> 1 : T(-1));
        return {ANY ? bits : (Vec<T>)(bits == 0)};
    }
    static INLINE State combine(State a, State b) { return {a[0] | b[0]}; }
    static INLINE void finish(Bool* to, State state, double) { store_as(to, ANY ? state[0] : (Vec<T>)(state[0] == 0)); }
};

// N sums in float64. Field i is a sum, and field N + i the rounding errors of its merges.
template <class S, int N> struct Sums {
    using Source = S;
    using Lane = double;
    using Result = double;
    using State = Fields<double, 2 * N>;
    static constexpr int ERRORS = N;
    static INLINE State identity() { return {}; }
    static INLINE State combine(State a, State b) {
        return State::of([&](int i) INLINED { return i < N ? add_elsewhere(a[i], b[i]) : a[i] + b[i]; });
    }
    // Dekker's two-sum. It misses some of the error only if b is the larger, and then less than b's own last digit.
    static INLINE State merge(State a, State b) {
        State sum = State::of([&](int i) INLINED { return a[i] + b[i]; });
        for (int i = 0; i < N; i++) sum[N + i] += b[i] - (sum[i] - a[i]);
        return sum;
    }
    static INLINE Vec<double> total(const State& state, int i) {
        return is_finite(state[N + i]) ? state[i] + state[N + i] : state[i];
    }
};

// A sum, or with a count other than one, a mean.
template <class S> struct Sum : Sums<S, 1> {
    using State = Fields<double, 2>;
    static INLINE State lift(const S* from) { return {load_as<double>(from)}; }
    static INLINE void finish(double* to, State state, double count) {
        store(to, count == 1 ? Sum::total(state, 0) : Sum::total(state, 0) / count);
    }
};

// For a float16 result, float32 has digits and range to spare, and takes one conversion for a vector instead of four.
struct Float16Sum {
    using Source = Half;
    using Lane = float;
    using Result = double;
    using State = Fields<float, 2>;  // a sum, and the rounding error of its last merge
    static constexpr int ERRORS = 1;
    static INLINE State identity() { return {}; }
    static INLINE State lift(const Half* from) { return {load_as<float>(from)}; }
    static INLINE State combine(State a, State b) { return {add_elsewhere(a[0], b[0]), a[1] + b[1]}; }
    // Kahan's step. Errors that were only collected would lose digits themselves, after millions of merges.
    static INLINE State merge(State a, State b) {
        const Vec<float> term = b[0] + (a[1] + b[1]), sum = a[0] + term, error = term - (sum - a[0]);
        return {sum, is_finite(error) ? error : Vec<float>{}};
    }
    static INLINE void finish(double* to, State state, double count) {
        for (int i = 0; i < lanes<float>; i++) to[i] = (double(state[0][i]) + state[1][i]) / count;
    }
};

// The sum of float64 values can overflow where their mean does not, so huge ones are scaled and summed apart.
struct Float64Mean : Sums<double, 2> {
    static INLINE State lift(const double* from) {
        const Vec<double> v = load(from), huge = magnitude(v) > 0x1p900 ? v : Vec<double>{};
        return {magnitude(v) > 0x1p900 ? Vec<double>{} : v, huge * 0x1p-128};
    }
    static INLINE void finish(double* to, State state, double count) {
        store(to, total(state, 0) / count + total(state, 1) / count * 0x1p128);
    }
};

template <class S> struct EuclideanNorm : Sums<S, 1> {
    using State = Fields<double, 2>;
    static INLINE State lift(const S* from) { return {load_as<double>(from) * load_as<double>(from)}; }
    static INLINE void finish(double* to, State state, double) {
        store(to, square_root(EuclideanNorm::total(state, 0)));
    }
};

// Only float64 has squares that float64 cannot hold. Tiny and huge values are scaled and summed apart (Blue's method).
template <> struct EuclideanNorm<double> : Sums<double, 3> {
    static constexpr double UP = 0x1p600, DOWN = 0x1p-600;
    static INLINE State lift(const double* from) {
        const Vec<double> v = load(from), zero{};
        const auto tiny = magnitude(v) < 0x1p-400, huge = magnitude(v) > 0x1p400;
        const Vec<double> low = (tiny ? v : zero) * UP, middle = (tiny | huge) ? zero : v,
                          high = (huge ? v : zero) * DOWN;
        return {low * low, middle * middle, high * high};
    }
    static INLINE void finish(double* to, State state, double) {
        const Vec<double> low = total(state, 0), middle = total(state, 1), high = total(state, 2);
        const Vec<double> larger = high != 0 ? high : middle != 0 ? middle : low;
        const Vec<double> smaller = high != 0 ? middle : middle != 0 ? low : Vec<double>{};
        const Vec<double> scale = high != 0 ? splat(UP) : middle != 0 ? splat(1.0) : splat(DOWN);
        store(to, square_root(larger + smaller * DOWN * DOWN) * scale);
    }
};

// Each lane multiplies a different subset of the values, and could overflow where their product does not.
// So the state is a real or complex mantissa and, in its last field, an exponent.
template <class S> struct Product {
    static constexpr int PARTS = is_complex<S> ? 2 : 1;
    using Source = S;
    using Lane = double;
    using Result = std::conditional_t<is_complex<S>, Complex<double>, double>;
    using State = Fields<double, PARTS + 1>;
    static constexpr int ERRORS = 0;

    static INLINE State identity() { return {splat(1.0)}; }
    static INLINE State lift(const S* from) {
        if constexpr (is_complex<S>)
            return {build<double>([&](int i) INLINED { return from[i].real; }),
                    build<double>([&](int i) INLINED { return from[i].imag; })};
        else return {load_as<double>(from)};
    }
    static INLINE Vec<double> clamp(Vec<double> v, double limit) {
        return v > limit ? splat(limit) : v < -limit ? splat(-limit) : v;
    }
    static INLINE State combine(State a, State b) {
        State product{a[0] * b[0]};
        Vec<double> size = magnitude(product[0]);
        if constexpr (is_complex<S>) {
            product = {a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]};
            size = magnitude(extreme<true>(magnitude(product[0]), magnitude(product[1])));
        }
        const Vec<double> exponent = clamp(exponent_of<double>((Bits<double>)size) + 1, 1022);
        for (int i = 0; i < PARTS; i++) product[i] *= power_of_two<double>(-exponent);
        product[PARTS] = a[PARTS] + b[PARTS] + exponent;
        return product;
    }
    static INLINE State merge(State a, State b) { return combine(a, b); }
    static INLINE void finish(Result* to, State state, double) {
        const Vec<double> exponent = clamp(state[PARTS], 2040), half = (exponent / 2 + ROUNDER<double>)-ROUNDER<double>;
        for (int i = 0; i < PARTS; i++)
            state[i] = state[i] * power_of_two<double>(half) * power_of_two<double>(exponent - half);
        if constexpr (is_complex<S>)
            for (int i = 0; i < lanes<double>; i++) to[i] = {state[0][i], state[1][i]};
        else store(to, state[0]);
    }
};

}  // namespace fastnn
