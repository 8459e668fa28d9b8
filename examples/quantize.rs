//! Quantises a weight matrix in several formats, and prints the size and the error of each.
//!
//! `cargo run --release --example quantize [DEVICE]`

use castiron::quant::{Group, Quantized, ScaleRule, Scheme};
use castiron::{DType, Device, Result, Tensor, bf16};

const SHAPE: [usize; 2] = [256, 1024];

/// Roughly normal, with a few columns far larger than the rest, as trained weights often have.
fn weights() -> Result<Tensor<bf16>> {
    let mut random = fastrand::Rng::with_seed(1);
    let weight = |index: usize| {
        let spread = if (index % SHAPE[1]).is_multiple_of(500) { 1.0 } else { 0.02 };
        spread * ((0..12).map(|_| random.f32()).sum::<f32>() - 6.0)
    };
    Tensor::from_vec((0..SHAPE[0] * SHAPE[1]).map(weight).collect(), SHAPE)?.cast()
}

fn bits_per_weight(q: &Quantized<'_>) -> f64 {
    let bytes = [q.elements(), q.scales()].map(|part| part.dtype().bytes_for(part.len()).unwrap_or(0));
    8.0 * (bytes[0] + bytes[1]) as f64 / q.elements().len() as f64
}

fn norm(values: &Tensor<f32>) -> Result<f64> {
    Ok(values.to_vec()?.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt())
}

fn main() -> Result<()> {
    let device: Device = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let x = weights()?.to_device(&device)?;
    let exact = x.cast::<f32>()?;
    println!("{:<36}{:>6}{:>9}   on {device}", "scheme", "bits", "error");
    for scheme in [
        Scheme::fp8(DType::F8E4M3, Group::Tensor),
        Scheme::fp8(DType::F8E4M3, Group::Tile(128, 128)),
        Scheme::mx(DType::F8E4M3, ScaleRule::Rceil),
        Scheme::MXFP8,
        Scheme::MXFP6,
        Scheme::NVFP4,
        Scheme::MXFP4,
    ] {
        let q = x.quantize(scheme)?;
        let error = (q.dequantize::<f32>()?.lazy() - &exact).eval()?;
        println!("{scheme:<36}{:>6.2}{:>8.2}%", bits_per_weight(&q), 100.0 * norm(&error)? / norm(&exact)?);
    }
    Ok(())
}
