//! `zrl export`: a checkpoint, or an adapter merged into its base, as a Hugging Face folder.
//!
//! The export holds one parameter in memory at a time, and starts no ranks.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tch::{Kind, Tensor};

use crate::checkpoint::names::{MODEL, RUN_JSON};
use crate::checkpoint::{Manifest, Origin, find_checkpoint};
use crate::engine::{export_kind, kind_of};
use crate::error::{Result, bad_input};
use crate::hub::{Pins, Repo};
use crate::model::{
    ADAPTER_CONFIG, Classifier, Exporter, HfAssets, KeptShare, ModelSource, ModelSpec, Param, ParamRole,
    Rounding, WeightFiles, base_of_adapter,
};
use crate::ops::ParamId;
use crate::recipe::{Dtype, ModelSettings, Precision};
use crate::reporter::Reporter;
use crate::storage::default_cache_dir;

#[derive(Clone, Copy)]
pub(crate) struct ExportRequest<'args> {
    /// The folder of a checkpoint, an adapter or a run.
    pub from: &'args Path,
    pub target: &'args Path,
    pub merge: bool,
    /// The base model's present location, if it has moved since the run.
    pub base: Option<&'args str>,
    pub dtype: Dtype,
    pub shard_bytes: usize,
}

/// The weights that the folder of an `ExportRequest` stands for.
pub(super) enum StoredWeights {
    Checkpoint(PathBuf, Box<Manifest>),
    Adapter(PathBuf),
    Model(PathBuf),
}

pub(crate) fn export(request: &ExportRequest, report: &dyn Reporter) -> Result<()> {
    let weights = StoredWeights::find(request.from, report)?;
    let what = match &weights {
        StoredWeights::Checkpoint(_, manifest) => format!("step {}", manifest.progress.step),
        StoredWeights::Adapter(_) if request.merge => "the merged model".into(),
        StoredWeights::Adapter(_) if is_finished_run(request.from) => "the finished adapter".into(),
        StoredWeights::Adapter(adapter) => bad_input!(
            "{} is an adapter that PEFT loads as it is. Add --merge for a whole model",
            adapter.display()
        ),
        StoredWeights::Model(_) if is_finished_run(request.from) => "the finished model".into(),
        StoredWeights::Model(model) => bad_input!(
            "{} is not a checkpoint, but a model that transformers loads as it is. Add --for to name another runtime",
            model.display()
        ),
    };
    weights.write(request, report)?;
    report.note(&format!("exported {what} to {}", request.target.display()));
    Ok(())
}

fn is_finished_run(folder: &Path) -> bool {
    folder.join(MODEL).is_dir() && folder.join(RUN_JSON).exists()
}

impl StoredWeights {
    pub fn find(from: &Path, report: &dyn Reporter) -> Result<Self> {
        // A finished run stands for its last step, of which it may have no checkpoint.
        let checkpoint = find_checkpoint(from, report)?
            .filter(|(_, manifest)| !is_finished_run(from) || manifest.is_of_last_step());
        let with_file = |name| {
            [from.into(), from.join(MODEL)].into_iter().find(|folder: &PathBuf| folder.join(name).exists())
        };
        Ok(match (checkpoint, with_file(ADAPTER_CONFIG), with_file("config.json")) {
            (Some((folder, manifest)), ..) => Self::Checkpoint(folder, Box::new(manifest)),
            (None, Some(adapter), _) => Self::Adapter(adapter),
            (None, None, Some(model)) => Self::Model(model),
            (None, None, None) => bad_input!(
                "{} is not a checkpoint, such as RUN/checkpoints/step-100, nor an adapter, nor a run with an intact one",
                from.display()
            ),
        })
    }

    pub fn is_adapter(&self) -> bool {
        let (Self::Checkpoint(folder, _) | Self::Adapter(folder) | Self::Model(folder)) = self;
        folder.join(ADAPTER_CONFIG).exists()
    }

    pub fn write(&self, request: &ExportRequest, report: &dyn Reporter) -> Result<()> {
        match self {
            Self::Checkpoint(folder, manifest) => export_checkpoint(request, folder, manifest, report),
            Self::Adapter(folder) => export_adapter(request, folder, report),
            Self::Model(folder) => convert_model(request, folder, report),
        }
    }
}

