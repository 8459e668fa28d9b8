//! The rows whose speed is measured in bytes per second against a copy on the same device.

use crate::formulas::{GELU, MUL_ADD_ROW, SCALE_CLIP, SWIGLU};
use crate::quantizers::{FP8_BLOCKS, FP8_ROWS, FP8_TENSOR, FP8_TILES, INT4, MXFP4, MXFP8, NVFP4};
use crate::record::Group;
use crate::reductions::{Reduction, WIDTHS};
use crate::steps::Step;
use crate::work::{Op, View, Work};
use castiron::DType::{self, BF16, F8E4M3, F32, U8};

/// Passes the common casts to a macro. They are measured by default, through the typed slice and stream functions.
macro_rules! common_pairs {
    ($consumer:ident) => {
        $consumer! {
            f32 => castiron::bf16, castiron::bf16 => f32, f32 => castiron::f16, castiron::f16 => f32,
            f32 => castiron::F8E4M3, f32 => i8, f64 => castiron::f16, i64 => f32, u8 => f32,
            castiron::bf16 => castiron::F8E4M3, castiron::F8E4M3 => castiron::bf16, castiron::F8E5M2 => castiron::f16,
        }
    };
}
pub(crate) use common_pairs;

macro_rules! as_dtypes {
    ($($from:ty => $to:ty,)*) => {
        &[$((<$from as castiron::Element>::DTYPE, <$to as castiron::Element>::DTYPE)),*]
    };
}
const COMMON_PAIRS: &[(DType, DType)] = common_pairs!(as_dtypes);

pub struct Entry {
    pub name: String,
    pub group: Group,
    /// The size asked for, or else that of its given shape.
    pub elements: usize,
    /// It is smaller than its given shape, so no target applies.
    pub is_cut: bool,
    pub task: Task,
}

pub enum Task {
    Work(Work),
    Step(Step),
}

impl Task {
    pub fn len(&self) -> usize {
        match self {
            Self::Work(work) => work.len(),
            Self::Step(step) => step.len,
        }
    }

    pub fn bytes_moved(&self) -> usize {
        match self {
            Self::Work(work) => work.bytes_moved(),
            Self::Step(step) => step.bytes_moved,
        }
    }

    /// The room that it, or a copy of as many bytes, needs in each of a rig's buffers.
    pub fn slot_bytes(&self) -> usize {
        let copied = (self.bytes_moved() / 2).next_multiple_of(256);
        if let Self::Work(work) = self { work.operand_bytes().max(copied) } else { copied }
    }
}

/// The rows of about `len` elements, a power of two.
pub fn entries(len: usize, all_pairs: bool) -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut add = |group, label: &str, op, from: DType, to: DType, view: &View| {
        let name = match group {
            Group::Quantize | Group::Reduce => label.into(),
            _ if from == to && group != Group::OtherPair => format!("{label} {from}"),
            _ => format!("{label} {from} to {to}"),
        };
        let task = Task::Work(Work::new(op, from, to, view.clone()));
        entries.push(Entry { name, group, elements: len, is_cut: false, task });
    };

    let flat = View::dense(&[len]);
    for &(from, to) in COMMON_PAIRS {
        add(Group::Cast, "cast", Op::Cast, from, to, &flat);
    }
    for dtype in [F32, BF16] {
        add(Group::Clip, "clip", Op::Clip, dtype, dtype, &flat);
    }
    for (from, to) in [(F32, BF16), (U8, F32)] {
        add(Group::Misaligned, "misaligned", Op::Cast, from, to, &View { offset: 1, ..flat.clone() });
    }
    add(Group::Allocating, "allocating", Op::CastToNew, F32, BF16, &flat);

    let rows = 1 << (len.ilog2() / 2);
    let matrix = View::dense(&[rows, len / rows]);
    for (from, to) in [(F32, F32), (F32, BF16), (BF16, BF16), (U8, U8)] {
        add(Group::Layout, "transpose", Op::Cast, from, to, &matrix.permuted(&[1, 0]));
    }
    add(
        Group::Layout,
        "odd transpose",
        Op::Cast,
        F32,
        F32,
        &View::dense(&[rows - 3, len / rows + 1]).permuted(&[1, 0]),
    );
    // Height and width act as one axis.
    let batch = |channels: usize| {
        let pixels = (len / channels).min(224 * 224);
        [len / (channels * pixels), channels, pixels]
    };
    add(Group::Layout, "nchw-nhwc c3", Op::Cast, U8, F32, &View::dense(&batch(3)).permuted(&[0, 2, 1]));
    let [images, channels, pixels] = batch(3);
    add(
        Group::Layout,
        "nhwc-nchw c3",
        Op::Cast,
        U8,
        F32,
        &View::dense(&[images, pixels, channels]).permuted(&[0, 2, 1]),
    );
    add(Group::Layout, "nchw-nhwc c64", Op::Cast, BF16, BF16, &View::dense(&batch(64)).permuted(&[0, 2, 1]));
    add(Group::Layout, "row slice", Op::Cast, BF16, BF16, &View { strides: vec![2 * len / rows, 1], ..matrix.clone() });

    add(Group::Fused, "fused scale-clip", Op::Formula(SCALE_CLIP), F32, F8E4M3, &flat);
    add(Group::Fused, "fused gelu", Op::Formula(GELU), F32, F32, &flat);
    add(Group::Fused, "fused a*b+row", Op::Formula(MUL_ADD_ROW), BF16, BF16, &matrix);
    add(Group::Fused, "fused silu(a)*b", Op::Formula(SWIGLU), BF16, BF16, &flat);

    let quantizers = [
        ("mxfp8", MXFP8),
        ("mxfp4", MXFP4),
        ("nvfp4", NVFP4),
        ("fp8 1x128", FP8_BLOCKS),
        ("fp8 128x128", FP8_TILES),
        ("fp8 row", FP8_ROWS),
        ("fp8 tensor", FP8_TENSOR),
    ];
    for (label, quantizer) in quantizers {
        let label = format!("quantize bf16 to {label}");
        add(Group::Quantize, &label, Op::Quantize(quantizer), BF16, quantizer.element(), &matrix);
    }
    let transposed = matrix.permuted(&[1, 0]);
    add(Group::Quantize, "quantize bf16^T to fp8 row", Op::Quantize(FP8_ROWS), BF16, F8E4M3, &transposed);
    let down = [("mxfp8 columns", MXFP8.down_the_columns()), ("fp8 128x1", FP8_BLOCKS.down_the_columns())];
    for (label, quantizer) in quantizers.into_iter().chain([("int4", INT4)]).chain(down) {
        add(Group::Quantize, &format!("dequantize {label} to bf16"), Op::Dequantize(quantizer), BF16, BF16, &matrix);
    }

    let widths = WIDTHS.into_iter().filter(|&width| width <= 2 * len);
    let of_matrices = Reduction::OF_MATRICES.into_iter().flat_map(|how| widths.clone().map(move |width| (how, width)));
    for (how, width) in of_matrices.chain([(Reduction::TensorNorm, len.min(4096))]) {
        let (label, view) = (format!("reduce {} {width}", how.name()), View::dense(&[(len / width).max(1), width]));
        add(Group::Reduce, &label, Op::Reduce(how), BF16, how.result_dtype(), &view);
    }

    for &from in DType::ALL {
        for &to in DType::ALL.iter().filter(|&&to| all_pairs && !COMMON_PAIRS.contains(&(from, to))) {
            add(Group::OtherPair, "cast", Op::Cast, from, to, &flat);
        }
    }
    entries
}
