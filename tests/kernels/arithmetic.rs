//! The short cuts in the kernels' arithmetic, and each form of the grouped loop, against the CPU's bits.

use crate::common::process::{Child, is_child};
use crate::common::{device, patterns_of, random_patterns, tensor_of, without_nan_payloads};
use crate::counts::{AS_IF_LARGE, sample};
use castiron::DType::*;
use castiron::quant::{Group, Scheme};
use castiron::{Device, Dyn, DynTensor, Expr, Mode, Overflow, Program, Result, Round, Tensor, bf16, nn};

#[track_caller]
fn assert_as_on_cpu(what: &str, inputs: &[DynTensor], work: impl Fn(&[DynTensor]) -> Result<Vec<DynTensor>>) {
    let Some(gpu) = device("cuda") else { return };
    let [got, want] = [gpu, &Device::cpu()].map(|device| {
        let results = work(&Vec::from_iter(inputs.iter().map(|input| input.to_device(device).unwrap()))).unwrap();
        Vec::from_iter(results.iter().map(|it| without_nan_payloads(it.dtype(), &patterns_of(it).unwrap())))
    });
    for (output, (got, want)) in got.iter().zip(&want).enumerate() {
        let wrong = (0..want.len()).find(|&index| got[index] != want[index]);
        assert_eq!(wrong.map(|index| (index, got[index], want[index])), None, "{what}, output {output}");
    }
}

#[test]
fn packed_operations_round_as_f32_does() {
    for dtype in [BF16, F16] {
        // Every exponent against every other, with zeros, infinities and NaN; then anything.
        let edges = Vec::from_iter((0..512).flat_map(|top| [top << 7, top << 7 | 0x55]));
        let (mut rng, len) = (fastrand::Rng::with_seed(1), edges.len());
        let inputs = [len, 1].map(|step| {
            let pairs = (0..len * len).step_by(5).map(|index| edges[index / step % len]);
            tensor_of(dtype, &Vec::from_iter(pairs.chain(random_patterns(&mut rng, dtype, 1 << 16))))
        });
        let [a, b] = [0, 1].map(|index| Expr::input_of(dtype, index));
        let program = Program::new([&a + &b, &a - &b, &a * &b, a.minimum(&b), a.maximum(&b)]).unwrap();
        assert_as_on_cpu(dtype.name(), &inputs, |inputs| program.run(inputs));
    }
}

#[test]
fn casts_to_four_bits_and_with_noise_are_exact_at_every_tie() {
    let around = |top: u64| [top << 16, top << 16 | 1, top << 16 | 0x8000, top << 16 | 0xffff];
    let inputs = [tensor_of(F32, &Vec::from_iter((0..1 << 16).flat_map(around)))];
    let (x, nearest, noisy) = (Expr::input_of(F32, 0), Mode::new().round(Round::NearestEven), Mode::stochastic(7));
    let to_four_bits = [(F4E2M1, nearest), (I4, nearest), (U4, nearest), (I4, Mode::new())];
    let to_fp8 = [
        (F8E4M3, noisy),
        (F8E5M2, noisy.offset(3)),
        (F8E4M3, noisy.overflow(Overflow::NonFinite)),
        (F8E5M2, noisy.overflow(Overflow::Saturate)),
    ];
    for casts in [to_four_bits, to_fp8] {
        let program = Program::new(casts.map(|(to, mode)| x.cast_to(to, mode))).unwrap();
        assert_as_on_cpu(&format!("{casts:?}"), &inputs, |inputs| program.run(inputs));
    }
}

/// Where only an integer is kept, the division lets tiny dividends take its short way.
#[test]
fn a_quotient_that_is_rounded_keeps_its_sign_and_its_ties() {
    let mut rng = fastrand::Rng::with_seed(2);
    let divisors = Vec::from_iter((0..4096).map(|row| f32::from_bits((row % 256) << 23 | rng.u32(..1 << 23))));
    let dividend = |index: usize| match (index / 32 / 256 % 4, rng.i8(..)) {
        (0, _) => f32::from_bits(rng.u32(..)),
        (1, _) => f32::from_bits(rng.u32(..2) << 31 | rng.u32(..1 << 26) >> rng.u32(..27)),
        (_, steps) => divisors[index / 32] * (f32::from(steps) + 0.5),
    };
    let dividends = Tensor::from_vec(Vec::from_iter((0..4096 * 32).map(dividend)), [4096, 32]).unwrap();
    let inputs = [dividends.into_dyn(), Tensor::from_vec(divisors, [4096, 1]).unwrap().into_dyn()];
    assert_as_on_cpu("quotients", &inputs, |inputs| {
        let quotients = inputs[0].lazy() / inputs[1].lazy().repeat(1);
        let (whole, fp8) = castiron::eval_all((quotients.round(), quotients.cast_to(F8E5M2, Mode::new())))?;
        Ok(vec![whole, fp8])
    });
}

