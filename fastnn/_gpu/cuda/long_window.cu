// The steps that long_window.py takes on a box of states in scratch, with a thread for each. They work in WIDE alone.
#include "window.cuh"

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
    WIDE::Watch unread;
    if (p.step == Step::STATES) {
        states[index] = p.wide.of(x);
    } else if constexpr (GRADIENT) {
        State own;
        const State shared = p.wide.shared(x, arrays.rounded(arrays.grad.get<T>(number)), states[index], own, unread);
        if (p.step == Step::SHARED_TERMS) states[index] = shared;
        else arrays.out.set(number, p.wide.gradient(x, own, all_shared[index], unread));
    } else {
        arrays.out.set(number, p.wide.result(x, states[index], unread));
    }
}

// A pass sees a box as (lines, places, columns). Its source is a piece with other places, but the same lines.
struct Pass {
    int volume, source_places, block;
    Divisor places, columns;
    int low, high;  // the first place's window, in the source
    bool is_first;  // of the pieces

    INLINE Line<State> line_of(int index, State* source, State* blocks, int& place) const {
        const int stride = columns.value, column = columns.peel(index);
        place = places.peel(index);
        const int start = index * source_places * stride + column;
        return {source + start, blocks + start, stride, source_places};
    }
};

// Makes the next larger blocks than `block`.
KERNEL join_blocks(State* source, State* blocks, BY_VALUE Pass p) {
    int place;
    if (thread_number() < p.volume) {
        const auto line = p.line_of(thread_number(), source, blocks, place);
        line.join_block(place, p.block);
    }
}

// Joins what the source has of each window to its total.
KERNEL join_piece(State* source, State* blocks, State* totals, BY_VALUE Pass p) {
    const int index = thread_number();
    if (index >= p.volume) return;
    int place;
    const auto line = p.line_of(index, source, blocks, place);
    const State part = line.window(place + p.low, place + p.high, p.block);
    totals[index] = p.is_first ? part : totals[index].join(part);
}
