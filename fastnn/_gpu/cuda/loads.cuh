// A reduction's loads, each of LANES adjacent elements, along up to RANK axes.
#pragma once

#include "lanes.cuh"

constexpr int MOST_AXES = 20;

// They stay in whole words until they are used, or each would take a register. With a WIDTH of 1, one serves all lanes.
template <class E, int WIDTH = LANES> struct Load {
    using Word = Either<(sizeof(E) < 4 && sizeof(E) * WIDTH >= 4), unsigned, E>;
    Aligned<Word, sizeof(E) * WIDTH / sizeof(Word)> words;

    INLINE E operator[](int lane) const { return same_bits<E>((const char*)&words + lane % WIDTH * sizeof(E)); }
};

// N loads, which are all in flight at once: from the elements numbered first, first + step, ... below `end`; then
// zeros.
template <int N, int WIDTH = LANES, class E, class Layout>
INLINE auto fetch(const E* data, const Layout& axes, Index base, Index first, Index step, Index end) {
    Pack<Load<E, WIDTH>, N> loads{};
    const auto load = [&](int k) {
        loads[k] = *(const Load<E, WIDTH>*)(data + (base + axes.offset(first + k * step)));
    };
    if (first + (N - 1) * step < end) unrolled(N, load);
    else unrolled(N - 1, [&](int k) { first + k* step < end ? load(k) : void(); });
    return loads;
}