fn export_adapter(request: &ExportRequest, folder: &Path, report: &dyn Reporter) -> Result<()> {
    let name = folder.to_string_lossy();
    let settings =
        base_of_adapter(&Repo::model(&name, None, ADAPTER_CONFIG, &Pins::default(), report)?, request.base)?;
    let source = open_base(&settings, 0, report)?.with_adapter(Some(&name), &Pins::default(), report)?;
    let unnamed = Vec::from_iter(request.base.is_none().then(|| name.into()));
    if let Some(warning) =
        source.adapter_warning(&source.base_fingerprint(&default_cache_dir(), report)?, &unnamed)?
    {
        report.warn(&warning);
    }
    write_stored(request, &source, folder, report)
}

fn convert_model(request: &ExportRequest, folder: &Path, report: &dyn Reporter) -> Result<()> {
    if request.merge {
        bad_input!("{} has no adapter to merge", folder.display());
    }
    write_stored(request, &ModelSource::open(&folder.to_string_lossy())?, folder, report)
}

/// Writes a model or an adapter whose weights are in the files of `source`. `folder` has its model card.
fn write_stored(
    request: &ExportRequest,
    source: &ModelSource,
    folder: &Path,
    report: &dyn Reporter,
) -> Result<()> {
    let values = source.values();
    let read = |param: &Param| values.read(param, 0..param.len());
    let first = source.spec.params.first();
    let stored = first.map_or(Ok(Kind::Float), |first| values.read(first, 0..1).map(|one| one.kind()))?;
    let assets = HfAssets::read(source, report)?.with_card_of(folder, request.merge);
    if source.spec.has_adapter() && !request.merge {
        let kind = export_kind(&source.spec, request.dtype, stored);
        return write(
            request,
            &source.spec,
            None,
            &assets.with_adapter_files_of(folder)?,
            kind,
            read,
            report,
        );
    }
    write(
        request,
        &source.spec,
        source.carried_from()?,
        &assets,
        kind_of(request.dtype).unwrap_or(stored),
        read,
        report,
    )
}

pub(super) fn export_checkpoint(
    request: &ExportRequest,
    folder: &Path,
    manifest: &Manifest,
    report: &dyn Reporter,
) -> Result<()> {
    let mut source = ModelSource::open(&folder.to_string_lossy())?;
    let mut assets = HfAssets::read(&source, report)?.with_card_of(folder, request.merge);
    match manifest.origin.as_ref().filter(|origin| !origin.adapter_tensors.is_empty()) {
        Some(origin) => {
            source = source.with_adapter_of_checkpoint(folder, &origin.adapter_tensors, origin.seed)?;
            assets = assets.with_adapter_files_of(folder)?;
        }
        None if request.merge => bad_input!("{} has no adapter to merge", folder.display()),
        None => {}
    }
    let computed_in = if manifest.precision == Precision::Bf16 { Kind::BFloat16 } else { Kind::Float };
    let kind = if request.merge {
        kind_of(request.dtype).unwrap_or(computed_in)
    } else {
        export_kind(&source.spec, request.dtype, computed_in)
    };

    let state = manifest.policy_state(folder)?;
    let spec = &source.spec;
    let is_whole_model = request.merge || !spec.has_adapter();
    let needs_origin = is_whole_model || spec.exported().any(|param| !state.holds(param));
    let start = match manifest.origin.as_ref().filter(|_| needs_origin) {
        Some(origin) => open_starting_model(request, folder, origin, spec.classifier, report)?,
        None => source.clone(),
    };
    let values = start.values();
    let read = |param: &Param| {
        if state.holds(param) { state.master(param) } else { values.read(param, 0..param.len()) }
    };
    let base = if is_whole_model && manifest.origin.is_some() { start.carried_from()? } else { None };
    write(request, &start.spec, base, &assets, kind, read, report)
}

