//! What can be given to an operation: expressions, tensors and numbers.

use super::Expr;
use super::tree::Tree;
use crate::dtype::{DType, Element};
use crate::error::Error;
use crate::program::{Op, Primitive};
use crate::scalar::Number;
use crate::tensor::kind::Kind;
use crate::tensor::{Dyn, TensorView};
use crate::{F4E2M1, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, bf16, f16};

pub enum Argument<'a> {
    Tree(Tree<'a>),
    /// With the type that it takes if no other operand has one.
    Number(Number, Option<DType>),
    Absent,
}

pub trait IntoArgument<'a, T> {
    fn into_argument(self) -> Argument<'a>;
}

/// An operand of type `T`: an expression, a reference to one or to a tensor, or a value.
///
/// For [`Dyn`] the value is a [`Number`] or any element, and for a float narrower than `f32` it may be an `f32` or `f64`.
///
/// - Arithmetic on `f16` and `bf16` holds such a number as `f32`, and rounds only its result.
/// - A comparison takes the float type's nearest value, so that `x.eq(0.1)` can hold. NaN, a number beyond the type's
///   range and one that would become zero are compared as they are.
/// - Elsewhere a float type takes its nearest value. An integer type must hold the number.
pub trait Operand<'a, T: Kind>: IntoArgument<'a, T> {}

/// An [`Operand`], or `None` for no bound.
///
/// A number of another type is dropped if it excludes no value of `T`, and is otherwise rounded inward.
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
    [T: Element] T => T as Bound + Operand, |value| Number::from(value).into();
    [T: Element] T => Dyn as Bound + Operand, |value| Number::from(value).into();
    [] Number => Dyn as Bound + Operand, |number| number.into();
    [T: Element] Option<T> => T as Bound, |value| value.map_or(Argument::Absent, |value| Number::from(value).into());
    [] Option<Number> => Dyn as Bound, |number| number.map_or(Argument::Absent, Argument::from);
}

/// Rust has no literals of these types.
macro_rules! literals_beside {
    ($($narrow:ty),*) => {
        arguments! {$(
            [] f32 => $narrow as Bound + Operand, |value| Argument::Number(value.into(), Some(<$narrow>::DTYPE));
            [] f64 => $narrow as Bound + Operand, |value| Argument::Number(value.into(), Some(<$narrow>::DTYPE));
        )*}
    };
}

literals_beside!(f16, bf16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F6E2M3, F6E3M2, F4E2M1);

impl From<Number> for Argument<'_> {
    fn from(number: Number) -> Self {
        Self::Number(number, number.dtype())
    }
}

impl<'a> Argument<'a> {
    pub(super) fn dtype(&self) -> Option<DType> {
        match self {
            Self::Tree(tree) => Some(tree.dtype()),
            Self::Number(_, dtype) => *dtype,
            Self::Absent => None,
        }
    }

    /// As an operand of `op` on `dtype`. `absent` is the bit pattern that `None` stands for.
    pub(super) fn operand(self, op: Op, dtype: DType, absent: u64) -> Tree<'a> {
        let number = match self {
            Self::Tree(tree) => return tree,
            Self::Absent => return Tree::scalar(dtype, absent),
            Self::Number(number, _) => number,
        };
        // The number's type decides, not its value, so that another value compiles nothing.
        let held = if number.dtype() == Some(dtype) { dtype } else { op.number_type(dtype) };
        if op.signature().is_predicate && dtype.is_float() && number.dtype() != Some(dtype) {
            return Tree::scalar(held, number.to_comparand(dtype, held, op.neighbour_side()));
        }
        match number.to_operand(held) {
            Some(bits) => Tree::scalar(held, bits),
            None => {
                let (node, reason) =
                    (format!("`{}`", op.signature().name), format!("{number} is not a value of {dtype}"));
                Tree::failed(dtype, Error::Program { node, reason })
            }
        }
    }

    pub(super) fn bound(self, dtype: DType, is_min: bool) -> Tree<'a> {
        let (least, greatest) = dtype.format().extremes();
        match self {
            Self::Number(number, _) => match number.to_bound(dtype, is_min) {
                Ok(bits) => Tree::scalar(dtype, bits),
                Err(error) => Tree::failed(dtype, error),
            },
            other => other.operand(Primitive::Clip.into(), dtype, if is_min { least } else { greatest }),
        }
    }
}
