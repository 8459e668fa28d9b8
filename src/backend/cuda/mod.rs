//! The CUDA back end.

mod address;
mod caster;
mod route;

pub(crate) use address::Address;
pub use caster::CASTER_HEADER;
pub use route::{Route, route};
