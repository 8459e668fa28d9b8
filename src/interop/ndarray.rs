//! ndarray's views as tensors, and back.

use crate::backend::Place;
use crate::dtype::{DType, Element};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::tensor::{Device, Raw, TensorView, TensorViewMut, borrow_host};
use ndarray::{ArrayView, ArrayViewD, ArrayViewMut, Axis, Dimension, IxDyn, RawArrayView, ShapeBuilder};

fn over_array<'a, T: Element>(first: *const T, shape: &[usize], strides: &[isize]) -> Result<Raw<'a>> {
    let layout = Layout::spanning(shape, strides)?;
    let storage =
        borrow_host(first.wrapping_sub(layout.offset()).cast_mut().cast(), layout.span().end * size_of::<T>());
    Ok(Raw::foreign(storage, Device::cpu(), T::DTYPE, 8 * size_of::<T>() as u32, layout))
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for TensorView<'a, T> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self> {
        over_array(array.as_ptr(), array.shape(), array.strides()).map(Self::from_raw)
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for TensorViewMut<'a, T> {
    type Error = Error;

    fn try_from(mut array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let raw = over_array(array.as_mut_ptr(), array.shape(), array.strides())?;
        // SAFETY: the view, now consumed, had its elements to itself for `'a`, and `raw` reaches no others.
        Ok(unsafe { Self::from_raw(raw) })
    }
}

impl<'t, T: Element> TryFrom<&'t TensorView<'_, T>> for ArrayViewD<'t, T> {
    type Error = Error;

    fn try_from(tensor: &'t TensorView<'_, T>) -> Result<Self> {
        let refusal = |reason| Error::Storage { action: "view the tensor as an array", reason };
        let Place::Host(start, _) = tensor.raw.memory().place else { return Err(refusal("it is not on the CPU")) };
        if tensor.is_empty() {
            return Self::from_shape(tensor.shape(), &[]).map_err(|_| refusal("ndarray refuses its shape"));
        }
        if tensor.raw.bits == 4 {
            return Err(refusal("its elements are packed"));
        }
        let layout = &tensor.raw.layout;
        let steps: Vec<_> =
            layout.axes().map(|(len, stride)| if len == 1 { 0 } else { stride.unsigned_abs() }).collect();
        // SAFETY: from the lowest address, these steps reach exactly the tensor's elements, all within its buffer.
        let mut array = unsafe {
            RawArrayView::from_shape_ptr(
                IxDyn(layout.shape()).strides(IxDyn(&steps)),
                start.cast::<T>().add(layout.span().start),
            )
        };
        (0..layout.rank()).filter(|&axis| layout.strides()[axis] < 0).for_each(|axis| array.invert_axis(Axis(axis)));
        // SAFETY: nothing writes a shared tensor, and `bool`, the one type with invalid patterns, is checked as bytes first.
        unsafe {
            if T::DTYPE == DType::Bool && array.clone().cast::<u8>().deref_into_view().iter().any(|&byte| byte > 1) {
                return Err(refusal("it holds bytes other than 0 and 1; copy it first"));
            }
            Ok(array.deref_into_view())
        }
    }
}
