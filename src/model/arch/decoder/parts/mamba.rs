//! Mamba-2 (Dao and Gu, 2024), the token mixer of most of Nemotron-H's layers.

use serde_json::{Value as Json, json};

use super::{MixerConfig, PartBytes, TokenMixer};
use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_HEAD_WIDTH};
use crate::model::spec::StageWork;
use crate::model::{Fill, ParamRole};
use crate::ops::{
    Activation, Compute, ConvShape, DecayGates, DeltaHeads, Graph, KernelCounter, Linear, ParamId, Projected,
    RmsNorm, Rope, ShortConv, Value, delta_rule_upload,
};
use crate::pack::{Pack, PackBound, Upload};

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct MambaConfig {
    heads: DeltaHeads,
    /// The length of the convolution's filter.
    taps: i64,
    step_limits: [f64; 2],
    has_projection_biases: bool,
    has_convolution_bias: bool,
}

struct Mamba {
    heads: DeltaHeads,
    /// The projection to the output's gate, to the convolution's input, and to the logits of the time steps.
    input: Linear,
    convolution: ShortConv,
    gates: DecayGates,
    /// The multiple of its values that each head adds to its output, which transformers calls `D`.
    skip: ParamId,
    norm: RmsNorm,
    output: Linear,
}

impl MambaConfig {
    pub fn read(config: &HfConfig) -> ConfigResult<Self> {
        config.require("mamba_hidden_act", json!("silu"))?;
        // transformers prefers the older name of a key, if a config has it.
        let key = |older, newer| if config.get(older).is_null() { newer } else { older };
        let heads = DeltaHeads {
            key: config.size(key("mamba_n_groups", "n_groups"), MAX_COUNT)?,
            value: config.size("mamba_num_heads", MAX_COUNT)?,
            key_head_dim: config.size("ssm_state_size", MAX_HEAD_WIDTH)?,
            value_head_dim: config.size("mamba_head_dim", MAX_HEAD_WIDTH)?,
            erases: false,
        };
        if heads.value % heads.key != 0 {
            return Err("mamba_num_heads is not a multiple of n_groups".into());
        }
        let taps = config.size(key("mamba_d_conv", "conv_kernel"), MAX_COUNT)?;
        if taps == 1 {
            return Err("conv_kernel = 1 is not implemented".into());
        }
        Ok(Self {
            heads,
            taps,
            step_limits: step_limits(config.get(key("mamba_dt_limit", "time_step_limit")))?,
            has_projection_biases: config.flag("use_bias")?,
            has_convolution_bias: config.flag(key("mamba_conv_bias", "use_conv_bias"))?,
        })
    }
}

fn step_limits(listed: &Json) -> ConfigResult<[f64; 2]> {
    let limit =
        |value: &Json| if value["__float__"] == "Infinity" { Some(f64::INFINITY) } else { value.as_f64() };
    match (limit(&listed[0]), limit(&listed[1])) {
        _ if listed.is_null() => Ok([0.0, f64::INFINITY]),
        (Some(least), Some(most)) if least <= most => Ok([least, most]),
        _ => Err(format!("time_step_limit must be a lower and an upper limit, and is {listed}")),
    }
}

impl MixerConfig for MambaConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn TokenMixer> {
        let scope = &mut layer.child("mixer");
        let Self { heads, taps, has_projection_biases, .. } = *self;
        let (hidden_size, channels, values) = (scope.hidden_size(), heads.channels(), heads.widths()[2]);
        let shape = ConvShape { channels, taps, dilation: 1 };
        Box::new(Mamba {
            heads,
            input: scope.linear(
                "in_proj",
                values + channels + heads.value,
                hidden_size,
                has_projection_biases,
            ),
            convolution: scope.short_conv("conv1d", shape, self.has_convolution_bias, Some(Activation::Silu)),
            gates: scope.recurrence(heads, self.step_limits),
            skip: scope.param("D", &[heads.value], ParamRole::Plain(Fill::Ones)),
            norm: scope.norm("gated_norm", values),
            output: scope.linear("out_proj", hidden_size, values, has_projection_biases),
        })
    }

    fn rope(&self) -> Option<&Rope> {
        None
    }
}

impl Mamba {
    fn widths(&self) -> [i64; 3] {
        [self.heads.widths()[2], self.heads.channels(), self.heads.value]
    }
}

impl TokenMixer for Mamba {
    fn uploads<'pass>(&'pass self, compute: Compute, pack: &'pass Pack) -> Vec<Upload<'pass>> {
        vec![self.convolution.shape.upload(compute, pack), delta_rule_upload(compute, pack, self.heads)]
    }

    fn mix(&self, graph: &mut Graph, pack: &Pack, input: &Value, _: &mut DecoderState) -> Result<Value> {
        let projected = graph.without_fp8(|graph| graph.linear(input, self.input))?;
        let [gate, channels, step] = graph.separate_as_views(Projected::Joined(projected, self.widths()))?;
        let convolved = graph.short_conv(&channels, self.convolution, pack)?;
        let [log_decay, step] = graph.decay_gates(&step, None, self.gates)?;
        let output = graph.delta_rule([&convolved, &log_decay, &step], self.heads, Some(self.skip), pack)?;
        let gated =
            graph.without_fp8(|graph| graph.gate(Activation::Silu, Projected::Separate([gate, output])))?;
        graph.grouped_rms_norm(&gated, self.norm, self.widths()[0] / self.heads.key)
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
        let values = self.widths()[0];
        counter.linear(1, hidden);
        counter.views(self.widths().iter().sum());
        counter.short_conv(self.convolution.shape);
        counter.delta_rule(self.heads);
        counter.gate(values);
        counter.gate(values);
        counter.norm(values);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let [values, channels, _] = self.widths().map(|width| width as usize);
        let [of_rule, forward, backward] = self.heads.working_bytes(compute, pack);
        let kept = pack.tokens * compute.kind.elt_size_in_bytes() * (2 * channels + 4 * values) + of_rule;
        PartBytes { kept, forward, backward }
    }
}
