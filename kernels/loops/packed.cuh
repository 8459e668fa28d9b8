// Arithmetic on two `f16` or `bf16` at once. src/backend/cuda/packed.rs finds where it gives the bits that `f32` would.

#ifndef CASTIRON_PACKED_CUH
#define CASTIRON_PACKED_CUH

namespace castiron::loops {

template <class T, int N>
constexpr bool is_paired = (is_same<T, f16> || is_same<T, bf16>) && N > 1 && CASTIRON_ISA >= 80;

template <class T>
constexpr u32 two_ones = is_same<T, f16> ? 0x3c003c00 : 0x3f803f80;
constexpr u32 two_signs = 0x80008000;

#define CASTIRON_PAIR(T, instruction, operands, ...)                                             \
    u32 y;                                                                                       \
    if constexpr (is_same<T, f16>) asm(instruction ".f16x2 " operands : "=r"(y) : __VA_ARGS__);  \
    if constexpr (is_same<T, bf16>) asm(instruction ".bf16x2 " operands : "=r"(y) : __VA_ARGS__); \
    return y;

// Before sm_90 this is all the arithmetic that `bf16` has.
template <class T>
CASTIRON_DEVICE u32 pair_mul_add(u32 a, u32 b, u32 c) {
    CASTIRON_PAIR(T, "fma.rn", "%0, %1, %2, %3;", "r"(a), "r"(b), "r"(c))
}

template <class T> CASTIRON_DEVICE u32 pair_add(u32 a, u32 b) { return pair_mul_add<T>(a, two_ones<T>, b); }
template <class T> CASTIRON_DEVICE u32 pair_sub(u32 a, u32 b) { return pair_mul_add<T>(b, two_ones<T> | two_signs, a); }
template <class T> CASTIRON_DEVICE u32 pair_mul(u32 a, u32 b) { return pair_mul_add<T>(a, b, two_signs); }
template <class T> CASTIRON_DEVICE u32 pair_minimum(u32 a, u32 b) { CASTIRON_PAIR(T, "min.NaN", "%0, %1, %2;", "r"(a), "r"(b)) }
template <class T> CASTIRON_DEVICE u32 pair_maximum(u32 a, u32 b) { CASTIRON_PAIR(T, "max.NaN", "%0, %1, %2;", "r"(a), "r"(b)) }

// The greater magnitudes, with any signs.
template <class T>
CASTIRON_DEVICE u32 pair_amax(u32 a, u32 b) {
    if constexpr (CASTIRON_ISA >= 89) {
        CASTIRON_PAIR(T, "max.NaN.xorsign.abs", "%0, %1, %2;", "r"(a), "r"(b))
    } else {
        return pair_maximum<T>(a & ~two_signs, b & ~two_signs);
    }
}

#undef CASTIRON_PAIR

#define CASTIRON_PACKED(name)                                                                                      \
    template <class T, int N>                                                                                      \
    CASTIRON_DEVICE Vec<T, N> packed_##name(Vec<T, N> a, Vec<T, N> b) {                                            \
        if constexpr (is_paired<T, N>) {                                                                           \
            CASTIRON_UNROLL                                                                                        \
            for (int i = 0; i < a.word_count; ++i) a.words[i] = pair_##name<T>(a.words[i], b.words[i]);            \
            return a;                                                                                              \
        } else {                                                                                                   \
            return cast<T>(each<f32, N>([](f32 x, f32 y) { return op_##name(x, y); }, cast<f32>(a), cast<f32>(b))); \
        }                                                                                                          \
    }

CASTIRON_PACKED(add)
CASTIRON_PACKED(sub)
CASTIRON_PACKED(mul)
CASTIRON_PACKED(minimum)
CASTIRON_PACKED(maximum)
#undef CASTIRON_PACKED

}  // namespace castiron::loops

#endif
