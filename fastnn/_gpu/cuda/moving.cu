// Moving statistics in one launch. A block takes a tile, in one pass for each of the window's axes, outermost first.
// The first pass reads x where it lies, and the states between passes are in shared memory. If the tile's rows are
// narrow, neighbouring threads work far apart; so STAGED values, and a BOX's results, go through shared memory too.
//
// A thread joins a run of windows at once. They all hold one middle, and each adds a suffix of what lies before that
// and a prefix of what follows (van Herk; Gil and Werman). A long middle is made of the totals of whole runs, in the same way.
#include "moving.cuh"

constexpr int RESIDENT_BLOCKS = RESIDENT, MOST_AXES = 7, RUN = 7;  // an odd run spreads a warp over all the banks

struct MovingAxis {
    i64 length, stride;  // in the array
    int tile, before, after;
    Divisor inner_tiles, tiles;

    INLINE Index tile_start() const {
        int rest = inner_tiles.quotient(int(blockIdx.x));
        return tiles.peel(rest) * Index(tile);
    }
    INLINE Index halo_start() const { return tile < length ? greater<Index>(tile_start() - before, 0) : 0; }
    INLINE int count_at(Index position) const { return lesser<Index>(before, position) + 1 + lesser<Index>(after, length - 1 - position); }
};

struct PassAxis {
    Divisor tasks;
    int from, to, totals;  // the steps of its buffers
    bool has_halo;         // in the pass's results
};

// A pass or a copy, along one axis of a box.
struct Pass {
    int axis, tasks;
    int from, to;  // where its buffers start, in bytes
    int period, periods;  // the totals that a middle holds, or 0; and how many times so many a line has
    PassAxis axes[MOST_AXES];
};

struct Parameters {
    Format x, out;
    MovingOptions options;
    int rank, passes, suffixes, prefixes;  // the last two say where the totals' buffers start
    MovingAxis axes[MOST_AXES];
    Pass copy_in, copy_out, pass[3];
};

// A line of a box, which `sharers` tasks take by turns.
struct Task {
    Index number = 0;  // of its element at position 0 of the array
    int from = 0, to = 0, totals = 0, turn, sharers;
    int across = 1;  // the elements that its windows hold at each position
    bool is_outside = false;
};

template <class T> INLINE T* shared(int start) { return (T*)(dynamic_shared_memory() + start); }

template <bool COUNTS, class Body> INLINE void for_each_task(const Parameters& p, const Pass& pass, Body body) {
#pragma unroll 1
    for (int number = threadIdx.x; number < pass.tasks; number += THREADS) {
        Task task;
#pragma unroll 1
        for (int a = p.rank - 1, rest = number; a >= 0; a--) {
            const MovingAxis& axis = p.axes[a];
            const PassAxis& steps = pass.axes[a];
            const int coordinate = steps.tasks.peel(rest);
            if (a == pass.axis) {
                task.turn = coordinate, task.sharers = steps.tasks.value;
                continue;
            }
            const Index position = (steps.has_halo ? axis.halo_start() : axis.tile_start()) + coordinate;
            task.number += position * Index(axis.stride), task.is_outside |= position >= axis.length;
            task.from += coordinate * steps.from, task.to += coordinate * steps.to, task.totals += coordinate * steps.totals;
            if (COUNTS && BOX) task.across *= axis.count_at(position);
        }
        if (!task.is_outside) body(task);
    }
    __syncthreads();
}

// Views and mixed types take many instructions for an element, which are not worth repeating.
#if STRIDED
#define ELEMENT_ACCESS __device__ __attribute__((noinline))
#else
#define ELEMENT_ACCESS INLINE
#endif
ELEMENT_ACCESS Value get(Array<ELEMENT> x, Index number) { return x.get<Value>(number); }
ELEMENT_ACCESS void set(Array<ELEMENT> out, Index number, Value value) { out.set(number, value); }

