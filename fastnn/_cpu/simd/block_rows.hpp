// The activation and LRN as one step, which tiles/block.pxi puts before the pooling.
//
// A run is a piece of one channel's plane, or else one pixel's channels. A line is one such piece, or a few pixels. It
// goes through all the loops while it is in the first-level cache, and waits in rings for the planes in its window.
#pragma once

#include "lrn.hpp"
#include "power.hpp"
#include "route_rows.hpp"

namespace fastnn {

constexpr i64 WIDEST_WINDOW = 16, LINE_LENGTH = 800;

// Planes are numbered through all images. Pixels count from the tile's first, and are packed.
struct Runs {
    float* first;
    i64 step, number;  // of the first
    INLINE float* operator[](i64 run) const { return first + (run - number) * step; }
};

// at(line)[k] has the channels k after the line's: another plane's row, or the pixels' own from element k on.
struct Ring {
    float* rows[3 * WIDEST_WINDOW];
    i64 depth;
    float* const* at(i64 line) const { return rows + WIDEST_WINDOW + (line + WIDEST_WINDOW * depth) % depth; }
};

struct Block {
    using V = Vec<float>;
    static constexpr int L = lanes<float>;
    Activation activation;
    Lrn<float> lrn;
    int before, after;

    // The tile. If its planes are shorter than a vector, they are overshot.
    i64 planes, pixels;
    Runs x;
    float* scratch;

    // A part of it in one image: the lines from `first` to `last`, and in each run the elements from `offset` on.
    i64 first, last, first_in_image, last_in_image, offset, length;
    int lines_before, lines_after;  // in a window
    Ring values, squares, own, shared;
    bool needs_repairs;

    bool is_planar() const { return activation.inner > 1; }
    bool exists(i64 line) const { return first_in_image <= line && line <= last_in_image; }
    // In a ring's row, zeros between the pixels keep their windows apart.
    i64 pitch() const { return is_planar() ? LINE_LENGTH : (activation.channels + WIDEST_WINDOW + 15) / 16 * 16; }
    i64 runs_in_line() const { return std::max<i64>(LINE_LENGTH / pitch(), 1); }
    i64 end_of(i64 line) const { return is_planar() ? line + 1 : std::min((line + 1) * runs_in_line(), pixels); }
    i64 row() const { return (runs_in_line() * pitch() + WIDEST_WINDOW) | 16; }  // an odd number of cache lines
    i64 scratch_floats() const { return 4 * (is_planar() ? before + 1 + after : 1) * row(); }

    void normalise(const Runs y) {
        for_each_part(y.number, after + 1, [&] {
            for (i64 line = first - lines_before - lines_after; line <= last; line++) {
                activate(line + lines_after);
                if (line < first) continue;
                for_each_power(line, [y, c = lrn, values = *values.at(line)](Spot at, V, V power) INLINED {
                    store(y[at.run] + at.i, c.result(load(values + at.in_row), power));
                });
                repair(y, line, [&](i64 pixel, i64 channel) { return value(pixel, channel) * power(pixel, channel); });
            }
        });
    }

    void differentiate(const Runs dx, const Runs grad, double* sums) {
        for_each_part(dx.number, before + 1 + after, [&] {
            for (i64 line = first - lines_before - 2 * lines_after; line <= last + lines_before; line++) {
                activate(line + lines_after);
                if (line >= first - lines_after) share(line, grad);
                if (line - lines_before >= first) finish(line - lines_before, dx, grad, sums);
            }
        });
    }

    template <class Body> void for_each_part(i64 first_plane, int depth_of_values, Body body) {
        values = take_ring(depth_of_values), squares = take_ring(before + 1 + after);
        own = take_ring(before + 1), shared = take_ring(before + 1 + after);
        needs_repairs = false, has_left_range(FE_OVERFLOW);
        if (!is_planar()) {
            first = first_in_image = offset = lines_before = lines_after = 0;
            last = last_in_image = (pixels - 1) / runs_in_line(), length = activation.channels;
            return body();
        }
        lines_before = before, lines_after = after;
        const i64 pieces = (pixels + LINE_LENGTH - 1) / LINE_LENGTH;
        for (first = first_plane; first < first_plane + planes; first = last + 1) {
            first_in_image = first - first % activation.channels;
            last_in_image = first_in_image + activation.channels - 1;
            last = std::min(first_plane + planes - 1, last_in_image);
            for (i64 piece = 0; piece < pieces; piece++) {
                offset = pixels * piece / pieces, length = pixels * (piece + 1) / pieces - offset;
                body();
            }
        }
    }

