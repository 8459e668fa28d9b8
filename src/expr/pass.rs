//! Several results from one pass over memory.

use super::Expr;
use super::eval::sealed::Token;
use super::target::{Lent, Raws, Target, Targets};
use super::tree::{Flattened, Source, Tree, call, flatten, flatten_lists};
use crate::error::{Error, Result};
use crate::program::{Placement, Program};
use crate::tensor::kind::{Integer, Kind};
use crate::tensor::{Dyn, Operand, Raw, TensorView};
use std::sync::Arc;

/// Expressions with their destinations, which run together and compute what they share once.
///
/// Every expression sees the destinations as they were before the pass. Results of one shape take one launch, with
/// the values of their rows and blocks; others take the fewest. A mistake is reported by [`run`](Self::run).
///
/// ```
/// # use castiron::{Pass, Tensor, bf16};
/// let (mut residual, update) = (Tensor::from_vec(vec![1.0f32, 2.0], [2])?, Tensor::from_vec(vec![2.0f32, 2.0], [2])?);
/// let mut unit = Tensor::from_vec(vec![bf16::ZERO; 2], [2])?;
///
/// let mut pass = Pass::new();
/// let sum = pass.update(&mut residual, |old| old + &update);
/// pass.write(&mut unit, (&sum / sum.amax(0)).cast());
/// pass.run()?;
/// assert_eq!((residual.to_vec()?, unit.cast::<f32>()?.to_vec()?), (vec![3.0, 4.0], vec![0.75, 1.0]));
/// # Ok::<(), castiron::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a pass does nothing until it is run"]
pub struct Pass<'a> {
    outputs: Vec<Output<'a>>,
    error: Option<Error>,
}

struct Output<'a> {
    value: Tree<'a>,
    /// Nothing else uses them for `'a`.
    raws: Raws<'a>,
    old: Option<Tree<'a>>,
    fit: Fit,
}

impl Output<'_> {
    fn operand(&self) -> Result<Operand<'_>> {
        match &self.raws {
            Raws::One(raw) => Ok(Operand { raw, swizzled: self.fit.swizzled.as_ref() }),
            Raws::List(_) => Err(Error::Storage { action: "write to a list here", reason: "only `Pass::run` does" }),
        }
    }

    fn list(&self) -> Result<&[Raw<'_>]> {
        let reason = "the other destinations of the pass are lists, each tensor of which would write it; give it a pass of its own";
        if let Raws::List(raws) = &self.raws {
            Ok(raws)
        } else {
            Err(Error::Storage { action: "write to a tensor", reason })
        }
    }
}

/// What a part of a quantised value asks beyond other destinations.
#[derive(Default)]
pub(crate) struct Fit {
    /// The result must have the destination's shape, and not broadcast to it.
    pub is_exact: bool,
    /// See `Operand::swizzled`.
    pub swizzled: Option<Placement>,
    /// Gives that at other shapes.
    pub swizzler: Option<Arc<dyn Swizzler>>,
    /// Its padding is to be made zero.
    pub needs_clearing: bool,
}

/// Where swizzled scales lie, for elements of any shape.
pub(crate) trait Swizzler: Send + Sync {
    fn stored_shape(&self, elements: &[usize]) -> Result<Vec<usize>>;

    /// `scales` must hold the stored shape.
    fn placement(&self, elements: &[usize], scales: &Placement) -> Result<Placement>;
}

