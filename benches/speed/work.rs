//! One piece of work: what is computed, and where its operands lie in a rig's two buffers.

use crate::Result;
use crate::formulas::{CLIP_BOUNDS, Formula};
use crate::quantizers::Quantizer;
use crate::reductions::Reduction;
use castiron::{DType, Dyn, Expr, Mode, Program, TensorView, TensorViewMut};

pub const STOCHASTIC: Mode = Mode::stochastic(1);

#[derive(Clone, Copy)]
pub enum Op {
    Cast,
    /// `Tensor::cast`, which allocates its result.
    CastToNew,
    StochasticCast,
    Clip,
    /// Then a cast.
    Formula(Formula),
    Quantize(Quantizer),
    /// Of the quantised input.
    Dequantize(Quantizer),
    Reduce(Reduction),
}

impl Op {
    /// What the peers call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cast => "cast",
            Self::CastToNew => "cast_to_new",
            Self::Clip => "clip",
            Self::StochasticCast => "stochastic_cast",
            Self::Formula(formula) => formula.name,
            Self::Quantize(quantizer) => quantizer.name(),
            Self::Dequantize(_) => "dequantize",
            Self::Reduce(reduction) => reduction.name(),
        }
    }
}

/// A view of a buffer, in elements.
#[derive(Clone)]
pub struct View {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

impl View {
    pub fn dense(shape: &[usize]) -> Self {
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        Self { shape: shape.into(), strides, offset: 0 }
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Where the element with a row-major index lies.
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for (len, stride) in self.shape.iter().zip(&self.strides).rev() {
            position += index % len * stride;
            index /= len;
        }
        position
    }

    /// The first position past the view that starts a 256-byte line in any type.
    fn end(&self) -> usize {
        (self.position(self.len() - 1) + 1).next_multiple_of(512)
    }

    fn signed_strides(&self) -> Vec<isize> {
        self.strides.iter().map(|&stride| stride as isize).collect()
    }
}

#[derive(Clone)]
pub struct Work {
    pub op: Op,
    pub from: DType,
    pub to: DType,
    /// All have one shape, which is also the output's unless the work reduces it.
    pub inputs: Vec<View>,
    /// Row-major, and as far into its buffer as the first input.
    pub output: View,
}

pub fn bytes_of(dtype: DType, len: usize) -> usize {
    dtype.bytes_for(len).expect("sizes stop at 1 Gi elements")
}

impl Work {
    /// Further inputs follow `first` in the source buffer.
    pub fn new(op: Op, from: DType, to: DType, first: View) -> Self {
        let (shape, [whole, rows]) = match op {
            Op::Formula(formula) => (first.shape.clone(), formula.inputs),
            Op::Quantize(quantizer) => (first.shape.clone(), [1 + usize::from(quantizer.is_gated), 0]),
            Op::Reduce(reduction) => (reduction.result_shape(&first.shape), reduction.inputs()),
            _ => (first.shape.clone(), [1, 0]),
        };
        let output = View { offset: first.offset, ..View::dense(&shape) };
        let mut inputs = vec![first];
        for index in 1..whole + rows {
            let strides = if index < whole { inputs[0].strides.clone() } else { vec![0, 1] };
            inputs.push(View { shape: inputs[0].shape.clone(), strides, offset: inputs[index - 1].end() });
        }
        Self { op, from, to, inputs, output }
    }

    /// Of the inputs.
    pub fn shape(&self) -> &[usize] {
        &self.inputs[0].shape
    }

    pub fn len(&self) -> usize {
        self.inputs[0].len()
    }

    /// The type and shape of each output after the first. They lie in tensors of their own.
    pub fn side_outputs(&self) -> Vec<(DType, Vec<usize>)> {
        if let Op::Reduce(reduction) = self.op { reduction.side_outputs(self.shape()) } else { Vec::new() }
    }

    /// Whether this runs over one plain slice.
    pub fn is_flat(&self) -> bool {
        matches!(&self.inputs[..], [input] if input.strides == [1])
    }

    /// The fewest bytes that any implementation reads and writes.
    pub fn bytes_moved(&self) -> usize {
        let whole_inputs = self.inputs.iter().filter(|input| !input.strides.contains(&0)).count();
        let (input, output) = (bytes_of(self.from, self.len()), bytes_of(self.to, self.output.len()));
        let sides = self.side_outputs().into_iter().map(|(dtype, shape)| bytes_of(dtype, shape.iter().product()));
        match self.op {
            Op::Quantize(quantizer) => quantizer.passes() * whole_inputs * input + quantizer.stored_bytes(self.shape()),
            Op::Dequantize(quantizer) => quantizer.stored_bytes(self.shape()) + output,
            _ => whole_inputs * input + output + sides.sum::<usize>(),
        }
    }

    /// The room that the operands need in each buffer.
    pub fn operand_bytes(&self) -> usize {
        let inputs_end = self.inputs.iter().map(View::end).max().unwrap_or(0);
        bytes_of(self.from, inputs_end).max(bytes_of(self.to, self.output.end()))
    }

    /// All of the work but any quantiser.
    pub fn program(&self) -> Result<Program> {
        let input = |index| Expr::input_of(self.from, index);
        let result = match self.op {
            Op::Cast | Op::CastToNew | Op::Quantize(_) | Op::Dequantize(_) => input(0),
            Op::Clip => input(0).clip(CLIP_BOUNDS[0], CLIP_BOUNDS[1]),
            Op::StochasticCast => return Ok(Program::new([input(0).cast_to(self.to, STOCHASTIC)])?),
            Op::Formula(formula) => (formula.expression)(&Vec::from_iter((0..self.inputs.len()).map(input))),
            Op::Reduce(reduction) => return Ok(Program::new(reduction.outputs())?),
        };
        Ok(Program::new([result.cast_to(self.to, Mode::new())])?)
    }

    /// The inputs, in the slot of the source buffer that starts at byte `start`.
    pub fn inputs_in<'a>(&self, source: &TensorView<'a, u8>, start: usize) -> Result<Vec<TensorView<'a, Dyn>>> {
        let view = |view: &View| {
            let bytes = source.slice(0, start..start + bytes_of(self.from, view.end()))?;
            let elements = bytes.view_as(self.from, [view.end()])?;
            Ok(elements.as_strided(&view.shape, view.signed_strides(), elements.offset() + view.offset)?)
        };
        self.inputs.iter().map(view).collect()
    }

    /// The output, in the slot of the target buffer that starts at byte `start`.
    pub fn output_in<'a>(&self, target: TensorViewMut<'a, u8>, start: usize) -> Result<TensorViewMut<'a, Dyn>> {
        let view = &self.output;
        let elements = target.slice(0, start..start + bytes_of(self.to, view.end()))?.view_as(self.to, [view.end()])?;
        let offset = elements.offset() + view.offset;
        Ok(elements.as_strided(&view.shape, view.signed_strides(), offset)?)
    }
}
