//! Counts the host instructions of warm CUDA calls, outside the driver, by single-stepping them.
//!
//! `cargo test --release --test instructions -- --nocapture` prints the counts.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod common;

use castiron::cuda::StreamExt;
use castiron::quant::{Group, Parts, Scheme};
use castiron::{DType, Expr, F8E4M3, Pass, Program, Tensor, TensorSpec, bf16, nn};
use std::arch::asm;
use std::ffi::c_void;
use std::iter::zip;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// For up to three operands.
const LIMIT: usize = 1000;
const FURTHER_OPERAND: usize = 200;
const WIDTH: usize = 512;

static DRIVER_CODE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
/// The stack pointer with which the driver was entered, until that call returns.
static DRIVER_FRAME: AtomicUsize = AtomicUsize::new(0);
static INSTRUCTIONS: AtomicUsize = AtomicUsize::new(0);
static DRIVER_CALLS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_step(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the interrupted thread's state.
    let registers = unsafe { &(*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let [next, stack] = [libc::REG_RIP, libc::REG_RSP].map(|register| registers[register as usize] as usize);
    if stack <= DRIVER_FRAME.load(Relaxed) {
        return;
    }
    let enters_driver = (DRIVER_CODE[0].load(Relaxed)..DRIVER_CODE[1].load(Relaxed)).contains(&next);
    DRIVER_FRAME.store(if enters_driver { stack } else { 0 }, Relaxed);
    if enters_driver { &DRIVER_CALLS } else { &INSTRUCTIONS }.fetch_add(1, Relaxed);
}

fn start_listening() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let code = maps.lines().find(|line| line.contains("libcuda.so") && line.contains("r-xp")).unwrap();
    for (end, text) in DRIVER_CODE.iter().zip(code.split(['-', ' '])) {
        end.store(usize::from_str_radix(text, 16).unwrap(), Relaxed);
    }
    // SAFETY: all zeros is a valid action, and the handler uses only atomics.
    unsafe {
        let action = libc::sigaction {
            sa_sigaction: on_step as *const () as usize,
            sa_flags: libc::SA_SIGINFO,
            ..std::mem::zeroed()
        };
        assert_eq!(libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut()), 0);
    }
}

