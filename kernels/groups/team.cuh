// Which elements a thread has. A *team* of threads works on one *unit*: a group, a segment of one, or, where there
// are no groups, a part of a matrix. A thread has `unroll` chunks of it at a time, each of `elements` along axis 0.
// If the unit is larger than that, the team goes through it in *rounds*.

namespace castiron::groups {

// `Walk` in src/backend/cuda/groups/variant.rs, which describes each.
enum class Walk { ShortRow, WholeRow, Row, Run, Matrix, Box, Dense, Column };
enum class Level { Element, Block, Group, Uniform };
enum class Move { One, Chunk, ChunkOrOne, Each };

// `By` is the track that holds its indices, if it has any: `Indexed` in src/plan/groups.rs.
template <Level L, Move M, bool Blocked, bool Swizzled, int By = -1>
struct Track {
    static constexpr Level level = L;
    static constexpr Move move = M;
    static constexpr bool is_blocked = Blocked, is_swizzled = Swizzled, is_indexed = By >= 0;
    static constexpr int by = By;
};

template <int K, class First, class... Rest>
struct Nth : Nth<K - 1, Rest...> {};

template <class First, class... Rest>
struct Nth<0, First, Rest...> : First {};

// `BlockLanes` neighbouring lanes hold a block. If `Aligned`, every chunk is whole.
template <class F, Walk W, int N, int Unroll, bool Aligned, bool Rounds, int BlockLanes, class... Tracks>
struct Variant {
    using Functor = F;
    template <int K>
    using Track = Nth<K, Tracks...>;
    static constexpr Walk walk = W;
    static constexpr bool is_aligned = Aligned, has_rounds = Rounds;
    static constexpr bool is_whole_row = W == Walk::ShortRow || W == Walk::WholeRow;
    static constexpr int elements = N, unroll = Unroll, block_lanes = BlockLanes, tracks = sizeof...(Tracks);
    // Whether a thread has its groups to itself.
    static constexpr bool is_short_column = W == Walk::Column && Unroll < 8;
    // Whether a thread's chunks lie in one row, a warp's width apart.
    static constexpr bool is_evenly_spaced = W == Walk::WholeRow || W == Walk::Run || (W == Walk::Row && Rounds);
    // A block's lanes would all work out the same values, for each of their chunks. So this many share the chunks out:
    // at `Level::Block`, entry b of lane l is for chunk `b * sharers + l % sharers`.
    static constexpr int sharers = BlockLanes < Unroll ? BlockLanes : Unroll;
    // Lanes side by side, each with groups of its own. Eight chunks make a cache line.
    static constexpr int abreast = W != Walk::Column ? 1 : Aligned ? 8 : warp_lanes;
    static constexpr int swizzles = (0 + ... + int(Tracks::is_swizzled));

    static CASTIRON_FN constexpr int swizzles_before(int track) {
        constexpr bool all[] = {Tracks::is_swizzled...};
        int count = 0;
        for (int k = 0; k < track; ++k) count += all[k];
        return count;
    }

    // Where a track's limit and stride are among the scalars, after the functor's.
    static CASTIRON_FN constexpr int indexed_word(int track) {
        constexpr bool all[] = {Tracks::is_indexed...};
        int word = F::scalars ? F::scalars : 1;
        for (int k = 0; k < track; ++k) word += 2 * all[k];
        return word;
    }

    // Whether some 4-bit output is not stored in chunks, for which the loop may run twice. See `Groups::nibbles`.
    static CASTIRON_FN constexpr bool has_lone_nibbles() {
        constexpr Move moves[] = {Tracks::move...};
        bool has = false;
        for (int k = F::inputs; k < F::operands; ++k) has |= F::bits(k) == 4 && moves[k] != Move::Chunk;
        return has;
    }
};

// A kernel's one argument. src/backend/cuda/groups/geometry.rs writes the same fields in the same order.
template <class V>
struct Parameters {
    params::Groups shape;
    params::Map maps[V::tracks];
    params::Swizzle swizzles[V::swizzles ? V::swizzles : 1];
    u64 scalars[V::indexed_word(V::tracks)];
};

// An element's place in its matrix.
struct Spot {
    u32 column, row;
    bool is_inside;
};

CASTIRON_DEVICE u32 quotient(u32 n, const params::Reciprocal& by) { return (__umulhi(n, by.multiplier) + n) >> by.shift; }

template <class V>
struct Team {
    static constexpr int N = V::elements, U = V::unroll;

    const Parameters<V>& p;
    // The thread's number in its team, and how many of the team are in its warp.
    u32 member, lanes;
    u32 segment, round = 0;
    // The group's corner and size. An idle team's has no elements.
    u32 left, top, width, height;
    // The number, in its group, of the thread's first chunk; or of its first row, in a column.
    u32 first;
    params::Divisor across;
    // Each track's address at the start of the matrix.
    u64 bases[V::tracks];

    CASTIRON_DEVICE explicit Team(const Parameters<V>& p) : p(p) {
        const params::Groups& shape = p.shape;
        u32 index = threadIdx.x;
        if constexpr (V::walk == Walk::Run || V::walk == Walk::Matrix) {
            member = index % warp_lanes, index /= warp_lanes;
        } else {
            member = take(index, shape.team);
        }
        lanes = V::is_evenly_spaced || V::walk == Walk::Matrix ? warp_lanes : shape.lanes;
        index += blockIdx.x * shape.teams;
        const bool is_active = index < shape.units;
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) bases[k] = p.maps[k].origin;

