// The loop for plans with groups. The generated functor drives it, in a function
//
//     template <class Loop> static void run(Loop& loop, const u64* scalars);
//
// that reads, computes, reduces and writes in the order of its stages. Without rounds a unit stays in registers, and
// is read once. With them, each stage reads and computes again what it needs.
//
// A sum's tree goes through a chunk, the lanes, a thread's chunks, the rounds and then the warps; in a column, through
// a thread's rows, the rounds, the lanes and then the warps. Each is an aligned run of the one after it.

namespace castiron::groups {

// All reductions of one width share it, which keeps any kernel within 30 KiB of shared memory.
template <class Word, int Groups, int Slots>
CASTIRON_DEVICE auto& results_of_warps() {
    __shared__ Word results[2][Groups][Slots];
    return results;
}

template <class V>
struct Loop : Accessor<V> {
    using Accessor<V>::Accessor;
    using Accessor<V>::p;
    static constexpr int N = V::elements, U = V::unroll;
    static constexpr bool is_column = V::walk == Walk::Column;
    // The groups that a thread works on at once.
    static constexpr int groups = is_column ? N : 1;

    static constexpr int blocks = U / V::sharers;

    // Two buffers take turns, so that one barrier for each reduction is enough.
    u32 turn = 0;

    // `max_rounds` in src/backend/cuda/groups/variant.rs is 2 to this depth.
    template <class R>
    struct Partial {
        Cascade<R, (!V::has_rounds ? 0 : groups > 1 ? 4 : 10)> of_group[groups];
    };

    template <Level L>
    CASTIRON_DEVICE Vec<u64, N> index(int u) const {
        Vec<u64, N> indices;
        const u32 chunk = L == Level::Block ? threadIdx.x % V::block_lanes : this->number(u);
        // It is a whole number of segments.
        const u64 first = L == Level::Block ? 0 : p.shape.first_index;
        CASTIRON_UNROLL
        for (int i = 0; i < N; ++i) indices.set(i, is_column ? first + chunk : (first + chunk * N) | i);
        return indices;
    }

    template <class R, class T>
    CASTIRON_DEVICE typename R::Value of_chunk(Vec<T, N> values, int u, bool is_full = false) const {
        const auto is_inside = [&](int i) { return this->template spot<Level::Element>(u, i).is_inside; };
        typename R::Value all;
        if constexpr (V::is_aligned && is_paired<T, N>) {
            CASTIRON_UNROLL
            for (int i = 1; i < N / 2; ++i) values.words[0] = R::template of_pairs<T>(values.words[0], values.words[i]);
            const Vec<f32, 2> two = cast<f32>(Vec<T, 2>::from_words(values.words));
            all = R::of(R::of(two.get(0)), R::of(two.get(1)));
        } else {
            const auto wide = cast<typename R::Value>(values);
            all = tree<R, N>([&](int i) { return V::is_aligned || is_inside(i) ? R::of(wide.get(i)) : R::identity(); });
        }
        return !V::is_aligned || is_full || is_inside(0) ? all : R::identity();
    }

    // `value(u)` gives the thread's chunk `u`. See `Variant::sharers` for which results a lane gets.
    template <class R, class T, class Value>
    CASTIRON_DEVICE void reduce_blocks(Vec<T, 1> (&results)[blocks], const Value& value) const {
        T chunks[U];
        CASTIRON_UNROLL
        for (int u = 0; u < U; ++u) chunks[u] = of_chunk<R>(value(u), u);
        CASTIRON_UNROLL
        for (int b = 0; b < blocks; ++b) {
            results[b].set(0, butterfly<R, V::sharers>(deal_out<R, V::sharers>(chunks + b * V::sharers), V::block_lanes));
        }
    }

    // Gives each chunk its block's value, from the lane that has it.
    template <class T>
    CASTIRON_DEVICE void share(const Vec<T, 1> (&own)[blocks], Vec<T, 1> (&of_chunks)[U]) const {
        CASTIRON_UNROLL
        for (int b = 0; b < blocks; ++b) {
            u32 votes = 0;
            if constexpr (is_same<T, boolean> && V::sharers > 1) {
                votes = __ballot_sync(all_lanes, own[b].words[0]) >> (threadIdx.x % warp_lanes & ~u32(V::sharers - 1));
            }
            CASTIRON_UNROLL
            for (int lane = 0; lane < V::sharers; ++lane) {
                Vec<T, 1>& value = of_chunks[b * V::sharers + lane] = own[b];
                if constexpr (V::sharers > 1) {
                    CASTIRON_UNROLL
                    for (u32& word : value.words) {
                        word = is_same<T, boolean> ? votes >> lane & 1 : __shfl_sync(all_lanes, word, lane, V::sharers);
                    }
                }
            }
        }
    }

