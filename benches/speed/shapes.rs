//! The rows whose shapes are given: those that models have, and the permutations of the HPTT benchmark.
//!
//! Each takes a `limit`, and is cut down if it has more elements than that.

use crate::catalogue::{Entry, Task};
use crate::formulas::{ADD, DIV, EXP, GEGLU, GELU, MUL_ADD, RELU, SIGMOID, SWIGLU, TANH};
use crate::quantizers::{FP8_BLOCKS, FP8_ROWS, FP8_TENSOR, FP8_TILES, INT4, MXFP4, MXFP8, NVFP4};
use crate::record::Group;
use crate::reductions::Reduction;
use crate::steps::{self, Step, adamw, layers};
use crate::work::{Op, View, Work};
use castiron::DType::{self, BF16, F8E4M3, F16, F32, U8};

/// The widths of Llama 3 8B, and the tokens of a large batch.
pub const HIDDEN: usize = 4096;
pub const INTERMEDIATE: usize = 14_336;
pub const VOCABULARY: usize = 128_256;
pub const TOKENS: usize = 8192;

type Axes = &'static [usize];

/// A name, the types, a dense shape, the order in which its axes are read, and how much of each last axis is left out.
const LAYOUTS: [(&str, DType, DType, Axes, Axes, usize); 29] = [
    ("weight^T bf16", BF16, BF16, &[14_336, 4096], &[1, 0], 0),
    ("weight^T fp8", F8E4M3, F8E4M3, &[18_432, 7168], &[1, 0], 0),
    ("weight^T bf16 to fp8", BF16, F8E4M3, &[18_432, 7168], &[1, 0], 0),
    ("embedding^T bf16", BF16, BF16, &[128_256, 4096], &[1, 0], 0),
    ("gpt2 embedding^T bf16", BF16, BF16, &[50_257, 768], &[1, 0], 0),
    ("gpt2 embedding^T f32", F32, F32, &[50_257, 768], &[1, 0], 0),
    ("odd^T bf16", BF16, BF16, &[8189, 8193], &[1, 0], 0),
    ("odd^T u8", U8, U8, &[16_381, 16_385], &[1, 0], 0),
    ("heads bshd-bhsd d128", BF16, BF16, &[8, 4096, 32, 128], &[0, 2, 1, 3], 0),
    ("heads bshd-bhsd d72", BF16, BF16, &[64, 729, 16, 72], &[0, 2, 1, 3], 0),
    ("keys bhsd-bhds s4096", BF16, BF16, &[8, 32, 4096, 128], &[0, 1, 3, 2], 0),
    ("keys bhsd-bhds s197", BF16, BF16, &[512, 12, 197, 64], &[0, 1, 3, 2], 0),
    ("nchw-nhwc c64 56x56", F16, F16, &[256, 64, 56, 56], &[0, 2, 3, 1], 0),
    ("nhwc-nchw c64 56x56", F16, F16, &[256, 56, 56, 64], &[0, 3, 1, 2], 0),
    ("nchw-nhwc c1024 14x14", F16, F16, &[512, 1024, 14, 14], &[0, 2, 3, 1], 0),
    ("nhwc-nchw c1024 14x14", F16, F16, &[512, 14, 14, 1024], &[0, 3, 1, 2], 0),
    ("nchw-nhwc c2048 7x7", F16, F16, &[1024, 2048, 7, 7], &[0, 2, 3, 1], 0),
    ("nhwc-nchw c2048 7x7", F16, F16, &[1024, 7, 7, 2048], &[0, 3, 1, 2], 0),
    ("conv oihw-ohwi 3x3", F16, F16, &[4096, 2048, 3, 3], &[0, 2, 3, 1], 0),
    ("hwc-chw u8 1080p", U8, U8, &[32, 1080, 1920, 3], &[0, 3, 1, 2], 0),
    ("hwc-chw u8 to f16 299x299", U8, F16, &[512, 299, 299, 3], &[0, 3, 1, 2], 0),
    ("patchify p16", BF16, BF16, &[512, 3, 14, 16, 14, 16], &[0, 2, 4, 1, 3, 5], 0),
    ("patchify p14", BF16, BF16, &[256, 3, 24, 14, 24, 14], &[0, 2, 4, 1, 3, 5], 0),
    ("pixel shuffle", F16, F16, &[16, 64, 2, 2, 128, 128], &[0, 1, 4, 2, 5, 3], 0),
    ("batched^T f32 3x3", F32, F32, &[4_194_304, 3, 3], &[0, 2, 1], 0),
    ("batched^T bf16 16x16", BF16, BF16, &[262_144, 16, 16], &[0, 2, 1], 0),
    ("every second bf16", BF16, BF16, &[64 << 20, 2], &[0, 1], 1),
    ("rgba-rgb u8", U8, U8, &[32, 1080, 1920, 4], &[0, 1, 2, 3], 1),
    ("vocabulary slice bf16 to f32", BF16, F32, &[1024, 50_304], &[0, 1], 47),
];

