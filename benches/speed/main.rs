//! castiron's benchmark. `cargo bench -- --help` lists the options, and docs/performance.md explains the method.

mod catalogue;
mod check;
mod counts;
mod data;
mod first_call;
mod formulas;
mod job;
#[cfg(feature = "cuda")]
mod launch;
mod options;
mod pairs;
mod peers;
mod python;
mod quantizers;
mod record;
mod reductions;
mod report;
mod rig;
mod shapes;
mod steps;
mod sweep;
mod targets;
mod throughput;
mod timing;
#[cfg(feature = "cuda")]
mod transfer;
mod work;

use options::Options;
use record::{Run, Section};
use report::Journal;
use rig::Rig;
use std::process::ExitCode;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` starts benchmarks too, but without this flag.
    if !args.iter().any(|arg| arg == "--bench") {
        eprintln!("skipped: the benchmark runs under `cargo bench`, or with --bench");
        return ExitCode::SUCCESS;
    }
    match Options::parse(&args).and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    if options.wants_help {
        print!("{}", options::HELP);
        return Ok(());
    }
    if let Some(device) = &options.first_call {
        return first_call::serve(device);
    }
    if options.only_compiles {
        return pairs::compile_part(options);
    }
    #[cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
    if !options.only_checks {
        restart_with_streaming_memcpy()?;
    }
    if let Some(sweep) = &options.sweep {
        return sweep::run(sweep, options);
    }
    let mut run = Run::empty();
    for file in &options.from {
        run.absorb(Run::read(file)?);
    }
    run.sections.iter_mut().for_each(targets::judge_again);
    if options.from.is_empty() {
        rig::for_each(options, |rig| {
            let section = Section::new(rig, options);
            measure(rig, options, &mut Journal::new(&mut run, section, options))
        })?;
    }
    report::publish(&run, options)?;
    match run.rows().filter(|row| row.failure.is_some()).count() {
        0 if run.rows().next().is_none() => Err("no row ran; check the filter and the sizes".into()),
        0 => Ok(()),
        failed => Err(format!("{failed} rows FAILED").into()),
    }
}

/// glibc's `memcpy` bypasses the cache only above a size that can be hundreds of megabytes, and below that runs at about
/// half the speed, which would flatter castiron. The size can be set only as a process starts.
#[cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
fn restart_with_streaming_memcpy() -> Result<()> {
    use std::{env, os::unix::process::CommandExt, process::Command};
    const SETTING: &str = "glibc.cpu.x86_non_temporal_threshold";
    let settings = env::var("GLIBC_TUNABLES").unwrap_or_default();
    if settings.contains(SETTING) {
        return Ok(());
    }
    let settings = format!("{SETTING}={}:{settings}", 16 << 20);
    let mut command = Command::new(env::current_exe()?);
    Err(command.args(env::args_os().skip(1)).env("GLIBC_TUNABLES", settings.trim_end_matches(':')).exec().into())
}

fn measure(rig: &mut dyn Rig, options: &Options, journal: &mut Journal<'_>) -> Result<()> {
    throughput::run(rig, options, journal)?;
    if options.part.is_some() || options.counts {
        return Ok(());
    }
    #[cfg(feature = "cuda")]
    if rig.device().is_cuda() {
        transfer::run(rig, options, journal)?;
        launch::run(rig, options, journal)?;
    }
    python::run(rig, options, journal)?;
    first_call::run(rig, options, journal)
}
