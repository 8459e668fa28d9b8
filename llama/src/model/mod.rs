//! The model, one token at a time. At batch size 1, matrix products and attention are sums of products.

mod load;

use crate::config::Config;
use castiron::{Dyn, DynTensor, Expr, INFER, Pass, Result, Tensor, nn};

/// Attention covers a multiple of this many positions, which keeps its rows whole vectors.
const POSITIONS: usize = 32;

pub struct Model<'c> {
    config: &'c Config,
    embedding: DynTensor,
    layers: Vec<Layer>,
    norm: DynTensor,
    head: Linear,
}

struct Layer {
    attention_norm: DynTensor,
    qkv: Linear,
    output: Linear,
    mlp_norm: DynTensor,
    gate: Linear,
    up: Linear,
    down: Linear,
}

struct Linear {
    /// A cast of the stored matrix, or a quantised one's elements times its scales. Either happens inside the product.
    weight: Expr<'static, f32>,
    bias: Option<DynTensor>,
}

impl Linear {
    /// A column of the activations' type, summed in `f32`.
    fn apply(&self, x: &DynTensor) -> Expr<'static, Dyn> {
        let sums = (&self.weight * x.lazy().cast::<f32>()).sum(-1);
        self.bias.iter().fold(sums, |sums, bias| sums + bias.lazy().cast::<f32>()).cast_like(&x.lazy())
    }
}

/// All that changes from step to step. It stays on the device, so every step is the same launches on the same buffers.
pub struct State {
    /// What the next step reads: the prompt's next token, or after that the likeliest one.
    pub token: Tensor<u32>,
    pub logits: Tensor<f32>,
    position: Tensor<i64>,
    prompt: Tensor<u32>,
    /// RoPE's cosines and sines, `[position, head_dim / 2]`.
    turns: [DynTensor; 2],
    /// Each layer's keys, `[kv_head, position, head_dim]`, and values, `[kv_head, head_dim, position]`.
    caches: Vec<(DynTensor, DynTensor)>,
    residual: DynTensor,
    /// What the last attention or MLP has yet to add to the residual.
    delta: DynTensor,
    normed: DynTensor,
    qkv: DynTensor,
    scores: Tensor<f32>,
    attended: DynTensor,
    gated: DynTensor,
}

impl Model<'_> {
    /// Takes in `state.token`, and leaves the logits and the next token. `seen` is at least the number of this step,
    /// from 1. Any more gives the same logits, because the positions that are masked add zeros to each sum.
    pub fn step(&self, state: &mut State, seen: usize) -> Result<()> {
        let embedded = self.embedding.take(0, &state.token).cast_like(&state.delta.lazy());
        let mut pass = Pass::new();
        pass.write(&mut state.delta, embedded);
        pass.write(&mut state.residual, Expr::scalar(0f32).cast_like(&state.normed.lazy()));
        pass.run()?;
        for (number, layer) in self.layers.iter().enumerate() {
            self.add_and_norm(state, &layer.attention_norm)?;
            store(layer.qkv.apply(&state.normed), &mut state.qkv)?;
            self.turn_and_cache(state, number)?;
            self.attend(state, number, seen.next_multiple_of(POSITIONS))?;
            store(layer.output.apply(&state.attended), &mut state.delta)?;

            self.add_and_norm(state, &layer.mlp_norm)?;
            store(nn::swiglu(layer.gate.apply(&state.normed), layer.up.apply(&state.normed)), &mut state.gated)?;
            store(layer.down.apply(&state.gated), &mut state.delta)?;
        }
        self.add_and_norm(state, &self.norm)?;
        self.head.apply(&state.normed).cast().eval_into(&mut state.logits.view_mut()?.unsqueeze(1)?)?;

        state.position.view_mut()?.update(|position| position + 1)?;
        let (given, likeliest) = (state.prompt.take(0, &state.position), state.logits.lazy().argmax(0).cast::<u32>());
        let next = state.position.lazy().lt(state.prompt.len() as i64).select(given, likeliest);
        next.eval_into(&mut state.token.view_mut()?.unsqueeze(0)?)
    }

    fn add_and_norm(&self, State { residual, delta, normed, .. }: &mut State, weight: &DynTensor) -> Result<()> {
        let mut pass = Pass::new();
        let sum = pass.update(residual, |old| old + &*delta);
        pass.write(normed, nn::llama_rms_norm(sum, weight, self.config.eps));
        pass.run()
    }

    /// Turns the queries and the keys in place, and adds the keys and the values to the layer's cache.
    fn turn_and_cache(&self, State { qkv, turns, position, caches, .. }: &mut State, layer: usize) -> Result<()> {
        let Config { heads, kv_heads, head_dim, .. } = *self.config;
        let (mut turned, values) = qkv.view_mut()?.reshape_view([INFER, head_dim])?.split_at(0, heads + kv_heads)?;
        let [cos, sin] = turns.each_ref().map(|table| table.take(0, &*position));
        let mut pass = Pass::new();
        pass.update(nn::Pairing::Halves.split_mut(turned.view_mut())?, |halves| nn::rope(halves, cos, sin));
        pass.run()?;

        let (key_cache, value_cache) = &mut caches[layer];
        let mut pass = Pass::new();
        pass.put(key_cache, 1, &*position, &turned.view().slice(0, heads..)?);
        pass.put(value_cache, 2, &*position, &values.view());
        pass.run()
    }

    /// The axes are the head of keys, the head of queries that it serves, and then a matrix's two.
    fn attend(&self, state: &mut State, layer: usize, positions: usize) -> Result<()> {
        let Config { heads, kv_heads, head_dim, .. } = *self.config;
        let wide = |tensor: DynTensor| tensor.lazy().cast::<f32>();
        let (keys, values) = &state.caches[layer];
        let keys = wide(keys.slice(1, ..positions)?.unsqueeze(1)?);
        let values = wide(values.slice(2, ..positions)?.unsqueeze(1)?);
        let queries = wide(state.qkv.slice(0, ..heads * head_dim)?.reshape_view([kv_heads, INFER, 1, head_dim])?);
        let mut scores = state.scores.view_mut()?.slice(0, ..heads * positions)?;
        scores = scores.reshape_view([kv_heads, INFER, 1, positions])?;

        (keys * queries).sum(-1).eval_into(&mut scores.view_mut().transpose(2, 3)?)?;
        scores.update(|scores| {
            let scaled = &scores * (head_dim as f32).sqrt().recip();
            nn::softmax(scores.index(-1).le(&state.position).select(scaled, f32::NEG_INFINITY), -1)
        })?;
        let attended = (values * &scores.view()).sum(-1).cast_like(&state.attended.lazy());
        attended.eval_into(&mut state.attended.view_mut()?.reshape_view([kv_heads, INFER, head_dim, 1])?)
    }
}

/// Writes a product's column to a vector.
fn store(column: Expr<'_, Dyn>, vector: &mut DynTensor) -> Result<()> {
    column.eval_into(&mut vector.view_mut()?.unsqueeze(1)?)
}
