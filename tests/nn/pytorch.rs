//! Each operation against the real PyTorch and transformers, by way of `pytorch.py`.

use crate::common::devices;
use crate::values;
use castiron::nn::{self, AdamW, Pairing};
use castiron::{DType, Device, DynTensor, Pass, Result};
use serde::Deserialize;
use std::process::{Command, Stdio};

const EPS: f64 = 1e-5;

#[derive(Deserialize)]
struct Case {
    name: String,
    inputs: Vec<Stored>,
    outputs: Vec<Stored>,
}

#[derive(Deserialize)]
struct Stored {
    dtype: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Stored {
    fn on(&self, device: &Device) -> DynTensor {
        DynTensor::from_bytes(self.dtype.parse().unwrap(), &self.bytes, &self.shape).unwrap().to_device(device).unwrap()
    }
}

fn run(name: &str, inputs: &[DynTensor]) -> Result<Vec<DynTensor>> {
    let copy = |tensor: &DynTensor| tensor.lazy().eval();
    let outputs = match (name, inputs) {
        ("rms_norm", [x, weight]) => vec![nn::rms_norm(x, weight, EPS)],
        ("llama_rms_norm", [x, weight]) => vec![nn::llama_rms_norm(x, weight, EPS)],
        ("layer_norm", [x, weight, bias]) => vec![nn::layer_norm(x, weight, bias, EPS)],
        ("softmax", [x]) => vec![nn::softmax(x, -1), nn::softmax(x, 0)],
        ("log_softmax", [x]) => vec![nn::log_softmax(x, -1)],
        ("cross_entropy", [x, targets]) => {
            vec![nn::cross_entropy(x, targets).into_dyn(), nn::cross_entropy_gradient(x, targets, 64.0)]
        }
        ("swiglu", [gate, up]) => vec![nn::swiglu(gate, up)],
        ("geglu", [gate, up]) => vec![nn::geglu(gate, up)],
        ("geglu_tanh", [gate, up]) => vec![nn::geglu_tanh(gate, up)],
        ("rope_halves" | "rope_pairs", [x, cos, sin]) => {
            let pairing = if name == "rope_halves" { Pairing::Halves } else { Pairing::Pairs };
            let (mut y, mut pass) = (copy(x)?, Pass::new());
            pass.update(pairing.split_mut(y.view_mut()?)?, |points| nn::rope(points, cos, sin));
            pass.run()?;
            vec![y.lazy()]
        }
        ("adamw", [w, m, v, gradient, norm, step]) => {
            let gradient_scale = Some(nn::clip_factor(&norm.typed()?, 16.0));
            let defaults = AdamW::new(1.0 / 32.0, step.lazy().cast::<u64>());
            let adamw = AdamW { betas: [0.8, 0.999], eps: 1e-3, weight_decay: 0.1, gradient_scale, ..defaults };
            let (mut w, mut m, mut v, mut pass) = (copy(w)?, copy(m)?, copy(v)?, Pass::new());
            pass.update((&mut w, &mut m, &mut v), |state| adamw.apply(state, gradient));
            return pass.run().map(|()| vec![w, m, v]);
        }
        _ => panic!("no operation {name} takes {} inputs", inputs.len()),
    };
    outputs.iter().map(|output| output.eval()).collect()
}

#[test]
#[ignore = "needs a python3 with torch and transformers"]
fn every_operation_rounds_where_pytorch_does() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nn/pytorch.py");
    let printed = Command::new("python3").arg(script).stderr(Stdio::inherit()).output().unwrap();
    let cases: Vec<Case> = serde_json::from_slice(&printed.stdout).unwrap();
    assert!(cases.len() >= 50, "only {} cases", cases.len());
    for device in devices() {
        for Case { name, inputs, outputs } in &cases {
            let results = run(name, &inputs.iter().map(|input| input.on(device)).collect::<Vec<_>>()).unwrap();
            assert_eq!(results.len(), outputs.len());
            for (ours, theirs) in results.iter().zip(outputs) {
                compare(&format!("{name} to {} on {device}", theirs.dtype), ours, &theirs.on(device));
            }
        }
    }
}

/// Sums in another order move a 16-bit result by a step now and then. Rounding at another point would move a quarter
/// of them, so nearly all must be equal.
fn compare(what: &str, ours: &DynTensor, theirs: &DynTensor) {
    assert_eq!((ours.dtype(), ours.shape()), (theirs.dtype(), theirs.shape()), "{what}");
    let (tolerance, least_equal) = match ours.dtype() {
        DType::BF16 => (2f64.powi(-6), 0.97),
        DType::F16 => (2f64.powi(-9), 0.97),
        DType::F32 => (2e-6, 0.0),
        _ => (1e-14, 0.0),
    };
    let (ours, theirs) = (values(ours), values(theirs));
    let finite = theirs.iter().filter(|value| value.is_finite());
    let typical = finite.map(|value| value.abs()).sum::<f64>() / theirs.len() as f64;
    for (index, (a, b)) in ours.iter().zip(&theirs).enumerate() {
        assert!(a == b || (a - b).abs() <= tolerance * b.abs().max(typical), "{what}: element {index} is {a}, not {b}");
    }
    let equal = ours.iter().zip(&theirs).filter(|(a, b)| a == b).count() as f64 / ours.len() as f64;
    println!("{what}: {:.2}% equal", 100.0 * equal);
    assert!(equal >= least_equal, "{what}: only {equal} of the elements are equal");
}
