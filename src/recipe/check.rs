//! The ranges that a recipe's numbers must lie in.

use encoding_rs::Encoding;

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{HeldOut, Offload, Recipe, Sharding};
use crate::error::{Result, bad_input};

const LARGEST_NUMBER: f64 = 1e38;

pub(super) fn check(recipe: &Recipe) -> Result<()> {
    let Recipe { model, data, train, optimizer, output, serve, .. } = recipe;
    let lora = recipe.lora.clone().unwrap_or_default();
    let is_named = |folder: &Option<PathBuf>| folder.as_ref().is_none_or(|path| !path.as_os_str().is_empty());
    let is_word = |word: &str| {
        !word.is_empty()
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let is_repository =
        |name: &str| name.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name));
    let shardings = [
        (model.shard_ranks.0, model.sharding),
        (recipe.reference.shard_ranks.and_then(|ranks| ranks.0), recipe.reference_model().sharding),
        (recipe.reward_model.shard_ranks.0, recipe.reward_model.sharding),
        (recipe.teacher.shard_ranks.0, recipe.teacher.sharding),
    ];
    require_fp32_range("lora.alpha", &json!(lora.alpha))?;
    require_fp32_range("train.router_aux_loss", &json!(train.router_aux_loss))?;
    first_broken([
        (model.adapter.as_ref().is_none_or(|name| !name.is_empty()), "model.adapter must not be empty"),
        (
            shardings.into_iter().all(|(ranks, sharding)| ranks.is_none() || sharding == Sharding::Full),
            "shard_ranks cannot be combined with sharding = \"replicated\". Remove one of them",
        ),
        (
            [model, &recipe.reference_model(), &recipe.reward_model, &recipe.teacher]
                .iter()
                .all(|model| model.expert_ranks.0 != Some(0)),
            "expert_ranks must be at least 1",
        ),
        (train.context_ranks.0 != Some(0), "train.context_ranks must be at least 1"),
        (lora.rank.is_none_or(|rank| (1..=4096).contains(&rank)), "lora.rank must be between 1 and 4096"),
        (lora.alpha.is_none_or(positive), "lora.alpha must be more than 0"),
        (
            lora.dropout.is_none_or(|rate| (0.0..1.0).contains(&rate)),
            "lora.dropout must be at least 0 and below 1",
        ),
        (
            lora.targets.is_none_or(|targets| !targets.is_empty())
                || lora.target_parameters.is_some_and(|experts| !experts.is_empty()),
            "lora.targets must name a layer",
        ),
        (
            data.max_length.0.is_none_or(|most| (2..=1 << 24).contains(&most)),
            "data.max_length must be at least 2, and at most 16777216",
        ),
        ((0.0..=1.0).contains(&optimizer.min_lr_rate), "optimizer.min_lr_rate must be between 0 and 1"),
        (
            Encoding::for_label_no_replacement(data.encoding.as_bytes()).is_some(),
            "data.encoding must be the name of an encoding, such as \"utf-8\", \"windows-1252\" or \"shift_jis\"",
        ),
        (
            data.min_prompt_length
                .is_none_or(|least| (1..data.max_length.0.unwrap_or(usize::MAX)).contains(&least)),
            "data.min_prompt_length must be at least 1, and less than data.max_length",
        ),
        (
            model.add_tokens.iter().all(|token| !token.trim().is_empty()),
            "model.add_tokens must not have a blank token",
        ),
        (
            data.eval_split.is_none() || !matches!(data.eval, Some(HeldOut::Fraction(_))),
            "data.eval_split cannot be combined with a fraction in data.eval. Remove one of them",
        ),
        (
            data.chat_template_kwargs
                .iter()
                .flatten()
                .all(|(name, _)| name != "messages" && name != "add_generation_prompt"),
            "data.chat_template_kwargs cannot set messages or add_generation_prompt",
        ),
        (!train.eval_on_start || data.eval.is_some(), "train.eval_on_start needs data.eval"),
        (is_named(&train.init_from), "train.init_from must not be empty"),
        (train.batch_size > 0, "train.batch_size must be at least 1"),
        (
            train.micro_tokens.0.is_none_or(|tokens| (1..=1 << 24).contains(&tokens)),
            "train.micro_tokens must be at least 1, and at most 16777216",
        ),
        (train.tile_tokens.0 != Some(0), "train.tile_tokens must be at least 1"),
        (positive(train.epochs), "train.epochs must be more than 0"),
        (train.max_steps != Some(0), "train.max_steps must be at least 1"),
        (train.eval_every != Some(0), "train.eval_every must be at least 1"),
        (train.eval_every.is_none() || data.eval.is_some(), "train.eval_every needs data.eval"),
        (train.last_layers != Some(0), "train.last_layers must be at least 1"),
        (
            matches!(train.offload_activations.0, None | Some(Offload::None))
                || train.recompute.0 != Some(false),
            "train.offload_activations needs train.recompute, since only the stages' inputs are offloaded",
        ),
        (not_negative(train.router_aux_loss), "train.router_aux_loss must be 0 or more"),
        (train.keep_last > 0, "train.keep_last must be at least 1"),
        (train.keep_best.is_none() || data.eval.is_some(), "train.keep_best needs data.eval"),
        (optimizer.lr.is_none_or(not_negative), "optimizer.lr must be 0 or more"),
        (not_negative(optimizer.weight_decay), "optimizer.weight_decay must be 0 or more"),
        (not_negative(optimizer.clip), "optimizer.clip must be more than 0, or 0 for no clipping"),
        (
            optimizer.betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            "optimizer.betas must each be at least 0 and below 1",
        ),
        (
            (1e-30..=1e30).contains(&optimizer.epsilon),
            "optimizer.epsilon must be more than 0, and within the range of fp32",
        ),
        (
            optimizer
                .groups
                .iter()
                .flat_map(|group| [group.lr, group.weight_decay])
                .flatten()
                .all(not_negative),
            "lr and weight_decay in optimizer.groups must be 0 or more",
        ),
        (is_named(&output.dir), "output.dir must not be empty"),
        (is_named(&output.cache_dir), "output.cache_dir must not be empty"),
        (is_named(&output.offload_dir), "output.offload_dir must not be empty"),
        (
            output.push_to_hub.as_deref().is_none_or(is_repository),
            "output.push_to_hub must name a repository, as in \"owner/name\"",
        ),
        (serve.max_queue > 0, "serve.max_queue must be at least 1"),
        ((1..=4096).contains(&serve.max_completions), "serve.max_completions must be between 1 and 4096"),
        ((2..=1 << 24).contains(&serve.max_length), "serve.max_length must be between 2 and 16777216"),
        (positive(serve.max_epochs), "serve.max_epochs must be more than 0"),
    ])
}

/// Refuses any number below the dotted `key` that fp32 cannot hold. A loss computes with those, and libtorch throws.
pub(super) fn require_fp32_range(key: &str, value: &Value) -> Result<()> {
    match value {
        Value::Number(number) if number.as_f64().is_some_and(|number| number.abs() > LARGEST_NUMBER) => {
            bad_input!("{key} must be at most {LARGEST_NUMBER:e}, to stay within the range of fp32")
        }
        Value::Array(items) => items.iter().try_for_each(|item| require_fp32_range(key, item)),
        Value::Object(table) => {
            table.iter().try_for_each(|(name, value)| require_fp32_range(&format!("{key}.{name}"), value))
        }
        _ => Ok(()),
    }
}

pub(super) fn positive(number: f64) -> bool {
    number.is_finite() && number > 0.0
}

pub(super) fn not_negative(number: f64) -> bool {
    number.is_finite() && number >= 0.0
}

/// Fails with the message of the first rule that does not hold.
pub(super) fn first_broken<const N: usize>(rules: [(bool, &str); N]) -> Result<()> {
    match rules.into_iter().find(|(holds, _)| !holds) {
        Some((_, rule)) => bad_input!("{rule}"),
        None => Ok(()),
    }
}
