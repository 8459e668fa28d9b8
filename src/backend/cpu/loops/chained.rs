//! Jobs that are one chain over rows of contiguous elements, which then goes straight from the inputs to the outputs.

use super::tiling::{Tile, Tiling};
use super::{Extent, Window, bytes_moved};
use crate::backend::cpu::Engine;
use crate::backend::cpu::chain::{Chain, Port, Sweep, WINDOW, Writing};
use crate::backend::cpu::fused::Schedule;
use crate::backend::cpu::simd::{Ahead, Lookahead, Simd};
use crate::plan::{Access, Plan, Track};
use smallvec::SmallVec;
use std::{convert::Infallible, ops::Range};

/// Each port's track and memory.
pub(super) type Operands<'a> = SmallVec<[(&'a Track, *mut u8); 8]>;

/// `numbers` are those of `Schedule::as_chain`.
pub(super) fn operands<'a>(plan: &'a Plan, bases: &[*mut u8], numbers: &[usize]) -> Operands<'a> {
    let index = |(port, &number)| if port < plan.outputs().len() { plan.inputs().len() + number } else { number };
    numbers.iter().enumerate().map(index).map(|index: usize| (&plan.tracks[index], bases[index])).collect()
}

struct Job<'a> {
    simd: Simd,
    chain: &'a Chain,
    operands: Operands<'a>,
    outputs: usize,
    tiling: Tiling,
    writing: Writing,
    is_large: bool,
}

// SAFETY: only the addresses are not `Sync`. Threads write disjoint tiles through them.
unsafe impl Sync for Job<'_> {}

/// Returns `false`, having done nothing, if the job is of another kind.
///
/// # Safety
/// The job that these are the parts of must keep its promises.
pub(super) unsafe fn try_run(engine: &Engine, plan: &Plan, bases: &[*mut u8], schedule: &Schedule) -> bool {
    let Some((chain, numbers)) = schedule.as_chain().filter(|_| plan.positions().is_empty()) else { return false };
    let (outputs, row_len) = (plan.outputs().len(), plan.shape[plan.shape.len() - 1]);
    let operands = operands(plan, bases, &numbers);
    let start =
        |port: usize| operands[port].1.wrapping_add(operands[port].0.offset * operands[port].0.bits as usize / 8);
    let (bytes, is_same) = (bytes_moved(plan), |a: usize, b: usize| start(a) == start(b));
    let in_place = (0..outputs).any(|target| (outputs..operands.len()).any(|source| is_same(source, target)));
    let is_large = engine.streams(bytes);

    let suits = |&(track, _): &(&Track, _)| match track.access {
        Access::Contiguous => track.bits >= 8,
        Access::Broadcast => track.bits == 32,
        _ => false,
    };
    // The general loop lines up its blocks with the output, and joins short rows.
    let has_long_rows =
        plan.shape.len() == 1 || row_len.is_multiple_of(WINDOW) || row_len >= engine.policy.long_row_len;
    if !(has_long_rows && operands.iter().all(suits) && chain.reads_before_writing(is_same))
        || (is_large && !in_place && !operands[..outputs].iter().all(|&output| can_stream(plan, output)))
    {
        return false;
    }
    let writing = match () {
        () if in_place => Writing::InPlace,
        () if is_large => Writing::Streamed,
        () => Writing::Cached,
    };
    let widest = operands.iter().map(|(track, _)| track.bits as usize).max().unwrap_or(0);
    let tiling = Tiling::new(plan, &engine.policy, engine.policy.stream_block_len(widest, widest));
    let job = Job { simd: engine.simd, chain, operands, outputs, tiling, writing, is_large };
    let Ok(()) = engine.share::<Infallible>(job.tiling.len(), bytes, &|tiles| {
        // SAFETY: the caller vouches for the job, and each range of tiles goes to one thread.
        unsafe { job.run(tiles) };
        Ok(())
    });
    true
}

impl Job<'_> {
    fn windows(&self, tile: &Tile) -> impl Iterator<Item = Window> {
        self.operands.iter().map(|&(track, base)| self.tiling.window(tile, track, base))
    }

    unsafe fn run(&self, tiles: Range<usize>) {
        for index in tiles.clone() {
            let mut cursors = SmallVec::<[_; 8]>::new();
            if self.is_large && index + 1 < tiles.end {
                let next = self.tiling.tile(index + 1);
                cursors.extend(self.windows(&next).skip(self.outputs).filter_map(|window| cursor(window, next.extent)));
            }
            let tile @ Tile { extent: [planes, lines, len], .. } = self.tiling.tile(index);
            for plane in 0..planes {
                let ports: SmallVec<[_; 8]> =
                    self.windows(&tile).map(|window| port(window.moved([plane, 0, 0]))).collect();
                let sweep = Sweep { ports: &ports, lines, len, writing: self.writing };
                // SAFETY: the ports are one plane of a tile, and an output is either apart from an input or in step with it.
                unsafe { self.chain.run(self.simd, sweep, Ahead::new(&mut cursors, [1, 1])) };
            }
        }
    }
}

pub(super) fn port(window: Window) -> Port {
    let (size, shift) = (window.size(), if window.strides[2] == 0 { Port::STILL } else { 0 });
    Port { start: window.address(), size, pitch: window.strides[1] * size as isize, shift, line_shift: 0 }
}

/// Whether an output's rows are aligned as a chain needs them in order to write past the caches.
pub(super) fn can_stream(plan: &Plan, (track, base): (&Track, *mut u8)) -> bool {
    let (last, size) = (plan.shape.len() - 1, track.bits as usize / 8);
    let pitches = track.strides[..last].iter().map(|&stride| stride as usize);
    let steps = pitches.fold(if last > 0 { plan.shape[last] } else { 0 }, |all, pitch| all | pitch);
    ((base.addr() + track.offset * size) | steps.wrapping_mul(size)).is_multiple_of(16)
}

/// Through a tile of an input whose rows have at most small gaps, or through its first plane if that lies apart from the next.
pub(super) fn cursor(window: Window, extent @ [planes, rows, len]: Extent) -> Option<Lookahead> {
    let (size, [_, pitch, stride]) = (window.size(), window.strides);
    let (cursor, stride) = match (window.as_block(extent), stride) {
        (Some(start), _) => (Lookahead::new(start, planes * rows * len * size, 0, 1), 1),
        (None, 1..=4) if pitch != 0 || rows == 1 => {
            (Lookahead::new(window.address(), len * stride as usize * size, pitch * size as isize, rows), stride)
        }
        _ => return None,
    };
    Some(cursor.paced(window.bits as usize * stride as usize, 0))
}
