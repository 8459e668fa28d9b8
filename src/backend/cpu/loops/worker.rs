//! One thread's way through its tiles: gather a block of each input, evaluate, and scatter the outputs.

use super::tiling::{Tile, clipped};
use super::{Extent, Task, Window, copy};
use crate::backend::cpu::cast::Register;
use crate::backend::cpu::flat::{prefetch, to_line_end};
use crate::backend::cpu::fused::Evaluator;
use crate::backend::cpu::memory::try_vec;
use crate::backend::cpu::simd::{LINE, Native, Simd};
use crate::error::Result;
use crate::plan::{Access, Track};
use std::{mem::MaybeUninit, ops::Range};

#[repr(C, align(64))]
struct Line(MaybeUninit<[u8; LINE]>);

/// A track, and the memory through which one thread moves it.
struct Operand<'a> {
    /// Its number among the evaluator's sources, or among its outputs.
    number: usize,
    track: &'a Track,
    base: *mut u8,
    /// The current tile in the operand's own memory.
    home: Window,
    /// Where blocks of that tile are: `home`, or the staging memory.
    window: Window,
    /// Holds a whole tile of a transposed operand, in the loop's order.
    staging: Vec<Line>,
    /// What a source's register holds. A broadcast row need not be gathered again.
    held: Option<(Window, Extent)>,
    ahead: Lookahead,
}

impl<'a> Operand<'a> {
    fn new(task: &Task<'a>, number: usize, index: usize) -> Result<Self> {
        let (track, base) = (&task.plan.tracks[index], task.bases.get(index).copied().unwrap_or_default());
        let home = Window { base, bits: track.bits, start: 0, strides: [0; 3] };
        let staged = if track.access == Access::Transposed {
            task.staged(task.tiling.tile, home.size()).iter().product()
        } else {
            0
        };
        let staging = try_vec((staged * home.size()).div_ceil(LINE), || Line(MaybeUninit::uninit()))?;
        Ok(Self { number, track, base, home, window: home, staging, held: None, ahead: Lookahead::default() })
    }

    fn is_staged(&self) -> bool {
        !self.staging.is_empty()
    }

    /// Prefetches as much of the next tile as `len` elements are of this one.
    #[inline(always)]
    fn look_ahead(&mut self, simd: Simd, len: usize) {
        self.ahead.advance(simd, len * self.home.size());
    }

    fn enter(&mut self, task: &Task<'_>, tile: &Tile) {
        self.home = task.tiling.window(tile, self.track, self.base);
        self.window = self.home;
        if self.is_staged() {
            self.window = Window::dense(
                self.staging.as_mut_ptr().cast(),
                self.home.size(),
                task.staged(tile.extent, self.home.size()),
            );
            self.held = None;
        }
    }
}

/// Prefetches an input's next tile, a little at a time. Hardware does not follow runs as short as a tile's.
#[derive(Default)]
struct Lookahead {
    run: usize,
    pitch: isize,
    run_bytes: usize,
    runs_left: usize,
    /// Bytes that may be asked for. It goes below zero, because runs are asked for whole.
    credit: isize,
}

impl Lookahead {
    fn new(window: Window, [_, rows, columns]: Extent) -> Self {
        let (pitch, runs_left, run_len) = match window.strides {
            [_, pitch, 1] => (pitch, rows, columns),
            [_, 1, pitch] => (pitch, columns, rows),
            _ => return Self::default(),
        };
        let (run, run_bytes) = (window.address().addr(), (run_len * window.bits as usize).div_ceil(8));
        // Hardware does follow runs of a page or more, and asking for one whole would stall.
        let runs_left = if run_bytes < 4096 { runs_left } else { 0 };
        Self { run, pitch: pitch.wrapping_mul(window.bits as isize) / 8, run_bytes, runs_left, credit: 0 }
    }

    #[inline(always)]
    fn advance(&mut self, simd: Simd, bytes: usize) {
        self.credit += bytes as isize;
        while self.credit > 0 && self.runs_left > 0 {
            // A run that starts within a line may end within one more.
            let head = self.run % LINE;
            prefetch(simd, std::ptr::without_provenance(self.run - head), head + self.run_bytes);
            self.run = self.run.wrapping_add_signed(self.pitch);
            (self.runs_left, self.credit) = (self.runs_left - 1, self.credit - self.run_bytes as isize);
        }
    }
}

pub(super) struct Worker<'a> {
    task: &'a Task<'a>,
    evaluator: Evaluator<'a>,
    /// The inputs that are not uniform, and the positions.
    sources: Vec<Operand<'a>>,
    /// One for each source.
    registers: Vec<Register>,
    outputs: Vec<Operand<'a>>,
}

impl<'a> Worker<'a> {
    pub fn new(task: &'a Task<'a>) -> Result<Self> {
        let (plan, inputs, operands) = (task.plan, task.plan.inputs().len(), task.plan.operands().len());
        let varying = (0..inputs).filter(|&input| !super::is_uniform(&plan.tracks[input]));
        let sources = varying
            .chain(operands..plan.tracks.len())
            .map(|index| Operand::new(task, if index < inputs { index } else { index - plan.outputs().len() }, index));
        let sources: Vec<_> = sources.collect::<Result<_>>()?;
        Ok(Self {
            task,
            evaluator: Evaluator::new(&task.schedule, task.engine.simd, task.tiling.block.iter().product())?,
            registers: try_vec(sources.len(), Register::new)?,
            sources,
            outputs: (inputs..operands)
                .map(|index| Operand::new(task, index - inputs, index))
                .collect::<Result<_>>()?,
        })
    }

