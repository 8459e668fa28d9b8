// Steps that mix a chunk's elements with a value that all of them share.

namespace castiron::groups {

using namespace loops;

template <int N, class T>
CASTIRON_DEVICE Vec<T, N> spread(Vec<T, 1> shared) {
    return Vec<T, N>::splat(shared.get(0));
}

// A word at a time.
template <class T, int N>
CASTIRON_DEVICE Vec<T, N> pick(bool condition, Vec<T, N> if_true, Vec<T, N> if_false) {
    CASTIRON_UNROLL
    for (int i = 0; i < if_true.word_count; ++i) if_true.words[i] = condition ? if_true.words[i] : if_false.words[i];
    return if_true;
}

// For conditions that many chunks share, and whose masks are then made once.
template <class T, int N>
CASTIRON_DEVICE Vec<T, N> pick_each(Vec<boolean, N> conditions, Vec<T, N> if_true, Vec<T, N> if_false) {
    if constexpr (sizeof(T) == 1) {
        CASTIRON_UNROLL
        for (int i = 0; i < if_true.word_count; ++i) {
            if_true.words[i] = detail::blend(conditions.words[i] * 0xff, if_true.words[i], if_false.words[i]);
        }
        return if_true;
    } else {
        return each<T, N>([](boolean condition, T a, T b) { return op_select(condition, a, b); }, conditions, if_true, if_false);
    }
}

// Which of some consecutive 64-bit numbers is the wanted one.
template <class T, int N>
CASTIRON_DEVICE Vec<boolean, N> find_among(Vec<T, N> numbers, Vec<T, 1> wanted) {
    const u64 distance = wanted.lane(0) - numbers.lane(0);
    const u32 place = distance >> 32 ? N : u32(distance);
    Vec<boolean, N> found;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) found.set(i, {place == i});
    return found;
}

template <int N>
CASTIRON_DEVICE Vec<f32, N> reciprocal(Vec<f32, N> values) {
    return each<f32, N>([](f32 x) { return __frcp_rn(x); }, values);
}

// Between these, nothing in `divide` underflows.
constexpr u32 least_for_dividing = (127 - 60) << 23, most_for_dividing = (127 + 60) << 23;

// The reciprocal of a divisor that suits `divide`, and otherwise NaN. It must be positive for zeros to keep their sign.
template <int N>
CASTIRON_DEVICE Vec<f32, N> inverse(Vec<f32, N> divisors) {
    return each<f32, N>([](f32 x) {
        const bool suits = to_bits(x) - least_for_dividing <= most_for_dividing - least_for_dividing;
        return suits ? __frcp_rn(x) : from_bits<f32>(~0u);
    }, divisors);
}

// One copy of the long way serves every chunk.
template <int N, int W>
__device__ __noinline__ Vec<f32, N> divide_slowly(Vec<f32, N> dividends, Vec<f32, W> divisors) {
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) dividends.set(i, op_div(dividends.get(i), divisors.get(i % W)));
    return dividends;
}

CASTIRON_DEVICE bool are_unordered(f32 a, f32 b) { return (a != a) | (b != b); }

// Correctly rounded quotients, by Markstein's step: the product is nearly right, its remainder is exact, and a fused
// correction settles the last bit. An overflow gives NaN, as an unsuitable divisor does, and both take the long way.
// So does a tiny dividend, unless the result `IsCoarse`: its quotient then has the right sign, and is below 2^−40.
//
// A quotient of two `bf16` is at least 2^−17 of itself from any tie, so if it `IsOfBf16` and is rounded to that, the
// product is near enough.
template <bool IsCoarse, bool IsOfBf16, int N, int W>
CASTIRON_DEVICE Vec<f32, N> divide(Vec<f32, N> dividends, Vec<f32, W> divisors, Vec<f32, N> inverses) {
    f32 quotients[N];
    u32 least = ~0u;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) {
        const f32 x = dividends.get(i), near = op_mul(x, inverses.get(i));
        quotients[i] = IsOfBf16 ? near : op_mul_add(op_mul_add(near, divisors.get(i % W), -x), -inverses.get(i), near);
        // Doubling drops the sign. Less 1, a zero then wraps to the top, where it does not count as small.
        least = min(least, 2 * to_bits(x) - 1);
    }
    bool is_rare = !IsCoarse && least < 2 * least_for_dividing;
    CASTIRON_UNROLL
    for (int i = 0; i < N; i += 2) is_rare |= are_unordered(quotients[i], quotients[(i + 1) % N]);
    if (is_rare) {
        const Vec<f32, N> exact = divide_slowly(dividends, divisors);
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) quotients[i] = exact.get(i);
    }
    Vec<f32, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) result.set(i, quotients[i]);
    return result;
}

}  // namespace castiron::groups
