// The noise of stochastic rounding: 16 bits for each position, a pure function of the seed and the position.

namespace castiron {
namespace detail {

// Philox4x32-10 (Salmon et al., 2011) of one counter: the noise of eight positions.
CASTIRON_FN Vec<u16, 8> philox(u64 seed, u64 counter) {
    u32 a = u32(counter), b = u32(counter >> 32), c = 0, d = 0;
    CASTIRON_UNROLL
    for (u32 round = 0; round < 10; ++round) {
        const ptx::Product first = ptx::multiply_wide(a, 0xd2511f53u);
        const ptx::Product second = round == 0 ? ptx::Product{} : ptx::multiply_wide(c, 0xcd9e8d57u);
        a = ptx::exclusive_or(second.high, b, u32(seed) + round * 0x9e3779b9u);
        c = ptx::exclusive_or(first.high, d, u32(seed >> 32) + round * 0xbb67ae85u);
        b = second.low;
        d = first.low;
    }
    return {{a, b, c, d}};
}

}  // namespace detail

// The noise of N consecutive positions, which wrap at 2^64. Philox runs once for each group of eight they touch.
template <int N>
CASTIRON_FN Vec<u16, N> noise(u64 seed, u64 position) {
    constexpr int groups = (N + 7) / 8, count = 4 * groups + 4;
    const u32 skipped = u32(position) % 8;
    u32 words[count] = {};
    CASTIRON_UNROLL
    for (int i = 0; i <= groups; ++i) {
        if (i < groups || skipped > 8 * groups - N) {
            detail::philox(seed, (position + 8 * i) / 8).to_words(words + 4 * i);
        }
    }
    // Moved down in fixed steps, since a run-time index would put the array in local memory.
    if (N < 8 || skipped != 0) {
        CASTIRON_UNROLL
        for (int i = 0; i + 2 < count; ++i) words[i] = skipped & 4 ? words[i + 2] : words[i];
        CASTIRON_UNROLL
        for (int i = 0; i + 1 < count; ++i) words[i] = skipped & 2 ? words[i + 1] : words[i];
        const u32 halves = skipped & 1 ? 0x5432 : 0x3210;
        CASTIRON_UNROLL
        for (int i = 0; i + 1 < count; ++i) words[i] = detail::permute(words[i], words[i + 1], halves);
    }
    return detail::tidy(Vec<u16, N>::from_words(words));
}

CASTIRON_FN u16 noise(u64 seed, u64 position) { return noise<1>(seed, position).get(0); }

}  // namespace castiron
