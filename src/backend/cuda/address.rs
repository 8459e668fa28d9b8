//! Device memory, with what is needed to order work on it.

use super::current::{Current, check_earlier_calls};
use super::driver::During;
use super::{capture, stream::join};
use crate::backend::{Memory, Place};
use crate::error::{Error, Result};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, CudaView, CudaViewMut, DevicePtr, DeviceSlice};
use cudarc::driver::{DriverError, SyncOnDrop, sys};
use std::{cell::Cell, mem::ManuallyDrop, sync::Arc};

#[derive(Clone, Copy)]
pub(crate) struct Address<'a> {
    pub pointer: sys::CUdeviceptr,
    /// The stream on which the memory is ready to use, and which must wait for any use elsewhere.
    pub stream: &'a Arc<CudaStream>,
    /// For a caller's buffer: cudarc's event, to be recorded after each use.
    pub event: Option<&'a CudaEvent>,
}

impl<'a> Address<'a> {
    pub fn of(memory: &Memory<'a>) -> Option<Self> {
        if let Place::Cuda(address) = memory.place { Some(address) } else { None }
    }

    /// The first byte, if work on this very stream can use the memory with no ordering.
    #[inline(always)]
    pub fn if_ready(memory: &Memory<'a>, stream: &Arc<CudaStream>) -> Option<sys::CUdeviceptr> {
        match memory.place {
            Place::Cuda(Address { pointer, stream: home, event: None }) if Arc::ptr_eq(home, stream) => Some(pointer),
            _ => None,
        }
    }
}

/// One call's use of a stream. It asks the driver at most once whether that is capturing a graph.
pub(crate) struct Turn<'a> {
    pub stream: &'a Arc<CudaStream>,
    is_capturing: Cell<Option<bool>>,
}

impl<'a> Turn<'a> {
    pub fn on(stream: &'a Arc<CudaStream>) -> Self {
        Self { stream, is_capturing: Cell::new(None) }
    }

