//! A kernel's one argument: `Parameters` in `variant.cuh`.

use super::params::{self, Divisor, Tiled, Track};
use super::variant::Variant;
use crate::error::{Error, Result};
use bytemuck::{Pod, Zeroable};
use std::{ffi::c_void, mem::MaybeUninit};

/// What every driver and architecture accepts.
const MAX_BYTES: usize = 4096;

macro_rules! plain_data {
    ($($name:ident),*) => {$(
        // SAFETY: the struct has only integers.
        unsafe impl Zeroable for params::$name {}
        // SAFETY: the struct has only integers, and `params.h` fills every gap with a named field.
        unsafe impl Pod for params::$name {}
    )*};
}
plain_data!(Divisor, Track, Flat, Rows, Tiled, Box, Extent, Leg, Stage, Gather, General);
plain_data!(Groups, Map, Reciprocal, Swizzle);

/// Words on the stack, of which only those in use are ever written.
pub struct Arguments {
    words: [MaybeUninit<u64>; MAX_BYTES / 8],
    len: usize,
}

impl Arguments {
    #[inline(always)]
    pub fn new() -> Self {
        Self { words: [const { MaybeUninit::uninit() }; MAX_BYTES / 8], len: 0 }
    }

    /// Refuses a variant whose parameters might not fit. A box has more, and is not chosen unless they do.
    pub fn check_room(variant: &Variant, scalars: usize) -> Result<()> {
        Self::check_size(size_of::<Tiled>() + Self::common_size(variant, scalars))
    }

    /// The bytes of what follows the shape in every loop.
    pub fn common_size(variant: &Variant, scalars: usize) -> usize {
        let per_axis = size_of::<Divisor>() + 8 * variant.tracks;
        variant.tracks * size_of::<Track>() + 8 * scalars.max(1) + variant.axes * per_axis
    }

    pub fn check_size(bytes: usize) -> Result<()> {
        if bytes <= MAX_BYTES {
            return Ok(());
        }
        Err(Error::Limit {
            what: "bytes of CUDA kernel parameters; use fewer operands, scalars or axes in one pass",
            limit: MAX_BYTES,
        })
    }

    #[inline(always)]
    pub fn push<T: Pod>(&mut self, value: T) {
        self.extend(bytemuck::cast_slice(&[value]));
    }

    pub fn push_pair(&mut self, pair: [i32; 2]) {
        self.push(bytemuck::cast::<_, u64>(pair));
    }

    #[inline(always)]
    pub fn extend(&mut self, words: &[u64]) {
        for (slot, &word) in self.words[self.len..][..words.len()].iter_mut().zip(words) {
            slot.write(word);
        }
        self.len += words.len();
    }

    /// Starts again with these words, and lends them.
    #[inline]
    pub fn fill(&mut self, words: &[u64]) -> &mut [u64] {
        let first = self.words[..words.len()].as_mut_ptr().cast();
        self.len = words.len();
        // SAFETY: there is room for the words, which are borrowed from elsewhere, and they are written before they are lent.
        unsafe {
            std::ptr::copy_nonoverlapping(words.as_ptr(), first, self.len);
            std::slice::from_raw_parts_mut(first, self.len)
        }
    }

    pub fn words(&self) -> &[u64] {
        // SAFETY: `extend` wrote the first `len` words.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), self.len) }
    }

    pub fn as_pointer(&mut self) -> *mut c_void {
        self.words.as_mut_ptr().cast()
    }
}

impl Divisor {
    pub const ONE: Self = Self { value: 1, multiplier: 1, shift: 0, unused: 0 };

    /// After Granlund and Montgomery (1994). `value` is at least 1 and at most 2^31.
    #[inline]
    pub fn new(value: u32) -> Self {
        let shift = value.next_power_of_two().ilog2();
        let multiplier = (((1 << shift) - u64::from(value)) << 32) / u64::from(value) + 1;
        Self { value, multiplier: multiplier as u32, shift, unused: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divisors_divide_every_index() {
        let mut random = fastrand::Rng::with_seed(1);
        let sampled: Vec<_> = (0..2000).map(|round| random.u32(1..=1 << (round % 32))).collect();
        for value in (1..=300).chain(sampled) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value);
            let last = i32::MAX as u32;
            for n in [0, value - 1, value.min(last), last, (last / value * value).saturating_sub(1)] {
                let high = ((u64::from(n) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value}");
            }
        }
    }
}
