//! What a run refuses or warns of before it loads weights.

use crate::checkpoint::RunFingerprint;
use crate::data::ADDITIONAL_TEMPLATES;
use crate::error::{Result, bad_input};
use crate::model::ModelSource;
use crate::objective::{Objective, Requirements};
use crate::old_runs::OldRule;
use crate::recipe::{HeldOut, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::rollout;
use crate::train::Inputs;

/// Refuses a `train.keep_best` that names none of the run's held-out metrics.
pub(in crate::train) fn check_keep_best(
    objective: &dyn Objective,
    requirements: &Requirements,
    recipe: &Recipe,
) -> Result<()> {
    let mut names = Vec::new();
    if requirements.rollouts().is_none_or(|settings| settings.rewards.is_empty()) {
        names.extend(
            ["loss"]
                .into_iter()
                .chain(objective.metrics(&[]).iter().map(|metric| metric.name))
                .map(String::from),
        );
    }
    names.extend(requirements.rollouts().into_iter().flat_map(rollout::metric_names));
    let sets = recipe.data.eval.iter().flat_map(HeldOut::names).map(|set| format!("{set}_"));
    let prefixes: Vec<_> = [String::new()].into_iter().chain(sets).collect();
    let known: Vec<_> =
        prefixes.iter().flat_map(|set| names.iter().map(move |name| format!("eval_{set}{name}"))).collect();
    if recipe.train.keep_best.as_ref().is_some_and(|metric| !known.contains(metric)) {
        bad_input!("train.keep_best must be one of {}", known.join(", "));
    }
    Ok(())
}

/// A smaller file is a trial, whose warnings are read.
const FEWEST_ROWS_JUDGED: u64 = 20;

/// Refuses training data of which most rows are dropped or have lost a part, or from which no model can learn to stop.
pub(in crate::train) fn check_rows(
    inputs: &Inputs,
    requirements: &Requirements,
    recipe: &Recipe,
) -> Result<()> {
    if !recipe.train.health_check || inputs.pins.keeps(OldRule::NoNewChecks) {
        return Ok(());
    }
    let teaches_turns = !requirements.policy_is_classifier && requirements.rollouts().is_none();
    if let Some(fault) = inputs.datasets.fault_of_endless_turns().filter(|_| teaches_turns) {
        bad_input!("{fault}. To train a model that cannot end its turn, set train.health_check = false");
    }
    let summary = &inputs.datasets.train.dataset.summary;
    match summary.loss_of_most_rows().filter(|_| summary.records >= FEWEST_ROWS_JUDGED) {
        Some(loss) => bad_input!(
            "in data.train, {loss}. `zrl data` shows them. To train on what is left, set train.health_check = false"
        ),
        None => Ok(()),
    }
}

/// Refuses settings that the policy's architecture cannot honour.
pub(in crate::train) fn check_policy(
    policy: &ModelSource,
    requirements: &Requirements,
    recipe: &Recipe,
    report: &dyn Reporter,
) -> Result<()> {
    let path = &recipe.model.path;
    if !requirements.uses_dropout && policy.adapter.as_ref().is_some_and(|adapter| adapter.dropout() > 0.0) {
        report.note("the adapter's dropout is off, since this objective trains without dropout");
    }
    if let Some(key) = policy.spec.unimplemented_dropout
        && requirements.uses_dropout
        && recipe.train.dropout
    {
        bad_input!("{key} in the config.json of {path} is not implemented: set train.dropout = false");
    }
    if let Some(padding) = policy.spec.classifier.and_then(|head| head.padding)
        && padding as usize >= policy.spec.vocabulary
    {
        report.warn_of("pad_token", &format!(
            "the pad token {padding} has no row in the embedding of {path}, so the export names none, and transformers will \
             score one sequence at a time. To give it a row, name it in model.add_tokens"
        ));
    }
    if recipe.train.router_aux_loss > 0.0 && !policy.spec.has_balancing_loss {
        bad_input!(
            "train.router_aux_loss is set, but {path} is no mixture of experts with a load-balancing loss"
        );
    }
    if let Some(format) = policy.published_format() {
        let export =
            if policy.spec.has_adapter() { "is an adapter, and merging it gives" } else { "will hold" };
        let stays = policy.spec.params.iter().any(|param| param.published_format().is_some());
        let in_memory = if stays { "stays so in memory" } else { "is dequantised as it is read" };
        report.note(&format!(
            "{path} is stored in {format}, and {in_memory}. The export {export} unquantised weights"
        ));
    }
    Ok(())
}

/// Version 0.1.0 ignored an adapter's own tokenizer and chat template, and a model's additional templates. Where those
/// are now used, this keeps the stored hashes, so that the run is still the same one.
pub(in crate::train) fn keep_stored_tokenizer(
    fingerprint: &mut RunFingerprint,
    stored: &RunFingerprint,
    policy: &ModelSource,
    recipe: &Recipe,
) {
    let may_differ = policy.adapter_repo().is_some()
        || !policy.tokenizer_repo().files_in(ADDITIONAL_TEMPLATES, &Silent).is_empty();
    let is_models_template = ["auto", "chat"].contains(&recipe.data.template.as_str());
    if may_differ && is_models_template {
        fingerprint.keep_content_of(stored, "data.template");
    }
    if policy.has_adapters_tokenizer() {
        fingerprint.keep_content_of(stored, "model.tokenizer");
    }
}
