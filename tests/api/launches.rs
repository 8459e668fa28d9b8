//! A bound program gives what a plain run does, and refuses what it was not bound for.

use crate::common::{devices, patterns_of, random_patterns, tensor_of, without_nan_payloads};
use crate::{assert_refused, has_exact_arithmetic, vector};
use castiron::quant::{Parts, Scheme};
use castiron::traits::{Destination, Source};
use castiron::{
    DType, Device, Dyn, DynTensor, Error, Expr, I4, Launch, Mode, Number, Order, Program, TensorSpec, bf16,
};
use castiron::{Pass, Tensor};
use std::ops::RangeInclusive;

fn spec<const N: usize>(dtype: DType, dims: [RangeInclusive<usize>; N]) -> TensorSpec {
    TensorSpec::new(dtype, dims).unwrap()
}

/// An operand's type, shape and strides.
type Arrangement = (DType, Vec<usize>, Vec<isize>);

fn rows(dtype: DType, rows: usize, columns: usize) -> Arrangement {
    (dtype, vec![rows, columns], vec![columns as isize, 1])
}

/// Runs the launch, and the program on the CPU, on operands that start `skip` elements into random buffers. All of each
/// destination's buffer must agree.
#[track_caller]
fn assert_runs_alike(launch: &mut Launch, program: &Program, operands: &[Arrangement], skip: usize) {
    let (mut rng, inputs) = (fastrand::Rng::with_seed(skip as u64), program.input_dtypes().len());
    let reach = |(_, shape, strides): &Arrangement, sign: isize| -> usize {
        shape.iter().zip(strides).map(|(len, stride)| len.saturating_sub(1) * (sign * stride).max(0) as usize).sum()
    };
    let buffer = |operand: &Arrangement| {
        let (dtype, len) = (operand.0, skip + reach(operand, -1) + reach(operand, 1) + 9);
        let small = |rng: &mut fastrand::Rng| Number::from(rng.f32() * 8.0 - 4.0).to_bits(dtype, Mode::new());
        let patterns = match dtype.is_float() {
            true => (0..len).map(|_| small(&mut rng)).collect(),
            false => random_patterns(&mut rng, dtype, len),
        };
        tensor_of(dtype, &patterns)
    };
    let on_host: Vec<_> = operands.iter().map(buffer).collect();
    // A first run plans its case the long way, so only the second can take the short one.
    let results = [true, true, false].map(|is_bound| {
        let launch = is_bound.then_some(&mut *launch);
        let device = launch.as_ref().map_or_else(Device::cpu, |launch| launch.device().clone());
        let copy = |tensor: &DynTensor| tensor.lazy().eval_on(&device, Order::Keep).unwrap();
        let mut buffers: Vec<_> = on_host.iter().map(copy).collect();
        let (sources, targets) = buffers.split_at_mut(inputs);
        let sources: Vec<_> = (sources.iter().zip(operands))
            .map(|(buffer, at)| buffer.as_strided(&at.1, &at.2, skip + reach(at, -1)).unwrap())
            .collect();
        let mut views: Vec<_> = (targets.iter_mut().zip(&operands[inputs..]))
            .map(|(buffer, at)| buffer.view_mut().unwrap().as_strided(&at.1, &at.2, skip + reach(at, -1)).unwrap())
            .collect();
        match launch {
            Some(launch) => {
                let sources: Vec<_> = sources.iter().map(|view| view as &dyn Source).collect();
                launch.run(&sources, &mut views.iter_mut().map(|view| view as &mut dyn Destination).collect::<Vec<_>>())
            }
            None => program.run_into(&sources, &mut views),
        }
        .unwrap();
        drop(views);
        let patterns = |buffer: &DynTensor| without_nan_payloads(buffer.dtype(), &patterns_of(buffer).unwrap());
        targets.iter().map(patterns).collect::<Vec<_>>()
    });
    assert!(results[0] == results[2] && results[1] == results[2], "{operands:?}, {skip} elements in");
}

fn exact_devices() -> impl Iterator<Item = &'static Device> {
    devices().iter().filter(|device| has_exact_arithmetic(device))
}

#[test]
fn a_norm_runs_at_every_batch_size_and_alignment() {
    let (x, weight) = (Expr::<bf16>::input(0).cast::<f32>(), Expr::<f32>::input(1));
    let scale = ((&x * &x).mean(1) + 1e-5).rsqrt();
    let program = Program::new([(x * &scale * weight).cast::<bf16>().into_dyn(), scale.into_dyn()]).unwrap();
    let inputs = [spec(DType::BF16, [0..=40, 96..=96]), spec(DType::F32, [96..=96])];
    let outputs = [spec(DType::BF16, [0..=40, 96..=96]), spec(DType::F32, [0..=40, 1..=1])];
    for device in exact_devices() {
        let mut launch = program.bind(device, &inputs, &outputs).unwrap();
        for (batch, skip) in [(40, 0), (1, 0), (0, 0), (17, 0), (17, 64), (17, 8), (17, 3), (40, 67), (17, 0)] {
            let operands = [
                rows(DType::BF16, batch, 96),
                (DType::F32, vec![96], vec![1]),
                rows(DType::BF16, batch, 96),
                rows(DType::F32, batch, 1),
            ];
            assert_runs_alike(&mut launch, &program, &operands, skip);
        }
    }
}