/// A name, the work and its types, and the width of a matrix with as many elements as `TOKENS` × `INTERMEDIATE`.
const MATRICES: [(&str, Op, DType, DType, usize); 38] = [
    ("add", Op::Formula(ADD), BF16, BF16, INTERMEDIATE),
    ("div", Op::Formula(DIV), BF16, BF16, INTERMEDIATE),
    ("a*b+c", Op::Formula(MUL_ADD), BF16, BF16, INTERMEDIATE),
    ("relu", Op::Formula(RELU), BF16, BF16, INTERMEDIATE),
    ("exp", Op::Formula(EXP), BF16, BF16, INTERMEDIATE),
    ("tanh", Op::Formula(TANH), BF16, BF16, INTERMEDIATE),
    ("sigmoid", Op::Formula(SIGMOID), BF16, BF16, INTERMEDIATE),
    ("gelu", Op::Formula(GELU), BF16, BF16, INTERMEDIATE),
    ("geglu", Op::Formula(GEGLU), BF16, BF16, INTERMEDIATE),
    ("swiglu", Op::Formula(SWIGLU), BF16, BF16, INTERMEDIATE),
    ("stochastic bf16 to fp8", Op::StochasticCast, BF16, F8E4M3, INTERMEDIATE),
    ("stochastic f32 to bf16", Op::StochasticCast, F32, BF16, INTERMEDIATE),
    ("to fp8 row 2880", Op::Quantize(FP8_ROWS), BF16, F8E4M3, 2880),
    ("to fp8 row 4096", Op::Quantize(FP8_ROWS), BF16, F8E4M3, 4096),
    ("to fp8 row 7168", Op::Quantize(FP8_ROWS), BF16, F8E4M3, 7168),
    ("to fp8 row 14336", Op::Quantize(FP8_ROWS), BF16, F8E4M3, INTERMEDIATE),
    ("to fp8 row 28672", Op::Quantize(FP8_ROWS), BF16, F8E4M3, 28_672),
    ("to fp8 column", Op::Quantize(FP8_ROWS.down_the_columns()), BF16, F8E4M3, INTERMEDIATE),
    ("to fp8 1x128", Op::Quantize(FP8_BLOCKS), BF16, F8E4M3, INTERMEDIATE),
    ("to fp8 128x1", Op::Quantize(FP8_BLOCKS.down_the_columns()), BF16, F8E4M3, INTERMEDIATE),
    ("to fp8 128x128", Op::Quantize(FP8_TILES), BF16, F8E4M3, INTERMEDIATE),
    ("to fp8 tensor", Op::Quantize(FP8_TENSOR), BF16, F8E4M3, INTERMEDIATE),
    ("to mxfp8", Op::Quantize(MXFP8), BF16, F8E4M3, INTERMEDIATE),
    ("f32 to mxfp8", Op::Quantize(MXFP8), F32, F8E4M3, INTERMEDIATE),
    ("to mxfp8 swizzled", Op::Quantize(MXFP8.swizzled()), BF16, F8E4M3, INTERMEDIATE),
    ("to mxfp8 down the columns", Op::Quantize(MXFP8.down_the_columns()), BF16, F8E4M3, INTERMEDIATE),
    ("to mxfp4", Op::Quantize(MXFP4), BF16, DType::F4E2M1, INTERMEDIATE),
    ("to nvfp4 swizzled", Op::Quantize(NVFP4.swizzled()), BF16, DType::F4E2M1, INTERMEDIATE),
    ("to int4, given scales", Op::Quantize(INT4), BF16, DType::I4, INTERMEDIATE),
    ("swiglu to fp8 row", Op::Quantize(FP8_ROWS.of_swiglu()), BF16, F8E4M3, INTERMEDIATE),
    ("swiglu to fp8 1x128", Op::Quantize(FP8_BLOCKS.of_swiglu()), BF16, F8E4M3, INTERMEDIATE),
    ("from fp8 1x128", Op::Dequantize(FP8_BLOCKS), BF16, BF16, INTERMEDIATE),
    ("from fp8 128x128", Op::Dequantize(FP8_TILES), BF16, BF16, INTERMEDIATE),
    ("from mxfp8", Op::Dequantize(MXFP8), BF16, BF16, INTERMEDIATE),
    ("from mxfp8 swizzled", Op::Dequantize(MXFP8.swizzled()), BF16, BF16, INTERMEDIATE),
    ("from mxfp4", Op::Dequantize(MXFP4), BF16, BF16, INTERMEDIATE),
    ("from nvfp4", Op::Dequantize(NVFP4), BF16, BF16, INTERMEDIATE),
    ("from int4", Op::Dequantize(INT4), BF16, BF16, INTERMEDIATE),
];

