//! Generates text from a Llama-family folder, with nothing but castiron's expressions. The model is in `model/mod.rs`.

mod config;
mod folder;
mod model;
mod options;

use anyhow::{Context, Error, Result, ensure};
use castiron::cuda::StreamExt;
use castiron::cudarc::driver::{CudaGraph, sys};
use castiron::{Device, bytemuck};
use config::Config;
use folder::Weights;
use model::{Model, State};
use options::Options;
use sha2::{Digest, Sha256};
use std::io::{IsTerminal, Write};
use std::{process::ExitCode, time::Instant};
use tokenizers::{DecodeOptions, EncodeOptions};

fn main() -> ExitCode {
    // Inside the pool, threads stay awake from one small product to the next.
    match rayon::scope(|_| run(&Options::from_arguments()?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let config = Config::read(&options.folder)?;
    let tokenizer = folder::read(&options.folder, "tokenizer.json", |json| {
        tokenizers::from_bytes(json).map_err(Error::from_boxed)
    })?;
    let whole = EncodeOptions::default().without_padding().without_truncation();
    let mut tokens =
        tokenizer.encode(options.prompt.as_str(), &whole).wait().map_err(Error::from_boxed)?[0].ids().to_vec();
    config.check_request(&tokens, options.tokens)?;

    // The default stream cannot be captured.
    let own_stream = options.device.cuda_stream().map(|default| default.context().new_stream()).transpose()?;
    let device = own_stream.map_or(options.device.clone(), |stream| stream.device());
    let device = if options.dependent_launch { device.with_dependent_launch() } else { device };
    let (prompt_len, steps) = (tokens.len(), tokens.len() + options.tokens - 1);
    let model = Model::load(&config, Weights::read(&options.folder)?, options.weights, &device)?;
    let mut state = State::new(&config, &tokens, steps, options.activations, &device)?;
    let graph = capture(&device, || model.step(&mut state, steps))?;

    let (mut hash, mut started) = (Sha256::new(), Instant::now());
    for seen in 1..=steps {
        if seen == prompt_len {
            started = Instant::now();
        }
        match &graph {
            Some(graph) => graph.launch()?,
            None => model.step(&mut state, seen)?,
        }
        let logits = state.logits.to_vec()?;
        ensure!(logits.iter().fold(true, |all, it| all & it.is_finite()), "the logits of step {seen} are not finite");
        hash.update(bytemuck::cast_slice(&logits));
        if seen >= prompt_len {
            tokens.extend(state.token.to_vec()?);
        }
    }
    let speed = options.tokens as f64 / started.elapsed().as_secs_f64();

    let mut out = std::io::stdout();
    let text = match options.ids {
        true => format!("{tokens:?}"),
        false => tokenizer.decode(&tokens, &DecodeOptions::keep_specials()).map_err(Error::from_boxed)?,
    };
    writeln!(out, "{}", if out.is_terminal() { printable(&text) } else { text })?;
    writeln!(out, "{speed:.1} tokens/s on {device}: {}", device.description())?;
    Ok(writeln!(out, "logits {:x}", hash.finalize())?)
}

/// On CUDA, compiles the work and records it as a graph, without running it. Other devices have no graphs.
fn capture(device: &Device, work: impl FnOnce() -> castiron::Result<()>) -> Result<Option<CudaGraph>> {
    let Some(stream) = device.cuda_stream() else { return Ok(None) };
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let outcome = work();
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    outcome?;
    graph?.context("nothing was captured").map(Some)
}

/// Spells out the characters that a terminal would take as commands.
fn printable(text: &str) -> String {
    let is_command = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    text.chars().map(|c| if is_command(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}
