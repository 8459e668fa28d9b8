//! Telling from names that a tensor is quantised in a way that castiron cannot undo.

use crate::checkpoint::Entry;
use castiron::DType;
use std::collections::HashMap;

/// Words in the last part of the name of a tensor that helps to decode another.
const MARKS: &[&str] = &["scale", "zero", "absmax", "quant_", "codebook"];
/// Such last parts that do not repeat the name of their weight: GPTQ, AWQ, MLX, HQQ, bitsandbytes, EXL and others.
const SIBLINGS: &[&str] = &["scale", "scales", "_scale", "scale_weight", "w_scale", "q_scale", "qzeros", "scb", "suh"];
/// Words in the last part of a quantised weight's name.
const WEIGHTS: &[&str] = &["weight", "kernel", "w_q", "_data", "trellis", "codes"];
/// Endings that the elements' name has and their scales' name lacks.
const ENDINGS: &[&str] = &["blocks", "packed", "qdata", "data"];

/// A name's module and its last part, the latter in lower case.
fn split(name: &str) -> (&str, String) {
    let (module, leaf) = name.rsplit_once('.').unwrap_or(("", name));
    (module, leaf.to_ascii_lowercase())
}

/// The tensors of one model whose names suggest a scale, by module.
#[derive(Default)]
pub struct Suspects<'a>(HashMap<&'a str, Vec<(&'a str, String)>>);

impl<'a> Suspects<'a> {
    pub fn add(&mut self, name: &'a str) {
        let (module, leaf) = split(name);
        if MARKS.iter().any(|mark| leaf.contains(mark)) || SIBLINGS.contains(&&*leaf) || leaf == "biases" {
            self.0.entry(module).or_default().push((name, leaf));
        }
    }

    /// The tensors that seem to hold this one's scales, the likeliest first, and then those that go with them.
    pub fn companions(&self, entry: &Entry) -> Vec<&'a str> {
        let is_packed = match entry.storage.dtype {
            Some(DType::Bool | DType::I64 | DType::U64) => false,
            dtype => entry.storage.bits <= 8 || dtype.is_some_and(DType::is_integer),
        };
        if !is_packed {
            return Vec::new();
        }
        let (module, leaf) = split(&entry.name);
        let stem = ENDINGS.iter().find_map(|ending| leaf.strip_suffix(ending)).unwrap_or(&leaf).trim_end_matches('_');
        let is_weight = entry.shape.len() >= 2 && WEIGHTS.iter().any(|word| leaf.contains(word));
        let is_scale = |other: &str| {
            other.strip_prefix(stem).is_some_and(|rest| rest.starts_with('_') || stem.is_empty())
                || (is_weight && SIBLINGS.contains(&other))
        };
        let within = |module| self.0.get(module).into_iter().flatten().filter(|(name, _)| *name != &*entry.name);
        let mut found: Vec<_> = within(module).filter(|(_, leaf)| is_scale(leaf)).chain(within(&entry.name)).collect();
        found.sort_by_key(|(_, leaf)| !leaf.contains("scale"));
        if !found.is_empty() && !module.is_empty() {
            found.extend(within(module));
        }
        found.into_iter().map(|(name, _)| *name).collect()
    }
}

/// The weight's name, if this name can only be that of a weight's scale.
pub fn weight_of(name: &str) -> Option<&str> {
    let of_weight = |suffix| name.strip_suffix(suffix).filter(|weight: &&str| weight.ends_with("weight"));
    name.strip_suffix(super::FP8_BLOCK.suffix).or_else(|| ["_scale", "_scale_2"].into_iter().find_map(of_weight))
}
