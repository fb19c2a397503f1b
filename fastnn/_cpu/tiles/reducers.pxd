# What reducers.hpp offers to the reduce engine.

from libc.stdint cimport int64_t, uint64_t

from fastnn._cpu.tiles.operand cimport ElementType


cdef extern from "reducers.hpp" namespace "fastnn" nogil:
    enum: BAND, INPUTS
    cdef struct Table:
        void* data
        int64_t pitch
    cdef struct Places:
        int64_t first, step
        bint are_first
    cdef struct Bands:
        const void* rows[INPUTS][BAND]
        int64_t pitches[INPUTS]
        int band
        int64_t count, length, ahead
        Places places
        bint skips_nan, has_mask
    cdef struct ResultOptions:
        double ddof
        uint64_t lowest, highest
    cdef struct Request:
        const char* formula
        ElementType element, value_type, result
        int64_t count
        bint has_gaps, returns_states, joins_states
        ResultOptions options
    cdef struct Finisher:
        ElementType type
        int fields
        void (*finish)(Table results, Table totals, int64_t outputs, const Request&) noexcept nogil
    cdef struct Reducer:
        ElementType element
        int lanes, lane_bytes, fields, state_fields
        void (*fold_columns)(Table, const Bands&) noexcept nogil
        void (*fold_runs)(Table, const Bands&) noexcept nogil
        void (*join)(Table, Table others, int64_t count, int64_t later, bint is_first) noexcept nogil
        bint (*is_decided)(Table, int64_t outputs) noexcept nogil
        Finisher results[2]
    Reducer find_reducer(const Request&)
