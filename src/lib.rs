//! Correctly rounded elementwise kernels.
#![cfg_attr(not(feature = "std"), no_std)]

mod backend;
#[cfg(feature = "cuda")]
pub mod cuda;
mod dtype;
mod error;
#[cfg(feature = "std")]
mod expr;
#[cfg(feature = "std")]
mod interop;
#[cfg(feature = "std")]
mod layout;
#[cfg(any(feature = "wgpu", feature = "opencl"))]
mod objects;
#[cfg(feature = "opencl")]
pub mod opencl;
#[cfg(feature = "std")]
mod plan;
#[cfg(feature = "std")]
mod program;
#[cfg(feature = "std")]
pub mod quant;
mod scalar;
#[cfg(feature = "std")]
mod settings;
mod slice;
#[cfg(feature = "std")]
mod tensor;
#[cfg(feature = "wgpu")]
pub mod wgpu;

pub use dtype::{DType, Element, F4E2M1, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, I4, U4};
pub use error::{Error, Excerpt, Result};
pub use half::{bf16, f16};
#[cfg(feature = "std")]
pub use layout::{Dim, INFER, Order, TensorSpec};
#[cfg(feature = "std")]
pub use plan::Plan;
#[cfg(feature = "std")]
pub use {
    expr::{Expr, eval_all, eval_all_into},
    program::Program,
    tensor::{Device, Dyn, DynTensor, Tensor, TensorView, TensorViewMut},
};

/// The bounds that appear in the signatures of tensors and expressions. All are sealed, and none needs importing to be used.
#[cfg(feature = "std")]
pub mod traits {
    pub use crate::expr::{Bound, Operand, Outputs};
    pub use crate::tensor::kind::{Arithmetic, Bitwise, Float, Integer, Kind};
}
pub use scalar::{Mode, Number, Overflow, Round, cast, cast_with, clip};
pub use slice::{
    cast_array, cast_array_with, cast_in_place, cast_into, cast_into_with, clip_array, clip_in_place, clip_into,
};

#[cfg(feature = "cuda")]
pub use cudarc;
#[cfg(feature = "float4")]
pub use float4;
#[cfg(feature = "float8")]
pub use float8;
#[cfg(feature = "dlpack")]
pub use interop::dlpack;
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use {bytemuck, half, num_traits};
