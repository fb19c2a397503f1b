// The row loops of each reduction. All have a general one for each type that values are held in, which can leave
// values out. The compiler takes long over each, so only common element types have a quicker one of their own.
#pragma once

#include <string_view>

#include "reduce_rows.hpp"
#include "transpose.hpp"

namespace fastnn {

struct Request {
    const char* formula;
    ElementType element, value_type, result;
    int64_t count;  // of the values of each result
    bool has_gaps;
    bool joins_states;  // so `value_type` has 64 bits, and nothing is folded
    ResultOptions options;
};

struct Finisher {
    ElementType type;
    void (*finish)(void* results, Table, int64_t outputs, const Request&);
};

// What the engine needs, with the types taken out.
struct Reducer {
    ElementType element;            // that rows must be of
    int lanes, lane_bytes, fields;  // the first is of chains, and the others of totals
    void (*fold_columns)(Table, const Bands&), (*fold_runs)(Table, const Bands&);
    void (*join)(Table, Table others, int64_t count, int64_t later, bool is_first);
    bool (*is_decided)(Table, int64_t outputs);  // null unless further values can leave the results as they are
    Finisher results[2];
    int state_fields;
    void (*store_states)(Table states, Table, int64_t outputs, const Request&);
};

template <class R, class Total> INLINE auto state_at(Table totals, int64_t i, int64_t count) {
    const auto total = with_count<typename R::Total>(total_at<Total>(totals, i), count);
    return widened<typename R::State>(total);
}

template <class R, class Total, int NUMBER, class D>
void finish(void* results, Table totals, int64_t outputs, const Request& given) {
    constexpr int L = lanes<typename Total::Lane>;
    const Request request = given;  // which no result can then alias
    const auto put = [&](D* to, int64_t i) INLINED {
        const auto values =
            one_result<NUMBER>(R::result(state_at<R, Total>(totals, i, request.count), request.options));
        if constexpr (is_complex<D>) unrolled(L, [&](int l) INLINED { to[l] = {values.real[l], values.imag[l]}; });
        else store_as(to, values);
    };
    int64_t i = 0;
    for (; i + L <= outputs; i += L) {
        prefetch((D*)results + i, 2048);
        put((D*)results + i, i);
    }
    if (i == outputs) return;
    D last[std::max<int>(L, 64 / sizeof(D))];
    put(last, i);
    copy_short((D*)results + i, last, (outputs - i) * sizeof(D));
}

template <class R, class Total, int NUMBER> Finisher finisher(ElementType wanted) {
    using Values = decltype(one_result<NUMBER>(R::result(typename R::State{}, {})));
    if constexpr (same<Values, Complex<Doubles>>) {
        return {COMPLEX128, finish<R, Total, NUMBER, Complex<double>>};
    } else {
        // Others finish in double, and `Operand.write` converts that: beside their arithmetic, it costs little.
        if constexpr (same<Values, Doubles> && FIELDS<Total> <= 3)
            if (wanted == FLOAT32) return {FLOAT32, finish<R, Total, NUMBER, float>};
        return {type_of<LaneOf<Values>>(), finish<R, Total, NUMBER, LaneOf<Values>>};
    }
}

template <class R, class Total> void store_states(Table states, Table totals, int64_t outputs, const Request& request) {
    using T = typename R::State::Lane;
    for (int64_t i = 0; i < outputs; i += lanes<T>) {
        const auto state = state_at<R, Total>(totals, i, request.count);
        unrolled(FIELDS<typename R::State>, [&](int f) INLINED {
            Widest<T>* to = (Widest<T>*)states.data + f * states.pitch + i;
            for (int lane = 0; lane < lanes<T>; lane += lanes<Widest<T>>)
                store(to + lane, load_as<Widest<T>>((const T*)&state + f * lanes<T> + lane));
        });
    }
}

template <class R, class Total> Reducer without_folds(const Request& request) {
    using T = typename Total::Lane;
    Reducer found{request.value_type, lanes<T>, sizeof(T), FIELDS<Total>};
    found.join = join_totals<Total>;
    found.state_fields = FIELDS<typename R::State>, found.store_states = store_states<R, Total>;
    found.results[0] = finisher<R, Total, 0>(request.result);
    if constexpr (is_pair<decltype(R::result(typename R::State{}, {}))>)
        found.results[1] = finisher<R, Total, 1>(request.result);
    if constexpr (R::STOPS_EARLY)
        found.is_decided = [](Table totals, int64_t outputs) {
            for (int64_t i = 0; i < outputs; i++)
                if (!R::is_decided(from_fields<Total>([&](int) { return splat(((T*)totals.data)[i]); }))[0])
                    return false;
            return true;
        };
    return found;
}

template <class R, class E, class Chain, class Total, bool HAS_GAPS, class Careful = Chain>
Reducer with_folds(const Request& request) {
    using Loops = Folds<E, Chain, Total, HAS_GAPS, R::HAS_WEIGHTS, R::HAS_SHORT_CHAINS, Careful>;
    Reducer found = without_folds<R, Total>(request);
    found.element = type_of<E>(), found.lanes = Loops::L;
    found.fold_columns = Loops::fold_columns, found.fold_runs = Loops::fold_runs;
    return found;
}

// For elements of type E, of which none is left out.
template <class R, class E, class Chain = Uncounted<typename R::Chain>, class Total = Uncounted<typename R::Total>>
Reducer quick(const Request& request) {
    return with_folds<R, E, Chain, Total, false>(request);
}

template <template <class> class R, class... Values> Reducer general(const Request& request, ElementType value_type) {
    return for_type<Values...>(value_type, [&](auto value) {
        using S = decltype(value);
        if (request.joins_states) return without_folds<R<Widest<S>>, typename R<Widest<S>>::State>(request);
        using Chain = typename R<S>::Chain;
        return with_folds<R<S>, S, decltype(quicker(Chain{})), typename R<S>::Total, true, Chain>(request);
    });
}

inline Reducer find_general(const Request& request) {
#define TRY(name, ...) \
    if (std::string_view(request.formula) == #name) return general<name, __VA_ARGS__>(request, request.value_type);
    FOR_EACH_REDUCTION(TRY)
    return {};
}

// Small integers are summed in lanes that are just twice as wide.
template <class E> using TwiceAsWide = Either<sizeof(E) == 2, int32_t, Either<same<E, int8_t>, int16_t, uint16_t>>;

template <template <class> class R> Reducer quick_sum(const Request& r) {
    // For a float16 result, float32 has digits and range to spare, and a vector takes one conversion and not three.
    if (r.element == FLOAT16 && r.result == FLOAT16) return quick<R<float>, Half, Sum<float>, Sum<double>>(r);
    return for_type<Bool, int8_t, uint8_t, int16_t, uint16_t, int, Half, BFloat, float, double>(r.element, [&](auto e) {
        using E = decltype(e);
        if constexpr (is_whole<E> && sizeof(E) <= 2) return quick<R<float>, E, Sum<TwiceAsWide<E>>, Sum<u64>>(r);
        else return quick<R<Either<same<E, double>, double, float>>, E>(r);
    });
}

template <template <class> class R> Reducer quick_extreme(const Request& r) {
    const ElementType element = r.element == BOOL ? UINT8 : r.element;
    return for_type<int8_t, uint8_t, int16_t, uint16_t, int, unsigned, i64, Half, BFloat, float, double>(
        element, [&](auto e) { return quick<R<Either<is_half<decltype(e)>, float, decltype(e)>>, decltype(e)>(r); });
}

template <template <class> class R> Reducer quick_place(const Request& r) {
    if (r.element == UINT8) return quick<R<int>, uint8_t>(r);
    return for_type<int, float>(r.value_type,
                                [&](auto value) { return quick<R<decltype(value)>, decltype(value)>(r); });
}

template <template <class> class R> Reducer quick_search(const Request& r) {
    if (r.value_type == FLOAT32) return quick<R<float>, float>(r);
    if (r.value_type == FLOAT64 || size_of(r.element) > 4) return {};
    Reducer found = size_of(r.element) == 1   ? quick<R<uint8_t>, uint8_t>(r)
                    : size_of(r.element) == 2 ? quick<R<uint16_t>, uint16_t>(r)
                                              : quick<R<unsigned>, unsigned>(r);
    found.element = r.element;  // signed or not, only 0 is false
    return found;
}

template <template <class> class Formula> Reducer quick_variance(const Request& r) {
    using R = Formula<float>;
    if (r.element == COMPLEX64)
        return quick<Formula<Complex<double>>, Complex<float>, Parts<Counted<Powers>>, Parts<Counted<PowerSums>>>(r);
    if (r.element == UINT8 && r.count < BytePowers<int>::MOST_TERMS)
        return quick<R, uint8_t, BytePowers<int>, BytePowers<double>>(r);
    return r.value_type == FLOAT32 ? quick<R, float>(r) : Reducer{};
}

template <template <class> class R> Reducer quick_float(const Request& r) {
    return for_type<float, double>(r.value_type,
                                   [&](auto value) { return quick<R<decltype(value)>, decltype(value)>(r); });
}

// Joins of exponentials are costly. So short runs are turned into columns, whose tops are then found first.
template <class T> void fold_log_sum_runs(Table totals, const Bands& s) {
    using Loops = Folds<T, Exponentials<Sum<T>>, LogSumExp<T>, false, false, true>;
    constexpr int L = lanes<T>, BLOCK = 16 / sizeof(T), LONGEST = 32;
    if (s.length > LONGEST) return Loops::fold_runs(totals, s);
    for (i64 run = 0; run < s.count; run += L) {
        T* lines[L];
        unrolled(L, [&](int i) INLINED { lines[i] = (T*)Loops::row_of(s, std::min(run + i, s.count - 1), 0).values; });
        Vec<T> columns[LONGEST], top = -infinity<T>(), lower{}, other_ties = splat<T>(s.length - 1);
        for (i64 i = 0; i < s.length; i += BLOCK) {
            const i64 position = std::max<i64>(std::min(i, s.length - BLOCK), 0);
            transpose<true>((T*)(columns + position), L, lines, position);
        }
        for (i64 i = 0; i < s.length; i++) top = extreme<true>(columns[i], top);
        for (i64 i = 0; i < s.length; i++) {
            prefetch(lines[0], s.ahead + i * VECTOR_BYTES);
            lower += zero_unless(columns[i] != top, Exponential<T>(columns[i] - top).lifted());
            other_ties -= zero_unless(columns[i] != top, splat<T>(1));
        }
        join_to(totals, run, LogSumExp<T>{top, Compensated<T>::of(lower * Exponential<T>::DROP + other_ties)},
                s.is_first);
    }
}

inline Reducer quick_log_sum(const Request& r) {
    Reducer found = quick_float<LogSumExpOf>(r);
    found.fold_runs = r.value_type == FLOAT32 ? fold_log_sum_runs<float> : fold_log_sum_runs<double>;
    return found;
}

inline Reducer quick_wrapping_sum(const Request& r) {
    return for_type<Bool, int8_t, uint8_t, int16_t, uint16_t, int, unsigned, i64>(r.element, [&](auto e) {
        using E = decltype(e);
        return quick<WrappingSumOf<u64>, E, Sum<Either<sizeof(E) <= 2, TwiceAsWide<E>, u64>>>(r);
    });
}

inline Reducer find_quick(const Request& r) {
    const std::string_view name = r.formula;
    if (name == "SumOf") return quick_sum<SumOf>(r);
    if (name == "MeanOf") return quick_sum<MeanOf>(r);
    if (name == "NormOf") return quick_float<NormOf>(r);
    if (name == "ProductOf") return quick_float<ProductOf>(r);
    if (name == "LogSumExpOf") return quick_log_sum(r);
    if (name == "WrappingSumOf") return quick_wrapping_sum(r);
    if (name == "MinOf") return quick_extreme<MinOf>(r);
    if (name == "MaxOf") return quick_extreme<MaxOf>(r);
    if (name == "MinMaxOf") return quick_extreme<MinMaxOf>(r);
    if (name == "ArgMinOf") return quick_place<ArgMinOf>(r);
    if (name == "ArgMaxOf") return quick_place<ArgMaxOf>(r);
    if (name == "AllOf") return quick_search<AllOf>(r);
    if (name == "AnyOf") return quick_search<AnyOf>(r);
    if (name == "VarianceOf") return quick_variance<VarianceOf>(r);
    if (name == "StdOf") return quick_variance<StdOf>(r);
    if (name == "MomentsOf") return quick_variance<MomentsOf>(r);
    return {};
}

// Masks and 8-bit images under a mask, for which the general loops' lanes are needlessly wide.
inline Reducer find_for_masked_bytes(const Request& r) {
    const std::string_view name = r.formula;
    using B = uint8_t;
    if (name == "WrappingSumOf") return with_folds<WrappingSumOf<u64>, B, Sum<uint16_t>, Sum<u64>, true>(r);
    if (name == "MinOf") return general<MinOf, B>(r, UINT8);
    if (name == "MaxOf") return general<MaxOf, B>(r, UINT8);
    if (name == "AllOf") return general<AllOf, B>(r, UINT8);
    if (name == "AnyOf") return general<AnyOf, B>(r, UINT8);
    return {};
}

// One without `join` if there is none.
inline Reducer find_reducer(const Request& request) {
    Reducer found{};
    if (request.joins_states) return find_general(request);
    if (!request.has_gaps) found = find_quick(request);
    else if (request.element == UINT8 || request.element == BOOL) found = find_for_masked_bytes(request);
    return found.join ? found : find_general(request);
}

}  // namespace fastnn
