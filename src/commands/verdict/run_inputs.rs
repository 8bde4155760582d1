//! Opens the models and the rows of `zrl eval RUN`, before any weights are loaded.

use std::path::Path;
use std::rc::Rc;

use super::StoredRun;
use crate::checkpoint::FingerprintedModel;
use crate::checkpoint::names::HELD_OUT;
use crate::commands::{Reads, with_model_folders};
use crate::data::{DataKind, EvalSet, Example, Templates, Tokenizer};
use crate::error::{Error, Result, bad_input};
use crate::hub::Pins;
use crate::model::{ModelSource, Vision};
use crate::objective;
use crate::recipe::{DataSource, Files, HeldOut, Init, Method, ModelSettings, Quantize, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::train::Datasets;

pub(super) struct RunInputs {
    /// The model that the run began from.
    pub before: FingerprintedModel,
    pub after: FingerprintedModel,
    pub teacher: Option<FingerprintedModel>,
    /// The trained model's tokenizer and templates, which serve both.
    pub tokenizer: Rc<Tokenizer>,
    pub templates: Templates,
    /// The models can read the rows' images while this lives.
    _vision: Rc<Vision>,
    /// The sets that decide the verdict.
    pub held_out: Vec<EvalSet>,
    pub further: Vec<EvalSet>,
}

impl RunInputs {
    /// Each of `further` is a data source, with `NAME=` before it if it is not to have its file's name.
    pub fn open(
        run: &StoredRun,
        recipe: &Recipe,
        further: &[String],
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let (start, trained) = settings_of_models(run, recipe, report)?;
        let open = |settings: &ModelSettings| ModelSource::of(settings, recipe.train.seed, pins, report);
        let advice = "If it has moved, add --set model.path=MODEL";
        let mut before = open(&start.model).map_err(|error| match error {
            Error::Input(cause) => {
                Error::Input(format!("the model that the run began from: {cause}. {advice}"))
            }
            other => other,
        })?;
        let after = open(&trained)?;
        if let Some(head) = after.spec.classifier {
            before = before.as_reward_model(head.padding)?.with_adapter(
                start.model.adapter.as_deref(),
                pins,
                report,
            )?;
        }
        let teacher = if run.method == Method::Distill { Some(open(&start.teacher)?) } else { None };

        let tokenizer = Rc::new(after.load_tokenizer(report)?);
        let templates = Templates::chosen(&tokenizer, &recipe.data, pins, report)?;
        let vision = Rc::new(Vision::new(&after, recipe, true));
        let reader = SetReader { recipe, tokenizer: &tokenizer, vision: &vision, pins, report };
        let kind = objective::build(run.method, recipe)?.requirements(recipe).data;
        let mut held_out = reader.held_out(run, kind)?;
        let kind_of_further =
            if kind.needs_pairs() && after.spec.classifier.is_some() { kind } else { DataKind::Either };
        let mut further =
            further.iter().map(|given| reader.further(given, kind_of_further)).collect::<Result<Vec<_>>>()?;
        if held_out.is_empty() {
            held_out = std::mem::take(&mut further);
        }
        [&before, &after].into_iter().chain(&teacher).try_for_each(|model| vision.show_to(model))?;
        check_sets(&held_out, &further, [&before, &after])?;

        let hash = |source| FingerprintedModel::new(source, &recipe.cache_dir(), report);
        let (before, after, teacher) = (hash(before)?, hash(after)?, teacher.map(hash).transpose()?);
        let is_the_runs_own = recipe.train.init_from.is_none()
            && ["model.path", "model.adapter", "model.quantize"]
                .iter()
                .all(|key| run.is_as_stored(recipe, key));
        if run.state.fingerprint.content_of("model.path") != Some(&before.fingerprint) {
            if is_the_runs_own {
                bad_input!("{} has changed since the run began from it. {advice}", start.model.path);
            } else if recipe.train.init_from.is_none() {
                report.warn(&format!("{} is not the model that the run began from", start.model.path));
            }
        }
        if let Some(warning) = after.source.adapter_warning(&after.base_fingerprint, &[])? {
            report.warn(&warning);
        }
        Ok(Self { before, after, teacher, tokenizer, templates, _vision: vision, held_out, further })
    }
}

/// Returns the recipe with the model that the run began from, and the settings of the trained one.
fn settings_of_models(
    run: &StoredRun,
    recipe: &Recipe,
    report: &dyn Reporter,
) -> Result<(Recipe, ModelSettings)> {
    let resolve = |model: ModelSettings| {
        let mut own = recipe.clone();
        own.model = model;
        with_model_folders(own, Reads::Weights, report)
    };
    let at = |path: &Path| ModelSettings {
        path: path.to_string_lossy().into(),
        revision: None,
        tokenizer: None,
        adapter: None,
        add_tokens: Vec::new(),
        init: Init::Pretrained,
        quantize: Quantize::None,
        ..recipe.model.clone()
    };
    let initial = recipe.train.init_from.as_deref().filter(|_| run.is_as_stored(recipe, "model.path"));
    let start = resolve(initial.map_or(recipe.model.clone(), at))?;
    let mut trained = resolve(at(&run.trained))?.model;
    // An adapter's base is that of the start, wherever that is now.
    if trained.adapter.is_some() {
        let ModelSettings { path, revision, init, quantize, .. } = start.model.clone();
        trained = ModelSettings { path, revision, init, quantize, ..trained };
    }
    Ok((start, trained))
}

struct SetReader<'run> {
    recipe: &'run Recipe,
    tokenizer: &'run Rc<Tokenizer>,
    vision: &'run Rc<Vision>,
    pins: &'run Pins,
    report: &'run dyn Reporter,
}

