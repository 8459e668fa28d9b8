//! One expression over many tensors of different shapes.

use super::Expr;
use super::eval::sealed::Token;
use super::target::{Lent, Raws, Target};
use super::tree::{Tree, flatten_lists};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Layout, Order, shape_error};
use crate::program::counts;
use crate::scalar::Mode;
use crate::tensor::kind::{Arithmetic, Kind};
use crate::tensor::{Dyn, Listed, Raw, Tensor, TensorView};

/// Destinations that a [`Pass`](crate::Pass) writes one after another, as [`Expr::list`] reads its tensors.
///
/// ```
/// # use castiron::{Expr, ListMut, Pass, Tensor};
/// let mut weights = [Tensor::from_vec(vec![1.0f32; 2], [2])?, Tensor::from_vec(vec![1.0f32], [1, 1])?];
/// let gradients = [Tensor::from_vec(vec![0.0f32, 3.0], [2])?, Tensor::from_vec(vec![4.0f32], [1, 1])?];
///
/// let gradient = Expr::list(&gradients);
/// let norm = (&gradient * &gradient).list_sum()?.lazy().sqrt();
/// let mut pass = Pass::new();
/// pass.update(ListMut::new(&mut weights), |weight| weight - gradient / norm * 2.5);
/// pass.run()?;
/// assert_eq!((weights[0].to_vec()?, weights[1].to_vec()?), (vec![1.0, -0.5], vec![-1.0]));
/// # Ok::<(), castiron::Error>(())
/// ```
pub struct ListMut<'a, T: Kind>(Lent<'a, T>);

/// The one type of a list's tensors.
fn dtype_of<T: Kind>(raws: &[Raw<'_>]) -> Result<DType> {
    let unknown = || Error::Program {
        node: "a list".into(),
        reason: "it is empty, and its type is not known at compile time".into(),
    };
    let expected = T::KNOWN.or(raws.first().map(|raw| raw.dtype)).ok_or_else(unknown)?;
    let other = raws.iter().find(|raw| raw.dtype != expected);
    other.map_or(Ok(expected), |other| Err(Error::DTypeMismatch { expected, found: other.dtype }))
}

impl<'a, T: Kind> ListMut<'a, T> {
    /// Takes tensors or views of one type, such as `&mut Vec<Tensor<T>>`.
    pub fn new(destinations: impl IntoIterator<Item: Target<'a, Kind = T>>) -> Self {
        let raws: Result<Vec<_>> = destinations.into_iter().map(|destination| destination.lend(Token).one()).collect();
        Self(match raws.and_then(|raws| Ok((dtype_of::<T>(&raws)?, raws))) {
            Ok((dtype, raws)) => Lent::new(dtype, Ok(Raws::List(raws))),
            Err(error) => Lent::new(T::KNOWN.unwrap_or(DType::F32), Err(error)),
        })
    }
}

impl<'a, 'b: 'a, T: Kind> Target<'a> for ListMut<'b, T> {
    type Kind = T;

    fn lend(self, _: Token) -> Lent<'a, T> {
        self.0
    }
}

impl<'a, T: Kind> Expr<'a, T> {
    /// Stands for each of these tensors in turn. They have one type, and any shapes and layouts.
    ///
    /// The expression then has a result for each, with the bits that it would have alone; but stochastic offsets run
    /// on from one to the next. Other lists must be as long, and other tensors serve every turn. On CUDA one launch
    /// takes dozens of tensors.
    pub fn list<'t, 'b: 'a + 't>(tensors: impl IntoIterator<Item = &'t TensorView<'b, T>>) -> Self {
        let raws: Vec<Raw<'a>> = tensors.into_iter().map(|tensor| tensor.raw.clone()).collect();
        match dtype_of::<T>(&raws) {
            Ok(dtype) => Self::new(Tree::list(dtype, raws)),
            Err(error) => Self::failed(raws.first().map_or(DType::F32, |raw| raw.dtype), error),
        }
    }

