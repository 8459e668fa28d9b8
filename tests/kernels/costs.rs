//! The instructions and sectors that activations, norms and quantisers take for each byte that they must move.
//!
//! `CASTIRON_WORK=TEXT` picks the work whose name holds that, and prints its machine code.

use crate::counts::{AS_IF_LARGE, Counts, count, gpu, is_metered, sample};
use castiron::DType::{self, *};
use castiron::quant::{Group, Quantized, ScaleRule, Scheme};
use castiron::{Device, Dyn, Expr, Mode, Over, Pass, Result, Tensor, bf16, eval_all, nn};

/// Times the sectors, and PTX and machine instructions a byte. An H200 moves memory at full speed beside five of those.
const TARGETS: [f64; 3] = [1.7, 8.0, 5.0];

/// The work that misses a target, by the start of its name, with the sectors, PTX and machine instructions that it may take.
const MISSES: &[(&str, [f64; 3])] = &[
    // A reproducible `exp` or activation takes 16 to 20 instructions an element.
    ("gelu", [1.7, 8.0, 5.9]),
    ("SwiGLU to", [1.7, 8.0, 6.0]),
    ("softmax of logits", [2.1, 16.7, 11.1]),
    ("softmax of 4 × 4093", [1.7, 16.7, 10.1]),
    ("softmax", [1.7, 10.1, 7.2]),
    ("cross-entropy", [2.1, 21.1, 14.2]),
    // Philox takes five.
    ("stochastic rounding", [1.7, 8.0, 6.1]),
    // Before sm_100 there is no conversion to fp6 or fp4, and an element has only 2.5 bytes to pay for it.
    ("MXFP6", [1.7, 8.3, 5.2]),
    ("MXFP4 down the columns", [1.7, 8.0, 6.6]),
    ("MXFP4", [1.7, 8.0, 5.3]),
    ("NVFP4 down the columns", [1.7, 8.0, 7.4]),
    ("NVFP4", [1.7, 8.0, 6.8]),
    ("dequantising NVFP4, swizzled", [1.7, 8.0, 5.4]),
    // These divide each element.
    ("int4 with zero points", [1.7, 10.6, 7.9]),
    ("int4 down the columns", [1.7, 11.0, 7.6]),
    ("int4", [1.7, 8.6, 6.0]),
    ("u4 with given", [1.7, 8.5, 6.7]),
    // A thread has many reductions or addresses for its bytes.
    ("LayerNorm of 64 × 128", [1.7, 8.0, 5.4]),
    ("RMSNorm, ", [1.7, 9.0, 6.5]),
    ("MoE combine of 8", [1.7, 8.0, 5.6]),
    // Unaligned rows move an element at a time.
    ("LayerNorm of 4 × 4093", [1.7, 15.9, 9.2]),
    ("matrix × vector of 4 × 4093", [1.7, 15.0, 8.1]),
    ("RMSNorm of 4 × 4093", [1.7, 10.1, 5.8]),
    ("add, RMSNorm, fp8 of 4 × 4093", [1.7, 10.5, 6.4]),
    ("row sums of 4 × 4093", [1.7, 10.9, 6.2]),
    ("fp8 by row of 4 × 4093", [1.7, 9.6, 6.2]),
];

const WIDE: [usize; 2] = [128, 1024];
const TALL: [usize; 2] = [256, 1024];
const BY_128: Group = Group::Block(128);

/// Gathers what is over budget, so that one run shows all of it.
#[derive(Default)]
struct Budget {
    excesses: Vec<String>,
}

impl Budget {
    /// The work must be one launch over `len` elements, each of which needs `bytes`.
    fn check<T>(&mut self, name: &str, len: usize, bytes: f64, work: impl FnOnce() -> Result<T>) {
        self.check_beside(name, len, [bytes, 0.0], work);
    }