#[test]
fn several_passes_share_the_workspace_and_count_the_batch_that_runs() {
    let x = Expr::<f32>::input(0);
    let program = Program::new([(&x - x.mean(0) * x.sum(1)).into_dyn()]).unwrap();
    let specs = [spec(DType::F32, [1..=9, 20..=20])];
    for device in exact_devices() {
        let mut launch = program.bind(device, &specs, &specs).unwrap();
        for batch in [9, 2, 1, 7] {
            assert_runs_alike(&mut launch, &program, &[rows(DType::F32, batch, 20), rows(DType::F32, batch, 20)], 0);
        }
    }
}

#[test]
fn a_range_too_long_to_plan_in_advance_still_runs() {
    let program = Program::new([Expr::<f32>::input(0).sum(..).into_dyn()]).unwrap();
    let (inputs, outputs) = ([spec(DType::F32, [20_000..=70_000])], [spec(DType::F32, [1..=1])]);
    for device in exact_devices() {
        let mut launch = program.bind(device, &inputs, &outputs).unwrap();
        for len in [70_000, 20_001, 65_537] {
            let operands = [(DType::F32, vec![len], vec![1]), (DType::F32, vec![1], vec![1])];
            assert_runs_alike(&mut launch, &program, &operands, 0);
        }
    }
}

#[test]
fn strides_gaps_and_half_bytes_are_kept() {
    let program = Program::new([Expr::<i16>::input(0).cast::<I4>().into_dyn()]).unwrap();
    let flipped = spec(DType::I16, [1..=6, 37..=37]).with_strides([-40, 1]).unwrap();
    let padded = spec(DType::I4, [1..=6, 37..=37]).with_strides([41, 1]).unwrap();
    let turned = spec(DType::I4, [1..=6, 37..=37]).with_order(Order::ColumnMajor).unwrap();
    for device in devices() {
        let mut launches = [&padded, &turned]
            .map(|output| program.bind(device, std::slice::from_ref(&flipped), std::slice::from_ref(output)).unwrap());
        for (batch, skip) in [(6, 0), (5, 1), (1, 1), (5, 257), (5, 2)] {
            for (launch, strides) in launches.iter_mut().zip([vec![41, 1], vec![1, batch as isize]]) {
                let operands = [(DType::I16, vec![batch, 37], vec![-40, 1]), (DType::I4, vec![batch, 37], strides)];
                assert_runs_alike(launch, &program, &operands, skip);
            }
        }
    }
}

#[test]
fn a_pass_updates_in_place_and_quantises_at_every_batch_size() {
    let mut rng = fastrand::Rng::with_seed(3);
    let values: Vec<f32> = (0..2 * 130 * 32).map(|_| rng.f32() * 9.0 - 4.0).collect();
    let [residual, update] =
        [0, 1].map(|half| Tensor::from_vec(values[half * 130 * 32..][..130 * 32].to_vec(), [130, 32]).unwrap());
    let batched = |spec: TensorSpec| spec.with_dim(0, 1..=130).unwrap();
    for (device, scheme) in
        exact_devices().flat_map(|device| [(device, Scheme::NVFP4), (device, Scheme::MXFP8.swizzled())])
    {
        let copy = |tensor: &Tensor<f32>| tensor.lazy().eval_on(device, Order::Keep).unwrap();
        let (mut own, added, mut quantized) = (copy(&residual), copy(&update), copy(&update).quantize(scheme).unwrap());
        let mut outputs = vec![batched(own.spec()), batched(quantized.elements().spec()), quantized.scales().spec()];
        if let Some(tensor_scale) = quantized.tensor_scale() {
            outputs[2] = batched(outputs[2].clone());
            outputs.push(tensor_scale.spec());
        }
        let mut pass = Pass::new();
        let sum = pass.update(&mut own, |old| old + &added);
        pass.quantize(&mut quantized, sum);
        let mut launch = pass.bind(&outputs[..1], &outputs).unwrap();

        let Parts { mut elements, mut scales, mut tensor_scale, .. } = quantized.into_parts();
        for batch in [130, 3] {
            let mut own = copy(&residual.slice(0, ..batch).unwrap());
            let scale_rows = if tensor_scale.is_some() { batch } else { 2 };
            let mut parts = [(&mut elements, batch), (&mut scales, scale_rows)]
                .map(|(part, rows)| part.view_mut().unwrap().slice(0, ..rows).unwrap());
            let mut destinations: Vec<&mut dyn Destination> = vec![&mut own];
            destinations.extend(parts.iter_mut().map(|part| part as &mut dyn Destination));
            destinations.extend(tensor_scale.iter_mut().map(|part| part as &mut dyn Destination));
            launch.run(&[&added.slice(0, ..batch).unwrap()], &mut destinations).unwrap();

            let sum = (residual.lazy() + &update).eval().unwrap().slice(0, ..batch).unwrap();
            let want = sum.quantize(scheme).unwrap();
            let [got_elements, got_scales] = parts.map(|part| part.view().to_bytes().unwrap());
            let mut padded_scales = want.scales().to_bytes().unwrap();
            padded_scales.resize(got_scales.len(), 0);
            assert_eq!(own.to_vec().unwrap(), sum.to_vec().unwrap());
            assert_eq!((got_elements, got_scales), (want.elements().to_bytes().unwrap(), padded_scales), "{scheme}");
            assert_eq!(tensor_scale.as_ref().map(Tensor::to_vec), want.tensor_scale().map(Tensor::to_vec));
        }
    }
}

