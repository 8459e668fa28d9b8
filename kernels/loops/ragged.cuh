// Rows of any length and alignment, or one such row. Chunks are aligned in the outputs, and cut at the ends of a row.
//
// An input is read in aligned chunks too. A lane takes the chunk after its own from the next lane, and shifts the two.

namespace castiron::loops {

// Where a chunk lies in its row.
struct Span {
    int column;  // of its first element: negative if it starts before the row
    int len;     // of the row

    CASTIRON_DEVICE int first() const { return max(-column, 0); }
    CASTIRON_DEVICE int end(int n) const { return min(len - column, n); }
    CASTIRON_DEVICE bool meets_row(int n) const { return column > -n && column < len; }
};

// The one or two aligned chunks that hold a lane's elements of an input.
template <int Bits, int N>
struct Straddle {
    Chunk<Bits, N> chunks[2];
    u32 skipped;
    bool is_late[2];  // it sticks out of the buffer, and has yet to be read

    // What lies outside the row but inside the buffer is read too, and dropped.
    CASTIRON_DEVICE void load(const params::Track& track, u64 element, Span span, bool active, bool is_last) {
        skipped = u32(element) % N;
        CASTIRON_UNROLL
        for (int i = 0; i < 2; ++i) {
            const int distance = i * N - int(skipped);
            const bool is_wanted = active && (i == 0 || (is_last && skipped)) && Span{span.column + distance, span.len}.meets_row(N);
            const bool is_inside = element + distance - track.first_chunk < track.chunked_len;
            chunks[i].load(element + distance, is_wanted && is_inside);
            is_late[i] = is_wanted && !is_inside;
        }
    }

    // The whole warp calls this.
    CASTIRON_DEVICE void finish(u32* lanes, u64 element, Span span, bool is_last) {
        CASTIRON_UNROLL
        for (int i = 0; i < 2; ++i) {
            const int distance = i * N - int(skipped);
            const Span part{span.column + distance, span.len};
            if (is_late[i]) chunks[i].load_part(element + distance, part.first(), part.end(N));
        }
        CASTIRON_UNROLL
        for (int i = 0; i < Chunk<Bits, N>::word_count; ++i) {
            const u32 word = __shfl_down_sync(all_lanes, chunks[0].words[i], 1);
            if (!is_last) chunks[1].words[i] = word;
        }
        chunks[0].shifted(chunks[1], skipped).unpack(lanes);
    }
};

// A `Straddle` for each input from K on.
template <class V, int K = 0, bool = (K < V::inputs)>
struct Straddles : Straddles<V, K + 1> {
    Straddle<V::Functor::bits(K), V::elements> own[V::unroll];
};

template <class V, int K>
struct Straddles<V, K, false> {};

template <class V>
CASTIRON_DEVICE void ragged(const Parameters<params::Rows, V>& p) {
    constexpr int n = V::elements;
    V::Functor::set_up();
    Place<V> places[V::unroll];
    u32 chunks[V::unroll];
    bool active[V::unroll], is_last[V::unroll];
    find_rows(p, places, chunks, active);

    Span spans[V::unroll];
    Straddles<V> straddles;
    LanesOf<V> lanes[V::unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        spans[u] = {int(chunks[u] * n - (u32(places[u].at[V::inputs]) & p.shape.phase_mask)), int(p.shape.len)};
        places[u] = places[u].ahead(p, spans[u].column);
        is_last[u] = threadIdx.x % warp_lanes == warp_lanes - 1 || chunks[u] + 1 == p.axes[0].count.value;
        for_each<0, V::inputs>([&](auto k) {
            if constexpr (V::access(k) == Contiguous) {
                static_cast<Straddles<V, k>&>(straddles).own[u].load(p.tracks[k], places[u].at[k], spans[u], active[u], is_last[u]);
            } else {
                read<V, k>(p, lanes[u].words[k], places[u].at[k], active[u]);
            }
        });
    }

    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        for_each<0, V::inputs>([&](auto k) {
            if constexpr (V::access(k) == Contiguous) {
                static_cast<Straddles<V, k>&>(straddles).own[u].finish(lanes[u].words[k], places[u].at[k], spans[u], is_last[u]);
            }
        });
        if (!active[u] || !spans[u].meets_row(n)) continue;
        compute<V>(p, lanes[u], places[u]);
        const int first = spans[u].first(), end = spans[u].end(n);
        if (end - first == n) {
            write_outputs<V>(lanes[u], places[u]);
        } else {
            for_each<V::inputs, V::operands>([&](auto k) {
                ChunkOf<V, k>::pack(lanes[u].words[k]).store_part(places[u].at[k], first, end);
            });
        }
    }
}

}  // namespace castiron::loops
