// Rows of any length and alignment. Chunks are aligned in the outputs, and cut at the ends of a row.
//
// An input is read in aligned chunks too. A lane takes the chunk after its own from the next lane, and shifts the two.

namespace castiron::loops {

// Where a chunk lies in its row.
struct Span {
    int column;  // of its first element: negative if it starts before the row
    int len;     // of the row

    CASTIRON_DEVICE int first() const { return max(-column, 0); }
    CASTIRON_DEVICE int end(int n) const { return min(len - column, n); }
    CASTIRON_DEVICE bool meets_row(int n) const { return u32(column + n - 1) < u32(len + n - 1); }
    CASTIRON_DEVICE Span moved(int distance) const { return {column + distance, len}; }
};

// The one or two aligned chunks that hold a lane's elements of an input.
template <int Bits, int N>
struct Straddle {
    Chunk<Bits, N> chunks[2];
    int skipped;
    bool is_late[2];  // it sticks out of the buffer, and has yet to be read

    // What lies outside the row but inside the buffer is read too, and dropped.
    CASTIRON_DEVICE void load(const params::Track& track, Address element, Span span, bool active, bool is_last) {
        skipped = u32(element.element()) % N;
        const Address aligned{element.element() - skipped};
        CASTIRON_UNROLL
        for (int i = 0; i < 2; ++i) {
            const bool is_wanted =
                active & (i == 0 || is_last & (skipped != 0)) & span.moved(i * N - skipped).meets_row(N);
            const bool is_inside = aligned.base - track.readable_start + i * N < track.readable_len;
            chunks[i].load(aligned + i * N, is_wanted & is_inside);
            is_late[i] = is_wanted & !is_inside;
        }
    }

    CASTIRON_DEVICE void catch_up(Address element, Span span) {
        if (!(is_late[0] | is_late[1])) return;
        CASTIRON_UNROLL
        for (int i = 0; i < 2; ++i) {
            const Span part = span.moved(i * N - skipped);
            if (is_late[i]) chunks[i].load_part(element + (i * N - skipped), part.first(), part.end(N));
        }
    }

    // The whole warp calls this.
    CASTIRON_DEVICE void join(u32* lanes, bool is_last) {
        CASTIRON_UNROLL
        for (int i = 0; i < Chunk<Bits, N>::word_count; ++i) {
            chunks[1].words[i] =
                choose(is_last, chunks[1].words[i], __shfl_down_sync(all_lanes, chunks[0].words[i], 1));
        }
        chunks[0].shifted(chunks[1], skipped).unpack(lanes);
    }
};

template <class V, int K>
using Straddles = Straddle<V::Functor::bits(K), V::elements>[V::unroll];

template <class V>
CASTIRON_DEVICE void ragged(const Parameters<params::Rows, V>& p) {
    constexpr int n = V::elements;
    V::Functor::set_up();
    Place<V> places[V::unroll];
    u32 chunks[V::unroll];
    bool active[V::unroll], is_last[V::unroll];
    find_rows(p, places, chunks, active);
    Span spans[V::unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        spans[u] = {int(chunks[u] * n - u32(places[u].at[V::inputs].base) % n), int(p.shape.len)};
        places[u] = places[u].ahead(p, spans[u].column);
        is_last[u] = (threadIdx.x % warp_lanes == warp_lanes - 1) | (chunks[u] + 1 == p.axes[0].count.value);
    }

    LanesOf<V> lanes[V::unroll];
    PerInput<Straddles, V> inputs;
    const auto for_each_straddle = [&](const auto& body) {
        for_each<0, V::inputs>([&](auto k) {
            CASTIRON_UNROLL
            for (int u = 0; u < V::unroll; ++u) {
                if constexpr (V::access(k) == Contiguous) body(k, u, inputs.template get<k>()[u]);
            }
        });
    };
    for_each<0, V::inputs>([&](auto k) {
        CASTIRON_UNROLL
        for (int u = 0; u < V::unroll; ++u) {
            if constexpr (V::access(k) != Contiguous) read<V, k>(p, lanes[u].words[k], places[u].at[k], active[u]);
        }
    });
    for_each_straddle(
        [&](int k, int u, auto& input) { input.load(p.tracks[k], places[u].at[k], spans[u], active[u], is_last[u]); });
    for_each_straddle([&](int k, int u, auto& input) { input.catch_up(places[u].at[k], spans[u]); });
    for_each_straddle([&](int k, int u, auto& input) { input.join(lanes[u].words[k], is_last[u]); });

    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        if (!afresh(active[u] & spans[u].meets_row(n))) continue;
        compute<V>(p, lanes[u], places[u]);
        const int first = spans[u].first(), end = spans[u].end(n);
        end - first == n ? write_outputs<V>(lanes[u], places[u]) : write_parts<V>(lanes[u], places[u], first, end);
    }
}

}  // namespace castiron::loops
