//! A transformer's steps that update in place or go by indices. Each is made for a number of tokens.

use super::{Operand, Step, angle, by_rows, random, written};
use crate::check::{Tolerance, float, rounded};
use crate::reductions::{EPSILON, LARGEST_FP8, normalized, sum};
use crate::shapes::{HIDDEN, VOCABULARY};
use castiron::DType::{BF16, F8E4M3, F32, I64};
use castiron::quant::{Group, PartsMut, QuantizedMut, Scheme};
use castiron::{Pass, bf16, nn};

const HEAD: usize = 128;
const KEY_HEADS: usize = 8;
/// The width of a token's queries and keys together, and of its keys and values.
pub const QUERIES_AND_KEYS: usize = HIDDEN + KEY_HEADS * HEAD;
pub const KEYS_AND_VALUES: usize = 2 * KEY_HEADS * HEAD;
/// The experts that each token goes to.
pub const ROUTES: usize = 2;
/// A table or a cache has this many rows for each token.
const ROWS_FOR_EACH: usize = 4;

/// The row that an index names. Neighbours' rows lie far apart, and no two of the first `rows` indices name the same.
fn scattered(index: usize, rows: usize) -> usize {
    const PRIME: u64 = 2_654_435_761;
    ((index as u64 + 1) * PRIME % rows as u64) as usize
}

fn indices(shape: &[usize], rows: usize) -> Operand {
    Operand::given(I64, shape, move |index| scattered(index, rows) as f64)
}

/// Which of `count` indices names a row.
fn index_of(row: usize, count: usize, rows: usize) -> Option<usize> {
    (0..count).find(|&index| scattered(index, rows) == row)
}

fn to_bf16(value: f32) -> f32 {
    float(rounded(value, BF16)) as f32
}

pub fn cross_entropy(tokens: usize) -> Step {
    let step = Step::new(
        "cross_entropy",
        vec![random(BF16, &[tokens, VOCABULARY]), indices(&[tokens, 1], VOCABULARY)],
        vec![written(F32, &[tokens, 1])],
        |inputs, outputs| nn::cross_entropy(&inputs[0], &inputs[1]).into_dyn().eval_into(&mut outputs[0]),
        |operands, _, token| {
            let logits = Vec::from_iter(operands[0].row(token, VOCABULARY));
            let greatest = logits.iter().copied().fold(f32::MIN, f32::max);
            let powers = Vec::from_iter(logits.iter().map(|logit| (logit - greatest).exp()));
            sum(&powers).ln() - (logits[scattered(token, VOCABULARY)] - greatest)
        },
    );
    Step { tolerance: Tolerance::of(F32), ..step }
}

/// Of the halves of each head, with the tables' rows taken by each token's position.
pub fn rope_in_place(tokens: usize) -> Step {
    const PAIRS: usize = HEAD / 2;
    let table = |value: fn(f64) -> f64| {
        Operand::given(F32, &[tokens, PAIRS], move |index| value(angle(1 + index / PAIRS, index % PAIRS, PAIRS)))
    };
    Step::new(
        "rope_in_place",
        vec![indices(&[tokens, 1], tokens), table(f64::cos), table(f64::sin)],
        vec![random(BF16, &[tokens, QUERIES_AND_KEYS / HEAD, HEAD])],
        |inputs, outputs| {
            let (cos, sin) = (inputs[1].take(0, &inputs[0]), inputs[2].take(0, &inputs[0]));
            let mut pass = Pass::new();
            pass.update(outputs[0].view_mut().split_at(2, PAIRS)?, |halves| nn::rope(halves, cos, sin));
            pass.run()
        },
        move |operands, _, index| {
            let entry = scattered(index / QUERIES_AND_KEYS, tokens) * PAIRS + index % PAIRS;
            let (cos, sin) = (operands[1].value(entry), operands[2].value(entry));
            let (own, other) = (operands[3].value(index), operands[3].value(index ^ PAIRS));
            if index % HEAD < PAIRS { own * cos - other * sin } else { own * cos + other * sin }
        },
    )
}

/// Adds to the residual in place, and writes its RMSNorm as fp8 with a scale for each token.
pub fn residual_norm_fp8(tokens: usize) -> Step {
    let shape = [tokens, HIDDEN];
    Step::new(
        "residual_norm_fp8",
        vec![random(BF16, &shape), random(BF16, &[HIDDEN])],
        vec![written(F8E4M3, &shape), written(F32, &[tokens, 1]), random(BF16, &shape)],
        |inputs, outputs| {
            let [elements, scales, residual] = outputs else { unreachable!("it has three outputs") };
            let parts = PartsMut::new(elements.view_mut(), scales.view_mut());
            let mut quantized = QuantizedMut::from_parts(Scheme::fp8(F8E4M3, Group::Row), parts)?;
            let mut pass = Pass::new();
            let sum = pass.update(residual, |old| old + &inputs[0]);
            pass.quantize(&mut quantized, nn::rms_norm(sum, &inputs[1], EPSILON.into()));
            pass.run()
        },
        by_rows(&[HIDDEN, 1, HIDDEN], |operands, token| {
            let pairs = operands[0].row(token, HIDDEN).zip(operands[4].row(token, HIDDEN));
            let sum = Vec::from_iter(pairs.map(|(x, residual)| to_bf16(x + residual)));
            let pairs = normalized(sum.clone()).zip(operands[1].row(0, HIDDEN));
            let normed = Vec::from_iter(pairs.map(|(x, weight)| to_bf16(x * weight)));
            let gain = LARGEST_FP8 / normed.iter().fold(0f32, |peak, x| peak.max(x.abs()));
            vec![normed.iter().map(|x| x * gain).collect(), vec![1.0 / gain], sum]
        }),
    )
}

