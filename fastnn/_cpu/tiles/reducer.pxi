# What the reductions' headers offer.

cdef extern from "reducer_table.hpp" namespace "fastnn" nogil:
    enum: BAND
    cdef enum Gaps:
        NEUTRAL, MARKS, FLAGS
    cdef struct Selection:
        int64_t largest, flags, flip
    cdef struct Places:
        int64_t first, step
    cdef struct Ending:
        double count, ddof
        double of_nothing[2]
        bint takes_root, adds_pairs
    cdef struct Slabs:
        int64_t count, step, length, ahead
        Places places
        const Selection* selection
    cdef struct States:
        void* data
        int64_t pitch
    cdef struct Finisher:
        ElementType result
        void (*finish)(void* results, States, int64_t count, const Ending*) noexcept nogil
    cdef struct Reducer:
        ElementType source
        int lanes, lane_bytes, fields
        void (*fold_rows)(States, const void** rows, int count, Slabs, bint fresh) noexcept nogil
        void (*fold_runs)(States, const void* runs, Slabs, bint fresh) noexcept nogil
        void (*merge)(States, States others, int64_t first, int64_t count, int64_t later, bint fresh) noexcept nogil
        Finisher finishers[2]
        bint (*decided)(States, int64_t count) noexcept nogil
        bint (*doubts)(States, int64_t count, const Ending*) noexcept nogil
        Gaps gaps
        uint64_t neutral
    Reducer find_reducer(const char* name, ElementType source, ElementType result, bint has_gaps, double count)
    Reducer wide_reducer(const char* name)
    bint has_left_range()
