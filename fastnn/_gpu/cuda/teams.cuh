// Joining the accumulators of a team of threads, in an order that depends on its size alone.
#pragma once

#include "accumulator.hpp"

template <class T, class Shuffle> INLINE T shuffled(T value, Shuffle shuffle) {
    auto words = same_bits<Pack<int, sizeof(T) / 4>>(&value);
    unrolled(sizeof(T) / 4, [&](int i) { words[i] = shuffle(words[i]); });
    return same_bits<T>(&words);
}

// The first lanes get their own. All 32 must call this.
template <class T> INLINE T of_lane_before(T value, int distance = 1) {
    return shuffled(value, [&](int word) { return __shfl_up_sync(0xffffffff, word, distance); });
}

// Of the members before this one, in a team of adjacent lanes. All 32 must call this.
template <class A> INLINE A join_earlier(A state, int member, int team) {
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2)
        if (const A other = of_lane_before(state, distance); member >= distance) state = other.join(state);
    state = of_lane_before(state);
    return member ? state : A::identity();
}

// Of `team` adjacent lanes of a warp, in the first of them. All 32 lanes must call this.
template <class A> INLINE A join_team(A state, int team) {
    for (int distance = team >> 1; distance; distance >>= 1) {
        const A other = shuffled(state, [&](int word) { return __shfl_xor_sync(0xffffffff, word, distance); });
        state = settled(state.join(other));
    }
    return state;
}

// The same for a team of up to a block, whose threads must all call this; only once, if the team has several warps.
template <class A> INLINE A join_in_block(A state, int team) {
    if (team == 1) return state;
    state = join_team(state, lesser(team, 32));
    if (team <= 32) return state;
    A* const own = (A*)dynamic_shared_memory() + threadIdx.x / 32;
    if (threadIdx.x % 32 == 0) *own = state;
    __syncthreads();
    if (threadIdx.x & (team - 1)) return state;
#pragma unroll 1
    for (int warp = 1; warp < team / 32; warp++) state = settled(state.join(own[warp]));
    return state;
}
