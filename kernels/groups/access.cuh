// A team's loads and stores. Values at `Level::Element` come as one `Vec` for each of the thread's chunks, those at
// `Level::Block` as `Variant::sharers` says, and coarser ones as a single `Vec`. It has one element where the track has
// one value for a whole chunk.

namespace castiron::groups {

// Four bytes of each of four rows, as four bytes of each column.
CASTIRON_DEVICE void transpose_bytes(u32 (&square)[4]) {
    const u32 upper_left = __byte_perm(square[0], square[1], 0x5140), upper_right = __byte_perm(square[0], square[1], 0x7362);
    const u32 lower_left = __byte_perm(square[2], square[3], 0x5140), lower_right = __byte_perm(square[2], square[3], 0x7362);
    square[0] = __byte_perm(upper_left, lower_left, 0x5410);
    square[1] = __byte_perm(upper_left, lower_left, 0x7632);
    square[2] = __byte_perm(upper_right, lower_right, 0x5410);
    square[3] = __byte_perm(upper_right, lower_right, 0x7632);
}

template <class T, int Rows, int Columns>
CASTIRON_DEVICE void transpose(const Vec<T, Columns> (&rows)[Rows], Vec<T, Rows> (&columns)[Columns]) {
    constexpr int side = sizeof(T) == 1 ? 4 : 1;
    CASTIRON_UNROLL
    for (int r = 0; r < Rows; r += side) {
        CASTIRON_UNROLL
        for (int c = 0; c < Columns; c += side) {
            if constexpr (side == 1) {
                columns[c].set(r, rows[r].get(c));
            } else {
                u32 square[4];
                CASTIRON_UNROLL
                for (int i = 0; i < 4; ++i) square[i] = rows[r + i].words[c / 4];
                transpose_bytes(square);
                CASTIRON_UNROLL
                for (int i = 0; i < 4; ++i) columns[c + i].words[r / 4] = square[i];
            }
        }
    }
}

// What an index adds to an address, and whether it names a row at all.
struct Row {
    i64 distance = 0;
    bool exists = true;
};

template <class V>
struct Accessor : Team<V> {
    using Team<V>::Team;
    using Team<V>::p;
    static constexpr int N = V::elements, U = V::unroll;

    template <int K>
    CASTIRON_DEVICE bool runs_along_rows() const {
        return p.shape.as_chunks >> K & 1;
    }

    template <int K>
    CASTIRON_DEVICE bool moves_as_chunks() const {
        constexpr Move move = V::template Track<K>::move;
        return V::is_aligned && move != Move::One && (move == Move::Chunk || runs_along_rows<K>());
    }

    template <int K>
    CASTIRON_DEVICE Row row_at(Spot spot) const {
        using Own = typename V::template Track<K>;
        if constexpr (Own::is_indexed) {
            constexpr int bits = V::Functor::bits(Own::by), word = V::indexed_word(K);
            u32 words[2] = {};
            load_element(bits, words, this->template address<Own::by>(spot), spot.is_inside);
            const u64 index = u64(words[1]) << 32 | words[0];
            return {i64(index * p.scalars[word + 1]), index < p.scalars[word]};
        }
        return {};
    }

    // Where a track has the element at a spot, which is then not inside if its index names no row.
    template <int K>
    CASTIRON_DEVICE Address find(Spot& spot) const {
        const Row row = row_at<K>(spot);
        const Address at = this->template address<K>(spot);
        spot.is_inside &= row.exists;
        return {at.base + row.distance, at.offset};
    }

    // Those of the thread's aligned chunks, all asked for before any is used.
    template <int K, int Count>
    CASTIRON_DEVICE void find_rows(Row (&rows)[Count], int first, int end) const {
        constexpr Level level = V::template Track<K>::level;
        constexpr bool is_one_row = V::is_whole_row || V::walk == Walk::Row || V::walk == Walk::Run;
        CASTIRON_UNROLL
        for (int u = first; u < end; ++u) rows[u] = is_one_row && u > first ? rows[first] : row_at<K>(this->template spot<level>(u));
    }

