//! The recipe's training and held-out data, as tokens.

use std::rc::Rc;

use crate::data::{
    DataKind, Dataset, Preparer, Split, SplitChoice, TEMPORARY_ROWS, TemplateMarkers, Templates, Tokenizer,
    TurnFormat,
};
use crate::error::{AtPath, Result, bad_input};
use crate::hub::Pins;
use crate::model::{ModelSource, Vision};
use crate::objective::{EpisodeSettings, RolloutSettings};
use crate::old_runs::OldRule;
use crate::recipe::{DataSource, HeldOut, Recipe};
use crate::reporter::Reporter;
use crate::rollout::{PromptRow, Rewards};
use crate::storage::fingerprint;
use crate::train::ChatFormat;

const FILES_NAMED: usize = 5;
/// The largest share of the rows that may be dropped, unasked, as longer than the model's context.
const MOST_BEYOND_CONTEXT: f64 = 0.05;
/// A warning lists at most this many ranges of row numbers.
const ROW_RANGES_NAMED: usize = 8;

const KEEPING_OVERLAP: &str = "To evaluate on such rows all the same, set data.keep_eval_overlap = true";

/// The held-out rows whose prompt is also trained on.
#[derive(Default)]
struct Overlap {
    rows: usize,
    is_kept: bool,
}

pub(crate) struct Datasets {
    pub tokenizer: Rc<Tokenizer>,
    pub vision: Rc<Vision>,
    pub train: Split,
    pub held_out: Option<Split>,
    /// The parts of `held_out` that `data.eval` names, in order.
    named_held_out: Vec<(String, Split)>,
    overlap: Overlap,
    pub templates: Templates,
    /// The markers of the chat template, if any row is a chat.
    markers: Option<TemplateMarkers>,
}

impl Datasets {
    /// Tokenises the recipe's files, or finds them in the cache.
    pub fn open(
        (tokenizer, vision): (Rc<Tokenizer>, Rc<Vision>),
        recipe: &Recipe,
        kind: DataKind,
        episodes: Option<&EpisodeSettings>,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let settings = if kind == DataKind::Prompts { recipe.prompt_limits() } else { recipe.data.clone() };
        let allows_blank_prompts = episodes.is_some_and(|episodes| episodes.environment.is_some());
        if settings.train.0.is_empty() && !allows_blank_prompts {
            bad_input!("data.train is required: the file to train on");
        }
        let templates = Templates::chosen(&tokenizer, &settings, pins, report)?;
        let preparer = Preparer {
            tokenizer: &tokenizer,
            templates: &templates,
            settings: &settings,
            purpose: kind,
            allows_blank_prompts,
            processor: vision.processor(),
            cache_dir: recipe.cache_dir(),
            pins,
            report,
        };

        let choice = SplitChoice {
            subset: settings.subset.as_deref(),
            split: settings.split.as_deref(),
            usual_splits: &["train"],
        };
        let mut train = Split::whole(if settings.train.0.is_empty() {
            blank_prompts(&preparer, recipe.train.batch_size, choice)?
        } else {
            preparer.prepare(&settings.train.0, choice)?
        });
        let mut held_out = None;
        let mut named_held_out = Vec::new();
        let mut overlap = Overlap::default();
        match settings.eval.clone().filter(|_| kind != DataKind::Scoring) {
            None => {}
            Some(HeldOut::Fraction(share)) => {
                let held;
                (train, held) = train.hold_out(share, recipe.train.seed)?;
                held_out = Some(held);
            }
            Some(mut sets) => {
                let sources: Vec<_> = sets.sources_mut().map(|source| source.clone()).collect();
                let choice = SplitChoice {
                    split: settings.eval_split.as_deref(),
                    usual_splits: &["validation", "test", "eval"],
                    ..choice
                };
                let mut all = Split::whole(preparer.prepare(&sources, choice)?);
                // A user who names the training files themselves wants to evaluate on those.
                let is_training_data = all.dataset.source_fingerprint == train.dataset.source_fingerprint;
                let keeps_overlap = settings.keep_eval_overlap
                    || is_training_data
                    || allows_blank_prompts
                    || pins.keeps(OldRule::EvalOverlap);
                let unseen = all.without_prompts_of(&train);
                overlap = Overlap { rows: all.len() - unseen.len(), is_kept: keeps_overlap };
                if !keeps_overlap {
                    all = unseen;
                }
                if all.len() == 0 {
                    bad_input!("every prompt of data.eval is also trained on. {KEEPING_OVERLAP}");
                }
                named_held_out = split_by_name(held_out.insert(all), &sets)?;
            }
        }
        // Scoring gives each row one line, however often it is trained on.
        if kind != DataKind::Scoring && settings.train.0.iter().any(|source| source.weight.is_some()) {
            let weights: Vec<_> =
                settings.train.0.iter().map(|source| source.weight.unwrap_or(1.0)).collect();
            train = train.weighted(&weights, recipe.train.seed);
        }

        let markers = templates.markers(&tokenizer, pins).filter(|_| train.dataset.summary.has_chats());
        if vision.has_images() && episodes.is_some() {
            bad_input!("the rows have images, which cannot be used with tools or an environment");
        } else if vision.has_images() && kind == DataKind::Prompts && recipe.generation.server.is_some() {
            bad_input!("the rows have images, which cannot be sent to a generation.server. Remove that key");
        }
        let datasets =
            Self { tokenizer, vision, train, held_out, named_held_out, overlap, templates, markers };
        datasets.require_rows_within_context()?;
        Ok(datasets)
    }

