//! Transposition in registers, for any instruction set that can interleave two vectors.
#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(dead_code))]

use super::{LINE, Lookahead};

/// A vector made of 16-byte lanes.
pub(super) trait Lanes: Copy {
    const COUNT: usize;

    /// Reads lanes that lie `apart` bytes from each other.
    unsafe fn load(from: *const u8, apart: isize) -> Self;

    /// Writes them so.
    unsafe fn store(self, to: *mut u8, apart: isize);

    /// Within each lane, interleaves the lower halves of both vectors, and their upper halves.
    unsafe fn zip<const SIZE: usize>(self, other: Self) -> [Self; 2];
}

/// Copies `runs` runs of `run_len` elements to `run_len` runs of `runs` elements. Pitches are in bytes.
///
/// Whoever runs it promises that the runs are valid and that no destination overlaps another or a source.
#[derive(Clone, Copy)]
pub(crate) struct Transposition {
    pub size: usize,
    pub from: *const u8,
    pub from_pitch: isize,
    pub to: *mut u8,
    pub to_pitch: isize,
    pub runs: usize,
    pub run_len: usize,
}

impl Transposition {
    /// Works on `WIDTH` bytes of each run at a time. Returns `false`, having done nothing, if the matrix is too small.
    ///
    /// # Safety
    /// The promises above, and the processor must have `V`, which is no wider than that.
    #[inline(always)]
    pub(super) unsafe fn run<V: Lanes, const WIDTH: usize>(self, ahead: &mut Lookahead) -> bool {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.size {
                1 => self.run_sized::<V, WIDTH, 1, 16>(ahead),
                2 => self.run_sized::<V, WIDTH, 2, 8>(ahead),
                4 => self.run_sized::<V, WIDTH, 4, 4>(ahead),
                _ => self.run_sized::<V, WIDTH, 8, 2>(ahead),
            }
        }
    }

    /// A lane holds `N` elements.
    #[inline(always)]
    unsafe fn run_sized<V: Lanes, const WIDTH: usize, const SIZE: usize, const N: usize>(
        self,
        ahead: &mut Lookahead,
    ) -> bool {
        let are_pixels =
            WIDTH == LINE && self.from_pitch == (self.run_len * SIZE) as isize && self.runs >= 2 * N * V::COUNT;
        // SAFETY: passed on from the caller.
        unsafe {
            match self.run_len {
                2 if are_pixels => self.split_pixels::<V, SIZE, 4>(),
                3 if are_pixels => self.split_pixels::<V, SIZE, 6>(),
                4 if are_pixels => self.split_pixels::<V, SIZE, 8>(),
                _ => return self.in_squares::<V, WIDTH, SIZE, N>(ahead),
            }
        }
        true
    }

    /// Each lane transposes a square of `N` elements a side.
    #[inline(always)]
    unsafe fn in_squares<V: Lanes, const WIDTH: usize, const SIZE: usize, const N: usize>(
        self,
        ahead: &mut Lookahead,
    ) -> bool {
        if self.runs < N || self.run_len * SIZE < WIDTH {
            return false;
        }
        let (mut cursor, sets) = (*ahead, WIDTH / size_of::<V>());
        for at in starts(self.run_len, WIDTH / SIZE) {
            for run in starts(self.runs, N) {
                cursor.turn(N * WIDTH);
                // SAFETY: the squares lie within the matrix.
                unsafe {
                    let from = self.from.offset(run as isize * self.from_pitch).add(at * SIZE);
                    let mut to = self.to.offset(at as isize * self.to_pitch).add(run * SIZE);
                    // With a pitch that is a power of two the runs evict one another, so each line is read in one go.
                    let mut squares = [[V::load(from, 16); N]; LINE / 16];
                    for index in 0..N {
                        for (set, square) in squares[..sets].iter_mut().enumerate() {
                            square[index] =
                                V::load(from.offset(index as isize * self.from_pitch).add(set * size_of::<V>()), 16);
                        }
                    }
                    for &square in &squares[..sets] {
                        for vector in riffled::<V, SIZE, N>(square, N.ilog2()) {
                            vector.store(to, N as isize * self.to_pitch);
                            to = to.wrapping_offset(self.to_pitch);
                        }
                        to = to.wrapping_offset((N * (V::COUNT - 1)) as isize * self.to_pitch);
                    }
                }
            }
        }
        *ahead = cursor;
        true
    }

    /// Whether it is too large for the first-level cache.
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    pub(super) fn is_large(&self) -> bool {
        self.runs * self.run_len * self.size >= 64 << 10
    }

    /// For a large matrix. Its runs may evict one another, so it copies a piece of
    /// each of a few side by side, and turns those. Returns `false`, having done nothing, if a side is too short.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    pub(super) unsafe fn run_in_pieces(self, ahead: &mut Lookahead, in_cache: impl Fn(&Self)) -> bool {
        type Pair = [u8; 2 * LINE];
        const RUNS: usize = 64;
        /// The runs by which prefetches lead.
        const LEAD: isize = 8;
        const PITCH: usize = 5 * LINE;
        let bytes = self.run_len * self.size;
        if self.runs < RUNS || bytes < size_of::<Pair>() {
            return false;
        }
        let mut memory = [const { crate::backend::cpu::memory::Line::new() }; RUNS * PITCH / LINE];
        let (pieces, pairs) = (memory.as_mut_ptr().cast::<u8>(), (bytes / size_of::<Pair>()).min(2));
        let run_len = pairs * size_of::<Pair>() / self.size;
        for first in starts(self.runs, RUNS) {
            for at in starts(self.run_len, run_len) {
                // SAFETY: the pieces lie within the matrix, and each fits its place in the memory.
                unsafe {
                    for run in 0..RUNS {
                        let from = self.from.offset((first + run) as isize * self.from_pitch).add(at * self.size);
                        ahead.turn(pairs * size_of::<Pair>());
                        for pair in 0..pairs {
                            let from = from.cast::<Pair>().add(pair);
                            let later = from.cast::<u8>().wrapping_offset(LEAD.wrapping_mul(self.from_pitch));
                            [0, LINE].into_iter().for_each(|line| fetch(later.wrapping_add(line)));
                            pieces.add(run * PITCH).cast::<Pair>().add(pair).write(from.read());
                        }
                    }
                    let to = self.to.offset(at as isize * self.to_pitch).add(first * self.size);
                    in_cache(&Self { from: pieces, from_pitch: PITCH as isize, to, runs: RUNS, run_len, ..self });
                }
            }
        }
        true
    }

    /// For a source in the cache whose runs do not evict one another. It crosses lanes as it loads, and so stores whole
    /// vectors. Returns `false`, having done nothing, if the matrix is too small.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    pub(super) unsafe fn run_in_cache<V: Lanes>(self) -> bool {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.size {
                1 => self.in_stacked_squares::<V, 1, 16>(),
                2 => self.in_stacked_squares::<V, 2, 8>(),
                4 => self.in_stacked_squares::<V, 4, 4>(),
                _ => self.in_stacked_squares::<V, 8, 2>(),
            }
        }
    }

    #[inline(always)]
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    unsafe fn in_stacked_squares<V: Lanes, const SIZE: usize, const N: usize>(self) -> bool {
        if self.runs < N * V::COUNT || self.run_len < N {
            return false;
        }
        for run in starts(self.runs, N * V::COUNT) {
            for at in starts(self.run_len, N) {
                // SAFETY: the squares lie within the matrix.
                unsafe {
                    let from = self.from.offset(run as isize * self.from_pitch).add(at * SIZE);
                    let to = self.to.offset(at as isize * self.to_pitch).add(run * SIZE);
                    let mut squares = [V::load(from, 0); N];
                    for (index, vector) in squares.iter_mut().enumerate() {
                        *vector = V::load(from.offset(index as isize * self.from_pitch), N as isize * self.from_pitch);
                    }
                    for (index, vector) in riffled::<V, SIZE, N>(squares, N.ilog2()).into_iter().enumerate() {
                        vector.store(to.offset(index as isize * self.to_pitch), 16);
                    }
                }
            }
        }
        true
    }

    /// From adjoining runs of a few channels to planes. Each lane takes two vectors for each channel.
    #[inline(always)]
    unsafe fn split_pixels<V: Lanes, const SIZE: usize, const VECTORS: usize>(self) {
        let pixels = 32 / SIZE;
        for pixel in starts(self.runs, pixels * V::COUNT) {
            // SAFETY: those pixels lie within the matrix.
            unsafe {
                let (from, to) = (self.from.add(pixel * SIZE * VECTORS / 2), self.to.add(pixel * SIZE));
                let mut vectors = [V::load(from, 16); VECTORS];
                for (index, vector) in vectors.iter_mut().enumerate() {
                    *vector = V::load(from.add(16 * index), 16 * VECTORS as isize);
                }
                for (index, vector) in riffled::<V, SIZE, VECTORS>(vectors, pixels.ilog2()).into_iter().enumerate() {
                    vector.store(to.offset(index as isize / 2 * self.to_pitch).add(index % 2 * 16), 32);
                }
            }
        }
    }
}

/// Prefetches into the first-level cache.
#[inline(always)]
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
fn fetch(address: *const u8) {
    use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: SSE is part of the target, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Covers `len` in steps. The last overlaps the one before it, so that there is no remainder.
#[inline(always)]
fn starts(len: usize, step: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(step)).map(move |index| (index * step).min(len - step))
}

/// Lane by lane, shuffles the vectors' elements like a pack of cards. That transposes a row-major matrix of
/// 2^`times` rows.
#[inline(always)]
unsafe fn riffled<V: Lanes, const SIZE: usize, const N: usize>(mut vectors: [V; N], times: u32) -> [V; N] {
    for _ in 0..times {
        let before = vectors;
        for pair in 0..N / 2 {
            // SAFETY: the caller vouches for the instruction set.
            [vectors[2 * pair], vectors[2 * pair + 1]] = unsafe { before[pair].zip::<SIZE>(before[pair + N / 2]) };
        }
    }
    vectors
}
