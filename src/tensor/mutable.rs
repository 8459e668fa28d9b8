//! Destinations.

use super::kind::Kind;
use super::{Raw, Storage, TensorView};
use crate::backend::{Memory, Place};
use crate::error::Result;
use crate::layout::shape_error;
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

    /// The indices below `mid` on an axis, and the rest, as destinations that can be used at the same time.
    ///
    /// No view of one part reaches the other, so [`as_strided`](Self::as_strided) refuses them. Packed 4-bit elements
    /// split only between bytes.
    ///
    /// ```
    /// # use castiron::Tensor;
    /// let mut x = Tensor::from_vec(vec![1, 2, 3, 4], [2, 2])?;
    /// let (left, mut right) = x.view_mut()?.split_at(1, 1)?;
    /// right.update(|right| right + &left.view())?;
    /// assert_eq!(x.to_vec()?, [1, 3, 3, 7]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn split_at(self, axis: usize, mid: usize) -> Result<(Self, Self)> {
        let whole = &self.raw.layout;
        whole.check_writable()?;
        let layouts = [whole.slice(axis, ..mid, 1)?, whole.slice(axis, mid.., 1)?];
        let [first, second] = layouts.each_ref().map(|layout| layout.span());
        let are_apart = first.end.div_ceil(2) <= second.start / 2 || second.end.div_ceil(2) <= first.start / 2;
        if self.raw.bits == 4 && !are_apart && !layouts.iter().any(|layout| layout.has_whole_pairs()) {
            let reason = format!("at {mid} on axis {axis}, the parts' 4-bit elements would share bytes");
            return Err(shape_error("split", whole.shape(), reason));
        }
        let part = |layout| Self { raw: Raw { is_part: true, ..self.raw.with_layout(layout) }, element: PhantomData };
        Ok(layouts.map(part).into())
    }

    /// Lends the elements again, so that a narrower view can be taken without giving this one up.
    pub fn view_mut(&mut self) -> TensorViewMut<'_, T> {
        TensorViewMut { raw: self.raw.clone(), element: PhantomData }
    }
}
