// A struct with all that the launch code must be able to read, and a kernel that hands its fields back.
#include "elements.cuh"

constexpr int RESIDENT_BLOCKS = 1, MOST = 3;
using Real = float;

template <class T, int N> struct Series {
    bool is_set;  // which padding follows; int unread;
    T values[N];
    static constexpr int COUNT = N;
    INLINE T last() const {
        T value = values[N - 1];
        return value;
    }
};

struct Parameters {
    ElementType type;
    Series<double, MOST> wide;
    Series<Real, LONG ? MOST : 1> narrow[2];
    Index first, second;
};

KERNEL echo(double* out, BY_VALUE Parameters p) {
    const double fields[] = {double(p.type == ElementType::FLOAT16),
                             double(p.wide.is_set),
                             p.wide.values[1],
                             p.wide.last(),
                             p.narrow[0].last(),
                             p.narrow[1].last(),
                             double(p.second)};
    if (threadIdx.x < 7) out[threadIdx.x] = fields[threadIdx.x];
}
