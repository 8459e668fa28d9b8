//! Device memory, with what is needed to order work on it.

use super::driver::During;
use crate::backend::{Memory, Place};
use crate::error::{Error, Result};
use cudarc::driver::{CudaEvent, CudaStream, CudaView, CudaViewMut, DeviceSlice, SyncOnDrop, result, sys};
use std::{fmt, sync::Arc};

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

/// Borrows a caller's buffer, and makes `stream` wait for the writes that cudarc has seen.
pub(crate) fn borrow<'a, T>(view: CudaView<'a, T>, stream: &'a Arc<CudaStream>) -> Result<Memory<'a>> {
    let (bytes, unordered) = (view.num_bytes(), pointer_in_capture(&view, stream)?);
    Ok(borrowed(
        bytes,
        stream,
        unordered.map_or_else(|| view.view_ptr(stream), |pointer| (pointer, SyncOnDrop::Record(None))),
    ))
}

/// As `borrow`, waiting for reads too.
pub(crate) fn borrow_mut<'a, T>(view: CudaViewMut<'a, T>, stream: &'a Arc<CudaStream>) -> Result<Memory<'a>> {
    let (bytes, unordered) = (view.num_bytes(), pointer_in_capture(&view.as_view(), stream)?);
    Ok(borrowed(
        bytes,
        stream,
        unordered.map_or_else(|| view.view_ptr_mut(stream), |pointer| (pointer, SyncOnDrop::Record(None))),
    ))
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

/// Checks the buffer's context. During graph capture, also gives its address without touching cudarc's events,
/// because waiting for one that was recorded outside the capture would invalidate it.
fn pointer_in_capture<T>(view: &CudaView<'_, T>, stream: &CudaStream) -> Result<Option<sys::CUdeviceptr>> {
    let (own, wanted) = (view.stream().context(), stream.context());
    if own != wanted {
        let found = format!(
            "{}cuda:{}",
            if own.ordinal() == wanted.ordinal() { "another context of " } else { "" },
            own.ordinal()
        );
        return Err(Error::DeviceMismatch { expected: format!("cuda:{}", wanted.ordinal()), found });
    }
    Ok(if own.is_managing_stream_synchronization() && is_capturing(stream)? { printed_pointer(view) } else { None })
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

pub(super) fn is_capturing(stream: &CudaStream) -> Result<bool> {
    // The default stream cannot capture.
    if stream.cu_stream().is_null() {
        return Ok(false);
    }
    let ordinal = stream.context().ordinal();
    stream.context().bind_to_thread().during("binding the context, or an earlier call,", ordinal)?;
    // SAFETY: the stream is alive.
    let status = unsafe { result::stream::is_capturing(stream.cu_stream()) }.during("cuStreamIsCapturing", ordinal)?;
    Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Runs `work`, which queues something on `stream`, after earlier uses of the memory and before later ones.
pub(crate) fn in_order<T>(
    stream: &Arc<CudaStream>,
    memory: &[Memory<'_>],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let ordinal = stream.context().ordinal();
    let addresses = || memory.iter().filter_map(Address::of);
    let mut elsewhere = addresses().map(|address| address.stream).filter(|&home| home != stream);
    let is_tracked = |event: &&CudaEvent| event.context().is_managing_stream_synchronization();
    let mut events = addresses().filter_map(|address| address.event).filter(is_tracked);
    // A graph is ordered by the stream that it is launched on, not by what was pending when it was captured.
    if (elsewhere.clone().next().is_none() && events.clone().next().is_none()) || is_capturing(stream)? {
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