    /// Runs into a new tensor for each of a [list](Self::list)'s.
    pub fn eval_list(&self) -> Result<Vec<Tensor<T>>> {
        let listed = flatten_lists(&[&self.tree], 0, &[])?;
        let allocate = |turn| {
            let inputs: Vec<_> = listed.inputs_at(turn).map(|input| input.placement()).collect();
            Raw::allocate(
                &listed.device(),
                self.dtype(),
                listed.program.new_outputs(&inputs, Order::Keep)?.remove(0).layout,
            )
        };
        let results = (0..listed.turns(&[])?).map(allocate).collect::<Result<Vec<_>>>()?;
        // SAFETY: the results are new.
        unsafe { listed.write(&[&results])? };
        Ok(results.into_iter().map(Tensor::from_raw).collect())
    }

    /// Runs an expression that has one element for each tensor of a [list](Self::list), such as its `sum(..)`, into a
    /// new vector of those.
    ///
    /// ```
    /// # use castiron::{Expr, Tensor};
    /// let tensors = [Tensor::from_vec(vec![1, 2, 3], [3])?, Tensor::from_vec(vec![4; 4], [2, 2])?];
    /// assert_eq!(Expr::list(&tensors).sum(..).stack()?.to_vec()?, [6, 16]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn stack(&self) -> Result<Tensor<T>> {
        if self.dtype().bits() == 4 {
            // Turns run side by side, so no two may share a byte.
            let wide = self.cast::<f32>().stack()?;
            return wide.lazy().cast_like(self).eval();
        }
        let listed = flatten_lists(&[&self.tree], 0, &[])?;
        let vector = Raw::allocate(&listed.device(), self.dtype(), Layout::flat(listed.turns(&[])?))?;
        // SAFETY: the vector is new.
        unsafe { write_stacked(&listed, &vector)? };
        Ok(Tensor::from_raw(vector))
    }

    /// The greatest element in all of a [list](Self::list), as a tensor of rank 0. See [`max`](Self::max).
    pub fn list_max(&self) -> Result<Tensor<T>> {
        self.over_list(|x| x.max(..))
    }

    /// The same for [`min`](Self::min).
    pub fn list_min(&self) -> Result<Tensor<T>> {
        self.over_list(|x| x.min(..))
    }

    /// The same for [`amax`](Self::amax).
    pub fn list_amax(&self) -> Result<Tensor<T>> {
        self.over_list(|x| x.amax(..))
    }

    fn over_list(&self, reduce: impl Fn(&Self) -> Self) -> Result<Tensor<T>> {
        reduce(&reduce(self).stack()?.lazy()).eval()?.reshape_view([0; 0])
    }
}

impl<T: Arithmetic> Expr<'_, T> {
    /// The [`sum`](Self::sum) of all of a [list](Self::list), as a tensor of rank 0. Each tensor is summed by itself,
    /// and then those sums by the same tree, in the list's order. `f16` and `bf16` round once, at the end.
    pub fn list_sum(&self) -> Result<Tensor<T>> {
        let wide = if matches!(self.dtype(), DType::F16 | DType::BF16) { DType::F32 } else { self.dtype() };
        let sums: Tensor<Dyn> = self.cast_to(wide, Mode::new()).sum(..).stack()?;
        sums.lazy().sum(..).cast_like(self).eval()?.reshape_view([0; 0])
    }
}

/// # Safety
/// Nothing else may use the vector, which has an element of a byte or more for each turn.
unsafe fn write_stacked(listed: &Listed<'_>, vector: &Raw<'_>) -> Result<()> {
    let element = |turn: usize| {
        let shape = counts(&listed.program.result_extents(&listed.inputs_at(turn).collect::<Vec<_>>(), None)?[0]);
        if shape.iter().any(|&len| len != 1) {
            return Err(shape_error("stack a result of", &shape, "it must have one element; reduce it over `..`"));
        }
        Ok(vector.with_layout(vector.layout.slice(0, turn..=turn, 1)?.squeeze(0)?.broadcast(&shape)?))
    };
    let elements = (0..vector.layout.len()).map(element).collect::<Result<Vec<_>>>()?;
    // SAFETY: the elements are apart, and the caller vouches for the rest.
    unsafe { listed.write(&[&elements]) }
}
