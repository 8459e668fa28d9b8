// What the quantisers share: their compile-time description, their parameters, and their loads and stores.
//
// A tensor is a stack of matrices. A chunk is N consecutive elements of a row, and one lane moves it at once.

namespace castiron::quant {

using namespace loops;

// As `Rule` in src/backend/quant/mod.rs, which says what each does.
enum class Rule : u32 { MxFloor, MxRceil, Nvfp4, Fp8, TensorFp8, Multiply, Peak, FinitePeak };

// The functor's inputs start at `Sources`, and its positions follow them.
enum TrackName { Elements, Scales, Transposed, Sources };

// `Shape` in src/backend/cuda/quant/geometry.rs is the same struct, and describes the fields.
struct Shape {
    u64 given, result, swizzled;
    params::Divisor chunks_across;
    u32 rule, element;
    f32 largest, reciprocal;
    u32 columns, rows, item_columns, item_rows;
    u32 is_one_run, run_len;
    u32 items, rank, team_shift, rounds;
    u32 tiles_across, rows_first, stores_chunks, skipped_parity;
};

// In place of a rule or an element type: the parameters say which.
constexpr int at_run_time = -1;

// The functor's one output is a `Value`. If `Aligned`, every chunk is whole, contiguous and aligned in each operand,
// except that one of several inputs may repeat along the rows.
template <class F, class Value, int N, bool Aligned, int FixedRule, int FixedElement>
struct Variant {
    using Functor = F;
    using Output = Value;
    static constexpr int elements = N, fixed_element = FixedElement, tracks = Sources + F::inputs + F::positions;
    static constexpr bool is_aligned = Aligned;

    static CASTIRON_FN constexpr int words() {
        int widest = 16;
        for (int k = 0; k < F::operands; ++k) widest = F::bits(k) > widest ? F::bits(k) : widest;
        return widest * N / 32;
    }

    static CASTIRON_DEVICE Rule rule(const Shape& shape) { return Rule(FixedRule < 0 ? shape.rule : u32(FixedRule)); }
    static CASTIRON_DEVICE DType element(const Shape& shape) {
        return DType(FixedElement < 0 ? shape.element : u32(FixedElement));
    }
};

// A kernel's one argument. Axis 0 is the columns and axis 1 the rows. Their counts are of items: the boxes that teams
// of threads work on. The strides of the scales are from item to item, and all others from element to element.
template <class V>
struct Parameters {
    Shape shape;
    u64 origins[V::tracks];
    u64 scalars[V::Functor::scalars + 1];
    struct {
        params::Divisor count;
        i64 strides[V::tracks];
    } axes[6];
};

// An element address on each track, and how many elements from there on belong to the chunk.
template <class V>
struct Spot {
    u64 at[V::tracks];
    int count;

    // The start of an item's matrix, for what is left of its index once the axes before `first` are taken.
    static CASTIRON_DEVICE Spot of(const Parameters<V>& p, u32 first, u32 index) {
        Spot spot = origin(p);
#pragma unroll 1
        for (u32 axis = first; axis < p.shape.rank; ++axis) spot.advance(p, axis, index);
        return spot;
    }

    static CASTIRON_DEVICE Spot origin(const Parameters<V>& p) {
        Spot spot;
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) spot.at[k] = p.origins[k];
        return spot;
    }

    // Takes the coordinate on an axis whose items are single elements off `index`.
    CASTIRON_DEVICE void advance(const Parameters<V>& p, u32 axis, u32& index) {
        const u32 distance = take(index, p.axes[axis].count);
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) at[k] += distance * p.axes[axis].strides[k];
    }

    // The scales stay where they are.
    CASTIRON_DEVICE Spot moved(const Parameters<V>& p, u32 row, u32 column, int new_count) const {
        Spot spot = *this;
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) {
            if (k != Scales) spot.at[k] += row * p.axes[1].strides[k] + column * step(p, k);
        }
        spot.count = new_count;
        return spot;
    }

    // From one column to the next.
    static CASTIRON_DEVICE i64 step(const Parameters<V>& p, int track) {
        const bool is_known = track == Elements || (track == Sources && V::Functor::inputs == 1);
        return V::is_aligned && is_known ? 1 : p.axes[0].strides[track];
    }
};

