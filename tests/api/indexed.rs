//! Indexed rows as models use them, and their refusals. The differential test has every type and layout.

use crate::common::devices;
use crate::{assert_refused, vector};
use castiron::quant::{Group, Parts, Quantized, Scheme};
use castiron::{DType, Device, Element, Expr, Pass, Program, Tensor, TensorSpec};

fn matrix<T: Element>(device: &Device, elements: &[T], columns: usize) -> Tensor<T> {
    vector(device, elements).reshape([elements.len() / columns, columns]).unwrap()
}

#[test]
fn experts_results_are_permuted_and_combined() {
    for device in devices() {
        let tokens = matrix(device, &[1.0f32, 2.0, 10.0, 20.0], 2);
        // Where each token's two copies go. The second token has one expert.
        let slots = matrix(device, &[2, 0, 1, -1], 2);
        let mut sorted = matrix(device, &[0.0f32; 6], 2);
        tokens.unsqueeze(1).unwrap().lazy().put_into(&mut sorted, 0, &slots).unwrap();
        assert_eq!(sorted.to_vec().unwrap(), [1.0, 2.0, 10.0, 20.0, 1.0, 2.0], "{device}");

        let weights = vector(device, &[0.25f32, 0.5, 2.0, 9.0]).reshape([2, 2, 1]).unwrap();
        let combined = (sorted.take(0, &slots) * &weights).sum(1).eval().unwrap();
        assert_eq!((combined.shape(), combined.to_vec().unwrap()), (&[2, 1, 2][..], vec![0.75, 1.5, 20.0, 40.0]));
    }
}

#[test]
fn a_paged_cache_takes_quantised_rows() {
    let scheme = Scheme::fp8(DType::F8E4M3, Group::Row);
    for device in devices() {
        let keys = matrix(device, &Vec::from_iter((0..96).map(|index| index as f32 - 40.5)), 32);
        let slots = vector(device, &[3i64, -1, 0]);
        let blank = Quantized::zeros(scheme, [4, 32], device).unwrap();
        let [mut elements, mut scales] = [blank.elements(), blank.scales()].map(|part| part.lazy().eval().unwrap());

        let (parts, mut pass) = (keys.lazy().encode(scheme, 2).unwrap(), Pass::new());
        pass.put(&mut elements, 0, &slots, &parts[0]);
        pass.put(&mut scales, 0, &slots, &parts[1]);
        pass.run().unwrap();

        let cache = Quantized::from_parts(scheme, Parts::new(elements, scales)).unwrap();
        let rows = keys.quantize(scheme).unwrap().dequantize::<f32>().unwrap().to_vec().unwrap();
        let want = [&rows[64..], &[0.0; 64], &rows[..32]].concat();
        assert_eq!(cache.dequantize::<f32>().unwrap().to_vec().unwrap(), want, "{device}");
    }
}

#[test]
fn indices_may_be_computed_and_checked_on_the_device() {
    for device in devices() {
        let (table, logits) = (vector(device, &[10, 20, 30]), vector(device, &[0.0f32, 0.0, 7.0]));
        assert_eq!(table.take(0, logits.lazy().argmax(0) - 1).eval().unwrap().to_vec().unwrap(), [20]);

        for (ids, is_bad) in [([2, -1], false), ([3, 0], true), ([0, -2], true)] {
            let (ids, mut rows, mut flag) = (vector(device, &ids), vector(device, &[1; 2]), vector(device, &[!is_bad]));
            let mut pass = Pass::new();
            pass.write(&mut rows, table.take(0, &ids));
            pass.write(&mut flag, ids.lazy().out_of_range(3).max(..));
            pass.run().unwrap();
            assert_eq!(flag.to_vec().unwrap(), [is_bad], "{device}");
        }
        assert_eq!(
            vector(device, &[u64::MAX, 1]).lazy().out_of_range(2).eval().unwrap().to_vec().unwrap(),
            [true, false]
        );
    }
}

#[test]
fn nothing_is_touched_where_there_are_no_rows_or_no_indices() {
    for device in devices() {
        let (mut empty, ids) = (vector::<i32>(device, &[]).reshape([0, 2]).unwrap(), vector(device, &[0, -1]));
        assert_eq!(empty.take(0, &ids).eval().unwrap().to_vec().unwrap(), [0; 4], "{device}");
        Expr::scalar(1).put_into(&mut empty, 0, &ids).unwrap();

        let (mut table, none) = (matrix(device, &[1, 2], 2), vector::<i32>(device, &[]));
        assert_eq!(table.take(0, &none).eval().unwrap().shape(), [0, 2]);
        Expr::scalar(9).put_into(&mut table, 0, &none).unwrap();
        assert_eq!(table.to_vec().unwrap(), [1, 2]);
    }
}

#[test]
fn mistakes_are_named() {
    let cpu = Device::cpu();
    let (mut table, ids) = (matrix(&cpu, &[1, 2, 3, 4], 2), vector(&cpu, &[0, 1, 0]));
    assert_refused(table.take(2, &ids).eval(), &["take", "axis 2"]);
    assert_refused((table.lazy() * 2).take(0, &ids).eval(), &["take", "tensor"]);
    assert_refused(table.take(0, vector(&cpu, &[0f32]).into_dyn().lazy()).eval(), &["take", "f32"]);
    assert_refused(matrix(&cpu, &[0; 4], 2).lazy().put_into(&mut table, 0, &ids), &["[2, 2]", "3"]);
    assert_refused(table.lazy().put(0, &ids).eval(), &["put"]);
    assert_eq!(table.to_vec().unwrap(), [1, 2, 3, 4]);
}

fn look_up_and_store() -> Program {
    let rows = Expr::<i32>::input(0).take(0, Expr::<i64>::input(1));
    Program::new([(&rows + Expr::old(0)).into_dyn(), rows.put(1, Expr::<u8>::input(2)).into_dyn()]).unwrap()
}

#[test]
fn a_program_infers_the_shape_of_its_rows() {
    let look_up = Program::new([Expr::<i32>::input(0).take(0, Expr::<i64>::input(1)).into_dyn()]).unwrap();
    let inputs = [TensorSpec::new(DType::I32, [50, 8]).unwrap(), TensorSpec::new(DType::I64, [1..=4, 3..=3]).unwrap()];
    assert_eq!(look_up.infer(&inputs).unwrap()[0].to_string(), "i32[1..=4, 3, 8] strides [24, 8, 1]");
    assert!(look_up_and_store().to_string().contains("take"));
}

#[cfg(feature = "serde")]
#[test]
fn a_stored_program_keeps_its_indices_and_old_values() {
    let text = serde_json::to_string(&look_up_and_store()).unwrap();
    assert_eq!(serde_json::from_str::<Program>(&text).unwrap(), look_up_and_store());
    let damaged = text.replace(
        r#""op":"old","dtype":"i32","args":[],"options":["0"]"#,
        r#""op":"old","dtype":"i32","args":[],"options":["7"]"#,
    );
    assert_refused(serde_json::from_str::<Program>(&damaged), &["old"]);
}
