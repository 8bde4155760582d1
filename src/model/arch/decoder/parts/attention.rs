//! Grouped-query attention with RoPE, which most families use in one of a few variants.

use super::projections::Projections;
use super::{MixerConfig, PartBytes, TokenMixer};
use crate::error::Result;
use crate::model::arch::decoder::layer_types::FULL;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::arch::rope;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_HEAD_WIDTH, MAX_SIZE};
use crate::model::spec::{CachedLayer, StageWork};
use crate::model::{Fill, ParamRole};
use crate::ops::{
    Activation, Compute, Graph, Heads, Indexer, IndexerShape, KernelCounter, Linear, Projected, RmsNorm,
    Rope, RotaryAttention, Value, attention_uploads,
};
use crate::pack::{Pack, PackBound, Upload};

#[derive(Clone)]
pub(in crate::model::arch::decoder) struct AttentionConfig {
    pub heads: Heads,
    pub rope: Rope,
    pub variant: AttentionVariant,
    /// Whether the query, key and value projections are one matrix.
    pub is_fused: bool,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub output_gate: Option<OutputGate>,
    /// Only the `Gated` variant may have an indexer, which makes its attention sparse.
    pub indexer: Option<IndexerShape>,
    /// Whether attention within an image is bidirectional.
    pub sees_whole_images: bool,
}

/// A projection of the layer's input, by whose sigmoid the heads' results are multiplied.
#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) enum OutputGate {
    /// `g_proj` has one output for each head.
    PerHead,
    /// `gate_proj` has one output for each element of each head.
    PerElement,
}

/// What a family adds to Llama's attention.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::model::arch::decoder) enum AttentionVariant {
    Plain,
    /// Queries and keys are normalised over each head.
    NormedHeads,
    /// Queries and keys are normalised over all heads together.
    NormedProjections,
    /// Heads are normalised, and the query projection also gives a sigmoid gate for the output.
    Gated,
    /// The query at position `p` is multiplied by `1 + beta * ln(1 + floor(p / period))`.
    ScaledQueries {
        beta: f64,
        period: u32,
    },
    /// Queries and keys are normalised over each head, with no learned weight.
    WeightlessNorms {
        epsilon: f64,
    },
    /// Each head has a learned attention sink.
    Sinks,
}

struct Attention {
    heads: Heads,
    sees_whole_images: bool,
    /// The index of the layer's RoPE in the state.
    rope: usize,
    variant: AttentionVariant,
    /// The query, key and value projections.
    inputs: Projections<3>,
    /// The norms of the query and of the key.
    norms: Option<[RmsNorm; 2]>,
    /// The projection of an `OutputGate`, with its number of outputs.
    gate: Option<(Linear, i64)>,
    /// The indexer, with the projection to its queries and its key.
    indexer: Option<(Indexer, Linear)>,
    output: Linear,
}

/// Reads the counts and the size of the heads.
pub(in crate::model::arch::decoder) fn read_heads(config: &HfConfig) -> ConfigResult<Heads> {
    let query = config.size("num_attention_heads", MAX_COUNT)?;
    let key_value = config.optional_size("num_key_value_heads", MAX_COUNT)?.unwrap_or(query);
    if query % key_value != 0 {
        return Err("num_attention_heads is not a multiple of num_key_value_heads".into());
    }
    let width = config
        .optional_size("head_dim", MAX_HEAD_WIDTH)?
        .unwrap_or(config.size("hidden_size", MAX_SIZE)? / query);
    let soft_cap = config.optional_positive("attn_logit_softcapping")?;
    Ok(Heads { soft_cap, ..Heads::new(query, key_value, width) })
}

impl AttentionConfig {
    /// Reads attention that has no biases.
    pub fn read(config: &HfConfig, variant: AttentionVariant) -> ConfigResult<Self> {
        let heads = read_heads(config)?;
        let rope = rope::for_layer_type(config, FULL, "rope_theta", heads.head_dim)?;
        Ok(Self {
            heads,
            rope,
            variant,
            is_fused: false,
            qkv_bias: false,
            output_bias: false,
            output_gate: None,
            indexer: None,
            sees_whole_images: false,
        })
    }

    /// Reads attention whose four projections have biases if `attention_bias` is set.
    pub fn read_with_bias(config: &HfConfig, variant: AttentionVariant) -> ConfigResult<Self> {
        let has_bias = config.flag("attention_bias")?;
        Ok(Self { qkv_bias: has_bias, output_bias: has_bias, ..Self::read(config, variant)? })
    }

    /// Returns the mixer of a layer with this sliding window.
    pub fn with_window(&self, window: Option<usize>) -> Box<dyn MixerConfig> {
        Box::new(Self { heads: Heads { window, ..self.heads }, ..self.clone() })
    }

    pub fn with_rope(&self, rope: Rope) -> Self {
        Self { rope, ..self.clone() }
    }

    pub fn without_rope(&self) -> Self {
        self.with_rope(Rope::plain(vec![0.0; self.rope.frequencies.len()]))
    }
}

