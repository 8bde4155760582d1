//! The recipe's training and held-out data, as tokens.

use std::rc::Rc;

use crate::data::{DataKind, Preparer, Split, Tokenizer};
use crate::error::Result;
use crate::hub::Pins;
use crate::recipe::{HeldOut, Recipe};
use crate::reporter::Reporter;
use crate::storage::read_text;

const FILES_NAMED: usize = 5;
/// A warning lists at most this many ranges of row numbers.
const ROW_RANGES_NAMED: usize = 8;

pub(crate) struct Datasets {
    pub tokenizer: Rc<Tokenizer>,
    pub train: Split,
    pub held_out: Option<Split>,
    pub(super) template_fingerprint: String,
    /// The text of the chat template, if the recipe names a file.
    pub(super) own_template: Option<String>,
}

impl Datasets {
    /// Tokenises the recipe's files, or finds them in the cache.
    pub fn open(
        tokenizer: Rc<Tokenizer>,
        recipe: &Recipe,
        kind: DataKind,
        pins: &Pins,
        report: &dyn Reporter,
    ) -> Result<Self> {
        let mut settings = recipe.data.clone();
        if kind == DataKind::Prompts {
            // A prompt must leave room for the longest completion.
            settings.max_length = settings.max_length.saturating_sub(recipe.generation.max_tokens).max(1);
            settings.min_prompt_length = None;
        }
        let preparer = Preparer {
            tokenizer: &tokenizer,
            settings: &settings,
            purpose: kind,
            cache_dir: recipe.cache_dir(),
            pins,
            report,
        };

        let whole = Split::whole(preparer.prepare(&recipe.data.train, &["train"])?);
        let (train, held_out) = match recipe.data.eval.as_ref().filter(|_| kind != DataKind::Scoring) {
            None => (whole, None),
            Some(HeldOut::Files(files)) => {
                (whole, Some(Split::whole(preparer.prepare(files, &["validation", "test", "eval"])?)))
            }
            Some(HeldOut::Fraction(share)) => {
                let (train, held_out) = whole.hold_out(*share, recipe.train.seed)?;
                (train, Some(held_out))
            }
        };
        let own_template = preparer.template_file().map(read_text).transpose()?;
        let template_fingerprint = preparer.template_fingerprint()?;
        Ok(Self { tokenizer, train, held_out, template_fingerprint, own_template })
    }

    /// Yields the training split, and then the held-out one if it comes from other files.
    pub(super) fn splits_by_source(&self) -> impl Iterator<Item = &Split> {
        let separate = self.held_out.iter().filter(|held| !Rc::ptr_eq(&held.dataset, &self.train.dataset));
        [&self.train].into_iter().chain(separate)
    }

    /// Tells the user what was read, and warns of what was guessed, cut, dropped or leaked.
    pub fn report(&self, report: &dyn Reporter) {
        for line in self.overview() {
            report.note(&line);
        }
        for line in self.warnings(ROW_RANGES_NAMED) {
            report.warn(&line);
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
        }
        lines
    }

    /// Returns lines that say what was guessed, cut, dropped or leaked. Each names at most `ranges` ranges of rows.
    pub fn warnings(&self, ranges: usize) -> Vec<String> {
        let mut lines = Vec::new();
        for (split, prefix) in self.splits_by_source().zip(["", "in data.eval, "]) {
            let summary = &split.dataset.summary;
            lines.extend(
                summary.guesses.iter().chain(&summary.losses(ranges)).map(|line| format!("{prefix}{line}")),
            );
        }
        if let Some(leaked @ 1..) = self.held_out.as_ref().map(|held| held.shared_prompts(&self.train)) {
            lines.push(format!("{leaked} held-out rows have a prompt that is also trained on"));
        }
        lines
    }
}