    // The byte address of the thread's aligned chunk `u`. Left to itself, the compiler takes five instructions for it.
    template <int K, int Bits>
    CASTIRON_DEVICE u64 chunk_address(u32 u, Row row) const {
        constexpr Level level = V::template Track<K>::level;
        constexpr bool is_evenly_spaced = V::is_evenly_spaced && level == Level::Element;
        const Address at = this->template address<K, true>(this->template spot<level>(is_evenly_spaced ? 0 : u));
        u64 byte;
        asm("mad.wide.s32 %0, %1, %2, %3;"
            : "=l"(byte)
            : "r"(Bits == 4 ? at.offset >> 1 : at.offset), "n"((Bits + 7) / 8), "l"(Address{at.base + row.distance}.byte(Bits)));
        return byte + (is_evenly_spaced ? u * (warp_lanes * N * Bits / 8) : 0);
    }

    // An input with its unused bits as they are, or a position; for the chunks from `first` up to `end`.
    template <int K, class T, int W, int Count>
    CASTIRON_DEVICE void read(Vec<T, W> (&values)[Count], int first = 0, int end = Count) const {
        using Own = typename V::template Track<K>;
        constexpr bool is_position = K >= V::Functor::operands;
        constexpr int bits = is_position ? 64 : V::Functor::bits(is_position ? 0 : K);
        const auto spot = [&](int u, int i) { return this->template spot<Own::level>(u, i); };
        const auto element = [&](int u, int i) {
            Spot own = spot(u, i);
            const Address at = find<K>(own);
            if constexpr (is_position) {
                return at.element();
            } else {
                // One lane reads what the whole warp needs.
                constexpr bool is_shared = Own::level == Level::Uniform;
                u32 words[2];
                load_element(bits, words, at, is_shared ? own.is_inside && threadIdx.x % warp_lanes == 0 : own.is_inside);
                if constexpr (is_shared) for_each<0, words_for(bits)>([&](auto w) { words[w] = __shfl_sync(all_lanes, words[w], 0); });
                if constexpr (Own::is_indexed) for_each<0, words_for(bits)>([&](auto w) { words[w] = choose(own.is_inside, words[w], 0); });
                return Vec<T, 1>::from_words(words).get(0);
            }
        };
        // One branch for all chunks, so that their loads are in flight together.
        if (!is_position && moves_as_chunks<K>()) {
            Row rows[Count];
            find_rows<K>(rows, first, end);
            this->by_fullness([&](bool is_full) {
                CASTIRON_UNROLL
                for (int u = first; u < end; ++u) {
                    Chunk<(W > 1 ? bits : 8 * sizeof(T)), W> chunk;
                    load<chunk.bits>(chunk.words, chunk_address<K, bits>(u, rows[u]), (is_full | spot(u, 0).is_inside) & rows[u].exists);
                    if constexpr (Own::is_indexed) {
                        CASTIRON_UNROLL
                        for (int w = 0; w < chunk.word_count; ++w) chunk.words[w] = choose(rows[u].exists, chunk.words[w], 0);
                    }
                    chunk.unpack(values[u].words);
                }
            });
        } else {
            CASTIRON_UNROLL
            for (int u = first; u < end; ++u) {
                values[u] = Vec<T, W>::splat(element(u, 0));
                CASTIRON_UNROLL
                for (int i = 1; i < (Own::move == Move::ChunkOrOne ? 1 : W); ++i) values[u].set(i, element(u, i));
            }
        }
    }

