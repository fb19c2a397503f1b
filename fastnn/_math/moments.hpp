// Variances. `Deviations` is their state; `Powers` and `Differences` are cheaper ways to reach it.
#pragma once

#include "sums.hpp"

namespace fastnn {

INLINE Doubles upper_half(Doubles value) { return from_bits<double>(bits_of(value) & ~u64(0) << 26); }
INLINE Doubles or_one(Doubles count) { return count == 0 ? splat(1.0) : count; }

// Values of at most 24 bits need no mean to start from. In float64 their squares are exact, and so are sums of a few
// that are alike in size; and where sizes differ, the variance is too large for a rounding to matter.
struct Powers {
    using Lane = double;
    using Input = double;
    Doubles sum, squares;
    Doubles upper;  // a further part of the squares

    static INLINE Powers identity() { return of(Doubles{}); }
    static INLINE Powers of(Doubles value) { return {value, value * value, splat(-0.0)}; }
    INLINE Powers join(Powers other) const { return {sum + other.sum, squares + other.squares, upper + other.upper}; }
};
template <> inline constexpr bool ignores_zeros<Powers> = true;

// Moves the high 27 bits of the squares to `upper`, so that further additions stay exact.
INLINE Powers settled(Powers state) {
    const Doubles upper = upper_half(state.upper + state.squares);
    return {state.sum, state.squares - (upper - state.upper), upper};
}

// The same for any number of values: their sum is the first, and that of their squares the second.
struct PowerSums : JoinsAs<Both<Compensated<double>, Compensated<double>>, PowerSums> {
    static INLINE PowerSums from(Powers chain) {
        chain = settled(chain);
        return {{{Compensated<double>::of(chain.sum), {chain.upper, chain.squares}}}};
    }
};

// float64 has no digits to spare, so a chain sums the differences from its first value. It must be short, since as
// much as the count can cancel.
struct Differences {
    using Lane = double;
    using Input = double;
    Doubles count, pivot, sum, squares;  // an inf or a NaN makes the count NaN

    static INLINE Differences identity() { return {Doubles{}, Doubles{}, splat(-0.0), splat(-0.0)}; }
    static INLINE Differences of(Doubles value) { return {value - value + 1, value, splat(-0.0), splat(-0.0)}; }
    template <class Deviations> static INLINE Differences from(const Deviations& total) {
        const Doubles sum = total.rest * total.count;
        return {total.count, total.mean, sum, total.squares.result() + sum * total.rest};
    }
    INLINE Differences join(Differences other) const {
        const Doubles common = count == 0 ? other.pivot : pivot;
        const Doubles shift = other.pivot - common, shifted = mul_add(other.count, shift, other.sum);
        return {count + other.count, common, sum + shifted,
                mul_add(shift, other.sum + shifted, squares + other.squares)};
    }
    INLINE Differences times(Doubles ratio) const {
        return {count, pivot * ratio, sum * ratio, squares * ratio * ratio};
    }
};

struct Deviations {
    using Lane = double;
    using Input = double;
    Doubles count, mean;
    Doubles rest;                 // what the mean lacks by rounding
    Compensated<double> squares;  // of the deviations from the mean

    static INLINE Deviations identity() { return from(Differences::identity()); }

    static INLINE Deviations from(Differences chain) {
        const Doubles offset = chain.sum / or_one(chain.count), mean = chain.pivot + offset;
        const Doubles squares = bound<true>(Doubles{}, chain.squares - chain.sum * offset);
        return {chain.count, mean, offset - (mean - chain.pivot), Compensated<double>::of(squares)};
    }

    // With c the float32 that is nearest the mean, the squares about c are sum(x**2) - c sum(x) - c (sum(x) - n c).
    // Each of those products is formed exactly, in halves.
    static INLINE Deviations from(PowerSums powers, Doubles count) {
        const Compensated<double> sum = powers.first, squares = powers.second;
        const Doubles divisor = or_one(count);
        const Doubles centre = cast<double>(cast<float>(quotient(sum.result(), divisor)));
        const auto less_centres = [&](Doubles value, Doubles factor) INLINED {
            return value - centre * upper_half(factor) - centre * (factor - upper_half(factor));
        };
        const Doubles excess = less_centres(sum.sum, count) + sum.error, rest = quotient(excess, divisor);
        const Doubles about_centre = less_centres(squares.sum, sum.sum) + squares.error - centre * (excess + sum.error);
        return {count, centre, rest, Compensated<double>::of(bound<true>(Doubles{}, about_centre - excess * rest))};
    }

