//! Runs on your own wgpu device, queue and buffers. To let castiron open a device, parse `"wgpu"` instead.
//!
//! Work is submitted to the queue before each call returns, so it is ordered with your own submissions.
//!
//! ```no_run
//! use castiron::wgpu::wgpu;
//!
//! fn to_half(gpu: &wgpu::Device, queue: &wgpu::Queue, floats: &wgpu::Buffer) -> castiron::Result<wgpu::Buffer> {
//!     let device = castiron::wgpu::device(gpu, queue)?;
//!     let x = castiron::wgpu::tensor::<f32>(&device, floats.clone(), [512, 512])?;
//!     Ok(castiron::wgpu::buffer(&x.cast::<castiron::f16>()?)?.clone())
//! }
//! ```

pub use ::wgpu;

use crate::backend::{portable::Portable, wgpu::Wgpu};
use crate::tensor::kind::Kind;
use crate::{Device, Element, Error, Result, Tensor, TensorView, interop::objects};

/// A [`Device`] that works on this device and its queue, which need no optional feature.
///
/// Each call starts an empty cache of pipelines, so keep the result and clone it.
pub fn device(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Device> {
    Ok(Device::new(Portable::new(Wgpu::new(device.clone(), queue.clone(), "wgpu:external".into())?)))
}

/// The device and the queue behind a wgpu [`Device`].
pub fn handles(device: &Device) -> Result<(&wgpu::Device, &wgpu::Queue)> {
    objects::driver::<Wgpu>(device).map(|driver| (&driver.device, &driver.queue))
}

/// A row-major tensor at the start of a buffer, with 4-bit types two to a byte. Nothing is copied.
///
/// The buffer needs [`STORAGE`](wgpu::BufferUsages::STORAGE) usage, and [`COPY_SRC`](wgpu::BufferUsages::COPY_SRC) to
/// be read back. Only its whole 32-bit words count. [`as_strided`](TensorView::as_strided) reaches all of them.
pub fn tensor<T: Element>(device: &Device, buffer: wgpu::Buffer, shape: impl AsRef<[usize]>) -> Result<Tensor<T>> {
    objects::driver::<Wgpu>(device)?;
    if !buffer.usage().contains(wgpu::BufferUsages::STORAGE) {
        return Err(objects::refusal("it lacks `BufferUsages::STORAGE`"));
    }
    let bytes = usize::try_from(buffer.size()).map_err(|_| Error::Limit { what: "bytes", limit: usize::MAX })?;
    objects::tensor::<Wgpu, T>(device, buffer, bytes / 4 * 4, shape.as_ref())
}

/// The buffer of a tensor on a wgpu device. The tensor's offset and strides say where in it the elements are.
///
/// A clone of it stays valid, and keeps its contents, after the tensor is dropped.
pub fn buffer<'t, T: Kind>(tensor: &'t TensorView<'_, T>) -> Result<&'t wgpu::Buffer> {
    objects::buffer::<Wgpu>(&tensor.raw)
}
