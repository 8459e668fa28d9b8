//! Turns a job with groups into a launch of the loop in `kernels/groups`.

#[cfg(any(feature = "nvcc", test))]
mod ahead;
mod facts;
mod forms;
mod geometry;
mod source;
mod variant;

pub(super) use facts::is_rounded_coarsely;

use super::functor::scalar_count;
use super::loops::{Arguments, POLICY, params};
use super::{Code, Function, Launcher};
use crate::backend::Job;
use crate::error::{Error, Result};
use crate::plan::{Groups, Plan};
use crate::program::Kernel;
use forms::Work;
use geometry::Geometry;
use variant::Variant;

/// Keeps every index that the loop divides below 2^31, idle threads' included.
const MAX_INDICES: usize = 1 << 30;

fn work<'a>(kernel: &'a Kernel, plan: &'a Plan, groups: &'a Groups) -> Work<'a> {
    Work { policy: &POLICY, kernel, plan, groups }
}

/// See `Backend::segment_len`.
pub(super) fn segment_len(kernel: &Kernel, plan: &Plan) -> Option<usize> {
    work(kernel, plan, plan.groups.as_ref()?).segment_len()
}

/// Compiles every variant that these groups could select, in any layout.
pub(super) fn prepare(launcher: &Launcher<'_>, kernel: &Kernel, plan: &Plan, groups: &Groups) -> Result<()> {
    let work = work(kernel, plan, groups);
    work.possible_variants().into_iter().try_for_each(|variant| {
        #[cfg(feature = "nvcc")]
        if ahead::built::stand_in(launcher, work, &variant)?.is_some() {
            return Ok(());
        }
        compiled(launcher, work, variant).map(drop)
    })
}

/// Queues a job. `first_index` is the number of the first element of its groups.
///
/// # Safety
/// The job must keep the promises listed on [`Job`], and its memory must be ready for use on the launcher's stream.
pub(super) unsafe fn launch(launcher: &Launcher<'_>, job: &Job<'_>, groups: &Groups, first_index: usize) -> Result<()> {
    let work = work(job.kernel, job.plan, groups);
    let too_long =
        Error::Limit { what: "elements in a block, a tile or a quantised row that is summed on CUDA", limit: 1 << 23 };
    let geometry = Geometry::new(work, job, launcher.is_listed).ok_or(too_long)?;
    #[cfg(feature = "nvcc")]
    if let Some((general, function)) = ahead::built::stand_in(launcher, work, &geometry.variant)? {
        let work = general.work();
        let job = &Job { plan: work.plan, scalars: &general.scalars(job.scalars), ..*job };
        let geometry = Geometry::of_form(work, job, general.variant.form);
        // SAFETY: the job has the same addresses as the caller's, and the function is of the general variant.
        return unsafe { run(launcher, job, work.groups, first_index, &geometry, function) };
    }
    let function = compiled(launcher, work, geometry.variant.clone())?;
    let job = &Job { scalars: &job.scalars[..scalar_count(job.kernel)], ..*job };
    // SAFETY: the caller vouches for the job, and the function was compiled for the geometry's variant.
    unsafe { run(launcher, job, groups, first_index, &geometry, function) }
}

/// Launches the job, or its halves if it is too large.
///
/// # Safety
/// As for [`launch`]. The function must be of the geometry's variant, and take just the job's scalars.
unsafe fn run(
    launcher: &Launcher<'_>,
    job: &Job<'_>,
    groups: &Groups,
    first_index: usize,
    geometry: &Geometry<'_>,
    function: Function,
) -> Result<()> {
    if !geometry.has_room() || geometry.indices() > POLICY.max_launch as usize {
        if let Some(halves) = job.plan.grouped_halves(!geometry.has_room()) {
            return halves.iter().try_for_each(|(plan, skipped)| {
                // SAFETY: each half is a part of the caller's job. They run in turn, so they may share a byte.
                unsafe { launch(launcher, &Job { plan, ..*job }, groups, first_index + skipped) }
            });
        }
        if !geometry.has_room() {
            return Err(Error::Limit {
                what: "axes that have blocks or groups in one pass on CUDA",
                limit: geometry::GROUPED_AXES,
            });
        }
        if geometry.indices() > MAX_INDICES {
            return Err(Error::Limit { what: "elements in a group that CUDA cannot cut", limit: MAX_INDICES });
        }
    }
    geometry.nibble_modes().iter().try_for_each(|&nibbles| {
        let mut arguments = Arguments::new();
        let [blocks, threads] = geometry.lay_out(job.scalars, first_index as u64, nibbles, &mut arguments);
        // SAFETY: the grid and the arguments were laid out for the function's variant, which then reads only the
        // job's buffers and writes only its outputs.
        unsafe { launcher.launch(function, blocks, threads, 0, &mut arguments) }
    })
}

fn compiled(launcher: &Launcher<'_>, work: Work<'_>, variant: Variant) -> Result<Function> {
    let (kernel, packed) = (work.kernel, work.packed());
    let key = (variant, packed);
    launcher.compiled(kernel, &key, &key.0, || {
        let variant = &key.0;
        let swizzles = variant.tracks.iter().filter(|track| track.is_swizzled).count().max(1);
        let tracks = variant.tracks.len() * size_of::<params::Map>() + swizzles * size_of::<params::Swizzle>();
        let words = scalar_count(kernel).max(1) + 2 * variant.tracks.iter().filter(|track| track.by.is_some()).count();
        Arguments::check_size(size_of::<params::Groups>() + tracks + 8 * words)?;
        log::debug!("{kernel}: {variant}");
        #[cfg(feature = "nvcc")]
        if let Some(code) = ahead::built::code(launcher, work, variant) {
            return Ok(code);
        }
        Ok(Code::Source(source::kernel_source(kernel, variant, packed)))
    })
}
