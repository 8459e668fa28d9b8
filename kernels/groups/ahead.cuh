// For the quantisers that the `nvcc` feature builds: a functor that reads `f32` also serves `f16` and `bf16`.

namespace castiron::groups {

// A loop whose first input is `f32`, `f16` or `bf16`, as the `DType` after the functor's own scalars says, and is read
// as `f32`. Only for unaligned forms.
template <class V>
struct Widening : Loop<V> {
    CASTIRON_DEVICE explicit Widening(const Loop<V>& loop) : Loop<V>(loop) {}

    template <int K, class T, int W, int Count>
    CASTIRON_DEVICE void read(Vec<T, W> (&values)[Count], int first = 0, int end = Count) const {
        if constexpr (K > 0 || W == 1) {
            Loop<V>::template read<K>(values, first, end);
        } else {
            read_any(values, first, end);
        }
    }

    template <int W, int Count>
    CASTIRON_DEVICE void read_any(Vec<f32, W> (&values)[Count], int first, int end) const {
        const DType type = DType(this->p.scalars[V::Functor::scalars - 1]);
        CASTIRON_UNROLL
        for (int n = first * W; n < end * W; ++n) {
            const Spot spot = this->template spot<Level::Element>(n / W, n % W);
            const Address at = this->template address<0>(spot);
            u32 whole, half;
            load<32>(&whole, at.byte(32), spot.is_inside & (type == DType::f32));
            load<16>(&half, at.byte(16), spot.is_inside & (type != DType::f32));
            const f32 as_f16 = cast<f32>(from_bits<f16>(u16(half))), as_bf16 = cast<f32>(from_bits<bf16>(u16(half)));
            const u32 widened = choose(type == DType::f16, to_bits(as_f16), to_bits(as_bf16));
            values[n / W].words[n % W] = choose(type == DType::f32, whole, widened);
        }
    }
};

template <class Functor>
struct FromAnyFloat : Functor {
    static constexpr int scalars = Functor::scalars + 1;

    template <class V>
    static CASTIRON_DEVICE void run(const Loop<V>& loop, const u64* scalars) {
        Widening<V> widening(loop);
        Functor::run(widening, scalars);
    }
};

// The last argument is a `Variant`.
#define CASTIRON_KERNEL(name, threads, ...) \
    extern "C" __global__ void __launch_bounds__(threads) name(const Parameters<__VA_ARGS__> p) { run(p); }

}  // namespace castiron::groups
