// The pointwise steps of LRN and its gradient, given the windows' sums of squares.
// Each gives NaN where its precision cannot be trusted, and the caller repeats those in a wider one.
#pragma once

#include "power.hpp"

namespace fastnn {

struct Norm {
    double scale, bias, beta;  // norm = bias + scale * sum
    double limit;              // a norm between 1 / limit and limit is trusted
    double boost;              // a power of two that keeps the gradient's shared terms from underflowing
};

template <class T> struct Factor {
    Vec<T> norm, power;
};

// Calls body with a function from (sum, x) to the norm and norm ** -beta.
template <class T, class Body> INLINE auto with_factor(const Norm& n, Body body) {
    const Vec<T> scale = splat<T>(n.scale), bias = splat<T>(n.bias);
    const T low = 1 / n.limit, high = n.limit;
    return with_power<T>(n.beta, [&](auto power) INLINED {
        return body([=](Vec<T> sum, Vec<T> x) INLINED -> Factor<T> {
            const Vec<T> norm = mul_add(sum, scale, bias);
            Vec<T> p = power(norm);
            if constexpr (lanes<T> > 1) p = nan_where(~((norm >= low) & (norm <= high)), p);
            if constexpr (same<T, float>) return {norm, p};  // here a zero norm may be an underflow
            const auto black = (norm == 0) & (x == 0);
            return {black ? splat<T>(1) : norm, black ? Vec<T>{} : p};
        });
    });
}

// Returns whether every result is finite.
template <class T> bool normalise(T* y, const T* x, const T* sums, int64_t count, const Norm& norm) {
    return with_factor<T>(norm, [=](auto factor) {
        FiniteCheck<T> check;
        for_each_vector<T>(count, [&](auto at) INLINED {
            const Vec<T> result = at(x) * factor(at(sums), at(x)).power;
            check.see(at.live(result));
            at.put(y, result);
        });
        return check.passed();
    });
}

// What the window of each element gives to that element's gradient, and to that of all its members.
// `own` may be `sums`.
template <class T>
void split_gradient(T* own, T* shared, const T* grad, const T* x, const T* sums, int64_t count, const Norm& norm) {
    with_factor<T>(norm, [=, boost = T(norm.boost)](auto factor) {
        for_each_vector<T>(count, [&](auto at) INLINED {
            const Factor<T> f = factor(at(sums), at(x));
            const Vec<T> scaled = at(grad) * f.power;
            at.put(shared, scaled * (at(x) * (boost / f.norm)));
            at.put(own, scaled);
        });
    });
}

// Returns whether every result is finite.
template <class T>
bool join_gradient(T* dx, const T* own, const T* shared_sums, const T* x, int64_t count, const Norm& norm) {
    const Vec<T> weight = splat(T(-2) * T(norm.beta) * T(norm.scale) / T(norm.boost));
    FiniteCheck<T> check;
    for_each_vector<T>(count, [&](auto at) INLINED {
        const Vec<T> result = mul_add(at(x) * at(shared_sums), weight, at(own));
        check.see(result);
        at.put(dx, result);
    });
    return check.passed();
}

}  // namespace fastnn
