// Groups that fit a warp, and the rules that have none. Neighbouring lanes take neighbouring chunks, a team of them
// makes up a group, and each thread is in several teams.

namespace castiron::quant {

template <int Unroll, class V>
CASTIRON_DEVICE void blocks(const Parameters<V>& p) {
    const Shape& shape = p.shape;
    const Rule rule = V::rule(shape);
    V::Functor::set_up();

    const u32 team = 1 << shape.team_shift, lane = threadIdx.x % warp_lanes, within = (lane & (team - 1)) * V::elements;
    const u32 first = (blockIdx.x * blockDim.x + threadIdx.x - lane) * Unroll + lane;
    Spot<V> spots[Unroll];
    u32 across[Unroll], rest[Unroll];
    bool is_active[Unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < Unroll; ++u) {
        across[u] = rest[u] = (first + u * warp_lanes) >> shape.team_shift;
        is_active[u] = rest[u] < shape.items;
        spots[u] = Spot<V>::origin(p);
    }
    if (shape.rank > 1) {
        CASTIRON_UNROLL
        for (int u = 0; u < Unroll; ++u) across[u] = take(rest[u], p.axes[0].count);
#pragma unroll 1
        for (u32 axis = 1; axis < shape.rank; ++axis) {
            CASTIRON_UNROLL
            for (int u = 0; u < Unroll; ++u) spots[u].advance(p, axis, rest[u]);
        }
    }
    CASTIRON_UNROLL
    for (int u = 0; u < Unroll; ++u) {
        const u32 column = across[u] * shape.item_columns + within;
        const int count = min(int(shape.item_columns - within), int(shape.columns - column));
        spots[u] = spots[u].moved(p, 0, column, choose(is_active[u], count, 0));
    }

    Loaded<V> loaded[Unroll];
    load_chunks(p, spots, loaded);
    const u32 given = load_given<V>(shape);
    Values<V> values[Unroll];
    u32 peaks[Unroll], greatest = 0;
    CASTIRON_UNROLL
    for (int u = 0; u < Unroll; ++u) {
        values[u] = evaluate(p, spots[u], loaded[u]);
        peaks[u] = peak_of<V>(shape, values[u], spots[u].count);
        greatest = max(greatest, peaks[u]);
    }
    if (rule >= Rule::Multiply) record(shape, greatest);
    if (rule >= Rule::Peak) return;

    const bool has_groups = rule <= Rule::Fp8;
#pragma unroll 1
    for (u32 apart = 1; has_groups && apart < team; apart *= 2) {
        CASTIRON_UNROLL
        for (int u = 0; u < Unroll; ++u) peaks[u] = max(peaks[u], __shfl_xor_sync(all_lanes, peaks[u], apart));
    }
    const Scale whole = tensor_scale<V>(shape, given);
    CASTIRON_UNROLL
    for (int u = 0; u < Unroll; ++u) {
        if (spots[u].count <= 0) continue;
        const Scale scale = group_scale<V>(shape, whole, peaks[u]);
        if (has_groups && within == 0) store_scale(p, spots[u].at[Scales], across[u], scale);
        store_codes<true>(p, spots[u], encode<V, any_element>(shape, values[u], scale.factor));
    }
}

}  // namespace castiron::quant
