//! The ranges of the objectives' settings. Each objective checks how they combine with the rest of a recipe.

use serde_json::json;

use super::check::{first_broken, not_negative, positive, require_fp32_range};
use super::{Recipe, RewardKind, RewardRule, SamplerCorrection};
use crate::error::{Result, bad_input};

pub(super) fn check(recipe: &Recipe) -> Result<()> {
    let Recipe { dpo, kto, reward, grpo, distill, generation, reference, .. } = recipe;
    let is_share = |number: f64| (0.0..=1.0).contains(&number);
    let is_count = |count: usize| (1..=1 << 16).contains(&count);
    first_broken([
        (positive(dpo.beta), "dpo.beta must be more than 0"),
        (!dpo.loss.0.is_empty(), "dpo.loss must name a loss"),
        (
            dpo.loss_weights.as_ref().is_none_or(|weights| weights.len() == dpo.loss.0.len()),
            "dpo.loss_weights must have one weight for each of dpo.loss",
        ),
        (dpo.weighted_losses().all(|(_, weight)| not_negative(weight)), "dpo.loss_weights must be 0 or more"),
        ((0.0..0.5).contains(&dpo.label_smoothing), "dpo.label_smoothing must be at least 0 and below 0.5"),
        (dpo.ld_alpha.is_none_or(is_share), "dpo.ld_alpha must be between 0 and 1"),
        (positive(dpo.discopop_tau), "dpo.discopop_tau must be more than 0"),
        (not_negative(dpo.simpo_gamma), "dpo.simpo_gamma must be 0 or more"),
        (positive(kto.beta), "kto.beta must be more than 0"),
        (
            not_negative(kto.desirable_weight) && not_negative(kto.undesirable_weight),
            "kto.desirable_weight and kto.undesirable_weight must be 0 or more",
        ),
        (reward.head_lr.is_none_or(not_negative), "reward.head_lr must be 0 or more"),
        (not_negative(reward.center), "reward.center must be 0 or more"),
        (grpo.samples > 1 && is_count(grpo.samples), "grpo.samples must be between 2 and 65536"),
        (grpo.eval_samples.is_none_or(is_count), "grpo.eval_samples must be between 1 and 65536"),
        (not_negative(grpo.beta), "grpo.beta must be 0 or more"),
        (grpo.iterations > 0, "grpo.iterations must be at least 1"),
        (grpo.max_staleness <= 64, "grpo.max_staleness must be at most 64"),
        (
            grpo.max_staleness == 0 || grpo.sampler_correction != SamplerCorrection::None,
            "grpo.max_staleness needs grpo.sampler_correction, without which old completions would bias the gradient",
        ),
        (grpo.max_turns != Some(0), "grpo.max_turns must be at least 1"),
        (is_count(grpo.max_sampling_rounds), "grpo.max_sampling_rounds must be between 1 and 65536"),
        (is_share(grpo.epsilon), "grpo.epsilon must be between 0 and 1"),
        (grpo.epsilon_high.is_none_or(not_negative), "grpo.epsilon_high must be 0 or more"),
        (is_share(distill.beta), "distill.beta must be between 0 and 1"),
        (is_count(distill.samples), "distill.samples must be between 1 and 65536"),
        (
            (1..=1 << 20).contains(&generation.max_tokens),
            "generation.max_tokens must be between 1 and 1048576",
        ),
        (
            generation.temperature == 0.0 || (1e-3..=1e3).contains(&generation.temperature),
            "generation.temperature must be 0, or between 0.001 and 1000",
        ),
        (
            generation.top_p > 0.0 && generation.top_p <= 1.0,
            "generation.top_p must be more than 0, and at most 1",
        ),
        (is_share(generation.min_p), "generation.min_p must be between 0 and 1"),
        (
            (1e-3..=1e3).contains(&generation.repetition_penalty),
            "generation.repetition_penalty must be between 0.001 and 1000. 1 is no penalty",
        ),
        (
            !generation.stop.iter().chain(&generation.stop_strings).any(String::is_empty),
            "generation.stop and generation.stop_strings must not have an empty text",
        ),
        (generation.batch_size.0.is_none_or(is_count), "generation.batch_size must be between 1 and 65536"),
        (
            generation.server.as_deref().is_none_or(is_server_url),
            "generation.server must be a URL such as \"http://localhost:8000\", with no password or query. A key goes in \
             VLLM_API_KEY",
        ),
        (
            generation.server.is_none() || (0.01..=2.0).contains(&generation.temperature),
            "with generation.server, generation.temperature must be between 0.01 and 2, as vLLM demands",
        ),
        (reference.sync_every != Some(0), "reference.sync_every must be at least 1"),
        (is_share(reference.sync_alpha), "reference.sync_alpha must be between 0 and 1"),
    ])?;
    require_fp32_range("dpo", &json!(dpo))?;
    require_fp32_range("kto", &json!(kto))?;
    require_fp32_range("reward", &json!(reward))?;
    require_fp32_range("grpo", &json!(grpo))?;
    for rule in &grpo.rewards {
        check_rule(rule, generation.max_tokens)
            .or_else(|error| bad_input!("the reward `{}` in grpo.rewards: {error}", rule.name()))?;
    }
    let rewards = grpo.all_rewards();
    for (index, rule) in rewards.iter().enumerate() {
        if rewards[..index].iter().any(|earlier| earlier.name() == rule.name()) {
            bad_input!("two of grpo.rewards are called `{}`: give one a name", rule.name());
        }
    }
    Ok(())
}

