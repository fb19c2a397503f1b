// PyTorch's fractional max pooling, whose windows have one size but are placed anew in every plane.
// An array is (samples, depth, height, width, lanes), and each sample and lane is one plane.
#include "elements.cuh"

struct Geometry {
    i64 size;  // of the array that is written
    Divisor lanes;
    struct {
        Divisor written;  // the length or the count
        i64 length, count, window, first_start;
    } axis[3];
};

// An element of the array that is written.
struct Place {
    const Geometry& g;
    const int* starts;
    i64 sample, lane;
    int index[3];

    INLINE Place(const Geometry& g, const int* all_starts, i64 element) : g(g), sample(element) {
        lane = g.lanes.peel(sample);
        for_each_item<3>([&](int a) { index[2 - a] = g.axis[2 - a].written.peel(sample); });
        starts = all_starts + (sample * g.lanes.value + lane) * (g.axis[2].first_start + g.axis[2].count);
    }
    // Bounded, since rounding in bfloat16 can put a window outside its plane.
    INLINE int start(int a, int i) const {
        return greater(lesser<int>(starts[g.axis[a].first_start + i], g.axis[a].length - g.axis[a].window), 0);
    }
    INLINE i64 flat(i64 t, i64 h, i64 w) const { return (t * g.axis[1].length + h) * g.axis[2].length + w; }
};

KERNEL plane_max(INPUT(x), const int* starts, i64* indices, OUTPUT(out), BY_VALUE Geometry g) {
    ARRAY(ELEMENT, x);
    ARRAY(ELEMENT, out);
    for (i64 element = thread_number(); element < g.size; element += thread_count()) {
        const Place at(g, starts, element);
        const i64 corner = at.flat(at.start(0, at.index[0]), at.start(1, at.index[1]), at.start(2, at.index[2]));
        const auto value_at = [&](i64 index) {
            return x.get<WORK>((at.sample * at.flat(g.axis[0].length, 0, 0) + index) * g.lanes.value + at.lane);
        };
        i64 best_index = corner;
        WORK best = value_at(corner);
        for (int t = 0; t < g.axis[0].window; t++)
            for (int h = 0; h < g.axis[1].window; h++)
                for (int w = 0; w < g.axis[2].window; w++) {
                    const WORK value = value_at(corner + at.flat(t, h, w));
                    if (value > best || value != value) best = value, best_index = corner + at.flat(t, h, w);
                }
        indices[element] = best_index;
        out.set(element, best);
    }
}

// Starts never fall, so the windows that hold a position are adjacent, and bisection finds the first.
KERNEL plane_max_grad(INPUT(grad), const int* starts, const i64* indices, OUTPUT(out), BY_VALUE Geometry g) {
    ARRAY(ELEMENT, grad);
    ARRAY(ELEMENT, out);
    for (i64 element = thread_number(); element < g.size; element += thread_count()) {
        const Place at(g, starts, element);
        int first[3], end[3];
        for_each_item<3>([&](int a) {
            int low = 0, high = g.axis[a].count;
            while (low < high) {
                const int middle = low + (high - low) / 2;
                if (at.start(a, middle) + g.axis[a].window > at.index[a]) high = middle;
                else low = middle + 1;
            }
            for (first[a] = end[a] = low; end[a] < g.axis[a].count && at.start(a, end[a]) <= at.index[a];) end[a]++;
        });
        WORK total = 0;
        for (int t = first[0]; t < end[0]; t++)
            for (int h = first[1]; h < end[1]; h++)
                for (int w = first[2]; w < end[2]; w++) {
                    const i64 window =
                        (((at.sample * g.axis[0].count + t) * g.axis[1].count + h) * g.axis[2].count + w) *
                            g.lanes.value +
                        at.lane;
                    if (indices[window] == at.flat(at.index[0], at.index[1], at.index[2]))
                        total += grad.get<WORK>(window);
                }
        out.set(element, total);
    }
}
