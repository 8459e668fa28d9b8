//! The whole crate in one page: scalars, slices, tensors, expressions and cudarc buffers.

use castiron::cuda::StreamExt;
use castiron::{DType, Device, F8E4M3, Mode, Overflow, Round, Tensor, bf16, f16};
use cudarc::driver::{CudaContext, CudaSlice};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Scalars and slices need no set-up.
    assert_eq!(castiron::cast::<f16>(1.5f64).to_bits(), 0x3e00);
    assert_eq!(castiron::cast_with::<i8>(300i32, Mode::SATURATE), 127);
    let mode = Mode::new().round(Round::Up).overflow(Overflow::NonFinite);
    assert_eq!(castiron::cast_with::<F8E4M3>(1.01f32, mode).to_bits(), 0x39);
    let mut halves = [bf16::ZERO; 2];
    castiron::cast_into(&[1.0f32, 2.0], &mut halves)?;
    assert_eq!("bfloat16".parse::<DType>()?, DType::BF16);

    // Tensors run wherever they are. `"cuda:1".parse()` names a device.
    let device = Device::auto();
    let x = Tensor::from_vec(vec![-2.0f32, -0.5, 0.25, 1.0, 3.0, 900.0], [2, 3])?.to_device(&device)?;
    assert_eq!(x.clip(-1.0, 1.0)?.cast::<i8>()?.to_vec()?, [-1, 0, 0, 1, 1, 1]);
    assert_eq!(x.cast_with::<u8>(Mode::SATURATE)?.to_vec()?, [0, 0, 0, 1, 3, 255]);
    assert_eq!(x.transpose(0, 1)?.reshape([6])?.to_vec()?, [-2.0, 1.0, -0.5, 3.0, 0.25, 900.0]);

    // One kernel, one pass over memory.
    let q = (x.lazy() * 0.5).clip(-240.0, 240.0).cast::<F8E4M3>().eval()?;
    assert_eq!(q.cast::<f32>()?.to_vec()?, [-1.0, -0.25, 0.125, 0.5, 1.5, 240.0]);

    // A cudarc program keeps its own buffers and stream.
    if device.is_cuda() {
        let stream = CudaContext::new(0)?.new_stream()?;
        let mut x = stream.clone_htod(&[0.5f32, 7.0])?;
        let mut y: CudaSlice<bf16> = stream.cast(&x)?;
        stream.clip_in_place(&mut x, 1.0, 2.0)?;
        stream.cast_into(&x, &mut y)?;
        assert_eq!(stream.clone_dtoh(&y)?, halves);
    }
    println!("ok on {device}");
    Ok(())
}
