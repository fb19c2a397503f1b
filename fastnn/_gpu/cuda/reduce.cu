// The reduce engine: any REDUCTION, on an array of any strides that may be MASKED and WEIGHTED.
//
// A task is one slice of the items of one output, and a block has tasks of adjacent outputs. The members of a task's
// team take its items in turn, and leave their chains in shared memory, from where those are joined. All this depends
// on the shape and the type alone. Strides and addresses only decide whether a thread plays its MOST_LANES members at
// once, with wide loads, or LANES of them at a time. So the bits stay the same.
#include "chains.cuh"
#include "loads.cuh"

using Member = Either<Formula::HAS_SHORT_CHAINS, Running, Chain>;
using Members = Pack<Member, LANES>;
constexpr int MOST_WORDS = 22;  // or else shared memory has room for the members of half the threads

// A thread asks for several loads before it uses the first, as far as they fit its registers beside the chains.
// With LONG_GROUPS, a few blocks have the GPU to themselves.
using Keeps = Load<Bool, MASK_WIDTH>;
using Weights = Load<WEIGHT, WEIGHT_WIDTH>;
template <class L> constexpr int BYTES_OF = greater<int>(sizeof(L), 4);
constexpr int LOAD_BYTES = BYTES_OF<Load<ELEMENT>> + MASKED * BYTES_OF<Keeps> + WEIGHTED * BYTES_OF<Weights>;
constexpr int ROOM = 168;
constexpr bool IS_LOG_SUM = same<Formula, LogSumExpOf<VALUE>>;  // whose joins are costly, and whose chains drift
constexpr int GROUP = IS_LOG_SUM ? 8 : LONG_GROUPS ? 16 : 4;
constexpr int IN_FLIGHT = clamped((ROOM - int(sizeof(Members))) / (LOAD_BYTES * GROUP), 1, 16 / GROUP) * GROUP;

// A thread has 64 registers, 80, or any number.
constexpr bool IS_HEAVY = is_complex<ELEMENT> || sizeof(Members) + GROUP * LOAD_BYTES > 224 ||
                          (Formula::HAS_SHORT_CHAINS && sizeof(Plain::Lane) == 8);
constexpr int RESIDENT_BLOCKS = LONG_GROUPS || IS_HEAVY ? 1 : IS_LIGHT && sizeof(Members) <= 64 ? 4 : 3;

// Each member of a block has a slot. Slots lie as their first items do in a dense array, so that neighbours read
// neighbours: in the shape (batches, rows, columns, run). Batch and column number the task, and the others the member.
struct Slots {
    int tasks, team;
    Divisor rows, columns, run;

    INLINE Pack<int, 2> task_and_member(int slot) const {
        const int in_run = run.peel(slot), column = columns.peel(slot), row = rows.peel(slot);
        return {slot * int(columns.value) + column, row * int(run.value) + in_run};
    }
    INLINE int of(int task, int member) const {
        const int column = columns.peel(task), in_run = run.peel(member);
        return ((task * int(rows.value) + member) * int(columns.value) + column) * int(run.value) + in_run;
    }
};

struct Parameters {
    Destination destination;
    i64 items, slice_items;
    Divisor tiles;  // the blocks of one slice
    Slots slots;
    SplitAxes<KEPT_RANK, RANK> x;
    SplitAxes<MASKED ? KEPT_RANK : 1, MASKED ? RANK : 1> mask;
    SplitAxes<WEIGHTED ? KEPT_RANK : 1, WEIGHTED ? RANK : 1> weights;
    Axes<SCATTERED_PLACES ? MOST_AXES : 1> places;  // the reduced axes, if they are not in an index's order
};

template <class R> INLINE bool is_decided(const Members& members, bool share_a_task) {
    int decided = 0;
    if constexpr (R::STOPS_EARLY) unrolled(LANES, [&](int i) { decided += R::is_decided(members[i]); });
    return decided >= (share_a_task ? 1 : LANES);
}

// Rounding errors grow with the terms that are added in a row, so each group is a chain of its own first.
template <class Group = Chain, class A, class WithItem> INLINE A with_group(const A& member, WithItem with_item) {
    const auto extended = [&](auto chain) {
        unrolled(GROUP, [&](int k) { chain = with_item(k && k % 4 == 0 ? settled(chain) : chain, k); });
        return chain;
    };
    if constexpr (same<Plain::Lane, double> || IS_LOG_SUM)
        return settled(member.join(widened<A>(extended(Group::identity()))));
    else return extended(member);
}

