//! Plans a run for this machine or another, and finds the cheapest change for one that does not fit.

use bytesize::ByteSize;

use crate::data::DataKind;
use crate::distributed::{RankInfo, World};
use crate::error::{Result, bad_input};
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::recipe::{Method, ModelSettings, Precision, Recipe};
use crate::reporter::Reporter;
use crate::storage::free_space;
use crate::torch::{Hardware, host_memory, visible_gpus};
use crate::train::advice::cheapest_change;
use crate::train::inputs::{Inputs, reward_model_of};
use crate::train::plan::{Machine, Plan, Workload};

/// Of a machine that is only described.
const GPUS_IN_A_MACHINE: usize = 8;
const MOST_RANKS: usize = 1024;

/// What `zrl plan` is told of the machine.
pub(crate) struct Described {
    pub ranks: Option<usize>,
    pub device_memory: Option<u64>,
    /// Of a whole machine.
    pub host_memory: Option<u64>,
}

/// From config.json alone, so every example is taken to be as long as `data.max_length` allows.
pub(crate) fn plan(
    method: Method,
    recipe: &Recipe,
    described: &Described,
    report: &dyn Reporter,
) -> Result<Plan> {
    let (recipe, pins) = (&recipe.clone().resolved_for(method)?, Pins::default());
    // A tokenizer would only cost a download.
    let bare = |settings: &ModelSettings| ModelSettings { tokenizer: None, ..settings.clone() };
    let (base, theirs) =
        (ModelSource::base(&bare(&recipe.model), 0, &pins, report)?, recipe.reference_model());
    let base = if method == Method::Reward { base.as_reward_model(None)? } else { base };
    let policy = base.with_adapter(recipe.model.adapter.as_deref(), &pins, report)?.for_training(recipe)?;
    let reference = recipe
        .needs_reference(method)
        .then(|| ModelSource::of(&bare(&theirs), 0, &pins, report))
        .transpose()?;
    let follow = |reference: ModelSource| reference.laid_out_as(&policy);
    let reference =
        if recipe.reference.sync_every.is_some() { reference.map(follow).transpose()? } else { reference };
    let reward_model =
        (method == Method::Grpo).then(|| reward_model_of(recipe, &pins, report)).transpose()?.flatten();
    let base_of =
        |model: &ModelSettings| (model.path.clone(), model.revision.clone(), model.init, model.quantize);
    // A source has `max_length` to itself.
    let parts = if matches!(DataKind::of(method), DataKind::Pairs | DataKind::Labelled) { 2 } else { 1 }
        + usize::from(policy.spec.has_encoder());
    let work = Workload {
        policy: &policy,
        reference: reference
            .as_ref()
            .map(|reference| (reference, base_of(&theirs) == base_of(&recipe.model))),
        reward_model: reward_model.as_ref(),
        samples: (method == Method::Grpo).then_some(recipe.grpo.samples),
        largest_example: recipe.data.max_length.saturating_mul(parts),
        precision: None,
    };
    let machine = |ranks| described.machine(recipe, ranks);
    let gpus = if described.device_memory.is_some() { 0 } else { visible_gpus(recipe.train.device)? };
    let mut plan = Plan::fastest(recipe, work, machine(described.ranks.unwrap_or(gpus.max(1)))?);
    if !plan.fits {
        plan.changes.extend(cheapest_change(recipe, work, plan.machine));
        // More ranks on one CPU have no more memory.
        let more = (plan.machine.ranks + 1..=MOST_RANKS)
            .filter(|ranks| described.device_memory.is_some() && (*ranks <= 8 || ranks.is_power_of_two()));
        let mut fitting = more.filter(|&ranks| {
            machine(ranks).is_ok_and(|machine| Plan::fastest(recipe, work, machine).leaves_spare())
        });
        plan.changes.extend(fitting.next().map(|ranks| format!("--ranks {ranks}")));
    }
    Ok(plan)
}

