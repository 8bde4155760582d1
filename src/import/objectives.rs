//! Translates the keys of each of TRL's trainers, and the batch size, whose meaning depends on the trainer.

use serde_json::{Value, json};

use super::draft::Draft;
use super::files::Settings;
use crate::error::{Result, bad_input};
use crate::recipe::Method;

/// The rewards that TRL's script knows by their bare names.
const TRL_REWARDS: [&str; 4] =
    ["accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment"];

/// Keys that only one trainer has, the most telling first.
const TELLING_KEYS: [(Method, &[&str]); 6] = [
    (Method::Distill, &["teacher_model_name_or_path"]),
    (
        Method::Grpo,
        &[
            "num_generations",
            "reward_funcs",
            "reward_model_name_or_path",
            "num_iterations",
            "scale_rewards",
            "use_vllm",
        ],
    ),
    (Method::Kto, &["desirable_weight", "undesirable_weight"]),
    (Method::Reward, &["center_rewards_coefficient"]),
    (Method::Sft, &["packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field"]),
    (Method::Dpo, &["label_smoothing", "ld_alpha", "loss_weights", "use_weighting", "f_divergence_type"]),
];

/// TRL's file does not name its trainer, so this goes by its keys, and then by its name and its `output_dir`.
pub(super) fn guess_method(trl: &Settings) -> Option<Method> {
    let by_key =
        TELLING_KEYS.iter().find(|(_, keys)| keys.iter().any(|key| trl.has(key))).map(|&(method, _)| method);
    let by_loss = trl.keys.get("loss_type").map(|loss| match loss.as_str().unwrap_or_default() {
        "nll" | "dft" | "chunked_nll" => Method::Sft,
        "kto" | "apo_zero_unpaired" => Method::Kto,
        "grpo" | "dr_grpo" | "dapo" | "bnpo" | "cispo" | "sapo" => Method::Grpo,
        _ => Method::Dpo,
    });
    let has_beta = trl.has("beta");
    let by_name = |name: &str| {
        let name = name.to_lowercase();
        let mut words = name.rsplit(|letter: char| !letter.is_ascii_alphabetic());
        let fits = |method: &Method| !has_beta || !matches!(method, Method::Sft | Method::Reward);
        words.find_map(|word| Method::ALL.into_iter().filter(fits).find(|method| method.name() == word))
    };
    by_key
        .or(by_loss)
        .or(names_orpo(trl).then_some(Method::Dpo))
        .or_else(|| by_name(&trl.file))
        .or_else(|| by_name(trl.keys.get("output_dir")?.as_str()?))
        .or(trl.has("max_completion_length").then_some(Method::Grpo))
        .or(has_beta.then_some(Method::Dpo))
}

/// ORPO's file has no key that DPO's lacks, so only its name or its `output_dir` tells.
fn names_orpo(trl: &Settings) -> bool {
    let names = [trl.file.as_str()].into_iter().chain(trl.keys.get("output_dir").and_then(Value::as_str));
    let mut words = names.flat_map(|name| name.split(|letter: char| !letter.is_ascii_alphabetic()));
    words.any(|word| word.eq_ignore_ascii_case("orpo"))
}

