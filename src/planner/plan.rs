//! A run's peak memory, and the fastest of its "auto" settings with which it fits.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use tch::Device;

use super::{Machine, Workload};
use crate::engine::{
    Engine, GenerationSize, MemoryBytes, ModelPlan, Placement, Scenario, TransferBytes, export_kind,
    usable_bytes,
};
use crate::ops::{Compute, FastPaths};
use crate::recipe::{KernelChoice, ModelRole, Offload, Precision, Recipe};
use crate::torch::Hardware;

/// A pack of this many tokens lets matmuls run at full speed, and on GPUs hides the all-gathers.
const MICRO_TOKENS_ON_CPU: usize = 1024;
const MICRO_TOKENS_ON_GPU: usize = 8192;
/// Halving a pack costs less than gradient checkpointing, up to this many times. With several ranks, each halving
/// doubles the communication.
const HALVINGS_ON_ONE_RANK: u32 = 2;
const HALVINGS_ON_SEVERAL: u32 = 1;
const MOST_HALVINGS: u32 = 4;

/// Returns the pack size for passes without gradients, which keep no activations and so need no plan.
pub(crate) fn scoring_micro_tokens(recipe: &Recipe, engine: &Engine) -> usize {
    recipe.train.micro_tokens.0.unwrap_or(full_micro_tokens(engine.compute.device))
}

fn full_micro_tokens(device: Device) -> usize {
    if device.is_cuda() { MICRO_TOKENS_ON_GPU } else { MICRO_TOKENS_ON_CPU }
}

/// The memory and communication of one rank. It is the output of `zrl plan --json`.
#[derive(Clone, Serialize)]
pub(crate) struct Plan {
    pub fits: bool,
    pub peak_device_bytes: u64,
    pub peak_host_bytes: u64,
    pub peak_disk_bytes: u64,
    /// The host memory of a save in the background. A save can do without it, so it is no part of the peak or of `fits`.
    pub snapshot_host_bytes: u64,
    pub machine: Machine,
    pub precision: Precision,
    pub recompute: bool,
    pub micro_tokens: usize,
    /// The number of passes that each model makes in a step whose examples are all as large as they may be.
    pub passes: u64,
    #[serde(serialize_with = "serialize_models")]
    pub models: BTreeMap<ModelRole, ModelPlan>,
    /// The allowance for the runtime and for fragmentation.
    pub runtime: MemoryBytes,
    pub traffic: TransferBytes,
    /// Lists of arguments that would each make the run fit, the cheapest first.
    pub changes: Vec<String>,
}

/// A kind of memory of which a rank has too little.
pub(crate) struct Shortage {
    pub kind: &'static str,
    pub needed: u64,
    pub available: u64,
}

/// The settings that the search varies.
#[derive(Clone, Copy)]
struct Choice {
    precision: Precision,
    recompute: bool,
    micro_tokens: usize,
}

impl Plan {
    /// Returns the fastest plan that fits with memory to spare, or else the smallest.
    pub fn fastest(recipe: &Recipe, work: &Workload, machine: Machine) -> Self {
        let in_precision = |precision| Self::fastest_in(precision, recipe, work, machine);
        match work.precision.unwrap_or(recipe.train.precision) {
            Precision::Auto if machine.fast_bf16 => in_precision(Precision::Bf16),
            Precision::Auto => {
                // In bf16 a trained model takes more memory, since it needs master weights, and a frozen one less.
                let fp32 = in_precision(Precision::Fp32);
                let bf16 = in_precision(Precision::Bf16);
                let size =
                    |plan: &Self| if plan.fits { 0 } else { plan.peak_device_bytes + plan.peak_host_bytes };
                if size(&bf16) < size(&fp32) { bf16 } else { fp32 }
            }
            chosen => in_precision(chosen),
        }
    }

    fn fastest_in(precision: Precision, recipe: &Recipe, work: &Workload, machine: Machine) -> Self {
        let train = &recipe.train;
        let fixed_recompute =
            train.recompute.0.or((train.offload_activations != Offload::None).then_some(true));
        let plan = |recompute: bool, halvings: u32| {
            let micro_tokens =
                train.micro_tokens.0.unwrap_or(full_micro_tokens(machine.device()) >> halvings);
            Self::count(recipe, work, machine, Choice { precision, recompute, micro_tokens })
        };
        let recompute = fixed_recompute.unwrap_or(true);
        let smallest = plan(recompute, MOST_HALVINGS);
        if !smallest.leaves_spare() {
            return smallest;
        }

        let cheap_halvings = if machine.ranks == 1 { HALVINGS_ON_ONE_RANK } else { HALVINGS_ON_SEVERAL };
        let with_kept_activations =
            (0..=cheap_halvings).filter(|_| fixed_recompute.is_none()).map(|halvings| plan(false, halvings));
        let others = (0..MOST_HALVINGS).map(|halvings| plan(recompute, halvings));
        with_kept_activations.chain(others).find(Self::leaves_spare).unwrap_or(smallest)
    }

