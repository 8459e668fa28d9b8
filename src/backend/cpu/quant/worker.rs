//! One thread's way through its units: evaluate a piece, find its scales, and encode it.

use super::bf16::{BLOCK_LEN, Mx};
use super::groups::Groups;
use super::scale::SPOILED;
use super::{Pair, Task};
use crate::backend::cpu::cast::Register;
use crate::backend::cpu::flat::prefetch;
use crate::backend::cpu::fused::Evaluator;
use crate::backend::cpu::loops::{Window, copy};
use crate::backend::cpu::memory::try_vec;
use crate::backend::cpu::simd::{Block, map};
use crate::backend::quant::{ELEMENTS, Rule, SCALES, SOURCES, TRANSPOSED};
use crate::error::Result;
use smallvec::SmallVec;
use std::ops::Range;

/// The registers that every job uses. One for each source follows them.
#[derive(Clone, Copy)]
enum Use {
    Widened,
    Peaks,
    Scales,
    Factors,
    Scaled,
    Codes,
    /// And the next.
    Spare,
    Sources = 8,
}

/// A box within the current matrix.
#[derive(Clone, Copy)]
struct Piece {
    corner: Pair,
    extent: Pair,
}

impl Piece {
    fn len(self) -> usize {
        self.extent[0] * self.extent[1]
    }

    /// The boxes of at most `extent` that make up this one.
    fn cut(self, extent: Pair) -> impl Iterator<Item = Self> {
        let along = move |axis: usize| {
            let cut = move |at| (self.corner[axis] + at, extent[axis].min(self.extent[axis] - at));
            (0..self.extent[axis]).step_by(extent[axis]).map(cut)
        };
        along(0).flat_map(move |row| along(1).map(move |at| Self { corner: [row.0, at.0], extent: [row.1, at.1] }))
    }
}

pub(super) struct Worker<'a> {
    task: &'a Task<'a>,
    evaluator: Evaluator<'a>,
    registers: Vec<Register>,
    /// The current matrix on each track.
    windows: SmallVec<[Window; 6]>,
}

impl<'a> Worker<'a> {
    pub fn new(task: &'a Task<'a>) -> Result<Self> {
        let grouping = task.grouping;
        let window = |track: usize| Window {
            base: task.bases[track],
            bits: grouping.bits[track],
            start: 0,
            strides: [0, grouping.rows.strides[track], grouping.columns.strides[track]],
        };
        Ok(Self {
            task,
            evaluator: Evaluator::new(&task.schedule, task.engine.simd, task.piece[0] * task.piece[1])?,
            registers: try_vec(Use::Sources as usize + task.bases.len() - SOURCES, Register::new)?,
            windows: (0..task.bases.len()).map(window).collect(),
        })
    }

    #[inline(always)]
    fn register<T>(&mut self, role: Use) -> *mut T {
        self.registers.as_mut_ptr().wrapping_add(role as usize).cast()
    }

    fn enter_matrix(&mut self, matrix: usize) {
        let grouping = self.task.grouping;
        for (track, window) in self.windows.iter_mut().enumerate() {
            let mut rest = matrix;
            window.start = grouping.offsets[track];
            for axis in &grouping.outer {
                window.start = window.start.wrapping_add_signed(axis.distance(track, rest % axis.len));
                rest /= axis.len;
            }
        }
    }

    /// Returns the peak, if the rule records one.
    ///
    /// # Safety
    /// The task's job must keep its promises, and no other thread may have these units.
    pub unsafe fn run(&mut self, units: Range<usize>) -> u32 {
        let (task, mut peak) = (self.task, 0);
        if units.is_empty() {
            return peak;
        }
        let lens = [task.grouping.rows.len, task.grouping.columns.len];
        let [down, across] = [0, 1].map(|axis| lens[axis].div_ceil(task.unit[axis]));
        let mut matrix = units.start / across / down;
        let mut corner = [units.start / across % down * task.unit[0], units.start % across * task.unit[1]];
        self.enter_matrix(matrix);
        for _ in units {
            if corner[1] >= lens[1] {
                corner = [corner[0] + task.unit[0], 0];
            }
            if corner[0] >= lens[0] {
                (matrix, corner) = (matrix + 1, [0, 0]);
                self.enter_matrix(matrix);
            }
            let unit = Piece { corner, extent: [0, 1].map(|axis| task.unit[axis].min(lens[axis] - corner[axis])) };
            // SAFETY: the unit lies within the matrix.
            unsafe {
                if !task.rule().has_groups() {
                    peak = peak.max(self.without_groups(unit));
                } else if task.is_plain_mx {
                    self.plain_mx(unit);
                } else if task.unit == task.piece && task.grouping.rows.group == 1 {
                    self.small_groups(unit);
                } else {
                    self.large_group(unit);
                }
            }
            corner[1] += task.unit[1];
        }
        peak
    }

