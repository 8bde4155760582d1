//! A mixture of experts, with or without a shared expert that every token passes through.

use tch::Kind;

use super::experts::Experts;
use super::mlp::Mlp;
use super::{ExpertFiles, ExpertsConfig, FeedForward, FeedForwardConfig, MlpConfig, PartBytes};
use crate::error::Result;
use crate::model::arch::decoder::scope::Scope;
use crate::model::arch::decoder::state::DecoderState;
use crate::model::spec::ExpertWork;
use crate::model::{Fill, ParamRole};
use crate::ops::{Compute, Graph, GroupedChoice, KernelCounter, Linear, ParamId, Routing, Value};
use crate::pack::PackBound;

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct MoeConfig {
    pub router: RouterKind,
    pub experts: ExpertsConfig,
    pub shared: Option<SharedExpert>,
}

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) enum RouterKind {
    /// Tokens take the experts with the largest softmax. With `normalizes`, the weights of those add up to one.
    Softmax {
        normalizes: bool,
    },
    GroupedSigmoid(GroupedChoice),
}

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) enum SharedExpert {
    /// DeepSeek adds the output of `shared_experts` as it is.
    Plain(MlpConfig),
    /// Qwen multiplies the output of `shared_expert` by a sigmoid gate.
    Gated(MlpConfig),
}

struct Moe {
    router: Router,
    experts: Experts,
    /// The projections to the experts' latent size and back, if they have one.
    latent: Option<[Linear; 2]>,
    /// The shared expert, with its gate if it has one.
    shared: Option<(Mlp, Option<Linear>)>,
}

enum Router {
    Softmax { linear: Linear, normalizes: bool },
    GroupedSigmoid { weight: ParamId, bias: ParamId, choice: GroupedChoice },
}

impl FeedForwardConfig for MoeConfig {
    fn declare(&self, layer: &mut Scope) -> Box<dyn FeedForward> {
        let scope = &mut layer.child(if self.experts.files == ExpertFiles::Mixtral {
            "block_sparse_moe"
        } else {
            "mlp"
        });
        let count = self.experts.count;
        let linear = scope.router("gate", count);
        let router = match self.router {
            RouterKind::Softmax { normalizes } => Router::Softmax { linear, normalizes },
            RouterKind::GroupedSigmoid(choice) => {
                let bias =
                    scope.param("gate.e_score_correction_bias", &[count], ParamRole::Buffer(Fill::Zeros));
                Router::GroupedSigmoid { weight: linear.weight, bias, choice }
            }
        };
        let experts = self.experts.declare_in(scope);
        let shared = self.shared.map(|shared| match shared {
            SharedExpert::Plain(mlp) => (mlp.declare_in(&mut scope.child("shared_experts")), None),
            SharedExpert::Gated(mlp) => (
                mlp.declare_in(&mut scope.child("shared_expert")),
                Some(scope.linear("shared_expert_gate", 1, scope.hidden_size(), false)),
            ),
        });
        let has_bias = matches!(self.shared, Some(SharedExpert::Plain(mlp)) if mlp.has_bias);
        let hidden = scope.hidden_size();
        let latent = self.experts.latent_size.map(|latent| {
            [
                scope.linear("fc1_latent_proj", latent, hidden, has_bias),
                scope.linear("fc2_latent_proj", hidden, latent, has_bias),
            ]
        });
        Box::new(Moe { router, experts, latent, shared })
    }

    fn balanced_experts(&self) -> Option<i64> {
        matches!(self.router, RouterKind::Softmax { .. }).then_some(self.experts.count)
    }
}

impl Moe {
    fn route(&self, graph: &mut Graph, input: &Value, state: &mut DecoderState) -> Result<Routing> {
        match self.router {
            Router::Softmax { linear, normalizes } => {
                let logits = graph.without_fp8(|graph| graph.linear(input, linear))?;
                route_by_softmax(graph, &logits, &self.experts, normalizes, state)
            }
            Router::GroupedSigmoid { weight, bias, choice } => {
                // The model was trained with fp32 logits, and rounding them would change its choices.
                let weight = graph.adapted_parameter(weight)?;
                let logits = graph.derived([input, &weight], |[input, weight]| {
                    Ok(input.f_to_kind(Kind::Float)?.f_mm(&weight.f_tr()?)?)
                })?;
                let bias = graph.parameter(bias)?.tensor;
                graph.route_by_group(&logits, &bias, choice)
            }
        }
    }
}

/// Picks each token's experts, and counts the choice towards the load-balancing loss if the pass has one.
pub(super) fn route_by_softmax(
    graph: &mut Graph,
    logits: &Value,
    experts: &Experts,
    normalizes: bool,
    state: &mut DecoderState,
) -> Result<Routing> {
    let routing = graph.route(logits, experts.config.top_k, normalizes)?;
    if let Some(router_load) = &mut state.router_load {
        router_load.add(graph, &routing)?;
    }
    Ok(routing)
}

impl FeedForward for Moe {
    fn forward(&self, graph: &mut Graph, input: &Value, state: &mut DecoderState) -> Result<Value> {
        let routing = self.route(graph, input, state)?;
        let routed = match self.latent {
            Some([down, up]) => {
                let latent = graph.linear(input, down)?;
                let routed = self.experts.forward(graph, &latent, &routing)?;
                graph.linear(&routed, up)?
            }
            None => self.experts.forward(graph, input, &routing)?,
        };
        let Some((mlp, gate)) = &self.shared else { return Ok(routed) };

        let mut shared = mlp.forward(graph, input, state)?;
        if let Some(gate) = gate {
            let gate = graph.linear(input, *gate)?;
            shared =
                graph.derived([&shared, &gate], |[shared, gate]| Ok(shared.f_mul(&gate.f_sigmoid()?)?))?;
        }
        graph.add_residual(&routed, &shared)
    }

    fn expert_work(&self) -> ExpertWork {
        self.experts.work()
    }

    fn count_kernels(&self, counter: &mut KernelCounter, hidden: i64) {
        counter.linear(1, hidden);
        if let Router::GroupedSigmoid { .. } = self.router {
            counter.grouped_choice(self.experts.config.count);
        }
        self.latent.iter().flatten().for_each(|_| counter.linear(1, hidden));
        self.experts.count_kernels(counter);
        counter.gate(self.experts.routed_width());
        if let Some((mlp, gate)) = &self.shared {
            mlp.count_kernels(counter, hidden);
            if gate.is_some() {
                counter.linear(1, hidden);
                counter.sigmoid_gate(hidden);
            }
            counter.residual(hidden);
        }
    }

    fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let routed = self.experts.bytes(compute, pack);
        self.shared.as_ref().map_or(routed, |(mlp, _)| {
            routed.then(mlp.bytes(compute, pack)).keeping(self.experts.row_bytes(compute, pack.tokens))
        })
    }
}
