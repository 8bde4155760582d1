//! Tests that write data files and check the tokens that come out.

mod conversations;
mod csv;
mod formats;
mod fuzz;
mod layouts;
mod lengths;
mod properties;
mod reasoning;
mod templates;
mod tokens;
mod tool_calls;
mod vendors;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::summary::RowOutcome;
use super::*;
use crate::error::{Error, Result};
use crate::hub::{Pins, Repo};
use crate::pack::Pack;
use crate::recipe::{DataSettings, DataSource};
use crate::reporter::Silent;
use crate::storage::read_json;
use crate::testing::fixture;

/// A temporary folder for data files and their cache, with the tokenizer and settings to read them by.
struct Setup {
    folder: TempDir,
    tokenizer: Tokenizer,
    settings: DataSettings,
    purpose: DataKind,
    pins: Pins,
}

impl Setup {
    fn new() -> Self {
        Self::of_model(&fixture("tied"))
    }

    fn of_model(model: &Path) -> Self {
        let repo = Repo::model(model.to_str().unwrap(), None, "", &Pins::default(), &Silent).unwrap();
        let tokenizer = Tokenizer::load(&repo, "", &Silent).unwrap();
        Self {
            folder: TempDir::new().unwrap(),
            tokenizer,
            settings: DataSettings::default(),
            purpose: DataKind::Either,
            pins: Pins::default(),
        }
    }

    /// Replaces the settings by `settings`, which is the text of a `[data]` section.
    fn with(self, settings: &str) -> Self {
        Self { settings: toml::from_str(settings).unwrap(), ..self }
    }

    fn purpose(self, purpose: DataKind) -> Self {
        Self { purpose, ..self }
    }

    fn template(mut self, source: &str) -> Self {
        self.tokenizer.templates.insert("default".into(), source.into());
        self
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.folder.path().join(name), content).unwrap();
        self.folder.path().join(name)
    }

    fn open(&self, paths: &[&Path]) -> Result<Dataset> {
        let Self { tokenizer, settings, purpose, pins, .. } = self;
        let cache_dir = self.folder.path().join("cache");
        let sources: Vec<_> = paths.iter().map(|path| DataSource::at(path.to_str().unwrap())).collect();
        let templates = &Templates::chosen(tokenizer, settings, pins, &Silent)?;
        Preparer {
            tokenizer,
            templates,
            settings,
            purpose: *purpose,
            allows_blank_prompts: false,
            processor: None,
            cache_dir,
            pins,
            report: &Silent,
        }
        .prepare(&sources, SplitChoice { subset: None, split: None, usual_splits: &["train"] })
    }

    fn read(&self, name: &str, content: impl AsRef<[u8]>) -> Result<Dataset> {
        self.open(&[&self.write(name, content)])
    }

    fn rows(&self, rows: Value) -> Result<Dataset> {
        self.read("rows.json", rows.to_string())
    }

    /// Returns each example as text, with its scored parts in ⟦ ⟧, and with ¶ between a split conversation's sequences.
    fn marked(&self, dataset: Result<Dataset>) -> Vec<String> {
        let mark = |sequence: &Example| {
            let completions = sequence
                .completions
                .iter()
                .map(|completion| sequence.marked(completion, |ids| self.tokenizer.decode(ids)));
            self.tokenizer.decode(&sequence.prompt) + &completions.collect::<String>()
        };
        examples(dataset)
            .iter()
            .map(|example| example.with_later_sequences().map(mark).collect::<Vec<_>>().join("¶"))
            .collect()
    }

    /// Returns one row as `marked` does, with all that is reported of it.
    fn marked_with_losses(&self, row: Value) -> (String, String) {
        let dataset = self.rows(json!([row])).unwrap();
        let losses = dataset.summary.losses(10).join("\n");
        (self.marked(Ok(dataset)).remove(0), losses)
    }
}

fn examples(dataset: Result<Dataset>) -> Vec<Example> {
    Split::whole(dataset.unwrap()).iter().collect()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, words: &[&str]) {
    let Err(Error::Input(message)) = outcome else { panic!("not refused as bad input: {:?}", outcome.err()) };
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

fn pair(prompt: &str, chosen: &str, rejected: &str) -> Value {
    json!({ "prompt": prompt, "chosen": chosen, "rejected": rejected })
}

/// Returns messages that alternate between the user and the assistant.
fn chat(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    texts.iter().zip(roles).map(|(text, role)| json!({ "role": role, "content": text })).collect()
}
