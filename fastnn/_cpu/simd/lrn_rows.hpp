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
    Real excess, of_infinity;  // a factor that makes any norm above the highest overflow; the power of inf

    LrnLoops(const Lrn<double>& c, bool is_gradient) : is_gradient(is_gradient) {
        constants = {Real(c.scale), Real(c.bias),   Real(c.beta),    Real(c.head),
                     Real(c.tail),  Real(c.lowest), Real(c.highest), Real(c.weight)};
        excess = std::numeric_limits<Real>::max() / constants.highest;
        of_infinity = std::pow(INFINITY, -c.beta);
    }

    bool has_left_range() const override {
        const bool may_be_low = constants.bias < constants.lowest;
        return !same<T, Extended> && fastnn::has_left_range(may_be_low ? FE_OVERFLOW | FE_UNDERFLOW : FE_OVERFLOW);
    }

    // Calls use(lrn, norms, powers, rows, at) for a few vectors at a time. Each kind of power has a loop of its own.
    template <class Use> INLINE void for_each_power(const Target& t, const View& source, Window w, Use use) const {
        const auto with = [&](auto power) INLINED { for_each_power(t, source, w, power, use); };
        if constexpr (same<T, Extended>) with([&](Extended& norm) { return constants.exact_power(norm); });
        else if (constants.beta == 0.75) with([](Vec<T> norm) INLINED { return inverse_quarter_power<3>(norm); });
        else if (constants.beta == 0.5) with([](Vec<T> norm) INLINED { return inverse_quarter_power<2>(norm); });
        else if (constants.beta == 1) with([](Vec<T> norm) INLINED { return 1 / norm; });
        else with(AnyPower<T>{-constants.beta, constants.head, constants.tail});
    }

    template <class Power, class Use>
    NOT_INLINED void for_each_power(const Target& t, const View& source, const Window& w, Power power, Use use) const {
        constexpr bool IS_ANY = same<Power, AnyPower<Real>>;
        const Lrn<Real> lrn = constants;
        const Real ordinary = lrn.bias < lrn.lowest ? -1 : lrn.highest;  // norms that sum to no more need no mending
        bool is_too_low = false;
        Base::template for_each_window<2>(t, source, w, [&](auto& squares, auto& rows, auto at) INLINED {
            constexpr int N = sizeof squares / sizeof squares[0];
            Vec<T> norms[N], powers[N];
            unrolled(N, [&](int v) INLINED {
                norms[v] = lrn.norm(squares[v].sum), powers[v] = power(norms[v]);
                // The build has GCC interleave the vectors' chains, which for short ones spills from 16 registers.
                if (same<T, float> && !IS_ANY && !IS_AVX512) asm volatile("");
            });
            if constexpr (!same<T, Extended>) {
                Vec<T> total = norms[0];
                unrolled(N - 1, [&](int v) INLINED { total += norms[v + 1]; });
                if (__builtin_expect(any(~(total <= ordinary)), false))
                    is_too_low |= mend<IS_ANY>(norms, powers, t.is_marking);
            }
            use(lrn, norms, powers, rows, at);
        });
        if (is_too_low) std::feraiseexcept(FE_UNDERFLOW);
    }

    // For the lanes that the quick powers do not serve; no other changes. Returns whether a norm is too low to trust.
    // When marking, an infinite or a zero norm may not be a true one.
    template <bool LOSES_NAN, int N>
    INLINE bool mend(Vec<Real> (&norms)[N], Vec<Real> (&powers)[N], bool is_marking) const {
        const Vec<Real> of_high = splat<Real>(is_marking ? NAN : of_infinity);
        const Mask<Real> spreads_nan = splat(constants.beta) != 0, has_bias = splat(constants.bias) != 0;
        unrolled(N, [&](int v) INLINED {
            if (LOSES_NAN) powers[v] = nan_where((norms[v] != norms[v]) & spreads_nan, powers[v]);
            powers[v] = norms[v] * excess == Real(INFINITY) ? of_high : powers[v];
        });
        if (constants.bias >= constants.lowest) return false;
        Mask<Real> too_low{};
        unrolled(N, [&](int v) INLINED {
            const Mask<Real> is_low = norms[v] < constants.lowest;
            too_low |= is_low & ((norms[v] != 0) | has_bias);
            powers[v] = is_low ? splat<Real>(is_marking ? NAN : 0) : powers[v];
            norms[v] = bound<true>(splat(constants.lowest), norms[v]);  // which can be divided by
        });
        return any(too_low);
    }

    void compute_windows(const Target& t, const View& source, const Window& w) const override {
        if (t.step == STORE) {
            Base::compute_windows(t, source, w);
        } else if (t.step == BETWEEN_ROUNDS) {
            for_each_power(t, source, w, [](auto& lrn, auto& norms, auto& terms, auto& rows, auto at) INLINED {
                const auto highest = Lrn<Real>::template as<Vec<T>>(lrn.highest);
                unrolled(std::size(terms), [&](int v) INLINED {
                    terms[v] = lrn.own(element(at, rows[v].grad), terms[v]);
                    norms[v] = lrn.shared(terms[v], element(at, rows[v].x), highest / norms[v]);
                });
                unrolled(std::size(terms),
                         [&](int v) INLINED { at.put(rows[v].own, terms[v]), at.put(rows[v].to, norms[v]); });
            });
        } else if (is_gradient) {
            const Lrn<Real> lrn = constants;
            Base::template for_each_window<1>(t, source, w, [&](auto& shared, auto& rows, auto at) INLINED {
                Base::finish(shared, rows, at, [&](int v) INLINED {
                    return lrn.gradient(at(rows[v].own), element(at, rows[v].x), shared[v].sum);
                });
            });
        } else {  // forward
            for_each_power(t, source, w, [](auto& lrn, auto&, auto& powers, auto& rows, auto at) INLINED {
                Base::finish(powers, rows, at,
                             [&](int v) INLINED { return lrn.result(element(at, rows[v].x), powers[v]); });
            });
        }
    }
};

// `type` is that of the arrays, if they have only one.
inline RowLoops* new_lrn_loops(ElementType precision, ElementType type, const Lrn<double>& c, bool is_gradient) {
    if (precision == EXTENDED) return new LrnLoops<Extended>(c, is_gradient);
    if (precision == FLOAT64) return new LrnLoops<double>(c, is_gradient);
    // With a small bias, rounding to float16 can raise the flags that the steps are watched by.
    if (type == FLOAT16 && c.bias >= 1) return new LrnLoops<float, Half>(c, is_gradient);
    if (type == BFLOAT16) return new LrnLoops<float, BFloat>(c, is_gradient);
    return new LrnLoops<float>(c, is_gradient);
}

}  // namespace fastnn
