// Taking gradients to the winners. Those are places in their own cells.
#pragma once

#include "elementwise.hpp"
#include "gather_rows.hpp"

namespace fastnn {

// Where the winners lie among `size` positions from `start` on; -1 if elsewhere, or beyond their cells.
// The places and the offsets have a vector of slack. Meanwhile, this asks for the gradients, which are `upcoming`.
template <class Place, class T>
void locate_winners(int32_t* offsets, const Place* places, const T* table, const Pass t, int64_t start, int64_t size,
                    const void* upcoming) {
    with_constant<3>(t.axes, [&](auto axes) INLINED {
        t.for_each_run([&](int64_t first, int64_t input) INLINED {
            for (int64_t i = 0; i < t.run; i += lanes<T>) {
                const auto row = [&](int number) INLINED { return load(table + number * t.pitch + i); };
                Vec<T> place = load_as<T>(places + first + i), volume = row(1), at = row(0) + T(input - start);
                unrolled(axes - 1, [&](int axis) INLINED { volume *= row(2 + axis); });
                const auto is_in_cell = (place >= 0) & (place < volume);
                place = (Vec<T>)(is_in_cell & (Mask<T>)place);
                unrolled(axes - 1, [&](int axis) INLINED {
                    const Vec<T> width = row(1 + axis), rest = cast<T>(cast<Int<T>>((place + T(0.5)) / width));
                    at = mul_add(mul_add(-rest, width, place), splat<T>(t.strides[axis]), at);
                    place = rest;
                });
                at = mul_add(place, splat<T>(t.strides[axes - 1]), at);
                const auto is_within = is_in_cell & (at >= 0) & (at < T(size));
                store(offsets + first + i, cast<int32_t>(select(is_within, at, splat<T>(-1))));
                prefetch(upcoming, (first + i) * sizeof(float)), prefetch(places + first + i, AHEAD / 2);
            }
        });
    });
}

// Adds each gradient at its offset, in the order of `numbers` if there are any. The totals are cleared just ahead of
// that, so it finds them in the first-level cache, and memory is busy meanwhile.
template <class T>
void scatter(T* totals, uint32_t size, const T* grads, const int32_t* offsets, const int32_t* numbers, int64_t count) {
    constexpr uint32_t LINE = 64 / sizeof(T), MARGIN = 16 * LINE;
    uint32_t cleared = 0;
    const auto clear = [&](uint32_t end) INLINED {
        for (; cleared + LINE <= std::min(end, size); cleared += LINE) {
            prefetch(totals + cleared, AHEAD);
            unrolled(LINE / lanes<T>, [&](int v) INLINED { store(totals + cleared + v * lanes<T>, Vec<T>{}); });
        }
        for (; end >= size && cleared < size; cleared++) totals[cleared] = 0;
    };
    const auto add = [&](int64_t cell) INLINED {
        const uint32_t at = offsets[cell];
        if (__builtin_expect(at >= cleared, 0)) {
            if (at >= size) return;
            clear(at + MARGIN);
        }
        totals[at] += grads[cell];
    };
    int64_t i = 0;
    for (; !numbers && i + 4 <= count; i += 4) unrolled(4, [&](int k) INLINED { add(i + k); });
    for (; i < count; i++) add(numbers ? numbers[i] : i);
    clear(size);
}

// A bias and a leaky ReLU before the pooling. The values for each channel have a vector of slack.
struct Activation {
    int64_t channels, inner;
    float slope;
    ElementType type;  // of dx
    const float* bias;
};

// Takes some of the gradient, from element `offset` on, back through the activation. It is summed as an E will hold it.
template <class E> void rectify(float* dx, const float* x, i64 offset, i64 count, const Activation a, double* sums) {
    constexpr int HALF = lanes<double>;
    const auto apply = [&](auto at, Vec<float> bias) INLINED {
        E stored[lanes<float>];
        float rounded[lanes<float>];
        prefetch(x + at.offset, AHEAD);
        store_as(stored, rectified(at(x) + bias, at(dx), a.slope));
        store(rounded, load_as<float>(stored));
        at.put(dx, load(rounded));
        return std::pair{load_as<double>(rounded), load_as<double>(rounded + HALF)};
    };
    const int64_t length = a.inner > 1 ? a.inner : a.channels;  // of a plane, or a pixel
    int64_t channel = offset / a.inner % a.channels, n = std::min(length - offset % length, count);
    for (; count; dx += n, x += n, count -= n, n = std::min(length, count)) {
        if (a.inner > 1) {
            Doubles totals[2] = {};
            for_each_vector<float>(n, [&, bias = splat(a.bias[channel])](auto at) INLINED {
                const auto [low, high] = apply(at, bias);
                totals[0] = std::exchange(totals[1], totals[0] + (low + high));
            });
            unrolled(HALF, [&](int lane) INLINED { sums[channel] += (totals[0] + totals[1])[lane]; });
            channel = channel + 1 < a.channels ? channel + 1 : 0;
        } else {
            for_each_vector<float>(n, [&](auto at) INLINED {
                double* const own = sums + channel + at.offset;
                const auto [low, high] = apply(at, load(a.bias + channel + at.offset));
                store(own, load(own) + low), store(own + HALF, load(own + HALF) + high);
            });
            channel = 0;
        }
    }
}

inline void rectify(float* dx, const float* x, i64 offset, i64 count, const Activation& a, double* sums) {
    const auto loop = a.type == FLOAT16 ? rectify<Half> : a.type == BFLOAT16 ? rectify<BFloat> : rectify<float>;
    loop(dx, x, offset, count, a, sums);
}

}  // namespace fastnn
