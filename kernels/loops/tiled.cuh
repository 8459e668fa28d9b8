// Two axes that are whole, aligned chunks. A block computes along the columns (axis 0) of one tile, and the operands that
// are faster along its lines (axis 1) pass through shared memory. The shape of a tile is a parameter, so that a short
// axis leaves no threads idle.

namespace castiron::loops {

// Eight lanes take consecutive chunks of a line, and the next eight those of the next line. See
// `Stage::padding_before`.
enum : u32 { lanes_per_line = 8 };

struct Spot {
    u32 column, line;

    CASTIRON_DEVICE bool is_before(Spot end) const { return (column < end.column) & (line < end.line); }
};

// A thread's positions in a tile are numbered by `round`.
template <class V>
struct Tile {
    const params::Tiled& shape;

    CASTIRON_DEVICE u32 width() const { return shape.width; }
    CASTIRON_DEVICE u32 height() const { return shape.height.value; }

    // Neighbouring threads go down a column, `run` elements apart.
    CASTIRON_DEVICE Spot down(int round, int run) const {
        u32 column = (round * V::threads + threadIdx.x) * run;
        const u32 line = take(column, shape.height);
        return {column, line};
    }

    // Neighbouring threads go along a line, a chunk apart.
    CASTIRON_DEVICE Spot along(int round) const {
        u32 group = (round * V::threads + threadIdx.x) / lanes_per_line;
        const u32 line = take(group, shape.walk);
        return {(group * lanes_per_line + threadIdx.x % lanes_per_line) * V::elements, line};
    }
};

// One staged operand's part of a tile, column after column.
template <class V, int K>
struct Stage {
    static constexpr int bits = V::Functor::bits(K), n = V::elements;
    using Slot = Lane<bits>;
    // What a lane moves between global and shared memory at once, and how many times it does so.
    static constexpr int run = 16 / sizeof(Slot), runs = (V::unroll * n + run - 1) / run;

    const Parameters<params::Tiled, V>& p;
    Tile<V> tile;
    Slot* slots;

    // 16 bytes of padding follow whenever a lane's columns end at a multiple of 128 bytes. Eight lanes on one
    // line then use different banks, the next lines use the banks between them, and no eight runs straddle a gap.
    CASTIRON_DEVICE u32 padding_before(u32 column) const {
        const int log2_period = max(__ffs(n) - 1, __ffs(128 / sizeof(Slot)) - __ffs(tile.height()));
        return (column >> log2_period) * run;
    }

    CASTIRON_DEVICE Slot* slot(Spot spot) const {
        return slots + spot.line + spot.column * tile.height() + padding_before(spot.column);
    }

    CASTIRON_DEVICE u32 bytes() const {
        return (u32(slot({tile.width(), 0}) - slots) * u32(sizeof(Slot)) + 15) / 16 * 16;
    }

    // Calls `body(r, address, slot, active)` for each of this thread's runs. In a tile of full height that is dense in
    // memory, a run may span columns.
    template <class Body>
    CASTIRON_DEVICE void for_each_run(Address corner, Spot end, const Body& body) const {
        const u32 across = p.axes[0].strides[K];
        CASTIRON_UNROLL
        for (int r = 0; r < runs; ++r) {
            const Spot spot = tile.down(r, run);
            body(r, Address{corner.base, i32(spot.column * across + spot.line)}, slot(spot), spot.is_before(end));
        }
    }

    CASTIRON_DEVICE void fill(Address corner, Spot end) const {
        u32 words[runs][4] = {};
        for_each_run(corner, end, [&](int r, Address element, Slot*, bool active) {
            Chunk<bits, run> chunk;
            chunk.load(element, active);
            chunk.unpack(words[r]);
        });
        // Without this, ptxas saves registers by storing the first run before it has asked for the last.
        __syncwarp();
        for_each_run(corner, end, [&](int r, Address, Slot* to, bool active) {
            if (active) *reinterpret_cast<uint4*>(to) = {words[r][0], words[r][1], words[r][2], words[r][3]};
        });
    }

