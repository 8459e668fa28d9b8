//! A shared library that casts any DLPack tensor. `check.py` drives it from NumPy:
//!
//! ```sh
//! cargo build --example dlpack --features dlpack
//! python examples/dlpack/check.py target/debug/examples/libdlpack.so
//! ```

use castiron::dlpack::{self, ManagedTensor};
use castiron::{Device, Mode};
use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

/// Casts a CPU tensor to the named type. Returns null, after printing why, if that fails.
///
/// # Safety
/// `tensor` must be a DLPack tensor that the caller gives up, and `dtype` a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cast(tensor: NonNull<ManagedTensor>, dtype: *const c_char) -> Option<NonNull<ManagedTensor>> {
    // SAFETY: passed on to the caller.
    let (tensor, dtype) = unsafe { (dlpack::import(tensor, &Device::cpu()), CStr::from_ptr(dtype)) };
    let result =
        tensor.and_then(|tensor| dlpack::export(&tensor.cast_to(dtype.to_string_lossy().parse()?, Mode::new())?));
    result.inspect_err(|error| eprintln!("castiron: {error}")).ok()
}
