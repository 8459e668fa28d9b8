//! Tensors from other libraries.

use super::format::*;
use crate::backend::{Buffer, Memory, Place};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Dims, Layout, MAX_RANK, TensorSpec};
use crate::tensor::{Device, Dyn, DynTensor, Raw, Storage, Tensor, TensorView, TensorViewMut};
use std::{ptr::NonNull, sync::Arc};

/// Takes over a producer's tensor, without a copy. On an error the caller still owns it. `device` must be the one that
/// holds it, and chooses the stream.
///
/// The deleter is called once the last view is dropped and the stream's work is over, perhaps on another thread.
/// Dropping does not wait. Pairs of 4-bit elements, such as PyTorch's `float4_e2m1fn_x2`, double the contiguous axis.
///
/// # Safety
/// The pointer must be to a valid tensor that the caller owns, with a deleter that any thread may call. Its elements must
/// be ready on the device's stream, and nothing else may write them, or read them while castiron writes.
pub unsafe fn import(managed: NonNull<ManagedTensor>, device: &Device) -> Result<DynTensor> {
    // SAFETY: every version starts with its number.
    match unsafe { managed.cast::<u32>().read() } {
        // SAFETY: this version has this layout, and the caller vouches for the rest.
        1 => unsafe { adopt(managed.as_ref().tensor, managed.as_ref().flags, device, || Owned::Versioned(managed)) },
        major => Err(unsupported(format!("version {major} of the format"))),
    }
}

/// [`import`] for the older structure. That cannot say whether writing is allowed, so the result is read-only.
///
/// # Safety
/// As for [`import`].
pub unsafe fn import_unversioned(managed: NonNull<UnversionedTensor>, device: &Device) -> Result<DynTensor> {
    // SAFETY: passed on to the caller.
    unsafe { adopt(managed.as_ref().tensor, READ_ONLY, device, || Owned::Unversioned(managed)) }
}

/// Views a tensor that stays its producer's. `flags` are those of a [`ManagedTensor`], or 0, and the rest is as for [`import`].
///
/// # Safety
/// The description must be valid during the call. Its elements must be ready on the device's stream, and stay allocated
/// and unchanged for `'a` and until the work queued on them is done.
pub unsafe fn borrow<'a>(tensor: &Description, flags: u64, device: &'a Device) -> Result<TensorView<'a, Dyn>> {
    // SAFETY: passed on to the caller.
    unsafe { tensor.locate(flags, device) }.map(|elements| TensorView::from_raw(elements.borrowed(device)))
}

/// [`borrow`] for a destination. It refuses the flag [`READ_ONLY`].
///
/// # Safety
/// As for [`borrow`], and nothing else may read the elements in that time either.
pub unsafe fn borrow_mut<'a>(tensor: &Description, flags: u64, device: &'a Device) -> Result<TensorViewMut<'a, Dyn>> {
    check_writable(flags)?;
    // SAFETY: passed on to the caller.
    unsafe { tensor.locate(flags, device).map(|elements| TensorViewMut::from_raw(elements.borrowed(device))) }
}

/// Calls `own` only when nothing can fail any more.
///
/// # Safety
/// As for `import`.
unsafe fn adopt(tensor: Description, flags: u64, device: &Device, own: impl FnOnce() -> Owned) -> Result<DynTensor> {
    // SAFETY: the caller vouches for the tensor.
    let Elements { span, dtype, bits, layout } = unsafe { tensor.locate(flags, device)? };
    // The producer may reuse the memory as soon as its deleter is called.
    let buffer = Imported { span, flags, _producer: outlasting_work(device, own()), device: device.clone() };
    Ok(Tensor::from_raw(Raw::foreign(Storage::Owned(Arc::new(buffer)), device.clone(), dtype, bits, layout)))
}

fn check_writable(flags: u64) -> Result<()> {
    match flags & READ_ONLY {
        0 => Ok(()),
        _ => Err(Error::Storage { action: "write to the tensor", reason: "its producer marked it read-only" }),
    }
}

/// The bytes from a tensor's lowest address to its highest.
#[derive(Clone, Copy)]
struct Span {
    start: *mut u8,
    bytes: usize,
}

impl Span {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn on(self, device: &Device) -> Memory<'_> {
        #[cfg(feature = "cuda")]
        if let Some(stream) = device.cuda_stream() {
            let address = crate::backend::cuda::Address { pointer: self.start.addr() as u64, stream, event: None };
            return Memory { place: Place::Cuda(address), bytes: self.bytes };
        }
        Memory { place: Place::Host(self.start, None), bytes: self.bytes }
    }
}

/// A description that has passed its checks.
struct Elements {
    span: Span,
    dtype: DType,
    bits: u32,
    layout: Layout,
}

impl Elements {
    fn borrowed(self, device: &Device) -> Raw<'_> {
        Raw::foreign(Storage::Borrowed(self.span.on(device)), device.clone(), self.dtype, self.bits, self.layout)
    }
}

impl Description {
    /// The type, shape and strides that [`borrow`] would find. The data and the device are not looked at.
    ///
    /// # Safety
    /// `shape`, and `strides` unless it is null, must have `rank` entries.
    pub unsafe fn spec(&self, flags: u64) -> Result<TensorSpec> {
        let (dtype, bits) = self.element(flags)?;
        // SAFETY: passed on to the caller.
        Ok(TensorSpec::of(dtype, bits, &unsafe { self.layout() }?))
    }

