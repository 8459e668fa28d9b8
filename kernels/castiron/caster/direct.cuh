// Route::Direct: one hardware conversion, packed where PTX has such a form, and what it takes to overflow as asked.

namespace castiron::detail {

// Infinity is one code above the largest value, so saturating a result is a subtraction.
template <bool Saturate, class T, int N>
CASTIRON_FN Vec<T, N> limit_infinities(Vec<T, N> v) {
    if constexpr (Saturate) {
        constexpr Register<T> infinity = format<T>().largest() + 1, magnitude = format<T>().sign() - 1;
        Unpacked<T, N> lanes;
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) lanes.set_lane(i, v.lane(i) - ((v.lane(i) & magnitude) == infinity));
        v = pack<T>(lanes);
    }
    return v;
}

// The largest magnitude of `from` that rounds, nearest-even, to a finite value of the narrower `to`.
CASTIRON_FN constexpr u32 last_before_overflow(DType from, DType to) {
    const u64 largest = format(to).largest(), half_step = 1ull << (format(from).mantissa - format(to).mantissa - 1);
    return u32(cast_bits(largest, to, from) + half_step - largest % 2);
}

// From f32 or f16. The instructions always saturate; infinity or NaN, when wanted, is one code further.
template <class Dst, bool Saturate, class Src, int N>
CASTIRON_FN Vec<Dst, N> narrow_packed(Vec<Src, N> v) {
    [[maybe_unused]] constexpr u32 last = last_before_overflow(dtype_of<Src>, dtype_of<Dst>);
    Vec<Dst, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < result.word_count; ++i) {
        if constexpr (is_same<Src, f32>) {
            result.words[i] =
                ptx::narrow_four<Dst>(v.word(4 * i), v.word(4 * i + 1), v.word(4 * i + 2), v.word(4 * i + 3));
            if constexpr (!Saturate) {
                CASTIRON_UNROLL
                for (int k = 0; k < lesser(N, 4); ++k) {
                    if (ptx::less<Src>(last, ptx::absolute(v.words[4 * i + k]))) result.words[i] += 1u << 8 * k;
                }
            }
        } else {
            result.words[i] = ptx::narrow_four_halves<Dst>(v.word(2 * i), v.word(2 * i + 1));
            if constexpr (!Saturate) {
                const u32 low = ptx::less<Src>(in_each_lane<Src>(last), v.word(2 * i) & 0x7fff7fff);
                const u32 high = ptx::less<Src>(in_each_lane<Src>(last), v.word(2 * i + 1) & 0x7fff7fff);
                result.words[i] += permute(low, high, 0x6420) & 0x01010101;
            }
        }
    }
    return result;
}

template <class Src, int N>
CASTIRON_FN Vec<f16, N> widen_packed(Vec<Src, N> v) {
    v = tidy(v);
    Vec<f16, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < result.word_count; ++i) {
        if constexpr (has_packed_cvt(dtype_of<Src>, CASTIRON_ISA)) {
            result.words[i] = ptx::widen_two<Src>(u16(v.words[i / 2] >> i % 2 * 16));
        } else {
            static_assert(is_same<Src, f8e5m2>, "it is the top byte of an f16");
            result.words[i] = permute(v.words[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
        }
    }
    return result;
}

template <int N>
CASTIRON_FN Vec<f32, N> widen_bf16(Vec<bf16, N> v) {
    Vec<f32, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) result.words[i] = i % 2 ? v.words[i / 2] & 0xffff0000 : v.words[i / 2] << 16;
    return result;
}

template <class Dst, Round R, bool Saturate, class Src, int N>
CASTIRON_FN Vec<Dst, N> direct(Vec<Src, N> v) {
    static_assert(is_direct(dtype_of<Src>, dtype_of<Dst>, R, CASTIRON_ISA));
    if constexpr (!is_float<Dst> && width_of<Dst> == 4 && is_same<Src, f32> && CASTIRON_ISA >= 89) {
        // Only bytes have a packed conversion.
        CASTIRON_UNROLL
        for (u32& word : v.words) word = ptx::clamp(word, -i32(format<Dst>().sign()), format<Dst>().largest());
        return reinterpret<Dst>(direct<Select<format<Dst>().is_signed(), i8, u8>, R, true>(v));
    } else if constexpr (!is_float<Dst> && sizeof(Dst) < 4) {
        // ptxas merges the two steps into one packed instruction where the GPU has it.
        return cast_integer<Dst, true>(direct<i32, R, true>(v));
    } else if constexpr (!is_float<Src> && sizeof(Src) < 4) {
        return direct<Dst, R, Saturate>(cast_integer<i32, false>(v));
    } else if constexpr (sizeof(Dst) == 1) {
        return narrow_packed<Dst, Saturate>(v);
    } else if constexpr (sizeof(Src) == 1) {
        return limit_infinities<Saturate>(widen_packed(v));
    } else if constexpr (is_same<Src, bf16> && is_same<Dst, f32>) {
        return limit_infinities<Saturate>(widen_bf16(v));
    } else if constexpr (is_same<Src, f32> && sizeof(Dst) == 2 && CASTIRON_ISA >= 80 &&
                         (R == Round::NearestEven || R == Round::TowardZero)) {
        constexpr bool in_hardware = Saturate && ptx::narrow_two_saturates;
        Vec<Dst, N> result;
        CASTIRON_UNROLL
        for (int i = 0; i < result.word_count; ++i) {
            result.words[i] = ptx::narrow_two<Dst, R, in_hardware>(v.words[2 * i], v.word(2 * i + 1));
        }
        return limit_infinities<Saturate && !in_hardware>(result);
    } else {
        Unpacked<Dst, N> lanes;
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) lanes.set_lane(i, ptx::cvt<Dst, R, Src>(v.lane(i)));
        return limit_infinities<Saturate && is_float<Dst>>(pack<Dst>(lanes));
    }
}

}  // namespace castiron::detail