    // The methods below ask for the promises of `run`, and for a piece within the matrix. Any register holds a piece.

    unsafe fn without_groups(&mut self, piece: Piece) -> u32 {
        let (rule, factor, scaled) = (self.task.rule(), self.task.scaler.gain, self.register::<f32>(Use::Scaled));
        // SAFETY: see above.
        unsafe {
            let all = self.evaluate(piece);
            match rule {
                Rule::TensorFp8 if factor == SPOILED => scaled.write_bytes(0, all.len),
                Rule::TensorFp8 | Rule::Multiply => {
                    map!(Block::unary(all.simd, all.values.cast(), scaled.cast(), all.len), |value: f32| value
                        * factor);
                }
                _ => return self.peak(all),
            }
            self.encode(piece);
            if rule == Rule::Multiply { self.peak(all) } else { 0 }
        }
    }

    /// The unit is part of one row.
    unsafe fn plain_mx(&mut self, unit: Piece) {
        let Piece { corner: [row, column], extent: [_, len] } = unit;
        let groups = Piece { corner: [row, column / BLOCK_LEN], extent: [1, len / BLOCK_LEN] };
        let (kernel, values) =
            (self.task.from_bf16.filter(|_| len % BLOCK_LEN == 0), self.windows[SOURCES].moved([0, row, column]));
        // SAFETY: see above.
        unsafe {
            if !kernel.is_some_and(|kernel| self.try_bf16(kernel, values.address(), unit, groups)) {
                unit.cut(self.task.piece).for_each(|piece| self.small_groups(piece));
            }
        }
    }

    /// Each row of the piece is whole groups, and perhaps a short one.
    unsafe fn small_groups(&mut self, piece: Piece) {
        let ([height, width], len) = (piece.extent, self.task.grouping.columns.group);
        let (peaks, factors) = (self.register::<u32>(Use::Peaks), self.register::<f32>(Use::Factors));
        let (scaled, across) = (self.register::<f32>(Use::Scaled), width.div_ceil(len));
        // SAFETY: see above.
        unsafe {
            let groups = Piece { corner: [piece.corner[0], piece.corner[1] / len], extent: [height, across] };
            let kernel = self.task.from_bf16.filter(|_| across * BLOCK_LEN == width);
            let values = self.run_kernel(piece, kernel.is_none() || self.task.bases.len() > SOURCES + 1);
            if kernel.is_some_and(|kernel| self.try_bf16(kernel, values, piece, groups)) {
                return;
            }
            let all = self.widen(values, piece.len());
            // With the index of its first group and of its first value.
            let each_run = |step: &dyn Fn(Groups, usize, usize)| {
                let run =
                    |group, at, count, len| step(Groups { values: all.values.add(at), count, len, ..all }, group, at);
                if across * len == width {
                    return run(0, 0, height * across, len);
                }
                for row in 0..height {
                    run(row * across, row * width, across - 1, len);
                    run((row + 1) * across - 1, row * width + (across - 1) * len, 1, width % len);
                }
            };
            each_run(&|run, group, _| run.find_peaks::<false>(peaks.add(group)));
            self.write_scales(groups);
            each_run(&|run, group, at| run.multiply(factors.add(group), scaled.add(at)));
            self.encode(piece);
        }
    }

    /// Does the whole piece, unless a block needs the general way.
    #[inline]
    unsafe fn try_bf16(&mut self, kernel: Mx, values: *const u8, piece: Piece, groups: Piece) -> bool {
        let (task, peaks, scales) = (self.task, self.register::<u32>(Use::Peaks), self.register::<u8>(Use::Scales));
        // SAFETY: see above. Streamed stores are fenced after the thread's last unit, and nothing reads them sooner.
        unsafe {
            kernel.find_peaks(values.cast(), groups.len(), peaks);
            self.write_scales(groups);
            if !(0..groups.len()).fold(true, |all, at| all & kernel.suits(peaks.add(at).read(), scales.add(at).read()))
            {
                return false;
            }
            let home = self.home_of(piece);
            let out = home.unwrap_or(self.register(Use::Codes));
            let block = Block { simd: task.engine.simd, args: [values, scales, scales], out, len: piece.len() };
            kernel.encode(block, size_of::<u16>() * piece.len(), task.is_large && home.is_some());
            self.write_codes(piece, out);
        }
        true
    }

    /// Evaluates the group twice, the second time from the cache.
    unsafe fn large_group(&mut self, group: Piece) {
        let (task, mut peak) = (self.task, 0);
        // SAFETY: see above.
        unsafe {
            for piece in group.cut(task.piece) {
                let all = self.evaluate(piece);
                peak = peak.max(self.peak(all));
            }
            self.register::<u32>(Use::Peaks).write(peak);
            self.write_scales(Piece {
                corner: [0, 1].map(|axis| group.corner[axis] / task.unit[axis]),
                extent: [1, 1],
            });
            for piece in group.cut(task.piece) {
                self.evaluate(piece).multiply(self.register(Use::Factors), self.register(Use::Scaled));
                self.encode(piece);
            }
        }
    }

