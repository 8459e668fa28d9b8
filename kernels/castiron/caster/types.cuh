// The C++ types that hold each format: ours, the built-in ones, PyTorch's, and NVIDIA's where their headers came first.

// Declared here, so that PyTorch's headers may come before this one, after it, or not at all.
namespace c10 {
struct Half;
struct BFloat16;
struct Float8_e4m3fn;
struct Float8_e4m3fnuz;
struct Float8_e5m2;
struct Float8_e5m2fnuz;
struct Float8_e8m0fnu;
}  // namespace c10

namespace castiron {

// One element per struct. Unused bits are ignored on reading and written as zero; any non-zero boolean is true.
struct boolean { u8 bits; };
struct i4 { u8 bits; };
struct u4 { u8 bits; };
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct f8e4m3 { u8 bits; };
struct f8e5m2 { u8 bits; };
struct f8e4m3fnuz { u8 bits; };
struct f8e5m2fnuz { u8 bits; };
struct f8e8m0 { u8 bits; };
struct f6e2m3 { u8 bits; };
struct f6e3m2 { u8 bits; };
struct f4e2m1 { u8 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// Says what a type holds. Specialise it for your own, which must be default-constructible and copyable by its bytes:
//
//     template <> struct castiron::Contents<MyHalf> : castiron::Holds<castiron::f16> {};
template <class T>
struct Contents {
    static_assert(sizeof(T) == 0, "castiron does not know this type. Include NVIDIA's headers first, and specialise "
                                  "castiron::Contents for a type of your own");
};

// N elements of a type that castiron knows, as they lie in an array.
template <class E, int N = 1>
struct Holds {
    using Element = typename Contents<E>::Element;
    static constexpr DType dtype = Contents<E>::dtype;
    static constexpr int count = N * Contents<E>::count;
};

#define CASTIRON_ELEMENT(element)                      \
    template <>                                        \
    struct Contents<element> {                         \
        using Element = element;                       \
        static constexpr DType dtype = DType::element; \
        static constexpr int count = 1;                \
    };
#define CASTIRON_HOLDS(Type, element, count) \
    template <> struct Contents<Type> : Holds<element, count> {};

CASTIRON_ELEMENT(boolean) CASTIRON_ELEMENT(i4) CASTIRON_ELEMENT(u4) CASTIRON_ELEMENT(i8) CASTIRON_ELEMENT(u8)
CASTIRON_ELEMENT(i16) CASTIRON_ELEMENT(u16) CASTIRON_ELEMENT(i32) CASTIRON_ELEMENT(u32) CASTIRON_ELEMENT(i64)
CASTIRON_ELEMENT(u64) CASTIRON_ELEMENT(f16) CASTIRON_ELEMENT(bf16) CASTIRON_ELEMENT(f32) CASTIRON_ELEMENT(f64)
CASTIRON_ELEMENT(f8e4m3) CASTIRON_ELEMENT(f8e5m2) CASTIRON_ELEMENT(f8e4m3fnuz) CASTIRON_ELEMENT(f8e5m2fnuz)
CASTIRON_ELEMENT(f8e8m0) CASTIRON_ELEMENT(f6e2m3) CASTIRON_ELEMENT(f6e3m2) CASTIRON_ELEMENT(f4e2m1)

namespace detail {

template <bool Condition, class Yes, class No> struct Choice { using Type = Yes; };
template <class Yes, class No> struct Choice<false, Yes, No> { using Type = No; };
template <bool Condition, class Yes, class No> using Select = typename Choice<Condition, Yes, No>::Type;

template <class T, class A, class B, class C, class D>
using BySize = Select<sizeof(T) == 1, A, Select<sizeof(T) == 2, B, Select<sizeof(T) == 4, C, D>>>;

// For the built-in integers whose size or sign depends on the platform.
template <class T>
using LikeInteger = Holds<Select<(T(-1) < T(1)), BySize<T, i8, i16, i32, i64>, BySize<T, u8, u16, u32, u64>>>;

}  // namespace detail

template <> struct Contents<char> : detail::LikeInteger<char> {};
template <> struct Contents<wchar_t> : detail::LikeInteger<wchar_t> {};
template <> struct Contents<char16_t> : detail::LikeInteger<char16_t> {};
template <> struct Contents<char32_t> : detail::LikeInteger<char32_t> {};
template <> struct Contents<long> : detail::LikeInteger<long> {};
template <> struct Contents<unsigned long> : detail::LikeInteger<unsigned long> {};
CASTIRON_HOLDS(bool, boolean, 1)

CASTIRON_HOLDS(::c10::Half, f16, 1) CASTIRON_HOLDS(::c10::BFloat16, bf16, 1)
CASTIRON_HOLDS(::c10::Float8_e4m3fn, f8e4m3, 1) CASTIRON_HOLDS(::c10::Float8_e4m3fnuz, f8e4m3fnuz, 1)
CASTIRON_HOLDS(::c10::Float8_e5m2, f8e5m2, 1) CASTIRON_HOLDS(::c10::Float8_e5m2fnuz, f8e5m2fnuz, 1)
CASTIRON_HOLDS(::c10::Float8_e8m0fnu, f8e8m0, 1)

#if defined(__CUDACC_RTC__) || defined(__VECTOR_TYPES_H__)
CASTIRON_HOLDS(::float2, f32, 2) CASTIRON_HOLDS(::float4, f32, 4) CASTIRON_HOLDS(::double2, f64, 2)
#endif
#ifdef __CUDA_FP16_TYPES_EXIST__
CASTIRON_HOLDS(::__half, f16, 1) CASTIRON_HOLDS(::__half2, f16, 2)
#endif
#ifdef __CUDA_BF16_TYPES_EXIST__
CASTIRON_HOLDS(::__nv_bfloat16, bf16, 1) CASTIRON_HOLDS(::__nv_bfloat162, bf16, 2)
#endif
#ifdef __CUDA_FP8_TYPES_EXIST__
CASTIRON_HOLDS(::__nv_fp8_e4m3, f8e4m3, 1) CASTIRON_HOLDS(::__nv_fp8_e5m2, f8e5m2, 1)
CASTIRON_HOLDS(::__nv_fp8x2_e4m3, f8e4m3, 2) CASTIRON_HOLDS(::__nv_fp8x2_e5m2, f8e5m2, 2)
CASTIRON_HOLDS(::__nv_fp8x4_e4m3, f8e4m3, 4) CASTIRON_HOLDS(::__nv_fp8x4_e5m2, f8e5m2, 4)
#if defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
CASTIRON_HOLDS(::__nv_fp8_e8m0, f8e8m0, 1) CASTIRON_HOLDS(::__nv_fp8x2_e8m0, f8e8m0, 2)
CASTIRON_HOLDS(::__nv_fp8x4_e8m0, f8e8m0, 4)
#endif
#endif

#undef CASTIRON_ELEMENT
#undef CASTIRON_HOLDS

namespace detail {

// A type's contents, checked where the type is used.
template <class T>
struct Traits : Contents<T> {
    static_assert(sizeof(T) == Contents<T>::count * sizeof(typename Contents<T>::Element),
                  "this type's size is not that of what its castiron::Contents says that it holds");
};
template <class T> struct Traits<const T> : Traits<T> {};

template <class T>
using Element = typename Traits<T>::Element;

template <class T>
CASTIRON_FN constexpr Format format() {
    return format(Traits<T>::dtype);
}

template <int Bytes>
CASTIRON_FN void copy_bytes(void* to, const void* from) {
#if defined(__CUDACC_RTC__) || defined(__NVCC__)
    memcpy(to, from, Bytes);
#elif defined(__GNUC__) || defined(__clang__)
    __builtin_memcpy(to, from, Bytes);
#else
    for (int i = 0; i < Bytes; ++i) static_cast<u8*>(to)[i] = static_cast<const u8*>(from)[i];
#endif
}

}  // namespace detail

template <class T> constexpr DType dtype_of = detail::Traits<T>::dtype;
template <class T> constexpr bool is_float = detail::format<T>().is_float();

// The bits that an element takes in a tensor, where only the 4-bit types share a byte.
template <class T> constexpr int width_of = detail::format<T>().bits == 4 ? 4 : 8 * int(sizeof(detail::Element<T>));

template <class T>
using Bits = detail::BySize<T, u8, u16, u32, u64>;

template <class T>
CASTIRON_FN Bits<T> to_bits(T x) {
    Bits<T> bits;
    detail::copy_bytes<sizeof(T)>(&bits, &x);
    return bits;
}

template <class T>
CASTIRON_FN T from_bits(Bits<T> bits) {
    if constexpr (is_same<T, bool>) bits = bits != 0;
    T x;
    detail::copy_bytes<sizeof(T)>(&x, &bits);
    return x;
}

template <class T>
CASTIRON_FN bool is_nan(T x) {
    static_assert(detail::Traits<T>::count == 1, "is_nan takes one element");
    constexpr detail::Format f = detail::format<T>();
    if constexpr (f.kind == detail::Kind::Ieee) {
        return Bits<T>(castiron::to_bits(x) & Bits<T>(f.sign() - 1)) > Bits<T>(f.largest() + 1);
    } else {
        return f.is_nan(castiron::to_bits(x));
    }
}

}  // namespace castiron
