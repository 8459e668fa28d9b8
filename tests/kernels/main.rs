//! The CUDA loops: their results against the CPU's, their memory traffic, and their machine code.

#[cfg(feature = "nvcc")]
mod ahead_of_time;
mod arithmetic;
mod boxes;
#[path = "../common/mod.rs"]
mod common;
mod costs;
mod counts;
mod groups;
mod large;
mod layouts;
mod machine_code;
mod operands;
mod permutations;
mod sources;
mod traffic;

use castiron::{DType, Device, Expr, Mode, Program};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// A test that counts launches or forbids compiling needs the GPU to itself.
static TURNS: RwLock<()> = RwLock::new(());

fn shared_gpu() -> Option<(&'static Device, RwLockReadGuard<'static, ()>)> {
    Some((common::device("cuda")?, TURNS.read().unwrap_or_else(PoisonError::into_inner)))
}

fn own_gpu() -> Option<(&'static Device, RwLockWriteGuard<'static, ()>)> {
    Some((common::device("cuda")?, TURNS.write().unwrap_or_else(PoisonError::into_inner)))
}

/// Whether the run was told to use CUDA with a compiler, so that a missing tool is a failure.
fn tools_are_required() -> bool {
    std::env::var("CASTIRON_DEVICES").is_ok_and(|names| names.contains("cuda"))
        && !std::env::var("CASTIRON_NVRTC").is_ok_and(|setting| setting == "off")
}

/// Says that the test is skipped if there is none.
fn has_nvrtc() -> bool {
    let Err(error) = castiron::cuda::compiler() else { return true };
    assert!(!tools_are_required(), "{error}");
    common::skip(error);
    false
}

fn cast_program(from: DType, to: DType, mode: Mode) -> Program {
    Program::new([Expr::input_of(from, 0).cast_to(to, mode)]).unwrap()
}
