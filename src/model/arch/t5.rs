//! T5 (Raffel et al., 2019) and Flan-T5.
//!
//! The encoder's stages pass on the residual stream and the table of position biases. The decoder's stages pass
//! on their own stream and table, followed by the encoder's output.

use serde_json::json;

use crate::error::Result;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_SIZE, read_class};
use crate::model::spec::{Rows, StageWork};
use crate::model::{Footprint, ModelSpec, ParamRole, Stage};
use crate::ops::check::ModelSizes;
use crate::ops::{
    Activation, AttentionKind, Compute, DropoutSite, Graph, HeadValues, Heads, KernelCounter, Linear, LmHead,
    LogitsShape, ParamId, Projected, RelativeAttention, RmsNorm, StageOutputs, Value, lm_head_uploads,
    mask_upload,
};
use crate::pack::{Pack, PackBound, PackLayout, Upload};

pub(super) const MODEL_TYPE: &str = "t5";
pub(super) const CLASS: &str = "T5ForConditionalGeneration";
const EMBEDDING: &str = "shared.weight";
const TIED: &str = "tie_word_embeddings";
const SCALED: &str = "scale_decoder_outputs";

/// The sizes and switches of a T5 model.
#[derive(Clone, Copy)]
struct T5Config {
    vocabulary: i64,
    hidden_size: i64,
    intermediate_size: i64,
    heads: i64,
    head_dim: i64,
    buckets: i64,
    max_distance: i64,
    epsilon: f64,
    dropout: f64,
    activation: Activation,
    is_gated: bool,
}

/// Returns whether the decoder's output is scaled before the head. Older files express this by tying the head
/// to the embedding.
fn is_scaled(json: &serde_json::Value) -> bool {
    json[SCALED].as_bool().unwrap_or(json[TIED] != false)
}

/// Sets `tie_word_embeddings` according to whether the weights hold a head, if they are available. transformers
/// 5 writes every T5 as tied, and decides from the weights when it loads one.
pub(in crate::model) fn resolve_tying(
    json: &mut serde_json::Value,
    has_own_head: impl FnOnce() -> Option<bool>,
) {
    if json["model_type"] == MODEL_TYPE
        && json[SCALED] == false
        && let Some(has_own_head) = has_own_head()
    {
        json[TIED] = json!(!has_own_head);
    }
}

/// Builds the T5 model that a config.json describes.
pub(in crate::model) fn spec(json: &serde_json::Value) -> ConfigResult<ModelSpec> {
    let defaults = json!({
        "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6, "feed_forward_proj": "relu", "pad_token_id": 0, TIED: true,
    });
    read_class(json, CLASS, None)?;
    let config = HfConfig::new(json, &[defaults]);
    let t5 = T5Config::new(&config)?;
    let encoder_layers = config.size("num_layers", MAX_COUNT)?;
    let start = config.get("decoder_start_token_id").as_i64().or(config.get("pad_token_id").as_i64());
    let start = start
        .filter(|start| (0..t5.vocabulary).contains(start))
        .ok_or("decoder_start_token_id is not a token")?;

    let mut model = ModelSpec::default();
    for (stack, layers) in [
        ("encoder", encoder_layers),
        ("decoder", config.optional_size("num_decoder_layers", MAX_COUNT)?.unwrap_or(encoder_layers)),
    ] {
        let input = StackInput::new(&mut model, t5, stack);
        model.stage(input);
        for index in 0..layers {
            let block = T5Block::new(&mut model, t5, stack, index);
            model.layer(block);
        }
        model.copies.push((format!("{stack}.embed_tokens.weight"), EMBEDDING.into()));
    }
    let norm = t5.norm(&mut model, "decoder.final_layer_norm");
    let vocab_matrix =
        model.head(config.flag(TIED)?.then_some(EMBEDDING), t5.vocabulary, t5.hidden_size, None);
    model.stage(T5Head { t5, norm, vocab_matrix, is_scaled: is_scaled(json) });

    // The first T5 checkpoints hold a bias table for cross-attention, which nothing reads.
    model.unused = Some("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight");
    let heads = Heads::new(t5.heads, t5.heads, t5.head_dim);
    model.widths =
        vec![ModelSizes::of_dense_model(t5.hidden_size, t5.intermediate_size, t5.vocabulary, heads)];
    model.has_dropout = t5.dropout > 0.0;
    model.arrangement = PackLayout::EncoderDecoder { start: start as u32 };
    Ok(model)
}

