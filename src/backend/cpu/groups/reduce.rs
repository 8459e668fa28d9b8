//! Reductions of arrays. Each round combines neighbours, and passes on a last value that has none. That is the fixed
//! tree of a sum.

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
use super::halves;
use super::view::{Shape, View};
use crate::backend::cpu::chain::{Chain, Port, REDUCED, Sweep, WINDOW, Writing};
use crate::backend::cpu::fused::ops::Extremes;
use crate::backend::cpu::simd::{Ahead, Block, Simd, map, with_type};
use crate::dtype::DType;
use crate::program::Reducer;

/// A reducer's loops for one type. They ask for the promises of [`Block`].
#[derive(Clone, Copy)]
pub(super) struct Combiner {
    /// Of each pair of neighbours in the first argument.
    neighbours: unsafe fn(&Block),
    /// Of the two arguments.
    lanes: unsafe fn(&Block),
    reducer: Reducer,
    dtype: DType,
}

/// A 16-bit float that has this many NaNs of each sign.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Half<const NANS: i16>(i16);

impl<const NANS: i16> Half<NANS> {
    /// Integers in the order of the floats, with the sign changed by `flip`. The NaNs below −∞ wrap round to the top.
    #[inline(always)]
    fn rank(self, flip: i16) -> i16 {
        (self.0 ^ (self.0 >> 15 & i16::MAX) ^ flip).wrapping_sub(NANS)
    }
}

impl<const NANS: i16> Extremes for Half<NANS> {
    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if other.rank(-1) > self.rank(-1) { other } else { self }
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if other.rank(0) > self.rank(0) { other } else { self }
    }
}

impl Combiner {
    pub fn new(reducer: Reducer, dtype: DType) -> Self {
        macro_rules! loops {
            ([$($pattern:pat => $type:ty),+] |$a:ident, $b:ident| $result:expr) => {
                with_type!(dtype, T: [$($pattern => $type),+] Self {
                    // SAFETY: whoever calls a loop vouches for the block, and a pair is aligned as its members are.
                    neighbours: |block| unsafe { map!(block, |pair: [T; 2]| { let [$a, $b] = pair; $result }) },
                    // SAFETY: whoever calls a loop vouches for the block.
                    lanes: |block| unsafe { map!(block, |$a: T, $b: T| $result) },
                    reducer,
                    dtype,
                })
            };
        }
        use DType::{BF16, F16, F32, F64, I32, I64, U32};
        match reducer {
            Reducer::Sum if dtype.is_float() => loops!([F32 => f32, _ => f64] |a, b| a + b),
            Reducer::Sum => loops!([I32 | U32 => u32, _ => u64] |a, b| a.wrapping_add(b)),
            Reducer::Max => {
                loops!([BF16 => Half<0x7f>, F16 => Half<0x3ff>, F32 => f32, F64 => f64, I32 => i32, U32 => u32, I64 => i64, _ => u64] |a, b| a.greater(b))
            }
            Reducer::Min => {
                loops!([BF16 => Half<0x7f>, F16 => Half<0x3ff>, F32 => f32, F64 => f64, I32 => i32, U32 => u32, I64 => i64, _ => u64] |a, b| a.lesser(b))
            }
            // As integers, magnitudes keep their order, and NaN is above all.
            Reducer::Amax => loops!([F32 => i32, F64 => i64, _ => i16] |a, b| (a & T::MAX).max(b & T::MAX)),
        }
    }

    /// Combines `len` values from each of two places, or passes on those from one.
    ///
    /// # Safety
    /// The promises of [`Block`].
    unsafe fn combine(&self, simd: Simd, a: *const u8, b: Option<*const u8>, out: *mut u8, len: usize) {
        // SAFETY: passed on from the caller.
        unsafe {
            match b {
                None if self.reducer == Reducer::Sum => out.copy_from_nonoverlapping(a, len * self.dtype.size()),
                _ => (self.lanes)(&Block { simd, args: [a, b.unwrap_or(a), a], out, len }),
            }
        }
    }

