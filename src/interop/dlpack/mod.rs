//! Exchange with NumPy, PyTorch, JAX, CuPy and others through DLPack, on the CPU and CUDA.
//!
//! In Python a [`ManagedTensor`] travels in a capsule named `dltensor_versioned`, and an [`UnversionedTensor`], which is
//! all that JAX speaks, in one named `dltensor`. `examples/dlpack` shows both directions.

mod export;
mod format;
mod import;
mod overlap;

pub use super::Rejected;
pub use export::{allocate, export, hand_over, share, unversioned};
pub use format::{Description, ManagedTensor, PADDED, READ_ONLY, UnversionedTensor};
pub use import::{borrow, borrow_mut, import, import_unversioned};
pub use overlap::may_overlap;
