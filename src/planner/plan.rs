//! Whether a run fits its machine, and the fastest of its "auto" settings with which it does.

use serde::{Deserialize, Serialize};
use tch::Device;

use crate::engine::{
    Engine, MemoryBytes, ModelPlan, Placement, RolloutSize, Scenario, TransferBytes, TransientMemory,
    export_kind,
};
use crate::model::ModelSource;
use crate::ops::Compute;
use crate::recipe::{Offload, Precision, Recipe};
use crate::torch::Hardware;
use crate::train::reference::can_share_base;

/// Tokens in a pack: enough for matrix products to run at full speed, and on GPUs to hide the gathers.
const PACK_ON_CPU: usize = 1024;
const PACK_ON_GPU: usize = 8192;
/// Halving a pack costs less than recomputing, up to this many times. With several ranks, each doubles the traffic.
const HALVINGS_ON_ONE_RANK: u32 = 2;
const HALVINGS_ON_SEVERAL: u32 = 1;
const MOST_HALVINGS: u32 = 4;

/// libtorch, the tokenizer and the threads' stacks, as measured on a CPU.
const RUNTIME_ON_CPU: u64 = 470 << 20;
/// Allowances for CUDA's context, cuBLAS and NCCL. They have not been measured.
const RUNTIME_ON_GPU: u64 = 1536 << 20;
const RUNTIME_BESIDE_GPU: u64 = 3 << 30;
/// The share of short-lived tensors' memory that an allocator loses between them.
const GAPS_ON_CPU: f64 = 0.1;
const GAPS_ON_GPU: f64 = 0.25;
/// The share of a GPU's free memory that automatic choices leave unplanned.
const SPARE_ON_GPU: f64 = 0.05;

/// A pass that keeps no activations is small enough without a plan.
pub(crate) fn pack_for_scoring(recipe: &Recipe, engine: &Engine) -> usize {
    recipe.train.micro_tokens.0.unwrap_or(usual_pack(engine.compute.device))
}

fn usual_pack(device: Device) -> usize {
    if device.is_cuda() { PACK_ON_GPU } else { PACK_ON_CPU }
}

/// What each rank has. An amount that is absent is not judged.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub ranks: usize,
    pub is_gpu: bool,
    pub fast_bf16: bool,
    pub device_bytes: Option<u64>,
    pub host_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

/// The models and rows of a run.
#[derive(Clone, Copy)]
pub(crate) struct Workload<'run> {
    pub policy: &'run ModelSource,
    /// With whether it has the policy's base.
    pub reference: Option<(&'run ModelSource, bool)>,
    pub reward_model: Option<&'run ModelSource>,
    /// The answers that the policy writes to each row, if it does. Each then counts as an example.
    pub samples: Option<usize>,
    /// Tokens in the largest example, all of its answers included.
    pub largest_example: usize,
    /// Set when it can no longer be chosen.
    pub precision: Option<Precision>,
}

#[derive(Clone, Serialize)]
pub(crate) struct Plan {
    pub fits: bool,
    pub peak_device_bytes: u64,
    pub peak_host_bytes: u64,
    pub peak_disk_bytes: u64,
    pub machine: Machine,
    pub precision: Precision,
    pub recompute: bool,
    pub micro_tokens: usize,
    /// For each model, in a step whose examples are all as large as they may be.
    pub passes: u64,
    pub models: Models,
    pub runtime: MemoryBytes,
    pub traffic: TransferBytes,
    /// Each is a list of arguments that would make it fit, the cheapest first.
    pub changes: Vec<String>,
}

#[derive(Clone, Serialize)]
pub(crate) struct Models {
    pub policy: ModelPlan,
    pub reference: Option<ModelPlan>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_model: Option<ModelPlan>,
}

impl Plan {
    /// The first that fits with memory to spare, or else the smallest.
    pub(crate) fn fastest(recipe: &Recipe, work: Workload, machine: Machine) -> Self {
        let in_precision = |precision| Self::fastest_in(precision, recipe, work, machine);
        match work.precision.unwrap_or(recipe.train.precision) {
            Precision::Auto if machine.fast_bf16 => in_precision(Precision::Bf16),
            Precision::Auto => {
                // A trained model takes more in bf16, where it needs masters, and a frozen one less.
                let plans = [Precision::Fp32, Precision::Bf16].map(in_precision);
                let size =
                    |plan: &Self| if plan.fits { 0 } else { plan.peak_device_bytes + plan.peak_host_bytes };
                let [wide, narrow] = plans;
                if size(&narrow) < size(&wide) { narrow } else { wide }
            }
            chosen => in_precision(chosen),
        }
    }

    fn fastest_in(precision: Precision, recipe: &Recipe, work: Workload, machine: Machine) -> Self {
        let train = &recipe.train;
        let recompute = train.recompute.0.or((train.offload_activations != Offload::None).then_some(true));
        let plan = |(recompute, halvings): (bool, u32)| {
            let pack = train.micro_tokens.0.unwrap_or(usual_pack(machine.device()) >> halvings);
            Self::with(recipe, work, machine, precision, recompute, pack)
        };
        let smallest = plan((recompute.unwrap_or(true), MOST_HALVINGS));
        if !smallest.leaves_spare() {
            return smallest;
        }
        let halvings = if machine.ranks == 1 { HALVINGS_ON_ONE_RANK } else { HALVINGS_ON_SEVERAL };
        let kept = (0..=halvings).filter(|_| recompute.is_none()).map(|halvings| (false, halvings));
        let others = (0..MOST_HALVINGS).map(|halvings| (smallest.recompute, halvings));
        kept.chain(others).map(plan).find(Self::leaves_spare).unwrap_or(smallest)
    }

