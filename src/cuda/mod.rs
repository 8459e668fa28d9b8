//! Cast and clip on your own cudarc buffers and streams.

pub use crate::backend::cuda::{CASTER_HEADER, Route, route};
