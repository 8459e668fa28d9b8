//! castiron on your own cudarc streams and buffers. Start with [`StreamExt`].

mod buffers;
mod lend;
mod source;
mod stream;
mod tensor;

pub use crate::backend::cuda::nvrtc::{add_compiler_folder, compiler};
pub use crate::backend::cuda::{CASTER_HEADER, Route, Version, device_count, driver_version, route};
pub use crate::interop::Rejected;
pub use buffers::{DeviceData, DeviceDataMut};
pub use stream::StreamExt;

use crate::backend::cuda::Context;
use crate::error::Result;
use cudarc::driver::CudaContext;

/// While `forbidden`, an operation in this context whose kernel is not loaded yet fails with
/// [`Error::NotPrepared`](crate::Error::NotPrepared) and does not stall. A server sets it after preparing its kernels.
pub fn forbid_compiling(context: &CudaContext, forbidden: bool) -> Result<()> {
    Context::forbid_compiling(context, forbidden)
}

/// Waits for the context's work, then frees the kernels, staging memory and spare device memory that the crate holds
/// for it, and forgets [`forbid_compiling`]. Later operations load what they need again. Kernels that were captured in a
/// graph stay loaded, so the graph still works.
///
/// The crate never keeps a context alive, so destroying one needs no such call.
pub fn release(context: &CudaContext) -> Result<()> {
    Context::release(context)
}
