//! Puts the weights and the buffers on the device.

use super::{Layer, Linear, Model, POSITIONS, State};
use crate::{config::Config, folder::Weights};
use anyhow::Result;
use castiron::quant::Scheme;
use castiron::{DType, Device, DynTensor, Expr, Mode, Order, Tensor};

impl<'c> Model<'c> {
    /// The scheme is for the layers' matrices. The embedding and the head keep their stored type.
    pub fn load(config: &'c Config, mut weights: Weights, scheme: Option<Scheme>, device: &Device) -> Result<Self> {
        let Config { width, mlp_width, heads, kv_heads, head_dim, .. } = *config;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let norm = |weights: &mut Weights, name: &str| -> Result<_> {
            Ok(weights.take(&format!("{name}.weight"), &[width])?.to_device(device)?)
        };
        let layer = |number| {
            let mut linear = |parts: &[(&str, usize)], columns, has_bias: bool| -> Result<_> {
                let mut stack = |suffix, trailing: &[usize]| {
                    let take = |&(name, rows)| {
                        weights.take(&format!("layers.{number}.{name}_proj.{suffix}"), &[&[rows], trailing].concat())
                    };
                    stacked(&parts.iter().map(take).collect::<Result<Vec<_>>>()?)
                };
                let (matrix, bias) = (stack("weight", &[columns])?, has_bias.then(|| stack("bias", &[])).transpose()?);
                let weight = match scheme {
                    Some(scheme) => matrix.quantize(scheme)?.to_device(device)?.lazy(),
                    None => matrix.to_device(device)?.lazy().cast(),
                };
                Ok(Linear { weight, bias: bias.map(|bias| bias.to_device(device)).transpose()? })
            };
            let qkv = [("self_attn.q", queries), ("self_attn.k", keys), ("self_attn.v", keys)];
            Ok(Layer {
                qkv: linear(&qkv, width, config.has_qkv_bias)?,
                output: linear(&[("self_attn.o", width)], queries, config.has_output_bias)?,
                gate: linear(&[("mlp.gate", mlp_width)], width, config.has_mlp_bias)?,
                up: linear(&[("mlp.up", mlp_width)], width, config.has_mlp_bias)?,
                down: linear(&[("mlp.down", width)], mlp_width, config.has_mlp_bias)?,
                attention_norm: norm(&mut weights, &format!("layers.{number}.input_layernorm"))?,
                mlp_norm: norm(&mut weights, &format!("layers.{number}.post_attention_layernorm"))?,
            })
        };
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        let norm = norm(&mut weights, "norm")?;

        // Of two tied tables, a folder may hold either or both.
        let names = ["embed_tokens.weight", "lm_head.weight"];
        let held = names.map(|name| weights.has(name));
        let mut table = |name| anyhow::Ok(weights.take(name, &[config.vocabulary, width])?.to_device(device)?);
        let (embedding, head) = match held {
            [_, false] if config.is_tied => table(names[0]).map(|both| (both.clone(), both))?,
            [false, _] if config.is_tied => table(names[1]).map(|both| (both.clone(), both))?,
            _ => (table(names[0])?, table(names[1])?),
        };
        weights.finish()?;
        Ok(Self { config, embedding, layers, norm, head: Linear { weight: head.lazy().cast(), bias: None } })
    }
}

/// One matrix with the rows of all these, so that one product serves for them all.
fn stacked(parts: &[DynTensor]) -> Result<DynTensor> {
    let dtype = if parts.iter().all(|part| part.dtype() == parts[0].dtype()) { parts[0].dtype() } else { DType::F32 };
    let bytes = parts.iter().map(|part| part.cast_to(dtype, Mode::new())?.to_bytes()).collect::<Result<Vec<_>, _>>()?;
    let (rows, len) = parts.iter().fold((0, 0), |(rows, len), part| (rows + part.shape()[0], len + part.len()));
    Ok(DynTensor::from_bytes(dtype, &bytes.concat(), [rows, len / rows])?)
}

impl State {
    /// Before the first of so many steps, with activations and caches of `dtype`.
    pub fn new(config: &Config, prompt: &[u32], steps: usize, dtype: DType, device: &Device) -> Result<Self> {
        let Config { width, heads, kv_heads, head_dim, .. } = *config;
        let positions = steps.next_multiple_of(POSITIONS);
        let buffer = |shape: &[usize]| DynTensor::zeros_of(dtype, shape, device);
        let cache = |_| Ok((buffer(&[kv_heads, positions, head_dim])?, buffer(&[kv_heads, head_dim, positions])?));
        // On the CPU, because `cos` and `sin` may differ between devices.
        let numbers = Tensor::from_vec((0..positions).map(|position| position as f32).collect(), [positions, 1])?;
        let angles = numbers.lazy() * &Tensor::from_vec(config.frequencies.clone(), [head_dim / 2])?;
        let table = |of: Expr<'_, f32>| of.cast_to(dtype, Mode::new()).eval_ordered(Order::RowMajor)?.to_device(device);
        Ok(Self {
            token: Tensor::from_vec(vec![prompt[0]], [])?.to_device(device)?,
            logits: Tensor::zeros([config.vocabulary], device)?,
            position: Tensor::zeros([], device)?,
            prompt: Tensor::from_vec(prompt.to_vec(), [prompt.len()])?.to_device(device)?,
            turns: [table(angles.cos())?, table(angles.sin())?],
            caches: (0..config.layers).map(cache).collect::<Result<_>>()?,
            residual: buffer(&[width])?,
            delta: buffer(&[width])?,
            normed: buffer(&[width])?,
            qkv: buffer(&[(heads + 2 * kv_heads) * head_dim])?,
            scores: Tensor::zeros([heads * positions], device)?,
            attended: buffer(&[heads * head_dim])?,
            gated: buffer(&[config.mlp_width])?,
        })
    }
}
