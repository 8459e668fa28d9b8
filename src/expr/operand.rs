//! What can be given to an operation: expressions, tensors and numbers.

use super::Expr;
use super::tree::Tree;
use crate::dtype::{DType, Element};
use crate::error::Error;
use crate::scalar::Number;
use crate::tensor::kind::Kind;
use crate::tensor::{Dyn, TensorView};

pub enum Argument<'a> {
    Tree(Tree<'a>),
    Number(Number),
    Absent,
}

pub trait IntoArgument<'a, T> {
    fn into_argument(self) -> Argument<'a>;
}

/// An operand of type `T`: an expression, a reference to one or to a tensor, or a value.
///
/// For [`Dyn`] the value is a [`Number`] or any element. A float type takes its nearest value; an integer type must hold it.
pub trait Operand<'a, T: Kind>: IntoArgument<'a, T> {}

/// An [`Operand`], or `None` for no bound.
///
/// For [`Dyn`], a number that excludes no value of the type is dropped, and any other is rounded inward.
pub trait Bound<'a, T: Kind>: IntoArgument<'a, T> {}

macro_rules! arguments {
    ($([$($generics:tt)*] $given:ty => $kind:ty as $role:ident $(+ $also:ident)?, |$value:ident| $argument:expr;)*) => {$(
        impl<'a, $($generics)*> IntoArgument<'a, $kind> for $given {
            fn into_argument(self) -> Argument<'a> {
                let $value = self;
                $argument
            }
        }
        arguments!(@roles [$($generics)*] $given => $kind: $role $($also)?);
    )*};
    (@roles [$($generics:tt)*] $given:ty => $kind:ty: $role:ident $($also:ident)?) => {
        impl<'a, $($generics)*> $role<'a, $kind> for $given {}
        arguments!(@roles [$($generics)*] $given => $kind: $($also)?);
    };
    (@roles $generics:tt $given:ty => $kind:ty:) => {};
}

arguments! {
    ['b: 'a, T: Kind] Expr<'b, T> => T as Bound + Operand, |expr| Argument::Tree(expr.tree);
    ['b: 'a, T: Kind] &Expr<'b, T> => T as Bound + Operand, |expr| Argument::Tree(expr.tree.clone());
    ['b: 'a, T: Kind] &TensorView<'b, T> => T as Bound + Operand, |tensor| Argument::Tree(tensor.lazy().tree);
    [T: Element] T => T as Bound + Operand, |value| Argument::Number(value.into());
    [T: Element] T => Dyn as Bound + Operand, |value| Argument::Number(value.into());
    [] Number => Dyn as Bound + Operand, |number| Argument::Number(number);
    [T: Element] Option<T> => T as Bound, |value| value.map_or(Argument::Absent, |value| Argument::Number(value.into()));
    [] Option<Number> => Dyn as Bound, |number| number.map_or(Argument::Absent, Argument::Number);
}

impl<'a> Argument<'a> {
    pub(super) fn dtype(&self) -> Option<DType> {
        match self {
            Self::Tree(tree) => Some(tree.dtype()),
            Self::Number(number) => number.dtype(),
            Self::Absent => None,
        }
    }

    /// As an operand of the operation `name` on `dtype`. `absent` is the bit pattern that `None` stands for.
    pub(super) fn operand(self, name: &str, dtype: DType, absent: u64) -> Tree<'a> {
        match self {
            Self::Tree(tree) => tree,
            Self::Absent => Tree::scalar(dtype, absent),
            Self::Number(number) => match number.to_operand(dtype) {
                Some(bits) => Tree::scalar(dtype, bits),
                None => Tree::failed(
                    dtype,
                    Error::Program { node: format!("`{name}`"), reason: format!("{number} is not a value of {dtype}") },
                ),
            },
        }
    }

    pub(super) fn bound(self, dtype: DType, is_min: bool) -> Tree<'a> {
        let (least, greatest) = dtype.format().extremes();
        match self {
            Self::Number(number) => match number.to_bound(dtype, is_min) {
                Ok(bits) => Tree::scalar(dtype, bits),
                Err(error) => Tree::failed(dtype, error),
            },
            other => other.operand("clip", dtype, if is_min { least } else { greatest }),
        }
    }
}
