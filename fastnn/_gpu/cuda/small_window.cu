// A window on one axis that reaches at most REACH elements to either side, for a formula in float32.
//
// A thread holds a run of RUN elements of that axis and its halo in registers. ADJACENT: the axis is the contiguous
// one. With ACTIVATES, x first goes through a bias, which stands in the gradient's place, and an activation.
#include "channels.cuh"
#include "window.cuh"

constexpr int SHARED_HALO = GRADIENT ? REACH : 0;  // of the elements whose windows are needed
constexpr int HALO = SHARED_HALO + REACH;
// More slots need more registers.
constexpr int WIDE_PACKS_BLOCKS = REACH > 2 ? 2 : 3, OTHER_BLOCKS = REACH > 2 ? 3 : ADJACENT ? 5 : 4;
constexpr int GRADIENT_BLOCKS = ADJACENT && PACK > 4 ? WIDE_PACKS_BLOCKS : OTHER_BLOCKS;
constexpr int RESIDENT_BLOCKS = STRIDED || sizeof(Index) > 4 ? 1 : GRADIENT ? GRADIENT_BLOCKS : 6;

// A window holds the element i + 1 before its own if its position is at least first[i], and the one i + 1 after if it
// is below end[i]. So one comparison serves both the reach and the ends of a line.
struct Taps {
    int before, after;
    Index first[REACH], end[REACH];
};

struct Parameters {
    Format x, grad, out;
    i64 size, threads;
    Taps taps, mirrored;
    Divisor length, inner, runs;  // of the axis, of all that follows it, and along it
    Index wrapped_halo;           // -SHARED_HALO modulo the length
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

// One pack of the flat array. Lines of any length may end within it, so each slot knows its position in its own.
struct AdjacentRun {
    const Parameters& p;
    Index start, positions[RUN + 2 * SHARED_HALO];

    INLINE AdjacentRun(const Parameters& p, Index thread) : p(p), start(thread * RUN) {
        Index rest = start + p.wrapped_halo, position = p.length.peel(rest);
        unrolled(RUN + 2 * SHARED_HALO, [&](int i) {
            positions[i] = position;
            if (++position == Index(p.length.value)) position = 0;
        });
    }
    INLINE Index step() const { return 1; }
    INLINE bool holds(int) const { return true; }
    INLINE bool joins_before(int k, int i, const Taps& taps) const {
        return positions[k + SHARED_HALO] >= taps.first[i];
    }
    INLINE bool joins_after(int k, int i, const Taps& taps) const { return positions[k + SHARED_HALO] < taps.end[i]; }
    INLINE int count() const { return lesser<Index>(p.size - start, RUN); }

    template <int MARGIN> INLINE Slots<MARGIN> load(const Array<ELEMENT>& array) const {
        constexpr int SIDE = (MARGIN + RUN - 1) / RUN * RUN;
        Slots<MARGIN> slots;
        const auto read = [&](auto pack_at) {
            unrolled(1 + 2 * SIDE / RUN, [&](int n) {
                const auto pack = pack_at(start + n * RUN - SIDE);
                unrolled(PACK, [&](int i) {
                    const int k = n * RUN - SIDE + i;
                    if (-MARGIN <= k && k < RUN + MARGIN) slots[k] = pack[i];
                });
            });
        };
        const auto read_part = [&](Index at) {
            return array.load<float>(greater<Index>(at, 0), at < 0 ? 0 : clamped<Index>(p.size - at, 0, RUN));
        };
        if (STRIDED || start < SIDE || start > Index(p.size) - RUN - SIDE) read(read_part);
        else read([&](Index at) { return array.load_whole<float>(at); });
        return slots;
    }
    INLINE void store(const Array<ELEMENT>& array, const Pack<float, RUN>& results) const {
        if (count() == RUN) array.store_whole(start, results);
        else array.store(start, results, count());
    }
};

// A piece of one line. Neighbouring threads have neighbouring lines, and slots beyond the ends hold zero.
struct SpacedRun {
    const Parameters& p;
    Index start, position;

    INLINE SpacedRun(const Parameters& p, Index thread) : p(p) {
        const Index line = p.inner.peel(thread);
        position = p.runs.peel(thread) * RUN;
        start = (thread * Index(p.length.value) + position) * step() + line;
    }
    INLINE Index step() const { return p.inner.value; }
    INLINE bool holds(int k) const { return k < 0 ? position >= -k : position < Index(p.length.value) - k; }
    INLINE bool joins(int k) const { return ignores_zeros<QUICK::State> || holds(k); }
    INLINE bool joins_before(int k, int i, const Taps& taps) const { return i < taps.before && joins(k - 1 - i); }
    INLINE bool joins_after(int k, int i, const Taps& taps) const { return i < taps.after && joins(k + 1 + i); }
    INLINE int count() const { return lesser<Index>(p.length.value - position, RUN); }

