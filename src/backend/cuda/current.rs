//! The calling thread's current context and capture mode, which belong to the caller and are always put back.

use super::driver::During;
use crate::error::Result;
use cudarc::driver::{CudaContext, DriverError, result, sys};
use std::marker::PhantomData;

/// Keeps a context current. cudarc binds a context for good, so each call into cudarc is made under one of these.
///
/// It uses no cudarc call that reports a held-back error, so destructors can use it.
#[must_use]
pub(crate) struct Current {
    is_pushed: bool,
    callers_mode: Option<sys::CUstreamCaptureMode>,
    thread: PhantomData<*const ()>,
}

impl Current {
    #[inline(always)]
    pub fn enter(context: &CudaContext) -> Result<Self> {
        Self::try_enter(context).during("making the context current", context.ordinal())
    }

    /// Also allows allocating, freeing and waiting, which would otherwise break a capture on any stream.
    pub fn relaxed(context: &CudaContext) -> Result<Self> {
        Self::try_relaxed(context).during("making the context current", context.ordinal())
    }

    #[inline(always)]
    pub(super) fn try_enter(context: &CudaContext) -> Result<Self, DriverError> {
        // SAFETY: the wrapper keeps its context alive.
        unsafe { Self::push(context.cu_ctx()) }
    }

    pub(super) fn try_relaxed(context: &CudaContext) -> Result<Self, DriverError> {
        Self::try_enter(context)?.relax()
    }

    /// # Safety
    /// The context must be alive.
    #[inline(always)]
    pub(super) unsafe fn push(context: sys::CUcontext) -> Result<Self, DriverError> {
        let is_pushed = result::ctx::get_current()? != Some(context);
        if is_pushed {
            // SAFETY: the caller vouches for the handle.
            unsafe { sys::cuCtxPushCurrent_v2(context) }.result()?;
        }
        Ok(Self { is_pushed, callers_mode: None, thread: PhantomData })
    }

    pub(super) fn relax(mut self) -> Result<Self, DriverError> {
        self.callers_mode = Some(exchange_mode(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?);
        Ok(self)
    }

    fn restore(&self) {
        let mut restored = self.callers_mode.map_or(Ok(()), |mode| exchange_mode(mode).map(drop));
        if self.is_pushed {
            // SAFETY: the call writes one handle.
            restored = restored.and(unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) }.result());
        }
        if let Err(error) = restored {
            log::warn!("could not restore the thread's CUDA state: {error}");
        }
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.is_pushed || self.callers_mode.is_some() {
            self.restore();
        }
    }
}

fn exchange_mode(mut mode: sys::CUstreamCaptureMode) -> Result<sys::CUstreamCaptureMode, DriverError> {
    // SAFETY: the call reads and writes one mode.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().map(|()| mode)
}

/// Reports an error that cudarc held back, from a destructor of its own or of this crate's.
#[inline]
pub(super) fn check_earlier_calls(context: &CudaContext) -> Result<()> {
    context.check_err().during("an earlier call", context.ordinal())
}

/// A wrapper with one stream frees a buffer in whichever context is current. So a call that gives the caller such a
/// buffer binds its context, as cudarc's own `alloc` does, but only on a thread that has none.
pub(crate) fn bind_if_none(context: &CudaContext) -> Result<()> {
    let bind = || match context.is_managing_stream_synchronization() || result::ctx::get_current()?.is_some() {
        true => Ok(()),
        false => context.bind_to_thread(),
    };
    bind().during("making the context current", context.ordinal())
}
