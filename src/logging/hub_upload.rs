//! Uploads a finished run's model to the Hub, through the Hub's Python client.

use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::activity::interruptible;
use crate::distributed::World;
use crate::error::Result;
use crate::python::Worker;
use crate::recipe::OutputSettings;
use crate::reporter::Reporter;

/// Collective. Does what `output.push_to_hub` asks for. A failure is only a warning, since the model is safe on disk.
pub(crate) fn push_to_hub(
    world: &World,
    python: &Worker,
    settings: &OutputSettings,
    model: &Path,
    report: &dyn Reporter,
) -> Result<()> {
    let Some(repo) = &settings.push_to_hub else { return Ok(()) };
    world.enter("the upload of the model");
    world.on_first_rank(|| {
        let arguments = json!({ "folder": model.to_string_lossy(), "repo": repo, "is_private": settings.hub_private });
        match interruptible(|| report.wants_stop(), || python.call::<()>("push_to_hub", arguments, Duration::MAX)) {
            Ok(()) => report.note(&format!("uploaded the model to {repo}")),
            Err(error) => report.warn(&format!(
                "the model was not uploaded to {repo}: {error}. It is in {}, and the same command tries again",
                model.display()
            )),
        }
        Ok(())
    })
}
