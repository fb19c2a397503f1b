// LRN's steps for the window engine.
//
// NaN, inf and zero are ordinary data here. Only finite values can take a precision out of its range, and the CPU's own
// overflow and underflow flags tell when they have.
#pragma once

#include "lrn.hpp"
#include "power.hpp"
#include "window_rows.hpp"

namespace fastnn {

// With power = (bias + scale * the window's sum of x * x) ** -beta, and the formulas of _math/lrn.hpp:
//   forward, at FINISH:           y = x * power
//   gradient, BETWEEN_ROUNDS:     own = grad * power, and shared = own * x / norm for the second round to sum
//   gradient, at FINISH:          dx = own - 2 * beta * scale * x * the mirrored window's sum of shared
template <class T, class S = T> struct LrnLoops : RowLoopsOf<SumOfSquares<T>, S> {
    using Base = RowLoopsOf<SumOfSquares<T>, S>;
    using Base::element;
    using Real = Either<same<T, float>, float, double>;
    Lrn<Real> constants;
    bool is_gradient;

    LrnLoops(const Lrn<double>& c, bool is_gradient) : is_gradient(is_gradient) {
        constants = {Real(c.scale), Real(c.bias),   Real(c.beta),    Real(c.head),
                     Real(c.tail),  Real(c.lowest), Real(c.highest), Real(c.weight)};
    }

    bool has_left_range() const override {
        const bool may_be_low = constants.bias < constants.lowest;
        return !same<T, Extended> && fastnn::has_left_range(may_be_low ? FE_OVERFLOW | FE_UNDERFLOW : FE_OVERFLOW);
    }

    // Calls use(norms, powers, rows, at) for a few vectors at a time. A lane's power never depends on its neighbours.
    template <int ARRAYS, bool IS_USUAL = false, class Use>
    INLINE void for_each_power(const Target& t, const View& source, Window w, i64 ahead, Use use) const {
        const Lrn<Real> lrn = constants;
        const int quarters = IS_USUAL || lrn.beta == 0.75 ? 3 : lrn.beta == 0.5 ? 2 : lrn.beta == 1 ? 4 : 0;
        const bool may_be_low = !IS_USUAL && lrn.bias < lrn.lowest;
        if constexpr (same<T, float> && !IS_USUAL)  // a loop without branches is a tenth quicker
            if (quarters == 3 && !may_be_low) return for_each_power<ARRAYS, true>(t, source, w, ahead, use);
        const AnyPower<Real> any_power{-lrn.beta, lrn.head, lrn.tail};
        const Real excess = std::numeric_limits<Real>::max() / lrn.highest;  // makes any higher norm overflow
        // When marking, an infinite or a zero norm may not be a true one.
        const Real of_infinity = t.is_marking ? NAN : lrn.beta > 0 ? 0 : lrn.beta < 0 ? INFINITY : 1;
        const Real of_zero = t.is_marking ? NAN : 0;
        const Mask<Real> spreads_nan = splat(lrn.beta) != 0, has_bias = splat(lrn.bias) != 0;
        Mask<Real> too_low{};

        Base::template for_each_window<ARRAYS>(t, source, w, ahead, [&](auto& squares, auto& rows, auto at) INLINED {
            constexpr int N = sizeof squares / sizeof squares[0];
            Vec<T> norms[N], powers[N];
            const auto each = [&](auto power) INLINED { unrolled(N, [&](int v) INLINED { powers[v] = power(v); }); };
            unrolled(N, [&](int v) INLINED { norms[v] = lrn.norm(squares[v].sum); });
            if constexpr (same<T, Extended>) {
                each([&](int v) { return lrn.exact_power(norms[v]); });
            } else {
                if (quarters == 3) each([&](int v) INLINED { return inverse_quarter_power<3>(norms[v]); });
                else if (quarters == 2) each([&](int v) INLINED { return inverse_quarter_power<2>(norms[v]); });
                else if (quarters == 4) each([&](int v) INLINED { return 1 / norms[v]; });
                else
                    each([&](int v)
                             INLINED { return nan_where((norms[v] != norms[v]) & spreads_nan, any_power(norms[v])); });
                each([&](int v) INLINED { return norms[v] * excess == T(INFINITY) ? splat(of_infinity) : powers[v]; });
                if (may_be_low)
                    each([&](int v) INLINED {
                        const Mask<T> is_low = norms[v] < lrn.lowest;
                        too_low |= is_low & ((norms[v] != 0) | has_bias);
                        norms[v] = bound<true>(splat(lrn.lowest), norms[v]);  // which can be divided by
                        return is_low ? splat(of_zero) : powers[v];
                    });
            }
            use(norms, powers, rows, at);
        });
        if (any(too_low)) std::feraiseexcept(FE_UNDERFLOW);
    }

    void compute_windows(const Target& t, const View& source, Window w, i64 ahead) const override {
        const Lrn<Real> lrn = constants;
        if (t.step == STORE) {
            Base::compute_windows(t, source, w, ahead);
        } else if (t.step == BETWEEN_ROUNDS) {
            const auto highest = Lrn<Real>::template as<Vec<T>>(lrn.highest);
            for_each_power<3>(t, source, w, ahead, [&](auto& norms, auto& terms, auto& rows, auto at) INLINED {
                unrolled(std::size(rows), [&](int v) INLINED {
                    terms[v] = lrn.own(element(at, rows[v].grad), terms[v]);
                    norms[v] = lrn.shared(terms[v], element(at, rows[v].x), highest / norms[v]);
                });
                unrolled(std::size(rows),
                         [&](int v) INLINED { at.put(rows[v].own, terms[v]), at.put(rows[v].to, norms[v]); });
            });
        } else if (is_gradient) {
            Base::template for_each_window<0>(t, source, w, ahead, [&](auto& shared, auto& rows, auto at) INLINED {
                Base::finish(rows, at, [&](int v) INLINED {
                    return lrn.gradient(at(rows[v].own), element(at, rows[v].x), shared[v].sum);
                });
            });
        } else {  // forward
            for_each_power<2>(t, source, w, ahead, [&](auto&, auto& powers, auto& rows, auto at) INLINED {
                Base::finish(rows, at, [&](int v) INLINED { return lrn.result(element(at, rows[v].x), powers[v]); });
            });
        }
    }
};

inline RowLoops* new_lrn_loops(ElementType precision, ElementType x_type, const Lrn<double>& c, bool is_gradient) {
    if (precision == EXTENDED) return new LrnLoops<Extended>(c, is_gradient);
    if (precision == FLOAT64) return new LrnLoops<double>(c, is_gradient);
    RowLoops* const loops = new LrnLoops<float>(c, is_gradient);
    // With a small bias, rounding to float16 can raise the flags that the steps are watched by.
    if (x_type == FLOAT16 && c.bias >= 1) loops->of_halves = new LrnLoops<float, Half>(c, is_gradient);
    if (x_type == BFLOAT16) loops->of_halves = new LrnLoops<float, BFloat>(c, is_gradient);
    return loops;
}

}  // namespace fastnn
