// Route::Table for 4-bit sources: the 16 results are constants, and a byte permutation picks four at a time.

namespace castiron::detail {

// One byte of the results for the eight codes from `first`.
CASTIRON_FN constexpr u64 table_row(DType from, DType to, Round round, bool saturate, int first, int byte) {
    u64 row = 0;
    for (int i = 0; i < 8; ++i) {
        row |= (recode(first + i, format(from), format(to), {round, no_noise}, saturate) >> 8 * byte & 0xff) << 8 * i;
    }
    return row;
}

template <class Dst, Round R, bool Saturate, class Src, int Byte>
CASTIRON_FN u32 look_up_bytes(u32 selector, u32 in_upper_half) {
    constexpr u64 lower = table_row(dtype_of<Src>, dtype_of<Dst>, R, Saturate, 0, Byte);
    constexpr u64 upper = table_row(dtype_of<Src>, dtype_of<Dst>, R, Saturate, 8, Byte);
    const u32 from_lower = permute(u32(lower), u32(lower >> 32), selector);
    if constexpr (lower == upper) {
        return from_lower;
    } else {
        return blend(in_upper_half, permute(u32(upper), u32(upper >> 32), selector), from_lower);
    }
}

template <class Dst, Round R, bool Saturate, class Src, int N>
CASTIRON_FN Vec<Dst, N> look_up(Vec<Src, N> v) {
    static_assert(width_of<Src> == 4 && sizeof(Dst) <= 2);
    Vec<Dst, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < v.word_count; ++i) {
        const u32 indices = v.words[i] & 0x07070707;
        const u32 selector = permute(indices + (indices >> 4), 0, 0x4420);
        const u32 in_upper_half = spread_top_bits<u8>(v.words[i] << 4);
        const u32 low = look_up_bytes<Dst, R, Saturate, Src, 0>(selector, in_upper_half);
        if constexpr (sizeof(Dst) == 1) {
            result.words[i] = low;
        } else {
            const u32 high = look_up_bytes<Dst, R, Saturate, Src, 1>(selector, in_upper_half);
            result.words[2 * i] = permute(low, high, 0x5140);
            if constexpr (N > 2) result.words[2 * i + 1] = permute(low, high, 0x7362);
        }
    }
    return result;
}

}  // namespace castiron::detail
