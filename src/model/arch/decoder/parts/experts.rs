//! The experts of a mixture, without its router. Each expert's matrices are parameters of their own, however files hold them.

use std::rc::Rc;

use super::mlp::as_its_own_gate;
use super::{MlpConfig, PartBytes};
use crate::error::Result;
use crate::model::ParamRole;
use crate::model::arch::decoder::scope::Scope;
use crate::model::hf::config::{ConfigResult, HfConfig, MAX_COUNT, MAX_SIZE};
use crate::model::param::{ExpertSlice, FusedExperts};
use crate::model::spec::ExpertWork;
use crate::ops::check::ExpertCounts;
use crate::ops::{
    Activation, Compute, ExpertRows, Graph, KernelCounter, MOST_RECEIVED_ROWS, ParamId, Routing, Value,
};
use crate::pack::PackBound;

#[derive(Clone, Copy)]
pub(in crate::model::arch::decoder) struct ExpertsConfig {
    pub count: i64,
    /// The number of experts that each token is routed to.
    pub top_k: i64,
    /// The shape of one expert.
    pub mlp: MlpConfig,
    pub files: ExpertFiles,
    /// The width of the experts' inputs and outputs, if it is not the hidden size.
    pub latent_size: Option<i64>,
}

/// How a family's published files hold its experts.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::model::arch::decoder) enum ExpertFiles {
    /// Each expert has a `gate_proj`, an `up_proj` and a `down_proj`.
    PerExpert,
    /// Each expert has a `w1`, a `w3` and a `w2`.
    Mixtral,
    /// The names are Mixtral's, but PEFT does not take them to mean the experts.
    Lfm,
    /// All experts are in one `gate_up_proj` and one `down_proj`.
    Fused,
    /// The same two tensors hold transposed matrices, and the outputs of the gate and of up alternate.
    Interleaved,
    /// Each expert has an `up_proj` and a `down_proj`, and no gate.
    Ungated,
}

#[derive(Clone)]
pub(super) struct Experts {
    pub config: ExpertsConfig,
    hidden_size: usize,
    /// Each expert's gate and up projections, which are one matrix if they are interleaved.
    pub gate_up: Rc<[Vec<ParamId>]>,
    pub down: Rc<[Vec<ParamId>]>,
}

impl ExpertsConfig {
    /// Reads the keys that hold the number of experts, the number for each token, and an expert's intermediate size.
    pub fn read(
        config: &HfConfig,
        keys: [&str; 3],
        activation: Activation,
        files: ExpertFiles,
    ) -> ConfigResult<Self> {
        let [count, top_k, width] = keys;
        // transformers takes `num_local_experts` for any family's own key.
        let count = config
            .optional_size("num_local_experts", MAX_COUNT)?
            .map_or_else(|| config.size(count, MAX_COUNT), Ok)?;
        let mlp = MlpConfig::new(config.size(width, MAX_SIZE)?, activation);
        Ok(Self { count, top_k: config.size(top_k, count)?, mlp, files, latent_size: None })
    }

    /// Returns the outputs of an expert's first matmul.
    fn projected_width(self) -> i64 {
        if self.mlp.is_squared { self.mlp.intermediate_size } else { 2 * self.mlp.intermediate_size }
    }

    /// Declares the module `experts` in `parent`.
    pub(super) fn declare_in(self, parent: &mut Scope) -> Experts {
        let scope = &mut parent.child("experts");
        let width = self.latent_size.unwrap_or(scope.hidden_size());
        let inner = self.mlp.intermediate_size;
        scope.builder.checked_intermediate_size = inner;
        scope.builder.checked_experts = Some(ExpertCounts {
            count: self.count,
            top_k: self.top_k,
            have_biases: self.files == ExpertFiles::Interleaved,
        });
        let (gate_up_names, down_name): (&[&str], _) = match self.files {
            ExpertFiles::PerExpert | ExpertFiles::Fused => (&["gate_proj", "up_proj"], "down_proj"),
            ExpertFiles::Mixtral | ExpertFiles::Lfm => (&["w1", "w3"], "w2"),
            ExpertFiles::Ungated => (&["up_proj"], "down_proj"),
            ExpertFiles::Interleaved => (&["gate_up_proj"], "down_proj"),
        };

        let first = scope.builder.model.params.len();
        let fused = |name: &str, [outputs, inputs]: [i64; 2], first| {
            Rc::new(FusedExperts {
                name: scope.full_name(name).replace(".block_sparse_moe.", ".mlp."),
                shape: [self.count, outputs, inputs],
                first: ParamId(first),
                is_transposed: self.files == ExpertFiles::Interleaved,
                is_exported: matches!(self.files, ExpertFiles::Fused | ExpertFiles::Interleaved),
                has_former_layers: matches!(self.files, ExpertFiles::PerExpert | ExpertFiles::Mixtral),
            })
        };
        let all_gate_up = fused(
            if self.mlp.is_squared { "up_proj" } else { "gate_up_proj" },
            [self.projected_width(), width],
            first,
        );
        let all_down = fused("down_proj", [width, inner], first + gate_up_names.len());

        let (mut gate_up, mut down) = (Vec::new(), Vec::new());
        for expert in 0..self.count {
            gate_up.push(declare_slices(scope, &all_gate_up, expert, gate_up_names));
            down.push(declare_slices(scope, &all_down, expert, &[down_name]));
        }
        Experts { config: self, hidden_size: width as usize, gate_up: gate_up.into(), down: down.into() }
    }
}

