//! Counts the memory and the time of one choice of settings, over all of a run's models.

use std::collections::BTreeMap;

use super::parallelism::Parallelism;
use super::plan::{Choice, Estimate, Plan};
use super::step_shape::StepShape;
use super::{Machine, Workload};
use crate::engine::{
    Cost, MemoryBytes, ModelOutline, ModelPlan, Placement, SCORED_EXAMPLES_PER_RANK, Scenario, Timeline,
    TransientMemory, export_kind, require_shareable_packs, usable_bytes,
};
use crate::error::Result;
use crate::model::GenerationSize;
use crate::objective::{FrozenRole, FrozenUse};
use crate::ops::{BYTES_OF_A_MASK_TOKEN, Compute, FastPath, TeacherHead, TokenSampler};
use crate::pack::PackBound;
use crate::recipe::{ModelRole, Offload, Precision, Recipe};

/// A tower runs in eager PyTorch, on one image at a time, and is taken to reach this share of the rate of matmuls.
const TOWER_EFFICIENCY: f64 = 0.5;

pub(super) struct Counter<'run> {
    pub recipe: &'run Recipe,
    pub work: &'run Workload<'run>,
    pub machine: &'run Machine,
    pub models: BTreeMap<ModelRole, CountedModel>,
    pub parallelism: Parallelism,
    compute: Compute,
    /// The shape of a step, by the most tokens in a pack.
    shapes: BTreeMap<usize, StepShape>,
}

pub(super) struct CountedModel {
    pub outline: ModelOutline,
    /// The placement that the recipe asks for, before any automatic choice.
    pub placement: Placement,
    /// What the objective has declared of a frozen model.
    pub declared: Option<FrozenRole>,
    pub shares_base: bool,
    /// The latest count of memory, with all that it depends on. A search changes one model at a time.
    latest: Option<(CountKey, ModelPlan)>,
}

/// A model's placement, the pack size, the first stage that keeps its activations, and the place of the earlier stages' inputs.
type CountKey = (Placement, usize, usize, Offload);

pub(super) struct Memory {
    pub models: BTreeMap<ModelRole, ModelPlan>,
    pub runtime: MemoryBytes,
    pub peak: MemoryBytes,
    bytes_beside_sampling: u64,
}

impl<'run> Counter<'run> {
    pub fn new(
        recipe: &'run Recipe,
        work: &'run Workload,
        machine: &'run Machine,
        precision: Precision,
        parallelism: Parallelism,
    ) -> Result<Self> {
        let compute = machine.compute(recipe, precision)?;
        let policy = &work.policy.spec;
        let mut models = BTreeMap::new();
        let frozen = work.frozen.iter().map(Some);
        for model in [None].into_iter().chain(frozen) {
            let declared = model.map(|model| model.declared);
            let placement = declared.map_or_else(
                || Placement::with_optimizer(&recipe.model, recipe),
                |declared| declared.placement(recipe),
            );
            let spec = model.map_or(policy, |model| &model.source.spec);
            let exports = model.is_none().then(|| export_kind(policy, recipe.output.dtype, compute.kind));
            require_shareable_packs(spec, parallelism.context_ranks)?;
            let placement = parallelism.fill_in(placement, spec, machine);
            let arrangement = placement.arrangement(spec, machine.ranks, machine.ranks_per_machine)?;
            let counted = CountedModel {
                outline: ModelOutline::new(spec, &placement, exports, compute, machine.ranks, arrangement),
                placement,
                declared,
                shares_base: model.is_some_and(|model| {
                    model.declared.can_share_base(policy, model.has_policys_base, recipe)
                }),
                latest: None,
            };
            models.insert(declared.map_or(ModelRole::POLICY, |declared| declared.role), counted);
        }
        Ok(Self { recipe, work, machine, models, parallelism, compute, shapes: BTreeMap::new() })
    }

    pub fn policy(&self) -> &ModelOutline {
        &self.models[&ModelRole::POLICY].outline
    }

    /// Returns the most tokens that a pack of a training step holds.
    pub fn pack_tokens(&self, micro_tokens: usize) -> usize {
        let largest = self.work.rows.largest.max(1);
        micro_tokens.min(self.examples_per_group().saturating_mul(largest)).max(largest)
    }

    /// Returns the number of groups of ranks that have packs of their own.
    fn groups(&self) -> usize {
        self.machine.ranks / self.parallelism.context_ranks
    }