/// Opens the model that the run began with, which has the values of all parameters that stayed frozen.
fn open_starting_model(
    request: &ExportRequest,
    checkpoint: &Path,
    origin: &Origin,
    classifier: Option<Classifier>,
    report: &dyn Reporter,
) -> Result<ModelSource> {
    let Origin { path, revision, init, quantize, seed, .. } = origin.clone();
    let (path, revision) = request.base.map_or((path, revision), |moved| (moved.into(), None));
    let settings = ModelSettings { path, revision, init, quantize, ..ModelSettings::default() };
    let cache_dir = default_cache_dir();
    let mut base = open_base(&settings, seed, report)?.with_new_rows(origin.new_tokens.clone())?;
    if let Some(classifier) = classifier {
        base = base.as_reward_model(classifier.padding)?;
    }
    if base.base_fingerprint(&cache_dir, report)? != origin.base_fingerprint {
        bad_input!("{} is not the model that this run began with. Give that one with --base", settings.path);
    }
    match &origin.adapter {
        Some(adapter) if origin.has_frozen_adapter => {
            let start = base.with_adapter(Some(adapter), &Pins::default(), report)?;
            if start.fingerprint(&origin.base_fingerprint, &cache_dir)? != origin.fingerprint {
                bad_input!("{adapter} has changed since this run began with it");
            }
            Ok(start)
        }
        _ if origin.adapter_tensors.is_empty() => Ok(base),
        _ => base.with_adapter_of_checkpoint(checkpoint, &origin.adapter_tensors, seed),
    }
}

fn open_base(settings: &ModelSettings, seed: u64, report: &dyn Reporter) -> Result<ModelSource> {
    ModelSource::base(settings, seed, &Pins::default(), report).or_else(|error| {
        bad_input!("cannot open the base model: {error}. If it has moved, give it with --base")
    })
}

fn write(
    request: &ExportRequest,
    spec: &ModelSpec,
    base: Option<WeightFiles>,
    assets: &HfAssets,
    kind: Kind,
    read: impl Fn(&Param) -> Result<Tensor>,
    report: &dyn Reporter,
) -> Result<()> {
    let mut assets = assets.clone();
    let params = if spec.has_adapter() && !request.merge {
        spec.params.iter().cloned().zip((0..).map(ParamId)).filter(|(param, _)| param.is_adapter()).collect()
    } else {
        if spec.unties_head() {
            assets.untie_head();
        }
        spec.merged_params()
    };
    let listed: Vec<_> = params.iter().map(|(param, _)| param).collect();
    let read = with_lora_cache(read);
    let rounding = match request.merge {
        true => Rounding::for_merge(spec, kind, request.dtype != Dtype::Auto, &read)?,
        false => Rounding::Nearest(kind),
    };
    let exporter = Exporter::begin(
        request.target,
        &listed,
        &assets,
        base.as_ref(),
        rounding.kind(),
        request.shard_bytes,
    )?;
    let mut sums = KeptShare::default();
    for (done, (param, id)) in (1..).zip(&params) {
        exporter.write(param, &rounding.merged_values(spec, *id, &read, &mut sums)?)?;
        report.progress("exporting", done, params.len() as u64, "tensors");
    }
    exporter.commit()?;
    if request.merge {
        let how = match rounding {
            Rounding::Stochastic(_) => {
                ". It is rounded stochastically, since the nearest values would lose much of that"
            }
            _ if rounding.kind() != kind => {
                ". It is in fp32, since 16 bits would lose much of that. To serve it in bf16, add --dtype bf16"
            }
            _ => "",
        };
        report.note(&format!(
            "the merged model keeps {:.1}% of the adapter's update{how}",
            100.0 * sums.share()
        ));
    }
    Ok(())
}

/// Makes `read` keep the LoRA matrices of the latest stage, since the merge of each expert needs the same ones.
fn with_lora_cache(read: impl Fn(&Param) -> Result<Tensor>) -> impl Fn(&Param) -> Result<Tensor> {
    let cache: RefCell<HashMap<String, (usize, Tensor)>> = RefCell::default();
    move |param| {
        if !matches!(param.role, ParamRole::Down | ParamRole::Up) {
            return read(param);
        }
        let mut cache = cache.borrow_mut();
        cache.retain(|_, (stage, _)| *stage == param.stage);
        if !cache.contains_key(&param.name) {
            cache.insert(param.name.clone(), (param.stage, read(param)?));
        }
        Ok(cache[&param.name].1.shallow_clone())
    }
}