    fn count(recipe: &Recipe, work: &Workload, machine: Machine, choice: Choice) -> Self {
        let Choice { precision, recompute, micro_tokens } = choice;
        let scenario = scenario(recipe, work, machine, choice);
        let models = plan_models(recipe, work, scenario);
        let examples_per_pass = (micro_tokens / work.largest_example.max(1)).max(1);
        let passes = examples_per_rank(recipe, work, machine).div_ceil(examples_per_pass) as u64;

        let mut resident = MemoryBytes::default();
        let mut transient = models[&ModelRole::POLICY].rollout.unwrap_or_default();
        let mut traffic = TransferBytes::default();
        for model in models.values() {
            resident = resident + model.resident();
            // Only one model is in a pass at a time.
            transient = transient.larger(model.transient, machine.is_gpu);
            traffic.add(model.transfers_per_pass, passes);
            traffic.add(model.transfers_per_step, 1);
        }
        let runtime = transient.overhead(machine.is_gpu, resident.disk_bytes > 0);
        let peak = resident + transient.total() + runtime;

        let mut plan = Self {
            fits: true,
            peak_device_bytes: peak.device_bytes,
            peak_host_bytes: peak.host_bytes,
            peak_disk_bytes: peak.disk_bytes,
            snapshot_host_bytes: snapshot_bytes(work).div_ceil(machine.ranks as u64),
            machine,
            precision,
            recompute,
            micro_tokens,
            passes,
            models,
            runtime,
            traffic,
            changes: Vec::new(),
        };
        plan.fits = plan.shortage().is_none();
        plan
    }

    /// Returns whether the run fits, and on a GPU with the margin that automatic choices keep.
    pub fn leaves_spare(&self) -> bool {
        let has_margin = |free| self.peak_device_bytes <= usable_bytes(free, true);
        self.fits && self.machine.device_bytes.is_none_or(has_margin)
    }

    pub fn has_room_for_snapshot(&self) -> bool {
        self.machine.host_bytes.is_none_or(|bytes| self.peak_host_bytes + self.snapshot_host_bytes <= bytes)
    }

    /// Returns the peak of tensors alone, on the GPU or on the host, without the allowance in `runtime`.
    pub fn tensor_bytes(&self, on_gpu: bool) -> u64 {
        if on_gpu {
            self.peak_device_bytes - self.runtime.device_bytes
        } else {
            self.peak_host_bytes - self.runtime.host_bytes
        }
    }

    pub fn shortage(&self) -> Option<Shortage> {
        let Machine { device_bytes, host_bytes, disk_bytes, .. } = self.machine;
        let kinds = [
            ("GPU memory", self.peak_device_bytes, device_bytes),
            ("host memory", self.peak_host_bytes, host_bytes),
            ("disk for offloading", self.peak_disk_bytes, disk_bytes),
        ];
        kinds.into_iter().find_map(|(kind, needed, available)| {
            let available = available.filter(|&available| needed > available)?;
            Some(Shortage { kind, needed, available })
        })
    }
}

/// Returns the size of a checkpoint's tensors over all ranks.
fn snapshot_bytes(work: &Workload) -> u64 {
    work.policy
        .spec
        .checkpoint_bytes(work.frozen.iter().filter(|frozen| frozen.declared.sync().is_some()).count())
}

fn examples_per_rank(recipe: &Recipe, work: &Workload, machine: Machine) -> usize {
    recipe.train.batch_size.saturating_mul(work.completions_per_prompt.unwrap_or(1)).div_ceil(machine.ranks)
}

fn scenario(recipe: &Recipe, work: &Workload, machine: Machine, choice: Choice) -> Scenario {
    let hardware = Hardware {
        device: machine.device(),
        memory: 0,
        fast_bf16: machine.fast_bf16,
        capability: None,
        model: None,
    };
    let mut compute = Compute::new(&hardware, choice.precision);
    if recipe.train.kernels == KernelChoice::Auto {
        // The plan is that of an H100, whose grouped matmuls need the most memory.
        compute = compute.with_fast_paths(FastPaths::available(compute.matmul_kind, [9, 0]));
    }
    let examples = examples_per_rank(recipe, work, machine);
    let largest = work.largest_example.max(1);
    // An evaluation fills the generation batch, however small a step is.
    let batch_size = recipe.generation.batch_size;
    let sequences = if recipe.data.eval.is_some() { batch_size } else { batch_size.min(examples) };
    Scenario {
        compute,
        ranks: machine.ranks,
        tokens: choice.micro_tokens.min(examples.saturating_mul(largest)).max(largest),
        longest: recipe.data.max_length.min(largest),
        recompute: choice.recompute,
        offload_activations: recipe.train.offload_activations,
        reduce_dtype: recipe.train.reduce_dtype,
        generation: work
            .completions_per_prompt
            .map(|_| GenerationSize { sequences, tokens: sequences * largest }),
    }
}

fn plan_models(recipe: &Recipe, work: &Workload, scenario: Scenario) -> BTreeMap<ModelRole, ModelPlan> {
    let policy = &work.policy.spec;
    let export_kind = export_kind(policy, recipe.output.dtype, scenario.compute.kind);
    let placement = Placement::with_optimizer(&recipe.model, recipe);
    let mut models = BTreeMap::new();
    models.insert(ModelRole::POLICY, ModelPlan::new(policy, &placement, Some(export_kind), false, scenario));
    for frozen in &work.frozen {
        let shares_base = frozen.declared.can_share_base(policy, frozen.has_policys_base, recipe);
        let placement = frozen.declared.placement(recipe);
        let plan = ModelPlan::new(&frozen.source.spec, &placement, None, shares_base, scenario);
        models.insert(frozen.declared.role, plan);
    }
    models
}

/// Scripts may read `models.reference` without checking for the key, so it is null where a run has no reference.
fn serialize_models<S: Serializer>(
    models: &BTreeMap<ModelRole, ModelPlan>,
    out: S,
) -> Result<S::Ok, S::Error> {
    let mut listed: BTreeMap<_, _> = models.iter().map(|(role, plan)| (*role, Some(plan))).collect();
    listed.entry(ModelRole::REFERENCE).or_default();
    listed.serialize(out)
}
