// Operands with different fastest axes. A block computes along the columns (axis 0) of one tile, and the operands that
// are faster along its lines (axis 1) pass through shared memory. The shape of a tile is a parameter, so that a short
// axis leaves no threads idle.
//
// The wide form moves aligned 16-byte chunks on both sides. The other moves single elements, at any strides.

namespace castiron::loops {

// Eight lanes take consecutive chunks of a line, and the next eight those of the next line. See `Stage::slot`.
constexpr u32 lanes_per_line = 8;

// One staged operand's part of a tile, column after column.
template <class V, int K>
struct Stage {
    static constexpr int bits = V::Functor::bits(K), n = V::elements;
    static constexpr bool is_wide = n > 1;
    using Slot = Lane<(is_wide || bits > 32 ? bits : 32)>;
    // What a lane moves between global and shared memory at once, and how many times it does so.
    static constexpr int run = is_wide ? 16 / sizeof(Slot) : 1, runs = (V::unroll * n + run - 1) / run;

    const Parameters<params::Tiled, V>& p;
    Slot* slots;

    // If wide: the columns of each lane are followed by enough padding to make an odd number of 16-byte units, so that
    // eight lanes on one line use different banks, and neighbouring lines use the banks between them.
    static CASTIRON_DEVICE u32 padding(const params::Tiled& shape) { return n * shape.height.value % (2 * run) ? 0 : run; }

    static CASTIRON_DEVICE u32 bytes(const params::Tiled& shape) {
        const u32 count = is_wide ? shape.width * shape.height.value + shape.width / n * padding(shape) : shape.width * shape.pitch;
        return (count * u32(sizeof(Slot)) + 15) / 16 * 16;
    }

    CASTIRON_DEVICE Slot* slot(u32 column, u32 line) const {
        return slots + line + (is_wide ? column * p.shape.height.value + column / n * padding(p.shape) : column * p.shape.pitch);
    }

    // Calls `body(r, element address, slot, active)` for each of this thread's runs. In a tile of full height that is
    // dense in memory, a run may span columns.
    template <class Body>
    CASTIRON_DEVICE void for_each_run(u64 corner, u32 columns, u32 lines, const Body& body) const {
        CASTIRON_UNROLL
        for (int r = 0; r < runs; ++r) {
            u32 column = (r * V::threads + threadIdx.x) * run;
            const u32 line = take(column, p.shape.height);
            const u64 element = corner + column * p.axes[0].strides[K] + line * (is_wide ? 1 : p.axes[1].strides[K]);
            body(r, element, slot(column, line), column < columns && line < lines);
        }
    }

    CASTIRON_DEVICE void fill(u64 corner, u32 columns, u32 lines) const {
        u32 words[runs][4] = {};
        for_each_run(corner, columns, lines, [&](int r, u64 element, Slot*, bool active) {
            if constexpr (is_wide) {
                Chunk<bits, run> chunk;
                chunk.load(element, active);
                chunk.unpack(words[r]);
            } else {
                load_element(bits, words[r], element, active);
            }
        });
        // Without this, ptxas saves registers by storing the first run before it has asked for the last.
        __syncwarp();
        for_each_run(corner, columns, lines, [&](int r, u64, Slot* to, bool active) {
            if constexpr (is_wide) {
                if (active) *reinterpret_cast<uint4*>(to) = {words[r][0], words[r][1], words[r][2], words[r][3]};
            } else {
                if (active) *to = Vec<Slot, 1>::from_words(words[r]).get(0);
            }
        });
    }

    CASTIRON_DEVICE void drain(u64 corner, u32 columns, u32 lines) const {
        for_each_run(corner, columns, lines, [&](int, u64 element, Slot* from, bool active) {
            if (!active) return;
            if constexpr (is_wide) {
                const uint4 all = *reinterpret_cast<const uint4*>(from);
                const u32 words[] = {all.x, all.y, all.z, all.w};
                Chunk<bits, run>::pack(words).store(element);
            } else {
                const u32 words[] = {u32(*from), u32(u64(*from) >> 32)};
                store_element(bits, element, words);
            }
        });
    }

