//! Tells dependants where the CUDA headers are, and with the `nvcc` feature compiles kernels ahead of time.

#[cfg(feature = "nvcc")]
#[path = "build/mod.rs"]
mod ahead;

use std::{env, path::PathBuf};

fn main() {
    let kernels = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it")).join("kernels");
    println!("cargo::metadata=include={}", kernels.display());
    println!("cargo::rerun-if-changed=build.rs");

    #[cfg(feature = "nvcc")]
    if let Err(message) = ahead::build(&kernels) {
        message.lines().for_each(|line| println!("cargo::error={line}"));
    }
}
