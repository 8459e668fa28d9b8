// The flat loop for inputs that are misaligned against the outputs.
//
// They are read in aligned chunks all the same: a lane takes the chunk after its own from the next lane, and shifts the
// two. The body leaves a whole chunk to the edges at each end, so that these reads stay inside the input.

namespace castiron::loops {

template <class V, int K>
struct ShiftedInput {
    // Only lane 0 loads the last, for the last lane.
    ChunkOf<V, K> chunks[V::unroll + 1];
};

template <class V>
CASTIRON_DEVICE void shifted(const Parameters<params::Flat, V>& p) {
    V::Functor::set_up();
    if (blockIdx.x == u32(p.shape.tiles)) return flat_edges(p);
    // A warp's chunks are consecutive, so that the chunk after the last lane's is the next of lane 0.
    const u32 lane = threadIdx.x % warp_lanes;
    const FlatShare<V, warp_lanes> share(p, (threadIdx.x - lane) * V::unroll + lane);
    const auto skipped = [&](int k) {
        return u32(p.tracks[k].origin) % V::elements;
    };

    LanesOf<V> lanes[V::unroll];
    PerInput<ShiftedInput, V> inputs;
    for_each<0, V::inputs>([&](auto k) {
        if constexpr (V::access(k) == Contiguous) {
            const Address aligned{share.places[0].at[k].base - skipped(k)};
            CASTIRON_UNROLL
            for (int u = 0; u <= V::unroll; ++u) {
                const bool is_wanted =
                    share.has_started(u) && u * int(warp_lanes) <= share.left && (u < V::unroll || lane == 0);
                inputs.template get<k>().chunks[u].load(aligned + u * warp_lanes * V::elements, is_wanted);
            }
        } else {
            CASTIRON_UNROLL
            for (int u = 0; u < V::unroll; ++u) read<V, k>(p, lanes[u].words[k], share.places[0].at[k], true);
        }
    });
    for_each<0, V::inputs>([&](auto k) {
        if constexpr (V::access(k) == Contiguous) {
            const auto& chunks = inputs.template get<k>().chunks;
            CASTIRON_UNROLL
            for (int u = 0; u < V::unroll; ++u) {
                ChunkOf<V, k> next;
                CASTIRON_UNROLL
                for (int i = 0; i < next.word_count; ++i) {
                    next.words[i] =
                        __shfl_sync(all_lanes, choose(lane == 0, chunks[u + 1].words[i], chunks[u].words[i]), lane + 1);
                }
                chunks[u].shifted(next, skipped(k)).unpack(lanes[u].words[k]);
            }
        }
    });
    finish_chunks<V>(p, lanes, share.places, share.active);
}

}  // namespace castiron::loops
