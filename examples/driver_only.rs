//! Casts, clips and layouts on a machine that has a driver but no NVRTC.
//!
//!     CASTIRON_CUDA_ARCHS=90 CASTIRON_NVRTC=off cargo run --features nvcc --example driver_only

use castiron::{Device, F6E2M3, Mode, Order, Round, Tensor, bf16};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let x = Tensor::from_vec(vec![-9.0f32, -0.3, 0.1, 1.0, 2.6, 900.0], [2, 3])?.to_device(&Device::cuda(0)?)?;

    // Common casts, clips and copies were built with loops of their own, for every layout.
    let halves = x.transpose(0, 1)?.lazy().cast::<bf16>().eval_ordered(Order::RowMajor)?;
    assert_eq!(halves.cast::<f32>()?.clip(-1.0, 2.0)?.to_vec()?, [-1.0, 1.0, -0.30078125, 2.0, 0.100097656, 2.0]);

    // Every other pair and mode goes through one general kernel, with the same bits.
    let small = x.cast_with::<F6E2M3>(Mode::new().round(Round::Up))?;
    assert_eq!(small.cast::<f32>()?.to_vec()?, [-7.5, -0.25, 0.125, 1.0, 2.75, 7.5]);

    // Only a fused expression has to be compiled at run time.
    match (x.lazy() * 0.5).cast::<bf16>().eval() {
        Ok(_) => println!("NVRTC is here, so fused expressions work too"),
        Err(error @ castiron::Error::Unavailable { .. }) => println!("no fused expressions: {error}"),
        Err(error) => return Err(error.into()),
    }
    println!("ok on {}", x.device());
    Ok(())
}