    fn examples_per_group(&self) -> usize {
        self.work.examples_per_step().div_ceil(self.groups())
    }

    fn scenario(&self, choice: &Choice) -> Scenario {
        let Self { recipe, work, .. } = *self;
        let rows = work.rows;
        let context_ranks = self.parallelism.context_ranks;
        let typical = rows.mean();
        // A rollout's row is a prompt, and each sample adds a completion, which may be very short.
        let segments_of_a_row = typical.size.segments + f64::from(work.rollouts.is_some());
        let bound = |tokens: usize, largest: usize, most_rows: usize| PackBound {
            longest: rows.longest.min(largest).max(1),
            segments: ((tokens / typical.cost.max(1)).clamp(1, most_rows.max(1)) as f64 * segments_of_a_row)
                as usize,
            has_images: work.policy.spec.reads_images(),
            ..PackBound::of_one_sequence(tokens.max(largest)).shared_by(context_ranks)
        };
        let held_out_rows =
            (SCORED_EXAMPLES_PER_RANK * context_ranks).max(rows.per_step.div_ceil(self.groups()));
        let samples = work.rollouts.map_or(1, |settings| settings.completions_per_held_out_prompt);
        let held_out_tokens =
            |largest| choice.micro_tokens.min(held_out_rows.saturating_mul(samples).saturating_mul(largest));
        Scenario {
            compute: self
                .compute
                .with_tiles(recipe.train.tile_tokens.0, choice.micro_tokens.div_ceil(context_ranks)),
            pack: bound(self.pack_tokens(choice.micro_tokens), rows.largest, self.examples_per_group()),
            held_out_pack: rows
                .largest_held_out
                .map(|largest| bound(held_out_tokens(largest), largest, held_out_rows)),
            recompute_before: choice.recompute_before,
            offload_activations: choice.offload_activations,
            reduce_dtype: recipe.train.reduce_dtype,
            generation: self.generation_size(),
        }
    }

    /// Returns the size of the largest generation, if the ranks sample.
    fn generation_size(&self) -> Option<GenerationSize> {
        let Self { recipe, work, machine, .. } = *self;
        let settings = work.rollouts.filter(|_| recipe.generation.server.is_none())?;
        let rows = &work.rows;
        let held_out = rows.largest_held_out.map_or(0, |_| {
            SCORED_EXAMPLES_PER_RANK.max(rows.per_step.div_ceil(machine.ranks))
                * settings.completions_per_held_out_prompt
        });
        let samples = work.examples_per_step().div_ceil(machine.ranks).max(held_out);
        let max_tokens = recipe.generation.max_tokens;
        let prompt = rows.largest.max(rows.largest_held_out.unwrap_or(0)).saturating_sub(max_tokens);
        let batch_size = recipe.generation.batch_size_on(machine.is_gpu);
        Some(match settings.episodes {
            Some(_) => GenerationSize::of_episodes(batch_size, vec![prompt; samples], max_tokens),
            None => {
                let group = if held_out > 0 { settings.completions_per_held_out_prompt } else { usize::MAX };
                let prompts = samples.div_ceil(group.min(settings.completions_per_prompt));
                GenerationSize::of_completions(batch_size, samples, vec![prompt; prompts], max_tokens)
            }
        })
    }

    pub fn shape(&mut self, micro_tokens: usize) -> StepShape {
        let Self { recipe, work, machine, .. } = *self;
        let pack_tokens = self.pack_tokens(micro_tokens).min(micro_tokens);
        let groups = self.groups();
        let matmuls = &self.models[&ModelRole::POLICY].outline.matmuls;
        *self.shapes.entry(pack_tokens).or_insert_with(|| match work.rollouts {
            Some(settings) => {
                StepShape::of_rollouts(work, settings, &recipe.generation, pack_tokens, groups, machine)
            }
            None => StepShape::of_rows(work, matmuls, pack_tokens, groups),
        })
    }

