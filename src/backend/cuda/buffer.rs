//! Device memory and pinned host memory that tensors own.

use super::address::{Address, Turn};
use super::driver::During;
use crate::backend::{Buffer, Memory, Place, unpoisoned};
use crate::dtype::Element;
use crate::error::Result;
use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtrMut, result, sys};
use std::sync::{Arc, Mutex};

/// A cudarc buffer, kept whole so that it can be handed back. All its use is ordered through its own stream.
pub(crate) struct DeviceBuffer<T> {
    slice: CudaSlice<T>,
    pointer: sys::CUdeviceptr,
}

impl<T: Element> DeviceBuffer<T> {
    /// The contents are arbitrary.
    pub fn allocate(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        // SAFETY: only kernels and copies read device memory, and they accept any bits.
        let slice = unsafe { stream.alloc(len) };
        let mut slice = slice.allocating("cuMemAllocAsync", stream.context().ordinal(), len * size_of::<T>())?;
        Self::locate(&mut slice).map(|pointer| Self::new(slice, pointer))
    }

    /// The slice's address, after making its own stream wait for its earlier uses on others.
    pub fn locate(slice: &mut CudaSlice<T>) -> Result<sys::CUdeviceptr> {
        let stream = slice.stream().clone();
        let address = Address::of(&Turn::on(&stream).borrow_mut(slice.as_view_mut())?);
        stream.context().check_err().during("cuStreamWaitEvent", stream.context().ordinal())?;
        Ok(address.map_or(0, |address| address.pointer))
    }

    /// `pointer` must come from `locate`.
    pub fn new(slice: CudaSlice<T>, pointer: sys::CUdeviceptr) -> Self {
        Self { slice, pointer }
    }

    pub fn len(&self) -> usize {
        self.slice.len()
    }

    pub fn into_slice(mut self) -> CudaSlice<T> {
        // Dropping the guard tells cudarc that the stream has written the buffer.
        let stream = self.slice.stream().clone();
        drop(self.slice.device_ptr_mut(&stream));
        self.slice
    }
}

impl<T: Element> Buffer for DeviceBuffer<T> {
    fn memory(&self) -> Memory<'_> {
        let address = Address { pointer: self.pointer, stream: self.slice.stream(), event: None };
        Memory { place: Place::Cuda(address), bytes: self.slice.num_bytes() }
    }
}

/// Page-locked host memory, which every GPU can read while the host goes on.
pub(crate) struct PinnedBuffer {
    start: *mut u8,
    bytes: usize,
    context: Arc<CudaContext>,
    /// One for each copy that may still be reading.
    readers: Mutex<Vec<CudaEvent>>,
}

// SAFETY: it owns its memory, as a `Vec` does.
unsafe impl Send for PinnedBuffer {}
// SAFETY: as above.
unsafe impl Sync for PinnedBuffer {}

impl PinnedBuffer {
    /// Zeroed.
    pub fn allocate(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        context.bind_to_thread().during("cuCtxSetCurrent", context.ordinal())?;
        // SAFETY: the memory is zeroed before any read.
        let start = unsafe {
            let start = result::malloc_host(bytes.max(1), sys::CU_MEMHOSTALLOC_PORTABLE);
            let start = start.allocating("cuMemHostAlloc", context.ordinal(), bytes)?.cast::<u8>();
            start.write_bytes(0, bytes);
            start
        };
        Ok(Self { start, bytes, context: context.clone(), readers: Mutex::default() })
    }

    /// Notes that a copy from this memory has been queued on `stream`.
    pub(super) fn add_reader(&self, stream: &CudaStream) -> Result<()> {
        // Without the event, only waiting now keeps the memory from changing under the copy.
        let event = stream.record_event(None).inspect_err(|_| _ = stream.synchronize());
        let mut readers = unpoisoned(self.readers.lock());
        readers.retain(|reader| !reader.is_complete());
        readers.push(event.during("cuEventRecord", stream.context().ordinal())?);
        Ok(())
    }
}

impl Buffer for PinnedBuffer {
    fn memory(&self) -> Memory<'_> {
        Memory { place: Place::Host(self.start, Some(self)), bytes: self.bytes }
    }

    fn claim_for_writing(&self) -> Result<()> {
        let mut readers = unpoisoned(self.readers.lock());
        readers.iter().try_for_each(CudaEvent::synchronize).during("cuEventSynchronize", self.context.ordinal())?;
        readers.clear();
        Ok(())
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // The first try may only report an error that cudarc put off. If the second fails too, leaking is the safe way out.
        let freed = self.claim_for_writing().or_else(|_| self.claim_for_writing()).and_then(|()| {
            self.context.record_err(self.context.bind_to_thread());
            // SAFETY: it is owned, and no copy reads it any more.
            unsafe { result::free_host(self.start.cast()) }.during("cuMemFreeHost", self.context.ordinal())
        });
        if let Err(error) = freed {
            log::warn!("could not free pinned memory: {error}");
        }
    }
}
