// Local response normalisation, or with GRADIENT its gradient, in precision WORK.
//
// A block takes one tile at a time. It holds the tile and its halo (together, the box) in shared memory,
// and sums the windows there, one pass for each axis. Results that WORK cannot be trusted with come out
// as NaN, and mark their tile for a second launch in Extended.
#include "elements.cuh"
#include "extended.cuh"
#include "power.cuh"

constexpr int RESIDENT_BLOCKS = 1;

using T = WORK;
using Stored = Either<same<T, Extended>, double, T>;

constexpr int MOST_AXES = 36, DIRECT_TAPS = 16, RADIX_BITS = 3, RADIX = 1 << RADIX_BITS;

struct Geometry {
    i64 rank, tiles, volume, packs;  // the last two are of a box
    Divisor row_packs;
    struct {
        i64 length, before, after, tile;
        Divisor box, tiles;
    } axis[MOST_AXES];  // innermost first
};

struct Norm {
    double scale, bias, beta, limit, boost;
    AnyPower any_power;
};

// With `scratch_per_block`, the boxes are too large for shared memory, and lie in scratch instead.
struct Parameters {
    Format x, grad, out;
    i64 repairing, scratch_per_block;
    Norm norm;
    Geometry geometry;
};

// Along one axis: where the box starts in the array, and the tile's part of the box.
struct Place {
    i64 start, first, end;
};

INLINE float inverse_power(float norm, const Norm& n) {
    return n.beta == 0.75 ? ThreeQuarters{}(norm) : n.any_power(norm);
}

INLINE double inverse_power(double norm, const Norm& n) {
    const double root = rsqrt(norm), beta = n.beta;
    return beta == 0.75 ? root * sqrt(root) : beta == 0.5 ? root : beta == 1 ? 1 / norm : pow(norm, -beta);
}

// Turns a sum of squares into the norm, and returns norm ** -beta.
template <class U> INLINE U factor(U& sum, const Norm& n) {
    sum = sum * U(n.scale) + U(n.bias);
    if constexpr (same<U, Extended>) {
        if (sum.mantissa != 0) return power(sum, -n.beta);
        sum = 1;
        return 0;
    } else {
        return sum <= U(n.limit) && sum * U(n.limit) >= 1 ? inverse_power(sum, n) : U(__uint_as_float(0x7fc00000));
    }
}

// A Slot counts within a box: an int where that lies in shared memory.
template <class Slot> struct Tile {
    const Geometry& g;
    const Place* places;

    // Calls body(index in the box, offset in the array, first, end) for each pack of the box, or of the tile alone.
    // Packs run along the contiguous axis, so neighbouring threads touch neighbouring bytes.
    template <class Body> INLINE void for_each_pack(bool tile_only, Body body) const {
        for (Slot pack = threadIdx.x; pack < g.packs; pack += THREADS) {
            Slot row = pack;
            const Slot width = g.axis[0].box.value, column = g.row_packs.peel(row) * PACK, at = row * width + column;
            const int first = tile_only ? lesser<Slot>(greater<Slot>(places[0].first - column, 0), PACK) : 0;
            const int end = greater<Slot>(lesser<Slot>((tile_only ? places[0].end : width) - column, PACK), 0);
            i64 offset = places[0].start + column, stride = 1;
            bool inside = first < end;
            for (int a = 1; a < g.rank; a++) {
                const Slot i = g.axis[a].box.peel(row);
                stride *= g.axis[a - 1].length;
                offset += (places[a].start + i) * stride;
                inside &= !tile_only || (places[a].first <= i && i < places[a].end);
            }
            if (inside) body(at, offset, first, end);
        }
    }

    // Sums `values` over every window, cut off at the box's faces. Only the halo's sums suffer from that.
    // On return `values` points to the sums, and `spare` to the other buffer.
    INLINE void sum_windows(T*& values, T*& spare, T* blocks, bool mirrored) const {
        Slot stride = 1;
        for (int a = 0; a < g.rank; stride *= g.axis[a++].box.value) {
            const Slot before = mirrored ? g.axis[a].after : g.axis[a].before;
            const Slot taps = g.axis[a].before + g.axis[a].after + 1, length = g.axis[a].box.value;
            if (taps == 1) continue;
            const auto for_each_element = [&](auto body) {
                __syncthreads();
                for (Slot i = threadIdx.x; i < g.volume; i += THREADS) {
                    Slot rest = i, position = 0;
                    for (int inner = 0; inner <= a; inner++) position = g.axis[inner].box.peel(rest);
                    body(i - position * stride, position);
                }
            };
            // A long window is made of aligned blocks of 8, 64, ... elements, so its time and error grow with the
            // logarithm of its size. The sum of the block of `size` from `start` stands at start + size / 8.
            const auto block = [&](Slot line, Slot start, Slot size) -> T& {
                return size == 1 ? values[line + start * stride]
                                 : blocks[line + (start + (size >> RADIX_BITS)) * stride];
            };
            Slot largest = 1;
            for (; taps > DIRECT_TAPS * largest; largest *= RADIX)
                for_each_element([&](Slot line, Slot position) {
                    if (position & (largest * RADIX - 1) || position + largest * RADIX > length) return;
                    T sum = 0;
                    for (int k = 0; k < RADIX; k++) sum = sum + block(line, position + k * largest, largest);
                    block(line, position, largest * RADIX) = sum;
                });
            for_each_element([&](Slot line, Slot position) {
                Slot low = greater<Slot>(position - before, 0), high = lesser<Slot>(position - before + taps, length),
                     size = 1;
                T sum = 0;
                for (; size < largest; size *= RADIX) {
                    for (; low < high && low & (size * RADIX - 1); low += size) sum = sum + block(line, low, size);
                    for (; low < high && high & (size * RADIX - 1); high -= size)
                        sum = sum + block(line, high - size, size);
                }
                for (; low < high; low += size) sum = sum + block(line, low, size);
                spare[line + position * stride] = sum;
            });
            T* const sums = spare;
            spare = values, values = sums;
        }
        __syncthreads();
    }
};

