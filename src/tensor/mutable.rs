//! Destinations.

use super::kind::Kind;
use super::{Raw, Storage, TensorView};
use crate::backend::{Memory, Place};
use std::marker::PhantomData;

/// Elements lent for writing: the destination of [`Expr::eval_into`](crate::Expr::eval_into) and [`update`](Self::update).
///
/// Writing to a strided view leaves its gaps untouched, down to the other half of a byte that two 4-bit elements share.
///
/// ```
/// # use castiron::Tensor;
/// let mut x = Tensor::from_vec(vec![1, 2, 3, 4], [4])?;
/// x.view_mut()?.slice_step(0, .., 2)?.update(|x| x * 10)?;
/// assert_eq!(x.to_vec()?, [10, 2, 30, 4]);
/// # Ok::<(), castiron::Error>(())
/// ```
pub struct TensorViewMut<'a, T: Kind> {
    pub(crate) raw: Raw<'a>,
    element: PhantomData<&'a mut T>,
}

impl<'a, T: Kind> TensorViewMut<'a, T> {
    /// # Safety
    /// The storage must be borrowed and writable, and for `'a` nothing else may use what `raw` can reach.
    /// `T` must be `Dyn` or the raw tensor's type.
    pub(crate) unsafe fn from_raw(mut raw: Raw<'a>) -> Self {
        // A copy straight from pinned memory would still be reading when the next write came.
        if let Storage::Borrowed(Memory { place: Place::Host(_, pinned), .. }) = &mut raw.storage {
            *pinned = None;
        }
        Self { raw, element: PhantomData }
    }

    /// Lends the elements for reading.
    pub fn view(&self) -> TensorView<'_, T> {
        TensorView::from_raw(self.raw.clone())
    }

    /// Lends the elements again, so that a narrower view can be taken without giving this one up.
    pub fn view_mut(&mut self) -> TensorViewMut<'_, T> {
        TensorViewMut { raw: self.raw.clone(), element: PhantomData }
    }
}
