//! Chains with AVX2 or AVX-512.

mod avx2;
mod avx512;
mod exponents;
mod interpreter;
mod scaled;
mod scaled_avx512;
mod step;
mod tables;
mod window;

use super::link::Chain;
use super::port::Sweep;
use crate::backend::cpu::simd::{Ahead, Simd};
use smallvec::SmallVec;
use std::mem::MaybeUninit;
use step::{Binder, Steps, for_each_line};
use window::{Temporary, Window};

/// # Safety
/// See `Chain::run_windows`.
pub(super) unsafe fn run(chain: &Chain, simd: Simd, sweep: &Sweep<'_>, ahead: &mut Ahead<'_>) {
    let run = if simd.has_avx512_bf16() { run_in::<avx512::Avx512> } else { run_in::<avx2::Avx2> };
    // SAFETY: passed on from the caller, and the level has that window.
    unsafe { run(chain, sweep, ahead) }
}

unsafe fn run_in<W: Window>(chain: &Chain, sweep: &Sweep<'_>, ahead: &mut Ahead<'_>) {
    // Any constructor but `new` would move the whole vector, by a `memcpy` that crawls on some processors.
    let mut temporaries = SmallVec::<[MaybeUninit<Temporary>; 8]>::new();
    temporaries.reserve(chain.temporaries + 1);
    let mut steps = Steps::new();
    Binder { chain, sweep, temporaries: temporaries.as_mut_ptr().cast() }.bind::<W>(&mut steps);
    // SAFETY: the caller vouches for the processor and the ports, and the links and temporaries outlive the steps.
    unsafe {
        let is_done = (W::IS_AVX512 && scaled_avx512::try_run(&mut steps, sweep, ahead))
            || scaled::try_run::<W>(chain, &mut steps, sweep, ahead)
            || tables::try_run::<W>(chain, &mut steps, sweep, ahead);
        if !is_done {
            for_each_line::<W>(&mut steps, sweep, |steps, stretch| W::run_stretch(steps, stretch, ahead));
        }
    }
}