    /// The second of `bytes` are those that all rows share, and that a cache would serve.
    fn check_beside<T>(&mut self, name: &str, len: usize, bytes: [f64; 2], work: impl FnOnce() -> Result<T>) {
        let wanted = std::env::var("CASTIRON_WORK").ok();
        if wanted.as_ref().is_some_and(|text| !name.contains(text)) {
            return;
        }
        let (counts, [needed, shared]) = (count(work), bytes.map(|bytes| bytes * len as f64));
        let (ptx, sectors) = (counts.ptx_instructions() / needed, counts.sector_bytes() / (needed + shared));
        let machine = counts.machine_instructions().map(|instructions| instructions / needed);
        let mut line = format!("{name}: {sectors:.2} times the sectors, {ptx:.1} PTX instructions a byte");
        if let (Some(machine), [kernel]) = (machine, &counts.kernels[..]) {
            line += &format!(", {machine:.1} in machine code, {} registers", kernel.registers);
            kernel.path.iter().filter(|_| wanted.is_some()).for_each(|step| println!("    {}", step.text));
        }
        println!("{line}");
        counts.assert_no_waste(name);
        assert_eq!(counts.launches.len(), 1, "{name}");
        let most = MISSES.iter().find(|(start, _)| name.starts_with(start)).map_or(TARGETS, |&(_, most)| most);
        if [sectors, ptx, machine.unwrap_or(0.0)].into_iter().zip(most).any(|(count, most)| count > most) {
            self.excesses.push(line);
        }
    }

    /// `x` has `inputs` tensors of `bf16`. A scheme's first pass, if it has one, is left out.
    fn quantizing(&mut self, name: &str, x: &Expr<'_, bf16>, inputs: usize, scheme: Scheme, shape: [usize; 2]) {
        let (bytes, peak) = (2.0 * inputs as f64 + stored_bytes(scheme, shape), on_gpu(4.0));
        self.check(name, shape[0] * shape[1], bytes, || match scheme.needs_peak() {
            true => x.quantize_with_peak(scheme, &peak),
            false => x.quantize(scheme),
        });
    }

    fn finish(self) {
        assert!(self.excesses.is_empty(), "over budget:\n{}", self.excesses.join("\n"));
    }
}

fn on_gpu(value: f32) -> Tensor<f32> {
    Tensor::from_vec(vec![value], []).unwrap().to_device(gpu()).unwrap()
}

/// For each element, with its share of the scales.
fn stored_bytes(scheme: Scheme, shape: [usize; 2]) -> f64 {
    let (len, scales) = (shape[0] * shape[1], scheme.scale_shape(&shape).unwrap().iter().product());
    (scheme.element().bytes_for(len).unwrap() + scheme.scale_dtype().bytes_for(scales).unwrap()) as f64 / len as f64
}

/// Of rows that lie far apart.
fn indices(shape: &[usize], rows: usize) -> Tensor<i64> {
    let values = (0..shape.iter().product()).map(|index: usize| (index * 37 % rows) as i64);
    Tensor::from_vec(values.collect(), shape).unwrap().to_device(gpu()).unwrap()
}

fn fp8(group: Group) -> Scheme {
    Scheme::fp8(F8E4M3, group)
}

#[test]
fn activations() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let (mut budget, shape) = (Budget::default(), [4, 14_336]);
    let ([a, b], len) = ([(); 2].map(|()| sample(&shape, gpu())), shape[0] * shape[1]);
    let (gate, swiglu) = (a.lazy(), a.lazy().silu() * &b);
    budget.check("gelu", len, 4.0, || gate.gelu().eval());
    budget.check("GeGLU", len, 6.0, || (gate.gelu() * &b).eval());
    budget.check("GeGLU by tanh", len, 6.0, || (gate.gelu_tanh() * &b).eval());
    budget.check("SwiGLU", len, 6.0, || swiglu.eval());
    budget.check("squared relu", len, 4.0, || (gate.relu() * gate.relu()).eval());
    budget.quantizing("SwiGLU to fp8 by rows", &swiglu, 2, fp8(Group::Row), shape);
    budget.quantizing("SwiGLU to 1×128", &swiglu, 2, fp8(BY_128), shape);
    budget.quantizing("SwiGLU to MXFP8", &swiglu, 2, Scheme::MXFP8, shape);
    for to in [F8E4M3, F8E5M2] {
        budget
            .check(&format!("stochastic rounding to {to}"), len, 3.0, || gate.cast_to(to, Mode::stochastic(1)).eval());
    }
    budget.finish();
}

