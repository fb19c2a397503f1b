// The way back from the cells to the pixels, in the epilogue's gradient. HOLDERS cells along each axis can hold a
// pixel: 2 if they overlap, and 0 without pooling.
#pragma once

#include "block.cuh"

constexpr int TAPS = greater(HOLDERS, 1);

struct Routes {
    Layout grad, winners, dx;
    PooledAxis rows, columns;
    Divisor height, width;
};

struct Arrays {
    const Routes& routes;
    Input input;
    Pixels<GRAD> grad;
    Pixels<WINNERS> winners;
    Pixels<ELEMENT> dx;
    Cells rows, columns;

    // It is first converted to the result's type.
    template <int N> INLINE Pack<Real, N> grads(Index cell, int channel, int columns_on = 0) const {
        return convert_pack<Real>(grad.load<ELEMENT, N>(cell, channel, input.steps.channels, columns_on));
    }

    // Counted through all images: the last row of cells that holds a pixel, or the pixel so many rows above it.
    INLINE Index row_of_cells(Index pixel, int above) const {
        Index image = routes.width.quotient(pixel);
        const int row = routes.height.peel(image);
        return image * routes.rows.cells + rows.last_holding(greater(row - above, 0));
    }
};

// TAPS neighbouring cells along one axis, and a position's place in each, or -1.
struct Holders {
    int first, places[TAPS], widths[TAPS];

    INLINE Holders(const Cells& cells, int position, int least) {
        first = greater(cells.last_holding(position) - (TAPS - 1), least);
        unrolled(TAPS, [&](int n) {
            const bool exists = unsigned(first + n) < cells.axis.cells;
            const int cell = exists ? first + n : 0, place = position - cells.start(cell);
            widths[n] = cells.width(cell);
            places[n] = exists && unsigned(place) < widths[n] ? place : -1;
        });
    }
};

template <int N, class Place> struct Cell {
    Pack<Real, N> grads;
    Pack<Place, N> winners;
};

// A pixel looks at TAPS x TAPS cells, which end with its own row of them. `cell` is the number of the first in that
// row.
struct Pixel {
    Index x, dx, cell, grad, winners;  // the others are offsets
    Index places[TAPS][TAPS];          // the winners that mean this pixel

    INLINE Pixel(const Arrays& arrays, Index number) : cell(number) {
        const Routes& p = arrays.routes;
        x = arrays.input.steps.x.offset(number), dx = p.dx.offset(number);
        if (HOLDERS) {
            const Holders across(arrays.columns, p.width.peel(number), 0);
            const Holders down(arrays.rows, p.height.peel(number), -1);
            cell = (number * p.rows.cells + down.first + TAPS - 1) * p.columns.cells + across.first;
            unrolled(TAPS * TAPS, [&](int n) {
                const Index row = down.places[n / TAPS], column = across.places[n % TAPS];
                places[n / TAPS][n % TAPS] = row < 0 || column < 0 ? -1 : row * across.widths[n % TAPS] + column;
            });
        }
        grad = p.grad.offset(cell), winners = HOLDERS ? p.winners.offset(cell) : 0;
    }

    // To the same place in a later image.
    INLINE void sweep(const Arrays& arrays) {
        x += arrays.input.steps.x.sweep, dx += arrays.routes.dx.sweep;
        grad += arrays.routes.grad.sweep, winners += arrays.routes.winners.sweep;
    }

    // What its cells give it, added in their index order.
    template <int N, class CellAt> INLINE Pack<Real, N> routed(CellAt cell_at) const {
        Pack<Real, N> totals{};
        unrolled(TAPS, [&](int row) {
            if (row < TAPS - 1 && places[row][0] < 0 && places[row][TAPS - 1] < 0) return;
            unrolled(TAPS, [&](int column) {
                const auto cell = cell_at(TAPS - 1 - row, column);
                unrolled(N, [&](int i) {
                    if (cell.winners[i] != places[row][column] || cell.winners[i] < 0) return;
                    totals[i] = row || column ? totals[i] + cell.grads[i] : cell.grads[i];
                });
            });
        });
        return totals;
    }

    template <int N> INLINE Pack<Real, N> routed(const Arrays& arrays, int channel) const {
        using Place = Either<same<WINNERS, u8>, u8, i64>;
        if (!HOLDERS) return arrays.grads<N>(grad, channel);
        return routed<N>([&](int up, int column) {
            const Index own = winners - up * arrays.routes.winners.row;
            return Cell<N, Place>{arrays.grads<N>(grad - up * arrays.routes.grad.row, channel, column),
                                  arrays.winners.load<Place, N>(own, channel, arrays.input.steps.channels, column)};
        });
    }
};
