// The reduce engine: any REDUCTION of values that are held as VALUE, on an array of any strides. With GAPS, it can
// leave values out.
//
// A task is one slice of the items of one output. Its team's members take the items in turn, fold them in groups, and
// are then joined. If there are several slices, each hands its state on to join_states.cu. Teams and slices depend on
// the shape alone, so the bits stay the same whether a thread plays one member or, where one wide load serves them,
// MOST_LANES.
#include "results.cuh"

using Chain = Either<GAPS, Formula::Chain, Uncounted<Formula::Chain>>;     // of a group
using Running = Either<Formula::HAS_SHORT_CHAINS, Formula::Total, Chain>;  // of a task
using Loaded = Either<same<ELEMENT, Any>, Chain::Input, ELEMENT>;          // an element that is yet to be folded
static_assert(sizeof(Running) <= 8 * WORDS, "the record's `words` is too small");

constexpr int GROUP = 4, MOST_AXES = 20;
constexpr bool IS_LIGHT =
    !same<ELEMENT, Any> && !GAPS && sizeof(Loaded) <= 4 && sizeof(Index) == 4 && MOST_LANES * sizeof(Running) <= 32;
constexpr int RESIDENT_BLOCKS = IS_LIGHT ? 6 : 1;

// Loads that a thread asks for before it uses the first, to cover the memory's latency.
template <int LANES> constexpr int IN_FLIGHT = LANES > 1 ? GROUP : 2 * GROUP;

struct Parameters {
    Destination destination;
    ElementType type;
    bool skipna, has_mask;
    i64 tasks, items, slice_items, first_place;
    double counts[2];  // the items of a whole slice, and of the last
    Divisor team, block_tasks;
    Axes<MOST_AXES> kept, reduced;
    Axes<GAPS ? MOST_AXES : 1> mask_kept, mask_reduced;
    Axes<PLACES ? MOST_AXES : 1> places;  // the reduced axes, with their steps in an extreme's index
};

// The items of one output that a team folds.
struct Task {
    Index slice, output, start, end;
    INLINE Task(Index number, const Parameters& p) : slice(number) {
        output = p.destination.outputs.peel(slice);
        start = slice * Index(p.slice_items);
        end = lesser<Index>(start + p.slice_items, p.items);
    }
};

struct Arrays {
    const void *x, *mask;
    void *out, *second;
};

// The elements numbered first, first + step, ... below `end`, each with the lanes that follow it; then zeros.
template <class E, class To, int LANES, class Layout>
INLINE auto fetch(const void* data, ElementType type, const Layout& axes, Index base, Index first, Index step,
                  Index end) {
    Pack<Pack<To, LANES>, IN_FLIGHT<LANES>> loads{};
    unrolled(IN_FLIGHT<LANES> / GROUP, [&](int group) {
        const auto offsets = axes.template offsets<GROUP>(first, step);
        with_element<E>(type, [&](auto element) {
            using S = decltype(element);
            unrolled(GROUP, [&](int k) {
                const auto from = (const Aligned<S, LANES>*)((const S*)data + (base + offsets[k]));
                if (first + k * step < end) loads[group * GROUP + k] = convert_pack<To>(Aligned<S, LANES>(*from));
            });
        });
        first += GROUP * step;
    });
    return loads;
}

INLINE Chain with_term(Chain chain, Loaded element, Index place, const Parameters& p) {
    const auto value = convert<Chain::Input>(element);
    if (GAPS && p.skipna && is_nan(value)) return chain;
    return chain.join(moved(Chain::of(value), place));
}

INLINE Running with_chain(const Running& total, const Chain& chain) {
    return settled(total.join(widened<Running>(chain)));
}

template <class A> INLINE auto state_of(const A& total, double count, const Parameters& p) {
    if constexpr (finds_place<A>)
        return FirstHighest<i64>::renumbered(total.rank, total.place, A::NOWHERE, p.first_place, 1);
    else return widened<State>(with_count<Formula::Chain>(total, count));
}

template <class R, int N> INLINE int count_decided(const Pack<Running, N>& totals) {
    int decided = 0;
    if constexpr (R::STOPS_EARLY) unrolled(N, [&](int i) { decided += R::is_decided(totals[i]); });
    return decided;
}

