//! Device memory, with what is needed to order work on it.

use super::driver::During;
use crate::backend::{Memory, Place};
use crate::error::{Error, Result};
use cudarc::driver::{CudaEvent, CudaStream, CudaView, CudaViewMut, DeviceSlice, SyncOnDrop, result, sys};
use std::{cell::Cell, fmt, sync::Arc};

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
    pub fn borrow<T>(&self, view: CudaView<'a, T>) -> Result<Memory<'a>> {
        let (bytes, unordered) = (view.num_bytes(), self.pointer_in_capture(&view)?);
        let located =
            unordered.map_or_else(|| view.view_ptr(self.stream), |pointer| (pointer, SyncOnDrop::Record(None)));
        Ok(borrowed(bytes, self.stream, located))
    }

    /// As `borrow`, waiting for reads too.
    pub fn borrow_mut<T>(&self, view: CudaViewMut<'a, T>) -> Result<Memory<'a>> {
        let (bytes, unordered) = (view.num_bytes(), self.pointer_in_capture(&view.as_view())?);
        let located =
            unordered.map_or_else(|| view.view_ptr_mut(self.stream), |pointer| (pointer, SyncOnDrop::Record(None)));
        Ok(borrowed(bytes, self.stream, located))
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
        Ok(if own.is_managing_stream_synchronization() && self.is_capturing()? { printed_pointer(view) } else { None })
    }

    pub fn is_capturing(&self) -> Result<bool> {
        // The default stream cannot capture.
        if let Some(known) = self.is_capturing.get().or(self.stream.cu_stream().is_null().then_some(false)) {
            return Ok(known);
        }
        let (context, stream) = (self.stream.context(), self.stream.cu_stream());
        context.bind_to_thread().during("binding the context, or an earlier call,", context.ordinal())?;
        // SAFETY: the stream is alive.
        let status =
            unsafe { result::stream::is_capturing(stream) }.during("cuStreamIsCapturing", context.ordinal())?;
        let is_capturing = status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        self.is_capturing.set(Some(is_capturing));
        Ok(is_capturing)
    }

    /// Runs `work`, which queues something on the stream, after earlier uses of the memory and before later ones.
    pub fn in_order<T>(&self, memory: &[Memory<'_>], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (stream, ordinal) = (self.stream, self.stream.context().ordinal());
        let addresses = || memory.iter().filter_map(Address::of);
        let mut elsewhere =
            addresses().map(|address| address.stream).filter(|&home| !Arc::ptr_eq(home, stream) && home != stream);
        let is_tracked = |event: &&CudaEvent| event.context().is_managing_stream_synchronization();
        let mut events = addresses().filter_map(|address| address.event).filter(is_tracked);
        // A graph is ordered by the stream that it is launched on, not by what was pending when it was captured.
        if (events.clone().next().is_none() && elsewhere.clone().next().is_none()) || self.is_capturing()? {
            return work();
        }
        elsewhere.clone().try_for_each(|home| stream.join(home)).during("cuStreamWaitEvent", ordinal)?;
        let result = work();
        let ordered = elsewhere
            .try_for_each(|home| home.join(stream))
            .and_then(|()| events.try_for_each(|event| event.record(stream)));
        // If the events fail, only waiting now keeps the memory from being freed or overwritten too early.
        ordered.inspect_err(|_| _ = stream.synchronize()).during("cuEventRecord", ordinal).and(result)
    }
}

fn borrowed<'a>(
    bytes: usize,
    stream: &'a Arc<CudaStream>,
    (pointer, mut guard): (sys::CUdeviceptr, SyncOnDrop<'a>),
) -> Memory<'a> {
    // The guard would record its event now, before the work is queued.
    let event = if let SyncOnDrop::Record(target) = &mut guard { target.take().map(|(event, _)| event) } else { None };
    Memory { place: Place::Cuda(Address { pointer, stream, event }), bytes }
}

/// cudarc's only accessors for the address also wait for events, so this reads it from the `Debug` output.
fn printed_pointer<T>(view: &CudaView<'_, T>) -> Option<sys::CUdeviceptr> {
    /// Stops the printing at the first number after the field's name.
    #[derive(Default)]
    struct Reader {
        is_in_field: bool,
        pointer: Option<sys::CUdeviceptr>,
    }

    impl fmt::Write for Reader {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.pointer = text.parse().ok().filter(|_| self.is_in_field);
            self.is_in_field |= text == "ptr";
            if self.pointer.is_some() { Err(fmt::Error) } else { Ok(()) }
        }
    }

    let mut reader = Reader::default();
    // SAFETY: nothing is read through the view, which has no elements.
    _ = fmt::write(&mut reader, format_args!("{:?}", unsafe { view.transmute::<u8>(0) }?));
    reader.pointer
}
