// Joins what was handed on: with OF_SLICES by the slices of reduce.cu, and else the states of Dask's chunks.
#include "results.cuh"

using Part = Either<OF_SLICES, Running, State>;
using Joined = Either<OF_SLICES, Formula::Total, State>;

constexpr int RESIDENT_BLOCKS = IS_LIGHT ? 6 : 1;
constexpr int PITCH = OF_SLICES ? FIELDS<Part> : WORDS, IN_FLIGHT = greater(8 / PITCH, 1);

struct Parameters {
    Destination destination;
    int slices;
};

template <class A> INLINE Joined joinable(const A& part, double count, const Parameters& p) {
    if constexpr (OF_SLICES) return p.destination.total_of(part, count);
    else return part;
}

KERNEL join_states(const Widest<Part::Lane>* words, void* out, void* second, BY_VALUE Parameters p) {
    Index output = thread_number();
    const int joiners = p.destination.joiners.value, joiner = p.destination.joiners.peel(output);
    const int slices = output < p.destination.outputs ? p.slices : 0;
    Joined joined = joinable(Part::identity(), joiner ? 0 : p.destination.count, p);
#pragma unroll 1
    for (int first = joiner; first < slices; first += IN_FLIGHT * joiners) {
        Pack<Part, IN_FLIGHT> parts;
        unrolled(IN_FLIGHT, [&](int k) {
            const i64 slice = first + k * joiners;
            const auto field = [&](int f) { return words[(slice * PITCH + f) * p.destination.outputs + output]; };
            parts[k] = slice < slices ? from_fields<Part>(field) : Part::identity();
        });
        unrolled(IN_FLIGHT, [&](int k) { joined = joined.join(joinable(parts[k], 0, p)); });
    }
    joined = join_in_block(joined, joiners);
    if (joiner == 0 && slices) p.destination.store({out, second}, output, widened<State>(joined));
}