    /// Reduces each run of `run` values along the lines, or `across` them. Unless it takes them all, `run` is a power of two.
    ///
    /// # Safety
    /// `from` must hold an array of this shape, `to` have room for the results, and each of `scratch` for a copy of `from`.
    /// None may overlap another.
    pub unsafe fn reduce(
        &self,
        simd: Simd,
        (mut from, mut shape): (View, Shape),
        (run, across): (usize, bool),
        to: View,
        scratch: [*mut u8; 2],
        #[allow(unused_mut, unused_variables, reason = "only a hand-written loop sets a pace")] mut ahead: Ahead<'_>,
    ) {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        if self.dtype.size() == 2 && simd.has_avx2() && !across && shape.len.is_multiple_of(run) && run >= halves::LANES
        {
            let Shape { lines, len } =
                if to.pitch == (shape.len / run) as isize { shape.joined([from]) } else { shape };
            for line in 0..lines {
                let runs = halves::Runs {
                    from: from.at(line, 0).cast(),
                    len: run,
                    count: len / run,
                    to: to.at(line, 0).cast(),
                };
                // SAFETY: the level has AVX2, and each line consists of whole runs.
                unsafe { halves::reduce(self.reducer, self.dtype, runs, &mut ahead) };
            }
            return;
        }
        let (mut rounds, mut scratch) = (run.next_power_of_two().ilog2().max(1), scratch);
        while rounds > 0 {
            let Shape { lines, len } = shape;
            let is_dense = |view: View, len: usize| lines == 1 || view.pitch == len as isize;
            let can_take_more = match across {
                true => self.reducer == Reducer::Sum,
                false => Chain::is_available(simd) && len.is_multiple_of(REDUCED) && lines * len >= 2 * WINDOW,
            };
            let taken = if can_take_more && self.dtype == DType::F32 && 1 << rounds >= REDUCED { REDUCED } else { 2 };
            rounds -= taken.ilog2();
            shape = match across {
                true => Shape { lines: lines.div_ceil(taken), len },
                false => Shape { lines, len: len.div_ceil(taken) },
            };
            let out = if rounds == 0 { to } else { View::dense(scratch[0], self.dtype.size(), shape.len) };
            scratch.reverse();
            let are_dense = is_dense(from, len) && is_dense(out, shape.len);
            // SAFETY: each round reads the array that the last one left, and writes a smaller one elsewhere.
            unsafe {
                if taken == REDUCED && across {
                    sum_lines(simd, from, Shape { lines, len }, out, Ahead::default());
                } else if taken == REDUCED {
                    let ports = [Port { shift: REDUCED.ilog2(), ..out.port() }, from.port()];
                    let sweep = Sweep { ports: &ports, lines, len, writing: Writing::Cached };
                    Chain::reducing(self.reducer).run(simd, sweep, Ahead::default());
                } else if across {
                    for line in 0..shape.lines {
                        let next = (2 * line + 1 < lines).then(|| from.at(2 * line + 1, 0).cast_const());
                        self.combine(simd, from.at(2 * line, 0), next, out.at(line, 0), len);
                    }
                } else if are_dense && len.is_multiple_of(2) {
                    (self.neighbours)(&Block::unary(simd, from.start, out.start, lines * shape.len));
                } else {
                    for line in 0..lines {
                        (self.neighbours)(&Block::unary(simd, from.at(line, 0), out.at(line, 0), len / 2));
                        if len % 2 == 1 {
                            self.combine(Simd::PORTABLE, from.at(line, len - 1), None, out.at(line, len / 2), 1);
                        }
                    }
                }
            }
            from = out;
        }
    }

    /// Carries on the tree from strip to strip, as a binary counter does. Line `k` of `pending` holds the results of
    /// 2^`k` strips, whenever that bit of `strip` is set. After the last strip, `latest` has the results of all.
    ///
    /// # Safety
    /// `latest`, `scratch` and a line for each bit of `strip + 1` must be apart and have room for `len` values.
    pub unsafe fn carry(
        &self,
        simd: Simd,
        (strip, is_last): (usize, bool),
        pending: View,
        [latest, scratch]: [*mut u8; 2],
        len: usize,
    ) {
        let (mut held, mut free) = (latest, scratch);
        let end = if is_last { usize::BITS - strip.leading_zeros() } else { strip.trailing_ones() } as usize;
        // SAFETY: only lines that earlier strips filled are read, and no loop writes where it reads.
        unsafe {
            for line in (0..end).filter(|line| strip >> line & 1 == 1) {
                self.combine(simd, pending.at(line, 0), Some(held), free, len);
                (held, free) = (free, held);
            }
            let to = if is_last { latest } else { pending.at(end, 0) };
            if held != to {
                to.copy_from_nonoverlapping(held, len * self.dtype.size());
            }
        }
    }
}

