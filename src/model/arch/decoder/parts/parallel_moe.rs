//! Gemma 4's feed-forward with experts: a dense MLP and a mixture side by side, each with norms of its own.

use super::experts::Experts;
use super::mlp::Mlp;
use super::{ExpertsConfig, FeedForward, FeedForwardConfig, MlpConfig, PartBytes};
use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::spec::ExpertWork;
use crate::model::{Fill, ParamRole};
use crate::ops::{Compute, Graph, KernelCounter, Linear, ParamId, RmsNorm, Value};
use crate::pack::PackBound;

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct ParallelMoeConfig {
    pub mlp: MlpConfig,
    pub experts: ExpertsConfig,
}

struct ParallelMoe {
    mlp: Mlp,
    mlp_output_norm: RmsNorm,
    router_norm: RmsNorm,
    /// The factor between the router's norm and its projection.
    router_scale: f64,
    router: Linear,
    expert_scales: ParamId,
    experts_input_norm: RmsNorm,
    experts: Experts,
    experts_output_norm: RmsNorm,
}

impl FeedForwardConfig for ParallelMoeConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn FeedForward> {
        let width = layer.hidden_size();
        let scales = ParamRole::Plain(Fill::Ones);
        let epsilon = layer.builder.norm.epsilon;
        Box::new(ParallelMoe {
            mlp: self.mlp.declare_in(&mut layer.child("mlp")),
            mlp_output_norm: layer.norm("post_feedforward_layernorm_1", width),
            router_norm: RmsNorm {
                weight: layer.param("router.scale", &[width], scales),
                epsilon,
                offset: 0.0,
            },
            router_scale: (width as f64).sqrt().recip(),
            router: layer.router("router.proj", self.experts.count),
            expert_scales: layer.param("router.per_expert_scale", &[self.experts.count], scales),
            experts_input_norm: layer.norm("pre_feedforward_layernorm_2", width),
            experts: self.experts.declare_in(layer),
            experts_output_norm: layer.norm("post_feedforward_layernorm_2", width),
        })
    }
}

impl FeedForward for ParallelMoe {
    fn forward(&self, graph: &mut Graph, input: &Value, state: &mut DecoderState) -> Result<Value> {
        let dense = self.mlp.forward(graph, input, state)?;
        let dense = graph.rms_norm(&dense, self.mlp_output_norm)?;

        // The router and the experts read the residual stream itself.
        let normed = graph.rms_norm(&state.stream, self.router_norm)?;
        let logits = graph.without_fp8(|graph| graph.linear(&normed, self.router))?;
        let logits = graph.scale(&logits, self.router_scale)?;
        let routing = graph.route(&logits, self.experts.config.top_k, true)?;
        let routing = graph.scale_by_expert(routing, self.expert_scales)?;
        let normed = graph.rms_norm(&state.stream, self.experts_input_norm)?;
        let routed = self.experts.forward(graph, &normed, &routing)?;
        let routed = graph.rms_norm(&routed, self.experts_output_norm)?;
        graph.add_residual(&dense, &routed)
    }

    fn expert_work(&self) -> ExpertWork {
        self.experts.work()
    }

    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        self.mlp.count_kernels(counter, hidden);
        counter.linear(1, hidden);
        self.experts.count_kernels(counter);
        counter.gate(self.experts.routed_width());
        for _ in 0..4 {
            counter.norm(hidden);
        }
        counter.residual(hidden);
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let of_norms = 3 * self.experts.row_bytes(compute, pack.tokens);
        self.mlp.bytes(compute, pack).then(self.experts.bytes(compute, pack)).keeping(of_norms)
    }
}
