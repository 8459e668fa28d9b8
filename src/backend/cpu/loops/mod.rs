//! Runs a job. All four kinds of plan are one loop over tiles and blocks; they differ in the shape of those, and in
//! how a block is gathered.

mod chained;
mod nibble;
mod operand;
mod shortcuts;
mod staged;
mod tiling;
mod window;
mod worker;

pub(crate) use window::{Extent, Window, copy, copy_looking_ahead};

use super::cast::Route;
use super::compiled::{Compiled, Numbers};
use super::fused::Schedule;
use super::policy::Policy;
use super::simd::{LINE, Simd};
use super::{Engine, flat::Pass, memory::address};
use crate::backend::Job;
use crate::error::Result;
use crate::plan::{Access, Level, Loop, Plan, Track};
use crate::recent::Recent;

use smallvec::SmallVec;
use tiling::Tiling;
use worker::Worker;

/// A kernel no longer than this is as soon compiled as found.
const NODES_OF_A_CLIP: usize = 4;

thread_local! {
    /// The number is that of the positions.
    static RECENT: Recent<Compiled<(Simd, usize, Numbers), Schedule>> = const { Recent::new() };
}

/// What the threads of a job share.
struct Task<'a> {
    engine: &'a Engine,
    plan: &'a Plan,
    bases: &'a [*mut u8],
    schedule: &'a Schedule,
    /// The whole schedule, if it is one hand-written loop.
    route: Option<&'a Route>,
    tiling: Tiling,
    /// Too large for the caches.
    is_large: bool,
    chains: usize,
    in_place: bool,
    /// An output is an input as it lies, which another output may overwrite. Blocks then go through registers.
    moves_old_values: bool,
    /// The job only copies its one transposed input, so tiles need not go through the evaluator.
    is_transposition: bool,
    streams: bool,
    /// Blocks are parts of a row, on which all operands are contiguous whole bytes. There is one output.
    has_plain_rows: bool,
}

// SAFETY: only the addresses are not `Sync`. Threads write disjoint tiles through them.
unsafe impl Sync for Task<'_> {}

impl Task<'_> {
    /// The box that staging memory is laid out as. Blocks need it dense; a plain transposition does better with
    /// rows an odd number of lines apart, which then fall into different cache sets. A whole strip decides that, so
    /// that a shorter one never needs more room.
    fn staged(&self, [planes, rows, columns]: Extent, size: usize) -> Extent {
        let pads = self.is_transposition && (self.tiling.strip[2] * size).is_multiple_of(4 * LINE);
        [planes, rows, columns + if pads { LINE / size } else { 0 }]
    }

    #[inline]
    fn is_tiled(&self) -> bool {
        matches!(self.plan.kind, Loop::Tiled { .. })
    }
}

