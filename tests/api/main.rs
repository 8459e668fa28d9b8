//! The public API, on every device in use.

#[path = "../common/mod.rs"]
mod common;

mod accuracy;
mod environment;
mod expressions;
mod indexed;
mod interop;
mod launches;
mod lists;
mod numbers;
mod passes;
mod programs;
mod random_programs;
mod reductions;
mod reference;
mod repeats;
mod scalars;
mod stochastic;
mod transfers;
mod types;
mod views;

use castiron::{Device, Element, Error, Result, Tensor};
use common::assert_refused;

/// A tensor of rank 1 on a device.
fn vector<T: Element>(device: &Device, elements: &[T]) -> Tensor<T> {
    Tensor::from_vec(elements.to_vec(), [elements.len()]).unwrap().to_device(device).unwrap()
}

/// Whether the device's functions use IEEE arithmetic. WGSL does not promise it.
fn has_exact_arithmetic(device: &Device) -> bool {
    !device.to_string().starts_with("wgpu")
}

/// `None`, and a note, if a device other than the CPU and CUDA refuses the work.
fn unless_unsupported<T>(device: &Device, result: Result<T>) -> Option<T> {
    match result {
        Err(error @ Error::Unsupported { .. }) if !device.is_cpu() && !device.is_cuda() => {
            common::skip(error);
            None
        }
        other => Some(other.unwrap_or_else(|error| panic!("on {device}: {error}"))),
    }
}
