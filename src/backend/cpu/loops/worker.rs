//! One thread's way through its tiles: gather a block of each input, evaluate, and scatter the outputs.

use super::operand::Operand;
use super::shortcuts::{run_long_rows, stream_transposed};
use super::tiling::{clipped, following};
use super::{Extent, Task, Window, copy, copy_looking_ahead};
use crate::backend::cpu::cast::Register;
use crate::backend::cpu::flat::prefetch;
use crate::backend::cpu::fused::Evaluator;
use crate::backend::cpu::memory::try_vec;
use crate::backend::cpu::simd::{Ahead, LINE, Lookahead, Native, Rows};
use crate::error::Result;
use smallvec::SmallVec;
use std::ops::Range;

type Cursors = SmallVec<[Lookahead; 4]>;

pub(super) struct Worker<'a> {
    task: &'a Task<'a>,
    evaluator: Evaluator<'a>,
    /// The inputs that are not uniform, and the positions.
    sources: Vec<Operand<'a>>,
    /// For each source: a register, and a cursor through its next tile.
    registers: Vec<Register>,
    ahead: Vec<Lookahead>,
    outputs: Vec<Operand<'a>>,
    /// For chains to prefetch.
    next_blocks: Cursors,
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
            evaluator: Evaluator::new(task.schedule, task.engine.simd, task.tiling.block.iter().product())?,
            registers: try_vec(sources.len(), Register::new)?,
            ahead: try_vec(sources.len(), Lookahead::default)?,
            sources,
            next_blocks: Cursors::new(),
            outputs: (inputs..operands)
                .map(|index| Operand::new(task, index - inputs, index))
                .collect::<Result<_>>()?,
        })
    }

    /// # Safety
    /// The task's job must keep its promises, and no other thread may have these tiles.
    pub unsafe fn run(&mut self, tiles: Range<usize>) {
        let (task, tiling) = (self.task, &self.task.tiling);
        for index in tiles.clone() {
            let tile = tiling.tile(index);
            for operand in self.sources.iter_mut().chain(&mut self.outputs) {
                operand.tile = tiling.window(&tile, operand.track, operand.base);
            }
            if task.is_large && task.is_tiled() && index + 1 < tiles.end {
                let next = tiling.tile(index + 1);
                for (source, ahead) in self.sources.iter().zip(&mut self.ahead) {
                    let quarters = if source.is_staged() { task.engine.policy.turning_quarters } else { 0 };
                    let cursor = tiling.window(&next, source.track, source.base).lookahead(next.extent);
                    *ahead = cursor.paced(source.track.bits as usize, quarters);
                }
            }
            if let ([source], [output], true) =
                (&mut self.sources[..], &self.outputs[..], task.is_transposition && task.streams)
            {
                let staging = source.staging.as_mut_ptr().cast();
                // SAFETY: the tile lies within the plan, and a job that streams is not in place.
                if unsafe { stream_transposed(task, [source.tile, output.tile], tile.extent, staging, &mut self.ahead) }
                {
                    continue;
                }
            }
            let mut next = Some([0; 3]);
            while let Some(corner) = next {
                // SAFETY: the strips lie within the plan.
                unsafe { self.run_strip(corner, clipped(tiling.strip, corner, tile.extent)) };
                next = following(tiling.strip, corner, tile.extent);
            }
        }
    }

    unsafe fn run_strip(&mut self, corner: Extent, extent: Extent) {
        let (task, simd) = (self.task, self.task.engine.simd);
        for operands in [&mut self.sources, &mut self.outputs] {
            operands.iter_mut().for_each(|operand| operand.enter(task, corner, extent));
        }
        if task.streams && task.is_tiled() {
            self.outputs[0].home.prefetch_shared_lines(simd, extent);
        }
        // SAFETY: the caller vouches for the strip, and staging memory holds a whole one.
        unsafe {
            for (source, ahead) in self.sources.iter().zip(&mut self.ahead).filter(|(source, _)| source.is_staged()) {
                copy_looking_ahead(simd, source.home, source.window, extent, false, ahead);
            }
            match (task.route, &self.sources[..], self.outputs[0].window) {
                (_, [source], to) if task.is_transposition => self.write(source.window, to, extent, task.streams),
                (Some(route), [source], to)
                    if run_long_rows(task, route, source.window, to, extent, &mut self.ahead) => {}
                _ => self.run_blocks(extent),
            }
            for output in self.outputs.iter().filter(|output| output.is_staged()) {
                copy(simd, output.window, output.home, extent, false);
            }
        }
    }

    unsafe fn run_blocks(&mut self, strip: Extent) {
        let (block, lead) = (self.task.tiling.block, self.outputs[0].window);
        let aligns = self.task.streams && block[2] < strip[2] && lead.strides[2] == 1 && lead.bits >= 8;
        for plane in (0..strip[0]).step_by(block[0]) {
            for row in (0..strip[1]).step_by(block[1]) {
                let mut corner = [plane, row, 0];
                if self.task.has_plain_rows {
                    // SAFETY: the row lies within the strip.
                    unsafe { self.run_plain_row(corner, strip[2]) };
                    continue;
                }
                while corner[2] < strip[2] {
                    let columns = if aligns {
                        to_line_end(lead.moved(corner).address(), lead.size(), block[2])
                    } else {
                        block[2]
                    };
                    // SAFETY: the block lies within the strip.
                    unsafe { self.run_block(corner, clipped([block[0], block[1], columns], corner, strip)) };
                    corner[2] += columns;
                }
            }
        }
    }

    /// [`Self::run_block`] along a row, without the cost of windows.
    unsafe fn run_plain_row(&mut self, corner: Extent, row_len: usize) {
        let (task, simd, block_len) = (self.task, self.task.engine.simd, self.task.tiling.block[2]);
        let locate = |operand: &Operand<'_>| (operand.window.moved(corner).address(), operand.window.size());
        let sources: SmallVec<[_; 4]> =
            self.sources.iter().map(|source| (source.number, locate(source), source.prefetches)).collect();
        let (output, size) = locate(&self.outputs[0]);
        let mut done = 0;
        while done < row_len {
            let to = output.wrapping_add(done * size);
            let len = (row_len - done).min(if task.streams { to_line_end(to, size, block_len) } else { block_len });
            self.next_blocks.clear();
            for &(number, (start, size), prefetches) in &sources {
                let block = start.wrapping_add(done * size);
                if prefetches {
                    look_past(task, block, len, 8 * size, &mut self.next_blocks);
                }
                self.evaluator.set_source(number, block);
            }
            if !task.streams && !task.in_place {
                self.evaluator.offer_target(0, Some(to));
            }
            // SAFETY: the block lies within the row, and is computed straight into the output only if that is no input.
            unsafe {
                self.evaluator.run(len, Ahead::new(&mut self.next_blocks, [1, task.chains]));
                match self.evaluator.output(0) {
                    result if result == to => {}
                    result if task.streams => simd.stream(result, to, len * size),
                    result => to.copy_from_nonoverlapping(result, len * size),
                }
            }
            done += len;
        }
    }

    #[inline(always)]
    unsafe fn run_block(&mut self, corner: Extent, extent: Extent) {
        let (task, simd, len) = (self.task, self.task.engine.simd, extent[0] * extent[1] * extent[2]);
        // SAFETY: every window is a block of its operand's strip, and a register holds a block. An output is computed
        // straight into its memory only if it is not also an input.
        unsafe {
            self.next_blocks.clear();
            for (source, register) in self.sources.iter_mut().zip(&mut self.registers) {
                let window = source.window.moved(corner);
                if source.prefetches {
                    look_past(task, window.address(), len, window.bits as usize, &mut self.next_blocks);
                }
                let block = window.as_block(extent).filter(|_| !task.moves_old_values).unwrap_or_else(|| {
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
            self.evaluator.run(len, Ahead::new(&mut self.next_blocks, [1, task.chains]));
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

    /// Copies results to an output, and prefetches as much of the next tile.
    #[inline]
    unsafe fn write(&mut self, from: Window, to: Window, extent: Extent, streams: bool) {
        let (simd, size, len) = (self.task.engine.simd, to.size(), extent.iter().product::<usize>());
        // SAFETY: the caller vouches for both boxes. The rows of `from` are contiguous.
        unsafe {
            if let (true, Some(from), Some(to)) = (streams, from.as_block(extent), to.as_block(extent)) {
                const PIECE: usize = 8 * LINE;
                let head = (to.addr().wrapping_neg() % LINE).min(len * size);
                let (count, pitch) = ((len * size - head) / PIECE, PIECE as isize);
                let (from_pitch, to_pitch, tail) = (pitch, pitch, head + count * PIECE);
                let pieces = Rows {
                    from: from.add(head),
                    from_pitch,
                    to: to.add(head),
                    to_pitch,
                    count,
                    len: PIECE / size,
                    size,
                };
                to.copy_from_nonoverlapping(from, head);
                simd.stream_rows(&pieces, &mut self.ahead);
                simd.stream(from.add(tail), to.add(tail), len * size - tail);
            } else if streams && to.has_long_rows(extent) {
                let [from_pitch, to_pitch] = [from, to].map(|window| window.strides[1] * size as isize);
                let (from, to, [_, count, len]) = (from.address(), to.address(), extent);
                simd.stream_rows(&Rows { from, from_pitch, to, to_pitch, count, len, size }, &mut self.ahead);
            } else {
                self.ahead.iter_mut().for_each(|ahead| ahead.keep_pace(len));
                copy(simd, from, to, extent, streams);
            }
        }
    }
}

/// Prefetches what follows a block of a source. A chain's blocks are too long to ask for at once, so it gets a cursor.
#[inline(always)]
fn look_past(task: &Task<'_>, block: *const u8, len: usize, bits: usize, cursors: &mut Cursors) {
    let bytes = len * bits / 8;
    if task.chains > 0 {
        cursors.push(Lookahead::new(block.wrapping_add(bytes), bytes, 0, 1).paced(bits, 0));
    } else {
        prefetch(task.engine.simd, block.wrapping_add(task.engine.policy.prefetch_bytes), bytes);
    }
}

/// Shortens a block that starts within a cache line, so that the next ones consist of whole lines.
#[inline(always)]
fn to_line_end(start: *const u8, size: usize, block_len: usize) -> usize {
    let excess = (start.addr() % LINE) >> size.trailing_zeros();
    if excess < block_len { block_len - excess } else { block_len }
}
