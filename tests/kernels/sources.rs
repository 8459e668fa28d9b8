//! Generated code in other people's hands: whole kernels, device functions and custom expressions.

use crate::common::skip;
use crate::{has_nvrtc, shared_gpu, tools_are_required};
use castiron::{Error, Expr, Mode, Program, Tensor, bf16};
use cudarc::driver::{DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};

/// Whether the tests can call NVRTC themselves. Says that the test is skipped if not.
pub fn has_own_nvrtc() -> bool {
    // SAFETY: loading NVRTC runs nothing that could break this process.
    let is_present = unsafe { cudarc::nvrtc::sys::is_culib_present() };
    if !is_present {
        assert!(!tools_are_required(), "NVRTC is not on the loader's path");
        skip("NVRTC is not on the loader's path");
    }
    is_present
}

pub fn compile(source: &str, options: &[&str]) -> Ptx {
    let options =
        CompileOptions { options: options.iter().map(|&option| option.into()).collect(), ..Default::default() };
    compile_ptx_with_opts(source, options).unwrap()
}

fn grid(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

#[test]
fn a_whole_kernel_runs_as_its_comment_says() {
    #[repr(transparent)]
    struct Words([u64; 16]);
    // SAFETY: it is plain data.
    unsafe impl DeviceRepr for Words {}

    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_own_nvrtc()) else { return };
    let source =
        Program::new([(Expr::<f32>::input(0) * 3.0).cast::<bf16>().into_dyn()]).unwrap().cuda_source(75).unwrap();
    for promise in ["ceil(floor(len / 4) / 256)", "128 threads", "0, len, 0, floor(len / 4), tiles;", "//   4 zeros."] {
        assert!(source.contains(promise), "{promise}: {}", &source[..800]);
    }
    let stream = gpu.cuda_stream().unwrap();
    let module = stream.context().load_module(compile(&source, &["--fmad=false", "-default-device"])).unwrap();
    let values: Vec<f32> = (0..5003).map(|i| i as f32).collect();
    let (x, y) = (stream.clone_htod(&values).unwrap(), stream.alloc_zeros::<bf16>(5003).unwrap());
    let (from, to) = (x.device_ptr(stream).0 / 4, y.device_ptr(stream).0 / 2);
    let words = Words([0, 5003, 0, 1250, 5, from, 0, 0, to, 0, 0, 3f32.to_bits().into(), 0, 0, 0, 0]);
    let kernel = module.load_function("castiron_kernel").unwrap();
    // SAFETY: the words describe two live buffers of 5003 elements.
    unsafe { stream.launch_builder(&kernel).arg(&words).launch(grid(6, 128)) }.unwrap();
    assert_eq!(stream.clone_dtoh(&y).unwrap(), Vec::from_iter(values.iter().map(|x| castiron::cast::<bf16>(x * 3.0))));
}

#[test]
fn device_functions_can_share_a_file() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_own_nvrtc()) else { return };
    let function = |name, output: Expr<'_, _>| Program::new([output]).unwrap().cuda_device_function(name).unwrap();
    let source = [
        function("scale", (Expr::<f32>::input(0) * Expr::input(1) + 0.0).into_dyn()),
        function("dither", Expr::<f32>::input(0).cast_with::<bf16>(Mode::stochastic(1).offset(2)).into_dyn()),
        r#"extern "C" __global__ void mine(castiron::bf16* out) {
            float scaled;
            scale(threadIdx.x, 0.37f, 0.001f, scaled);
            dither(scaled, 9, 100, threadIdx.x, out[threadIdx.x]);
        }"#
        .into(),
    ];
    let stream = gpu.cuda_stream().unwrap();
    let kernel = stream.context().load_module(compile(&source.concat(), &[])).unwrap().load_function("mine").unwrap();
    let mut out = stream.alloc_zeros::<bf16>(64).unwrap();
    // SAFETY: each of 64 threads writes its own element.
    unsafe { stream.launch_builder(&kernel).arg(&mut out).launch(grid(1, 64)) }.unwrap();
    let want = |i: u64| castiron::cast_with::<bf16>(i as f32 * 0.37 + 0.001, Mode::stochastic(9).offset(100 + i));
    assert_eq!(stream.clone_dtoh(&out).unwrap(), Vec::from_iter((0..64).map(want)));
}

#[test]
fn a_custom_expression_runs_and_its_errors_point_at_its_text() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    let x = Tensor::from_vec(vec![-2.5f32, 1.0, 900.0], [3]).unwrap().to_device(gpu).unwrap();
    // SAFETY: the expressions below read nothing but their arguments.
    let custom = |code| unsafe { Expr::<i8>::custom(code, [x.lazy().into_dyn(), x.lazy().lt(0.0).into_dyn()]) }.eval();
    assert_eq!(custom("x1 ? fabsf(x0) : x0 * 3.0 // a comment").unwrap().to_vec().unwrap(), [2, 3, 127]);
    let Err(Error::Compile { log, .. }) = custom("x0 +\n missing") else { panic!("it should not compile") };
    assert!(log.starts_with("custom expression(2): error") && log.contains("missing"), "{log}");
}
