//! One rank's part in a pass.
//!
//! A rank that has a pack to itself, and gathers all experts, decides alone how to compute. Otherwise its stages have collectives, and all
//! ranks must run the same ones in the same order. Four things would break that order, and are settled here:
//!
//! - A rank without rows would skip its stages, so it runs them on a placeholder.
//! - Each rank would decide on gradient checkpointing for itself, so they agree on it.
//! - Each rank would split its own tokens into tiles, so they agree on the number of tiles, and pad a pack that is too short for it.
//! - A rank without a loss, or whose loss has failed, would skip the backward pass, so it backpropagates zeros.

use std::rc::Rc;

use tch::Tensor;

use super::shared_targets::SharedTargets;
use crate::engine::schedule::PassKind;
use crate::engine::{Engine, LogProbs, Model};
use crate::error::Result;
use crate::ops::{HeadValues, TeacherHead};
use crate::pack::{Pack, PackBound};
use crate::recipe::Offload;

pub(in crate::engine) struct PassPart<'pack> {
    /// The pack that the caller has given.
    given: &'pack Pack,
    /// The pack that this rank computes on in place of `given`, if its stages communicate.
    own: Option<Pack>,
    shared_targets: Option<SharedTargets>,
    /// Whether this is the first of the ranks that share the pack, or has the pack to itself.
    is_first: bool,
    /// The stages before this one use gradient checkpointing.
    pub recompute_before: usize,
    /// The number of tiles, if the ranks have agreed on one.
    pub tiles: Option<usize>,
}

impl Engine {
    /// Collective. Returns this rank's part in a pass over `pack`, which all ranks that share it must give.
    pub(in crate::engine) fn part_in_pass<'pack>(
        &self,
        model: &Model,
        pack: &'pack Pack,
        kind: PassKind,
    ) -> Result<PassPart<'pack>> {
        let context_ranks = self.context_ranks;
        let divides_experts = model.divides_experts();
        let mut tokens = self.own_part_of_a_pack(pack.all_tokens());
        let mut tiles = None;
        if divides_experts {
            tokens = self.group.max(tokens)?;
            tiles = Some(tokens.div_ceil(self.compute.tile_tokens).max(1));
        }
        let communicates = divides_experts || context_ranks > 1;
        let recompute_before = match self.recompute_before {
            Some(stage) => stage,
            None if self.must_recompute(model, pack, tokens, kind, communicates)? => usize::MAX,
            None => 0,
        };

        let is_first = self.is_first_of_its_pack();
        let mut part =
            PassPart { given: pack, own: None, shared_targets: None, is_first, recompute_before, tiles };
        let is_idle = pack.targets.is_empty();
        if divides_experts || (communicates && !is_idle) {
            let least_tokens = context_ranks * tiles.unwrap_or(1);
            let mut own =
                if is_idle { Pack::placeholder().padded(least_tokens) } else { pack.padded(least_tokens) };
            if let Some(group) = self.context_group() {
                own = own.into_part(group.size, group.rank);
                part.shared_targets =
                    own.split.as_ref().map(|split| SharedTargets::new(group, split)).transpose()?;
            }
            part.own = Some(own);
        }
        Ok(part)
    }

    /// Returns whether a pass needs gradient checkpointing, if a rank computes on at most `tokens` of the pack. It is a collective
    /// if the stages communicate.
    fn must_recompute(
        &self,
        model: &Model,
        pack: &Pack,
        tokens: usize,
        kind: PassKind,
        communicates: bool,
    ) -> Result<bool> {
        if !matches!(kind, PassKind::ForwardBackward { .. }) {
            return Ok(false);
        }
        let bound = PackBound { tokens, ..PackBound::of(pack).shared_by(self.context_ranks) };
        let lacks_room =
            self.offload_activations != Offload::None || !self.has_room_for_activations(model, bound, kind);
        Ok(if communicates { self.group.any([lacks_room])? == [true] } else { lacks_room })
    }
}

