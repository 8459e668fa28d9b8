// Several elements in registers, so that a cast can work on two or four in one instruction.

namespace castiron {

// N elements as they lie in an array, one byte each for the 4- and 6-bit types. Bytes past the last element are ignored
// on reading and zero in results. Index with constants, or in unrolled loops, and it never leaves the registers.
template <class T, int N>
struct Vec {
    static_assert(detail::Traits<T>::count == 1, "a Vec holds single elements");
    static_assert(N > 0 && (N & (N - 1)) == 0, "the length of a Vec is a power of two");

    static constexpr int size = N;
    static constexpr int bytes = N * int(sizeof(T));
    static constexpr int word_count = (bytes + 3) / 4;

    u32 words[word_count] = {};

    CASTIRON_FN T get(int i) const { return from_bits<T>(Bits<T>(lane(i))); }
    CASTIRON_FN void set(int i, T x) { set_lane(i, castiron::to_bits(x)); }

    // The bits of element i, zero-extended.
    CASTIRON_FN detail::ptx::Register<T> lane(int i) const {
        if constexpr (sizeof(T) == 8) {
            return u64(words[2 * i + 1]) << 32 | words[2 * i];
        } else {
            return Bits<T>(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
        }
    }

    CASTIRON_FN void set_lane(int i, detail::ptx::Register<T> bits) {
        if constexpr (sizeof(T) == 8) {
            words[2 * i] = u32(bits), words[2 * i + 1] = u32(bits >> 32);
        } else {
            const u32 shift = i * sizeof(T) % 4 * 8, mask = u32(Bits<T>(~0u)) << shift;
            u32& word = words[i * sizeof(T) / 4];
            word = (word & ~mask) | (bits << shift & mask);
        }
    }

    // Word i, or zero past the end.
    CASTIRON_FN u32 word(int i) const { return i < word_count ? words[i] : 0; }

    static CASTIRON_FN Vec splat(T x) {
        Vec v;
        if constexpr (sizeof(T) < 4) {
            constexpr u32 ones = (sizeof(T) == 1 ? 0x01010101u : 0x00010001u) >> (bytes < 4 ? 32 - 8 * bytes : 0);
            CASTIRON_UNROLL
            for (int i = 0; i < word_count; ++i) v.words[i] = castiron::to_bits(x) * ones;
        } else {
            CASTIRON_UNROLL
            for (int i = 0; i < N; ++i) v.set(i, x);
        }
        return v;
    }

    static CASTIRON_FN Vec from_words(const u32* source) {
        Vec v;
        CASTIRON_UNROLL
        for (int i = 0; i < word_count; ++i) v.words[i] = source[i];
        return v;
    }

    CASTIRON_FN void to_words(u32* target) const {
        CASTIRON_UNROLL
        for (int i = 0; i < word_count; ++i) target[i] = words[i];
    }

    // A 4-bit type as tensors hold it: two to a byte, the first in the low nibble, in (N + 7) / 8 words.
    static CASTIRON_FN Vec from_nibbles(const u32* source) {
        static_assert(width_of<T> == 4, "only 4-bit types share a byte");
        Vec v;
        CASTIRON_UNROLL
        for (int i = 0; i < word_count; ++i) {
            const u32 even = source[i / 2] & 0x0f0f0f0f, odd = source[i / 2] >> 4 & 0x0f0f0f0f;
            v.words[i] = detail::ptx::permute(even, odd, i % 2 ? 0x7362 : 0x5140) & used_bytes;
        }
        return v;
    }

    CASTIRON_FN void to_nibbles(u32* target) const {
        static_assert(width_of<T> == 4, "only 4-bit types share a byte");
        CASTIRON_UNROLL
        for (int i = 0; i < word_count; i += 2) {
            const u32 low = words[i] & used_bytes, high = word(i + 1);
            const u32 even = detail::ptx::permute(low, high, 0x6420), odd = detail::ptx::permute(low, high, 0x7531);
            target[i / 2] = detail::ptx::blend(0x0f0f0f0f, even, odd << 4);
        }
    }

    // The bits of each word that belong to elements.
    static constexpr u32 used_bytes = ~0u >> (bytes < 4 ? 32 - 8 * bytes : 0);
};

namespace detail {

using ptx::blend;
using ptx::permute;
using ptx::Register;

template <class T, int N>
struct Traits<Vec<T, N>> : Holds<Element<T>, N> {};

// Any accepted type, be it one element, a vendor's pair or a Vec, as a Vec of our own element type; and back.
template <class T>
using AsVec = Vec<Element<T>, Traits<T>::count>;

template <class T>
CASTIRON_FN AsVec<T> as_vec(T x) {
    AsVec<T> v;
    if constexpr (sizeof(T) == sizeof(Element<T>)) {
        v.set_lane(0, castiron::to_bits(x));
    } else {
        copy_bytes<sizeof(T)>(v.words, &x);
    }
    return v;
}

template <class T>
CASTIRON_FN T from_vec(AsVec<T> v) {
    if constexpr (sizeof(T) == sizeof(Element<T>)) {
        return from_bits<T>(Bits<T>(v.lane(0)));
    } else {
        T x;
        copy_bytes<sizeof(T)>(&x, v.words);
        return x;
    }
}

// `code` in every lane of a word of 1- or 2-byte elements.
template <class T>
CASTIRON_FN constexpr u32 in_each_lane(u64 code) {
    return u32(code) * (sizeof(T) == 1 ? 0x01010101u : 0x00010001u);
}

// Each lane filled with its top bit.
template <class T>
CASTIRON_FN u32 spread_top_bits(u32 word) {
    return permute(word, 0, sizeof(T) == 1 ? 0xba98 : 0xbb99);
}

template <class Dst, class Src, int N>
CASTIRON_FN Vec<Dst, N> reinterpret(Vec<Src, N> v) {
    static_assert(sizeof(Dst) == sizeof(Src));
    return Vec<Dst, N>::from_words(v.words);
}

// Clears every bit that is no part of an element. The steps of a cast leave anything there, and this comes last.
template <class T, int N>
CASTIRON_FN Vec<T, N> tidy(Vec<T, N> v) {
    if constexpr (sizeof(T) < 4) {
        constexpr u32 mask = in_each_lane<T>(format<T>().mask()) & Vec<T, N>::used_bytes;
        CASTIRON_UNROLL
        for (int i = 0; i < v.word_count; ++i) v.words[i] &= mask;
    }
    return v;
}

// Results of at most 32 bits are computed a word to an element, and then packed.
template <class T, int N>
using Unpacked = Vec<Register<T>, N>;

// The low bits of each lane, or with `Byte` the one byte of it that is wanted.
template <class Dst, int Byte = 0, int N>
CASTIRON_FN Vec<Dst, N> pack(Unpacked<Dst, N> lanes) {
    Vec<Dst, N> v;
    CASTIRON_UNROLL
    for (int i = 0; i < v.word_count; ++i) {
        if constexpr (sizeof(Dst) >= 4 || N == 1) {
            v.words[i] = lanes.words[i] >> 8 * Byte;
        } else if constexpr (sizeof(Dst) == 2) {
            v.words[i] = permute(lanes.words[2 * i], lanes.words[2 * i + 1], 0x5410);
        } else {
            constexpr u32 selector = 0x40 + 0x11 * Byte;
            v.words[i] = permute(lanes.words[4 * i], lanes.words[4 * i + 1], selector);
            if constexpr (N > 2) {
                const u32 above = permute(lanes.words[4 * i + 2], lanes.words[4 * i + 3], selector);
                v.words[i] = permute(v.words[i], above, 0x5410);
            }
        }
    }
    return v;
}

}  // namespace detail
}  // namespace castiron
