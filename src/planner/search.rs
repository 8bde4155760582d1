//! The search for the fastest plan that fits, over the keys that are on "auto".
//!
//! For each pack size, the memory that is left over goes either to activations or to the budgets of the placements, and
//! then to the other. The model of time picks among the results.

use tch::Device;

use super::counter::{CountedModel, Counter};
use super::parallelism::Parallelism;
use super::plan::{Choice, Plan};
use super::{Machine, Workload};
use crate::engine::{Arrangement, Engine, ModelOutline, Placement, usable_bytes};
use crate::error::{Error, Result};
use crate::model::ModelSource;
use crate::recipe::{ModelRole, ModelSettings, Offload, Precision, Recipe};

/// A pack of this many tokens lets matmuls run at full speed.
const MICRO_TOKENS_ON_CPU: usize = 1024;
const MICRO_TOKENS_ON_GPU: usize = 8192;
/// The multiples of that size that are tried, the most usual first.
const PACK_SCALES: [f64; 7] = [1.0, 0.5, 0.25, 0.125, 0.0625, 2.0, 4.0];
/// A less usual plan must be this much faster, since estimates are no finer than that.
const WORTHWHILE_GAIN: f64 = 0.02;
/// Other programs share a host's memory, so budgets fill only this much of it.
const SHARE_OF_A_HOST: f64 = 0.75;
/// A budget is a whole number of such parts of what it could cover.
const BUDGET_PARTS: usize = 128;

/// Returns the pack size for passes without gradients, which keep no activations and so need no plan.
pub(crate) fn scoring_micro_tokens(recipe: &Recipe, engine: &Engine) -> usize {
    recipe.train.micro_tokens.0.unwrap_or(full_micro_tokens(engine.compute.device) * engine.context_ranks())
}

/// Collective. Places a model for a command that has no plan. It stays gathered if that takes a quarter of the memory at most.
/// Its experts are divided among the ranks if it takes more than half.
pub(crate) fn placement_for_scoring(
    settings: &ModelSettings,
    source: &ModelSource,
    engine: &Engine,
) -> Result<Placement> {
    let mut placement = Placement::of(settings);
    let ranks = engine.group.size;
    if ranks == 1 {
        return Ok(placement);
    }
    let bytes = ModelOutline::new(&source.spec, &placement, None, engine.compute, 1, Arrangement::WHOLE)
        .weight_bytes();
    let [is_large, is_very_large] =
        engine.group.any([4, 2].map(|parts| bytes > engine.free_bytes() / parts))?;
    if settings.persist_budget.0.is_none() && settings.offload == Offload::None && !is_large {
        placement.persist_budget = bytes;
    }
    if placement.expert_ranks.is_none() && is_very_large {
        placement = placement.with_most_expert_ranks(ranks, &source.spec, ranks, engine.ranks_per_machine);
    }
    Ok(placement)
}

fn full_micro_tokens(device: Device) -> usize {
    if device.is_cuda() { MICRO_TOKENS_ON_GPU } else { MICRO_TOKENS_ON_CPU }
}

/// A use of spare memory. They are listed by the time that a byte saves, the most first.
#[derive(Clone, Copy)]
enum Budget {
    Optimizer,
    Weights(ModelRole),
    Gradients,
}

impl Plan {
    /// Returns the fastest plan that fits with memory to spare, or else the smallest.
    pub fn fastest(recipe: &Recipe, work: &Workload, machine: &Machine) -> Result<Self> {
        let mut best: Option<Self> = None;
        for plain in Parallelism::starting_points(recipe, work, machine)? {
            let plan = Self::fastest_from(plain, recipe, work, machine)?;
            let is_hopeless = best.as_ref().is_some_and(|narrower| plan.cannot_fit_by_sharing_more(narrower));
            let plan = match best.take() {
                Some(best) => best.or_if_better(plan),
                None => plan,
            };
            let plan = best.insert(plan);
            // More ranks share a pack only if a row does not fit, or fits only by an offloading that the recipe does not ask for.
            let is_offloading_asked = recipe.train.offload_activations.0.is_some();
            let suffices = plan.choice.offload_activations == Offload::None || is_offloading_asked;
            if is_hopeless || (plan.leaves_spare() && suffices) {
                break;
            }
        }
        best.ok_or_else(|| Error::Failure("the planner has tried nothing, which is a bug in zrl".into()))
    }

