// Finding the winners of windows that lie anywhere in their planes, with one window in each lane.
#pragma once

#include "winners.hpp"

namespace fastnn {

struct Windows {
    int64_t extent[3], stride[3];  // the second in a plane's positions
    int64_t channels;              // planes that are interleaved
};

template <class E, class Channels>
void find_winners(E* maxima, int64_t* indices, const E* x, const int32_t* corners, int64_t count, const Windows w,
                  Channels channels) {
    using T = Either<same<E, double>, double, float>;
    using A = Winner<T, Int<T>, true>;
    constexpr int L = lanes<T>;
    for (int64_t at = 0, channel = 0; at < count; at += L) {
        int64_t offsets[L];
        unrolled(L, [&](int lane) INLINED {
            offsets[lane] = int64_t(corners[at + lane]) * channels + channel;
            channel = channels > 1 && channel + 1 < channels ? channel + 1 : 0;
        });
        A state = A::identity();
        const auto join = [&](int64_t step) INLINED {
            const auto* from = (const UInt<E>*)x + step * channels;
            const auto bits = build<UInt<E>>([&](int lane) INLINED { return lane < L ? from[offsets[lane]] : 0; });
            state = state.join(moved(A::of(load_as<T>((const E*)&bits)), Int<T>(step)));
        };
        const auto search = [&](int64_t depth, int64_t height, int64_t width) INLINED {
            for (int64_t layer = 0; layer < depth; layer++)
                for (int64_t row = 0; row < height; row++)
                    for (int64_t i = 0; i < width; i++) join(layer * w.stride[0] + row * w.stride[1] + i);
        };
        prefetch(x + offsets[L - 1] + w.stride[1] * channels, AHEAD);
        if (w.extent[0] == 1 && w.extent[1] == 2 && w.extent[2] == 2) search(1, 2, 2);  // the usual one, unrolled
        else search(w.extent[0], w.extent[1], w.extent[2]);

        E values[L];
        int32_t positions[L];
        store_as(values, state.value);
        store(positions, load<int32_t, L>(corners + at) + cast<int32_t>(state.place));
        const auto put = [&](int64_t live) INLINED {
            std::memcpy(maxima + at, values, live * sizeof(E));
            std::copy_n(positions, live, indices + at);
        };
        at + L <= count ? put(L) : put(count - at);
    }
}

// Window i starts at position corners[i] of the plane at x + i % channels. That list has a vector of slack.
inline void pool_windows(void* maxima, int64_t* indices, const void* x, ElementType type, int32_t* corners,
                         int64_t count, const Windows& w) {
    store(corners + count, Vec<int32_t>{});
    with_type(type, [&](auto element) {
        using E = decltype(element);
        if constexpr (is_floating<E>) {
            if (w.channels > 1) find_winners((E*)maxima, indices, (const E*)x, corners, count, w, w.channels);
            else find_winners((E*)maxima, indices, (const E*)x, corners, count, w, Constant<1>{});
        }
    });
}

}  // namespace fastnn
