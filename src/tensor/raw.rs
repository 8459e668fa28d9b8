//! A tensor without its static type: what every public tensor type wraps.

use super::Device;
use crate::backend::{Buffer, Memory, Place};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Layout, shape_error};
use std::{fmt, sync::Arc};

#[derive(Clone)]
pub(crate) enum Storage<'a> {
    Owned(Arc<dyn Buffer>),
    Borrowed(Memory<'a>),
}

impl Storage<'_> {
    #[inline]
    fn memory(&self) -> Memory<'_> {
        match self {
            Self::Owned(buffer) => buffer.memory(),
            Self::Borrowed(memory) => *memory,
        }
    }
}

/// The layout always lies within the storage, which is on the device.
#[derive(Clone)]
pub(crate) struct Raw<'a> {
    pub storage: Storage<'a>,
    pub device: Device,
    pub dtype: DType,
    /// The room that an element takes. A 4-bit type takes 8 in a caller's buffer of that type.
    pub bits: u32,
    pub layout: Layout,
    /// The rest of the buffer is someone else's, so no view may reach it.
    pub is_part: bool,
}

impl Raw<'static> {
    /// A new tensor with a dense layout. Its elements are arbitrary until something writes them.
    pub fn allocate(device: &Device, dtype: DType, layout: Layout) -> Result<Self> {
        let bytes = (layout.len() as u128 * u128::from(dtype.packed_bits())).div_ceil(8);
        if bytes > isize::MAX as u128 {
            return Err(Error::OutOfMemory { device: device.to_string(), bytes });
        }
        let buffer = device.backend.allocate(dtype, layout.len())?;
        Ok(Self::new(Storage::Owned(buffer.into()), device.clone(), dtype, dtype.packed_bits(), layout))
    }
}

impl<'a> Raw<'a> {
    pub fn new(storage: Storage<'a>, device: Device, dtype: DType, bits: u32, layout: Layout) -> Self {
        Self { storage, device, dtype, bits, layout, is_part: false }
    }

    /// Another library's view, which lends only its own elements.
    #[cfg(any(feature = "dlpack", feature = "ndarray"))]
    pub fn foreign(storage: Storage<'a>, device: Device, dtype: DType, bits: u32, layout: Layout) -> Self {
        Self { is_part: !layout.is_dense(), ..Self::new(storage, device, dtype, bits, layout) }
    }

    /// A row-major tensor over a whole buffer of Rust values, one per element.
    pub fn over(storage: Storage<'a>, device: Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::filling(shape, storage.memory().bytes / dtype.size())?;
        Ok(Self::new(storage, device, dtype, 8 * dtype.size() as u32, layout))
    }

    #[inline]
    pub fn memory(&self) -> Memory<'_> {
        self.storage.memory()
    }

    /// How many elements the buffer holds.
    pub fn capacity(&self) -> usize {
        (self.memory().bytes as u128 * 8 / u128::from(self.bits)).min(usize::MAX as u128) as usize
    }

    /// The byte that holds the element at an address.
    pub fn byte_of(&self, address: usize) -> usize {
        if self.bits == 4 { address / 2 } else { address * (self.bits as usize / 8) }
    }

    /// Whether a dense tensor's bytes can stand for it as they are: packed, and with no bit that a copy would clear.
    pub fn fills_its_bytes(&self) -> bool {
        let span = self.layout.span();
        self.bits == self.dtype.bits()
            && self.dtype != DType::Bool
            && (self.bits > 4 || (span.start | span.end).is_multiple_of(2))
    }

    /// `layout` must address only what this tensor may reach.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { storage: self.storage.clone(), device: self.device.clone(), layout, ..*self }
    }

    pub fn borrowed(&self) -> Raw<'_> {
        Raw {
            storage: Storage::Borrowed(self.memory()),
            device: self.device.clone(),
            layout: self.layout.clone(),
            ..*self
        }
    }

    /// Another handle to the same elements, if they are not borrowed.
    pub fn shared(&self) -> Option<Raw<'static>> {
        let Storage::Owned(buffer) = &self.storage else { return None };
        Some(Raw {
            storage: Storage::Owned(buffer.clone()),
            device: self.device.clone(),
            layout: self.layout.clone(),
            ..*self
        })
    }

    pub fn as_strided(&self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        if self.is_part {
            return Err(Error::Storage {
                action: "apply raw strides",
                reason: "the rest of the tensor's buffer, with any gaps between its elements, is someone else's",
            });
        }
        self.reaching(shape, strides, offset)
    }

    /// Reads these bytes as packed elements of another type.
    pub fn view_as(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (action, dense) = ("view bytes as", Layout::row_major(shape)?);
        if !self.layout.is_in(crate::Order::RowMajor)? {
            return Err(Error::Storage { action: "view bytes as another type", reason: "they are not contiguous" });
        }
        if dtype.bytes_for(dense.len()) != Some(self.layout.len()) {
            return Err(shape_error(
                action,
                shape,
                format!("{} bytes are not {} elements of {dtype}", self.layout.len(), dense.len()),
            ));
        }
        let start = self.layout.span().start;
        if !start.is_multiple_of(dtype.size()) {
            return Err(shape_error(action, shape, format!("the bytes are not aligned for {dtype}")));
        }
        let offset = if dtype.bits() == 4 { 2 * start } else { start / dtype.size() };
        let typed = Self { dtype, bits: dtype.packed_bits(), ..self.clone() };
        typed.reaching(shape, dense.strides(), offset)
    }

    /// The one way to elements that a tensor did not have, so the one check of their bounds and alignment.
    /// A view without elements may lie anywhere, as an empty slice of bytes does.
    fn reaching(&self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let layout = Layout::strided(shape, strides, offset, self.capacity())?;
        if !layout.is_empty() && !self.memory().place.address().is_multiple_of(self.dtype.size()) {
            return Err(shape_error("view the buffer with", shape, format!("it is not aligned for {}", self.dtype)));
        }
        Ok(self.with_layout(layout))
    }

    /// Whether the two are certainly the same elements in the same arrangement.
    pub fn is_same_view(&self, other: &Raw<'_>) -> bool {
        let same_buffer = match (&self.storage, &other.storage, self.memory().place, other.memory().place) {
            (Storage::Owned(own), Storage::Owned(theirs), ..) => Arc::ptr_eq(own, theirs),
            (.., Place::Host(own, _), Place::Host(theirs, _)) => own == theirs,
            #[cfg(feature = "cuda")]
            (.., Place::Cuda(own), Place::Cuda(theirs)) => own.pointer == theirs.pointer && self.device == other.device,
            _ => false,
        };
        same_buffer && (self.dtype, self.bits, &self.layout) == (other.dtype, other.bits, &other.layout)
    }
}

impl fmt::Debug for Raw<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, layout, device, .. } = self;
        write!(f, "{dtype}{:?} strides {:?} offset {} on {device}", layout.shape(), layout.strides(), layout.offset())
    }
}