    Ring take_ring(int depth) {
        Ring ring{{}, is_planar() ? depth : 1};
        const i64 step = row();
        for (i64 k = 0; k < 2 * WIDEST_WINDOW + ring.depth; k++)
            ring.rows[k] = !is_planar() ? scratch + k : k < depth ? scratch + k * step : ring.rows[k - depth];
        if (!is_planar()) std::fill_n(scratch, step, 0);
        scratch += ring.depth * step;
        return ring;
    }

    struct Spot {
        i64 run, i, in_row;
        INLINE Spot vector(int v) const { return {run, i + v * L, in_row + v * L}; }
    };

    // Calls body(n, spot) for n vectors of a line at a time. The last of a run starts early, to end with it.
    template <class Body> INLINE void for_each_group(i64 line, Body body) const {
        const i64 offset = this->offset, length = this->length, step = pitch(), end = end_of(line);
        for (i64 run = line * runs_in_line(), start = 0; run < end; run++, start += step) {
            i64 i = 0;
            for (; i + 4 * L <= length; i += 4 * L) body(Constant<4>{}, Spot{run, offset + i, start + i});
            for (; i < length; i += L) {
                const i64 early = std::min(i, std::max<i64>(length - L, 0));
                body(Constant<1>{}, Spot{run, offset + early, start + early});
            }
        }
    }

    NOT_INLINED void activate(i64 line) {
        float *const values = *this->values.at(line), *const squares = *this->squares.at(line);
        if (!exists(line)) return void(std::fill_n(squares, length + L, 0));
        V largest{};
        const auto loop = [&, x = x](float slope, auto bias) INLINED {
            for_each_group(line, [&](auto n, Spot group) INLINED {
                V of_group{};
                unrolled(n, [&](int v) INLINED {
                    const Spot at = group.vector(v);
                    const V sum = load(x[at.run] + at.i) + bias(at.i), value = rectified(sum, sum, slope);
                    store(values + at.in_row, value), store(squares + at.in_row, value * value);
                    of_group = bound<true>(value * value, of_group);
                });
                largest = bound<true>(of_group, largest);
            });
        };
        const auto with = [&, slope = activation.slope](auto bias)
                              INLINED { slope ? loop(slope, bias) : loop(0, bias); };
        if (is_planar()) with([one = splat(activation.bias[line - first_in_image])](i64) INLINED { return one; });
        else with([all = activation.bias](i64 i) INLINED { return load(all + i); });
        needs_repairs |= any(largest * (WIDEST_WINDOW * lrn.scale) > lrn.highest / 2);
    }

    // Calls use(spot, sum, step(sum)) with the sum of each vector's window. Meanwhile it asks for an array's later
    // line.
    template <class Step, class Use>
    INLINE void for_each_window(i64 line, float* const* taps, Runs upcoming, int lines_ahead, Step step,
                                Use use) const {
        const int size = before + 1 + after;
        upcoming.number -= (lines_ahead + AHEAD / 4096) * runs_in_line();
        for_each_group(line, [&](auto n, Spot at) INLINED {
            prefetch_all(upcoming[at.run] + at.i, n * L);
            V sums[n], results[n];
            unrolled(n, [&](int v) INLINED { sums[v] = load(taps[0] + at.in_row + v * L); });
            for (int k = 1; k < size; k++)
                unrolled(n, [&](int v) INLINED { sums[v] += load(taps[k] + at.in_row + v * L); });
            unrolled(n, [&](int v) INLINED { results[v] = step(sums[v]); });
            unrolled(n, [&](int v) INLINED { use(at.vector(v), sums[v], results[v]); });
        });
    }

