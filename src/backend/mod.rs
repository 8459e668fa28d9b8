//! One executor per kind of device, behind one interface.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "std")]
mod interface;

#[cfg(feature = "std")]
pub(crate) use interface::{Backend, Buffer, Job, Memory, Place};
