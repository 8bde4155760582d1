//! The decoder: an embedding, blocks and a head. Between stages flow the residual stream and the rotation.

use super::config::Config;
use super::{Blueprint, Footprint, Role, Stage};
use crate::data::{Pack, Target};
use crate::error::Result;
use crate::ops::{Compute, Graph, Heads, Linear, ParamId, RmsNorm, Rotation, Value, logits_bytes};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

pub(super) fn blueprint(config: &Config) -> Blueprint {
    let Config { width, mlp_width, heads, .. } = *config;
    let (query_width, key_width) = (heads.query * heads.width, heads.key_value * heads.width);
    let norm = |model: &mut Blueprint, name: &str| RmsNorm {
        weight: model.param(&format!("{name}.weight"), &[width], Role::Gain),
        epsilon: config.norm_epsilon,
    };

    let mut model = Blueprint::default();
    let table = model.param(EMBEDDING, &[config.vocabulary, width], Role::Table);
    model.stage(Embedding {
        width: width as usize,
        table,
        padding_token: config.padding_token,
        frequencies: config.rope_frequencies.clone(),
    });
    for layer in 0..config.layers {
        let named = |part: &str| format!("model.layers.{layer}.{part}");
        let attention_norm = norm(&mut model, &named("input_layernorm"));
        let mlp_norm = norm(&mut model, &named("post_attention_layernorm"));
        let mut linear = |part: &str, outputs, inputs, has_bias: bool| Linear {
            weight: model.param(&named(&format!("{part}.weight")), &[outputs, inputs], Role::Linear),
            bias: has_bias.then(|| model.param(&named(&format!("{part}.bias")), &[outputs], Role::Bias)),
        };
        let block = Block {
            width: width as usize,
            mlp_width: mlp_width as usize,
            heads,
            attention_norm,
            query: linear("self_attn.q_proj", query_width, width, config.attention_bias),
            key: linear("self_attn.k_proj", key_width, width, config.attention_bias),
            value: linear("self_attn.v_proj", key_width, width, config.attention_bias),
            output: linear("self_attn.o_proj", width, query_width, config.attention_bias),
            mlp_norm,
            gate: linear("mlp.gate_proj", mlp_width, width, config.mlp_bias),
            up: linear("mlp.up_proj", mlp_width, width, config.mlp_bias),
            down: linear("mlp.down_proj", width, mlp_width, config.mlp_bias),
        };
        model.layer(block);
    }
    let norm = norm(&mut model, "model.norm");
    let table =
        model.param(if config.tied { EMBEDDING } else { HEAD }, &[config.vocabulary, width], Role::Table);
    model.stage(Head { norm, table, width: width as usize, vocabulary: config.vocabulary as usize });

    model.vocabulary = config.vocabulary as usize;
    model
}

struct Embedding {
    width: usize,
    table: ParamId,
    padding_token: Option<i64>,
    frequencies: Vec<f32>,
}

impl Stage for Embedding {
    fn forward(&self, graph: &mut Graph, pack: &Pack, _: &[Value]) -> Result<Vec<Value>> {
        let stream = graph.embed(
            graph.compute.indices(pack.tokens.iter().copied())?,
            self.table,
            self.padding_token,
        )?;
        let Rotation { cos, sin } = Rotation::new(graph.compute, &pack.positions, &self.frequencies)?;
        Ok(vec![stream, Value::constant(cos), Value::constant(sin)])
    }

    fn footprint(&self, _: Compute, tokens: usize, _: usize) -> Footprint {
        let stream = 4 * tokens * self.width;
        Footprint { forward: 2 * stream, backward: 2 * stream, ..Footprint::default() }
    }

    fn backward_reads_weights(&self) -> bool {
        false
    }
}

struct Block {
    width: usize,
    mlp_width: usize,
    heads: Heads,
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Stage for Block {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<Vec<Value>> {
        let (stream, cos, sin) = (&inputs[0], &inputs[1], &inputs[2]);
        let rotation = Rotation { cos: cos.tensor.shallow_clone(), sin: sin.tensor.shallow_clone() };
        let update = self.attention(graph, pack, stream, &rotation)?;
        let stream = graph.add_residual(stream, &update)?;
        let update = self.mlp(graph, &stream)?;
        Ok(vec![graph.add_residual(&stream, &update)?, cos.share(), sin.share()])
    }

    fn footprint(&self, compute: Compute, tokens: usize, longest: usize) -> Footprint {
        let column = tokens * compute.kind.elt_size_in_bytes();
        let (stream, mlp) = (4 * tokens * self.width, column * self.mlp_width);
        let of_heads = column * (2 * (self.heads.query + self.heads.key_value) * self.heads.width) as usize;
        let (attending, kept_keys) = self.heads.working_bytes(compute, tokens, longest);
        Footprint {
            inputs: stream,
            kept: 2 * (stream + column * self.width) + of_heads + kept_keys + 2 * mlp,
            forward: 3 * stream + attending.max(2 * mlp),
            backward: 3 * stream + attending.max(3 * mlp),
        }
    }
}

impl Block {
    fn attention(
        &self,
        graph: &mut Graph,
        pack: &Pack,
        stream: &Value,
        rotation: &Rotation,
    ) -> Result<Value> {
        let normed = graph.rms_norm(stream, self.attention_norm)?;
        let query = graph.linear(&normed, self.query).and_then(|query| graph.rotate(&query, rotation))?;
        let key = graph.linear(&normed, self.key).and_then(|key| graph.rotate(&key, rotation))?;
        let value = graph.linear(&normed, self.value)?;
        let mixed = graph.attend([&query, &key, &value], self.heads, pack)?;
        graph.linear(&mixed, self.output)
    }

    fn mlp(&self, graph: &mut Graph, stream: &Value) -> Result<Value> {
        let normed = graph.rms_norm(stream, self.mlp_norm)?;
        let (gate, up) = (graph.linear(&normed, self.gate)?, graph.linear(&normed, self.up)?);
        let gated = graph.swiglu(&gate, &up)?;
        graph.linear(&gated, self.down)
    }
}

struct Head {
    width: usize,
    vocabulary: usize,
    norm: RmsNorm,
    table: ParamId,
}

impl Stage for Head {
    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<Vec<Value>> {
        // Only places that predict a target go on, each once however many targets it has.
        let mut places: Vec<_> = pack.targets.iter().map(|target| target.after).collect();
        places.sort_unstable();
        places.dedup();
        let row_of = |place| places.partition_point(|&other| other < place) as u32;
        let targets = pack.targets.iter().map(|target| Target { after: row_of(target.after), ..*target });
        let targets: Vec<_> = targets.collect();
        let scored = graph.select_rows(&inputs[0], graph.compute.indices(places)?)?;
        let normed = graph.rms_norm(&scored, self.norm)?;
        Ok(vec![graph.target_logprobs(&normed, self.table, &targets)?])
    }

    fn footprint(&self, compute: Compute, tokens: usize, _: usize) -> Footprint {
        let (stream, (kept, working)) =
            (4 * tokens * self.width, logits_bytes(compute, tokens, self.vocabulary));
        Footprint {
            inputs: stream,
            kept: 2 * stream + kept,
            forward: 2 * stream + working,
            backward: 2 * stream + working,
        }
    }
}
