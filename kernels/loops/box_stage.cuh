// The parameters of box.cuh's loop, and how a box passes through shared memory.

namespace castiron::loops {

// One axis of a walk through a box, and how far a step along it moves each of `Count` offsets.
template <int Count>
struct Leg : params::Leg {
    u32 pitches[Count + Count % 2];
};

template <class V>
CASTIRON_FN constexpr bool has_stage(int k) {
    return k < V::operands && (V::access(k) == Staged || V::access(k) == Strided);
}

template <class V>
CASTIRON_FN constexpr int stages_before(int k) {
    return k == 0 ? 0 : has_stage<V>(k - 1) + stages_before<V>(k - 1);
}

// src/backend/cuda/loops/box_tile writes these.
template <class V>
struct BoxParameters : Parameters<params::Box, V> {
    params::Extent extents[V::axes];
    // The fastest axis of the columns and of the lines, the other axes of the columns, and those of the lines. A pitch
    // counts slots if the track has a stage, and otherwise elements.
    Leg<V::tracks> legs[V::axes + 1];
    u32 round_pitches[V::tracks + V::tracks % 2];
    struct : params::Stage {
        // The slowest comes first. The pitches count elements in global memory, and slots.
        Leg<2> rows[V::axes];
    } stages[stages_before<V>(V::operands) ? stages_before<V>(V::operands) : 1];
};

// The units in which a stage of this operand counts. A slot is a byte of shared memory, or half of one for a 4-bit type.
template <class V, int K>
struct StageUnits {
    static constexpr int bits = V::Functor::bits(K), slots_in_byte = bits == 4 ? 2 : 1;
    static constexpr int slots_each = bits * slots_in_byte / 8;
    // The elements that a lane moves to or from global memory.
    static constexpr int run = V::access(K) == Strided ? 1 : 128 / bits;
};

// Where a block's box lies. One thread works it out for all.
template <class V>
struct Corner {
    // With a stage, the aligned chunk in which its first row starts.
    u64 at[V::tracks];
    struct {
        // How far into that chunk it starts.
        u32 skew;
        u32 slots_before;
        // The elements of an input's buffer, from `at`, as far as they are near.
        i32 first, end;
    } stages[V::operands];
    // The box's extents, which the tensor's ends cut short.
    u32 ends[V::axes];
    u32 first_column;

    CASTIRON_DEVICE void find(const BoxParameters<V>& p) {
        extern __shared__ __align__(128) u8 box_stages[];
        Place<V> place = Place<V>::origin(p);
        u32 index = blockIdx.x, top_start = 0;
#pragma unroll 1
        for (u32 axis = 0; axis < p.shape.rank; ++axis) {
            const params::Extent& extent = p.extents[axis];
            const u32 start = take(index, p.axes[axis].count) * extent.step;
            place.advance(start, p.axes[axis].strides);
            ends[axis] = min(extent.with_halo, extent.len - start);
            top_start = axis == p.shape.top ? start : top_start;
        }
        first_column = top_start == 0 ? p.shape.halo : 0;
        for_each<0, V::tracks>([&](auto k) {
            u64 own = place.at[k].base;
            if constexpr (has_stage<V>(k)) {
                own += p.stages[stages_before<V>(k)].lowest;
                const u32 skew = u32(own) % StageUnits<V, k>::run;
                own -= skew;
                constexpr i64 far = 3 << 29;
                const i64 first = p.tracks[k].readable_start - own, end = first + p.tracks[k].readable_len;
                stages[k] = {skew, u32(__cvta_generic_to_shared(box_stages)) * StageUnits<V, k>::slots_in_byte,
                             i32(max(first, -far)), i32(min(end, far))};
            }
            at[k] = own;
        });
    }

