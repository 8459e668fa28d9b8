//! The structures and codes of dlpack.h.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::tensor::Device;
use std::{ffi::c_void, ptr::NonNull};

/// A flag: the elements may not be written.
pub const READ_ONLY: u64 = 1;
pub(super) const IS_COPIED: u64 = 2;
/// A flag: each element of under 8 bits has a byte to itself.
pub const PADDED: u64 = 4;

pub(super) const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
pub(super) const CUDA_PINNED: i32 = 3;
pub(super) const CUDA_MANAGED: i32 = 13;

/// DLPack's `DLTensor`, with its device and its type written out.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "dlpack.h defines the fields")]
pub struct Description {
    pub data: *mut u8,
    pub device_type: i32,
    pub device_id: i32,
    pub rank: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

impl Description {
    /// One element on a CUDA GPU, or else on the host. Set `rank`, `shape` and `strides` to describe more.
    pub fn new(data: *mut u8, gpu: Option<usize>, dtype: DType) -> Self {
        let (device_type, device_id) = gpu.map_or((CPU, 0), |gpu| (CUDA, gpu.try_into().unwrap_or(i32::MAX)));
        let (code, bits, none) = (type_code(dtype), dtype.bits() as u8, std::ptr::null());
        Self { data, device_type, device_id, rank: 0, code, bits, lanes: 1, shape: none, strides: none, byte_offset: 0 }
    }

    /// The number of the CUDA GPU that holds the tensor, or `None` for the host. Any other device is an error.
    pub fn gpu(&self) -> Result<Option<usize>> {
        match (self.device_type, usize::try_from(self.device_id)) {
            (CPU | CUDA_PINNED, _) => Ok(None),
            (CUDA | CUDA_MANAGED, Ok(gpu)) => Ok(Some(gpu)),
            (kind, _) => Err(unsupported(format!("tensors on device {} of type {kind}", self.device_id))),
        }
    }
}

/// DLPack's `DLManagedTensorVersioned`.
#[repr(C)]
#[allow(missing_docs, reason = "dlpack.h defines the fields")]
pub struct ManagedTensor {
    pub version: [u32; 2],
    pub manager: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Description,
}

/// DLPack's older `DLManagedTensor`, which has no version and no flags.
#[repr(C)]
#[allow(missing_docs, reason = "dlpack.h defines the fields")]
pub struct UnversionedTensor {
    pub tensor: Description,
    pub manager: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// The duty to call a tensor's deleter.
pub(super) enum Owned {
    Versioned(NonNull<ManagedTensor>),
    Unversioned(NonNull<UnversionedTensor>),
}

// SAFETY: only `drop` uses the pointer, and whoever gives up a tensor promises a deleter that any thread may call.
unsafe impl Send for Owned {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the tensor is valid until its deleter is called, and this is the only call.
        unsafe {
            match *self {
                Self::Versioned(tensor) => tensor.as_ref().deleter.map(|delete| delete(tensor.as_ptr())),
                Self::Unversioned(tensor) => tensor.as_ref().deleter.map(|delete| delete(tensor.as_ptr())),
            };
        }
    }
}

pub(super) fn type_code(dtype: DType) -> u8 {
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

pub(super) fn unsupported(what: String) -> Error {
    Error::Unsupported { device: "DLPack exchange".into(), what }
}

/// DLPack's type and number for a device.
pub(super) fn identify(device: &Device) -> Result<(i32, i32)> {
    #[cfg(feature = "cuda")]
    if let Some(stream) = device.cuda_stream() {
        return Ok((CUDA, stream.context().ordinal() as i32));
    }
    if device.is_cpu() { Ok((CPU, 0)) } else { Err(unsupported(format!("tensors on {device}"))) }
}

/// Holds `value`, and when dropped keeps it until the work that is queued on the device by then is over.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(super) fn outlasting_work(device: &Device, value: impl Send + Sync + 'static) -> Box<dyn Send + Sync> {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = device.backend_as::<crate::backend::cuda::Cuda>() {
        return Box::new(crate::backend::cuda::DropAfter::new(&cuda.stream, value));
    }
    Box::new(value)
}