    fn require_rows_within_context(&self) -> Result<()> {
        for (split, key) in self.splits_by_source().zip(["data.train", "data.eval"]) {
            let summary = &split.dataset.summary;
            if summary.beyond_context() as f64 > MOST_BEYOND_CONTEXT * summary.records as f64 {
                bad_input!(
                    "in {key}, {}",
                    summary.describe_beyond_context(self.tokenizer.context.unwrap_or(0))
                );
            }
        }
        Ok(())
    }

    /// Returns each named set of held-out rows, or else all of them as one set without a name.
    pub fn held_out_sets(&self) -> Vec<(Option<&String>, &Split)> {
        let named: Vec<_> = self.named_held_out.iter().map(|(name, split)| (Some(name), split)).collect();
        if named.is_empty() { self.held_out.iter().map(|split| (None, split)).collect() } else { named }
    }

    /// Returns how the chat template writes a turn, which is nothing special unless the rows are chats.
    pub fn turn_format(&self) -> TurnFormat {
        self.markers.as_ref().map(|markers| markers.turn.clone()).unwrap_or_default()
    }

    pub(super) fn chat_format(&self) -> ChatFormat<'_> {
        ChatFormat {
            tokenizer: &self.tokenizer,
            templates: &self.templates,
            end_of_turn: self.turn_format().end,
            processor_kwargs: self.vision.processor_kwargs(),
            added_tokens: self.train.dataset.summary.added_tokens.clone(),
        }
    }

    /// Refuses rows with a token for which `model` has no row.
    pub fn require_known_tokens(&self, model: &ModelSource) -> Result<()> {
        let largest =
            self.splits_by_source().map(|split| split.dataset.summary.largest_token).max().unwrap_or(0);
        let vocabulary = model.spec.vocabulary;
        if largest as usize >= vocabulary {
            bad_input!(
                "the tokenizer gives the token {largest}, but {} has a vocabulary of {vocabulary}. To grow it, name that token in \
                 model.add_tokens",
                model.repo.name()
            );
        }
        Ok(())
    }

    /// Fails if a file of cached tokens has changed since it was opened.
    pub(in crate::train) fn require_unchanged(&self) -> Result<()> {
        for split in self.splits_by_source() {
            split.dataset.require_unchanged()?;
        }
        Ok(())
    }

    /// Refuses a row that the rewards could not grade.
    pub fn require_gradable(&self, settings: &RolloutSettings, recipe: &Recipe) -> Result<()> {
        let rewards = Rewards::new(&settings.rewards, recipe, None)?;
        for (split, key) in [&self.train].into_iter().chain(&self.held_out).zip(["data.train", "data.eval"]) {
            for example in split.iter() {
                rewards.require_gradable(&PromptRow::new(&example, &self.tokenizer), key)?;
            }
        }
        Ok(())
    }

    /// Yields the recipe key of each source of rows, with a hash of its content and of the options that choose its rows.
    pub(in crate::train) fn content_hashes(
        &self,
        recipe: &Recipe,
    ) -> impl Iterator<Item = (&'static str, String)> {
        let mut held_out = recipe.data.eval.clone();
        let names: Vec<_> = held_out.iter().flat_map(HeldOut::names).cloned().collect();
        let options = |source: &DataSource| (source.weight, source.limit);
        let of_held_out =
            held_out.iter_mut().flat_map(HeldOut::sources_mut).map(|source| options(source)).collect();
        let of_train: Vec<_> = recipe.data.train.0.iter().map(options).collect();
        let keys = [("data.train", of_train, Vec::new()), ("data.eval", of_held_out, names)];
        keys.into_iter().zip(self.splits_by_source()).map(|((key, options, names), split)| {
            let content = &split.dataset.source_fingerprint;
            let has_options = !names.is_empty() || options.iter().any(|options| *options != (None, None));
            (key, if has_options { fingerprint(&(content, options, names)) } else { content.clone() })
        })
    }

    /// Yields the training split, and then the held-out one if it comes from other files.
    pub(super) fn splits_by_source(&self) -> impl Iterator<Item = &Split> {
        let separate = self.held_out.iter().filter(|held| !Rc::ptr_eq(&held.dataset, &self.train.dataset));
        [&self.train].into_iter().chain(separate)
    }

    /// Tells the user what was read, and warns of what was guessed, truncated, dropped or leaked.
    pub fn report(&self, report: &dyn Reporter) {
        for line in self.overview() {
            report.note(&line);
        }
        for line in self.warnings(ROW_RANGES_NAMED) {
            report.warn_of("data", &line);
        }
    }

    /// Returns lines that say what was read, and how.
    pub fn overview(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for split in self.splits_by_source() {
            let summary = &split.dataset.summary;
            lines.extend(summary.layouts.iter().take(FILES_NAMED).cloned());
            lines.push(summary.overview());
        }
        if let Some(held_out) = &self.held_out {
            lines.push(format!("{} rows to train on, {} held out", self.train.len(), held_out.len()));
        } else if self.train.len() as u64 != self.train.dataset.summary.kept {
            lines.push(format!("{} rows to train on in each epoch", self.train.len()));
        }
        lines
    }

    /// Returns lines that say what was guessed, truncated, dropped or leaked. Each names at most `ranges` ranges of rows.
    pub fn warnings(&self, ranges: usize) -> Vec<String> {
        let mut lines = Vec::new();
        for (split, prefix) in self.splits_by_source().zip(["", "in data.eval, "]) {
            let summary = &split.dataset.summary;
            lines.extend(
                summary.guesses.iter().chain(&summary.losses(ranges)).map(|line| format!("{prefix}{line}")),
            );
        }
        if let Overlap { rows: rows @ 1.., is_kept } = self.overlap {
            let fate = if is_kept { "" } else { ", and are left out" };
            lines.push(format!("{rows} held-out rows have a prompt that is also trained on{fate}"));
        }
        lines.extend(self.template_warning());
        let unused = self.templates.unused_variables();
        lines
            .extend(unused.map(|name| {
                format!("the chat template does not read `{name}` of data.chat_template_kwargs")
            }));
        lines
    }

    /// Returns the fault of a chat template that ends a turn with no token of its own.
    pub(super) fn fault_of_endless_turns(&self) -> Option<String> {
        self.markers
            .as_ref()
            .filter(|markers| markers.turn.end.is_none())
            .and_then(|_| self.template_warning())
    }

    /// Says what would keep the model from learning the chat template's format.
    fn template_warning(&self) -> Option<String> {
        let TemplateMarkers { turn: TurnFormat { end: end_of_turn, .. }, unknown } = self.markers.as_ref()?;
        // A model's own template may spell out a marker on purpose, as Llama 2's does with [INST].
        if !unknown.is_empty()
            && (self.templates.sources != self.tokenizer.templates || end_of_turn.is_none())
        {
            return Some(format!(
                "the chat template's markers {} are not in the vocabulary, and are trained as ordinary text. To make them \
                 tokens, set model.add_tokens = {unknown:?}",
                unknown.join(", ")
            ));
        }
        let warning =
            "the chat template ends a turn with no special token, so the model cannot learn to stop";
        end_of_turn.is_none().then(|| warning.into())
    }
}

/// Returns one step's worth of rows, for an environment that needs no data.
fn blank_prompts(preparer: &Preparer, rows: usize, choice: SplitChoice) -> Result<Dataset> {
    let folder = tempfile::TempDir::with_prefix(TEMPORARY_ROWS).writing(&std::env::temp_dir())?;
    let file = folder.path().join("blank prompts.jsonl");
    std::fs::write(&file, "{\"prompt\": null}\n".repeat(rows)).writing(&file)?;
    preparer.prepare(&[DataSource::at(&file.to_string_lossy())], choice)
}

/// Returns each named set's part of all the held-out rows.
fn split_by_name(all: &Split, held_out: &HeldOut) -> Result<Vec<(String, Split)>> {
    let HeldOut::Named(sets) = held_out else { return Ok(Vec::new()) };
    let mut named = Vec::new();
    let mut first = 0;
    for (name, files) in sets {
        let split = all.of_sources(first..first + files.0.len());
        if split.len() == 0 {
            bad_input!(
                "data.eval.{name} has no usable row whose prompt is not trained on. {KEEPING_OVERLAP}"
            );
        }
        named.push((name.clone(), split));
        first += files.0.len();
    }
    Ok(named)
}
