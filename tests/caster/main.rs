//! Holds `castiron/caster.cuh` to the Rust definition: compiled for the host always, and for a GPU on request.

mod checks;
#[cfg(feature = "cuda")]
mod gpu;
mod host;
mod inputs;
mod machine;
#[cfg(feature = "cuda")]
mod offered;

use checks::Breadth;
use host::Host;

#[test]
fn host_casts_every_pair_in_every_mode() {
    checks::casts(&Host, Breadth::EveryMode);
}

#[test]
fn host_clips_every_type() {
    checks::clips(&Host);
}

#[test]
fn host_casts_and_clips_with_run_time_types() {
    checks::run_time_forms(&Host);
}

#[test]
fn host_draws_noise_and_packs_nibbles() {
    checks::noise(&Host);
    checks::nibbles(&Host);
}

#[cfg(feature = "cuda")]
fn check_gpu(breadth: Breadth) {
    let gpu = gpu::Gpu::first();
    checks::casts(&gpu, breadth);
    checks::clips(&gpu);
    checks::run_time_forms(&gpu);
    checks::noise(&gpu);
    checks::nibbles(&gpu);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU and NVRTC"]
fn gpu_sample() {
    check_gpu(Breadth::Sample);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU, NVRTC and minutes"]
fn gpu_exhaustive() {
    check_gpu(Breadth::Exhaustive);
}
