//! Chains: `f32` operations, with the widenings before them and the narrowings or reductions after, as one loop.
//!
//! A loop for each operation would spend more time on its loads and stores than on its work. A chain keeps a *window*
//! of elements in registers instead, and takes it through a list of *links*. A window is large enough for the jump
//! from one link to the next to cost little.
#![cfg_attr(not(all(target_arch = "x86_64", target_feature = "sse2")), allow(dead_code, unused_variables))]

mod build;
mod link;
mod port;
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod x86;

pub(super) use build::{Term, build, can_link};
pub(super) use link::{Chain, REDUCED, Source, Target, WINDOW};
pub(super) use port::{Port, SHORTEST_RUN, Sweep, Writing};

use super::simd::{Ahead, Simd};
use crate::program::Kernel;
use smallvec::SmallVec;

impl Chain {
    pub fn is_available(simd: Simd) -> bool {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        return simd.has_avx2();
        #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
        false
    }

    pub fn can_serve(simd: Simd, kernel: &Kernel) -> bool {
        Self::is_available(simd) && kernel.nodes.len() <= build::MOST_NODES
    }

    pub fn has_avx512(simd: Simd) -> bool {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        return simd.has_avx512_bf16();
        #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
        false
    }

    fn is_as_wide_as(simd: Simd) -> bool {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        return simd.is_avx2() || simd.has_avx512_bf16();
        #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
        false
    }

    /// # Safety
    /// The level must have chains. Each port must be aligned and hold its values, and a target overlap no other port but
    /// as [`Writing::InPlace`] allows. If the chain reduces, a line must consist of whole runs, and if it packs, of whole bytes.
    pub unsafe fn run(&self, simd: Simd, sweep: Sweep<'_>, mut ahead: Ahead<'_>) {
        let sweep @ Sweep { ports, len, writing, .. } = sweep.joined();
        let starts_a_run = |port: &Port| len <= 1 << port.shift || len.is_multiple_of(1 << port.shift.min(5));
        let can_overlap = len >= WINDOW && writing != Writing::InPlace && ports.iter().all(starts_a_run);
        let swept = if can_overlap { len } else { len / WINDOW * WINDOW };
        // SAFETY: passed on from the caller.
        unsafe {
            if swept > 0 {
                self.run_windows(simd, &Sweep { len: swept, ..sweep }, &mut ahead);
            }
            if swept < len {
                self.run_ends(simd, &sweep, &mut ahead);
            }
        }
    }

    /// For lines of at least a window. The last window of each overlaps the one before it, if need be.
    unsafe fn run_windows(&self, simd: Simd, sweep: &Sweep<'_>, ahead: &mut Ahead<'_>) {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        // SAFETY: passed on from the caller.
        unsafe {
            x86::run(self, simd, sweep, ahead);
        }
    }

    /// What is left of each line after its whole windows goes through padded copies, a few lines at a time.
    unsafe fn run_ends(&self, simd: Simd, &Sweep { ports, lines, len, .. }: &Sweep<'_>, ahead: &mut Ahead<'_>) {
        type Pad = [u32; WINDOW];
        let (first, batch) = (len / WINDOW * WINDOW, lines.min(8));
        let mut memory = SmallVec::<[Pad; 32]>::new();
        memory.resize(batch * ports.len(), [0; WINDOW]);
        let padded = |(pad, port): (&mut [Pad], &Port)| Port {
            start: pad.as_mut_ptr().cast(),
            pitch: size_of::<Pad>() as isize,
            line_shift: 0,
            ..*port
        };
        let pads: SmallVec<[_; 8]> = memory.chunks_mut(batch).zip(ports).map(padded).collect();
        for top in (0..lines).step_by(batch) {
            let lines = batch.min(lines - top);
            let rests = |port: usize| {
                let pad = pads[port];
                (0..lines).map(move |line| (ports[port].rest(top + line, first, len), pad.line(line)))
            };
            // SAFETY: each rest lies within its port's line, and a pad holds a window of any type.
            unsafe {
                for ((values, bytes), pad) in (self.targets..ports.len()).flat_map(rests) {
                    pad.copy_from_nonoverlapping(values, bytes);
                }
                self.run_windows(simd, &Sweep { ports: &pads, lines, len: WINDOW, writing: Writing::Cached }, ahead);
                for ((values, bytes), pad) in (0..self.targets).flat_map(rests) {
                    values.copy_from_nonoverlapping(pad, bytes);
                }
            }
        }
    }
}
