// Normalisation, softmax and their gradients, in the precision T. Each is a few steps on the slices `s` of a device:
//   s.fold(folding, term, finish, known...)   what is known of each slice: `finish` of the total of its terms
//   s.given(state, finish)                    the same, from a state that the reduce engine has left
//   s.map(value, known...)                    replaces each x
//   s.finish(value, known...)                 the same, for the last time
//   s.add_up(terms)                           adds two terms of each element to the plan's table, in float64
// `term` and `value` take an Element, and then the `known` of its slice.
#pragma once

#include "reductions.hpp"

namespace fastnn {

// Of slices that are too long to hold, a device has a piece: to add up a gradient's two sums, or to finish.
enum Phase : i64 { WHOLE, SUMS, GIVEN };

struct NormaliseOptions {
    double slice_size, share;    // the second is 1 over the first
    double root_eps, flat_gain;  // the second is 1 over the first, or 0
};

template <class T> struct Element {
    Vec<T> x, other, scale, bias;  // the other is a gradient, or softmax's mask
};

template <class C, class T = C, bool SKIPS = false> struct Folding {
    using Chain = C;
    using Total = T;
    static constexpr bool SKIPS_NAN = SKIPS;
};

template <class T> struct One {
    using Lane = T;
    Vec<T> value;
};
template <class T> struct Two {
    using Lane = T;
    Vec<T> first, second;
};

template <class A> struct TwoSums : JoinsAs<Both<A, A>, TwoSums<A>> {
    using T = typename A::Lane;
    static INLINE TwoSums of(Two<T> terms) { return {{{A::of(terms.first), A::of(terms.second)}}}; }
};
template <class T> using InPairs = Folding<TwoSums<Sum<T>>, TwoSums<Compensated<T>>>;

template <class T> INLINE Two<T> terms_of(Element<T>, Vec<T> first, Vec<T> second = Vec<T>{}) {
    return {first, second};
}

// Marks the step that has the most arithmetic, behind which a CPU hides its wait for memory.
template <class Step> struct Costly : Step {};
template <class Step> INLINE Costly<Step> costly(Step step) { return {step}; }
template <class Step> constexpr bool is_costly = false;
template <class Step> constexpr bool is_costly<Costly<Step>> = true;

// It may lose a NaN, which the sum that follows will not.
template <class T> struct Top : JoinsAs<Extreme<T, true>, Top<T>> {
    static INLINE Top of(Vec<T> value) { return {{{value}}}; }
    INLINE Top join(Top other) const { return of(bound<true>(other.value, this->value)); }
};

struct Itself {
    template <class T> INLINE Vec<T> operator()(Element<T> e) const { return e.x; }
};

// Every gradient is made from its element and from two sums over its slice.
template <class T, class Slices, class Terms, class Gradient, class... Known>
INLINE void finish_gradient(Slices& s, Terms terms, Gradient gradient, Known... known) {
    if (s.phase == SUMS) return s.add_up(terms);
    const auto results = [](auto sums) INLINED { return Two<T>{sums.first.result(), sums.second.result()}; };
    s.finish(gradient, s.phase == WHOLE ? s.fold(InPairs<T>{}, terms, results) : s.given_sums(), known...);
}

// What takes x to z. In its unit, nothing leaves the range of T; and the offset has what the centre lacks by rounding.
template <class T> struct Standard {
    using Lane = T;
    Vec<T> unit, centre, factor, offset;
    Vec<T> gain;  // dz/dx
    INLINE Vec<T> operator()(Vec<T> x) const { return mul_add(mul_add(x, unit, -centre), factor, offset); }
};

template <class T> INLINE Standard<double> standard(Doubles mean, Doubles rest, Variance v, NormaliseOptions options) {
    Doubles unit, inverse;
    if constexpr (same<T, float>) {
        const Doubles size = mul_add(mean, mean, v.scaled);
        unit = size > 0x1p120 ? splat(0x1p-64) : size < 0x1p-120 ? splat(0x1p64) : splat(1.0);
        mean *= unit, rest *= unit;
        const Doubles square = mul_add(splat(options.root_eps), splat(options.root_eps), v.scaled) * unit * unit;
        inverse = rough_inverse(rough_root(bound<false>(splat(0x1p1000), square)));
    } else {  // beside a huge eps, only a NaN in the variance matters
        unit = 1 / v.unit;
        const Doubles least = options.root_eps * unit;
        inverse = 1 / (least > 0x1p500 ? least + 0 * v.scaled : square_root(mul_add(least, least, v.scaled)));
    }
    const Doubles centre = cast<double>(cast<T>(mean)), factor = v.scaled == 0 ? Doubles{} : inverse;
    const Doubles gain = v.scaled == 0 ? splat(options.flat_gain) : factor * unit;
    return {unit, centre, factor, -((mean - centre) + rest) * factor, gain};
}

template <class T, bool IS_CENTRED, bool SKIPS_NAN = false, class Slices> INLINE auto standard_of(Slices& s) {
    using R = Either<IS_CENTRED, VarianceOf<T>, NormOf<T>>;
    using Steps = Folding<Held<SKIPS_NAN, typename R::Chain>, Held<SKIPS_NAN, typename R::Total>, SKIPS_NAN>;
    const auto of_state = [&](const auto& state) INLINED {
        const auto& scaled = state.scaled;
        if constexpr (IS_CENTRED) return standard<T>(scaled.mean, scaled.rest, variance_of(state, 0), s.options);
        else return standard<T>(Doubles{}, Doubles{}, {scaled.result() * s.options.share, state.unit}, s.options);
    };
    if (s.phase != WHOLE) return s.given(typename R::State{}, of_state);
    return s.fold(Steps{}, Itself{}, [&](auto total) INLINED {
        return of_state(widened<typename R::State>(with_count<typename R::Total>(total, s.options.slice_size)));
    });
}

template <class T, bool IS_CENTRED, bool SKIPS_NAN = false> struct Norm {
    template <class Slices> static INLINE void run(Slices& s) {
        const auto scaled = [](Element<T> e, Standard<T> z) INLINED { return mul_add(z(e.x), e.scale, e.bias); };
        s.finish(scaled, standard_of<T, IS_CENTRED, SKIPS_NAN>(s));
    }
};

// With h = grad * scale, dx is gain * (h - z * mean(h * z) - mean(h)).
template <class T, bool IS_CENTRED> struct NormGrad {
    template <class Slices> static INLINE void run(Slices& s) {
        const auto standard = standard_of<T, IS_CENTRED>(s);
        s.map([](Element<T> e, Standard<T> z) INLINED { return z(e.x); }, standard);
        if (s.has_table && s.phase != SUMS)
            s.add_up([](auto e) INLINED { return terms_of(e, e.other * e.x, e.other); });
        const T share = s.options.share;
        const auto terms = [](auto e) INLINED { return terms_of(e, e.other * e.scale * e.x, e.other * e.scale); };
        const auto gradient = [=](Element<T> e, Two<T> sums, Standard<T> z) INLINED {
            const Vec<T> h = e.other * e.scale;
            return mul_add(e.x, sums.first * -share, IS_CENTRED ? h - sums.second * share : h) * z.gain;
        };
        finish_gradient<T>(s, terms, gradient, standard);
    }
};

// The largest value that the mask leaves. It is finite for a slice of -inf, and NaN for one with +inf.
template <class T, class Slices> INLINE auto top_of(Slices& s) {
    if (s.has_other) s.map([](Element<T> e) INLINED { return e.other != 0 ? e.x : -infinity<T>(); });
    const auto usable = [](Vec<T> top) INLINED { return One<T>{top == -infinity<T>() ? Vec<T>{} : top + (top - top)}; };
    if (s.phase != WHOLE) return s.given(LogSumExp<T>{}, [&](LogSumExp<T> state) INLINED { return usable(state.top); });
    return s.fold(Folding<Top<T>>{}, Itself{}, [&](auto top) INLINED { return usable(top.value); });
}

template <class T> struct Softmax {
    template <class Slices> static INLINE void run(Slices& s) {
        const auto exponential = [](Element<T> e, One<T> top)
                                     INLINED { return Exponential<T>(e.x - top.value).lifted(); };
        s.map(costly(exponential), top_of<T>(s));
        const auto of_sum = [](Compensated<T> sum)
                                INLINED { return One<T>{sum.sum == 0 ? sum.sum : 1 / sum.result()}; };
        const auto of_state = [](LogSumExp<T> state)
                                  INLINED { return One<T>{Exponential<T>::DROP / (1 + state.others.result())}; };
        s.finish([](Element<T> e, One<T> factor) INLINED { return e.x * factor.value; },
                 s.phase == WHOLE ? s.fold(Folding<Sum<T>, Compensated<T>>{}, Itself{}, of_sum)
                                  : s.given(LogSumExp<T>{}, of_state));
    }
};

template <class T> struct LogSoftmax {
    template <class Slices> static INLINE void run(Slices& s) {
        const auto top = top_of<T>(s);
        const auto lower_and_count = [](Element<T> e, One<T> top) INLINED {
            const auto is_lower = e.x != top.value;
            return Two<T>{zero_unless(is_lower, Exponential<T>(e.x - top.value).lifted()),
                          zero_unless(is_lower, splat<T>(1))};
        };
        const auto of_sums = [&](auto sums) INLINED {
            const Vec<T> other_ties = bound<true>(Vec<T>{}, T(s.options.slice_size - 1) - sums.second.sum);
            return One<T>{log_one_plus<T>(sums.first.result() * Exponential<T>::DROP + other_ties)};
        };
        const auto of_state = [](LogSumExp<T> state) INLINED { return One<T>{log_one_plus<T>(state.others.result())}; };
        s.finish([](Element<T> e, One<T> top, One<T> log) INLINED { return (e.x - top.value) - log.value; }, top,
                 s.phase == WHOLE ? s.fold(InPairs<T>{}, costly(lower_and_count), of_sums, top)
                                  : s.given(LogSumExp<T>{}, of_state));
    }
};

// x is the forward result.
template <class T> struct SoftmaxGrad {
    template <class Slices> static INLINE void run(Slices& s) {
        const auto terms = [](auto e) INLINED { return terms_of(e, e.other * e.x); };
        finish_gradient<T>(s, terms, [](Element<T> e, Two<T> sums) INLINED { return e.x * (e.other - sums.first); });
    }
};

template <class T> struct LogSoftmaxGrad {
    template <class Slices> static INLINE void run(Slices& s) {
        const auto terms = [](auto e) INLINED { return terms_of(e, e.other); };
        const auto gradient = [](Element<T> e, Two<T> sums) INLINED {
            const Exponential<T> share(bound<false>(splat<T>(Exponential<T>::HIGHEST), e.x));
            return mul_add(share.lifted() * share.DROP, -sums.first, e.other);
        };
        finish_gradient<T>(s, terms, costly(gradient));
    }
};

template <class T> using LayerNorm = Norm<T, true>;
template <class T> using NanLayerNorm = Norm<T, true, true>;
template <class T> using RmsNorm = Norm<T, false>;
template <class T> using LayerNormGrad = NormGrad<T, true>;
template <class T> using RmsNormGrad = NormGrad<T, false>;

// clang-format off
#define FOR_EACH_NORMALISATION(X)                                            \
    X(LayerNorm) X(NanLayerNorm) X(RmsNorm) X(LayerNormGrad) X(RmsNormGrad)  \
    X(Softmax) X(LogSoftmax) X(SoftmaxGrad) X(LogSoftmaxGrad)
// clang-format on

}  // namespace fastnn