    /// Borrows a caller's buffer, and makes the stream wait for the writes that cudarc has seen.
    #[inline]
    pub fn borrow<T>(&self, view: CudaView<'a, T>) -> Result<Memory<'a>> {
        if let Some(pointer) = self.pointer_if_ready(&view) {
            return Ok(self.as_ready(view.num_bytes(), pointer));
        }
        let (bytes, unordered) = (view.num_bytes(), self.pointer_in_capture(&view)?);
        // SAFETY: the view is of a buffer that is borrowed for `'a`.
        self.borrowed(bytes, unsafe { home_of(&view) }, unordered, || view.view_ptr(self.stream))
    }

    /// As `borrow`, waiting for reads too.
    #[inline]
    pub fn borrow_mut<T>(&self, view: CudaViewMut<'a, T>) -> Result<Memory<'a>> {
        if let Some(pointer) = self.pointer_if_ready(&view.as_view()) {
            return Ok(self.as_ready(view.num_bytes(), pointer));
        }
        let (bytes, unordered) = (view.num_bytes(), self.pointer_in_capture(&view.as_view())?);
        // SAFETY: the view is of a buffer that is borrowed for `'a`.
        self.borrowed(bytes, unsafe { home_of(&view.as_view()) }, unordered, || view.view_ptr_mut(self.stream))
    }

    /// The buffer's address, if it is of this very stream and cudarc records no events for it.
    #[inline]
    pub fn pointer_if_ready<T>(&self, view: &CudaView<'_, T>) -> Option<sys::CUdeviceptr> {
        if !Arc::ptr_eq(view.stream(), self.stream) || self.stream.context().is_managing_stream_synchronization() {
            return None;
        }
        let (pointer, guard) = view.device_ptr(self.stream);
        // It only borrows, and has nothing to record.
        std::mem::forget(guard);
        Some(pointer)
    }

    #[inline]
    fn as_ready(&self, bytes: usize, pointer: sys::CUdeviceptr) -> Memory<'a> {
        Memory { place: Place::Cuda(Address { pointer, stream: self.stream, event: None }), bytes }
    }

    fn borrowed(
        &self,
        bytes: usize,
        home: &'a Arc<CudaStream>,
        unordered: Option<sys::CUdeviceptr>,
        wait: impl FnOnce() -> (sys::CUdeviceptr, SyncOnDrop<'a>),
    ) -> Result<Memory<'a>> {
        let _current = Current::enter(self.stream.context())?;
        let (pointer, mut guard) = unordered.map_or_else(wait, |pointer| (pointer, SyncOnDrop::Record(None)));
        // The guard would record its event now, before the work is queued.
        let event =
            if let SyncOnDrop::Record(target) = &mut guard { target.take().map(|(event, _)| event) } else { None };
        check_earlier_calls(self.stream.context())?;
        // A wrapper that knows of one stream takes all work to be on it. With tracking off, ordering is the caller's.
        let is_on_one_stream = home.context().is_event_tracking() && !home.context().is_in_multi_stream_mode();
        let stream = if is_on_one_stream { home } else { self.stream };
        Ok(Memory { place: Place::Cuda(Address { pointer, stream, event }), bytes })
    }

    /// Checks the buffer's context. During graph capture, also gives its address without touching cudarc's events,
    /// because waiting for one that was recorded outside the capture would invalidate it.
    fn pointer_in_capture<T>(&self, view: &CudaView<'_, T>) -> Result<Option<sys::CUdeviceptr>> {
        let (own, wanted) = (view.stream().context(), self.stream.context());
        if own != wanted {
            let which = if own.ordinal() == wanted.ordinal() { "another context of " } else { "" };
            let (expected, found) = (format!("cuda:{}", wanted.ordinal()), format!("{which}cuda:{}", own.ordinal()));
            return Err(Error::DeviceMismatch { expected, found });
        }
        if !(own.is_managing_stream_synchronization() && self.is_capturing()?) {
            return Ok(None);
        }
        pointer_without_waiting(view, self.stream).map(Some).during("locating a buffer during capture", own.ordinal())
    }

    pub fn is_capturing(&self) -> Result<bool> {
        if let Some(known) = self.is_capturing.get() {
            return Ok(known);
        }
        let (context, _current) = (self.stream.context(), Current::enter(self.stream.context())?);
        let is_capturing = capture::is_capturing(self.stream).during("cuStreamIsCapturing", context.ordinal())?;
        self.is_capturing.set(Some(is_capturing));
        Ok(is_capturing)
    }

    /// Runs `work`, which queues something on the stream, after earlier uses of the memory and before later ones.
    /// The stream's context is current meanwhile.
    pub fn in_order<T>(&self, memory: &[Memory<'_>], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (stream, ordinal) = (self.stream, self.stream.context().ordinal());
        let _current = Current::enter(stream.context())?;
        let addresses = || memory.iter().filter_map(Address::of);
        let mut elsewhere =
            addresses().map(|address| address.stream).filter(|&home| !Arc::ptr_eq(home, stream) && home != stream);
        let is_tracked = |event: &&CudaEvent| event.context().is_managing_stream_synchronization();
        let mut events = addresses().filter_map(|address| address.event).filter(is_tracked);
        // A graph is ordered by the stream that it is launched on, not by what was pending when it was captured.
        if (events.clone().next().is_none() && elsewhere.clone().next().is_none()) || self.is_capturing()? {
            return work();
        }
        elsewhere.clone().try_for_each(|home| join(stream, home)).during("cuStreamWaitEvent", ordinal)?;
        let result = work();
        let ordered = elsewhere
            .try_for_each(|home| join(home, stream))
            .and_then(|()| events.try_for_each(|event| event.record(stream)));
        // If the events fail, only waiting now keeps the memory from being freed or overwritten too early.
        ordered.inspect_err(|_| _ = stream.synchronize()).during("cuEventRecord", ordinal).and(result)
    }
}

/// The stream of the buffer that a view is of, which cudarc lends only for as long as the view itself.
///
/// # Safety
/// The buffer must be borrowed for `'a`.
unsafe fn home_of<'a, T>(view: &CudaView<'_, T>) -> &'a Arc<CudaStream> {
    const { assert!(!std::mem::needs_drop::<CudaView<'_, T>>()) };
    // SAFETY: a view has no destructor, so it owns no `Arc`, and this is the buffer's.
    unsafe { &*std::ptr::from_ref(view.stream()) }
}

/// cudarc's accessors for the address also make a stream wait for the buffer's events, unless the stream's wrapper holds
/// an error. So this asks through a wrapper of its own that holds one. Were cudarc to wait anyway, the address would
/// still be right, and the driver would refuse the wait.
fn pointer_without_waiting<T>(view: &CudaView<'_, T>, stream: &CudaStream) -> Result<sys::CUdeviceptr, DriverError> {
    const HELD: DriverError = DriverError(sys::CUresult::CUDA_ERROR_NOT_READY);
    let (context, _current) = (stream.context(), Current::try_enter(stream.context())?);
    // SAFETY: the context outlives the wrapper, which is never dropped and so never destroys it.
    let wrapper = ManuallyDrop::new(unsafe {
        CudaContext::from_raw_context(context.ordinal(), context.cu_device(), context.cu_ctx())
    }?);
    wrapper.record_err::<()>(Err(HELD));
    // SAFETY: the stream outlives this statement, and is of that context.
    let pointer = view.device_ptr(&*unsafe { wrapper.wrap_borrowed_stream(stream.cu_stream()) }).0;
    let outcome = wrapper.check_err();
    std::mem::forget(Arc::into_inner(ManuallyDrop::into_inner(wrapper)));
    outcome.or_else(|error| if error == HELD { Ok(()) } else { Err(error) }).map(|()| pointer)
}
