//! The wait for a process's first cast, which on a GPU loads the compiler and compiles, or reads the disk cache.

use crate::options::Options;
use crate::record::{Group, Kind, Row};
use crate::rig::Rig;
use crate::timing::Spread;
use crate::{Result, report::Journal};
use castiron::{Device, Tensor, bf16};
use std::{ffi::OsStr, process::Command, time::Instant};

const LEN: usize = 1024;

pub fn run(rig: &dyn Rig, options: &Options, journal: &mut Journal<'_>) -> Result<()> {
    let cache = tempfile::tempdir()?;
    let rows = [("first call", OsStr::new("off")), ("first call, disk cache", cache.path().as_os_str())];
    let count = match rig.kind() {
        Kind::Cuda => 2,
        _ => usize::from(rig.threads() == 1),
    };
    for (name, cache) in rows.into_iter().take(count).filter(|row| options.selects(row.0)) {
        let mut row = Row::new(name, Group::Latency, LEN, 6 * LEN);
        // The first process fills the cache, and the system's own.
        let processes = if rig.is_timed(options) { 4 } else { 2 };
        let samples: Result<Vec<_>> = (0..processes).map(|_| in_new_process(rig.device(), cache)).collect();
        let timed = samples.as_ref().ok().filter(|_| rig.is_timed(options));
        row.seconds = timed.map(|samples| Spread::of(samples[1..].iter().copied()));
        journal.add(row, samples.map(drop))?;
    }
    Ok(())
}

fn in_new_process(device: &Device, cache: &OsStr) -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--bench", "--first-call", &device.to_string()]).env("CASTIRON_CACHE", cache);
    // The driver has a cache of its own.
    let output = command.env("CUDA_CACHE_DISABLE", "1").output()?;
    let seconds = String::from_utf8_lossy(&output.stdout).trim().parse();
    seconds.map_err(|_| String::from_utf8_lossy(&output.stderr).trim().into())
}

/// The new process's side: prints the seconds from the call until its result is ready.
pub fn serve(device: &str) -> Result<()> {
    let device: Device = device.parse()?;
    let values: Vec<f32> = std::iter::repeat_with(fastrand::f32).take(LEN).collect();
    let source = Tensor::from_vec(values.clone(), [LEN])?.to_device(&device)?;
    device.synchronize()?;
    let started = Instant::now();
    let result = source.cast::<bf16>()?;
    device.synchronize()?;
    let seconds = started.elapsed().as_secs_f64();
    if !result.to_vec()?.into_iter().eq(values.into_iter().map(castiron::cast::<bf16>)) {
        return Err("castiron gives other values than the scalar cast".into());
    }
    println!("{seconds}");
    Ok(())
}
