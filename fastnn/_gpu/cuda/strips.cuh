// How the threads of small_pool.cu share an array of (planes, rows, columns, inner).
//
// A thread walks down one column of a strip, which is a few rows of cells. It works on the lanes of a pack at once:
// with ADJACENT, neighbours along `inner`, and otherwise the same element of as many planes, which lie far apart.
#pragma once

#include "cells.cuh"

constexpr int MOST_LANES = 8, MOST_STRIP_CELLS = 6;

template <class T> using Lanes = Aligned<T, PACK>;

// Of the full arrays, or of the pooled ones. An offset is that of the first lane.
struct Shape {
    Divisor columns;
    i64 row_size, plane_size, lane_steps[MOST_LANES];

    // Calls body(lane, its offset). Left to itself, the compiler keeps each one's address in registers of its own.
    template <class Body> INLINE void for_each_lane(Index offset, Body body) const {
        unrolled(PACK, [&](int i) {
            body(i, offset);
            offset += ADJACENT ? 1 : Index(lane_steps[i]);
            if constexpr (same<Index, int>) offset = computed_here(offset);
        });
    }
    template <class E> INLINE Lanes<E> load(Array<E> array, Index offset) const {
        Lanes<E> values;
        if (ADJACENT) values = {array.template load_whole<E>(offset)};
        else for_each_lane(offset, [&](int i, Index at) { values[i] = array.template get<E>(at); });
        return values;
    }
    template <class E, class T> INLINE void store(Array<E> array, Index offset, const Pack<T, PACK>& results) const {
        const auto values = convert_pack<E>(results);
        if (ADJACENT) array.store_whole(offset, values);
        else for_each_lane(offset, [&](int i, Index at) { array.set(at, values[i]); });
    }
};

// Threads are numbered by (plane, strip, layer, column, depth).
struct Strips {
    PooledAxis rows, columns;
    Shape full, pooled;
    i64 inner, threads;        // the latter for all columns of cells
    Divisor depth, layers;     // `inner` is cut in layers, each so many threads deep
    Divisor count;             // of the strips in a plane
    int cells, block_threads;  // in a strip; those that a block takes

    INLINE Index block_start(Index block) const { return lesser<Index>(block * block_threads, threads); }
};

// A thread's place. Beyond the end of the last layer, threads repeat a neighbour's work.
struct Site {
    const Strips& strips;
    int column, first_cell, end_cell;
    Index depth, band, plane, within;  // `band` numbers all that comes before the column

    INLINE Site(const Strips& strips, const Shape& shape, Index number) : strips(strips) {
        constexpr int STEP = ADJACENT ? PACK : 1;
        depth = strips.depth.peel(number), column = shape.columns.peel(number), band = number;
        const Index layer = GRADIENT ? strips.layers.peel(number) : 0;
        within = lesser<Index>((layer * Index(strips.depth.value) + depth) * STEP, Index(strips.inner) - STEP);
        first_cell = strips.count.peel(number) * strips.cells;
        end_cell = lesser(first_cell + strips.cells, strips.rows.cells);
        plane = number;
    }
    INLINE Index offset(const Shape& shape, int row, int column) const {
        return plane * Index(shape.plane_size) + row * Index(shape.row_size) + column * Index(strips.inner) + within;
    }
};
