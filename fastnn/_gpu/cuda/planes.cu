// PyTorch's fractional max pooling, whose windows have one size but are placed anew in every plane.
// An array is (samples, depth, height, width, lanes), and each sample and lane is one plane.
#include "elements.cuh"

constexpr int RESIDENT_BLOCKS = 1;

struct Parameters {
    Format source, out;
    i64 size;  // of the array that is written
    Divisor lanes;
    struct {
        Divisor written;  // the length or the count
        i64 length, count, window, first_start;
    } axis[3];
};

// An element of the array that is written.
struct Place {
    const Parameters& p;
    const int* starts;
    i64 sample, lane;
    int index[3];

    INLINE Place(const Parameters& p, const int* all_starts, i64 element) : p(p), sample(element) {
        lane = p.lanes.peel(sample);
        for_each_item<3>([&](int a) { index[2 - a] = p.axis[2 - a].written.peel(sample); });
        starts = all_starts + (sample * p.lanes.value + lane) * (p.axis[2].first_start + p.axis[2].count);
    }
    // Bounded, since rounding in bfloat16 can put a window outside its plane.
    INLINE int start(int a, int i) const {
        return greater(lesser<int>(starts[p.axis[a].first_start + i], p.axis[a].length - p.axis[a].window), 0);
    }
    INLINE i64 flat(i64 t, i64 h, i64 w) const { return (t * p.axis[1].length + h) * p.axis[2].length + w; }
};

KERNEL plane_max(const void* source_data, const int* starts, i64* indices, void* out_data, BY_VALUE Parameters p) {
    ARRAY(source);
    ARRAY(out);
    for (i64 element = thread_number(); element < p.size; element += thread_count()) {
        const Place at(p, starts, element);
        const i64 corner = at.flat(at.start(0, at.index[0]), at.start(1, at.index[1]), at.start(2, at.index[2]));
        const auto value_at = [&](i64 index) {
            return source.get<WORK>((at.sample * at.flat(p.axis[0].length, 0, 0) + index) * p.lanes.value + at.lane);
        };
        i64 best_index = corner;
        WORK best = value_at(corner);
        for (int t = 0; t < p.axis[0].window; t++)
            for (int h = 0; h < p.axis[1].window; h++)
                for (int w = 0; w < p.axis[2].window; w++) {
                    const WORK value = value_at(corner + at.flat(t, h, w));
                    if (value > best || value != value) best = value, best_index = corner + at.flat(t, h, w);
                }
        indices[element] = best_index;
        out.set(element, best);
    }
}

// Starts never fall, so the windows that hold a position are adjacent, and bisection finds the first.
KERNEL plane_max_grad(const void* source_data, const int* starts, const i64* indices, void* out_data,
                      BY_VALUE Parameters p) {
    ARRAY(source);
    ARRAY(out);
    for (i64 element = thread_number(); element < p.size; element += thread_count()) {
        const Place at(p, starts, element);
        int first[3], end[3];
        for_each_item<3>([&](int a) {
            int low = 0, high = p.axis[a].count;
            while (low < high) {
                const int middle = low + (high - low) / 2;
                if (at.start(a, middle) + p.axis[a].window > at.index[a]) high = middle;
                else low = middle + 1;
            }
            for (first[a] = end[a] = low; end[a] < p.axis[a].count && at.start(a, end[a]) <= at.index[a];) end[a]++;
        });
        WORK total = 0;
        for (int t = first[0]; t < end[0]; t++)
            for (int h = first[1]; h < end[1]; h++)
                for (int w = first[2]; w < end[2]; w++) {
                    const i64 window =
                        (((at.sample * p.axis[0].count + t) * p.axis[1].count + h) * p.axis[2].count + w) *
                            p.lanes.value +
                        at.lane;
                    if (indices[window] == at.flat(at.index[0], at.index[1], at.index[2]))
                        total += source.get<WORK>(window);
                }
        out.set(element, total);
    }
}
