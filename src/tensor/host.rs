//! Tensors from and to Rust's vectors and slices.

use super::{Device, DynTensor, Elementwise, Raw, Storage, Tensor, TensorView, TensorViewMut};
use crate::backend::{Memory, Place, cpu};
use crate::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::layout::{Layout, Order, shape_error};
use crate::program::Kernel;

/// Host memory as storage. Whoever writes through it must have made it from a mutable borrow.
pub(crate) fn borrow_host<'a>(start: *mut u8, bytes: usize) -> Storage<'a> {
    Storage::Borrowed(Memory { place: Place::Host(start, None), bytes })
}

impl<T: Element> Tensor<T> {
    /// Takes row-major elements as a CPU tensor. Only 4-bit types are copied, to pack them.
    pub fn from_vec(elements: Vec<T>, shape: impl AsRef<[usize]>) -> Result<Self> {
        let storage = Storage::Owned(cpu::adopt(elements).into());
        let raw = Raw::over(storage, Device::cpu(), T::DTYPE, shape.as_ref())?;
        if T::DTYPE.bits() > 4 {
            return Ok(Self::from_raw(raw));
        }
        Ok(Self::from_raw(Elementwise::copy(&Kernel::copy(T::DTYPE), raw.clone()).run(&raw.layout)?.remove(0)))
    }
}

impl DynTensor {
    /// Copies row-major elements in native byte order into a CPU tensor. 4-bit types lie two to a byte, the first in
    /// the low half. To borrow aligned bytes instead, use [`TensorView::view_as`].
    pub fn from_bytes(dtype: DType, bytes: &[u8], shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = Layout::row_major(shape.as_ref())?;
        if dtype.bytes_for(layout.len()) != Some(bytes.len()) {
            let reason = format!("{} bytes are not {} elements of {dtype}", bytes.len(), layout.len());
            return Err(shape_error("make a tensor of", layout.shape(), reason));
        }
        let raw = Raw::allocate(&Device::cpu(), dtype, layout)?;
        let as_bytes = Raw { dtype: DType::U8, bits: 8, ..raw.with_layout(Layout::flat(bytes.len())) };
        let source = TensorView::from_slice(bytes, [bytes.len()])?.raw;
        // SAFETY: the buffer is new, and `raw` is not used until the write is done.
        unsafe { Elementwise::copy(&Kernel::copy(DType::U8), source).launch(&[&as_bytes])? };
        Ok(Self::from_raw(raw))
    }
}

impl<'a, T: Element> TensorView<'a, T> {
    /// Borrows row-major elements as a CPU tensor.
    pub fn from_slice(elements: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let storage = borrow_host(elements.as_ptr().cast_mut().cast(), size_of_val(elements));
        Raw::over(storage, Device::cpu(), T::DTYPE, shape.as_ref()).map(Self::from_raw)
    }

    /// The elements in row-major order, from any device and layout.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = zeroed(self.len())?;
        let destination = TensorViewMut::from_slice(&mut elements, self.shape())?;
        // SAFETY: the vector is new.
        unsafe { Elementwise::copy(&Kernel::copy(T::DTYPE), self.raw.clone()).deliver(&destination.raw)? };
        Ok(elements)
    }

    /// The elements without a copy, if they are on the CPU, row-major, and each a valid `T` in a byte or more of its own.
    pub fn as_slice(&self) -> Option<&[T]> {
        let Place::Host(start, _) = self.raw.memory().place else { return None };
        if self.is_empty() {
            return Some(&[]);
        }
        if self.raw.bits == 4 || !self.raw.layout.is_in(Order::RowMajor).ok()? {
            return None;
        }
        // SAFETY: a row-major layout covers exactly these bytes of the buffer, which nothing writes while it is shared.
        let bytes = unsafe {
            std::slice::from_raw_parts(start.add(self.raw.byte_of(self.offset())), self.len() * size_of::<T>())
        };
        let is_valid = T::DTYPE != DType::Bool || bytes.iter().all(|&byte| byte <= 1);
        // SAFETY: buffers are aligned for their elements, and only `bool` has invalid patterns.
        is_valid.then(|| unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), self.len()) })
    }
}

impl<'a, T: Element> TensorViewMut<'a, T> {
    /// Borrows row-major elements as a destination on the CPU.
    pub fn from_slice(elements: &'a mut [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let bytes = size_of_val(elements);
        let raw = Raw::over(borrow_host(elements.as_mut_ptr().cast(), bytes), Device::cpu(), T::DTYPE, shape.as_ref())?;
        // SAFETY: the slice is borrowed mutably for `'a`.
        Ok(unsafe { Self::from_raw(raw) })
    }
}

/// `vec![zero; len]`, but running out of memory is an error.
fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    let exhausted = || Error::OutOfMemory { device: "cpu".into(), bytes: len as u128 * size_of::<T>() as u128 };
    if len == 0 {
        return Ok(Vec::new());
    }
    let layout = std::alloc::Layout::array::<T>(len).map_err(|_| exhausted())?;
    // SAFETY: the size is not zero.
    let start = std::ptr::NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) }).ok_or_else(exhausted)?;
    // SAFETY: the global allocator gave this for `len` elements, and zero bits are a value of every element type.
    Ok(unsafe { Vec::from_raw_parts(start.as_ptr().cast(), len, len) })
}
