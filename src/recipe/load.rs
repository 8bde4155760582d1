//! The ways to get a checked recipe: from a file, or by changing another recipe.

use std::path::Path;

use super::{DataSource, Files, HeldOut, Keys, Recipe, check, check_objectives, parse, paths};
use crate::error::{Result, bad_input};

impl Recipe {
    /// Reads and checks a recipe. Each override is written as `section.key=value`.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        let recipe = Self::load_without_data(path, overrides)?;
        if recipe.data.train.0.is_empty() && recipe.grpo.environment.is_none() {
            bad_input!("data.train is required: the file to train on");
        }
        if recipe.data.train.0.is_empty() && recipe.train.max_steps.is_none() {
            bad_input!("an environment without data.train needs train.max_steps");
        }
        Ok(recipe)
    }

    /// Reads a recipe that may lack `data.train`, for a command that gets its data elsewhere or needs none.
    pub fn load_without_data(path: &Path, overrides: &[String]) -> Result<Self> {
        parse::read(path, overrides)?.checked(&path.file_stem().unwrap_or_default().to_string_lossy())
    }

    /// Reads a recipe that may lack `model.path`, for grading by rules.
    pub fn load_without_model(path: &Path, overrides: &[String]) -> Result<Self> {
        let recipe = parse::read(path, overrides)?;
        if recipe.data.train.0.is_empty() {
            bad_input!("data.train is required: the file of completions to grade");
        }
        recipe.checked_without_model(&path.file_stem().unwrap_or_default().to_string_lossy())
    }

    /// Returns the recipe of a command that is given no file: `keys`, and then the `overrides`. It may lack `model.path`.
    pub fn of_keys(name: &str, keys: &Keys, overrides: &[String]) -> Result<Self> {
        let written = parse::change(toml::Table::new(), keys)?.written;
        parse::with_overrides(written, overrides)?.checked_without_model(name)
    }

    /// Reads a recipe that need only say how to sample and to grade.
    pub fn load_for_grading(path: &Path, overrides: &[String]) -> Result<Self> {
        parse::read(path, overrides)?.checked_without_model("compare")
    }

    /// Returns the recipe as it was written, with these keys set. A null unsets a key.
    pub fn with(&self, changes: &Keys) -> Result<Self> {
        parse::change(self.written.clone(), changes)?.checked(&self.name)
    }

    /// Returns the recipe as it was written, with these overrides.
    pub fn with_overrides(&self, overrides: &[String]) -> Result<Self> {
        parse::with_overrides(self.written.clone(), overrides)?.checked(&self.name)
    }

    fn checked(self, name: &str) -> Result<Self> {
        if self.model.path.is_empty() {
            bad_input!("model.path is required: a Hub id or a folder");
        }
        self.checked_without_model(name)
    }

    fn checked_without_model(mut self, name: &str) -> Result<Self> {
        paths::adapt_paths(&mut self)?;
        if self.data.eval_split.is_some() && self.data.eval.is_none() {
            let other_split = |source: &DataSource| DataSource {
                subset: source.subset.clone(),
                split: self.data.eval_split.clone(),
                ..DataSource::at(&source.path)
            };
            self.data.eval = Some(HeldOut::Files(Files(self.data.train.0.iter().map(other_split).collect())));
        }
        check::check(&self)?;
        check_objectives::check(&self)?;
        self.name = name.into();
        Ok(self)
    }
}
