//! The loop: a few rows times one vector, each summed by the fixed tree.
//!
//! A chunk is an aligned run of the tree, so its products become one sum in registers. The chunks' sums then pair up as
//! the digits of a binary counter carry, for all the rows at once.
#![expect(unsafe_op_in_unsafe_fn, reason = "all is intrinsics, under one contract: AVX2, F16C and whole rows")]

use super::formats::{Bf16s, Bytes, CHUNK, Chunk, Format, Halves, Nibbles, RUN, Singles};
use crate::backend::cpu::cast::each;
use crate::backend::cpu::policy::Policy;
use crate::backend::cpu::simd::LINE;
use crate::dtype::DType;
use core::arch::x86_64::*;

/// The rows that are taken at once: one for each lane of half a vector.
pub(super) const FRONTS: usize = 4;
/// A longer vector would not stay in the second-level cache.
pub(super) const MOST_COLUMNS: usize = 1 << 16;
const RUNS: usize = CHUNK / RUN;

pub(super) struct Row {
    pub elements: *const u8,
    /// One for each block, and room to load a whole vector from the last.
    block_scales: Vec<f32>,
    row_scale: f32,
}

impl Row {
    /// The place of the product's first scales, or of its second.
    #[inline]
    pub fn scales_mut(&mut self, index: usize) -> &mut [f32] {
        let blocks = self.block_scales.len() - RUNS;
        if index == 0 { &mut self.block_scales[..blocks] } else { std::slice::from_mut(&mut self.row_scale) }
    }
}

/// A widened vector, and what rows are to be multiplied by it.
pub(super) struct Multiplier {
    vector: Vec<Chunk>,
    columns: usize,
    dtype: DType,
    scales: usize,
    block: usize,
    prefetch_bytes: usize,
    bytes: Option<Bytes>,
    nibbles: Option<Nibbles>,
}

/// The `columns` elements of a row that are left from a chunk on, in a place where a whole chunk can be read.
#[cold]
unsafe fn padded<F: Format>(from: *const u8, columns: usize) -> [u8; 4 * CHUNK] {
    let mut chunk = [0; 4 * CHUNK];
    from.copy_to_nonoverlapping(chunk.as_mut_ptr(), columns * F::BITS / 8);
    chunk
}

#[target_feature(enable = "avx2,f16c")]
unsafe fn widen_all<F: Format>(format: F, from: *const u8, columns: usize) -> Vec<Chunk> {
    let mut chunks = Vec::with_capacity(columns.div_ceil(CHUNK));
    for first in (0..columns).step_by(CHUNK) {
        let (from, left) = (from.add(first * F::BITS / 8), columns - first);
        chunks.push(if left >= CHUNK { format.widen(from) } else { format.widen(padded::<F>(from, left).as_ptr()) });
    }
    chunks
}

/// In each half, the sum of each vector's four lanes.
#[inline(always)]
unsafe fn sum_fours([a, b, c, d]: [__m256; 4]) -> __m256 {
    _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d))
}

impl Multiplier {
    /// For rows of `dtype` with so many scales, of which the first is for each `block`.
    ///
    /// # Safety
    /// The processor must have AVX2 and F16C. The vector must be `columns` elements of `f32`, `f16` or `bf16`, and that
    /// a multiple of [`RUN`] up to [`MOST_COLUMNS`].
    pub unsafe fn new(
        dtype: DType,
        scales: usize,
        block: usize,
        (vector_dtype, vector): (DType, *const u8),
        columns: usize,
        policy: &Policy,
    ) -> Self {
        let vector = match vector_dtype {
            DType::F32 => widen_all(Singles, vector, columns),
            DType::F16 => widen_all(Halves, vector, columns),
            _ => widen_all(Bf16s, vector, columns),
        };
        let bytes = (dtype.packed_bits() == 8).then(|| Bytes::new(dtype));
        let nibbles = (dtype.packed_bits() == 4).then(|| Nibbles::new(dtype));
        Self { vector, columns, dtype, scales, block, prefetch_bytes: policy.prefetch_bytes, bytes, nibbles }
    }

    pub fn new_row(&self) -> Row {
        let block_scales = vec![0.0; self.columns.div_ceil(self.block) + RUNS];
        Row { elements: std::ptr::null(), block_scales, row_scale: 0.0 }
    }

