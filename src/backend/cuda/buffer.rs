//! Device memory that tensors own.

use super::address::{Address, Turn};
use super::capture;
use super::current::{Current, check_earlier_calls};
use super::driver::{During, active_capture};
use super::pool::Pool;
use super::stream::SharedStream;
use crate::backend::{Buffer, Memory, Place};
use crate::dtype::Element;
use crate::error::{Error, Result};
use cudarc::driver::{CudaSlice, CudaStream, DriverError, result, sys};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// All its use is ordered through its own stream.
pub(crate) struct DeviceBuffer<T: Element> {
    pointer: sys::CUdeviceptr,
    len: usize,
    /// `None` once the memory is someone else's.
    owner: Option<Owner<T>>,
    /// The graph capture during which it was made. That graph frees it too, if it is dropped in time.
    capture: Option<u64>,
    stream: SharedStream,
}

enum Owner<T> {
    /// The stream-ordered allocator, with the pool if it is this crate's.
    Stream(Option<&'static Pool>),
    /// `cuMemAlloc`, whose free waits for all work on the GPU.
    Context,
    /// Kept whole, so that it can be handed back.
    Cudarc(CudaSlice<T>),
}

impl<T: Element> DeviceBuffer<T> {
    /// The contents are arbitrary. During a capture, the memory is the graph's.
    pub fn allocate(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        if !stream.context().has_async_alloc() {
            return Self::allocate_unordered(stream, len);
        }
        Self::allocate_by(stream, len, "cuMemAllocAsync", |bytes, is_capturing| {
            let pool = if is_capturing || bytes == 0 { None } else { Pool::for_results(stream.context())? };
            let pointer = match pool {
                Some(pool) => pool.allocate(stream, bytes)?,
                // SAFETY: the stream is alive. Only kernels and copies read device memory, and they accept any bits.
                None => unsafe { result::malloc_async(stream.cu_stream(), bytes) }?,
            };
            Ok((pointer, Owner::Stream(pool)))
        })
    }

