// Global memory, by element address (see params.h). A chunk is N consecutive elements at a multiple of N.
//
// Accesses are inline PTX so that they keep their width and order. Loads are predicated instead of branched around, so
// that several are in flight at once, and none is `.nc`, because an input may be the output.

namespace castiron::loops {

// An element address. It is kept in two parts because one instruction can scale a 32-bit offset and add it.
struct Address {
    u64 base;
    i32 offset = 0;

    CASTIRON_DEVICE Address operator+(i32 distance) const { return {base, offset + distance}; }
    CASTIRON_DEVICE u64 element() const { return base + offset; }
    CASTIRON_DEVICE u64 byte(int bits) const {
        return bits == 4 ? element() / 2 : base * (bits / 8) + i64(offset) * (bits / 8);
    }
};

CASTIRON_FN constexpr int words_for(int bits) { return (bits + 31) / 32; }

// `condition ? a : b` that stays one instruction. The compiler would branch, and copy nearby shuffles into both arms.
CASTIRON_DEVICE u32 choose(bool condition, u32 a, u32 b) {
    u32 chosen;
    asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; selp.u32 %0, %2, %3, p; }"
        : "=r"(chosen)
        : "r"(u32(condition)), "r"(a), "r"(b));
    return chosen;
}

// The same condition, but unrelated to earlier branches, so that the shuffles between them are not copied either.
CASTIRON_DEVICE bool afresh(bool condition) {
    u32 copy;
    asm volatile("mov.u32 %0, %1;" : "=r"(copy) : "r"(u32(condition)));
    return copy;
}

// Keeps the branch around it, which the compiler would trade for a selection of each value.
CASTIRON_DEVICE void keep_branch() { asm volatile(""); }

#define CASTIRON_IF(active, access) "{ .reg .pred p; setp.ne.u32 p, " active ", 0; @p " access "; }"

// Leaves `words` arbitrary unless `active`.
template <int Bits>
CASTIRON_DEVICE void load(u32* words, u64 address, u32 active) {
    if constexpr (Bits > 128) {
        load<Bits / 2>(words, address, active);
        load<Bits / 2>(words + Bits / 64, address + Bits / 16, active);
    } else if constexpr (Bits == 128) {
        asm volatile(CASTIRON_IF("%5", "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(address), "r"(active));
    } else if constexpr (Bits == 64) {
        asm volatile(CASTIRON_IF("%3", "ld.global.v2.u32 {%0, %1}, [%2]")
                     : "=r"(words[0]), "=r"(words[1])
                     : "l"(address), "r"(active));
    } else if constexpr (Bits == 32) {
        asm volatile(CASTIRON_IF("%2", "ld.global.u32 %0, [%1]") : "=r"(words[0]) : "l"(address), "r"(active));
    } else if constexpr (Bits == 16) {
        asm volatile(CASTIRON_IF("%2", "ld.global.u16 %0, [%1]") : "=r"(words[0]) : "l"(address), "r"(active));
    } else {
        asm volatile(CASTIRON_IF("%2", "ld.global.u8 %0, [%1]") : "=r"(words[0]) : "l"(address), "r"(active));
    }
}

template <int Bits>
CASTIRON_DEVICE void store(u64 address, const u32* words, u32 active = true) {
    if constexpr (Bits > 128) {
        store<Bits / 2>(address, words, active);
        store<Bits / 2>(address + Bits / 16, words + Bits / 64, active);
    } else if constexpr (Bits == 128) {
        asm volatile(CASTIRON_IF("%0", "st.global.v4.u32 [%1], {%2, %3, %4, %5}")
                     :
                     : "r"(active), "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    } else if constexpr (Bits == 64) {
        asm volatile(CASTIRON_IF("%0", "st.global.v2.u32 [%1], {%2, %3}")
                     :
                     : "r"(active), "l"(address), "r"(words[0]), "r"(words[1]));
    } else if constexpr (Bits == 32) {
        asm volatile(CASTIRON_IF("%0", "st.global.u32 [%1], %2") : : "r"(active), "l"(address), "r"(words[0]));
    } else if constexpr (Bits == 16) {
        asm volatile(CASTIRON_IF("%0", "st.global.u16 [%1], %2") : : "r"(active), "l"(address), "r"(words[0]));
    } else {
        asm volatile(CASTIRON_IF("%0", "st.global.u8 [%1], %2") : : "r"(active), "l"(address), "r"(words[0]));
    }
}

#undef CASTIRON_IF

// Shared memory goes by 32-bit addresses. With pointers, ptxas works out its start again beside each access.
template <int Bits>
CASTIRON_DEVICE void load_shared(u32* words, u32 address) {
    if constexpr (Bits == 128) {
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address));
    } else if constexpr (Bits == 64) {
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address));
    } else if constexpr (Bits == 32) {
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(address));
    } else if constexpr (Bits == 16) {
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(words[0]) : "r"(address));
    } else {
        asm volatile("ld.shared.u8 %0, [%1];" : "=r"(words[0]) : "r"(address));
    }
}

