//! castiron's benchmark. `cargo bench -- --help` lists the options, and docs/performance.md explains the method.

mod catalogue;
mod check;
mod data;
mod first_call;
mod job;
#[cfg(feature = "cuda")]
mod launch;
mod options;
mod peers;
mod quantizers;
mod record;
mod report;
mod rig;
mod sweep;
mod targets;
mod throughput;
mod timing;
#[cfg(feature = "cuda")]
mod transfer;
mod work;

use options::Options;
use record::{Run, Section};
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
    if let Some(sweep) = &options.sweep {
        return sweep::run(sweep, options);
    }
    let mut run = Run::empty();
    for file in &options.from {
        run.absorb(Run::read(file)?);
    }
    if options.from.is_empty() {
        rig::for_each(options, |rig| measure(rig, options).map(|section| run.sections.push(section)))?;
    }
    report::publish(&run, options)?;
    match run.rows().filter(|row| row.failure.is_some()).count() {
        0 if run.rows().next().is_none() => Err("no row ran; check the filter and the sizes".into()),
        0 => Ok(()),
        failed => Err(format!("{failed} rows FAILED").into()),
    }
}

fn measure(rig: &mut dyn Rig, options: &Options) -> Result<Section> {
    let mut section = Section::new(rig, options);
    throughput::run(rig, options, &mut section)?;
    #[cfg(feature = "cuda")]
    if rig.device().is_cuda() {
        transfer::run(rig, options, &mut section);
        launch::run(rig, options, &mut section);
    }
    first_call::run(rig, options, &mut section)?;
    Ok(section)
}
