// The maximum's gradient by vectors of positions, each of which asks the cells that hold it.
#pragma once

#include "pool_rows.hpp"

namespace fastnn {

// A line of positions along a pooled axis, with `inner` elements each, and the lines of cells that hold it.
struct Line {
    const int64_t* boundaries;  // from the first of those cells
    int64_t start, end, length, overlap, inner, cells;
    int holders;
    int64_t offsets[2], rows[2];  // where each of those lines starts, and which row of its cells this one is
};

// Each element adds the gradients of the cells that it has won. Needs an `inner` of a vector or more.
template <class T> void gather_line(T* to, const uint8_t* places, const T* grads, const Line line) {
    constexpr int L = lanes<T>;
    const int64_t inner = line.inner, *const boundaries = line.boundaries;
    with_constant<2>(line.holders, [&](auto holders) INLINED {
        for (int64_t position = line.start, cell = 0; position < line.end; position++, to += inner) {
            cell += boundaries[cell + 1] == position;
            const auto fill = [&](int sides) INLINED {
                int64_t starts[4];
                Mask<T> own[4];
                for (int k = 0; k < holders * sides; k++) {
                    const int64_t next = cell + 1 - sides + k % sides, first = boundaries[next];
                    const int64_t width = std::min(boundaries[next + 1] + line.overlap, line.length) - first;
                    starts[k] = line.offsets[k / sides] + next * inner;
                    own[k] = splat<Int<T>>(line.rows[k / sides] * width + position - first);
                }
                const auto put = [&](int64_t i) INLINED {
                    Vec<T> total{};
                    for (int k = 0; k < holders * sides; k++) {
                        const Mask<T> has_won = load_as<Int<T>>(places + starts[k] + i) == own[k];
                        total += (Vec<T>)(has_won & (Mask<T>)load(grads + starts[k] + i));
                    }
                    store(to + i, total);
                };
                int64_t i = 0;
                for (; i + 2 * L <= inner; i += 2 * L) {
                    prefetch_all(to + i, 2 * L, AHEAD);
                    prefetch_all(grads + starts[holders * sides - 1] + i, 2 * L, AHEAD);
                    prefetch(places + starts[holders * sides - 1] + i, AHEAD / 2);
                    put(i), put(i + L);
                }
                for (; i < inner; i += L) put(std::min(i, inner - L));  // the last overlaps the one before
            };
            if (line.overlap && cell && boundaries[cell] == position) fill(2);
            else fill(1);
        }
    });
}

// The same for whole rows of planes, with cells that are two floats wide and do not overlap. Here the line runs down a
// plane, and `inner` is a row. It reads up to a vector beyond the cells.
inline void gather_pairs(float* to, const uint8_t* places, const float* grads, const Line line, int64_t planes) {
    constexpr int L = lanes<float>;
    constexpr auto low = [](int lane) { return lane % 2 * L + lane / 2; };
    constexpr auto high = [](int lane) { return lane % 2 * L + (L + lane) / 2; };
    const int length = line.inner, columns = (length + 1) / 2;
    float* const end = to + planes * (line.end - line.start) * length;
    const auto put = [&](float* at, Vec<float> v) INLINED {
        if (end - at >= L) store(at, v);
        else if (at < end) store_first(at, v, end - at);
    };
    for (const int64_t* top = line.boundaries; to < end; top = top[1] < line.end ? top + 1 : line.boundaries) {
        for (int row = 0; row < top[1] - top[0]; row++, to += length)
            for (int i = 0; i < columns; i += L) {
                const Vec<int> widths = bound<false>(length - 2 * (lane_numbers<int>() + i), splat(2));
                const Vec<int> column = load_as<int>(places + i) - row * widths;
                const Vec<float> none{}, grad = none + load(grads + i);  // as any sum makes -0 into 0
                const Vec<float> even = column == 0 ? grad : none, odd = column == 1 ? grad : none;
                prefetch(grads + i, AHEAD), prefetch(places + i, AHEAD / 2), prefetch_all(to + 2 * i, 2 * L, AHEAD);
                put(to + 2 * i, shuffle(even, odd, low));
                put(to + 2 * i + L, shuffle(even, odd, high));
            }
        places += columns, grads += columns;
    }
}

// A cell for each of a vector of a line's elements. With an `inner` up to a vector, those cells lie within one too.
struct Holders {
    int element, cell;            // the first of each
    Vec<int> lane, place, width;  // the place is the element's in its cell's first row, or -1 if it has no cell
};
constexpr int LISTED_ELEMENTS = 256;

// For the elements from `first` to `end`: the cells that overlap them, and those that own them. The last vector starts
// early, to end with them.
inline void list_holders(Holders (*to)[2], const Line& line, int first, int end) {
    constexpr int L = lanes<int>, ROOM = LISTED_ELEMENTS + 4 * L;
    int cells[ROOM] = {}, places[ROOM] = {}, widths[ROOM] = {};  // of the owners, after a position that has none
    const int64_t* const boundaries = line.boundaries;
    const int inner = line.inner, earliest = std::max(std::min(first, end - L) / inner - 1, -int(line.start > 0));
    const int shift = (1 - earliest) * inner;
    int64_t position = line.start + earliest;
    int cell = std::upper_bound(boundaries + 1, boundaries + line.cells, position) - boundaries - 1;
    for (int i = inner, channel = 0; i < end + shift; i++) {
        cells[i] = cell * inner + channel, places[i] = position - boundaries[cell];
        widths[i] = std::min(boundaries[cell + 1] + line.overlap, line.length) - boundaries[cell];
        if (++channel == inner) channel = 0, cell += boundaries[cell + 1] == ++position;
    }
    for (; first < end; first += L, to++) {
        const int element = std::min(first, end - L), own = element + shift;
        const auto holders = [&](int i, Vec<int> place, Vec<int> width) INLINED {
            const int lowest = *std::min_element(cells + i, cells + i + L);
            return Holders{element, lowest, load(cells + i) - lowest, place, width};
        };
        const Vec<int> overlapping = zero_unless(load(places + own) == 0, load(widths + own - inner));
        (*to)[0] = holders(own - inner, overlapping - 1, overlapping);
        (*to)[1] = holders(own, load(places + own), load(widths + own));
    }
}

// A vector of columns, down a row of cells. `total` is what the cells above gave to its top; returns that for those
// below.
template <int SIDES>
INLINE Vec<float> gather_rows(float* to, i64 step, int height, const uint8_t* places, const float* grads,
                              const Holders* holders, Vec<float> total) {
    Vec<int> distance[SIDES];  // in places, from the element to the winner
    Vec<float> grad[SIDES];
    unrolled(SIDES, [&](int side) INLINED {
        const Holders& own = holders[side];
        distance[side] = permuted(load_as<int>(places + own.cell), own.lane) - own.place;
        grad[side] = permuted(load(grads + own.cell), own.lane);
    });
    for (int row = 0;; row++, total = Vec<float>{}) {
        unrolled(SIDES, [&](int side) INLINED {
            total += zero_unless(distance[side] == 0, grad[side]), distance[side] -= holders[side].width;
        });
        if (row == height) return total;
        store(to + row * step, total);
    }
}

// The same as gather_line for planes with an `inner` up to a vector, and lines of a vector or more. It takes a row
// of cells at a time, in strips of columns, and reads up to a vector beyond the cells.
template <int SIDES>
void gather_planes(float* to, const uint8_t* places, const float* grads, Line down, Line along, int planes) {
    constexpr int L = lanes<float>;
    const i64 length = (along.end - along.start) * along.inner, columns = along.cells * along.inner;
    const i64 rows_ahead = AHEAD / sizeof(float) / std::min<int>(length, LISTED_ELEMENTS);
    Holders holders[LISTED_ELEMENTS / L][2];
    Vec<float> overlaps[LISTED_ELEMENTS / L] = {};
    for (int first = 0; first < length; first += LISTED_ELEMENTS) {
        const int end = std::min<int>(length, first + LISTED_ELEMENTS), vectors = (end - first + L - 1) / L;
        list_holders(holders, along, first, end);
        float* row = to;
        for (i64 plane = 0, cell = 0; plane < planes; plane++)
            for (const int64_t* top = down.boundaries; *top < down.end; top++, cell += columns) {
                const i64 step = *top < down.start ? 0 : length;  // so the next cells overwrite a halo's rows
                const Mask<float> is_overlapped = splat(-int(SIDES > 1 && top > down.boundaries));
                with_taps<2>(top[1] - *top, [&](auto height) INLINED {
#pragma GCC unroll 1
                    for (int v = 0; v < vectors; v++) {
                        const Holders* const own = holders[v] + 2 - SIDES;
                        if (v % (64 / VECTOR_BYTES) == 0) {
                            prefetch(grads + cell + rows_ahead * columns + own->cell);
                            prefetch(places + cell + 2 * rows_ahead * columns + own->cell);
                            for (int k = 0; k < height; k++) prefetch(row + (rows_ahead + k) * length + own->element);
                        }
                        const Vec<float> above = zero_unless(is_overlapped, overlaps[v]);
                        const Vec<float> below = gather_rows<SIDES>(row + own->element, step, height, places + cell,
                                                                    grads + cell, own, above);
                        if (SIDES > 1) overlaps[v] = below;
                    }
                    row += height * step;
                });
            }
    }
}
inline void gather_planes(float* to, const uint8_t* places, const float* grads, Line down, Line along, int planes) {
    (along.overlap ? gather_planes<2> : gather_planes<1>)(to, places, grads, down, along, planes);
}

}  // namespace fastnn