struct Arrays {
    Array<ELEMENT> x, grad, out;
};

// Returns whether this thread stored an inf or a NaN.
template <class Slot>
INLINE bool compute_tile(const Arrays& a, const Tile<Slot>& tile, const Norm& n, T* buffers, bool repairing) {
    T *values = buffers, *spare = values + tile.g.volume;
    T* const own = spare + tile.g.volume;
    T* const blocks = own + GRADIENT * tile.g.volume;  // only there if a window is long

    tile.for_each_pack(false, [&](Slot at, i64 offset, int, int end) {
        const auto x = a.x.template load<Stored>(offset, end);
        for_each_item([&](int i) {
            if (i < end) values[at + i] = T(x[i]) * T(x[i]);
        });
    });
    tile.sum_windows(values, spare, blocks, false);

    if (GRADIENT) {
        // x is read again, from the cache, which is cheaper than a further buffer.
        tile.for_each_pack(false, [&](Slot at, i64 offset, int, int end) {
            const auto x = a.x.template load<Stored>(offset, end), grad = a.grad.template load<Stored>(offset, end);
            for_each_item([&](int i) {
                if (i >= end) return;
                T norm = values[at + i];
                const T scaled =
                    T(same<ELEMENT, Any> ? rounded_to(a.out.format.type, grad[i]) : grad[i]) * factor(norm, n);
                own[at + i] = scaled;
                values[at + i] = scaled * (T(x[i]) * (T(n.boost) / norm));
            });
        });
        tile.sum_windows(values, spare, blocks, true);
    }

    const T weight = same<T, Extended> ? T(-2) * T(n.beta) * T(n.scale) : T(-2 * n.beta * n.scale / n.boost);
    bool pending = false;
    tile.for_each_pack(true, [&](Slot at, i64 offset, int first, int end) {
        const auto x = a.x.template load<Stored>(offset, end, first);
        Pack<Stored, PACK> result{};
        if (same<T, Extended> && repairing) result = a.out.template load<Stored>(offset, end, first);
        for_each_item([&](int i) {
            if (i < first || i >= end || (repairing && result[i] - result[i] == 0)) return;
            T sum = values[at + i];
            result[i] = Stored(GRADIENT ? T(x[i]) * sum * weight + own[at + i] : T(x[i]) * factor(sum, n));
            pending |= result[i] - result[i] != 0;
        });
        a.out.store(offset, result, end, first);
    });
    return pending;
}

template <class Slot>
INLINE void compute_tiles(const Arrays& arrays, const Geometry& g, const Norm& n, T* buffers, Place* places,
                          u8* pending, bool repairing) {
    // When repairing, a block looks at as many tiles' marks at once as it has threads, since nearly all are clear.
    const i64 batch = repairing ? THREADS : 1;
    for (i64 first = blockIdx.x; first < g.tiles; first += batch * gridDim.x) {
        const i64 mine = first + i64(threadIdx.x) * gridDim.x;
        if (repairing && !__syncthreads_or(mine < g.tiles && pending[mine])) continue;
        for (i64 number = first; number < lesser(first + batch * gridDim.x, g.tiles); number += gridDim.x) {
            if (repairing && !pending[number]) continue;
            if (threadIdx.x < g.rank) {
                i64 rest = number, start = 0;
                for (int a = 0; a <= threadIdx.x; a++) start = g.axis[a].tiles.peel(rest) * g.axis[a].tile;
                const auto& axis = g.axis[threadIdx.x];
                // The box is pushed inside the array, so that all boxes have one shape and none needs padding.
                const i64 lead = axis.before + GRADIENT * axis.after;
                const i64 box = greater<i64>(lesser(start - lead, axis.length - axis.box.value), 0);
                places[threadIdx.x] = {box, start - box, lesser(start + axis.tile, axis.length) - box};
            }
            __syncthreads();
            const bool marked = __syncthreads_or(compute_tile(arrays, Tile<Slot>{g, places}, n, buffers, repairing));
            if (!repairing && threadIdx.x == 0) pending[number] = marked;
        }
    }
}

KERNEL lrn(const void* x, const void* grad, void* out, u8* pending, T* scratch, BY_VALUE Parameters p) {
    __shared__ Place places[MOST_AXES];  // here, since each instance of a template would have its own
    const Arrays arrays{{x, p.x}, {grad, p.grad}, {out, p.out}};
    if constexpr (same<ELEMENT, Any>) {
        T* const buffers = scratch + blockIdx.x * p.scratch_per_block;
        if (p.scratch_per_block)
            return compute_tiles<i64>(arrays, p.geometry, p.norm, buffers, places, pending, p.repairing);
    }
    if constexpr (!same<T, Extended>)
        compute_tiles<int>(arrays, p.geometry, p.norm, (T*)dynamic_shared_memory(), places, pending, false);
}
