//! Tells dependants where the CUDA headers are.

use std::{env, path::PathBuf};

fn main() {
    let kernels = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it")).join("kernels");
    println!("cargo::metadata=include={}", kernels.display());
    println!("cargo::rerun-if-changed=build.rs");
}
