//! The CUDA runtime: streams, graphs, contexts, start-up and faults.

#[path = "../common/mod.rs"]
mod common;

mod allocations;
mod code;
mod faults;
mod graphs;
mod process;
mod start_up;
mod streams;
mod threads;

use castiron::cudarc::driver::CudaStream;
use std::sync::Arc;

/// A new stream on the GPU in use.
fn stream() -> Option<Arc<CudaStream>> {
    Some(common::device("cuda")?.cuda_stream()?.context().new_stream().unwrap())
}

#[track_caller]
fn assert_refused<T, E: std::fmt::Display>(result: Result<T, E>, words: &[&str]) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` should mention {words:?}");
}
