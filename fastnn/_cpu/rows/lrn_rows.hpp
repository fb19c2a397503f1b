// The pointwise steps of LRN and its gradient, fused with the last pass of the windows' sums.
// Screening puts NaN where a precision cannot be trusted, and the caller repeats those in a wider one.
#pragma once

#include "power.hpp"
#include "window_rows.hpp"

namespace fastnn {

struct Norm {
    double scale, bias, beta;  // norm = bias + scale * sum
    double limit;              // a norm between 1 / limit and limit is trusted
    double boost;              // a power of two that keeps the gradient's shared terms from underflowing
    Series series;
};

// norm ** -beta from the sums, by the quickest way that serves. A lane's result never depends on its neighbours.
template <class T> struct Powers {
    // Numbers that are not negative order as their top 16 bits do, which are the cheapest to compare.
    using Tops = Vec<uint16_t>;

    // A loop keeps a copy of this in registers. With the other ways' constants too, it would run out of them.
    struct Shortcut {
        mutable SeriesPower<T> series;
        mutable Tops headroom;  // carries into the sign bit of a sum that the series is not to serve
    };

    enum Way { HALF, WHOLE, THREE_QUARTERS, ANY } way;  // the first two are about as quick as the series
    bool may_underflow;
    Vec<T> scale, bias;
    AnyPower<T> any_power;
    Shortcut shortcut;
    Tops lowest = splat<uint16_t>(UINT16_MAX), highest{};  // of the sums that the series has not served

    explicit INLINE Powers(const Norm& n)
        : way(n.beta == 0.75  ? THREE_QUARTERS
              : n.beta == 0.5 ? HALF
              : n.beta == 1   ? WHOLE
                              : ANY),
          may_underflow(n.bias * n.limit < 2),
          scale(splat<T>(n.scale)),
          bias(splat<T>(n.bias)),
          any_power(n.beta),
          shortcut{SeriesPower<T>(n.series), 0x8000 - (Tops)splat<T>(way >= THREE_QUARTERS ? n.series.end : 0)} {}

    INLINE Vec<T> norm(Vec<T> sum) const { return mul_add(sum, scale, bias); }

    template <int N> INLINE void operator()(Vec<T> (&powers)[N], const Vec<T> (&sums)[N], const Shortcut& quick) {
        const auto each = [&](auto power) INLINED { unrolled(N, [&](int v) INLINED { powers[v] = power(v); }); };
        Tops top = (Tops)sums[0];
        unrolled(N - 1, [&](int v) INLINED { top = extreme<true>(top, (Tops)sums[v + 1]); });
        // Even odds make the series jump; longer ones leave the other ways no registers.
        if (__builtin_expect_with_probability(!any<T>((Mask<T>)add_saturating(top, quick.headroom)), 1, 0.6))
            return each([&](int v) INLINED { return quick.series(sums[v]); });

        highest = extreme<true>(highest, top);
        if (may_underflow) unrolled(N, [&](int v) INLINED { lowest = extreme<false>(lowest, (Tops)sums[v]); });
        each([&](int v) INLINED { return norm(sums[v]); });
        if (way == HALF) return each([&](int v) INLINED { return InverseRoot{}(powers[v]); });
        if (way == WHOLE) return each([&](int v) INLINED { return 1 / powers[v]; });
        if (way == ANY) each([&](int v) INLINED { return any_power(powers[v]); });
        else each([&](int v) INLINED { return InverseRoot{}(powers[v] * square_root(powers[v])); });
        // Loading the copy again leaves its registers to the lines above.
        quick.series = shortcut.series, quick.headroom = shortcut.headroom;
        each([&](int v) INLINED { return sums[v] < quick.series.end ? quick.series(sums[v]) : powers[v]; });
    }

    // Whatever their lower bits hold, `lowest` and `highest` are bounds.
    INLINE bool were_within(T limit) const {
        const Mask<T> too_low = may_underflow ? norm((Vec<T>)lowest) < 1 / limit : Mask<T>{};
        return !any<T>(too_low | ~(norm((Vec<T>)highest) < limit));
    }
};

// The last resort takes any norm, 0 and inf included.
template <> struct Powers<long double> {
    long double scale, bias, beta;
    bool saw_zero = false;
    std::nullptr_t shortcut{};

    explicit Powers(const Norm& n) : scale(n.scale), bias(n.bias), beta(n.beta) {}
    long double norm(long double sum) const { return sum * scale + bias; }
    template <int N> void operator()(long double (&powers)[N], const long double (&sums)[N], std::nullptr_t) {
        for (int v = 0; v < N; v++) powers[v] = std::pow(norm(sums[v]), -beta), saw_zero |= norm(sums[v]) == 0;
    }
    bool were_within(long double) const { return !saw_zero; }
};

// Puts 0 where a window is black, and NaN where its norm cannot be trusted. Returns whether it put no NaN.
template <class T> bool screen(T* results, const T* x, const T* sums, int64_t count, const Norm& n) {
    const T low = 1 / n.limit, high = n.limit;
    const Powers<T> powers(n);
    FiniteCheck<T> check;
    for_each_vector<T>(count, [&](auto at) INLINED {
        const Vec<T> norm = powers.norm(at(sums));
        Vec<T> result = (norm >= low) & (norm <= high) ? at(results) : splat(std::numeric_limits<T>::quiet_NaN());
        if constexpr (!same<T, float>)  // in float32, a zero norm may be an underflow
            result = (norm == 0) & (at(x) == 0) ? Vec<T>{} : result;
        check.see(at.live(result));
        at.put(results, result);
    });
    return check.passed();
}

// Calls use(at, norm, norm ** -beta) for `count` windows. Returns whether all norms are surely trusted.
template <class T, class Use>
INLINE bool for_each_power(const Windows& squares, int64_t count, const Norm& n, Next next, const T* output, Use use) {
    Powers<T> find(n);
    for_each_sum<T>(squares, count, next, output, [&find, quick = find.shortcut, use](auto& sums, auto at) INLINED {
        std::remove_reference_t<decltype(sums)> powers;
        find(powers, sums, quick);
        unrolled(std::size(sums), [&](int v) INLINED { use(at(v), find.norm(sums[v]), powers[v]); });
    });
    return find.were_within(n.limit);
}

// Returns whether the results need no screening.
template <class T> bool normalise(T* y, const T* x, const Windows& squares, int64_t count, const Norm& n, Next next) {
    const auto use = [=](auto at, Vec<T>, Vec<T> power) INLINED { at.put(y, at(x) * power); };
    return for_each_power<T>(squares, count, n, next, y, use);
}

// What the window of each element gives to that element's gradient, and to that of all its members.
template <class T>
bool split_gradient(T* own, T* shared, const T* grad, const T* x, const Windows& squares, int64_t count, const Norm& n,
                    Next next) {
    const auto use = [=, boost = T(n.boost)](auto at, Vec<T> norm, Vec<T> power) INLINED {
        const Vec<T> scaled = at(grad) * power;
        at.put(shared, scaled * (at(x) * (boost / norm)));
        at.put(own, scaled);
    };
    return for_each_power<T>(squares, count, n, next, own, use);
}

// Returns whether every result is finite.
template <class T>
bool join_gradient(T* dx, const T* own, const Windows& shared, const T* x, int64_t count, const Norm& n, Next next) {
    const Vec<T> weight = splat(T(-2) * T(n.beta) * T(n.scale) / T(n.boost));
    FiniteCheck<T> check;
    for_each_sum<false>(shared, count, next, dx, by_vector([=, &check](auto at, Vec<T> sum) INLINED {
                            const Vec<T> result = mul_add(at(x) * sum, weight, at(own));
                            check.see(result);
                            at.put(dx, result);
                        }));
    return check.passed();
}

}  // namespace fastnn
