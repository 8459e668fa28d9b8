//! Tensors from and to CUDA memory that others own.

use crate::backend::cuda::{Address, Cuda, DeviceBuffer, PinnedBuffer, bind_if_none, borrow_stream};
use crate::backend::{Memory, Place};
use crate::dtype::Element;
use crate::error::{Error, Result};
use crate::interop::Rejected;
use crate::layout::{Layout, Order};
use crate::program::Kernel;
use crate::tensor::kind::Kind;
use crate::tensor::{Device, Elementwise, Raw, Storage, Tensor, TensorView, TensorViewMut};
use cudarc::driver::{CudaSlice, CudaStream, sys::CUdeviceptr, sys::CUstream};
use std::{any::Any, sync::Arc};

impl Device {
    /// Another library's stream on this GPU, in the context that made it.
    ///
    /// A default stream, such as null, is the current context's if that is on this GPU. Otherwise it is the primary
    /// context's, which then stays retained.
    ///
    /// # Safety
    /// The stream and its context must outlive the device, and every tensor and launch on it.
    pub unsafe fn from_raw_stream(gpu: usize, stream: CUstream) -> Result<Self> {
        // SAFETY: passed on to the caller.
        Ok(Self::new(Cuda::on(&unsafe { borrow_stream(gpu, stream) }?)))
    }

    /// The stream on which a CUDA device queues its work.
    pub fn cuda_stream(&self) -> Option<&Arc<CudaStream>> {
        self.backend_as::<Cuda>().map(|cuda| &*cuda.stream)
    }

    /// The same device and stream, on which castiron's kernels use programmatic dependent launch: each may start while
    /// the kernel before it is finishing, waits for that before it touches memory, and lets the next one start early too.
    ///
    /// Results are the same. Such kernels are compiled apart, so prepare and bind on the device that this returns. It
    /// changes nothing below sm_90, with a driver older than 12.3, on other back ends, or for kernels built by `nvcc`.
    #[must_use]
    pub fn with_dependent_launch(&self) -> Self {
        self.cuda_stream()
            .map_or_else(|| self.clone(), |stream| Self::new(Cuda { is_dependent: true, ..Cuda::on(stream) }))
    }
}

impl<T: Element> Tensor<T> {
    /// Takes a cudarc buffer, without a copy, as a row-major tensor on the buffer's stream.
    pub fn from_cuda_slice(slice: CudaSlice<T>, shape: impl AsRef<[usize]>) -> Result<Self, Rejected<CudaSlice<T>>> {
        let layout = match Layout::filling(shape.as_ref(), slice.len()) {
            Ok(layout) => layout,
            Err(error) => return Err(Rejected { error, value: Box::new(slice) }),
        };
        let device = Device::new(Cuda::on(slice.stream()));
        let buffer = DeviceBuffer::adopt(slice).map_err(|(error, value)| Rejected { error, value })?;
        Ok(Self::from_raw(Raw::new(
            Storage::Owned(Arc::new(buffer)),
            device,
            T::DTYPE,
            8 * size_of::<T>() as u32,
            layout,
        )))
    }

    /// Gives up the buffer without a copy. The tensor must be its only user and fill it in row-major order.
    ///
    /// cudarc orders its use on any stream after the work that wrote it. For packed 4-bit elements, take the [`bytes`](Self::bytes).
    pub fn into_cuda_slice(self) -> Result<CudaSlice<T>, Rejected<Self>> {
        let refuse = |reason, tensor| {
            Err(Rejected { error: Error::Storage { action: "take the CUDA buffer", reason }, value: Box::new(tensor) })
        };
        let Some(Storage::Owned(buffer)) = self.raw.shared().map(|raw| raw.storage) else {
            return refuse("it is borrowed", self);
        };
        let Ok(mut buffer) = (buffer as Arc<dyn Any + Send + Sync>).downcast::<DeviceBuffer<T>>() else {
            return refuse("the tensor's memory is not a `CudaSlice` of its element type", self);
        };
        if buffer.len() != self.len() || self.raw.layout.is_in(Order::RowMajor) != Ok(true) {
            return refuse("the tensor is a view that does not fill it in row-major order", self);
        }
        let Raw { storage, device, dtype, bits, layout, .. } = self.raw;
        drop(storage);
        let taken = Arc::get_mut(&mut buffer)
            .map(|buffer| bind_if_none(buffer.stream().context()).and_then(|()| buffer.take_slice()));
        let tensor = || Self::from_raw(Raw::new(Storage::Owned(buffer), device, dtype, bits, layout));
        match taken {
            Some(taken) => taken.map_err(|error| Rejected { error, value: Box::new(tensor()) }),
            None => refuse("another tensor or an expression shares it", tensor()),
        }
    }
}

