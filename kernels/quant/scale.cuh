// The arithmetic: peaks, scales and elements. src/backend/cpu/quant/scale.rs does the same steps.
//
// A peak is the bit pattern of a magnitude, so that integer order puts NaN above infinity.

namespace castiron::quant {

constexpr u32 infinity = 0x7f800000, magnitude_bits = 0x7fffffff;

// The factor of a group that holds NaN or an infinity. No rule gives it to any other.
constexpr f32 spoiled = 0;

CASTIRON_DEVICE u32 raised(u32 peak, f32 value) {
#if CASTIRON_ISA >= 80
    // The magnitude is a free modifier of this instruction.
    f32 greater;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(greater) : "f"(from_bits<f32>(peak)), "f"(fabsf(value)));
    return to_bits(greater);
#else
    return max(peak, to_bits(value) & magnitude_bits);
#endif
}

// Of a chunk's first `count` values.
template <class V>
CASTIRON_DEVICE u32 peak_of(const Shape& shape, Values<V> values, int count) {
    if (V::rule(shape) == Rule::FinitePeak) {
        values = each<f32, V::elements>([](f32 x) { return fabsf(x) < from_bits<f32>(infinity) ? x : 0.0f; }, values);
    }
    u32 peak = 0;
    CASTIRON_UNROLL
    for (int i = 0; i < V::elements; ++i) peak = raised(peak, V::is_aligned || i < count ? values.get(i) : 0.0f);
    return V::is_aligned ? choose(count > 0, peak, 0) : peak;
}

// Of each team of `lanes` neighbouring lanes. The whole warp calls this.
CASTIRON_DEVICE u32 peak_of_lanes(u32 peak, u32 lanes) {
#pragma unroll 1
    for (u32 apart = 1; apart < lanes; apart *= 2) peak = max(peak, __shfl_xor_sync(all_lanes, peak, apart));
    return peak;
}

// All threads of the block call this, once.
CASTIRON_DEVICE u32 peak_of_block(u32 peak) {
    __shared__ u32 of_warp[warp_lanes];
    const u32 lane = threadIdx.x % warp_lanes;
    const auto whole_warp = [](u32 own) {
#if CASTIRON_ISA >= 80
        return __reduce_max_sync(all_lanes, own);
#else
        return peak_of_lanes(own, warp_lanes);
#endif
    };
    peak = whole_warp(peak);
    if (lane == 0) of_warp[threadIdx.x / warp_lanes] = peak;
    __syncthreads();
    return whole_warp(of_warp[min(lane, blockDim.x / warp_lanes - 1)]);
}

// Raises the result to the block's peak: as a signed integer, so that any magnitude replaces a negative start.
CASTIRON_DEVICE void record(const Shape& shape, u32 peak) {
    peak = peak_of_block(peak);
    if (threadIdx.x == 0) asm volatile("red.global.max.s32 [%0], %1;" ::"l"(shape.result), "r"(peak));
}

CASTIRON_DEVICE f32 capped(f32 quotient) { return fminf(quotient, from_bits<f32>(infinity - 1)); }

// What takes `peak` to `largest`.
CASTIRON_DEVICE f32 gain(f32 largest, u32 peak) {
    // A division by zero would take the slow path, and whole groups of zeros are common.
    return capped(__fdiv_rn(largest, peak == 0 ? largest : from_bits<f32>(peak)));
}

struct Scale {
    // As it is stored.
    u32 bits;
    // By which the elements are multiplied.
    f32 factor;
};

CASTIRON_DEVICE Scale fp8_scale(f32 largest, u32 peak) {
    if (peak >= infinity) return {magnitude_bits, spoiled};
    const f32 factor = gain(largest, peak);
    return {to_bits(capped(__frcp_rn(factor))), factor};
}

// The given number's bits, read once for each warp. The whole warp calls this.
template <class V>
CASTIRON_DEVICE u32 load_given(const Shape& shape) {
    const Rule rule = V::rule(shape);
    if (rule != Rule::Nvfp4 && rule != Rule::TensorFp8 && rule != Rule::Multiply) return 0;
    u32 given;
    load<32>(&given, shape.given, threadIdx.x % warp_lanes == 0);
    return __shfl_sync(all_lanes, given, 0);
}

