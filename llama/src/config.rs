//! `config.json`, as any version of transformers saves it.

use crate::folder;
use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{f64::consts::TAU, num::NonZeroU32, path::Path};

pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    /// Each serves `heads / kv_heads` neighbouring heads of queries.
    pub kv_heads: usize,
    pub head_dim: usize,
    pub eps: f64,
    pub is_tied: bool,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    /// How far each of a head's pairs turns from one position to the next.
    pub frequencies: Vec<f32>,
    /// The most positions for which this is the model, and the key that says so.
    longest: (usize, &'static str),
}

/// A key that is missing and one that is null mean the same.
fn optional<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    serde_json::from_value(json[key].clone()).with_context(|| format!("`{key}`"))
}

fn required<T: DeserializeOwned>(json: &Value, key: &str) -> Result<T> {
    optional(json, key)?.with_context(|| format!("`{key}` is missing"))
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        folder::read(folder, "config.json", |bytes| Self::new(&serde_json::from_slice(bytes)?))
    }

    fn new(json: &Value) -> Result<Self> {
        let flag = |key| optional(json, key).map(Option::unwrap_or_default);
        let size = |key, default: Option<usize>| {
            let given = optional::<NonZeroU32>(json, key)?.map(|size| size.get() as usize);
            given.or(default).with_context(|| format!("`{key}` is missing"))
        };
        let (has_qkv_bias, has_output_bias, has_window) = match required::<String>(json, "model_type")?.as_str() {
            "llama" => (flag("attention_bias")?, flag("attention_bias")?, false),
            "mistral" => (false, false, true),
            "qwen2" => (true, false, flag("use_sliding_window")?),
            other => bail!("`model_type` is {other:?}, and this runs llama, mistral and qwen2"),
        };
        let activation = optional(json, "hidden_act")?.unwrap_or(String::from("silu"));
        ensure!(matches!(&*activation, "silu" | "swish"), "`hidden_act` is {activation:?}, and this runs only silu");
        ensure!(
            json["quantization_config"].is_null(),
            "it has a `quantization_config`; give the unquantised folder, and choose a format with --weights"
        );

        let (width, heads) = (size("hidden_size", None)?, size("num_attention_heads", None)?);
        let (kv_heads, head_dim) = (size("num_key_value_heads", Some(heads))?, size("head_dim", Some(width / heads))?);
        ensure!(heads % kv_heads == 0, "`num_key_value_heads` is {kv_heads}, which does not divide the {heads} heads");
        ensure!(head_dim % 2 == 0, "`head_dim` is {head_dim}, and RoPE turns pairs");
        let mut longest = (size("max_position_embeddings", Some(2048))?, "max_position_embeddings");
        if has_window {
            longest = longest.min((size("sliding_window", Some(usize::MAX))?, "sliding_window"));
        }
        Ok(Self {
            vocabulary: size("vocab_size", None)?,
            width,
            mlp_width: size("intermediate_size", None)?,
            layers: size("num_hidden_layers", None)?,
            heads,
            kv_heads,
            head_dim,
            eps: optional(json, "rms_norm_eps")?.unwrap_or(1e-6),
            is_tied: flag("tie_word_embeddings")?,
            has_qkv_bias,
            has_output_bias,
            has_mlp_bias: flag("mlp_bias")?,
            frequencies: frequencies(json, head_dim)?,
            longest,
        })
    }

    pub fn check_request(&self, prompt: &[u32], new: usize) -> Result<()> {
        let (len, (longest, key)) = (prompt.len(), self.longest);
        let highest = *prompt.iter().max().context("the prompt has no tokens")? as usize;
        ensure!(highest < self.vocabulary, "the prompt has token {highest}, but `vocab_size` is {}", self.vocabulary);
        ensure!(len.saturating_add(new) <= longest, "{len} tokens and {new} new ones exceed the `{key}` of {longest}");
        Ok(())
    }
}

/// Before version 5, transformers has `rope_theta` beside `rope_scaling`. Since then, both are in `rope_parameters`.
fn frequencies(json: &Value, head_dim: usize) -> Result<Vec<f32>> {
    let is_old = json["rope_scaling"].as_object().is_some_and(|scaling| !scaling.is_empty());
    let rope = &json[if is_old { "rope_scaling" } else { "rope_parameters" }];
    let either = |key| anyhow::Ok(optional::<f64>(rope, key)?.or(optional(json, key)?));
    let (theta, part) = (either("rope_theta")?.unwrap_or(1e4), either("partial_rotary_factor")?.unwrap_or(1.0));
    ensure!(part == 1.0, "`partial_rotary_factor` is {part}, and this turns whole heads");

    let kind: Option<String> = optional(rope, "rope_type")?.or(optional(rope, "type")?);
    let scaled = |pair: usize| {
        let frequency = theta.powf(-2.0 * pair as f64 / head_dim as f64);
        let kept = match kind.as_deref() {
            // Dynamic scaling starts past `max_position_embeddings`.
            None | Some("default" | "dynamic") => return Ok(frequency as f32),
            Some("linear") => 0.0,
            // Pairs that turned often in the original context keep their speed.
            Some("llama3") => {
                let turns = frequency * required::<f64>(rope, "original_max_position_embeddings")? / TAU;
                let (low, high): (f64, f64) = (required(rope, "low_freq_factor")?, required(rope, "high_freq_factor")?);
                ((turns - low) / (high - low)).clamp(0.0, 1.0)
            }
            Some(other) => bail!("`rope_type` is {other:?}, and this runs default, dynamic, linear and llama3"),
        };
        Ok((frequency * (kept + (1.0 - kept) / required::<f64>(rope, "factor")?)) as f32)
    };
    (0..head_dim / 2).map(scaled).collect()
}
