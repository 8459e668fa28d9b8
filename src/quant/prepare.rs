//! Compiling a quantiser before it has any data.

use super::quantized::allocate;
use super::scheme::{Family, Group, Scheme};
use super::task::Task;
use crate::dtype::DType;
use crate::error::Result;
use crate::expr::{Expr, Flattened};
use crate::layout::{Dims, Layout, Order};
use crate::plan::Plan;
use crate::program::{Kernel, Options, Placement, Planned};
use crate::tensor::Device;
use crate::tensor::kind::Kind;

/// The longest block, and the shortest segment.
const SAMPLE_LEN: usize = 128;

impl<T: Kind> Expr<'_, T> {
    /// Compiles all that `device` needs to quantise this expression by this scheme, at any shape and layout.
    /// Per-tensor fp8 includes [`cast_scaled_into`](Self::cast_scaled_into).
    ///
    /// [`Expr::input`] can stand for each tensor, numbered in the order of first use.
    ///
    /// ```
    /// # use castiron::{Device, Expr, bf16, quant::Scheme};
    /// Expr::<bf16>::input(0).prepare_quantize(Scheme::MXFP8, &Device::auto())?;
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn prepare_quantize(&self, scheme: Scheme, device: &Device) -> Result<()> {
        self.quantizing_passes(scheme)?.iter().try_for_each(|pass| device.backend.prepare(&pass.kernel, &pass.plan))
    }

    /// A pass of each kind that quantising can take, found by cutting it for samples of its inputs.
    pub(crate) fn quantizing_passes(&self, scheme: Scheme) -> Result<Vec<Planned>> {
        scheme.check_finds_scales()?;
        let (x, cell) = (self.cast::<f32>(), allocate::<f32>(&Device::cpu(), DType::F32, &[])?);
        let (mut tasks, mut passes) = (vec![Task::Encode(scheme)], Vec::new());
        tasks.extend(scheme.needs_peak().then_some(Task::Peak(scheme)));
        if (scheme.family, scheme.group()) == (Family::Fp8, Group::Tensor) {
            tasks.extend([1, 2].map(|copies| Task::Delayed { element: scheme.element(), copies }));
        }
        for (mut inputs, shape) in samples(&self.flatten()?, scheme)? {
            inputs.push(Placement::packed(DType::F32, Layout::row_major(&[])?));
            for &task in &tasks {
                let program =
                    Flattened::after(&task.expressions(&x, &shape, scheme.needs_peak().then_some(&cell))?)?.program;
                let inputs = &inputs[..program.input_dtypes().len()];
                let mut outputs = program.new_outputs(inputs, Order::RowMajor)?;
                if let Some(padding) = scheme.padding.filter(|_| task == Task::Encode(scheme)) {
                    let stored = padding.stored_shape(&vec![1; shape.len()], 0);
                    let scales = allocate::<crate::Dyn>(&Device::cpu(), scheme.scale_dtype(), &stored)?;
                    outputs[1] = scheme.swizzled_placement(&shape, &scales.raw)?.unwrap_or_else(|| outputs[1].clone());
                }
                let longest = |plan: &Plan| plan.group_shape().map_or(0, |[height, width]| height * width);
                let segment_len = |_: &Kernel, plan: &Plan| (longest(plan) > SAMPLE_LEN).then_some(SAMPLE_LEN);
                let spread =
                    task.may_spread(&program).then_some(Options { segment_len: &segment_len, ..Options::WHOLE_GROUPS });
                for options in spread.into_iter().chain([Options::WHOLE_GROUPS]) {
                    passes.extend(
                        program.cut(inputs.to_vec(), &outputs, Options { raised: task.raised(), ..options })?.passes,
                    );
                }
            }
        }
        Ok(passes)
    }
}

/// Placements of an expression's inputs, each with the shape of its result.
fn samples(expression: &Flattened<'_>, scheme: Scheme) -> Result<Vec<(Vec<Placement>, Dims<usize>)>> {
    let (Flattened { program, tensors }, dtypes) = (expression, expression.program.input_dtypes());
    // Shapes decide how reductions are cut, so those of an expression's own tensors are the best guide.
    if program.lowered.kernel.is_shaped() && tensors.len() == dtypes.len() {
        return Ok(vec![(tensors.iter().map(|tensor| tensor.placement()).collect(), expression.shape()?)]);
    }
    let ranks = program.reductions().map(|over| over.least_rank()).chain([scheme.least_rank(), 2]);
    let mut shape = Dims::from_elem(2, ranks.max().unwrap_or_default().min(crate::layout::MAX_RANK));
    shape.iter_mut().rev().take(3).for_each(|len| *len = 2 * SAMPLE_LEN);
    // A tensor without elements still has a scale for the whole.
    let empty = (!program.lowered.kernel.is_shaped()).then(|| Dims::from_elem(0, shape.len()));
    let sample = |shape: Dims<usize>| {
        let layout = Layout::row_major(&shape)?;
        Ok((dtypes.iter().map(|&dtype| Placement::packed(dtype, layout.clone())).collect(), shape))
    };
    [shape].into_iter().chain(empty).map(sample).collect()
}
