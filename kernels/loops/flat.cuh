// One axis, on which every operand is broadcast, or contiguous and aligned with the others. One tile to a block.

namespace castiron::loops {

// The chunks before and after the body, a thread to each. They may be cut short.
template <class V>
CASTIRON_DEVICE void flat_edges(const Parameters<params::Flat, V>& p) {
    constexpr u32 n = V::elements;
    const u64 start = p.shape.start, end = p.shape.end;
    u64 chunk = start / n + threadIdx.x;
    if (chunk >= p.shape.body_start) chunk += p.shape.body_end - p.shape.body_start;
    const u64 from = chunk * n;
    if (from >= end) return;
    const int first = from < start ? start % n : 0, last = end - from < n ? end % n : n;
    const Place<V> place = Place<V>::origin(p).far_ahead(p, from);

    LanesOf<V> lanes;
    for_each<0, V::inputs>([&](auto k) {
        if constexpr (V::access(k) == Contiguous) {
            ChunkOf<V, k> part;
            part.load_part(place.at[k], first, last);
            part.unpack(lanes.words[k]);
        } else {
            read<V, k>(p, lanes.words[k], place.at[k], true);
        }
    });
    compute<V>(p, lanes, place);
    write_parts<V>(lanes, place, first, last);
}

// A thread's chunks of the body: the one at `first` in the block's tile, and the others `Step` apart.
template <class V, int Step>
struct FlatShare {
    Place<V> places[V::unroll];
    bool active[V::unroll];
    int before, left;  // the chunks from the first of them to the start and to the end of the body, if those are near

    CASTIRON_DEVICE FlatShare(const Parameters<params::Flat, V>& p, int first) {
        constexpr u32 tile = V::threads * V::unroll;
        const u64 base = u64(blockIdx.x) * tile, rest = p.shape.body_end - base;
        before = (blockIdx.x == 0 ? int(p.shape.body_start) : 0) - first;
        left = int(rest < tile ? rest : tile) - first;
        const Place<V> own = Place<V>::origin(p).far_ahead(p, (base + first) * V::elements);
        CASTIRON_UNROLL
        for (int u = 0; u < V::unroll; ++u) {
            places[u] = own.ahead(p, u * Step * V::elements);
            active[u] = has_started(u) && u * Step < left;
        }
    }

    // The body starts within two warps' worth of chunks.
    CASTIRON_DEVICE bool has_started(int u) const { return u * Step >= 2 * warp_lanes || u * Step >= before; }
};

template <class V>
CASTIRON_DEVICE void flat(const Parameters<params::Flat, V>& p) {
    V::Functor::set_up();
    if (blockIdx.x == u32(p.shape.tiles)) return flat_edges(p);
    const FlatShare<V, V::threads> share(p, threadIdx.x);
    run_chunks<V>(p, share.places, share.active);
}

}  // namespace castiron::loops
