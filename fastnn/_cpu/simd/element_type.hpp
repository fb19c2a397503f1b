// The element types, numbered as in fastnn/_core/dtypes.py. Only scratch holds EXTENDED.
#pragma once

namespace fastnn {

enum ElementType {
    BOOL,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    COMPLEX64,
    COMPLEX128,
    EXTENDED
};

inline int size_of(ElementType type) {
    static constexpr int sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16, 16};
    return sizes[type];
}

}  // namespace fastnn
