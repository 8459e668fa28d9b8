// Operands in any layouts, at any alignment. A block does one box over several axes, which is made of long runs in each.
//
// The inputs arrive in shared memory as aligned 16-byte chunks. An element's slot there equals its address modulo 16
// bytes, and so is linear in its indices whatever the alignment. The box's fastest axes, over which the output is dense,
// are its columns, and its other axes count its lines. A thread collects the elements of one aligned chunk of a line,
// computes them and stores them at once. It then moves on, in rounds, by a distance that keeps the pattern of its slots.
//
// Where lines start between sectors, each is moved back to the sector before, so that no two blocks share one. The box
// then starts with a halo of columns for that. Outputs in another layout go back through shared memory.

namespace castiron::loops {

// The output whose sectors cut the lines, or `V::operands` if all outputs are staged.
template <class V>
CASTIRON_FN constexpr int leading_output(int k = V::inputs) {
    return k < V::operands && has_stage<V>(k) ? leading_output<V>(k + 1) : k;
}

// Calls `body(stage)` for each operand in Begin..End that has a stage.
template <int Begin, int End, class V, class Body>
CASTIRON_DEVICE void for_each_box_stage(const BoxParameters<V>& p, const Corner<V>& corner, const Body& body) {
    for_each<Begin, End>([&](auto k) {
        if constexpr (has_stage<V>(k)) body(BoxStage<V, k>{p, corner});
    });
}

// All rounds of one lane.
template <class V>
CASTIRON_DEVICE void box_lane(const BoxParameters<V>& p, const Corner<V>& corner, u32 index) {
    constexpr int n = V::elements, lead = leading_output<V>();
    const params::Box& shape = p.shape;
    const u32 in_group = take(index, shape.abreast), end_line = corner.ends[p.legs[1].axis];
    u32 line = take(index, p.legs[1].extent), offsets[V::tracks];
    line ^= ((line ^ line >> 2) & shape.line_exchange) * 5;
    CASTIRON_UNROLL
    for (int k = 0; k < V::tracks; ++k) offsets[k] = line * p.legs[1].pitches[k];
    const i32 room = corner.walk(index, p.legs, shape.column_legs, shape.legs, offsets);
    const u32 chunk = index * shape.abreast.value + in_group;
    if ((room <= 0) | (chunk >= shape.chunks)) return;

    i32 start = shape.halo;
    if constexpr (lead < V::operands) start -= (u32(corner.at[lead]) + start + offsets[lead]) & shape.sector_mask;
    const i32 column = start + chunk * n, end_column = corner.ends[shape.top] * shape.columns_in_slice;
    // The box has elements `first..end` of the chunk.
    i32 first = corner.first_column - column, end = min(end_column, start + i32(shape.columns)) - column;

    Place<V> place;
    u32 patterns[V::operands][n];
    for_each<0, V::tracks>([&](auto k) {
        if constexpr (has_stage<V>(k)) {
            const BoxStage<V, k> stage{p, corner};
            offsets[k] += stage.corner_slot();
            // That of the second round, as the first may start at a negative column.
            stage.find_pattern(patterns[k], column + shape.columns_in_round);
        } else {
            offsets[k] += column * u32(Place<V>::template step<k>(p));
            place.at[k].base = corner.at[k];
        }
    });

    const auto goes_on = [&] {
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) place.at[k].offset = offsets[k];
        return (line < end_line) & (end > 0);
    };
    if (!goes_on()) return;
    LanesOf<V> lanes;
    read_inputs<V>(p, lanes, place, true);
#pragma unroll 1
    while (true) {
        for_each<0, V::inputs>([&](auto k) {
            if constexpr (has_stage<V>(k)) {
                BoxStage<V, k>{p, corner}.read(lanes.words[k], patterns[k], offsets[k], (first <= 0) & (end >= n));
            }
        });
        compute<V>(p, lanes, place);
        for_each<V::inputs, V::operands>([&](auto k) {
            if constexpr (has_stage<V>(k)) {
                BoxStage<V, k>{p, corner}.write(lanes.words[k], patterns[k], offsets[k], first, end);
            } else {
                ChunkOf<V, k>::pack(lanes.words[k]).store_within(place.at[k], first, end);
            }
        });
        line += shape.lines_in_round, first -= shape.columns_in_round, end -= shape.columns_in_round;
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) offsets[k] += p.round_pitches[k];
        if (!goes_on()) return;
        // Rounds along the columns keep the values that are broadcast along them.
        if (shape.lines_in_round != 0) read_inputs<V>(p, lanes, place, true);
    }
}

template <class V>
CASTIRON_DEVICE void box(const BoxParameters<V>& p) {
    __shared__ Corner<V> corner;
    if (threadIdx.x == 0) corner.find(p);
    __syncthreads();
    for_each_box_stage<0, V::inputs>(p, corner, [](auto stage) { stage.fill(); });
    V::Functor::set_up();
    await_copies();
    __syncthreads();
#pragma unroll 1
    for (u32 index = threadIdx.x; index < p.shape.lanes; index += V::threads) box_lane(p, corner, index);
    if constexpr (stages_before<V>(V::operands) > stages_before<V>(V::inputs)) __syncthreads();
    for_each_box_stage<V::inputs, V::operands>(p, corner, [](auto stage) { stage.drain(); });
}

}  // namespace castiron::loops