impl MixerConfig for AttentionConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn TokenMixer> {
        let scope = &mut layer.child("self_attn");
        let mut heads = self.heads;
        let [queries, keys] = [heads.query, heads.key_value].map(|count| count * heads.head_dim);
        let norm_widths = match self.variant {
            AttentionVariant::NormedHeads | AttentionVariant::Gated => Some([heads.head_dim; 2]),
            AttentionVariant::NormedProjections => Some([queries, keys]),
            _ => None,
        };
        let norms = norm_widths.map(|[query, key]| [scope.norm("q_norm", query), scope.norm("k_norm", key)]);
        if self.variant == AttentionVariant::Sinks {
            heads.sinks = Some(scope.param("sinks", &[heads.query], ParamRole::Plain(Fill::Normal)));
        }

        scope.add_to_kv_cache(heads);
        let gates = if self.variant == AttentionVariant::Gated { queries } else { 0 };
        let parts = [("q_proj", queries + gates), ("k_proj", keys), ("v_proj", keys)];
        Box::new(Attention {
            heads,
            sees_whole_images: self.sees_whole_images,
            rope: scope.rope_index(&self.rope),
            variant: self.variant,
            inputs: Projections::new(scope, parts, self.is_fused.then_some("qkv_proj"), self.qkv_bias),
            norms,
            gate: self.output_gate.map(|gate| {
                let (name, outputs) = match gate {
                    OutputGate::PerHead => ("g_proj", heads.query),
                    OutputGate::PerElement => ("gate_proj", queries),
                };
                (scope.linear(name, outputs, scope.hidden_size(), false), outputs)
            }),
            output: scope.linear("o_proj", scope.hidden_size(), queries, self.output_bias),
            indexer: self
                .indexer
                .map(|shape| declare_indexer(&mut scope.child("indexer"), shape, &self.rope)),
        })
    }

    fn rope(&self) -> Option<&Rope> {
        Some(&self.rope)
    }
}

fn declare_indexer(scope: &mut Scope, shape: IndexerShape, rope: &Rope) -> (Indexer, Linear) {
    let first = scope.builder.model.params.len();
    let projection =
        scope.linear("index_qk_proj", (shape.heads + 1) * shape.head_dim, scope.hidden_size(), false);
    let [query_norm, key_norm] = ["q_layernorm", "k_layernorm"].map(|name| scope.norm(name, shape.head_dim));
    let model = &mut scope.builder.model;
    // No gradient reaches these, so PyTorch's optimizers would not even decay them.
    model.params[first..].iter_mut().for_each(|param| param.frozen = true);
    model.cached_layers.push(CachedLayer {
        stage: model.stages.len(),
        heads: shape.cached_heads(),
        is_indexer: true,
    });
    scope.builder.selects_keys = true;
    (Indexer { shape, query_norm, key_norm, rope: rope.clone() }, projection)
}

impl Attention {
    /// Returns the heads' results before any `OutputGate`.
    fn attend(&self, graph: &mut Graph, pack: &Pack, input: &Value, state: &DecoderState) -> Result<Value> {
        let heads = self.heads.for_pack(pack, self.sees_whole_images);
        let attend = |graph: &mut Graph, projected, qk_norms| {
            let attention = RotaryAttention { heads, qk_norms, rotation: state.rotation(self.rope) };
            let Some((indexer, projection)) = &self.indexer else {
                return graph.rotary_attention(projected, attention, pack);
            };
            let project = |graph: &mut Graph| graph.without_fp8(|graph| graph.linear(input, *projection));
            graph.sparse_attention(projected, attention, indexer, project, pack)
        };
        match (self.variant, self.norms) {
            (AttentionVariant::Gated, _) => {
                let [query_and_gate, key, value] = self.inputs.separately(graph, input)?;
                let [query, gate] = graph.split(&query_and_gate, heads.query, [heads.head_dim; 2])?;
                let output = attend(graph, Projected::Separate([query, key, value]), self.norms)?;
                graph.gate(Activation::Sigmoid, Projected::Separate([gate, output]))
            }
            (AttentionVariant::NormedProjections, Some([query_norm, key_norm])) => {
                let [query, key, value] = self.inputs.separately(graph, input)?;
                let normed = [graph.rms_norm(&query, query_norm)?, graph.rms_norm(&key, key_norm)?, value];
                attend(graph, Projected::Separate(normed), None)
            }
            (AttentionVariant::WeightlessNorms { epsilon }, _) => {
                let [query, key, value] = self.inputs.separately(graph, input)?;
                let query = graph.weightless_rms_norm(&query, heads.head_dim, epsilon)?;
                let key = graph.weightless_rms_norm(&key, heads.head_dim, epsilon)?;
                attend(graph, Projected::Separate([query, key, value]), None)
            }
            _ if let Some(factors) = self.query_factors(pack) => {
                let factors = graph.uploaded_tensor(factors)?;
                let [query, key, value] = self.inputs.separately(graph, input)?;
                let query = graph.scale_by(&query, factors.f_unsqueeze(1)?)?;
                attend(graph, Projected::Separate([query, key, value]), None)
            }
            _ => {
                let projected = self.inputs.forward(graph, input)?;
                attend(graph, projected, self.norms)
            }
        }
    }