    // Calls use(spot, norm, power). The two quick powers serve any finite norm; others are NaN if that is too high.
    template <class Use> NOT_INLINED void for_each_power(i64 line, const Use use) const {
        const Lrn<float> c = lrn;
        const auto with = [&](auto power) INLINED {
            const auto step = [&](V& sum) INLINED { return power(sum = c.norm(sum)); };
            for_each_window(line, squares.at(line) - before, x, lines_after + 1, step, use);
        };
        const AnyPower<float> any_power{-c.beta, c.head, c.tail};
        if (c.beta == 0.75) with([](V norm) INLINED { return inverse_quarter_power<3>(norm); });
        else if (c.beta == 0.5) with([](V norm) INLINED { return inverse_quarter_power<2>(norm); });
        else with([&](V norm) INLINED { return nan_where(~(norm <= c.highest), any_power(norm)); });
    }

    void share(i64 line, const Runs grad) const {
        float *const values = *this->values.at(line), *const own = *this->own.at(line), *const to = *shared.at(line);
        if (!exists(line)) return void(std::fill_n(to, length + L, 0));
        for_each_power(line, [=, c = lrn](Spot at, V norm, V power) INLINED {
            const V term = c.own(load(grad[at.run] + at.i), power),
                    ratio = nan_where(norm > c.highest, c.highest / norm);
            store(to + at.in_row, c.shared(term, load(values + at.in_row), ratio));
            store(own + at.in_row, term);
        });
    }

    NOT_INLINED void finish(i64 line, const Runs dx, const Runs grad, double* sums) {
        const auto put = [dx, c = lrn, own = *own.at(line), values = *values.at(line)](Spot at, V sum, V) INLINED {
            store(dx[at.run] + at.i, c.gradient(load(own + at.in_row), load(values + at.in_row), sum));
        };
        for_each_window(line, shared.at(line) - after, dx, 1, [](V sum) INLINED { return sum; }, put);
        repair(dx, line, [&](i64 pixel, i64 channel) {
            const auto own = [&](i64 c) { return element(grad, pixel, c) * power(pixel, c); };
            const auto shared = [&](i64 c) { return own(c) * value(pixel, c) / norm(pixel, c); };
            const double weight = 2 * exponent() * lrn.scale;
            return own(channel) + weight * value(pixel, channel) * sum(channel - after, channel + before, shared);
        });
        const i64 run = line * runs_in_line(), count = (end_of(line) - run) * length;
        rectify(dx[run] + offset, x[run] + offset, is_planar() ? run * activation.inner : 0, count, activation, sums);
    }

    // Where a step has left the range, its results are inf or NaN. All that LRN makes of floats fits a double.
    template <class Exact> void repair(Runs results, i64 line, Exact exact) {
        needs_repairs |= has_left_range(FE_OVERFLOW);
        for (i64 run = line * runs_in_line(); needs_repairs && run < end_of(line); run++)
            for (i64 i = offset; i < offset + length; i++)
                if (!std::isfinite(results[run][i]))
                    results[run][i] = is_planar() ? exact(i, run - first_in_image) : exact(run, i);
    }
    float element(Runs of, i64 pixel, i64 c) const {
        return is_planar() ? of[first_in_image + c][pixel] : of[pixel][c];
    }
    double value(i64 pixel, i64 c) const {
        const V sum = splat(element(x, pixel, c) + activation.bias[c]);
        return rectified(sum, sum, activation.slope)[0];
    }
    double norm(i64 pixel, i64 channel) const {
        const auto square = [&](i64 c) { return value(pixel, c) * value(pixel, c); };
        return lrn.bias + lrn.scale * sum(channel - before, channel + after, square);
    }
    double exponent() const { return double(lrn.head) + lrn.tail; }
    double power(i64 pixel, i64 c) const { return std::pow(norm(pixel, c), exponent()); }
    template <class Term> double sum(i64 low, i64 high, Term term) const {
        double total = 0;
        for (i64 c = std::max<i64>(low, 0); c <= high && c < activation.channels; c++) total += term(c);
        return total;
    }
};

}  // namespace fastnn
