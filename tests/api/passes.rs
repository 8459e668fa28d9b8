//! Several destinations in one pass, parts of one tensor, and quantising into borrowed buffers.

use crate::common::devices;
use crate::{assert_refused, vector};
use castiron::quant::{Group, PartsMut, Quantized, QuantizedMut, Scheme};
use castiron::{DType, Device, Expr, F8E4M3, I4, Order, Pass, Program, Tensor, bf16};

fn ramp(device: &Device, shape: [usize; 2]) -> Tensor<bf16> {
    let values = (0..shape[0] * shape[1]).map(|index| bf16::from_f32((index * 37 % 101) as f32 / 8.0 - 6.0));
    Tensor::from_vec(values.collect(), shape).unwrap().to_device(device).unwrap()
}

fn bytes_of(q: &Quantized<'_>) -> [Vec<u8>; 2] {
    [q.elements().to_bytes().unwrap(), q.scales().to_bytes().unwrap()]
}

#[test]
fn every_expression_sees_the_old_values() {
    for device in devices() {
        let (mut a, mut b) = (vector(device, &[1, 2, 3]), vector(device, &[10, 20, 30]));
        let mut total = vector(device, &[0]);
        let mut pass = Pass::new();
        let (_, was_a) = pass.update((&mut a, &mut b), |(a, b)| (b, a));
        pass.write(&mut total, was_a.sum(0));
        pass.run().unwrap();
        let results = [a, b, total].map(|tensor| tensor.to_vec().unwrap());
        assert_eq!(results, [vec![10, 20, 30], vec![1, 2, 3], vec![6]], "{device}");
    }
}

#[test]
fn a_pass_quantises_as_the_separate_steps_do() {
    let by_rows = Scheme::fp8(DType::F8E4M3, Group::Row);
    for device in devices() {
        for scheme in [by_rows, Scheme::MXFP4.swizzled(), Scheme::NVFP4] {
            let (mut residual, update) = (ramp(device, [5, 96]), ramp(device, [1, 96]));
            let sum = (residual.lazy() + &update).eval().unwrap();
            let want = (sum.lazy() / sum.lazy().amax(1)).eval().unwrap().quantize(scheme).unwrap();

            let mut q = Quantized::zeros(scheme, [5, 96], device).unwrap();
            let mut pass = Pass::new();
            let new = pass.update(&mut residual, |old| old + &update);
            pass.quantize(&mut q, &new / new.amax(1));
            pass.run().unwrap();
            assert_eq!(residual.to_bytes(), sum.to_bytes(), "{scheme:?} on {device}");
            assert_eq!(bytes_of(&q), bytes_of(&want), "{scheme:?} on {device}");
            assert_eq!(q.dequantize::<f32>().unwrap().to_vec(), want.dequantize::<f32>().unwrap().to_vec());
        }
    }
}

#[test]
fn two_parts_of_one_arena_take_a_quantised_value() {
    for device in devices() {
        let (x, scheme) = (ramp(device, [4, 64]), Scheme::fp8(DType::F8E4M3, Group::Row));
        let mut arena = vector(device, &[7u8; 256 + 16 + 4]);
        let (elements, rest) = arena.view_mut().unwrap().split_at(0, 256).unwrap();
        let scales = rest.slice(0, ..16).unwrap().view_as(DType::F32, [4, 1]).unwrap();
        let parts = PartsMut::new(elements.view_as(DType::F8E4M3, [4, 64]).unwrap(), scales);
        x.quantize_into(&mut QuantizedMut::from_parts(scheme, parts).unwrap()).unwrap();
        let want = [bytes_of(&x.quantize(scheme).unwrap()).concat(), vec![7; 4]].concat();
        assert_eq!(arena.to_vec().unwrap(), want, "{device}");
    }
}

#[test]
fn parts_that_meet_inside_a_chunk_keep_each_other_s_results() {
    for device in devices() {
        let mut x = vector(device, &Vec::from_iter(0..40u16));
        let mut pass = Pass::new();
        let halves = x.view_mut().unwrap().slice(0, 3..35).unwrap().split_at(0, 16).unwrap();
        pass.update(halves, |(low, high)| (low + 100, high + 100));
        pass.run().unwrap();
        let want = Vec::from_iter((0..40).map(|at| if (3..35).contains(&at) { at + 100 } else { at }));
        assert_eq!(x.to_vec().unwrap(), want, "{device}");
    }
}

