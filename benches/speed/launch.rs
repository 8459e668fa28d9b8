//! The host time of a warm call on a CUDA stream, against cudarc's own launch of an empty kernel.

use crate::data::Pattern;
use crate::options::Options;
use crate::record::{Group, Row};
use crate::rig::Rig;
use crate::{Result, report::Journal, timing};
use castiron::{DType, Device, DynTensor, Expr, Program, Tensor, TensorSpec, bf16, cuda::StreamExt, nn};
use cudarc::driver::{LaunchConfig, PushKernelArg};
use std::time::Instant;

const LEN: usize = 1024;
/// Well short of the driver's queue, so that no launch waits for the GPU.
const BATCH: usize = 128;
const LARGEST_BATCH_OF_TOKENS: usize = 256;

type Input = Expr<'static, bf16>;
type Layer = fn(Input, Input) -> Input;

#[derive(Clone, Copy)]
enum Way {
    CastInto,
    Bound(Layer),
    EvalInto(Layer),
}

const SWIGLU: Layer = |gate, up| nn::swiglu(gate, up);
const RMS_NORM: Layer = |x, weight| nn::rms_norm(x, weight, 1e-5);
const ROWS: [(&str, Way); 5] = [
    ("launch f32 to bf16", Way::CastInto),
    ("launch bound swiglu", Way::Bound(SWIGLU)),
    ("launch bound rms_norm", Way::Bound(RMS_NORM)),
    ("launch eval_into swiglu", Way::EvalInto(SWIGLU)),
    ("launch eval_into rms_norm", Way::EvalInto(RMS_NORM)),
];

pub fn run(rig: &dyn Rig, options: &Options, journal: &mut Journal<'_>) -> Result<()> {
    let (gpu, seconds) = (rig.device(), rig.is_timed(options).then_some(options.seconds));
    for (name, way) in ROWS.into_iter().filter(|row| options.selects(row.0)) {
        let mut row = Row::new(name, Group::Latency, LEN, 6 * LEN);
        let time = |call: &mut dyn FnMut() -> castiron::Result<()>| time(gpu, &mut row, seconds, call);
        let outcome = match way {
            Way::CastInto => cast(gpu, time),
            Way::Bound(expression) => layer(gpu, expression, true, time),
            Way::EvalInto(expression) => layer(gpu, expression, false, time),
        };
        journal.add(row, outcome)?;
    }
    Ok(())
}

type Call<'a> = &'a mut dyn FnMut() -> castiron::Result<()>;

fn cast(gpu: &Device, time: impl FnOnce(Call<'_>) -> Result<()>) -> Result<()> {
    let stream = gpu.cuda_stream().ok_or("not a CUDA device")?;
    let values: Vec<f32> = std::iter::repeat_with(fastrand::f32).take(LEN).collect();
    let (source, mut target) = (stream.clone_htod(&values)?, stream.alloc_zeros::<bf16>(LEN)?);
    time(&mut || stream.cast_into(&source, &mut target))?;
    let is_right = stream.clone_dtoh(&target)?.into_iter().eq(values.into_iter().map(castiron::cast::<bf16>));
    if is_right { Ok(()) } else { Err("castiron gives other values than the scalar cast".into()) }
}

/// On one token. A plain call builds its expression each time, as a user's does.
fn layer(gpu: &Device, expression: Layer, is_bound: bool, time: impl FnOnce(Call<'_>) -> Result<()>) -> Result<()> {
    let token = |seed| -> Result<Tensor<bf16>> {
        Ok(DynTensor::from_bytes(DType::BF16, &Pattern::random(DType::BF16, seed, LEN).bytes(), [1, LEN])?.typed()?)
    };
    let (first, second) = (token(1)?, token(2)?);
    let expected = expression(first.lazy(), second.lazy()).eval()?;
    let (first, second, mut result) = (first.to_device(gpu)?, second.to_device(gpu)?, token(3)?.to_device(gpu)?);
    let mut view = result.view_mut()?;
    if is_bound {
        let spec = TensorSpec::new(DType::BF16, [1..=LARGEST_BATCH_OF_TOKENS, LEN..=LEN])?;
        let program = Program::new([expression(Expr::input(0), Expr::input(1)).into_dyn()])?;
        let mut launch = program.bind(gpu, &[spec.clone(), spec.clone()], &[spec])?;
        time(&mut || launch.run(&[&first, &second], &mut [&mut view]))?;
    } else {
        time(&mut || expression(first.lazy(), second.lazy()).eval_into(&mut view))?;
    }
    let is_right = result.to_bytes()? == expected.to_bytes()?;
    if is_right { Ok(()) } else { Err("castiron gives other values than on the CPU".into()) }
}

fn time(gpu: &Device, row: &mut Row, seconds: Option<f64>, call: Call<'_>) -> Result<()> {
    let stream = gpu.cuda_stream().ok_or("not a CUDA device")?;
    let module = stream.context().load_module(cudarc::nvrtc::Ptx::from_src(include_str!("empty.ptx")))?;
    let (empty, config) = (module.load_function("empty")?, LaunchConfig::for_num_elems(LEN as u32));
    let (source, mut target, len) = (stream.alloc_zeros::<f32>(LEN)?, stream.alloc_zeros::<bf16>(LEN)?, LEN as u64);
    call()?;
    timing::measure(row, seconds, |who, calls| {
        let mut seconds = 0.0;
        for done in (0..calls).step_by(BATCH) {
            let started = Instant::now();
            for _ in 0..BATCH.min(calls - done) {
                if who == 0 {
                    call()?;
                } else {
                    // SAFETY: the arguments are the kernel's parameters, and it touches no memory.
                    unsafe { stream.launch_builder(&empty).arg(&source).arg(&mut target).arg(&len).launch(config) }?;
                }
            }
            seconds += started.elapsed().as_secs_f64();
            stream.synchronize()?;
        }
        Ok(seconds)
    })
}
