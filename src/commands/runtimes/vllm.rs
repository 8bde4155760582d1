//! Exports for vLLM: an adapter if vLLM would serve it as it was trained, and otherwise a whole model.

use std::collections::BTreeSet;
use std::path::Path;

use super::shell::quoted;
use crate::commands::export::{ExportRequest, StoredWeights};
use crate::error::Result;
use crate::hub::{Pins, Repo};
use crate::model::{ADAPTER_CONFIG, ModelSource, ParamRole, base_of_adapter, check_export_target};
use crate::recipe::Quantize;
use crate::reporter::{Reporter, Silent};
use crate::storage::StagedDir;

/// The values that vLLM accepts for `--max-lora-rank`.
const RANK_LIMITS: [usize; 8] = [8, 16, 32, 64, 128, 256, 320, 512];

/// Writes the export, and returns the command that serves it.
pub(super) fn export(
    weights: &StoredWeights,
    request: &ExportRequest,
    report: &dyn Reporter,
) -> Result<String> {
    let target = quoted(request.target);
    if !weights.is_adapter() || request.merge {
        weights.write(request, report)?;
        return Ok(format!("vllm serve {target}"));
    }

    check_export_target(request.target)?;
    let scratch = StagedDir::new(request.target)?;
    let folder = &scratch.path().join("adapter");
    weights.write(&ExportRequest { target: folder, ..*request }, &Silent)?;
    let (name, pins) = (folder.to_string_lossy(), &Pins::default());
    let settings = base_of_adapter(&Repo::model(&name, None, ADAPTER_CONFIG, pins, report)?, request.base)?;
    let base = ModelSource::base(&settings, 0, pins, report)?;
    let adapted = base.with_adapter(Some(&name), pins, report)?;
    let rank = adapted.adapter.as_ref().map_or(0, |adapter| adapter.largest_rank());
    let rank_limit = RANK_LIMITS.into_iter().find(|&limit| limit >= rank);

    let reason = reason_to_merge(&base, &adapted, report)?;
    let (Some(rank_limit), None) = (rank_limit, reason) else {
        report.note(&format!(
            "the adapter is merged, since {}",
            reason.unwrap_or("its rank is beyond vLLM's limit")
        ));
        weights.write(&ExportRequest { merge: true, ..*request }, report)?;
        return Ok(format!("vllm serve {target}"));
    };
    weights.write(request, report)?;
    let revision = settings.revision.map(|commit| format!(" --revision {}", quoted(Path::new(&commit))));
    Ok(format!(
        "vllm serve {}{} --enable-lora --max-lora-rank {rank_limit} --lora-modules tuned={target}",
        quoted(Path::new(&settings.path)),
        revision.unwrap_or_default()
    ))
}

/// Says why vLLM cannot load the adapter, or would serve another model with it than the one that was trained.
fn reason_to_merge(
    base: &ModelSource,
    adapted: &ModelSource,
    report: &dyn Reporter,
) -> Result<Option<&'static str>> {
    let spec = &adapted.spec;
    let [theirs, ours] = [base.load_tokenizer(report)?, adapted.load_tokenizer(report)?];
    let base_ends: BTreeSet<_> = base.end_tokens(report)?.into_iter().chain(theirs.eos()).collect();
    let reasons = [
        (spec.classifier.is_some(), "it is a reward model's, with a score head"),
        (!spec.token_rows.is_empty(), "vLLM cannot load its trained rows of the embedding matrix"),
        (spec.params.iter().any(|param| param.copy_of.is_some()), "vLLM cannot load its modules_to_save"),
        (
            spec.lora.keys().any(|id| spec.params[id.0].role != ParamRole::Linear),
            "it adapts experts or routers, which vLLM loads only for some models",
        ),
        (base.quantize != Quantize::None, "it was trained on a base in NF4"),
        (
            ours.templates != theirs.templates || ours.size() != theirs.size(),
            "vLLM would give it the base model's chat template and tokenizer",
        ),
        (ours.eos().is_some_and(|end| !base_ends.contains(&end)), "vLLM would not stop at its end of a turn"),
    ];
    Ok(reasons.into_iter().find(|&(applies, _)| applies).map(|(_, reason)| reason))
}
