// Any plan, an element to a lane. Neighbouring lanes write neighbouring elements of the first output.

namespace castiron::loops {

// Two 4-bit elements that share a byte are in consecutive lanes, and the first lane writes both. The whole warp calls
// this.
CASTIRON_DEVICE void store_nibble(Address address, u32 value, bool has_next, bool is_own) {
    const u64 element = address.element(), next_element = __shfl_down_sync(all_lanes, element, 1);
    const u32 byte = (value & 15) | __shfl_down_sync(all_lanes, value, 1) << 4;
    const bool starts_pair = has_next & (element % 2 == 0) & (next_element == element + 1);
    const bool ends_pair = __shfl_up_sync(all_lanes, starts_pair, 1);
    if (!afresh(is_own & !ends_pair)) return;
    starts_pair ? store<8>(address.byte(4), &byte) : store_element(4, address, &value);
}

template <class V>
CASTIRON_DEVICE void gather(const Parameters<params::Gather, V>& p) {
    using F = typename V::Functor;
    F::set_up();
    // With a 4-bit output, warps overlap: the first and last lanes compute only to tell their neighbours.
    u32 margin = 0;
    for_each<V::inputs, V::operands>([&](auto k) { margin |= F::template bits_at_run_time<k>(p.scalars) == 4; });
    const u32 lane = threadIdx.x % warp_lanes, own_lanes = warp_lanes - 2 * margin;

    u32 indices[V::unroll];
    bool active[V::unroll], has_next[V::unroll];
    Place<V> places[V::unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        const u32 warp = (blockIdx.x * V::unroll + u) * (V::threads / warp_lanes) + threadIdx.x / warp_lanes;
        indices[u] = warp * own_lanes + lane - margin;
        active[u] = indices[u] < p.shape.len;
        has_next[u] = indices[u] < p.shape.len - 1;
        places[u] = Place<V>::origin(p);
    }
    locate(p, 0, indices, places);

    LanesOf<V> lanes[V::unroll] = {};
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        for_each<0, V::inputs>([&](auto k) {
            load_element(F::template bits_at_run_time<k>(p.scalars), lanes[u].words[k], places[u].at[k], active[u]);
        });
    }
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        if (afresh(active[u])) compute<V>(p, lanes[u], places[u]);
        const bool is_own = active[u] & (lane - margin < own_lanes);
        for_each<V::inputs, V::operands>([&](auto k) {
            const int bits = F::template bits_at_run_time<k>(p.scalars);
            if (bits == 4) {
                store_nibble(places[u].at[k], lanes[u].words[k][0], has_next[u], is_own);
            } else {
                store_element(bits, places[u].at[k], lanes[u].words[k], is_own);
            }
        });
    }
}

}  // namespace castiron::loops