    pub fn memory(&mut self, choice: &Choice) -> Memory {
        let scenario = self.scenario(choice);
        let mut models = BTreeMap::new();
        for (&role, model) in &mut self.models {
            models.insert(role, model.memory(choice, role, scenario));
        }
        for (role, bytes) in self.teacher_head_bytes().into_iter().flatten() {
            if let Some(model) = models.get_mut(&role) {
                model.transient.head = model.transient.head + scenario.bytes_at(Offload::None, bytes);
            }
        }

        let mask_bytes = scenario.bytes_at(Offload::None, self.sampling_mask_bytes(scenario.pack.tokens));
        for model in models.values_mut() {
            model.transient.head = model.transient.head + mask_bytes;
        }

        let bytes_beside_sampling = self.fit_generation(&mut models, choice, scenario);

        // A model that is scored first is alone in memory, and is gone when the others come.
        let on_gpu = self.machine.is_gpu;
        let [(runtime, training), (first_runtime, first)] = [false, true].map(|is_first| {
            let present = models.iter().filter(|(role, _)| (choice.scored_first == Some(**role)) == is_first);
            peak_of(present.map(|(_, model)| model), on_gpu)
        });
        let peak = MemoryBytes {
            device_bytes: training.device_bytes.max(first.device_bytes),
            host_bytes: training.host_bytes.max(first.host_bytes),
            disk_bytes: training.disk_bytes.max(first.disk_bytes),
        };
        let first_is_larger = first.compute_bytes(on_gpu) > training.compute_bytes(on_gpu);
        Memory {
            models,
            runtime: if first_is_larger { first_runtime } else { runtime },
            peak: peak + self.tower_bytes(),
            bytes_beside_sampling,
        }
    }

    /// Gives the policy's KV cache the memory that is free while it samples, as the engine will. Returns the bytes that it
    /// must leave for the passes that run meanwhile.
    fn fit_generation(
        &self,
        models: &mut BTreeMap<ModelRole, ModelPlan>,
        choice: &Choice,
        scenario: Scenario,
    ) -> u64 {
        let Some((size, mut sampling)) = scenario.generation.zip(models[&ModelRole::POLICY].rollout) else {
            return 0;
        };
        let on_gpu = self.machine.is_gpu;
        let mut resident = self.tower_bytes();
        let mut passes = TransientMemory::default();
        for (&role, model) in models.iter_mut().filter(|(role, _)| choice.scored_first != Some(**role)) {
            // The CUDA graphs of decoding keep their logits' memory for the whole run.
            if self.compute.takes(FastPath::Graphs) && role == ModelRole::POLICY {
                model.transient.head = model.transient.head + sampling.head;
            }
            resident = resident + model.resident();
            passes = passes.larger(model.transient, on_gpu);
        }

        let needed = |sampling: TransientMemory| {
            (sampling.total() + sampling.overhead(on_gpu, false)).compute_bytes(on_gpu)
        };
        let alone = needed(sampling);
        let divides_experts = self.policy().arrangement.expert_ranks > 1;
        if self
            .work
            .rollouts
            .is_some_and(|settings| settings.overlaps_training(&self.recipe.generation, divides_experts))
        {
            sampling.activations = sampling.activations + passes.total();
        }
        let all = if on_gpu { self.machine.device_bytes } else { self.machine.host_bytes };
        let free = all
            .map_or(u64::MAX, |all| usable_bytes(all, on_gpu).saturating_sub(resident.compute_bytes(on_gpu)));
        let bytes = size.cache_bytes_within(
            &self.work.policy.spec,
            self.compute,
            free.saturating_sub(needed(sampling)),
        );
        sampling.kv_cache = scenario.bytes_at(Offload::None, bytes as usize);
        models.entry(ModelRole::POLICY).and_modify(|policy| policy.rollout = Some(sampling));
        needed(sampling) - bytes - alone
    }

    /// Returns the memory of the process that embeds images, with the largest of the towers.
    fn tower_bytes(&self) -> MemoryBytes {
        let sources = self.work.frozen.iter().map(|model| model.source).chain([self.work.policy]);
        let inputs = sources.filter_map(|source| source.spec.images.as_ref());
        let [own, on_host] = inputs.map(|input| input.tower_bytes(self.compute)).max().unwrap_or_default();
        let (device_bytes, host_bytes) = if self.machine.is_gpu { (own, on_host) } else { (0, own) };
        MemoryBytes { device_bytes, host_bytes, disk_bytes: 0 }
    }

    /// Returns the time that a rank's tower takes for the images of a typical step, if none of them is cached.
    fn tower_seconds(&self) -> f64 {
        let (rows, machine) = (self.work.rows, self.machine);
        let Some(input) = &self.work.policy.spec.images else { return 0.0 };
        let flops = rows.images.iter().fold(0.0, |sum, &tokens| sum + input.size.flops(tokens as f64));
        let rows_of_a_rank = rows.per_step.div_ceil(machine.ranks);
        let rate = if self.compute.precision() == Precision::Fp32 {
            machine.rates.fp32_flops
        } else {
            machine.rates.bf16_flops
        };
        flops * rows_of_a_rank as f64 / rows.sample.len() as f64 / (TOWER_EFFICIENCY * rate)
    }