impl<'a> Pass<'a> {
    /// A pass that writes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes a result, which broadcasts to the destination's shape.
    pub fn write<D: Target<'a>>(&mut self, destination: D, value: impl Into<Expr<'a, D::Kind>>) {
        self.write_fitted(destination, value.into(), Fit::default());
    }

    /// Writes a result to the rows that `indices` names, as [`Expr::put_into`] does.
    pub fn put<D: Target<'a>, I: Integer>(
        &mut self,
        destination: D,
        axis: usize,
        indices: impl Into<Expr<'a, I>>,
        value: impl Into<Expr<'a, D::Kind>>,
    ) {
        self.write(destination, value.into().put(axis, indices));
    }

    /// Replaces the elements of one destination, or of each in a tuple, with expressions of their old values.
    /// Gives the new values, for the rest of this pass.
    ///
    /// ```
    /// # use castiron::{Pass, Tensor};
    /// let mut x = Tensor::from_vec(vec![1, 2, 10, 20], [4])?;
    /// let mut pass = Pass::new();
    /// pass.update(x.view_mut()?.split_at(0, 2)?, |(low, high)| (&high - &low, high + low));
    /// pass.run()?;
    /// assert_eq!(x.to_vec()?, [9, 18, 11, 22]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn update<D: Targets<'a>>(
        &mut self,
        destinations: D,
        expressions: impl FnOnce(D::Values) -> D::Values,
    ) -> D::Values {
        let first = self.outputs.len();
        let new = expressions(destinations.join(self, Token));
        let (values, outputs) = (D::in_order(&new, Token), &mut self.outputs[first..]);
        if values.len() == outputs.len() {
            outputs.iter_mut().zip(values).for_each(|(output, value)| output.value = value.tree);
        } else {
            let reason = format!("it was given {} destinations but {} values", outputs.len(), values.len());
            self.fail(Error::Program { node: "`update`".into(), reason });
        }
        new
    }

    /// Queues the work on the first destination's device. It needs scratch memory only if it takes several launches.
    pub fn run(self) -> Result<()> {
        if self.outputs.iter().any(|output| matches!(output.raws, Raws::List(_))) {
            self.error.clone().map_or(Ok(()), Err)?;
            let ((roots, olds), lists) =
                (self.trees(), self.outputs.iter().map(Output::list).collect::<Result<Vec<_>>>()?);
            // SAFETY: the destinations were lent for writing, and are still borrowed.
            return unsafe { flatten_lists(&roots, 0, &olds)?.write(&lists) };
        }
        if self.error.is_none()
            && !self.outputs.is_empty()
            && !self.outputs.iter().any(|output| output.fit.needs_clearing)
        {
            let ((roots, olds), outputs) = (self.trees(), self.operands()?);
            // SAFETY: the destinations were lent for writing, and are still borrowed.
            return unsafe { call(&roots, &olds)?.write(&outputs, &self.exact()) };
        }
        let Some((Flattened { program, tensors }, outputs)) = self.flatten()? else { return Ok(()) };
        program.check_writing(&tensors, &outputs)?;
        // SAFETY: the destinations were lent for writing, and are still borrowed.
        unsafe {
            self.padded().try_for_each(|raw| raw.clear())?;
            program.write(&tensors, &outputs)
        }
    }

    /// Refuses the types, shapes and destinations that [`run`](Self::run) would, and writes nothing. It takes no lists.
    pub fn check(&self) -> Result<()> {
        let Some((Flattened { program, tensors }, outputs)) = self.flatten()? else { return Ok(()) };
        program.check_writing(&tensors, &outputs)
    }

    /// The program that it runs, and the tensors that are that program's last inputs, as [`bind`](Self::bind) counts them.
    pub fn program(&self) -> Result<(Program, Vec<TensorView<'_, Dyn>>)> {
        let empty = || Error::Program { node: "the pass".into(), reason: "it has no destination".into() };
        let (Flattened { program, tensors }, _) = self.flatten()?.ok_or_else(empty)?;
        Ok((program, tensors.iter().map(|tensor| TensorView::from_raw(tensor.raw.clone())).collect()))
    }

    /// Each output's value, and its old one if it is updated.
    fn trees(&self) -> (Vec<&Tree<'a>>, Vec<Option<&Tree<'a>>>) {
        self.outputs.iter().map(|output| (&output.value, output.old.as_ref())).unzip()
    }

    fn exact(&self) -> Vec<usize> {
        (0..self.outputs.len()).filter(|&output| self.outputs[output].fit.is_exact).collect()
    }

    fn operands(&self) -> Result<Vec<Operand<'_>>> {
        self.outputs.iter().map(Output::operand).collect()
    }

    /// The program with its inputs, and its destinations; or `None` if there are none.
    pub(crate) fn flatten_unchecked(&self) -> Result<Option<(Flattened<'_>, Vec<Operand<'_>>)>> {
        self.error.clone().map_or(Ok(()), Err)?;
        if self.outputs.is_empty() {
            return Ok(None);
        }
        let ((roots, olds), outputs) = (self.trees(), self.operands()?);
        Ok(Some((flatten(&roots, &olds)?, outputs)))
    }

    /// The same, once results that may not broadcast are found to have their destinations' shapes.
    pub(crate) fn flatten(&self) -> Result<Option<(Flattened<'_>, Vec<Operand<'_>>)>> {
        let Some((flattened, outputs)) = self.flatten_unchecked()? else { return Ok(None) };
        flattened.program.check_exact(&flattened.tensors, &outputs, &self.exact())?;
        Ok(Some((flattened, outputs)))
    }

    /// For each destination.
    pub(crate) fn swizzlers(&self) -> impl Iterator<Item = Option<&Arc<dyn Swizzler>>> {
        self.outputs.iter().map(|output| output.fit.swizzler.as_ref())
    }

    /// The destinations that are to be cleared before the program runs.
    pub(crate) fn padded(&self) -> impl Iterator<Item = &Raw<'_>> {
        self.outputs
            .iter()
            .filter(|output| output.fit.needs_clearing)
            .flat_map(Output::operand)
            .map(|operand| operand.raw)
    }

    pub(crate) fn write_fitted<D: Target<'a>>(&mut self, destination: D, value: Expr<'a, D::Kind>, fit: Fit) {
        match destination.lend(Token).raws {
            Ok(raws) => self.outputs.push(Output { value: value.tree, raws, old: None, fit }),
            Err(error) => self.fail(error),
        }
    }

    /// Adds an output that keeps its old value, and gives that.
    pub(super) fn add_updated<T: Kind>(&mut self, Lent { dtype, raws, .. }: Lent<'a, T>) -> Expr<'a, T> {
        let old = Tree::leaf(dtype, Source::Destination { is_listed: matches!(raws, Ok(Raws::List(_))) });
        match raws {
            Ok(raws) => {
                self.outputs.push(Output { value: old.clone(), raws, old: Some(old.clone()), fit: Fit::default() })
            }
            Err(error) => self.fail(error),
        }
        Expr::new(old)
    }

    /// Keeps the first mistake for `run` to report.
    pub(crate) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }
}
