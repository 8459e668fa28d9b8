// Groups that fit a warp, and the rules that have none. Neighbouring lanes take neighbouring chunks, a team of them
// makes up a group, and each thread is in several teams.

namespace castiron::quant {

template <int Unroll, class V>
CASTIRON_DEVICE void blocks(const Parameters<V>& p) {
    const Shape& shape = p.shape;
    const Rule rule = V::rule(shape);
    V::Functor::set_up();

    const u32 team = 1 << shape.team_shift, lane = threadIdx.x % warp_lanes, member = lane & (team - 1);
    const u32 first = (blockIdx.x * blockDim.x + threadIdx.x - lane) * Unroll + lane;
    const auto item = [&](u32 u) { return (first + u * warp_lanes) >> shape.team_shift; };
    Spot<V> spots[Unroll];
    u32 across[Unroll], rest[Unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < Unroll; ++u) across[u] = rest[u] = item(u), spots[u] = Spot<V>::origin(p);
    if (!shape.is_one_run) {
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
        const u32 within = member * V::elements, column = across[u] * shape.item_columns + within;
        const int count = min(int(shape.item_columns - within), int(shape.run_len - column));
        spots[u] = spots[u].moved(p, 0, column, choose(item(u) < shape.items, count, 0));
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
        const f32 factor = group_scale<V>(shape, whole, peaks[u]).factor;
        store_codes<true>(p, spots[u], encode<V, any_element>(shape, values[u], factor));
    }
    // The members of a team share out its scales, so that the warp stores many at once.
#pragma unroll 1
    for (u32 u = member; has_groups && u < Unroll && item(u) < shape.items; u += team) {
        u32 peak = peaks[0], index = item(u);
        CASTIRON_UNROLL
        for (int other = 1; other < Unroll; ++other) peak = choose(u == other, peaks[other], peak);
        const u32 column = take(index, p.axes[0].count);
        store_scale(p, Spot<V>::of(p, 1, index).at[Scales], column, group_scale<V>(shape, whole, peak));
    }
}

}  // namespace castiron::quant
