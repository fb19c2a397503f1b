// The reduce engine: any REDUCTION of values that are held as HELD, on an array of any strides. With GAPS, it can leave
// values out.
//
// A job is one slice of the items of one output. Its team's members take the items in turn, fold them in groups, and
// are then joined. If there are several slices, each hands on its state, and a second launch joins those; it also joins
// what Dask's chunks hand on. Teams and slices depend on the shape alone, so the bits stay the same whether a thread
// plays one member or, where one wide load serves them, WIDE.
#include "reductions.hpp"
#include "teams.cuh"

using Formula = REDUCTION<HELD>;
using Chain = Either<GAPS, Formula::Chain, Uncounted<Formula::Chain>>;   // of a group
using Total = Either<Formula::HAS_SHORT_CHAINS, Formula::Total, Chain>;  // of a job
using State = Formula::State;
using Loaded = Either<same<ELEMENT, Any>, Chain::Input, ELEMENT>;  // an element that is yet to be folded
static_assert(FIELDS<State> <= WORDS && sizeof(Total) <= 8 * WORDS, "the record's `words` is too small");

constexpr int GROUP = 4, MOST_AXES = 20;
constexpr bool IS_LIGHT =
    !same<ELEMENT, Any> && !GAPS && sizeof(Loaded) <= 4 && sizeof(Index) == 4 && WIDE * sizeof(Total) <= 32;
constexpr int RESIDENT_BLOCKS = IS_LIGHT ? 6 : 1;

// Loads that a thread asks for before it uses the first, to cover the memory's latency.
template <int LANES> constexpr int IN_FLIGHT = LANES > 1 ? GROUP : 2 * GROUP;

struct Source {
    ElementType type;
    bool skipna, has_mask;
    i64 jobs, items, slice_items;
    Axes<MOST_AXES> kept, reduced;
    Axes<GAPS ? MOST_AXES : 1> mask_kept, mask_reduced;
    Axes<PLACES ? MOST_AXES : 1> places;  // the reduced axes, with their steps in an extreme's index
    i64 first_place;
};

struct Parameters {
    Format out[RESULTS];
    ResultOptions options;
    bool hands_on;  // so `out` is a dense table of (slices, WORDS, outputs)
    i64 slices;
    Divisor outputs, team, block_jobs;
    Source source;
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
    for_each_item<IN_FLIGHT<LANES> / GROUP>([&](int group) {
        const auto offsets = axes.template offsets<GROUP>(first, step);
        with_element<E>(type, [&](auto element) {
            using S = decltype(element);
            for_each_item<GROUP>([&](int k) {
                const auto from = (const Aligned<S, LANES>*)((const S*)data + (base + offsets[k]));
                if (first + k * step < end) loads[group * GROUP + k] = convert_pack<To>(Aligned<S, LANES>(*from));
            });
        });
        first += GROUP * step;
    });
    return loads;
}

INLINE Chain with_term(Chain chain, Loaded element, Index place, const Source& source) {
    const auto value = convert<Chain::Input>(element);
    if (GAPS && source.skipna && is_nan(value)) return chain;
    return chain.join(moved(Chain::of(value), place));
}

INLINE Total with_chain(const Total& total, const Chain& chain) { return settled(total.join(widened<Total>(chain))); }

template <class A> INLINE auto state_of(const A& total, Index count, const Source& source) {
    if constexpr (finds_place<A>)
        return FirstHighest<i64>::renumbered(total.rank, total.place, A::NOWHERE, source.first_place, 1);
    else return widened<State>(with_count<Formula::Chain>(total, count));
}

