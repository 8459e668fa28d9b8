//! Tensors from and to other libraries, without a copy.

#[cfg(feature = "dlpack")]
pub mod dlpack;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(any(feature = "wgpu", feature = "opencl"))]
pub(crate) mod objects;