    // `value(u)` gives the output for the thread's chunk `u`.
    template <int K, class Value>
    CASTIRON_DEVICE void write(const Value& value) const {
        constexpr Level level = V::template Track<K>::level;
        // Only the last of two launches may overwrite an input.
        if constexpr (V::has_lone_nibbles() && V::Functor::bits(K) > 4) {
            if (p.shape.nibbles == 0) return;
        }
        if constexpr (level == Level::Element) {
            decltype(value(0)) values[U];
            CASTIRON_UNROLL
            for (int u = 0; u < U; ++u) values[u] = value(u);
            if constexpr (V::walk == Walk::Column && V::template Track<K>::move == Move::Chunk) {
                if (!runs_along_rows<K>()) return write_transposed<K>(values);
            }
            if constexpr (V::template Track<K>::move != Move::One) {
                if (moves_as_chunks<K>()) return write_chunks<K>(values);
            }
            CASTIRON_UNROLL
            for (int u = 0; u < U; ++u) write_each<K>(values[u], u, true);
        } else if constexpr (level == Level::Block) {
            CASTIRON_UNROLL
            for (int u = 0; u < U / V::sharers; ++u) write_each<K>(value(u), u, threadIdx.x % V::block_lanes < V::sharers);
        } else if (level == Level::Group ? this->member < V::abreast : (blockIdx.x | threadIdx.x) == 0) {
            const decltype(value(0)) values[] = {value(0)};
            if constexpr (V::template Track<K>::move != Move::One) {
                if (moves_as_chunks<K>()) return write_chunks<K>(values);
            }
            write_each<K>(values[0], 0, true);
        }
    }

    template <int K, class T, int W, int Count>
    CASTIRON_DEVICE void write_chunks(const Vec<T, W> (&values)[Count]) const {
        if constexpr (V::is_aligned) {
            constexpr int bits = V::Functor::bits(K);
            Row rows[Count];
            find_rows<K>(rows, 0, Count);
            this->by_fullness([&](bool is_full) {
                CASTIRON_UNROLL
                for (int u = 0; u < Count; ++u) {
                    const bool is_inside = is_full | this->template spot<V::template Track<K>::level>(u).is_inside;
                    store<bits * W>(chunk_address<K, bits>(u, rows[u]), Chunk<bits, W>::pack(values[u].words).words, is_inside & rows[u].exists);
                }
            });
        }
    }

    template <int K, class T, int W>
    CASTIRON_DEVICE void write_each(Vec<T, W> values, u32 u, bool is_wanted) const {
        using Own = typename V::template Track<K>;
        constexpr int bits = V::Functor::bits(K);
        CASTIRON_UNROLL
        for (int i = 0; i < W; ++i) {
            Spot spot = this->template spot<Own::level>(u, i);
            const Address at = find<K>(spot);
            const Vec<T, 1> one = Vec<T, 1>::splat(values.get(i));
            if constexpr (bits == 4) {
                if (is_wanted & spot.is_inside) write_nibble(at, one.words[0]);
            } else {
                store_element(bits, at, one.words, is_wanted & spot.is_inside);
            }
        }
    }

    // The output is contiguous down the thread's rows.
    template <int K, class T>
    CASTIRON_DEVICE void write_transposed(const Vec<T, N> (&rows)[U]) const {
        Vec<T, U> columns[N];
        transpose(rows, columns);
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) {
            Spot spot = this->template spot<Level::Element>(0, i);
            const Address at = find<K>(spot);
            Chunk<V::Functor::bits(K), U>::pack(columns[i].words).store(at, spot.is_inside);
        }
    }

    // The other half of its byte may be another thread's. See `Groups::nibbles`.
    CASTIRON_DEVICE void write_nibble(Address at, u32 value) const {
        if (p.shape.nibbles < 2) return store_element(4, at, &value, u32(at.element()) % 2 == p.shape.nibbles);
        const u64 word = at.element() / 8 * 4;
        const u32 shift = u32(at.element()) % 8 * 4;
        asm volatile("red.global.and.b32 [%0], %1;" ::"l"(word), "r"(~(15u << shift)));
        asm volatile("red.global.or.b32 [%0], %1;" ::"l"(word), "r"((value & 15) << shift));
    }
};

}  // namespace castiron::groups
