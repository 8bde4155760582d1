//! The context in which a decoder's parts declare their parameters.

use super::state::StateShape;
use crate::model::spec::CachedLayer;
use crate::model::{Fill, ModelSpec, ParamRole};
use crate::ops::check::ExpertCounts;
use crate::ops::{
    Activation, ConvShape, DecayGates, DeltaHeads, Heads, Linear, ParamId, RmsNorm, Rope, ShortConv,
};

/// The settings that a model's norms share.
#[derive(Clone, Copy)]
pub(super) struct NormConfig {
    pub epsilon: f64,
    /// A constant that is added to the weight.
    pub offset: f64,
}

/// The name that the parts give a module or a parameter, and the one that it has in some family.
pub(super) type Renaming = (&'static str, &'static str);

/// A decoder that is being built, stage by stage.
pub(super) struct Builder {
    pub model: ModelSpec,
    /// The width of the residual stream.
    pub hidden_size: i64,
    pub norm: NormConfig,
    pub renamed: Vec<Renaming>,
    /// The distinct RoPEs of all layers.
    pub ropes: Vec<Rope>,
    /// The state that the stages so far pass on.
    pub state: StateShape,
    /// The distinct heads of the attention layers, at which the kernels are checked.
    pub checked_heads: Vec<Heads>,
    pub checked_experts: Option<ExpertCounts>,
    pub checked_convolution: Option<ConvShape>,
    pub checked_recurrence: Option<DeltaHeads>,
    /// Whether any attention layer has an indexer.
    pub selects_keys: bool,
    /// The intermediate size at which the kernels are checked.
    pub checked_intermediate_size: i64,
}

/// One module of a decoder that is being built. Its methods take names within that module, which the family may have renamed.
pub(super) struct Scope<'builder> {
    pub builder: &'builder mut Builder,
    /// The module's name in transformers, with a final dot.
    path: String,
}

impl Builder {
    /// Returns the module that holds the embedding, the layers and the final norm.
    pub fn root(&mut self) -> Scope<'_> {
        Scope { path: self.model.prefix.into(), builder: self }
    }
}

impl Scope<'_> {
    pub fn child(&mut self, name: &str) -> Scope<'_> {
        Scope { path: format!("{}{}.", self.path, self.renamed(name)), builder: self.builder }
    }

    pub fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }

    fn renamed<'name>(&self, name: &'name str) -> &'name str {
        self.builder.renamed.iter().find(|(usual, _)| *usual == name).map_or(name, |(_, renamed)| renamed)
    }

    /// Returns the width of the residual stream.
    pub fn hidden_size(&self) -> i64 {
        self.builder.hidden_size
    }

    pub fn param(&mut self, name: &str, shape: &[i64], role: ParamRole) -> ParamId {
        let name = self.full_name(self.renamed(name));
        self.builder.model.param(&name, shape, role)
    }

    pub fn linear(&mut self, name: &str, outputs: i64, inputs: i64, has_bias: bool) -> Linear {
        let name = self.full_name(self.renamed(name));
        self.builder.model.linear(&name, outputs, inputs, has_bias)
    }

    /// Declares the router `name`, which gives each of `experts` a logit.
    pub fn router(&mut self, name: &str, experts: i64) -> Linear {
        let weight = self.param(&format!("{name}.weight"), &[experts, self.hidden_size()], ParamRole::Router);
        Linear { weight, bias: None }
    }

    /// Declares a norm with the model's usual settings.
    pub fn norm(&mut self, name: &str, width: i64) -> RmsNorm {
        self.norm_with(name, width, self.builder.norm)
    }

    pub fn norm_with(
        &mut self,
        name: &str,
        width: i64,
        NormConfig { epsilon, offset }: NormConfig,
    ) -> RmsNorm {
        // A weight that is added to one starts at zero, as a bias does.
        let role = if offset == 0.0 { ParamRole::Gain } else { ParamRole::Bias };
        RmsNorm {
            weight: self.param(&format!("{}.weight", self.renamed(name)), &[width], role),
            epsilon,
            offset,
        }
    }

    /// Declares the convolution `name`, and counts its state.
    pub fn short_conv(
        &mut self,
        name: &str,
        shape: ConvShape,
        has_bias: bool,
        activation: Option<Activation>,
    ) -> ShortConv {
        let ConvShape { channels, taps, .. } = shape;
        self.builder.model.recurrent_state_len += (shape.history() * channels) as usize;
        self.builder.checked_convolution = Some(shape);
        ShortConv {
            shape,
            filter: self.param(
                &format!("{name}.weight"),
                &[channels, 1, taps],
                ParamRole::Plain(Fill::Normal),
            ),
            bias: has_bias.then(|| self.param(&format!("{name}.bias"), &[channels], ParamRole::Bias)),
            activation,
            first_channel: 0,
        }
    }

    /// Declares the gates of a recurrence with these heads, and counts its state.
    pub fn recurrence(&mut self, heads: DeltaHeads, step_limits: [f64; 2]) -> DecayGates {
        self.builder.model.recurrent_state_len += heads.state_len();
        self.builder.checked_recurrence = Some(heads);
        DecayGates {
            log_rate: self.param("A_log", &[heads.value], ParamRole::Plain(Fill::LogRate)),
            step_bias: self.param("dt_bias", &[heads.value], ParamRole::Gain),
            step_limits,
        }
    }

    /// Counts an attention layer that has keys and values of its own.
    pub fn add_to_kv_cache(&mut self, heads: Heads) {
        let stage = self.builder.model.stages.len();
        self.builder.model.cached_layers.push(CachedLayer { stage, heads, is_indexer: false });
        let checked = Heads { window: None, sinks: None, ..heads };
        if !self.builder.checked_heads.contains(&checked) {
            self.builder.checked_heads.push(checked);
        }
    }

    /// Returns the index under which `DecoderState::rotation` has the angles of `rope`.
    pub fn rope_index(&self, rope: &Rope) -> usize {
        self.builder.ropes.iter().take_while(|&other| other != rope).count()
    }
}
