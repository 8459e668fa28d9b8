//! What a [`Pass`] can write to.

use super::eval::sealed::Token;
use super::{Expr, Pass};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::tensor::kind::Kind;
use crate::tensor::{Raw, TensorView, TensorViewMut};
use std::marker::PhantomData;

/// Elements that are lent for writing for `'a`, or the reason why they were not.
pub struct Lent<'a, T> {
    pub(super) dtype: DType,
    pub(super) raws: Result<Raws<'a>>,
    element: PhantomData<T>,
}

pub(super) enum Raws<'a> {
    One(Raw<'a>),
    List(Vec<Raw<'a>>),
}

impl<'a, T> Lent<'a, T> {
    pub(super) fn new(dtype: DType, raws: Result<Raws<'a>>) -> Self {
        Self { dtype, raws, element: PhantomData }
    }

    pub(super) fn one(self) -> Result<Raw<'a>> {
        match self.raws? {
            Raws::One(raw) => Ok(raw),
            Raws::List(_) => Err(Error::Storage { action: "write to a list here", reason: "one tensor is needed" }),
        }
    }
}

/// A [`TensorViewMut`], a mutable reference to one or to a tensor, or a [`ListMut`](crate::ListMut). Sealed.
pub trait Target<'a> {
    /// Its element type.
    type Kind: Kind;

    #[doc(hidden)]
    fn lend(self, token: Token) -> Lent<'a, Self::Kind>;
}

impl<'a, 'b: 'a, T: Kind> Target<'a> for Lent<'b, T> {
    type Kind = T;

    fn lend(self, _: Token) -> Lent<'a, T> {
        self
    }
}

impl<'a, 'b: 'a, T: Kind> Target<'a> for TensorViewMut<'b, T> {
    type Kind = T;

    fn lend(self, _: Token) -> Lent<'a, T> {
        Lent::new(self.dtype(), Ok(Raws::One(self.raw)))
    }
}

impl<'a, 'b: 'a, T: Kind> Target<'a> for &'b mut TensorViewMut<'_, T> {
    type Kind = T;

    fn lend(self, token: Token) -> Lent<'a, T> {
        self.view_mut().lend(token)
    }
}

impl<'a, 'b: 'a, T: Kind> Target<'a> for &'b mut TensorView<'_, T> {
    type Kind = T;

    fn lend(self, _: Token) -> Lent<'a, T> {
        Lent::new(self.dtype(), self.view_mut().map(|view| Raws::One(view.raw)))
    }
}

/// What [`Pass::update`] takes: a [`Target`], a tuple of two to six, or a `Vec` of them.
pub trait Targets<'a> {
    /// An expression for each, in the same arrangement.
    type Values;

    /// Adds an output for each, and gives their old values.
    #[doc(hidden)]
    fn join(self, pass: &mut Pass<'a>, token: Token) -> Self::Values;
    #[doc(hidden)]
    fn in_order(values: &Self::Values, token: Token) -> Vec<Expr<'a, crate::Dyn>>;
}

impl<'a, D: Target<'a>> Targets<'a> for D {
    type Values = Expr<'a, D::Kind>;

    fn join(self, pass: &mut Pass<'a>, token: Token) -> Self::Values {
        pass.add_updated(self.lend(token))
    }

    fn in_order(values: &Self::Values, _: Token) -> Vec<Expr<'a, crate::Dyn>> {
        vec![values.clone().into_dyn()]
    }
}

impl<'a, D: Target<'a>> Targets<'a> for Vec<D> {
    type Values = Vec<Expr<'a, D::Kind>>;

    fn join(self, pass: &mut Pass<'a>, _: Token) -> Self::Values {
        self.into_iter().map(|destination| pass.add_updated(destination.lend(Token))).collect()
    }

    fn in_order(values: &Self::Values, _: Token) -> Vec<Expr<'a, crate::Dyn>> {
        values.iter().map(|value| value.clone().into_dyn()).collect()
    }
}

macro_rules! tuple_destinations {
    ($($name:ident $index:tt),*) => {
        impl<'a, $($name: Target<'a>),*> Targets<'a> for ($($name,)*) {
            type Values = ($(Expr<'a, $name::Kind>,)*);

            fn join(self, pass: &mut Pass<'a>, _: Token) -> Self::Values {
                ($(pass.add_updated(self.$index.lend(Token)),)*)
            }

            fn in_order(values: &Self::Values, _: Token) -> Vec<Expr<'a, crate::Dyn>> {
                vec![$(values.$index.clone().into_dyn()),*]
            }
        }
    };
}

tuple_destinations!(A 0, B 1);
tuple_destinations!(A 0, B 1, C 2);
tuple_destinations!(A 0, B 1, C 2, D 3);
tuple_destinations!(A 0, B 1, C 2, D 3, E 4);
tuple_destinations!(A 0, B 1, C 2, D 3, E 4, F 5);
