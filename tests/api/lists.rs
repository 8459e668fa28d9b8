//! Lists of tensors: their reductions, their edges and their refusals.

use crate::common::devices;
use crate::{assert_refused, vector};
use castiron::{Device, DynTensor, Expr, ListMut, Pass, Tensor, U4, bf16};

#[test]
fn a_list_reduces_as_a_whole() {
    for device in devices() {
        let tensors = [vector(device, &[1.0f32, -7.0]), vector(device, &[3.0; 5000]).reshape([50, 100]).unwrap()];
        let list = Expr::list(&tensors);
        let results = [list.list_sum(), list.list_max(), list.list_min(), list.list_amax()].map(Result::unwrap);
        assert!(results.iter().all(|result| result.shape().is_empty()));
        assert_eq!(results.map(|result| result.to_vec().unwrap()[0]), [14994.0, 3.0, -7.0, 7.0], "{device}");
        assert_eq!(list.argmin(..).stack().unwrap().to_vec().unwrap(), [1, 0]);
        assert_eq!(list.max(..).cast::<U4>().stack().unwrap().cast::<u8>().unwrap().to_vec().unwrap(), [1, 3]);
        assert_eq!(list.is_nan().list_max().unwrap().to_vec().unwrap(), [false]);
    }
}

#[test]
fn a_sum_of_narrow_floats_rounds_once() {
    // Each tensor's 257 would round to 256.
    let tensors = [(); 3].map(|()| vector(&Device::cpu(), &[bf16::ONE; 257]));
    assert_eq!(Expr::list(&tensors).list_sum().unwrap().to_vec().unwrap(), [bf16::from_f32(772.0)]);
}

#[test]
fn lists_and_their_tensors_may_be_empty() {
    for device in devices() {
        let mut tensors = [vector(device, &[]), vector(device, &[2, 3]), vector(device, &[4]).reshape([0; 0]).unwrap()];
        assert_eq!(Expr::list(&tensors).list_sum().unwrap().to_vec().unwrap(), [9], "{device}");
        let mut pass = Pass::new();
        pass.update(ListMut::new(&mut tensors), |old| old * 2);
        pass.run().unwrap();
        assert_eq!(tensors.map(|tensor| tensor.to_vec().unwrap()), [vec![], vec![4, 6], vec![8]]);
    }
    let none: [Tensor<f32>; 0] = [];
    assert!(Expr::list(&none).sqrt().eval_list().unwrap().is_empty());
    assert_eq!(Expr::list(&none).list_sum().unwrap().to_vec().unwrap(), [0.0]);
    assert_refused(Expr::list(&none).list_max(), &["max"]);
}

#[test]
fn a_mistake_in_any_tensor_is_named_and_nothing_is_written() {
    let cpu = Device::cpu();
    let mut weights = [vector(&cpu, &[1, 2]), vector(&cpu, &[3, 4])];
    let (steps, mut total) = ([vector(&cpu, &[1, 1]), vector(&cpu, &[1, 1, 1])], vector(&cpu, &[0]));
    for (steps, words) in [(&steps[..], ["[2]", "[3]"]), (&steps[..1], ["lengths", "[1, 2]"])] {
        let mut pass = Pass::new();
        pass.update(ListMut::new(&mut weights), |old| old - Expr::list(steps));
        assert_refused(pass.run(), &words);
    }
    let mut pass = Pass::new();
    let new = pass.update(ListMut::new(&mut weights), |old| old + 1);
    pass.write(&mut total, new.sum(..));
    assert_refused(pass.run(), &["a pass of its own"]);
    assert_eq!(weights.each_ref().map(|weight| weight.to_vec().unwrap()), [[1, 2], [3, 4]]);

    assert_refused(Expr::list(&weights).eval(), &["`eval_list`"]);
    assert_refused(Expr::list(&weights).stack(), &["[2]", "one element"]);
    assert_refused(total.lazy().eval_list(), &["no list"]);
    let mixed: [DynTensor; 2] = [total.into_dyn(), vector(&cpu, &[0u8]).into_dyn()];
    assert_refused(Expr::list(&mixed).eval_list(), &["i32", "u8"]);
    assert_refused(Expr::list(&mixed[..0]).eval_list(), &["empty"]);
}
