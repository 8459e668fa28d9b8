//! Reductions: their values written out, how programs are cut into passes, and what is refused.

use crate::common::{devices, patterns_of};
use crate::{assert_refused, has_exact_arithmetic, vector};
use castiron::{DType, Device, Expr, I4, Order, Over, Program, Tensor, TensorSpec, bf16, eval_all, f16, traits::Kind};

/// Small whole numbers, whose sums are exact.
fn counting(shape: &[usize], device: &Device) -> Tensor<f32> {
    let values = (0..shape.iter().product()).map(|index: usize| (index * 7 % 11) as f32 - 3.0).collect();
    Tensor::from_vec(values, shape).unwrap().to_device(device).unwrap()
}

fn values<T: castiron::Element>(expr: Expr<'_, T>) -> Vec<T> {
    expr.eval().unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_same<T: Kind>(fused: Expr<'_, T>, stepwise: Expr<'_, T>) {
    let [got, want] = [&fused, &stepwise].map(|expr| expr.eval().unwrap());
    assert_eq!(got.shape(), want.shape(), "{fused:?}");
    assert!(patterns_of(&got).unwrap() == patterns_of(&want).unwrap(), "on {}: {fused:?}", got.device());
}

fn stored<T: Kind>(expr: Expr<'_, T>) -> Expr<'static, T> {
    expr.eval().unwrap().lazy()
}

#[test]
fn a_sum_is_the_fixed_tree() {
    for device in devices().iter().filter(|device| has_exact_arithmetic(device)) {
        // From the left this is 1, and with the halves paired up it is 3.
        assert_eq!(values(vector(device, &[1e8f32, 1.0, -1e8, 1.0, 0.5]).lazy().sum(0)), [0.5]);
        assert_eq!(values(vector(device, &[-0.0f32; 3]).lazy().sum(0))[0].to_bits(), 1 << 31);
        let ones = vector(device, &[bf16::ONE; 1001]).lazy();
        assert_eq!(values(ones.sum(0)), [bf16::from_f32(1000.0)]);
        assert_eq!(values(vector(device, &[f16::MAX; 4]).lazy().mean(0)), [f16::MAX]);
        assert_eq!(values(vector(device, &[100i8; 3]).lazy().sum(0)), [44]);
    }
}

#[test]
fn extremes_and_their_indices() {
    for device in devices() {
        let x =
            vector(device, &[-0.0f32, 0.0, -5.0, 0.0, 2.0, f32::NAN, 9.0, f32::NAN]).reshape([2, 4]).unwrap().lazy();
        let (max, amax, argmax, argmin) = eval_all((x.max(1), x.amax(1), x.argmax(1), x.argmin(1))).unwrap();
        let (max, amax) = (max.to_vec().unwrap(), amax.to_vec().unwrap());
        assert!(max[0].to_bits() == 0 && amax[0] == 5.0 && max[1].is_nan() && amax[1].is_nan(), "{max:?}, {amax:?}");
        assert_eq!([argmax.to_vec().unwrap(), argmin.to_vec().unwrap()], [[1, 1], [2, 1]]);
        assert_eq!(values(vector(device, &[5, i32::MIN, i32::MAX]).lazy().amax(0)), [i32::MIN]);
        assert_eq!(values(vector(device, &[false, true]).lazy().max(..)), [true]);

        let mut long = vec![1.0f32; 70_001];
        (long[50_000], long[69_999], long[3]) = (2.0, 2.0, -1.0);
        let long = vector(device, &long).lazy();
        assert_eq!([values(long.argmax(0)), values(long.argmin(..))], [[50_000], [3]]);
    }
}

#[test]
fn blocks_and_tiles_are_stored_once_and_repeat_in_an_expression() {
    for device in devices() {
        let x = vector(device, &[1, 2, 3, 4, 5, 60, 7, 8, 9, 10]).reshape([2, 5]).unwrap().lazy();
        assert_eq!(values(x.sum(Over::blocks(1, 2))), [3, 7, 5, 67, 17, 10]);
        assert_eq!(values(&x - x.min(Over::blocks(1, 3))), [0, 1, 2, 0, 1, 53, 0, 1, 0, 1]);
        assert_eq!(values(x.argmax(Over::tiles(0, [2, 3]))), [3, 3]);
        assert_eq!(values(x.cast::<f32>().mean(Over::blocks(1, 4))), [2.5, 5.0, 21.0, 10.0]);
        // As if the first result had been stored.
        assert_eq!(values(x.max(Over::blocks(1, 2)).sum(1)), [11, 79]);
    }
}

#[test]
fn fusing_changes_no_bit_however_a_program_is_cut() {
    for (device, shape) in devices().iter().flat_map(|device| [[6, 160], [2, 40_000]].map(|shape| (device, shape))) {
        if !has_exact_arithmetic(device) {
            continue;
        }
        let x = stored(counting(&shape, device).lazy() * 0.37);
        let powers = (&x - x.max(1)).exp();
        let stored_powers = stored((&x - stored(x.max(1))).exp());
        assert_same(&powers / powers.sum(1), &stored_powers / stored(stored_powers.sum(1)));
        if shape[0] == 2 {
            continue;
        }
        // Groupings that cross, and three that nest.
        assert_same(&x - x.mean(0) - x.mean(1), &x - stored(x.mean(0)) - stored(x.mean(1)));
        let [fine, coarse] = [16, 32].map(|len| Over::blocks(1, len));
        let of_blocks = |over| stored(x.sum(over)).repeat(over);
        assert_same(
            x.sum(fine) + x.sum(coarse) + x.sum(1) + &x,
            of_blocks(fine) + of_blocks(coarse) + stored(x.sum(1)) + &x,
        );
    }
}

#[test]
fn each_reduction_has_the_domain_of_its_own_argument() {
    for device in devices() {
        let [a, b, column] = [3, 5, 1].map(|len| vector(device, &vec![1; 2 * len]).reshape([2, len]).unwrap().lazy());
        assert_eq!(values(a.sum(1) + b.sum(1)), [8, 8]);
        assert_eq!(values(a.sum(1) * &b + column.sum(1)), [4; 10]);
        assert_eq!(values(&b * vector(device, &[1, 2, 3, 4, 5]).lazy().sum(0)), [15; 10]);
    }
}

#[test]
fn axes_that_do_not_merge_keep_their_order() {
    for device in devices().iter().filter(|device| has_exact_arithmetic(device)) {
        let x = stored(counting(&[3, 5, 7, 4], device).lazy() * 1.1).eval().unwrap();
        for axes in [[3, 2, 1, 0], [0, 1, 3, 2]] {
            let permuted = x.permute(axes).unwrap();
            let (lazy, dense) = (permuted.lazy(), permuted.contiguous(Order::RowMajor).unwrap().lazy());
            assert_same(&lazy - lazy.sum(1..), &dense - dense.sum(1..));
        }
    }
}

#[test]
fn outputs_of_one_pass_are_at_different_levels() {
    for device in devices() {
        let (x, weight) = (vector(device, &[1; 32]).reshape([2, 16]).unwrap().lazy(), vector(device, &[2, 3]));
        let weighted = x.sum(1) * &weight.reshape([2, 1]).unwrap();
        let (elements, blocks, rows) = eval_all((&x + x.sum(1), x.sum(Over::blocks(1, 8)), weighted)).unwrap();
        assert_eq!([elements, blocks, rows].map(|it| it.to_vec().unwrap()), [vec![17; 32], vec![8; 4], vec![32, 48]]);
    }
}

#[test]
fn in_place_and_into_a_larger_destination() {
    for device in devices() {
        let mut x = vector(device, &[1, 2, 3, 4, 5, 6]).reshape([2, 3]).unwrap().contiguous(Order::RowMajor).unwrap();
        x.view_mut().unwrap().update(|x| &x * x.sum(1) - x.min(0)).unwrap();
        assert_eq!(x.to_vec().unwrap(), [5, 10, 15, 59, 73, 87]);
        x.view_mut().unwrap().update(|x| x.max(..)).unwrap();
        assert_eq!(x.to_vec().unwrap(), [87; 6]);

        let mut nibbles = vector(device, &[1i8, 2, 3, -1, -2, 0]).reshape([2, 3]).unwrap().cast::<I4>().unwrap();
        nibbles.view_mut().unwrap().update(|x| &x - x.sum(1)).unwrap();
        assert_eq!(nibbles.cast::<i8>().unwrap().to_vec().unwrap(), [-5, -4, -3, 2, 1, 3]);
    }
}

#[test]
fn groups_without_elements() {
    for device in devices() {
        let x = counting(&[2, 0], device).lazy();
        assert_eq!([values(x.sum(1)), values(x.amax(1)), values(x.max(0))], [vec![0.0; 2], vec![0.0; 2], vec![]]);
        assert!(!has_exact_arithmetic(device) || values(x.mean(..))[0].is_nan());
        assert_refused(x.max(1).eval(), &["max(%0, over axis 1)", "no elements"]);
        assert_refused(x.argmin(..).eval(), &["no elements"]);
    }
}

#[test]
fn mistakes_name_the_node() {
    let x = counting(&[2, 6], &Device::cpu()).lazy();
    assert_refused(x.sum(2).eval(), &["sum(%0, over axis 2)", "[2, 6] lacks"]);
    assert_refused(x.sum(usize::MAX).eval(), &["sum"]);
    assert_refused(x.sum(1..1).eval(), &["names no axis"]);
    assert_refused(x.sum(Over::blocks(1, 0)).eval(), &["cannot be empty"]);
    assert_refused(x.sum(Over::tiles(1, [2, 2])).eval(), &["lacks"]);
    assert_refused(x.cast::<i32>().into_dyn().mean(0).eval(), &["i32 has no mean"]);
    assert_refused(x.abs().repeat(Over::blocks(1, 2)).eval(), &["repeat it first"]);
    assert_refused(x.repeat(1).eval(), &["more than one element"]);
    assert_refused((x.repeat(Over::blocks(1, 2)) + &x).eval(), &["[2, 6 blocks of 2], [2, 6]", "do not broadcast"]);
    assert_refused(x.sum(1).eval_into(&mut counting(&[3, 1], &Device::cpu()).view_mut().unwrap()), &["[2, 1]"]);
    assert_refused((0..65).fold(x, |x, _| &x - x.max(0)).eval(), &["64 reductions"]);
}

#[test]
fn programs_infer_print_and_plan() {
    let x = Expr::<f32>::input(0);
    let program = Program::new([(&x / x.sum(1)).into_dyn(), x.argmax(Over::blocks(1, 32)).into_dyn()]).unwrap();
    let inputs = [TensorSpec::new(DType::F32, [1..=8, 64..=100]).unwrap()];
    let outputs: Vec<_> = program.infer(&inputs).unwrap().iter().map(ToString::to_string).collect();
    assert_eq!(outputs, ["f32[1..=8, 64..=100] strides [100, 1]", "i64[1..=8, 2..=4] strides [4, 1]"]);
    assert!(program.to_string().contains("%3: i64 = argmax(%0, over blocks of 32 on axis 1)"), "{program}");
    let plan = program.plan(&inputs, None).unwrap().to_string();
    assert!(plan.starts_with("grouped loop over [8, 100], in groups of 1 × 100, in blocks of 32"), "{plan}");
    #[cfg(feature = "cuda")]
    assert_refused(program.cuda_source(90), &["reductions"]);
}

#[test]
#[cfg(feature = "serde")]
fn programs_with_reductions_are_stored() {
    let (x, scales) = (Expr::<f32>::input(0), Expr::<f32>::input(1).repeat(Over::tiles(0, [2, 3])));
    let outputs = [x.sum(..), x.mean(1..), x.max(0..2), x.min(Over::blocks(1, 4)), x.amax(0) * scales];
    let program = Program::new(outputs.map(Expr::into_dyn)).unwrap();
    let text = serde_json::to_string(&program).unwrap();
    assert!(text.contains(r#"{"op":"min","dtype":"f32","args":[0],"options":["1","2","4"]}"#), "{text}");
    assert_eq!(serde_json::from_str::<Program>(&text).unwrap(), program);
    assert_refused(serde_json::from_str::<Program>(&text.replace(r#""1","2","4""#, r#""0","2","4""#)), &["one side"]);
}

#[test]
fn an_index_picks_one_element_of_each_group() {
    let keys = |len: usize| [0, len as i64 - 1, len as i64, -1, len as i64 / 2, i64::MIN, 1 << 32];
    for device in devices().iter().filter(|device| device.is_cpu() || device.is_cuda()) {
        let longest = if device.is_cpu() { 600_001 } else { 3001 };
        for (groups, len, axis) in
            [(1, longest, 1), (7, longest, 1), (7, 5, 1), (70, 300, 0), (70, 300, 1), (3, 2000, 0)]
        {
            let value = |group: usize, index: usize| ((group * 31 + index) % 251) as f32 - 125.0;
            let (shape, key) = ([[len, groups], [groups, len]][axis], |group: usize| keys(len)[(group + 1) % 7]);
            let at = |place: usize| {
                if axis == 0 { value(place % groups, place / groups) } else { value(place / len, place % len) }
            };
            let x = vector(device, &(0..groups * len).map(at).collect::<Vec<_>>()).reshape(shape).unwrap();
            let targets = vector(device, &(0..groups).map(key).collect::<Vec<_>>());
            let targets = targets.reshape([[1, groups], [groups, 1]][axis]).unwrap();
            let chosen =
                |group| usize::try_from(key(group)).ok().filter(|&index| index < len).map(|index| value(group, index));
            let expected: Vec<_> = (0..groups).map(|group| chosen(group).unwrap_or(f32::NEG_INFINITY)).collect();
            let narrow = x.cast::<castiron::bf16>().unwrap();
            for x in [x.lazy(), narrow.lazy().cast::<f32>()] {
                let picked = x.index(axis).eq(targets.lazy().repeat(axis)).select(&x, f32::NEG_INFINITY).max(axis);
                assert_eq!(picked.eval().unwrap().to_vec().unwrap(), expected, "{shape:?} on {device}");
            }
        }
    }
}
