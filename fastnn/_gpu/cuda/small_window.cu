// A window that reaches at most REACH elements to either side on one axis, for a formula in float32.
//
// A thread holds a run of RUN elements of that axis and its halo in registers.
//   ADJACENT    the axis is the contiguous one
//   WHOLE       each run lies within one line, so only its halo needs checks
//   BOX         the window also spans the next axis, and threads join that part from each other's states
//   ACTIVATES   x first goes through a bias, which stands in the gradient's place, and an activation
#include "channels.cuh"
#include "window.cuh"

constexpr int SHARED_HALO = GRADIENT ? REACH : 0;  // of the elements whose windows are needed
constexpr int HALO = SHARED_HALO + REACH;
// More slots and checks take more registers.
constexpr int GRADIENT_BLOCKS = REACH <= (WHOLE ? 4 : 2) ? 4 : WHOLE ? 3 : 2;
constexpr int FORWARD_BLOCKS = BOX && REACH == 8 && is_half<ELEMENT> ? 5 : 6;
constexpr int RESIDENT_BLOCKS = STRIDED || sizeof(Index) > 4 ? 1 : GRADIENT ? GRADIENT_BLOCKS : FORWARD_BLOCKS;

// A window holds the element i + 1 before its own if its position is at least first[i], and the one i + 1 after if it
// is below end[i]. So one comparison serves both the reach and the ends of a line.
struct Taps {
    int before, after, left, right;  // the last two on a box's second axis
    Index first[REACH], end[REACH];
};

struct Parameters {
    Format x, grad, out;
    i64 size, threads;
    Taps taps, mirrored;
    Divisor length, inner, runs;  // of the axis, of all that follows it, and along it
    Index wrapped_halo;           // -SHARED_HALO modulo the length
    Divisor width, depth;         // of a box's second axis, and of all that follows it
    Divisor group, groups;        // a block takes so many of the latter side by side
    int margin;                   // the threads at each end of a block, which only serve their neighbours
    QUICK quick;
    WIDE wide;
    Activation activation;
};

// Slot 0 is a run's first element.
template <int MARGIN, class T = float> struct Slots {
    T values[RUN + 2 * MARGIN];
    INLINE T& operator[](int k) { return values[k + MARGIN]; }
    template <class Body> static INLINE void for_each(Body body) {
        unrolled(RUN + 2 * MARGIN, [&](int i) { body(i - MARGIN); });
    }
};

// One pack of the flat array. Unless WHOLE, lines may end within it, so each slot knows its position in its own.
struct AdjacentRun {
    const Parameters& p;
    Index start, position, positions[RUN + 2 * SHARED_HALO];

    INLINE AdjacentRun(const Parameters& p) : p(p), start(thread_number() * RUN) {
        Index rest = start + (WHOLE ? 0 : p.wrapped_halo), next = position = p.length.peel(rest);
        unrolled(RUN + 2 * SHARED_HALO, [&](int i) {
            positions[i] = next;
            if (++next == Index(p.length.value)) next = 0;
        });
    }
    INLINE Index step() const { return 1; }
    INLINE bool holds(int k) const {
        const int pack = (k + RUN * HALO) / RUN - HALO;  // rounded down
        return !WHOLE || !pack || is_below<Index>(position + pack * RUN, p.length.value);
    }
    INLINE bool joins_before(int k, int i, const Taps& taps) const {
        return WHOLE ? i < taps.before : positions[k + SHARED_HALO] >= taps.first[i];
    }
    INLINE bool joins_after(int k, int i, const Taps& taps) const {
        return WHOLE ? i < taps.after : positions[k + SHARED_HALO] < taps.end[i];
    }
    INLINE int first() const { return 0; }
    INLINE int end() const { return WHOLE ? RUN : lesser<Index>(p.size - start, RUN); }

    template <int MARGIN> INLINE Slots<MARGIN> load(const Array<ELEMENT>& array, Index start, Index) const {
        constexpr int SIDE = (MARGIN + RUN - 1) / RUN * RUN;
        Slots<MARGIN> slots;
        const auto read = [&](auto pack_at) {
            unrolled(1 + 2 * SIDE / RUN, [&](int n) {
                const auto pack = holds(n * RUN - SIDE) ? pack_at(start + n * RUN - SIDE) : Pack<float, RUN>{};
                unrolled(PACK, [&](int i) {
                    const int k = n * RUN - SIDE + i;
                    if (-MARGIN <= k && k < RUN + MARGIN) slots[k] = pack[i];
                });
            });
        };
        const auto read_part = [&](Index at) {
            return array.load<float>(greater<Index>(at, 0), at < 0 ? 0 : clamped<Index>(p.size - at, 0, RUN));
        };
        if (!WHOLE && (STRIDED || start < SIDE || start > Index(p.size) - RUN - SIDE)) read(read_part);
        else read([&](Index at) { return array.load_whole<float>(at); });
        return slots;
    }
    INLINE void store(const Array<ELEMENT>& array, const Pack<float, RUN>& results) const {
        if (end() == RUN) array.store_whole(start, results);
        else array.store(start, results, end());
    }
};

