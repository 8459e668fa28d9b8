//! An inference server's life: prepare at start-up, never compile again, replay a CUDA graph, and let go.

use castiron::cuda::{self, StreamExt};
use castiron::{DType, Error, Expr, F8E4M3, Mode, Program, TensorSpec, bf16};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice};

const WIDTH: usize = 64;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if let Err(reason) = castiron::Device::cuda(0) {
        println!("skipped: {reason}");
        return Ok(());
    }
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;

    // Start-up: compile for every batch size, then turn any later compile into an error.
    let activation = (Expr::<bf16>::input(0).cast::<f32>() + Expr::input(1)).relu().cast::<F8E4M3>();
    let program = Program::new([activation.into_dyn()])?;
    let inputs = [TensorSpec::new(DType::BF16, [1..=256, WIDTH..=WIDTH])?, TensorSpec::new(DType::F32, [WIDTH])?];
    program.prepare(&stream.device(), &inputs, None)?;
    stream.prepare_cast::<f32, bf16>(Mode::new())?;
    cuda::forbid_compiling(&context, true)?;

    let shape = [8, WIDTH];
    let mut request: CudaSlice<f32> = stream.alloc_zeros(8 * WIDTH)?;
    let mut hidden: CudaSlice<bf16> = stream.alloc_zeros(8 * WIDTH)?;
    let mut reply: CudaSlice<F8E4M3> = stream.alloc_zeros(8 * WIDTH)?;
    let bias = stream.clone_htod(&[1.0f32; WIDTH])?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    stream.cast_into(&request, &mut hidden)?;
    program.run_into(
        &[stream.view(&hidden, shape)?.into_dyn(), stream.view(&bias, [WIDTH])?.into_dyn()],
        &mut [stream.view_mut(&mut reply, shape)?.into_dyn()],
    )?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    for (value, expected) in [(2.0f32, 3.0f32), (-5.0, 0.0), (1e6, 448.0)] {
        stream.memcpy_htod(&[value; 8 * WIDTH], &mut request)?;
        graph.launch()?;
        assert!(stream.clone_dtoh(&reply)?.into_iter().all(|got| f32::from(got) == expected));
        println!("{value} became {expected}");
    }

    let unprepared = stream.cast::<i8>(&request).map(drop);
    assert!(matches!(unprepared, Err(Error::NotPrepared { .. })));
    println!("refused, not stalled on: {}", unprepared.unwrap_err());

    drop(graph);
    cuda::release(&context)?;
    Ok(())
}