    template <class R, class T>
    CASTIRON_DEVICE void add_rows(Partial<R>& partial, const Vec<T, N> (&rows)[U]) const {
        const auto is_inside = [&](int u) { return this->number(u) < this->height; };
        if constexpr (is_paired<T, N>) {
            Vec<T, N> all = pick(is_inside(0), rows[0], Vec<T, N>::splat(cast<T>(R::identity())));
            CASTIRON_UNROLL
            for (int u = 1; u < U; ++u) {
                if (!is_inside(u)) continue;
                CASTIRON_UNROLL
                for (int w = 0; w < N / 2; ++w) all.words[w] = R::template of_pairs<T>(all.words[w], rows[u].words[w]);
            }
            const Vec<f32, N> wide = cast<f32>(all);
            CASTIRON_UNROLL
            for (int i = 0; i < N; ++i) partial.of_group[i].add(R::of(wide.get(i)), this->round);
        } else {
            CASTIRON_UNROLL
            for (int i = 0; i < N; ++i) {
                const auto row = [&](int u) { return is_inside(u) ? R::of(cast<typename R::Value>(rows[u].get(i))) : R::identity(); };
                partial.of_group[i].add(tree<R, U>(row), this->round);
            }
        }
    }

    // Takes in this round's chunks, which `value(u)` gives.
    template <class R, class Value>
    CASTIRON_DEVICE void add(Partial<R>& partial, const Value& value) const {
        if constexpr (is_column) {
            decltype(value(0)) rows[U];
            CASTIRON_UNROLL
            for (int u = 0; u < U; ++u) rows[u] = value(u);
            add_rows(partial, rows);
        } else {
            typename R::Value chunks[U];
            this->by_fullness([&](bool is_full) {
                CASTIRON_UNROLL
                for (int u = 0; u < U; ++u) chunks[u] = of_chunk<R>(value(u), u, is_full);
            });
            const auto own = [&](int u) { return chunks[u]; };
            partial.of_group[0].add(R::is_ordered ? interleaved_tree<R>(chunks, this->lanes) : tree<R, U>(own), this->round);
        }
    }

    // Gives every thread of the team its groups' results. The whole block calls this.
    template <class R>
    CASTIRON_DEVICE Vec<typename R::Value, groups> finish(const Partial<R>& partial) {
        using T = typename R::Value;
        // `COLUMN_THREADS` in src/backend/cuda/groups/forms.rs.
        constexpr int most_warps = !is_column ? 32 : V::is_aligned && V::has_rounds ? 16 : 8;
        constexpr int abreast = V::abreast, per_lane = most_warps * abreast / warp_lanes;
        // The padding keeps the lanes of a read in different banks.
        const auto slot = [](u32 warp) { return (warp + (abreast == 8 ? warp / 4 : 0)) * abreast + threadIdx.x % abreast; };
        auto& of_warp = results_of_warps<Bits<T>, groups, (most_warps + most_warps / 4) * abreast>();

        Vec<T, groups> results;
        CASTIRON_UNROLL
        for (int i = 0; i < groups; ++i) results.set(i, partial.of_group[i].total);
        if constexpr (V::is_short_column) return results;
        if constexpr (is_column) {
            CASTIRON_UNROLL
            for (u32 apart = abreast; apart < warp_lanes; apart *= 2) {
                if (apart >= this->lanes) break;
                results = each<T, groups>([&](T own) { return R::of(own, __shfl_xor_sync(all_lanes, own, apart)); }, results);
            }
        } else if constexpr (!R::is_ordered) {
            results.set(0, butterfly<R, 1>(results.get(0), this->lanes));
        }
        turn ^= 1;
        if (V::walk == Walk::ShortRow || p.shape.team.value <= warp_lanes) return results;

        const u32 lane = threadIdx.x % warp_lanes, warp = threadIdx.x / warp_lanes;
        CASTIRON_UNROLL
        for (int i = 0; i < groups; ++i) {
            if (lane < abreast) of_warp[turn][i][slot(warp)] = to_bits(results.get(i));
        }
        __syncthreads();
        const u32 first_warp = warp - this->member / warp_lanes, warps = p.shape.team.value / warp_lanes;
        CASTIRON_UNROLL
        for (int i = 0; i < groups; ++i) {
            const T some = tree<R, per_lane>([&](int k) {
                const u32 other = lane / abreast * per_lane + k;
                return other < warps ? from_bits<T>(of_warp[turn][i][slot(first_warp + other)]) : R::identity();
            });
            results.set(i, butterfly<R, abreast>(some, warp_lanes));
        }
        return results;
    }

    // The largest magnitude of `so_far` and this round's chunks.
    template <class Value>
    CASTIRON_DEVICE f32 raised(f32 so_far, const Value& value) const {
        return Amax<f32>::of(so_far, tree<Amax<f32>, U>([&](int u) { return of_chunk<Amax<f32>>(value(u), u); }));
    }

    // As a signed integer, so that any magnitude replaces a negative start. The whole block calls this.
    template <int K>
    CASTIRON_DEVICE void raise(f32 amax) const {
        __shared__ f32 of_warp[warp_lanes];
        amax = butterfly<Amax<f32>, 1>(amax, warp_lanes);
        if (threadIdx.x % warp_lanes == 0) of_warp[threadIdx.x / warp_lanes] = amax;
        __syncthreads();
        if (threadIdx.x >= warp_lanes) return;
        amax = butterfly<Amax<f32>, 1>(of_warp[min(threadIdx.x, blockDim.x / warp_lanes - 1)], warp_lanes);
        if (threadIdx.x == 0) asm volatile("red.global.max.s32 [%0], %1;" ::"l"(4 * p.maps[K].origin), "r"(to_bits(amax)));
    }
};

template <class V>
CASTIRON_DEVICE void run(const Parameters<V>& p) {
    V::Functor::set_up();
    Loop<V> loop(p);
    V::Functor::run(loop, p.scalars);
}

}  // namespace castiron::groups
