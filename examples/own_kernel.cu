// The kernel of own_kernel.rs. With an include path, it would begin with #include "castiron/caster.cuh".

using castiron::Vec;

// Each thread reads eight bf16 in one load and writes eight fp8 in one store.
extern "C" __global__ void square_to_fp8(const uint4* input, uint2* output, float limit, unsigned groups) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= groups) return;

    const uint4 loaded = input[i];
    Vec<float, 8> x = castiron::cast<float>(Vec<castiron::bf16, 8>{{loaded.x, loaded.y, loaded.z, loaded.w}});
#pragma unroll
    for (int k = 0; k < 8; ++k) x.set(k, x.get(k) * x.get(k));

    const auto y = castiron::cast<castiron::f8e4m3>(castiron::clip_max(x, limit));
    output[i] = {y.words[0], y.words[1]};
}
