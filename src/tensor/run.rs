//! Running a program on tensors.

use super::{Call, Device, Dyn, DynTensor, Elementwise, Raw, TensorView, TensorViewMut};
use crate::backend::{Job, Memory};
use crate::error::Result;
use crate::layout::{Layout, Order, TensorSpec, shape_error};
use crate::plan::Plan;
use crate::program::{Extents, Kernel, Options, Origin, Placement, Planned, Program, Schedule, counts};
use smallvec::SmallVec;

/// A tensor as a program reads or writes it.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub raw: &'a Raw<'a>,
    /// Stands in for the tensor's own shape and layout. All its addresses are the tensor's.
    pub swizzled: Option<&'a Placement>,
}

impl<'a> From<&'a Raw<'a>> for Operand<'a> {
    fn from(raw: &'a Raw<'a>) -> Self {
        Self { raw, swizzled: None }
    }
}

impl Operand<'_> {
    pub fn layout(&self) -> &Layout {
        self.swizzled.map_or(&self.raw.layout, |placement| &placement.layout)
    }

    pub fn placement(&self) -> Placement {
        let Raw { dtype, bits, ref layout, .. } = *self.raw;
        self.swizzled.cloned().unwrap_or_else(|| Placement { dtype, bits, layout: layout.clone(), swizzle: None })
    }

    pub(super) fn describe(&self) -> (crate::DType, Extents) {
        (self.raw.dtype, self.layout().shape().iter().map(|&len| len.into()).collect())
    }
}

fn operands<'a>(tensors: &'a [TensorView<'_, Dyn>]) -> SmallVec<[Operand<'a>; 8]> {
    tensors.iter().map(|tensor| (&tensor.raw).into()).collect()
}

/// All are on one device, and no output overlaps itself.
pub(super) fn check_operands(inputs: &[Operand<'_>], outputs: &[Operand<'_>]) -> Result<()> {
    inputs.iter().chain(outputs).try_for_each(|operand| outputs[0].raw.device.check_same(&operand.raw.device))?;
    outputs.iter().try_for_each(|output| output.raw.layout.check_writable())
}

impl Device {
    pub(crate) fn allocate_all(&self, placements: &[Placement]) -> Result<Vec<Raw<'static>>> {
        placements.iter().map(|placement| Raw::allocate(self, placement.dtype, placement.layout.clone())).collect()
    }

    /// Lends what a cut must know of this device.
    pub(crate) fn with_options<T>(&self, cut: impl FnOnce(Options<'_>) -> T) -> T {
        let segment_len = |kernel: &Kernel, plan: &Plan| self.backend.segment_len(kernel, plan);
        cut(Options { segment_len: &segment_len, store_bits: self.backend.store_bits(), raised: None })
    }
}