#[test]
fn quantizers_along_rows() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let (mut budget, tensor, len) = (Budget::default(), sample(&WIDE, gpu()), WIDE[0] * WIDE[1]);
    let x = tensor.lazy();
    for (name, scheme) in [
        ("MXFP8", Scheme::MXFP8),
        ("MXFP8, rceil, swizzled", Scheme::mx(F8E4M3, ScaleRule::Rceil).swizzled()),
        ("MXFP6", Scheme::MXFP6),
        ("MXFP4", Scheme::MXFP4),
        ("NVFP4, swizzled", Scheme::NVFP4.swizzled()),
        ("fp8 by tensor", fp8(Group::Tensor)),
        ("fp8 by row", fp8(Group::Row)),
        ("fp8 1×128", fp8(BY_128)),
        ("fp8 128×128", fp8(Group::Tile(128, 128))),
        ("fp8 1×128 by division", Scheme::fp8_by_division(F8E4M3, BY_128)),
        ("int8 by row", Scheme::int(I8, Group::Row)),
        ("int4", Scheme::int(I4, BY_128)),
        ("int4 with zero points", Scheme::int_with_zero_points(U4, BY_128)),
    ] {
        budget.quantizing(name, &x, 1, scheme, WIDE);
    }
    let (multiplier, mut peak) = (on_gpu(3.0), on_gpu(0.0));
    for (name, scheme) in [("the peak for fp8", fp8(Group::Tensor)), ("the peak for NVFP4", Scheme::NVFP4)] {
        budget.check(name, len, 2.0, || x.record_peak(scheme, &mut peak.view_mut()?));
    }
    let [mut plain, mut turned] = [WIDE, [WIDE[1], WIDE[0]]].map(|shape| filled(F8E4M3, &shape, 0.0));
    budget.check("cast and transpose", len, 4.0, || {
        x.cast_scaled_into(&multiplier, &mut peak.view_mut()?, &mut plain.view_mut()?, Some(&mut turned.view_mut()?))
    });
    for (element, scales, has_zero_points) in [(I4, F32, false), (I4, BF16, false), (U4, BF16, true)] {
        let (scheme, shape) = (Scheme::affine(element, BY_128), [WIDE[0], WIDE[1] / 128]);
        let (name, scales) = (format!("{element} with given {scales} scales"), filled(scales, &shape, 0.6));
        let zero_points = has_zero_points.then(|| filled(element, &shape, 8.0));
        budget.check(&name, len, 2.5, || x.quantize_affine(scheme, &scales, zero_points.as_ref()));
    }
    budget.finish();
}

fn filled(dtype: DType, shape: &[usize], value: f32) -> Tensor<Dyn> {
    let values = Tensor::from_vec(vec![value; shape.iter().product()], shape).unwrap();
    values.lazy().cast_to(dtype, Mode::new()).eval().unwrap().to_device(gpu()).unwrap()
}

#[test]
fn quantizers_down_columns() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let (mut budget, shape) = (Budget::default(), [256, 128]);
    let x = sample(&shape, gpu());
    for (name, scheme) in [
        ("MXFP8", Scheme::MXFP8),
        ("MXFP8, swizzled", Scheme::MXFP8.swizzled()),
        ("MXFP4", Scheme::MXFP4),
        ("NVFP4", Scheme::NVFP4),
        ("fp8 128×1", fp8(BY_128)),
        ("int4", Scheme::int(I4, BY_128)),
    ] {
        budget.quantizing(&format!("{name} down the columns"), &x.lazy(), 1, scheme.along(0), shape);
    }
    let turned = x.transpose(0, 1).unwrap();
    for (name, scheme) in [("MXFP8", Scheme::MXFP8), ("fp8 1×128", fp8(BY_128))] {
        budget.quantizing(&format!("{name} of a transpose"), &turned.lazy(), 1, scheme, [shape[1], shape[0]]);
    }
    // It is read twice.
    let tall = sample(&[4096, 64], gpu());
    budget.quantizing("fp8 by column", &tall.lazy(), 2, fp8(Group::Row).along(0), [4096, 64]);
    budget.finish();
}

