//! Casts a candle tensor, in any layout, to fp8 with castiron, on candle's own stream. Needs a GPU and the toolkit:
//! `cargo run --release` in this folder.

use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, DType, Device, Storage, Tensor};
use castiron::cuda::StreamExt;
use castiron::float8::F8E4M3;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Scales an `f32` tensor and rounds it once to e4m3, in one kernel.
fn to_fp8(tensor: &Tensor, scale: f32) -> Result<Tensor> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { return Err("the tensor is not on a GPU".into()) };
    let (stream, buffer) = (storage.device.cuda_stream(), storage.as_cuda_slice::<f32>()?);

    let strides: Vec<isize> = layout.stride().iter().map(|&stride| stride as isize).collect();
    let source = stream.view(buffer, [buffer.len()])?.as_strided(layout.dims(), strides, layout.start_offset())?;
    let mut result = stream.alloc_zeros::<F8E4M3>(source.len())?;
    (source.lazy() * scale).cast::<F8E4M3>().eval_into(&mut stream.view_mut(&mut result, layout.dims())?)?;

    let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(result, storage.device.clone()));
    Ok(Tensor::from_storage(storage, layout.dims(), BackpropOp::none(), false))
}

fn main() -> Result<()> {
    let x = Tensor::new(&[[1.0f32, 2.0], [3.0, 4000.0]], &Device::new_cuda(0)?)?;
    let y = to_fp8(&x.t()?, 0.5)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
    assert_eq!(y.to_vec2::<f32>()?, [[0.5, 1.5], [1.0, 448.0]]);
    println!("{y}");
    Ok(())
}
