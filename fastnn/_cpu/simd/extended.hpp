// A float64 with an exponent of its own, for finite values whose squares leave even the range of float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace fastnn {

struct Extended {
    double mantissa;
    int64_t exponent;

    static Extended of(double value, int64_t shift = 0) {
        int own = 0;
        return {std::isfinite(value) ? std::frexp(value, &own) : value, own + shift};
    }
    double scaled_down(int64_t by) const {
        return std::ldexp(mantissa, std::clamp<int64_t>(exponent - by, -4000, 4000));
    }
};

inline Extended operator*(Extended a, Extended b) {
    return Extended::of(a.mantissa * b.mantissa, a.exponent + b.exponent);
}
inline Extended operator/(Extended a, Extended b) {
    return Extended::of(a.mantissa / b.mantissa, a.exponent - b.exponent);
}
inline Extended operator+(Extended a, Extended b) {
    if (a.mantissa == 0 || b.mantissa == 0) return a.mantissa == 0 ? b : a;
    const int64_t larger = std::max(a.exponent, b.exponent);
    return Extended::of(a.scaled_down(larger) + b.scaled_down(larger), larger);
}

// For a base that is not negative. The large part of the logarithm is formed exactly.
inline Extended power(Extended base, double exponent) {
    if (!std::isfinite(base.mantissa)) return {std::pow(base.mantissa, exponent), 0};
    const bool low = base.mantissa < 0.75;  // keeps the logarithm of a base near 1 small
    const double whole = base.exponent - low, fraction = std::log2(base.mantissa * (1 + low));
    const double large = exponent * whole, n = std::rint(exponent * (whole + fraction));
    if (std::abs(n) > 1e6) return {1, n > 0 ? 1000000 : -1000000};
    return Extended::of(std::exp2((large - n) + (std::fma(exponent, whole, -large) + exponent * fraction)), n);
}

}  // namespace fastnn