impl Program {
    /// Runs into new tensors on the inputs' device.
    pub fn run(&self, inputs: &[TensorView<'_, Dyn>]) -> Result<Vec<DynTensor>> {
        Ok(Call::of(self, operands(inputs))?.evaluate()?.into_iter().map(DynTensor::from_raw).collect())
    }

    /// Runs into existing destinations, to which the results broadcast.
    pub fn run_into(&self, inputs: &[TensorView<'_, Dyn>], outputs: &mut [TensorViewMut<'_, Dyn>]) -> Result<()> {
        let outputs: SmallVec<[Operand<'_>; 4]> = outputs.iter().map(|output| (&output.raw).into()).collect();
        self.check_outputs(outputs.iter().map(|output| output.raw.dtype))?;
        // SAFETY: they are the program's. Mutable views are exclusive, and these are borrowed mutably.
        unsafe { Call::of(self, operands(inputs))?.write(&outputs, &[]) }
    }

    /// Compiles all that `device` needs to run this on operands so described, at any size and alignment.
    /// `outputs` describes existing destinations; `None` means new tensors.
    pub fn prepare(&self, device: &Device, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<()> {
        self.check_trusted()?;
        let kernel = &self.lowered.kernel;
        if self.must_be_cut(outputs.unwrap_or_default().iter().map(|spec| (spec.dims(), spec.stored_bits()))) {
            let passes = device.with_options(|options| self.possible_passes(inputs, outputs, options))?;
            return passes.iter().try_for_each(|pass| device.backend.prepare(&pass.kernel, &pass.plan));
        }
        for plan in self.plans(inputs, outputs)? {
            if plan.suits_stores_of(device.backend.store_bits()) {
                device.backend.prepare(kernel, &plan)?;
                continue;
            }
            // Such outputs take a pass each; see `Elementwise::launch`.
            for (index, output) in outputs.unwrap_or_default().iter().enumerate() {
                let alone = self.only_output(index);
                let plans = alone.plans(inputs, Some(std::slice::from_ref(output)))?;
                plans.iter().try_for_each(|plan| device.backend.prepare(&alone.lowered.kernel, plan))?;
            }
        }
        Ok(())
    }

    /// The extents of each output.
    pub(crate) fn result_extents(
        &self,
        inputs: &[Operand<'_>],
        outputs: Option<&[Operand<'_>]>,
    ) -> Result<Vec<Extents>> {
        self.output_extents(self.with_olds(inputs, outputs)?.iter().map(Operand::describe))
    }

    /// Refuses an output among the `exact` ones to which its result would broadcast.
    pub(crate) fn check_exact(&self, inputs: &[Operand<'_>], outputs: &[Operand<'_>], exact: &[usize]) -> Result<()> {
        let results = if exact.is_empty() { Vec::new() } else { self.result_extents(inputs, Some(outputs))? };
        exact.iter().try_for_each(|&output| match (counts(&results[output]), outputs[output].raw.layout.shape()) {
            (result, shape) if *result == *shape => Ok(()),
            (result, shape) => Err(shape_error("write to", shape, format!("the result has shape {result:?}"))),
        })
    }

    /// New tensors for the results, beside the inputs.
    pub(crate) fn allocate_outputs(&self, inputs: &[Operand<'_>], order: Order<'_>) -> Result<Vec<Raw<'static>>> {
        let outputs = if self.lowered.kernel.is_shaped() {
            self.new_outputs(&inputs.iter().map(Operand::placement).collect::<Vec<_>>(), order)?
        } else {
            let layout = self.elementwise(&self.with_olds(inputs, None)?, None)?.result_layout(order)?;
            self.lowered.kernel.output_dtypes().map(|dtype| Placement::packed(dtype, layout.clone())).collect()
        };
        inputs.first().map_or_else(Device::cpu, |input| input.raw.device.clone()).allocate_all(&outputs)
    }

    /// # Safety
    /// The outputs must be writable, and nothing else may use them.
    pub(crate) unsafe fn write(&self, inputs: &[Operand<'_>], outputs: &[Operand<'_>]) -> Result<()> {
        self.check_outputs(outputs.iter().map(|output| output.raw.dtype))?;
        if self.must_be_cut(outputs.iter().map(|output| (output.layout().shape(), output.raw.bits))) {
            let schedule = outputs[0].raw.device.with_options(|options| self.schedule(inputs, outputs, options))?;
            // SAFETY: it was cut for these operands, and the caller vouches for the outputs.
            return unsafe { schedule.run(inputs, outputs) };
        }
        let pass = self.elementwise(&self.with_olds(inputs, Some(outputs))?, Some(outputs[0].layout().shape()))?;
        // SAFETY: the caller vouches for the outputs. They have the pass's shape, so old values have their tracks.
        unsafe { pass.launch(&outputs.iter().map(|output| output.raw).collect::<SmallVec<[_; 2]>>()) }
    }

    /// The passes that [`Self::write`] would run, to be run again. `None` for an elementwise program that takes no pass
    /// or several.
    pub(crate) fn writing_schedule(&self, inputs: &[Operand<'_>], outputs: &[Operand<'_>]) -> Result<Option<Schedule>> {
        let (device, raws) = (&outputs[0].raw.device, outputs.iter().map(|output| output.raw));
        self.check_outputs(raws.clone().map(|raw| raw.dtype))?;
        if self.must_be_cut(outputs.iter().map(|output| (output.layout().shape(), output.raw.bits))) {
            return device.with_options(|options| self.schedule(inputs, outputs, options)).map(Some);
        }
        let pass = self.elementwise(&self.with_olds(inputs, Some(outputs))?, Some(outputs[0].layout().shape()))?;
        let plan = pass.plan(&raws.collect::<SmallVec<[_; 2]>>())?;
        let slot = |origin| match origin {
            Origin::Input(index) => index,
            Origin::Old(index) => inputs.len() + index,
        };
        Ok(plan.filter(|plan| plan.suits_stores_of(device.backend.store_bits())).map(|plan| {
            let slots = self.origins().map(slot).chain((inputs.len()..).take(outputs.len())).collect();
            let passes = vec![Planned { kernel: pass.kernel.clone(), plan, slots }];
            let placements = inputs.iter().chain(outputs).map(Operand::placement).collect();
            Schedule { passes, scalars: pass.scalars.into(), placements }
        }))
    }

    /// Refuses the operands that [`Self::write`] would, and writes nothing.
    pub(crate) fn check_writing(&self, inputs: &[Operand<'_>], outputs: &[Operand<'_>]) -> Result<()> {
        self.check_outputs(outputs.iter().map(|output| output.raw.dtype))?;
        self.schedule(inputs, outputs, Options::WHOLE_GROUPS)?;
        check_operands(inputs, outputs)
    }

    /// Checks the operands, of which the outputs have the program's types, and cuts the program for them.
    pub(crate) fn schedule(
        &self,
        inputs: &[Operand<'_>],
        outputs: &[Operand<'_>],
        options: Options<'_>,
    ) -> Result<Schedule> {
        self.check_trusted()?;
        let destinations: SmallVec<[_; 4]> = outputs.iter().map(Operand::placement).collect();
        self.cut(inputs.iter().map(Operand::placement).collect(), &destinations, options)
    }

    /// For a program that need not be cut: checks the kernel's inputs and broadcasts them, to `shape` or else to the results'.
    pub(crate) fn elementwise<'a>(
        &'a self,
        inputs: &[Operand<'a>],
        shape: Option<&[usize]>,
    ) -> Result<Elementwise<'a>> {
        self.check_trusted()?;
        let shapes = self.shapes(inputs.iter().map(Operand::describe), shape.is_none())?;
        let own = counts(&shapes.result);
        let shape = shape.unwrap_or(&own);
        if own.len() > shape.len()
            || own.iter().rev().zip(shape.iter().rev()).any(|(&own, &len)| own != len && own != 1)
        {
            return Err(shape_error("write to", shape, format!("the result has shape {own:?}")));
        }
        let broadcast = |Operand { raw, .. }: &Operand<'a>| Ok(raw.with_layout(raw.layout.broadcast(shape)?));
        let inputs: Vec<_> = inputs.iter().map(broadcast).collect::<Result<_>>()?;
        inputs.iter().try_for_each(|input| inputs[0].device.check_same(&input.device))?;
        let (kernel, scalars) = (&self.lowered.kernel, &self.lowered.scalars);
        Ok(Elementwise { kernel, scalars, inputs, positions: shapes.position_layouts(shape)?, shape: shape.into() })
    }
}

impl Schedule {
    /// Takes scratch buffers if it needs any, and queues its passes on the first output's queue.
    ///
    /// # Safety
    /// As for `Program::write`, and it must have been cut for the operands' placements.
    pub(crate) unsafe fn run(&self, inputs: &[Operand<'_>], outputs: &[Operand<'_>]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.run_with(&self.scalars, inputs, outputs) }
    }

    /// # Safety
    /// As for `run`, and there must be as many scalars as its own.
    pub(crate) unsafe fn run_with(
        &self,
        scalars: &[u64],
        inputs: &[Operand<'_>],
        outputs: &[Operand<'_>],
    ) -> Result<()> {
        let device = &outputs[0].raw.device;
        check_operands(inputs, outputs)?;
        let scratch = device.allocate_all(&self.placements[inputs.len() + outputs.len()..])?;
        let buffers: SmallVec<[_; 8]> =
            inputs.iter().chain(outputs).map(|operand| operand.raw).chain(&scratch).collect();
        self.passes.iter().try_for_each(|pass| {
            log::trace!("{} on {device}: {}", pass.kernel, pass.plan);
            let memory: SmallVec<[Memory<'_>; 6]> = pass.slots.iter().map(|&slot| buffers[slot].memory()).collect();
            let job = Job { kernel: &pass.kernel, scalars, plan: &pass.plan, memory: &memory };
            // SAFETY: the cut keeps each track within its layout, and so within its memory, which is on this device.
            // No output overlaps itself, scratch is new, and the caller vouches for the rest.
            unsafe { device.backend.launch(&job) }
        })
    }
}