#[derive(Clone, Copy)]
enum Layer {
    /// Of `bf16`, into this type.
    Work(Op, DType),
    Step(fn(usize) -> Step),
}

/// A name, the work, and the elements that it has for each token.
const LAYERS: [(&str, Layer, usize); 17] = [
    ("rms_norm", Layer::Work(Op::Reduce(Reduction::RmsNorm), BF16), HIDDEN),
    ("layer_norm", Layer::Work(Op::Reduce(Reduction::LayerNorm), BF16), HIDDEN),
    ("softmax", Layer::Work(Op::Reduce(Reduction::Softmax), BF16), HIDDEN),
    ("softmax of logits", Layer::Work(Op::Reduce(Reduction::Softmax), BF16), VOCABULARY),
    ("cross_entropy", Layer::Step(layers::cross_entropy), VOCABULARY),
    ("swiglu", Layer::Work(Op::Formula(SWIGLU), BF16), INTERMEDIATE),
    ("geglu", Layer::Work(Op::Formula(GEGLU), BF16), INTERMEDIATE),
    ("swiglu to fp8 1x128", Layer::Work(Op::Quantize(FP8_BLOCKS.of_swiglu()), F8E4M3), INTERMEDIATE),
    ("bf16 to f32", Layer::Work(Op::Cast, F32), HIDDEN),
    ("to fp8 row", Layer::Work(Op::Quantize(FP8_ROWS), F8E4M3), HIDDEN),
    ("residual+norm+fp8", Layer::Step(layers::residual_norm_fp8), HIDDEN),
    ("rope in place", Layer::Step(layers::rope_in_place), layers::QUERIES_AND_KEYS),
    ("embedding", Layer::Step(layers::embedding), HIDDEN),
    ("paged fp8 cache", Layer::Step(layers::paged_fp8_cache), layers::KEYS_AND_VALUES),
    ("moe permute", Layer::Step(layers::moe_permute), layers::ROUTES * HIDDEN),
    ("moe combine", Layer::Step(layers::moe_combine), layers::ROUTES * HIDDEN),
    ("adamw", Layer::Step(adamw::of_tensor), HIDDEN),
];

/// The 57 tensor transpositions of the benchmark of HPTT (Springer, Su and Bientinesi, 2017), in row-major terms: each
/// order of axes with its three shapes.
const HPTT: [(Axes, [Axes; 3]); 19] = [
    (&[1, 0], [&[7264, 7264], &[1216, 43408], &[43408, 1216]]),
    (&[1, 0, 2], [&[384, 384, 368], &[384, 64, 2144], &[2307, 64, 368]]),
    (&[0, 2, 1], [&[355, 384, 384], &[59, 384, 2320], &[59, 2320, 384]]),
    (&[2, 1, 0], [&[384, 355, 384], &[384, 59, 2320], &[2320, 59, 384]]),
    (&[2, 1, 0, 3], [&[96, 75, 96, 80], &[96, 75, 16, 464], &[582, 75, 16, 80]]),
    (&[3, 0, 2, 1], [&[75, 96, 75, 96], &[75, 96, 12, 608], &[75, 608, 12, 96]]),
    (&[2, 0, 3, 1], [&[75, 96, 75, 96], &[75, 96, 12, 608], &[75, 608, 12, 96]]),
    (&[1, 0, 3, 2], [&[75, 75, 96, 96], &[75, 12, 96, 608], &[75, 12, 608, 96]]),
    (&[3, 2, 1, 0], [&[96, 75, 75, 96], &[96, 75, 12, 608], &[608, 75, 12, 96]]),
    (&[1, 3, 2, 0, 4], [&[48, 28, 28, 48, 32], &[48, 28, 28, 8, 176], &[298, 28, 28, 8, 32]]),
    (&[4, 0, 3, 2, 1], [&[28, 48, 28, 28, 48], &[28, 48, 28, 4, 352], &[28, 352, 28, 4, 48]]),
    (&[1, 3, 0, 4, 2], [&[28, 28, 48, 28, 48], &[28, 28, 48, 4, 352], &[28, 28, 352, 4, 48]]),
    (&[2, 0, 4, 1, 3], [&[28, 28, 28, 48, 48], &[28, 28, 4, 48, 352], &[28, 28, 4, 352, 48]]),
    (&[4, 3, 2, 1, 0], [&[48, 28, 28, 28, 48], &[48, 28, 28, 4, 352], &[352, 28, 28, 4, 48]]),
    (&[4, 1, 0, 3, 2, 5], [&[15, 15, 32, 15, 32, 16], &[15, 15, 32, 15, 10, 48], &[15, 15, 103, 15, 10, 16]]),
    (&[1, 4, 0, 5, 3, 2], [&[15, 15, 32, 15, 15, 32], &[15, 15, 32, 15, 5, 112], &[15, 15, 112, 15, 5, 32]]),
    (&[2, 0, 4, 1, 5, 3], [&[15, 15, 15, 32, 15, 32], &[15, 15, 15, 32, 5, 112], &[15, 15, 15, 112, 5, 32]]),
    (&[1, 5, 4, 0, 3, 2], [&[15, 15, 32, 15, 15, 32], &[15, 15, 32, 15, 5, 112], &[15, 15, 112, 15, 5, 32]]),
    (&[5, 4, 3, 2, 1, 0], [&[32, 15, 15, 15, 15, 32], &[32, 15, 15, 15, 5, 112], &[112, 15, 15, 15, 5, 32]]),
];