    /// # Safety
    /// As for `layout`.
    unsafe fn locate(&self, flags: u64, device: &Device) -> Result<Elements> {
        let gpu = self.gpu()?;
        if gpu.map_or((CPU, 0), |_| (CUDA, self.device_id)) != identify(device)? {
            let found = gpu.map_or("cpu".into(), |gpu| format!("cuda:{gpu}"));
            return Err(Error::DeviceMismatch { expected: device.to_string(), found });
        }
        let (dtype, bits) = self.element(flags)?;
        // SAFETY: passed on to the caller.
        let (mut layout, first) = (unsafe { self.layout()? }, self.data.wrapping_add(self.byte_offset as usize));
        if bits == 4 && layout.offset() % 2 == 1 {
            // The first element is the low half of its byte.
            layout = Layout::strided(layout.shape(), layout.strides(), layout.offset() + 1, usize::MAX)?;
        }
        if self.data.is_null() && !layout.is_empty() {
            return Err(unsupported(format!("a tensor of shape {:?} that has no memory", layout.shape())));
        }
        let bytes_for = |elements: usize| elements.checked_mul(bits as usize).map(|bits| bits.div_ceil(8));
        let (Some(before), Some(bytes), true) =
            (bytes_for(layout.offset()), bytes_for(layout.span().end), first.addr().is_multiple_of(dtype.size()))
        else {
            return Err(unsupported(format!(
                "{dtype} at the misaligned address {first:?}, or with a size that overflows"
            )));
        };
        Ok(Elements { span: Span { start: first.wrapping_sub(before), bytes }, dtype, bits, layout })
    }

    /// The type, and the bits that an element takes in memory.
    fn element(&self, flags: u64) -> Result<(DType, u32)> {
        let Self { code, bits, lanes, .. } = *self;
        let dtype = DType::ALL.iter().find(|&&dtype| (type_code(dtype), dtype.bits()) == (code, bits.into()));
        match (dtype, lanes, bits < 8 && flags & PADDED != 0) {
            (Some(&dtype), 1, true) => Ok((dtype, 8)),
            (Some(&dtype), 1, false) if bits != 6 => Ok((dtype, bits.into())),
            (Some(&dtype), 2, false) if bits == 4 => Ok((dtype, 4)),
            _ => Err(unsupported(format!("elements of type code {code} with {lanes} lanes of {bits} packed bits"))),
        }
    }

    /// # Safety
    /// `shape`, and `strides` unless it is null, must have `rank` entries.
    unsafe fn layout(&self) -> Result<Layout> {
        let rank = usize::try_from(self.rank).ok().filter(|&rank| rank <= MAX_RANK);
        let rank = rank.ok_or_else(|| unsupported(format!("{} axes", self.rank)))?;
        if rank > 0 && self.shape.is_null() {
            return Err(unsupported(format!("a tensor of {rank} axes that has no shape")));
        }
        // SAFETY: passed on to the caller.
        let read = |values: *const i64| (0..rank).map(move |axis| unsafe { values.add(axis).read() });
        let shape = read(self.shape).map(usize::try_from).collect::<Result<Dims<_>, _>>();
        let shape = shape.map_err(|_| unsupported(format!("the shape {:?}", read(self.shape).collect::<Vec<_>>())))?;
        let layout = match self.strides.is_null() {
            true => Layout::row_major(&shape)?,
            false => Layout::spanning(&shape, &read(self.strides).map(|stride| stride as isize).collect::<Dims<_>>())?,
        };
        if self.lanes == 2 { unpaired(&layout) } else { Ok(layout) }
    }
}

/// The elements of a layout of pairs. A pair lies along the last axis, or in a transposed matrix the contiguous one.
fn unpaired(pairs: &Layout) -> Result<Layout> {
    let Some(last) = pairs.rank().checked_sub(1) else { return Ok(Layout::flat(2)) };
    let (mut shape, strides) = (pairs.shape().to_vec(), pairs.strides());
    let contiguous = (0..=last).rfind(|&axis| strides[axis] == 1 && (axis == last || shape[axis] > 1));
    let Some(axis) = contiguous.or((shape[last] == 1 || pairs.is_empty()).then_some(last)) else {
        return Err(unsupported(format!("pairs of 4-bit elements with the strides {strides:?}, none of which is 1")));
    };
    let mut strides: Vec<_> = strides.iter().map(|stride| stride.saturating_mul(2)).collect();
    (shape[axis], strides[axis]) = (shape[axis].saturating_mul(2), 1);
    Layout::spanning(&shape, &strides)
}

struct Imported {
    span: Span,
    flags: u64,
    _producer: Box<dyn Send + Sync>,
    device: Device,
}

// SAFETY: `import` requires memory that is castiron's to use, on any thread.
unsafe impl Send for Imported {}
// SAFETY: a shared reference gives only the address, and writing needs the sole handle to the buffer.
unsafe impl Sync for Imported {}

impl Buffer for Imported {
    fn memory(&self) -> Memory<'_> {
        self.span.on(&self.device)
    }

    fn claim_for_writing(&self) -> Result<()> {
        check_writable(self.flags)
    }
}
