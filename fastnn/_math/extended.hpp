// A float64 with an exponent of its own, for finite values whose squares leave even the range of float64.
#pragma once

#include "types.hpp"

namespace fastnn {

struct Extended {
    double mantissa;
    long long exponent;

    static Extended of(double value, long long shift = 0) {
        int own = 0;
        const double mantissa = value - value == 0 ? frexp(value, &own) : value;
        return {mantissa, own + shift};
    }
    double scaled_down(long long by) const {
        const long long shift = exponent - by;
        return ldexp(mantissa, int(shift < -4000 ? -4000 : shift > 4000 ? 4000 : shift));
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
    const long long larger = a.exponent > b.exponent ? a.exponent : b.exponent;
    return Extended::of(a.scaled_down(larger) + b.scaled_down(larger), larger);
}
inline Extended mul_add(Extended a, Extended b, Extended c) { return a * b + c; }

// For a base that is not negative. The large part of the logarithm is formed exactly.
inline Extended power(Extended base, double exponent) {
    if (base.mantissa - base.mantissa != 0) return {pow(base.mantissa, exponent), 0};
    const bool low = base.mantissa < 0.75;  // is doubled, to keep the logarithm of a base near 1 small
    const double whole = base.exponent - low, fraction = log2(low ? 2 * base.mantissa : base.mantissa);
    const double large = exponent * whole, n = rint(exponent * (whole + fraction));
    if (fabs(n) > 1e6) return {1, n > 0 ? 1000000 : -1000000};
    return Extended::of(exp2((large - n) + (fma(exponent, whole, -large) + exponent * fraction)), (long long)n);
}

}  // namespace fastnn
