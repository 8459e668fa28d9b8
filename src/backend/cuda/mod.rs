//! The CUDA back end.

mod address;
mod buffer;
mod caster;
mod context;
mod driver;
pub(crate) mod loops;
pub(crate) mod nvrtc;
mod quant;
mod queue;
mod route;
mod staging;

pub(crate) use address::{Address, Turn};
pub(crate) use buffer::{DeviceBuffer, PinnedBuffer};
pub use caster::CASTER_HEADER;
pub(crate) use context::{Code, Context, Function};
pub(crate) use driver::During;
pub use driver::{Version, device_count, driver_version};
pub(crate) use queue::{Cuda, launch, open};
pub use route::{Route, route};
