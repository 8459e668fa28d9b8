//! The steps among the shapes from models: each with its operands, the calls that a user would make, and its definition.

use super::{Operand, Step, Values, angle, random, written};
use crate::shapes::{HIDDEN, INTERMEDIATE, TOKENS};
use castiron::DType::{BF16, Bool, F8E4M3, F16, F32, U8};
use castiron::{Expr, bf16, eval_all_into, f16};

type Axes = &'static [usize];
type OfShape = fn(&[usize]) -> Step;

/// A name, the largest operand's shape, and the order in which its axes are written.
pub const ALL: [(&str, Axes, Axes, OfShape); 5] = [
    ("where", &[TOKENS, INTERMEDIATE], &[0, 1], select),
    ("adam f32", &[TOKENS, HIDDEN], &[0, 1], adam),
    ("rope", &[TOKENS, 64, 2, 64], &[0, 1, 2, 3], rope),
    ("normalize hwc u8 to chw f16", &[32, 1080, 1920, 3], &[0, 3, 1, 2], normalize),
    ("to fp8 and its transpose", &[TOKENS, INTERMEDIATE], &[1, 0], cast_and_transpose),
];

const RATE: f32 = 1e-3;
const BETAS: [f32; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;

fn select(shape: &[usize]) -> Step {
    Step::new(
        "where",
        vec![random(Bool, shape), random(BF16, shape), random(BF16, shape)],
        vec![written(BF16, shape)],
        |inputs, outputs| inputs[0].lazy().typed::<bool>().select(&inputs[1], &inputs[2]).eval_into(&mut outputs[0]),
        |operands, _, index| operands[if operands[0].value(index) == 0.0 { 2 } else { 1 }].value(index),
    )
}

/// Of a gradient, a weight, its mean and its variance, into three new tensors.
fn adam(shape: &[usize]) -> Step {
    Step::new(
        "adam",
        vec![random(F32, shape), random(F32, shape), random(F32, shape), Operand::new(F32, shape, Values::Positive)],
        vec![written(F32, shape), written(F32, shape), written(F32, shape)],
        |inputs, outputs| {
            let [gradient, weight, mean, variance] = std::array::from_fn(|index| inputs[index].lazy());
            let mean = mean * BETAS[0] + &gradient * (1.0 - BETAS[0]);
            let variance = variance * BETAS[1] + &gradient * &gradient * (1.0 - BETAS[1]);
            let weight = weight - &mean * RATE / (variance.sqrt() + EPSILON);
            let [first, second, third] = outputs else { unreachable!("it has three outputs") };
            eval_all_into((weight, mean, variance), (first.view_mut(), second.view_mut(), third.view_mut()))
        },
        |operands, output, index| {
            let [gradient, weight, mean, variance] = std::array::from_fn(|which| operands[which].value(index));
            let mean = mean * BETAS[0] + gradient * (1.0 - BETAS[0]);
            let variance = variance * BETAS[1] + gradient * gradient * (1.0 - BETAS[1]);
            [weight - mean * RATE / (variance.sqrt() + EPSILON), mean, variance][output]
        },
    )
}

/// Of tokens, heads, halves and pairs. The tables have both halves, and the first half's sines are negated.
fn rope(shape: &[usize]) -> Step {
    let (heads, pairs) = (shape[1], shape[3]);
    let table = |value: fn(f64, usize) -> f64| {
        let value = move |index| value(angle(index / (2 * pairs), index % pairs, pairs), index / pairs % 2);
        Operand::given(F32, &[shape[0], 1, 2, pairs], value)
    };
    Step::new(
        "rope",
        vec![random(BF16, shape), table(|angle, _| angle.cos()), table(|angle, half| [-1.0, 1.0][half] * angle.sin())],
        vec![written(BF16, shape)],
        |inputs, outputs| {
            let wide = |x: Expr<'static, _>| x.cast::<f32>().into_dyn();
            let turned = wide(inputs[0].lazy()) * &inputs[1] + wide(inputs[0].flip(2)?.lazy()) * &inputs[2];
            turned.cast::<bf16>().into_dyn().eval_into(&mut outputs[0])
        },
        move |operands, _, index| {
            let other = if index / pairs % 2 == 0 { index + pairs } else { index - pairs };
            let entry = index / (heads * 2 * pairs) * 2 * pairs + index % (2 * pairs);
            operands[0].value(index) * operands[1].value(entry) + operands[0].value(other) * operands[2].value(entry)
        },
    )
}

/// Of images, and ImageNet's mean and deviation for each channel.
fn normalize(shape: &[usize]) -> Step {
    let (pixels, channels) = (shape[1] * shape[2], shape[3]);
    let by_channel = |values: [f64; 3]| Operand::given(F32, &[channels, 1, 1], move |channel| 255.0 * values[channel]);
    Step::new(
        "normalize",
        vec![random(U8, shape), by_channel([0.485, 0.456, 0.406]), by_channel([0.229, 0.224, 0.225])],
        vec![written(F16, &[shape[0], channels, shape[1], shape[2]])],
        |inputs, outputs| {
            let x = inputs[0].permute([0, 3, 1, 2])?.lazy().cast::<f32>().into_dyn();
            ((x - &inputs[1]) / &inputs[2]).cast::<f16>().into_dyn().eval_into(&mut outputs[0])
        },
        move |operands, _, index| {
            let (image, channel, pixel) = (index / pixels / channels, index / pixels % channels, index % pixels);
            let x = operands[0].value((image * pixels + pixel) * channels + channel);
            (x - operands[1].value(channel)) / operands[2].value(channel)
        },
    )
}

/// The cast of fp8 training: by a given multiplier, in both layouts, and with the largest magnitude.
fn cast_and_transpose(shape: &[usize]) -> Step {
    let [rows, columns] = [shape[0], shape[1]];
    Step::new(
        "cast_and_transpose",
        vec![random(BF16, shape), Operand::given(F32, &[], |_| 0.25)],
        vec![written(F8E4M3, shape), written(F8E4M3, &[columns, rows]), Operand::given(F32, &[], |_| 0.0)],
        |inputs, outputs| {
            let [plain, transposed, peak] = outputs else { unreachable!("it has three outputs") };
            let (multiplier, mut peak) = (inputs[1].typed()?, peak.view_mut().typed()?);
            inputs[0].lazy().cast_scaled_into(&multiplier, &mut peak, plain, Some(transposed))
        },
        move |operands, output, index| match output {
            0 => operands[0].value(index) * operands[1].value(0),
            1 => operands[0].value(index % rows * columns + index / rows) * operands[1].value(0),
            _ => operands[0].peak(rows * columns),
        },
    )
}
