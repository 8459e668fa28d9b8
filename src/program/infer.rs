//! Shapes, layouts and plans of a program, from descriptions alone.

use super::cut::{Options, Placement, Planned};
use super::extent::{Extent, Extents, broadcast, counts, indexed, one_group, reduced, repeated};
use super::{Operation, Over, Program};
use crate::dtype::DType;
use crate::error::{Error, List, Result};
use crate::layout::{Dim, Dims, Layout, Order, TensorSpec, element_count};
use crate::plan::Plan;
use std::cmp::Reverse;

/// More ways than this for dynamic dimensions to merge and broadcast are refused, not searched.
const MAX_SHAPE_CASES: usize = 1 << 16;

/// The dimensions of a program's results, and of the terms whose positions it needs.
pub(crate) struct Shapes {
    pub result: Extents,
    positions: Vec<Extents>,
}

fn longest(dims: &[Dim]) -> Dims<usize> {
    dims.iter().map(|dim| dim.max()).collect()
}

impl Shapes {
    /// Each stochastic cast counts elements in its own shape, as it would if it ran alone.
    pub fn position_layouts(&self, shape: &[usize]) -> Result<Vec<Layout>> {
        self.positions.iter().map(|dims| Layout::row_major(&counts(dims))?.broadcast(shape)).collect()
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
        self.with_olds(inputs, None)?;
        if self.lowered.kernel.is_shaped() {
            let largest: Vec<_> =
                inputs.iter().map(|spec| spec.layout_at(&longest(spec.dims()))).collect::<Result<_>>()?;
            let describe = |(dtype, extents): (DType, Extents)| {
                let layout = reduced_layout(&counts(&extents), Order::Keep, largest.iter())?;
                Ok(TensorSpec::dense(dtype, extents.iter().map(|extent| extent.stored()).collect(), layout))
            };
            let extents = self.output_extents(inputs.iter().map(describe_spec))?;
            return self.lowered.kernel.output_dtypes().zip(extents).map(describe).collect();
        }
        let dims = self.result_dims(inputs, true)?;
        let shape = longest(&dims);
        let largest = Layout::of_result(&shape, Order::Keep, &widest_layouts(inputs, &shape)?)?;
        let describe = |dtype| TensorSpec::dense(dtype, dims.clone(), largest.clone());
        Ok(self.lowered.kernel.output_dtypes().map(describe).collect())
    }

