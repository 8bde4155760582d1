//! Gemma 4's attention. Values are normalised too, and later layers may attend to an earlier layer's keys and values.

use super::attention::attention_bytes;
use super::projections::Projections;
use super::{MixerConfig, PartBytes, TokenMixer};
use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::spec::StageWork;
use crate::ops::{
    Compute, Graph, Heads, KernelCounter, Linear, Projected, RmsNorm, Rope, RotaryAttention, Value,
    attention_uploads,
};
use crate::pack::{Pack, PackBound, Upload};

#[derive(Clone)]
pub(in crate::model::arch::decoder) struct KeySharingConfig {
    pub heads: Heads,
    pub rope: Rope,
    pub has_bias: bool,
    pub keys: KeySource,
    /// Whether attention within an image is bidirectional.
    pub sees_whole_images: bool,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) enum KeySource {
    Own {
        /// Whether the key projection gives the values too.
        values_are_keys: bool,
        /// Whether later layers attend to them.
        is_shared: bool,
    },
    /// They are those of an earlier layer, which has this index among the layers that share theirs.
    Shared(usize),
}

struct KeySharingAttention {
    heads: Heads,
    sees_whole_images: bool,
    /// The index of the layer's RoPE in the state.
    rope: usize,
    query_norm: RmsNorm,
    inputs: KeyProjections,
    output: Linear,
}

enum KeyProjections {
    Own { query_and_key: Projections<2>, value: Option<Linear>, key_norm: RmsNorm, is_shared: bool },
    Shared { query: Linear, index: usize },
}

impl MixerConfig for KeySharingConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn TokenMixer> {
        let scope = &mut layer.child("self_attn");
        let Self { heads, has_bias, .. } = *self;
        let [queries, keys] = [heads.query, heads.key_value].map(|count| count * heads.head_dim);
        let query_norm = scope.norm("q_norm", heads.head_dim);
        let inputs = match self.keys {
            KeySource::Own { values_are_keys, is_shared } => {
                scope.add_to_kv_cache(heads);
                scope.builder.state.sharing_layers += usize::from(is_shared);
                KeyProjections::Own {
                    key_norm: scope.norm("k_norm", heads.head_dim),
                    query_and_key: Projections::new(
                        scope,
                        [("q_proj", queries), ("k_proj", keys)],
                        None,
                        has_bias,
                    ),
                    value: (!values_are_keys)
                        .then(|| scope.linear("v_proj", keys, scope.hidden_size(), has_bias)),
                    is_shared,
                }
            }
            KeySource::Shared(index) => {
                // The published checkpoints have these modules in every layer.
                let unused = ["k_proj", "v_proj", "k_norm"].map(|name| scope.full_name(name));
                scope.builder.model.carried_modules.extend(unused);
                KeyProjections::Shared {
                    query: scope.linear("q_proj", queries, scope.hidden_size(), has_bias),
                    index,
                }
            }
        };
        let output = scope.linear("o_proj", scope.hidden_size(), queries, has_bias);
        Box::new(KeySharingAttention {
            heads,
            sees_whole_images: self.sees_whole_images,
            rope: scope.rope_index(&self.rope),
            query_norm,
            inputs,
            output,
        })
    }

    fn rope(&self) -> Option<&Rope> {
        Some(&self.rope)
    }
}

impl TokenMixer for KeySharingAttention {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        attention_uploads(compute, pack, self.heads.for_pack(pack, self.sees_whole_images))
    }

    fn mix(&self, graph: &mut Graph, pack: &Pack, input: &Value, state: &mut DecoderState) -> Result<Value> {
        let heads = self.heads.for_pack(pack, self.sees_whole_images);
        let rotation = state.rotation(self.rope);
        match &self.inputs {
            KeyProjections::Own { query_and_key, value, key_norm, is_shared } => {
                let [query, key] = query_and_key.as_views(graph, input)?;
                let value = value.map_or(Ok(key.shallow_clone()), |value| graph.linear(input, value))?;
                let value = graph.weightless_rms_norm(&value, heads.head_dim, key_norm.epsilon)?;
                let attention =
                    RotaryAttention { heads, qk_norms: Some([self.query_norm, *key_norm]), rotation };
                let [query, key, value] =
                    graph.rotated_heads(Projected::Separate([query, key, value]), attention, pack)?;
                let output = graph.attend([&query, &key, &value], heads, pack)?;
                if *is_shared {
                    state.shared_keys.extend([key, value]);
                }
                Ok(output)
            }
            KeyProjections::Shared { query, index } => {
                let query = graph.linear(input, *query)?;
                let query = graph.rms_norm(&query, self.query_norm)?;
                let query = graph.rotate(&query, &rotation, heads.head_dim)?;
                let shared = &state.shared_keys[2 * index..];
                graph.attend([&query, &shared[0], &shared[1]], heads, pack)
            }
        }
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
        match &self.inputs {
            KeyProjections::Own { query_and_key, value, .. } => {
                query_and_key.count_kernels(counter, hidden);
                counter.views(queries + keys);
                if value.is_some() {
                    counter.linear(1, hidden);
                }
                counter.norm(keys);
            }
            KeyProjections::Shared { .. } => counter.linear(1, hidden),
        }
        counter.rotary(self.heads, true);
        counter.attention(self.heads);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let Heads { query, key_value, head_dim, .. } = self.heads;
        let heads = Heads { sees_whole_images: self.sees_whole_images && pack.has_images, ..self.heads };
        attention_bytes(heads, compute, pack, (query + 2 * key_value) * head_dim)
    }
}