#[test]
fn a_quotient_of_bf16_needs_no_correction() {
    // Every pair of significands, at ordinary sizes and at both ends of the range.
    let divisors = Vec::from_iter([0, 60, 67, 127, 186, 254].into_iter().flat_map(|it| it << 7..(it + 1) << 7));
    let dividends =
        Vec::from_iter([0, 1, 67, 127, 256 + 128, 254, 255].into_iter().flat_map(|it| it << 7..(it + 1) << 7));
    let inputs = [tensor_of(BF16, &dividends.repeat(divisors.len())), tensor_of(BF16, &divisors)];
    assert_as_on_cpu("quotients", &inputs, |inputs| {
        let (x, by) = (inputs[0].reshape([divisors.len(), dividends.len()])?, inputs[1].reshape([divisors.len(), 1])?);
        Ok(vec![(x.lazy() / by.lazy().repeat(1)).eval()?])
    });
}

/// Ordinary values, with a NaN, an infinity and a run of zeros in the first rows.
fn awkward(shape: &[usize]) -> DynTensor {
    let mut values = sample(shape, &Device::cpu()).to_vec().unwrap();
    (values[5], values[200]) = (bf16::NAN, bf16::NEG_INFINITY);
    values[256..400].fill(bf16::NEG_ZERO);
    Tensor::from_vec(values, shape).unwrap().into_dyn()
}

fn there_and_back(x: Expr<'_, Dyn>, scheme: Scheme) -> Result<Vec<DynTensor>> {
    let quantized = x.quantize(scheme)?;
    let parts = [quantized.elements().to_host()?, quantized.scales().to_host()?];
    Ok(parts.into_iter().chain([quantized.dequantize_to(BF16, Mode::new())?]).collect())
}

#[test]
fn each_form_of_the_grouped_loop_has_the_cpus_bits() {
    if !is_child() && device("cuda").is_some() {
        Child::run(&[("CASTIRON_TUNE", AS_IF_LARGE)]);
    }
    let by_128 = Scheme::fp8(F8E4M3, Group::Block(128));
    for (scheme, shape) in [
        (Scheme::NVFP4.swizzled(), [3, 2000]),
        (Scheme::MXFP8.swizzled(), [130, 96]),
        (Scheme::int_with_zero_points(U4, Group::Block(128)), [3, 1152]),
        (Scheme::MXFP8.along(0).swizzled(), [200, 72]),
        (by_128.along(0), [300, 136]),
        (Scheme::fp8(F8E4M3, Group::Row).along(0), [1100, 72]),
        (Scheme::fp8(F8E4M3, Group::Row), [3, 40_008]),
    ] {
        assert_as_on_cpu(&scheme.to_string(), &[awkward(&shape)], |x| there_and_back(x[0].lazy(), scheme));
    }
    for shape in [[9, 197], [3, 4093], [3, 4096], [3, 14_336]] {
        let inputs = [awkward(&shape), sample(&shape[1..], &Device::cpu()).into_dyn()];
        assert_as_on_cpu(&format!("norms of {shape:?}"), &inputs, |x| {
            there_and_back(nn::rms_norm(&x[0], &x[1], 1e-5), Scheme::fp8(F8E4M3, Group::Row))
        });
    }
    // Quantising keeps a long row in one piece, so that its sum goes in rounds.
    assert_as_on_cpu("softmax", &[awkward(&[2, 20_001])], |x| {
        there_and_back(nn::softmax(&x[0], 1), Scheme::fp8(F8E4M3, Group::Row))
    });
    let targets = Tensor::from_vec(vec![7i64, -1, 4095], [3, 1]).unwrap().into_dyn();
    assert_as_on_cpu("cross-entropy", &[awkward(&[3, 4096]), targets], |x| {
        Ok(vec![nn::cross_entropy(&x[0], &x[1]).eval()?.into_dyn()])
    });
    for routes in [2, 3, 11] {
        let slots =
            Tensor::from_vec(Vec::from_iter((0..4 * routes as i32).map(|index| index * 7 % 23 - 1)), [4, routes]);
        let inputs =
            [awkward(&[20, 200]), slots.unwrap().into_dyn(), sample(&[4, routes, 1], &Device::cpu()).into_dyn()];
        assert_as_on_cpu("weighted rows", &inputs, |x| Ok(vec![(x[0].take(0, &x[1]) * &x[2]).sum(1).eval()?]));
    }
    // With a buffer for each kind of reduction, these would not fit in shared memory.
    assert_as_on_cpu("tall columns", &[awkward(&[257, 8192])], |x| {
        let wide = x[0].lazy().cast_to(F64, Mode::new());
        let (sum, least, greatest) = castiron::eval_all((wide.sum(0), wide.min(0), wide.max(0)))?;
        Ok(vec![sum, least, greatest])
    });
    for rows in [2, 3] {
        assert_as_on_cpu("short columns", &[awkward(&[5, rows, 200])], |x| {
            let (sums, least) = castiron::eval_all((x[0].lazy().sum(1), x[0].lazy().min(1)))?;
            Ok(vec![sums, least])
        });
    }
}
