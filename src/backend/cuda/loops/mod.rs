//! Turns a job into a launch of one of the loops in `kernels/loops`.

#[cfg(feature = "nvcc")]
pub(crate) mod ahead;
mod arguments;
mod box_tile;
mod geometry;
#[cfg_attr(not(feature = "nvcc"), allow(dead_code))]
pub(super) mod params;
mod policy;
mod source;
mod variant;
mod variants;

pub(crate) use source::device_function;
pub(super) use {
    arguments::Arguments,
    geometry::element_address,
    policy::{Policy, WARP},
};

use super::functor::{position_count, scalar_count};
use super::{Code, Function, Launcher};
use crate::backend::Job;
use crate::error::Result;
use crate::plan::{Loop, Plan};
use crate::program::Kernel;
use geometry::{Fit, Geometry, Grid};
use policy::Operand;
use std::sync::LazyLock;
use variant::{Access, Form, Variant};
use variants::Variants;

pub(super) static POLICY: LazyLock<Policy> = LazyLock::new(|| Policy::new(crate::settings::tuned));

/// Compiles every variant that a plan of this kind, rank and access could select.
pub(crate) fn prepare(launcher: &Launcher<'_>, kernel: &Kernel, plan: &Plan) -> Result<()> {
    Variants::new(&POLICY, kernel, plan, launcher.is_listed).all().try_for_each(|variant| {
        #[cfg(feature = "nvcc")]
        if ahead::needs_general(launcher, kernel, &variant) {
            return ahead::general(launcher).map(drop);
        }
        compiled(launcher, kernel, &variant).map(drop)
    })
}

/// Queues a job.
///
/// # Safety
/// The job must keep the promises listed on [`Job`], and its memory must be ready for use on the launcher's stream.
pub(crate) unsafe fn launch(launcher: &Launcher<'_>, job: &Job<'_>) -> Result<()> {
    let geometry = Geometry { variants: Variants::new(&POLICY, job.kernel, job.plan, launcher.is_listed), job };
    let is_large = job.plan.len() > POLICY.max_launch as usize;
    // SAFETY: each half is a part of the caller's job. They run in turn, so they may share a byte.
    let split = || halves(job.plan).iter().try_for_each(|plan| unsafe { launch(launcher, &Job { plan, ..*job }) });
    let run = |function, fit: &Fit<'_>, scalars: &[u64]| {
        let mut arguments = Arguments::new();
        let Grid { blocks, shared_bytes } = geometry.lay_out(fit, scalars, &mut arguments);
        // SAFETY: the grid and the arguments were laid out for the function's variant, which then reads only the
        // job's buffers and writes only its outputs.
        unsafe { launcher.launch(function, blocks, fit.variant.threads, shared_bytes, &mut arguments) }
    };

    if is_large && job.plan.kind != Loop::Flat {
        return split();
    }
    let fit = geometry.choose();
    #[cfg(feature = "nvcc")]
    if ahead::needs_general(launcher, job.kernel, &fit.variant) {
        let scalars = ahead::general_scalars(job);
        return if is_large { split() } else { run(ahead::general(launcher)?, &ahead::GENERAL.into(), &scalars) };
    }
    #[cfg(feature = "nvcc")]
    if ahead::needs_clear(launcher, job.kernel) {
        return if is_large { split() } else { run(ahead::clear(launcher)?, &ahead::CLEAR.into(), &[]) };
    }
    if is_large && fit.variant.form == Form::Gather {
        return split();
    }
    run(compiled(launcher, job.kernel, &fit.variant)?, &fit, &job.scalars[..scalar_count(job.kernel)])
}

fn compiled(launcher: &Launcher<'_>, kernel: &Kernel, variant: &Variant) -> Result<Function> {
    launcher.compiled(kernel, variant, variant, || {
        Arguments::check_room(variant, scalar_count(kernel))?;
        log::debug!("{kernel}: {variant}");
        #[cfg(feature = "nvcc")]
        if let Some(code) = ahead::code(launcher, kernel, variant) {
            return Ok(code);
        }
        Ok(Code::Source(source::kernel_source(kernel, variant)))
    })
}

/// Cuts the longest axis at a power of two, which keeps whatever alignment there is.
#[cold]
fn halves(plan: &Plan) -> [Plan; 2] {
    let axis = (0..plan.shape.len()).max_by_key(|&axis| plan.shape[axis]).unwrap_or(0);
    let cut = plan.shape[axis].next_power_of_two() / 2;
    let (mut first, mut second) = (plan.clone(), plan.clone());
    first.shape[axis] = cut;
    second.shape[axis] -= cut;
    for track in &mut second.tracks {
        track.offset = track.offset.wrapping_add_signed(cut as isize * track.strides[axis]);
    }
    [first, second]
}

/// The kernel's flat loop over contiguous operands, as a file that compiles on its own.
pub(crate) fn program_source(kernel: &Kernel, arch: u32) -> Result<String> {
    let operand = |bits, is_input| Operand { bits, is_input, access: Access::Contiguous };
    let operands = (kernel.input_dtypes().map(|dtype| operand(dtype.packed_bits(), true)))
        .chain(kernel.output_dtypes().map(|dtype| operand(dtype.packed_bits(), false)))
        .chain((0..position_count(kernel)).map(|_| operand(0, false)));
    let variant = POLICY.variant(Form::Flat, 1, variants::cost_of(kernel), operands);
    let scalars = scalar_count(kernel);
    Arguments::check_room(&variant, scalars)?;
    let Variant { threads, elements, tracks, .. } = variant;
    let (tile, suffix) = (variant.tile(), if arch >= 100 { "a" } else { "" });
    Ok(format!(
        "// castiron: {kernel}, over contiguous buffers that are aligned to {elements} elements.\n\
         // Compile with -arch=sm_{arch}{suffix} -std=c++17 --fmad=false, and under NVRTC also -default-device.\n\
         //\n\
         // For `len` elements, let tiles = ceil(floor(len / {elements}) / {tile}).\n\
         // Launch `castiron_kernel` with tiles + 1 blocks of {threads} threads. Its one argument is these 64-bit words:\n\
         //   0, len, 0, floor(len / {elements}), tiles;\n\
         //   for each input and then each output: its address * 8 / the bits that an element takes, 0, 0;\n\
         //   for each stochastic cast: 0, 0, 0;\n\
         //   the bit patterns of the {scalars} scalars;\n\
         //   {} zeros.\n\n{}",
        usize::from(scalars == 0) + 2 + tracks,
        source::kernel_source(kernel, &variant),
    ))
}