template <class R, int N>
INLINE void finish(Arrays arrays, const Parameters& p, Index slice, Index output,
                   const Pack<typename R::State, N>& states) {
    using S = typename R::State;
    if (p.hands_on) {
        auto* const words = (Widest<typename S::Lane>*)arrays.out + (i64(slice) * WORDS * p.outputs.value + output);
        for_each_item<N>([&](int i) {
            for_each_item<FIELDS<S>>([&](int f) { words[f * p.outputs.value + i] = field_of(states[i], f); });
        });
        return;
    }
    const auto store_each = [&](void* out, const Format& format, auto result_of) {
        Pack<decltype(result_of(states[0])), N> results;
        for_each_item<N>([&](int i) { results[i] = result_of(states[i]); });
        Array<Any, true>{out, format}.store(output, results);
    };
    store_each(arrays.out, p.out[0], [&](const S& state) { return one_result<0>(R::result(state, p.options)); });
    if constexpr (RESULTS == 2)
        store_each(arrays.second, p.out[RESULTS - 1],
                   [&](const S& state) { return one_result<1>(R::result(state, p.options)); });
}

template <class R, int N> INLINE int count_decided(const Pack<Total, N>& totals) {
    int decided = 0;
    if constexpr (R::STOPS_EARLY) for_each_item<N>([&](int i) { decided += R::is_decided(totals[i]); });
    return decided;
}

// Neighbouring threads, and a thread's lanes, read neighbouring elements: those of different jobs if the contiguous
// axis is kept (COLUMNS), and else those of one.
template <bool COLUMNS, int LANES> INLINE void fold(Arrays arrays, const Parameters& p) {
    const Source& source = p.source;
    const int team = p.team.value, block_jobs = p.block_jobs.value;
    int major = threadIdx.x * LANES;
    const int minor = (COLUMNS ? p.block_jobs : p.team).peel(major);
    const int member = COLUMNS ? major : minor;

    const Index job = Index(blockIdx.x) * block_jobs + (COLUMNS ? minor : major);
    const bool is_busy = job < Index(source.jobs) && member < team;
    Index slice = job;
    const Index output = p.outputs.peel(slice), base = source.kept.offset(output);
    const Index start = slice * Index(source.slice_items);
    const Index end = is_busy ? lesser<Index>(start + source.slice_items, source.items) : 0;

    const bool has_mask = GAPS && LANES == 1 && source.has_mask;  // which no wide load comes with
    const Index mask_base = has_mask ? source.mask_kept.offset(output) : 0;

    Pack<Total, LANES> totals;
    for_each_item<LANES>([&](int i) { totals[i] = Total::identity(); });
#pragma unroll 1
    for (Index item = start + member; item < end; item += IN_FLIGHT<LANES> * team) {
        const auto loads = fetch<ELEMENT, Loaded, LANES>(arrays.x, source.type, source.reduced, base, item, team, end);
        Pack<Pack<Bool, 1>, IN_FLIGHT<1>> keeps;
        if (has_mask) keeps = fetch<Bool, Bool, 1>(arrays.mask, {}, source.mask_reduced, mask_base, item, team, end);
        for_each_item<IN_FLIGHT<LANES> / GROUP>([&](int group) {
            Pack<Index, GROUP> places{};
            if (PLACES) places = source.places.template offsets<GROUP>(item + group * GROUP * team, team);
            for_each_item<LANES>([&](int i) {
                const Index lane_place = COLUMNS ? 0 : i * Index(source.places.axis[0].stride);
                Chain chain = Chain::identity();
                for_each_item<GROUP>([&](int in_group) {
                    const int k = group * GROUP + in_group;
                    if (has_mask ? keeps[k][0].byte : ignores_zeros<Chain> || item + k * team < end)
                        chain = with_term(chain, loads[k][i], places[in_group] + lane_place, source);
                });
                totals[i] = with_chain(totals[i], chain);
            });
        });
        if (count_decided<Formula>(totals) >= (COLUMNS ? LANES : 1)) break;
    }

    constexpr int JOBS = COLUMNS ? LANES : 1, MEMBERS = LANES / JOBS;  // that a thread has
    if constexpr (MEMBERS > 1) totals[0] = settled(totals[0].join(totals[1]));
    if constexpr (MEMBERS > 2) totals[0] = settled(totals[0].join(settled(totals[2].join(totals[3]))));
    for_each_item<JOBS>([&](int i) {
        totals[i] = join_in_block(totals[i], member / MEMBERS, team / MEMBERS, COLUMNS ? block_jobs / LANES : 1);
    });
    if (!is_busy || member) return;
    Pack<State, JOBS> states;
    for_each_item<JOBS>([&](int i) { states[i] = state_of(totals[i], end - start, source); });
    finish<Formula>(arrays, p, slice, output, states);
}

