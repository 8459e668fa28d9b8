//! Casts, clips and functions of one block, each as a short route through shared loops.

mod clip;
mod float;
#[cfg(feature = "std")]
mod function;
#[allow(dead_code, reason = "portable builds have no hand-written loops")]
mod groups;
mod integer;
#[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
mod neon;
mod round;
mod routing;
mod stage;
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
pub(super) mod x86;

pub(crate) use clip::NarrowClip;
#[cfg(feature = "std")]
pub(crate) use clip::clip;
pub(crate) use float::Encoder;
#[cfg(feature = "std")]
pub(crate) use float::f32_to_bf16;
pub(crate) use integer::{Long, Truncator};
pub(crate) use stage::Stage;
#[cfg(all(feature = "std", target_arch = "x86_64", target_feature = "sse2"))]
pub(super) use x86::{group::each, minifloat::Widener};

use super::policy::MAX_BLOCK_LEN;
use super::simd::{Block, Streaming};
use core::mem::MaybeUninit;

const MAX_STAGES: usize = 5;

/// Room for a block of any type. The spare line lets noise start between Philox's groups, and keeps neighbouring
/// registers from lying a multiple of 4 KiB apart, where loads wait for unrelated stores.
#[repr(C, align(64))]
pub(crate) struct Register(MaybeUninit<[u64; MAX_BLOCK_LEN + 8]>);

impl Register {
    pub const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// Runs these stages as one hand-written loop, on a block of any length, or else does nothing and returns `false`.
/// With no stage it copies `block.len` bytes, and if the last one packs, the block counts pairs.
///
/// Given `streaming`, it writes as `Native::stream` does.
///
/// # Safety
/// The promises of [`Block`], for these stages' types.
#[inline]
#[allow(unreachable_code, unused_variables, reason = "each target uses one of the returns")]
unsafe fn convert(stages: &[Stage], block: &Block, streaming: Option<Streaming>) -> bool {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    // SAFETY: passed on from the caller.
    return unsafe { x86::convert(stages, block, streaming) };
    #[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
    // SAFETY: passed on from the caller.
    return unsafe { neon::convert(stages, block, streaming) };
    false
}

/// A cast, a clip or a function of blocks. It reads any bit pattern and writes canonical ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    stages: [Stage; MAX_STAGES],
    len: usize,
    /// The bytes in a source element and in a result.
    pub sizes: [usize; 2],
    /// It only clears the unused bits of its type, which a route that follows would not read.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    is_mask: bool,
}

impl Route {
    /// Adds a route that takes this one's results, unless that would be too long or need noise.
    #[cfg(feature = "std")]
    pub fn try_append(&mut self, next: &Self) -> bool {
        if self.is_mask {
            *self = *next;
            return true;
        }
        let fits = self.len + next.len <= self.stages.len()
            && !self.stages().iter().chain(next.stages()).any(Stage::is_stochastic);
        if fits {
            next.stages().iter().for_each(|&stage| self.push(stage));
            self.sizes[1] = next.sizes[1];
        }
        fits
    }

    /// Whether it copies the bytes as they are.
    pub fn is_copy(&self) -> bool {
        self.len == 0
    }

    /// Whether it needs the spare registers, and with them blocks of at most [`MAX_BLOCK_LEN`].
    pub fn has_intermediates(&self) -> bool {
        self.len > 1
    }

    /// Whether it has a hand-written loop.
    #[cfg(feature = "std")]
    pub fn is_native(&self, simd: super::simd::Simd) -> bool {
        let nowhere = core::ptr::dangling_mut::<u64>().cast();
        // SAFETY: the block is empty.
        unsafe { self.run_natively(&Block::unary(simd, nowhere, nowhere, 0), None) }
    }

    /// Runs a block of any length as one hand-written loop, if there is one. See [`convert`].
    ///
    /// # Safety
    /// The promises of [`Block`] for this route's types.
    pub unsafe fn run_natively(&self, block: &Block, streaming: Option<Streaming>) -> bool {
        let len = if self.is_copy() { block.len * self.sizes[0] } else { block.len };
        // SAFETY: passed on from the caller.
        unsafe { convert(self.stages(), &Block { len, ..*block }, streaming) }
    }

    /// [`Self::run_natively`] to 4-bit results that lie two to a byte. The block's length must be even.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn pack_natively(&self, block: &Block, streaming: Option<Streaming>) -> bool {
        let mut stages = [Stage::Pack; MAX_STAGES + 1];
        stages[..self.len].copy_from_slice(self.stages());
        // SAFETY: passed on from the caller.
        unsafe { convert(&stages[..=self.len], &Block { len: block.len / 2, ..*block }, streaming) }
    }

    /// A stochastic cast takes each element's noise as its second argument.
    ///
    /// # Safety
    /// The promises of [`Block`] for this route's types, and see [`Self::has_intermediates`].
    #[inline]
    pub unsafe fn run(&self, mut block: Block, spare: &mut [Register; 2]) {
        let block = &mut block;
        let (stages, out) = (self.stages(), block.out);
        // SAFETY: each stage reads what the one before it wrote, and writes to the other register or to the result.
        unsafe {
            if self.is_copy() {
                return out.copy_from_nonoverlapping(block.args[0], block.len * self.sizes[0]);
            }
            for (index, stage) in stages.iter().enumerate() {
                block.out = out;
                if convert(&stages[index..], block, None) {
                    return;
                }
                if index + 1 == stages.len() {
                    return stage.run_portably(block);
                }
                block.out = spare[index % 2].as_mut_ptr();
                stage.run(block);
                block.args[0] = block.out;
            }
        }
    }

    fn stages(&self) -> &[Stage] {
        &self.stages[..self.len]
    }

    fn push(&mut self, stage: Stage) {
        self.stages[self.len] = stage;
        self.len += 1;
    }
}
