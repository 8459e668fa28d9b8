// Route::Integer: between integers, and to and from boolean.

namespace castiron::detail {

template <class Src, int N>
CASTIRON_FN Vec<boolean, N> to_boolean(Vec<Src, N> v) {
    constexpr Format from = format<Src>();
    // -0 is false, but the NaN that stands in its place is true.
    constexpr u64 significant = from.mask() - (from.is_float() && from.kind != Kind::Fnuz ? from.sign() : 0);
    if constexpr (from.kind == Kind::Scale) {
        return Vec<boolean, N>::splat({1});
    } else if constexpr (sizeof(Src) == 1) {
        Vec<boolean, N> result;
        CASTIRON_UNROLL
        for (int i = 0; i < v.word_count; ++i) {
            const u32 word = v.words[i] & in_each_lane<Src>(significant);
            result.words[i] = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) >> 7 & 0x01010101;
        }
        return result;
    } else {
        Vec<u32, N> lanes;
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) lanes.words[i] = (v.lane(i) & Register<Src>(significant)) != 0;
        return pack<boolean>(lanes);
    }
}

// Element i of an 8- to 64-bit integer type, as a 32- or 64-bit integer.
template <class Src, int N>
CASTIRON_FN auto extended(Vec<Src, N> v, int i) {
    if constexpr (sizeof(Src) >= 4) {
        return Src(v.lane(i));
    } else {
        const u32 low = i * sizeof(Src) % 4, high = low + sizeof(Src) - 1, fill = Src(-1) < 0 ? high + 8 : 4;
        const u32 selector = low | (sizeof(Src) == 2 ? high : fill) << 4 | fill * 0x1100;
        return i32(permute(v.words[i * sizeof(Src) / 4], 0, selector));
    }
}

template <class Dst, bool Saturate, class Src, int N>
CASTIRON_FN Vec<Dst, N> cast_integer(Vec<Src, N> v) {
    constexpr Format from = format<Src>(), to = format<Dst>();
    constexpr bool clamps_high = Saturate && to.largest() < from.largest();
    constexpr bool clamps_low = Saturate && to.sign() < from.sign();
    if constexpr (sizeof(Dst) == sizeof(Src) && to.bits <= from.bits && !clamps_high && !clamps_low) {
        return reinterpret<Dst>(v);
    } else if constexpr (from.bits == 4) {
        Vec<Select<from.is_signed(), i8, u8>, N> bytes;
        CASTIRON_UNROLL
        for (int i = 0; i < v.word_count; ++i) {
            bytes.words[i] = (v.words[i] & 0x0f0f0f0f) + (v.words[i] & in_each_lane<Src>(from.sign())) * 0x1e;
        }
        return cast_integer<Dst, Saturate>(bytes);
    } else if constexpr (CASTIRON_ISA && (clamps_high || clamps_low) && from.precision() < 32 &&
                         (to.bits == 8 || to.bits == 16)) {
        const Vec<i32, N> wide = cast_integer<i32, false>(v);
        Vec<Dst, N> result;
        CASTIRON_UNROLL
        for (int i = 0; i < result.word_count; ++i) {
            const int first = i * 4 / int(sizeof(Dst));
            u32 above = 0;
            if constexpr (to.bits == 8 && N > 2) {
                above = ptx::pack_saturated<Dst>(wide.words[first + 2], wide.words[first + 3], 0);
            }
            result.words[i] = ptx::pack_saturated<Dst>(wide.words[first], wide.word(first + 1), above);
        }
        return result;
    } else {
        Unpacked<Dst, N> lanes;
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) {
            auto x = extended(v, i);
            if constexpr (clamps_high) x = lesser(x, decltype(x)(to.largest()));
            if constexpr (clamps_low) x = greater(x, decltype(x)(-i64(to.sign())));
            lanes.set_lane(i, Register<Dst>(x));
        }
        return pack<Dst>(lanes);
    }
}

// False is code 0 in every type, so the result is 0 or 1 times the code of one.
template <class Dst, int N>
CASTIRON_FN Vec<Dst, N> from_boolean(Vec<boolean, N> v) {
    constexpr u64 one = cast_bits(1, DType::boolean, dtype_of<Dst>);
    Vec<Dst, N> result = reinterpret<Dst>(cast_integer<Bits<Dst>, false>(reinterpret<u8>(to_boolean(v))));
    if constexpr (sizeof(Dst) == 8) {
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) result.set_lane(i, result.lane(i) * one);
    } else {
        CASTIRON_UNROLL
        for (int i = 0; i < result.word_count; ++i) result.words[i] *= u32(one);
    }
    return result;
}

}  // namespace castiron::detail