impl T5Config {
    fn new(config: &HfConfig) -> ConfigResult<Self> {
        let mlp = config.get("feed_forward_proj").as_str().unwrap_or_default();
        // `feed_forward_proj` implies `dense_act_fn` and `is_gated_act`, but those keys win where a file has
        // them.
        let implied = if mlp == "gated-gelu" { "gelu_new" } else { mlp.trim_start_matches("gated-") };
        let function = config.get("dense_act_fn").as_str().unwrap_or(implied);
        let t5 = Self {
            vocabulary: config.size("vocab_size", MAX_SIZE)?,
            hidden_size: config.size("d_model", MAX_SIZE)?,
            intermediate_size: config.size("d_ff", MAX_SIZE)?,
            heads: config.size("num_heads", MAX_COUNT)?,
            head_dim: config.size("d_kv", 1 << 12)?,
            buckets: config.size("relative_attention_num_buckets", MAX_SIZE)?,
            max_distance: config.size("relative_attention_max_distance", MAX_SIZE)?,
            epsilon: config.number("layer_norm_epsilon")?,
            dropout: config.number("dropout_rate")?,
            activation: Activation::named(function)
                .ok_or_else(|| format!("the activation \"{function}\" is not implemented"))?,
            is_gated: config.get("is_gated_act").as_bool().unwrap_or(mlp.starts_with("gated-")),
        };

        if t5.buckets < 4 || 2 * t5.max_distance <= t5.buckets || t5.dropout >= 1.0 {
            let reason = "dropout_rate must be below 1, and relative_attention_num_buckets at least 4 and less than \
                          twice the distance";
            return Err(reason.into());
        }
        Ok(t5)
    }

    /// Declares the weight of the norm `name`.
    fn norm(self, model: &mut ModelSpec, name: &str) -> RmsNorm {
        RmsNorm {
            weight: model.param(&format!("{name}.weight"), &[self.hidden_size], ParamRole::Gain),
            epsilon: self.epsilon,
            offset: 0.0,
        }
    }

    /// Returns the dropout site that the nearby parameter `id` identifies.
    fn dropout_site(self, id: ParamId) -> DropoutSite {
        DropoutSite { param: id, rate: self.dropout }
    }
}

/// The first stage of the encoder or the decoder, which embeds its tokens. The decoder's also applies the
/// encoder's final norm.
struct StackInput {
    t5: T5Config,
    vocab_matrix: ParamId,
    biases: ParamId,
    encoder_norm: Option<RmsNorm>,
}

impl StackInput {
    fn new(model: &mut ModelSpec, t5: T5Config, stack: &str) -> Self {
        let biases = format!("{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight");
        Self {
            t5,
            vocab_matrix: model.param(EMBEDDING, &[t5.vocabulary, t5.hidden_size], ParamRole::VocabMatrix),
            biases: model.param(&biases, &[t5.buckets, t5.heads], ParamRole::Bias),
            encoder_norm: (stack == "decoder").then(|| t5.norm(model, "encoder.final_layer_norm")),
        }
    }
}

impl StackInput {
    fn tokens<'pass>(&self, pack: &'pass Pack) -> Upload<'pass> {
        if self.encoder_norm.is_some() { pack.token_ids(0) } else { pack.source_token_ids() }
    }
}

impl Stage for StackInput {
    fn uploads<'pass>(&'pass self, _: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        vec![self.tokens(pack)]
    }

    fn dropout_sites(&self, _: &Pack) -> Vec<(ParamId, i64)> {
        let params = self.encoder_norm.map(|norm| norm.weight).into_iter().chain([self.biases]);
        params.map(|param| (param, self.t5.hidden_size)).collect()
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        graph.on_encoder_tokens = true;
        let mut encoded = None;
        if let Some(norm) = self.encoder_norm {
            let normed = graph.rms_norm(&inputs[0], norm)?;
            encoded = Some(graph.dropout(&normed, self.t5.dropout_site(norm.weight))?);
            graph.on_encoder_tokens = false;
        }

        let stream = graph.embed(graph.uploaded_tensor(self.tokens(pack))?, self.vocab_matrix, None)?;
        let stream = graph.dropout(&stream, self.t5.dropout_site(self.biases))?;
        Ok(StageOutputs::Hidden([stream, graph.parameter(self.biases)?].into_iter().chain(encoded).collect()))
    }

    fn footprint(&self, _: Compute, PackBound { tokens, .. }: PackBound) -> Footprint {
        let embedding = Footprint::of_embedding(tokens / 2, self.t5.hidden_size as usize);
        let stream = 2 * tokens * self.t5.hidden_size as usize;
        if self.encoder_norm.is_some() {
            Footprint { inputs: stream, kept: 2 * stream, ..embedding }
        } else {
            embedding
        }
    }

    fn backward_reads_weights(&self) -> bool {
        self.encoder_norm.is_some()
    }
}

/// One layer of the encoder or the decoder.
struct T5Block {
    t5: T5Config,
    /// Self-attention, which in the decoder is followed by cross-attention.
    attentions: Vec<T5Attention>,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Option<Linear>,
    down: Linear,
}

