// Joins the states that the slices of reduce.cu, or Dask's chunks, have handed on. A team takes one output's.
#include "results.cuh"

constexpr int RESIDENT_BLOCKS = 1;

struct Parameters {
    Destination destination;
    i64 slices, team;
    Divisor block_outputs;
};

KERNEL join_states(const State::Lane* words, void* out, void* second, BY_VALUE Parameters p) {
    int member = threadIdx.x;
    const i64 outputs = p.destination.outputs.value;
    const i64 output = blockIdx.x * p.block_outputs.value + p.block_outputs.peel(member);
    const i64 slices = output < outputs && member < p.team ? p.slices : 0;
    State state = State::identity();
#pragma unroll 4
    for (i64 slice = member; slice < slices; slice += p.team)
        state = state.join(from_fields<State>([&](int f) { return words[(slice * WORDS + f) * outputs + output]; }));
    state = join_in_block(state, member, p.team, p.block_outputs.value);
    if (member == 0 && output < outputs) p.destination.store<1>(out, second, 0, output, {state});
}