// A piece of one line. Neighbouring threads have neighbouring lines, and slots beyond the ends hold zero.
// With WHOLE, a line's last run is pushed back, and leaves its first slots to the one before.
struct SpacedRun {
    const Parameters& p;
    Index start, position, column;
    int skipped;

    INLINE SpacedRun(const Parameters& p) : p(p) {
        Index thread = BOX ? Index(blockIdx.x) * (THREADS - 2 * p.margin) + threadIdx.x : thread_number(), line;
        bool is_owner = true;
        if constexpr (BOX) {  // blocks overlap by their margins
            thread -= p.margin;
            is_owner = thread < Index(p.threads) && is_below<int>(threadIdx.x - p.margin, THREADS - 2 * p.margin);
            thread = clamped<Index>(thread, 0, p.threads - 1);
            Index deep = p.group.peel(thread);
            column = p.width.peel(thread);
            deep += p.groups.peel(thread) * Index(p.group.value);
            is_owner &= deep < Index(p.depth.value);
            line = column * Index(p.depth.value) + lesser<Index>(deep, p.depth.value - 1);
        } else {
            line = p.inner.peel(thread);
        }
        const Index own = p.runs.peel(thread) * RUN;
        position = WHOLE ? lesser<Index>(own, p.length.value - RUN) : own;
        skipped = is_owner ? own - position : RUN;
        start = (thread * Index(p.length.value) + position) * step() + line;
    }
    INLINE Index step() const { return p.inner.value; }
    INLINE bool holds(int k) const {
        return k < 0 ? position >= -k : (WHOLE && k < RUN) || k < Index(p.length.value) - position;
    }
    INLINE bool joins_before(int, int i, const Taps& taps) const { return i < taps.before; }
    INLINE bool joins_after(int, int i, const Taps& taps) const { return i < taps.after; }
    INLINE int first() const { return skipped; }
    INLINE int end() const { return WHOLE ? RUN : lesser<Index>(p.length.value - position, RUN); }

    template <int MARGIN> INLINE Slots<MARGIN> load(const Array<ELEMENT>& array, Index start, Index step) const {
        Cursor cursor{array, start - MARGIN * i64(step), step};
        Slots<MARGIN> slots;
        slots.for_each([&](int k) { slots[k] = cursor.next<float>(holds(k)); });
        return slots;
    }
    INLINE void store(const Array<ELEMENT>& array, const Pack<float, RUN>& results) const {
        Cursor cursor{array, start, step()};
        const int owned = computed_here(((1 << end()) - 1) & -(1 << skipped));  // as bits, which are tested at once
        unrolled(RUN, [&](int k) { cursor.put(owned & (1 << k), results[k]); });
    }
};

using Run = Either<ADJACENT, AdjacentRun, SpacedRun>;

// Calls add(slot) for the others in slot k's window.
template <class Add> INLINE void for_each_tap(const Run& run, int k, const Taps& taps, Add add) {
    const auto matters = [&](int slot) { return ignores_zeros<QUICK::State> || run.holds(slot); };
    unrolled(REACH, [&](int i) {
        if (run.joins_before(k, i, taps) && matters(k - 1 - i)) add(k - 1 - i);
        if (run.joins_after(k, i, taps) && matters(k + 1 + i)) add(k + 1 + i);
    });
}

// Joins to each of a thread's states those of the same slot in the neighbouring columns. So a tap's checks serve a
// whole run. The states move in pairs.
template <int MARGIN> INLINE void join_columns(const Run& run, const Taps& taps, Slots<MARGIN, QUICK::State>& states) {
#if BOX
    constexpr int PAIRS = RUN / 2 + MARGIN;
    __shared__ Aligned<QUICK::State, 2> table[PAIRS][THREADS];
    unrolled(PAIRS, [&](int i) { table[i][threadIdx.x] = {states.values[2 * i], states.values[2 * i + 1]}; });
    __syncthreads();
#pragma unroll 1
    for (int tap = 0; tap < taps.left + taps.right; tap++) {
        const int distance = tap < taps.left ? -1 - tap : 1 + tap - taps.left;
        const int other = threadIdx.x + distance * int(run.p.group.value);
        if (!is_below<Index>(run.column + distance, run.p.width.value) || !is_below(other, THREADS)) continue;
        unrolled(PAIRS, [&](int i) {
            const Aligned<QUICK::State, 2> pair = table[i][other];
            unrolled(2, [&](int j) { states.values[2 * i + j] = states.values[2 * i + j].join(pair[j]); });
        });
    }
#endif
}

INLINE float activated(float value, const void* bias, Index number, const Parameters& p) {
    return ACTIVATES ? p.activation(value + p.activation.bias_at<float>(bias, number)) : value;
}