#[test]
fn a_pass_reads_swizzled_scales_and_puts_rows() {
    for device in exact_devices() {
        let rows =
            vector(device, &(0..96).map(|at| (at / 32 + 1) as f32).collect::<Vec<_>>()).reshape([3, 32]).unwrap();
        let (weights, mut cache) =
            (rows.quantize(Scheme::MXFP8.swizzled()).unwrap(), vector(device, &[0f32; 160]).reshape([5, 32]).unwrap());
        let [first, slots] = [[0, 1, 2], [4, -1, 0]].map(|slots| vector(device, &slots));
        let (inputs, outputs) = ([weights.elements().spec(), weights.scales().spec(), first.spec()], [cache.spec()]);
        let mut bind = |inputs: &[TensorSpec]| {
            let mut pass = Pass::new();
            pass.put(&mut cache, 0, &first, weights.lazy());
            pass.bind(inputs, &outputs)
        };
        assert_refused(
            bind(&[2, 1, 0].map(|index| inputs[index].clone())),
            &["the pass's own input 0 has the type f8e4m3"],
        );
        assert_refused(bind(&inputs[..2]), &["[3, 1] inputs and outputs", "[2, 1]"]);
        bind(&inputs).unwrap().run(&[weights.elements(), weights.scales(), &slots], &mut [&mut cache]).unwrap();
        assert_eq!(cache.slice(1, 7..8).unwrap().to_vec().unwrap(), [3.0, 0.0, 0.0, 0.0, 1.0]);
    }
}

#[test]
fn narrow_outputs_may_run_in_different_orders() {
    let x = Expr::<u8>::input(0);
    let program = Program::new([x.cast::<I4>().into_dyn(), x.into_dyn()]).unwrap();
    let turned = |dtype| (dtype, vec![5, 7], vec![1, 5]);
    let specs = [DType::U8, DType::I4, DType::U8].map(|dtype| spec(dtype, [5..=5, 7..=7]));
    let outputs = [specs[1].clone(), specs[2].clone().with_order(Order::ColumnMajor).unwrap()];
    for device in devices() {
        let mut launch = program.bind(device, &specs[..1], &outputs).unwrap();
        assert_runs_alike(&mut launch, &program, &[rows(DType::U8, 5, 7), rows(DType::I4, 5, 7), turned(DType::U8)], 0);
    }
}

#[test]
fn axes_with_one_range_may_still_differ() {
    let program = Program::new([(Expr::<i32>::input(0) + Expr::<i32>::input(1)).into_dyn()]).unwrap();
    let specs = vec![spec(DType::I32, [1..=5, 8..=8]); 3];
    for device in devices() {
        let mut launch = program.bind(device, &specs[..2], &specs[2..]).unwrap();
        assert_runs_alike(&mut launch, &program, &[4, 1, 4].map(|batch| rows(DType::I32, batch, 8)), 0);
        let [a, b, mut c] = [4, 3, 4].map(|batch| vector(device, &vec![7; 8 * batch]).reshape([batch, 8]).unwrap());
        assert_refused(launch.run(&[&a, &b], &mut [&mut c]), &["[4, 8], [3, 8]", "do not broadcast"]);
    }
}

