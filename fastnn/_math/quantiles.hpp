// Values of type S are ranked as keys: signed integers that rise with them. Quantiles are made of the ranked values.
#pragma once

#include "extremes.hpp"

namespace fastnn {

// Named as in _core/plans.py.
enum Method : i64 { LINEAR, LOWER, HIGHER, NEAREST, MIDPOINT };

// No number has the highest key, which stands for a gap, or the lowest, which is that of a NaN that counts.
template <class S> INLINE Vec<Int<S>> key_of(Vec<S> value, bool counts_nan) {
    return rank_of<S, true>(value) ^ zero_unless(is_nan(value), splat<Int<S>>(-counts_nan));
}

template <class S> INLINE Vec<S> value_of(Vec<Int<S>> key) {
    if constexpr (is_floating<S>) return from_bits<S>(bits_of(key ^ (key >> (8 * sizeof(S) - 1) & highest<Int<S>>())));
    else return (Vec<S>)(key ^ lowest<Int<S>>()) ^ lowest<S>();
}

// The two ranks, from 0, that a quantile of so many values lies between.
struct Position {
    Doubles count, lower, upper, fraction;

    INLINE Position(Doubles count, double q, Method method) : count(count) {
        const Doubles exact = bound<true>(count - 1, Doubles{}) * q, nearest = (exact + 0x1p52) - 0x1p52;
        const Doubles floor = nearest - zero_unless(nearest > exact, splat(1.0));
        const Doubles ceiling = nearest + zero_unless(nearest < exact, splat(1.0));
        lower = method == NEAREST ? nearest : method == HIGHER ? ceiling : floor;
        upper = method == LINEAR || method == MIDPOINT ? ceiling : lower;
        fraction = method == LINEAR ? exact - floor : splat(0.5);
    }

    // Of the values with those ranks. It starts from the nearer one, as NumPy does, but rounds a midpoint only once.
    INLINE Doubles quantile(Doubles low, Doubles high) const {
        const Doubles gap = high - low, rest = 1 - fraction;
        Doubles result = fraction < 0.5   ? low + gap * fraction
                         : fraction > 0.5 ? high - gap * rest
                                          : (low + high) * 0.5;
        result = is_finite(result) ? result : low * rest + high * fraction;  // beside an inf, or near the range's end
        return nan_where(count == 0, low == high ? low : result);
    }
};

}  // namespace fastnn
