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

constexpr double HUGE_UNIT = 0x1p700, TINY_UNIT = 0x1p-700;

// A sum of squared deviations, which are measured in a unit that keeps it within range: 1, or one of those two.
struct Squares {
    Compensated sum;
    double unit;
    INLINE void add(Squares other) { share_unit(other), sum.add(other.sum); }
    INLINE void merge(Squares other) { share_unit(other), sum.merge(other.sum); }
    INLINE void share_unit(Squares& other) {
        const double common = sum.sum == 0 ? other.unit : other.sum.sum == 0 ? unit : greater(unit, other.unit);
        convert_to(common), other.convert_to(common);
    }
    INLINE void convert_to(double larger) {
        const double ratio = unit >= larger ? 1 : unit == 1 || larger == 1 ? TINY_UNIT : 0;
        sum = {sum.sum * ratio * ratio, sum.error * ratio * ratio}, unit = larger;
    }
};

struct Moments {
    Complex128 mean;
    double rest;  // what a real mean lacks by rounding
    Squares squares;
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
        return {{mean, 0}, centre - mean + rest, {{greater(about_centre - excess * rest, 0.0), 0}, 1}};
    }
};

// float64 has no digits to spare, so each value moves the mean (Chan's formula).
struct RunningMean {
    double count, mean, rest;
    Squares squares;
    static INLINE RunningMean identity() { return {0, 0, 0, {{}, 1}}; }
    static INLINE RunningMean of(double v) { return {1, v, 0, {{}, 1}}; }
    INLINE void add(const RunningMean& other) {
        if (count == 0) *this = other;
        else if (other.count != 0) {
            const double gap = (other.mean - mean) + (other.rest - rest), share = other.count / (count + other.count);
            const double step = gap * share, moved = mean + (rest + step);
            const bool is_huge = fabs(gap) > 0x1p400, is_tiny = fabs(gap) < 0x1p-400 && gap != 0;
            if (is_huge | is_tiny | (squares.unit != 1) | (other.squares.unit != 1)) {
                add_squares(other, gap, share, is_huge ? HUGE_UNIT : is_tiny ? TINY_UNIT : 1);
                if (gap - gap != 0) {  // the means are too far apart to subtract
                    count += other.count, rest = 0, mean = mean * (1 - share) + other.mean * share;
                    return;
                }
            } else {
                squares.sum.merge({other.squares.sum.sum + step * gap * count, other.squares.sum.error});
            }
            count += other.count, rest = (rest + step) - (moved - mean), mean = moved;
        }
    }
    INLINE void add_squares(const RunningMean& other, double gap, double share, double unit) {
        gap = gap - gap == 0 ? gap / unit : other.mean / unit - mean / unit;
        Squares added = other.squares;
        added.add({{gap * share * gap * count, 0}, unit});
        squares.merge(added);
    }
    INLINE void merge(const RunningMean& other) { add(other); }
};

// That mean is good enough for a variance, but not where values cancel or are infinite.
struct Deviations : Like<Both<Float64Mean, RunningMean>, Deviations> {
    INLINE Moments moments(double count) const {
        const double mean = first.result({count}), squares = second.squares.sum.total();
        return {{mean, 0}, second.mean - mean + second.rest, {{mean - mean + squares, 0}, second.squares.unit}};
    }
};

struct ComplexDeviations : Parts<Deviations, ComplexDeviations> {
    INLINE Moments moments(double count) const {
        const Moments real = first.moments(count), imag = second.moments(count);
        Squares both = real.squares;
        both.merge(imag.squares);
        return {{real.mean.real, imag.mean.real}, 0, both};
    }
};

// One build serves every operator that a variance comes from.
template <class S> struct Spread : Like<S, Spread<S>> {
    INLINE Complex128 result(Ending e) const {
        const Moments m = this->moments(e.count);
        const double squares = m.squares.sum.sum, unit = m.squares.unit;
        if (e.form == PARTIAL_MOMENTS)
            return e.is_second ? Complex128{squares, e.count * unit} : Complex128{m.mean.real, m.rest};
        if (e.form == MOMENTS && !e.is_second) return m.mean;
        const double variance = e.count > e.ddof ? squares / (e.count - e.ddof) : __uint_as_float(0x7fc00000);
        return {e.form == STD ? sqrt(variance) * unit : variance * unit * unit, 0};
    }
};

// More names that _gpu/reduce.py chooses from.
template <class T> using MinMax = Both<Minimum<T>, Maximum<T>>;
template <class T> using ArgMin = FirstExtreme<T, false>;
template <class T> using ArgMax = FirstExtreme<T, true>;
