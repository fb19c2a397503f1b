// The steps that long_window.py takes on a box of states in scratch, with a thread for each. They work in WIDE alone.
#include "window.cuh"
#ifdef FORMULA
#include "moving.cuh"
#endif

constexpr int RESIDENT_BLOCKS = 1, MOST_AXES = 64;

using T = WIDE::Input;
using State = WIDE::State;

enum class Step : i64 { STATES, SHARED_TERMS, RESULTS };

struct BoxStep {
    Format x, grad, out;
    WIDE wide;
    Step step;
    int volume;
    Axes<MOST_AXES> box;
};

// `corner` is the number of the box's first element. Only a gradient's results read `all_shared`.
KERNEL apply(const void* x_data, const void* grad, void* out, State* states, const State* all_shared, i64 corner,
             BY_VALUE BoxStep p) {
    const Arrays arrays{{x_data, p.x}, {grad, p.grad}, {out, p.out}};
    const int index = thread_number();
    if (index >= p.volume) return;
    const i64 number = corner + p.box.offset(index);
    const T x = arrays.x.get<T>(number);
    if (p.step == Step::STATES) {
        states[index] = p.wide.of(x);
        return;
    }
    WIDE::Watch unread;
#if GRADIENT
    State own;
    const State shared = p.wide.shared(x, arrays.rounded(arrays.grad.get<T>(number)), states[index], own, unread);
    if (p.step == Step::SHARED_TERMS) states[index] = shared;
    else arrays.out.set(number, p.wide.gradient(x, own, all_shared[index], unread));
#else
    arrays.out.set(number, p.wide.result(x, states[index], unread));
#endif
}

// A pass sees a box as (lines, positions, columns). It reads a piece with other positions, but the same lines and
// columns.
struct Pass {
    int volume, piece_positions, largest;  // of the subtotals that there are
    Divisor positions, columns;
    int low, high;  // the first position's window, in the piece
    bool is_first;  // of the pieces
};

// Without totals, it makes the piece's next larger subtotals. With them, it joins the piece's part of each window.
template <bool HAS_TOTALS> INLINE void pass(State* piece, State* subtotals, State* totals, const Pass& p) {
    int rest = thread_number();
    if (rest >= p.volume) return;
    const int stride = p.columns.value, column = p.columns.peel(rest), position = p.positions.peel(rest);
    const int start = rest * p.piece_positions * stride + column;
    const Line<State> line{piece + start, subtotals + start, stride};
    if (!HAS_TOTALS) {
        if (position < p.piece_positions / (p.largest * RADIX)) line.make_subtotal(position, p.largest);
        return;
    }
    const auto within = [&](int offset) { return clamped(position + offset, 0, p.piece_positions); };
    const State part = line.window(within(p.low), within(p.high), p.largest);
    totals[thread_number()] = p.is_first ? part : totals[thread_number()].join(part);
}

KERNEL make_subtotals(State* piece, State* subtotals, BY_VALUE Pass p) { pass<false>(piece, subtotals, nullptr, p); }
KERNEL join_piece(State* piece, State* subtotals, State* out, BY_VALUE Pass p) { pass<true>(piece, subtotals, out, p); }
