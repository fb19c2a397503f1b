// The row loops of each reduction. All have a general one for each type that values are held in, which can leave
// values out. The compiler takes long over each, so only common element types have a quicker one of their own.
#pragma once

#include <string_view>

#include "short_runs.hpp"

namespace fastnn {

struct Request {
    const char* formula;
    ElementType element, value_type, result;
    int64_t count;  // of the values of each result
    bool has_gaps, returns_states;
    bool joins_states;  // so `value_type` has 64 bits, and nothing is folded
    ResultOptions options;
};

// It writes whole vectors. A result has one field, and states have theirs as words of 64 bits.
struct Finisher {
    ElementType type;
    int fields;
    void (*finish)(Table results, Table totals, int64_t outputs, const Request&);
};

// What the engine needs, with the types taken out.
struct Reducer {
    ElementType element;                          // that rows must be of
    int lanes, lane_bytes, fields, state_fields;  // the first is of chains, and the next two of totals
    void (*join)(Table, Table others, int64_t count, int64_t later, bool is_first);
    void (*fold_columns)(Table, const Bands&), (*fold_runs)(Table, const Bands&);
    bool (*is_decided)(Table, int64_t outputs);  // null unless further values can leave the results as they are
    Finisher results[2];
};

template <class R, class Total> INLINE auto state_at(Table totals, int64_t i, int64_t count) {
    return widened<typename R::State>(with_count<typename R::Total>(total_at<Total>(totals, i), count));
}

template <class R, class Total, int NUMBER, class D>
void finish(Table results, Table totals, int64_t outputs, const Request& given) {
    constexpr int L = lanes<typename Total::Lane>;
    const Request request = given;  // which no result can then alias
    for (int64_t i = 0; i < outputs; i += L) {
        const auto values =
            one_result<NUMBER>(R::result(state_at<R, Total>(totals, i, request.count), request.options));
        D* const to = (D*)results.data + i;
        prefetch(to, AHEAD);
        if constexpr (is_complex<D>) unrolled(L, [&](int l) INLINED { to[l] = {values.real[l], values.imag[l]}; });
        else store_as(to, values);
    }
}

template <class R, class Total, int NUMBER> Finisher finisher(ElementType wanted) {
    using Values = decltype(one_result<NUMBER>(R::result(typename R::State{}, {})));
    // Others finish in double, and `Operand.write` converts that: beside their arithmetic, it costs little.
    if constexpr (same<Values, Doubles> && FIELDS<Total> <= 3)
        if (wanted == FLOAT32) return {FLOAT32, 1, finish<R, Total, NUMBER, float>};
    if constexpr (same<Values, Complex<Doubles>>) return {COMPLEX128, 1, finish<R, Total, NUMBER, Complex<double>>};
    else return {type_of<LaneOf<Values>>(), 1, finish<R, Total, NUMBER, LaneOf<Values>>};
}

template <class R, class Total> void store_states(Table states, Table totals, int64_t outputs, const Request& request) {
    using T = typename R::State::Lane;
    for (int64_t i = 0; i < outputs; i += lanes<T>) {
        const auto state = state_at<R, Total>(totals, i, request.count);
        for (int f = 0; f < FIELDS<typename R::State>; f++)
            std::copy_n((const T*)&state + f * lanes<T>, lanes<T>, (Widest<T>*)states.data + f * states.pitch + i);
    }
}

template <class R, class Total> Reducer without_folds(const Request& request) {
    using T = typename Total::Lane;
    Reducer found{request.value_type,        lanes<T>,          sizeof(T), FIELDS<Total>,
                  FIELDS<typename R::State>, join_totals<Total>};
    found.results[0] = request.returns_states ? Finisher{UINT64, found.state_fields, store_states<R, Total>}
                                              : finisher<R, Total, 0>(request.result);
    if constexpr (is_pair<decltype(R::result(typename R::State{}, {}))>)
        found.results[1] = finisher<R, Total, 1>(request.result);
    if constexpr (R::STOPS_EARLY)
        found.is_decided = [](Table totals, int64_t outputs) {
            const T* const first = (const T*)totals.data;
            return std::all_of(first, first + outputs, [](T bits) { return R::is_decided({{{splat(bits)}}})[0]; });
        };
    return found;
}

// For elements of type E.
template <class R, class E, bool HAS_GAPS = false, class Chain = Held<HAS_GAPS, typename R::Chain>,
          class Total = Held<HAS_GAPS, typename R::Total>>
Reducer with_folds(const Request& request) {
    using Loops = Folds<E, Chain, Total, HAS_GAPS, R::HAS_WEIGHTS, R::HAS_SHORT_CHAINS>;
    Reducer found = without_folds<R, Total>(request);
    found.element = type_of<E>(), found.lanes = Loops::L;
    found.fold_columns = Loops::fold_columns, found.fold_runs = Loops::fold_runs;
    return found;
}

// For elements that are converted to the type of the values, if that is one of these.
template <template <class> class R, bool HAS_GAPS, class... Values> Reducer of_values(const Request& r) {
    return for_type<Values...>(r.value_type,
                               [&](auto s) { return with_folds<R<decltype(s)>, decltype(s), HAS_GAPS>(r); });
}

template <template <class> class R, template <class> class... Others>
constexpr bool is_one_of = (same<R<float>, Others<float>> || ...);

// Small integers are summed in lanes that are just twice as wide.
template <class E> using ShortSum = Sum<Either<sizeof(E) == 2, int32_t, Either<same<E, int8_t>, int16_t, uint16_t>>>;

// Where no value is left out.
template <template <class> class R> Reducer find_quick(const Request& r) {
    if constexpr (is_one_of<R, SumOf, MeanOf, WrappingSumOf>) {
        if (size_of(r.element) <= 2 && r.element < FLOAT16)
            return for_type<Bool, int8_t, uint8_t, int16_t, uint16_t>(r.element, [&](auto e) {
                return with_folds<R<float>, decltype(e), false, ShortSum<decltype(e)>, Sum<u64>>(r);
            });
    }
    if constexpr (is_one_of<R, SumOf, MeanOf>) {
        // For a float16 result, float32 has digits and range to spare, and a vector takes one conversion and not three.
        if (r.element == FLOAT16 && r.result == FLOAT16)
            return with_folds<R<float>, Half, false, Sum<float>, Sum<double>>(r);
        if (r.element == FLOAT64) return with_folds<R<double>, double>(r);
        if (r.element == FLOAT32 && r.count <= 64)  // which err by under 32 eps in any order
            return with_folds<R<float>, float, false, Sum<double>, Sum<double>>(r);
        return for_type<int, Half, BFloat, float>(r.element,
                                                  [&](auto e) { return with_folds<R<float>, decltype(e)>(r); });
    } else if constexpr (is_one_of<R, WrappingSumOf>) {
        return for_type<int, unsigned, i64>(r.element, [&](auto e) { return with_folds<R<u64>, decltype(e)>(r); });
    } else if constexpr (is_one_of<R, NormOf, ProductOf>) {
        return of_values<R, false, float, double>(r);
    } else if constexpr (is_one_of<R, LogSumExpOf>) {
        Reducer found = of_values<R, false, float, double>(r);
        found.fold_runs = r.value_type == FLOAT32 ? fold_log_sum_runs<float> : fold_log_sum_runs<double>;
        return found;
    } else if constexpr (is_one_of<R, MinOf, MaxOf, MinMaxOf>) {
        return for_type<int8_t, uint8_t, int16_t, uint16_t, int, unsigned, i64, Half, BFloat, float, double>(
            r.element == BOOL ? UINT8 : r.element,
            [&](auto e) { return with_folds<R<Either<is_half<decltype(e)>, float, decltype(e)>>, decltype(e)>(r); });
    } else if constexpr (is_one_of<R, ArgMinOf, ArgMaxOf>) {
        if (r.element == UINT8) return with_folds<R<int>, uint8_t>(r);
        return for_type<int, float>(r.value_type, [&](auto s) {
            Reducer found = with_folds<R<decltype(s)>, decltype(s)>(r);
            found.fold_runs = fold_place_runs<decltype(s), is_one_of<R, ArgMaxOf>>;
            return found;
        });
    } else if constexpr (is_one_of<R, AllOf, AnyOf>) {
        if (r.element >= FLOAT16 || size_of(r.element) > 4) return of_values<R, false, float>(r);
        Reducer found = size_of(r.element) == 1   ? with_folds<R<uint8_t>, uint8_t>(r)
                        : size_of(r.element) == 2 ? with_folds<R<uint16_t>, uint16_t>(r)
                                                  : with_folds<R<unsigned>, unsigned>(r);
        found.element = r.element;  // signed or not, only 0 is false
        return found;
    } else if constexpr (is_one_of<R, VarianceOf, StdOf, MomentsOf>) {
        if (r.element == COMPLEX64)
            return with_folds<R<Complex128>, Complex64, false, Parts<Counted<Powers>>, Parts<Counted<PowerSums>>>(r);
        if (r.element == UINT8 && r.count < BytePowers<int>::MOST_TERMS)
            return with_folds<R<float>, uint8_t, false, BytePowers<int>, BytePowers<double>>(r);
        return of_values<R, false, float>(r);
    }
    return {};
}

template <template <class> class R, class... Values> Reducer find_for(const Request& r) {
    if (r.joins_states)
        return for_type<Values...>(r.value_type, [&](auto s) {
            return without_folds<R<Widest<decltype(s)>>, typename R<Widest<decltype(s)>>::State>(r);
        });
    if (r.has_gaps && (r.element == UINT8 || r.element == BOOL)) {  // for which the general lanes are needlessly wide
        if constexpr (is_one_of<R, WrappingSumOf>) return with_folds<R<u8>, u8, true, ShortSum<u8>>(r);
        if constexpr (is_one_of<R, MinOf, MaxOf, AllOf, AnyOf>) return with_folds<R<u8>, u8, true>(r);
    }
    const Reducer quick = r.has_gaps ? Reducer{} : find_quick<R>(r);
    return quick.join ? quick : of_values<R, true, Values...>(r);
}

// One without `join` if there is none.
inline Reducer find_reducer(const Request& request) {
#define TRY(name, ...) \
    if (std::string_view(request.formula) == #name) return find_for<name, __VA_ARGS__>(request);
    FOR_EACH_REDUCTION(TRY)
    return {};
}

}  // namespace fastnn
