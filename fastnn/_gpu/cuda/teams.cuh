// Joining the accumulators of a team of threads, in an order that depends on its size alone.
#pragma once

#include "accumulator.hpp"

template <class T, class Shuffle> INLINE T shuffled(T value, Shuffle shuffle) {
    auto words = same_bits<Pack<int, sizeof(T) / 4>>(&value);
    unrolled(sizeof(T) / 4, [&](int i) { words[i] = shuffle(words[i]); });
    return same_bits<T>(&words);
}

// The first lane gets its own. All 32 must call this.
template <class T> INLINE T of_lane_before(T value) {
    return shuffled(value, [](int word) { return __shfl_up_sync(0xffffffff, word, 1); });
}

// Of `team` adjacent lanes of a warp, in the first of them. All 32 lanes must call this.
template <class A> INLINE A join_team(A state, int team) {
    for (int distance = team / 2; distance; distance /= 2) {
        const A other = shuffled(state, [&](int word) { return __shfl_xor_sync(0xffffffff, word, distance); });
        state = settled(state.join(other));
    }
    return state;
}

// The same for a team anywhere in the block, whose members are `spacing` apart. All its threads must call this.
template <class A> INLINE A join_in_block(A state, int member, int team, int spacing) {
    A* const own = (A*)dynamic_shared_memory() + threadIdx.x;
    if (team == 1) return state;
    *own = state;
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2) {
        __syncthreads();
        if (member & (2 * distance - 1) || member + distance >= team) continue;
        state = settled(state.join(own[distance * spacing]));
        *own = state;
    }
    __syncthreads();
    return state;
}
