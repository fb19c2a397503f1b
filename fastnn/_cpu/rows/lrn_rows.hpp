// The pointwise steps of LRN and its gradient, fused with the last pass of the windows' sums.
// Each gives NaN where its precision cannot be trusted, and the caller repeats those in a wider one.
#pragma once

#include "power.hpp"
#include "window_rows.hpp"

namespace fastnn {

struct Norm {
    double scale, bias, beta;  // norm = bias + scale * sum
    double limit;              // a norm between 1 / limit and limit is trusted
    double boost;              // a power of two that keeps the gradient's shared terms from underflowing
};

// The least and the greatest norm seen, by their top 16 bits, which every CPU compares in one cheap instruction.
template <class T> struct NormRange {
    Vec<int16_t> low = splat<int16_t>(INT16_MAX), high{};
    INLINE void see(Vec<T> norm) {
        low = extreme<false>(low, (Vec<int16_t>)norm), high = extreme<true>(high, (Vec<int16_t>)norm);
    }
    INLINE bool is_within(T limit) const {
        constexpr int STEP = sizeof(T) / 2, TOP = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? STEP - 1 : 0;
        const auto outside = (low <= (Vec<int16_t>)splat(1 / limit)) | (high >= (Vec<int16_t>)splat(limit));
        int any = 0;
        for (int i = TOP; i < lanes<int16_t>; i += STEP) any |= outside[i];
        return !any;
    }
};
template <> struct NormRange<long double> {
    bool has_zero = false;
    INLINE void see(long double norm) { has_zero |= norm == 0; }
    INLINE bool is_within(long double) const { return !has_zero; }
};

template <class T> INLINE auto norm_of(const Norm& n) {
    return [scale = splat<T>(n.scale), bias = splat<T>(n.bias)](Vec<T> sum)
               INLINED { return mul_add(sum, scale, bias); };
}

// Puts 0 where a window is black, and NaN where its norm cannot be trusted. Returns whether it put no NaN.
template <class T> bool screen(T* results, const T* x, const Windows& squares, int64_t count, const Norm& n) {
    const T low = 1 / n.limit, high = n.limit;
    FiniteCheck<T> check;
    for_each_sum<T>(squares, count, x, results, norm_of<T>(n), [&](auto at, Vec<T> norm) INLINED {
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
INLINE bool for_each_power(const Windows& squares, int64_t count, const Norm& n, const void* input, const T* output,
                           Use use) {
    return with_power<T>(n.beta, [&](auto power) INLINED {
        struct Made {
            Vec<T> norm, power;
        };
        NormRange<T> range;
        const auto make = [&, norm_of = norm_of<T>(n)](Vec<T> sum) INLINED {
            const Vec<T> norm = norm_of(sum);
            range.see(norm);
            return Made{norm, power(norm)};
        };
        for_each_sum<T>(squares, count, input, output, make,
                        [&](auto at, Made made) INLINED { use(at, made.norm, made.power); });
        return range.is_within(n.limit);
    });
}

// `next` is input that will be wanted soon. Returns whether every result can be trusted.
template <class T>
bool normalise(T* y, const T* x, const Windows& squares, int64_t count, const Norm& n, const void* next) {
    const auto use = [=](auto at, Vec<T>, Vec<T> power) INLINED { at.put(y, at(x) * power); };
    return for_each_power<T>(squares, count, n, next, y, use) || screen(y, x, squares, count, n);
}

// What the window of each element gives to that element's gradient, and to that of all its members.
template <class T>
void split_gradient(T* own, T* shared, const T* grad, const T* x, const Windows& squares, int64_t count, const Norm& n,
                    const void* next) {
    const auto use = [=, boost = T(n.boost)](auto at, Vec<T> norm, Vec<T> power) INLINED {
        const Vec<T> scaled = at(grad) * power;
        at.put(shared, scaled * (at(x) * (boost / norm)));
        at.put(own, scaled);
    };
    if (for_each_power<T>(squares, count, n, next, grad, use)) return;
    screen(own, x, squares, count, n);
    screen(shared, x, squares, count, n);
}

// Returns whether every result is finite.
template <class T>
bool join_gradient(T* dx, const T* own, const Windows& shared, const T* x, int64_t count, const Norm& n,
                   const void* next) {
    const Vec<T> weight = splat(T(-2) * T(n.beta) * T(n.scale) / T(n.boost));
    FiniteCheck<T> check;
    for_each_sum<T>(shared, count, next, dx, [](Vec<T> sum) INLINED { return sum; }, [&](auto at, Vec<T> sum) INLINED {
        const Vec<T> result = mul_add(at(x) * sum, weight, at(own));
        check.see(result);
        at.put(dx, result);
    });
    return check.passed();
}

}  // namespace fastnn