    template <int MARGIN> INLINE Slots<MARGIN> load(const Array<ELEMENT>& array) const {
        Slots<MARGIN> slots;
        // Beyond an end, that is read again: with no branch, all the loads are in flight at once.
        slots.for_each([&](int k) {
            const Index inside = k < 0 ? greater<Index>(k, -position)
                                 : k   ? lesser<Index>(k, p.length.value - 1 - position)
                                       : 0;
            const float value = array.get<float>(start + inside * step());
            slots[k] = inside == k ? value : 0;
        });
        return slots;
    }
    INLINE void store(const Array<ELEMENT>& array, const Pack<float, RUN>& results) const {
        unrolled(RUN, [&](int k) {
            if (holds(k)) array.set(start + k * step(), results[k]);
        });
    }
};

using Run = Either<ADJACENT, AdjacentRun, SpacedRun>;

// Calls add(slot) for the others in slot k's window.
template <class Add> INLINE void for_each_tap(const Run& run, int k, const Taps& taps, Add add) {
    unrolled(REACH, [&](int i) {
        if (run.joins_before(k, i, taps)) add(k - 1 - i);
        if (run.joins_after(k, i, taps)) add(k + 1 + i);
    });
}

INLINE float activated(float value, const void* bias, Index number, const Parameters& p) {
    return ACTIVATES ? p.activation(value + p.activation.bias_at<float>(bias, number)) : value;
}

// One result again, stored only where QUICK cannot be trusted: so a wild value changes no bits outside its windows.
INLINE void repair(const Arrays& arrays, const Parameters& p, Index number, Index step) {
    Index rest = p.inner.quotient(number);
    const Index position = p.length.peel(rest), room = p.length.value - 1 - position;
    const auto x_at = [&](int k) {
        return activated(arrays.x.get<float>(number + k * step), arrays.grad.data, number + k * step, p);
    };
    const auto window_at = [&](int k) {
        auto state = WIDE::State::identity();
#pragma unroll 1
        for (int tap = greater<Index>(k - p.taps.before, -position); tap <= lesser<Index>(k + p.taps.after, room);
             tap++)
            state = p.wide.add(state, x_at(tap));
        return state;
    };
    QUICK::Watch watch;
#if GRADIENT
    WIDE::State own, last_own, all_shared = WIDE::State::identity();
#pragma unroll 1
    for (int k = -lesser<Index>(p.taps.after, position); k <= lesser<Index>(p.taps.before, room); k++) {
        const float grad = arrays.grad.get<float>(number + k * step);
        all_shared = all_shared.join(p.wide.shared(x_at(k), grad, window_at(k), last_own, watch));
        if (k == 0) own = last_own;
    }
    const auto result = p.wide.gradient(x_at(0), own, all_shared, watch);
#else
    const auto result = p.wide.result(x_at(0), window_at(0), watch);
#endif
    // With slack, since these values have rounded differently.
    if (!p.quick.trusts(watch, 2) || !is_finite(arrays.out.get<float>(number))) arrays.out.set(number, result);
}

KERNEL small_window(const void* x, const void* grad, void* out, BY_VALUE Parameters p) {
    const Arrays arrays{{x, p.x}, {grad, p.grad}, {out, p.out}};
    if (thread_number() >= Index(p.threads)) return;
    const Run run(p, thread_number());
    auto values = run.load<HALO>(arrays.x);
    if (ACTIVATES)
        values.for_each([&](int k) {
            const Index number = run.holds(k) ? greater<Index>(run.start + k * run.step(), 0) : 0;
            const float value = activated(values[k], grad, number, p);  // under a branch, this would spill
            values[k] = run.holds(k) ? value : 0;
        });
    const auto window_at = [&](int k) {
        auto state = p.quick.of(values[k]);
        for_each_tap(run, k, p.taps, [&](int tap) { state = p.quick.add(state, values[tap]); });
        return state;
    };

    QUICK::Watch watch;
    Pack<float, RUN> results;
#if GRADIENT
    auto grads = run.load<SHARED_HALO>(arrays.grad);
    Slots<SHARED_HALO, QUICK::State> own, shared;
    grads.for_each([&](int k) {
        auto state = window_at(k);
        if (!run.holds(k)) state = p.quick.of(1);  // any tame one will do, since the gradient there is zero
        shared[k] = p.quick.shared(values[k], grads[k], state, own[k], watch);
    });
    unrolled(RUN, [&](int k) {
        auto all_shared = shared[k];
        for_each_tap(run, k, p.mirrored, [&](int tap) { all_shared = all_shared.join(shared[tap]); });
        results[k] = p.quick.gradient(values[k], own[k], all_shared, watch);
    });
#else
    unrolled(RUN, [&](int k) { results[k] = p.quick.result(values[k], window_at(k), watch); });
#endif
    const int suspects = computed_here(p.quick.trusts(watch) ? 0 : run.count());
    run.store(arrays.out, results);
#pragma unroll 1
    for (int k = 0; k < suspects; k++) repair(arrays, p, run.start + k * run.step(), run.step());
}