    /// The loop for operands at their largest. `outputs` describes existing destinations; `None` means new tensors.
    /// Of a program that takes several passes, it is the last.
    pub fn plan(&self, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<Plan> {
        if self.must_be_cut(outputs.unwrap_or_default().iter().map(|spec| (spec.dims(), spec.stored_bits()))) {
            let largest = |specs: &[TensorSpec]| {
                specs.iter().map(|spec| place(spec, &longest(spec.dims()))).collect::<Result<Vec<_>>>()
            };
            let (inputs, outputs) = (largest(inputs)?, outputs.map(largest).transpose()?);
            return self.last_plan(inputs, outputs, Order::Keep);
        }
        let inputs = &self.with_olds(inputs, outputs)?;
        let shape = longest(&self.loop_dims(inputs, outputs)?);
        let shapes: Vec<_> = inputs.iter().map(|spec| fitted(spec, &shape)).collect();
        self.plan_at(inputs, &shapes, outputs, &shape)
    }

    /// Whether it may take more than one elementwise pass to write destinations of these shapes and `Track::bits`.
    pub(crate) fn must_be_cut<S: PartialEq>(&self, mut outputs: impl Iterator<Item = (S, u32)>) -> bool {
        let Some((shape, bits)) = outputs.next() else { return self.lowered.kernel.is_shaped() };
        // Packed outputs may take a pass each, after which old values would be gone.
        self.lowered.kernel.is_shaped()
            || outputs.any(|other| other.0 != shape || (bits.min(other.1) == 4 && self.has_olds()))
    }

    /// One plan for each kind of loop that operands so described can need.
    pub(crate) fn plans(&self, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<Vec<Plan>> {
        let inputs = &self.with_olds(inputs, outputs)?;
        let dims = self.loop_dims(inputs, outputs)?;
        let mut choices: Vec<_> =
            (0..dims.len()).map(|axis| axis_cases(inputs, &dims, axis, false)).collect::<Result<_>>()?;
        if outputs.is_none() {
            // A new tensor is no longer than its longest input.
            choices.iter_mut().for_each(|cases| cases.retain(|(len, input_lens)| input_lens.contains(&Some(*len))));
        }
        let mut plans: Vec<Plan> = Vec::new();
        for (shape, shapes) in combinations(&choices, inputs.len())? {
            match self.plan_at(inputs, &shapes, outputs, &shape) {
                Ok(plan) if !plans.iter().any(|known| known.loops_like(&plan)) => plans.push(plan),
                // At these sizes the outputs differ in shape, so a run would be refused too.
                Ok(_) | Err(Error::Program { .. }) => {}
                Err(other) => return Err(other),
            }
        }
        Ok(plans)
    }

    /// For a program that must be cut: a pass of each kind that operands so described can need.
    pub(crate) fn possible_passes(
        &self,
        inputs: &[TensorSpec],
        outputs: Option<&[TensorSpec]>,
        options: Options<'_>,
    ) -> Result<Vec<Planned>> {
        self.output_extents(self.with_olds(inputs, outputs)?.iter().map(describe_spec))?;
        outputs.map_or(Ok(()), |outputs| self.check_outputs(outputs.iter().map(TensorSpec::dtype)))?;
        let specs = [inputs, outputs.unwrap_or_default()].concat();
        let any = vec![Dim::from(0..=usize::MAX); specs.iter().map(|spec| spec.dims().len()).max().unwrap_or(0)];
        let choices: Vec<_> = (0..any.len()).map(|axis| axis_cases(&specs, &any, axis, true)).collect::<Result<_>>()?;
        let (mut passes, mut outcome) = (Vec::<Planned>::new(), None);
        for (_, shapes) in combinations(&choices, specs.len())? {
            let mut sources =
                specs.iter().zip(&shapes).map(|(spec, shape)| place(spec, shape)).collect::<Result<Vec<_>>>()?;
            let targets = outputs.map(|_| Ok(sources.split_off(inputs.len())));
            let targets = targets.unwrap_or_else(|| self.new_outputs(&sources, Order::Keep));
            // Lengths that do not fit one another would be refused by a run too.
            let schedule = targets.and_then(|targets| self.cut(sources, &targets, options));
            let result = schedule.map(|schedule| {
                for pass in schedule.passes {
                    if !passes.iter().any(|known| known.kernel == pass.kernel && known.plan.loops_like(&pass.plan)) {
                        passes.push(pass);
                    }
                }
            });
            outcome = Some(outcome.map_or(result.clone(), |so_far: Result<()>| so_far.or(result)));
        }
        outcome.unwrap_or(Ok(())).map(|()| passes)
    }

    /// For a program that must be cut: the loop that finishes it, if no group is spread.
    pub(crate) fn last_plan(
        &self,
        inputs: Vec<Placement>,
        outputs: Option<Vec<Placement>>,
        order: Order<'_>,
    ) -> Result<Plan> {
        let outputs = outputs.map_or_else(|| self.new_outputs(&inputs, order), Ok)?;
        self.check_outputs(outputs.iter().map(|output| output.dtype))?;
        let last = self.cut(inputs, &outputs, Options::WHOLE_GROUPS)?.passes.pop();
        Ok(last.map_or_else(|| Plan::new(&[], &[(&outputs[0].layout, outputs[0].bits)], &[]), |pass| pass.plan))
    }

    /// For a program that must be cut: where its results go in new tensors.
    pub(crate) fn new_outputs(&self, inputs: &[Placement], order: Order<'_>) -> Result<Vec<Placement>> {
        self.with_olds(inputs, None)?;
        let describe = |input: &Placement| (input.dtype, input.layout.shape().iter().map(|&len| len.into()).collect());
        let place = |(dtype, extents): (DType, Extents)| {
            let layout = reduced_layout(&counts(&extents), order, inputs.iter().map(|input| &input.layout))?;
            Ok(Placement::packed(dtype, layout))
        };
        self.lowered.kernel.output_dtypes().zip(self.output_extents(inputs.iter().map(describe))?).map(place).collect()
    }

    /// Checks the types of the kernel's inputs, and gives the extents of every term.
    pub(crate) fn extents(&self, inputs: impl Iterator<Item = (DType, Extents)>) -> Result<Vec<Extents>> {
        let inputs: Vec<_> = inputs.collect();
        check_dtypes("inputs", self.lowered.kernel.input_dtypes(), inputs.iter().map(|input| input.0))?;
        let mut all: Vec<Extents> = Vec::with_capacity(self.terms.len());
        for (id, term) in self.terms.iter().enumerate() {
            let args = term.args.iter().map(|&arg| &all[arg as usize]);
            let shapes = || List(args.clone().map(|extents| format!("[{}]", List(extents))));
            let refusal = |reason: String| term.error(id, reason);
            let grouped = |over: Over| -> Result<_> {
                let extents = &all[term.args[0] as usize];
                let grouping = over.within(extents.len(), extents.len());
                Ok((extents, grouping.ok_or_else(|| refusal(format!("the shape {} lacks those axes", shapes())))?))
            };
            all.push(match term.operation {
                Operation::Input(_) | Operation::Old(_) => {
                    inputs[self.sources.iter().take_while(|&&source| source as usize != id).count()].1.clone()
                }
                Operation::Take(_) | Operation::Put(_) if all[term.args[1] as usize].iter().any(|it| it.block > 1) => {
                    return Err(refusal(format!("the shapes are {}, but indices cannot be in blocks", shapes())));
                }
                Operation::Take(axis) => {
                    let (table, _) = grouped(axis.into())?;
                    let taken = indexed(table, axis, &all[term.args[1] as usize]);
                    element_count(&counts(&taken)).map(|_| taken)?
                }
                Operation::Put(_) => all[term.args[0] as usize].clone(),
                Operation::StochasticCast(_) if args.clone().skip(1).any(|extents| !extents.is_empty()) => {
                    return Err(refusal(format!(
                        "the shapes are {}, but the seed and offset must have rank 0",
                        shapes()
                    )));
                }
                Operation::Reduce(how, over) => {
                    let (extents, grouping) = grouped(over)?;
                    let is_empty = grouping.sides.is_none() && counts(&extents[grouping.axes.clone()]).contains(&0);
                    if is_empty && !how.takes_nothing() {
                        return Err(refusal(format!("the groups of the shape {} have no elements", shapes())));
                    }
                    element_count(&counts(extents))?;
                    reduced(extents, &grouping)
                }
                Operation::Index(over) => grouped(over).map(|(extents, grouping)| one_group(extents, &grouping))?,
                Operation::Repeat(over) => {
                    let (extents, grouping) = grouped(over)?;
                    repeated(extents, &grouping).ok_or_else(|| {
                        refusal(format!("the shape {} has more than one element for each group", shapes()))
                    })?
                }
                _ => (args.clone().try_fold(Extents::new(), |so_far, next| broadcast(&so_far, next)))
                    .ok_or_else(|| refusal(format!("the shapes {} do not broadcast", shapes())))?,
            });
        }
        Ok(all)
    }

    pub(crate) fn output_extents(&self, inputs: impl Iterator<Item = (DType, Extents)>) -> Result<Vec<Extents>> {
        let all = self.extents(inputs)?;
        Ok(self.outputs.iter().map(|&id| all[id as usize].clone()).collect())
    }

    /// For a program that need not be cut. Its outputs must have one shape, unless they go to destinations.
    pub(crate) fn shapes(&self, inputs: impl Iterator<Item = (DType, Extents)>, are_new: bool) -> Result<Shapes> {
        let all = self.extents(inputs)?;
        let mut result = all[self.outputs[0] as usize].clone();
        for id in self.outputs[1..].iter().map(|&id| id as usize) {
            result = broadcast(&result, &all[id]).filter(|_| !are_new || all[id] == result).ok_or_else(|| {
                let (own, others) = (List(&all[id]), List(&result));
                self.terms[id]
                    .error(id, format!("its shape is [{own}], but outputs of one pass must all be [{others}]"))
            })?;
        }
        let positions = self.lowered.positions.iter().map(|&id| all[id as usize].clone()).collect();
        Ok(Shapes { result, positions })
    }

    pub(crate) fn check_outputs(&self, dtypes: impl Iterator<Item = DType> + Clone) -> Result<()> {
        check_dtypes("outputs", self.lowered.kernel.output_dtypes(), dtypes)
    }

    fn result_dims(&self, inputs: &[TensorSpec], are_new: bool) -> Result<Dims<Dim>> {
        Ok(self.shapes(inputs.iter().map(describe_spec), are_new)?.result.iter().map(|extent| extent.len).collect())
    }

    fn loop_dims(&self, inputs: &[TensorSpec], outputs: Option<&[TensorSpec]>) -> Result<Dims<Dim>> {
        let result = self.result_dims(inputs, outputs.is_none())?;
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
        let positions = self.shapes(exact, outputs.is_none())?.position_layouts(shape)?;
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

fn describe_spec(spec: &TensorSpec) -> (DType, Extents) {
    (spec.dtype(), spec.dims().iter().map(|&dim| Extent::from(dim)).collect())
}

fn place(spec: &TensorSpec, shape: &[usize]) -> Result<Placement> {
    Ok(Placement { dtype: spec.dtype(), bits: spec.stored_bits(), layout: spec.layout_at(shape)?, swizzle: None })
}

/// The dense layout of a result of a program that reduces. `Order::Keep` follows the largest input of its rank.
fn reduced_layout<'a>(shape: &[usize], order: Order<'_>, inputs: impl Iterator<Item = &'a Layout>) -> Result<Layout> {
    match inputs.filter(|input| input.rank() == shape.len()).min_by_key(|input| Reverse(input.len())) {
        Some(input) if order == Order::Keep => Layout::dense(shape, Order::Axes(&input.axis_order())),
        _ => Layout::dense(shape, order),
    }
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
/// If `may_differ`, an input that cannot have the length takes its nearest, as one that is reduced or repeated may.
fn axis_cases(inputs: &[TensorSpec], dims: &[Dim], axis: usize, may_differ: bool) -> Result<Vec<AxisCase>> {
    let own =
        inputs.iter().map(|spec| (axis + spec.dims().len()).checked_sub(dims.len()).map(|axis| spec.dims()[axis]));
    let ends = own.clone().flatten().chain((!may_differ).then_some(dims[axis])).flat_map(|dim| [dim.min(), dim.max()]);
    let mut lens: Vec<usize> = ends.chain([1, 2]).filter(|&len| len > 0 && dims[axis].allows(len)).collect();
    lens.sort_unstable();
    lens.dedup();
    let mut cases: Vec<AxisCase> = lens.into_iter().map(|len| (len, Vec::new())).collect();
    for dim in own {
        let extend = |(len, chosen): AxisCase| {
            let nearest = dim.filter(|_| may_differ).map_or(len, |dim| len.clamp(dim.min(), dim.max()));
            let options = [Some(nearest), (nearest > 1).then_some(1)].into_iter().flatten();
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

/// Every choice of one case for each axis, as the loop's shape and the inputs'.
fn combinations(
    choices: &[Vec<AxisCase>],
    inputs: usize,
) -> Result<impl Iterator<Item = (Dims<usize>, Vec<Dims<usize>>)>> {
    let count = choices.iter().try_fold(1usize, |count, cases| count.checked_mul(cases.len()));
    Ok((0..count.filter(|&count| count <= MAX_SHAPE_CASES).ok_or_else(too_many_cases)?).map(move |mut case| {
        let (mut shape, mut shapes) = (Dims::new(), vec![Dims::new(); inputs]);
        for cases in choices {
            let (len, input_lens) = &cases[case % cases.len()];
            case /= cases.len();
            shape.push(*len);
            shapes.iter_mut().zip(input_lens).for_each(|(shape, len)| shape.extend(*len));
        }
        (shape, shapes)
    }))
}

fn too_many_cases() -> Error {
    Error::Limit {
        what: "combinations of dynamic dimensions; start more of their ranges above 1",
        limit: MAX_SHAPE_CASES,
    }
}