    CASTIRON_DEVICE void drain(Address corner, Spot end) const {
        for_each_run(corner, end, [&](int, Address element, Slot* from, bool active) {
            if (!active) return;
            const uint4 all = *reinterpret_cast<const uint4*>(from);
            const u32 words[] = {all.x, all.y, all.z, all.w};
            Chunk<bits, run>::pack(words).store(element);
        });
    }

    // A lane's elements of one line.
    CASTIRON_DEVICE void read(u32* words, Spot spot) const {
        const Slot* first = slot(spot);
        Vec<Slot, n> values;
        CASTIRON_UNROLL
        for (int i = 0; i < n; ++i) values.set(i, first[i * tile.height()]);
        values.to_words(words);
    }

    CASTIRON_DEVICE void write(const u32* words, Spot spot) const {
        Slot* first = slot(spot);
        const auto values = Vec<Slot, n>::from_words(words);
        CASTIRON_UNROLL
        for (int i = 0; i < n; ++i) first[i * tile.height()] = values.get(i);
    }
};

// Calls `body(k, stage)` for each staged operand in Begin..End. Stages follow one another in shared memory.
template <int Begin, int End, class V, class Body>
CASTIRON_DEVICE void for_each_stage(const Parameters<params::Tiled, V>& p, Tile<V> tile, const Body& body) {
    extern __shared__ uint4 shared_tiles[];
    u8* free = reinterpret_cast<u8*>(shared_tiles);
    for_each<0, End>([&](auto k) {
        if constexpr (V::access(k) == Staged) {
            const Stage<V, k> stage{p, tile, reinterpret_cast<typename Stage<V, k>::Slot*>(free)};
            if constexpr (k >= Begin) body(k, stage);
            free += stage.bytes();
        }
    });
}

template <class V>
CASTIRON_FN constexpr bool any_staged(int begin, int end) {
    return begin < end && (V::access(begin) == Staged || any_staged<V>(begin + 1, end));
}

template <class V>
CASTIRON_DEVICE void tiled(const Parameters<params::Tiled, V>& p) {
    const Tile<V> tile{p.shape};
    V::Functor::set_up();
    u32 index[] = {blockIdx.x};
    const u32 left = take(index[0], p.axes[0].count) * tile.width(),
              top = take(index[0], p.axes[1].count) * tile.height();
    const Spot end{min(p.shape.columns - left, tile.width()), min(p.shape.lines - top, tile.height())};
    Place<V> corner[] = {Place<V>::origin(p).far_ahead(p, left)};
    corner->advance(top, p.axes[1].strides);
    locate(p, 2, index, corner);
    const auto place_of = [&](Spot spot) {
        Place<V> place = *corner;
        for_each<0, V::tracks>([&](auto k) {
            place.at[k].offset =
                spot.column * u32(Place<V>::template step<k>(p)) + spot.line * u32(p.axes[1].strides[k]);
        });
        return place;
    };

    LanesOf<V> lanes[V::unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u)
        read_inputs<V>(p, lanes[u], place_of(tile.along(u)), tile.along(u).is_before(end));
    for_each_stage<0, V::inputs>(p, tile, [&](auto k, auto stage) { stage.fill(corner->at[k], end); });
    if constexpr (any_staged<V>(0, V::inputs)) __syncthreads();

    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        const Spot spot = tile.along(u);
        const Place<V> place = place_of(spot);
        if (!spot.is_before(end)) continue;
        for_each_stage<0, V::inputs>(p, tile, [&](auto k, auto stage) { stage.read(lanes[u].words[k], spot); });
        compute<V>(p, lanes[u], place);
        write_outputs<V>(lanes[u], place);
        for_each_stage<V::inputs, V::operands>(p, tile,
                                               [&](auto k, auto stage) { stage.write(lanes[u].words[k], spot); });
    }

    if constexpr (any_staged<V>(V::inputs, V::operands)) __syncthreads();
    for_each_stage<V::inputs, V::operands>(p, tile, [&](auto k, auto stage) { stage.drain(corner->at[k], end); });
}

}  // namespace castiron::loops
