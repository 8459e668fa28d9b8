//! Runs a job whose elements form groups.
//!
//! A thread takes a *panel* of groups that have one shape, and goes over it once for each *stage* of the kernel, a
//! cache-sized *strip* at a time. A stage is a list of tasks, each of which fills *arrays* with one value for every
//! element, block or group of the strip.

mod chain;
mod compile;
mod draft;
mod geometry;
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod halves;
mod indexed;
mod program;
mod reduce;
mod search;
mod simplify;
mod transfer;
mod view;
mod worker;

use super::Engine;
use super::compiled::{Compiled, Numbers};
use super::loops::bytes_moved;
use super::memory::address;
use super::simd::Simd;
use crate::backend::Job;
use crate::error::Result;
use crate::plan::{Groups, Level, Plan};
use crate::recent::Recent;
use geometry::Geometry;
use indexed::Indices;
use program::Program;
use simplify::{is_index, simplified};
use smallvec::SmallVec;
use transfer::Operand;
use worker::Worker;

/// What a program depends on besides its kernel.
#[derive(PartialEq, Eq, Hash)]
struct Context {
    simd: Simd,
    geometry: Geometry,
    numbers: Numbers,
    /// For each position.
    are_indices: SmallVec<[bool; 8]>,
    in_place: bool,
}

thread_local! {
    static RECENT: Recent<Compiled<Context, Program>> = const { Recent::new() };
}

/// What the threads of a job share.
struct Shared<'a> {
    engine: &'a Engine,
    geometry: &'a Geometry,
    program: &'a Program,
    /// One for each track.
    operands: &'a [Operand<'a>],
    in_place: bool,
    /// Too large for the caches.
    is_large: bool,
}

// SAFETY: only the operands' addresses are not `Sync`. Threads write disjoint panels through them.
unsafe impl Sync for Shared<'_> {}

/// # Safety
/// The job must keep its promises and have no custom step, and `groups` must be its plan's.
pub(crate) unsafe fn run(engine: &Engine, job: &Job<'_>, groups: &Groups) -> Result<()> {
    let (plan, in_place) = (job.plan, job.is_in_place());
    // SAFETY: the job's memory holds its indices, which nothing writes during the call.
    let indices = unsafe { Indices::all(job, groups)? };
    let mut operands = SmallVec::<[_; 6]>::new();
    for (index, (track, map)) in plan.tracks.iter().zip(&groups.maps).enumerate() {
        let base = job.memory.get(index).map(address).transpose()?.unwrap_or_default();
        operands.push(Operand { track, map, base, indices: indices.iter().find(|it| Some(it.rows) == map.indexed) });
    }
    let geometry = Geometry::new(plan, groups, &engine.policy);
    let is_read = |track: usize| track < plan.inputs().len() || track >= plan.operands().len();
    let uniform = |track: usize| {
        // SAFETY: a uniform track has one address, which the job's memory holds.
        (is_read(track) && geometry.levels[track] == Level::Uniform)
            .then(|| unsafe { operands[track].read_first(engine.simd) })
    };
    let numbers = job.scalars.iter().copied().map(Some).chain((0..operands.len()).map(uniform)).collect();
    let are_indices = (plan.operands().len()..operands.len()).map(|track| is_index(plan, groups, track)).collect();
    let context = Context { simd: engine.simd, geometry, numbers, are_indices, in_place };
    let compiled = Compiled::get(&RECENT, job.kernel, context, |Context { geometry, numbers, are_indices, .. }| {
        let kernel = simplified(job, &numbers[job.scalars.len()..], are_indices);
        Program::new(&kernel, plan, geometry, engine.simd, in_place)
    });
    let (geometry, program) = (&compiled.context.geometry, &compiled.loops);
    for &(track, bits) in &program.uniform_outputs {
        // SAFETY: the memory holds the track's one address, and nothing else uses an output.
        unsafe { operands[track].write_first(engine.simd, bits) };
    }
    let bytes = bytes_moved(plan);
    let is_large = engine.streams(bytes);
    let shared = Shared { engine, geometry, program, operands: &operands, in_place, is_large };
    engine.share(geometry.panels(), bytes, &|panels| {
        // SAFETY: the caller vouches for the job, and each range of panels goes to one thread.
        unsafe { Worker::new(&shared)?.run(panels) };
        Ok(())
    })
}

/// See `Backend::segment_len`. Strips keep any group in the cache, so segments only serve to share out few long ones.
pub(crate) fn segment_len(engine: &Engine, plan: &Plan) -> Option<usize> {
    let (groups, [height, width]) = (plan.groups.as_deref()?, plan.group_shape()?);
    if bytes_moved(plan) < engine.policy.parallel_from_bytes {
        return None;
    }
    let geometry = Geometry::new(plan, groups, &engine.policy);
    let (panels, threads) = (geometry.panels(), rayon::current_num_threads());
    // With segments, results for elements take a pass of their own, which costs more than a few idle threads.
    let has_elements =
        groups.maps[plan.inputs().len()..plan.operands().len()].iter().any(|map| map.level < Level::Group);
    let is_worthwhile =
        if has_elements { 2 * panels <= threads } else { panels < 4 * threads && !panels.is_multiple_of(threads) };
    let len = (height * width / (8 * threads).div_ceil(panels))
        .max(geometry.run_len(Level::Group))
        .next_power_of_two()
        .max(128);
    (is_worthwhile && len < height * width).then_some(len)
}
