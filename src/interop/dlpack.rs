//! Exchange with NumPy, PyTorch, JAX, CuPy and others through DLPack 1.x, on the CPU and CUDA.
//!
//! In Python the pointer travels in a capsule named `dltensor_versioned`; `examples/dlpack` shows both directions.

use crate::backend::{Buffer, Memory, Place};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Layout, MAX_RANK};
use crate::tensor::kind::Kind;
use crate::tensor::{Device, DynTensor, Raw, Storage, Tensor};
use std::{ffi::c_void, ptr::NonNull, sync::Arc};

const READ_ONLY: u64 = 1;
/// Each element of under 8 bits has a byte to itself.
const PADDED: u64 = 4;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// DLPack's `DLManagedTensorVersioned`.
#[repr(C)]
pub struct ManagedTensor {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut ManagedTensor)>,
    flags: u64,
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

fn type_code(dtype: DType) -> u8 {
    use DType::*;
    match dtype {
        I4 | I8 | I16 | I32 | I64 => 0,
        U4 | U8 | U16 | U32 | U64 => 1,
        F16 | F32 | F64 => 2,
        BF16 => 4,
        Bool => 6,
        F8E4M3 => 10,
        F8E4M3Fnuz => 11,
        F8E5M2 => 12,
        F8E5M2Fnuz => 13,
        F8E8M0 => 14,
        F6E2M3 => 15,
        F6E3M2 => 16,
        F4E2M1 => 17,
    }
}

fn unsupported(what: String) -> Error {
    Error::Unsupported { device: "DLPack exchange".into(), what }
}

/// DLPack's type and number for a device.
fn identify(device: &Device) -> Result<(i32, i32)> {
    #[cfg(feature = "cuda")]
    if let Some(stream) = device.cuda_stream() {
        return Ok((CUDA, stream.context().ordinal() as i32));
    }
    if device.is_cpu() { Ok((CPU, 0)) } else { Err(unsupported(format!("tensors on {device}"))) }
}

#[repr(C)]
struct Exported {
    /// First, so that a pointer to it is a pointer to the whole.
    header: ManagedTensor,
    _shape_and_strides: Vec<i64>,
    _owner: Raw<'static>,
}

/// Shares a tensor, marked read-only. The consumer must call the deleter once.
///
/// CUDA data is ready on the tensor's stream: the consumer must wait for that stream, and finish before it deletes.
pub fn export<T: Kind>(tensor: &Tensor<T>) -> Result<NonNull<ManagedTensor>> {
    unsafe extern "C" fn delete(header: *mut ManagedTensor) {
        // SAFETY: DLPack passes the pointer that `export` made, once.
        drop(unsafe { Box::from_raw(header.cast::<Exported>()) });
    }

    let (raw, (device_type, device_id)) = (&tensor.raw, identify(tensor.device())?);
    let first = if tensor.is_empty() { 0 } else { tensor.offset() };
    if raw.bits == 4 && first % 2 == 1 {
        return Err(unsupported("a 4-bit view that starts inside a byte; copy it first".into()));
    }
    let start = match raw.memory().place {
        Place::Host(start, _) => start,
        other => std::ptr::without_provenance_mut(other.address()),
    };
    let lens = tensor.shape().iter().map(|&len| len as i64);
    let shape_and_strides: Vec<i64> = lens.chain(tensor.strides().iter().map(|&stride| stride as i64)).collect();
    let (shape, strides) = shape_and_strides.split_at(tensor.shape().len());
    let header = ManagedTensor {
        version: [1, 1],
        manager: std::ptr::null_mut(),
        deleter: Some(delete),
        flags: READ_ONLY | if raw.bits > raw.dtype.bits() { PADDED } else { 0 },
        // Some consumers refuse a byte offset.
        data: start.wrapping_add(raw.byte_of(first)),
        byte_offset: 0,
        device_type,
        device_id,
        rank: shape.len() as i32,
        code: type_code(raw.dtype),
        bits: raw.dtype.bits() as u8,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
    };
    Ok(NonNull::from(Box::leak(Box::new(Exported {
        header,
        _shape_and_strides: shape_and_strides,
        _owner: raw.clone(),
    })))
    .cast())
}

