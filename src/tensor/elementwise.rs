//! A kernel bound to its inputs, and its launch.

use super::{Device, Raw};
use crate::backend::{Job, Memory};
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Dims, Layout, Order};
use crate::plan::Plan;
use crate::program::Kernel;
use smallvec::SmallVec;
use std::ops::Range;

/// The inputs have the kernel's types, are on one device, and like the positions are broadcast to `shape`.
#[derive(Clone)]
pub(crate) struct Elementwise<'a> {
    pub kernel: &'a Kernel,
    pub scalars: &'a [u64],
    pub inputs: Vec<Raw<'a>>,
    pub positions: Vec<Layout>,
    pub shape: Dims<usize>,
}

impl<'a> Elementwise<'a> {
    /// `kernel` must be `Kernel::copy` of the source's type.
    pub fn copy(kernel: &'a Kernel, source: Raw<'a>) -> Self {
        Self { kernel, scalars: &[], shape: source.layout.shape().into(), inputs: vec![source], positions: Vec::new() }
    }

    /// Where the inputs are, if there are any.
    pub fn device(&self) -> Option<&Device> {
        self.inputs.first().map(|input| &input.device)
    }

    /// The same pass over a block of its elements.
    pub fn window(&self, ranges: &[Range<usize>]) -> Result<Self> {
        Ok(Self {
            inputs: self
                .inputs
                .iter()
                .map(|input| Ok(input.with_layout(input.layout.window(ranges)?)))
                .collect::<Result<_>>()?,
            positions: self.positions.iter().map(|layout| layout.window(ranges)).collect::<Result<_>>()?,
            shape: ranges.iter().map(Range::len).collect(),
            ..*self
        })
    }

    pub fn result_layout(&self, order: Order<'_>) -> Result<Layout> {
        let sources: SmallVec<[Layout; 2]> = self.inputs.iter().map(|input| input.layout.clone()).collect();
        Layout::of_result(&self.shape, order, &sources)
    }

    /// Runs into new tensors beside the inputs.
    pub fn run(&self, layout: &Layout) -> Result<Vec<Raw<'static>>> {
        let device = self.device().cloned().unwrap_or_else(Device::cpu);
        let allocate = |dtype| Raw::allocate(&device, dtype, layout.clone());
        let outputs = self.kernel.output_dtypes().map(allocate).collect::<Result<Vec<_>>>()?;
        // SAFETY: the outputs are new.
        unsafe { self.launch(&outputs.iter().collect::<SmallVec<[_; 2]>>())? };
        Ok(outputs)
    }

    /// Checks the outputs of [`launch`](Self::launch), and plans for them unless they are empty.
    pub fn plan(&self, outputs: &[&Raw<'_>]) -> Result<Option<Plan>> {
        let operands = || self.inputs.iter().chain(outputs.iter().copied());
        operands().try_for_each(|operand| outputs[0].device.check_same(&operand.device))?;
        outputs.iter().try_for_each(|output| output.layout.check_writable())?;
        let layouts: SmallVec<[_; 4]> = operands().map(|operand| (&operand.layout, operand.bits)).collect();
        let (sources, targets) = layouts.split_at(self.inputs.len());
        Ok((!outputs[0].layout.is_empty()).then(|| Plan::new(sources, targets, &self.positions)))
    }

    /// Runs into outputs that have the kernel's types and the pass's shape, on the first one's queue.
    ///
    /// # Safety
    /// The outputs must be writable, and nothing else may use them, except as inputs in the same layout.
    /// Then no output of several may be packed.
    pub unsafe fn launch(&self, outputs: &[&Raw<'_>]) -> Result<()> {
        let (device, Some(plan)) = (&outputs[0].device, self.plan(outputs)?) else { return Ok(()) };
        if !plan.suits_stores_of(device.backend.store_bits()) {
            log::debug!("{}: narrow outputs in different orders take a pass each", self.kernel);
            return outputs.iter().enumerate().try_for_each(|(index, output)| {
                // SAFETY: as for all the outputs together.
                unsafe { Elementwise { kernel: &self.kernel.only_output(index), ..self.clone() }.launch(&[output]) }
            });
        }
        log::trace!("{} on {device}: {plan}", self.kernel);
        let memory: SmallVec<[Memory<'_>; 4]> =
            self.inputs.iter().chain(outputs.iter().copied()).map(Raw::memory).collect();
        // SAFETY: each layout lies within its memory, which is on this device. No output overlaps itself, narrow ones
        // ascend, and the caller vouches that they overlap nothing else.
        unsafe {
            device.backend.launch(&Job { kernel: self.kernel, scalars: self.scalars, plan: &plan, memory: &memory })
        }
    }
}

impl Raw<'_> {
    /// Sets every element's bits to zero.
    ///
    /// # Safety
    /// The tensor must be writable, and nothing else may use it.
    pub unsafe fn clear(&self) -> Result<()> {
        let span = self.layout.span();
        let is_whole_bytes = !span.is_empty() && span.len() == self.layout.len() && self.bits > 4;
        let bytes = self.byte_of(span.start)..self.byte_of(span.end);
        // SAFETY: those bytes are the elements, for which the caller vouches.
        if is_whole_bytes && unsafe { self.device.backend.clear(self.memory(), bytes)? } {
            return Ok(());
        }
        let (kernel, shape) = (Kernel::zero(self.dtype), self.layout.shape().into());
        // SAFETY: passed on to the caller.
        unsafe {
            Elementwise { kernel: &kernel, scalars: &[], inputs: Vec::new(), positions: Vec::new(), shape }
                .launch(&[self])
        }
    }

    /// Makes every byte of the buffer zero, also those of no element.
    ///
    /// # Safety
    /// The buffer must be writable, and nothing else may use it.
    pub unsafe fn clear_buffer(&self) -> Result<()> {
        let bytes = Raw { dtype: DType::U8, bits: 8, ..self.with_layout(Layout::flat(self.memory().bytes)) };
        // SAFETY: passed on to the caller.
        unsafe { bytes.clear() }
    }
}
