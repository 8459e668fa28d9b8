//! Evaluating expressions.

use super::Expr;
use super::tree::{Flattened, Source, Tree, call, flatten, flatten_from};
use crate::error::Result;
use crate::layout::{Dims, Order, TensorSpec};
use crate::plan::Plan;
use crate::program::{Program, counts};
use crate::tensor::kind::Kind;
use crate::tensor::{Device, Dyn, Elementwise, Tensor, TensorViewMut};

impl Flattened<'_> {
    /// All but the first, which they use, and whose inputs then come first.
    pub fn after<'t>(expressions: &'t [Expr<'_, Dyn>]) -> Result<Flattened<'t>> {
        flatten_from(&expressions.iter().map(|expr| &expr.tree).collect::<Vec<_>>(), 1, &[])
    }

    /// The shape of the first output.
    pub fn shape(&self) -> Result<Dims<usize>> {
        Ok(counts(&self.program.result_extents(&self.tensors, None)?[0]))
    }

    /// The program, which need not be cut, over its own tensors.
    pub fn pass(&self) -> Result<Elementwise<'_>> {
        self.program.elementwise(&self.program.with_olds(&self.tensors, None)?, None)
    }
}

impl<T: Kind> Expr<'_, T> {
    pub(crate) fn flatten(&self) -> Result<Flattened<'_>> {
        flatten(&[&self.tree], &[])
    }

    /// Runs into a new tensor on the inputs' device, in their axis order.
    pub fn eval(&self) -> Result<Tensor<T>> {
        Ok(Tensor::from_raw(call(&[&self.tree], &[])?.evaluate()?.remove(0)))
    }

    /// [`eval`](Self::eval) with a chosen axis order.
    pub fn eval_ordered(&self, order: Order<'_>) -> Result<Tensor<T>> {
        let Flattened { program, tensors } = self.flatten()?;
        let output = program.allocate_outputs(&tensors, order)?.remove(0);
        // SAFETY: the output is new.
        unsafe { program.write(&tensors, &[(&output).into()])? };
        Ok(Tensor::from_raw(output))
    }

    /// The type, shape and strides of what [`eval`](Self::eval) would give. Nothing runs.
    pub fn spec(&self) -> Result<TensorSpec> {
        let flattened = self.flatten()?;
        let layout = if flattened.program.lowered.kernel.is_shaped() {
            let inputs: Vec<_> = flattened.tensors.iter().map(|tensor| tensor.placement()).collect();
            flattened.program.new_outputs(&inputs, Order::Keep)?.remove(0).layout
        } else {
            flattened.pass()?.result_layout(Order::Keep)?
        };
        Ok(TensorSpec::of(self.dtype(), self.dtype().packed_bits(), &layout))
    }

    /// Runs into a new tensor on any device: a transfer with a cast, a clip or a new layout on the way.
    ///
    /// Casts and clips run on the side that leaves fewer bytes to cross the bus. Arithmetic runs where the inputs are.
    ///
    /// ```
    /// # use castiron::{Device, Order, Tensor, bf16};
    /// let x = Tensor::from_vec(vec![1.0f32; 6], [2, 3])?;
    /// let y = x.lazy().cast::<bf16>().eval_on(&Device::auto(), Order::ColumnMajor)?;
    /// assert_eq!(y.strides(), [1, 2]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn eval_on(&self, device: &Device, order: Order<'_>) -> Result<Tensor<T>> {
        let flattened = self.flatten()?;
        if flattened.program.lowered.kernel.is_shaped() {
            return self.eval_ordered(order)?.to_device(device);
        }
        let pass = flattened.pass()?;
        pass.run_on(device, pass.result_layout(order)?).map(Tensor::from_raw)
    }

    /// Runs into an existing view on the inputs' device, to whose shape the result broadcasts. Allocates no device memory,
    /// except scratch for reductions that take several passes.
    pub fn eval_into(&self, destination: &mut TensorViewMut<'_, T>) -> Result<()> {
        // SAFETY: a mutable view is exclusive, and this one is borrowed mutably.
        unsafe { call(&[&self.tree], &[])?.write(&[(&destination.raw).into()], &[]) }
    }

    /// Compiles all that [`eval`](Self::eval) needs for tensors of these shapes and layouts, and runs nothing. One that
    /// only dequantises and computes element by element is then ready for every size.
    ///
    /// To prepare for ranges of shapes, see [`Program::prepare`].
    pub fn prepare(&self) -> Result<()> {
        let Flattened { program, tensors } = self.flatten()?;
        let Some(device) = tensors.first().map(|tensor| &tensor.raw.device) else { return Ok(()) };
        let inputs: Vec<_> = tensors.iter().map(|tensor| tensor.placement()).collect();
        let outputs = program.new_outputs(&inputs, Order::Keep)?;
        let schedule = device.with_options(|options| program.cut(inputs, &outputs, options))?;
        schedule.passes.iter().try_for_each(|pass| device.backend.prepare(&pass.kernel, &pass.plan))
    }

    /// The loop that [`eval_ordered`](Self::eval_ordered) would run, or the last of several.
    ///
    /// ```
    /// # use castiron::{Order, Tensor};
    /// let x = Tensor::from_vec(vec![0u8; 6], [2, 3])?.transpose(0, 1)?;
    /// assert!(x.lazy().plan(Order::Keep)?.to_string().starts_with("flat loop over [6]"));
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn plan(&self, order: Order<'_>) -> Result<Plan> {
        let flattened = self.flatten()?;
        if flattened.program.lowered.kernel.is_shaped() {
            return flattened.program.last_plan(
                flattened.tensors.iter().map(|tensor| tensor.placement()).collect(),
                None,
                order,
            );
        }
        let pass = flattened.pass()?;
        let inputs: Vec<_> = pass.inputs.iter().map(|input| (&input.layout, input.bits)).collect();
        Ok(Plan::new(&inputs, &[(&pass.result_layout(order)?, self.dtype().packed_bits())], &pass.positions))
    }
}