impl SetReader<'_> {
    /// Returns the rows that the run has kept. If it has kept none, or `data.eval` is overridden, they come from the data files.
    fn held_out(&self, run: &StoredRun, kind: DataKind) -> Result<Vec<EvalSet>> {
        let saved = run.folder.join(HELD_OUT);
        let is_as_stored = run.is_as_stored(self.recipe, "data.eval");
        if is_as_stored && saved.exists() {
            return EvalSet::read_all(&saved);
        }
        let sets = match self.recipe.data.eval.clone() {
            None => return Ok(Vec::new()),
            Some(HeldOut::Files(files)) if !is_as_stored => vec![(None, files)],
            Some(HeldOut::Named(sets)) if !is_as_stored => {
                sets.into_iter().map(|(name, files)| (Some(name), files)).collect()
            }
            // Only the training data shows which rows were held out, or left out because their prompts were trained on.
            Some(_) => {
                let datasets = self.datasets(self.recipe, kind).or_else(|error| {
                    bad_input!(
                        "the held-out rows cannot be read: {error}. Name others with --set data.eval=FILE"
                    )
                })?;
                return Ok(datasets
                    .held_out_sets()
                    .into_iter()
                    .map(|(name, split)| EvalSet::of(name, split))
                    .collect());
            }
        };
        let mut recipe = self.recipe.clone();
        recipe.data.split = recipe.data.eval_split.take();
        sets.into_iter().map(|(name, files)| self.read(recipe.clone(), name, files, kind)).collect()
    }

    fn further(&self, given: &str, kind: DataKind) -> Result<EvalSet> {
        let stem = Path::new(given).file_stem().unwrap_or_default().to_str().unwrap_or_default();
        let (name, path) =
            given.split_once('=').filter(|_| !Path::new(given).exists()).unwrap_or((stem, given));
        // These keys describe the run's own data, and this is other data.
        let mut recipe = self.recipe.clone();
        (recipe.data.subset, recipe.data.split, recipe.data.columns, recipe.data.languages) =
            Default::default();
        self.read(recipe, Some(name.into()), Files(vec![DataSource::at(path)]), kind)
    }

    fn read(
        &self,
        mut recipe: Recipe,
        name: Option<String>,
        files: Files,
        kind: DataKind,
    ) -> Result<EvalSet> {
        (recipe.data.train, recipe.data.eval) = (files, None);
        let datasets = self.datasets(&recipe, kind)?;
        datasets.report(self.report);
        Ok(EvalSet::of(name.as_ref(), &datasets.train))
    }

    fn datasets(&self, recipe: &Recipe, kind: DataKind) -> Result<Datasets> {
        let requirements = objective::build(Method::Grpo, recipe)?.requirements(recipe);
        Datasets::open(
            (self.tokenizer.clone(), self.vision.clone()),
            recipe,
            kind,
            requirements.episodes(),
            self.pins,
            &Silent,
        )
    }
}

fn check_sets(held_out: &[EvalSet], further: &[EvalSet], models: [&ModelSource; 2]) -> Result<()> {
    if held_out.is_empty() {
        bad_input!(
            "the run had no held-out data. Name some that it has not trained on, with --set data.eval=FILE"
        );
    }
    let sets: Vec<_> = held_out.iter().chain(further).collect();
    for (index, set) in sets.iter().enumerate() {
        if let Some(name) =
            set.name.as_ref().filter(|_| sets[..index].iter().any(|earlier| earlier.name == set.name))
        {
            bad_input!("two sets are called `{name}`. Give one another name, as in --data NAME=FILE");
        }
        let tokens =
            || set.examples.iter().flat_map(Example::with_later_sequences).flat_map(Example::own_tokens);
        for ModelSource { repo, spec, .. } in models {
            if let Some(token) = spec.unknown_token(tokens()) {
                bad_input!(
                    "the rows have the token {token}, but {} has a vocabulary of {}",
                    repo.name(),
                    spec.vocabulary
                );
            }
        }
    }
    Ok(())
}