template <int Bits>
CASTIRON_DEVICE void store_shared(u32 address, const u32* words) {
    if constexpr (Bits == 128) {
        asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    } else if constexpr (Bits == 64) {
        asm volatile("st.shared.v2.u32 [%0], {%1, %2};" : : "r"(address), "r"(words[0]), "r"(words[1]));
    } else if constexpr (Bits == 32) {
        asm volatile("st.shared.u32 [%0], %1;" : : "r"(address), "r"(words[0]));
    } else if constexpr (Bits == 16) {
        asm volatile("st.shared.u16 [%0], %1;" : : "r"(address), "r"(words[0]));
    } else {
        static_assert(Bits == 8);
        asm volatile("st.shared.u8 [%0], %1;" : : "r"(address), "r"(words[0]));
    }
}

// Starts to copy 16 aligned bytes. From sm_80 on they need no registers on their way.
CASTIRON_DEVICE void copy_to_shared(u32 to, u64 from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from));
#else
    u32 words[4];
    load<128>(words, from, true);
    store_shared<128>(to, words);
#endif
}

// This thread's own.
CASTIRON_DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

// One element, into one or two words. The switch folds away where `bits` is a constant.
CASTIRON_DEVICE void load_element(int bits, u32* words, Address element, bool active) {
    const u64 address = element.byte(bits);
    switch (bits) {
        case 64: return load<64>(words, address, active);
        case 32: return load<32>(words, address, active);
        case 16: return load<16>(words, address, active);
    }
    load<8>(words, address, active);
    if (bits == 4) words[0] = words[0] >> u32(element.element()) % 2 * 4 & 15;
}

// For a 4-bit element this rewrites the byte, so no other thread may write its other half.
CASTIRON_DEVICE void store_element(int bits, Address element, const u32* words, bool active = true) {
    const u64 address = element.byte(bits);
    switch (bits) {
        case 64: return store<64>(address, words, active);
        case 32: return store<32>(address, words, active);
        case 16: return store<16>(address, words, active);
        case 8: return store<8>(address, words, active);
    }
    const u32 shift = u32(element.element()) % 2 * 4;
    u32 byte;
    load<8>(&byte, address, active);
    byte = (byte & 0xf0 >> shift) | (words[0] & 15) << shift;
    store<8>(address, &byte, active);
}

// A chunk of elements of `Bits` bits, as it lies in memory.
template <int Bits, int N>
struct Chunk {
    static constexpr int bits = Bits * N, word_count = words_for(bits);
    u32 words[word_count];

    // From and to the words of a `Vec`, where a 4-bit element has a byte to itself.
    static CASTIRON_DEVICE Chunk pack(const u32* lanes) {
        Chunk chunk;
        if constexpr (Bits == 4) {
            Vec<u4, N>::from_words(lanes).to_nibbles(chunk.words);
        } else {
            Vec<u8, bits / 8>::from_words(lanes).to_words(chunk.words);
        }
        return chunk;
    }

    CASTIRON_DEVICE void unpack(u32* lanes) const {
        if constexpr (Bits == 4) {
            Vec<u4, N>::from_nibbles(words).to_words(lanes);
        } else {
            Vec<u8, bits / 8>::from_words(words).to_words(lanes);
        }
    }

    CASTIRON_DEVICE void load(Address element, bool active) { loops::load<bits>(words, element.byte(Bits), active); }
    CASTIRON_DEVICE void store(Address element, bool active = true) const {
        bits == 4 ? store_element(4, element, words, active) : loops::store<bits>(element.byte(Bits), words, active);
    }

