// Reduces runs that are too short for a warp. A block copies `block_runs` of them to shared memory as if they were one,
// and a few threads fold each from there, a piece each.
#include "chains.cuh"
#include "loads.cuh"

constexpr int RESIDENT_BLOCKS = IS_LIGHT && sizeof(Running) <= 24 ? 6 : 1;
constexpr int IN_FLIGHT = clamped<int>(64 / sizeof(Load<ELEMENT>), 4, 16);

struct Parameters {
    Destination destination;
    int block_runs, piece;
    int gap;  // after each run in shared memory, which spreads the runs over the banks
    Divisor width;
    Axes<RANK> axes;  // all of x's
};

KERNEL short_runs(const ELEMENT* x, const Bool*, const void*, void* out, void* second, BY_VALUE Parameters p) {
    ELEMENT* const tile = (ELEMENT*)dynamic_shared_memory();
    const Index first_output = Index(blockIdx.x) * p.block_runs;
    const int width = p.width.value, runs = lesser<Index>(p.block_runs, Index(p.destination.outputs) - first_output);
    const Index start = first_output * width;
    const int size = runs * width, step = THREADS * LANES;

#pragma unroll 1
    for (int first = threadIdx.x * LANES; first < size; first += IN_FLIGHT * step) {
        const auto loads = fetch<IN_FLIGHT>(x, p.axes, 0, start + first, step, start + size);
        unrolled(IN_FLIGHT, [&](int k) {
            const int own = first + k * step;
            auto* const to = (Load<ELEMENT>*)(tile + own + p.width.quotient(own) * p.gap);
            if (own < size) *to = loads[k];
        });
    }
    __syncthreads();

    p.destination.finish({out, second}, 0, first_output, runs, [&](int run, int joiner) {
        const int first = joiner * p.piece, count = lesser(p.piece, width - first);
        const ELEMENT* const piece = tile + run * (width + p.gap) + first;
        Chain chain = Chain::identity();
#pragma unroll 1
        for (int i = 0; i < count; i += 4) {
            unrolled(4, [&](int k) {
                if (k == 0 || i + k < count) chain = with_value(chain, piece[i + k], i + k, true);
            });
            chain = settled(chain);
        }
        return moved(widened<Running>(declared(chain)), first);
    });
}
