//! Clips and casts a large tensor on the best device, checks every element, and prints the speed.

use castiron::{Device, Tensor, bf16};
use std::time::Instant;

const LEN: usize = 1 << 25;
const RUNS: u32 = 10;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::auto();
    println!("device: {device} ({})", device.description());
    if let Some(reason) = device.fallback_reason() {
        println!("not on a GPU, because {reason}");
    }

    let values: Vec<f32> = (0..LEN).map(|index| (index % 100_003) as f32 * 0.01 - 500.0).collect();
    let x = Tensor::from_vec(values.clone(), [LEN])?.to_device(&device)?;

    // One pass over memory.
    let expression = x.lazy().clip(-240.0, 240.0).cast::<bf16>();
    let mut y = expression.eval()?;

    let expected = values.iter().map(|value| bf16::from_f32(value.clamp(-240.0, 240.0)));
    if !y.to_vec()?.into_iter().eq(expected) {
        return Err("the result is wrong".into());
    }
    println!("clipped and cast {LEN} elements from f32 to bf16; all are correct");

    if device.description().contains("simulated") {
        println!("not timing a simulated GPU");
        return Ok(());
    }
    let start = Instant::now();
    for _ in 0..RUNS {
        expression.eval_into(&mut y.view_mut()?)?;
    }
    device.synchronize()?;
    let bytes = LEN * (size_of::<f32>() + size_of::<bf16>());
    println!("{:.1} GB/s read and written", bytes as f64 / (start.elapsed() / RUNS).as_secs_f64() / 1e9);
    Ok(())
}
