// Compares a function in one of fastnn's tables with the one in ONNX Runtime's.
#include <type_traits>

// A type of the real header as fastnn spells it.
template <class T> struct Ours {
    using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T> using OursOf = typename Ours<T>::type;
template <> struct Ours<OrtApi> {
    using type = ort::Api;
};
template <> struct Ours<OrtCustomOp> {
    using type = ort::CustomOp;
};
template <class T> struct Ours<const T> {
    using type = const OursOf<T>;
};
template <class T> struct Ours<T*> {
    using type = OursOf<T>*;
};
template <class R, class... A> struct Ours<R(A...)> {
    using type = OursOf<R>(OursOf<A>...);
};
template <class R, class... A> struct Ours<R(A...) noexcept> : Ours<R(A...)> {};

#define CHECK(table, member)                                                     \
    static_assert(offsetof(Ort##table, member) == offsetof(ort::table, member)); \
    static_assert(std::is_same_v<OursOf<decltype(Ort##table::member)>, decltype(ort::table::member)>);