template <bool READING> INLINE void copy(const Parameters& p, const Pass& pass, Array<ELEMENT> array) {
    const MovingAxis& axis = p.axes[pass.axis];
    const Index start = READING ? axis.halo_start() : axis.tile_start(), stride = axis.stride;
    const int count = lesser<Index>(axis.tile_start() + axis.tile + (READING ? axis.after : 0), axis.length) - start;
    const int step = pass.axes[pass.axis].to;
    for_each_task<false>(p, pass, [&](const Task& task) {
#pragma unroll 1
        for (int first = task.turn; first < count; first += RUN * task.sharers) {
            const Index number = task.number + (start + first) * stride;
            Value *const slot = shared<Value>(pass.to) + task.to + first * step, values[RUN];
            const auto for_each = [&](auto move) {
                unrolled(RUN, [&](int k) {
                    if (k * task.sharers < count - first) move(values[k], slot[k * task.sharers * step], number + k * task.sharers * stride);
                });
            };
            for_each([&](Value& value, Value& held, Index at) { READING ? void(value = get(array, at)) : set(array, at, held); });
            if (READING) for_each([&](Value& value, Value& held, Index) { held = value; });
        }
    });
}

// The terms of a line, by their positions from where the tile's first window starts.
template <bool OF_VALUES> struct Terms {
    using State = Either<OF_VALUES, Chain, Total>;
    using Term = Either<OF_VALUES, Value, Total>;
    Array<ELEMENT> x;
    const Term* buffer;
    Index origin, step;
    int begin, end;  // of those that the array has

    INLINE Terms(const Parameters& p, const Pass& pass, const Task& task, Array<ELEMENT> x) : x(x), buffer(shared<Term>(pass.from)) {
        const MovingAxis& axis = p.axes[pass.axis];
        const Index first = axis.tile_start() - axis.before;
        begin = greater<Index>(-first, 0), end = lesser<Index>(axis.length - first, axis.tile + axis.before + axis.after);
        if (OF_VALUES && !STAGED) step = axis.stride, origin = task.number + first * step;
        else step = pass.axes[pass.axis].from, origin = task.from + (first - axis.halo_start()) * step;
    }

    // Calls body(k, add) for N terms from `first` on, up to `last`. add(state) is the state with term k.
    template <int N, bool BACKWARDS = false, class Body> INLINE void for_each(int first, int last, Body body) const {
        const int low = begin - first, high = lesser(end, last) - first;
        const unsigned held = (1u << clamped(high, 0, N)) - 1 & ~0u << clamped(low, 0, N);
        Pack<Value, N> values{};
        if constexpr (OF_VALUES)
            unrolled(N, [&](int k) {
                if (held >> k & 1) values[k] = STAGED ? buffer[origin + (first + k) * step] : get(x, origin + (first + k) * step);
            });
        unrolled(N, [&](int i) {
            const int k = BACKWARDS ? N - 1 - i : i;
            body(k, [&](const State& state) {
                if constexpr (OF_VALUES) return added(state, Lane(values[k]), (held >> k & 1) && (!GAPS || values[k] == values[k]));
                else return held >> k & 1 ? state.join(buffer[origin + (first + k) * step]) : state;
            });
        });
    }
    INLINE State join(State state, int first, int last) const {
#pragma unroll 1
        for (; first < last; first += RUN) for_each<RUN>(first, last, [&](int, auto add) { state = add(state); });
        return state;
    }
};

// Leaves the suffixes and the prefixes of each period of totals. A prefix stops short of its own run.
template <bool OF_VALUES> INLINE void make_totals(const Parameters& p, const Pass& pass, Array<ELEMENT> x) {
    const int step = pass.axes[pass.axis].totals;
    Total *const suffixes = shared<Total>(p.suffixes), *const prefixes = shared<Total>(p.prefixes);
    for_each_task<false>(p, pass, [&](const Task& task) {
        const Terms<OF_VALUES> terms(p, pass, task, x);
#pragma unroll 1
        for (int run = task.turn; run < pass.periods; run += task.sharers) {
            const auto chain = terms.join(Terms<OF_VALUES>::State::identity(), (run + 1) * RUN, (run + 2) * RUN);
            suffixes[task.totals + run * step] = prefixes[task.totals + run * step] = widened<Total>(chain);
        }
    });
    // Lines lie side by side there, so the first few warps have all the work.
    const int scans = 2 * step * ((pass.periods + pass.period - 1) / pass.period);
#pragma unroll 1
    for (int scan = threadIdx.x; scan < scans; scan += THREADS) {
        const bool is_suffix = scan % 2;
        const int first = scan / 2 / step * pass.period, count = lesser(pass.period, pass.periods - first);
        Total* next = (is_suffix ? suffixes + (count - 1) * step : prefixes) + first * step + scan / 2 % step;
        Total total = Total::identity();
#pragma unroll 1
        for (int run = 0; run < count; run++, next += is_suffix ? -step : step) {
            const Total earlier = total;
            total = total.join(*next);
            *next = is_suffix ? total : earlier;
        }
    }
    __syncthreads();
}

