//! `castiron info`, and devices that are missing or fail.

use crate::common::{device, devices, skip};
use crate::support::*;

#[test]
fn info_lists_every_device() {
    let report = succeed(&mut Scratch::new().command("info"));
    for device in devices() {
        assert_has(&report, &format!("\n{device:13}{}\n", device.description()));
    }
}

#[test]
#[cfg(feature = "cuda")]
fn info_says_how_to_get_what_is_missing() {
    let report = succeed(Scratch::new().command("info").env("CASTIRON_NVRTC", "off"));
    assert_has(&report, "NVRTC        unavailable: CASTIRON_NVRTC is `off`\n             fix: run `pip install ");
    assert_has(&report, "\nCUDA driver ");
    if !cfg!(feature = "wgpu") {
        assert_has(&report, "cargo install castiron-cli --features wgpu");
    }
}

#[test]
fn only_auto_falls_back_and_it_says_so() {
    let scratch = Scratch::with(&[vector("x", &[1f32])]);
    scratch.refuses("in out --to f16 --device cuda:99", "is unavailable");
    if cfg!(feature = "nvcc") {
        return skip("this build does without NVRTC");
    }
    let summary = succeed(scratch.command("convert in out --to f16").env("CASTIRON_NVRTC", "off"));
    assert_has(&summary, "on cpu\n");
    assert_has(&summary, "Note: no GPU is usable");
}

#[test]
fn a_failing_gpu_leaves_the_output_alone() {
    let Some(gpu) = device("cuda") else { return };
    if !gpu.description().contains("simulated") {
        return skip("faults can be planted only in a simulated GPU");
    }
    let scratch = Scratch::with(&[vector("x", &weights(3 << 20))]);
    scratch.write("out", "old");
    let faults = [
        ("CUDASIM_DEVICES", "0", "the driver finds 0 GPUs"),
        ("CUDASIM_DRIVER", "11080", "it supports CUDA 11.8"),
        ("CUDASIM_MEMORY", "1000000", "cannot allocate"),
        ("CUDASIM_FAIL", "cuLaunchKernel:2", "OUT_OF_MEMORY"),
        ("CUDASIM_FAIL", "cuMemcpy:4", "OUT_OF_MEMORY"),
    ];
    for (variable, value, message) in faults {
        scratch.fails(scratch.converting("in out --to f16 --device cuda").env(variable, value), 1, message);
    }
}
