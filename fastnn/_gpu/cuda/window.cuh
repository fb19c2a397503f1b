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

constexpr int DIRECT_TAPS = 32, RADIX = 7;

// Whether 0 <= value < end, in one comparison.
template <class I> INLINE bool is_below(I value, I end) { return UInt<I>(value) < UInt<I>(end); }

struct Arrays {
    Array<ELEMENT> x, grad, out;

    // A gradient is first converted to the result's type.
    template <class T> INLINE T rounded(T value) const {
        return same<ELEMENT, Any> ? rounded_to(out.format.type, value) : value;
    }
};

// Goes over an array in steps. Each address takes one instruction, as long as the compiler cannot see their pattern.
struct Cursor {
    Array<ELEMENT> array;
    i64 number;  // which may start far outside
    Index step;
    ELEMENT* item = STRIDED ? nullptr : computed_here((ELEMENT*)array.data + number);

    // The next element, or zero if it is not wanted.
    template <class T> INLINE T next(bool is_wanted) {
        const T value = is_wanted ? here().template get<T>(STRIDED ? number : 0) : 0;
        return advance(), value;
    }
    template <class T> INLINE void put(bool is_wanted, T value) {
        if (is_wanted) here().set(STRIDED ? number : 0, value);
        advance();
    }
    INLINE Array<ELEMENT> here() const { return {STRIDED ? array.data : computed_here(item), array.format}; }
    INLINE void advance() {
        if (STRIDED) number += step;
        else item = computed_here(item + (sizeof(Index) == 4 ? computed_here(int(step)) : step));
    }
};

// States along one axis. A window of more than DIRECT_TAPS is made of aligned subtotals of 7, 49, ... of them, so that
// its time and error grow with the logarithm of its size, and nothing is subtracted. 5 to 120 is 5 and 6, then six
// subtotals of 7, one of 49, three of 7, and 119 and 120. An odd radix spreads a warp over all the banks.
template <class State> struct Line {
    State *states, *subtotals;
    int stride;

    // The subtotals of all sizes fit one buffer.
    INLINE State& subtotal(int number, int size) const {
        return size == 1 ? states[number * stride] : subtotals[(number * size + size / RADIX) * stride];
    }

    // Joins the subtotals of one size with the numbers from `low` to `high` - 1.
    INLINE State join(State total, int low, int high, int size) const {
        const State* next = &subtotal(low, size);
        const int step = size * stride;
#pragma unroll 1
        for (; low + 4 <= high; low += 4, next += 4 * step)
            total = total.join(next[0].join(next[step]).join(next[2 * step].join(next[3 * step])));
#pragma unroll 1
        for (; low < high; low++, next += step) total = total.join(*next);
        return total;
    }

    // Of RADIX parts of this size.
    INLINE void make_subtotal(int number, int part) const {
        subtotal(number, part * RADIX) = join(State::identity(), number * RADIX, (number + 1) * RADIX, part);
    }

    // Of the positions from `low` to `high` - 1.
    INLINE State window(int low, int high, int largest) const {
        State total = State::identity();
#pragma unroll 1
        for (int size = 1; size < largest; size *= RADIX) {
            const int first = lesser((low + RADIX - 1) / RADIX * RADIX, high);
            const int end = greater(high / RADIX * RADIX, first);
            total = join(join(total, low, first, size), end, high, size);
            low = first / RADIX, high = end / RADIX;
        }
        return join(total, low, high, largest);
    }

    // N windows, from `low`, `low` + 1, ... Long ones all hold one middle, and each adds a suffix of what lies before
    // that and a prefix of what follows: three joins for each, whatever the size (van Herk; Gil and Werman).
    template <int N> INLINE Pack<State, N> windows(int low, int taps, int largest) const {
        Pack<State, 2 * N> terms;
        Pack<State, N> totals;
        const State* next = states + low * stride;
        unrolled(N - 1, [&](int k) { totals[k] = terms[k] = *next, next += stride; });
        if (taps < N) {
            UNROLL for (int tap = 0; tap < N - 1; tap++) {
                if (tap == taps) break;
                terms[N - 1 + tap] = *next, next += stride;
                unrolled(N, [&](int k) { totals[k] = tap ? totals[k].join(terms[k + tap]) : terms[k]; });
            }
            return totals;
        }
        totals[N - 1] = window(low + N - 1, low + taps, largest);
        UNROLL for (int k = N - 2; k >= 0; k--) totals[k] = terms[k].join(totals[k + 1]);
        next = states + (low + taps) * stride;
        State prefix;
        UNROLL for (int k = 1; k < N; k++, next += stride) {
            prefix = k == 1 ? *next : prefix.join(*next);
            totals[k] = totals[k].join(prefix);
        }
        return totals;
    }
};
