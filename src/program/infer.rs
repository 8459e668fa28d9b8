//! Shapes, layouts and plans of a program, from descriptions alone.

use super::{Operation, Program};
use crate::dtype::DType;
use crate::error::{Error, List, Result};
use crate::layout::{Dim, Dims, Layout, Order, TensorSpec};
use crate::plan::Plan;

/// More ways than this for dynamic dimensions to merge and broadcast are refused, not searched.
const MAX_SHAPE_CASES: usize = 1 << 16;

/// The dimensions of a program's results, and of the terms whose positions it needs.
pub(crate) struct Shapes {
    pub result: Dims<Dim>,
    positions: Vec<Dims<Dim>>,
}

pub(crate) fn longest(dims: &[Dim]) -> Dims<usize> {
    dims.iter().map(|dim| dim.max()).collect()
}

impl Shapes {
    /// Each stochastic cast counts elements in its own shape, as it would if it ran alone.
    pub fn position_layouts(&self, shape: &[usize]) -> Result<Vec<Layout>> {
        self.positions.iter().map(|dims| Layout::row_major(&longest(dims))?.broadcast(shape)).collect()
    }
}

impl Program {
    /// The description of each output of [`run`](Self::run), given one for each input.
    ///
    /// ```
    /// # use castiron::{DType, Expr, Program, TensorSpec, bf16};
    /// let program = Program::new([Expr::<f32>::input(0).cast::<bf16>().into_dyn()])?;
    /// let outputs = program.infer(&[TensorSpec::new(DType::F32, [1..=8, 64..=64])?])?;
    /// assert_eq!(outputs[0].to_string(), "bf16[1..=8, 64] strides [64, 1]");
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn infer(&self, inputs: &[TensorSpec]) -> Result<Vec<TensorSpec>> {
        let dims = self.spec_shapes(inputs)?.result;
        let shape = longest(&dims);
        let largest = Layout::of_result(&shape, Order::Keep, &widest_layouts(inputs, &shape)?)?;
        let describe = |dtype| TensorSpec::dense(dtype, dims.clone(), largest.clone());
        Ok(self.lowered.kernel.output_dtypes().map(describe).collect())
    }

