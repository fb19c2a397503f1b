// Local response normalisation, y = x * norm ** -beta, from the sum of the squares in x's window. And its gradient:
// each window gives an own term to the element that it belongs to, and a shared term to every element that it holds.
// A device adds its quick power, for norms from `lowest` to `highest`.
#pragma once

#include "extended.hpp"
#include "sums.hpp"

namespace fastnn {

// lrn.py gives the fields. T is float or double, and V is a Vec of it; or T is double, and V is Extended.
template <class T> struct Lrn {
    T scale, bias, beta, head, tail, lowest, highest, weight;

    template <class V> static INLINE V as(T constant) {
        if constexpr (same<V, Extended>) return Extended::of(constant);
        else return splat<T>(constant);
    }
    template <class V> INLINE V norm(V squares) const { return mul_add(squares, as<V>(scale), as<V>(bias)); }
    template <class V> INLINE V result(V x, V power) const { return x * power; }
    template <class V> INLINE V own(V grad, V power) const { return grad * power; }

    // `ratio` is highest / norm, so that the term cannot underflow where it matters. The weight undoes that.
    template <class V> INLINE V shared(V own, V x, V ratio) const { return own * (x * ratio); }

    template <class V> INLINE V gradient(V own, V x, V all_shared) const {
        if constexpr (same<V, Extended>) return x * all_shared * as<V>(-2) * as<V>(beta) * as<V>(scale) + own;
        else return mul_add(x * all_shared, as<V>(weight), own);
    }

    // Of any norm. A window of zeros gives 0, and its norm becomes one that can be divided by.
    INLINE Extended exact_power(Extended& norm) const {
        if (norm.mantissa != 0) return power(norm, -beta);
        norm = Extended::of(1);
        return Extended::of(0);
    }
};

}  // namespace fastnn
