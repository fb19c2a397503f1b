// Finds the keys of some ranks in a long slice, in a few passes and without a copy.
//
// A rank is known to lie in a range of keys, its cell. A pass sifts out the keys of the cells and counts them into
// buckets, which are the next cells, until a cell is one key. It also keeps what it has sifted out, and if all of that
// had room, the later passes read only that. A sample guesses the first cells, so one pass over the slice is usually
// enough. A wrong guess costs a pass, and each pass shortens a cell by 4 to 14 bits, whatever the data.
#pragma once

#include <cmath>
#include <new>

#include "quantiles.hpp"

namespace fastnn {

constexpr int CHUNK = 1024;  // keys that a search takes at a time

struct Question {
    const double* q;  // rising
    int q_count;
    Method method;
    i64 length, capacity;  // of a slice; and the keys that each search of it can keep
};

template <class S> class Search {
    using K = Int<S>;
    static constexpr int L = lanes<K>, MOST_BRACKETS = 4, MOST_GROUPS = 16, LEAST_BUCKETS = 16, MARKS_PER_BUCKET = 8;
    static constexpr K LOWEST = std::numeric_limits<K>::min(), HIGHEST = std::numeric_limits<K>::max();

    struct Range {
        K low, high;
        i64 below, count;  // the slice's keys before it, and within it
    };
    struct Target : Range {
        i64 rank;
    };
    // Cuts a range into equal parts.
    struct Digit {
        K low;
        int shift = 0;
        Digit(K low, K high, i64 most) : low(low) {
            if (high > low) shift = std::max(__builtin_clzll(most) + 1 - __builtin_clzll((*this)(high)), 0);
        }
        INLINE u64 operator()(K key) const { return UInt<K>(UInt<K>(key) - UInt<K>(low)) >> shift; }
    };
    struct Cell : Range {
        Digit digit;
        i64* buckets;
        K least, most;  // of its keys
    };
    // Neighbouring cells, which are sifted as one. If they are several, marks show which keys may be theirs.
    struct Group {
        Cell *first, *last;
        Digit digit;
        uint8_t* marks;
    };

    const Question question;
    const int target_count = 2 * question.q_count;
    Target* const targets = (Target*)(this + 1);
    Cell* const cells = (Cell*)(targets + target_count);
    i64* const buckets = (i64*)(cells + target_count + MOST_GROUPS);
    uint8_t* const marks = (uint8_t*)(buckets + most_buckets(question));
    K* const kept = (K*)(marks + most_buckets(question) * MARKS_PER_BUCKET);
    alignas(Group) char group_bytes[MOST_GROUPS * sizeof(Group)];
    Group* const groups = (Group*)group_bytes;
    int cell_count = 0, group_count;
    i64 bucket_count, kept_count;  // the second goes beyond the capacity if some keys had no room
    i64 gaps = 0, nans = 0;
    bool is_guess = true;

  public:
    static i64 most_buckets(const Question& q) {
        return std::max<i64>(std::min<i64>(q.capacity / 16, 1 << 14), LEAST_BUCKETS * (2 * q.q_count + MOST_GROUPS));
    }
    static i64 bytes(const Question& q) {
        const i64 lists = (2 * q.q_count + MOST_GROUPS) * (sizeof(Target) + sizeof(Cell));
        return sizeof(Search) + lists + most_buckets(q) * (8 + MARKS_PER_BUCKET) + (q.capacity + L) * sizeof(K);
    }

    // The sample is sorted, and lies in a lane. A bracket reaches three standard deviations to either side.
    Search(const Question& question, const K* sample, int size) : question(question) {
        const auto at = [&](int i) { return i < 0 ? LOWEST : i < size ? sample[i * L] : HIGHEST - is_floating<S>; };
        const auto bracket = [&](int i, int side) {
            const double q = question.q[i], place = q * size + side * (3 * std::sqrt(size * q * (1 - q)) + 2);
            return int(std::clamp<double>(place, -1, size));
        };
        const auto cover = [&](K low, K high) {
            if (!cell_count || low > cells[cell_count - 1].high) cells[cell_count++].low = low;
            else high = std::max(high, cells[cell_count - 1].high);
            cells[cell_count - 1].high = high;
        };
        const i64 sampled = size;
        while (is_floating<S> && size && at(size - 1) == HIGHEST) size--;
        const int first = std::max(bracket(0, -1), 0), last = std::min(bracket(question.q_count - 1, 1), size - 1);
        if (question.q_count <= MOST_BRACKETS || first > last)
            for (int i = 0; i < question.q_count; i++) cover(at(bracket(i, -1)), at(bracket(i, 1)));
        else for_each_cluster(first, last, at, [&](int from, int to) { cover(at(from), at(to)); });
        begin_pass(question.length * (last + 1 - first) / sampled);
    }

    // Up to CHUNK keys, which may be read to the end of their last vector.
    void add(const K* keys, int count, bool has_gaps = false) {
        if (!cell_count) return;
        if (has_gaps && is_guess) gaps += sift<false>(keys, count, HIGHEST, HIGHEST, nullptr).count;
        if (has_gaps && is_guess) nans += sift<false>(keys, count, LOWEST, LOWEST, nullptr).count;
        K own[CHUNK + L];
        for (const Group* group = groups; group < groups + group_count; group++) {
            const Range found = sift<true>(keys, count, group->first->low, group->last->high, own);
            if (is_guess) group->first->below += found.below;
            const int size =
                group->marks ? tally_group(*group, own, found.count) : tally(*group->first, own, found.count);
            if ((kept_count += size) <= question.capacity) std::copy_n(own, size, kept + kept_count - size);
        }
    }

    // After a pass, of searches that lie `pitch` bytes apart and have shared it. Returns whether the ranks are found.
    bool settle(int parts, i64 pitch) {
        const auto part = [&](int i) -> Search& { return *(Search*)((char*)this + i * pitch); };
        for (bool has_all = true; has_all && cell_count;) {
            for (int i = 0; i < parts; i++) has_all &= part(i).kept_count <= question.capacity;
            for (int i = 1; i < parts; i++) join(part(i));
            has_all &= narrow();
            for (int i = 0; i < parts; i++) {
                const i64 size = part(i).kept_count;
                part(i).follow(targets);
                for (i64 done = 0; done < size && has_all && cell_count; done += CHUNK) {
                    K chunk[CHUNK];
                    const int count =
                        std::copy_n(part(i).kept + done, std::min<i64>(CHUNK, size - done), chunk) - chunk;
                    part(i).add(chunk, count);
                }
            }
        }
        return !cell_count;
    }

    Position position(int i) const {
        return {splat<double>(nans ? 0 : question.length - gaps), question.q[i], question.method};
    }
    K key(int i, bool is_upper) const { return targets[2 * i + is_upper].low; }

  private:
    // Cuts rising keys wherever a step is a sixteenth of their range. Floats are sparse round zero, for example.
    template <class At, class Body> static void for_each_cluster(int first, int last, At at, Body body) {
        const auto distance = [&](int a, int b) { return UInt<K>(at(b)) - UInt<K>(at(a)); };
        for (int i = first, start = first; i <= last; i++)
            if (i == last || distance(i, i + 1) > distance(first, last) / MOST_GROUPS) body(start, i), start = i + 1;
    }

    template <bool KEEPS> static INLINE Range sift(const K* keys, int count, K low, K high, K* to) {
        Vec<K> below{};
        int within = 0;
        const auto take = [&](int i, Mask<K> is_live) INLINED {
            const Vec<K> key = load(keys + i), is_below = exceeds(splat(low), key) & is_live;
            const Mask<K> is_within = ~(is_below | exceeds(key, splat(high))) & is_live;
            below -= KEEPS ? is_below : (key == low) & is_live;
            if (KEEPS) within += store_where(to + within, key, is_within);
        };
        int i = 0;
#pragma GCC unroll 2
        for (; i + L <= count; i += L) take(i, ~Mask<K>{});
        if (i < count) take(i, first_lanes<K>(count - i));
        i64 sum = 0;
        unrolled(L, [&](int lane) INLINED { sum += below[lane]; });
        return {low, high, sum, KEEPS ? within : sum};
    }

    // Both return how many of the keys are worth keeping, which they move to the front.
    static int tally(Cell& cell, const K* keys, int count) {
        K least = cell.least, most = cell.most;
        for (int i = 0; i < count; i++) least = std::min(least, keys[i]), most = std::max(most, keys[i]);
        cell.least = least, cell.most = most;
        const Digit digit = cell.digit;
        i64* const buckets = cell.buckets;
        const bool are_equal = least == most;  // so one by one, each would wait for the last
        if (are_equal) buckets[digit(least)] += count;
#pragma GCC unroll 8
        for (int i = 0; i < count * !are_equal; i++) buckets[digit(keys[i])]++;
        return count;
    }
    static int tally_group(const Group group, K* keys, int count) {
        int marked = 0;
        for (int i = 0; i < count; i++) {
            const K key = keys[marked] = keys[i];
            marked += group.marks[group.digit(key)];
        }
        for (int i = 0; i < marked; i++) {
            Cell* cell = group.first;
            for (int left = group.last + 1 - cell; left > 1; left -= left / 2)
                cell += cell[left / 2].low <= keys[i] ? left / 2 : 0;
            if (keys[i] > cell->high) continue;
            cell->buckets[cell->digit(keys[i])]++;
            cell->least = std::min(cell->least, keys[i]), cell->most = std::max(cell->most, keys[i]);
        }
        return marked;
    }

    // For cells whose ranges are set, and which hold about so many keys.
    void begin_pass(i64 expected) {
        const i64 total = std::clamp<i64>(expected / 16, LEAST_BUCKETS * cell_count, most_buckets(question));
        kept_count = bucket_count = group_count = 0;
        for (Cell* cell = cells; cell < cells + cell_count; cell++) {
            cell->digit = {cell->low, cell->high, total / cell_count}, cell->buckets = buckets + bucket_count;
            cell->least = HIGHEST, cell->most = LOWEST;
            bucket_count += cell->digit(cell->high) + 1;
            if (is_guess) cell->below = 0, groups[group_count++] = {cell, cell, cell->digit, nullptr};
        }
        std::fill_n(buckets, bucket_count, 0);
        const i64 share = total / cell_count * MARKS_PER_BUCKET;
        const auto middle = [&](int i) { return cells[i].low / 2 + cells[i].high / 2; };
        const auto make_group = [&](int first, int last) {
            const Digit digit{cells[first].low, cells[last].high, (last + 1 - first) * share};
            uint8_t* const own = first < last ? marks + first * share : nullptr;
            groups[group_count++] = {cells + first, cells + last, digit, own};
            if (own) std::fill_n(own, digit(cells[last].high) + 1, 0);
            for (int i = first; i <= last && own; i++)
                std::fill(own + digit(cells[i].low), own + digit(cells[i].high) + 1, 1);
        };
        if (!is_guess) for_each_cluster(0, cell_count - 1, middle, make_group);
    }

    // Begins the next pass, if a target needs one. A target that is out of order repeats an earlier one.
    void follow(const Target* given) {
        i64 expected = cell_count = is_guess = 0;
        for (const Target* target = given; target < given + target_count; target++)
            if (target->low < target->high && (!cell_count || target->low > cells[cell_count - 1].high))
                (Range&)cells[cell_count++] = *target, expected += target->count;
        if (cell_count) begin_pass(expected);
    }

    void join(const Search& other) {
        for (i64 i = 0; i < bucket_count; i++) buckets[i] += other.buckets[i];
        for (int i = 0; i < cell_count; i++) {
            cells[i].least = std::min(cells[i].least, other.cells[i].least);
            cells[i].most = std::max(cells[i].most, other.cells[i].most);
            if (is_guess) cells[i].below += other.cells[i].below;
        }
        if (is_guess) gaps += other.gaps, nans += other.nans;
    }

    // Gives each target the bucket that holds its rank, or else the keys between two cells. Returns whether none had
    // to.
    bool narrow() {
        Cell* const end = cells + cell_count;
        for (Cell* cell = cells; cell < end; cell++) {
            cell->count = 0;
            for (u64 i = 0; i <= cell->digit(cell->high); i++) cell->buckets[i] = cell->count += cell->buckets[i];
        }
        bool are_within = true;
        for (int i = 0; i < target_count; i++) {
            Target& target = targets[i];
            if (is_guess) {
                const Position own = position(i / 2);
                target = {{0, K(own.count[0] > 0), 0, 0}, i64(i % 2 ? own.upper[0] : own.lower[0])};
            }
            if (target.low == target.high) continue;
            const Cell* cell =
                std::partition_point(cells, end, [&](Cell& c) { return c.below + c.count <= target.rank; });
            const bool is_within = cell < end && cell->below <= target.rank;
            (Range&)target = is_within ? bucket_of(*cell, target.rank) : before(cell);
            are_within &= is_within;
        }
        return are_within;
    }

    static Range bucket_of(const Cell& cell, i64 rank) {
        const i64* const sums = cell.buckets;  // of the buckets so far
        const u64 bucket = std::upper_bound(sums, sums + cell.digit(cell.high), rank - cell.below) - sums;
        const auto start = [&](u64 number) { return UInt<K>(cell.low) + UInt<K>(number << cell.digit.shift); };
        const K low = std::max<K>(start(bucket), cell.least);
        const K high = bucket == cell.digit(cell.most) ? cell.most : K(start(bucket + 1) - 1);
        const i64 earlier = bucket ? sums[bucket - 1] : 0;
        return {low, high, cell.below + earlier, sums[bucket] - earlier};
    }

    Range before(const Cell* cell) const {
        const bool is_first = cell == cells, is_end = cell == cells + cell_count;
        const i64 below = is_first ? 0 : cell[-1].below + cell[-1].count;
        const K low = is_first ? LOWEST : cell[-1].high + 1, high = is_end ? HIGHEST - is_floating<S> : cell->low - 1;
        return {low, high, below, (is_end ? question.length - gaps : cell->below) - below};
    }
};

}  // namespace fastnn