    /// # Safety
    /// Each row must come from [`Self::new_row`], and point to all its elements.
    pub unsafe fn sums(&self, rows: &[Row; FRONTS]) -> [f32; FRONTS] {
        match (&self.bytes, &self.nibbles, self.dtype) {
            (Some(bytes), ..) => self.scaled_sums(bytes, rows),
            (_, Some(nibbles), _) => self.scaled_sums(nibbles, rows),
            (.., DType::F32) => self.sums_of::<_, 0>(&Singles, rows),
            (.., DType::F16) => self.sums_of::<_, 0>(&Halves, rows),
            _ => self.sums_of::<_, 0>(&Bf16s, rows),
        }
    }

    unsafe fn scaled_sums<F: Format>(&self, format: &F, rows: &[Row; FRONTS]) -> [f32; FRONTS] {
        match self.scales {
            0 => self.sums_of::<F, 0>(format, rows),
            1 => self.sums_of::<F, 1>(format, rows),
            _ => self.sums_of::<F, 2>(format, rows),
        }
    }

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn sums_of<F: Format, const SCALES: usize>(&self, format: &F, rows: &[Row; FRONTS]) -> [f32; FRONTS] {
        const DIGITS: usize = (MOST_COLUMNS / CHUNK).ilog2() as usize + 1;
        let (shift, chunk_bytes) = (self.block.ilog2(), CHUNK * F::BITS / 8);
        let run_starts = _mm256_setr_epi32(0, 8, 16, 24, 32, 40, 48, 56);
        let blocks_of_runs = _mm256_srl_epi32(run_starts, _mm_cvtsi32_si128(shift as i32));
        let mut pending = [_mm_setzero_ps(); DIGITS];
        for (number, vector) in self.vector.iter().enumerate() {
            let (left, mut runs) = (self.columns - number * CHUNK, [_mm256_setzero_ps(); FRONTS]);
            for (row, runs) in rows.iter().zip(&mut runs) {
                let mut from = row.elements.add(number * chunk_bytes);
                let last;
                if left < CHUNK {
                    last = padded::<F>(from, left);
                    from = last.as_ptr();
                }
                for line in 0..chunk_bytes.div_ceil(LINE) {
                    _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(self.prefetch_bytes + line * LINE).cast());
                }
                let scales = _mm256_loadu_ps(row.block_scales.as_ptr().add((number * CHUNK) >> shift));
                let scales = [_mm256_permutevar8x32_ps(scales, blocks_of_runs), _mm256_set1_ps(row.row_scale)];
                *runs = sum_runs::<SCALES>(format.widen(from), scales, vector);
            }
            if left < CHUNK {
                // Adding −0 changes nothing, not even the sign of a zero.
                let is_real = _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_set1_epi32(left as i32), run_starts));
                runs = each!(front in [0, 1, 2, 3] => _mm256_blendv_ps(_mm256_set1_ps(-0.0), runs[front], is_real));
            }
            let halves = sum_fours(runs);
            let mut sums = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
            let carries = number.trailing_ones() as usize;
            for &earlier in &pending[..carries] {
                sums = _mm_add_ps(earlier, sums);
            }
            pending[carries] = sums;
        }
        let (mut sums, mut digits) = (_mm_set1_ps(-0.0), self.vector.len());
        while digits != 0 {
            sums = _mm_add_ps(pending[digits.trailing_zeros() as usize], sums);
            digits &= digits - 1;
        }
        std::mem::transmute(sums)
    }
}

/// The sum of each run's products. `scales` has each run's first scale, and the row's second.
#[inline(always)]
unsafe fn sum_runs<const SCALES: usize>(chunk: Chunk, scales: [__m256; 2], vector: &Chunk) -> __m256 {
    let [a, b, c, d, e, f, g, h] = each!(element in [0, 1, 2, 3, 4, 5, 6, 7] => {
        let values = if SCALES > 0 { _mm256_mul_ps(chunk[element], scales[0]) } else { chunk[element] };
        let values = if SCALES > 1 { _mm256_mul_ps(values, scales[1]) } else { values };
        _mm256_mul_ps(values, vector[element])
    });
    let (ab, cd, ef, gh) = (_mm256_add_ps(a, b), _mm256_add_ps(c, d), _mm256_add_ps(e, f), _mm256_add_ps(g, h));
    _mm256_add_ps(_mm256_add_ps(ab, cd), _mm256_add_ps(ef, gh))
}
