// Windows on any axes, in one launch. A block takes a tile. It holds the states of the tile and its halo (together, the
// box) in shared memory, and joins the windows there, in one pass for each axis.
//
// The box is a table, with a row for each position on the main axis and a column for each on all the others. A thread
// reads and writes the arrays in one column, so it finds its coordinates once. Beyond the array the box has the
// identity, so a pass needs no coordinates at all. It leaves a window's total where the window starts. So each round
// of passes moves the contents towards the corner, and what a slot stands for depends on the rounds still to go.
#include "window.cuh"

constexpr int RESIDENT_BLOCKS = STRIDED || sizeof(Index) > 4 ? 1 : sizeof(QUICK::State) > 4 ? 3 : GRADIENT ? 4 : 6;
constexpr int MOST_AXES = 8, BATCH = 4, ROUNDS = GRADIENT ? 2 : 1;

struct WindowAxis {
    i64 length, stride;  // in the array
    int tile, before, after;
    Divisor inner_tiles, tiles, box, step;

    INLINE Index tile_start() const {
        int rest = inner_tiles.quotient(int(blockIdx.x));
        return tiles.peel(rest) * Index(tile);
    }
    // How far the halo reaches in all, and before the tile. A gradient's last round is mirrored.
    INLINE int halo(int to_go) const { return to_go * (before + after); }
    INLINE int lead(int to_go) const { return to_go == 1 ? (GRADIENT ? after : before) : halo(to_go) / 2; }
};

struct Parameters {
    Format x, grad, out;
    QUICK quick;
    WIDE wide;
    int rank, sharers;  // the threads of a column, which take its rows by turns
    int buffers, buffer_bytes;
    int wide_rows;               // WIDE's states are larger, so it takes a tile in parts
    int last_shift;              // by which the last round moves the contents
    i64 leads[3];                // of all axes together, in the array
    WindowAxis axes[MOST_AXES];  // the main one, and then from the innermost
};

struct Column {
    i64 number = 0;   // of its element at the start of the main axis, after the last round
    int outside = 0;  // a bit for each count of rounds to go: the column is beyond the array or the halo

    INLINE Column(const Parameters& p) {
#pragma unroll 1
        for (int a = 1, rest = threadIdx.x; a < p.rank; a++) {
            const WindowAxis& axis = p.axes[a];
            const int coordinate = axis.box.peel(rest);
            const Index position = axis.tile_start() + coordinate;
            number += i64(position) * Index(axis.stride);
            unrolled(ROUNDS + 1, [&](int to_go) {
                if (coordinate >= axis.tile + axis.halo(to_go)) outside |= 1 << to_go;
                if (!is_below<Index>(position - axis.lead(to_go), axis.length)) outside |= 1 << to_go;
            });
        }
    }
};