pub fn embedding(tokens: usize) -> Step {
    let rows = ROWS_FOR_EACH * tokens;
    let step = Step::new(
        "embedding",
        vec![random(BF16, &[rows, HIDDEN]), indices(&[tokens], rows)],
        vec![written(BF16, &[tokens, HIDDEN])],
        |inputs, outputs| inputs[0].take(0, &inputs[1]).eval_into(&mut outputs[0]),
        move |operands, _, index| operands[0].value(scattered(index / HIDDEN, rows) * HIDDEN + index % HIDDEN),
    );
    Step { len: tokens * HIDDEN, bytes_moved: step.inputs[1].bytes() + 2 * step.outputs[0].bytes(), ..step }
}

/// Scales keys and values, and writes them to their slots of two caches.
pub fn paged_fp8_cache(tokens: usize) -> Step {
    const WIDTH: usize = KEY_HEADS * HEAD;
    const MULTIPLIER: f32 = 0.75;
    let rows = ROWS_FOR_EACH * tokens;
    let [new, cache] = [tokens, rows].map(|rows| [rows, KEY_HEADS, HEAD]);
    let multiplier = Operand::given(F32, &[], |_| MULTIPLIER.into());
    let step = Step::new(
        "paged_fp8_cache",
        vec![random(BF16, &new), random(BF16, &new), indices(&[tokens], rows), multiplier],
        vec![random(F8E4M3, &cache), random(F8E4M3, &cache)],
        |inputs, outputs| {
            let mut pass = Pass::new();
            for (new, cache) in inputs.iter().zip(outputs) {
                let scaled = new.lazy().cast::<f32>().into_dyn() * &inputs[3];
                pass.put(cache, 0, &inputs[2], scaled.cast::<castiron::F8E4M3>().into_dyn());
            }
            pass.run()
        },
        by_rows(&[WIDTH; 2], move |operands, row| {
            let of_cache = |cache: usize| match index_of(row, tokens, rows) {
                Some(token) => operands[cache].row(token, WIDTH).map(|x| x * MULTIPLIER).collect(),
                None => operands[4 + cache].row(row, WIDTH).collect(),
            };
            vec![of_cache(0), of_cache(1)]
        }),
    );
    let len = tokens * KEYS_AND_VALUES;
    Step { len, bytes_moved: step.inputs.iter().map(Operand::bytes).sum::<usize>() + len, ..step }
}

/// Copies each token to its row among each of its experts'.
pub fn moe_permute(tokens: usize) -> Step {
    let rows = ROUTES * tokens;
    Step::new(
        "moe_permute",
        vec![random(BF16, &[tokens, 1, HIDDEN]), indices(&[tokens, ROUTES], rows)],
        vec![written(BF16, &[rows, HIDDEN])],
        |inputs, outputs| inputs[0].lazy().put_into(&mut outputs[0], 0, &inputs[1]),
        by_rows(&[HIDDEN], move |operands, row| {
            let route = index_of(row, rows, rows).expect("every row is named");
            vec![operands[0].row(route / ROUTES, HIDDEN).collect()]
        }),
    )
}

/// Sums each token's rows of the experts' results, by the router's weights.
pub fn moe_combine(tokens: usize) -> Step {
    let rows = ROUTES * tokens;
    let weights = Operand::given(F32, &[tokens, ROUTES, 1], |route| 1.0 / (2 + route % 7) as f64);
    Step::new(
        "moe_combine",
        vec![random(BF16, &[rows, HIDDEN]), indices(&[tokens, ROUTES], rows), weights],
        vec![written(BF16, &[tokens, 1, HIDDEN])],
        |inputs, outputs| {
            let weighted = inputs[0].take(0, &inputs[1]).cast::<f32>().into_dyn() * &inputs[2];
            weighted.sum(1).cast::<bf16>().into_dyn().eval_into(&mut outputs[0])
        },
        move |operands, _, index| {
            sum(&std::array::from_fn::<_, ROUTES, _>(|choice| {
                let route = index / HIDDEN * ROUTES + choice;
                operands[0].value(scattered(route, rows) * HIDDEN + index % HIDDEN) * operands[2].value(route)
            }))
        },
    )
}
