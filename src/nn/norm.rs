//! Norms over the last axis.

use super::{widen, widen_like};
use crate::traits::Float;
use crate::{Dyn, Expr};

fn over_root_mean_square<'a>(x: &Expr<'a, Dyn>, eps: f64) -> Expr<'a, Dyn> {
    x * ((x * x).mean(-1) + eps).rsqrt()
}

/// RMSNorm over the last axis, rounded once: `T(x·r·w)`, where `r = 1 / √(mean(x²) + eps)`.
///
/// This is how `torch.nn.functional.rms_norm` rounds. For Gemma's, pass `weight.lazy().cast::<f32>() + 1.0`.
pub fn rms_norm<'a, T: Float, W: Float>(
    x: impl Into<Expr<'a, T>>,
    weight: impl Into<Expr<'a, W>>,
    eps: f64,
) -> Expr<'a, T> {
    let x = x.into();
    let normed = over_root_mean_square(&widen(&x), eps);
    (&normed * widen_like(weight.into(), &normed)).cast_like(&x)
}

/// [`rms_norm`] rounded twice, as transformers' Llama does it: `T(T(x·r)·w)`.
pub fn llama_rms_norm<'a, T: Float, W: Float>(
    x: impl Into<Expr<'a, T>>,
    weight: impl Into<Expr<'a, W>>,
    eps: f64,
) -> Expr<'a, T> {
    let x = x.into();
    let normed = widen(&over_root_mean_square(&widen(&x), eps).cast_like(&x));
    (&normed * widen_like(weight.into(), &normed)).cast_like(&x)
}

/// LayerNorm over the last axis, rounded once: `T(c·r·w + b)`, where `c = x − mean(x)` and `r = 1 / √(mean(c²) + eps)`.
///
/// The variance comes from the centred values, so a large mean costs it no accuracy. For no bias, pass `0.0f32`.
pub fn layer_norm<'a, T: Float, W: Float, B: Float>(
    x: impl Into<Expr<'a, T>>,
    weight: impl Into<Expr<'a, W>>,
    bias: impl Into<Expr<'a, B>>,
    eps: f64,
) -> Expr<'a, T> {
    let x = x.into();
    let wide = widen(&x);
    let normed = over_root_mean_square(&(&wide - wide.mean(-1)), eps);
    (normed * widen_like(weight.into(), &wide) + widen_like(bias.into(), &wide)).cast_like(&x)
}