impl PassPart<'_> {
    /// Returns the pack that the stages run on.
    pub fn pack(&self) -> &Pack {
        self.own.as_ref().unwrap_or(self.given)
    }

    /// Returns whether this rank runs no stage, and only takes part in the collectives of weights and gradients.
    pub fn is_idle(&self) -> bool {
        self.pack().targets.is_empty()
    }

    /// Returns whether this rank gets the pack's log-probs, and computes its loss.
    pub fn has_loss(&self) -> bool {
        self.is_first && !self.given.targets.is_empty()
    }

    /// Collective. Returns the teacher's hidden states for the targets that this rank scores.
    pub fn own_teacher(&self, teacher: Option<Rc<TeacherHead>>) -> Result<Option<Rc<TeacherHead>>> {
        let (Some(shared), Some(all)) = (&self.shared_targets, &teacher) else { return Ok(teacher) };
        let hidden = shared.scatter(&all.hidden)?;
        Ok(Some(Rc::new(TeacherHead { hidden, head: all.head, weights: all.weights.clone() })))
    }

    /// Collective. Returns the results at all of the pack's targets on the rank that `has_loss`, given this rank's own.
    pub fn gather(&self, own: HeadValues<Tensor>) -> Result<HeadValues<Tensor>> {
        let Some(shared) = &self.shared_targets else { return Ok(own) };
        let gather = |values: Option<Tensor>| values.map(|values| shared.gather(&values)).transpose();
        Ok(HeadValues {
            per_target: shared.gather(&own.per_target)?,
            aux_loss: own.aux_loss,
            log_sum_squared_probs: gather(own.log_sum_squared_probs)?,
            entropy: gather(own.entropy)?,
            reverse_kl: gather(own.reverse_kl)?,
        })
    }

    /// Returns what the caller gets of the `gathered` results, which is no value unless this rank `has_loss`.
    pub fn logprobs(&self, gathered: HeadValues<Tensor>) -> Result<LogProbs> {
        let head =
            if self.has_loss() { gathered } else { HeadValues::new(gathered.per_target.f_narrow(0, 0, 0)?) };
        let no_pack = Pack::new();
        Ok(LogProbs::from_head(head, if self.is_first { self.given } else { &no_pack }))
    }

    /// Returns the gradients that stand in for those that the loss does not give, if the backward pass must run in any case.
    pub fn zero_gradients(&self, gathered: &HeadValues<Tensor>) -> Result<Option<HeadValues<Tensor>>> {
        if self.own.is_none() {
            return Ok(None);
        }
        // Only in a shared pack does the load-balancing loss have a collective.
        let aux_loss = self
            .shared_targets
            .as_ref()
            .and(gathered.aux_loss.as_ref())
            .map(Tensor::f_zeros_like)
            .transpose()?;
        Ok(Some(HeadValues { aux_loss, ..HeadValues::new(gathered.per_target.f_zeros_like()?) }))
    }

    /// Collective. Returns the gradients of this rank's own results, given those that the loss has given and the `zero_gradients`.
    pub fn scatter(
        &self,
        of_loss: Option<HeadValues<Option<Tensor>>>,
        zeros: Option<HeadValues<Tensor>>,
    ) -> Result<Option<HeadValues<Option<Tensor>>>> {
        let Some(zeros) = zeros else { return Ok(of_loss) };
        let of_loss = of_loss.unwrap_or(HeadValues::new(None));
        let mut per_target = of_loss.per_target.unwrap_or(zeros.per_target);
        if let Some(shared) = &self.shared_targets {
            per_target = shared.scatter(&per_target)?;
        }
        let aux_loss = Some(of_loss.aux_loss.flatten().or(zeros.aux_loss));
        Ok(Some(HeadValues { aux_loss, ..HeadValues::new(Some(per_target)) }))
    }
}