// The members of adjacent slots. The first of them takes the items first, first + team, ... of this output.
INLINE Members fold(const ELEMENT* x, const Bool* mask, const WEIGHT* weights, Index output, Index first, Index end,
                    const Parameters& p) {
    const Index base = p.x.kept.offset(output), mask_base = MASKED ? p.mask.kept.offset(output) : 0;
    const Index weights_base = WEIGHTED ? p.weights.kept.offset(output) : 0;
    const int team = p.slots.team;
    Members members;
    unrolled(LANES, [&](int i) { members[i] = Member::identity(); });
    Pack<Load<ELEMENT>, IN_FLIGHT> values;
    Pack<Keeps, IN_FLIGHT> keeps;
    Pack<Weights, IN_FLIGHT> factors;
    Index item = first;

    const auto with_load = [&](Chain chain, int load, int lane) {
        const Index own = item + load * team, place = SCATTERED_PLACES ? p.places.offset(own) : own - first;
        const bool is_kept = MASKED ? keeps[load][lane].byte : ignores_zeros<Chain> || own < end;
        return with_value(chain, values[load][lane], place, is_kept, factors[load][lane]);
    };
    const auto fold_group = [&](int group) {
        if (group && item + group * GROUP * team >= end) return;
        unrolled(LANES, [&](int i) {
            members[i] = with_group(members[i], [&](Chain c, int k) { return with_load(c, group * GROUP + k, i); });
        });
    };
    // The loop turns between the loads and their use, or the compiler would wait for one before it asks for the next.
#pragma unroll 1
    for (bool is_loaded = false;; is_loaded = true) {
        if (is_loaded) unrolled(IN_FLIGHT / GROUP, fold_group), item += IN_FLIGHT * team;
        if (item >= end || is_decided<Formula>(members, p.slots.run.value % LANES == 0)) return members;
        values = fetch<IN_FLIGHT>(x, p.x.reduced, base, item, team, end);
        if (MASKED) keeps = fetch<IN_FLIGHT, MASK_WIDTH>(mask, p.mask.reduced, mask_base, item, team, end);
        if (WEIGHTED)
            factors = fetch<IN_FLIGHT, WEIGHT_WIDTH>(weights, p.weights.reduced, weights_base, item, team, end);
    }
}

// One member's items, in the same order, for a chain that has no quick loads.
template <class A>
INLINE A fold_again(A member, const ELEMENT* x, const Bool* mask, const WEIGHT* weights, Index output, Index first,
                    Index end, const Parameters& p) {
#pragma unroll 1
    for (; first < end; first += GROUP * p.slots.team)
        member = with_group<A>(member, [&](A chain, int k) {
            const Index item = first + k * p.slots.team;
            if (item >= end || (MASKED && !mask[p.mask.offset(output, item)].byte)) return chain;
            return with_value(chain, x[p.x.offset(output, item)], 0, true, weights[p.weights.offset(output, item)]);
        });
    return member;
}

KERNEL reduce(const ELEMENT* x, const Bool* mask, const WEIGHT* weights, void* out, void* second,
              BY_VALUE Parameters p) {
    alignas(16) __shared__ Member members[THREADS * MOST_LANES / (WORDS <= MOST_WORDS ? 1 : 2)];
    Index slice = blockIdx.x;
    const Index first_output = p.tiles.peel(slice) * p.slots.tasks, start = slice * Index(p.slice_items);
    const Index end = lesser<Index>(start + Index(p.slice_items), p.items);
    const int tasks = lesser<Index>(p.slots.tasks, Index(p.destination.outputs) - first_output);

#pragma unroll 1
    for (int pass = 0; pass < MOST_LANES / LANES; pass++) {
        const int slot = (pass * THREADS + threadIdx.x) * LANES;
        const auto [task, member] = p.slots.task_and_member(slot).item;
        if (task >= tasks) continue;
        const auto folded = fold(x, mask, weights, first_output + task, start + member, end, p);
        unrolled(LANES, [&](int i) { members[slot + i] = folded[i]; });
    }
    __syncthreads();

    p.destination.finish({out, second}, slice, first_output, tasks, [&](int task, int joiner) {
        Running running = Running::identity();
#pragma unroll 1
        for (int member = joiner; member < p.slots.team; member += int(p.destination.joiners.value)) {
            const auto again = [&](auto none) {
                return fold_again(none, x, mask, weights, first_output + task, start + member, end, p);
            };
            const Running own = declared_or(members[p.slots.of(task, member)], again);
            running = settled(running.join(moved(own, SCATTERED_PLACES ? 0 : start + member)));
        }
        return running;
    });
}