        if constexpr (V::is_whole_row) {
            left = segment = 0, top = index, width = is_active ? shape.width : 0, height = 1;
        } else if constexpr (V::walk == Walk::Run) {
            left = take(index, shape.counts[0]) * (warp_lanes * U * N), top = index, segment = 0;
            width = is_active ? shape.columns - left : 0, height = 1;
        } else if constexpr (V::walk == Walk::Matrix) {
            // An idle team's segment lies past the last row.
            left = top = 0, segment = index, width = shape.width, height = shape.height, across = shape.across;
        } else {
            left = take(index, shape.counts[0]) * shape.width;
            segment = take(index, shape.segments);
            top = take(index, shape.counts[1]) * shape.height;
            width = is_active ? min(shape.width, shape.columns - left) : 0;
            height = min(shape.height, shape.rows - top);
            across = width < shape.width ? shape.across_last : shape.across;
#pragma unroll 1
            for (u32 axis = 2; axis < shape.rank; ++axis) {
                const u32 at = take(index, shape.counts[axis]);
                for_each<0, V::tracks>([&](auto k) { bases[k] += distance<k, i64>(axis, at); });
            }
        }

        // Each warp has a run of the unit to itself, so that its part of the tree needs no barrier.
        const u32 span = U * rounds(), lane = V::walk == Walk::ShortRow ? member : member % warp_lanes;
        first = segment * shape.segment_len +
                (V::walk == Walk::Column ? member / V::abreast * span : (member - lane) * span + lane);
    }

    CASTIRON_DEVICE u32 rounds() const { return V::has_rounds ? p.shape.rounds : 1; }

    // The number in its group of the thread's chunk `u`; or of its row, in a column.
    CASTIRON_DEVICE u32 number(u32 u) const {
        return first + ((V::has_rounds ? round * U : 0) + u) * (V::walk == Walk::Column ? 1 : lanes);
    }

    // Element `i` of a chunk.
    CASTIRON_DEVICE Spot locate(u32 chunk, int i) const {
        const int checked = V::is_aligned ? 0 : i;
        if constexpr (V::is_whole_row || V::walk == Walk::Row || V::walk == Walk::Run) {
            return {left + chunk * N + i, top, chunk * N + checked < width};
        } else if constexpr (V::walk == Walk::Matrix || V::walk == Walk::Box) {
            const u32 column = take(chunk, across) * N;
            return {left + column + i, top + chunk, bool((chunk < height) & (column + checked < width))};
        } else if constexpr (V::walk == Walk::Dense) {
            u32 row = chunk * N + i;
            const u32 column = take(row, across);
            return {left + column, top + row, bool((row < height) & (column < width))};
        } else {
            const u32 column = member % V::abreast * N;
            return {left + column + i, top + chunk, bool((chunk < height) & (column + checked < width))};
        }
    }

    // Calls `body(is_full)`, where that is true only if all of the thread's chunks are inside. With chunks of one element,
    // there are more of them than predicate registers, and a test for each would cost more than the work.
    template <class Body>
    CASTIRON_DEVICE void by_fullness(const Body& body) const {
        if constexpr (V::is_aligned && N == 1) {
            if (locate(number(U - 1), 0).is_inside) return body(true);
        }
        body(false);
    }

    // Where a track at this level has its value `i` for the thread's entry `u`.
    template <Level L>
    CASTIRON_DEVICE Spot spot(u32 u, int i = 0) const {
        if constexpr (L == Level::Element) return locate(number(u), i);
        if constexpr (L == Level::Block) return locate(number(u * V::sharers + threadIdx.x % V::sharers) & ~(V::block_lanes - 1), 0);
        if constexpr (L == Level::Group) return V::walk == Walk::Column ? locate(first, i) : Spot{left, top, width > 0};
        return {0, 0, true};
    }

    template <int K, class Offset>
    CASTIRON_DEVICE Offset distance(u32 axis, u32 index) const {
        const params::Map& map = p.maps[K];
        return (V::template Track<K>::is_blocked ? quotient(index, map.blocks[axis]) : index) * Offset(map.strides[axis]);
    }

    // `Adjacent` promises that the track's step along axis 0 is 1.
    template <int K, bool Adjacent = false>
    CASTIRON_DEVICE Address address(Spot spot) const {
        using Own = typename V::template Track<K>;
        // In an aligned form, distances within a matrix fit 32 bits.
        using Offset = detail::Select<V::is_aligned, i32, i64>;
        if constexpr (Own::level == Level::Uniform && !Own::is_swizzled) return {bases[K]};
        u64 base = bases[K];
        Offset offset = distance<K, Offset>(1, spot.row) + (Adjacent ? spot.column : distance<K, Offset>(0, spot.column));
        if constexpr (Own::level == Level::Group) base += segment * p.maps[K].segment_stride;
        if constexpr (Own::is_swizzled) {
            constexpr int number = V::swizzles_before(K);
            const params::Swizzle& swizzle = p.swizzles[number];
            const u64 place = V::is_aligned ? u32(base + offset) : base + offset;
            const u32 row = V::is_aligned ? u32(place) >> swizzle.shift : place >> swizzle.shift;
            const u32 column = u32(place) & swizzle.column_mask;
            const u32 digits[] = {row / 128, column / 4, row % 32, row % 128 / 32, column % 4};
            base = swizzle.origin, offset = 0;
            CASTIRON_UNROLL
            for (int i = 0; i < 5; ++i) offset += digits[i] * Offset(swizzle.strides[i]);
        }
        return V::is_aligned ? Address{base, i32(offset)} : Address{base + offset};
    }
};

}  // namespace castiron::groups
