// The epilogue's gradient, in one pass: from the cells that a pixel has won, back through LRN and the activation.
//
// LRN needs the channels on either side, twice over. So each run of channels joins a trail of those before it, and dx
// comes out LAG channels late. With planes, a thread walks along its pixel's channels, and the trail is what it had a
// step ago. If they are ADJACENT, the trail is in the lanes before it, and it walks from pixel to pixel.
//
// The blocks also add up dx into a table, of which `add_up` makes dbias.
#include "block_walks.cuh"

constexpr int RESIDENT_BLOCKS = !IS_USUAL ? 1 : STAGES && HOLDERS == 2 && (!RELU || RUN == 8) ? 3 : 4;

struct Parameters {
    Steps steps;
    Routes routes;
    Index pixels, part_pixels, first_part, part_columns, table_pitch;
    Divisor part_blocks;
    PlaneWalk planes;
    PixelWalk adjacent;
};

// A run of values, after the MARGIN that came before them.
template <int MARGIN, class T = Real> struct Trail : Pack<T, MARGIN + RUN> {
    INLINE void push(const Pack<T, RUN>& run) {
        Trail& values = *this;
        unrolled(ADJACENT ? 0 : MARGIN, [&](int i) { values[i] = values[i + RUN]; });
        unrolled(RUN, [&](int i) { values[MARGIN + i] = run[i]; });
        unrolled(ADJACENT ? MARGIN : 0,
                 [&](int i) { values[MARGIN - 1 - i] = of_lane_before(values[MARGIN - 1 - i + RUN]); });
    }
};

// Takes the activated values and the routed gradients of a run. Gives dx, LAG channels earlier.
struct Backwards {
    Trail<LAG> values{};
    Trail<REACH> grads{};
    Trail<REACH, QUICK::State> own{};
    Trail<LAG, QUICK::State> shared{};
    QUICK::Watch watch;

    INLINE Reals operator()(const Input& input, const Reals& activated, Reals results) {
        const Steps& steps = input.steps;
        values.push(activated);
        if (REACH) {
            grads.push(results);
            Pack<QUICK::State, RUN> own_terms, shared_terms;
            unrolled(RUN, [&](int k) {
                const auto window = input.window(values, REACH + k);
                shared_terms[k] = steps.quick.shared(values[REACH + k], grads[k], window, own_terms[k], watch);
            });
            own.push(own_terms), shared.push(shared_terms);
            unrolled(RUN, [&](int k) {
                auto all = shared[REACH + k];
                for_each_tap(steps.after, steps.before, [&](int tap) { all = all.join(shared[REACH + k + tap]); });
                results[k] = steps.quick.gradient(values[k], own[k], all, watch);
            });
        }
        unrolled(RUN, [&](int k) { results[k] = rectified(values[k], results[k], input.slope()); });
        return results;
    }
};

INLINE Real wide_gradient(const Arrays& arrays, const Pixel& pixel, int channel, QUICK::Watch& watch) {
    const Input& input = arrays.input;
    const Steps& steps = input.steps;
    WIDE::State own = WIDE::State::identity(), term, all_shared = own;
#pragma unroll 1
    for (int c = greater(channel - steps.after, 0); c <= lesser(channel + steps.before, steps.channels - 1); c++) {
        const auto window = input.wide_window(pixel.x, c);
        const Real grad = pixel.routed<1>(arrays, c)[0];
        all_shared = all_shared.join(steps.wide.shared(input.activated(pixel.x, c), grad, window, term, watch));
        if (c == channel) own = term;
    }
    const Real value = input.activated(pixel.x, channel);
    return rectified(value, convert<Real>(steps.wide.gradient(value, own, all_shared, watch)), input.slope());
}

// Returns whether this thread has met a value that QUICK cannot be trusted with.
template <bool REPAIRS> INLINE bool differentiate(const Parameters& p, const Arrays& arrays, double* table) {
    Backwards backwards;
    const auto step = [&](const Pixel& pixel, int out, const Reals& values, const Reals& grads, bool writes) {
        const auto wide_result = [&](int c, QUICK::Watch& watch) { return wide_gradient(arrays, pixel, c, watch); };
        Reals dx{};
        if (!REPAIRS) {
            dx = backwards(arrays.input, values, grads);
        } else if (writes) {
            dx = arrays.dx.load<Real, RUN>(pixel.dx, out, p.steps.channels);
            arrays.input.repair(dx, out, wide_result);
        }
        const auto rounded = convert_pack<ELEMENT>(dx);
        if (writes) arrays.dx.store(pixel.dx, out, p.steps.channels, rounded);
        return convert_pack<Real>(rounded);
    };
    Index number = blockIdx.x;
    const Index block = p.part_blocks.peel(number), first = (p.first_part + number) * p.part_pixels;
    const Index last = lesser(first + p.part_pixels, p.pixels) - 1;
    const Part part{first,         last,          block, table + (p.first_part + number) * p.part_columns,
                    p.table_pitch, p.part_columns};
    if (ADJACENT) walk_pixels(p.adjacent, arrays, part, step);
    else walk_planes<STAGES && !REPAIRS>(p.planes, arrays, part, step);
    return !arrays.input.trusts(backwards.watch);
}

KERNEL block_gradient(const void* x, const void* bias, const void* grad, const void* winners, void* dx, double* table,
                      const int* tables, BY_VALUE Parameters p) {
    const Routes& r = p.routes;
    const Input input{p.steps, {x, p.steps.x}, {bias, p.steps.bias}};
    const Cells rows{r.rows, tables}, columns{r.columns, tables};
    const Arrays arrays{r, input, {grad, r.grad}, {winners, r.winners}, {dx, r.dx}, rows, columns};
    const bool is_suspect = differentiate<false>(p, arrays, table);
    if (REACH && __syncthreads_or(is_suspect)) differentiate<true>(p, arrays, table);
}

struct Totals {
    Format out;
    int pitch;
};

// A block for each channel.
KERNEL add_up(const double* table, void* out, BY_VALUE Totals p) {
    const double* const row = table + i64(blockIdx.x) * p.pitch;
    auto total = Compensated<double>::identity();
#pragma unroll 8
    for (int column = threadIdx.x; column < p.pitch; column += THREADS) total = total.join(total.of(row[column]));
    total = join_in_block(total, THREADS);
    if (threadIdx.x == 0) Array<ELEMENT, true>{out, p.out}.set(blockIdx.x, total.result());
}