    /// The kernel's values as `f32`, row-major, taken as one group.
    #[inline]
    unsafe fn evaluate(&mut self, piece: Piece) -> Groups {
        // SAFETY: see above.
        unsafe {
            let values = self.run_kernel(piece, true);
            self.widen(values, piece.len())
        }
    }

    #[inline]
    unsafe fn run_kernel(&mut self, piece: Piece, prefetches: bool) -> *const u8 {
        let (task, simd, len) = (self.task, self.task.engine.simd, piece.len());
        let (extent, registers) = ([1, piece.extent[0], piece.extent[1]], self.register::<Register>(Use::Sources));
        // SAFETY: see above.
        unsafe {
            for (source, window) in self.windows[SOURCES..].iter().enumerate() {
                let (window, register) =
                    (window.moved([0, piece.corner[0], piece.corner[1]]), registers.add(source).cast());
                let block = window.as_block(extent).unwrap_or_else(|| {
                    copy(simd, window, Window::dense(register, window.size(), extent), extent, false);
                    register
                });
                if prefetches && task.is_large && block != register {
                    prefetch(simd, block.wrapping_add(task.engine.policy.prefetch_bytes), len * window.size());
                }
                self.evaluator.set_source(source, block);
            }
            self.evaluator.run(len);
        }
        self.evaluator.output(0)
    }

    #[inline]
    unsafe fn widen(&mut self, mut values: *const u8, len: usize) -> Groups {
        let (route, simd, widened) = (&self.task.widen, self.task.engine.simd, self.register(Use::Widened));
        if !route.is_copy() {
            // SAFETY: see above.
            unsafe { route.run(Block::unary(simd, values, widened, len), &mut *self.register(Use::Spare)) };
            values = widened;
        }
        Groups { simd, values: values.cast(), count: 1, len }
    }

    unsafe fn peak(&self, group: Groups) -> u32 {
        let mut peak = 0;
        // SAFETY: it is one group.
        unsafe {
            match self.task.rule() {
                Rule::FinitePeak => group.find_peaks::<true>(&mut peak),
                _ => group.find_peaks::<false>(&mut peak),
            }
        }
        peak
    }

    /// Turns the peaks of a box of groups into scales in memory, and factors.
    #[inline]
    unsafe fn write_scales(&mut self, groups: Piece) {
        let (simd, window, scales) = (self.task.engine.simd, self.windows[SCALES], self.register(Use::Scales));
        let Piece { corner: [row, column], extent: [height, width] } = groups;
        // SAFETY: see above.
        unsafe {
            let peaks = Block::unary(simd, self.register(Use::Peaks), scales, groups.len());
            self.task.scaler.run(peaks, self.register(Use::Factors));
            let Some(swizzle) = self.task.grouping.swizzle else {
                let (extent, target) = ([1, height, width], window.moved([0, row, column]));
                return copy(simd, Window::dense(scales, window.size(), extent), target, extent, false);
            };
            for down in 0..height {
                let row = window.moved([0, row + down, 0]).start;
                for across in 0..width {
                    let scale = scales.add(down * width + across).read();
                    window.base.add(swizzle.address(row, column + across)).write(scale);
                }
            }
        }
    }

    /// Casts the scaled values, and writes them to each output.
    #[inline]
    unsafe fn encode(&mut self, piece: Piece) {
        let codes = self.home_of(piece).filter(|_| !self.task.is_large).unwrap_or(self.register(Use::Codes));
        let block = Block::unary(self.task.engine.simd, self.register(Use::Scaled), codes, piece.len());
        // SAFETY: see above.
        unsafe {
            self.task.encode.run(block, &mut *self.register(Use::Spare));
            self.write_codes(piece, codes);
        }
    }

    /// Where a piece's codes belong, if a kernel can write them there.
    #[inline]
    fn home_of(&self, Piece { corner, extent }: Piece) -> Option<*mut u8> {
        self.windows[ELEMENTS].moved([0, corner[0], corner[1]]).as_block([1, extent[0], extent[1]])
    }

    #[inline]
    unsafe fn write_codes(&mut self, piece: Piece, codes: *mut u8) {
        let (corner, extent) = ([0, piece.corner[0], piece.corner[1]], [1, piece.extent[0], piece.extent[1]]);
        for (track, streams) in [(ELEMENTS, self.task.is_large), (TRANSPOSED, false)] {
            let window = self.windows[track].moved(corner);
            if window.bits != 0 && window.address() != codes {
                // SAFETY: see above.
                unsafe { copy(self.task.engine.simd, Window::dense(codes, 1, extent), window, extent, streams) };
            }
        }
    }
}