    fn with(
        recipe: &Recipe,
        work: Workload,
        machine: Machine,
        precision: Precision,
        recompute: bool,
        micro_tokens: usize,
    ) -> Self {
        let compute = Compute::new(
            &Hardware { device: machine.device(), memory: 0, fast_bf16: machine.fast_bf16 },
            precision,
        );
        let examples =
            recipe.train.batch_size.saturating_mul(work.samples.unwrap_or(1)).div_ceil(machine.ranks);
        let (completions, largest) = (recipe.generation.batch_size, work.largest_example.max(1));
        // An evaluation fills the batch of answers, however small a step is.
        let completions = if recipe.data.eval.is_some() { completions } else { completions.min(examples) };
        let scenario = Scenario {
            compute,
            ranks: machine.ranks,
            tokens: micro_tokens.min(examples.saturating_mul(largest)).max(largest),
            longest: recipe.data.max_length.min(largest),
            recompute,
            offload_activations: recipe.train.offload_activations,
            rollout: work.samples.map(|_| RolloutSize { completions, tokens: completions * largest }),
        };
        let exports = export_kind(&work.policy.spec, recipe.output.dtype, compute.kind);
        let policy =
            ModelPlan::new(&work.policy.spec, &Placement::of_policy(recipe), Some(exports), false, scenario);
        let reference = work.reference.map(|(source, has_same_base)| {
            let shares_base = can_share_base(work.policy, has_same_base, recipe);
            ModelPlan::new(&source.spec, &Placement::of_reference(recipe), None, shares_base, scenario)
        });
        let reward_model = work.reward_model.map(|source| {
            ModelPlan::new(&source.spec, &Placement::of(&recipe.reward_model), None, false, scenario)
        });

        let passes = examples.div_ceil((micro_tokens / largest).max(1)) as u64;
        let (mut resident, mut transient, mut traffic) =
            (MemoryBytes::default(), policy.rollout.unwrap_or(policy.transient), TransferBytes::default());
        for model in [&policy].into_iter().chain(&reference).chain(&reward_model) {
            // Only one model is in a pass at a time.
            (resident, transient) = (resident + model.resident(), transient.fuller(model.transient, compute));
            traffic.add(model.in_a_pass, passes);
            traffic.add(model.in_a_step, 1);
        }
        let runtime = machine.runtime(transient, resident.disk_bytes > 0);
        let peak = resident + transient.total() + runtime;
        let mut plan = Self {
            fits: true,
            peak_device_bytes: peak.device_bytes,
            peak_host_bytes: peak.host_bytes,
            peak_disk_bytes: peak.disk_bytes,
            machine,
            precision,
            recompute,
            micro_tokens,
            passes,
            models: Models { policy, reference, reward_model },
            runtime,
            traffic,
            changes: Vec::new(),
        };
        plan.fits = plan.shortage().is_none();
        plan
    }

    /// Whether it fits, and on a GPU with the margin that automatic choices keep.
    pub fn leaves_spare(&self) -> bool {
        let usable = |bytes: u64| bytes as f64 * (1.0 - SPARE_ON_GPU);
        self.fits && self.machine.device_bytes.is_none_or(|has| self.peak_device_bytes as f64 <= usable(has))
    }

    /// The peak of tensors alone, on the GPU or on the host, without the allowances for the runtime and for gaps.
    pub fn tensor_bytes(&self, on_gpu: bool) -> u64 {
        match on_gpu {
            true => self.peak_device_bytes - self.runtime.device_bytes,
            false => self.peak_host_bytes - self.runtime.host_bytes,
        }
    }

    /// The kind of memory that is too small, with what a rank needs of it and what it has.
    pub fn shortage(&self) -> Option<(&'static str, u64, u64)> {
        let Machine { device_bytes, host_bytes, disk_bytes, .. } = self.machine;
        let kinds = [
            ("GPU memory", self.peak_device_bytes, device_bytes),
            ("host memory", self.peak_host_bytes, host_bytes),
            ("disk for offloading", self.peak_disk_bytes, disk_bytes),
        ];
        kinds.into_iter().find_map(|(kind, needs, has)| Some((kind, needs, has.filter(|&has| needs > has)?)))
    }
}

impl Machine {
    fn device(&self) -> Device {
        if self.is_gpu { Device::Cuda(0) } else { Device::Cpu }
    }

    /// What a rank holds that belongs to no model.
    fn runtime(&self, transient: TransientMemory, uses_disk: bool) -> MemoryBytes {
        let gaps = |bytes: u64, share: f64| (bytes as f64 * share) as u64;
        if !self.is_gpu {
            // Slots come in a few large sizes, which fit each other's gaps badly, and so count twice.
            let short_lived = (transient.total() + transient.slots).host_bytes;
            return MemoryBytes {
                host_bytes: RUNTIME_ON_CPU + gaps(short_lived, GAPS_ON_CPU),
                ..MemoryBytes::default()
            };
        }
        MemoryBytes {
            device_bytes: RUNTIME_ON_GPU + gaps(transient.total().device_bytes, GAPS_ON_GPU),
            // What goes between disk and device passes through the host.
            host_bytes: RUNTIME_BESIDE_GPU + if uses_disk { transient.slots.device_bytes } else { 0 },
            disk_bytes: 0,
        }
    }
}