// Neighbouring threads, and a thread's lanes, read neighbouring elements: those of different tasks if the contiguous
// axis is kept (COLUMNS), and else those of one, which lie in a run.
template <bool COLUMNS, int LANES> INLINE void fold(Arrays arrays, const Parameters& p) {
    const int team = p.team.value, block_tasks = p.block_tasks.value;
    int major = threadIdx.x * LANES;
    const int minor = (COLUMNS ? p.block_tasks : p.team).peel(major);
    const int member = COLUMNS ? major : minor;

    const Index number = Index(blockIdx.x) * block_tasks + (COLUMNS ? minor : major);
    const bool is_busy = number < Index(p.tasks) && member < team;
    const Task task(number, p);
    const Index base = p.kept.offset(task.output), end = is_busy ? task.end : 0;

    const bool has_mask = GAPS && LANES == 1 && p.has_mask;  // which no wide load comes with
    const Index mask_base = has_mask ? p.mask_kept.offset(task.output) : 0;

    Pack<Running, LANES> totals;
    unrolled(LANES, [&](int i) { totals[i] = Running::identity(); });
#pragma unroll 1
    for (Index item = task.start + member; item < end; item += IN_FLIGHT<LANES> * team) {
        const auto loads = fetch<ELEMENT, Loaded, LANES>(arrays.x, p.type, p.reduced, base, item, team, end);
        Pack<Pack<Bool, 1>, IN_FLIGHT<1>> keeps;
        if (has_mask) keeps = fetch<Bool, Bool, 1>(arrays.mask, {}, p.mask_reduced, mask_base, item, team, end);
        unrolled(IN_FLIGHT<LANES> / GROUP, [&](int group) {
            Pack<Index, GROUP> places{};
            if (PLACES) places = p.places.template offsets<GROUP>(item + group * GROUP * team, team);
            unrolled(LANES, [&](int i) {
                const Index lane_place = COLUMNS ? 0 : i * Index(p.places.axis[0].stride);
                Chain chain = Chain::identity();
                unrolled(GROUP, [&](int in_group) {
                    const int k = group * GROUP + in_group;
                    if (has_mask ? keeps[k][0].byte : ignores_zeros<Chain> || item + k * team < end)
                        chain = with_term(chain, loads[k][i], places[in_group] + lane_place, p);
                });
                totals[i] = with_chain(totals[i], chain);
            });
        });
        if (count_decided<Formula>(totals) >= (COLUMNS ? LANES : 1)) break;
    }

    constexpr int TASKS = COLUMNS ? LANES : 1, MEMBERS = LANES / TASKS;  // that a thread has
    if constexpr (MEMBERS > 1) totals[0] = settled(totals[0].join(totals[1]));
    if constexpr (MEMBERS > 2) totals[0] = settled(totals[0].join(settled(totals[2].join(totals[3]))));
    unrolled(TASKS, [&](int i) {
        totals[i] = join_in_block(totals[i], member / MEMBERS, team / MEMBERS, COLUMNS ? block_tasks / LANES : 1);
    });
    if (!is_busy || member) return;
    const Task done(IS_LIGHT ? computed_here(number) : number, p);  // again, which frees the loop's registers
    Pack<State, TASKS> states;
    unrolled(TASKS, [&](int i) { states[i] = state_of(totals[i], p.counts[done.end == p.items], p); });
    p.destination.store(arrays.out, arrays.second, done.slice, done.output, states);
}

// Runs that are too short for a warp. A block reads `block_tasks` of them as one run, and folds them from shared
// memory, where a gap after every 32 elements spreads the rows over the banks. Here, `reduced` has all the array's
// axes.
template <int LANES> INLINE void fold_short_runs(Arrays arrays, const Parameters& p) {
    Loaded* const tile = (Loaded*)dynamic_shared_memory();
    const int width = p.items, team = p.team.value, own = threadIdx.x * LANES;
    const Index first = Index(blockIdx.x) * int(p.block_tasks.value), start = first * width;
    const int rows = lesser<Index>(p.block_tasks.value, p.tasks - first);

    const auto loads = fetch<ELEMENT, Loaded, LANES>(arrays.x, p.type, p.reduced, 0, start + own, THREADS * LANES,
                                                     start + rows * width);
    unrolled(IN_FLIGHT<LANES>, [&](int k) {
        Loaded* const to = tile + own + own / 32 + k * (THREADS * LANES / 32 * 33);
        unrolled(LANES, [&](int i) { to[i] = loads[k][i]; });
    });
    __syncthreads();

    int own_team = threadIdx.x;
    const int member = p.team.peel(own_team), teams = p.team.quotient(THREADS);
#pragma unroll 1
    for (int top = 0; top < rows; top += teams) {
        const int row = top + own_team;
        const unsigned end = row < rows ? (row + 1) * width : 0;
        Chain chain = Chain::identity();
#pragma unroll 1
        for (unsigned i = row * width + member; i < end; i += team) {
            const Index place = Index(i - row * width) * Index(p.places.axis[0].stride);
            chain = settled(with_term(chain, tile[i + i / 32], place, p));
        }
        const Running total = join_team(widened<Running>(chain), team);
        if (row < rows && member == 0)
            p.destination.store<1>(arrays.out, arrays.second, 0, first + row, {state_of(total, p.counts[1], p)});
    }
}

#define ARGUMENTS const void *x, const void *mask, void *out, void *second
#define ARRAYS {x, mask, out, second}

KERNEL runs(ARGUMENTS, BY_VALUE Parameters p) { fold<false, 1>(ARRAYS, p); }
KERNEL columns(ARGUMENTS, BY_VALUE Parameters p) { fold<true, 1>(ARRAYS, p); }
KERNEL short_runs(ARGUMENTS, BY_VALUE Parameters p) { fold_short_runs<1>(ARRAYS, p); }

#if MOST_LANES > 1
KERNEL wide_runs(ARGUMENTS, BY_VALUE Parameters p) { fold<false, MOST_LANES>(ARRAYS, p); }
KERNEL wide_columns(ARGUMENTS, BY_VALUE Parameters p) { fold<true, MOST_LANES>(ARRAYS, p); }
KERNEL wide_short_runs(ARGUMENTS, BY_VALUE Parameters p) { fold_short_runs<MOST_LANES>(ARRAYS, p); }
#endif