/// Returns the number of TRL's steps, which are optimizer updates, that make one step of zrl's.
pub(super) fn translate(
    trl: &mut Settings,
    method: Option<Method>,
    ranks: u64,
    draft: &mut Draft,
) -> Result<u64> {
    let passes = trl.take_count("gradient_accumulation_steps").unwrap_or(1);
    let per_pass = trl.take_count("per_device_train_batch_size").unwrap_or(8).saturating_mul(ranks);
    let mut batch_size = per_pass.saturating_mul(passes);
    let mut updates_per_step = 1;
    if (passes > 1 || ranks > 1) && depends_on_passes(trl, method) {
        draft.note(
            "TRL computes this loss in each pass, and zrl over the whole step, so they differ a little.",
        );
    }
    match method {
        None => draft.note(
            "The file does not show its trainer. Import it with --for, to get that trainer's defaults.",
        ),
        Some(Method::Sft) => {
            trl.take_as("loss_type", |loss| (loss == "nll" || loss == "chunked_nll").then_some(()));
        }
        Some(Method::Dpo) => dpo(trl, draft),
        Some(Method::Kto) => {
            draft.carry(trl, &[("loss_type", "kto.loss")]);
            carry_same_names(trl, "kto", &["beta", "desirable_weight", "undesirable_weight"], draft);
        }
        Some(Method::Reward) => draft.carry(trl, &[("center_rewards_coefficient", "reward.center")]),
        Some(Method::Distill) => {
            generation(trl, draft);
            let teacher = [
                ("teacher_model_name_or_path", "teacher.path"),
                ("teacher_model_revision", "teacher.revision"),
            ];
            draft.carry(trl, &teacher);
            draft.carry(trl, &[("beta", "distill.beta")]);
        }
        Some(Method::Grpo) => {
            let samples = trl.take_count("num_generations").unwrap_or(8);
            if !batch_size.is_multiple_of(samples) {
                bad_input!(
                    "a step has {batch_size} completions on {ranks} GPUs, which num_generations ({samples}) does not divide. \
                     Give the number of GPUs with --ranks"
                );
            }
            // zrl samples once for each step, so these two carry over only with the values that say the same.
            trl.take_as("steps_per_generation", |steps| (*steps == passes).then_some(()));
            trl.take_as("generation_batch_size", |size| (*size == batch_size).then_some(()));
            batch_size /= samples;
            updates_per_step = trl.take_count("num_iterations").unwrap_or(1);
            draft.set("num_generations", "grpo.samples", samples);
            draft.set("num_iterations", "grpo.iterations", updates_per_step);
            grpo(trl, draft);
        }
    }
    draft.set("per_device_train_batch_size", "train.batch_size", batch_size);

    if trl.take_flag("sync_ref_model") == Some(true) {
        let every = trl.take_count("ref_model_sync_steps").unwrap_or(512);
        draft.set("ref_model_sync_steps", "reference.sync_every", every.div_ceil(updates_per_step));
        draft.carry(trl, &[("ref_model_mixup_alpha", "reference.sync_alpha")]);
    }
    Ok(updates_per_step)
}

/// Returns whether TRL's loss changes with the way in which a step is split into passes and among GPUs.
fn depends_on_passes(trl: &Settings, method: Option<Method>) -> bool {
    let losses = trl.keys.get("loss_type");
    let has = |name: &str| {
        losses.is_some_and(|all| all == name || all.as_array().is_some_and(|all| all.contains(&name.into())))
    };
    match method {
        Some(Method::Dpo) => {
            ["sft", "orpo", "aot", "aot_unpaired"].into_iter().any(has)
                || (losses.is_none() && names_orpo(trl))
        }
        Some(Method::Kto) => !has("apo_zero_unpaired"),
        _ => false,
    }
}

fn carry_same_names(trl: &mut Settings, section: &str, names: &[&str], draft: &mut Draft) {
    for name in names {
        draft.carry(trl, &[(name, &format!("{section}.{name}"))]);
    }
}

fn dpo(trl: &mut Settings, draft: &mut Draft) {
    if names_orpo(trl) && !trl.has("loss_type") {
        draft.set("loss_type", "dpo.loss", "orpo");
        draft.announce(
            "The file's name or its output_dir says ORPO, so dpo.loss is \"orpo\". For DPO, remove that key.",
        );
    }
    let names = ["beta", "label_smoothing", "ld_alpha", "use_weighting", "discopop_tau"];
    carry_same_names(trl, "dpo", &names, draft);
    draft.carry(trl, &[("loss_type", "dpo.loss"), ("loss_weights", "dpo.loss_weights")]);
    trl.take_as("f_divergence_type", |divergence| (divergence == "reverse_kl").then_some(()));
}

fn generation(trl: &mut Settings, draft: &mut Draft) {
    let max_tokens = trl.take_count("max_completion_length").unwrap_or(512);
    draft.set("max_completion_length", "generation.max_tokens", max_tokens);
    if let Some(prompt_tokens) = trl.take_count("max_prompt_length") {
        draft.set("max_prompt_length", "data.max_length", max_tokens.saturating_add(prompt_tokens));
    }
    carry_same_names(
        trl,
        "generation",
        &["temperature", "top_p", "top_k", "min_p", "repetition_penalty"],
        draft,
    );
}