    // Takes the steps along `legs[begin..end]` out of `index`, and adds their offsets. The result is positive if they
    // stay in the box.
    template <int Count>
    CASTIRON_DEVICE i32 walk(u32& index, const Leg<Count>* legs, u32 begin, u32 end, u32 (&offsets)[Count]) const {
        i32 room = 1;
#pragma unroll 1
        for (u32 leg = begin; leg < end; ++leg) {
            const u32 steps = take(index, legs[leg].extent);
            room = min(room, i32(ends[legs[leg].axis] - steps));
            CASTIRON_UNROLL
            for (int k = 0; k < Count; ++k) offsets[k] += steps * legs[leg].pitches[k];
        }
        return room;
    }
};

// One operand's part of a box in shared memory, as rows that each mirror a run of global memory.
template <class V, int K>
struct BoxStage {
    using Units = StageUnits<V, K>;
    static constexpr int bits = Units::bits, run = Units::run, slots_each = Units::slots_each, n = V::elements;

    const BoxParameters<V>& p;
    const Corner<V>& corner;

    CASTIRON_DEVICE const auto& stage() const { return p.stages[stages_before<V>(K)]; }
    CASTIRON_DEVICE const auto& own() const { return corner.stages[K]; }
    CASTIRON_DEVICE u32 skewed(u32 slot) const { return own().slots_before + slot + own().skew * slots_each; }
    CASTIRON_DEVICE u32 corner_slot() const { return skewed(stage().corner); }

    // Exchanges the chunks within 128 bytes, so that lanes a large power of two apart use different banks.
    CASTIRON_DEVICE u32 swizzled(u32 slot) const {
        return slot ^ (slot >> stage().swizzle_shift & stage().swizzle_mask);
    }

    template <int Count>
    static CASTIRON_DEVICE Chunk<bits, Count> chunk_at(u32 slot) {
        Chunk<bits, Count> chunk;
        load_shared<bits * Count>(chunk.words, slot / Units::slots_in_byte);
        if constexpr (bits * Count == 4) chunk.words[0] = chunk.words[0] >> slot % 2 * 4 & 15;
        return chunk;
    }

    // Calls `body(element, slot, first, end)` for this thread's share of the aligned chunks that the rows touch. The
    // row has elements `first..end` of a chunk, which may reach beyond it.
    template <class Body>
    CASTIRON_DEVICE void for_each_chunk(const Body& body) const {
        const auto& rows = stage().rows;
        const u64 aligned = corner.at[K];
        const u32 skew = own().skew, start = skewed(stage().start);
        const u32 count = stage().chunks_in_slice * min(rows[0].extent.value, corner.ends[rows[0].axis]);
        const i32 span = stage().span + corner.ends[stage().top] * stage().top_stride;
#pragma unroll 1
        for (u32 index = threadIdx.x; index < count; index += V::threads) {
            u32 row = index;
            const u32 along = take(row, stage().chunks) * run;
            u32 offsets[] = {skew + along, start + along * slots_each};
            const i32 room = corner.walk(row, rows, 1, stage().row_legs, offsets);
            const i32 element = offsets[0] + row * rows[0].pitches[0], slot = offsets[1] + row * rows[0].pitches[1];
            const i32 first = (element & (run - 1)) - along, end = first + span;
            if (min(room, end) > 0) {
                body(Address{aligned, element & -run}, swizzled(slot & -(run * slots_each)), first, end);
            }
        }
    }

    // What lies outside the rows but inside the buffer is read too, and dropped.
    CASTIRON_DEVICE void fill() const {
        const i32 first = own().first, end = own().end, last = end - run;
        for_each_chunk([&](Address element, u32 slot, i32, i32) {
            if ((element.offset >= first) & (element.offset <= last)) {
                copy_to_shared(slot / Units::slots_in_byte, element.byte(bits));
            } else if ((element.offset + run > first) & (element.offset < end)) {
                Chunk<bits, run> part;
                part.load_part(element, max(first, element.offset) - element.offset,
                               min(end, element.offset + run) - element.offset);
                store_shared<128>(slot / Units::slots_in_byte, part.words);
            }
        });
    }

    CASTIRON_DEVICE void drain() const {
        for_each_chunk([&](Address element, u32 slot, i32 first, i32 end) {
            chunk_at<run>(slot).store_within(element, first, end);
        });
    }

