# What rank_rows.hpp offers to the slices engine.

from libc.stdint cimport int64_t, uint8_t

from fastnn._cpu.tiles.operand cimport ElementType


cdef extern from "rank_rows.hpp" namespace "fastnn" nogil:
    enum: CHUNK, VECTOR_BYTES
    cdef enum Method:
        pass
    cdef struct Question:
        const double* q
        int q_count
        Method method
        int64_t length, capacity
    cdef struct Grid:
        uint8_t* data
        int64_t row_pitch, vector_pitch
    cdef struct Values:
        const uint8_t* x
        const uint8_t* mask
        int64_t x_pitch, mask_pitch, rows, length, ahead
        bint counts_nan
    cdef struct Ranker:
        bint (*encode)(Grid keys, const Values&) noexcept nogil
        void (*turn)(Grid to, Grid source, int64_t rows, int64_t length) noexcept nogil
        void (*sort)(void* keys, int rows, int padded_rows) noexcept nogil
        void (*pick)(double* results, Grid sorted, int padded_rows, int64_t slices, double q, Method) noexcept nogil
        int64_t (*search_bytes)(const Question&) noexcept nogil
        void (*begin)(void* search, const Question&, const void* sample, int size) noexcept nogil
        void (*add)(void* search, const void* keys, int count, bint has_gaps) noexcept nogil
        bint (*settle)(void* search, int parts, int64_t pitch) noexcept nogil
        double (*answer)(const void* search, int number) noexcept nogil
    Ranker find_ranker(ElementType)
