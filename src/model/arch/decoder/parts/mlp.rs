//! The gated MLP, such as SwiGLU.

use super::projections::Projections;
use super::{FeedForward, FeedForwardConfig, PartBytes};
use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_SIZE};
use crate::ops::{Activation, Compute, Graph, KernelCounter, Linear, Projected, Value};
use crate::pack::PackBound;

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct MlpConfig {
    /// The intermediate size.
    pub intermediate_size: i64,
    pub activation: Activation,
    /// Whether the gate and up projections are one matrix.
    pub is_fused: bool,
    pub has_bias: bool,
    /// Whether the up projection is its own gate, which with ReLU gives the squared ReLU.
    pub is_squared: bool,
}

pub(super) struct Mlp {
    config: MlpConfig,
    inputs: MlpInputs,
    down: Linear,
}

enum MlpInputs {
    GateAndUp(Projections<2>),
    Up(Linear),
}

impl MlpConfig {
    pub fn new(intermediate_size: i64, activation: Activation) -> Self {
        Self { intermediate_size, activation, is_fused: false, has_bias: false, is_squared: false }
    }

    pub fn read(config: &HfConfig) -> ConfigResult<Self> {
        Ok(Self::new(config.size("intermediate_size", MAX_SIZE)?, config.activation("hidden_act")?))
    }

    /// Declares the MLP's projections directly in `scope`.
    pub(super) fn declare_in(self, scope: &mut Scope) -> Mlp {
        let parts = [("gate_proj", self.intermediate_size), ("up_proj", self.intermediate_size)];
        Mlp {
            config: self,
            inputs: if self.is_squared {
                MlpInputs::Up(scope.linear(
                    "up_proj",
                    self.intermediate_size,
                    scope.hidden_size(),
                    self.has_bias,
                ))
            } else {
                MlpInputs::GateAndUp(Projections::new(
                    scope,
                    parts,
                    self.is_fused.then_some("gate_up_proj"),
                    self.has_bias,
                ))
            },
            down: scope.linear("down_proj", scope.hidden_size(), self.intermediate_size, self.has_bias),
        }
    }

    /// Returns the memory of the intermediate activations of so many rows.
    pub(super) fn bytes(self, compute: Compute, rows: usize) -> PartBytes {
        let inner = rows * compute.kind.elt_size_in_bytes() * self.intermediate_size as usize;
        let kept = if self.activation == Activation::Silu { 2 * inner } else { 3 * inner };
        PartBytes { kept, forward: 2 * inner, backward: kept + inner }
    }
}

pub(super) fn as_its_own_gate(up: Value) -> Projected<2> {
    Projected::Separate([up.shallow_clone(), up])
}

impl FeedForwardConfig for MlpConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn FeedForward> {
        layer.builder.checked_intermediate_size = self.intermediate_size;
        Box::new(self.declare_in(&mut layer.child("mlp")))
    }
}

impl FeedForward for Mlp {
    fn forward(&self, graph: &mut Graph, input: &Value, _: &mut DecoderState) -> Result<Value> {
        let gate_up = match &self.inputs {
            MlpInputs::GateAndUp(projections) => projections.forward(graph, input)?,
            MlpInputs::Up(up) => as_its_own_gate(graph.linear(input, *up)?),
        };
        let gated = graph.gate(self.config.activation, gate_up)?;
        graph.linear(&gated, self.down)
    }

    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        match &self.inputs {
            MlpInputs::GateAndUp(projections) => projections.count_kernels(counter, hidden),
            MlpInputs::Up(_) => counter.linear(1, hidden),
        }
        counter.gate(self.config.intermediate_size);
        counter.linear(1, self.config.intermediate_size);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        self.config.bytes(compute, pack.tokens)
    }
}
