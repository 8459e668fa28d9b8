// The caster on PyTorch's own types and beside its conversions, for scripts/check-caster.

#ifndef __NVCC__
#include "castiron/caster.cuh"
#endif

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>
#include <c10/util/Float8_e8m0fnu.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstdio>

#include "castiron/caster.cuh"

namespace ci = castiron;

#ifdef __NVCC__
extern "C" __global__ void narrow(const ci::Vec<float, 2>* x, c10::Half* half, c10::BFloat16* brain,
                                  c10::Float8_e4m3fn* byte) {
    const auto halves = ci::clip(ci::cast<c10::Half>(*x), half[0], half[1]);
    const auto brains = ci::cast<c10::BFloat16>(*x);
    const auto bytes = ci::cast<c10::Float8_e4m3fn>(halves);
    for (int i = 0; i < 2; ++i) half[i] = halves.get(i), brain[i] = brains.get(i), byte[i] = bytes.get(i);
}
#else

// Widens every pattern as PyTorch does, and narrows as it does each value, each tie and a value on either side of that.
template <class T>
int disagreements(const char* name) {
    int count = 0;
    const auto expect = [&](bool holds, unsigned bits) {
        if (!holds && count++ == 0) std::printf("c10::%s differs at the pattern %#x\n", name, bits);
    };
    for (unsigned bits = 0; bits < 1u << 8 * sizeof(T); ++bits) {
        const T x(ci::Bits<T>(bits), T::from_bits()), next(ci::Bits<T>(bits + 1), T::from_bits());
        const float value = x, step = float(next) - value;
        expect(ci::is_nan(x) == std::isnan(value), bits);
        if (std::isnan(value)) continue;
        expect(ci::to_bits(ci::cast<float>(x)) == ci::to_bits(value) && ci::cast<T>(value).x == x.x, bits);
        expect(!(step > 0) || ci::clip_min(x, next).x == next.x, bits);
        // PyTorch rounds to f8e8m0 by another rule.
        if (!std::isfinite(step) || ci::dtype_of<T> == ci::DType::f8e8m0) continue;
        for (const float part : {0.25f, 0.5f, 0.75f}) {
            expect(ci::cast<T>(value + part * step).x == T(value + part * step).x, bits);
        }
    }
    return count;
}

#define DISAGREEMENTS(Type) disagreements<c10::Type>(#Type)

int main() {
    return 0 != DISAGREEMENTS(Half) + DISAGREEMENTS(BFloat16) + DISAGREEMENTS(Float8_e4m3fn) + DISAGREEMENTS(Float8_e5m2) +
                    DISAGREEMENTS(Float8_e4m3fnuz) + DISAGREEMENTS(Float8_e5m2fnuz) + DISAGREEMENTS(Float8_e8m0fnu);
}
#endif
