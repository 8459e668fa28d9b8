//! What the test binaries share.
#![allow(dead_code, reason = "each binary uses a part")]

pub mod process;

use castiron::{DType, Device, DynTensor, Number, TensorView, traits::Kind};
use std::io::Write;
use std::sync::LazyLock;

/// Says why something is not tested, past the harness's capture.
pub fn skip(why: impl std::fmt::Display) {
    let test = std::thread::current().name().unwrap_or("main").to_owned();
    std::io::stderr().write_all(format!("skipped: {test}: {why}\n").as_bytes()).unwrap();
}

/// The devices that `CASTIRON_DEVICES` names, which must all exist, or else every one that this build finds.
pub fn devices() -> &'static [Device] {
    static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
        if let Ok(names) = std::env::var("CASTIRON_DEVICES") {
            let open =
                |name: &str| name.parse().unwrap_or_else(|error| panic!("CASTIRON_DEVICES names {name}: {error}"));
            return names.split(',').map(open).collect();
        }
        let built = [
            ("cpu", true),
            ("cuda", cfg!(feature = "cuda")),
            ("wgpu", cfg!(feature = "wgpu")),
            ("opencl", cfg!(feature = "opencl")),
        ];
        let find = |(name, _): (&str, bool)| {
            name.parse().inspect_err(|error| skip(format!("all tests on {name}: {error}"))).ok()
        };
        built.into_iter().filter(|&(_, is_built)| is_built).filter_map(find).collect()
    });
    &DEVICES
}

/// The first of [`devices`] of a kind, such as `cuda`. If there is none, says that the test is skipped.
pub fn device(kind: &str) -> Option<&'static Device> {
    let found = devices().iter().find(|device| device.to_string().starts_with(kind));
    if found.is_none() {
        skip(format!("no {kind} device is in use"));
    }
    found
}

/// Checks that an operation failed with a message that holds each of the words.
#[track_caller]
pub fn assert_refused<T, E: std::fmt::Display>(result: Result<T, E>, words: &[&str]) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` should mention {words:?}");
}

/// A CPU tensor from one bit pattern per element, stored as given.
pub fn tensor_of(dtype: DType, patterns: &[u64]) -> DynTensor {
    let bytes: Vec<u8> = match dtype.bytes_for(2).unwrap() {
        1 => patterns
            .chunks(2)
            .map(|pair| pair.iter().rev().fold(0, |byte, &bits| byte << 4 | bits as u8 & 15))
            .collect(),
        two => patterns.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(two / 2)).collect(),
    };
    DynTensor::from_bytes(dtype, &bytes, [patterns.len()]).unwrap()
}

/// The bit pattern of each element, in row-major order.
pub fn patterns_of<T: Kind>(tensor: &TensorView<'_, T>) -> castiron::Result<Vec<u64>> {
    let bytes = tensor.to_bytes()?;
    Ok(match tensor.dtype().bytes_for(2).unwrap() {
        1 => bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).take(tensor.len()).map(u64::from).collect(),
        two => bytes
            .chunks(two / 2)
            .map(|bytes| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
            .collect(),
    })
}

/// The patterns with every NaN as `None`, because which NaN a result is may differ.
pub fn without_nan_payloads(dtype: DType, patterns: &[u64]) -> Vec<Option<u64>> {
    patterns.iter().map(|&bits| (!Number::from_bits(dtype, bits).is_nan()).then_some(bits)).collect()
}

/// Random canonical bit patterns: half of them anything, and half of them small numbers.
pub fn random_patterns(rng: &mut fastrand::Rng, dtype: DType, len: usize) -> Vec<u64> {
    let mut one = || match rng.bool() {
        true => Number::from_bits(dtype, rng.u64(..)),
        false => Number::from(f64::from(rng.i32(-400..400)) / 16.0),
    };
    (0..len).map(|_| one().to_bits(dtype, castiron::Mode::new())).collect()
}