/// TRL corrects only for vLLM's samples, and by default with one weight for a whole sequence.
fn sampler_correction(trl: &mut Settings, draft: &mut Draft) {
    const KEY: &str = "grpo.sampler_correction";
    const SWITCH: &str = "vllm_importance_sampling_correction";
    const MODE: &str = "vllm_importance_sampling_mode";
    if trl.take_flag(SWITCH) == Some(false) {
        return draft.set(SWITCH, KEY, "none");
    }
    for (key, ours) in [("clip_max", 3.0), ("cap", 3.0), ("clip_min", 0.0)] {
        let key = format!("vllm_importance_sampling_{key}");
        if trl.take_number(&key).is_some_and(|limit| limit != ours) {
            draft.lose(&key, "zrl's weights for the sampler lie between 0 and 3");
        }
    }
    match trl.take_text(MODE).as_deref() {
        Some("token_truncate") => draft.set(MODE, KEY, "truncate"),
        Some("token_mask") => draft.set(MODE, KEY, "mask"),
        Some(_) => draft.lose(MODE, "zrl gives each token its own weight. See grpo.sampler_correction"),
        None if ["top_k", "top_p", "min_p", "repetition_penalty"].iter().any(|key| draft.sets("generation", key)) => draft.note(
            "zrl corrects the loss for the sampler's filters and penalty. For TRL's loss without vLLM, set \
             grpo.sampler_correction = \"none\".",
        ),
        None => {}
    }
}

fn grpo(trl: &mut Settings, draft: &mut Draft) {
    generation(trl, draft);
    sampler_correction(trl, draft);
    // TRL gives rewards and tools as long as they like.
    draft.set("reward_funcs", "grpo.timeout", "1h");
    let names =
        ["beta", "epsilon", "epsilon_high", "importance_sampling_level", "mask_truncated_completions"];
    carry_same_names(trl, "grpo", &names, draft);
    if let Some(scales) = trl.take_flag("scale_rewards") {
        draft.set("scale_rewards", "grpo.scale_rewards", if scales { "group" } else { "none" });
    }
    let renamed = [
        ("loss_type", "grpo.loss"),
        ("scale_rewards", "grpo.scale_rewards"),
        ("num_generations_eval", "grpo.eval_samples"),
    ];
    draft.carry(trl, &renamed);
    if let Some(rounds) = trl.take_as("max_tool_calling_iterations", Value::as_u64) {
        draft.set("max_tool_calling_iterations", "grpo.max_turns", rounds.saturating_add(1));
    }

    // TRL's script puts the reward model first, which is also the order of the weights.
    let mut rewards = Vec::new();
    if let Some(model) = trl.take_text("reward_model_name_or_path") {
        draft.set("reward_model_name_or_path", "reward_model.path", model);
        rewards.push(json!({ "kind": "model" }));
    }
    for name in trl.take_list("reward_funcs") {
        let name = name.as_str().unwrap_or_default();
        let (module, function) = name.rsplit_once('.').unwrap_or(("trl.rewards", name));
        if !name.contains('.') && !TRL_REWARDS.contains(&name) {
            draft.lose(
                "reward_funcs",
                &format!(
                    "TRL has no reward `{name}`. Name its file in grpo.rewards, as in \"rewards.py:{name}\""
                ),
            );
        }
        rewards.push(match name {
            // TRL's script calls this factory with a limit of 1280 tokens, whatever max_completion_length is.
            "get_soft_overlong_punishment" => json!({ "kind": "overlong", "soft_punish_cache": 256 }),
            _ => json!({ "kind": "python", "function": format!("{module}:{function}") }),
        });
    }
    let weights = trl.take_as("reward_weights", |weights| {
        weights.as_array().filter(|all| all.len() == rewards.len()).cloned()
    });
    for (reward, weight) in rewards.iter_mut().zip(weights.unwrap_or_default()) {
        reward["weight"] = weight;
    }
    if rewards.iter().any(|reward| reward["kind"] == "overlong") {
        draft.note("The overlong reward falls towards generation.max_tokens, where that of TRL's script falls towards 1280.");
    }
    if rewards.is_empty() {
        draft.note("The file names no reward, so set grpo.rewards, or pass `rewards` to zrl.train.");
    } else {
        draft.set("reward_funcs", "grpo.rewards", rewards);
    }
}
