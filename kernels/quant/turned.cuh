// The scaled cast with a transposed copy. A thread takes a chunk from each of eight rows and turns them in registers.
// A warp is 4 threads down and 8 across, so that every request of either output fills whole sectors.

namespace castiron::quant {

// Four bytes of each of four rows, as four bytes of each column.
CASTIRON_DEVICE void turn(u32 (&square)[4]) {
    const u32 upper_left = __byte_perm(square[0], square[1], 0x5140), upper_right = __byte_perm(square[0], square[1], 0x7362);
    const u32 lower_left = __byte_perm(square[2], square[3], 0x5140), lower_right = __byte_perm(square[2], square[3], 0x7362);
    square[0] = __byte_perm(upper_left, lower_left, 0x5410);
    square[1] = __byte_perm(upper_left, lower_left, 0x7632);
    square[2] = __byte_perm(upper_right, lower_right, 0x5410);
    square[3] = __byte_perm(upper_right, lower_right, 0x7632);
}

// An item is a block's tile: 4 warps down and 2 across. The rows are a multiple of 8.
template <int Rows, class V>
CASTIRON_DEVICE void turned(const Parameters<V>& p) {
    static_assert(Rows == 8 && V::is_aligned);
    const Shape& shape = p.shape;
    V::Functor::set_up();

    u32 index = blockIdx.x;
    const u32 warp = threadIdx.x / warp_lanes, lane = threadIdx.x % warp_lanes;
    const u32 column = take(index, p.axes[0].count) * shape.item_columns + (warp % 2 * 8 + lane % 8) * V::elements;
    const u32 row = take(index, p.axes[1].count) * shape.item_rows + (warp / 2 * 4 + lane / 8) * Rows;
    const int count = choose(row < shape.rows && column < shape.columns, V::elements, 0);
    const Spot<V> corner = Spot<V>::of(p, 2, index).moved(p, row, column, count);
    Spot<V> spots[Rows];
    CASTIRON_UNROLL
    for (int r = 0; r < Rows; ++r) spots[r] = corner.moved(p, r, 0, count);

    Loaded<V> loaded[Rows];
    load_chunks(p, spots, loaded);
    const f32 factor = from_bits<f32>(load_given<V>(shape));
    Codes<V> codes[Rows];
    u32 peak = 0;
    CASTIRON_UNROLL
    for (int r = 0; r < Rows; ++r) {
        const Values<V> values = evaluate(p, spots[r], loaded[r]);
        peak = max(peak, peak_of<V>(shape, values, count));
        codes[r] = encode<V, only_fp8>(shape, values, factor);
    }
    record(shape, peak);
    if (count == 0) return;

    CASTIRON_UNROLL
    for (int r = 0; r < Rows; ++r) store<8 * V::elements>(spots[r].at[Elements], codes[r].words);
    CASTIRON_UNROLL
    for (int w = 0; w < Codes<V>::word_count; ++w) {
        u32 upper[4], lower[4];
        CASTIRON_UNROLL
        for (int r = 0; r < 4; ++r) upper[r] = codes[r].words[w], lower[r] = codes[4 + r].words[w];
        turn(upper), turn(lower);
        CASTIRON_UNROLL
        for (int c = 0; c < 4; ++c) {
            const u32 both[2] = {upper[c], lower[c]};
            store<64>(corner.at[Transposed] + (4 * w + c) * p.axes[0].strides[Transposed], both);
        }
    }
}

}  // namespace castiron::quant
