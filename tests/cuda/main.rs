//! The CUDA runtime: streams, graphs, contexts, start-up and faults.

#[path = "../common/mod.rs"]
mod common;

mod allocations;
mod code;
mod contexts;
#[cfg(feature = "dlpack")]
mod dlpack;
mod faults;
mod graphs;
mod helpers;
mod launches;
mod layers;
mod pools;
mod start_up;
mod streams;
mod threads;

use castiron::cudarc::driver::CudaStream;
use castiron::{Device, Tensor};
use common::assert_refused;
use common::process::{Child, is_child};
use std::sync::Arc;

/// A new stream on the GPU in use.
fn stream() -> Option<Arc<CudaStream>> {
    Some(common::device("cuda")?.cuda_stream()?.context().new_stream().unwrap())
}

fn upload(device: &Device, values: &[i32]) -> Tensor<i32> {
    Tensor::from_vec(values.to_vec(), [values.len()]).unwrap().to_device(device).unwrap()
}

/// Runs a test in a process of its own with two GPUs, real or simulated, or says that it is skipped.
fn assert_on_two_gpus(test: impl FnOnce(&Device, &Device)) {
    if is_child() {
        test(&Device::cuda(0).unwrap(), &Device::cuda(1).unwrap());
    } else if common::device("cuda").is_some() {
        match std::env::var_os("CUDASIM_LIB").is_some() || castiron::cuda::device_count().unwrap() > 1 {
            true => drop(Child::run(&[("CUDASIM_DEVICES", "2")])),
            false => common::skip("it needs two GPUs"),
        }
    }
}
