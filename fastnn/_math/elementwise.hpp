// The formulas of the map engines.
#pragma once

#include "accumulator.hpp"

namespace fastnn {

// A formula takes an element of each of so many arrays, and then so many values of that element's channel.
template <class T, int OF_ARRAYS, int OF_CHANNEL> struct Formula {
    static constexpr int ARRAYS = OF_ARRAYS, INPUTS = OF_ARRAYS + OF_CHANNEL;
    T parameter;
};

// formula(input(0), input(1), ...)
template <class F, class Input, class... V> INLINE auto evaluate(const F& formula, Input input, V... earlier) {
    if constexpr (sizeof...(V) == F::INPUTS) return formula(earlier...);
    else return evaluate(formula, input, earlier..., input(sizeof...(V)));
}

// A leaky ReLU if the term is v itself, and its gradient if the term is that of the result.
// A dead unit gives +0, even for an inf or a NaN.
template <class T> INLINE Vec<T> rectified(Vec<T> v, Vec<T> term, T slope) {
    return select(v <= 0, slope == 0 ? Vec<T>{} : term * slope, term);
}

template <class T> struct Copy : Formula<T, 1, 0> {
    INLINE Vec<T> operator()(Vec<T> x) const { return x; }
};
template <class T> struct Bias : Formula<T, 1, 1> {
    INLINE Vec<T> operator()(Vec<T> x, Vec<T> bias) const { return x + bias; }
};
template <class T> struct BiasScale : Formula<T, 1, 2> {
    INLINE Vec<T> operator()(Vec<T> x, Vec<T> bias, Vec<T> scale) const { return (x + bias) * scale; }
};
template <class T> struct BiasFactor : Formula<T, 1, 1> {
    INLINE Vec<T> operator()(Vec<T> x, Vec<T> bias) const { return (x + bias) * this->parameter; }
};
template <class T> struct Relu : Formula<T, 1, 0> {
    INLINE Vec<T> operator()(Vec<T> x) const { return rectified(x, x, this->parameter); }
};
template <class T> struct ReluGrad : Formula<T, 2, 0> {
    INLINE Vec<T> operator()(Vec<T> x, Vec<T> grad) const { return rectified(x, grad, this->parameter); }
};
template <class T> struct BiasRelu : Formula<T, 1, 1> {
    INLINE Vec<T> operator()(Vec<T> x, Vec<T> bias) const { return rectified(x + bias, x + bias, this->parameter); }
};
template <class T> struct BiasReluGrad : Formula<T, 2, 1> {
    INLINE Vec<T> operator()(Vec<T> x, Vec<T> grad, Vec<T> bias) const {
        return rectified(x + bias, grad, this->parameter);
    }
};

}  // namespace fastnn
