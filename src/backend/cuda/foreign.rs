//! Streams that another library owns, in whichever context that made them.

use super::current::Current;
use super::driver::During;
use super::queue::check_exists;
use crate::backend::unpoisoned;
use crate::error::{Error, Result};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use std::sync::{Arc, Mutex};

/// The handles up to this one name a default stream of whichever context is current.
const PER_THREAD_STREAM: usize = 2;

/// A wrapper would destroy its context, so none is ever dropped. It holds only the handle and the GPU, so it also serves
/// the next context that gets that handle.
static WRAPPERS: Mutex<Vec<Arc<CudaContext>>> = Mutex::new(Vec::new());

/// # Safety
/// As for `Device::from_raw_stream`.
pub(crate) unsafe fn borrow_stream(ordinal: usize, stream: sys::CUstream) -> Result<Arc<CudaStream>> {
    check_exists(ordinal)?;
    // SAFETY: passed on to the caller.
    let context = unsafe { context_of(ordinal, stream) }.during("finding the stream's context", ordinal)?;
    let context = context.ok_or_else(|| Error::DeviceMismatch {
        expected: "the stream's GPU".into(),
        found: format!("cuda:{ordinal}"),
    })?;
    // SAFETY: the stream is of this context, and the caller keeps both alive.
    Ok(unsafe { context.wrap_borrowed_stream(stream) })
}

/// `None` for a stream of another GPU.
///
/// # Safety
/// The stream must be alive.
unsafe fn context_of(ordinal: usize, stream: sys::CUstream) -> Result<Option<Arc<CudaContext>>, DriverError> {
    let gpu = result::device::get(ordinal as i32)?;
    // SAFETY: each context is the stream's, the thread's or a retained one, and each call writes one handle.
    unsafe {
        if stream.addr() > PER_THREAD_STREAM {
            let mut context = std::ptr::null_mut();
            sys::cuStreamGetCtx(stream, &mut context).result()?;
            return wrapper(context, ordinal, gpu);
        }
        match result::ctx::get_current()?.map(|current| wrapper(current, ordinal, gpu)).transpose()?.flatten() {
            Some(current) => Ok(Some(current)),
            // It is never released, as in the CUDA runtime.
            None => wrapper(result::primary_ctx::retain(gpu)?, ordinal, gpu),
        }
    }
}

/// `None` for a context of another GPU.
///
/// # Safety
/// The context must be alive.
unsafe fn wrapper(
    context: sys::CUcontext,
    ordinal: usize,
    gpu: sys::CUdevice,
) -> Result<Option<Arc<CudaContext>>, DriverError> {
    // SAFETY: passed on to the caller.
    let (_current, mut found) = (unsafe { Current::push(context) }?, 0);
    // SAFETY: the call writes one handle.
    unsafe { sys::cuCtxGetDevice(&mut found) }.result()?;
    if found != gpu {
        return Ok(None);
    }
    let mut wrappers = unpoisoned(WRAPPERS.lock());
    if let Some(known) = wrappers.iter().find(|known| (known.cu_ctx(), known.cu_device()) == (context, gpu)) {
        return Ok(Some(known.clone()));
    }
    // SAFETY: the context is of this GPU and is current, so cudarc binds nothing. The wrapper is never dropped.
    wrappers.push(unsafe { CudaContext::from_raw_context(ordinal, gpu, context) }?);
    Ok(wrappers.last().cloned())
}