    /// The loop for operands at their largest. `outputs` describes existing destinations; `None` means new tensors.
    pub fn plan(&self, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<Plan> {
        let shape = longest(&self.loop_dims(inputs, outputs)?);
        let shapes: Vec<_> = inputs.iter().map(|spec| fitted(spec, &shape)).collect();
        self.plan_at(inputs, &shapes, outputs, &shape)
    }

    /// One plan for each kind of loop that operands so described can need.
    pub(crate) fn plans(&self, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<Vec<Plan>> {
        let dims = self.loop_dims(inputs, outputs)?;
        let mut choices: Vec<_> = (0..dims.len()).map(|axis| axis_cases(inputs, &dims, axis)).collect::<Result<_>>()?;
        if outputs.is_none() {
            // A new tensor is no longer than its longest input.
            choices.iter_mut().for_each(|cases| cases.retain(|(len, input_lens)| input_lens.contains(&Some(*len))));
        }
        let cases = choices.iter().try_fold(1usize, |count, cases| count.checked_mul(cases.len()));
        let mut plans: Vec<Plan> = Vec::new();
        for mut case in 0..cases.filter(|&count| count <= MAX_SHAPE_CASES).ok_or_else(too_many_cases)? {
            let (mut shape, mut shapes) = (Dims::new(), vec![Dims::new(); inputs.len()]);
            for cases in &choices {
                let (len, input_lens) = &cases[case % cases.len()];
                case /= cases.len();
                shape.push(*len);
                shapes.iter_mut().zip(input_lens).for_each(|(shape, len)| shape.extend(*len));
            }
            match self.plan_at(inputs, &shapes, outputs, &shape) {
                Ok(plan) if !plans.iter().any(|known| known.loops_like(&plan)) => plans.push(plan),
                // At these sizes the outputs differ in shape, so a run would be refused too.
                Ok(_) | Err(Error::Program { .. }) => {}
                Err(other) => return Err(other),
            }
        }
        Ok(plans)
    }

    /// Checks the inputs' types and broadcasts their dimensions through every term.
    pub(crate) fn shapes(&self, inputs: &[(DType, Dims<Dim>)]) -> Result<Shapes> {
        check_dtypes("inputs", self.lowered.kernel.input_dtypes(), inputs.iter().map(|input| input.0))?;
        let mut dims: Vec<Dims<Dim>> = Vec::with_capacity(self.terms.len());
        for (id, term) in self.terms.iter().enumerate() {
            let args = term.args.iter().map(|&arg| &dims[arg as usize]);
            let shapes = || List(args.clone().map(|dims| format!("[{}]", List(dims))));
            dims.push(match term.operation {
                Operation::Input(index) => inputs[index].1.clone(),
                Operation::StochasticCast(_) if args.clone().skip(1).any(|dims| !dims.is_empty()) => {
                    return Err(term
                        .error(id, format!("the shapes are {}, but the seed and offset must have rank 0", shapes())));
                }
                _ => (args.clone().try_fold(Dims::new(), |so_far, next| broadcast(&so_far, next)))
                    .ok_or_else(|| term.error(id, format!("the shapes {} do not broadcast", shapes())))?,
            });
        }
        let result = dims[self.outputs[0] as usize].clone();
        if let Some(id) = self.outputs.iter().map(|&id| id as usize).find(|&id| dims[id] != result) {
            let reason =
                format!("its shape is [{}], but outputs of one pass must all be [{}]", List(&dims[id]), List(&result));
            return Err(self.terms[id].error(id, reason));
        }
        let positions = self.lowered.positions.iter().map(|&id| dims[id as usize].clone()).collect();
        Ok(Shapes { result, positions })
    }

    pub(crate) fn check_outputs(&self, dtypes: impl Iterator<Item = DType> + Clone) -> Result<()> {
        check_dtypes("outputs", self.lowered.kernel.output_dtypes(), dtypes)
    }

    fn spec_shapes(&self, inputs: &[TensorSpec]) -> Result<Shapes> {
        self.shapes(&inputs.iter().map(|spec| (spec.dtype(), spec.dims().into())).collect::<Vec<_>>())
    }

    fn loop_dims(&self, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<Dims<Dim>> {
        let result = self.spec_shapes(inputs)?.result;
        let Some(outputs) = outputs else { return Ok(result) };
        self.check_outputs(outputs.iter().map(TensorSpec::dtype))?;
        let dims = outputs[0].dims();
        let fits = result.len() <= dims.len()
            && result.iter().rev().zip(dims.iter().rev()).all(|(own, dim)| own.allows(1) || own.allows(dim.max()));
        if fits && outputs.iter().all(|output| output.dims() == dims) {
            return Ok(dims.into());
        }
        let reason = format!("a result of shape [{}] does not fit {}", List(&result), List(outputs));
        Err(Error::Program { node: "the outputs".into(), reason })
    }

    fn plan_at(
        &self,
        inputs: &[TensorSpec],
        shapes: &[Dims<usize>],
        outputs: Option<&[TensorSpec]>,
        shape: &[usize],
    ) -> Result<Plan> {
        let at = inputs.iter().zip(shapes);
        let sources =
            at.clone().map(|(spec, own)| spec.layout_at(own)?.broadcast(shape)).collect::<Result<Vec<_>>>()?;
        let targets: Vec<(Layout, u32)> = match outputs {
            Some(specs) => {
                specs.iter().map(|spec| Ok((spec.layout_at(shape)?, spec.stored_bits()))).collect::<Result<_>>()?
            }
            None => {
                let layout = Layout::of_result(shape, Order::Keep, &sources)?;
                self.lowered.kernel.output_dtypes().map(|dtype| (layout.clone(), dtype.packed_bits())).collect()
            }
        };
        targets.iter().try_for_each(|(layout, _)| layout.check_writable())?;
        let exact = at.map(|(spec, own)| (spec.dtype(), own.iter().map(|&len| len.into()).collect()));
        let positions = self.shapes(&exact.collect::<Vec<_>>())?.position_layouts(shape)?;
        let sources: Vec<_> = sources.iter().zip(inputs).map(|(layout, spec)| (layout, spec.stored_bits())).collect();
        let targets: Vec<_> = targets.iter().map(|(layout, bits)| (layout, *bits)).collect();
        Ok(Plan::new(&sources, &targets, &positions))
    }
}

fn check_dtypes(
    role: &str,
    wanted: impl Iterator<Item = DType> + Clone,
    given: impl Iterator<Item = DType> + Clone,
) -> Result<()> {
    if wanted.clone().eq(given.clone()) {
        return Ok(());
    }
    let reason = format!("the program has ({}) but was given ({})", List(wanted), List(given));
    Err(Error::Program { node: format!("the {role}"), reason })
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Option<Dims<Dim>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let (leading, shared) = long.split_at(long.len() - short.len());
    leading.iter().map(|&dim| Some(dim)).chain(shared.iter().zip(short).map(|(a, &b)| a.broadcast(b))).collect()
}

/// An input's shape beside a result of `shape`: each axis has the result's length if it can, or else 1.
fn fitted(spec: &TensorSpec, shape: &[usize]) -> Dims<usize> {
    let lens = &shape[shape.len() - spec.dims().len()..];
    spec.dims().iter().zip(lens).map(|(dim, &len)| if dim.allows(len) { len } else { 1 }).collect()
}

fn widest_layouts(inputs: &[TensorSpec], shape: &[usize]) -> Result<Vec<Layout>> {
    inputs.iter().map(|spec| spec.layout_at(&fitted(spec, shape))?.broadcast(shape)).collect()
}

/// The loop's length on an axis, and each input's if it has that axis.
type AxisCase = (usize, Vec<Option<usize>>);

/// The cases of one axis that can plan differently: length 1, the ends of each range, and each input repeating or not.
fn axis_cases(inputs: &[TensorSpec], dims: &[Dim], axis: usize) -> Result<Vec<AxisCase>> {
    let own =
        inputs.iter().map(|spec| (axis + spec.dims().len()).checked_sub(dims.len()).map(|axis| spec.dims()[axis]));
    let ends = own.clone().flatten().chain([dims[axis]]).flat_map(|dim| [dim.min(), dim.max()]);
    let mut lens: Vec<usize> = ends.chain([1, 2]).filter(|&len| len > 0 && dims[axis].allows(len)).collect();
    lens.sort_unstable();
    lens.dedup();
    let mut cases: Vec<AxisCase> = lens.into_iter().map(|len| (len, Vec::new())).collect();
    for dim in own {
        let extend = |(len, chosen): AxisCase| {
            let options = [Some(len), (len > 1).then_some(1)].into_iter().flatten();
            let options: Vec<_> =
                dim.map_or(vec![None], |dim| options.filter(|&own| dim.allows(own)).map(Some).collect());
            options.into_iter().map(move |own| (len, [&chosen[..], &[own]].concat()))
        };
        cases = cases.into_iter().flat_map(extend).collect();
        if cases.len() > MAX_SHAPE_CASES {
            return Err(too_many_cases());
        }
    }
    Ok(cases)
}

fn too_many_cases() -> Error {
    Error::Limit {
        what: "combinations of dynamic dimensions; start more of their ranges above 1",
        limit: MAX_SHAPE_CASES,
    }
}
