//! The decoder: an embedding, blocks and a head. Between stages flow the residual stream and the rotation.

use super::config::Config;
use super::{Blueprint, Role, Stage};
use crate::data::{Pack, Target};
use crate::error::Result;
use crate::ops::{Graph, Heads, Linear, ParamId, RmsNorm, Rotation, Value};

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
    model.stage(Head { norm, table });

    model.vocabulary = config.vocabulary as usize;
    model.activations_per_token =
        config.layers * (6 * width + 2 * (query_width + key_width) + 3 * mlp_width) as usize;
    model
}

struct Embedding {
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

    fn backward_reads_weights(&self) -> bool {
        false
    }
}

struct Block {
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
}
