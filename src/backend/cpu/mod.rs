//! The CPU back end.

#[cfg(feature = "std")]
mod device;
#[cfg(feature = "std")]
mod memory;
#[cfg(feature = "std")]
mod reference;

#[cfg(feature = "std")]
pub(crate) use {device::Cpu, memory::adopt};