/// The parameters of one attention sublayer.
#[derive(Clone, Copy)]
struct T5Attention {
    kind: AttentionKind,
    norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

impl T5Block {
    fn new(model: &mut ModelSpec, t5: T5Config, stack: &str, index: i64) -> Self {
        let T5Config { hidden_size, intermediate_size, .. } = t5;
        let inner = t5.heads * t5.head_dim;
        let kinds: &[_] = if stack == "encoder" {
            &[AttentionKind::Encoder]
        } else {
            &[AttentionKind::Decoder, AttentionKind::Cross]
        };
        let named = |layer: usize, part: &str| format!("{stack}.block.{index}.layer.{layer}.{part}");
        let attention = |(layer, &kind)| {
            let module =
                named(layer, if kind == AttentionKind::Cross { "EncDecAttention" } else { "SelfAttention" });
            let sizes = [
                ("q", inner, hidden_size),
                ("k", inner, hidden_size),
                ("v", inner, hidden_size),
                ("o", hidden_size, inner),
            ];
            let [query, key, value, output] = sizes.map(|(part, outputs, inputs)| {
                model.linear(&format!("{module}.{part}"), outputs, inputs, false)
            });
            T5Attention { kind, query, key, value, output, norm: t5.norm(model, &named(layer, "layer_norm")) }
        };
        let attentions = kinds.iter().enumerate().map(attention).collect();

        let mlp_norm = t5.norm(model, &named(kinds.len(), "layer_norm"));
        let mut linear = |part: &str, outputs, inputs| {
            model.linear(&named(kinds.len(), &format!("DenseReluDense.{part}")), outputs, inputs, false)
        };
        let gate = linear(if t5.is_gated { "wi_0" } else { "wi" }, intermediate_size, hidden_size);
        let up = t5.is_gated.then(|| linear("wi_1", intermediate_size, hidden_size));
        Self { t5, attentions, mlp_norm, gate, up, down: linear("wo", hidden_size, intermediate_size) }
    }

    fn settings_of(&self, attention: &T5Attention) -> RelativeAttention {
        let T5Config { heads, max_distance, .. } = self.t5;
        RelativeAttention {
            kind: attention.kind,
            heads,
            max_distance,
            dropout: self.t5.dropout_site(attention.query.weight),
        }
    }

    /// Runs one attention sublayer, and returns the new residual stream. Only the decoder has an
    /// `encoder_output`.
    fn attend(
        &self,
        graph: &mut Graph,
        pack: &Pack,
        attention: &T5Attention,
        stream: &Value,
        biases: &Value,
        encoder_output: Option<&Value>,
    ) -> Result<Value> {
        let T5Attention { kind, norm, query, key, value, output } = *attention;
        let normed = graph.rms_norm(stream, norm)?;
        graph.on_encoder_tokens = kind != AttentionKind::Decoder;
        let attended = encoder_output.filter(|_| kind == AttentionKind::Cross).unwrap_or(&normed);
        let keys = graph.linear(attended, key)?;
        let values = graph.linear(attended, value)?;
        graph.on_encoder_tokens = kind == AttentionKind::Encoder;

        let queries = graph.linear(&normed, query)?;
        let settings = self.settings_of(attention);
        let context = graph.relative_attention([&queries, &keys, &values], biases, settings, pack)?;
        self.project_and_add(graph, stream, &context, output)
    }

    /// Projects `inner` through `output`, applies dropout, and adds the result to the residual stream.
    fn project_and_add(
        &self,
        graph: &mut Graph,
        stream: &Value,
        inner: &Value,
        output: Linear,
    ) -> Result<Value> {
        let update = graph.linear(inner, output)?;
        let update = graph.dropout(&update, self.t5.dropout_site(output.weight))?;
        graph.add_residual(stream, &update)
    }
}

impl Stage for T5Block {
    fn uploads<'pass>(&'pass self, _: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        self.attentions
            .iter()
            .map(|attention| self.settings_of(attention).upload(self.t5.buckets, pack))
            .collect()
    }

    fn dropout_sites(&self, pack: &Pack) -> Vec<(ParamId, i64)> {
        let key_counts =
            pack.sources.iter().map(Vec::len).chain(pack.segments.iter().map(|segment| segment.keys.len()));
        let scores = self.t5.heads * key_counts.max().unwrap_or(0) as i64;
        let mut sites =
            vec![(self.gate.weight, self.t5.intermediate_size), (self.down.weight, self.t5.hidden_size)];
        for attention in &self.attentions {
            sites.extend([(attention.query.weight, scores), (attention.output.weight, self.t5.hidden_size)]);
        }
        sites
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let mut stream = inputs[0].shallow_clone();
        let passed_on = &inputs[1..];
        for attention in &self.attentions {
            stream = self.attend(graph, pack, attention, &stream, &passed_on[0], passed_on.get(1))?;
        }

        let normed = graph.rms_norm(&stream, self.mlp_norm)?;
        let gate = graph.linear(&normed, self.gate)?;
        let inner = match self.up.map(|up| graph.linear(&normed, up)).transpose()? {
            Some(up) => graph.gate(self.t5.activation, Projected::Separate([gate, up]))?,
            None => graph.activate(self.t5.activation, &gate)?,
        };
        let inner = graph.dropout(&inner, self.t5.dropout_site(self.gate.weight))?;

        let mut outputs = vec![self.project_and_add(graph, &stream, &inner, self.down)?];
        outputs.extend(passed_on.iter().map(Value::shallow_clone));
        Ok(StageOutputs::Hidden(outputs))
    }