/// Declares the matrices among which one expert's rows of `fused` are divided.
fn declare_slices(scope: &mut Scope, fused: &Rc<FusedExperts>, expert: i64, names: &[&str]) -> Vec<ParamId> {
    let [_, outputs, inputs] = fused.shape;
    let rows = outputs / names.len() as i64;
    let mut ids = Vec::new();
    for (index, name) in (0..).zip(names) {
        let id = scope.param(&format!("{expert}.{name}.weight"), &[rows, inputs], ParamRole::Expert);
        scope.builder.model.params[id.0].slice =
            Some(ExpertSlice { fused: fused.clone(), expert, first_row: index * rows });
        ids.push(id);
    }
    ids
}

impl Experts {
    /// Returns each token's weighted sum of its experts' gated MLPs.
    pub fn forward(&self, graph: &mut Graph, input: &Value, routing: &Routing) -> Result<Value> {
        let experts = self.clone();
        graph.through_experts(input, routing, move |graph, rows, by_expert| {
            experts.mlps(graph, rows, by_expert)
        })
    }

    fn mlps(&self, graph: &mut Graph, rows: &Value, by_expert: &ExpertRows) -> Result<Value> {
        let gate_up = if self.config.mlp.is_squared {
            as_its_own_gate(graph.grouped_linear(rows, &self.gate_up, by_expert)?)
        } else {
            let matrices: Vec<_> = self.gate_up.iter().map(|matrices| [matrices[0], matrices[1]]).collect();
            graph.project_by_expert(rows, &matrices, by_expert)?
        };
        let gated = graph.without_fp8(|graph| graph.gate(self.config.mlp.activation, gate_up))?;
        graph.grouped_linear(&gated, &self.down, by_expert)
    }

    /// Counts the routing and both matmuls, without the activation between them.
    pub fn count_kernels(&self, counter: &mut KernelCounter) {
        let ExpertsConfig { count, top_k, mlp, .. } = self.config;
        let hidden = self.hidden_size as i64;
        counter.routing(count, top_k, hidden);
        counter.expert_linear(count, top_k, [self.config.projected_width(), hidden]);
        counter.expert_linear(count, top_k, [hidden, mlp.intermediate_size]);
    }

    /// Returns the intermediate activations of one token, over all its experts.
    pub fn routed_width(&self) -> i64 {
        self.config.top_k * self.config.mlp.intermediate_size
    }

    pub fn work(&self) -> ExpertWork {
        let ExpertsConfig { count, top_k, .. } = self.config;
        ExpertWork { share: top_k as f64 / count as f64, routed_elements: top_k as usize * self.hidden_size }
    }

    /// Returns the bytes of one activation as wide as the residual stream.
    pub fn row_bytes(&self, compute: Compute, rows: usize) -> usize {
        rows * compute.kind.elt_size_in_bytes() * self.hidden_size
    }

    /// Returns the most tokens whose rows this rank's experts compute on at once.
    pub fn received_tokens(pack: PackBound) -> usize {
        if pack.expert_ranks > 1 { (MOST_RECEIVED_ROWS * pack.tokens as f64) as usize } else { pack.tokens }
    }

    pub fn bytes(&self, compute: Compute, pack: PackBound) -> PartBytes {
        let [own, received] =
            [pack.tokens, Self::received_tokens(pack)].map(|tokens| tokens * self.config.top_k as usize);
        let PartBytes { kept, forward, backward } = self.config.mlp.bytes(compute, received);
        let routed = self.row_bytes(compute, own + received);
        let mut bytes =
            PartBytes { kept: kept + routed, forward: forward + routed, backward: backward + 2 * routed };
        if pack.expert_ranks > 1 {
            // Rows are copied as they are sorted by sender or by expert, and a further round runs beside the first one's tape.
            bytes.forward += kept + routed;
            bytes.backward += self.row_bytes(compute, own);
        }
        bytes
    }
}
