//! What the public `wgpu` and `opencl` modules share: the way between their API's objects and tensors.

use crate::backend::portable::{Driver, Portable};
use crate::layout::Layout;
use crate::tensor::{Raw, Storage};
use crate::{Device, Element, Error, Result, Tensor};

pub(crate) fn driver<D: Driver>(device: &Device) -> Result<&D> {
    let mismatch = || Error::DeviceMismatch { expected: D::KIND.into(), found: device.to_string() };
    device.backend_as::<Portable<D>>().map(Portable::driver).ok_or_else(mismatch)
}

/// `device` must be a `D`, and the buffer must hold `bytes`.
pub(crate) fn tensor<D: Driver, T: Element>(
    device: &Device,
    buffer: D::Buffer,
    bytes: usize,
    shape: &[usize],
) -> Result<Tensor<T>> {
    let storage = Storage::Owned(Portable::<D>::adopt(buffer, bytes));
    let empty = Raw::new(storage, device.clone(), T::DTYPE, T::DTYPE.packed_bits(), Layout::flat(0));
    empty.as_strided(shape, Layout::row_major(shape)?.strides(), 0).map(Tensor::from_raw)
}

pub(crate) fn buffer<'r, D: Driver>(raw: &'r Raw<'_>) -> Result<&'r D::Buffer> {
    driver::<D>(&raw.device)?;
    Portable::<D>::expose(raw.memory())
}

pub(crate) fn refusal(reason: &'static str) -> Error {
    Error::Storage { action: "make a tensor of the buffer", reason }
}
