//! Operations on the caller's own stream and buffers.

use super::buffers::{DeviceData, DeviceDataMut};
use crate::backend::cuda::{self, Cuda, Current, DeviceBuffer, Turn, bind_if_none};
use crate::backend::{Buffer, Job, Memory};
use crate::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::program::{Kernel, Step};
use crate::scalar::{Conversion, Mode, bounds};
use crate::tensor::{Device, Raw, Storage, TensorView, TensorViewMut};
use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut};
use std::sync::Arc;

mod sealed {
    pub trait Sealed {
        fn stream(&self) -> &std::sync::Arc<cudarc::driver::CudaStream>;
    }
}

impl sealed::Sealed for Arc<CudaStream> {
    fn stream(&self) -> &Self {
        self
    }
}

impl StreamExt for Arc<CudaStream> {}

/// Cast and clip on a cudarc stream. Sealed.
///
/// Every call is asynchronous. Once its kernel is compiled, an `_into` or `_in_place` call is one launch, with no
/// allocation, copy or synchronisation, and can be captured in a graph. Buffers hold one element per Rust value.
///
/// ```no_run
/// use castiron::{bf16, cuda::StreamExt, cudarc::driver::{CudaContext, CudaSlice}};
///
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let mut x = stream.clone_htod(&[0.5f32, 7.0])?;
/// let mut y: CudaSlice<bf16> = stream.cast(&x)?;
/// stream.clip_in_place(&mut x, 1.0, 2.0)?;
/// stream.cast_into(&x, &mut y)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait StreamExt: sealed::Sealed {
    /// Rounds each element once, into a new buffer.
    fn cast<D: Element>(&self, src: &impl DeviceData) -> Result<CudaSlice<D>> {
        self.cast_with(src, Mode::new())
    }

    /// [`cast`](Self::cast) with a choice of rounding and overflow.
    fn cast_with<D: Element>(&self, src: &impl DeviceData, mode: Mode) -> Result<CudaSlice<D>> {
        Flat::cast(dtype_of(src), D::DTYPE, mode).run(self.stream(), src)
    }

    /// [`cast`](Self::cast) into a buffer of the same length.
    fn cast_into(&self, src: &impl DeviceData, dst: &mut impl DeviceDataMut) -> Result<()> {
        self.cast_into_with(src, dst, Mode::new())
    }

    /// [`cast_into`](Self::cast_into) with a choice of rounding and overflow.
    fn cast_into_with<S: DeviceData, D: DeviceDataMut>(&self, src: &S, dst: &mut D, mode: Mode) -> Result<()> {
        Flat::cast(S::Element::DTYPE, D::Element::DTYPE, mode).run_into(self.stream(), src, dst)
    }

    /// Casts between two types of one size without a second buffer, and lends the result.
    fn cast_in_place<'a, D: Element>(&self, data: &'a mut impl DeviceDataMut) -> Result<CudaViewMut<'a, D>> {
        self.cast_in_place_with(data, Mode::new())
    }

    /// [`cast_in_place`](Self::cast_in_place) with a choice of rounding and overflow.
    fn cast_in_place_with<'a, D: Element>(
        &self,
        data: &'a mut impl DeviceDataMut,
        mode: Mode,
    ) -> Result<CudaViewMut<'a, D>> {
        let (from, to, len) = (dtype_of(data), D::DTYPE, data.whole().len());
        if from.size() != to.size() {
            return Err(Error::NotInPlace { from, to, reason: "their sizes differ" });
        }
        if from == DType::Bool && to != from {
            return Err(Error::NotInPlace { from, to, reason: "the buffer would be left with invalid `bool`s" });
        }
        Flat::cast(from, to, mode).run_in_place(self.stream(), data)?;
        let mut view = data.whole_mut();
        // SAFETY: the buffer now holds `len` values of `D`. The result refers to the buffer, which is borrowed for
        // `'a`, and not to `view`.
        let cast = unsafe {
            std::mem::transmute::<Option<CudaViewMut<'_, D>>, Option<CudaViewMut<'a, D>>>(view.transmute_mut(len))
        };
        cast.ok_or(Error::NotInPlace { from, to, reason: "their sizes differ" })
    }

    /// Limits each element to a range, as [`clip`](crate::clip) does, into a new buffer.
    fn clip<T: Element>(
        &self,
        src: &impl DeviceData<Element = T>,
        min: impl Into<Option<T>>,
        max: impl Into<Option<T>>,
    ) -> Result<CudaSlice<T>> {
        Flat::clip(min.into(), max.into())?.run(self.stream(), src)
    }

    /// [`clip`](Self::clip) into a buffer of the same length.
    fn clip_into<T: Element>(
        &self,
        src: &impl DeviceData<Element = T>,
        dst: &mut impl DeviceDataMut<Element = T>,
        min: impl Into<Option<T>>,
        max: impl Into<Option<T>>,
    ) -> Result<()> {
        Flat::clip(min.into(), max.into())?.run_into(self.stream(), src, dst)
    }

    /// [`clip`](Self::clip) without a second buffer.
    fn clip_in_place<T: Element>(
        &self,
        data: &mut impl DeviceDataMut<Element = T>,
        min: impl Into<Option<T>>,
        max: impl Into<Option<T>>,
    ) -> Result<()> {
        Flat::clip(min.into(), max.into())?.run_in_place(self.stream(), data)
    }

    /// Compiles this cast now, for every length and alignment and for all streams of the context.
    fn prepare_cast<S: Element, D: Element>(&self, mode: Mode) -> Result<()> {
        Flat::cast(S::DTYPE, D::DTYPE, mode).prepare(&self.device())
    }

    /// Compiles this clip now, for every length, alignment and bound and for all streams of the context.
    fn prepare_clip<T: Element>(&self) -> Result<()> {
        Flat::clip::<T>(None, None)?.prepare(&self.device())
    }

    /// A device whose tensors are allocated, and whose work is queued, on this stream.
    fn device(&self) -> Device {
        Device::new(Cuda::on(self.stream()))
    }

    /// Borrows a buffer as a row-major tensor on this stream, for views and expressions.
    fn view<'a, B: DeviceData>(
        &'a self,
        data: &'a B,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorView<'a, B::Element>> {
        let storage = Storage::Borrowed(Turn::on(self.stream()).borrow(data.whole())?);
        Raw::over(storage, self.device(), B::Element::DTYPE, shape.as_ref()).map(TensorView::from_raw)
    }

    /// Borrows a buffer as a row-major destination on this stream.
    fn view_mut<'a, B: DeviceDataMut>(
        &'a self,
        data: &'a mut B,
        shape: impl AsRef<[usize]>,
    ) -> Result<TensorViewMut<'a, B::Element>> {
        let storage = Storage::Borrowed(Turn::on(self.stream()).borrow_mut(data.whole_mut())?);
        let raw = Raw::over(storage, self.device(), B::Element::DTYPE, shape.as_ref())?;
        // SAFETY: the buffer is borrowed mutably for `'a`.
        Ok(unsafe { TensorViewMut::from_raw(raw) })
    }
}

