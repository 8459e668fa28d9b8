//! One route over contiguous memory, without allocating.

use super::cast::{Register, Route, Stage};
use super::policy::MAX_BLOCK_LEN;
use super::simd::{Block, LINE, Native, Simd, Streaming};
use super::{Engine, noise};
use core::{convert::Infallible, mem::MaybeUninit, ops::Range};

/// A cast or a clip of contiguous elements.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub route: &'a Route,
    /// For a stochastic route, the seed and the first element's position.
    pub noise: Option<[u64; 2]>,
    pub from: *const u8,
    pub to: *mut u8,
    /// Whether the source, and the result, lie two elements to a byte.
    pub packed: [bool; 2],
}

// SAFETY: it only holds addresses. The threads of `run` use disjoint ranges of them.
unsafe impl Sync for Pass<'_> {}

impl<'a> Pass<'a> {
    /// Without noise, and with a byte or more for each element.
    pub fn new(route: &'a Route, from: *const u8, to: *mut u8) -> Self {
        Self { route, noise: None, from, to, packed: [false; 2] }
    }

    /// The bytes that `len` elements take in the source and in the result.
    #[inline(always)]
    fn bytes(&self, len: usize) -> [usize; 2] {
        [0, 1].map(|side| (len * self.route.sizes[side]) >> u32::from(self.packed[side]))
    }

    /// # Safety
    /// Both pointers must be aligned and hold `len` elements of the route's types, an even number if either is packed.
    /// They must not overlap, unless they are equal and the result is no wider than the source.
    #[inline]
    pub unsafe fn run(&self, engine: &Engine, len: usize) {
        let (bytes, policy) = (self.bytes(len).iter().sum::<usize>(), &engine.policy);
        // SAFETY: passed on from the caller.
        unsafe {
            // Cutting up the work would cost a short slice as much as doing it.
            match self.from != self.to && bytes < policy.parallel_from_bytes.min(policy.stream_from_bytes) {
                true => self.run_range(engine, 0..len, false, false),
                false => self.run_shared(engine, len),
            }
        }
    }

    /// [`Self::run`] on the process's own engine.
    pub unsafe fn run_here(&self, len: usize) {
        #[cfg(feature = "std")]
        let engine = Engine::get();
        #[cfg(not(feature = "std"))]
        let engine = &Engine::fixed();
        // SAFETY: passed on from the caller.
        unsafe { self.run(engine, len) }
    }

    unsafe fn run_shared(&self, engine: &Engine, len: usize) {
        /// Whole lines on both sides.
        const GRAIN: usize = 2 * LINE;
        let (in_place, [read, written]) = (self.from == self.to, self.bytes(GRAIN));
        let narrows_in_place = in_place && written < read;
        if in_place && !narrows_in_place && self.route.is_copy() {
            return;
        }
        // Narrowing in place overwrites earlier elements' sources, so it goes in rounds. Each is as long as all before
        // it, and so writes only over what they have read. The first is one grain, which a thread does in order.
        let mut round = 0..if narrows_in_place { len.min(GRAIN) } else { len };
        while !round.is_empty() {
            let overlaps = in_place && round.start == 0;
            let bytes = if overlaps && narrows_in_place { 0 } else { self.bytes(round.len()).iter().sum() };
            let Ok(()) = engine.share::<Infallible>(round.len().div_ceil(GRAIN), bytes, &|grains| {
                let range = round.start + grains.start * GRAIN..round.end.min(round.start + grains.end * GRAIN);
                // SAFETY: no other thread's range writes what this one reads or writes.
                unsafe { self.run_range(engine, range, overlaps, bytes > 0 && engine.streams(bytes)) };
                Ok(())
            });
            round = round.end..len.min(round.end.saturating_mul(2));
        }
    }

    #[inline(always)]
    fn addresses(&self, index: usize) -> (*const u8, *mut u8) {
        let [read, written] = self.bytes(index);
        (self.from.wrapping_add(read), self.to.wrapping_add(written))
    }

