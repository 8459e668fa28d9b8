//! Transposition in registers, for any instruction set that can interleave two vectors.
#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(dead_code))]

/// A vector made of 16-byte lanes.
pub(super) trait Lanes: Copy {
    const COUNT: usize;

    /// Reads lanes that lie `apart` bytes from each other.
    unsafe fn load(from: *const u8, apart: isize) -> Self;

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
    /// Returns `false`, having done nothing, if the matrix is too small for these vectors.
    ///
    /// # Safety
    /// The promises above, and the processor must have `V`.
    #[inline(always)]
    pub(super) unsafe fn run<V: Lanes>(self) -> bool {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.size {
                1 => self.in_squares::<V, 1, 16>(),
                2 => self.in_squares::<V, 2, 8>(),
                4 => self.in_squares::<V, 4, 4>(),
                _ => self.in_squares::<V, 8, 2>(),
            }
        }
    }

    /// Each lane transposes a square of `N` elements a side, by zipping its runs log₂ `N` times.
    #[inline(always)]
    unsafe fn in_squares<V: Lanes, const SIZE: usize, const N: usize>(self) -> bool {
        let height = N * V::COUNT;
        if self.runs < height || self.run_len < N {
            return false;
        }
        // The last square of a side overlaps the one before it, so that there is no remainder.
        for run in (0..self.runs.div_ceil(height)).map(|index| (index * height).min(self.runs - height)) {
            for at in (0..self.run_len.div_ceil(N)).map(|index| (index * N).min(self.run_len - N)) {
                // SAFETY: the squares lie within the matrix.
                unsafe {
                    let from = self.from.offset(run as isize * self.from_pitch).add(at * SIZE);
                    let to = self.to.offset(at as isize * self.to_pitch).add(run * SIZE);
                    let apart = N as isize * self.from_pitch;
                    let mut vectors = [V::load(from, apart); N];
                    for (index, vector) in vectors.iter_mut().enumerate() {
                        *vector = V::load(from.offset(index as isize * self.from_pitch), apart);
                    }
                    for _ in 0..N.ilog2() {
                        let before = vectors;
                        for pair in 0..N / 2 {
                            [vectors[2 * pair], vectors[2 * pair + 1]] = before[pair].zip::<SIZE>(before[pair + N / 2]);
                        }
                    }
                    for (index, &vector) in vectors.iter().enumerate() {
                        to.offset(index as isize * self.to_pitch).cast::<V>().write_unaligned(vector);
                    }
                }
            }
        }
        true
    }
}
