// The cells of one pooled axis, from the tables that _gpu/tables.py keeps on the device.
#pragma once

#include "channels.cuh"
#include "extremes.hpp"
#include "sums.hpp"

struct PooledAxis {
    int length, cells, overlap;
    int starts, last_cells;  // where these two begin in the tables
};

struct Cells {
    const PooledAxis& axis;
    const int* tables;

    INLINE int start(int cell) const { return tables[axis.starts + cell]; }
    INLINE int width(int cell) const {
        return lesser((tables + (axis.starts + cell))[1] + axis.overlap, axis.length) - start(cell);
    }
    // One cell holds a position, or two that overlap there.
    INLINE int first_holding(int position) const { return last_holding(greater(position - axis.overlap, 0)); }
    INLINE int last_holding(int position) const { return tables[axis.last_cells + position]; }
};
