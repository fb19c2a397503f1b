// A float64 with an exponent of its own, for the values that even float64 would over- or underflow on.
#pragma once

#include "indexing.cuh"

struct Extended {
    double mantissa;
    i64 exponent;

    Extended() = default;
    INLINE Extended(double value, i64 shift = 0) {
        int own = 0;
        mantissa = value - value == 0 ? frexp(value, &own) : value;
        exponent = value == 0 ? -(1 << 24) : own + shift;  // so that zero never sets the scale of a sum
    }
    INLINE double scaled_down(i64 by) const {
        return ldexp(mantissa, int(greater<i64>(lesser<i64>(exponent - by, 4000), -4000)));
    }
    INLINE explicit operator double() const { return scaled_down(0); }
};

INLINE Extended operator*(Extended a, Extended b) { return {a.mantissa * b.mantissa, a.exponent + b.exponent}; }
INLINE Extended operator/(Extended a, Extended b) { return {a.mantissa / b.mantissa, a.exponent - b.exponent}; }
INLINE Extended operator+(Extended a, Extended b) {
    const i64 larger = greater(a.exponent, b.exponent);
    return {a.scaled_down(larger) + b.scaled_down(larger), larger};
}

INLINE Extended power(Extended base, double exponent) {
    if (base.mantissa - base.mantissa != 0) return pow(base.mantissa, exponent);
    const bool low = base.mantissa < 0.75;  // keeps the logarithm of a base near 1 small
    const double whole = base.exponent - low, fraction = exponent * log2(base.mantissa * (1 + low));
    const double large = exponent * whole, total = large + fraction;
    if (!(fabs(total) < 1e6)) return {1, exponent * (whole + log2(base.mantissa * (1 + low))) > 0 ? 1000000 : -1000000};
    const double n = rint(total);
    return {exp2((large - n) + (fma(exponent, whole, -large) + fraction)), i64(n)};
}