    // Chan's formula. A state of no values has no mean of its own.
    INLINE Deviations join(const Deviations& other) const {
        const Doubles own_mean = count == 0 ? other.mean : mean, own_rest = count == 0 ? other.rest : rest;
        const Doubles gap = other.count == 0 ? Doubles{} : (other.mean - own_mean) + (other.rest - own_rest);
        const Doubles both = count + other.count, step = gap * (other.count / or_one(both));
        const Doubles new_mean = own_mean + (own_rest + step), new_rest = (own_rest + step) - (new_mean - own_mean);
        return {both, new_mean, new_rest, squares.join({other.squares.sum + step * gap * count, other.squares.error})};
    }
    INLINE Deviations times(Doubles ratio) const {
        return {count, mean * ratio, rest * ratio, squares.times(ratio).times(ratio)};
    }
    INLINE Doubles variance(double ddof) const {
        return count > ddof ? quotient(squares.result(), count - ddof) : not_a_number<double>();
    }
};

// The squares of float64 values can leave its range. So values are measured in a unit that suits the largest of them,
// which changes no digit.
constexpr double TINY_UNIT = 0x1p-700, HUGE_UNIT = 0x1p700, TINY_SIZE = 0x1p-300, HUGE_SIZE = 0x1p400;

INLINE Doubles in_larger_unit(Doubles unit, Doubles larger) {
    return unit == larger ? splat(1.0) : unit * larger == 1 ? Doubles{} : splat(TINY_UNIT);
}

// A chain that takes values, or else weights, without a unit. That is right as long as they are of an ordinary size.
template <class A, bool OF_WEIGHTS = false> struct Unscaled {
    using Lane = double;
    using Input = double;
    A plain;
    Doubles size;  // of the largest

    static INLINE Unscaled identity() { return {A::identity(), Doubles{}}; }
    template <class... Weight> static INLINE Unscaled of(Doubles value, Weight... weight) {
        return {A::of(value, weight...), magnitude(OF_WEIGHTS ? (splat(1.0) * ... * weight) : value)};
    }
    INLINE Unscaled join(Unscaled other) const { return {plain.join(other.plain), bound<true>(size, other.size)}; }
};

template <class A> struct InUnits {
    using Lane = double;
    using Input = double;
    A scaled;
    Doubles unit;

    static INLINE InUnits identity() { return {A::identity(), splat(TINY_UNIT)}; }
    template <class... Weight> static INLINE InUnits of(Doubles value, Weight... weight) {
        const auto is_tiny = magnitude(value) < TINY_SIZE;
        const auto is_huge = magnitude(value) > HUGE_SIZE;
        const Doubles unit = is_tiny ? splat(TINY_UNIT) : is_huge ? splat(HUGE_UNIT) : splat(1.0);
        const Doubles inverse = is_tiny ? splat(HUGE_UNIT) : is_huge ? splat(TINY_UNIT) : splat(1.0);
        return {A::of(value * inverse, weight...), unit};
    }
    static INLINE InUnits from(A plain) { return {plain, splat(1.0)}; }
    template <class B> static INLINE InUnits from(Unscaled<B> chain) {
        return {A::from(chain.plain), chain.size == 0 ? splat(TINY_UNIT) : splat(1.0)};
    }
    template <class B> static INLINE InUnits from(InUnits<B> chain) { return {A::from(chain.scaled), chain.unit}; }
    template <class B> static INLINE InUnits from(Counted<B> powers) {
        return {A::from(widened<PowerSums>(powers.values), powers.count), splat(1.0)};
    }

    INLINE InUnits join(InUnits other) const {
        InUnits own = *this;
        if (any(unit != other.unit)) {
            own.unit = bound<true>(unit, other.unit);
            own.scaled = scaled.times(in_larger_unit(unit, own.unit));
            other.scaled = other.scaled.times(in_larger_unit(other.unit, own.unit));
        }
        return {own.scaled.join(other.scaled), own.unit};
    }
};

// A variance or a sum of squares is `scaled * unit**2`, which may be out of range where its root is not.
struct Variance {
    Doubles scaled, unit;
    INLINE Doubles itself() const { return scaled * unit * unit; }
    INLINE Doubles root() const { return square_root(scaled) * unit; }
};

template <class A> INLINE Variance variance_of(const InUnits<A>& state, double ddof) {
    return {state.scaled.variance(ddof), state.unit};
}

template <class A, class B> INLINE Variance variance_of(const Both<A, B>& with_mean, double ddof) {
    return variance_of(with_mean.second, ddof);
}

// That of complex numbers is the sum of their parts'. A part that is constant must not set the unit.
template <class A> INLINE Variance variance_of(const Parts<A>& state, double ddof) {
    const Variance real = variance_of(state.first, ddof), imag = variance_of(state.second, ddof);
    const Doubles unit = real.scaled == 0   ? imag.unit
                         : imag.scaled == 0 ? real.unit
                                            : bound<true>(real.unit, imag.unit);
    const Doubles of_real = in_larger_unit(real.unit, unit), of_imag = in_larger_unit(imag.unit, unit);
    return {real.scaled * of_real * of_real + imag.scaled * of_imag * of_imag, unit};
}

}  // namespace fastnn