fn over_pointer<'a, T: Element>(stream: &'a Arc<CudaStream>, pointer: CUdeviceptr, shape: &[usize]) -> Result<Raw<'a>> {
    let layout = Layout::row_major(shape)?;
    let Some(bytes) =
        layout.len().checked_mul(size_of::<T>()).filter(|_| pointer.is_multiple_of(size_of::<T>() as u64))
    else {
        return Err(Error::Storage {
            action: "view the device pointer",
            reason: "it is misaligned, or the size overflows",
        });
    };
    let memory = Memory { place: Place::Cuda(Address { pointer, stream, event: None }), bytes };
    Raw::over(Storage::Borrowed(memory), Device::new(Cuda::on(stream)), T::DTYPE, shape)
}

impl<'a, T: Element> TensorView<'a, T> {
    /// Views row-major device memory from any library. For a raw stream, see [`Device::from_raw_stream`].
    ///
    /// # Safety
    /// The pointer must be to that many elements in the stream's context, ready on that stream. They must stay
    /// allocated and unchanged for `'a`, and until the work queued on them is done.
    pub unsafe fn from_device_ptr(
        stream: &'a Arc<CudaStream>,
        pointer: CUdeviceptr,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        over_pointer::<T>(stream, pointer, shape.as_ref()).map(Self::from_raw)
    }
}

impl<'a, T: Element> TensorViewMut<'a, T> {
    /// [`TensorView::from_device_ptr`] for a destination.
    ///
    /// # Safety
    /// As there, and nothing else may read the elements in that time either.
    pub unsafe fn from_device_ptr(
        stream: &'a Arc<CudaStream>,
        pointer: CUdeviceptr,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { Self::from_raw(over_pointer::<T>(stream, pointer, shape.as_ref())?) })
    }
}

impl<T: Kind> TensorView<'_, T> {
    /// The address of the byte that holds the first element, for other libraries' kernels on the device's
    /// [stream](Device::cuda_stream). `None` if the tensor is not on a CUDA device.
    pub fn device_ptr(&self) -> Option<CUdeviceptr> {
        let start = if self.is_empty() { 0 } else { self.raw.byte_of(self.offset()) };
        Address::of(&self.raw.memory()).map(|address| address.pointer + start as u64)
    }

    /// A CPU copy in page-locked memory, which [`to_device`](Self::to_device) then sends without waiting or staging.
    ///
    /// Writing to it or dropping it waits for those transfers. `gpu` may be any CUDA device.
    pub fn pinned(&self, gpu: &Device) -> Result<Tensor<T>> {
        let stream = gpu
            .cuda_stream()
            .ok_or_else(|| Error::Unsupported { device: gpu.to_string(), what: "pinned memory".into() })?;
        let (dtype, kernel) = (self.dtype(), Kernel::copy(self.dtype()));
        let pass = Elementwise::copy(&kernel, self.raw.clone());
        let buffer = PinnedBuffer::allocate(stream, dtype.bytes_for(self.len()).unwrap_or(usize::MAX))?;
        let layout = pass.result_layout(Order::Keep)?;
        let raw = Raw::new(Storage::Owned(Arc::new(buffer)), Device::cpu(), dtype, dtype.packed_bits(), layout);
        // SAFETY: the buffer is new.
        unsafe { pass.deliver(&raw)? };
        Ok(Tensor::from_raw(raw))
    }
}
