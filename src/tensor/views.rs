//! What shared and mutable tensors have in common: their description, and the views that cost nothing.

use super::kind::Kind;
use super::{Device, Dyn, Raw, TensorView, TensorViewMut};
use crate::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::layout::{Order, TensorSpec, shape_error};
use std::{fmt, ops::RangeBounds};

/// A shared tensor lends itself to a view; a mutable one gives itself up.
macro_rules! views {
    ($tensor:ident, $self:ident, $($receiver:tt)+) => {
        impl<'a, T: Kind> $tensor<'a, T> {
            /// The element type.
            pub fn dtype(&self) -> DType {
                self.raw.dtype
            }

            /// Where the elements are.
            pub fn device(&self) -> &Device {
                &self.raw.device
            }

            /// The length of each axis.
            pub fn shape(&self) -> &[usize] {
                self.raw.layout.shape()
            }

            /// The step along each axis, in elements.
            pub fn strides(&self) -> &[isize] {
                self.raw.layout.strides()
            }

            /// Where in the buffer the first element is, in elements.
            pub fn offset(&self) -> usize {
                self.raw.layout.offset()
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.raw.layout.len()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.raw.layout.is_empty()
            }

            /// The type, shape and strides, without the data.
            pub fn spec(&self) -> TensorSpec {
                TensorSpec::of(self.raw.dtype, self.raw.bits, &self.raw.layout)
            }

            /// Forgets the element type until run time.
            pub fn into_dyn(self) -> $tensor<'a, Dyn> {
                $tensor::derived(self.raw)
            }

            /// Checks that the element type is `U`.
            pub fn typed<U: Element>($($receiver)+) -> Result<$tensor<'a, U>> {
                match $self.raw.dtype {
                    found if found == U::DTYPE => Ok($tensor::derived($self.raw.clone())),
                    found => Err(Error::DTypeMismatch { expected: U::DTYPE, found }),
                }
            }

            /// Swaps two axes.
            pub fn transpose($($receiver)+, first: usize, second: usize) -> Result<Self> {
                Ok(Self::derived($self.raw.with_layout($self.raw.layout.transpose(first, second)?)))
            }

            /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this tensor.
            pub fn permute($($receiver)+, axes: impl AsRef<[usize]>) -> Result<Self> {
                Ok(Self::derived($self.raw.with_layout($self.raw.layout.permute(axes.as_ref())?)))
            }

            /// Keeps a range of one axis.
            pub fn slice($($receiver)+, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
                $self.slice_step(axis, range, 1)
            }

            /// Keeps every `step`th index of a range, starting from its end if `step` is negative.
            pub fn slice_step($($receiver)+, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
                Ok(Self::derived($self.raw.with_layout($self.raw.layout.slice(axis, range, step)?)))
            }

            /// Reverses one axis.
            pub fn flip($($receiver)+, axis: usize) -> Result<Self> {
                $self.slice_step(axis, .., -1)
            }

            /// Removes an axis of length 1.
            pub fn squeeze($($receiver)+, axis: usize) -> Result<Self> {
                Ok(Self::derived($self.raw.with_layout($self.raw.layout.squeeze(axis)?)))
            }

            /// Inserts an axis of length 1.
            pub fn unsqueeze($($receiver)+, axis: usize) -> Result<Self> {
                Ok(Self::derived($self.raw.with_layout($self.raw.layout.unsqueeze(axis)?)))
            }

            /// Any view of the whole buffer. Strides and offset count elements, and are checked against its size.
            pub fn as_strided($($receiver)+, shape: impl AsRef<[usize]>, strides: impl AsRef<[isize]>, offset: usize) -> Result<Self> {
                $self.raw.as_strided(shape.as_ref(), strides.as_ref(), offset).map(Self::derived)
            }

            /// A row-major reshape that never copies, and fails where the strides would need it to.
            pub fn reshape_view($($receiver)+, shape: impl AsRef<[usize]>) -> Result<Self> {
                $self.reshape_view_ordered(shape, Order::RowMajor)
            }

            /// [`reshape_view`](Self::reshape_view), counting elements in row-major or column-major order.
            pub fn reshape_view_ordered($($receiver)+, shape: impl AsRef<[usize]>, order: Order<'_>) -> Result<Self> {
                reshape_view(&$self.raw, shape.as_ref(), order).map(Self::derived)
            }
        }

        impl<'a> $tensor<'a, u8> {
            /// Reads contiguous, aligned bytes as row-major elements of `dtype`, 4-bit ones two to a byte.
            pub fn view_as($($receiver)+, dtype: DType, shape: impl AsRef<[usize]>) -> Result<$tensor<'a, Dyn>> {
                $self.raw.view_as(dtype, shape.as_ref()).map($tensor::derived)
            }
        }

        impl<T: Kind> fmt::Debug for $tensor<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($tensor)).field(&self.raw).finish()
            }
        }
    };
}

views!(TensorView, self, &self);
views!(TensorViewMut, self, self);

impl<'a, T: Kind> TensorView<'a, T> {
    fn derived(raw: Raw<'a>) -> Self {
        Self::from_raw(raw)
    }
}

impl<'a, T: Kind> TensorViewMut<'a, T> {
    fn derived(raw: Raw<'a>) -> Self {
        // SAFETY: every caller consumes the mutable view that `raw` comes from.
        unsafe { Self::from_raw(raw) }
    }
}

fn reshape_view<'a>(raw: &Raw<'a>, shape: &[usize], order: Order<'_>) -> Result<Raw<'a>> {
    let shape = raw.layout.resolve_shape(shape)?;
    let needs_copy = || {
        let reason = format!("with strides {:?}, {shape:?} needs a copy; use `reshape`", raw.layout.strides());
        shape_error("reshape", raw.layout.shape(), reason)
    };
    Ok(raw.with_layout(raw.layout.reshaped(&shape, order)?.ok_or_else(needs_copy)?))
}