    /// Chooses how to divide the experts, and then how widely to shard. A size that clashes with one in the recipe is passed over.
    fn fastest_from(plain: Parallelism, recipe: &Recipe, work: &Workload, machine: &Machine) -> Result<Self> {
        let with = |parallelism| Self::fastest_with(parallelism, recipe, work, machine);
        let mut best = with(plain)?;
        // Ranks that divide the experts cannot train while they wait for tools, whose time the estimate does not know.
        let runs_episodes = work.rollouts.is_some_and(|settings| settings.episodes.is_some())
            && recipe.generation.server.is_none();
        if !(runs_episodes && best.leaves_spare()) {
            for plan in plain.with_divided_experts(work, machine).into_iter().flat_map(with) {
                best = best.or_if_better(plan);
            }
        }
        // Narrower sharding only takes more memory. The narrowest that fits without more offloading sends the least between machines.
        if best.leaves_spare() {
            let narrower = best.choice.parallelism.with_hybrid_sharding(work, machine);
            let offloads = |plan: &Self| {
                (plan.placement(ModelRole::POLICY).optimizer_offload, plan.choice.offload_activations)
            };
            let widest = offloads(&best);
            for plan in narrower.into_iter().flat_map(with).filter(Self::leaves_spare) {
                let is_last = offloads(&plan) == widest;
                best = best.or_if_better(plan);
                if is_last {
                    break;
                }
            }
        }
        Ok(best)
    }

    /// Returns whether the run would lack memory however many ranks shared a pack, given a plan in which fewer do. The memory that
    /// sharing saves is inversely proportional to their number.
    fn cannot_fit_by_sharing_more(&self, narrower: &Self) -> bool {
        let [ranks, fewer] = [self, narrower].map(|plan| plan.choice.parallelism.context_ranks as f64);
        let left_to_save = (narrower.overuse() - self.overuse()).max(0.0) * fewer / (ranks - fewer);
        self.overuse() - left_to_save > 1.0
    }

    /// Returns the better plan, which is this one unless the `other` is clearly so.
    fn or_if_better(self, other: Self) -> Self {
        let is_better = match (self.leaves_spare(), other.leaves_spare()) {
            // On "auto", bf16 without instructions for it is a last resort.
            (true, true) if self.precision != other.precision => other.precision == Precision::Fp32,
            (true, true) => price(&other) < (1.0 - WORTHWHILE_GAIN) * price(&self),
            (false, false) => other.overuse() < self.overuse(),
            (_, other_fits) => other_fits,
        };
        if is_better { other } else { self }
    }

    fn fastest_with(
        parallelism: Parallelism,
        recipe: &Recipe,
        work: &Workload,
        machine: &Machine,
    ) -> Result<Self> {
        let precisions = match work.precision.unwrap_or(recipe.train.precision) {
            Precision::Auto if machine.fast_bf16 => vec![Precision::Bf16],
            // In bf16 a trained model takes more memory, since it needs master weights, and a frozen one less.
            Precision::Auto => vec![Precision::Fp32, Precision::Bf16],
            chosen => vec![chosen],
        };
        let counters = precisions
            .into_iter()
            .map(|precision| Counter::new(recipe, work, machine, precision, parallelism));
        let mut counters = counters.collect::<Result<Vec<_>>>()?;
        let mut smallest = Vec::new();
        for offloads in Offloads::candidates(recipe, machine) {
            for counter in &mut counters {
                let mut search = Search { counter, offloads };
                let plan = search.smallest();
                if plan.leaves_spare() {
                    return Ok(search.fastest().unwrap_or(plan));
                }
                smallest.push(plan);
            }
        }
        smallest.sort_by(|one, other| one.overuse().total_cmp(&other.overuse()));
        Ok(smallest.swap_remove(0))
    }

    /// Returns the same placement, timed at the rates of `machine`.
    pub fn timed_on(self, recipe: &Recipe, work: &Workload, machine: &Machine) -> Result<Self> {
        Ok(Counter::new(recipe, work, machine, self.precision, self.choice.parallelism)?.plan(self.choice))
    }
}

/// The places of the optimizer's offloaded part, and of the inputs of checkpointed layers.
#[derive(Clone, Copy)]
struct Offloads {
    optimizer: Offload,
    activations: Offload,
}