#[test]
fn dequantizers() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let (mut budget, x) = (Budget::default(), sample(&TALL, &Device::cpu()));
    for (name, scheme) in [
        ("MXFP8", Scheme::MXFP8),
        ("MXFP8, swizzled", Scheme::MXFP8.swizzled()),
        ("MXFP6", Scheme::MXFP6),
        ("MXFP4", Scheme::MXFP4),
        ("NVFP4", Scheme::NVFP4),
        ("NVFP4, swizzled", Scheme::NVFP4.swizzled()),
        ("fp8 128×128", fp8(Group::Tile(128, 128))),
        ("int4", Scheme::int(I4, BY_128)),
        ("int4 with zero points", Scheme::int_with_zero_points(U4, BY_128)),
        ("MXFP8 down the columns", Scheme::MXFP8.along(0)),
        ("MXFP8 down the columns, swizzled", Scheme::MXFP8.along(0).swizzled()),
        ("fp8 128×1", fp8(BY_128).along(0)),
    ] {
        let quantized = x.quantize(scheme).unwrap().to_device(gpu()).unwrap();
        let (name, bytes) = (format!("dequantising {name}"), 2.0 + stored_bytes(scheme, TALL));
        budget.check(&name, x.len(), bytes, || quantized.dequantize::<bf16>());
    }
    budget.finish();
}

/// Norms and their kin over rows of these widths. Each is one launch, and reads a row once if it fits in registers.
fn check_rows(shapes: &[[usize; 2]]) {
    let mut budget = Budget::default();
    for &[rows, width] in shapes {
        let len = rows * width;
        let [x, mut stream, weight, bias] =
            [&[rows, width][..], &[rows, width], &[width], &[width]].map(|shape| sample(shape, gpu()));
        let normed = nn::rms_norm(&x, &weight, 1e-5);
        let mut quantized = Quantized::zeros(fp8(Group::Row), [rows, width], gpu()).unwrap();
        let mut check = |name: &str, bytes: [f64; 2], work: &mut dyn FnMut() -> Result<()>| {
            budget.check_beside(&format!("{name} of {rows} × {width}"), len, bytes, work);
        };
        check("RMSNorm", [4.0, 2.0], &mut || normed.eval().map(drop));
        check("add, RMSNorm, fp8", [7.0, 2.0], &mut || {
            let mut pass = Pass::new();
            let sum = pass.update(stream.view_mut()?, |old| old + &x);
            pass.quantize(&mut quantized, nn::rms_norm(sum, &weight, 1e-5));
            pass.run()
        });
        check("LayerNorm", [4.0, 4.0], &mut || nn::layer_norm(&x, &weight, &bias, 1e-5).eval().map(drop));
        check("softmax", [4.0, 0.0], &mut || nn::softmax(&x, 1).eval().map(drop));
        check("row sums", [2.0, 0.0], &mut || x.lazy().sum(1).eval().map(drop));
        check("matrix × vector", [2.0, 2.0], &mut || {
            (x.lazy().cast::<f32>() * weight.lazy().cast::<f32>()).sum(1).eval().map(drop)
        });
        if width.is_multiple_of(256) {
            check("RMSNorm, MXFP8", [3.0, 2.0], &mut || normed.quantize(Scheme::MXFP8).map(drop));
            check("RMSNorm, 1×128", [3.0, 2.0], &mut || normed.quantize(fp8(BY_128)).map(drop));
        } else {
            check("fp8 by row", [3.0, 0.0], &mut || x.quantize(fp8(Group::Row)).map(drop));
        }
    }
    budget.finish();
}

#[test]
fn aligned_rows() {
    if is_metered(AS_IF_LARGE) {
        check_rows(&[[64, 128], [4, 4096]]);
    }
}

#[test]
fn unaligned_rows() {
    if is_metered(AS_IF_LARGE) {
        check_rows(&[[4, 4093]]);
    }
}

/// Each stage reads the row again, so the sectors are as many times those needed.
#[test]
fn rows_of_logits() {
    if !is_metered(&format!("{AS_IF_LARGE},cuda_plenty_of_units=1")) {
        return;
    }
    let (mut budget, width) = (Budget::default(), 128_256);
    let (logits, targets) = (sample(&[1, width], gpu()), indices(&[1, 1], width));
    budget.check("softmax of logits", width, 4.0, || nn::softmax(&logits, 1).eval());
    budget.check("cross-entropy", width, 2.0, || nn::cross_entropy(&logits, &targets).eval());
    budget.finish();
}

