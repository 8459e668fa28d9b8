//! Turns a quantising job into a launch of one of the loops in `kernels/quant`.

mod form;
mod geometry;

use super::address::Turn;
use super::loops::{self, Arguments};
use super::{Address, Code, Context, Cuda, During, Function};
use crate::backend::Memory;
use crate::backend::quant::{Job, Quantizer, Recipe, SOURCES};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::program::Kernel;
use cudarc::driver::result;
use form::{Form, Source};
use geometry::{Geometry, widest_bits};
use smallvec::SmallVec;
use std::ops::Range;

const LOOPS: &str = concat!(
    include_str!("../../../../kernels/quant/variant.cuh"),
    include_str!("../../../../kernels/quant/scale.cuh"),
    include_str!("../../../../kernels/quant/blocks.cuh"),
    include_str!("../../../../kernels/quant/groups.cuh"),
    include_str!("../../../../kernels/quant/turned.cuh"),
);

impl Quantizer for Cuda {
    fn prepare(&self, kernel: &Kernel, recipe: Recipe) -> Result<()> {
        let context = Context::bind(self.stream.context())?;
        geometry::possible_forms(recipe.rule).try_for_each(|form| compiled(&context, kernel, recipe, form).map(drop))
    }

    unsafe fn launch(&self, job: &Job<'_>) -> Result<()> {
        let is_unpacked = |(dtype, &bits): (DType, &u32)| bits != dtype.packed_bits();
        if job.kernel.input_dtypes().zip(&job.grouping.bits[SOURCES..]).any(is_unpacked) {
            let what = "quantising 4-bit elements that take a byte each; cast them first".into();
            return Err(Error::Unsupported { device: self.to_string(), what });
        }
        let context = Context::bind(self.stream.context())?;
        let cells = job.given.iter().chain(&job.result).map(|cell| cell.memory);
        let memory: SmallVec<[Memory<'_>; 6]> = job.memory.iter().flatten().copied().chain(cells).collect();
        // SAFETY: passed on to the caller.
        Turn::on(&self.stream).in_order(&memory, || unsafe { self.launch_part(&context, job, true) })
    }

    unsafe fn clear(&self, memory: Memory<'_>, bytes: Range<usize>) -> Result<()> {
        let Some(address) = Address::of(&memory).filter(|_| !bytes.is_empty()) else { return Ok(()) };
        Context::bind(self.stream.context())?;
        Turn::on(&self.stream).in_order(&[memory], || {
            // SAFETY: the caller vouches for the range.
            unsafe {
                result::memset_d8_async(address.pointer + bytes.start as u64, 0, bytes.len(), self.stream.cu_stream())
            }
            .during("cuMemsetD8Async", self.stream.context().ordinal())
        })
    }
}

impl Cuda {
    /// # Safety
    /// As for `Quantizer::launch`, and the job's memory must be ready for use on the stream.
    unsafe fn launch_part(&self, context: &Context, job: &Job<'_>, is_whole: bool) -> Result<()> {
        let geometry = Geometry::new(job);
        let (halves, function) = (geometry.halves()?, compiled(context, job.kernel, job.recipe, geometry.form)?);
        if is_whole {
            // SAFETY: passed on to the caller.
            unsafe { job.clear_padding(self)? };
        }
        if let Some(halves) = halves {
            // SAFETY: each half is a part of the caller's job. They run in turn, so they may share a byte.
            return halves
                .iter()
                .try_for_each(|grouping| unsafe { self.launch_part(context, &Job { grouping, ..*job }, false) });
        }
        let (scalars, [blocks, threads]) = (&job.scalars[..loops::scalar_count(job.kernel)], geometry.grid());
        geometry.skipped_parities().iter().try_for_each(|&skipped| {
            let mut arguments = Arguments::new();
            geometry.arguments(track_count(job.kernel), scalars, skipped, &mut arguments);
            // SAFETY: the grid and the arguments were laid out for the function's form, which then reads only the
            // job's buffers and writes only its outputs.
            unsafe { context.launch(function, &self.stream, blocks, threads, 0, &mut [arguments.as_pointer()]) }
        })
    }
}

fn track_count(kernel: &Kernel) -> usize {
    SOURCES + kernel.input_dtypes().count() + loops::position_count(kernel)
}

fn compiled(context: &Context, kernel: &Kernel, recipe: Recipe, form: Form) -> Result<Function> {
    context.function(kernel, &(form, recipe), || {
        Geometry::check_room(track_count(kernel), loops::scalar_count(kernel))?;
        log::debug!("{kernel}: {form:?} loop for {recipe:?}");
        #[cfg(feature = "nvcc")]
        if let Some(code) = built_ahead(context, kernel, recipe, form) {
            return Ok(code);
        }
        let source = Source {
            functor: "Program",
            value: loops::type_name(kernel.node(kernel.outputs[0]).dtype),
            widest_bits: widest_bits(kernel),
            is_plain: plain_dtype(kernel).is_some(),
        };
        let entry =
            form.entry_point("castiron_kernel", source, Some([&format!("{:?}", recipe.rule), recipe.element.name()]));
        Ok(Code::Source(loops::source_around(kernel, LOOPS, &entry)))
    })
}

/// The type, if the kernel only loads a tensor of one of the common floats.
fn plain_dtype(kernel: &Kernel) -> Option<DType> {
    [DType::F32, DType::F16, DType::BF16].into_iter().find(|&dtype| *kernel == Kernel::copy(dtype))
}

/// `build/quant.rs` makes every form for plain tensors.
#[cfg(feature = "nvcc")]
fn built_ahead(context: &Context, kernel: &Kernel, recipe: Recipe, form: Form) -> Option<Code> {
    use loops::ahead::{image, runs_on};

    let dtype = plain_dtype(kernel).filter(|_| runs_on(context))?;
    let image: &'static [u8] = match dtype {
        DType::F32 => image!("quant_f32"),
        DType::F16 => image!("quant_f16"),
        _ => image!("quant_bf16"),
    };
    Some(Code::FatBinary { image, entry: form.name_ahead(dtype.name(), recipe.element.name()) })
}
