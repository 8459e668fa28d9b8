// What every loop shares: its compile-time description, its parameters, and the way from an index to addresses.
//
// A track is an operand or, after those, the noise positions of a stochastic cast. Axis 0 is the fastest.

namespace castiron::loops {

enum : u32 { warp_lanes = 32, all_lanes = ~0u };

// How a track moves along axis 0. A staged operand passes through shared memory.
enum Access { Contiguous, Broadcast, Strided, Staged };

// Each of `Threads` threads does `Unroll` chunks of `N` elements. The parameters have room for `Axes` axes.
template <class F, int Threads, int N, int Unroll, int Axes, Access... Tracks>
struct Variant {
    using Functor = F;
    static constexpr int threads = Threads, elements = N, unroll = Unroll, axes = Axes;
    static constexpr int inputs = F::inputs, operands = F::operands, tracks = sizeof...(Tracks);
    static_assert(tracks == operands + F::positions);

    static CASTIRON_FN constexpr Access access(int track) {
        constexpr Access all[] = {Tracks...};
        return all[track];
    }

    static CASTIRON_FN constexpr u32 consecutive_positions() {
        u32 mask = 0;
        for (int k = operands; k < tracks; ++k) mask |= u32(access(k) == Contiguous) << (k - operands);
        return mask;
    }

    static CASTIRON_FN constexpr int words() {
        int widest = 8;
        for (int k = 0; k < operands; ++k) widest = F::bits(k) > widest ? F::bits(k) : widest;
        return widest * N < 64 ? 2 : widest * N / 32;
    }
};

template <class V>
using LanesOf = Lanes<typename V::Functor, V::words(), V::consecutive_positions()>;

template <class V, int K>
using ChunkOf = Chunk<V::Functor::bits(K), V::elements>;

// A kernel's one argument. src/backend/cuda/loops/arguments.rs writes the same fields in the same order.
template <class Shape, class V>
struct Parameters {
    Shape shape;
    params::Track tracks[V::tracks];
    u64 scalars[V::Functor::scalars ? V::Functor::scalars : 1];
    struct {
        params::Divisor count;
        i64 strides[V::tracks];
    } axes[V::axes];
};

template <int I>
struct Index {
    CASTIRON_FN constexpr operator int() const { return I; }
};

// A loop whose counter is a constant expression. NVRTC takes generic lambdas only with -default-device.
template <int Begin, int End, class Body>
CASTIRON_DEVICE void for_each(const Body& body) {
    if constexpr (Begin < End) {
        body(Index<Begin>());
        for_each<Begin + 1, End>(body);
    }
}

// Divides `n` and returns the remainder.
CASTIRON_DEVICE u32 take(u32& n, const params::Divisor& divisor) {
    const u32 whole = n;
    n = (__umulhi(whole, divisor.multiplier) + whole) >> divisor.shift;
    return whole - n * divisor.value;
}

// An address on each track.
template <class V>
struct Place {
    Address at[V::tracks];

    template <class P>
    static CASTIRON_DEVICE Place origin(const P& p) {
        Place place;
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) place.at[k] = {p.tracks[k].origin};
        return place;
    }

    CASTIRON_DEVICE void advance(u32 distance, const i64* strides) {
        CASTIRON_UNROLL
        for (int k = 0; k < V::tracks; ++k) at[k].base += distance * strides[k];
    }

    // Any distance along axis 0, where most strides are known.
    template <class P>
    CASTIRON_DEVICE Place far_ahead(const P& p, u64 distance) const {
        Place place = *this;
        for_each<0, V::tracks>([&](auto k) { place.at[k].base += distance * step<k>(p); });
        return place;
    }

    template <class P>
    CASTIRON_DEVICE Place ahead(const P& p, i32 distance) const {
        Place place = *this;
        for_each<0, V::tracks>([&](auto k) {
            if constexpr (V::access(k) == Contiguous) {
                place.at[k].offset += distance;
            } else {
                place.at[k].base += distance * step<k>(p);
            }
        });
        return place;
    }

    template <int K, class P>
    static CASTIRON_DEVICE i64 step(const P& p) {
        constexpr Access access = V::access(K);
        return access == Contiguous ? 1 : access == Broadcast ? 0 : p.axes[0].strides[K];
    }
};

// Moves each place to the coordinates that its index stands for on the axes from `first` on.
template <class V, int Count, class P>
CASTIRON_DEVICE void locate(const P& p, u32 first, u32 (&indices)[Count], Place<V> (&places)[Count]) {
#pragma unroll 1
    for (u32 axis = first; axis < p.shape.rank; ++axis) {
        CASTIRON_UNROLL
        for (int u = 0; u < Count; ++u) places[u].advance(take(indices[u], p.axes[axis].count), p.axes[axis].strides);
    }
}