fn dtype_of<B: DeviceData>(_: &B) -> DType {
    B::Element::DTYPE
}

/// A kernel from one whole buffer to another. It goes straight to the back end, so that nothing is allocated.
struct Flat {
    kernel: Kernel,
    scalars: [u64; 2],
}

impl Flat {
    fn cast(from: DType, to: DType, mode: Mode) -> Self {
        Self {
            kernel: Kernel::cast(from, to, Conversion::new(from, to, mode)),
            scalars: [mode.seed.unwrap_or(0), mode.offset],
        }
    }

    fn clip<T: Element>(min: Option<T>, max: Option<T>) -> Result<Self> {
        Ok(Self { kernel: Kernel::clip(T::DTYPE), scalars: bounds(min, max)? })
    }

    fn plan(&self, len: usize) -> Plan {
        let bits = |id| 8 * self.kernel.node(id).dtype.size() as u32;
        let is_stochastic = self.kernel.nodes.iter().any(|node| matches!(node.step, Step::Noise));
        Plan::flat(len, [bits(0), bits(self.kernel.outputs[0])], is_stochastic)
    }

    fn prepare(&self, device: &Device) -> Result<()> {
        device.backend.prepare(&self.kernel, &self.plan(1))
    }

    fn run<D: Element>(&self, stream: &Arc<CudaStream>, src: &impl DeviceData) -> Result<CudaSlice<D>> {
        bind_if_none(stream.context())?;
        let _current = Current::enter(stream.context())?;
        let (turn, src) = (Turn::on(stream), src.whole());
        let mut dst = DeviceBuffer::<D>::allocate(stream, src.len())?;
        // SAFETY: the destination is new, and as long as the source.
        unsafe { self.launch(&turn, src.len(), [turn.borrow(src)?, dst.memory()])? };
        dst.take_slice()
    }

    fn run_into(&self, stream: &Arc<CudaStream>, src: &impl DeviceData, dst: &mut impl DeviceDataMut) -> Result<()> {
        let _current = Current::enter(stream.context())?;
        let (turn, src, dst) = (Turn::on(stream), src.whole(), dst.whole_mut());
        if src.len() != dst.len() {
            return Err(Error::LengthMismatch { src: src.len(), dst: dst.len() });
        }
        // SAFETY: the borrows keep the two apart.
        unsafe { self.launch(&turn, src.len(), [turn.borrow(src)?, turn.borrow_mut(dst)?]) }
    }

    fn run_in_place(&self, stream: &Arc<CudaStream>, data: &mut impl DeviceDataMut) -> Result<()> {
        let _current = Current::enter(stream.context())?;
        let (turn, data) = (Turn::on(stream), data.whole_mut());
        // SAFETY: the buffer is borrowed mutably, and the callers' types have one size.
        unsafe { self.launch(&turn, data.len(), [turn.borrow_mut(data)?; 2]) }
    }

    /// # Safety
    /// The memory must hold `len` elements of the kernel's input and output, apart or in the very same places.
    unsafe fn launch(&self, turn: &Turn<'_>, len: usize, memory: [Memory<'_>; 2]) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let job = Job { kernel: &self.kernel, scalars: &self.scalars, plan: &self.plan(len), memory: &memory };
        // SAFETY: borrowing checked the context, and the caller vouches for the rest.
        unsafe { cuda::launch(turn, &job, false) }
    }
}
