//! Inputs, and comparisons with the CPU.

use crate::common;
use castiron::{DType, Device, DynTensor, Number, Result};

/// The wgpu and OpenCL devices under test.
pub fn devices() -> Vec<&'static Device> {
    let found: Vec<_> = common::devices().iter().filter(|device| !device.is_cpu() && !device.is_cuda()).collect();
    if found.is_empty() {
        common::skip("no wgpu or OpenCL device is in use");
    }
    found
}

/// Random bytes, including the bits that a type does not use.
pub fn random(dtype: DType, shape: &[usize], device: &Device) -> Result<DynTensor> {
    let len: usize = shape.iter().product();
    let mut bytes = vec![0; dtype.bytes_for(len).unwrap()];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    DynTensor::from_bytes(dtype, &bytes, shape)?.to_device(device)
}

/// Every pattern of a type of up to 16 bits. For a wider one, patterns with long runs of equal bits, which is where
/// ties, carries and special values lie.
pub fn patterns(dtype: DType, device: &Device) -> Result<DynTensor> {
    let (bits, mut rng) = (dtype.bits().next_power_of_two(), fastrand::Rng::with_seed(1));
    let pattern = |index: u64| {
        if bits <= 16 {
            return index;
        }
        let runs = (0..index % 5).fold(0, |runs, _| runs ^ (u64::MAX << rng.u32(0..bits)));
        match (dtype, index % 3) {
            (DType::F64, 0) => (runs & !(0x7ff << 52)) | (rng.u64(860..1160) << 52),
            (DType::F32, 0) => (runs & !(0xff << 23)) | (rng.u64(0..256) << 23),
            (_, 1) => runs ^ (rng.u64(..) << rng.u32(0..bits)),
            _ => runs,
        }
    };
    common::tensor_of(dtype, &(0..1 << bits.clamp(8, 16)).map(pattern).collect::<Vec<_>>()).to_device(device)
}

/// Runs `work` on the CPU and on a device, and requires the same bits, or NaN on both.
#[track_caller]
pub fn agree(device: &Device, what: &str, work: impl Fn(&Device) -> Result<DynTensor>) {
    let [(dtype, want), got] = [&Device::cpu(), device].map(|device| {
        let result = work(device).and_then(|result| Ok((result.dtype(), common::patterns_of(&result)?)));
        result.unwrap_or_else(|error| panic!("{what} on {device}: {error}"))
    });
    assert_eq!((dtype, want.len()), (got.0, got.1.len()), "{what} on {device}");
    let is_nan = |bits| Number::from_bits(dtype, bits).is_nan();
    for (index, (want, got)) in want.into_iter().zip(got.1).enumerate() {
        assert!(
            want == got || (is_nan(want) && is_nan(got)),
            "{what} on {device}: at {index}, {got:x} is not {want:x}"
        );
    }
}

/// The message of the `Unavailable` error that opening a device must give.
pub fn why_unavailable(name: &str) -> String {
    match name.parse::<Device>() {
        Err(error @ castiron::Error::Unavailable { .. }) => error.to_string(),
        other => panic!("{name} gave {other:?}"),
    }
}
