//! castiron's side of a row: the public calls that a user would make for the work.

use crate::Result;
use crate::check::Sample;
use crate::data::Pattern;
use crate::rig::{Rig, Rotation};
use crate::work::{Op, Work};
use castiron::quant::Quantized;
use castiron::{DType, DynTensor, Expr, Mode, Order, Program, Tensor};

pub struct Job<'a> {
    work: &'a Work,
    program: Program,
    slot_bytes: usize,
    /// For each slot, what a quantiser writes or a dequantiser reads.
    quantized: Vec<Quantized<'static>>,
    /// For each slot, the outputs after the first.
    sides: Vec<Vec<DynTensor>>,
}

impl<'a> Job<'a> {
    pub fn new(rig: &mut dyn Rig, work: &'a Work, rotation: &Rotation) -> Result<Self> {
        let [source, _] = rig.buffers()?;
        let of_slot = |slot| -> Result<_> {
            let (Op::Quantize(quantizer) | Op::Dequantize(quantizer)) = work.op else { return Ok(None) };
            let mut quantized = quantizer.zeros(work.shape(), source.device())?;
            if let Op::Dequantize(_) = work.op {
                work.inputs_in(&source.view(), slot * rotation.slot_bytes)?[0].quantize_into(&mut quantized)?;
            }
            Ok(Some(quantized))
        };
        let quantized = (0..rotation.slots).map(of_slot).filter_map(Result::transpose).collect::<Result<_>>()?;
        let allocate = |(dtype, shape): (DType, Vec<usize>)| {
            let one = Tensor::from_vec(vec![1u8], [])?.to_device(source.device())?;
            one.broadcast(shape)?.lazy().cast_to(dtype, Mode::new()).eval_ordered(Order::RowMajor)
        };
        let sides = (0..rotation.slots).map(|_| work.side_outputs().into_iter().map(allocate).collect());
        let sides = sides.collect::<Result<_, castiron::Error>>()?;
        Ok(Self { work, program: work.program()?, slot_bytes: rotation.slot_bytes, quantized, sides })
    }

    /// Does the work in the slot that starts at byte `start`. Gives the last result, if that is a new tensor.
    pub fn call(&mut self, rig: &mut dyn Rig, start: usize, repeats: usize) -> Result<Option<DynTensor>> {
        let work = self.work;
        if work.is_flat() && rig.call_typed(work, start, repeats)? {
            return Ok(None);
        }
        let [source, target] = rig.buffers()?;
        let inputs = work.inputs_in(&source.view(), start)?;
        let mut outputs = vec![work.output_in(target, start)?];
        for side in &mut self.sides[start / self.slot_bytes] {
            outputs.push(side.view_mut()?);
        }
        let mut result = None;
        for _ in 0..repeats {
            match work.op {
                Op::CastToNew => {
                    drop(result.take());
                    result = Some(inputs[0].cast_to(work.to, Mode::new())?);
                }
                Op::Quantize(quantizer) => {
                    quantizer.source(&inputs).quantize_into(&mut self.quantized[start / self.slot_bytes])?
                }
                Op::Dequantize(_) => self.quantized[start / self.slot_bytes].dequantize_into(&mut outputs[0])?,
                _ => self.program.run_into(&inputs, &mut outputs)?,
            }
        }
        Ok(result)
    }

    /// Does the work once, over a poisoned output, and holds the result to the scalar definition.
    pub fn check(&mut self, rig: &mut dyn Rig, pattern: &Pattern, sample: &Sample) -> Result<()> {
        let [_, target] = rig.buffers()?;
        Expr::scalar(0xa5u8).eval_into(&mut target.slice(0, ..self.slot_bytes)?)?;
        match (self.call(rig, 0, 1)?, self.work.op) {
            (Some(result), _) => sample.check(&result),
            (_, Op::Quantize(quantizer)) => {
                sample.check(self.quantized[0].elements())?;
                // The scales show in the values that the elements stand for.
                let decoding = Work { op: Op::Dequantize(quantizer), to: DType::F32, ..self.work.clone() };
                Sample::new(&decoding, pattern)?.check(&self.quantized[0].dequantize_to(DType::F32, Mode::new())?)
            }
            _ => {
                for (output, side) in (1..).zip(&self.sides[0]) {
                    Sample::of_output(self.work, pattern, output)?.check(side)?;
                }
                rig.buffers().and_then(|[_, target]| sample.check(&self.work.output_in(target, 0)?.view()))
            }
        }
    }
}