// Rows that are too short for a warp. A block reads `block_jobs` of them as one run, and folds them from shared memory,
// where a gap after every 32 elements spreads the rows over the banks. Here, `reduced` has all the array's axes.
template <int LANES> INLINE void fold_short_rows(Arrays arrays, const Parameters& p) {
    const Source& source = p.source;
    Loaded* const tile = (Loaded*)dynamic_shared_memory();
    const int width = source.items, team = p.team.value, own = threadIdx.x * LANES;
    const Index first = Index(blockIdx.x) * int(p.block_jobs.value), start = first * width;
    const int rows = lesser<Index>(p.block_jobs.value, source.jobs - first);

    const auto loads = fetch<ELEMENT, Loaded, LANES>(arrays.x, source.type, source.reduced, 0, start + own,
                                                     THREADS * LANES, start + rows * width);
    for_each_item<IN_FLIGHT<LANES>>([&](int k) {
        Loaded* const to = tile + own + own / 32 + k * (THREADS * LANES / 32 * 33);
        for_each_item<LANES>([&](int i) { to[i] = loads[k][i]; });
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
            const Index place = Index(i - row * width) * Index(source.places.axis[0].stride);
            chain = settled(with_term(chain, tile[i + i / 32], place, source));
        }
        const Total total = join_team(widened<Total>(chain), team);
        if (row < rows && member == 0) finish<Formula, 1>(arrays, p, 0, first + row, {state_of(total, width, source)});
    }
}

#define ARGUMENTS const void *x, const void *mask, void *out, void *second
#define ARRAYS {x, mask, out, second}

KERNEL rows(ARGUMENTS, BY_VALUE Parameters p) { fold<false, 1>(ARRAYS, p); }
KERNEL columns(ARGUMENTS, BY_VALUE Parameters p) { fold<true, 1>(ARRAYS, p); }
KERNEL short_rows(ARGUMENTS, BY_VALUE Parameters p) { fold_short_rows<1>(ARRAYS, p); }

#if WIDE > 1
KERNEL wide_rows(ARGUMENTS, BY_VALUE Parameters p) { fold<false, WIDE>(ARRAYS, p); }
KERNEL wide_columns(ARGUMENTS, BY_VALUE Parameters p) { fold<true, WIDE>(ARRAYS, p); }
KERNEL wide_short_rows(ARGUMENTS, BY_VALUE Parameters p) { fold_short_rows<WIDE>(ARRAYS, p); }
#endif

// A block takes `block_jobs` columns of a table of states.
using Joined = REDUCTION<Widest<HELD>>;

KERNEL join_slices(const Joined::State::Lane* words, void* out, void* second, BY_VALUE Parameters p) {
    int member = threadIdx.x;
    const int block_jobs = p.block_jobs.value, team = p.team.value;
    const Index outputs = p.outputs.value, output = Index(blockIdx.x) * block_jobs + p.block_jobs.peel(member);
    const Index slices = output < outputs && member < team ? p.slices : 0;
    auto state = Joined::State::identity();
#pragma unroll 2
    for (Index slice = member; slice < slices; slice += team) {
        const auto field = [&](int f) { return words[(i64(slice) * WORDS + f) * outputs + output]; };
        state = state.join(from_fields<Joined::State>(field));
    }
    state = join_in_block(state, member, team, block_jobs);
    if (member == 0 && output < outputs) finish<Joined, 1>({nullptr, nullptr, out, second}, p, 0, output, {state});
}