    /// Returns the upload of each query's factor, if queries are scaled by position and any factor differs from 1.
    fn query_factors<'pass>(&self, pack: &'pass Pack) -> Option<Upload<'pass>> {
        let AttentionVariant::ScaledQueries { beta, period } = self.variant else { return None };
        if pack.positions.iter().all(|&position| position < period) {
            return None;
        }
        Some(Upload::new("the queries' factors", (beta.to_bits(), period), move || {
            let factor = |&position: &u32| (1.0 + beta * f64::from(position / period).ln_1p()) as f32;
            Ok(vec![tch::Tensor::f_from_slice(
                &pack.positions[pack.own_tokens()].iter().map(factor).collect::<Vec<_>>(),
            )?])
        }))
    }
}

impl TokenMixer for Attention {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        let mut uploads = attention_uploads(compute, pack, self.heads.for_pack(pack, self.sees_whole_images));
        if let Some((indexer, _)) = &self.indexer {
            uploads.extend(indexer.shape.uploads(compute, pack, self.heads));
            uploads.extend(indexer.group_positions(pack));
        }
        uploads.extend(self.query_factors(pack));
        uploads
    }

    fn mix(&self, graph: &mut Graph, pack: &Pack, input: &Value, state: &mut DecoderState) -> Result<Value> {
        let output = self.attend(graph, pack, input, state)?;
        let Some((gate, gates)) = self.gate else { return Ok(output) };
        let logits = graph.linear(input, gate)?;
        graph.derived([&output, &logits], move |[output, logits]| {
            Ok(output
                .f_unflatten(1, [gates, -1])?
                .f_mul(&logits.f_sigmoid()?.f_unsqueeze(2)?)?
                .f_flatten(1, 2)?)
        })
    }

    fn output(&self) -> Linear {
        self.output
    }

    fn work(&self) -> StageWork {
        StageWork { attention: Some(self.heads), ..StageWork::default() }
    }

    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        let [queries, keys] =
            [self.heads.query, self.heads.key_value].map(|count| count * self.heads.head_dim);
        self.inputs.count_kernels(counter, hidden);
        if self.gate.is_some() {
            counter.linear(1, hidden);
            counter.sigmoid_gate(queries);
        }
        match self.variant {
            AttentionVariant::Gated => {
                counter.split(3, 2 * (queries + keys));
                counter.split(2, 2 * queries);
                counter.gate(queries);
            }
            AttentionVariant::NormedProjections | AttentionVariant::WeightlessNorms { .. } => {
                counter.split(3, queries + 2 * keys);
                counter.norm(queries);
                counter.norm(keys);
            }
            _ => {}
        }
        counter.rotary(
            self.heads,
            matches!(self.variant, AttentionVariant::NormedHeads | AttentionVariant::Gated),
        );
        counter.attention(self.heads);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let Heads { query, key_value, head_dim, .. } = self.heads;
        let has_norms =
            self.norms.is_some() || matches!(self.variant, AttentionVariant::WeightlessNorms { .. });
        let normed = if has_norms { query + key_value } else { 0 };
        let gated = if self.variant == AttentionVariant::Gated { 2 * query } else { 0 };
        let of_gate = self.gate.map_or(0, |(_, outputs)| outputs + query * head_dim);
        let heads = Heads { sees_whole_images: self.sees_whole_images && pack.has_images, ..self.heads };
        let dense = attention_bytes(heads, compute, pack, (normed + gated) * head_dim + of_gate);
        match &self.indexer {
            Some((indexer, _)) if indexer.shape.selects_among(pack.longest) => {
                let [kept, of_indexer] = indexer.shape.bytes(pack.whole());
                let backward = self.heads.working_bytes_with_selection(compute, pack);
                dense.then(PartBytes { kept, forward: of_indexer.max(backward), backward })
            }
            _ => dense,
        }
    }
}

/// Returns the memory of attention that keeps `further` elements of each token beside its queries, keys, values and output.
pub(super) fn attention_bytes(heads: Heads, compute: Compute, pack: PackBound, further: i64) -> PartBytes {
    let bytes = |tokens: usize, elements: i64| tokens * compute.kind.elt_size_in_bytes() * elements as usize;
    let own = heads.largest_share(pack.context_ranks);
    let of_heads = bytes(pack.whole().tokens, 2 * (own.query + own.key_value) * own.head_dim);
    let (attending, kept_keys) = heads.working_bytes(compute, pack);
    let kept = of_heads + bytes(pack.tokens, further) + kept_keys;
    if pack.context_ranks == 1 {
        return PartBytes { kept, forward: attending, backward: attending };
    }
    // The output is kept in both layouts, and an exchange holds its two messages beside its input or its result.
    let queries = bytes(pack.tokens, heads.query * heads.head_dim);
    let working = attending.max(2 * queries);
    PartBytes { kept: kept + queries, forward: working + queries, backward: working }
}
