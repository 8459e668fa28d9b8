//! Softmax, and the loss that is made of it.

use super::{refused, widen};
use crate::traits::{Float, Integer};
use crate::{DType, Dyn, Expr, Over};

/// `T(e × (1 / sum(e)))`, where `e = exp(x − max(x))`.
///
/// −∞ masks an element. A group with nothing else, or with NaN or +∞, gives NaN.
pub fn softmax<'a, T: Float>(x: impl Into<Expr<'a, T>>, over: impl Into<Over>) -> Expr<'a, T> {
    let (x, over) = (x.into(), over.into());
    let wide = widen(&x);
    let powers = (&wide - wide.max(over)).exp();
    (&powers * powers.sum(over).recip()).cast_like(&x)
}

/// `T(s − log(sum(exp(s))))`, where `s = x − max(x)`.
pub fn log_softmax<'a, T: Float>(x: impl Into<Expr<'a, T>>, over: impl Into<Over>) -> Expr<'a, T> {
    let (x, over) = (x.into(), over.into());
    let wide = widen(&x);
    let shifted = &wide - wide.max(over);
    (&shifted - shifted.exp().sum(over).log()).cast_like(&x)
}

/// Each row's loss, `−log_softmax(logits)[target]`, as an `f32` whatever the logits' type, so that it can be summed.
///
/// The classes are the last axis. `targets` is a tensor or an input with length 1 there, as the result has. A negative
/// target, such as PyTorch's −100, is ignored and gives 0. One past the last class gives +∞.
pub fn cross_entropy<'a, T: Float, I: Integer>(
    logits: impl Into<Expr<'a, T>>,
    targets: impl Into<Expr<'a, I>>,
) -> Expr<'a, f32> {
    let (logits, targets) = (widen(&logits.into()), one_for_each_row(&targets.into()));
    let (max, chosen) = (logits.max(-1), logits.index(-1).eq(&targets).select(&logits, f64::NEG_INFINITY).max(-1));
    let loss = (&logits - &max).exp().sum(-1).log() - (chosen - max);
    targets.lt(0).select(0.0, loss.cast::<f32>())
}

/// The gradient of each row's [`cross_entropy`] times `scale`, such as 1 over the number of rows that count:
/// `T((softmax(logits) − one_hot(target))·scale)`, and 0 in a row that is ignored.
pub fn cross_entropy_gradient<'a, T: Float, I: Integer>(
    logits: impl Into<Expr<'a, T>>,
    targets: impl Into<Expr<'a, I>>,
    scale: impl Into<Expr<'a, f32>>,
) -> Expr<'a, T> {
    let (logits, targets) = (logits.into(), one_for_each_row(&targets.into()));
    let shares = softmax(widen(&logits), -1);
    let errors = &shares - logits.index(-1).eq(&targets).cast_like(&shares);
    targets.lt(0).select::<Dyn>(0.0, errors * scale.into().cast_like(&shares)).cast_like(&logits)
}

/// Without the `repeat`, targets of shape `[n]` would broadcast along the classes of `[n, n]` logits.
fn one_for_each_row<'a, I: Integer>(targets: &Expr<'a, I>) -> Expr<'a, i64> {
    match targets.dtype() {
        dtype if dtype.is_integer() => targets.repeat(-1).cast_with(crate::Mode::SATURATE),
        other => refused(DType::I64, format!("the targets are {other}, not the numbers of classes")).typed(),
    }
}
