//! Tensors: a buffer on a device, a type and a layout.

mod call;
mod device;
mod elementwise;
mod host;
pub(crate) mod kind;
mod list;
mod mutable;

mod raw;
mod run;
mod transfer;
mod views;

pub(crate) use call::Call;
pub use device::Device;
pub(crate) use elementwise::Elementwise;
#[cfg(feature = "ndarray")]
pub(crate) use host::borrow_host;
pub use kind::Dyn;
pub(crate) use list::{Each, Listed, RunningOffset};
pub use mutable::TensorViewMut;
pub(crate) use raw::{Raw, Storage};
pub(crate) use run::Operand;

use crate::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::layout::Layout;
use kind::Kind;
use std::marker::PhantomData;

/// A tensor that owns, or shares, its buffer. All methods are on [`TensorView`].
///
/// ```
/// # use castiron::{Device, Mode, Tensor};
/// let x = Tensor::from_vec(vec![-2.0f32, 0.25, 3.0, 900.0], [2, 2])?.to_device(&Device::auto())?;
/// assert_eq!(x.transpose(0, 1)?.cast_with::<u8>(Mode::SATURATE)?.to_vec()?, [0, 3, 0, 255]);
/// # Ok::<(), castiron::Error>(())
/// ```
pub type Tensor<T> = TensorView<'static, T>;

/// A [`Tensor`] whose element type is known only at run time.
pub type DynTensor = Tensor<Dyn>;

/// Elements of type `T` on a device, in any layout, perhaps in a buffer borrowed for `'a`.
///
/// It is immutable, so clones, views and casts to the same type share the buffer. On a GPU operations are queued, and
/// only those that return data to the host wait.
pub struct TensorView<'a, T: Kind> {
    pub(crate) raw: Raw<'a>,
    element: PhantomData<T>,
}

impl<T: Kind> Clone for TensorView<'_, T> {
    fn clone(&self) -> Self {
        Self::from_raw(self.raw.clone())
    }
}

impl<T: Element> Tensor<T> {
    /// A row-major tensor of zero bits. They are the value 0 in every type but `f8e8m0`, which has none.
    ///
    /// ```
    /// # use castiron::{Device, Tensor};
    /// assert_eq!(Tensor::<i32>::zeros([2, 2], &Device::auto())?.to_vec()?, [0; 4]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn zeros(shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        DynTensor::zeros_of(T::DTYPE, shape, device).map(|zeros| Self::from_raw(zeros.raw))
    }
}

impl DynTensor {
    /// [`Tensor::zeros`] with a type chosen at run time.
    pub fn zeros_of(dtype: DType, shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        let raw = Raw::allocate(device, dtype, Layout::row_major(shape.as_ref())?)?;
        // SAFETY: the buffer is new.
        unsafe { raw.clear_buffer()? };
        Ok(Self::from_raw(raw))
    }
}

impl<'a, T: Kind> TensorView<'a, T> {
    /// `T` must be `Dyn` or the raw tensor's type.
    pub(crate) fn from_raw(raw: Raw<'a>) -> Self {
        Self { raw, element: PhantomData }
    }

    /// Repeats axes of length 1, and adds leading axes, by NumPy's rule.
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self::from_raw(self.raw.with_layout(self.raw.layout.broadcast(shape.as_ref())?)))
    }

    /// Whether the two are certainly the same elements in the same arrangement, which an expression then reads once.
    pub fn is_same_view(&self, other: &TensorView<'_, T>) -> bool {
        self.raw.is_same_view(&other.raw)
    }

    /// Lends these elements for writing. Fails while another tensor or an expression shares the buffer.
    pub fn view_mut(&mut self) -> Result<TensorViewMut<'_, T>> {
        let refusal = |reason| Error::Storage { action: "write to the tensor", reason };
        let Storage::Owned(buffer) = &mut self.raw.storage else {
            return Err(refusal(
                "its buffer is borrowed for reading; borrow it as a `TensorViewMut`, and a quantised value's as `PartsMut`",
            ));
        };
        let shared = refusal(
            "a clone, a view or an expression still holds its buffer; to compute it from its own elements use `update`, \
             or else drop the holder first (a `let` keeps an expression to the end of its scope) or write to a copy",
        );
        std::sync::Arc::get_mut(buffer).ok_or(shared)?.claim_for_writing()?;
        // SAFETY: no other handle to the buffer exists, and this one is borrowed for as long as the view lives.
        Ok(unsafe { TensorViewMut::from_raw(self.raw.borrowed()) })
    }
}
