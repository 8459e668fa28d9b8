//! Rotary position embeddings.

use super::widen;
use crate::layout::shape_error;
use crate::traits::{Float, Kind};
use crate::{Expr, Result, TensorView, TensorViewMut};

/// Turns each point `(a, b)` by an angle: `(a·cos − b·sin, b·cos + a·sin)`.
///
/// With tables of the input's type each product is rounded to it, as in transformers: `T(T(a·cos) − T(b·sin))`.
/// With tables of another type, usually `f32`, only the result is, as in Meta's Llama.
///
/// ```
/// # use castiron::{Pass, Tensor, nn::{self, Pairing}};
/// let mut head = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [4])?;
/// let mut pass = Pass::new();
/// pass.update(Pairing::Pairs.split_mut(head.view_mut()?)?, |points| nn::rope(points, 0.0f32, 1.0f32));
/// pass.run()?;
/// assert_eq!(head.to_vec()?, [-2.0, 1.0, -4.0, 3.0]);
/// # Ok::<(), castiron::Error>(())
/// ```
pub fn rope<'a, T: Float, A: Float>(
    (a, b): (impl Into<Expr<'a, T>>, impl Into<Expr<'a, T>>),
    cos: impl Into<Expr<'a, A>>,
    sin: impl Into<Expr<'a, A>>,
) -> (Expr<'a, T>, Expr<'a, T>) {
    let (first, second, cos, sin) = (a.into(), b.into(), cos.into(), sin.into());
    let like = if first.dtype() == cos.dtype() { first.clone().into_dyn() } else { widen(&first) };
    let [a, b] = [&first, &second].map(|x| widen(x).cast_like(&like));
    let [cos, sin] = [&cos, &sin].map(|table| widen(table).cast_like(&like));
    ((&a * &cos - &b * &sin).cast_like(&first), (b * cos + a * sin).cast_like(&second))
}

/// Which two elements of a head, the last axis, make a point for [`rope`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Elements `i` and `i + len / 2`, as in GPT-NeoX and transformers' Llama.
    Halves,
    /// Elements `2i` and `2i + 1`, as in GPT-J and Meta's Llama.
    Pairs,
}

impl Pairing {
    /// Views of each point's first element and of its second, in which the last axis is half as long.
    pub fn split<'a, T: Kind>(self, heads: &TensorView<'a, T>) -> Result<(TensorView<'a, T>, TensorView<'a, T>)> {
        let (shape, axis) = self.with_sides(heads.shape())?;
        let sides = heads.reshape_view(shape)?;
        Ok((sides.slice(axis, ..1)?.squeeze(axis)?, sides.slice(axis, 1..)?.squeeze(axis)?))
    }

    /// The same views as destinations.
    pub fn split_mut<T: Kind>(
        self,
        heads: TensorViewMut<'_, T>,
    ) -> Result<(TensorViewMut<'_, T>, TensorViewMut<'_, T>)> {
        let (shape, axis) = self.with_sides(heads.shape())?;
        let (first, second) = heads.reshape_view(shape)?.split_at(axis, 1)?;
        Ok((first.squeeze(axis)?, second.squeeze(axis)?))
    }

    /// The shape with the last axis as two, and which of those has length 2.
    fn with_sides(self, shape: &[usize]) -> Result<(Vec<usize>, usize)> {
        match (shape, self) {
            (&[ref outer @ .., len], Self::Halves) if len % 2 == 0 => {
                Ok(([outer, &[2, len / 2]].concat(), outer.len()))
            }
            (&[ref outer @ .., len], Self::Pairs) if len % 2 == 0 => Ok(([outer, &[len / 2, 2]].concat(), shape.len())),
            _ => Err(shape_error("pair the elements of", shape, "it needs a last axis of even length")),
        }
    }
}
