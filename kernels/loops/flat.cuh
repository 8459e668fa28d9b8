// One axis, on which every operand is broadcast, or contiguous and aligned with the others. One tile to a block.

namespace castiron::loops {

// The chunk that `start` cuts goes to thread 0, and the one that `end` cuts to thread 1 unless they are the same.
template <class V>
CASTIRON_DEVICE void flat_edges(const Parameters<params::Flat, V>& p) {
    constexpr u32 n = V::elements;
    const u64 start = p.shape.start, end = p.shape.end, cut = threadIdx.x == 0 ? start : end, from = cut / n * n;
    if (threadIdx.x > 1 || cut == from || (threadIdx.x == 1 && from < start)) return;
    const int first = threadIdx.x == 0 ? start % n : 0, last = end - from < n ? end % n : n;
    const Place<V> place = Place<V>::origin(p).ahead(p, from);

    LanesOf<V> lanes;
    for_each<0, V::inputs>([&](auto k) {
        if constexpr (V::access(k) == Contiguous) {
            ChunkOf<V, k> chunk;
            chunk.load_part(place.at[k], first, last);
            chunk.unpack(lanes.words[k]);
        } else {
            read<V, k>(p, lanes.words[k], place.at[k], true);
        }
    });
    compute<V>(p, lanes, place);
    for_each<V::inputs, V::operands>([&](auto k) { ChunkOf<V, k>::pack(lanes.words[k]).store_part(place.at[k], first, last); });
}

template <class V>
CASTIRON_DEVICE void flat(const Parameters<params::Flat, V>& p) {
    constexpr u32 n = V::elements, tile = V::threads * V::unroll;
    V::Functor::set_up();
    if (blockIdx.x == u32(p.shape.tiles)) return flat_edges(p);

    const u64 base = u64(blockIdx.x) * tile, left = p.shape.end / n - base;
    const int count = int(left < tile ? left : tile) - int(threadIdx.x);
    const bool has_started = blockIdx.x > 0 || threadIdx.x * n >= u32(p.shape.start);
    const Place<V> own = Place<V>::origin(p).ahead(p, (base + threadIdx.x) * n);
    Place<V> places[V::unroll];
    bool active[V::unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        places[u] = own.ahead(p, u * V::threads * n);
        active[u] = u * V::threads < count && (u > 0 || has_started);
    }
    run_chunks<V>(p, places, active);
}

}  // namespace castiron::loops
