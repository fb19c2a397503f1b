// Windows on any axes, in one launch. A block takes a tile. It holds the states of the tile and its halo (together, the
// box) in shared memory, and joins the windows there, in one pass for each axis.
#include "window.cuh"

constexpr int RESIDENT_BLOCKS = 1, MOST_AXES = 8;

struct WindowAxis {
    i64 length, stride;  // in the array
    int tile, before, after;
    Divisor tiles, box, box_stride;
};

struct Parameters {
    Format x, grad, out;
    QUICK quick;
    WIDE wide;
    int rank, volume, packs;  // of a box
    Divisor row_packs;
    WindowAxis axes[MOST_AXES];  // innermost first
};

// The box is pushed inside the array, so that all boxes have one shape and none needs padding.
struct Box {
    i64 corner;                            // the number of its first element
    int first[MOST_AXES], end[MOST_AXES];  // of the tile within it

    INLINE void locate(const Parameters& p, int tile) {
        corner = 0;
        for (int a = 0; a < p.rank; a++) {
            const WindowAxis& axis = p.axes[a];
            const i64 own = i64(axis.tiles.peel(tile)) * axis.tile, halo = axis.before + (GRADIENT ? axis.after : 0);
            const i64 start = clamped<i64>(own - halo, 0, axis.length - axis.box.value);
            corner += start * axis.stride;
            first[a] = own - start, end[a] = lesser(own + axis.tile, axis.length) - start;
        }
    }

    // Calls body(index in the box, number in the array, first, end) for this thread's packs of the box, or for their
    // items in the tile. Packs lie along the contiguous axis, so neighbouring threads touch neighbouring bytes.
    template <class Body> INLINE void for_each_pack(const Parameters& p, bool tile_only, Body body) const {
        for (int pack = threadIdx.x; pack < p.packs; pack += THREADS) {
            int row = pack;
            const int width = p.axes[0].box.value, column = p.row_packs.peel(row) * PACK, index = row * width + column;
            const int low = tile_only ? greater(first[0] - column, 0) : 0;
            const int high = lesser((tile_only ? end[0] : width) - column, PACK);
            i64 number = corner + column;
            bool is_wanted = low < high;
#pragma unroll 1
            for (int a = 1; a < p.rank; a++) {
                const int position = p.axes[a].box.peel(row);
                number += unsigned(position) * p.axes[a].stride;
                if (tile_only && (position < first[a] || position >= end[a])) is_wanted = false;
            }
            if (is_wanted) body(index, number, low, high);
        }
    }
};

// Windows are cut off at the box's faces, which only harms the halo's. The two buffers change places after each pass.
template <class State>
INLINE void join_windows(const Parameters& p, State*& states, State*& spare, State* subtotals, bool mirrored) {
    for (int a = 0; a < p.rank; a++) {
        const WindowAxis axis = p.axes[a];
        const int before = mirrored ? axis.after : axis.before, taps = axis.before + axis.after + 1;
        if (taps == 1) continue;
        const auto for_each_position = [&](auto body) {
            __syncthreads();
            for (int index = threadIdx.x; index < p.volume; index += THREADS) {
                int rest = axis.box_stride.quotient(index);
                const int position = axis.box.peel(rest), stride = axis.box_stride.value,
                          start = index - position * stride;
                body(Line<State>{states + start, subtotals + start, stride, int(axis.box.value)}, position,
                     spare[index]);
            }
        };
        int size = 1;
        for (; taps > DIRECT_TAPS * size; size *= RADIX)
            for_each_position([&](Line<State> line, int position, State&) { line.make_subtotal(position, size); });
        for_each_position([&](Line<State> line, int position, State& total) {
            total = line.window(position - before, position - before + taps, size);
        });
        State* const totals = spare;
        spare = states, states = totals;
    }
    __syncthreads();
}

// A result that QUICK cannot be trusted with comes out as NaN or inf. WIDE replaces only those, so that a wild value
// changes no bits outside its windows. Returns whether this thread has stored any.
template <class Formula>
INLINE bool compute(const Formula& formula, const Arrays& arrays, const Parameters& p, const Box& box) {
    using T = typename Formula::Input;
    using State = typename Formula::State;
    constexpr bool REPAIRS = same<Formula, WIDE>;
    State *states = (State*)dynamic_shared_memory(), *spare = states + p.volume, *own = spare + p.volume;
    State* const subtotals = GRADIENT ? own + p.volume : own;  // only there if a window needs them

    box.for_each_pack(p, false, [&](int index, i64 number, int, int end) {
        const auto x = arrays.x.load<T>(number, end);
        unrolled(PACK, [&](int i) {
            if (i < end) states[index + i] = formula.of(x[i]);
        });
    });
    join_windows(p, states, spare, subtotals, false);
    if constexpr (GRADIENT) {
        // x is read again, from the cache, which is cheaper than a further buffer.
        box.for_each_pack(p, false, [&](int index, i64 number, int, int end) {
            const auto x = arrays.x.load<T>(number, end), grad = arrays.grad.load<T>(number, end);
            unrolled(PACK, [&](int i) {
                if (i >= end) return;
                typename Formula::Watch watch;
                State& state = states[index + i];
                state = formula.shared(x[i], arrays.rounded(grad[i]), state, own[index + i], watch);
                if (!REPAIRS && !formula.trusts(watch)) state = formula.of(not_a_number<T>());
            });
        });
        join_windows(p, states, spare, subtotals, true);
    }
    bool has_suspects = false;
    box.for_each_pack(p, true, [&](int index, i64 number, int first, int end) {
        const auto x = arrays.x.load<T>(number, end, first);
        Pack<T, PACK> results = REPAIRS ? arrays.out.load<T>(number, end, first) : x;
        unrolled(PACK, [&](int i) {
            if (i < first || i >= end || (REPAIRS && is_finite(results[i]))) return;
            typename Formula::Watch watch;
            if constexpr (GRADIENT) results[i] = formula.gradient(x[i], own[index + i], states[index + i], watch);
            else results[i] = formula.result(x[i], states[index + i], watch);
            if (!REPAIRS && !formula.trusts(watch)) results[i] = not_a_number<T>();
            has_suspects |= !is_finite(results[i]);
        });
        arrays.out.store(number, results, end, first);
    });
    return has_suspects;
}

KERNEL window(const void* x, const void* grad, void* out, BY_VALUE Parameters p) {
    const Arrays arrays{{x, p.x}, {grad, p.grad}, {out, p.out}};
    __shared__ Box box;
    if (threadIdx.x == 0) box.locate(p, blockIdx.x);
    __syncthreads();
    if (__syncthreads_or(compute(p.quick, arrays, p, box))) compute(p.wide, arrays, p, box);
}