template <class V>
using Values = Vec<f32, V::elements>;

// A byte for each element.
template <class V>
using Codes = Vec<u8, V::elements>;

template <class V>
using Loaded = Lanes<typename V::Functor, V::words()>;

// Issues the loads of several chunks, so that all are in flight before the first use.
template <class V, int Count>
CASTIRON_DEVICE void load_chunks(const Parameters<V>& p, const Spot<V> (&spots)[Count], Loaded<V> (&loaded)[Count]) {
    for_each<0, V::Functor::inputs>([&](auto k) {
        constexpr int bits = V::Functor::bits(k), n = V::elements;
        const i64 step = Spot<V>::step(p, Sources + k);
        const auto fetch = [&](int u, int i) {
            u32 one[2];
            load_element(bits, one, {spots[u].at[Sources + k] + i * step}, i < spots[u].count);
            return Vec<Lane<bits>, 1>::from_words(one).get(0);
        };
        if constexpr (!V::is_aligned) {
            CASTIRON_UNROLL
            for (int u = 0; u < Count; ++u) {
                Vec<Lane<bits>, n> chunk;
                CASTIRON_UNROLL
                for (int i = 0; i < n; ++i) chunk.set(i, fetch(u, i));
                chunk.to_words(loaded[u].words[k]);
            }
        } else if (step == 0) {
            CASTIRON_UNROLL
            for (int u = 0; u < Count; ++u) Vec<Lane<bits>, n>::splat(fetch(u, 0)).to_words(loaded[u].words[k]);
        } else {
            CASTIRON_UNROLL
            for (int u = 0; u < Count; ++u) {
                Chunk<bits, n> chunk;
                chunk.load({spots[u].at[Sources + k]}, spots[u].count > 0);
                chunk.unpack(loaded[u].words[k]);
            }
        }
    });
}

// The values past the spot's count are arbitrary.
template <class V>
CASTIRON_DEVICE Values<V> evaluate(const Parameters<V>& p, const Spot<V>& spot, Loaded<V>& loaded) {
    using F = typename V::Functor;
    for_each<0, F::positions>([&](auto k) {
        loaded.positions[k] = {spot.at[Sources + F::inputs + k], p.axes[0].strides[Sources + F::inputs + k]};
    });
    F::template apply<V::elements>(loaded, p.scalars);
    return cast<f32>(Vec<typename V::Output, V::elements>::from_words(loaded.words[F::inputs]));
}

// The spot has at least one element.
template <bool MayTurn, class V>
CASTIRON_DEVICE void store_codes(const Parameters<V>& p, const Spot<V>& spot, Codes<V> codes) {
    constexpr int n = V::elements;
    const bool is_nibble = V::element(p.shape) == DType::f4e2m1;
    if (V::is_aligned || (p.shape.stores_chunks && spot.count >= n)) {
        if (is_nibble) return Chunk<4, n>::pack(codes.words).store({spot.at[Elements]});
        return Chunk<8, n>::pack(codes.words).store({spot.at[Elements]});
    }
    static_assert(V::is_aligned || n == 4, "the codes are one word");
    const bool is_turned = MayTurn && V::rule(p.shape) == Rule::Multiply && p.origins[Transposed];
#pragma unroll 1
    for (int i = 0; i < min(spot.count, n); ++i, codes.words[0] >>= 8) {
        const u64 element = spot.at[Elements] + i * Spot<V>::step(p, Elements);
        if (u32(element) % 2 != p.shape.skipped_parity) store_element(is_nibble ? 4 : 8, {element}, codes.words);
        if (is_turned) store<8>(spot.at[Transposed] + i * Spot<V>::step(p, Transposed), codes.words);
    }
}

}  // namespace castiron::quant