impl Described {
    fn machine(&self, recipe: &Recipe, ranks: usize) -> Result<Machine> {
        let host_bytes = |local_ranks: usize| self.host_memory.map(|bytes| bytes / local_ranks as u64);
        if let Some(bytes) = self.device_memory {
            let host_bytes = host_bytes(ranks.min(GPUS_IN_A_MACHINE));
            return Ok(Machine {
                ranks,
                is_gpu: true,
                fast_bf16: true,
                device_bytes: Some(bytes),
                host_bytes,
                disk_bytes: None,
            });
        }
        // Ranks beyond this machine's GPUs are taken to be on others like it.
        let local_size =
            Some(visible_gpus(recipe.train.device)?).filter(|&gpus| gpus > 0).unwrap_or(ranks).min(ranks);
        let here = this_machine(recipe, &RankInfo { size: ranks, local_size, ..RankInfo::alone() })?;
        Ok(Machine { host_bytes: host_bytes(local_size).or(here.host_bytes), ..here })
    }
}

fn this_machine(recipe: &Recipe, rank_info: &RankInfo) -> Result<Machine> {
    let (hardware, sharers) = (
        Hardware::select(recipe.train.device, rank_info.local_rank, rank_info.local_size)?,
        rank_info.local_size as u64,
    );
    let (is_gpu, memory) =
        (hardware.device.is_cuda(), recipe.train.memory.map_or(hardware.memory, |bytes| bytes.0));
    Ok(Machine {
        ranks: rank_info.size,
        is_gpu,
        fast_bf16: hardware.fast_bf16,
        device_bytes: is_gpu.then_some(memory),
        host_bytes: Some(if is_gpu { host_memory() / sharers } else { memory }),
        disk_bytes: free_space(&recipe.offload_dir()).map(|bytes| bytes / sharers),
    })
}

/// Collective: what the least of the ranks has, so that all choose alike.
pub(crate) fn least_machine(world: &World, recipe: &Recipe) -> Result<Machine> {
    let all = world.all_gather_object(this_machine(recipe, &world.rank_info))?;
    let least = |amount: fn(&Machine) -> Option<u64>| all.iter().filter_map(amount).min();
    Ok(Machine {
        fast_bf16: all.iter().all(|machine| machine.fast_bf16),
        device_bytes: least(|machine| machine.device_bytes),
        host_bytes: least(|machine| machine.host_bytes),
        disk_bytes: least(|machine| machine.disk_bytes),
        ..all[0]
    })
}

/// The workload of a run whose rows are known.
pub(crate) fn workload_of<'run>(
    method: Method,
    recipe: &Recipe,
    inputs: &'run Inputs,
    precision: Option<Precision>,
) -> Result<Workload<'run>> {
    let (policy, samples) = (inputs.policy()?, (method == Method::Grpo).then_some(recipe.grpo.samples));
    let longest_row = inputs.datasets.train.iter().map(|example| example.cost()).max().unwrap_or(0);
    Ok(Workload {
        policy: &policy.source,
        reference: inputs
            .reference
            .as_ref()
            .map(|model| (&model.source, model.base_fingerprint == policy.base_fingerprint)),
        reward_model: inputs.reward_model.as_ref().map(|(model, _)| &model.source),
        samples,
        largest_example: longest_row + samples.map_or(0, |_| recipe.generation.max_tokens),
        precision,
    })
}

pub(crate) fn require_fit(recipe: &Recipe, work: Workload, machine: Machine) -> Result<Plan> {
    let plan = Plan::fastest(recipe, work, machine);
    let Some((kind, needs, has)) = plan.shortage() else { return Ok(plan) };
    let advice = match cheapest_change(recipe, work, machine) {
        Some(change) => format!("It would with {change}"),
        None if work.samples.is_some() => "Sampling gathers the whole policy on each rank: lower generation.batch_size or generation.max_tokens, or quantise".into(),
        None => {
            "Offloading is not enough: add GPUs, lower data.max_length, or train a smaller [lora] adapter"
                .into()
        }
    };
    bad_input!(
        "this run does not fit: a rank needs {} of {kind}, and has {}. {advice}. `zrl plan` shows what takes the room",
        ByteSize(needs),
        ByteSize(has)
    )
}
