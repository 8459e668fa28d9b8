//! The files of a model's folder.

use anyhow::{Context, Result, bail, ensure};
use castiron::{DType, DynTensor};
use safetensors::SafeTensors;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Reads and parses a file, and names it in any error.
pub fn read<T>(folder: &Path, name: &str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let path = folder.join(name);
    let attempt = || {
        let bytes = std::fs::read(&path)?;
        ensure!(!bytes.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
        if !name.ends_with(".json") {
            return parse(&bytes);
        }
        let text = str::from_utf8(&bytes).context("it is not in UTF-8")?;
        parse(text.trim_start_matches('\u{feff}').as_bytes())
    };
    attempt().with_context(|| path.display().to_string())
}

/// The tensors that the model has not taken yet, on the CPU, by their names without `model.`.
pub struct Weights(BTreeMap<String, DynTensor>);

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    pub fn read(folder: &Path) -> Result<Self> {
        let shards: BTreeSet<String> = match [SINGLE, INDEX].map(|name| folder.join(name).exists()) {
            [true, _] => [SINGLE.into()].into(),
            [_, true] => read(folder, INDEX, |json| Ok(serde_json::from_slice::<Index>(json)?))?
                .weight_map
                .into_values()
                .collect(),
            _ => bail!("{} has neither {SINGLE} nor {INDEX}, and this reads no other format", folder.display()),
        };
        let mut weights = Self(BTreeMap::new());
        shards.iter().try_for_each(|shard| read(folder, shard, |bytes| weights.add(bytes)))?;
        Ok(weights)
    }

    fn add(&mut self, shard: &[u8]) -> Result<()> {
        for (name, stored) in SafeTensors::deserialize(shard)?.iter() {
            let dtype = stored.dtype().to_string().parse()?;
            ensure!(matches!(dtype, DType::F32 | DType::BF16 | DType::F16), "{name} is {dtype}, not f32, bf16 or f16");
            let tensor = DynTensor::from_bytes(dtype, stored.data(), stored.shape())?;
            ensure!(
                self.0.insert(name.trim_start_matches("model.").into(), tensor).is_none(),
                "{name} is stored twice"
            );
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<DynTensor> {
        let tensor = self.0.remove(name).with_context(|| format!("the weights lack {name}"))?;
        ensure!(tensor.shape() == shape, "{name} has shape {:?}, but config.json makes it {shape:?}", tensor.shape());
        Ok(tensor)
    }

    /// A tensor that is left over means another model. Old folders also hold RoPE's frequencies.
    pub fn finish(self) -> Result<()> {
        match self.0.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
            Some(name) => bail!("the weights have {name}, which is no part of the model in config.json"),
            None => Ok(()),
        }
    }
}
