// How two values of a group become one: `Reducer` in src/program/kernel.rs.
//
// Each has an `identity` that stands in for elements that a group lacks, and says whether it `is_ordered`: whether its
// result depends on the order in which values meet. Only a float sum does, and it must be the fixed tree.
// Those that only compare may be given 16-bit floats, which they take two at a time with `of_pairs`.

namespace castiron::groups {

using namespace loops;

template <class T>
constexpr bool is_real = is_same<T, f32> || is_same<T, f64>;

template <class T>
CASTIRON_DEVICE T greatest() {
    if constexpr (is_real<T>) {
        return from_bits<T>(sizeof(T) == 4 ? 0x7f800000 : 0x7ffull << 52);
    } else {
        return from_bits<T>(is_signed<T> ? ~sign_bit<T> : ~Bits<T>(0));
    }
}

template <class T>
struct Sum {
    using Value = T;
    static constexpr bool is_ordered = is_real<T>;
    // Adding −0 changes no float, not even +0.
    static CASTIRON_DEVICE T identity() { return from_bits<T>(is_real<T> ? sign_bit<T> : 0); }
    static CASTIRON_DEVICE T of(T x) { return x; }
    static CASTIRON_DEVICE T of(T a, T b) { return op_add(a, b); }
};

template <class T>
struct Min {
    using Value = T;
    static constexpr bool is_ordered = false;
    static CASTIRON_DEVICE T identity() { return greatest<T>(); }
    static CASTIRON_DEVICE T of(T x) { return x; }
    static CASTIRON_DEVICE T of(T a, T b) { return op_minimum(a, b); }
    template <class Half> static CASTIRON_DEVICE u32 of_pairs(u32 a, u32 b) { return pair_minimum<Half>(a, b); }
};

template <class T>
struct Max : Min<T> {
    static CASTIRON_DEVICE T identity() {
        return from_bits<T>(to_bits(greatest<T>()) ^ (is_real<T> ? sign_bit<T> : ~Bits<T>(0)));
    }
    static CASTIRON_DEVICE T of(T x) { return x; }
    static CASTIRON_DEVICE T of(T a, T b) { return op_maximum(a, b); }
    template <class Half> static CASTIRON_DEVICE u32 of_pairs(u32 a, u32 b) { return pair_maximum<Half>(a, b); }
};

// Magnitudes are in the order of their bits, which puts NaN above infinity.
template <class T>
struct Amax {
    using Value = T;
    static constexpr bool is_ordered = false;
    static constexpr bool is_native = sizeof(T) == 4 && CASTIRON_ISA >= 80;
    static CASTIRON_DEVICE T identity() { return 0; }

    // `fabsf` is a free modifier of the next instruction, which also clears the sign of a NaN.
    static CASTIRON_DEVICE T of(T x) {
        if constexpr (is_native) return fabsf(x); else return op_abs(x);
    }

    static CASTIRON_DEVICE T of(T a, T b) {
        if constexpr (is_native) return op_maximum(a, b); else return from_bits<T>(op_maximum(to_bits(a), to_bits(b)));
    }

    template <class Half> static CASTIRON_DEVICE u32 of_pairs(u32 a, u32 b) { return pair_amax<Half>(a, b); }
};

// Of `Count` values that `value(i)` gives, neighbours first. `Count` is a power of two.
template <class R, int Count, int First = 0, class Value>
CASTIRON_DEVICE typename R::Value tree(const Value& value) {
    if constexpr (Count == 1) {
        return value(First);
    } else {
        return R::of(tree<R, Count / 2, First>(value), tree<R, Count / 2, First + Count / 2>(value));
    }
}

// Continues the tree over the lanes that are `first`, twice that and so on apart, up to but not including `end`.
// All of them get the result. The whole warp calls this, with the same bounds.
template <class R, int First, class T>
CASTIRON_DEVICE T butterfly(T value, u32 end) {
#if CASTIRON_ISA >= 80
    if constexpr (is_same<R, Amax<f32>> && First == 1) {
        if (end == warp_lanes) return from_bits<f32>(__reduce_max_sync(all_lanes, to_bits(value)));
    }
#endif
    CASTIRON_UNROLL
    for (u32 apart = First; apart < warp_lanes; apart *= 2) {
        if (apart >= end) break;
        value = R::of(value, __shfl_xor_sync(all_lanes, value, apart));
    }
    return value;
}

// Lane l holds value l of each of `Count` runs. This gives it the tree of run l % `Count` over the `Count` lanes around it.
//
// A butterfly for each run would do. But after a step both lanes of a pair have the same sum, so here each takes
// over half of the runs, until every lane has one.
template <class R, int Count, int Apart = 1, class T>
CASTIRON_DEVICE T deal_out(const T* values) {
    if constexpr (Count == 1) {
        return values[0];
    } else {
        const bool is_upper = threadIdx.x & Apart;
        T halved[Count / 2];
        CASTIRON_UNROLL
        for (int i = 0; i < Count / 2; ++i) {
            const T even = values[2 * i], odd = values[2 * i + 1];
            halved[i] = R::of(is_upper ? odd : even, __shfl_xor_sync(all_lanes, is_upper ? even : odd, Apart));
        }
        return deal_out<R, Count / 2, 2 * Apart>(halved);
    }
}

// The tree over all of those runs, one after another. Each is `lanes` long, which is at least `Count`.
template <class R, int Count, class T>
CASTIRON_DEVICE T interleaved_tree(const T (&values)[Count], u32 lanes) {
    return butterfly<R, 1>(butterfly<R, Count>(deal_out<R, Count>(values), lanes), Count);
}

// The result of values that come one after another. If the reducer is ordered, their number must be a power of two of
// at most 2^Depth: like a binary counter, it holds the tree of one run for each bit that is set in the count so far.
template <class R, int Depth>
struct Cascade {
    typename R::Value total = R::identity(), runs[R::is_ordered && Depth ? Depth : 1] = {};

    CASTIRON_DEVICE void add(typename R::Value value, u32 count) {
        total = Depth && !R::is_ordered ? R::of(total, value) : value;
        carry<0>(count);
    }

    // From a loop, the compiler would make one store at a run-time index, and put the runs in local memory.
    template <int Bit>
    CASTIRON_DEVICE void carry(u32 count) {
        if constexpr (R::is_ordered && Bit < Depth) {
            if (count >> Bit & 1) {
                total = R::of(runs[Bit], total);
                carry<Bit + 1>(count);
            } else {
                runs[Bit] = total;
            }
        }
    }
};

}  // namespace castiron::groups