    // A lane's elements of one line.
    CASTIRON_DEVICE void read(u32* words, u32 column, u32 line) const {
        const Slot* first = slot(column, line);
        Vec<Slot, n> values;
        CASTIRON_UNROLL
        for (int i = 0; i < n; ++i) values.set(i, first[i * p.shape.height.value]);
        values.to_words(words);
    }

    CASTIRON_DEVICE void write(const u32* words, u32 column, u32 line) const {
        Slot* first = slot(column, line);
        const auto values = Vec<Slot, n>::from_words(words);
        CASTIRON_UNROLL
        for (int i = 0; i < n; ++i) first[i * p.shape.height.value] = values.get(i);
    }
};

// Calls `body(k, stage)` for each staged operand in Begin..End. Stages follow one another in shared memory.
template <int Begin, int End, class V, class Body>
CASTIRON_DEVICE void for_each_stage(const Parameters<params::Tiled, V>& p, const Body& body) {
    extern __shared__ uint4 shared_tiles[];
    u8* free = reinterpret_cast<u8*>(shared_tiles);
    for_each<0, End>([&](auto k) {
        if constexpr (V::access(k) == Staged) {
            using Own = Stage<V, k>;
            if constexpr (k >= Begin) body(k, Own{p, reinterpret_cast<typename Own::Slot*>(free)});
            free += Own::bytes(p.shape);
        }
    });
}

template <class V>
CASTIRON_FN constexpr bool any_staged(int begin, int end) {
    return begin < end && (V::access(begin) == Staged || any_staged<V>(begin + 1, end));
}

template <class V>
CASTIRON_DEVICE void tiled(const Parameters<params::Tiled, V>& p) {
    V::Functor::set_up();
    u32 tile[] = {blockIdx.x};
    const u32 left = take(tile[0], p.axes[0].count) * p.shape.width;
    const u32 top = take(tile[0], p.axes[1].count) * p.shape.height.value;
    const u32 columns = min(p.shape.columns - left, p.shape.width), lines = min(p.shape.lines - top, p.shape.height.value);
    Place<V> corners[] = {Place<V>::origin(p).ahead(p, left)};
    corners[0].advance(top, p.axes[1].strides);
    locate(p, 2, tile, corners);
    const Place<V>& corner = corners[0];

    // Calls `body(u, column, line, place, active)` for each of this thread's chunks.
    const auto for_each_chunk = [&](const auto& body) {
        CASTIRON_UNROLL
        for (int u = 0; u < V::unroll; ++u) {
            u32 index = u * V::threads + threadIdx.x, column, line;
            if constexpr (V::elements > 1) {
                index /= lanes_per_line;
                line = take(index, p.shape.walk);
                column = (index * lanes_per_line + threadIdx.x % lanes_per_line) * V::elements;
            } else {
                column = take(index, p.shape.walk);
                line = index;
            }
            Place<V> place = corner.ahead(p, column);
            place.advance(line, p.axes[1].strides);
            body(u, column, line, place, column < columns && line < lines);
        }
    };

    LanesOf<V> lanes[V::unroll];
    for_each_chunk([&](int u, u32, u32, const Place<V>& place, bool active) { read_inputs<V>(p, lanes[u], place, active); });
    for_each_stage<0, V::inputs>(p, [&](auto k, auto stage) { stage.fill(corner.at[k], columns, lines); });
    if constexpr (any_staged<V>(0, V::inputs)) __syncthreads();

    for_each_chunk([&](int u, u32 column, u32 line, const Place<V>& place, bool active) {
        if (!active) return;
        for_each_stage<0, V::inputs>(p, [&](auto k, auto stage) { stage.read(lanes[u].words[k], column, line); });
        compute<V>(p, lanes[u], place);
        write_outputs<V>(lanes[u], place);
        for_each_stage<V::inputs, V::operands>(p, [&](auto k, auto stage) { stage.write(lanes[u].words[k], column, line); });
    });

    if constexpr (any_staged<V>(V::inputs, V::operands)) __syncthreads();
    for_each_stage<V::inputs, V::operands>(p, [&](auto k, auto stage) { stage.drain(corner.at[k], columns, lines); });
}

}  // namespace castiron::loops
