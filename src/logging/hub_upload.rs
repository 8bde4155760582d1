//! Uploads a finished run's model to the Hub, through the Hub's Python client.

use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::activity::interruptible;
use crate::distributed::World;
use crate::error::{Error, Result};
use crate::python::Worker;
use crate::recipe::OutputSettings;
use crate::reporter::Reporter;

/// Collective. Refuses a run whose upload is sure to fail, or would publish a model that is meant to be private.
pub(crate) fn check_hub(
    world: &World,
    python: &Worker,
    settings: &OutputSettings,
    report: &dyn Reporter,
) -> Result<()> {
    let Some(repo) = &settings.push_to_hub else { return Ok(()) };
    world.enter("the check of the Hub");
    let arguments = json!({ "repo": repo, "is_private": settings.hub_private });
    let check = || python.call::<()>("check_hub", arguments, Duration::MAX);
    world.on_first_rank(|| match interruptible(|| report.wants_stop(), check) {
        // The Hub may well be back when the run ends, and the upload makes the same check.
        Err(Error::Failure(reason)) => {
            report.warn_of("hub", &format!("the upload to {repo} could not be checked: {reason}"));
            Ok(())
        }
        outcome => outcome,
    })
}

/// Collective. Does what `output.push_to_hub` asks for.
pub(crate) fn push_to_hub(
    world: &World,
    python: &Worker,
    settings: &OutputSettings,
    model: &Path,
    report: &dyn Reporter,
) -> Result<()> {
    let Some(repo) = &settings.push_to_hub else { return Ok(()) };
    world.enter("the upload of the model");
    let arguments =
        json!({ "folder": model.to_string_lossy(), "repo": repo, "is_private": settings.hub_private });
    let upload = || python.call::<()>("push_to_hub", arguments, Duration::MAX);
    world.on_first_rank(|| {
        interruptible(|| report.wants_stop(), upload).map_err(|error| {
            Error::Failure(format!(
                "the model was not uploaded to {repo}: {error}. It is in {}, and the same command tries again",
                model.display()
            ))
        })
    })?;
    report.note(&format!("uploaded the model to {repo}"));
    Ok(())
}
