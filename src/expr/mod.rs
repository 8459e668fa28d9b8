//! Lazy expressions: the typed way to write a [`Program`](crate::Program).

mod eager;
mod eval;
mod indexed;
mod list;
mod operand;
mod ops;
mod pass;
mod reduce;
mod target;
mod tree;

pub use eval::{Outputs, eval_all, eval_all_into};
pub use list::ListMut;
pub use operand::{Bound, Operand};
pub use pass::Pass;
pub use target::{Target, Targets};
pub(crate) use {
    pass::{Fit, Swizzler},
    tree::Flattened,
};

use crate::dtype::{DType, Element, to_raw};
use crate::error::Error;
use crate::program::{Operation, Placement};
use crate::scalar::Mode;
use crate::tensor::kind::Kind;
use crate::tensor::{Dyn, TensorView};
use std::{fmt, marker::PhantomData};
use tree::{Source, Tree};

/// A chain of elementwise operations and reductions that has not run yet. Evaluating it takes the fewest passes over
/// memory, usually one, and gives the same bits as running the steps one by one.
///
/// Operands have one type and broadcast as in NumPy. Building never fails: a mistake is reported by evaluation.
/// Cloning is cheap, and a subexpression used twice is computed once.
///
/// ```
/// # use castiron::{F8E4M3, Tensor};
/// let x = Tensor::from_vec(vec![-2.0f32, 3.0, 900.0], [3])?;
/// let q = (x.lazy() * 0.5).clip(-240.0, 240.0).cast::<F8E4M3>().eval()?;
/// assert_eq!(q.cast::<f32>()?.to_vec()?, [-1.0, 1.5, 240.0]);
/// # Ok::<(), castiron::Error>(())
/// ```
pub struct Expr<'a, T: Kind> {
    tree: Tree<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Kind> TensorView<'a, T> {
    /// Starts an expression. A tensor of rank 0 serves as a scalar in device memory.
    #[must_use]
    pub fn lazy(&self) -> Expr<'a, T> {
        Expr::new(Tree::tensor(self.raw.clone(), None))
    }
}

impl<'a, T: Element> Expr<'a, T> {
    /// A value of rank 0. It is a kernel argument, so another value compiles nothing.
    pub fn scalar(value: T) -> Self {
        Self::new(Tree::scalar(T::DTYPE, to_raw(value)))
    }

    /// Stands for an input of a [`Program`](crate::Program). Inputs are numbered from 0, with none left out.
    pub fn input(index: usize) -> Self {
        Self::new(Expr::input_of(T::DTYPE, index).tree)
    }

    /// Stands for what the destination of a [`Program`](crate::Program)'s output held, which it then updates in place.
    pub fn old(output: usize) -> Self {
        Self::new(Expr::old_of(T::DTYPE, output).tree)
    }

    /// An operation written as a CUDA C++ expression of its arguments `x0`, `x1` and so on. Other devices refuse it.
    ///
    /// The arguments have the types of `castiron/caster.cuh`, and the result is cast to `T`.
    /// A mistake in the code comes back as [`Error::Compile`].
    ///
    /// ```
    /// # use castiron::{Expr, Tensor};
    /// # let (a, b) = (Tensor::from_vec(vec![3.0f32], [1])?, Tensor::from_vec(vec![4.0f32], [1])?);
    /// // SAFETY: the code only reads its arguments.
    /// let length = unsafe { Expr::<f32>::custom("hypotf(x0, x1)", [a.lazy().into_dyn(), b.lazy().into_dyn()]) };
    /// # Ok::<(), castiron::Error>(())
    /// ```
    ///
    /// # Safety
    /// The code runs on the GPU unchecked. It must be one expression that depends only on its arguments, has no side
    /// effects, and is defined for every value of them.
    pub unsafe fn custom(code: &str, args: impl IntoIterator<Item = Expr<'a, Dyn>>) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { Expr::custom_of(T::DTYPE, code, args) }.typed()
    }
}

impl<'a> Expr<'a, Dyn> {
    /// Reads swizzled scales as the plain tensor that they stand for. It must be [repeated](Self::repeat) next.
    pub(crate) fn swizzled(scales: &TensorView<'a, Dyn>, placement: Placement) -> Self {
        Self::new(Tree::tensor(scales.raw.clone(), Some(Box::new(placement))))
    }

    /// [`Expr::input`] with a type chosen at run time.
    pub fn input_of(dtype: DType, index: usize) -> Self {
        Self::new(Tree::leaf(dtype, Source::Operation(Operation::Input(index))))
    }

    /// [`Expr::custom`] with a type chosen at run time.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn custom_of(dtype: DType, code: &str, args: impl IntoIterator<Item = Self>) -> Self {
        Self::new(Tree::apply(dtype, Operation::Custom(code.into()), args.into_iter().map(|arg| arg.tree)))
    }

    /// [`Expr::old`] with a type chosen at run time.
    pub fn old_of(dtype: DType, output: usize) -> Self {
        Self::new(Tree::leaf(dtype, Source::Operation(Operation::Old(output))))
    }
}

