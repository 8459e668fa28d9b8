//! Gated activations.

use crate::Expr;
use crate::traits::Float;

/// `T(T(silu(gate))·up)`, as `F.silu(gate) * up` rounds. To round once, cast both to `f32` first.
pub fn swiglu<'a, T: Float>(gate: impl Into<Expr<'a, T>>, up: impl Into<Expr<'a, T>>) -> Expr<'a, T> {
    gate.into().silu() * up.into()
}

/// [`swiglu`] with [`gelu`](Expr::gelu).
pub fn geglu<'a, T: Float>(gate: impl Into<Expr<'a, T>>, up: impl Into<Expr<'a, T>>) -> Expr<'a, T> {
    gate.into().gelu() * up.into()
}

/// [`swiglu`] with [`gelu_tanh`](Expr::gelu_tanh), as in Gemma.
pub fn geglu_tanh<'a, T: Float>(gate: impl Into<Expr<'a, T>>, up: impl Into<Expr<'a, T>>) -> Expr<'a, T> {
    gate.into().gelu_tanh() * up.into()
}
