// Every reduction, with REDUCER as the operator, on an array of any strides. With GAPS, it can leave values out.
//
// A job is one slice of the items of one output. Its team's members take the items in turn, fold them in fours, and are
// then joined. If there are several slices, a second launch merges them. Teams and slices depend on the shape alone,
// so the bits stay the same whether a thread plays one member or, where one wide load serves them, WIDE.
#include "statistics.cuh"

using State = REDUCER;
using Held = Either<same<ELEMENT, Any>, State::Input, ELEMENT>;  // an element that is yet to be folded

template <class S> constexpr bool finds_place = false;
template <class T, bool LARGEST> constexpr bool finds_place<FirstExtreme<T, LARGEST>> = true;

template <class S> constexpr bool can_be_pair = false;
template <class S> constexpr bool can_be_pair<Spread<S>> = true;
template <class T> constexpr bool can_be_pair<MinMax<T>> = true;
template <class S> constexpr bool can_be_pair<Counted<S>> = can_be_pair<S>;

template <class S> constexpr bool ignores_zeros = same<S, WrappingSum> || same<S, SearchAny> || same<S, Spread<Powers>>;
template <bool SQUARES, int CLASSES> constexpr bool ignores_zeros<Sums<SQUARES, CLASSES>> = true;

constexpr int GROUP = 4;
constexpr bool IS_LIGHT =
    !same<ELEMENT, Any> && !GAPS && sizeof(Held) <= 4 && !same<State, RealProduct> && sizeof(Index) == 4;
constexpr int RESIDENT_BLOCKS = IS_LIGHT ? 6 : 1;

// Loads that a thread asks for before it uses the first, to cover the memory's latency.
template <int LANES> constexpr int IN_FLIGHT = LANES > 1 ? GROUP : 2 * GROUP;

struct Parameters {
    ElementType type;
    i64 results, skipna, has_mask;
    Format out[1 + can_be_pair<State>];
    Ending ending;
    i64 jobs, items, slice_items, slices;
    Divisor outputs, team, seats;  // a block seats so many jobs at a time
    Axes<20> kept, reduced;
    Axes<GAPS ? 20 : 1> mask_kept, mask_reduced;
    Axes<finds_place<State> ? 20 : 1> places;  // the reduced axes, with their steps in an extreme's index
};

