// Groups of any shape. A team, from one thread to the whole block, holds a group in its registers, or as much of it
// as fits: a larger one takes several rounds, and all but the last of them are read twice.

namespace castiron::quant {

template <int Unroll, class V>
CASTIRON_DEVICE void groups(const Parameters<V>& p) {
    constexpr u32 possible = V::is_aligned ? only_fp8 : any_element;
    const Shape& shape = p.shape;
    V::Functor::set_up();

    const u32 team = 1 << shape.team_shift, member = threadIdx.x & (team - 1);
    u32 index = (blockIdx.x * blockDim.x + threadIdx.x) >> shape.team_shift;
    const bool is_active = index < shape.items;
    u32 down = shape.rows_first ? take(index, p.axes[1].count) : 0;
    const u32 across = take(index, p.axes[0].count);
    if (!shape.rows_first) down = take(index, p.axes[1].count);
    const u32 top = down * shape.item_rows, left = across * shape.item_columns;
    const u32 height = choose(is_active, min(shape.item_rows, shape.rows - top), 0);
    const int width = min(shape.item_columns, shape.columns - left);
    const Spot<V> corner = Spot<V>::of(p, 2, index).moved(p, top, left, 0);

    const auto locate = [&](u32 chunk) {
        const u32 column = take(chunk, shape.chunks_across) * V::elements, row = chunk;
        return corner.moved(p, row, column, choose(row < height, width - column, 0));
    };

    const u32 given = load_given<V>(shape);
    u32 peak = 0;
    f32 factor = spoiled;
    // One loop for both passes, so that there is one copy of the functor.
#pragma unroll 1
    for (int step = 1 - int(shape.rounds); step < int(shape.rounds); ++step) {
        u32 first = (abs(step) * Unroll << shape.team_shift) + member;
        Spot<V> spots[Unroll];
        CASTIRON_UNROLL
        for (int u = 0; u < Unroll; ++u) spots[u] = locate(first + u * team);
        Loaded<V> loaded[Unroll];
        load_chunks(p, spots, loaded);
        Values<V> values[Unroll];
        CASTIRON_UNROLL
        for (int u = 0; u < Unroll; ++u) {
            values[u] = evaluate(p, spots[u], loaded[u]);
            peak = max(peak, peak_of<V>(shape, values[u], spots[u].count));
        }
        if (step < 0) continue;
        if (step == 0) {
            peak = team > warp_lanes ? peak_of_block(peak) : peak_of_lanes(peak, team);
            const Scale scale = group_scale<V>(shape, tensor_scale<V>(shape, given), peak);
            if (is_active && member == 0) store_scale(p, corner.at[Scales] + down * p.axes[1].strides[Scales], across, scale);
            factor = scale.factor;
        }
        // Finding the chunks again costs less than the registers that would keep their addresses. The shuffle
        // changes nothing, but keeps the compiler from seeing that they are the same.
        first = __shfl_sync(all_lanes, first, threadIdx.x % warp_lanes);
        CASTIRON_UNROLL
        for (int u = 0; u < Unroll; ++u) {
            const Spot<V> spot = locate(first + u * team);
            if (spot.count > 0) store_codes<false>(p, spot, encode<V, possible>(shape, values[u], factor));
        }
    }
}

}  // namespace castiron::quant
