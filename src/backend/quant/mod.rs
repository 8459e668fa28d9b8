//! What the quantisers ask of a device: the passes that reduce, which an elementwise kernel cannot do.

mod grouping;

#[cfg(feature = "cuda")]
pub(crate) use grouping::Axis;
pub(crate) use grouping::{ELEMENTS, Grouping, SCALES, SOURCES, Swizzle, TRANSPOSED, Track};

use super::Memory;
use crate::dtype::DType;
use crate::error::Result;
use crate::program::Kernel;
use crate::scalar::{Mode, Number};
use std::ops::Range;

pub(crate) trait Quantizer {
    /// Compiles all that [`Self::launch`] could need for this kernel and recipe, at any shape and layout.
    fn prepare(&self, kernel: &Kernel, recipe: Recipe) -> Result<()>;

    /// Queues a job.
    ///
    /// # Safety
    /// The job must keep the promises listed on [`Job`].
    unsafe fn launch(&self, job: &Job<'_>) -> Result<()>;

    /// Queues the zeroing of a range of bytes.
    ///
    /// # Safety
    /// The memory must be this device's and hold the range, which nothing else may use meanwhile.
    unsafe fn clear(&self, memory: Memory<'_>, bytes: Range<usize>) -> Result<()>;
}

/// How values become elements and scales. `Rule` in `kernels/quant/scale.cuh` has the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    MxFloor,
    MxRceil,
    /// Is given the tensor's peak, and its result is the tensor scale.
    Nvfp4,
    /// An `f32` scale for each group.
    Fp8,
    /// Is given the tensor's peak, and its result is the one scale.
    TensorFp8,
    /// Is given a multiplier, and raises its result to the largest magnitude.
    Multiply,
    /// Only raises its result to the largest magnitude. NaN is the largest of all.
    Peak,
    /// The same, of the finite values.
    FinitePeak,
}

impl Rule {
    pub fn has_groups(self) -> bool {
        matches!(self, Self::MxFloor | Self::MxRceil | Self::Nvfp4 | Self::Fp8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    pub rule: Rule,
    /// `f32` for a rule that writes no elements.
    pub element: DType,
}

impl Recipe {
    /// The element type's largest finite value.
    pub fn largest(self) -> f32 {
        let code = self.element.float_format().max_code();
        f32::from_bits(Number::from_bits(self.element, code).to_bits(DType::F32, Mode::new()) as u32)
    }
}

/// One `f32` on the device.
#[derive(Clone, Copy)]
pub(crate) struct Cell<'a> {
    pub memory: Memory<'a>,
    pub index: usize,
}

/// One pass that evaluates a kernel, widens its one output to `f32` and applies a recipe. Whoever launches it
/// promises that:
///
/// - It has the tracks and cells that its rule uses, and its sources match the kernel's inputs and positions.
/// - The memory is the back end's, and holds every address on its track. 4-bit elements are packed.
/// - No output overlaps itself or anything else, nothing else uses one, and nothing writes an input.
///
/// A job without elements still writes its result. Gaps in an output are left as they are.
pub(crate) struct Job<'a> {
    pub kernel: &'a Kernel,
    pub scalars: &'a [u64],
    pub recipe: Recipe,
    pub grouping: &'a Grouping,
    /// One for each track. A position, or an output that is not wanted, has none.
    pub memory: &'a [Option<Memory<'a>>],
    pub given: Option<Cell<'a>>,
    pub result: Option<Cell<'a>>,
}

impl Job<'_> {
    /// Zeroes swizzled scales that have padding, which no group writes.
    ///
    /// # Safety
    /// As for `Quantizer::launch`.
    pub unsafe fn clear_padding(&self, quantizer: &dyn Quantizer) -> Result<()> {
        match (self.grouping.swizzle, self.memory[SCALES]) {
            // SAFETY: these are the job's own scales.
            (Some(Swizzle { start, bytes, is_padded: true, .. }), Some(memory)) => unsafe {
                quantizer.clear(memory, start..start + bytes)
            },
            _ => Ok(()),
        }
    }
}
