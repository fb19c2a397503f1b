// The pointwise steps of LRN and its gradient.
//
// NaN, inf and zero are ordinary data here. Only finite values can take a precision out of its range, and the CPU's own
// overflow and underflow flags tell when they have. The caller then has those results marked as NaN, and computes them
// again in a wider precision.
#pragma once

#include <iterator>

#include "long_window_rows.hpp"
#include "power.hpp"
#include "range_flags.hpp"

namespace fastnn {

struct Norm {
    double scale, bias, beta;  // norm = bias + scale * sum
    double lowest, highest;    // of the norms that are trusted; powers of two
    double of_infinity;        // the power of an infinite norm
    bool marking;              // an infinite or zero norm may not be a true one

    Norm() = default;
    Norm(double scale, double bias, double beta, ElementType precision, bool is_gradient)
        : scale(scale), bias(bias), beta(beta), of_infinity(std::pow(INFINITY, -beta)), marking(false) {
        // Binary exponents, such that the power is a normal number; and in the gradient, highest / lowest too.
        const bool single = precision == FLOAT32;
        const int most = (single ? 80 : 1000) / std::max(std::abs(beta), 1.0);
        lowest = std::ldexp(1, -std::min(most, is_gradient && !single ? 300 : 800));
        highest = std::ldexp(1, std::min(most, !is_gradient ? 1000 : single ? 40 : 700));
    }
    int flags() const { return FE_OVERFLOW | (bias < lowest ? FE_UNDERFLOW : 0); }
};

inline bool has_left_range(const Norm& n) { return has_left_range(n.flags()); }

// norm ** -beta from the sums. A lane's result never depends on its neighbours.
template <class T> struct Powers {
    enum Way { HALF, WHOLE, THREE_QUARTERS, ANY } way;
    bool may_be_low;
    AnyPower<T> any_power;
    T scale, bias, lowest, excess, of_infinity, of_zero;
    Mask<T> spreads_nan, suspect, too_low{};

    explicit INLINE Powers(const Norm& n)
        : way(n.beta == 0.75  ? THREE_QUARTERS
              : n.beta == 0.5 ? HALF
              : n.beta == 1   ? WHOLE
                              : ANY),
          may_be_low(n.bias < n.lowest),
          any_power(n.beta),
          scale(n.scale),
          bias(n.bias),
          lowest(n.lowest),
          excess(std::numeric_limits<T>::max() / n.highest),  // makes any higher norm overflow
          of_infinity(n.marking ? NAN : n.of_infinity),
          of_zero(n.marking ? NAN : 0),
          spreads_nan(splat<T>(n.beta) != 0),
          suspect(splat<T>(n.bias > 0) != 0) {}

    // Turns the sums into norms that can be divided by.
    template <int N> INLINE void operator()(Vec<T> (&powers)[N], Vec<T> (&norms)[N]) {
        const auto each = [&](auto power) INLINED { unrolled(N, [&](int v) INLINED { powers[v] = power(v); }); };
        unrolled(N, [&](int v) INLINED { norms[v] = mul_add(norms[v], splat(scale), splat(bias)); });
        if (way == THREE_QUARTERS) each([&](int v) INLINED { return inverse_quarter_power<3>(norms[v]); });
        else if (way == HALF) each([&](int v) INLINED { return inverse_quarter_power<2>(norms[v]); });
        else if (way == WHOLE) each([&](int v) INLINED { return 1 / norms[v]; });
        else each([&](int v) INLINED { return nan_where((norms[v] != norms[v]) & spreads_nan, any_power(norms[v])); });
        each([&](int v) INLINED { return norms[v] * excess == T(INFINITY) ? splat(of_infinity) : powers[v]; });
        if (may_be_low)
            each([&](int v) INLINED {
                const Mask<T> low = norms[v] < lowest;
                too_low |= low & ((norms[v] != 0) | suspect);
                norms[v] = bound<true>(splat(lowest), norms[v]);
                return low ? splat(of_zero) : powers[v];
            });
    }
    INLINE void finish() const {
        if (any(too_low)) std::feraiseexcept(FE_UNDERFLOW);
    }
};

template <> struct Powers<Extended> {
    const Norm& n;
    explicit Powers(const Norm& n) : n(n) {}
    template <int N> NOT_INLINED void operator()(Extended (&powers)[N], Extended (&norms)[N]) const {
        for (int v = 0; v < N; v++) {
            const Extended norm = norms[v] * Extended::of(n.scale) + Extended::of(n.bias);
            powers[v] = norm.mantissa == 0 ? norm : power(norm, -n.beta);
            norms[v] = norm.mantissa == 0 ? Extended::of(1) : norm;
        }
    }
    void finish() const {}
};

// The arrays' rows are of type S, and the buffers' of T.
struct Planes {
    int64_t rows, length;
    Plane x, grad, out;
    Plane sums;  // or none, and they are made on the way
    Across across;
    Plane own, shared;  // what the window of each element gives to that element's gradient, and to all its members'
};

// start(group) gives a function use(sums, i). Packed rows are taken as one.
template <class T, class S, bool SQUARE, class Start> INLINE void for_each_sum(const Planes& p, Start start) {
    if constexpr (!same<T, Extended>)
        if (!p.sums.data) return for_each_sum_across<T, std::conditional_t<SQUARE, S, T>, SQUARE>(p.across, start);
    const auto is_packed = [&](const Plane& plane, int size) { return !plane.data || plane.pitch == p.length * size; };
    const bool as_one = is_packed(p.x, sizeof(S)) && is_packed(p.grad, sizeof(S)) && is_packed(p.out, sizeof(S)) &&
                        is_packed(p.sums, sizeof(T)) && is_packed(p.own, sizeof(T));
    for (int64_t row = 0; row < (as_one ? 1 : p.rows); row++) {
        const auto use = start(Row<lanes<T>>{row});
        for_each_group<T>(p.length * (as_one ? p.rows : 1),
                          [&, from = p.sums.row<T>(row)](auto count, int64_t i) INLINED {
                              Vec<T> sums[count];
                              unrolled(count, [&](int v) INLINED { sums[v] = load(from + i + v * lanes<T>); });
                              use(sums, i);
                          });
    }
}

template <class T, class S> void normalise(const Planes p, const Norm& n) {
    Powers<T> find(n);
    for_each_sum<T, S, true>(p, [&](auto group) INLINED {
        return [&, x = places_of<S>(group, p.x), y = places_of<S>(group, p.out)](auto& sums, int64_t i) INLINED {
            std::remove_reference_t<decltype(sums)> results;
            x.prefetch_at(i), y.prefetch_at(i);
            find(results, sums);
            unrolled(std::size(sums), [&](int v) INLINED { results[v] = results[v] * load_as<T>(x(v, i)); });
            store_group(y, i, results);
        };
    });
    find.finish();
}

// The shared terms are scaled by the highest norm, so that they cannot underflow where they matter.
template <class T, class S> void split(const Planes p, const Norm& n) {
    Powers<T> find(n);
    const Vec<T> boost = constant<T>(n.highest);
    for_each_sum<T, S, true>(p, [&](auto group) INLINED {
        return [&, x = places_of<S>(group, p.x), grad = places_of<S>(group, p.grad), own = places_of<T>(group, p.own),
                shared = places_of<T>(group, p.shared)](auto& sums, int64_t i) INLINED {
            std::remove_reference_t<decltype(sums)> owns;
            x.prefetch_at(i), grad.prefetch_at(i);
            find(owns, sums);
            unrolled(std::size(sums), [&](int v) INLINED {
                owns[v] = owns[v] * load_as<T>(grad(v, i));
                sums[v] = owns[v] * (boost / sums[v]) * load_as<T>(x(v, i));
            });
            store_group(own, i, owns), store_group(shared, i, sums);
        };
    });
    find.finish();
}

template <class T, class S> void join(const Planes p, const Norm& n) {
    Vec<T> weight;
    if constexpr (!same<T, Extended>) weight = constant<T>(-2 * n.beta * n.scale / n.highest);
    else weight = constant<T>(-2) * constant<T>(n.beta) * constant<T>(n.scale) / constant<T>(n.highest);
    for_each_sum<T, S, false>(p, [&](auto group) INLINED {
        return [&, x = places_of<S>(group, p.x), own = places_of<T>(group, p.own), dx = places_of<S>(group, p.out)](
                   auto& sums, int64_t i) INLINED {
            dx.prefetch_at(i);
            unrolled(std::size(sums),
                     [&](int v) INLINED { sums[v] = mul_add(load_as<T>(x(v, i)) * sums[v], weight, load(own(v, i))); });
            store_group(dx, i, sums);
        };
    });
}

// The steps in one precision, for code that does not know it.
struct Steps {
    using Step = void (*)(Planes, const Norm&);
    ElementType stored;
    int lanes;
    Step normalise, split, join;
    void (*square)(void* squares, Plane x, int64_t rows, int64_t length);
    void (*sum_squares_across)(void* sums, Across), (*sum_across)(void* sums, Across);
    void (*slide)(void* result, const Slide&, void* scratch);
    void (*sum_along)(void* sums, void* values, Along);
};

template <class T, class S> Steps steps_of(ElementType stored) {
    Steps steps{stored, lanes<T>, normalise<T, S>, split<T, S>, join<T, S>, square<T, S>};
    steps.sum_across = sum_across<T, T, false>, steps.slide = slide<T>;
    if constexpr (!same<T, Extended>) steps.sum_squares_across = sum_across<T, S, true>, steps.sum_along = sum_along<T>;
    return steps;
}

// Half types are converted in the loads and stores, if that is what the arrays hold.
inline Steps find_steps(ElementType precision, ElementType held) {
    if (precision == FLOAT32 && held == FLOAT16) return steps_of<float, Half>(held);
    if (precision == FLOAT32 && held == BFLOAT16) return steps_of<float, BFloat>(held);
    if (precision == FLOAT32) return steps_of<float, float>(precision);
    if (precision == FLOAT64) return steps_of<double, double>(precision);
    return precision == EXTENDED ? steps_of<Extended, Extended>(precision) : Steps{};
}

}  // namespace fastnn
