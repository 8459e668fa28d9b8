//! Folders of random weights, and runs of the program on them.

use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::{path::PathBuf, process::Command};
use tempfile::TempDir;

/// Each tensor's shape and `bf16` bytes.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

pub struct Folder {
    root: TempDir,
    pub config: Value,
    pub tensors: Tensors,
}

impl Folder {
    /// With untied tables, and a head size that does not follow from the width.
    pub fn tiny() -> Self {
        Self::random(json!({
            "model_type": "llama", "vocab_size": 100, "hidden_size": 96, "intermediate_size": 144,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
            "max_position_embeddings": 128,
        }))
    }

    /// Its tokens are the letters from `a` to `z`.
    pub fn random(config: Value) -> Self {
        let size = |key: &str| config[key].as_u64().unwrap() as usize;
        let [width, mlp, vocabulary] = ["hidden_size", "intermediate_size", "vocab_size"].map(size);
        let [queries, keys] = ["num_attention_heads", "num_key_value_heads"].map(|key| size(key) * size("head_dim"));
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![vocabulary, width]),
            ("lm_head".to_owned(), vec![vocabulary, width]),
            ("model.norm".to_owned(), vec![width]),
        ];
        for layer in 0..size("num_hidden_layers") {
            let parts = [
                ("input_layernorm", vec![width]),
                ("post_attention_layernorm", vec![width]),
                ("self_attn.q_proj", vec![queries, width]),
                ("self_attn.k_proj", vec![keys, width]),
                ("self_attn.v_proj", vec![keys, width]),
                ("self_attn.o_proj", vec![width, queries]),
                ("mlp.gate_proj", vec![mlp, width]),
                ("mlp.up_proj", vec![mlp, width]),
                ("mlp.down_proj", vec![width, mlp]),
            ];
            shapes.extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let tensor = |(name, shape): (String, Vec<usize>)| {
            // The high byte keeps its sign, and puts a norm's weights near 1 and a matrix's near 1/16.
            let (mut bytes, exponent) =
                (vec![0; 2 * shape.iter().product::<usize>()], if shape.len() == 1 { 0x3f } else { 0x3d });
            rng.fill(&mut bytes);
            bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x80 | exponent);
            (name + ".weight", (shape, bytes))
        };
        let tensors = shapes.into_iter().map(tensor).collect();
        let folder = Self { root: TempDir::new().unwrap(), config, tensors };
        let letters: BTreeMap<char, u32> = ('a'..='z').zip(0..).collect();
        let tokenizer =
            json!({"version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": letters, "merges": []}});
        folder.write("tokenizer.json", tokenizer.to_string());
        folder.changed(|_| {})
    }

    /// Saves the configuration and the tensors after a change.
    pub fn changed(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self.write("config.json", self.config.to_string());
        self.write_tensors("model.safetensors", |_| true);
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_tensors(&self, file: &str, is_chosen: impl Fn(&str) -> bool) {
        let chosen = self.tensors.iter().filter(|(name, _)| is_chosen(name));
        let views =
            chosen.map(|(name, (shape, bytes))| (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap()));
        self.write(file, safetensors::serialize(views, None).unwrap());
    }

    /// Makes 4 tokens on the CPU, unless the arguments say otherwise. Gives the lines of the output, or the error.
    pub fn run(&self, arguments: &str, settings: &[(&str, &str)]) -> Result<Vec<String>, String> {
        let program =
            std::env::var_os("CARGO_BIN_EXE_castiron-llama").unwrap_or(env!("CARGO_BIN_EXE_castiron-llama").into());
        let arguments = "--prompt abc --tokens 4 --device cpu --ids".split(' ').chain(arguments.split_whitespace());
        let output = Command::new(program)
            .arg(self.root.path())
            .args(arguments)
            .envs(settings.iter().copied())
            .output()
            .unwrap();
        match output.status.code() {
            Some(0) => Ok(String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()),
            Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
            _ => panic!("it crashed: {output:?}"),
        }
    }

    #[track_caller]
    pub fn hash(&self, arguments: &str) -> String {
        self.run(arguments, &[]).unwrap().pop().unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, words: &[&str]) {
        let message = self.run(arguments, &[]).expect_err("it should have failed");
        assert!(words.iter().all(|word| message.contains(word)), "`{message}` should mention {words:?}");
    }
}