#[test]
fn no_view_of_a_part_reaches_the_other() {
    let mut x = Tensor::from_vec(vec![0u8; 16], [4, 4]).unwrap();
    let (mut left, mut right) = x.view_mut().unwrap().split_at(1, 2).unwrap();
    assert_refused(left.view_mut().as_strided([16], [1], 0), &["someone else's"]);
    assert_refused(left.view().as_strided([16], [1], 0), &["someone else's"]);
    assert_refused(right.view_mut().slice(0, ..1).unwrap().as_strided([4], [1], 0), &["someone else's"]);
    let row = right.view_mut().slice(0, ..1).unwrap().view_as(DType::U16, [1]).unwrap();
    assert_refused(row.as_strided([2], [1], 0), &["someone else's"]);
    assert!(left.view_mut().view_as(DType::U16, [4]).is_err());
    assert_refused(left.split_at(0, 5), &["5"]);

    let mut nibbles = Tensor::from_vec(vec![0i8; 6], [6]).unwrap().cast::<I4>().unwrap();
    assert_refused(nibbles.view_mut().unwrap().split_at(0, 3), &["share bytes"]);
    assert!(nibbles.view_mut().unwrap().split_at(0, 4).is_ok());
}

#[test]
fn a_refused_pass_writes_nothing_and_says_why() {
    for device in devices() {
        let (mut a, mut b) = (vector(device, &[1, 2]), vector(device, &[3, 4, 5]));
        let mut pass = Pass::new();
        let new = pass.update(&mut a, |old| old + 1);
        pass.write(&mut b, new);
        assert_refused(pass.run(), &["[3]", "[2]"]);

        let held = b.lazy() * 2;
        let mut pass = Pass::new();
        pass.update(&mut a, |old| old + 1);
        pass.write(&mut b, held);
        assert_refused(pass.run(), &["an expression still holds", "`update`"]);
        assert_eq!((a.to_vec().unwrap(), b.to_vec().unwrap()), (vec![1, 2], vec![3, 4, 5]));

        let mut pass = Pass::new();
        let escaped = pass.update(&mut a, |old| old + 1);
        assert_refused(escaped.eval(), &["`update`", "outside"]);
    }
}

#[test]
fn a_quantised_destination_must_have_the_result_s_shape() {
    let (device, scheme) = (Device::cpu(), Scheme::MXFP8);
    let mut q = Quantized::zeros(scheme, [4, 64], &device).unwrap();
    let mut pass = Pass::new();
    pass.quantize(&mut q, ramp(&device, [1, 64]).lazy());
    assert_refused(pass.run(), &["[4, 64]", "[1, 64]"]);
}

#[test]
fn a_program_updates_its_destinations() {
    let program = Program::new([(Expr::<i32>::old(0) * 10 + Expr::input(0)).into_dyn()]).unwrap();
    for device in devices() {
        let (step, mut x) = ([vector(device, &[5]).into_dyn()], vector(device, &[1, 2]).into_dyn());
        program.run_into(&step, &mut [x.view_mut().unwrap()]).unwrap();
        assert_eq!(x.typed::<i32>().unwrap().to_vec().unwrap(), [15, 25]);
        assert_refused(program.run(&step), &["old"]);
    }
}

#[test]
fn a_transposed_copy_is_written_beside_an_update() {
    for device in devices() {
        let mut x = ramp(device, [40, 72]);
        let want = (x.lazy() * 0.5).eval().unwrap();
        let mut narrow = want.lazy().cast::<F8E4M3>().eval_ordered(Order::ColumnMajor).unwrap();
        let narrow_bytes = narrow.to_bytes().unwrap();
        Expr::scalar(0f32).cast::<F8E4M3>().eval_into(&mut narrow.view_mut().unwrap()).unwrap();

        let mut pass = Pass::new();
        let half = pass.update(&mut x, |old| old * 0.5);
        pass.write(&mut narrow, half.cast());
        pass.run().unwrap();
        assert_eq!((x.to_bytes(), narrow.to_bytes().unwrap()), (want.to_bytes(), narrow_bytes), "{device}");
    }
}
