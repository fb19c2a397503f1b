// LRN as a formula for the window engine: _math/lrn.hpp, with this device's powers and its way to notice the range.
#pragma once

#include "lrn.hpp"

// The extremes of what a formula has met. It passes over NaNs, which are ordinary data.
template <class Real> struct LrnWatch {
    Real lowest_norm = 1, highest_norm = 1, highest_term = 0;

    template <class T> INLINE T norm(T value) {
        if constexpr (is_floating<T>)
            lowest_norm = fmin(lowest_norm, Real(value)), highest_norm = fmax(highest_norm, Real(value));
        return value;
    }
    template <class T> INLINE T term(T value) {
        if constexpr (is_floating<T>) highest_term = fmax(highest_term, magnitude(Real(value)));
        return value;
    }
};

// The first two are float32's. A rough power is in float64, but only good for float32 results: it takes few registers.
enum Power { THREE_QUARTERS, SPLIT, ROUGH, FINE, EXACT };

template <class Real, Power POWER> struct LrnFormula {
    using Input = Real;
    using T = Either<POWER == EXACT, Extended, Real>;
    using State = SumOfSquares<T>;
    using Watch = LrnWatch<Real>;
    Lrn<Real> lrn;
    Real highest_term;  // of a gradient's own ones, which bound all that is made of them

    static INLINE T lifted(Real value) { return Lrn<Real>::template as<T>(value); }
    static INLINE Real lowered(T value) {
        if constexpr (POWER == EXACT) return value.scaled_down(0);
        else return value;
    }

    INLINE State of(Real x) const { return State::of(lifted(x)); }
    INLINE State add(State squares, Real x) const { return {{{mul_add(lifted(x), lifted(x), squares.sum)}}}; }
    template <class W> INLINE Real result(Real x, State squares, W& watch) const {
        T norm = watch.norm(lrn.norm(squares.sum));
        return lowered(lrn.result(lifted(x), power_of(norm)));
    }
    template <class W> INLINE State shared(Real x, Real grad, State squares, State& own, W& watch) const {
        T norm = watch.norm(lrn.norm(squares.sum)), ratio;
        own.sum = watch.term(lrn.own(lifted(grad), power_of(norm)));
        // Where the power has taken a root, that serves again.
        if constexpr (POWER == THREE_QUARTERS) ratio = lrn.highest * quick_rsqrt(norm) * quick_rsqrt(norm);
        else if constexpr (POWER == FINE) ratio = lrn.highest * rsqrt(norm) * rsqrt(norm);
        else if constexpr (POWER == SPLIT) ratio = lrn.highest * quick_reciprocal(norm);
        else ratio = lifted(lrn.highest) / norm;
        return {{{lrn.shared(own.sum, lifted(x), ratio)}}};
    }
    template <class W> INLINE Real gradient(Real x, State own, State all_shared, W&) const {
        return lowered(lrn.gradient(own.sum, lifted(x), all_shared.sum));
    }

    INLINE bool trusts(const Watch& watch, Real slack = 1) const {
        const bool is_high_enough = watch.lowest_norm >= lrn.lowest / slack;
        const bool is_low_enough = watch.highest_norm <= lrn.highest * slack;
        return is_high_enough & is_low_enough & (watch.highest_term <= highest_term * slack);  // && would branch
    }

    // norm ** -beta. In a wide formula, a window of zeros gives 0, and its norm becomes one that can be divided by.
    INLINE T power_of(T& norm) const {
        if constexpr (POWER == THREE_QUARTERS) {
            const float root = quick_rsqrt(norm);
            return root * quick_sqrt(root);
        } else if constexpr (POWER == SPLIT) {
            // With norm = m * 2**k, beta * k is formed exactly: rounding it would cost a large norm its last digits.
            const unsigned unit = bits_of(norm) & 0x7f800000;
            const float k = float(int(unit - 0x3f800000)) * 0x1p-23f, m = norm * from_bits<float>(0x7f000000 - unit);
            return quick_exp2(k * lrn.head) * quick_exp2(mul_add(quick_log2(m), -lrn.beta, k * lrn.tail));
        } else if constexpr (POWER == EXACT) {
            return lrn.exact_power(norm);
        } else if constexpr (POWER == ROUGH) {
            if (norm == 0) return norm = 1, 0;
            return exp2(-lrn.beta * log2(norm));
        } else {
            const double root = rsqrt(norm), beta = lrn.beta;
            return beta == 0.75 ? root * sqrt(root) : beta == 0.5 ? root : beta == 1 ? root * root : pow(norm, -beta);
        }
    }
};

using ThreeQuartersLrn = LrnFormula<float, THREE_QUARTERS>;
using Float32Lrn = LrnFormula<float, SPLIT>;
using WidenedLrn = LrnFormula<double, ROUGH>;
using Float64Lrn = LrnFormula<double, FINE>;
using ExtendedLrn = LrnFormula<double, EXACT>;
