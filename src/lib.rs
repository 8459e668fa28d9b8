//! Cast, clip, copy, transpose, reduce, quantise and fuse on CUDA and the CPU, for 23 types and any layout.
//! Each cast is rounded once and has the same bits on every device.
//!
//! | Your data | Start with |
//! |---|---|
//! | One value | [`cast`], [`cast_with`], [`clip`] |
//! | A slice or an array | [`cast_into`], [`clip_in_place`], [`cast_array`] |
//! | A cudarc buffer | [`cuda::StreamExt`] |
//! | A tensor, on any [`Device`] | [`Tensor`], whose methods are on [`TensorView`] |
//! | A chain of operations, a norm or a softmax | [`Expr`], and [`Program`] to hold one as a value |
//! | Norms, losses, RoPE and AdamW, ready-made | [`nn`] |
//! | The same work at every step | [`Launch`] |
//! | Several results at once, or in place | [`Pass`] |
//! | Rows by index; hundreds of tensors | [`TensorView::take`], [`Expr::put_into`]; [`Expr::list`] |
//! | Weights to scale down to fp8 or fp4 | [`quant`] |
//!
//! A name's ending means the same at every level:
//!
//! | Ending | The call |
//! |---|---|
//! | `_into`, `_in_place` | Writes to a destination that you own, or over its source |
//! | `_with` | Takes a [`Mode`] |
//! | `_to` | Takes a [`DType`] that is known only at run time, and a mode if it rounds |
//! | `_ordered` | Takes an [`Order`] |
//!
//! ```
//! use castiron::{Device, F8E4M3, Tensor};
//!
//! let x = Tensor::from_vec(vec![-2.0f32, 3.0, 900.0], [3])?.to_device(&Device::auto())?;
//! let q = (x.lazy() * 0.5).clip(-240.0, 240.0).cast::<F8E4M3>().eval()?; // one kernel
//! assert_eq!(q.cast::<f32>()?.to_vec()?, [-1.0, 1.5, 240.0]);
//! # Ok::<(), castiron::Error>(())
//! ```
//!
//! The README lists the Cargo features, and the manual is in the crate's `docs` folder.
#![cfg_attr(not(feature = "std"), no_std)]

mod backend;
mod dtype;
mod error;
mod scalar;
mod slice;

pub use dtype::{DType, Element, F4E2M1, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, I4, U4};
pub use error::{Error, Excerpt, Result};
pub use half::{bf16, f16};
pub use scalar::{Mode, Number, Overflow, Round, cast, cast_with, clip};
pub use slice::{
    cast_array, cast_array_with, cast_in_place, cast_in_place_with, cast_into, cast_into_with, clip_array,
    clip_in_place, clip_into,
};

#[cfg(feature = "std")]
mod expr;
#[cfg(feature = "std")]
mod interop;
#[cfg(feature = "std")]
mod launch;
#[cfg(feature = "std")]
mod layout;
#[cfg(feature = "std")]
pub mod nn;
#[cfg(feature = "std")]
mod plan;
#[cfg(feature = "std")]
mod program;
#[cfg(feature = "std")]
pub mod quant;
#[cfg(feature = "std")]
mod recent;
#[cfg(feature = "std")]
mod settings;
#[cfg(feature = "std")]
mod tensor;

#[cfg(feature = "std")]
pub use {
    expr::{Expr, ListMut, Pass, eval_all, eval_all_into},
    launch::Launch,
    layout::{Dim, INFER, Order, TensorSpec},
    plan::Plan,
    program::{Over, Program},
    tensor::{Device, Dyn, DynTensor, Tensor, TensorView, TensorViewMut},
};

/// The bounds in the signatures of tensors and expressions. All are sealed, and none needs importing to be used.
#[cfg(feature = "std")]
pub mod traits {
    pub use crate::expr::{Bound, Operand, Outputs, Target, Targets};
    pub use crate::launch::{Destination, Source};
    pub use crate::tensor::kind::{Arithmetic, Bitwise, Float, Integer, Kind};
}

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "opencl")]
pub mod opencl;
#[cfg(feature = "wgpu")]
pub mod wgpu;
#[cfg(feature = "dlpack")]
pub use interop::dlpack;

// The crates whose types appear in the API.
#[cfg(feature = "cuda")]
pub use cudarc;
#[cfg(feature = "float4")]
pub use float4;
#[cfg(feature = "float8")]
pub use float8;
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use {bytemuck, half, num_traits};

/// Compiles and runs the manual's examples.
#[cfg(all(doctest, feature = "cuda"))]
mod manual {
    macro_rules! pages {
        ($($page:ident = $file:literal),*) => {$(
            #[doc = include_str!(concat!("../", $file, ".md"))]
            mod $page {}
        )*};
    }

    pages!(
        readme = "README",
        numerics = "docs/numerics",
        layouts = "docs/layouts",
        expressions = "docs/expressions",
        passes = "docs/passes",
        nn = "docs/nn",
        quantisation = "docs/quantisation",
        cuda = "docs/cuda",
        caster = "docs/caster",
        cpu = "docs/cpu",
        backends = "docs/backends"
    );
}
