//! Programs as values: inference, printing and storage.

use crate::assert_refused;
use castiron::{DType, Device, Expr, Order, Program, Tensor, TensorSpec, bf16};

fn add() -> Program {
    Program::new([(Expr::<f32>::input(0) + Expr::input(1)).cast::<bf16>().into_dyn()]).unwrap()
}

#[test]
fn a_cast_or_clip_keeps_dimensions_and_dense_strides() {
    let program = Program::new([Expr::<f32>::input(0).clip(0.0, 1.0).cast::<u8>().into_dyn()]).unwrap();
    let infer = |spec: castiron::Result<TensorSpec>| program.infer(&[spec.unwrap()]).unwrap()[0].to_string();
    let images = || TensorSpec::new(DType::F32, [1..=8, 3..=3, 0..=32, 1..=1]).unwrap();
    assert_eq!(infer(images().with_order(Order::Axes(&[0, 2, 3, 1]))), "u8[1..=8, 3, 0..=32, 1] strides [96, 1, 3, 3]");
    assert_eq!(infer(images().with_strides([1000, -1, 10, 1])), "u8[1..=8, 3, 0..=32, 1] strides [96, 1, 3, 1]");
    assert_eq!(infer(TensorSpec::new(DType::F32, [0usize; 0])), "u8[] strides []");
}

#[test]
fn dynamic_dimensions_broadcast() {
    let infer = |a, b| {
        add()
            .infer(&[a, b].map(|dim| TensorSpec::new(DType::F32, [dim]).unwrap()))
            .map(|outputs| outputs[0].dims()[0].to_string())
    };
    assert_eq!(infer(2..=8, 4..=16).unwrap(), "4..=8");
    assert_eq!(infer(1..=8, 4..=16).unwrap(), "4..=16");
    assert_eq!(infer(1..=1, 5..=5).unwrap(), "5");
    assert_eq!(infer(1..=8, 20..=20).unwrap(), "20");
    assert_refused(infer(2..=3, 4..=5), &["add", "[2..=3], [4..=5]"]);
    assert_refused(TensorSpec::new(DType::F32, [std::ops::RangeInclusive::new(3, 2)]), &["3..=2"]);
}

#[test]
fn inference_and_plans_match_a_run() {
    let matrix = Tensor::from_vec(vec![1f32; 12], [3, 4]).unwrap().transpose(0, 1).unwrap().into_dyn();
    let inputs = [Tensor::from_vec(vec![1f32; 3], [3]).unwrap().into_dyn(), matrix];
    let specs = inputs.each_ref().map(Tensor::spec);
    assert_eq!(add().infer(&specs).unwrap(), [add().run(&inputs).unwrap()[0].spec()]);
    assert!(add().plan(&specs, None).unwrap().to_string().starts_with("row loop over [3, 4]"));
    let row_major = [TensorSpec::new(DType::BF16, [4, 3]).unwrap()];
    assert!(add().plan(&specs, Some(&row_major)).unwrap().to_string().contains("transposed"));
    add().prepare(&Device::cpu(), &specs, Some(&row_major)).unwrap();
    assert_refused(add().plan(&specs, Some(&[TensorSpec::new(DType::BF16, [3, 4]).unwrap()])), &["[4, 3]", "[3, 4]"]);
    assert_refused(add().plan(&specs, Some(&[])), &["outputs", "bf16"]);
    assert_refused(add().run(&inputs[..1]), &["(f32, f32)", "(f32)"]);
}

#[test]
fn preparing_passes_over_sizes_that_cannot_run() {
    let two_outputs = Program::new([0, 1].map(|index| Expr::<f32>::input(index).abs().into_dyn())).unwrap();
    let spec = TensorSpec::new(DType::F32, [1..=8]).unwrap();
    assert_eq!(two_outputs.prepare(&Device::cpu(), &[spec.clone(), spec], None), Ok(()));
}

