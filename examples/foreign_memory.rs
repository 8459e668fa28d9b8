//! Three ways to use GPU memory that castiron did not allocate, none of which copies it.

use castiron::cuda::StreamExt;
use castiron::{Device, Order, Tensor, TensorView, bf16};
use cudarc::driver::{CudaContext, CudaSlice, DevicePtr};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if let Err(reason) = Device::cuda(0) {
        println!("skipped: {reason}");
        return Ok(());
    }
    let stream = CudaContext::new(0)?.new_stream()?;
    let matrix = stream.clone_htod(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let expected = [1.0, 4.0, 2.0, 5.0, 3.0, 6.0].map(bf16::from_f32);

    // Borrow cudarc buffers.
    let mut transposed: CudaSlice<bf16> = stream.alloc_zeros(6)?;
    let source = stream.view(&matrix, [2, 3])?.transpose(0, 1)?;
    source.lazy().cast::<bf16>().eval_into(&mut stream.view_mut(&mut transposed, [3, 2])?)?;
    assert_eq!(stream.clone_dtoh(&transposed)?, expected);

    // Borrow a raw pointer, as another library would give it.
    let (pointer, guard) = matrix.device_ptr(&stream);
    // SAFETY: the buffer holds six `f32`, is ready on this stream, and stays as it is until the result has been read.
    let raw = unsafe { TensorView::<f32>::from_device_ptr(&stream, pointer, [2, 3])? };
    assert_eq!(raw.transpose(0, 1)?.cast::<bf16>()?.to_vec()?, expected);
    drop(guard);

    // Hand a buffer over, and take the result's.
    let tensor = Tensor::from_cuda_slice(matrix, [2, 3])?;
    let result = tensor.transpose(0, 1)?.lazy().cast::<bf16>().eval_ordered(Order::RowMajor)?;
    assert_eq!(stream.clone_dtoh(&result.into_cuda_slice()?)?, expected);

    println!("all three gave {expected:?}");
    Ok(())
}
