//! Patterns that choose parameters by name.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Result, bad_input};

/// A list of patterns. A pattern matches a name that contains it as a run of whole dotted parts, with `*`, `?` and `[0-3]` as in a shell. So
/// `layers.1` matches `model.layers.1.mlp.up_proj.weight`, and nothing in `model.layers.10`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Patterns(Vec<(String, glob::Pattern)>);

impl Patterns {
    pub fn just(name: &str) -> Self {
        Self::deserialize(toml::Value::from(name)).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_just(&self, word: &str) -> bool {
        self.written().eq([word])
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|(_, pattern)| pattern.matches(&format!(".{name}.")))
    }

    /// Returns whether a pattern matches `name` up to its last part, as PEFT's names of modules do.
    pub fn matches_end(&self, name: &str) -> bool {
        let parent = name.rsplit_once('.').unwrap_or_default().0;
        self.0.iter().any(|(_, pattern)| {
            pattern.matches(&format!(".{name}.")) && !pattern.matches(&format!(".{parent}."))
        })
    }

    /// Refuses a pattern that matches none of `names`, since that mistake would otherwise go unseen.
    pub fn require_used(&self, key: &str, what: &str, names: &[&str]) -> Result<()> {
        for (written, pattern) in &self.0 {
            if !names.iter().any(|name| pattern.matches(&format!(".{name}."))) {
                let example = names.get(names.len() / 2).unwrap_or(&"");
                bad_input!("`{written}` in {key} matches no {what}. They have names such as {example}");
            }
        }
        Ok(())
    }

    pub fn written(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(written, _)| written.as_str())
    }
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(source)?;
        let compile = |item: &toml::Value| {
            let written = item.as_str().ok_or_else(|| format!("{value} is not a name or a list of names"))?;
            // A leading `*.` or a trailing `.*` may also stand for nothing.
            let core = written.trim_start_matches("*.").trim_end_matches(".*");
            let pattern = glob::Pattern::new(&format!("*.{core}.*"));
            Ok((written.into(), pattern.map_err(|error| format!("`{written}`: {}", error.msg))?))
        };
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        items.iter().map(compile).collect::<Result<_, String>>().map(Self).map_err(D::Error::custom)
    }
}

impl Serialize for Patterns {
    fn serialize<S: Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        sink.collect_seq(self.written())
    }
}