/// A recipe is stored with its run and shown to trackers, so it must hold no secret.
fn is_server_url(text: &str) -> bool {
    fluent_uri::Uri::parse(text).is_ok_and(|url| {
        let has_plain_host =
            url.authority().is_some_and(|part| !part.host().is_empty() && !part.has_userinfo());
        ["http", "https"].contains(&url.scheme().as_str())
            && has_plain_host
            && !url.has_query()
            && !url.has_fragment()
    })
}

fn check_rule(rule: &RewardRule, max_tokens: usize) -> Result<()> {
    let RewardRule { kind, weight, column, pattern, tolerance, target, soft_punish_cache, command, .. } =
        rule;
    let compares = matches!(kind, RewardKind::Exact | RewardKind::Number);
    let is_judge = *kind == RewardKind::Judge;
    let has_text = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.trim().is_empty());
    if let Some(Err(error)) = pattern.as_deref().map(regex::Regex::new) {
        bad_input!("its pattern is no regular expression: {}", error.to_string().replace("error: ", ""));
    }
    first_broken([
        (weight.is_none_or(f64::is_finite), "its weight must be a number"),
        (column.is_none() || compares || is_judge, "only exact, number and judge take a column"),
        (
            [&rule.url, &rule.model, &rule.rubric].iter().all(|text| has_text(text) == is_judge),
            "judge needs a url, a model and a rubric, and no other kind takes those",
        ),
        (
            rule.url.as_deref().is_none_or(is_server_url),
            "its url must be such as \"http://localhost:8000/v1\", with no password or query. A key goes in ZRL_JUDGE_API_KEY",
        ),
        (
            rule.opponents.is_none_or(|count| count > 0 && count % 2 == 0 && rule.is_pairwise()),
            "only a judge without a column takes opponents, which must be 2, 4, 6 and so on",
        ),
        (
            rule.concurrency.is_none_or(|count| (1..=256).contains(&count) && is_judge),
            "only judge takes a concurrency, from 1 to 256",
        ),
        (rule.options.is_none() || is_judge, "only judge takes options"),
        (
            compares || pattern.is_some() == (*kind == RewardKind::Regex),
            "regex needs a pattern, and only exact and number may also have one",
        ),
        (
            tolerance.is_none_or(|gap| not_negative(gap) && *kind == RewardKind::Number),
            "only number takes a tolerance, of 0 or more",
        ),
        (
            target.is_some() == (*kind == RewardKind::Length),
            "length needs a target, and no other kind takes one",
        ),
        (
            soft_punish_cache.is_some() == (*kind == RewardKind::Overlong),
            "overlong needs a soft_punish_cache, and no other kind takes one",
        ),
        (
            soft_punish_cache.is_none_or(|tokens| (1..=max_tokens).contains(&tokens)),
            "its soft_punish_cache must be between 1 and generation.max_tokens",
        ),
        (
            command.as_ref().is_some_and(|words| !words.is_empty()) == (*kind == RewardKind::Program),
            "program needs a command, such as [\"python3\", \"reward.py\"], and no other kind takes one",
        ),
        (
            rule.function.is_some() == (*kind == RewardKind::Python),
            "python needs a function, such as \"rewards.py:accuracy\", and no other kind takes one",
        ),
    ])
}
