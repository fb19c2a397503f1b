// A reduction's loads, each of LANES adjacent elements, along up to RANK axes.
#pragma once

#include "lanes.cuh"

constexpr int MOST_AXES = 20;

// They stay in whole words until they are used, or each would take a register.
template <class E> struct Load {
    using Word = Either<(sizeof(E) < 4 && sizeof(E) * LANES >= 4), unsigned, E>;
    Aligned<Word, sizeof(E) * LANES / sizeof(Word)> words;

    INLINE auto operator[](int lane) const {
        if constexpr (sizeof(E) == 1 && LANES >= 4 && !same<E, Bool>) return byte_of<E>(words[lane / 4], lane % 4);
        else return same_bits<E>((const char*)&words + lane * sizeof(E));
    }
};

// N loads, which are all in flight at once: from the elements numbered first, first + step, ... below `end`; then
// zeros.
template <int N, class E, class Layout>
INLINE auto fetch(const E* data, const Layout& axes, Index base, Index first, Index step, Index end) {
    Pack<Load<E>, N> loads{};
    const auto load = [&](int k) { loads[k] = *(const Load<E>*)(data + (base + axes.offset(first + k * step))); };
    if (first + (N - 1) * step < end) unrolled(N, load);
    else unrolled(N - 1, [&](int k) { first + k* step < end ? load(k) : void(); });
    return loads;
}
