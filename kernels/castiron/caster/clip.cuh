// `clip` and its cheaper forms. They compare and select, because min and max instructions would change -0 and NaN.

namespace castiron {
namespace detail {

// Comparisons of 32- and 64-bit elements, one at a time.
template <class T>
struct OneAtATime {
    template <int N> static constexpr int steps = N;
    template <int N> static CASTIRON_FN Register<T> read(Vec<T, N> v, int i) { return v.lane(i); }
    template <int N> static CASTIRON_FN void write(Vec<T, N>& v, int i, Register<T> x) { v.set_lane(i, x); }

    static CASTIRON_FN bool nan(Register<T> x) { return is_nan(from_bits<T>(x)); }
    static CASTIRON_FN Register<T> choose(bool first, Register<T> a, Register<T> b) { return first ? a : b; }

    static CASTIRON_FN bool less(Register<T> a, Register<T> b) {
        if constexpr (!is_float<T>) {
            return T(a) < T(b);
        } else if constexpr (CASTIRON_ISA != 0) {
            return ptx::less<T>(a, b);
        } else {
            return is_less(format<T>(), a, b);
        }
    }
};

// Comparisons of narrower elements, a word at a time. A result is all ones in the lanes where it holds.
template <class T>
struct WordAtATime {
    template <int N> static constexpr int steps = Vec<T, N>::word_count;
    template <int N> static CASTIRON_FN u32 read(Vec<T, N> v, int i) { return v.words[i]; }
    template <int N> static CASTIRON_FN void write(Vec<T, N>& v, int i, u32 x) { v.words[i] = x; }

    static constexpr int lane_bits = 8 * sizeof(T);
    static constexpr u32 top = in_each_lane<T>(1 << (lane_bits - 1));

    static CASTIRON_FN u32 nan_in_top_bits(u32 x) {
        constexpr Format f = format<T>();
        if (f.kind == Kind::Ieee) return (x & ~top) + in_each_lane<T>((1 << f.mantissa) - 1);
        if (f.kind == Kind::Fnuz) return x & ~((x & ~top) + ~top);
        const u32 low_bits_all_set = (x & ~top) + in_each_lane<T>(1);
        return f.kind == Kind::Fn ? low_bits_all_set : f.kind == Kind::Scale ? x & low_bits_all_set : 0;
    }

    // Unsigned lanes that are ordered as the values are, with -0 equal to +0.
    static CASTIRON_FN u32 ranks(u32 x) {
        constexpr Format f = format<T>();
        constexpr u32 sign = in_each_lane<T>(f.sign());
        if (!f.is_float() || !f.is_signed()) return x ^ sign;
        const u32 negative = spread_top_bits<T>(x << (lane_bits - f.bits));
        return (sign | (x & ~negative)) - (x & negative & ~sign);
    }

    static CASTIRON_FN u32 nan(u32 x) { return spread_top_bits<T>(nan_in_top_bits(x)); }
    static CASTIRON_FN u32 choose(u32 first, u32 a, u32 b) { return blend(first, a, b); }

    static CASTIRON_FN u32 less(u32 a, u32 b) {
        if constexpr ((is_same<T, f16> && CASTIRON_ISA) || (is_same<T, bf16> && CASTIRON_ISA >= 90)) {
            return ptx::less<T>(a, b);
        } else if constexpr (format<T>().bits < lane_bits) {
            // The spare top bit takes the borrow, and these types have no NaN.
            return spread_top_bits<T>((ranks(b) + ~top) - ranks(a));
        } else {
            const u32 left = ranks(a), right = ranks(b);
            const u32 low_bits_less = ~((left | top) - (right & ~top));
            const u32 unordered = nan_in_top_bits(a) | nan_in_top_bits(b);
            return spread_top_bits<T>(blend(left ^ right, right, low_bits_less) & ~unordered);
        }
    }
};

// An operand of a clip of Xs, with one element repeated, unused bits cleared and booleans made 0 or 1.
template <class X, class T>
CASTIRON_FN AsVec<X> operand(T x) {
    static_assert(dtype_of<T> == dtype_of<X>, "the bounds of a clip have the type of its elements");
    const AsVec<T> v = cast<Element<T>>(as_vec(x));
    if constexpr (Traits<T>::count == Traits<X>::count) {
        return v;
    } else {
        static_assert(Traits<T>::count == 1, "a bound is one element, or one for each");
        return AsVec<X>::splat(v.get(0));
    }
}

template <bool HasMin, bool HasMax, bool BoundsMayBeNan, class X, class Min, class Max>
CASTIRON_FN X clamp(X x, Min min, Max max) {
    using T = Element<X>;
    using Way = Select<sizeof(T) >= 4, OneAtATime<T>, WordAtATime<T>>;
    AsVec<X> values = operand<X>(x);
    const AsVec<X> mins = operand<X>(min), maxes = operand<X>(max);
    CASTIRON_UNROLL
    for (int i = 0; i < Way::template steps<Traits<X>::count>; ++i) {
        const auto value = Way::read(values, i), low = Way::read(mins, i), high = Way::read(maxes, i);
        // Both comparisons read the value as it came, and what depends only on the bounds leaves the loop.
        auto result = HasMax ? Way::choose(Way::less(high, value), high, value) : value;
        if (HasMin) {
            const auto raised = HasMax ? Way::choose(Way::less(high, low), high, low) : low;
            result = Way::choose(Way::less(value, low), raised, result);
        }
        if (BoundsMayBeNan && is_float<T>) {
            result = Way::choose(Way::nan(low), low, Way::choose(Way::nan(high), high, result));
        }
        Way::write(values, i, result);
    }
    return from_vec<X>(tidy(values));
}

}  // namespace detail

// x < min gives min; then x > max gives max. NaN in any of the three gives NaN, and -0 is not below +0.
// x is one element, a pair or a Vec. Each bound is one element of the same type, or has the form of x.
template <class X, class Min, class Max>
CASTIRON_FN X clip(X x, Min min, Max max) {
    return detail::clamp<true, true, true>(x, min, max);
}

// The same in fewer instructions, for bounds that are known not to be NaN.
template <class X, class Min, class Max>
CASTIRON_FN X clip_ordered(X x, Min min, Max max) {
    return detail::clamp<true, true, false>(x, min, max);
}

template <class X, class Min>
CASTIRON_FN X clip_min(X x, Min min) {
    return detail::clamp<true, false, false>(x, min, min);
}

template <class X, class Max>
CASTIRON_FN X clip_max(X x, Max max) {
    return detail::clamp<false, true, false>(x, max, max);
}

}  // namespace castiron