    /// # Safety
    /// The task's job must keep its promises, and no other thread may have these tiles.
    pub unsafe fn run(&mut self, tiles: Range<usize>) {
        let (task, simd) = (self.task, self.task.engine.simd);
        for index in tiles.clone() {
            let tile = task.tiling.tile(index);
            let next = (task.is_large && task.is_tiled() && index + 1 < tiles.end).then(|| task.tiling.tile(index + 1));
            self.sources.iter_mut().chain(&mut self.outputs).for_each(|operand| operand.enter(task, &tile));
            // SAFETY: the tile lies within the plan, and staging memory holds a whole one.
            unsafe {
                for source in &mut self.sources {
                    if let Some(next) = next.filter(|_| source.track.bits != 0) {
                        source.ahead =
                            Lookahead::new(task.tiling.window(&next, source.track, source.base), next.extent);
                    }
                    if source.is_staged() {
                        copy(simd, source.home, source.window, tile.extent, false);
                    }
                }
                match task.is_transposition {
                    true => self.write(self.sources[0].window, self.outputs[0].window, tile.extent, task.streams),
                    false => self.run_blocks(tile.extent),
                }
                for output in self.outputs.iter().filter(|output| output.is_staged()) {
                    copy(simd, output.window, output.home, tile.extent, false);
                }
            }
        }
    }

    unsafe fn run_blocks(&mut self, tile: Extent) {
        let (block, lead) = (self.task.tiling.block, self.outputs[0].window);
        let aligns = self.task.streams && block[2] < tile[2] && lead.strides[2] == 1 && lead.bits >= 8;
        for plane in (0..tile[0]).step_by(block[0]) {
            for row in (0..tile[1]).step_by(block[1]) {
                let mut corner = [plane, row, 0];
                while corner[2] < tile[2] {
                    let columns = if aligns {
                        to_line_end(lead.moved(corner).address(), lead.size(), block[2])
                    } else {
                        block[2]
                    };
                    // SAFETY: the block lies within the tile.
                    unsafe { self.run_block(corner, clipped([block[0], block[1], columns], corner, tile)) };
                    corner[2] += columns;
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run_block(&mut self, corner: Extent, extent: Extent) {
        let (task, simd, len) = (self.task, self.task.engine.simd, extent[0] * extent[1] * extent[2]);
        // SAFETY: every window is a block of its operand's tile, and a register holds a block. An output is computed
        // straight into its memory only if it is not also an input.
        unsafe {
            for (source, register) in self.sources.iter_mut().zip(&mut self.registers) {
                let window = source.window.moved(corner);
                if task.is_large && !task.is_tiled() && window.bits != 0 && window.strides[2] == 1 {
                    prefetch(
                        simd,
                        window.address().wrapping_add(task.engine.policy.prefetch_bytes),
                        len * window.bits as usize / 8,
                    );
                }
                let block = window.as_block(extent).unwrap_or_else(|| {
                    if source.held.replace((window, extent)) != Some((window, extent)) {
                        copy(simd, window, Window::dense(register.as_mut_ptr(), window.size(), extent), extent, false);
                    }
                    register.as_mut_ptr()
                });
                self.evaluator.set_source(source.number, block);
            }
            if !task.streams && !task.in_place {
                for output in &self.outputs {
                    self.evaluator.offer_target(output.number, output.window.moved(corner).as_block(extent));
                }
            }
            self.evaluator.run(len);
            for index in 0..self.outputs.len() {
                let (output, result) = (&self.outputs[index], self.evaluator.output(index).cast_mut());
                let (window, streams) = (output.window.moved(corner), task.streams && !output.is_staged());
                match window.as_block(extent) {
                    Some(block) if block == result => {}
                    Some(block) if streams && !task.is_tiled() => simd.stream(result, block, len * window.size()),
                    _ => self.write(Window::dense(result, window.size(), extent), window, extent, streams),
                }
            }
        }
    }

    /// Copies results to an output, and prefetches as much of the next tile. Reads and writes overlap only if they
    /// are asked for in turns, so this goes row by row where rows are worth streaming.
    unsafe fn write(&mut self, from: Window, to: Window, extent: Extent, streams: bool) {
        let (simd, [planes, rows, columns]) = (self.task.engine.simd, extent);
        let bytes = columns * to.size();
        let by_rows = streams
            && planes == 1
            && to.bits >= 8
            && to.strides[2] == 1
            && bytes >= 2 * LINE
            && to.as_block(extent).is_none();
        // SAFETY: the caller vouches for both boxes. The rows of `from` are contiguous.
        unsafe {
            if by_rows {
                for row in 0..rows {
                    self.sources.iter_mut().for_each(|source| source.look_ahead(simd, columns));
                    simd.stream(from.moved([0, row, 0]).address(), to.moved([0, row, 0]).address(), bytes);
                }
            } else {
                self.sources.iter_mut().for_each(|source| source.look_ahead(simd, planes * rows * columns));
                copy(simd, from, to, extent, streams);
            }
        }
    }
}