/// Sums each [`REDUCED`] lines of `f32` or `bf16` to one of `f32`, which saves storing what lies between.
///
/// # Safety
/// `from` must hold an array of this shape, and `to` have room for the sums, apart from it.
pub(super) unsafe fn sum_lines(simd: Simd, from: View, Shape { lines, len }: Shape, to: View, mut ahead: Ahead<'_>) {
    /// The sums between two prefetches.
    const LANES: usize = 16;
    let whole = lines / REDUCED * REDUCED;
    let swept = len / LANES * LANES;
    let tree = |x: [f32; REDUCED]| ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
    // SAFETY: each address is that of one of the array's values, or of one of the sums.
    unsafe {
        with_type!(from.size, T: [2 => u16, _ => u32] {
            let widen = |bits: T| f32::from_bits((u64::from(bits) as u32) << (32 - T::BITS));
            simd.vectorise(&mut [(); 0], #[inline(always)] move |_| {
                let mut pacer = ahead.pacer(LANES * REDUCED);
                for first in (0..whole).step_by(REDUCED) {
                    let (top, sums) = (from.at(first, 0).cast::<T>(), to.at(first / REDUCED, 0).cast::<[f32; LANES]>());
                    for index in 0..swept / LANES {
                        pacer.tick();
                        let (mut x, mut results) = ([[0; LANES]; REDUCED], [0.0; LANES]);
                        for (line, x) in x.iter_mut().enumerate() {
                            *x = top.offset(line as isize * from.pitch).cast::<[T; LANES]>().add(index).read();
                        }
                        for (lane, result) in results.iter_mut().enumerate() {
                            *result = tree(std::array::from_fn(|line| widen(x[line][lane])));
                        }
                        sums.add(index).write(results);
                    }
                }
            });
            for first in (0..lines).step_by(REDUCED) {
                let (count, done) = ((lines - first).min(REDUCED), if first < whole { swept } else { 0 });
                if done == len {
                    continue;
                }
                let starts: [_; REDUCED] = std::array::from_fn(|line| from.at(first + line.min(count - 1), done).cast::<T>());
                // A missing line adds -0. Masks put it there, since a branch would keep the loop from being vectorised.
                let kept: [u32; REDUCED] = std::array::from_fn(|line| if line < count { u32::MAX } else { 0 });
                let signs = kept.map(|kept| !kept & (-0.0f32).to_bits());
                simd.fill(to.at(first / REDUCED, done).cast::<f32>(), len - done, #[inline(always)] move |index| {
                    let mut x = [0.0; REDUCED];
                    for line in 0..REDUCED {
                        x[line] = f32::from_bits(widen(starts[line].add(index).read()).to_bits() & kept[line] | signs[line]);
                    }
                    tree(x)
                });
            }
        });
    }
}

/// The pattern of the greatest magnitude among floats of 16 or 32 bits, where NaN is above all. Those whose pattern is
/// above `limit` count as zero.
///
/// # Safety
/// `from` must hold an array of this shape.
pub(super) unsafe fn greatest_magnitude(simd: Simd, from: View, shape: Shape, limit: u64, mut ahead: Ahead<'_>) -> u64 {
    let Shape { lines, len } = shape.joined([from]);
    with_type!(from.size, T: [2 => i16, _ => i32] {
        // This takes the patterns above the limit round to the negative numbers.
        let bias = T::MAX - limit.min(T::MAX as u64) as T;
        let raised = move |bits: T| (bits & T::MAX).wrapping_add(bias);
        let mut greatest = [bias];
        simd.vectorise(&mut greatest, #[inline(always)] move |greatest| {
            let (mut pacer, mut lanes) = (ahead.pacer(WINDOW), [bias; WINDOW]);
            for line in 0..lines {
                // SAFETY: the caller vouches for the line.
                let (windows, rest) = unsafe { std::slice::from_raw_parts(from.at(line, 0).cast::<T>(), len) }.as_chunks::<WINDOW>();
                for window in windows {
                    pacer.tick();
                    for lane in 0..WINDOW {
                        lanes[lane] = lanes[lane].max(raised(window[lane]));
                    }
                }
                greatest[0] = rest.iter().fold(greatest[0], |greatest, &bits| greatest.max(raised(bits)));
            }
            greatest[0] = lanes.into_iter().fold(greatest[0], T::max);
        });
        (greatest[0] - bias) as u64
    })
}
