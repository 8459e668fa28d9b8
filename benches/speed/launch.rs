//! The host time of a warm call on a CUDA stream, against cudarc's own launch of an empty kernel.

use crate::options::Options;
use crate::record::{Group, Row, Section};
use crate::rig::Rig;
use crate::{Result, report, timing};
use castiron::{Device, bf16, cuda::StreamExt};
use cudarc::driver::{LaunchConfig, PushKernelArg};
use std::time::Instant;

const NAME: &str = "launch f32 to bf16";
const LEN: usize = 1024;
/// Well short of the driver's queue, so that no launch waits for the GPU.
const BATCH: usize = 128;

pub fn run(rig: &dyn Rig, options: &Options, section: &mut Section) {
    if options.selects(NAME) {
        let mut row = Row::new(NAME, Group::Latency, LEN, 6 * LEN);
        let outcome = measure(rig.device(), &mut row, rig.is_timed(options).then_some(options.seconds));
        report::add(section, row, outcome);
    }
}

fn measure(gpu: &Device, row: &mut Row, seconds: Option<f64>) -> Result<()> {
    let stream = gpu.cuda_stream().ok_or("not a CUDA device")?;
    let values: Vec<f32> = std::iter::repeat_with(fastrand::f32).take(LEN).collect();
    let (source, mut target) = (stream.clone_htod(&values)?, stream.alloc_zeros::<bf16>(LEN)?);
    stream.cast_into(&source, &mut target)?;
    if !stream.clone_dtoh(&target)?.into_iter().eq(values.into_iter().map(castiron::cast::<bf16>)) {
        return Err("castiron gives other values than the scalar cast".into());
    }
    let module = stream.context().load_module(cudarc::nvrtc::Ptx::from_src(include_str!("empty.ptx")))?;
    let (empty, config) = (module.load_function("empty")?, LaunchConfig::for_num_elems(LEN as u32));
    let len = LEN as u64;

    timing::measure(row, seconds, |who, calls| {
        let mut seconds = 0.0;
        for done in (0..calls).step_by(BATCH) {
            let started = Instant::now();
            for _ in 0..BATCH.min(calls - done) {
                if who == 0 {
                    stream.cast_into(&source, &mut target)?;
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
