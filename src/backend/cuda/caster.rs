//! The device caster as text, for compilers that have no include path.

macro_rules! joined {
    ($($part:literal)*) => {
        concat!(
            "#ifndef CASTIRON_CASTER_CUH\n#define CASTIRON_CASTER_CUH\n",
            $(include_str!(concat!("../../../kernels/castiron/caster/", $part, ".cuh")),)*
            "#endif\n",
        )
    };
}

/// All of `castiron/caster.cuh` in one string that includes nothing: `castiron::cast` and `clip` for your own kernels.
///
/// Put it in front of your source, or give it to NVRTC as a header of that name. It needs C++17, which is NVRTC's
/// default. A build script finds the same header under the folder that `DEP_CASTIRON_INCLUDE` names.
///
/// ```
/// let kernel = r#"
///     extern "C" __global__ void shrink(const float* x, castiron::f8e4m3* y) {
///         y[threadIdx.x] = castiron::cast<castiron::f8e4m3>(x[threadIdx.x]);
///     }"#;
/// let source = [castiron::cuda::CASTER_HEADER, kernel].concat();
/// ```
pub const CASTER_HEADER: &str = joined!(
    "format" "types" "exact" "ptx" "route" "vec" "integer" "lookup" "direct" "through_f32" "noise" "cast" "clip"
);