/// Takes over a producer's tensor, whose deleter runs when the last view of it is dropped. On an error the caller
/// still owns it. `device` must be the one that holds it, and chooses the stream.
///
/// # Safety
/// The pointer must be to a valid tensor that the caller owns, with a deleter that any thread may call. Its elements must
/// be ready on the device's stream, and nothing else may write them, or read them while castiron writes.
pub unsafe fn import(managed: NonNull<ManagedTensor>, device: &Device) -> Result<DynTensor> {
    // SAFETY: every version starts with its number, and the rest is read only for this one.
    let header = match unsafe { managed.cast::<u32>().read() } {
        // SAFETY: as above.
        1 => unsafe { managed.as_ref() },
        major => return Err(unsupported(format!("version {major} of the format"))),
    };
    let found = match header.device_type {
        CPU | CUDA_PINNED => (CPU, 0),
        CUDA_MANAGED => (CUDA, header.device_id),
        other => (other, header.device_id),
    };
    if found != identify(device)? {
        return Err(Error::DeviceMismatch { expected: device.to_string(), found: format!("DLPack device {found:?}") });
    }
    let (dtype, bits) = header.element()?;
    // SAFETY: the caller vouches for the tensor.
    let (mut layout, first) = (unsafe { header.layout()? }, header.data.wrapping_add(header.byte_offset as usize));
    if bits == 4 && layout.offset() % 2 == 1 {
        // The first element is the low half of its byte.
        layout = Layout::strided(layout.shape(), layout.strides(), layout.offset() + 1, usize::MAX)?;
    }
    let bytes_for = |elements: usize| elements.checked_mul(bits as usize).map(|bits| bits.div_ceil(8));
    let (Some(before), Some(bytes), true) =
        (bytes_for(layout.offset()), bytes_for(layout.span().end), first.addr().is_multiple_of(dtype.size()))
    else {
        return Err(unsupported(format!("{dtype} at the misaligned address {first:?}, or with a size that overflows")));
    };
    let buffer = Imported {
        managed,
        start: first.wrapping_sub(before),
        bytes,
        is_read_only: header.flags & READ_ONLY != 0,
        device: device.clone(),
    };
    Ok(Tensor::from_raw(Raw::foreign(Storage::Owned(Arc::new(buffer)), device.clone(), dtype, bits, layout)))
}

impl ManagedTensor {
    /// The type, and the bits that an element takes in memory.
    fn element(&self) -> Result<(DType, u32)> {
        let Self { code, bits, lanes, .. } = *self;
        let dtype = DType::ALL.iter().find(|&&dtype| (type_code(dtype), dtype.bits(), 1) == (code, bits.into(), lanes));
        match dtype {
            Some(&dtype) if bits < 8 && self.flags & PADDED != 0 => Ok((dtype, 8)),
            Some(&dtype) if bits != 6 => Ok((dtype, bits.into())),
            _ => Err(unsupported(format!("elements of type code {code} with {lanes} lanes of {bits} packed bits"))),
        }
    }

    /// # Safety
    /// `shape`, and `strides` unless it is null, must have `rank` entries.
    unsafe fn layout(&self) -> Result<Layout> {
        let rank = usize::try_from(self.rank).ok().filter(|&rank| rank <= MAX_RANK);
        let rank = rank.ok_or_else(|| unsupported(format!("{} axes", self.rank)))?;
        // SAFETY: passed on to the caller.
        let read = |values: *const i64| (0..rank).map(move |axis| unsafe { values.add(axis).read() });
        let shape: Vec<_> = read(self.shape).map(|len| usize::try_from(len).unwrap_or(usize::MAX)).collect();
        if self.strides.is_null() {
            return Layout::row_major(&shape);
        }
        Layout::spanning(&shape, &read(self.strides).map(|stride| stride as isize).collect::<Vec<_>>())
    }
}

struct Imported {
    managed: NonNull<ManagedTensor>,
    start: *mut u8,
    bytes: usize,
    is_read_only: bool,
    device: Device,
}

// SAFETY: `import` requires memory that is castiron's to use and a deleter that any thread may call.
unsafe impl Send for Imported {}
// SAFETY: as above.
unsafe impl Sync for Imported {}

impl Buffer for Imported {
    fn memory(&self) -> Memory<'_> {
        #[cfg(feature = "cuda")]
        if let Some(stream) = self.device.cuda_stream() {
            let address = crate::backend::cuda::Address { pointer: self.start.addr() as u64, stream, event: None };
            return Memory { place: Place::Cuda(address), bytes: self.bytes };
        }
        Memory { place: Place::Host(self.start, None), bytes: self.bytes }
    }

    fn claim_for_writing(&self) -> Result<()> {
        if self.is_read_only {
            Err(Error::Storage { action: "write to the tensor", reason: "its producer marked it read-only" })
        } else {
            Ok(())
        }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // The producer may reuse the memory at once, so queued work must be over. If that is in doubt, leak.
        if let Err(error) = self.device.synchronize() {
            return log::warn!("not releasing an imported tensor: {error}");
        }
        // SAFETY: `import` took ownership, and this is the only call.
        unsafe {
            if let Some(deleter) = self.managed.as_ref().deleter {
                deleter(self.managed.as_ptr());
            }
        }
    }
}