/// The instructions and the driver calls of `work`.
#[inline(never)]
fn count(name: &str, work: &mut dyn FnMut()) -> [usize; 2] {
    // SAFETY: this only sets the trap flag, whose signal is handled.
    unsafe { asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq") };
    work();
    // SAFETY: this only clears it.
    unsafe { asm!("pushfq", "and qword ptr [rsp], -0x101", "popfq") };
    let counts = [&INSTRUCTIONS, &DRIVER_CALLS].map(|count| count.swap(0, Relaxed));
    println!("{:6} instructions and {} driver calls: {name}", counts[0], counts[1]);
    counts
}

#[test]
fn a_prepared_launch_takes_under_1000_instructions() {
    let Some(device) = common::device("cuda") else { return };
    if cfg!(debug_assertions) {
        return common::skip("instructions are counted only with --release");
    }
    let context =
        castiron::cudarc::driver::CudaContext::new(device.cuda_stream().unwrap().context().ordinal()).unwrap();
    // SAFETY: only one stream is used.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream().unwrap();
    let device = stream.device();
    start_listening();

    let rows = |dtype, width: usize| TensorSpec::new(dtype, [1..=256, width..=width]).unwrap();
    let zeros = |shape: &[usize]| {
        Tensor::from_vec(vec![bf16::ZERO; shape.iter().product()], shape).unwrap().to_device(&device).unwrap()
    };
    let (x, weight) = (Expr::<bf16>::input(0), Expr::<bf16>::input(1));
    let cast = Program::new([x.cast::<F8E4M3>().into_dyn()]).unwrap();
    let mut cast = cast.bind(&device, &[rows(DType::BF16, WIDTH)], &[rows(DType::F8E4M3, WIDTH)]).unwrap();
    let norm = Program::new([nn::rms_norm(&x, &weight, 1e-5).into_dyn()]).unwrap();
    let inputs = [rows(DType::BF16, WIDTH), TensorSpec::new(DType::BF16, [WIDTH]).unwrap()];
    let mut norm = norm.bind(&device, &inputs, &inputs[..1]).unwrap();
    let crossing = Program::new([(x.sum(0) * x.sum(1)).cast::<bf16>().into_dyn()]).unwrap();
    let mut crossing = crossing.bind(&device, &inputs[..1], &inputs[..1]).unwrap();

    let (weight, fp8) = (zeros(&[WIDTH]), Scheme::fp8(DType::F8E4M3, Group::Row));
    let (mut residual, mut quantized, mut pass) =
        (zeros(&[1, WIDTH]), zeros(&[1, WIDTH]).quantize(fp8).unwrap(), Pass::new());
    let sum = pass.update(&mut residual, |old| old + &x);
    pass.quantize(&mut quantized, nn::rms_norm(&sum, &weight, 1e-5));
    let mut fused = pass.bind(&inputs, &[inputs[0].clone(), rows(DType::F8E4M3, WIDTH), rows(DType::F32, 1)]).unwrap();

    // The first turn looks the driver's functions up. The second has buffers and a batch size that no run has had.
    for (batch, is_warm) in [(2, false), (7, true)] {
        let (x, mut y) = (zeros(&[batch, WIDTH]), zeros(&[batch, WIDTH]));
        let mut narrow = x.cast::<F8E4M3>().unwrap();
        let Parts { mut elements, mut scales, .. } = x.quantize(fp8).unwrap().into_parts();
        let [slice, weights, mut out] = [batch, 1, batch].map(|rows| stream.alloc_zeros::<bf16>(rows * WIDTH).unwrap());
        let measure = |name: &str, work: &mut dyn FnMut()| if is_warm { count(name, work) } else { (work(), [0; 2]).1 };
        let prepared = [
            measure("a prepared cast", &mut || cast.run(&[&x], &mut [&mut narrow]).unwrap()),
            measure("a prepared RMSNorm with a new scalar", &mut || {
                norm.set_scalar(0, std::hint::black_box(1e-6f32)).unwrap();
                norm.run(&[&x, &weight], &mut [&mut y]).unwrap();
            }),
            measure("a prepared RMSNorm of cudarc's buffers", &mut || {
                norm.run(&[&slice, &weights], &mut [&mut out]).unwrap()
            }),
            measure("a prepared residual, RMSNorm and fp8", &mut || {
                fused.run(&[&x, &weight], &mut [&mut y, &mut elements, &mut scales]).unwrap()
            }),
            measure("two prepared passes with a workspace", &mut || crossing.run(&[&x], &mut [&mut y]).unwrap()),
        ];
        measure("cast_into", &mut || stream.cast_into(&slice, &mut out).unwrap());
        let mut destination = y.view_mut().unwrap();
        let [scaled, normed] = [x.lazy() * &x * 0.5f32, nn::rms_norm(&x, &weight, 1e-5)];
        for (name, expression) in [("x * x * 0.5", scaled), ("RMSNorm", normed)] {
            let [first, second] = ["at a new shape", "again"].map(|when| {
                let name = format!("eval_into of {name}, {when}");
                measure(&name, &mut || expression.eval_into(&mut destination).unwrap())[0]
            });
            assert!(second <= first / 3 * 2, "{name} is planned again");
        }
        if is_warm {
            let limits = [LIMIT, LIMIT, LIMIT, LIMIT + 2 * FURTHER_OPERAND, LIMIT];
            assert!(zip(prepared, limits).all(|([count, _], limit)| (100..=limit).contains(&count)), "{prepared:?}");
            // Asking for the current context, and the launches; with a workspace, one more to see if a graph needs it.
            assert_eq!(prepared.map(|[_, driver_calls]| driver_calls), [2, 2, 2, 2, 4]);
        }
        device.synchronize().unwrap();
    }
}
