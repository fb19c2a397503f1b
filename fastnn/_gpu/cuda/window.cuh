// What the window engine's kernels share. They move data, and leave the arithmetic to a formula, which has
//   Input, State                            the type that elements are read as, and an accumulator
//   of(x), add(state, x)                    the state of one element, and of one more
//   result(x, state, watch)                 from the state of x's window
//   shared(x, grad, state, own&, watch)     with GRADIENT instead: the terms for a second round, with mirrored windows
//   gradient(x, own, all_shared, watch)     and the result of that round
//   Watch, trusts(watch)                    a note of the values met, and whether its precision has the range for them
// A build has it in two precisions: QUICK, and WIDE for the rare values that this cannot be trusted with.
#pragma once

#include "lrn.cuh"

constexpr int DIRECT_TAPS = 16, RADIX = 8;

struct Arrays {
    Array<ELEMENT> x, grad, out;

    // A gradient is first converted to the result's type.
    template <class T> INLINE T rounded(T value) const {
        return same<ELEMENT, Any> ? rounded_to(out.format.type, value) : value;
    }
};

// States along one axis. A window of more than DIRECT_TAPS is made of aligned subtotals of 8, 64, ... of them, so that
// its time and error grow with the logarithm of its size, and nothing is subtracted. 5 to 150 is 5, 6, 7, then seven
// subtotals of 8, one of 64, two of 8, and 144 to 150.
template <class State> struct Line {
    State *states, *subtotals;
    int stride, length;

    // The subtotals of all sizes fit one buffer.
    INLINE State& subtotal(int start, int size) const {
        return size == 1 ? states[start * stride] : subtotals[(start + size / RADIX) * stride];
    }

    // Joins the subtotals of one size from `low` to `high` - 1.
    INLINE State join(State total, int low, int high, int size) const {
        const State* next = &subtotal(low, size);
#pragma unroll 1
        for (; low < high; low += size, next += size * stride) total = total.join(*next);
        return total;
    }

    // The subtotal of RADIX parts that starts at this position, if one does.
    INLINE void make_subtotal(int position, int part) const {
        const int size = part * RADIX;
        if (position & (size - 1) || position + size > length) return;
        subtotal(position, size) = join(State::identity(), position, position + size, part);
    }

    // Of the positions from `low` to `high` - 1 that the line has.
    INLINE State window(int low, int high, int largest) const {
        State total = State::identity();
        low = greater(low, 0), high = lesser(high, length);
        if (largest == 1) return join(total, low, high, 1);
        for (int size = 1; size < largest; size *= RADIX) {
            const int mask = -size * RADIX, first = lesser((low - mask - 1) & mask, high);
            const int end = greater(high & mask, first);
            total = join(join(total, low, first, size), end, high, size);
            low = first, high = end;
        }
        return join(total, low, high, largest);
    }
};