impl<'a, T: Kind> Expr<'a, T> {
    fn new(tree: Tree<'a>) -> Self {
        Self { tree, element: PhantomData }
    }

    /// Stands for a mistake, which evaluation reports.
    pub(crate) fn failed(dtype: DType, error: Error) -> Self {
        Self::new(Tree::failed(dtype, error))
    }

    /// The type of the result.
    pub fn dtype(&self) -> DType {
        self.tree.dtype()
    }

    /// Forgets the element type until run time.
    pub fn into_dyn(self) -> Expr<'a, Dyn> {
        Expr::new(self.tree)
    }

    /// Checks that the element type is `U`.
    #[must_use]
    pub fn typed<U: Element>(&self) -> Expr<'a, U> {
        match self.dtype() {
            found if found == U::DTYPE => Expr::new(self.tree.clone()),
            found => Expr::new(Tree::failed(U::DTYPE, Error::DTypeMismatch { expected: U::DTYPE, found })),
        }
    }

    /// Rounds once to `D`.
    #[must_use]
    pub fn cast<D: Element>(&self) -> Expr<'a, D> {
        self.cast_with(Mode::new())
    }

    /// [`cast`](Self::cast) with a choice of rounding and overflow.
    #[must_use]
    pub fn cast_with<D: Element>(&self, mode: Mode) -> Expr<'a, D> {
        self.cast_to(D::DTYPE, mode).typed()
    }

    /// [`cast_with`](Self::cast_with) to a type chosen at run time.
    #[must_use]
    pub fn cast_to(&self, dtype: DType, mode: Mode) -> Expr<'a, Dyn> {
        self.cast_from_offset(dtype, mode, Expr::scalar(mode.offset))
    }

    /// [`cast`](Self::cast) to the type of another expression, for code that is generic over [`Dyn`] too.
    #[must_use]
    pub fn cast_like<U: Kind>(&self, other: &Expr<'_, U>) -> Expr<'a, U> {
        Expr::new(self.cast_to(other.dtype(), Mode::new()).tree)
    }

    /// [`cast_like`](Self::cast_like) with a mode. If that is stochastic, `counter`, of rank 0, adds to its offset.
    #[must_use]
    pub fn cast_like_with<U: Kind>(&self, other: &Expr<'_, U>, mode: Mode, counter: Expr<'a, u64>) -> Expr<'a, U> {
        Expr::new(self.cast_from_offset(other.dtype(), mode, counter + mode.offset).tree)
    }

    /// A stochastic [`cast_with`](Self::cast_with) that adds the one element of `counter` to the mode's offset when it
    /// runs. Advance the counter inside a CUDA graph, and each replay draws new noise.
    #[must_use]
    pub fn cast_with_counter<D: Element>(&self, mode: Mode, counter: &TensorView<'a, u64>) -> Expr<'a, D> {
        match counter.reshape_view([0; 0]) {
            Ok(counter) => self.cast_from_offset(D::DTYPE, mode, counter.lazy() + mode.offset).typed(),
            Err(error) => Expr::failed(D::DTYPE, error),
        }
    }

    fn cast_from_offset(&self, dtype: DType, mode: Mode, offset: Expr<'a, u64>) -> Expr<'a, Dyn> {
        let value = self.tree.clone();
        Expr::new(match mode.seed {
            Some(seed) => Tree::apply(
                dtype,
                Operation::StochasticCast(mode.overflow),
                [value, Tree::scalar(DType::U64, seed), offset.tree],
            ),
            None => Tree::apply(dtype, Operation::Cast(mode.round, mode.overflow), [value]),
        })
    }

    /// The same bits as another type of that width, which may not be `bool`.
    #[must_use]
    pub fn reinterpret<D: Element>(&self) -> Expr<'a, D> {
        self.reinterpret_to(D::DTYPE).typed()
    }

    /// [`reinterpret`](Self::reinterpret) as a type chosen at run time.
    #[must_use]
    pub fn reinterpret_to(&self, dtype: DType) -> Expr<'a, Dyn> {
        Expr::new(Tree::apply(dtype, Operation::Reinterpret, [self.tree.clone()]))
    }
}

impl<T: Element> From<T> for Expr<'_, T> {
    fn from(value: T) -> Self {
        Self::scalar(value)
    }
}

impl<'a, 'b: 'a, T: Kind> From<&TensorView<'b, T>> for Expr<'a, T> {
    fn from(tensor: &TensorView<'b, T>) -> Self {
        tensor.lazy()
    }
}

impl<'a, 'b: 'a, T: Kind> From<&Expr<'b, T>> for Expr<'a, T> {
    fn from(expr: &Expr<'b, T>) -> Self {
        expr.clone()
    }
}

impl<T: Kind> Clone for Expr<'_, T> {
    fn clone(&self) -> Self {
        Self::new(self.tree.clone())
    }
}

/// Prints the program, or the mistake that evaluation would report.
impl<T: Kind> fmt::Debug for Expr<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match crate::Program::new([self.clone().into_dyn()]) {
            Ok(program) => program.fmt(f),
            Err(error) => write!(f, "invalid expression: {error}"),
        }
    }
}