/// A dense shape cut down to `limit` elements. It keeps what decides the speed for as long as it can: the runs that are
/// contiguous before and after the permutation, and their alignment.
pub fn fitted(shape: &[usize], axes: &[usize], limit: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    while shape.iter().product::<usize>() > limit {
        let run = |at: usize| -> usize {
            let written = axes[at..].iter().map(|&axis| shape[axis]).product();
            shape[axes[at]..].iter().product::<usize>().min(written)
        };
        let outermost = (0..axes.len()).filter(|&at| shape[axes[at]] > 1).max_by_key(|&at| run(at));
        let len = &mut shape[axes[outermost.expect("it has several elements")]];
        let alignment = (1 << (len.ilog2() - 1)).min(128);
        *len = *len / (2 * alignment) * alignment + *len % alignment;
    }
    shape
}

fn entry(name: String, group: Group, is_cut: bool, task: Task) -> Entry {
    Entry { name, group, elements: task.len(), is_cut, task }
}

pub fn models(limit: usize) -> Vec<Entry> {
    let layouts = LAYOUTS.map(|(name, from, to, whole, axes, left_out)| {
        let mut view = View::dense(&fitted(whole, axes, limit));
        let is_cut = view.shape != whole;
        view.shape[axes.len() - 1] -= left_out;
        (name, is_cut, Task::Work(Work::new(Op::Cast, from, to, view.permuted(axes))))
    });
    let matrices = MATRICES.map(|(name, op, from, to, width)| {
        let whole = [TOKENS * INTERMEDIATE / width, width];
        let needs_height = matches!(op, Op::Quantize(quantizer) if quantizer.runs_down());
        let shape = fitted(&whole, if needs_height { &[1, 0] } else { &[0, 1] }, limit);
        (name, shape != whole, Task::Work(Work::new(op, from, to, View::dense(&shape))))
    });
    let steps = steps::models::ALL.map(|(name, whole, axes, step)| {
        let shape = fitted(whole, axes, limit);
        (name, shape != whole, Task::Step(step(&shape)))
    });
    let all = layouts.into_iter().chain(matrices).chain(steps);
    all.map(|(name, is_cut, task)| entry(format!("model {name}"), Group::Model, is_cut, task)).collect()
}

/// What lies between a transformer's matrix products, from a large batch down to one token. Only the large batch is
/// cut; a small one that passes the limit is left out.
pub fn layers(limit: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    for tokens in [TOKENS, 256, 16, 1] {
        let group = if tokens == TOKENS { Group::Layer } else { Group::SmallLayer };
        for (name, layer, width) in LAYERS {
            let fit = tokens.min(1 << (limit / width).max(1).ilog2());
            if fit < tokens && group == Group::SmallLayer {
                continue;
            }
            let task = match layer {
                Layer::Work(op, to) => Task::Work(Work::new(op, BF16, to, View::dense(&[fit, width]))),
                Layer::Step(step) => Task::Step(step(fit)),
            };
            entries.push(entry(format!("layer {tokens} {name}"), group, fit < tokens, task));
        }
    }
    let mut width = adamw::LIST_WIDTH;
    while width > 3 && adamw::list_sizes(width).iter().sum::<usize>() > limit {
        width /= 2;
    }
    let (name, task) = (format!("list {} adamw", adamw::LIST_TENSORS), Task::Step(adamw::of_list(width)));
    entries.push(entry(name, Group::List, width < adamw::LIST_WIDTH, task));
    entries
}

pub fn hptt(limit: usize) -> Vec<Entry> {
    let cases = HPTT.into_iter().flat_map(|(axes, shapes)| shapes.map(|shape| (axes, shape))).enumerate();
    let of_type = |dtype: DType| {
        cases.clone().map(move |(number, (axes, whole))| {
            let view = View::dense(&fitted(whole, axes, limit));
            let task = Task::Work(Work::new(Op::Cast, dtype, dtype, view.permuted(axes)));
            entry(format!("hptt {dtype} {number}"), Group::Hptt, view.shape != whole, task)
        })
    };
    of_type(F32).chain(of_type(BF16)).collect()
}
