//! Any chain.
//!
//! A thread copies a *band* of rows of each input that the chain cannot read as it lies, and then runs the chain along
//! them. It prefetches the next band meanwhile.

use super::{Staged, Staging, is_transposed, size};
use crate::backend::cpu::chain::{Chain, Sweep, WINDOW, Writing};
use crate::backend::cpu::loops::chained::{cursor, port};
use crate::backend::cpu::loops::tiling::{Tile, Tiling};
use crate::backend::cpu::loops::{Window, bytes_moved, copy_looking_ahead};
use crate::backend::cpu::policy::FEWEST_SHARES;
use crate::backend::cpu::simd::{Ahead, Lookahead};
use crate::error::Result;
use crate::plan::Track;
use smallvec::SmallVec;

/// The elements by which the prefetches of the other inputs lead.
const LEAD: usize = 16 << 10;

struct Bands<'a, 'b> {
    job: &'a Staged<'b>,
    chain: &'a Chain,
    tiling: Tiling,
}

/// # Safety
/// The job must keep its promises, and its operands be the chain's ports. A chain must be able to write its outputs.
pub(super) unsafe fn run(job: &Staged<'_>, chain: &Chain) -> Result<()> {
    let (&Staged { engine, plan, sides, .. }, policy) = (job, &job.engine.policy);
    let depth = if job.operands.iter().any(|(track, _)| is_transposed(track)) { policy.transposed_depth } else { 1 };
    // A band stays in the second-level cache, unless a transposition needs more rows than fit there.
    let (depth, least) = (depth.min(sides[0]), policy.group_strip_bytes / 8);
    let room = (depth * policy.lanes).min(policy.kept_len).min(plan.len() / FEWEST_SHARES).max(least);
    let columns = (room / depth).max(1).next_multiple_of(WINDOW).min(sides[1]);
    // Sixteen rows fill whole vectors, however short they are.
    let rows = (least / columns / 16 * 16).clamp(depth, sides[0]);
    let bands = Bands { job, chain, tiling: job.tiling.with_tiles(rows, columns) };
    engine.share(bands.tiling.len(), bytes_moved(plan), &|tiles| {
        let job = bands.job;
        let staging = |&(track, _): &(&Track, _)| match job.joins_rows() {
            _ if job.is_usable(track) => Ok(None),
            true => Staging::dense(size(track), rows, columns).map(Some),
            false => Staging::padded(size(track), rows, columns).map(Some),
        };
        let stagings = job.operands.iter().map(staging).collect::<Result<Vec<_>>>()?;
        for index in tiles.clone() {
            let next = (index + 1 < tiles.end).then(|| bands.tiling.tile(index + 1));
            // SAFETY: the caller vouches for the job, and each range of tiles goes to one thread.
            unsafe { bands.run_band(&bands.tiling.tile(index), next, &stagings) };
        }
        Ok(())
    })
}

impl Bands<'_, '_> {
    /// Through an operand's part of a tile, from row `top` on, for at most that many rows.
    fn cursor(&self, tile: &Tile, (track, base): (&Track, *mut u8), top: usize, most: usize) -> Option<Lookahead> {
        let window = self.tiling.window(tile, track, base).moved([0, top, 0]);
        let (rows, len) = (most.min(tile.extent[1] - top), tile.extent[2]);
        if !is_transposed(track) {
            return cursor(window, [1, rows, len]);
        }
        let quarters = self.job.engine.policy.busy_turning_quarters;
        Some(cursor(window.transposed(), [1, len, rows])?.paced(track.bits as usize, quarters))
    }

    unsafe fn run_band(&self, tile: &Tile, next: Option<Tile>, stagings: &[Option<Staging>]) {
        let (Staged { engine, plan, operands, .. }, extent @ [_, rows, len]) = (self.job, tile.extent);
        let (mut windows, mut cursors) = (SmallVec::<[Window; 8]>::new(), SmallVec::<[Lookahead; 8]>::new());
        for (&(track, base), staging) in operands.iter().zip(stagings) {
            let window = self.tiling.window(tile, track, base);
            windows.push(staging.as_ref().map_or(window, |staging| staging.window));
            let Some(staging) = staging else { continue };
            let mut ahead = next.and_then(|next| self.cursor(&next, (track, base), 0, rows)).unwrap_or_default();
            // SAFETY: the band lies within the plan, and fits the staging memory, which is this thread's own.
            unsafe { copy_looking_ahead(engine.simd, window, staging.window, extent, false, &mut ahead) };
            cursors.push(ahead);
        }
        let (staged, step) =
            (cursors.len(), LEAD.div_ceil(len).next_multiple_of(if self.job.joins_rows() { 16 } else { 1 }));
        for top in (0..rows).step_by(step) {
            let following = if top + step < rows { Some((*tile, top + step)) } else { next.map(|next| (next, 0)) };
            let unstaged = operands.iter().zip(stagings).skip(plan.outputs().len()).filter(|(_, it)| it.is_none());
            let soonest = unstaged
                .filter_map(|(&input, _)| following.and_then(|(tile, top)| self.cursor(&tile, input, top, step)));
            cursors.drain(..cursors.len() - staged);
            cursors.insert_many(0, soonest);
            let ports: SmallVec<[_; 8]> = windows.iter().map(|window| port(window.moved([0, top, 0]))).collect();
            let sweep = Sweep { ports: &ports, lines: step.min(rows - top), len, writing: Writing::Streamed };
            // SAFETY: the lines are part of the band, and no output is an input.
            unsafe { self.chain.run(self.job.engine.simd, sweep, Ahead::new(&mut cursors, [1, 1])) };
        }
    }
}
