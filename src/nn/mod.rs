//! Ready-made operations for neural networks. Each is a plain expression of a few lines, so it fuses with what comes
//! before and after it, and can be copied and changed.
//!
//! Libraries round at different points, so each function says where it does. `T(…)` is one rounding to the input's
//! type, and all else is calculated in `f32`, or in `f64` for `f64`.
//!
//! An argument is an expression, a reference to one or to a tensor, or a value. Weights and tables may be of any float type.
//!
//! ```
//! use castiron::{F8E4M3, Tensor, bf16, nn};
//!
//! let x = Tensor::from_vec(vec![3.0f32, -3.0, 0.5, 0.5], [2, 2])?.cast::<bf16>()?;
//! let weight = Tensor::from_vec(vec![1.0f32, 2.0], [2])?;
//! let y = nn::rms_norm(&x, &weight, 1e-5).cast::<F8E4M3>().eval()?; // one launch
//! assert_eq!(y.cast::<f32>()?.to_vec()?, [1.0, -2.0, 1.0, 2.0]);
//! # Ok::<(), castiron::Error>(())
//! ```

mod adamw;
mod gate;
mod norm;
mod rope;
mod softmax;

pub use adamw::{AdamW, clip_factor};
pub use gate::{geglu, geglu_tanh, swiglu};
pub use norm::{layer_norm, llama_rms_norm, rms_norm};
pub use rope::{Pairing, rope};
pub use softmax::{cross_entropy, cross_entropy_gradient, log_softmax, softmax};

use crate::traits::Float;
use crate::{DType, Dyn, Error, Expr, Mode};

/// The same values in the type that the operations here calculate in: `f64` for `f64`, and `f32` for the other floats.
pub fn widen<'a, T: Float>(x: &Expr<'a, T>) -> Expr<'a, Dyn> {
    match x.dtype() {
        DType::F64 => x.clone().into_dyn(),
        DType::F32 | DType::F16 | DType::BF16 => x.cast_to(DType::F32, Mode::new()),
        other => refused(DType::F32, format!("it takes f16, bf16, f32 or f64, not {other}; cast to one of those")),
    }
}

/// A weight or a table in the type of what [`widen`] gave.
pub fn widen_like<'a, W: Float>(weight: Expr<'a, W>, wide: &Expr<'a, Dyn>) -> Expr<'a, Dyn> {
    widen(&weight).cast_like(wide)
}

fn refused<'a>(dtype: DType, reason: String) -> Expr<'a, Dyn> {
    Expr::failed(dtype, Error::Program { node: "an operation of `nn`".into(), reason })
}
