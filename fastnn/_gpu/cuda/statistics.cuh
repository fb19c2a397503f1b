// States (see reducers.cuh) for pairs of results, missing values, places and variances.
#pragma once

#include "reducers.cuh"

// For a result that depends on how many values were left. A float's count only has to tell none from some.
template <class S> struct Counted {
    using Input = typename S::Input;
    S state;
    Either<alignof(S) == 8, double, float> count;
    static INLINE Counted identity() { return {S::identity(), 0}; }
    static INLINE Counted of(Input v) { return {S::of(v), 1}; }
    INLINE void add(const Counted& other) { state.add(other.state), count += other.count; }
    INLINE void merge(const Counted& other) { state.merge(other.state), count += other.count; }
    INLINE auto result(Ending ending) const { return ending.count = count, state.result(ending); }
};

// Two states of the same values.
template <class A, class B> struct Both {
    using Input = typename A::Input;
    A first;
    B second;
    static INLINE Both identity() { return {A::identity(), B::identity()}; }
    static INLINE Both of(Input v) { return {A::of(v), B::of(v)}; }
    INLINE void add(const Both& other) { first.add(other.first), second.add(other.second); }
    INLINE void merge(const Both& other) { first.merge(other.first), second.merge(other.second); }
    INLINE auto result(Ending ending) const { return ending.is_second ? second.result(ending) : first.result(ending); }
};

// A state that ends in another way than S.
template <class S, class Self> struct Like : S {
    static INLINE Self identity() { return {{S::identity()}}; }
    static INLINE Self of(typename S::Input v) { return {{S::of(v)}}; }
};

// A state for each part of complex numbers.
template <class S, class Self> struct Parts : Both<S, S> {
    using Input = Complex128;
    static INLINE Self identity() { return {{Both<S, S>::identity()}}; }
    static INLINE Self of(Complex128 v) { return {{{S::of(v.real), S::of(v.imag)}}}; }
};

// Without gaps, complex sums and norms arrive as real ones.
struct ComplexSum : Parts<Float64Mean, ComplexSum> {
    INLINE Complex128 result(Ending ending) const { return {first.result(ending), second.result(ending)}; }
};

struct ComplexNorm : Parts<Float64Norm, ComplexNorm> {
    INLINE double result(Ending ending) const {
        Float64Norm both = first;
        return both.merge(second), both.result(ending);
    }
};

// The first extreme, or the first NaN. Its fields are equally wide, since padding has arbitrary bytes.
template <class T, bool LARGEST> struct FirstExtreme {
    using Input = Either<same<T, float> && sizeof(Index) == 8, double, T>;
    using Place = Either<sizeof(Input) == 8, i64, int>;
    static constexpr Place NOWHERE = ~u64(0) >> (65 - 8 * sizeof(Place));
    Input value;
    Place place;
    static INLINE FirstExtreme identity() { return {Extreme<Input, LARGEST>::identity().value, NOWHERE}; }
    static INLINE FirstExtreme of(Input v) { return {v, 0}; }
    INLINE void add(FirstExtreme other) {
        const Input a = value, b = other.value;
        const bool beats = (a == a) & !(LARGEST ? b <= a : b >= a), ties = (a == b) | (b != b);
        if (beats | (ties & (other.place < place))) *this = other;
    }
    INLINE void merge(FirstExtreme other) { add(other); }
    INLINE i64 result(Ending) const { return place == NOWHERE ? -1 : place; }
};

// The state of one value, whose index is `place`.
template <class S> INLINE S placed(S state, Index) { return state; }
template <class T, bool LARGEST> INLINE auto placed(FirstExtreme<T, LARGEST> state, Index place) {
    return state.place = place, state;
}

// Variances. Their states have moments(count) instead of a result.

struct Moments {
    Complex128 mean;
    double rest, squares;  // what a real mean lacks by rounding; the sum of squared deviations
};

// Values of at most 24 bits need no mean to start from. In float64 their squares are exact, and so are sums of the
// squares' halves if the values are alike in size; and where sizes differ, the variance dwarfs any rounding.
struct Powers {
    using Input = double;
    Compensated sum, squares;
    static INLINE Powers identity() { return {}; }
    static INLINE Powers of(double v) {
        const double upper = __longlong_as_double(__double_as_longlong(v * v) & -(i64(1) << 26));
        return {{v, -0.0}, {upper, v * v - upper}};
    }
    INLINE void add(const Powers& other) { sum.add(other.sum), squares.add(other.squares); }
    INLINE void merge(const Powers& other) { sum.merge(other.sum), squares.merge(other.squares); }
    // Shifts both sums to the float32 that is nearest the mean.
    INLINE Moments moments(double count) const {
        const double mean = sum.total() / count, centre = float(mean);
        const double excess = fma(-centre, count, sum.sum) + sum.error, rest = excess / count;
        const double about_centre = fma(-centre, sum.sum, squares.sum) + squares.error - centre * (excess + sum.error);
        return {{mean, 0}, centre - mean + rest, greater(about_centre - excess * rest, 0.0)};
    }
};

// float64 has no digits to spare, so each value moves the mean (Chan's formula).
struct RunningMean {
    double count, mean, rest;
    Compensated squares;
    static INLINE RunningMean identity() { return {}; }
    static INLINE RunningMean of(double v) { return {1, v, 0, {}}; }
    INLINE void add(const RunningMean& other) {
        if (count == 0) *this = other;
        else if (other.count != 0) {
            const double gap = (other.mean - mean) + (other.rest - rest);
            const double step = gap * (other.count / (count + other.count)), moved = mean + (rest + step);
            squares.merge({other.squares.sum + step * gap * count, other.squares.error});
            count += other.count, rest = (rest + step) - (moved - mean), mean = moved;
        }
    }
    INLINE void merge(const RunningMean& other) { add(other); }
};

// That mean is good enough for a variance, but only a sum tells an overflow from an inf or a NaN among the values.
struct Deviations : Like<Both<Float64Mean, RunningMean>, Deviations> {
    INLINE Moments moments(double count) const {
        const double mean = first.result({count}), squares = second.squares.total();
        const double overflowed = Minimum<double>::identity().value;
        return {{mean, 0}, second.mean - mean + second.rest, mean - mean + (squares == squares ? squares : overflowed)};
    }
};

struct ComplexDeviations : Parts<Deviations, ComplexDeviations> {
    INLINE Moments moments(double count) const {
        const Moments real = first.moments(count), imag = second.moments(count);
        return {{real.mean.real, imag.mean.real}, 0, real.squares + imag.squares};
    }
};

// One build serves every operator that a variance comes from.
template <class S> struct Spread : Like<S, Spread<S>> {
    INLINE Complex128 result(Ending e) const {
        const Moments m = this->moments(e.count);
        if (e.form == PARTIAL_MOMENTS)
            return e.is_second ? Complex128{m.squares, e.count} : Complex128{m.mean.real, m.rest};
        if (e.form == MOMENTS && !e.is_second) return m.mean;
        const double variance = e.count > e.ddof ? m.squares / (e.count - e.ddof) : __uint_as_float(0x7fc00000);
        return {e.form == STD ? sqrt(variance) : variance, 0};
    }
};

// More names that _gpu/reduce.py chooses from.
template <class T> using MinMax = Both<Minimum<T>, Maximum<T>>;
template <class T> using ArgMin = FirstExtreme<T, false>;
template <class T> using ArgMax = FirstExtreme<T, true>;