// Calls body(number) for the elements in the window of the one with this number.
template <class Body> INLINE void for_each_in_window(const Parameters& p, const Taps& taps, Index number, Body body) {
    Index rest = p.depth.quotient(number);
    const Index column = BOX ? p.width.peel(rest) : 0, position = p.length.peel(rest);
    const int last = lesser<Index>(taps.after, p.length.value - 1 - position);
    const int left = lesser<Index>(taps.left, column);
    const int right = BOX ? lesser<Index>(taps.right, p.width.value - 1 - column) : 0;
#pragma unroll 1
    for (int k = -lesser<Index>(taps.before, position); k <= last; k++)
#pragma unroll 1
        for (int i = BOX ? -left : 0; i <= right; i++)
            body(number + k * Index(p.inner.value) + i * Index(p.depth.value));
}

// One result again, stored only where QUICK cannot be trusted: so a wild value changes no bits outside its windows.
INLINE void repair(const Arrays& arrays, const Parameters& p, Index number) {
    const auto x_at = [&](Index at) { return activated(arrays.x.get<float>(at), arrays.grad.data, at, p); };
    const auto window_at = [&](Index at) {
        auto state = WIDE::State::identity();
        for_each_in_window(p, p.taps, at, [&](Index tap) { state = p.wide.add(state, x_at(tap)); });
        return state;
    };
    QUICK::Watch watch;
#if GRADIENT
    WIDE::State own, last_own, all_shared = WIDE::State::identity();
    for_each_in_window(p, p.mirrored, number, [&](Index at) {
        const float grad = arrays.grad.get<float>(at);
        all_shared = all_shared.join(p.wide.shared(x_at(at), grad, window_at(at), last_own, watch));
        if (at == number) own = last_own;
    });
    const auto result = p.wide.gradient(x_at(number), own, all_shared, watch);
#else
    const auto result = p.wide.result(x_at(number), window_at(number), watch);
#endif
    // With slack, since these values have rounded differently.
    if (!p.quick.trusts(watch, 2) || !is_finite(arrays.out.get<float>(number))) arrays.out.set(number, result);
}

KERNEL small_window(const void* x, const void* grad, void* out, BY_VALUE Parameters p) {
    const Arrays arrays{{x, p.x}, {grad, p.grad}, {out, p.out}};
    if (!BOX && thread_number() >= Index(p.threads)) return;
    const Run run(p);
    auto values = run.load<HALO>(arrays.x, run.start, run.step());
    if (ACTIVATES && (WHOLE || !ADJACENT)) {  // then the run has one line, and the bias is another
        if (p.activation.has_bias) {
            auto biases = run.load<HALO>(arrays.grad, run.position, 1);
            values.for_each([&](int k) { values[k] += biases[k]; });
        }
        if (p.activation.narrow_slope == 0) values.for_each([&](int k) { values[k] = extreme<true>(values[k], 0.f); });
        else values.for_each([&](int k) { values[k] = p.activation(values[k]); });
    } else if (ACTIVATES) {
        values.for_each([&](int k) { values[k] = activated(values[k], grad, greater<Index>(run.start + k, 0), p); });
    }
#if GRADIENT
    auto grads = run.load<SHARED_HALO>(arrays.grad, run.start, run.step());
#endif
    Slots<SHARED_HALO, QUICK::State> states;
    states.for_each([&](int k) {
        states[k] = p.quick.of(values[k]);
        for_each_tap(run, k, p.taps, [&](int tap) { states[k] = p.quick.add(states[k], values[tap]); });
    });
    join_columns(run, p.taps, states);

    QUICK::Watch watch;
    Pack<float, RUN> results;
#if GRADIENT
    Slots<SHARED_HALO, QUICK::State> own, shared;
    states.for_each([&](int k) {
        if (!run.holds(k)) states[k] = p.quick.of(1);  // any tame one will do, since the gradient there is zero
        shared[k] = p.quick.shared(values[k], grads[k], states[k], own[k], watch);
    });
    Slots<0, QUICK::State> all_shared;
    all_shared.for_each([&](int k) {
        all_shared[k] = shared[k];
        for_each_tap(run, k, p.mirrored, [&](int tap) { all_shared[k] = all_shared[k].join(shared[tap]); });
    });
    join_columns(run, p.mirrored, all_shared);
    unrolled(RUN, [&](int k) { results[k] = p.quick.gradient(values[k], own[k], all_shared[k], watch); });
#else
    unrolled(RUN, [&](int k) { results[k] = p.quick.result(values[k], states[k], watch); });
#endif
    bool is_suspect = !p.quick.trusts(watch);
    if (BOX && GRADIENT) is_suspect = __syncthreads_or(is_suspect);  // the terms came from other threads too
    const int end = computed_here(is_suspect ? run.end() : 0);
    run.store(arrays.out, results);
#pragma unroll 1
    for (int k = run.first(); k < end; k++) repair(arrays, p, run.start + k * run.step());
}
