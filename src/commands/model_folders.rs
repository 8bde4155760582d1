//! Lets a run's folder or a checkpoint stand wherever a recipe names a model or an adapter.

use std::path::{Path, PathBuf};

use super::export::{ExportRequest, export_checkpoint};
use crate::checkpoint::Manifest;
use crate::checkpoint::names::{BASE, MANIFEST, MODEL, RUN_JSON, checkpoint_path, saved_steps};
use crate::data::is_template_keyword;
use crate::error::{Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{ADAPTER_CONFIG, SHARD_BYTES, base_of_adapter};
use crate::recipe::{Dtype, Init, ModelSettings, Quantize, Recipe};
use crate::reporter::Reporter;
use crate::storage::{InUse, USUAL_PATIENCE, lock};

const EXPORTS: &str = "exports";

/// Whether a command reads a model's weights, or only its config and tokenizer, which a checkpoint has as they are.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reads {
    Weights,
    Configs,
}

struct FolderResolver<'run> {
    /// The folder into which checkpoints are exported.
    exports: PathBuf,
    output_dir: Option<PathBuf>,
    reads: Reads,
    report: &'run dyn Reporter,
}

/// Returns the recipe with each run's folder and each checkpoint replaced by a folder that transformers could load.
pub(crate) fn with_model_folders(mut recipe: Recipe, reads: Reads, report: &dyn Reporter) -> Result<Recipe> {
    let resolver =
        FolderResolver { exports: recipe.cache_dir().join(EXPORTS), output_dir: None, reads, report };
    resolver.resolve_recipe(&mut recipe).map(|()| recipe)
}

/// Does as `with_model_folders` for a run, which must not start from a checkpoint that it would replace.
pub(super) fn with_model_folders_for_run(
    mut recipe: Recipe,
    command: &str,
    report: &dyn Reporter,
) -> Result<Recipe> {
    let output_dir = recipe.output_dir(command).canonicalize().ok();
    let resolver = FolderResolver {
        exports: recipe.cache_dir().join(EXPORTS),
        output_dir,
        reads: Reads::Weights,
        report,
    };
    // An adapter, or a checkpoint without its frozen weights, is of no use without its base. The cache may be pruned.
    if recipe.trains_adapter() || recipe.train.last_layers.is_some() || !recipe.train.freeze.is_empty() {
        let exports = recipe.output_dir(command).join(BASE);
        let keeper = FolderResolver { exports, output_dir: resolver.output_dir.clone(), ..resolver };
        keeper.resolve_model(&mut recipe.model, &mut recipe.adapters_on_unnamed_bases)?;
    }
    resolver.resolve_recipe(&mut recipe).map(|()| recipe)
}