    // Calls `body` with the elements in the widest pieces of a line's chunk that are contiguous and aligned here.
    template <class Body>
    CASTIRON_DEVICE void with_grain(const Body& body) const {
        constexpr int widest = K >= V::inputs ? 1 : n < run ? n : run, word = 32 / bits;
        constexpr bool has_words = 1 < word && word < widest;
        // The narrowest take longest, and so are asked for first.
        if (widest == 1 || stage().grain < (has_words ? word : widest)) return body(Index<1>());
        if constexpr (has_words) {
            if (stage().grain < widest) return body(Index<word>());
        }
        body(Index<widest>());
    }

    // The distances of a chunk's pieces from the slot of its line. Each further axis of the columns adds its pitch
    // whenever the axes before it wrap around.
    CASTIRON_DEVICE void find_pattern(u32 (&pattern)[n], u32 column) const {
        const auto wraps = [&](u32 leg, u32 at) {
            return __umulhi(at, p.legs[leg].reciprocal) * p.legs[leg].pitches[K];
        };
        const u32 pitch = p.legs[0].pitches[K];
        u32 first = column * pitch;
#pragma unroll 1
        for (u32 leg = stage().wrapping_legs; leg < stage().column_legs; ++leg) first += wraps(leg, column);
        with_grain([&](auto grain) {
            CASTIRON_UNROLL
            for (int i = 0; i < n / grain; ++i) pattern[i] = first + i * grain * pitch;
#pragma unroll 1
            for (u32 leg = 2; leg < stage().wrapping_legs; ++leg) {
                CASTIRON_UNROLL
                for (int i = 0; i < n / grain; ++i) pattern[i] += wraps(leg, column + i * grain);
            }
        });
    }

    template <int Grain>
    CASTIRON_DEVICE void read_by(u32* words, const u32 (&pattern)[n], u32 line, bool is_whole) const {
        constexpr int count = n / Grain;
        u32 slots[count];
        CASTIRON_UNROLL
        for (int i = 0; i < count; ++i) slots[i] = line + pattern[i];
        // Where a chunk sticks out of the box, any of the stage's slots will do.
        if (!is_whole) {
            keep_branch();
            const u32 start = own().slots_before + stage().start;
            CASTIRON_UNROLL
            for (int i = 0; i < count; ++i) slots[i] = slots[i] - start < stage().size ? slots[i] : start;
        }
        if (count == 1 || stage().swizzle_mask != 0) {
            keep_branch();
            CASTIRON_UNROLL
            for (int i = 0; i < count; ++i) slots[i] = swizzled(slots[i]);
        }
        if constexpr (Grain == 1 && bits < 32) {
            Vec<u32, n> values;
            CASTIRON_UNROLL
            for (int i = 0; i < n; ++i) values.words[i] = chunk_at<1>(slots[i]).words[0];
            detail::pack<Lane<bits>>(values).to_words(words);
        } else {
            CASTIRON_UNROLL
            for (int i = 0; i < count; ++i) chunk_at<Grain>(slots[i]).unpack(words + i * Grain * sizeof(Lane<bits>) / 4);
        }
    }

    CASTIRON_DEVICE void read(u32* words, const u32 (&pattern)[n], u32 line, bool is_whole) const {
        with_grain([&](auto grain) { read_by<grain>(words, pattern, line, is_whole); });
    }

    CASTIRON_DEVICE void write(const u32* words, const u32 (&pattern)[n], u32 line, i32 first, i32 end) const {
        const auto values = Vec<Lane<bits>, n>::from_words(words);
        CASTIRON_UNROLL
        for (int i = 0; i < n; ++i) {
            const u32 value[] = {u32(values.get(i)), u32(u64(values.get(i)) >> 32)};
            if ((i >= first) & (i < end)) store_shared<bits>(swizzled(line + pattern[i]), value);
        }
    }
};

}  // namespace castiron::loops
