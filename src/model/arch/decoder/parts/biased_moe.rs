//! gpt-oss's mixture of experts, whose router and experts have biases, and whose SwiGLU is clamped.

use super::experts::Experts;
use super::moe::route_by_softmax;
use super::{ExpertsConfig, FeedForward, FeedForwardConfig, PartBytes};
use crate::error::Result;
use crate::model::ParamRole;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::spec::ExpertWork;
use crate::ops::{ClampedGate, Compute, FastPath, Graph, KernelCounter, Linear, ParamId, Value};
use crate::pack::PackBound;

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct BiasedMoeConfig {
    pub experts: ExpertsConfig,
    pub gate: ClampedGate,
}

struct BiasedMoe {
    config: BiasedMoeConfig,
    router: Linear,
    experts: Experts,
    gate_up_biases: ParamId,
    down_biases: ParamId,
}

impl FeedForwardConfig for BiasedMoeConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn FeedForward> {
        let scope = &mut layer.child("mlp");
        let ExpertsConfig { count, mlp, .. } = self.experts;
        let weight = scope.router("router", count).weight;
        Box::new(BiasedMoe {
            config: *self,
            router: Linear { weight, bias: Some(scope.param("router.bias", &[count], ParamRole::Bias)) },
            experts: self.experts.declare_in(scope),
            gate_up_biases: scope.param(
                "experts.gate_up_proj_bias",
                &[count, 2 * mlp.intermediate_size],
                ParamRole::Bias,
            ),
            down_biases: scope.param(
                "experts.down_proj_bias",
                &[count, scope.hidden_size()],
                ParamRole::Bias,
            ),
        })
    }

    fn balanced_experts(&self) -> Option<i64> {
        Some(self.experts.count)
    }
}

impl FeedForward for BiasedMoe {
    fn forward(&self, graph: &mut Graph, input: &Value, state: &mut DecoderState) -> Result<Value> {
        let logits = graph.without_fp8(|graph| graph.linear(input, self.router))?;
        let routing = route_by_softmax(graph, &logits, &self.experts, true, state)?;

        let Self { config, gate_up_biases, down_biases, .. } = *self;
        let Experts { gate_up, down, .. } = self.experts.clone();
        graph.through_experts(input, &routing, move |graph, rows, by_expert| {
            let gate_up = graph.grouped_linear(rows, &gate_up, by_expert)?;
            let gated = graph.clamped_gate(gate_up, gate_up_biases, config.gate, by_expert)?;
            let outputs = graph.grouped_linear(&gated, &down, by_expert)?;
            graph.add_expert_biases(outputs, down_biases, by_expert)
        })
    }

    fn expert_work(&self) -> ExpertWork {
        self.experts.work()
    }

    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        counter.linear(1, hidden);
        self.experts.count_kernels(counter);
        counter.clamped_gate(self.experts.routed_width());
        counter.expert_biases(self.config.experts.top_k * hidden);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let ExpertsConfig { top_k, mlp, .. } = self.config.experts;
        let inner = Experts::received_tokens(pack)
            * compute.kind.elt_size_in_bytes()
            * (top_k * mlp.intermediate_size) as usize;
        let PartBytes { kept, forward, backward } = self.experts.bytes(compute, pack);
        if compute.takes(FastPath::Routing) {
            return PartBytes { kept: kept + inner, forward, backward };
        }
        // Without the kernel, each step of the activation has an fp32 temporary.
        let temporary = 4 * inner / compute.kind.elt_size_in_bytes();
        PartBytes { kept: kept + inner, forward: forward + 6 * temporary, backward: backward + 9 * temporary }
    }
}
