//! Scaled casts: MX, NVFP4, scaled fp8 and integers, with the same bits on every device.
//!
//! A [`Scheme`] names a format, [`quantize`](crate::TensorView::quantize) applies it to a tensor or an expression, and
//! the resulting [`Quantized`] holds the elements and their scales.
//!
//! ```
//! use castiron::{Device, Tensor, quant::Scheme};
//!
//! let x = Tensor::from_vec(vec![3e5f32, -1e5, 0.001, 0.002], [2, 2])?.to_device(&Device::auto())?;
//! let q = x.quantize(Scheme::MXFP8)?;
//! assert_eq!(q.scales().shape(), [2, 1]);
//! assert_eq!(q.dequantize::<f32>()?.to_vec()?, [294912.0, -98304.0, 0.0009765625, 0.001953125]);
//! # Ok::<(), castiron::Error>(())
//! ```

mod dequantize;
mod pass;
mod prepare;
mod quantize;
mod quantized;
mod recipe;
mod scheme;
mod swizzle;
mod target;
mod task;

pub use quantized::{Parts, Quantized};
pub use scheme::{Group, ScaleRule, Scheme};
pub use target::{PartsMut, QuantizedMut, Target};
