//! `zrl import`: translates TRL's YAML, with its DeepSpeed or accelerate file, into a recipe.

mod data;
mod draft;
mod files;
mod launchers;
mod objectives;
mod trainer;

use std::path::PathBuf;

use draft::Draft;
pub(crate) use draft::ImportedRecipe;
use files::ConfigFiles;

use crate::error::Result;
use crate::recipe::Method;

/// `method` and `ranks` say how TRL was run, where the files do not.
pub(crate) fn import(
    paths: &[PathBuf],
    method: Option<Method>,
    ranks: Option<u64>,
) -> Result<ImportedRecipe> {
    let mut files = ConfigFiles::read(paths)?;
    let mut draft = Draft::new()?;
    let guessed = method.is_none().then(|| objectives::guess_method(&files.trl)).flatten();
    if let Some(guessed) = guessed {
        draft.announce(&format!(
            "The file does not name its trainer, and is taken for {}. If it is not, add --for.",
            guessed.name()
        ));
    }
    let method = method.or(guessed);

    let ranks = launchers::translate(&mut files, ranks, &mut draft)?;
    let trl = &mut files.trl;
    trainer::model(trl, &mut draft);
    data::translate(trl, method, &mut draft);
    let updates_per_step = objectives::translate(trl, method, ranks.data_parallel, &mut draft)?;
    trainer::schedule(trl, method, updates_per_step, &mut draft);
    trainer::output(trl, updates_per_step, &mut draft);

    for settings in [files.trl, files.deepspeed, files.accelerate] {
        draft.list_unread(settings);
    }
    Ok(draft.finish(method, ranks.all))
}
