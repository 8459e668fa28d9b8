//! Calls `castiron::cast` and `clip` inside a kernel of your own, compiled by NVRTC through cudarc.

use castiron::cuda::CASTER_HEADER;
use castiron::{F8E4M3, bf16};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

const KERNEL: &str = include_str!("own_kernel.cu");
const LEN: usize = 1 << 16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc panics on a missing library, so look first.
    // SAFETY: this only tries to load NVIDIA's libraries.
    let has_libraries = unsafe { cudarc::driver::sys::is_culib_present() && cudarc::nvrtc::sys::is_culib_present() };
    let Some(context) = has_libraries.then(|| CudaContext::new(0).ok()).flatten() else {
        println!("skipped: this example needs an NVIDIA GPU, its driver and NVRTC");
        return Ok(());
    };

    // The header picks its instructions by architecture, so name the GPU's.
    let (major, minor) = context.compute_capability()?;
    let options = vec![format!("--gpu-architecture=compute_{major}{minor}")];
    let ptx =
        compile_ptx_with_opts([CASTER_HEADER, KERNEL].concat(), CompileOptions { options, ..Default::default() })?;
    let kernel = context.load_module(ptx)?.load_function("square_to_fp8")?;

    // Every bf16 there is, NaNs and subnormals included.
    let x: Vec<bf16> = (0..=u16::MAX).map(bf16::from_bits).collect();
    let stream = context.default_stream();
    let (input, mut output) = (stream.clone_htod(&x)?, stream.alloc_zeros::<u8>(LEN)?);
    let (limit, groups) = (240.0f32, (LEN / 8) as u32);
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(&input).arg(&mut output).arg(&limit).arg(&groups);
    // SAFETY: the arguments are those of the kernel, and both buffers hold `groups` times eight elements.
    unsafe { launch.launch(LaunchConfig::for_num_elems(groups)) }?;

    for (x, code) in x.into_iter().zip(stream.clone_dtoh(&output)?) {
        let x = castiron::cast::<f32>(x);
        let (got, want) = (F8E4M3::from_bits(code), castiron::cast::<F8E4M3>(castiron::clip(x * x, None, limit)?));
        if got.to_bits() != want.to_bits() && !(got.is_nan() && want.is_nan()) {
            return Err(format!("for {x} the kernel gave {got}, and the CPU {want}").into());
        }
    }
    println!("ok: {LEN} results from {} equal the CPU's", context.name()?);
    Ok(())
}