// The whole tensor's scale, which one thread also stores.
template <class V>
CASTIRON_DEVICE Scale tensor_scale(const Shape& shape, u32 given) {
    const Rule rule = V::rule(shape);
    if (rule != Rule::Nvfp4 && rule != Rule::TensorFp8) return {0, from_bits<f32>(given)};
    const bool is_nvfp4 = rule == Rule::Nvfp4;
    const u32 peak = min(given & magnitude_bits, is_nvfp4 ? infinity - 1 : infinity);
    const Scale scale = fp8_scale(is_nvfp4 ? 6 * 448 : shape.largest, peak);
    if (blockIdx.x == 0 && threadIdx.x == 0) store<32>(shape.result, &scale.bits);
    return scale;
}

template <class V>
CASTIRON_DEVICE Scale group_scale(const Shape& shape, Scale whole, u32 peak) {
    const auto power_of_two = [&](u32 code) {
        return peak < infinity ? Scale{code, from_bits<f32>((254 - code) << 23)} : Scale{255, spoiled};
    };
    switch (V::rule(shape)) {
        case Rule::MxFloor: return power_of_two(max(int(peak >> 23) + 127 - int(to_bits(shape.largest) >> 23), 0));
        case Rule::MxRceil: {
            const u32 exact = to_bits(__fmul_rn(from_bits<f32>(peak), shape.reciprocal));
            // Code 0 is 2^-127, which is subnormal.
            return power_of_two(exact > 1 << 22 ? (exact + 0x7fffff) >> 23 : 0);
        }
        case Rule::Nvfp4: {
            const f8e4m3 code = cast<f8e4m3>(__fmul_rn(from_bits<f32>(peak), __fmul_rn(whole.factor, shape.reciprocal)));
            const f32 factor = capped(__frcp_rn(__fmul_rn(cast<f32>(code), from_bits<f32>(whole.bits))));
            return peak < infinity ? Scale{code.bits, factor} : Scale{0x7f, spoiled};
        }
        case Rule::Fp8: return fp8_scale(shape.largest, peak);
        default: return whole;
    }
}

// `at` is the start of the group's row on the track of the scales.
template <class V>
CASTIRON_DEVICE void store_scale(const Parameters<V>& p, u64 at, u32 column, Scale scale) {
    const u64 plain = at + column * p.axes[0].strides[Scales];
    if (V::rule(p.shape) == Rule::Fp8) return store<32>(4 * plain, &scale.bits);
    if (!p.shape.swizzled) return store<8>(plain, &scale.bits);
    const u32 within_tile = u32(at) % 32 * 16 + u32(at) % 128 / 32 * 4 + column % 4;
    store<8>(p.shape.swizzled + (at / 128 * p.shape.tiles_across + column / 4) * 512 + within_tile, &scale.bits);
}

// Bit d of `Possible` says that the loop may be asked for element type d.
template <class V, u32 Possible, class... Candidates>
CASTIRON_DEVICE Codes<V> narrowed(const Shape& shape, Values<V> values) {
    Codes<V> codes;
    const auto attempt = [&](auto candidate) {
        using T = decltype(candidate);
        if constexpr (V::fixed_element < 0 ? Possible >> int(dtype_of<T>) & 1 : V::fixed_element == int(dtype_of<T>)) {
            if (V::element(shape) != dtype_of<T>) return;
            cast<T, Round::NearestEven, Overflow::Saturate>(values).to_words(codes.words);
        }
    };
    (attempt(Candidates{}), ...);
    return codes;
}

constexpr u32 any_element = ~0u, only_fp8 = 1 << int(DType::f8e4m3) | 1 << int(DType::f8e5m2);

template <class V, u32 Possible>
CASTIRON_DEVICE Codes<V> encode(const Shape& shape, Values<V> values, f32 factor) {
    values = each<f32, V::elements>([&](f32 x) { return __fmul_rn(x, factor); }, values);
    Codes<V> codes = narrowed<V, Possible, f8e4m3, f8e5m2, f6e2m3, f6e3m2, f4e2m1>(shape, values);
    const bool is_spoiled = V::rule(shape) != Rule::Multiply && factor == spoiled;
    CASTIRON_UNROLL
    for (int i = 0; i < codes.word_count; ++i) codes.words[i] = is_spoiled ? 0 : codes.words[i];
    return codes;
}

}  // namespace castiron::quant