    // Reads only elements first..end, at any alignment. It is slow, and meant for the two ends of a buffer.
    CASTIRON_DEVICE void load_part(Address element, int first, int end) {
        *this = {};
#pragma unroll 1
        for (int at = end - 1; at >= 0; --at) {
            u32 one[2];
            load_element(Bits, one, element + at, at >= first);
            constexpr int step = words_for(Bits);
            CASTIRON_UNROLL
            for (int i = word_count - 1; i >= 0; --i) {
                const u32 below = i >= step ? words[i - step] : at < first ? 0 : one[i] << (32 * step - Bits);
                words[i] = Bits < 32 ? __funnelshift_l(below, words[i], Bits) : below;
            }
        }
    }

    // Writes only elements first..end, in as few aligned pieces as will do.
    CASTIRON_DEVICE void store_part(Address element, int first, int end) const {
#pragma unroll 1
        for (u32 at = first * Bits; at < u32(end * Bits);) {
            const u32 allowed = at | 64 | 0x80000000u >> __clz(end * Bits - at), size = allowed & (0 - allowed);
            const u32 piece[2] = {word_at(at / 32) >> at % 32, word_at(at / 32 + 1)};
            const u64 address = element.byte(Bits) + at / 8;
            if (bits >= 64 && size == 64) loops::store<64>(address, piece);
            if (Bits <= 32 && size == 32) loops::store<32>(address, piece);
            if (Bits <= 16 && size == 16) loops::store<16>(address, piece);
            if (Bits <= 8 && size == 8) loops::store<8>(address, piece);
            if (Bits == 4 && size == 4) store_element(4, element + at / 4, piece);
            at += size;
        }
    }

    // Writes only the first or the last `count` elements, which are fewer than all: a half, then a quarter, and so on.
    CASTIRON_DEVICE void store_end(Address element, u32 count, bool is_last) const {
        if constexpr (N > 1) {
            const auto half = [&](bool is_upper) {
                Chunk<Bits, N / 2> part = {{words[0] >> (is_upper ? bits / 2 % 32 : 0)}};
                CASTIRON_UNROLL
                for (int i = 0; i < word_count / 2; ++i) {
                    part.words[i] = choose(is_upper, words[word_count / 2 + i], words[i]);
                }
                return part;
            };
            const bool has_half = count & N / 2, goes_up = is_last != has_half;
            half(is_last).store(element + (is_last ? N / 2 : 0), has_half);
            half(goes_up).store_end(element + (goes_up ? N / 2 : 0), count, is_last);
        }
    }

    // Writes those of elements first..end that it has. `end` is positive.
    CASTIRON_DEVICE void store_within(Address element, int first, int end) const {
        if ((first <= 0) & (end >= N)) return store(element);
        if ((first > 0) & (end < N)) return store_part(element, first, end);
        store_end(element, first > 0 ? max(N - first, 0) : end, first > 0);
    }

    // The N elements that start `skipped` elements into this chunk and run on into `next`.
    CASTIRON_DEVICE Chunk shifted(const Chunk& next, u32 skipped) const {
        const u32 shift = skipped * Bits;
        if constexpr (bits < 32) {
            return {{__byte_perm(words[0], next.words[0], bits == 8 ? 0x40 : 0x5410) >> shift}};
        } else {
            u32 both[2 * word_count];
            CASTIRON_UNROLL
            for (int i = 0; i < word_count; ++i) both[i] = words[i], both[word_count + i] = next.words[i];
            // Moved down in fixed steps, since a run-time index would put the array in local memory.
            CASTIRON_UNROLL
            for (int step = word_count / 2; step * 32 >= Bits && step > 0; step /= 2) {
                CASTIRON_UNROLL
                for (int i = 0; i < word_count + step; ++i)
                    both[i] = choose(shift & 32 * step, both[i + step], both[i]);
            }
            Chunk result;
            CASTIRON_UNROLL
            for (int i = 0; i < word_count; ++i) {
                result.words[i] = Bits < 32 ? __funnelshift_r(both[i], both[i + 1], shift) : both[i];
            }
            return result;
        }
    }

    CASTIRON_DEVICE u32 word_at(u32 index) const {
        u32 word = words[0];
        CASTIRON_UNROLL
        for (int i = 1; i < word_count; ++i) word = choose(index == i, words[i], word);
        return word;
    }
};

}  // namespace castiron::loops