    /// Returns the bytes that the head needs for a pack whose sampling masks are all as long as they can be.
    fn sampling_mask_bytes(&self, pack_tokens: usize) -> usize {
        let Some(rollouts) = self.work.rollouts else { return 0 };
        let sampler = TokenSampler::new(&self.recipe.generation).for_training(rollouts.corrects_for_sampler);
        pack_tokens
            * sampler.mask_length(self.work.policy.spec.vocabulary).unwrap_or(0)
            * BYTES_OF_A_MASK_TOKEN
    }

    /// Returns the bytes that a teacher which keeps its head adds to its own passes and to the policy's. Both have its LM head
    /// and its last hidden states for the rank's whole batch, and the policy's also both models' logits for a chunk.
    fn teacher_head_bytes(&self) -> Option<[(ModelRole, usize); 2]> {
        let Self { recipe, work, compute, .. } = *self;
        let teacher = work.frozen.iter().find(|model| model.declared.keeps_head())?;
        let [table, own_table] = [&teacher.source.spec, &work.policy.spec]
            .map(|spec| Some(&spec.params[spec.lm_head?.vocab_matrix.0]));
        let (table, own_table) = table.zip(own_table)?;

        let samples = work.rollouts?.completions_per_held_out_prompt;
        let held_out = work.rows.largest_held_out.map_or(0, |_| SCORED_EXAMPLES_PER_RANK * samples);
        let targets = self
            .examples_per_group()
            .max(held_out * self.parallelism.context_ranks)
            .saturating_mul(recipe.generation.max_tokens);
        let held = (table.len() + targets * table.shape[1] as usize) * compute.kind.elt_size_in_bytes();
        let working = TeacherHead::working_bytes(compute, targets, table.shape[0] as usize)
            + compute.scratch_bytes(own_table.len(), false, !own_table.frozen);
        Some([(teacher.declared.role, held), (ModelRole::POLICY, held + working)])
    }

    /// Returns each model's cost in a typical step, and the FLOPs of all ranks that count towards MFU.
    fn costs(&mut self, choice: &Choice, kv_cache_bytes: u64) -> (BTreeMap<ModelRole, Cost>, f64) {
        let Self { work, machine, .. } = *self;
        let scenario = self.scenario(choice);
        let StepShape { passes, pack, total, decoding, .. } = self.shape(choice.micro_tokens);
        let updates = work.rollouts.map_or(1, |settings| settings.updates_per_batch) as u64;
        let mut costs = BTreeMap::new();
        let mut flops = 0.0;
        for (&role, model) in &mut self.models {
            model.outline.place(model.placement_in(choice, role));
            let outline = &model.outline;
            let mut timeline =
                Timeline::new(outline, scenario, machine.rates, machine.ranks_per_machine.unwrap_or(1));
            let mut cost = Cost::default();
            let is_policy = role == ModelRole::POLICY;
            if let Some(decoding) = decoding.filter(|_| is_policy) {
                cost.add(timeline.sample(decoding, kv_cache_bytes), 1);
            }
            // Rows that are prescored are new to a frozen model only if its log-probs cannot be cached.
            let scorings = u64::from(!is_policy) + u64::from(work.prescores && !model.has_cache());
            cost.add(timeline.score(scorings * passes, pack), 1);
            flops += scorings as f64 * outline.matmuls.flops(total, None);
            if is_policy {
                cost.add(timeline.train(passes, pack), 1);
                // Only a batch's first update may find the persistent units gathered already.
                if updates > 1 {
                    cost.add(timeline.train(passes, pack), updates - 1);
                }
                flops += updates as f64 * outline.matmuls.flops(total, outline.first_trained);
            }
            costs.insert(role, cost);
        }
        (costs, flops)
    }