impl FolderResolver<'_> {
    fn resolve_recipe(&self, recipe: &mut Recipe) -> Result<()> {
        let unnamed = &mut recipe.adapters_on_unnamed_bases;
        self.resolve_model(&mut recipe.model, unnamed)?;
        self.resolve_model(&mut recipe.reward_model, unnamed)?;
        self.resolve_model(&mut recipe.teacher, unnamed)?;

        let reference = &mut recipe.reference;
        let mut own = ModelSettings {
            path: reference.path.clone().unwrap_or_default(),
            adapter: reference.adapter.clone(),
            ..ModelSettings::default()
        };
        self.resolve_model(&mut own, unnamed)?;
        reference.adapter = own.adapter;
        if reference.path.as_ref().is_some_and(|path| *path != own.path) {
            reference.path = Some(own.path);
            reference.revision = own.revision;
            reference.quantize = reference.quantize.or(Some(own.quantize));
        }

        // A keyword is never a folder, even if a run of that name lies in the working directory.
        let template = &mut recipe.data.template;
        let lender = Self { reads: Reads::Configs, output_dir: None, exports: self.exports.clone(), ..*self };
        if !is_template_keyword(template)
            && let Some(folder) = lender.folder_of(template)?
        {
            *template = folder;
        }
        Ok(())
    }

    /// Adds to `unnamed` the adapter that `settings.path` names, whose base is then taken from its files.
    fn resolve_model(&self, settings: &mut ModelSettings, unnamed: &mut Vec<String>) -> Result<()> {
        if let Some(folder) =
            settings.adapter.as_deref().map(|name| self.folder_of(name)).transpose()?.flatten()
        {
            settings.adapter = Some(folder);
        }
        if settings.init == Init::Random {
            return Ok(());
        }
        let Some(folder) = self.folder_of(&settings.path)? else { return Ok(()) };
        if !Path::new(&folder).join(ADAPTER_CONFIG).exists() {
            settings.path = folder;
            return Ok(());
        }

        if settings.adapter.as_ref().is_some_and(|name| !name.is_empty()) {
            bad_input!("{} trained an adapter, so no other adapter can be named beside it", settings.path);
        }
        let base = base_of_adapter(
            &Repo::model(&folder, None, ADAPTER_CONFIG, &Pins::default(), self.report)?,
            None,
        )?;
        settings.path = base.path;
        settings.revision = base.revision;
        unnamed.push(folder.clone());
        settings.adapter = Some(folder);
        if settings.quantize == Quantize::None {
            settings.quantize = base.quantize;
        }
        Ok(())
    }

    /// Returns the model's folder for a run or a checkpoint, or `None` for any other name. A run stands for its export,
    /// or else for its latest checkpoint.
    fn folder_of(&self, name: &str) -> Result<Option<String>> {
        let path = Path::new(name);
        let latest =
            if name.is_empty() || !path.is_dir() { None } else { saved_steps(path)?.first().copied() };
        let folder = match latest {
            _ if name.is_empty() => return Ok(None),
            _ if path.join(MANIFEST).exists() && path.join("rank-00000.safetensors").exists() => {
                self.exported(path)?
            }
            None if !path.join(RUN_JSON).exists() || path.join("config.json").exists() => return Ok(None),
            _ if path.join(MODEL).is_dir() => path.join(MODEL),
            Some(step) => self.exported(&checkpoint_path(path, step))?,
            None => bad_input!("{name} is a run that has neither a model nor a checkpoint yet"),
        };
        Ok(Some(folder.to_string_lossy().into()))
    }

    /// Returns a folder with the checkpoint's fp32 weights, which are exported on first use.
    fn exported(&self, checkpoint: &Path) -> Result<PathBuf> {
        if self
            .output_dir
            .as_ref()
            .is_some_and(|output| checkpoint.canonicalize().is_ok_and(|path| path.starts_with(output)))
        {
            bad_input!(
                "{} is an input of this run, and would be replaced. Choose another output.dir",
                checkpoint.display()
            );
        }
        if self.reads == Reads::Configs && !checkpoint.join(ADAPTER_CONFIG).exists() {
            return Ok(checkpoint.into());
        }
        let manifest = Manifest::read(checkpoint)?;
        let target = self.exports.join(manifest.content_hash());
        let _lock = lock(&target.with_extension("lock"), &target, USUAL_PATIENCE)?;
        // The weights are opened later and kept open, so the export counts as in use for the rest of the process.
        std::mem::forget(InUse::mark(&target));
        if !target.exists() {
            manifest.verify(checkpoint, 0, 1)?;
            let request = ExportRequest {
                from: checkpoint,
                target: &target,
                merge: false,
                base: None,
                dtype: Dtype::Fp32,
                shard_bytes: SHARD_BYTES,
            };
            // Without locks, another machine may have finished the same export first.
            export_checkpoint(&request, checkpoint, &manifest, self.report)
                .or_else(|error| if target.exists() { Ok(()) } else { Err(error) })?;
            self.report.note(&format!(
                "{} is exported to {} for this use",
                checkpoint.display(),
                target.display()
            ));
        }
        Ok(target)
    }
}
