//! Large jobs that are a copy or one chain, but whose inputs must be rearranged first. The general loop's tiles are too
//! small for them, as memory wants long runs on every side, and its blocks too short to pay for starting a chain.

mod bands;
mod slabs;

use super::chained::{Operands, can_stream, operands};
use super::tiling::Tiling;
use super::{Window, bytes_moved};
use crate::backend::Job;
use crate::backend::cpu::Engine;
use crate::backend::cpu::chain::WINDOW;
use crate::backend::cpu::fused::Schedule;
use crate::backend::cpu::memory::{Line, try_vec};
use crate::backend::cpu::simd::LINE;
use crate::error::Result;
use crate::plan::{Access, Loop, Plan, Track};
use smallvec::smallvec;

/// With a shorter side, the general loop's tiles are runs of neighbouring memory already.
const SHORTEST_SIDE: usize = 2 * WINDOW;
/// A smaller plane would not pay for finding it.
const SMALLEST_PLANE: usize = 64 * WINDOW;

/// What the threads of a job share.
struct Staged<'a> {
    engine: &'a Engine,
    plan: &'a Plan,
    /// The outputs come first.
    operands: Operands<'a>,
    /// The general loop's, and the rows and columns of its planes.
    tiling: Tiling,
    sides: [usize; 2],
}

// SAFETY: only the addresses are not `Sync`. Threads write disjoint parts of the outputs through them.
unsafe impl Sync for Staged<'_> {}

/// Returns `false`, having done nothing, if the job is of another kind. `schedule` is the job's, made with `uniform`.
///
/// # Safety
/// The job must keep its promises, and `bases` be its addresses.
pub(super) unsafe fn try_run(
    engine: &Engine,
    job: &Job<'_>,
    bases: &[*mut u8],
    schedule: &Schedule,
    uniform: &dyn Fn(usize) -> Option<u64>,
) -> Result<bool> {
    let plan = job.plan;
    if !engine.streams(bytes_moved(plan)) || !plan.positions().is_empty() || job.is_in_place() {
        return Ok(false);
    }
    let tiling = Tiling::new(plan, &engine.policy, engine.policy.block_len);
    let sides @ [rows, columns] = [tiling.lengths[1], tiling.lengths[2]];
    // Elsewhere, what has a route goes faster by that.
    let is_wide = matches!(plan.kind, Loop::Tiled { .. }) && rows.min(columns) >= SHORTEST_SIDE;
    let chained = is_wide.then(|| Schedule::chained(job.kernel, job.scalars, 0, uniform, engine.simd));
    let (chain, numbers) = match chained.as_ref().unwrap_or(schedule).as_chain() {
        Some((chain, numbers)) if rows * columns >= SMALLEST_PLANE => (Some(chain), numbers),
        None if is_wide && schedule.is_identity() => (None, smallvec![0, 0]),
        _ => return Ok(false),
    };
    let staged = Staged { engine, plan, operands: operands(plan, bases, &numbers), tiling, sides };
    let (outputs, inputs) = staged.operands.split_at(plan.outputs().len());
    let is_writable = |&output @ (track, _): &(&Track, _)| {
        track.access == Access::Contiguous
            && staged.is_usable(track)
            && (is_wide || staged.joins_rows() || can_stream(plan, output))
    };
    if !(staged.operands.iter().all(|(track, _)| track.bits >= 8) && outputs.iter().all(is_writable))
        || inputs.iter().all(|(track, _)| staged.is_usable(track))
    {
        return Ok(false);
    }
    let is_for_slabs = matches!((outputs, inputs), ([(output, _)], [(input, _)])
        if is_wide && input.bits >= output.bits && is_transposed(input) && staged.row_stride(input) == 1);
    // SAFETY: the caller vouches for the job, and its operands are as each way needs them.
    unsafe {
        match chain {
            // Small tiles that are turned straight from memory do better.
            None if staged.has_aligned_rows() => return Ok(false),
            _ if is_for_slabs => slabs::run(&staged, chain)?,
            Some(chain) => bands::run(&staged, chain)?,
            None => return Ok(false),
        }
    }
    Ok(true)
}

impl Staged<'_> {
    fn row_stride(&self, track: &Track) -> isize {
        self.tiling.axes[1].map_or(0, |axis| track.strides[axis])
    }

    /// Whether rows are so short that a chain should take many as one line.
    fn joins_rows(&self) -> bool {
        self.sides[1] < SHORTEST_SIDE
    }

    /// Whether a chain can use a track as it lies.
    fn is_usable(&self, track: &Track) -> bool {
        match track.access {
            Access::Contiguous => !self.joins_rows() || self.row_stride(track) == self.sides[1] as isize,
            Access::Broadcast => !self.joins_rows() && track.bits == 32,
            Access::Strided | Access::Transposed => false,
        }
    }

    /// Whether each row of the first output starts a cache line.
    fn has_aligned_rows(&self) -> bool {
        let (output, base) = self.operands[0];
        let steps = output.strides[..self.plan.shape.len() - 1].iter().fold(0, |all, &stride| all | stride as usize);
        ((base.addr() + output.offset * size(output)) | steps.wrapping_mul(size(output))).is_multiple_of(LINE)
    }
}

fn is_transposed(track: &Track) -> bool {
    track.access == Access::Transposed
}

fn size(track: &Track) -> usize {
    track.bits as usize / 8
}

/// One thread's memory for a matrix.
struct Staging {
    window: Window,
    _memory: Vec<Line>,
}

impl Staging {
    fn dense(size: usize, rows: usize, columns: usize) -> Result<Self> {
        let mut memory = try_vec((rows * columns * size).div_ceil(LINE), Line::new)?;
        Ok(Self { window: Window::dense(memory.as_mut_ptr().cast(), size, [1, rows, columns]), _memory: memory })
    }

    /// An odd number of cache lines keeps the rows out of each other's cache sets.
    fn padded(size: usize, rows: usize, columns: usize) -> Result<Self> {
        Self::dense(size, rows, ((columns * size).div_ceil(LINE) | 1) * LINE / size)
    }
}
