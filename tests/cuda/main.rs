//! The CUDA runtime: streams, graphs, contexts, start-up and faults.

#[path = "../common/mod.rs"]
mod common;

mod allocations;
mod code;
mod faults;
mod graphs;
mod start_up;
mod streams;
mod threads;

use castiron::cudarc::driver::CudaStream;
use common::assert_refused;
use std::sync::Arc;

/// A new stream on the GPU in use.
fn stream() -> Option<Arc<CudaStream>> {
    Some(common::device("cuda")?.cuda_stream()?.context().new_stream().unwrap())
}
