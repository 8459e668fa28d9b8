//! The CUDA back end.

mod address;
mod buffer;
mod capture;
mod caster;
mod context;
mod current;
#[cfg_attr(not(feature = "dlpack"), allow(dead_code))]
mod deferred;
mod driver;
mod foreign;
mod functor;
mod groups;
mod launcher;
mod list;
pub(crate) mod loops;
pub(crate) mod nvrtc;
mod packed;
mod peer;
mod pinned;
mod pool;
mod queue;
mod recording;
mod route;
mod staging;
mod stream;
#[cfg(target_os = "linux")]
mod stub;
mod unprepared;

pub(crate) use address::{Address, Turn};
pub(crate) use buffer::DeviceBuffer;
pub use caster::CASTER_HEADER;
pub(crate) use context::{Code, Context, Function};
pub(crate) use current::{Current, bind_if_none};
#[cfg(feature = "dlpack")]
pub(crate) use deferred::{DropAfter, try_join};
pub use driver::{Version, device_count, driver_version};
pub(crate) use foreign::borrow_stream;
pub(crate) use launcher::Launcher;
pub(crate) use pinned::PinnedBuffer;
pub(crate) use queue::{Cuda, launch, open};
pub(crate) use recording::{ADDRESS_PERIOD, Recording, Room};
pub use route::{Route, route};