#[test]
fn small_work_has_a_thread_for_each_chunk() {
    if !is_metered("") {
        return;
    }
    let [x, up, weight] = [&[2, 4096][..], &[2, 4096], &[4096]].map(|shape| sample(shape, gpu()));
    let swiglu = count(|| nn::swiglu(&x, &up).quantize(fp8(BY_128)));
    let norm = count(|| nn::rms_norm(&x, &weight, 1e-5).quantize(fp8(Group::Row)));
    let grids = [swiglu, norm].map(|counts| ["/grid/0", "/block/0"].map(|field| counts.total(field)));
    assert_eq!(grids, [[8.0, 128.0], [2.0, 512.0]]);
}

#[test]
fn indexed_rows() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let (mut budget, tokens, width) = (Budget::default(), 8, 4096);
    let (len, mut table) = (tokens * width, sample(&[2 * tokens, width], gpu()));
    let ([x, other], [one, two]) =
        ([(); 2].map(|()| sample(&[tokens, width], gpu())), [1, 2].map(|n| indices(&[tokens, n], 2 * tokens)));
    budget.check("embedding", len, 4.0, || table.take(0, &one).eval());
    let weights = filled(F32, &[tokens, 2, 1], 0.5).typed::<f32>().unwrap();
    budget
        .check("MoE combine", len, 6.0, || (table.take(0, &two).cast::<f32>() * &weights).sum(1).cast::<bf16>().eval());
    let (eight, weights) = (indices(&[2, 8], 2 * tokens), filled(F32, &[2, 8, 1], 0.5).typed::<f32>().unwrap());
    budget.check("MoE combine of 8", 2 * width, 18.0, || {
        (table.take(0, &eight).cast::<f32>() * &weights).sum(1).cast::<bf16>().eval()
    });
    budget.check_beside("MoE permute", len, [6.0, 2.0], || {
        x.reshape([tokens, 1, width])?.lazy().put_into(&mut table.view_mut()?, 0, &two)
    });
    let ([mut keys, mut values], multiplier) =
        ([(); 2].map(|()| filled(F8E4M3, &[2 * tokens, width], 0.0)), on_gpu(0.5));
    let slots = indices(&[tokens], 2 * tokens);
    budget.check("paged fp8 cache", len, 6.0, || {
        let mut pass = Pass::new();
        for (new, cache) in [(&x, &mut keys), (&other, &mut values)] {
            pass.put(
                cache.view_mut()?,
                0,
                &slots,
                (new.lazy().cast::<f32>() * &multiplier).cast_to(F8E4M3, Mode::new()),
            );
        }
        pass.run()
    });
    let [cos, sin] = [0.6, 0.8].map(|value| filled(F32, &[2 * tokens, 64], value).typed::<f32>().unwrap());
    let mut heads = sample(&[tokens, width / 128, 128], gpu());
    budget.check_beside("RoPE", len, [4.0, 4.0], || {
        let mut pass = Pass::new();
        pass.update(heads.view_mut()?.split_at(2, 64)?, |halves| {
            nn::rope(halves, cos.take(0, &one), sin.take(0, &one))
        });
        pass.run()
    });
    budget.finish();
}

#[test]
fn a_scheme_of_ones_own_costs_what_a_built_in_one_does() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let x = sample(&[32, 4096], gpu());
    let wide = x.lazy().cast::<f32>();
    let scales = wide.amax(Over::blocks(1, 64)).maximum(1e-12) / 448.0;
    let own = count(|| eval_all(((wide * scales.recip()).cast::<castiron::F8E4M3>(), scales)));
    let built_in = count(|| x.quantize(fp8(Group::Block(64))));
    let costs =
        |counts: &Counts| [counts.sector_bytes(), counts.ptx_instructions(), counts.machine_instructions().unwrap()];
    let (own, built_in) = (costs(&own), costs(&built_in));
    assert!(own.iter().zip(built_in).all(|(&own, built_in)| own <= 1.2 * built_in), "{own:?}, {built_in:?}");
}
