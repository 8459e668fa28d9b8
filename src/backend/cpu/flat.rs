//! One route over contiguous memory, without allocating.

use super::cast::{Register, Route};
use super::simd::{Block, LINE, Native, Simd, Streaming};
use super::{Engine, noise};
use core::{convert::Infallible, ops::Range};

/// A cast or a clip of contiguous elements, a byte or more each.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub route: &'a Route,
    /// For a stochastic route, the seed and the first element's position.
    pub noise: Option<[u64; 2]>,
    pub from: *const u8,
    pub to: *mut u8,
}

// SAFETY: it only holds addresses. The threads of `run` use disjoint ranges of them.
unsafe impl Sync for Pass<'_> {}

impl Pass<'_> {
    /// # Safety
    /// Both pointers must be aligned and hold `len` elements of the route's types. They must not overlap, unless they
    /// are equal and the result is no wider than the source.
    pub unsafe fn run(&self, engine: &Engine, len: usize) {
        let [from_size, to_size] = self.route.sizes;
        let in_place = self.from == self.to;
        if in_place && self.route.is_copy() {
            return;
        }
        // Narrowing in place overwrites earlier elements' sources, so it goes in rounds. Each is as long as all before
        // it, and so writes only over what they have read.
        let mut round = 0..if in_place && to_size < from_size { len.min(engine.policy.block_len) } else { len };
        while !round.is_empty() {
            let overlaps = in_place && round.start == 0;
            // The first such round is one block, which a single thread must read whole before it writes.
            let bytes = if overlaps && to_size < from_size { 0 } else { round.len() * (from_size + to_size) };
            let grain = if bytes == 0 { round.len() } else { LINE };
            let Ok(()) = engine.share::<Infallible>(round.len().div_ceil(grain), bytes, &|grains| {
                let range = round.start + grains.start * grain..round.end.min(round.start + grains.end * grain);
                // SAFETY: no other thread's range writes what this one reads or writes.
                unsafe { self.run_range(engine, range, overlaps, engine.streams(bytes)) };
                Ok(())
            });
            round = round.end..len.min(round.end.saturating_mul(2));
        }
    }

    unsafe fn run_range(&self, engine: &Engine, range: Range<usize>, overlaps: bool, is_large: bool) {
        let (&Engine { simd, policy }, [from_size, to_size]) = (engine, self.route.sizes);
        let addresses =
            |start: usize| (self.from.wrapping_add(start * from_size), self.to.wrapping_add(start * to_size));
        let streaming =
            Streaming { prefetch_bytes: policy.prefetch_bytes, fronts: if is_large { policy.fronts } else { 1 } };
        // In place, the lines are in the cache already.
        let streams = is_large && !overlaps;
        let (from, to) = addresses(range.start);
        let whole = Block::unary(simd, from, to, range.len());
        // SAFETY: the caller vouches for the range, and source and result are apart.
        if !overlaps && unsafe { self.route.run_natively(&whole, streams.then_some(streaming)) } {
            return;
        }

        let (mut spare, mut result, mut noise) = ([Register::new(), Register::new()], Register::new(), Register::new());
        let block_len = match is_large {
            true => policy.stream_block_len,
            false if overlaps || self.noise.is_some() || self.route.has_intermediates() => policy.block_len,
            false => range.len(),
        };
        let missing = if streams { block_len - to_line_end(to, to_size, block_len) } else { 0 };
        for index in streaming.order((missing + range.len()).div_ceil(block_len)) {
            let start = range.start + (index * block_len).saturating_sub(missing);
            let len = range.end.min(range.start + (index + 1) * block_len - missing) - start;
            let (from, to) = addresses(start);
            if is_large {
                prefetch(simd, from.wrapping_add(streaming.prefetch_bytes.max(len * from_size)), len * from_size);
            }
            // SAFETY: the block lies within the range, and goes through a register whenever it overlaps its source.
            unsafe {
                let noise = self.noise.map_or(from, |[seed, first]| {
                    noise::consecutive(simd, seed, first.wrapping_add(start as u64), len, &mut noise)
                });
                let out = if streams || overlaps { result.as_mut_ptr() } else { to };
                self.route.run(Block { simd, args: [from, noise, from], out, len }, &mut spare);
                if streams {
                    simd.stream(out, to, len * to_size);
                } else if overlaps {
                    to.copy_from_nonoverlapping(out, len * to_size);
                }
            }
        }
    }
}

/// Shortens a block that starts within a cache line, so that the next ones consist of whole lines.
#[inline(always)]
pub(super) fn to_line_end(start: *const u8, size: usize, block_len: usize) -> usize {
    let excess = (start.addr() % LINE) >> size.trailing_zeros();
    if excess < block_len { block_len - excess } else { block_len }
}

#[inline(always)]
pub(super) fn prefetch(simd: Simd, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE) {
        simd.prefetch(start.wrapping_add(line * LINE));
    }
}
