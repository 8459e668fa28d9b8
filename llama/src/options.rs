//! The command line.

use anyhow::{Context, Result, anyhow, bail};
use castiron::quant::{Group, Scheme};
use castiron::{DType, Device};
use lexopt::{Arg, Parser, ValueExt};
use std::{num::NonZeroUsize, path::PathBuf};

const USAGE: &str = "\
usage: castiron-llama MODEL_FOLDER --prompt TEXT [OPTION...]

  --prompt TEXT        The text to continue. No chat template is applied
  --tokens N           How many new tokens to make [32]
  --device DEVICE      cpu, cuda, cuda:N or auto [auto]
  --weights FORMAT     stored, fp8 or nvfp4, for the layers' matrices [stored]
  --activations TYPE   f32, bf16 or f16 [f32]
  --dependent-launch   On sm_90 and later, let each kernel start while the one before it finishes
  --ids                Print the tokens' numbers in place of their text";

pub struct Options {
    pub folder: PathBuf,
    pub prompt: String,
    pub tokens: usize,
    pub device: Device,
    pub weights: Option<Scheme>,
    pub activations: DType,
    pub dependent_launch: bool,
    pub ids: bool,
}

impl Options {
    pub fn from_arguments() -> Result<Self> {
        let (mut folder, mut prompt, mut tokens, mut device) = (None, None, 32, None);
        let (mut weights, mut activations, mut dependent_launch, mut ids) = (None, DType::F32, false, false);
        let mut parser = Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Arg::Value(path) if folder.is_none() => folder = Some(path.into()),
                Arg::Long("prompt") => prompt = Some(parser.value()?.string()?),
                Arg::Long("tokens") => {
                    tokens = parser.value()?.parse::<NonZeroUsize>().map_err(|it| anyhow!("--tokens: {it}"))?.get()
                }
                Arg::Long("device") => device = Some(parser.value()?.string()?.parse()?),
                Arg::Long("weights") => {
                    weights = match parser.value()?.string()?.to_lowercase().as_str() {
                        "stored" => None,
                        "fp8" => Some(Scheme::fp8(DType::F8E4M3, Group::Row)),
                        "nvfp4" => Some(Scheme::NVFP4),
                        other => bail!("--weights is stored, fp8 or nvfp4, not {other:?}"),
                    }
                }
                Arg::Long("activations") => {
                    activations = match parser.value()?.string()?.parse()? {
                        dtype @ (DType::F32 | DType::BF16 | DType::F16) => dtype,
                        other => bail!("--activations is f32, bf16 or f16, not {other}"),
                    }
                }
                Arg::Long("dependent-launch") => dependent_launch = true,
                Arg::Long("ids") => ids = true,
                Arg::Short('h') | Arg::Long("help") => {
                    println!("{USAGE}");
                    std::process::exit(0);
                }
                other => bail!("{}\n\n{USAGE}", other.unexpected()),
            }
        }
        let folder = folder.with_context(|| format!("no MODEL_FOLDER was given\n\n{USAGE}"))?;
        let prompt = prompt.with_context(|| format!("no --prompt was given\n\n{USAGE}"))?;
        let device = device.unwrap_or_else(Device::auto);
        Ok(Self { folder, prompt, tokens, device, weights, activations, dependent_launch, ids })
    }
}