/// # Safety
/// The job must keep its promises, and have no custom step.
pub(crate) unsafe fn run(engine: &Engine, job: &Job<'_>) -> Result<()> {
    let (plan, inputs) = (job.plan, job.plan.inputs().len());
    let bases = job.memory.iter().map(address).collect::<Result<SmallVec<[_; 4]>>>()?;
    let first = |index: usize| {
        let Track { bits, offset, .. } = plan.tracks[index];
        Window { base: bases[index], bits, start: offset, strides: [0, 0, 1] }
    };
    // SAFETY: a uniform track's one address is valid.
    let uniform = |input: usize| is_uniform(&plan.tracks[input]).then(|| unsafe { first(input).read(engine.simd) });
    let compile = || Schedule::new(job.kernel, job.scalars, plan.positions().len(), &uniform, engine.simd);
    let (fresh, kept);
    let schedule = if job.kernel.nodes.len() <= NODES_OF_A_CLIP {
        fresh = compile();
        &fresh
    } else {
        let numbers = job.scalars.iter().copied().map(Some).chain((0..inputs).map(uniform)).collect();
        kept = Compiled::get(&RECENT, job.kernel, (engine.simd, plan.positions().len(), numbers), |_| compile());
        &kept.loops
    };
    let copy = Route::copy(job.kernel.nodes[0].dtype);
    let route = if schedule.is_identity() { Some((&copy, None)) } else { schedule.as_route() };
    if let Some((route, noise)) = route.filter(|_| is_plain(plan)) {
        let noise = noise.map(|[seed, offset]| [seed, offset.wrapping_add(plan.positions()[0].offset as u64)]);
        let (from, to, packed) =
            (first(0).address(), first(inputs).address(), [0, inputs].map(|side| first(side).bits == 4));
        // SAFETY: both tracks are contiguous whole bytes, and either the same or apart.
        unsafe { Pass { route, noise, from, to, packed }.run(engine, plan.len()) };
        return Ok(());
    }

    // SAFETY: the caller vouches for the job.
    if unsafe {
        chained::try_run(engine, plan, &bases, schedule) || staged::try_run(engine, job, &bases, schedule, &uniform)?
    } {
        return Ok(());
    }

    let bytes = bytes_moved(plan);
    let (is_large, in_place) = (engine.streams(bytes), job.is_in_place());
    let widest = |tracks: &[Track]| tracks.iter().map(|track| track.bits as usize).max().unwrap_or(0);
    // Starting a chain costs as much as some hundred elements, so its blocks are as long as they can be.
    let chains = schedule.chains();
    let has_chain = chains > 0;
    let policy =
        Policy { join_rows_below: engine.policy.join_rows_below * if has_chain { 4 } else { 1 }, ..engine.policy };
    let block_len = match is_large && !has_chain && !matches!(plan.kind, Loop::Tiled { .. }) {
        true => engine.policy.stream_block_len(widest(plan.inputs()), widest(plan.outputs())),
        false => engine.policy.block_len,
    };
    let is_unpacked_and_apart = inputs == 1 && !in_place && plan.tracks.iter().all(|track| track.bits >= 8);
    let tiling = Tiling::new(plan, &policy, block_len);
    let is_plain_row = |track: &Track| {
        (track.access == Access::Contiguous && track.bits >= 8) || (track.bits != 0 && is_uniform(track))
    };
    let task = Task {
        engine,
        plan,
        bases: &bases,
        is_transposition: schedule.is_identity() && inputs == 1 && plan.tracks[0].access == Access::Transposed,
        route: route.map(|(route, _)| route).filter(|route| is_unpacked_and_apart && route.is_native(engine.simd)),
        schedule,
        has_plain_rows: tiling.block[..2] == [1, 1]
            && plan.outputs().len() == 1
            && plan.tracks.iter().all(is_plain_row),
        tiling,
        is_large,
        chains,
        in_place,
        moves_old_values: in_place && plan.outputs().len() > 1 && schedule.passes_a_source_on(),
        streams: is_large && !in_place,
    };
    engine.share(task.tiling.len(), bytes, &|tiles| {
        // SAFETY: the caller vouches for the job, and each range of tiles goes to one thread.
        unsafe { Worker::new(&task)?.run(tiles) };
        Ok(())
    })
}

/// What a job reads and writes, leaving out operands that are not of its elements.
pub(super) fn bytes_moved(plan: &Plan) -> usize {
    let is_of_elements =
        |index: usize| plan.groups.as_ref().is_none_or(|groups| groups.maps[index].level == Level::Element);
    let moving =
        plan.operands().iter().enumerate().filter(|&(index, track)| is_of_elements(index) && !is_uniform(track));
    plan.len().saturating_mul(moving.map(|(_, track)| track.bits as usize).sum()) / 8
}

fn is_uniform(track: &Track) -> bool {
    track.strides.iter().all(|&stride| stride == 0)
}

/// The first input, one output of whole bytes and any position, all in step. Other inputs are uniform.
fn is_plain(plan: &Plan) -> bool {
    let is_plain = |track: &Track| {
        track.access == Access::Contiguous && (track.bits != 4 || (track.offset | plan.len()).is_multiple_of(2))
    };
    let has_its_role =
        |(index, track)| if (1..plan.inputs().len()).contains(&index) { is_uniform(track) } else { is_plain(track) };
    plan.kind == Loop::Flat
        && !plan.inputs().is_empty()
        && plan.outputs().len() == 1
        && plan.tracks.iter().enumerate().all(has_its_role)
}
