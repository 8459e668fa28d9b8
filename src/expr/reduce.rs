//! The reductions of expressions.

use super::Expr;
use super::tree::Tree;
use crate::dtype::DType;
use crate::program::{Operation, Over, Reduction};
use crate::tensor::kind::{Arithmetic, Float, Kind};

macro_rules! reductions {
    ($family:ident -> $result:ty { $($(#[$doc:meta])+ $method:ident = $how:ident;)* }) => {
        impl<'a, T: $family> Expr<'a, T> {$(
            $(#[$doc])+
            #[must_use]
            pub fn $method(&self, over: impl Into<Over>) -> Expr<'a, $result> {
                let dtype = Reduction::$how.result(self.dtype()).unwrap_or(self.dtype());
                Expr::new(Tree::apply(dtype, Operation::Reduce(Reduction::$how, over.into()), [self.tree.clone()]))
            }
        )*}
    };
}

reductions!(Arithmetic -> T {
    /// The sum of each group, by a fixed tree in which neighbours pair up first, so that its bits depend on the group's
    /// elements alone. `f16` and `bf16` add in `f32` and round once. Integers wrap. The sum of nothing is 0.
    ///
    /// Reduced axes stay, with length 1, so the result broadcasts back. See [`Over`] for the groups.
    ///
    /// ```
    /// # use castiron::Tensor;
    /// let x = Tensor::from_vec(vec![1.0f32, 3.0, 2.0, 6.0], [2, 2])?.lazy();
    /// assert_eq!(x.sum(1).eval()?.shape(), [2, 1]);
    /// assert_eq!((&x / x.sum(1)).eval()?.to_vec()?, [0.25, 0.75, 0.25, 0.75]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    sum = Sum;
});

reductions!(Float -> T {
    /// The unrounded [`sum`](Self::sum) of each group, divided by its number of elements.
    mean = Mean;
});

reductions!(Kind -> T {
    /// The greatest element of each group; NaN if any is. −0 is below +0. An empty group is an error.
    max = Max;
    /// The least element of each group; NaN if any is. −0 is below +0. An empty group is an error.
    min = Min;
    /// The largest magnitude in each group; NaN if any element is, and 0 if there is none.
    amax = Amax;
});

reductions!(Kind -> i64 {
    /// The number, within its group, of the first [`max`](Self::max) or the first NaN.
    argmax = ArgMax;
    /// The number, within its group, of the first [`min`](Self::min) or the first NaN.
    argmin = ArgMin;
});

impl<'a, T: Kind> Expr<'a, T> {
    /// Each element's number in its group, which must be of whole axes. The other axes have length 1, and no element
    /// is read. It makes masks, and picks one element of each group.
    ///
    /// ```
    /// # use castiron::Tensor;
    /// let x = Tensor::from_vec(vec![1, 2, 3, 4], [2, 2])?.lazy();
    /// assert_eq!(x.index(1).le(x.index(0)).select(&x, 0).eval()?.to_vec()?, [1, 0, 3, 4]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    #[must_use]
    pub fn index(&self, over: impl Into<Over>) -> Expr<'a, i64> {
        Expr::new(Tree::apply(DType::I64, Operation::Index(over.into()), [self.tree.clone()]))
    }

    /// Takes each element of a tensor to stand for a group, as the result of a reduction does. It is how stored scales
    /// meet their elements. `self` must be a tensor or an [input](Self::input), with nothing applied to it yet.
    ///
    /// ```
    /// # use castiron::{Over, Tensor};
    /// let (x, scales) = (Tensor::from_vec(vec![1, 2, 3], [3])?, Tensor::from_vec(vec![10, 100], [2])?);
    /// assert_eq!((x.lazy() * scales.lazy().repeat(Over::blocks(0, 2))).eval()?.to_vec()?, [10, 20, 300]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    #[must_use]
    pub fn repeat(&self, over: impl Into<Over>) -> Self {
        Self::new(Tree::apply(self.dtype(), Operation::Repeat(over.into()), [self.tree.clone()]))
    }
}
