// What the epilogue's kernels share. An array is pixels that have channels, with any strides, and a thread works on RUN
// channels of one pixel at a time.
//   ADJACENT   the channels are the contiguous axis; otherwise they are planes
//   WHOLE      they come in whole runs, which if ADJACENT are aligned; planes have contiguous rows
//   RELU       the activation's slope is 0
//   REACH      of LRN's window to either side, at most; 0 without LRN
//   CENTRED    it is exactly that on both
// If a thread meets a value that QUICK cannot be trusted with, its block does its work again, and REPAIRS the results.
#pragma once

#include "cells.cuh"
#include "lrn.cuh"

using Real = WORK;
using Reals = Pack<Real, RUN>;

constexpr bool KNOWS_TYPES = !same<BIAS, Any> && !same<GRAD, Any> && !same<WINNERS, Any>;
constexpr bool IS_USUAL = KNOWS_TYPES && WHOLE && sizeof(Real) == 4 && sizeof(Index) == 4 && REACH <= 2;

// In elements.
struct Layout {
    ElementType type;
    Axes<MOST_STRIDES> pixels;
    Index origin, channel, row, column, sweep;

    INLINE Index offset(Index pixel) const { return origin + pixels.offset(pixel); }
};

// A pixel is given by its offset. Channel `first` must exist. Those from `end` on do not, and read as zero.
template <class E, bool IS_ADJACENT = ADJACENT> struct Pixels {
    static constexpr bool IS_WHOLE = WHOLE && !same<E, Any>;
    const void* data;
    const Layout& layout;

    template <class T, int N> INLINE Pack<T, N> load(Index pixel, int first, int end, int columns_on = 0) const {
        Pack<T, N> pack{};
        access<N>(pixel, first, end, columns_on, [&](int i, auto items) {
            const auto converted = convert_pack<T>(items);
            memcpy(&pack[i], &converted, sizeof converted);
        });
        return pack;
    }

    template <class T, int N> INLINE void store(Index pixel, int first, int end, const Pack<T, N>& pack) const {
        access<N>(pixel, first, end, 0, [&](int i, auto& items) { assign(items, &pack[i]); });
    }

  private:
    template <class S, int N, class T> static INLINE void assign(Aligned<S, N>& items, const T* from) {
        items = Aligned<S, N>{convert_pack<S>(same_bits<Pack<T, N>>(from))};
    }

    // Calls body(i, items) for the channels from first + i on that move in one access.
    template <int N, class Body> INLINE void access(Index pixel, int first, int end, int columns_on, Body body) const {
        constexpr int WIDTH = IS_WHOLE && IS_ADJACENT ? N : 1;
        const Index channel = IS_WHOLE && IS_ADJACENT ? 1 : layout.channel;
        const Index column = IS_WHOLE && !IS_ADJACENT ? 1 : layout.column;
        with_element<E>(layout.type, [&](auto element) {
            using S = decltype(element);
            S* const start = (S*)data + (pixel + first * channel) + columns_on * column;
            unrolled(N / WIDTH, [&](int i) {
                if (WHOLE || i == 0 || first + i < end) body(i, *(Aligned<S, WIDTH>*)(start + i * channel));
            });
        });
    }
};

struct Steps {
    Layout x, bias;
    int channels, biases;  // the second is 0 without a bias
    int before, after;
    Real slope;
    QUICK quick;
    WIDE wide;
};

// Calls add(distance) for the others in a window.
template <class Add> INLINE void for_each_tap(int before, int after, Add add) {
    unrolled(REACH, [&](int i) {
        if (CENTRED || i < before) add(-1 - i);
        if (CENTRED || i < after) add(1 + i);
    });
}

// The way from x to the windows of LRN.
struct Input {
    const Steps& steps;
    Pixels<ELEMENT> x;
    Pixels<BIAS, true> bias;

    template <int N> INLINE Pack<Real, N> biases(int first) const {
        if (unsigned(first) >= steps.biases) return {};
        return convert_pack<Real>(bias.load<ELEMENT, N>(0, first, steps.biases));
    }
    INLINE Real slope() const { return RELU ? 0 : steps.slope; }
    template <int N> INLINE Pack<Real, N> activated(Pack<Real, N> values, const Pack<Real, N> biases) const {
        unrolled(N, [&](int i) {
            const Real sum = values[i] + biases[i];
            values[i] = RELU ? extreme<true>(sum, Real(0)) : rectified(sum, sum, slope());
        });
        return values;
    }
    INLINE Real activated(Index pixel, int channel) const {
        return activated(x.load<Real, 1>(pixel, channel, steps.channels), biases<1>(channel))[0];
    }

    template <int N> INLINE QUICK::State window(const Pack<Real, N>& values, int own) const {
        auto state = steps.quick.of(values[own]);
        for_each_tap(steps.before, steps.after, [&](int tap) { state = steps.quick.add(state, values[own + tap]); });
        return state;
    }
    INLINE WIDE::State wide_window(Index pixel, int own) const {
        auto state = WIDE::State::identity();
#pragma unroll 1
        for (int channel = greater(own - steps.before, 0); channel <= lesser(own + steps.after, steps.channels - 1);
             channel++)
            state = steps.wide.add(state, activated(pixel, channel));
        return state;
    }

    // No norm is too low, since LRN's bias is not.
    INLINE bool trusts(QUICK::Watch watch, Real slack = 1) const {
        watch.lowest_norm = 1;
        return steps.quick.trusts(watch, slack);
    }

    // Replaces those of a run's results that QUICK cannot be trusted with, so a wild value changes no bits outside its
    // windows. The slack is for values that have rounded differently.
    template <class Wide> INLINE void repair(Reals& results, int first, Wide wide_result) const {
#pragma unroll 1
        for (int k = 0; k < lesser(RUN, steps.channels - first); k++) {
            QUICK::Watch watch;
            const Real result = convert<Real>(wide_result(first + k, watch));
            unrolled(RUN, [&](int i) {
                if (i == k && !(trusts(watch, 2) && is_finite(results[i]))) results[i] = result;
            });
        }
    }
};
