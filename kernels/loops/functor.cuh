// What a loop asks of a functor, and the steps from which functors are generated.
//
// A functor derives from `Signature` and has
//
//     template <int N, class Lanes> static void apply(Lanes& lanes, const u64* scalars);
//
// which reads N elements of input k from `lanes.words[k]`, laid out as a `Vec`, and writes the outputs to the rows that
// follow. It may be given arbitrary bits in elements whose results are dropped.

#ifndef CASTIRON_FUNCTOR_CUH
#define CASTIRON_FUNCTOR_CUH

namespace castiron::loops {

template <int Inputs, int Scalars, int Positions, class... Operands>
struct Signature {
    static constexpr int inputs = Inputs, operands = sizeof...(Operands), scalars = Scalars, positions = Positions;

    // The room that an element takes in memory.
    static CASTIRON_FN constexpr int bits(int operand) {
        constexpr int all[] = {width_of<Operands>...};
        return all[operand];
    }

    // The gather loop asks this instead, so that a functor can have types that are known only at run time.
    template <int Operand>
    static CASTIRON_DEVICE int bits_at_run_time(const u64*) {
        constexpr int known = bits(Operand);
        return known;
    }

    // All threads of a block call this first.
    static CASTIRON_DEVICE void set_up() {}
};

// The noise positions of N elements.
struct Positions {
    u64 first;
    i64 step;
};

// Bit p of `Consecutive` promises that `positions[p].step` is 1.
template <class Functor, int Words, u32 Consecutive = 0>
struct Lanes {
    static constexpr u32 consecutive = Consecutive;
    u32 words[Functor::operands][Words];
    Positions positions[Functor::positions + 1];
};

// A cast to the same type clears unused bits and makes a boolean 0 or 1.
template <class T, int N>
CASTIRON_DEVICE Vec<T, N> input(const u32* words) {
    return cast<T>(Vec<T, N>::from_words(words));
}

template <class T, int N>
CASTIRON_DEVICE Vec<T, N> repeat(u64 bits) {
    return Vec<T, N>::splat(from_bits<T>(Bits<T>(bits)));
}

template <int N>
CASTIRON_DEVICE Vec<u64, N> spell_out(Positions positions) {
    Vec<u64, N> result;
    CASTIRON_UNROLL
    for (int i = 0; i < N; ++i) result.set(i, positions.first + i * positions.step);
    return result;
}

// Not a loop: before it had unrolled one, the compiler would select between addresses, and so need local memory.
template <class T, int N, int Count = N, class Function, class... Arguments>
CASTIRON_DEVICE Vec<T, N> each(const Function& function, const Arguments&... arguments) {
    Vec<T, N> result;
    if constexpr (Count > 1) result = each<T, N, Count - 1>(function, arguments...);
    result.set(Count - 1, function(arguments.get(Count - 1)...));
    return result;
}

template <bool AreConsecutive, int N>
CASTIRON_DEVICE Vec<u16, N> draw(Vec<u64, N> seed, Vec<u64, N> offset, Vec<u64, N> positions) {
    if constexpr (AreConsecutive) {
        return noise<N>(seed.get(0), offset.get(0) + positions.get(0));
    } else {
        return each<u16, N>([&](u64 position) { return noise(seed.get(0), offset.get(0) + position); }, positions);
    }
}

// A cast from a one-byte type that reads a table in shared memory where the caster says that this is fastest.
template <class Src, class Dst, Round R = Round::Default, Overflow O = Overflow::Default>
struct TableCast {
    static constexpr bool is_table = width_of<Src> == 8 && route<Src, Dst, R, O>() == Route::Table;
    using Entry = Bits<Dst>;

    static CASTIRON_DEVICE Entry* table() {
        __shared__ Entry entries[256];
        return entries;
    }

    static CASTIRON_DEVICE void set_up() {
        if constexpr (is_table) {
#pragma unroll 1
            for (u32 code = threadIdx.x; code < 256; code += blockDim.x) {
                table()[code] = to_bits(cast<Dst, R, O>(from_bits<Src>(code)));
            }
            __syncthreads();
        }
    }

    template <int N>
    static CASTIRON_DEVICE Vec<Dst, N> apply(Vec<Src, N> x) {
        if constexpr (is_table) {
            return each<Dst, N>([](Src code) { return from_bits<Dst>(table()[to_bits(code)]); }, x);
        } else {
            return cast<Dst, R, O>(x);
        }
    }
};

}  // namespace castiron::loops

#endif