    #[inline(always)]
    unsafe fn run_range(&self, engine: &Engine, range: Range<usize>, overlaps: bool, is_large: bool) {
        let (from, to) = self.addresses(range.start);
        let whole = Block::unary(engine.simd, from, to, range.len());
        let streaming = is_large.then(|| Streaming::new(&engine.policy));
        // SAFETY: the caller vouches for the range, and a native loop gets a source and a result that are apart.
        unsafe {
            let is_done = match (overlaps, self.packed) {
                (false, [false, false]) => self.route.run_natively(&whole, streaming),
                (false, [false, true]) => self.route.pack_natively(&whole, streaming),
                _ => false,
            };
            if !is_done {
                self.run_blocks(engine, range, overlaps, streaming);
            }
        }
    }

    /// Apart from `run_range`, so that a native loop does not pay for these registers' stack.
    #[inline(never)]
    unsafe fn run_blocks(&self, engine: &Engine, range: Range<usize>, overlaps: bool, streaming: Option<Streaming>) {
        let (simd, policy, [unpacks, packs]) = (engine.simd, &engine.policy, self.packed);
        // In place, the lines are in the cache already.
        let (streams, [read_bits, written_bits]) = (streaming.is_some() && !overlaps, self.bytes(8));
        let needs_registers = overlaps || unpacks || packs || self.noise.is_some() || self.route.has_intermediates();
        let block_len = match streaming {
            Some(_) => policy.stream_block_len(read_bits, written_bits),
            None if needs_registers => policy.block_len,
            None => range.len().max(1),
        };
        let block_len = block_len.next_multiple_of(2);
        // The first block is shorter by this much, so that the next ones write whole lines.
        let missing = if streams { self.addresses(range.start).1.addr() % LINE * 8 / written_bits } else { 0 };
        let missing = if missing < block_len && !(unpacks && missing % 2 == 1) { missing } else { 0 };

        let (mut spare, mut result, mut noise) = ([Register::new(), Register::new()], Register::new(), Register::new());
        let mut packed_or_not = [[MaybeUninit::<u8>::uninit(); MAX_BLOCK_LEN]; 2];
        let [unpacked, repacked] = packed_or_not.each_mut().map(|bytes| bytes.as_mut_ptr().cast::<u8>());
        for index in streaming.unwrap_or(Streaming::IN_ORDER).order((missing + range.len()).div_ceil(block_len)) {
            let start = range.start + (index * block_len).saturating_sub(missing);
            let len = range.end.min(range.start + (index + 1) * block_len - missing) - start;
            let ((mut from, to), [read, written]) = (self.addresses(start), self.bytes(len));
            if let Some(streaming) = streaming {
                prefetch(simd, from.wrapping_add(streaming.prefetch_bytes.max(read)), read);
            }
            // SAFETY: the block lies within the range, and goes through a register whenever it overlaps its source.
            unsafe {
                if unpacks {
                    Stage::Unpack.run(&Block::unary(simd, from, unpacked, len / 2));
                    from = unpacked;
                }
                let noise = self.noise.map_or(from, |[seed, first]| {
                    noise::consecutive(simd, seed, first.wrapping_add(start as u64), len, &mut noise)
                });
                let mut out = if streams || overlaps || packs { result.as_mut_ptr() } else { to };
                self.route.run(Block { simd, args: [from, noise, from], out, len }, &mut spare);
                if packs {
                    out = if streams { repacked } else { to };
                    Stage::Pack.run(&Block::unary(simd, result.as_mut_ptr(), out, len / 2));
                }
                if streams {
                    simd.stream(out, to, written);
                } else if out != to {
                    to.copy_from_nonoverlapping(out, written);
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn prefetch(simd: Simd, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE) {
        simd.prefetch(start.wrapping_add(line * LINE));
    }
}
