//! Tensors for other libraries.
//!
//! A consumer gets dense memory with ascending strides that nothing else can see. PyTorch writes to a tensor that is
//! marked read-only and aborts on a negative stride, and JAX refuses gaps.

use super::Rejected;
use super::format::*;
use crate::backend::Place;
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Layout, Order};
use crate::program::Kernel;
use crate::tensor::kind::Kind;
use crate::tensor::{Device, Elementwise, Raw, Tensor};
use std::ptr::{NonNull, null_mut};

/// Gives a consumer a copy of its own, and waits until that is complete. The consumer must call the deleter once.
///
/// It may be read and written on any stream, with no ordering: on CUDA the deleter waits for all work on the GPU.
/// [`hand_over`] avoids the copy and both waits.
pub fn export<T: Kind>(tensor: &Tensor<T>) -> Result<NonNull<ManagedTensor>> {
    let (device, kernel) = (tensor.device(), Kernel::copy(tensor.dtype()));
    let (place, pass) = (identify(device)?, Elementwise::copy(&kernel, tensor.raw.clone()));
    let copy = allocate_for_any_stream(device, tensor.dtype(), pass.result_layout(order_for(tensor.dtype()))?)?;
    // SAFETY: the copy is new.
    unsafe { pass.deliver(&copy)? };
    device.synchronize()?;
    Ok(describe(copy, place, IS_COPIED, |raw| Box::new(raw)))
}

/// Gives a tensor to a consumer that works on the device `consumer`, and so on CUDA on its stream. It never waits.
/// The consumer must call the deleter once, and may do so while its work is still queued.
///
/// There is no copy if the tensor is on that device, is dense with ascending strides, and is the only user of a
/// buffer that may be written. For the `stream` of Python's `__dlpack__`, see `CudaContext::wrap_borrowed_stream`.
pub fn hand_over<T: Kind>(
    mut tensor: Tensor<T>,
    consumer: &Device,
) -> Result<NonNull<ManagedTensor>, Rejected<Tensor<T>>> {
    let is_exclusive = tensor.device() == consumer && tensor.view_mut().is_ok();
    give(&tensor.raw, consumer, is_exclusive).map_err(|error| Rejected { error, value: Box::new(tensor) })
}

/// [`hand_over`] for a tensor that the caller keeps, so that both see the same memory, as Python's arrays do.
///
/// # Safety
/// The consumer may write. It must not do so while castiron reads the elements, nor if they are read-only.
pub unsafe fn share<T: Kind>(tensor: &Tensor<T>, consumer: &Device) -> Result<NonNull<ManagedTensor>> {
    give(&tensor.raw, consumer, true)
}

/// Bytes with arbitrary values, aligned for any consumer: a buffer to [`share`] with whatever will fill it.
pub fn allocate(bytes: usize, device: &Device) -> Result<Tensor<u8>> {
    Raw::allocate(device, DType::U8, Layout::row_major(&[bytes])?).map(Tensor::from_raw)
}

fn give(raw: &Raw<'static>, consumer: &Device, may_share: bool) -> Result<NonNull<ManagedTensor>> {
    let place = identify(consumer)?;
    let (raw, flags) = if may_share && raw.device == *consumer && suits_any_consumer(raw) {
        #[cfg(feature = "cuda")]
        if let Some(stream) = consumer.cuda_stream() {
            crate::backend::cuda::Turn::on(stream).in_order(&[raw.memory()], || Ok(()))?;
        }
        (raw.clone(), 0)
    } else {
        let kernel = Kernel::copy(raw.dtype);
        let pass = Elementwise::copy(&kernel, raw.clone());
        (pass.run_on(consumer, pass.result_layout(order_for(raw.dtype))?)?, IS_COPIED)
    };
    Ok(describe(raw, place, flags, |raw| Box::new(HandedOver { raw, consumer: consumer.clone() })))
}

#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "on the CPU, only dropping it matters"))]
struct HandedOver {
    raw: Raw<'static>,
    consumer: Device,
}

#[cfg(feature = "cuda")]
impl Drop for HandedOver {
    /// The buffer is freed on its own stream, so that must come after the consumer's.
    fn drop(&mut self) {
        use crate::backend::cuda::{Address, try_join};
        if let (Some(address), Some(consumer)) = (Address::of(&self.raw.memory()), self.consumer.cuda_stream())
            && !try_join(address.stream, consumer)
        {
            drop(outlasting_work(&self.consumer, self.raw.clone()));
        }
    }
}

