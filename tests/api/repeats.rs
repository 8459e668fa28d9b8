//! A call that comes again may skip lowering, planning and compiling, but gives what a first call would.

use crate::common::devices;
use crate::{assert_refused, vector};
use castiron::quant::{Group, Scheme};
use castiron::{DType, Expr, Pass, Program, Tensor, eval_all};
use std::slice::from_ref;

#[test]
fn an_expression_that_comes_again_has_its_own_scalars_layouts_and_checks() {
    for device in devices() {
        let x = vector(device, &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]).reshape([2, 3]).unwrap();
        let mut y = vector(device, &[0f32; 4]).reshape([2, 2]).unwrap();
        let mut written = |value: Expr<'_, f32>| value.eval_into(&mut y.view_mut()?).and_then(|()| y.to_vec());
        let [left, right] = [0..2, 1..3].map(|columns| x.slice(1, columns).unwrap());
        for source in [&left, &right, &left.transpose(0, 1).unwrap(), &left] {
            let own = source.to_vec().unwrap();
            for number in [2.0f32, 3.0] {
                let scaled: Vec<_> = own.iter().map(|value| value * number).collect();
                assert_eq!(written(source.lazy() * number).unwrap(), scaled);
                let means = [0, 0, 2, 2].map(|row| (own[row] + own[row + 1]) / 2.0 + number);
                assert_eq!(written(source.lazy().mean(1) + number).unwrap(), means);
            }
        }
        assert_eq!(written(left.lazy().clip(Expr::scalar(2.0), None)).unwrap(), [2.0, 2.0, 4.0, 5.0]);
        assert_refused(written(left.lazy().clip(Expr::scalar(f32::NAN), None)), &["NaN"]);
        for number in [f32::NAN, 1.0, f32::NAN] {
            assert_eq!(written(left.lazy() * number).unwrap()[0].is_nan(), number.is_nan());
        }
        if !device.is_cpu() {
            assert_refused(written(x.to_host().unwrap().slice(1, ..2).unwrap().lazy() * 2.0), &["is on cpu"]);
        }
    }
}

#[test]
fn new_results_have_their_own_values_layouts_and_memory() {
    for device in devices() {
        let x = vector(device, &[1f32, 2.0, 3.0, 4.0]).reshape([2, 2]).unwrap();
        let sources = [x.clone(), x.transpose(0, 1).unwrap(), x.clone()];
        let results: Vec<_> = (1u8..)
            .zip(&sources)
            .map(|(number, x)| {
                let scaled = x.lazy() * f32::from(number);
                (scaled.eval().unwrap(), eval_all((scaled.sum(1), -&scaled)).unwrap())
            })
            .collect();
        let expected = [[1.0, 2.0, 3.0, 4.0], [2.0, 6.0, 4.0, 8.0], [3.0, 6.0, 9.0, 12.0]];
        for (((scaled, (sums, negated)), source), expected) in results.iter().zip(&sources).zip(expected) {
            assert_eq!((scaled.to_vec().unwrap(), scaled.strides()), (expected.to_vec(), source.strides()));
            assert_eq!(sums.to_vec().unwrap(), [expected[0] + expected[1], expected[2] + expected[3]]);
            assert_eq!(negated.to_vec().unwrap(), expected.map(|value| -value));
        }
    }
}

/// The CPU folds such a value into its loops.
#[test]
fn a_tensor_of_one_element_is_read_again() {
    for device in devices() {
        let x = vector(device, &[1f32, 2.0]);
        for number in [2.0f32, 3.0, 2.0] {
            let factor = vector(device, &[number]);
            let value = (x.lazy() * factor.lazy() + x.lazy()) * factor.lazy();
            let unit = (number + 1.0) * number;
            assert_eq!(value.eval().unwrap().to_vec().unwrap(), [unit, 2.0 * unit]);
            assert_eq!(value.sum(0).eval().unwrap().to_vec().unwrap(), [3.0 * unit]);
        }
    }
}

#[test]
fn a_program_checks_its_operands_each_time() {
    let program = Program::new([(Expr::<f32>::input(0) + 1.0f32).into_dyn()]).unwrap();
    let tensor = |value: f32| Tensor::from_vec(vec![value], [1]).unwrap().into_dyn();
    let (x, mut y, mut z) = (tensor(1.0), tensor(0.0), tensor(0.0));
    for _ in 0..2 {
        program.run_into(from_ref(&x), &mut [y.view_mut().unwrap()]).unwrap();
        assert_eq!(y.to_bytes().unwrap(), 2f32.to_ne_bytes());
        assert_eq!(program.run(from_ref(&y)).unwrap()[0].to_bytes().unwrap(), 3f32.to_ne_bytes());
        assert_refused(program.run_into(from_ref(&x), &mut []), &["the outputs"]);
        let mut both = [y.view_mut().unwrap(), z.view_mut().unwrap()];
        assert_refused(program.run_into(from_ref(&x), &mut both), &["the outputs"]);
        assert_refused(program.run(&[x.clone(), x.clone()]), &["the inputs"]);
    }
}

#[test]
fn programs_that_differ_only_in_scalars_each_use_their_own() {
    let x = Tensor::from_vec(vec![1f32, 2.0], [2]).unwrap().into_dyn();
    for [factor, offset] in [[2f32, 5.0], [5.0, 2.0], [3.0, 3.0], [2.0, 5.0]] {
        let program = Program::new([(Expr::<f32>::input(0) * factor + offset).mean(0).into_dyn()]).unwrap();
        let mean = program.run(from_ref(&x)).unwrap().remove(0);
        assert_eq!(mean.to_bytes().unwrap(), (1.5 * factor + offset).to_ne_bytes());
    }
}

#[test]
fn a_pass_never_broadcasts_what_it_quantises() {
    let x = Tensor::from_vec(vec![448f32, 1.0, 2.0, 896.0], [2, 2]).unwrap();
    let mut quantized = x.quantize(Scheme::fp8(DType::F8E4M3, Group::Row)).unwrap();
    let mut run = |source: &Tensor<f32>| {
        let mut pass = Pass::new();
        pass.quantize(&mut quantized, source.lazy());
        pass.run().and_then(|()| quantized.dequantize::<f32>()?.to_vec())
    };
    for source in [&x, &(x.lazy() * 2.0f32).eval().unwrap()] {
        assert_eq!(run(source).unwrap(), source.to_vec().unwrap());
        assert_refused(run(&source.slice(0, ..1).unwrap()), &["the result has shape [1, 2]"]);
    }
}
