//! Rewrites a job's kernel into one with the same results that is cheaper on arrays.

use crate::backend::Job;
use crate::backend::cpu::fused::Schedule;
use crate::dtype::DType;
use crate::plan::{Groups, Level, Plan};
use crate::program::{Args, Kernel, NodeId, Primitive, Reducer, Step};
use crate::scalar::Conversion;

/// Every uniform value of the result is a constant, but for a raised output.
/// `uniform` has the pattern of each track that has only one, and `are_indices` an [`is_index`] for each position.
pub(super) fn simplified(job: &Job<'_>, uniform: &[Option<u64>], are_indices: &[bool]) -> Kernel {
    let inputs = job.plan.inputs().len();
    let mut kernel = Kernel { nodes: job.kernel.nodes[..inputs].into(), outputs: Args::new() };
    kernel.nodes.reserve(job.kernel.nodes.len());
    let mut renumbered = Vec::<NodeId>::with_capacity(job.kernel.nodes.len());
    for node in &job.kernel.nodes {
        let (dtype, args): (_, Args) = (node.dtype, node.args.iter().map(|&arg| renumbered[arg as usize]).collect());
        let on_track = |track: usize| uniform[track].map(|bits| Step::Constant(dtype.canonical(bits)));
        let step = match node.step {
            Step::Input(input) => on_track(input),
            Step::Position(position) if are_indices[position] => Some(Step::Index(Level::Group)),
            Step::Position(position) => on_track(job.plan.operands().len() + position),
            Step::Scalar(index) => Some(Step::Constant(job.scalars[index])),
            Step::Constant(_) | Step::Index(_) | Step::Reduce(..) => None,
            ref step => folded(&kernel, dtype, step, &args),
        };
        renumbered.push(match step.unwrap_or_else(|| node.step.clone()) {
            Step::Input(input) => input as NodeId,
            step @ Step::Constant(_) => kernel.push(dtype, step, &[]),
            Step::Op(Primitive::Select) if matches!(kernel.node(args[0]).step, Step::Constant(_)) => {
                args[if kernel.node(args[0]).step == Step::Constant(0) { 2 } else { 1 }]
            }
            step => narrow_extreme(&mut kernel, &step, &args).unwrap_or_else(|| kernel.push(dtype, step, &args)),
        });
    }
    kernel.outputs = job.kernel.outputs.iter().map(|&id| renumbered[id as usize]).collect();
    kernel.drop_unused();
    kernel
}

/// Whether a position is the number of each element in its group, which is a whole row or column.
pub(super) fn is_index(plan: &Plan, groups: &Groups, track: usize) -> bool {
    let (Some([height, width]), [rows, columns]) = (groups.group, plan.matrix()) else { return false };
    let axis = match () {
        () if height.min(rows) == 1 && width >= columns => plan.shape.len() - 1,
        () if width.min(columns) == 1 && height >= rows => plan.shape.len() - 2,
        () => return false,
    };
    let (position, map) = (&plan.tracks[track], &groups.maps[track]);
    let steps_so = |(other, &stride): (usize, &isize)| plan.shape[other] == 1 || stride == isize::from(other == axis);
    map.level == Level::Element
        && map.blocks[axis] == 1
        && position.offset == 0
        && position.strides.iter().enumerate().all(steps_so)
}

/// The result of a step whose arguments are all constants.
fn folded(kernel: &Kernel, dtype: DType, step: &Step, args: &[NodeId]) -> Option<Step> {
    args.iter().all(|&arg| matches!(kernel.node(arg).step, Step::Constant(_))).then(|| {
        let mut alone =
            Kernel { nodes: args.iter().map(|&arg| kernel.node(arg).clone()).collect(), outputs: Args::new() };
        let result = alone.push(dtype, step.clone(), &(0..args.len() as NodeId).collect::<Args>());
        alone.outputs.push(result);
        Step::Constant(Schedule::fold(&alone))
    })
}

/// Widening keeps the order of values, and twice as many fit a vector before it. A raised output stays narrow.
fn narrow_extreme(kernel: &mut Kernel, step: &Step, args: &[NodeId]) -> Option<NodeId> {
    let (&Step::Reduce(Reducer::Amax | Reducer::Max | Reducer::Min, level), &[wide]) = (step, args) else {
        return None;
    };
    let (wide, widening) = (kernel.node(wide), Step::Cast(Conversion::default_for(DType::F32)));
    let narrow = *wide.args.first().filter(|_| wide.dtype == DType::F32 && wide.step == widening)?;
    let dtype = Some(kernel.node(narrow).dtype).filter(|dtype| matches!(dtype, DType::BF16 | DType::F16))?;
    let extreme = kernel.push(dtype, step.clone(), &[narrow]);
    Some(if level == Level::Uniform { extreme } else { kernel.push(DType::F32, widening, &[extreme]) })
}
