//! Device memory, with what is needed to order work on it.

use cudarc::driver::{CudaEvent, CudaStream, sys::CUdeviceptr};
use std::sync::Arc;

#[derive(Clone, Copy)]
pub(crate) struct Address<'a> {
    pub pointer: CUdeviceptr,
    /// The stream on which the memory is ready to use, and which must wait for any use elsewhere.
    pub stream: &'a Arc<CudaStream>,
    /// For a caller's buffer: cudarc's event, to be recorded after each use.
    pub event: Option<&'a CudaEvent>,
}
