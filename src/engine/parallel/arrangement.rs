//! Turns the keys for the sizes of groups into sizes that suit a job's ranks and a model, or refuses them.

use crate::engine::{Arrangement, Placement};
use crate::error::{Result, bad_input};
use crate::model::ModelSpec;
use crate::recipe::{ShardRanks, Sharding};

impl Placement {
    /// Returns the arrangement of a model on so many ranks. `ranks_per_machine` is `None` if the machines differ.
    pub(crate) fn arrangement(
        &self,
        spec: &ModelSpec,
        ranks: usize,
        ranks_per_machine: Option<usize>,
    ) -> Result<Arrangement> {
        let wanted_shards = match (self.shard_ranks, ranks_per_machine) {
            _ if self.sharding == Sharding::Replicated => 1,
            (None, _) => ranks,
            (Some(ShardRanks::Count(count)), _) | (Some(ShardRanks::Node), Some(count)) => count,
            (Some(ShardRanks::Node), None) => bad_input!(
                "shard_ranks = \"node\" needs equally many ranks on each machine, with consecutive numbers"
            ),
        };
        let shard_ranks = group_size("model.shard_ranks", wanted_shards, ranks)?;
        let Some((wanted, experts)) = self.expert_ranks.zip(spec.experts()) else {
            return Ok(Arrangement { shard_ranks, expert_ranks: 1 });
        };
        let expert_ranks = group_size("model.expert_ranks", wanted, ranks)?;
        if expert_ranks > experts {
            bad_input!(
                "expert_ranks is {expert_ranks}, and the model has only {experts} experts in a layer to divide among them"
            );
        }
        if !shard_ranks.is_multiple_of(expert_ranks) && !expert_ranks.is_multiple_of(shard_ranks) {
            bad_input!(
                "shard_ranks is {shard_ranks} and expert_ranks is {expert_ranks}, and one of them must divide the other"
            );
        }
        Ok(Arrangement { shard_ranks, expert_ranks })
    }

    /// Returns the placement with the experts divided among as many ranks as they can be, up to `most`. A replicated model stays whole.
    pub(crate) fn with_most_expert_ranks(
        &self,
        most: usize,
        spec: &ModelSpec,
        ranks: usize,
        ranks_per_machine: Option<usize>,
    ) -> Self {
        let most = if self.sharding == Sharding::Replicated { 1 } else { most };
        let mut candidates = (1..=most.min(spec.experts().unwrap_or(1)))
            .rev()
            .map(|count| Self { expert_ranks: Some(count), ..self.clone() });
        candidates
            .find(|own| own.arrangement(spec, ranks, ranks_per_machine).is_ok())
            .unwrap_or_else(|| self.clone())
    }
}

/// Returns the number of ranks that share a pack, if `train.context_ranks` is `wanted`.
pub(crate) fn context_ranks_among(wanted: usize, ranks: usize) -> Result<usize> {
    group_size("train.context_ranks", wanted, ranks)
}

/// Refuses a model whose packs so many ranks cannot share.
pub(crate) fn require_shareable_packs(spec: &ModelSpec, context_ranks: usize) -> Result<()> {
    if context_ranks > 1 && spec.has_encoder() {
        bad_input!("train.context_ranks is not implemented for an encoder-decoder model");
    }
    Ok(())
}

/// A job with fewer ranks than a recipe's `key` wants in a group has one group, so that the recipe also runs on a smaller machine.
fn group_size(key: &str, wanted: usize, ranks: usize) -> Result<usize> {
    let size = wanted.min(ranks);
    if !ranks.is_multiple_of(size) {
        let name = key.rsplit('.').next().unwrap_or(key);
        bad_input!(
            "{ranks} ranks do not split into groups of {size}. Set {name} to a divisor of {ranks}, as in --set {key}={ranks}"
        );
    }
    Ok(size)
}