impl Offloads {
    /// Lists the places that the recipe allows, from the fastest to the slowest. The disk comes only after the host, and the
    /// optimizer goes first, since it moves once in a step and the activations in every pass.
    fn candidates(recipe: &Recipe, machine: &Machine) -> Vec<Self> {
        let places = |chosen: Option<Offload>| match chosen {
            Some(chosen) => vec![chosen],
            None if machine.is_gpu => vec![Offload::None, Offload::Cpu, Offload::Disk],
            None => vec![Offload::None, Offload::Disk],
        };
        let may_recompute = recipe.train.recompute.0 != Some(false);
        let mut candidates = Vec::new();
        for activations in
            places(if may_recompute { recipe.train.offload_activations.0 } else { Some(Offload::None) })
        {
            candidates.extend(
                places(recipe.optimizer.offload.0)
                    .into_iter()
                    .map(|optimizer| Self { optimizer, activations }),
            );
        }
        candidates.sort_by_key(|offloads| {
            offloads.optimizer == Offload::Disk || offloads.activations == Offload::Disk
        });
        candidates
    }
}

/// The search in one precision, and with one choice of where to offload.
struct Search<'search, 'run> {
    counter: &'search mut Counter<'run>,
    offloads: Offloads,
}

impl Search<'_, '_> {
    fn fastest(&mut self) -> Option<Plan> {
        let mut best: Option<Plan> = None;
        for scored_first in [None].into_iter().chain(self.can_score_first().map(Some)) {
            // A job with a time limit should reach its steps, since the next job may not have this one's cache.
            if best.is_some() && self.counter.recipe.train.max_time.is_some() {
                break;
            }
            for micro_tokens in self.pack_sizes() {
                let leanest = self.leanest(micro_tokens, scored_first);
                for choice in self.fill(leanest) {
                    let plan = self.counter.plan(choice);
                    let to_beat = best.as_ref().map_or(f64::INFINITY, price);
                    if plan.fits && price(&plan) < (1.0 - WORTHWHILE_GAIN) * to_beat {
                        best = Some(plan);
                    }
                }
            }
        }
        best
    }

    fn pack_sizes(&self) -> Vec<usize> {
        let full = (full_micro_tokens(self.counter.machine.device()) * self.counter.parallelism.context_ranks)
            as f64;
        match self.counter.recipe.train.micro_tokens.0 {
            Some(chosen) => vec![chosen],
            None => PACK_SCALES.map(|scale| (scale * full) as usize).into(),
        }
    }

    /// Returns a frozen model whose log-probs for the whole run can be cached in advance, if that frees its memory.
    fn can_score_first(&self) -> Option<ModelRole> {
        let mut models = self.counter.models.iter();
        models.find(|(_, model)| model.has_cache() && !model.shares_base).map(|(&role, _)| role)
    }

    /// Returns the plan that fits if any does. It takes the least of the device, and offloads no more than it must.
    fn smallest(&mut self) -> Plan {
        let mut choice =
            self.leanest(self.pack_sizes().into_iter().min().unwrap_or(1), self.can_score_first());
        if self.splits_optimizer() && self.has_room(&choice) {
            choice = self.spend(&choice, Budget::Optimizer, self.counter.policy().optimizer_bytes());
        }
        self.counter.plan(choice)
    }

    fn splits_optimizer(&self) -> bool {
        self.counter.recipe.optimizer.offload.0.is_none() && self.offloads.optimizer != Offload::None
    }

    /// Returns the choice that takes the least memory with packs of this size.
    fn leanest(&self, micro_tokens: usize, scored_first: Option<ModelRole>) -> Choice {
        let placements = self.counter.models.iter().map(|(&role, model)| {
            (role, Placement { optimizer_offload: self.offloads.optimizer, ..model.placement.clone() })
        });
        let recomputes = self.counter.recipe.train.recompute.0.unwrap_or(true);
        let recompute_before = if recomputes { self.counter.policy().spec.stages.len() } else { 0 };
        Choice {
            micro_tokens,
            parallelism: self.counter.parallelism,
            scored_first,
            offload_activations: self.offloads.activations,
            recompute_before,
            placements: placements.collect(),
        }
    }

    /// Returns the ways to use the memory that `leanest` leaves.
    fn fill(&mut self, leanest: Choice) -> Vec<Choice> {
        if !self.has_room(&leanest) {
            return Vec::new();
        }
        let activations_first = self.keep_activations(leanest.clone());
        let activations_first = self.spend_on_budgets(activations_first);
        let budgets_first = self.spend_on_budgets(leanest);
        if budgets_first.placements == activations_first.placements {
            return vec![activations_first];
        }
        vec![activations_first, self.keep_activations(budgets_first)]
    }