struct Arrays {
    const void *x, *mask;
    void *out, *second;
    State* partials;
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

template <class T> INLINE bool is_nan(T v) {
    if constexpr (is_complex<T>) return v.real != v.real || v.imag != v.imag;
    else if constexpr (same<T, Bool>) return false;
    else return v != v;
}

INLINE void take(State& state, Held held, Index place, const Parameters& p) {
    const auto value = convert<State::Input>(held);
    if (!(GAPS && p.skipna && is_nan(value))) state.add(placed(State::of(value), place));
}

template <class S> INLINE bool has_found(const S&) { return false; }
template <bool ANY> INLINE bool has_found(const Search<ANY>& search) { return search.found; }

template <int N> INLINE void finish(Arrays arrays, const Parameters& p, Index first, const Pack<State, N>& totals) {
    Ending ending = p.ending;
#pragma unroll 1
    for (int n = 0; n < (can_be_pair<State> ? p.results : 1); n++) {
        ending.is_second = n;
        Pack<decltype(totals[0].result(ending)), N> results;
        for_each_item<N>([&](int i) { results[i] = totals[i].result(ending); });
        Array<Any, true>{n ? arrays.second : arrays.out, p.out[n]}.store(first, results);
    }
}

// Neighbouring threads, and a thread's lanes, read neighbouring elements: those of different jobs if the contiguous
// axis is kept (COLUMNS), and else those of one.
template <bool COLUMNS, int LANES> INLINE void fold(Arrays arrays, const Parameters& p) {
    const int team = p.team.value, seats = p.seats.value;
    int major = threadIdx.x * LANES;
    const int minor = (COLUMNS ? p.seats : p.team).peel(major);
    const int member = COLUMNS ? major : minor, seat = COLUMNS ? minor : major;

    const Index job = Index(blockIdx.x) * seats + seat;
    const bool is_busy = job < Index(p.jobs) && member < team;
    Index slice = job;
    const Index output = p.outputs.peel(slice), base = p.kept.offset(output), start = slice * Index(p.slice_items);
    const Index end = is_busy ? lesser<Index>(start + p.slice_items, p.items) : 0;

    const bool has_mask = GAPS && LANES == 1 && p.has_mask;  // which no wide load comes with
    const Index mask_base = has_mask ? p.mask_kept.offset(output) : 0;

    Pack<State, LANES> totals;
    for_each_item<LANES>([&](int i) { totals[i] = State::identity(); });
#pragma unroll 1
    for (Index item = start + member; item < end; item += IN_FLIGHT<LANES> * team) {
        const auto loads = fetch<ELEMENT, Held, LANES>(arrays.x, p.type, p.reduced, base, item, team, end);
        Pack<Pack<Bool, 1>, IN_FLIGHT<1>> keeps;
        if (has_mask) keeps = fetch<Bool, Bool, 1>(arrays.mask, {}, p.mask_reduced, mask_base, item, team, end);
        for_each_item<IN_FLIGHT<LANES> / GROUP>([&](int group) {
            Pack<Index, GROUP> places{};
            if constexpr (finds_place<State>)
                places = p.places.template offsets<GROUP>(item + group * GROUP * team, team);
            for_each_item<LANES>([&](int i) {
                State sum = State::identity();
                for_each_item<GROUP>([&](int in_group) {
                    const int k = group * GROUP + in_group;
                    if (has_mask ? keeps[k][0].byte : ignores_zeros<State> || item + k * team < end)
                        take(sum, loads[k][i], places[in_group] + !COLUMNS * i * Index(p.places.axis[0].stride), p);
                });
                totals[i].add(sum);
            });
        });
        int found = 0;
        for_each_item<LANES>([&](int i) { found += has_found(totals[i]); });
        if (found >= (COLUMNS ? LANES : 1)) break;
    }

    constexpr int JOBS = COLUMNS ? LANES : 1, MEMBERS = LANES / JOBS;  // that a thread has
    if constexpr (MEMBERS > 1) totals[0].add(totals[1]);
    if constexpr (MEMBERS > 2) totals[2].add(totals[3]), totals[0].add(totals[2]);
    Pack<State, JOBS> joined;
    for_each_item<JOBS>([&](int i) {
        join_in_block(totals[i], member / MEMBERS, team / MEMBERS, COLUMNS ? seats / LANES : 1);
        joined[i] = totals[i];
    });
    if (!is_busy || member) return;
    if (p.slices == 1) finish(arrays, p, job, joined);
    else for_each_item<JOBS>([&](int i) { arrays.partials[job + i] = joined[i]; });
}

// Rows that are too short for a warp. A block reads `seats` of them as one run, and folds them from shared memory,
// where a gap after every 32 elements spreads the rows over the banks. Here, `reduced` has all the array's axes.
template <int LANES> INLINE void fold_short_rows(Arrays arrays, const Parameters& p) {
    Held* const tile = (Held*)dynamic_shared_memory();
    const int width = p.items, team = p.team.value;
    const Index first = Index(blockIdx.x) * int(p.seats.value), start = first * width;
    const int rows = lesser<Index>(p.seats.value, p.jobs - first), own = threadIdx.x * LANES;

    const auto loads =
        fetch<ELEMENT, Held, LANES>(arrays.x, p.type, p.reduced, 0, start + own, THREADS * LANES, start + rows * width);
    for_each_item<IN_FLIGHT<LANES>>([&](int k) {
        Held* const to = tile + own + own / 32 + k * (THREADS * LANES / 32 * 33);
        for_each_item<LANES>([&](int i) { to[i] = loads[k][i]; });
    });
    __syncthreads();

    int seat = threadIdx.x;
    const int member = p.team.peel(seat), teams = p.team.quotient(THREADS);
#pragma unroll 1
    for (int top = 0; top < rows; top += teams) {
        const int row = top + seat;
        const unsigned end = row < rows ? (row + 1) * width : 0;
        State total = State::identity();
#pragma unroll 1
        for (unsigned i = row * width + member; i < end; i += team) take(total, tile[i + i / 32], i - row * width, p);
        join_team(total, team, 1);
        if (row < rows && member == 0) finish<1>(arrays, p, first + row, {total});
    }
}

// An array that a call lacks is given as another.
#define ARGUMENTS const void *x, const void *mask, void *out, void *second, State *partials, BY_VALUE Parameters p
#define ARRAYS {x, mask, out, second, partials}

KERNEL rows(ARGUMENTS) { fold<false, 1>(ARRAYS, p); }
KERNEL columns(ARGUMENTS) { fold<true, 1>(ARRAYS, p); }
KERNEL short_rows(ARGUMENTS) { fold_short_rows<1>(ARRAYS, p); }

#if WIDE > 1
KERNEL wide_rows(ARGUMENTS) { fold<false, WIDE>(ARRAYS, p); }
KERNEL wide_columns(ARGUMENTS) { fold<true, WIDE>(ARRAYS, p); }
KERNEL wide_short_rows(ARGUMENTS) { fold_short_rows<WIDE>(ARRAYS, p); }
#endif

// The partial states are a table of (slices, outputs). A block takes `seats` of its columns.
KERNEL merge_slices(const State* partials, void* out, void* second, BY_VALUE Parameters p) {
    int member = threadIdx.x;
    const int seats = p.seats.value, team = p.team.value;
    const Index outputs = p.outputs.value, output = Index(blockIdx.x) * seats + p.seats.peel(member);
    const Index slices = output < outputs && member < team ? p.slices : 0;
    State total = State::identity();
#pragma unroll 4
    for (Index slice = member; slice < slices; slice += team) total.merge(partials[slice * outputs + output]);
    join_in_block(total, member, team, seats);
    if (member == 0 && output < outputs) finish<1>({nullptr, nullptr, out, second}, p, output, {total});
}
