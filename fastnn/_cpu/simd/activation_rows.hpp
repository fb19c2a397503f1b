// A bias and a leaky ReLU in one loop, and their gradient.
#pragma once

#include "bias_rows.hpp"

namespace fastnn {

// With v = x + bias, it writes v, or the gradient if there is one, times the slope where v <= 0. The biases are one
// for each run as in add_runs, or for each element if `repeats` is 1; or null.
template <class T>
void activate_row(T* to, const T* x, const T* grad, const T* biases, int64_t first, int64_t repeats, int64_t count,
                  T slope) {
    const Mask<T> leaks = splat(slope) != 0;  // or else even an inf or a NaN gives +0
    const auto activate = [=](int64_t start, int64_t length, auto bias) INLINED {
        const auto row = [=](const T* streamed, auto term) INLINED {
            stream_vectors(to + start, streamed + start, length, [=](auto at) INLINED {
                const Vec<T> v = at(x + start) + bias(at), own = term(at, v);
                at.put(to + start, select(v <= 0, (Vec<T>)((Mask<T>)(own * slope) & leaks), own));
            });
        };
        if (grad) row(grad, [=](auto at, Vec<T>) INLINED { return at(grad + start); });
        else row(x, [](auto, Vec<T> v) INLINED { return v; });
    };
    const auto activate_run = [=](int64_t start, int64_t length, Vec<T> bias)
                                  INLINED { activate(start, length, [=](auto) INLINED { return bias; }); };
    const T nothing = -0.0;
    if (!biases) biases = &nothing, first = count;
    else if (repeats == 1) return activate(0, count, [=](auto at) INLINED { return at(biases); });
    for_each_run<T, 1>(biases, first, repeats, count, activate_run);
}

}  // namespace fastnn
