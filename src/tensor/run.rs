//! Running a program on tensors.

use super::{Device, Dyn, DynTensor, Pass, Raw, TensorView, TensorViewMut};
use crate::error::Result;
use crate::layout::{Order, TensorSpec, shape_error};
use crate::program::{Program, longest};

impl Program {
    /// Runs in one pass over memory, into new tensors on the inputs' device.
    pub fn run(&self, inputs: &[TensorView<'_, Dyn>]) -> Result<Vec<DynTensor>> {
        let pass = self.bind(inputs.iter().map(|input| &input.raw), None)?;
        Ok(pass.run(&pass.result_layout(Order::Keep)?)?.into_iter().map(DynTensor::from_raw).collect())
    }

    /// Runs into existing destinations of one shape, to which the results broadcast.
    pub fn run_into(&self, inputs: &[TensorView<'_, Dyn>], outputs: &mut [TensorViewMut<'_, Dyn>]) -> Result<()> {
        let outputs: Vec<_> = outputs.iter().map(|output| &output.raw).collect();
        // SAFETY: mutable views are exclusive, and these are borrowed mutably.
        unsafe { self.write(inputs.iter().map(|input| &input.raw), &outputs) }
    }

    /// Compiles all that `device` needs to run this on operands so described, at any size and alignment.
    /// `outputs` describes existing destinations; `None` means new tensors.
    pub fn prepare(&self, device: &Device, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<()> {
        self.check_trusted()?;
        let kernel = &self.lowered.kernel;
        for plan in self.plans(inputs, outputs)? {
            if plan.suits_stores_of(device.backend.store_bits()) {
                device.backend.prepare(kernel, &plan)?;
                continue;
            }
            // Such outputs take a pass each; see `Pass::launch`.
            for (index, output) in outputs.unwrap_or_default().iter().enumerate() {
                let alone = self.only_output(index);
                let plans = alone.plans(inputs, Some(std::slice::from_ref(output)))?;
                plans.iter().try_for_each(|plan| device.backend.prepare(&alone.lowered.kernel, plan))?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for `Pass::launch`.
    pub(crate) unsafe fn write<'a>(
        &'a self,
        inputs: impl Iterator<Item = &'a Raw<'a>> + Clone,
        outputs: &[&Raw<'_>],
    ) -> Result<()> {
        self.check_outputs(outputs.iter().map(|output| output.dtype))?;
        let shape = outputs[0].layout.shape();
        if let Some(other) = outputs.iter().find(|output| output.layout.shape() != shape) {
            return Err(shape_error(
                "write to",
                other.layout.shape(),
                format!("the first destination has shape {shape:?}"),
            ));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.bind(inputs, Some(shape))?.launch(outputs) }
    }

    /// Checks the inputs and broadcasts them: to `shape`, or else to the shape of the results.
    pub(crate) fn bind<'a>(
        &'a self,
        inputs: impl Iterator<Item = &'a Raw<'a>> + Clone,
        shape: Option<&[usize]>,
    ) -> Result<Pass<'a>> {
        self.check_trusted()?;
        let describe = |input: &Raw<'_>| (input.dtype, input.layout.shape().iter().map(|&len| len.into()).collect());
        let shapes = self.shapes(&inputs.clone().map(describe).collect::<Vec<_>>())?;
        let own = longest(&shapes.result);
        let shape = shape.unwrap_or(&own);
        if own.len() > shape.len()
            || own.iter().rev().zip(shape.iter().rev()).any(|(&own, &len)| own != len && own != 1)
        {
            return Err(shape_error("write to", shape, format!("the result has shape {own:?}")));
        }
        let inputs: Vec<_> =
            inputs.map(|input| Ok(input.with_layout(input.layout.broadcast(shape)?))).collect::<Result<_>>()?;
        inputs.iter().try_for_each(|input| inputs[0].device.check_same(&input.device))?;
        let (kernel, scalars) = (&self.lowered.kernel, &self.lowered.scalars);
        Ok(Pass { kernel, scalars, inputs, positions: shapes.position_layouts(shape)?, shape: shape.into() })
    }
}
