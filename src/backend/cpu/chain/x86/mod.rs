//! Chains with AVX2.

mod exponents;
mod interpreter;
mod scaled;
mod step;
mod tables;
mod window;

use super::link::Chain;
use super::port::Sweep;
use crate::backend::cpu::simd::Ahead;
use smallvec::SmallVec;
use std::mem::MaybeUninit;
use step::{Binder, Steps};
use window::Window;

/// # Safety
/// See `Chain::run_windows`.
pub(super) unsafe fn run(chain: &Chain, sweep: &Sweep<'_>, ahead: &mut Ahead<'_>) {
    // Any constructor but `new` would move the whole vector, by a `memcpy` that crawls on some processors.
    let mut temporaries = SmallVec::<[MaybeUninit<Window>; 8]>::new();
    temporaries.reserve(chain.temporaries + 1);
    let mut steps = Steps::new();
    Binder { chain, sweep, temporaries: temporaries.as_mut_ptr().cast() }.bind(&mut steps);
    // SAFETY: the caller vouches for the processor and the ports, and the links and temporaries outlive the steps.
    unsafe {
        if !scaled::try_run(chain, &mut steps, sweep, ahead) && !tables::try_run(chain, &mut steps, sweep, ahead) {
            interpreter::run(&mut steps, sweep, ahead);
        }
    }
}