template <bool OF_VALUES, bool FINISHES>
INLINE void join_windows(const Parameters& p, const Pass& pass, Array<ELEMENT> x, Array<ELEMENT> out) {
    using State = typename Terms<OF_VALUES>::State;
    const MovingAxis& axis = p.axes[pass.axis];
    const PassAxis& steps = pass.axes[pass.axis];
    const Index start = axis.tile_start();
    const int taps = axis.before + 1 + axis.after, count = lesser<Index>(axis.tile, axis.length - start);
    if (pass.period) make_totals<OF_VALUES>(p, pass, x);
    for_each_task<FINISHES && !GAPS>(p, pass, [&](const Task& task) {
        const Terms<OF_VALUES> terms(p, pass, task, x);
        const Tally<Formula> whole(Lane(task.across) * taps, p.options);
#pragma unroll 1
        for (int run = task.turn, first; (first = run * RUN) < count; run += task.sharers) {
            Pack<State, RUN> windows;
            State state = State::identity(), prefix = state;
            if (taps < RUN) {
                unrolled(RUN, [&](int k) { windows[k] = state; });
#pragma unroll 1
                for (int tap = first; tap < first + taps; tap++)
                    terms.template for_each<RUN>(tap, terms.end, [&](int k, auto add) { windows[k] = add(windows[k]); });
            } else {
                if (const int at = task.totals + run * steps.totals; pass.period)
                    state = widened<State>(shared<Total>(p.suffixes)[at].join(shared<Total>(p.prefixes)[at + pass.period * steps.totals]));
                state = terms.join(state, first + (pass.period + 1) * RUN, first + taps);
                terms.template for_each<RUN, true>(first, terms.end, [&](int k, auto add) { windows[k] = state = add(state); });
                terms.template for_each<RUN - 1>(first + taps, terms.end, [&](int k, auto add) {
                    prefix = add(prefix), windows[k + 1] = windows[k + 1].join(prefix);
                });
            }
            const bool is_whole = first >= terms.begin && first + RUN - 1 + taps <= terms.end;
            unrolled(RUN, [&](int k) {
                const int slot = task.to + (first + k) * steps.to;
                if (first + k >= count) return;
                if constexpr (FINISHES) {
                    auto tally = whole;
                    if constexpr (GAPS) tally = {count_of(windows[k]), p.options};
                    else if (!is_whole) tally = {Lane(task.across) * axis.count_at(start + first + k), p.options};
                    const Value result = tally.result(windows[k], p.options);
                    if (STAGED || BOX) shared<Value>(pass.to)[slot] = result;
                    else set(out, task.number + (start + first + k) * Index(axis.stride), result);
                } else {
                    shared<Total>(pass.to)[slot] = widened<Total>(windows[k]);
                }
            });
        }
    });
}

KERNEL moving(const void* x_data, void* out_data, BY_VALUE Parameters p) {
    ARRAY(x);
    ARRAY(out);
    if (STAGED) copy<true>(p, p.copy_in, x);
    join_windows<true, !BOX>(p, p.pass[0], x, out);
    if constexpr (BOX) {
        if (p.passes > 2) join_windows<false, false>(p, p.pass[1], x, out);
        join_windows<false, true>(p, p.pass[p.passes - 1], x, out);
    }
    if (STAGED || BOX) copy<false>(p, p.copy_out, out);
}
