//! Rows that a tensor of indices chooses.

use super::tree::Tree;
use super::{Expr, Pass, Target};
use crate::error::Result;
use crate::program::Operation;
use crate::scalar::Mode;
use crate::tensor::TensorView;
use crate::tensor::kind::{Integer, Kind};

impl<'a, T: Kind> TensorView<'a, T> {
    /// The rows along `axis` that `indices` names, as the start of an expression. The axes of `indices` take the place
    /// of that one. An index outside the axis gives zero bits, so −1 marks padding.
    ///
    /// ```
    /// # use castiron::Tensor;
    /// let (table, ids) = (Tensor::from_vec(vec![1, 2, 3, 4], [2, 2])?, Tensor::from_vec(vec![1, -1, 0], [3])?);
    /// assert_eq!((table.take(0, &ids) * 10).eval()?.to_vec()?, [30, 40, 0, 0, 10, 20]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    #[must_use]
    pub fn take<I: Integer>(&self, axis: usize, indices: impl Into<Expr<'a, I>>) -> Expr<'a, T> {
        self.lazy().take(axis, indices)
    }
}

impl<'a, T: Kind> Expr<'a, T> {
    /// See [`TensorView::take`]. `self` must be a tensor or an [input](Self::input), with nothing applied to it yet.
    #[must_use]
    pub fn take<I: Integer>(&self, axis: usize, indices: impl Into<Expr<'a, I>>) -> Self {
        Self::new(Tree::apply(self.dtype(), Operation::Take(axis), [self.tree.clone(), indices.into().tree]))
    }

    /// An output that is written as by [`put_into`](Self::put_into), for a [`Program`](crate::Program).
    #[must_use]
    pub fn put<I: Integer>(&self, axis: usize, indices: impl Into<Expr<'a, I>>) -> Self {
        Self::new(Tree::apply(self.dtype(), Operation::Put(axis), [self.tree.clone(), indices.into().tree]))
    }

    /// Runs into the rows of `destination` that [`take`](TensorView::take) would read, to whose shape the result
    /// broadcasts. An index outside the axis writes nothing.
    ///
    /// Where an index repeats, each element gets the value of one of its writers, and on the CPU that of the last.
    ///
    /// ```
    /// # use castiron::Tensor;
    /// let (mut cache, slots) = (Tensor::from_vec(vec![0; 6], [3, 2])?, Tensor::from_vec(vec![2, -1], [2])?);
    /// Tensor::from_vec(vec![1, 2, 3, 4], [2, 2])?.lazy().put_into(&mut cache, 0, &slots)?;
    /// assert_eq!(cache.to_vec()?, [0, 0, 0, 0, 1, 2]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn put_into<'b, I: Integer>(
        &self,
        destination: impl Target<'b, Kind = T>,
        axis: usize,
        indices: impl Into<Expr<'a, I>>,
    ) -> Result<()> {
        let mut pass = Pass::new();
        pass.write(destination.lend(super::eval::sealed::Token), self.put(axis, indices));
        pass.run()
    }
}

impl<'a, I: Integer> Expr<'a, I> {
    /// Which indices name no row of an axis of this length, leaving out −1. Its `max` says whether any does.
    ///
    /// ```
    /// # use castiron::Tensor;
    /// let ids = Tensor::from_vec(vec![-2, -1, 0, 3], [4])?;
    /// assert_eq!(ids.lazy().out_of_range(3).eval()?.to_vec()?, [true, false, false, true]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    #[must_use]
    pub fn out_of_range(&self, len: usize) -> Expr<'a, bool> {
        let indices = self.cast_with::<i64>(Mode::SATURATE);
        indices.lt(-1) | indices.ge(i64::try_from(len).unwrap_or(i64::MAX))
    }
}