    fn work(&self) -> StageWork {
        let rows =
            if self.attentions[0].kind == AttentionKind::Encoder { Rows::Unscored } else { Rows::Scored };
        let attention = Some(Heads::new(self.t5.heads, self.t5.heads, self.t5.head_dim));
        StageWork { rows, attention, ..StageWork::default() }
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        let T5Config { hidden_size, intermediate_size, heads, head_dim, is_gated, .. } = self.t5;
        for _ in &self.attentions {
            counter.residual_and_norm(hidden_size);
            for _ in 0..4 {
                counter.linear(1, hidden_size);
            }
            counter.portable_attention(Heads::new(heads, heads, head_dim));
        }
        counter.residual_and_norm(hidden_size);
        counter.linear(1 + usize::from(is_gated), hidden_size);
        counter.gate(intermediate_size);
        counter.linear(1, intermediate_size);
    }

    /// Estimates the memory on the assumption that half of a pack's tokens are sources and half are
    /// completions.
    fn footprint(&self, compute: Compute, PackBound { tokens, longest, .. }: PackBound) -> Footprint {
        let T5Config { hidden_size, intermediate_size, heads, head_dim, is_gated, .. } = self.t5;
        let column = tokens / 2 * compute.kind.elt_size_in_bytes();
        let stream = 2 * tokens * hidden_size as usize;
        let head_bytes = column * (heads * head_dim) as usize;
        let mlp = column * intermediate_size as usize;
        let parts = self.attentions.len();
        let scores = 4 * heads as usize * longest * longest;
        Footprint {
            inputs: stream,
            kept: (parts + 1) * (stream + column * hidden_size as usize)
                + 4 * parts * head_bytes
                + (2 + usize::from(is_gated)) * mlp,
            forward: 3 * stream + (2 * head_bytes + 3 * scores).max(2 * mlp),
            backward: 3 * stream + (8 * head_bytes + 5 * scores).max(4 * mlp),
            vocab_matrix_gradient: 0,
        }
    }
}

/// The last stage, which applies the decoder's final norm and the LM head.
struct T5Head {
    t5: T5Config,
    norm: RmsNorm,
    vocab_matrix: ParamId,
    is_scaled: bool,
}

impl Stage for T5Head {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let shape = LogitsShape {
            rows: pack.tokens.len() as i64,
            hidden_size: self.t5.hidden_size,
            vocabulary: self.t5.vocabulary,
        };
        let mut uploads = lm_head_uploads(compute, pack.head_targets().into(), shape, pack.head_output);
        uploads.extend(mask_upload(&pack.sampling_masks));
        uploads
    }

    fn dropout_sites(&self, _: &Pack) -> Vec<(ParamId, i64)> {
        vec![(self.norm.weight, self.t5.hidden_size)]
    }

    fn forward(&self, graph: &mut Graph, pack: &Pack, inputs: &[Value]) -> Result<StageOutputs<Value>> {
        let normed = graph.rms_norm(&inputs[0], self.norm)?;
        let mut normed = graph.dropout(&normed, self.t5.dropout_site(self.norm.weight))?;
        if self.is_scaled {
            normed = graph.scale(&normed, (self.t5.hidden_size as f64).sqrt().recip())?;
        }
        let values = graph.lm_head(
            &normed,
            LmHead::plain(self.vocab_matrix),
            &pack.head_targets(),
            pack.head_output,
        )?;
        let per_target = graph.within_masks(values.per_target, &pack.sampling_masks)?;
        Ok(StageOutputs::Head(HeadValues { per_target, ..values }))
    }

    fn work(&self) -> StageWork {
        StageWork { rows: Rows::Scored, ..StageWork::default() }
    }

    fn count_kernels(&self, counter: &mut KernelCounter) {
        counter.lm_head(self.t5.hidden_size, self.t5.vocabulary, false);
    }

    fn footprint(&self, compute: Compute, PackBound { tokens, .. }: PackBound) -> Footprint {
        Footprint::of_head(
            compute,
            PackBound::of_one_sequence(tokens / 2),
            self.t5.hidden_size as usize,
            self.t5.vocabulary as usize,
        )
    }
}
