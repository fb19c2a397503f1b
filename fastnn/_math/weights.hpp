// Accumulators whose terms are made by `of(value, weight)`. `Sum` and `WideSum` have that too.
#pragma once

#include "moments.hpp"

namespace fastnn {

// The state of the same values, had each weight been so many times as large. An inf stays, however little it weighs.
template <class A> INLINE A weighed(A state, Doubles ratio) {
    const auto scaled = [&](Doubles field) INLINED { return is_finite(field) ? field * ratio : field; };
    return from_fields<A>([&](int f) INLINED { return scaled(field_of(state, f)); });
}
template <class A> INLINE InUnits<A> weighed(InUnits<A> state, Doubles ratio) {
    return {weighed(state.scaled, ratio), state.unit};
}
template <class A, class B> INLINE Both<A, B> weighed(Both<A, B> state, Doubles ratio) {
    return {weighed(state.first, ratio), weighed(state.second, ratio)};
}

struct SumOfWeights : JoinsAs<Sum<double>, SumOfWeights> {
    static INLINE SumOfWeights of(Doubles, Doubles weight) { return {{{weight}}}; }
};

// The weighted sums of the differences from a centre, and of their squares. Nothing is divided by a sum of weights,
// which may cancel. A chain's centre is its heaviest value, so that no more than its length can cancel in a variance.
// A total's centre is the average of its chains', by their mass.
template <class Part> struct Spread {
    using Lane = double;
    using Input = double;
    static constexpr bool IS_CHAIN = same<Part, Sum<double>>;
    Doubles mass, centre;
    Part weights, sum, squares;

    static INLINE Spread identity() { return from(Spread<Sum<double>>::of(Doubles{}, Doubles{})); }
    // An inf makes the squares NaN.
    static INLINE Spread of(Doubles value, Doubles weight) {
        return {magnitude(weight), value, {weight}, {splat(-0.0)}, {value - value}};
    }
    static INLINE Spread from(Spread<Sum<double>> chain) {
        return {chain.mass, chain.centre, widened<Part>(chain.weights), widened<Part>(chain.sum),
                widened<Part>(chain.squares)};
    }

    INLINE Spread about(Doubles other) const {
        const Doubles shift = centre - other, step = weights.result() * shift;
        const Doubles growth = shift * (sum.result() + (sum.result() + step));
        return {mass, other, weights, sum.join(Part::of(step)), squares.join(Part::of(growth))};
    }
    INLINE Spread join(const Spread& other) const {
        const auto is_heavier = other.mass > mass;
        const Doubles heavier = is_heavier ? other.centre : centre, lighter = is_heavier ? centre : other.centre;
        const Doubles both = IS_CHAIN ? bound<true>(mass, other.mass) : mass + other.mass;
        const Doubles share = bound<false>(mass, other.mass) / or_one(both);
        const Doubles common = IS_CHAIN ? heavier : heavier + (lighter - heavier) * share;
        const Spread a = about(common), b = other.about(common);
        return {both, common, a.weights.join(b.weights), a.sum.join(b.sum), a.squares.join(b.squares)};
    }
    INLINE Spread times(Doubles ratio) const {
        return {mass, centre * ratio, weights, weighed(sum, ratio), weighed(weighed(squares, ratio), ratio)};
    }
    INLINE Doubles variance(Doubles ddof) const {
        const Doubles count = weights.result(), about_mean = squares.result() - sum.result() * (sum.result() / count);
        return count > ddof ? bound<true>(Doubles{}, about_mean) / (count - ddof) : not_a_number<double>();
    }
};
template <class Part> INLINE Spread<Part> weighed(Spread<Part> a, Doubles ratio) {
    return {a.mass * ratio, a.centre, weighed(a.weights, ratio), weighed(a.sum, ratio), weighed(a.squares, ratio)};
}

// Weights may lie anywhere in the range, as likelihoods do. So they are measured in a unit of which the heaviest is 1
// to 2**64, which changes no digit.
template <class A> struct InWeightUnits {
    using Lane = double;
    using Input = double;
    A scaled;
    Doubles unit;

    static INLINE Doubles unit_of(Doubles weight) {
        return bound<true>(from_bits<double>(bits_of(weight) & u64(0x7c0) << 52), splat(0x1p-1022));
    }
    static INLINE Doubles per(Doubles unit) { return from_bits<double>((u64(0x7fe) << 52) - bits_of(unit)); }

    static INLINE InWeightUnits identity() { return {A::identity(), unit_of(Doubles{})}; }
    static INLINE InWeightUnits of(Doubles value, Doubles weight) {
        return {A::of(value, weight * per(unit_of(weight))), unit_of(weight)};
    }
    template <class B> static INLINE InWeightUnits from(InWeightUnits<B> chain) {
        return {widened<A>(chain.scaled), chain.unit};
    }
    template <class B> static INLINE InWeightUnits from(Unscaled<B, true> chain) {
        return {weighed(widened<A>(chain.plain), per(unit_of(chain.size))), unit_of(chain.size)};
    }

    INLINE InWeightUnits join(InWeightUnits other) const {
        InWeightUnits own = *this;
        if (any(unit != other.unit)) {
            own.unit = bound<true>(unit, other.unit);
            own.scaled = weighed(scaled, unit * per(own.unit));
            other.scaled = weighed(other.scaled, other.unit * per(own.unit));
        }
        return {own.scaled.join(other.scaled), own.unit};
    }
};

template <class A> INLINE Doubles mean_of(const InWeightUnits<A>& state) {
    Doubles weights;
    if constexpr (same<decltype(A::second), Compensated<double>>) weights = state.scaled.second.result();
    else weights = state.scaled.second.scaled.weights.result();
    return weights != 0 ? state.scaled.first.over(weights) : not_a_number<double>();
}

template <class A> INLINE Variance variance_of(const InWeightUnits<A>& state, double ddof) {
    const auto& spread = state.scaled.second;
    return {spread.scaled.variance(ddof * state.per(state.unit)), spread.unit};
}

}  // namespace fastnn