    pub fn plan(&mut self, choice: Choice) -> Plan {
        let Self { work, machine, .. } = *self;
        let Memory { models, runtime, peak, bytes_beside_sampling } = self.memory(&choice);
        let shape = self.shape(choice.micro_tokens);
        let (costs, flops) = self.costs(
            &choice,
            models[&ModelRole::POLICY].rollout.unwrap_or_default().kv_cache.compute_bytes(machine.is_gpu),
        );
        let mut step = Cost::default();
        step.seconds.vision_tower = self.tower_seconds();
        let mut cached_seconds = step.seconds.vision_tower;
        for (role, &cost) in &costs {
            step.add(cost, 1);
            cached_seconds += if self.models[role].has_cache() { cost.seconds.total() } else { 0.0 };
        }

        let seconds = step.seconds.total();
        let spec = &work.policy.spec;
        let peak_flops = machine.peak_flops.filter(|_| !spec.has_encoder());
        let largest_part =
            step.seconds.parts().into_iter().max_by(|(_, one), (_, other)| one.total_cmp(other));
        let estimate = Estimate {
            seconds_per_step: seconds,
            tokens_per_second: shape.sequence_tokens / seconds,
            mfu: peak_flops.map(|peak| flops / seconds / peak / machine.ranks as f64),
            run_seconds: work.rows.schedule.map(|schedule| {
                let later_epochs = schedule.steps.saturating_sub(schedule.steps_per_epoch);
                schedule.steps as f64 * seconds - later_epochs as f64 * cached_seconds
            }),
            limited_by: largest_part.map_or("", |(name, _)| name),
            seconds: step.seconds,
        };
        let recomputed = self.policy().first_trained.unwrap_or(0)..choice.recompute_before;
        let synced_models = work.frozen.iter().filter(|frozen| frozen.declared.sync().is_some()).count();
        let mut plan = Plan {
            fits: true,
            peak_device_bytes: peak.device_bytes,
            peak_host_bytes: peak.host_bytes,
            peak_disk_bytes: peak.disk_bytes,
            snapshot_host_bytes: spec.checkpoint_bytes(synced_models).div_ceil(machine.ranks as u64),
            machine: machine.clone(),
            precision: self.compute.precision(),
            recompute: !recomputed.is_empty(),
            recomputed_layers: spec.layers.iter().filter(|stage| recomputed.contains(stage)).count(),
            layers: spec.layers.len(),
            pack_tokens: self.pack_tokens(choice.micro_tokens),
            longest_sequence: work.rows.longest,
            choice,
            passes: shape.passes,
            idle_ranks: machine
                .ranks
                .saturating_sub(work.examples_per_step().saturating_mul(self.parallelism.context_ranks)),
            models,
            runtime,
            vision_tower: self.tower_bytes(),
            traffic: step.traffic,
            kernels: machine.is_gpu.then_some(step.kernels),
            estimate,
            changes: Vec::new(),
            advice: None,
            bytes_beside_sampling,
        };
        plan.fits = plan.shortage().is_none();
        plan
    }
}

impl CountedModel {
    pub fn has_cache(&self) -> bool {
        self.declared
            .is_some_and(|declared| matches!(declared.usage, FrozenUse::LogProbs { cache: true, .. }))
    }

    /// A shared base lies as the policy has placed it.
    fn placement_in<'choice>(&self, choice: &'choice Choice, role: ModelRole) -> &'choice Placement {
        &choice.placements[if self.shares_base { &ModelRole::POLICY } else { &role }]
    }

    fn memory(&mut self, choice: &Choice, role: ModelRole, scenario: Scenario) -> ModelPlan {
        let placement = self.placement_in(choice, role);
        let recompute_before = if self.declared.is_none() { choice.recompute_before } else { 0 };
        let key = (placement.clone(), choice.micro_tokens, recompute_before, choice.offload_activations);
        self.latest.take_if(|(known, _)| *known != key);
        let count = || {
            self.outline.place(placement);
            (key, ModelPlan::new(&self.outline, self.shares_base, scenario))
        };
        self.latest.get_or_insert_with(count).1.clone()
    }
}

/// Returns the allowance for the runtime, and the whole peak, of models that are in memory together.
fn peak_of<'plan>(
    models: impl Iterator<Item = &'plan ModelPlan>,
    on_gpu: bool,
) -> (MemoryBytes, MemoryBytes) {
    let mut resident = MemoryBytes::default();
    let mut transient = TransientMemory::default();
    for model in models {
        resident = resident + model.resident();
        // Only one model is in a pass at a time.
        transient =
            transient.larger(model.transient, on_gpu).larger(model.rollout.unwrap_or_default(), on_gpu);
    }
    let runtime = transient.overhead(on_gpu, resident.disk_bytes > 0);
    (runtime, resident + transient.total() + runtime)
}
