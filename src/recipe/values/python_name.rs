//! The way in which a recipe names a Python function or class.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A Python object, as "FILE.py:NAME" or "MODULE:NAME".
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
pub(crate) struct PythonName(String);

impl PythonName {
    /// Returns the object's own name, without its file or module.
    pub fn name(&self) -> &str {
        self.0.rsplit(':').next().unwrap_or_default()
    }
}

impl std::fmt::Display for PythonName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl TryFrom<String> for PythonName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.rsplit_once(':') {
            Some((place, name)) if !place.is_empty() && !name.is_empty() => Ok(Self(text)),
            _ => Err(format!(
                "{text:?} must name a file or a module and then a function, as in \"rewards.py:accuracy\""
            )),
        }
    }
}
