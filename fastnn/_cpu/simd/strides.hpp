// Where an array's elements lie, when they are numbered in C order.
#pragma once

#include <cstdint>

namespace fastnn {

constexpr int MAX_RANK = 65;  // NumPy's limit, and one for the parts of a complex number

// The axes, innermost first, and merged where their steps allow.
struct Strides {
    int rank = 1;
    int swapped = 0;                                         // the size of a number whose bytes are in the other order
    int64_t length[MAX_RANK] = {1, 1}, step[MAX_RANK] = {};  // steps are in bytes

    void clear(int64_t itemsize) { rank = 1, length[0] = length[1] = 1, step[0] = step[1] = itemsize; }

    void add_outer(int64_t new_length, int64_t new_step) {
        if (new_length == 1) return;
        if (new_step == length[rank - 1] * step[rank - 1]) return void(length[rank - 1] *= new_length);
        rank += length[rank - 1] > 1;
        length[rank - 1] = new_length, step[rank - 1] = new_step;
    }

    // The outermost axis has no end.
    int64_t position_of(int64_t number) const {
        int64_t position = 0;
        for (int axis = 0; axis < rank - 1; number /= length[axis++]) position += number % length[axis] * step[axis];
        return position + number * step[rank - 1];
    }
};

}  // namespace fastnn