/// Wraps a tensor in the older structure, whose deleter then calls the tensor's. On an error the caller still owns it.
///
/// # Safety
/// The pointer must be from [`export`], [`hand_over`] or [`share`], and still the caller's.
pub unsafe fn unversioned(managed: NonNull<ManagedTensor>) -> Result<NonNull<UnversionedTensor>> {
    // SAFETY: the caller vouches for it.
    let ManagedTensor { tensor, flags, .. } = *unsafe { managed.as_ref() };
    if flags & PADDED != 0 {
        return Err(unsupported(format!("{}-bit elements in the unversioned structure", tensor.bits)));
    }
    let header = UnversionedTensor { tensor, manager: null_mut(), deleter: Some(delete) };
    Ok(leak(header, Box::new(Owned::Versioned(managed))))
}

/// Two 4-bit elements share a byte along the last axis.
fn order_for(dtype: DType) -> Order<'static> {
    if dtype.bits() == 4 { Order::RowMajor } else { Order::Keep }
}

fn suits_any_consumer(raw: &Raw<'_>) -> bool {
    let is_ascending = raw.layout.axes().all(|(len, stride)| len == 1 || stride > 0);
    let is_packed =
        || raw.bits == 4 && raw.layout.offset().is_multiple_of(2) && raw.layout.is_in(Order::RowMajor) == Ok(true);
    !raw.layout.is_empty() && raw.layout.is_dense() && is_ascending && (raw.dtype.bits() != 4 || is_packed())
}

fn allocate_for_any_stream(device: &Device, dtype: DType, layout: Layout) -> Result<Raw<'static>> {
    #[cfg(feature = "cuda")]
    if let Some(stream) = device.cuda_stream() {
        let bytes = dtype.bytes_for(layout.len()).unwrap_or(usize::MAX);
        let buffer = crate::backend::cuda::DeviceBuffer::<u8>::allocate_unordered(stream, bytes)?;
        let storage = crate::tensor::Storage::Owned(std::sync::Arc::new(buffer));
        return Ok(Raw::new(storage, device.clone(), dtype, dtype.packed_bits(), layout));
    }
    Raw::allocate(device, dtype, layout)
}

/// `raw` must suit any consumer, or be empty. `keep` holds it until the deleter is called.
fn describe(
    raw: Raw<'static>,
    (device_type, device_id): (i32, i32),
    flags: u64,
    keep: impl FnOnce(Raw<'static>) -> Box<dyn Send + Sync>,
) -> NonNull<ManagedTensor> {
    let start = match raw.memory().place {
        Place::Host(start, _) => start,
        other => std::ptr::without_provenance_mut(other.address()),
    };
    let mut shape: Vec<i64> = raw.layout.shape().iter().map(|&len| len as i64).collect();
    // Only an axis of length 1 can have a negative stride here, and its stride is never used.
    let mut strides: Vec<i64> = raw.layout.strides().iter().map(|&stride| (stride as i64).max(1)).collect();
    // PyTorch knows fp4 only in pairs.
    let is_paired = raw.dtype == DType::F4E2M1 && shape.last().is_some_and(|len| len % 2 == 0);
    if is_paired {
        shape.last_mut().into_iter().for_each(|len| *len /= 2);
        strides.iter_mut().for_each(|stride| *stride = (*stride / 2).max(1));
    }
    let tensor = Description {
        // Some consumers refuse a byte offset.
        data: start.wrapping_add(raw.byte_of(raw.layout.span().start)),
        byte_offset: 0,
        device_type,
        device_id,
        rank: shape.len() as i32,
        code: type_code(raw.dtype),
        bits: raw.dtype.bits() as u8,
        lanes: 1 + u16::from(is_paired),
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
    };
    let flags = flags | if raw.bits > raw.dtype.bits() { PADDED } else { 0 };
    let header = ManagedTensor { version: [1, 1], manager: null_mut(), deleter: Some(delete), flags, tensor };
    leak(header, Box::new((shape, strides, keep(raw))))
}

#[repr(C)]
struct Exported<Header> {
    /// First, so that a pointer to it is a pointer to the whole.
    header: Header,
    _owned: Box<dyn Send>,
}

fn leak<Header>(header: Header, owned: Box<dyn Send>) -> NonNull<Header> {
    NonNull::from(Box::leak(Box::new(Exported { header, _owned: owned }))).cast()
}

unsafe extern "C" fn delete<Header>(header: *mut Header) {
    // SAFETY: DLPack passes the pointer that `leak` made, once.
    drop(unsafe { Box::from_raw(header.cast::<Exported<Header>>()) });
}
