//! Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3-Next and Qwen3.5.

use serde_json::json;
use tch::Tensor;

use super::projections::Projections;
use super::{MixerConfig, PartBytes, TokenMixer};
use crate::error::Result;
use crate::model::arch::decoder::scope::{NormConfig, Scope};
use crate::model::arch::decoder::state::DecoderState;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_HEAD_WIDTH};
use crate::model::spec::StageWork;
use crate::ops::{
    Activation, Compute, ConvShape, DecayGates, DeltaHeads, Graph, KernelCounter, Linear, RmsNorm, Rope,
    ShortConv, Value, delta_rule_upload,
};
use crate::pack::{Pack, PackBound, Upload};

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct DeltaNetConfig {
    heads: DeltaHeads,
    /// The length of the convolution's filter.
    taps: i64,
    /// Whether the input projections are fused and ordered by key head, as Qwen3-Next's are.
    is_fused: bool,
    /// The activation of the output's gate.
    pub gate: Activation,
}

struct DeltaNet {
    heads: DeltaHeads,
    inputs: InputProjections,
    convolution: ShortConv,
    gates: DecayGates,
    output_gate: Activation,
    norm: RmsNorm,
    output: Linear,
}

/// The projections to the queries, keys and values, to the output's gate `z`, and to the logits of `beta` and the time step.
enum InputProjections {
    Separate { qkv_and_gate: Projections<2>, beta_and_step: Projections<2> },
    Fused { qkv_and_gate: Linear, beta_and_step: Linear },
}

impl DeltaNetConfig {
    pub fn read(config: &HfConfig, is_fused: bool) -> ConfigResult<Self> {
        config.require("hidden_act", json!("silu"))?;
        let heads = DeltaHeads {
            key: config.size("linear_num_key_heads", MAX_COUNT)?,
            value: config.size("linear_num_value_heads", MAX_COUNT)?,
            key_head_dim: config.size("linear_key_head_dim", MAX_HEAD_WIDTH)?,
            value_head_dim: config.size("linear_value_head_dim", MAX_HEAD_WIDTH)?,
            erases: true,
        };
        if heads.value % heads.key != 0 {
            return Err("linear_num_value_heads is not a multiple of linear_num_key_heads".into());
        }
        match config.size("linear_conv_kernel_dim", MAX_COUNT)? {
            1 => Err("linear_conv_kernel_dim = 1 is not implemented".into()),
            taps => Ok(Self { heads, taps, is_fused, gate: Activation::Silu }),
        }
    }
}

impl MixerConfig for DeltaNetConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn TokenMixer> {
        let scope = &mut layer.child("linear_attn");
        let heads = self.heads;
        let width = scope.hidden_size();
        let channels = heads.channels();
        let values = heads.value * heads.value_head_dim;

        let inputs = if self.is_fused {
            InputProjections::Fused {
                qkv_and_gate: scope.linear("in_proj_qkvz", channels + values, width, false),
                beta_and_step: scope.linear("in_proj_ba", 2 * heads.value, width, false),
            }
        } else {
            InputProjections::Separate {
                qkv_and_gate: Projections::new(
                    scope,
                    [("in_proj_qkv", channels), ("in_proj_z", values)],
                    None,
                    false,
                ),
                beta_and_step: Projections::new(
                    scope,
                    [("in_proj_b", heads.value), ("in_proj_a", heads.value)],
                    None,
                    false,
                ),
            }
        };
        Box::new(DeltaNet {
            heads,
            inputs,
            convolution: scope.short_conv(
                "conv1d",
                ConvShape { channels, taps: self.taps, dilation: 1 },
                false,
                Some(Activation::Silu),
            ),
            gates: scope.recurrence(heads, [0.0, f64::INFINITY]),
            output_gate: self.gate,
            norm: scope.norm_with(
                "norm",
                heads.value_head_dim,
                NormConfig { offset: 0.0, ..scope.builder.norm },
            ),
            output: scope.linear("out_proj", width, values, false),
        })
    }

    fn rope(&self) -> Option<&Rope> {
        None
    }
}

impl DeltaNet {
    /// Returns the queries, keys and values side by side, the output's gate, and the logits of `beta` and the time step.
    fn project(&self, graph: &mut Graph, input: &Value) -> Result<[Value; 4]> {
        match &self.inputs {
            InputProjections::Separate { qkv_and_gate, beta_and_step } => {
                let [qkv, gate] = qkv_and_gate.as_views(graph, input)?;
                let [beta, step] = graph.without_fp8(|graph| beta_and_step.as_views(graph, input))?;
                Ok([qkv, gate, beta, step])
            }
            InputProjections::Fused { qkv_and_gate, beta_and_step } => {
                let DeltaHeads { key: key_heads, key_head_dim, value_head_dim, .. } = self.heads;
                let group = self.heads.value / key_heads;
                let fused = graph.linear(input, *qkv_and_gate)?;
                let widths = [key_head_dim, key_head_dim, group * value_head_dim, group * value_head_dim];
                let [query, key, value, gate] = graph.split(&fused, key_heads, widths)?;
                let qkv = graph.derived([&query, &key, &value], |parts| Ok(Tensor::f_cat(parts, 1)?))?;
                let fused = graph.without_fp8(|graph| graph.linear(input, *beta_and_step))?;
                let [beta, step] = graph.split(&fused, key_heads, [group; 2])?;
                Ok([qkv, gate, beta, step])
            }
        }
    }
}

impl TokenMixer for DeltaNet {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        vec![self.convolution.shape.upload(compute, pack), delta_rule_upload(compute, pack, self.heads)]
    }

    fn mix(&self, graph: &mut Graph, pack: &Pack, input: &Value, _: &mut DecoderState) -> Result<Value> {
        let [qkv, gate, beta, step] = self.project(graph, input)?;
        let qkv = graph.short_conv(&qkv, self.convolution, pack)?;
        let [log_decay, beta] = graph.decay_gates(&step, Some(&beta), self.gates)?;
        let output = graph.delta_rule([&qkv, &log_decay, &beta], self.heads, None, pack)?;
        graph.gated_norm(&output, &gate, self.norm, self.output_gate)
    }

    fn output(&self) -> Linear {
        self.output
    }

    fn work(&self) -> StageWork {
        StageWork {
            recurrence: Some(self.heads),
            convolved_channels: self.convolution.shape.channels,
            ..StageWork::default()
        }
    }

    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        let (channels, values) = (self.heads.channels(), self.heads.widths()[2]);
        for width in [channels + values, 2 * self.heads.value] {
            match self.inputs {
                InputProjections::Separate { .. } => {
                    counter.linear(2, hidden);
                    counter.views(width);
                }
                InputProjections::Fused { .. } => {
                    counter.linear(1, hidden);
                    counter.split(3, 2 * width);
                }
            }
        }
        counter.short_conv(self.convolution.shape);
        counter.delta_rule(self.heads);
        counter.gated_norm(values);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let (channels, values) = (self.heads.channels() as usize, self.heads.widths()[2] as usize);
        let copies = if let InputProjections::Fused { .. } = self.inputs { 3 } else { 2 };
        let [of_rule, forward, backward] = self.heads.working_bytes(compute, pack);
        let kept =
            pack.tokens * compute.kind.elt_size_in_bytes() * (copies * channels + 3 * values) + of_rule;
        PartBytes { kept, forward, backward }
    }
}
