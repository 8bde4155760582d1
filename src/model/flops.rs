//! Counts the FLOPs of a pass: for MFU, for balancing packs, and for estimates of time.
//!
//! The count is of the matmuls that the pack needs, attention's included. A shared prefix counts once, and neither
//! recomputation nor the masked half of attention counts at all.

use std::collections::{BTreeMap, HashSet};

use super::spec::{Rows, StageWork};
use super::{ModelSpec, ParamRole};
use crate::ops::WeightUse;
use crate::pack::{Pack, PackSize};

/// Attention runs at about half the rate of a large matmul.
const ATTENTION_SLOWNESS: f64 = 2.0;

/// The sizes of one stage's matrices, in elements.
#[derive(Clone, Copy, Default)]
pub(crate) struct StageMatmuls {
    pub work: StageWork,
    /// The weights that one row is multiplied by.
    pub active: MatrixSizes,
    /// All weights, which with experts are more.
    pub stored: MatrixSizes,
    /// The weights of the dense linear layers, which may multiply in FP8.
    pub dense_weights: f64,
    /// The weights of the experts that one row is multiplied by.
    pub expert_weights: f64,
    /// The results of one row.
    pub outputs: f64,
    /// The inputs and the outputs of one row in the layers that have a LoRA update.
    pub adapted_widths: f64,
    pub lora_updates: usize,
    pub weight_use: WeightUse,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct MatrixSizes {
    pub all: f64,
    pub trained: f64,
    pub quantized: f64,
}

/// A model's `StageMatmuls`, in the order of its stages.
pub(crate) struct ModelMatmuls(pub Vec<StageMatmuls>);

impl ModelSpec {
    pub fn matmuls(&self) -> ModelMatmuls {
        self.matmuls_of_a_rank(1)
    }

    /// Does what `matmuls` does, for one of so many ranks that divide the experts and get equally many rows.
    pub fn matmuls_of_a_rank(&self, expert_ranks: usize) -> ModelMatmuls {
        let updates_of_experts =
            self.lora.iter().filter(|(id, _)| self.params[id.0].role == ParamRole::Expert);
        let adapt_experts: HashSet<_> =
            updates_of_experts.flat_map(|(_, update)| [update.down, update.up]).collect();
        let mut stages = Vec::new();
        for (stage, params) in &self.stages {
            let mut matmuls = StageMatmuls { work: stage.work(), ..StageMatmuls::default() };
            for id in params {
                let param = &self.params[id.0];
                matmuls.lora_updates += usize::from(param.role == ParamRole::Down);
                if let Some(update) = self.lora.get(id).filter(|update| update.dropout == 0.0) {
                    matmuls.weight_use.rank_without_dropout = Some(self.params[update.down.0].shape[0]);
                }
                matmuls.weight_use.are_trained |= !param.frozen && !param.is_adapter();
                matmuls.weight_use.are_quantized |= param.quantized.is_some();
                let share = match (matmuls.work.rows, param.role) {
                    (Rows::None, _) | (_, ParamRole::Bias | ParamRole::Gain) => continue,
                    (_, ParamRole::Plain(_) | ParamRole::Buffer(_)) => continue,
                    _ if adapt_experts.contains(id) => matmuls.work.experts.share,
                    (_, ParamRole::Expert) => matmuls.work.experts.share,
                    _ => 1.0,
                };
                let is_stored = f64::from(param.owner(expert_ranks) == 0);
                for (sizes, share) in [(&mut matmuls.active, share), (&mut matmuls.stored, is_stored)] {
                    let elements = share * param.len() as f64;
                    sizes.all += elements;
                    sizes.trained += elements * f64::from(!param.frozen);
                    sizes.quantized += elements * f64::from(param.quantized.is_some());
                }
                matmuls.dense_weights += param.len() as f64 * f64::from(param.role == ParamRole::Linear);
                matmuls.expert_weights +=
                    share * param.len() as f64 * f64::from(param.role == ParamRole::Expert);
                matmuls.outputs += share * param.shape[0] as f64;
                if matches!(param.role, ParamRole::Down | ParamRole::Up) {
                    matmuls.adapted_widths += param.shape[0].max(param.shape[1]) as f64;
                }
            }
            stages.push(matmuls);
        }
        ModelMatmuls(stages)
    }

    /// Returns the FLOPs of a forward pass, and of a backward pass down to the stage `first_trained` if that is given.
    /// An encoder-decoder's are known only roughly, and count as 0.
    pub fn flops(&self, pack: &Pack, first_trained: Option<usize>) -> f64 {
        if self.has_encoder() {
            return 0.0;
        }
        let mut sizes = BTreeMap::new();
        let mut flops = 0.0;
        for (index, stage) in self.matmuls().0.iter().enumerate() {
            let window = stage.work.attention.and_then(|heads| heads.window);
            let size = *sizes.entry(window).or_insert_with(|| pack.size(window));
            flops += stage.flops(size, first_trained.is_some_and(|first| index >= first));
        }
        flops
    }
}

impl ModelMatmuls {
    /// Does what `ModelSpec::flops` does, for a pack of which only the size is known.
    pub fn flops(&self, size: PackSize, first_trained: Option<usize>) -> f64 {
        let has_backward = |index| first_trained.is_some_and(|first| index >= first);
        self.0.iter().enumerate().map(|(index, stage)| stage.flops(size, has_backward(index))).sum()
    }

    /// Returns a number that grows as the time of a pass over `size` does.
    pub fn work(&self, size: PackSize) -> u64 {
        let of_stage = |stage: &StageMatmuls| {
            stage.forward_flops(size) + ATTENTION_SLOWNESS * stage.attention_flops(size)
        };
        self.0.iter().map(of_stage).sum::<f64>() as u64
    }
}

impl StageMatmuls {
    pub fn rows(&self, size: PackSize) -> f64 {
        match self.work.rows {
            Rows::None => 0.0,
            Rows::All => size.tokens,
            Rows::Scored => size.scored,
            Rows::Unscored => (size.tokens - size.scored).max(0.0),
        }
    }

    /// Returns the rows of the stage's other kernels. A stage without matmuls, such as an embedding, works on every token.
    pub fn rows_of_kernels(&self, size: PackSize) -> f64 {
        if let Rows::None = self.work.rows { size.tokens } else { self.rows(size) }
    }

    pub fn forward_flops(&self, size: PackSize) -> f64 {
        2.0 * self.rows(size) * self.active.all
    }

    /// A backward pass repeats a matmul for the input's gradient, and again for a trained weight's.
    pub fn backward_flops(&self, size: PackSize) -> f64 {
        2.0 * self.rows(size) * (self.active.all + self.active.trained)
    }

    /// Returns the FLOPs of attention's two matmuls in a forward pass, or of a recurrence. The backward pass has twice as many.
    pub fn attention_flops(&self, size: PackSize) -> f64 {
        let Some(heads) = self.work.attention else {
            return self.work.recurrence.map_or(0.0, |heads| heads.flops()) * size.tokens;
        };
        let attended = size.attended.min(size.tokens * heads.window.unwrap_or(usize::MAX) as f64);
        4.0 * (heads.query * heads.head_dim) as f64 * attended
    }

    /// Returns the FLOPs of the stage's forward, with those of its backward if it has one.
    pub fn flops(&self, size: PackSize, has_backward: bool) -> f64 {
        let attention = self.attention_flops(size);
        let backward = if has_backward { self.backward_flops(size) + 2.0 * attention } else { 0.0 };
        self.forward_flops(size) + attention + backward
    }
}
