//! Tokenises data files and prompts exactly as zrl's commands do.

use std::path::Path;
use std::rc::Rc;

use serde_json::json;

use crate::data::{self, DataKind, Example, Renderer, Templates};
use crate::error::Result;
use crate::hub::Pins;
use crate::model::ModelSource;
use crate::pack::Pack;
use crate::recipe::{DataSettings, Recipe, dotted};
use crate::reporter::{Reporter, Silent};
use crate::train::Datasets;

/// A model's tokenizer, with its chat template.
pub struct Tokenizer(pub(super) Rc<data::Tokenizer>);

/// One tokenised row of a data file: a prompt with one completion, or with a chosen and a rejected one.
#[derive(Clone, Debug)]
pub struct Row(Example);

impl Tokenizer {
    /// Loads the tokenizer of a model.
    pub fn of(source: &ModelSource) -> Result<Self> {
        Ok(Self(Rc::new(source.load_tokenizer(&Silent)?)))
    }

    /// Reads a file in any format and layout that `zrl data` reads, and truncates each row to `max_length` tokens.
    /// `report` is warned of every row that is truncated or dropped.
    pub fn read_file(&self, path: &Path, max_length: usize, report: &dyn Reporter) -> Result<Vec<Row>> {
        // A recipe must name a model, although only its data settings are read here.
        let keys = json!({ "model": { "path": "." }, "data": { "train": path, "max_length": max_length } });
        let recipe = Recipe::default().with(&dotted(keys))?;
        let datasets = Datasets::open(
            (self.0.clone(), Rc::default()),
            &recipe,
            DataKind::Either,
            None,
            &Pins::default(),
            report,
        )?;
        datasets.report(report);
        Ok(datasets.train.iter().map(Row).collect())
    }

    /// Returns the tokens of a prompt as a user's turn in the chat template, or as plain text if there is none.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(Renderer::new(&self.0, &self.templates()?, &Pins::default())?.render(&json!(prompt), None)?.prompt)
    }

    pub(super) fn templates(&self) -> Result<Templates> {
        Templates::chosen(&self.0, &DataSettings::default(), &Pins::default(), &Silent)
    }
}

impl Row {
    /// Returns the prompt's tokens.
    pub fn prompt(&self) -> &[u32] {
        &self.0.prompt
    }

    /// Returns the number of tokens that get a log-prob. A conversation's user and tool turns get none.
    pub fn scored_tokens(&self) -> usize {
        self.0.scored_counts().sum()
    }

    /// Adds the row's sequences to `pack`. A pair adds its chosen completion first.
    pub fn add_to(&self, pack: &mut Pack) -> Result<()> {
        self.0.add_to(pack)
    }
}