impl<T: Kind> TensorViewMut<'_, T> {
    /// Replaces the elements, in place, with an expression of their old values.
    pub fn update<'a>(&mut self, expression: impl FnOnce(Expr<'a, T>) -> Expr<'a, T>) -> Result<()> {
        let old = Tree::leaf(self.raw.dtype, Source::Destination { is_listed: false });
        let new = expression(Expr::new(old.clone()));
        // SAFETY: a mutable view is exclusive, and this one is borrowed mutably.
        unsafe { call(&[&new.tree], &[Some(&old)])?.write(&[(&self.raw).into()], &[]) }
    }
}

impl Program {
    /// The program that computes these expressions in one pass.
    ///
    /// Each [`Expr::input`] keeps its number. Tensors become the inputs after those, in the order of their first use.
    pub fn new<'a>(outputs: impl IntoIterator<Item = Expr<'a, Dyn>>) -> Result<Self> {
        let outputs: Vec<_> = outputs.into_iter().map(|output| output.tree).collect();
        Ok(flatten(&outputs.iter().collect::<Vec<_>>(), &[])?.program)
    }
}

/// Evaluates a tuple of expressions together, computing what they share once. They have one shape unless any reduces.
///
/// ```
/// # use castiron::{Tensor, bf16};
/// let x = Tensor::from_vec(vec![1.0f32, f32::NAN], [2])?.lazy();
/// let (narrow, bad) = castiron::eval_all((x.cast::<bf16>(), x.is_nan()))?;
/// assert_eq!(bad.to_vec()?, [false, true]);
/// # Ok::<(), castiron::Error>(())
/// ```
pub fn eval_all<O: Outputs>(outputs: O) -> Result<O::Tensors> {
    outputs.eval(sealed::Token)
}

/// [`eval_all`] into a tuple of existing views.
pub fn eval_all_into<O: Outputs>(outputs: O, destinations: O::Views<'_>) -> Result<()> {
    outputs.eval_into(destinations, sealed::Token)
}

pub(super) mod sealed {
    /// Keeps other crates from calling or implementing the methods that take it.
    pub struct Token;
}

/// A tuple of two to four expressions. For more, use a [`Program`].
pub trait Outputs {
    /// A tuple with a [`Tensor`] for each.
    type Tensors;
    /// A tuple with a [`TensorViewMut`] for each.
    type Views<'v>;

    #[doc(hidden)]
    fn eval(self, token: sealed::Token) -> Result<Self::Tensors>;
    #[doc(hidden)]
    fn eval_into(self, destinations: Self::Views<'_>, token: sealed::Token) -> Result<()>;
}

macro_rules! tuple_outputs {
    ($($kind:ident $index:tt),*) => {
        impl<$($kind: Kind),*> Outputs for ($(Expr<'_, $kind>,)*) {
            type Tensors = ($(Tensor<$kind>,)*);
            type Views<'v> = ($(TensorViewMut<'v, $kind>,)*);

            fn eval(self, _: sealed::Token) -> Result<Self::Tensors> {
                let outputs = call(&[$(&self.$index.tree),*], &[])?.evaluate()?;
                Ok(($(Tensor::from_raw(outputs[$index].clone()),)*))
            }

            fn eval_into(self, destinations: Self::Views<'_>, _: sealed::Token) -> Result<()> {
                // SAFETY: mutable views are exclusive, and these are owned.
                unsafe { call(&[$(&self.$index.tree),*], &[])?.write(&[$((&destinations.$index.raw).into()),*], &[]) }
            }
        }
    };
}

tuple_outputs!(A 0, B 1);
tuple_outputs!(A 0, B 1, C 2);
tuple_outputs!(A 0, B 1, C 2, D 3);