#[test]
fn common_subexpressions_are_shared_and_inputs_are_checked() {
    let (a, b) = (Expr::<f32>::input(0), Expr::<f32>::input(1));
    let program = Program::new([(&a * &b + &a * &b).into_dyn()]).unwrap();
    assert_eq!(
        program.to_string(),
        "%0: f32 = input 0\n%1: f32 = input 1\n%2: f32 = mul(%0, %1)\n%3: f32 = add(%2, %2)\nreturn %3"
    );
    assert_refused(Program::new([b.into_dyn()]), &["input 1", "numbered from 0"]);
    assert_refused(Program::new([a.into_dyn(), Expr::<u8>::input(0).into_dyn()]), &["one type"]);
}

#[test]
fn only_cuda_runs_custom_code() {
    let x = Tensor::from_vec(vec![1f32], [1]).unwrap();
    // SAFETY: it only reads its argument.
    assert_refused(unsafe { Expr::<f32>::custom("x0", [x.lazy().into_dyn()]) }.eval(), &["cpu", "support"]);
}

#[cfg(feature = "serde")]
mod stored {
    use super::*;
    use castiron::{Mode, Round};

    /// Written by format 1. Every later release must read it.
    const FORMAT_1: &str = include_str!("program-format-1.json");

    fn every_kind_of_node() -> Program {
        let x = Expr::<f32>::input(0);
        let noisy = x.gelu().cast_with::<bf16>(Mode::stochastic(7).offset(3)).reinterpret::<u16>();
        let clipped = x.clip(-0.0, None).cast_with::<i8>(Mode::SATURATE.round(Round::Up));
        Program::new([noisy.into_dyn(), clipped.into_dyn()]).unwrap()
    }

    #[test]
    fn format_1_opens_and_round_trips() {
        let program: Program = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(program, every_kind_of_node());
        assert_eq!(
            serde_json::to_value(&program).unwrap(),
            serde_json::from_str::<serde_json::Value>(FORMAT_1).unwrap()
        );
        let outputs = program.run(&[Tensor::from_vec(vec![64.0f32, 1000.0], [2]).unwrap().into_dyn()]).unwrap();
        assert_eq!(outputs[1].to_bytes().unwrap(), [64, 127]);
    }

    #[test]
    fn damage_is_refused_and_located() {
        for (from, to, words) in [
            (r#""version": 1"#, r#""version": 2, "new": 0"#, "format 2"),
            (r#""gelu""#, r#""tan""#, "%1: tan"),
            (r#""gelu""#, r#""shl""#, "shl cannot take"),
            (r#""gelu""#, r#""not""#, "f32 has no not"),
            (r#""gelu""#, r#""is_nan""#, "the result is bool"),
            (r#""u16""#, r#""u32""#, "has 32"),
            (r#""u16""#, r#""float""#, "several dtypes"),
            (r#""80000000""#, r#""180000000""#, "not a f32 bit pattern"),
            (r#""80000000""#, r#""7fc00000""#, "NaN"),
            (r#""up""#, r#""sideways""#, "sideways"),
            ("[1, 2, 3]", "[1, 2, 4]", "%4 is not an earlier node"),
            ("[5, 9]", "[5, 10]", "outputs"),
            ("[5, 9]", "[5]", "no output depends"),
            (r#"["0"]"#, r#"["18446744073709551615"]"#, "numbered from 0"),
        ] {
            assert!(FORMAT_1.contains(from), "{from}");
            let message = serde_json::from_str::<Program>(&FORMAT_1.replace(from, to)).unwrap_err().to_string();
            assert!(message.contains(words), "`{message}` should mention `{words}`");
        }
    }

    #[test]
    fn stored_device_code_needs_trust() {
        // SAFETY: it only reads its argument.
        let custom =
            Program::new([unsafe { Expr::<f32>::custom("x0", [Expr::<f32>::input(0).into_dyn()]) }.into_dyn()])
                .unwrap();
        let stored: Program = serde_json::from_str(&serde_json::to_string(&custom).unwrap()).unwrap();
        let input = [Tensor::from_vec(vec![1f32], [1]).unwrap().into_dyn()];
        assert_refused(stored.run(&input), &["trust_device_code"]);
        // SAFETY: as above.
        assert_refused(unsafe { stored.trust_device_code() }.run(&input), &["cpu"]);
    }
}