#[test]
fn a_new_scalar_is_held_as_the_expression_would_hold_it() {
    let with = |[gain, max, limit, seed]: [Number; 4]| {
        let x = Expr::<bf16>::input(0).into_dyn();
        let kept = (&x * gain).clip(Number::from(-8), max);
        let noisy = Expr::<f32>::input(1).cast_with::<bf16>(Mode::stochastic(seed.to_bits(DType::U64, Mode::new())));
        Program::new([kept, x.lt(limit).into_dyn(), noisy.into_dyn()]).unwrap()
    };
    let numbers = |texts: [&str; 4]| texts.map(|text| text.parse::<Number>().unwrap());
    let operands = [DType::BF16, DType::F32, DType::BF16, DType::Bool, DType::BF16].map(|dtype| rows(dtype, 3, 99));
    let specs = operands.clone().map(|(dtype, ..)| spec(dtype, [3..=3, 99..=99]));
    for device in exact_devices() {
        let bound = with(numbers(["1", "1", "1", "1"])).bind(device, &specs[..2], &specs[2..]);
        let Some(mut launch) = crate::unless_unsupported(device, bound) else { continue };
        for values in [["0.1", "0.299", "0.1", "18446744073709551615"], ["-3", "1e99", "1e-60", "5"]].map(numbers) {
            [0, 2, 3, 4].into_iter().zip(values).for_each(|(index, value)| launch.set_scalar(index, value).unwrap());
            assert_runs_alike(&mut launch, &with(values), &operands, 0);
        }
        assert!(matches!(launch.set_scalar(2, f32::NAN), Err(Error::NanBound { side: "max", .. })));
        assert_refused(launch.set_scalar(4, 0.5), &["0.5 is not a value of u64"]);
        assert_refused(launch.set_scalar(6, 0), &["scalar 6", "has 6"]);
    }
    let narrow = Program::new([(Expr::<bf16>::input(0) * bf16::ONE).into_dyn()]).unwrap();
    let mut launch = narrow.bind(&Device::cpu(), &specs[..1], &specs[..1]).unwrap();
    assert_eq!(launch.set_scalar(0, 0.5), Ok(()));
    assert_refused(launch.set_scalar(0, 0.1), &["0.1 is not a value of bf16", "write an f32"]);
}

#[test]
fn a_refusal_says_what_differs_and_writes_nothing() {
    let program = Program::new([Expr::<i32>::input(0).into_dyn()]).unwrap();
    let specs = [spec(DType::I32, [1..=3, 2..=2])];
    for device in devices() {
        let mut launch = program.bind(device, &specs, &specs).unwrap();
        let matrix =
            |rows: usize, columns: usize| vector(device, &vec![1; rows * columns]).reshape([rows, columns]).unwrap();
        let mut out = vector(device, &[5; 4]).reshape([2, 2]).unwrap();
        let wrong: [(DynTensor, &str); 5] = [
            (matrix(2, 2).cast::<u32>().unwrap().into_dyn(), "the type u32"),
            (matrix(4, 2).into_dyn(), "[4, 2], whose axis 0 is not 1..=3"),
            (matrix(2, 1).into_dyn(), "whose axis 1 is not 2"),
            (vector(device, &[1; 4]).into_dyn(), "of rank 1"),
            (matrix(2, 2).transpose(0, 1).unwrap().into_dyn(), "strides [1, 2] at the shape [2, 2], not [2, 1]"),
        ];
        for (input, words) in wrong {
            let result = launch.run(&[&input], &mut [&mut out]);
            assert!(matches!(result, Err(Error::NotAsBound { .. })));
            assert_refused(result, &["input 0 has", words, "bound for i32[1..=3, 2] strides [2, 1]"]);
        }
        assert_refused(launch.run(&[], &mut [&mut out]), &["0 inputs and 1 outputs", "1 inputs and 1 outputs"]);
        assert_refused(launch.run(&[&out.clone()], &mut [&mut out]), &["cannot write to the tensor"]);
        if !device.is_cpu() {
            let elsewhere = vector(&Device::cpu(), &[1; 4]).reshape([2, 2]).unwrap();
            assert_refused(launch.run(&[&elsewhere], &mut [&mut out]), &["is on cpu"]);
            assert_refused(launch.run_on(&Device::cpu(), &[&matrix(2, 2)], &mut [&mut out]), &["runs on cpu"]);
        }
        assert_eq!(out.to_vec().unwrap(), [5; 4]);
    }
}

#[test]
fn binding_refuses_what_could_never_run() {
    let (program, cpu) = (Program::new([Expr::<Dyn>::input_of(DType::I32, 0)]).unwrap(), Device::cpu());
    let [short, long] = [3, 4].map(|len| [spec(DType::I32, [2..=len])]);
    assert_refused(program.bind(&cpu, &long, &short), &["the result has shape [4]"]);
    assert_refused(program.bind(&cpu, &[], &short), &["the inputs", "(i32)"]);
    assert_refused(program.bind(&cpu, &short, &[]), &["the outputs", "(i32)"]);
    assert_refused(program.bind(&cpu, &short, &[short[0].clone().with_strides([0]).unwrap()]), &["overlap"]);
}
