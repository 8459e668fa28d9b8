//! AdamW in place: on one tensor, and on all of a model's.

use super::{Operand, Step, Values, random};
use crate::check::Tolerance;
use crate::data::Pattern;
use crate::shapes::HIDDEN;
use castiron::DType::{self, BF16, F32, I64};
use castiron::nn::{AdamW, clip_factor};
use castiron::{Dyn, Expr, ListMut, Mode, Pass, TensorViewMut};
use std::cell::OnceCell;

/// Large, so that a step shows in `bf16`. The other settings are the defaults.
const RATE: f32 = 0.25;
const STEP: u64 = 10;

pub const LIST_TENSORS: usize = 300;
/// The hidden width of the model whose tensors make the list.
pub const LIST_WIDTH: usize = 384;

/// The weight, the mean and the variance.
fn state(dtype: DType, shape: &[usize]) -> Vec<Operand> {
    vec![random(dtype, shape), random(dtype, shape), Operand::new(dtype, shape, Values::Positive)]
}

/// The new state at an index.
fn definition(gradient: f32, state: &[Pattern], index: usize) -> [f32; 3] {
    let AdamW { betas, eps, weight_decay, .. } = AdamW::new(RATE, STEP);
    let [weight, mean, variance] = std::array::from_fn(|which| state[which].value(index));
    let mean = (gradient - mean).mul_add((1.0 - betas[0]) as f32, mean);
    let variance = (gradient * (1.0 - betas[1]) as f32).mul_add(gradient, variance * betas[1] as f32);
    let unbiased = |moment: f32, beta: f64| f64::from(moment) / (1.0 - beta.powi(STEP as i32));
    let direction = unbiased(mean, betas[0]) / (unbiased(variance, betas[1]).sqrt() + eps);
    let weight = f64::from(weight) - f64::from(RATE) * (direction + weight_decay * f64::from(weight));
    [weight as f32, mean, variance]
}

/// As many weights as the tokens have elements.
pub fn of_tensor(tokens: usize) -> Step {
    let shape = [tokens, HIDDEN];
    let step = Step::new(
        "adamw",
        vec![random(F32, &shape)],
        state(F32, &shape),
        |inputs, outputs| {
            let [weight, mean, variance] = outputs else { unreachable!("it has three outputs") };
            let mut pass = Pass::new();
            pass.update((weight, mean, variance), |state| AdamW::new(RATE, STEP).apply(state, &inputs[0]));
            pass.run()
        },
        |operands, output, index| definition(operands[0].value(index), &operands[1..], index)[output],
    );
    // A weight and its update may cancel.
    Step { tolerance: Tolerance { floor: 16.0, ..Tolerance::of(F32) }, ..step }
}

/// The elements of each tensor. A layer has two norms, a bias, four matrices for attention and three for its MLP.
pub fn list_sizes(width: usize) -> Vec<usize> {
    let (square, quarter, wide) = (width * width, width * width / 4, 3 * width * width);
    let layer = [width, square, quarter, quarter, square, width, wide, wide, wide, 3 * width];
    layer.into_iter().cycle().take(LIST_TENSORS).collect()
}

fn split<'a>(whole: &'a mut TensorViewMut<'_, Dyn>, sizes: &[usize]) -> castiron::Result<ListMut<'a, Dyn>> {
    let (mut parts, mut rest) = (Vec::new(), whole.view_mut());
    for &size in sizes {
        let (part, after) = rest.split_at(0, size)?;
        parts.push(part);
        rest = after;
    }
    Ok(ListMut::new(parts))
}

/// In `bf16`, with a clip by the norm of all gradients, a skip if that is not finite, and stochastic rounding. Each
/// operand holds its tensors end to end.
pub fn of_list(width: usize) -> Step {
    let sizes = list_sizes(width);
    let len: usize = sizes.iter().sum();
    // About half of the gradients' norm.
    let most = 16.0 * (len as f32).sqrt();
    let (for_peers, factor) = (sizes.clone(), OnceCell::new());
    let step = Step::new(
        "adamw_list",
        vec![random(BF16, &[len]), Operand::given(I64, &[LIST_TENSORS], move |tensor| for_peers[tensor] as f64)],
        state(BF16, &[len]),
        move |inputs, outputs| {
            let mut end = 0;
            let gradient = |size: &usize| {
                end += size;
                inputs[0].slice(0, end - size..end)
            };
            let gradients = sizes.iter().map(gradient).collect::<castiron::Result<Vec<_>>>()?;
            let gradient = Expr::list(&gradients).cast::<f32>();
            let norm = (&gradient * &gradient).list_sum()?.lazy().sqrt();
            let adamw = AdamW {
                gradient_scale: Some(clip_factor(&norm, most)),
                skip: Some(!norm.is_finite()),
                rounding: Mode::stochastic(1),
                ..AdamW::new(RATE, STEP)
            };
            let [weight, mean, variance] = outputs else { unreachable!("it has three outputs") };
            let lists = (split(weight, &sizes)?, split(mean, &sizes)?, split(variance, &sizes)?);
            let mut pass = Pass::new();
            pass.update(lists, |state| adamw.apply(state, gradient));
            pass.run()
        },
        move |operands, output, index| {
            let factor = factor.get_or_init(|| (most / operands[0].norm(len)).min(1.0));
            definition(operands[0].value(index) * factor, &operands[2..], index)[output]
        },
    );
    // The gradients are read twice, and a result may be either neighbour of the exact one.
    let bytes_moved = step.bytes_moved + step.inputs[0].bytes() - step.inputs[1].bytes();
    Step { bytes_moved, tolerance: Tolerance { share: 1.0 / 127.0, floor: 0.01 }, ..step }
}