// A block's work, in one precision, on so many rows of its tile from the position `top`.
template <class Formula, int LOADS, int WINDOWS> struct Box {
    using T = typename Formula::Input;
    using State = typename Formula::State;
    static constexpr bool REPAIRS = same<Formula, WIDE>;

    const Formula& formula;
    const Arrays& arrays;
    const Parameters& p;
    const Column& column;
    Index top;
    int rows;
    State *states = buffer(0), *spare = buffer(1);

    INLINE State* buffer(int number) const { return (State*)(dynamic_shared_memory() + number * p.buffer_bytes); }

    // Calls body(slot, is_held, x, grad, out) for the thread's elements, with LOADS of them in flight at once.
    template <int TO_GO, class Body> INLINE void for_each_element(Body body) const {
        const WindowAxis& main = p.axes[0];
        const int columns = main.step.value, height = rows + main.halo(TO_GO), busy = p.sharers * columns;
        const bool is_outside = column.outside >> TO_GO & 1;
        if (threadIdx.x >= busy || (!TO_GO && is_outside)) return;
        const Index first = top - main.lead(TO_GO), stride = main.stride, step = p.sharers * stride;
        const int above = TO_GO ? greater<Index>(-first, 0) : 0, own_row = main.step.quotient(int(threadIdx.x));
        const int held = is_outside ? 0 : lesser<Index>(height, main.length - first) - above;
        const i64 number = column.number + i64(top + own_row) * stride - p.leads[TO_GO];
        Cursor x{arrays.x, number, step}, grad{arrays.grad, number, step}, out{arrays.out, number, step};
#pragma unroll 1
        for (int slot = threadIdx.x, row = own_row - above; slot < height * columns;) {
            Pack<T, LOADS> values, grads;
            unrolled(LOADS, [&](int k) {
                const bool is_held = is_below(row + k * p.sharers, held);
                values[k] = x.next<T>(is_held);
                if (GRADIENT && TO_GO == 1) grads[k] = arrays.rounded(grad.next<T>(is_held));
            });
            unrolled(LOADS, [&](int k) {
                body(slot, is_below(row, held), values[k], grads[k], out);
                slot += busy, row += p.sharers;
            });
        }
    }

    // Calls body(line, run) for so many runs on each line. Lines that lie end to end count as one.
    template <class Body> INLINE void for_each_run(const WindowAxis& axis, int runs, Body body) const {
#pragma unroll 1
        for (int task = threadIdx.x; task < runs * int(axis.step.value); task += THREADS) {
            int run = task;
            const int start = axis.step.peel(run);
            body(Line<State>{states + start, buffer(p.buffers - 1) + start, int(axis.step.value)}, start, run);
        }
        __syncthreads();
    }

    INLINE void join_windows(int to_go) {
        const int slots = (rows + p.axes[0].halo(to_go)) * int(p.axes[0].step.value);
        __syncthreads();
#pragma unroll 1
        for (int a = 0; a < p.rank; a++) {
            const WindowAxis& axis = p.axes[a];
            const int taps = axis.halo(1) + 1, step = axis.step.value, positions = axis.step.quotient(slots);
            if (taps == 1) continue;
            int size = 1;
            for (int count = positions + taps - 1; taps > DIRECT_TAPS * size; size *= RADIX)
                for_each_run(axis, count /= RADIX,
                             [&](Line<State> line, int, int run) { line.make_subtotal(run, size); });
            for_each_run(axis, (positions + WINDOWS - 1) / WINDOWS, [&](Line<State> line, int start, int run) {
                const auto totals = line.template windows<WINDOWS>(run * WINDOWS, taps, size);
                State* total = spare + start + run * WINDOWS * step;
                unrolled(WINDOWS, [&](int k) { *total = totals[k], total += step; });
            });
            State* const totals = spare;
            spare = states, states = totals;
        }
    }

    // A value that QUICK cannot be trusted with becomes NaN. WIDE replaces only the results that are not finite, so a
    // wild value changes no bits outside its windows. Returns whether this thread has met any.
    INLINE bool compute() {
        bool has_suspects = false;
        State* const own = buffer(2);
        for_each_element<ROUNDS>([&](int slot, bool is_held, T x, T, Cursor&) {
            states[slot] = is_held || ignores_zeros<State> ? formula.of(x) : State::identity();
        });
        // x is read again for each round, from the cache, which is cheaper than a further buffer.
        if constexpr (GRADIENT) {
            join_windows(1);
            for_each_element<1>([&](int slot, bool is_held, T x, T grad, Cursor&) {
                typename Formula::Watch watch;
                const State shared = formula.shared(x, grad, states[slot], own[slot], watch);
                const bool is_suspect = !REPAIRS && !formula.trusts(watch);
                states[slot] = !is_held ? State::identity() : is_suspect ? formula.of(not_a_number<T>()) : shared;
                has_suspects |= is_held && is_suspect;
            });
        }
        join_windows(0);
        for_each_element<0>([&](int slot, bool is_held, T x, T, Cursor& out) {
            typename Formula::Watch watch;
            T result;
            if constexpr (GRADIENT)
                result = formula.gradient(x, own[is_held ? slot + p.last_shift : 0], states[slot], watch);
            else result = formula.result(x, states[slot], watch);
            const bool is_suspect = !REPAIRS && !GRADIENT && !formula.trusts(watch);
            const bool is_wanted = is_held && !(REPAIRS && is_finite(Cursor(out).next<T>(is_held)));
            out.put(is_wanted, is_suspect ? not_a_number<T>() : result);
            has_suspects |= is_held && is_suspect;
        });
        return has_suspects;
    }
};

KERNEL window(const void* x, const void* grad, void* out, BY_VALUE Parameters p) {
    const Arrays arrays{{x, p.x}, {grad, p.grad}, {out, p.out}};
    const Column column(p);
    const Index top = p.axes[0].tile_start();
    const int rows = lesser<Index>(p.axes[0].length - top, p.axes[0].tile);
    const bool has_suspects = Box<QUICK, BATCH, RUN>{p.quick, arrays, p, column, top, rows}.compute();
    if (!__syncthreads_or(has_suspects)) return;
#pragma unroll 1
    for (int row = 0; row < rows; row += p.wide_rows) {
        Box<WIDE, 1, 1>{p.wide, arrays, p, column, top + row, lesser(rows - row, p.wide_rows)}.compute();
        __syncthreads();
    }
}
