// The end of any REDUCTION of values that are held as VALUE: its results are stored, or its states handed on.
#pragma once

#include "reductions.hpp"
#include "teams.cuh"

using Formula = REDUCTION<VALUE>;
using State = Formula::State;
static_assert(FIELDS<State> <= WORDS, "the record's `words` is too small");

struct Destination {
    Format out[RESULTS];
    ResultOptions options;
    bool returns_states;  // so the first array is a dense table of (slices, WORDS, outputs)
    Divisor outputs;

    // Of N adjacent outputs.
    template <int N>
    INLINE void store(void* first, void* second, Index slice, Index output, const Pack<State, N>& states) const {
        if (returns_states) {
            auto* const words = (Widest<State::Lane>*)first + (i64(slice) * WORDS * outputs.value + output);
            unrolled(N, [&](int i) {
                unrolled(FIELDS<State>, [&](int f) { words[f * outputs.value + i] = field_of(states[i], f); });
            });
        } else {
            store_result<0>(first, output, states);
            if constexpr (RESULTS == 2) store_result<RESULTS - 1>(second, output, states);
        }
    }

    template <int NUMBER, int N> INLINE void store_result(void* to, Index output, const Pack<State, N>& states) const {
        Pack<decltype(one_result<NUMBER>(Formula::result(states[0], options))), N> results;
        unrolled(N, [&](int i) { results[i] = one_result<NUMBER>(Formula::result(states[i], options)); });
        Array<Any, true>{to, out[NUMBER]}.store(output, results);
    }
};
