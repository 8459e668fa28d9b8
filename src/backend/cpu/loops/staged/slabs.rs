//! One transposed input, and one output that is no wider.
//!
//! A thread takes a few of the input's runs at a time into the first-level cache, through the chain if there is one, and
//! turns them into a *slab* in the second. It then streams whole lines along the output's rows.

use super::{Staged, Staging, size};
use crate::backend::cpu::chain::{Chain, Sweep, WINDOW, Writing};
use crate::backend::cpu::loops::chained::{cursor, port};
use crate::backend::cpu::loops::tiling::{Tile, Tiling};
use crate::backend::cpu::loops::{Window, bytes_moved, copy};
use crate::backend::cpu::simd::{Ahead, LINE, Native, Simd};
use crate::error::Result;

struct Slabs<'a, 'b> {
    job: &'a Staged<'b>,
    chain: Option<&'a Chain>,
    tiling: Tiling,
    /// The runs that are turned at a time.
    runs: usize,
    /// The columns that a slab shares with the next, so that each row of the output can change slabs where a line ends.
    overlap: usize,
}

/// # Safety
/// The job must keep its promises, and its operands be the chain's ports, or else the ends of a copy.
pub(super) unsafe fn run(job: &Staged<'_>, chain: Option<&Chain>) -> Result<()> {
    let (&Staged { engine, plan, sides, .. }, policy) = (job, &job.engine.policy);
    let size = size(job.operands[0].0);
    let side = policy.slab_side << u32::from(size == 1);
    let [rows, columns] = sides.map(|len| side.min(len).next_multiple_of(WINDOW));
    let (runs, overlap) = (LINE / size.max(2), if job.has_aligned_rows() { 0 } else { LINE / size });
    let slabs = Slabs { job, chain, tiling: job.tiling.with_tiles(rows, columns), runs, overlap };
    engine.share(slabs.tiling.len(), bytes_moved(plan), &|tiles| {
        let (fetched, slab) = (Staging::padded(size, runs, rows)?, Staging::padded(size, rows, columns + overlap)?);
        for index in tiles.clone() {
            let next = (index + 1 < tiles.end).then(|| slabs.tiling.tile(index + 1));
            // SAFETY: the caller vouches for the job, and each range of tiles goes to one thread.
            unsafe { slabs.run_slab(&slabs.tiling.tile(index), next, fetched.window, slab.window) };
        }
        Ok(())
    })
}

impl Slabs<'_, '_> {
    unsafe fn run_slab(&self, tile: &Tile, next: Option<Tile>, fetched: Window, slab: Window) {
        let (Staged { engine, operands, sides, .. }, [_, rows, own]) = (self.job, tile.extent);
        let columns = (own + self.overlap).min(sides[1] - tile.corner[2]);
        let window = |tile: &Tile, index: usize| self.tiling.window(tile, operands[index].0, operands[index].1);
        let (input, lead) = (window(tile, 1).transposed(), engine.policy.slab_lead.min(columns));
        let cursors = [
            cursor(input.moved([0, lead, 0]), [1, columns - lead, rows]),
            next.and_then(|next| cursor(window(&next, 1).transposed(), [1, lead, next.extent[1]])),
        ];
        let mut cursors = cursors.map(Option::unwrap_or_default);
        // SAFETY: the rows and columns lie within the plan and fit the staging memory, which is this thread's own.
        unsafe {
            for first in (0..columns).step_by(self.runs) {
                let (from, to, runs) =
                    (fetched.transposed(), slab.moved([0, 0, first]), self.runs.min(columns - first));
                let ahead = Ahead::in_turn(&mut cursors, input.bits as usize);
                self.fetch([fetched, input.moved([0, first, 0])], runs, rows, ahead);
                if !engine.simd.transpose_in_cache(&from.transposition(to, rows, runs)) {
                    copy(engine.simd, from, to, [1, rows, runs], false);
                }
            }
            stream(engine.simd, [slab, window(tile, 0)], tile, [rows, columns]);
        }
    }

    /// Fills the first window from the second. Their rows are the input's runs.
    unsafe fn fetch(&self, windows: [Window; 2], lines: usize, len: usize, mut ahead: Ahead<'_>) {
        type Piece = [u8; 2 * LINE];
        let (engine, ports @ [to, from]) = (self.job.engine, windows.map(port));
        if let Some(chain) = self.chain {
            // SAFETY: the caller vouches for both boxes, which lie apart.
            return unsafe {
                chain.run(engine.simd, Sweep { ports: &ports, lines, len, writing: Writing::Cached }, ahead)
            };
        }
        let (pieces, rest) = (len * from.size / size_of::<Piece>(), len * from.size % size_of::<Piece>());
        engine.simd.vectorise(
            &mut [(); 0],
            #[inline(always)]
            move |_| {
                let mut pacer = ahead.pacer(size_of::<Piece>() / from.size);
                for (from, to) in
                    (0..lines).map(|line| (from.line(line).cast::<Piece>(), to.line(line).cast::<Piece>()))
                {
                    // SAFETY: as above, and the pieces and the rest are one run of each.
                    unsafe {
                        for piece in 0..pieces {
                            pacer.tick();
                            to.add(piece).write(from.add(piece).read());
                        }
                        if rest > 0 {
                            pacer.tick();
                            to.add(pieces).cast::<u8>().copy_from_nonoverlapping(from.add(pieces).cast(), rest);
                        }
                    }
                }
            },
        );
    }
}

/// Writes a slab to the output. Each row starts and ends where a cache line does, but at the ends of the plan's rows.
///
/// # Safety
/// Both windows must hold the lines and columns, which are the tile's and the overlap.
unsafe fn stream(simd: Simd, windows: [Window; 2], tile: &Tile, [lines, columns]: [usize; 2]) {
    let [from, to] = windows.map(port);
    let [own, all] = [tile.extent[2], columns].map(|len| len * to.size);
    for (from, to) in (0..lines).map(|line| (from.line(line), to.line(line))) {
        let skew = to.addr().wrapping_neg() % LINE;
        let (start, end) = (if tile.corner[2] == 0 { 0 } else { skew }, all.min(own + skew));
        if start < end {
            // SAFETY: the caller vouches for the columns. A tile is whole lines wide, so those to the left and right find
            // the same skew for this row. They stop at `start` and begin at `end`.
            unsafe { simd.stream(from.add(start), to.add(start), end - start) };
        }
    }
}
