//! The recipe's data, as tokens.

use std::rc::Rc;

use crate::data::{DataKind, Preparer, Split, Tokenizer};
use crate::error::Result;
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::recipe::{DataSettings, HeldOut, ModelSettings, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::storage::read_text;
use crate::train::inputs::tokenizer_of;

const FILES_NAMED: usize = 5;

pub(crate) struct Datasets {
    pub tokenizer: Rc<Tokenizer>,
    pub train: Split,
    pub held_out: Option<Split>,
    pub(crate) template_fingerprint: String,
    /// The text of the template, if the recipe names a file.
    pub(crate) own_template: Option<String>,
}

impl Datasets {
    pub fn open(recipe: &Recipe, purpose: DataKind, pins: &Pins, report: &dyn Reporter) -> Result<Self> {
        // Rows can be looked at even for a model that zrl cannot train.
        let model = ModelSettings { tokenizer: None, ..recipe.model.clone() };
        let has_encoder =
            ModelSource::base(&model, 0, pins, &Silent).is_ok_and(|source| source.spec.has_encoder());
        let tokenizer = tokenizer_of(&recipe.model, has_encoder, pins, report)?;
        Self::with_tokenizer(Rc::new(tokenizer), recipe, purpose, pins, report)
    }

    pub(crate) fn with_tokenizer(
        tokenizer: Rc<Tokenizer>,
        recipe: &Recipe,
        purpose: DataKind,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let mut settings = recipe.data.clone();
        if purpose == DataKind::Prompts {
            let max_length = settings.max_length.saturating_sub(recipe.generation.max_tokens).max(1);
            settings = DataSettings { max_length, min_prompt_length: None, ..settings };
        }
        let preparer = Preparer {
            tokenizer: &tokenizer,
            settings: &settings,
            purpose,
            cache_dir: recipe.cache_dir(),
            pins,
            report,
        };
        let whole = Split::whole(preparer.prepare(&recipe.data.train, &["train"])?);
        let (train, held_out) = match recipe.data.eval.as_ref().filter(|_| purpose != DataKind::Scoring) {
            None => (whole, None),
            Some(HeldOut::Files(files)) => {
                (whole, Some(Split::whole(preparer.prepare(files, &["validation", "test", "eval"])?)))
            }
            Some(HeldOut::Fraction(share)) => {
                whole.hold_out(*share, recipe.train.seed).map(|(left, held)| (left, Some(held)))?
            }
        };
        let own_template = preparer.template_file().map(read_text).transpose()?;
        let template_fingerprint = preparer.template_fingerprint()?;
        Ok(Self { tokenizer, train, held_out, template_fingerprint, own_template })
    }

    /// The training split, and the held-out one if it comes from other files.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Split> {
        let apart = self.held_out.iter().filter(|held| !Rc::ptr_eq(&held.dataset, &self.train.dataset));
        [&self.train].into_iter().chain(apart)
    }

    /// What was read, and how.
    pub fn overview(&self) -> Vec<String> {
        let summaries = self.sources().map(|split| &split.dataset.summary);
        let read = summaries.flat_map(|summary| {
            summary.layouts.iter().take(FILES_NAMED).cloned().chain([summary.overview()])
        });
        let split = self
            .held_out
            .iter()
            .map(|held| format!("{} rows to train on, {} held out", self.train.len(), held.len()));
        read.chain(split).collect()
    }

    /// What was guessed, cut, dropped or leaked, naming at most `runs` runs of rows for each reason.
    pub fn warnings(&self, runs: usize) -> Vec<String> {
        let mut lines = Vec::new();
        for (split, prefix) in self.sources().zip(["", "in data.eval, "]) {
            let summary = &split.dataset.summary;
            lines.extend(
                summary.guesses.iter().chain(&summary.losses(runs)).map(|line| format!("{prefix}{line}")),
            );
        }
        if let Some(leaked @ 1..) = self.held_out.as_ref().map(|held| held.shared_prompts(&self.train)) {
            lines.push(format!("{leaked} held-out rows have a prompt that is also trained on"));
        }
        lines
    }
}
