// The end of any REDUCTION of values that are held as VALUE: a task's parts are joined, and its RESULTS are stored or
// its state is handed on. With GAPS, values can be left out, so they must be counted.
#pragma once

#include "reductions.hpp"
#include "teams.cuh"

using Formula = REDUCTION<VALUE>;
using State = Formula::State;
using Plain = Uncounted<Formula::Chain>;
using Running = Either<Formula::HAS_SHORT_CHAINS, Formula::Total, Held<GAPS, Formula::Chain>>;  // of a slice
static_assert(FIELDS<State> <= WORDS && FIELDS<Running> <= WORDS, "the record's `words` is too small");

// Whether a result can be made within 40 registers.
constexpr bool IS_LIGHT = !Formula::HAS_WEIGHTS && sizeof(Index) == 4 && (sizeof(VALUE) == 4 || sizeof(State) <= 16);

struct Outputs {
    void *first, *second;
};

struct Destination {
    Format out[RESULTS];
    ResultOptions options;
    bool is_sliced, returns_states;  // so the first array takes accumulators: for join_states.cu, or for Dask
    i64 outputs;
    double count;                 // of the values of each
    i64 first_place, place_step;  // of the first item, and from one item to the next
    Divisor joiners;              // the threads that join the parts of one task

    // Those lie in a dense table of (slices, fields, outputs), with each field in a word of 64 bits.
    template <class A> INLINE void hand_on(void* table, i64 slice, Index output, const A& part) const {
        auto* const words = (Widest<typename A::Lane>*)table + (slice * FIELDS<A> * outputs + output);
        unrolled(FIELDS<A>, [&](int f) { words[f * outputs] = field_of(part, f); });
    }

    template <class A> INLINE auto total_of(const A& running, double values) const {
        if constexpr (finds_place<A>)
            return FirstHighest<i64>::renumbered(running.rank, running.place, A::NOWHERE, first_place, place_step);
        else return widened<Formula::Total>(with_count<Formula::Chain>(running, values));
    }

    INLINE void store(Outputs outs, Index output, const State& state) const {
        using Result = Array<Any, true>;
        if (returns_states) return hand_on(outs.first, 0, output, state);
        const auto results = Formula::result(state, options);
        Result{outs.first, out[0]}.set(output, one_result<0>(results));
        if constexpr (RESULTS == 2) Result{outs.second, out[RESULTS - 1]}.set(output, one_result<1>(results));
    }

    // A block's tasks, which have adjacent outputs. `part(task, joiner)` is what one thread brings to one of them.
    template <class Part>
    INLINE void finish(Outputs outs, Index slice, Index first_output, int tasks, Part part) const {
#pragma unroll 1
        for (int top = 0; top < tasks * int(joiners.value); top += THREADS) {
            int task = top + threadIdx.x;
            const int joiner = joiners.peel(task);
            const auto running = join_in_block(task < tasks ? part(task, joiner) : Running::identity(), joiners.value);
            if (task >= tasks || joiner) continue;
            if (is_sliced) hand_on(outs.first, slice, first_output + task, running);
            else store(outs, first_output + task, widened<State>(total_of(running, count)));
        }
    }
};