    /// Memory that any stream can use with no ordering, because freeing it waits for them all.
    pub fn allocate_unordered(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        Self::allocate_by(stream, len, "cuMemAlloc", |bytes, is_capturing| match is_capturing {
            true => Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)),
            // SAFETY: only kernels and copies read device memory, and they accept any bits.
            false => Ok((unsafe { result::malloc_sync(bytes.max(1)) }?, Owner::Context)),
        })
    }

    /// As `allocate`, but during a capture too the memory is there at once, and stays until it is dropped.
    pub fn allocate_outside_graph(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        if !Turn::on(stream).is_capturing()? {
            return Self::allocate(stream, len);
        }
        // SAFETY: only kernels and copies read device memory, and they accept any bits.
        let allocate = |bytes: usize, _| Ok((unsafe { result::malloc_sync(bytes.max(1)) }?, Owner::Context));
        let mut buffer = Self::allocate_by(stream, len, "cuMemAlloc", allocate)?;
        buffer.capture = None;
        Ok(buffer)
    }

    pub(super) fn allocate_from(pool: &'static Pool, stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        let allocate = |bytes, _| Ok((pool.allocate(stream, bytes)?, Owner::Stream(Some(pool))));
        Self::allocate_by(stream, len, "cuMemAllocFromPoolAsync", allocate)
    }

    fn allocate_by(
        stream: &Arc<CudaStream>,
        len: usize,
        call: &'static str,
        allocate: impl FnOnce(usize, bool) -> Result<(sys::CUdeviceptr, Owner<T>), DriverError>,
    ) -> Result<Self> {
        let (context, bytes) = (stream.context(), len * size_of::<T>());
        check_earlier_calls(context)?;
        let _current = Current::relaxed(context)?;
        let is_capturing = capture::is_capturing(stream).during("cuStreamIsCapturing", context.ordinal())?;
        if !is_capturing {
            capture::sweep(|other| other == &**stream);
        }
        let (pointer, owner) = allocate(bytes, is_capturing).allocating(call, context.ordinal(), bytes)?;
        let capture = is_capturing.then(|| capture_id(stream)).flatten();
        Ok(Self { pointer, len, owner: Some(owner), capture, stream: SharedStream::new(stream) })
    }

    /// Makes the slice's own stream wait for its earlier uses on others. On failure, gives it back.
    pub fn adopt(mut slice: CudaSlice<T>) -> Result<Self, (Error, Box<CudaSlice<T>>)> {
        let stream = SharedStream::new(slice.stream());
        let mut locate = || {
            let _current = Current::enter(stream.context())?;
            let memory = Turn::on(&stream).borrow_mut(slice.as_view_mut())?;
            Ok((memory.place.address() as sys::CUdeviceptr, capture_id(&stream)))
        };
        match locate() {
            Ok((pointer, capture)) => {
                Ok(Self { pointer, len: slice.len(), owner: Some(Owner::Cudarc(slice)), capture, stream })
            }
            Err(error) => Err((error, Box::new(slice))),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn stream(&self) -> &CudaStream {
        &self.stream
    }

    pub(super) fn pointer(&self) -> sys::CUdeviceptr {
        self.pointer
    }

    /// Hands the memory to cudarc, as written by the stream's queued work. On failure, the buffer still has it.
    pub fn take_slice(&mut self) -> Result<CudaSlice<T>> {
        let (stream, context) = (&self.stream, self.stream.context());
        let _current = Current::relaxed(context)?;
        check_earlier_calls(context)?;
        let mut slice = match self.owner.take() {
            Some(Owner::Cudarc(slice)) => slice,
            owner => {
                // SAFETY: the pointer is to `len` elements, which cudarc can free in either way.
                let wrap = || unsafe { stream.upgrade_device_ptr(self.pointer, self.len) };
                // cudarc unwraps the result of creating the slice's events.
                let Ok(slice) = catch_unwind(AssertUnwindSafe(wrap)) else {
                    self.owner = owner;
                    let message = "cudarc could not create a buffer's events".into();
                    return Err(Error::Driver {
                        device: format!("cuda:{}", context.ordinal()),
                        call: "cuEventCreate",
                        message,
                    });
                };
                if let Some(Owner::Stream(Some(pool))) = owner {
                    context.record_err(pool.discount(self.len * size_of::<T>()));
                }
                slice
            }
        };
        let turn = Turn::on(stream);
        match turn.borrow_mut(slice.as_view_mut()).and_then(|memory| turn.in_order(&[memory], || Ok(()))) {
            Ok(()) => Ok(slice),
            Err(error) => {
                self.owner = Some(Owner::Cudarc(slice));
                Err(error)
            }
        }
    }

    fn free(&mut self) -> Result<(), DriverError> {
        let (stream, _current) = (&self.stream, Current::try_relaxed(self.stream.context())?);
        // A graph can free only what it allocated, and may use the rest whenever it is launched.
        if capture::is_in_the_way(stream) && (self.capture.is_none() || self.capture != capture_id(stream)) {
            capture::park(stream, Self { owner: self.owner.take(), stream: stream.clone(), ..*self });
            return Ok(());
        }
        match self.owner.take() {
            Some(Owner::Stream(pool)) => {
                // SAFETY: the memory is owned, and every use of it comes before this on the stream.
                unsafe { result::free_async(self.pointer, stream.cu_stream()) }?;
                pool.map_or(Ok(()), |pool| pool.discount(self.len * size_of::<T>()))
            }
            // SAFETY: the memory is owned, and the stream's uses of it are over. The call waits for any others.
            Some(Owner::Context) => unsafe {
                result::stream::synchronize(stream.cu_stream()).and_then(|()| result::free_sync(self.pointer))
            },
            Some(Owner::Cudarc(_)) | None => Ok(()),
        }
    }
}

fn capture_id(stream: &CudaStream) -> Option<u64> {
    active_capture(stream).map(|capture| capture.id)
}

impl<T: Element> Buffer for DeviceBuffer<T> {
    fn memory(&self) -> Memory<'_> {
        let address = Address { pointer: self.pointer, stream: &self.stream, event: None };
        Memory { place: Place::Cuda(address), bytes: self.len * size_of::<T>() }
    }
}

impl<T: Element> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        if self.owner.is_some() {
            let freed = self.free();
            // Still there if the context could not be made current, and then freeing would use another's stream.
            std::mem::forget(self.owner.take());
            self.stream.context().record_err(freed);
        }
    }
}
