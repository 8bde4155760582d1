//! Translates DeepSpeed's JSON and accelerate's YAML, which say how many ranks there are and how a model is sharded.

use serde_json::{Value, json};

use super::draft::Draft;
use super::files::{ConfigFiles, Settings};
use crate::error::{Result, bad_input};

/// Each of DeepSpeed's keys that TRL's file may hold too, with its name there.
const SHARED_WITH_TRL: [(&str, &str); 7] = [
    ("train_micro_batch_size_per_gpu", "per_device_train_batch_size"),
    ("gradient_accumulation_steps", "gradient_accumulation_steps"),
    ("gradient_clipping", "max_grad_norm"),
    ("bf16.enabled", "bf16"),
    ("optimizer.params.lr", "learning_rate"),
    ("optimizer.params.eps", "adam_epsilon"),
    ("optimizer.params.weight_decay", "weight_decay"),
];

pub(super) struct Ranks {
    pub all: u64,
    /// The number of ranks that have batches of their own.
    pub data_parallel: u64,
}

/// Returns the number of ranks. Settings that belong to the trainer move to `files.trl`, unless that has its own.
pub(super) fn translate(
    files: &mut ConfigFiles,
    given_ranks: Option<u64>,
    draft: &mut Draft,
) -> Result<Ranks> {
    let ConfigFiles { trl, deepspeed, accelerate } = files;
    for (key, name) in SHARED_WITH_TRL {
        for value in
            [deepspeed.take(key), accelerate.take(&format!("deepspeed_config.{key}"))].into_iter().flatten()
        {
            move_to_trl(trl, key, name, value, draft);
        }
    }
    for (name, value) in
        ["adam_beta1", "adam_beta2"].into_iter().zip(deepspeed.take_list("optimizer.params.betas"))
    {
        move_to_trl(trl, "optimizer.params.betas", name, value, draft);
    }
    deepspeed.take_as("optimizer.type", |kind| kind.as_str()?.eq_ignore_ascii_case("adamw").then_some(()));
    // The trainer's own `bf16` overrides accelerate's choice, and is on by default.
    accelerate.take("mixed_precision");
    if accelerate.take_flag("use_cpu") == Some(true) {
        move_to_trl(trl, "use_cpu", "use_cpu", json!(true), draft);
    }

    for (settings, key) in [(&mut *accelerate, "deepspeed_config.deepspeed_config_file"), (trl, "deepspeed")]
    {
        if settings.take(key).is_some() {
            draft.lose(key, "that file was not found. Pass it to zrl import too");
        }
    }

    sharding(deepspeed, accelerate, draft);
    offloading(deepspeed, accelerate, draft);
    let context_ranks = context_ranks(accelerate, draft);
    let all = ranks(files, given_ranks, draft)?;
    Ok(Ranks { all, data_parallel: (all / context_ranks).max(1) })
}

/// Returns the number of ranks that share each batch of a device, by context parallelism or by DeepSpeed's sequence parallelism.
fn context_ranks(accelerate: &mut Settings, draft: &mut Draft) -> u64 {
    let mut context_ranks: u64 = 1;
    for key in ["cp_size", "sp_size"].map(|name| format!("parallelism_config.parallelism_config_{name}")) {
        if let Some(size @ 2..) = accelerate.take_count(&key) {
            context_ranks = context_ranks.saturating_mul(size);
            draft.set(&key, "train.context_ranks", context_ranks);
        }
    }
    context_ranks
}

fn move_to_trl(trl: &mut Settings, source: &str, name: &str, value: Value, draft: &mut Draft) {
    let own = trl.keys.entry(name.into()).or_insert(value.clone());
    if *own != value && (own.as_f64().is_none() || own.as_f64() != value.as_f64()) {
        draft.lose(source, &format!("it differs from TRL's {name}, which is used"));
    }
}