// The unsigned type that holds an element of this width in a `Vec`.
template <int Width>
using Lane = detail::Select<(Width < 32), detail::Select<Width == 16, u16, u8>, detail::Select<Width == 32, u32, u64>>;

// N elements of input K, straight from global memory.
template <class V, int K, class P>
CASTIRON_DEVICE void read(const P& p, u32* words, Address element, bool active) {
    constexpr int bits = V::Functor::bits(K), n = V::elements;
    const auto fetch = [&](Address at) {
        u32 one[2] = {};
        load_element(bits, one, at, active);
        return Vec<Lane<bits>, 1>::from_words(one).get(0);
    };
    if constexpr (V::access(K) == Contiguous) {
        ChunkOf<V, K> chunk;
        chunk.load(element, active);
        chunk.unpack(words);
    } else if constexpr (V::access(K) == Broadcast) {
        Vec<Lane<bits>, n>::splat(fetch(element)).to_words(words);
    } else if constexpr (V::access(K) == Strided) {
        Vec<Lane<bits>, n> values;
        CASTIRON_UNROLL
        for (int i = 0; i < n; ++i) values.set(i, fetch({element.base + i * p.axes[0].strides[K], element.offset}));
        values.to_words(words);
    }
}

// Every input that is not staged.
template <class V, class P>
CASTIRON_DEVICE void read_inputs(const P& p, LanesOf<V>& lanes, const Place<V>& place, bool active) {
    for_each<0, V::inputs>([&](auto k) { read<V, k>(p, lanes.words[k], place.at[k], active); });
}

template <class V, class P>
CASTIRON_DEVICE void compute(const P& p, LanesOf<V>& lanes, const Place<V>& place) {
    for_each<V::operands, V::tracks>(
        [&](auto k) { lanes.positions[k - V::operands] = {place.at[k].element(), Place<V>::template step<k>(p)}; });
    V::Functor::template apply<V::elements>(lanes, p.scalars);
}

// Every output that is not staged.
template <class V>
CASTIRON_DEVICE void write_outputs(const LanesOf<V>& lanes, const Place<V>& place) {
    for_each<V::inputs, V::operands>([&](auto k) {
        if constexpr (V::access(k) == Contiguous) ChunkOf<V, k>::pack(lanes.words[k]).store(place.at[k]);
    });
}

// The same for elements first..end of a chunk.
template <class V>
CASTIRON_DEVICE void write_parts(const LanesOf<V>& lanes, const Place<V>& place, int first, int end) {
    for_each<V::inputs, V::operands>(
        [&](auto k) { ChunkOf<V, k>::pack(lanes.words[k]).store_part(place.at[k], first, end); });
}

template <class V, class P>
CASTIRON_DEVICE void finish_chunks(const P& p, LanesOf<V> (&lanes)[V::unroll], const Place<V> (&places)[V::unroll],
                                   const bool (&active)[V::unroll]) {
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) {
        if (!active[u]) continue;
        compute<V>(p, lanes[u], places[u]);
        write_outputs<V>(lanes[u], places[u]);
    }
}

// A thread's share of a loop over whole, aligned chunks: all the loads, and only then the first use.
template <class V, class P>
CASTIRON_DEVICE void run_chunks(const P& p, const Place<V> (&places)[V::unroll], const bool (&active)[V::unroll]) {
    LanesOf<V> lanes[V::unroll];
    CASTIRON_UNROLL
    for (int u = 0; u < V::unroll; ++u) read_inputs<V>(p, lanes[u], places[u], active[u]);
    finish_chunks<V>(p, lanes, places, active);
}

// An `Of<V, K>` for each input K, for loops that load all inputs before they rearrange any.
template <template <class, int> class Of, class V, int K = 0, bool = (K < V::inputs)>
struct PerInput : PerInput<Of, V, K + 1> {
    Of<V, K> own;

    template <int Input>
    CASTIRON_DEVICE Of<V, Input>& get() {
        return static_cast<PerInput<Of, V, Input>&>(*this).own;
    }
};

template <template <class, int> class Of, class V, int K>
struct PerInput<Of, V, K, false> {
    // A loop names this even if it has no inputs.
    template <int Input>
    CASTIRON_DEVICE Of<V, Input>& get();
};

}  // namespace castiron::loops
