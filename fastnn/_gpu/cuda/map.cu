// The map engine: a FORMULA of each element, as one flat stream of packs of WORK.
// The first array has a type of its own, SOURCE, as frames of integers do.
#include "channels.cuh"

constexpr int RESIDENT_BLOCKS = 1;

struct Parameters {
    Format arrays[2], out;
    i64 size;
    PerChannel per_channel[2];
    PARAMETER parameter;
};

// The formula ignores the inputs that it does not have.
KERNEL map(const void* first, const void* second, const void* third, void* out_data, BY_VALUE Parameters p) {
    using F = FORMULA<WORK>;
    ARRAY(out);
    const Index at = thread_number() * PACK;
    if (at >= Index(p.size)) return;
    const int count = lesser<Index>(PACK, p.size - at);
    const void* const data[] = {first, second, third};
    Pack<WORK, PACK> inputs[F::INPUTS], results;
    inputs[0] = Array<SOURCE>{first, p.arrays[0]}.load<WORK>(at, count);
    if constexpr (F::ARRAYS > 1) inputs[F::ARRAYS - 1] = Array<ELEMENT>{second, p.arrays[1]}.load<WORK>(at, count);
    unrolled(F::INPUTS - F::ARRAYS,
             [&](int k) { inputs[F::ARRAYS + k] = p.per_channel[k].pack_at<WORK>(data[F::ARRAYS + k], at); });
    const F formula{{convert<WORK>(p.parameter)}};
    unrolled(PACK, [&](int i) { results[i] = evaluate(formula, [&](int k) { return inputs[k][i]; }); });
    out.store(at, results, count);
}