fn ranks(files: &mut ConfigFiles, given: Option<u64>, draft: &mut Draft) -> Result<u64> {
    let named = [files.trl.take_count("num_processes"), files.accelerate.take_count("num_processes")];
    let mut ranks = given.or(named.into_iter().flatten().next());
    if let Some(total) = files.deepspeed.take_count("train_batch_size") {
        let count = |key, default| files.trl.keys.get(key).and_then(Value::as_u64).unwrap_or(default).max(1);
        let of_rank =
            count("per_device_train_batch_size", 8).saturating_mul(count("gradient_accumulation_steps", 1));
        if ranks.get_or_insert(total / of_rank).saturating_mul(of_rank) != total {
            bad_input!(
                "DeepSpeed's train_batch_size is {total}, which is not per_device_train_batch_size x \
                 gradient_accumulation_steps ({of_rank}) x the number of GPUs"
            );
        }
    }
    if ranks.is_none() {
        draft.note("No file gives the number of GPUs, so train.batch_size is for one. For more, import with --ranks.");
    }
    Ok(ranks.unwrap_or(1))
}

fn sharding(deepspeed: &mut Settings, accelerate: &mut Settings, draft: &mut Draft) {
    let stages = [deepspeed.take("zero_optimization.stage"), accelerate.take("deepspeed_config.zero_stage")];
    let kind = accelerate.take_as("distributed_type", |kind| {
        ["NO", "MULTI_CPU", "MULTI_GPU", "DEEPSPEED", "FSDP"].into_iter().find(|known| kind == known)
    });
    let is_replicated = match stages.into_iter().flatten().next() {
        // Stages 1 and 2 need no setting of their own, since zrl keeps the weights gathered where they fit.
        Some(stage) => Some(stage == 0),
        None if kind == Some("FSDP") => {
            let strategy = accelerate.take("fsdp_config.fsdp_sharding_strategy").unwrap_or_default();
            // accelerate also takes each strategy's number.
            if strategy.as_str().is_some_and(|name| name.contains("HYBRID_SHARD"))
                || strategy == 4
                || strategy == 5
            {
                draft.set("fsdp_sharding_strategy", "model.shard_ranks", "node");
            }
            Some(strategy == "NO_SHARD" || strategy == 3)
        }
        None => kind.filter(|kind| kind.starts_with("MULTI_")).map(|_| true),
    };
    if let Some(is_replicated) = is_replicated {
        draft.set("distributed_type", "model.sharding", if is_replicated { "replicated" } else { "full" });
    }

    for key in ["zero_optimization.zero_hpz_partition_size", "zero_optimization.mics_shard_size"] {
        if let Some(ranks @ 2..) = deepspeed.take_count(key) {
            draft.set(key, "model.shard_ranks", ranks);
        }
    }
    let threshold = "zero_optimization.stage3_param_persistence_threshold";
    if let Some(elements) = deepspeed.take_count(threshold) {
        draft.set(threshold, "model.persist_below", elements);
    }
    draft.carry(deepspeed, &[("communication_data_type", "train.reduce_dtype")]);
}

fn offloading(deepspeed: &mut Settings, accelerate: &mut Settings, draft: &mut Draft) {
    for (what, key) in [("param", "model.offload"), ("optimizer", "optimizer.offload")] {
        let names = |field| {
            [
                format!("zero_optimization.offload_{what}.{field}"),
                format!("deepspeed_config.offload_{what}_{field}"),
            ]
        };
        let mut take = |field| {
            let [of_deepspeed, of_accelerate] = names(field);
            deepspeed.take_text(&of_deepspeed).or(accelerate.take_text(&of_accelerate))
        };
        let source = format!("offload_{what}");
        if let Some(device) = take("device").filter(|device| device != "none") {
            draft.set(&source, key, if device == "nvme" { "disk" } else { &device });
        }
        if let Some(folder) = take("nvme_path") {
            draft.set(&source, "output.offload_dir", folder);
        }
    }
    if accelerate.take_flag("fsdp_config.fsdp_offload_params") == Some(true) {
        draft.set("fsdp_offload_params", "model.offload", "cpu");
    }
}
