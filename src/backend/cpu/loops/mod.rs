//! Runs a job. All four kinds of plan are one loop over tiles and blocks; they differ in the shape of those, and in
//! how a block is gathered.

mod nibble;
mod tiling;
mod window;
mod worker;

pub(crate) use window::{Extent, Window, copy, read_word, splat};

use super::cast::Route;
use super::fused::Schedule;
use super::{Engine, device::address, flat::Pass};
use crate::backend::Job;
use crate::error::Result;
use crate::plan::{Access, Loop, Plan, Track};
use crate::program::{Primitive, Step};
use smallvec::SmallVec;
use tiling::Tiling;
use worker::Worker;

/// What the threads of a job share.
struct Task<'a> {
    engine: &'a Engine,
    plan: &'a Plan,
    bases: &'a [*mut u8],
    schedule: Schedule,
    tiling: Tiling,
    /// Too large for the caches.
    is_large: bool,
    in_place: bool,
    streams: bool,
}

// SAFETY: only the addresses are not `Sync`. Threads write disjoint tiles through them.
unsafe impl Sync for Task<'_> {}

impl Task<'_> {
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
    if let Some(route) = sole_route(job) {
        // SAFETY: both tracks are contiguous, and either the same or apart.
        unsafe {
            Pass { route: &route, noise: None, from: first(0).address(), to: first(1).address() }
                .run(engine, plan.len())
        };
        return Ok(());
    }

    let uniform = |input: usize| {
        is_uniform(&plan.tracks[input]).then(|| {
            let (window, mut word) = (first(input), 0u64);
            let to = Window::dense((&raw mut word).cast(), window.size(), [1; 3]);
            // SAFETY: the track's one address is valid, and the word holds any element.
            unsafe {
                copy(engine.simd, window, to, [1; 3], false);
                read_word(to.base, window.size())
            }
        })
    };
    let bits: usize = plan.operands().iter().filter(|track| !is_uniform(track)).map(|track| track.bits as usize).sum();
    let bytes = plan.len().saturating_mul(bits) / 8;
    let (is_large, in_place) = (engine.streams(bytes), inputs > 0 && bases[0] == bases[inputs]);
    let task = Task {
        engine,
        plan,
        bases: &bases,
        schedule: Schedule::new(job.kernel, job.scalars, plan.positions().len(), &uniform),
        tiling: Tiling::new(
            plan,
            &engine.policy,
            if is_large { engine.policy.stream_block_len } else { engine.policy.block_len },
        ),
        is_large,
        in_place,
        streams: is_large && !in_place,
    };
    engine.share(task.tiling.len(), bytes, &|tiles| {
        // SAFETY: the caller vouches for the job, and each range of tiles goes to one thread.
        unsafe { Worker::new(&task)?.run(tiles) };
        Ok(())
    })
}

fn is_uniform(track: &Track) -> bool {
    track.strides.iter().all(|&stride| stride == 0)
}

/// A plain copy, cast or clip of contiguous whole bytes needs no evaluator, and so allocates nothing.
fn sole_route(job: &Job<'_>) -> Option<Route> {
    let is_plain = |track: &Track| track.access == Access::Contiguous && track.bits >= 8;
    let (nodes, plan) = (&job.kernel.nodes, job.plan);
    if plan.kind != Loop::Flat
        || plan.tracks.len() != 2
        || plan.inputs().len() != 1
        || !plan.tracks.iter().all(is_plain)
    {
        return None;
    }
    let (from, last) = (nodes[0].dtype, job.kernel.node(job.kernel.outputs[0]));
    let scalar = |id| if let Step::Scalar(index) = job.kernel.node(id).step { Some(job.scalars[index]) } else { None };
    match (&last.step, last.args.as_slice()) {
        (Step::Input(_), _) => Some(Route::copy(from)),
        (&Step::Cast(conversion), [0]) => Some(Route::cast(from, last.dtype, conversion)),
        (Step::Op(Primitive::Clip), &[0, min, max]) => Some(Route::clip(from, [scalar(min)?, scalar(max)?])),
        _ => None,
    }
}