    /// Keeps the activations of as many stages as fit.
    fn keep_activations(&mut self, choice: Choice) -> Choice {
        if self.counter.recipe.train.recompute.0.is_some() || choice.offload_activations != Offload::None {
            return choice;
        }
        let stages = choice.recompute_before;
        self.largest(stages, |kept| Choice { recompute_before: stages - kept, ..choice.clone() })
    }

    fn spend_on_budgets(&mut self, mut choice: Choice) -> Choice {
        for (budget, most) in self.budgets(choice.micro_tokens).into_iter().filter(|&(_, most)| most > 0) {
            choice = self.spend(&choice, budget, most);
        }
        choice
    }

    fn spend(&mut self, choice: &Choice, budget: Budget, most: u64) -> Choice {
        self.largest(BUDGET_PARTS, |parts| budget.set(choice, most * parts as u64 / BUDGET_PARTS as u64))
    }

    /// Returns each budget that the recipe leaves open, with the most bytes that it could use.
    fn budgets(&mut self, micro_tokens: usize) -> Vec<(Budget, u64)> {
        let passes = self.counter.shape(micro_tokens).passes;
        let Counter { recipe, work, models, .. } = &*self.counter;
        let policy = self.counter.policy();
        let mut budgets = Vec::new();
        if self.splits_optimizer() {
            budgets.push((Budget::Optimizer, policy.optimizer_bytes()));
        }
        let is_open = |model: &CountedModel| {
            let settings =
                model.declared.map_or_else(|| recipe.model.clone(), |declared| (declared.settings)(recipe));
            // A unit that stays gathered is not offloaded, so a model that the user offloads gets no budget.
            settings.persist_budget.0.is_none()
                && settings.offload == Offload::None
                && model.outline.arrangement.shard_ranks > 1
        };
        let base_is_open =
            !work.base_is_loaded && models.values().filter(|model| model.shares_base).all(is_open);
        for (&role, model) in models {
            if is_open(model) && !model.shares_base && (base_is_open || role != ModelRole::POLICY) {
                budgets.push((Budget::Weights(role), model.outline.weight_bytes()));
            }
        }
        if is_open(&models[&ModelRole::POLICY]) {
            budgets.push((Budget::Gradients, policy.deferrable_bytes(passes)));
        }
        budgets
    }

    /// Returns the choice for the largest amount up to `most` that has room. That for 0 must have it.
    fn largest(&mut self, most: usize, choice_for: impl Fn(usize) -> Choice) -> Choice {
        let mut fitting = 0;
        let mut too_large = most + 1;
        let mut next = most;
        while fitting + 1 < too_large {
            if self.has_room(&choice_for(next)) {
                fitting = next;
            } else {
                too_large = next;
            }
            next = fitting.midpoint(too_large);
        }
        choice_for(fitting)
    }

    /// Returns whether the computing device holds the choice, with the margin that automatic choices keep.
    fn has_room(&mut self, choice: &Choice) -> bool {
        let machine = self.counter.machine;
        let peak = self.counter.memory(choice).peak;
        if machine.is_gpu {
            return machine.device_bytes.is_none_or(|free| peak.device_bytes <= usable_bytes(free, true));
        }
        let has_budgets = self.counter.models.iter().any(|(role, model)| {
            let chosen = &choice.placements[role];
            chosen.persist_budget > model.placement.persist_budget
                || chosen.gradient_budget + chosen.optimizer_budget > 0
        });
        let share = if has_budgets { SHARE_OF_A_HOST } else { 1.0 };
        machine.host_bytes.is_none_or(|bytes| peak.host_bytes as f64 <= share * bytes as f64)
    }
}

/// Returns the time of a step. On GPUs, it counts up to double as offloading fills the last quarter of the host.
fn price(plan: &Plan) -> f64 {
    let host = plan.machine.host_bytes.filter(|_| plan.machine.is_gpu);
    let excess =
        host.map_or(0.0, |bytes| (plan.peak_host_bytes as f64 / bytes as f64 - SHARE_OF_A_HOST).max(0.0));
    plan.estimate.seconds_per_step * (1.0 + excess / (1.0 - SHARE_OF_A_HOST))
}

impl Budget {
    fn set(self, choice: &Choice, bytes: u64) -> Choice {
        let mut choice = choice.clone();
        let role = if let Self::Weights(role) = self { role } else { ModelRole::POLICY };
        if let Some(placement) = choice.placements.get_mut(&role) {
            match self {
                Self::Optimizer => placement.optimizer_budget = bytes,
                Self::Weights(_) => placement.persist_budget = bytes,
                Self::Gradients => placement.gradient_budget = bytes,
            }
        }
        choice
    }
}
